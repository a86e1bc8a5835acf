"""Tiny models of any type, built on the spot, and the comparison of one step with the stock one."""

import contextlib
import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers

from lazy import idioms

VOCAB = 131
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    VOCAB - 3: "unpadded_vocab_size",
    64: """hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim lru_width attention_hidden_size input_embedding_size mamba_d_ssm
        output_embedding_size out_hidden_size projection_dim hidden_dim""",
    32: """intermediate_size ffn_dim d_ff n_inner d_inner dff dim_ff ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp
        shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size
        moe_shared_expert_intermediate_size prefix_dense_intermediate_size""",
    16: """head_dim d_head dim_head d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank
        global_head_dim linear_key_head_dim linear_value_head_dim index_head_dim mamba_d_state
        state_size ssm_state_size chunk_size mamba_chunk_size hidden_size_per_layer_input""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_key_value_heads kv_n_heads num_decoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        linear_num_key_heads linear_num_value_heads index_n_heads mamba_n_heads mamba_num_heads""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth
    num_decoder_layers num_encoder_layers num_blocks""".split()  # noqa: SIM905

# Far from 1, so that a transform that is missed or misread shows.
_TRANSFORMS = {
    "final_logit_softcapping": 0.3,
    "logits_soft_cap": 0.3,
    "output_logit_soft_cap": 0.3,
    "logit_scale": 1.7,
    "logits_scaling": 1.7,
    "lm_head_multiplier": 1.7,
    "output_multiplier": 1.7,
    "output_router_logits": True,
}

_UNSET = """head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts
    unpadded_vocab_size""".split()  # noqa: SIM905

# For the types whose defaults are incomplete, or whose sizes depend on each other.
_NO_ROUTER = {"output_router_logits": False}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_QWEN4 = {f"indexer_{name}": value for name, value in _INDEXER.items()}
_PICTURE = {"image_token_index": 2, "vision_config": {"image_size": 16, "patch_size": 8}}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {
        "use_cache": False,
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config": {"hidden_size_global": 64},
        "decoder_config": {"hidden_size_global": 64},
    },
    "chameleon": {
        "vocabulary_map": {"<image>": 2, "IMGIMGBZ": VOCAB - 1},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 8},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": _NO_ROUTER | {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "doge": _NO_ROUTER,
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1, "mask_token_id": 2},
    "gemma3": _PICTURE | {"mm_tokens_per_image": 4},
    "git": {"vision_config": _PICTURE["vision_config"]},
    "glm4v": {"text_config": _MROPE},
    "granitemoe": _NO_ROUTER,
    "granitemoe_swa": _NO_ROUTER,
    "granitemoehybrid": _NO_ROUTER | {"layer_types": ["mamba", "attention"]},
    "granitemoeshared": _NO_ROUTER,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_tok": 2, "linear_head_dim": 16, "linear_num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llava": _PICTURE,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "paligemma": _PICTURE,
    "qwen2_5_vl": {"text_config": _MROPE},
    "qwen2_vl": {"text_config": _MROPE},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": 4,
        "hidden_dropout_prob": 0.0,  # It seeds its dropout by itself.
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(kind, **overrides):
    if kind not in transformers.CONFIG_MAPPING and transformers.__version__.startswith("4."):
        pytest.skip(f"{kind} is newer than transformers {transformers.__version__}")
    default = transformers.AutoConfig.for_model(kind)
    fields = _shrink(default)
    for name, value in copy.deepcopy(_SPECIAL.get(kind, {}) | overrides).items():
        fields[name] = fields[name] | value if isinstance(fields.get(name), dict) else value
    return type(default)(**fields)


def _shrink(config, layers=2):
    fields = config.to_dict()
    depths = [fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)]
    small = {"decoder_start_token_id": 2} if fields.get("is_encoder_decoder") else {}
    for name, value in fields.items():
        part = config.__dict__.get(name)
        if isinstance(part, transformers.PretrainedConfig):
            small[name] = {"model_type": part.model_type} | _shrink(part)
        elif name in _TRANSFORMS:
            small[name] = _TRANSFORMS[name]
        elif name in _SMALL and (isinstance(value, int) or name in _UNSET):
            small[name] = _SMALL[name]
        elif name in _DEPTHS and isinstance(value, int):
            small[name] = layers
        elif isinstance(value, list) and len(value) > layers and len(value) in depths:
            others = [entry for entry in value if entry != value[0]]  # one layer of each kind
            small[name] = [value[0], others[0] if others else value[0]]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            small[name] = value if value < 3 else 2
        elif name == "is_decoder" and not fields.get("is_encoder_decoder"):
            small[name] = True
    if "qk_rope_head_dim" in small:
        small.pop("head_dim", None)
    return small


def build(kind="llama", auto=transformers.AutoModelForCausalLM, **overrides):
    """A tiny model in training mode. The same arguments give the same weights."""
    config = small_config(kind, **overrides)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in auto.from_config(config).parameters())
    if size > 100e6:
        raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config).float()
    head = model.get_output_embeddings()
    for parameter in () if head is None else head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)  # a bias of zeros would hide its own absence
    for name, vector in (*model.named_buffers(), *model.named_parameters()):
        if name in ("final_logits_bias", "lm_head.bias"):  # added after the head, by BART and ESM
            torch.nn.init.normal_(vector, std=0.1)
    return model.to(DEVICE).train()


def batch(rows=2, length=12, seed=0):
    """Random tokens, with a prompt of another length masked in each row."""
    ids = torch.randint(3, VOCAB - 3, (rows, length), generator=torch.Generator().manual_seed(seed))
    labels = ids.masked_fill(torch.arange(length) < 1 + 3 * torch.arange(rows)[:, None], -100)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return {name: values.to(DEVICE) for name, values in inputs.items()}


def tokenizer(**options):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<bos>", "<eos>", *(f"w{index}" for index in range(3, VOCAB - 1)), "<mask>"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
        **options,
    )


FAMILIES = {
    "": transformers.AutoModelForCausalLM,
    "image": transformers.AutoModelForImageTextToText,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "masked": transformers.AutoModelForMaskedLM,
}


def example(name):
    """A model and its inputs. "llava" names a causal type, and "llava+image" one of `FAMILIES`."""
    kind, _, family = name.partition("+")
    inputs = batch()
    if kind in ("gemma3", "git", "llava", "paligemma"):
        inputs["pixel_values"] = torch.linspace(-1, 1, 1536, device=DEVICE).view(2, 3, 16, 16)
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        inputs["input_ids"][:, :4] = 2
    options = {"is_decoder": False} if family == "masked" else {}
    return build(kind, FAMILIES[family], **options), inputs


def step(model, inputs, call=None):
    """The output and the gradients of one seeded step."""
    torch.manual_seed(1)
    model.zero_grad(set_to_none=True)
    output = (model if call is None else call)(**inputs)
    output.loss.backward()
    return output, {x: y.grad for x, y in model.named_parameters() if y.grad is not None}


def policy_step(model):
    """For `step`: a loss that plain PyTorch code computes from the logits, outside the model."""

    def call(**inputs):
        if not getattr(model.config, "is_encoder_decoder", False):  # which needs them as inputs
            del inputs["labels"]
        logits = model(**inputs).logits
        ids = inputs["input_ids"].repeat(1, logits.shape[1])[:, : logits.shape[1]]
        if model.config.model_type == "chameleon":  # It forbids classes, so plain entropy is NaN.
            return SimpleNamespace(loss=idioms.logprobs(logits, ids).mean())
        return SimpleNamespace(loss=idioms.policy_step(logits, ids)[0].mean())

    return call


def errors(ours, stock):
    """The relative errors of the loss and of the worst gradient, for two results of `step`."""
    (output, gradients), (stock_output, stock_gradients) = ours, stock
    assert gradients.keys() == stock_gradients.keys()
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 1e-3 * max(gradient.norm() for gradient in stock_gradients.values())
    each = [
        (gradients[name] - expected).norm() / expected.norm().clamp(min=floor)
        for name, expected in stock_gradients.items()
    ]
    return (output.loss / stock_output.loss - 1).abs().item(), torch.stack(each).max().item()


def agree(ours, stock):
    loss_error, grad_error = errors(ours, stock)
    return loss_error < 1e-5 and grad_error < 1e-4


def assert_same(ours, stock):
    assert agree(ours, stock), errors(ours, stock)


@contextlib.contextmanager
def moved(model):
    """A list that receives the change of each weight when the block ends."""
    before, changes = [x.detach().float().clone() for x in model.parameters()], []
    yield changes
    changes.extend(x.detach() - y for x, y in zip(model.parameters(), before, strict=True))


def movement_error(changes, expected):
    changes, expected = (torch.cat([x.flatten() for x in y]) for y in (changes, expected))
    return ((changes - expected).norm() / expected.norm()).item()


@contextlib.contextmanager
def our_warnings():
    """A list that receives the text of this library's warnings when the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages.extend(str(x.message) for x in caught if str(x.message).startswith("tokenloss"))
