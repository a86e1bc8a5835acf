"""A tiny model, a tokenizer and data, all made here so that nothing is downloaded."""

import json

import torch

from frameworks.comparison import CLASSES, LENGTH, ROWS, WIDTH

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
CHAT = "{% for m in messages %}{{ m['content'] }} {{ eos_token }} {% endfor %}"


def model(kind="llama", seed=0, **settings):
    """Its head is far from flat, so that a wrong scale or softcap shows."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": WIDTH}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **{"vocab_size": CLASSES} | sizes | ids | settings)
    made = AutoModelForCausalLM.from_config(config)
    torch.nn.init.normal_(made.lm_head.weight, std=0.5)
    return made


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*SPECIAL.values(), *(f"w{at}" for at in range(len(SPECIAL), CLASSES))]
    inner = Tokenizer(models.WordLevel({x: at for at, x in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=CHAT, **SPECIAL)


def save(folder, kind="llama", **settings):
    model(kind, **settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def batch(seed=0):
    """Token ids, and labels that leave out a prompt of a different length in each row."""
    ids = torch.randint(4, CLASSES, (ROWS, LENGTH), generator=torch.Generator().manual_seed(seed))
    return ids, ids.where(torch.arange(LENGTH) > 9 * torch.arange(ROWS)[:, None], -100)


def write_examples(path, example):
    """Writes 16 lines of JSON, each `example(prompt, answer, other_answer, is_good)`."""
    torch.manual_seed(0)

    def words(count):
        return " ".join(f"w{x}" for x in torch.randint(4, CLASSES, (count,)).tolist())

    # Some frameworks compute no logits for a prompt, so the answers alone fill LENGTH tokens.
    lines = (example(words(5 + at), words(LENGTH), words(LENGTH), at % 3 > 0) for at in range(16))
    path.write_text("\n".join(map(json.dumps, lines)))
    return str(path)
