"""A head that is called on its own, and models that have several."""

import copy
import gc
import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import tokenloss
from hf.models import DEVICE, VOCAB, assert_same, batch, build, our_warnings, step
from lazy import idioms
from meters import Meter
from tokenloss import hf

HIDDEN = torch.linspace(-1, 1, 3 * 64, device=DEVICE).view(3, 64)


def small():
    return build(num_hidden_layers=1)


def lens(model):
    """A loss on the head's reading of every layer."""

    def call(input_ids, labels, **_):
        layers = model.get_decoder()(input_ids, output_hidden_states=True).hidden_states
        logits = [model.get_output_embeddings()(hidden) for hidden in layers]
        terms = [idioms.ce(z, labels) + idioms.entropy(z).mean() for z in logits]
        return SimpleNamespace(loss=sum(terms))

    return call


def chunk_loop(model, reentrant=None):
    def part(hidden, labels):
        return idioms.ce(model.lm_head(hidden), labels, reduction="sum")

    def call(input_ids, labels, **_):
        hidden = model.model(input_ids).last_hidden_state
        chunks = zip(hidden.split(6, 1), labels.split(6, 1), strict=True)
        if reentrant is None:
            return SimpleNamespace(loss=sum(part(*x) for x in chunks))
        losses = [checkpoint(part, *x, use_reentrant=reentrant) for x in chunks]
        return SimpleNamespace(loss=sum(losses))

    return call


def assert_exact(model, exact, inputs, caller=lambda model: model):
    assert_same(step(model, inputs, caller(model)), step(exact.double(), inputs, caller(exact)))


CALLERS = {
    "a logit lens": lens,
    "a chunk loop": chunk_loop,
    "checkpointed chunks": lambda model: chunk_loop(model, False),
    "reentrant chunks": lambda model: chunk_loop(model, True),
}


@pytest.mark.parametrize("name", CALLERS)
def test_each_call_of_the_head_is_fused_and_counted_once(name):
    model = hf.enable(small(), strict=True)
    assert_exact(model, small(), batch(), CALLERS[name])
    assert (hf.status(model).fused, hf.status(model).unfused) == (2, 0)


def test_a_loop_over_small_chunks_holds_no_gradient_of_the_weight_for_each():
    model = hf.enable(build(num_hidden_layers=1, vocab_size=4096), backend="torch")
    chunks = torch.randn(32, 2, 64, device=DEVICE, requires_grad=True)
    labels = torch.tensor([1, 5], device=DEVICE)
    with Meter() as meter:
        sum(idioms.ce(model.lm_head(chunk), labels) for chunk in chunks).backward()
    assert meter.peak < 16 * model.lm_head.weight.nbytes


@pytest.mark.parametrize("enable_first", [False, True])
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_a_head_that_peft_has_wrapped(option, enable_first):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["v_proj"], "init_lora_weights": False} | {option: ["lm_head"]}
    model = hf.enable(small(), strict=True) if enable_first else small()
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    exact = hf.disable(copy.deepcopy(model))
    assert_exact(model if enable_first else hf.enable(model, strict=True), exact, batch(), lens)
    assert (hf.status(model).fused, hf.status(model).bytes_avoided) == (2, 24 * VOCAB * 4)


def test_the_models_settings_apply():
    model = hf.enable(small())
    with our_warnings() as warnings:
        model.lm_head(HIDDEN).tril()
    assert len(warnings) == 1
    assert hf.status(model).reasons == ("the code uses tril on the logits",)
    with pytest.raises(RuntimeError, match="tril"):
        hf.enable(model, strict=True).lm_head(HIDDEN).tril()
    with pytest.raises(ValueError, match="memory_budget"):
        hf.enable(model, memory_budget=1).lm_head(HIDDEN).logsumexp(-1)


def test_a_head_that_cannot_be_fused_says_so():
    model = small()
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())
    with pytest.raises(RuntimeError, match=r"not a plain nn\.Linear"):
        hf.enable(model, strict=True).lm_head(HIDDEN)


def test_a_head_gives_real_logits_unless_its_model_gives_lazy_ones():
    model, seen = hf.enable(small()), []
    head = model.lm_head
    assert isinstance(head(HIDDEN), tokenloss.Logits)
    seen.append(copy.deepcopy(head)(HIDDEN))
    with model.model.register_forward_hook(lambda *_: seen.append(head(HIDDEN))):
        model.generate(batch()["input_ids"], max_new_tokens=1)
    seen.append(hf.enable(model, lazy=False).lm_head(HIDDEN))
    seen.append(hf.disable(hf.enable(model)).lm_head(HIDDEN))
    hf.enable(model).lm_head = nn.Linear(64, VOCAB)
    seen.append(head(HIDDEN))
    assert [type(x) for x in seen] == [torch.Tensor] * 5


def test_a_compiled_function_may_call_the_head():
    torch.compiler.reset()
    model = hf.enable(small(), strict=True)
    labels = torch.tensor([1, 5, 9], device=DEVICE)

    def loss(hidden):
        return idioms.ce(model.lm_head(hidden), labels)

    found = torch.compile(loss, backend="eager", fullgraph=True)(HIDDEN)
    expected = idioms.ce(HIDDEN.double() @ model.lm_head.weight.double().T, labels)
    torch.testing.assert_close(found, expected.float())
    assert hf.status(model).fused == 1


class Foresighted(transformers.PreTrainedModel):
    """It predicts three tokens. Its byte vocabulary is as large as some of its other widths."""

    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        torch.manual_seed(0)
        self.embed_tokens = nn.Embedding(VOCAB, 16)
        self.widen, self.narrow = nn.Linear(16, 2 * VOCAB), nn.Linear(2 * VOCAB, 16)
        self.lm_head = nn.Linear(16, VOCAB)
        heads = (nn.Sequential(nn.Linear(16, 16), nn.Linear(16, VOCAB)) for _ in range(2))
        self.later = nn.ModuleList(heads)
        self.to(DEVICE)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.narrow(self.widen(self.embed_tokens(input_ids)).tanh())
        logits = [head(hidden) for head in (self.lm_head, *self.later)]
        losses = [idioms.ce(z[:, :-far], labels[:, far:]) for far, z in enumerate(logits, 1)]
        return CausalLMOutput(loss=sum(losses), logits=torch.stack(logits))


def musicgen():
    sizes = {"hidden_size": 32, "ffn_dim": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.MusicgenDecoderConfig(
        vocab_size=VOCAB,
        num_codebooks=3,
        pad_token_id=VOCAB,
        bos_token_id=VOCAB,
        dropout=0.0,
        **sizes,
    )
    torch.manual_seed(0)
    labels = batch(rows=6)["labels"].view(2, 12, 3)
    return transformers.MusicgenForCausalLM(config).to(DEVICE), {"labels": labels}


def dia():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    across = {
        f"cross_{name}": sizes[name] for name in sizes if "head" in name or name == "hidden_size"
    }
    config = transformers.DiaConfig(
        encoder_config=sizes,
        decoder_config=sizes | across | {"vocab_size": VOCAB, "num_channels": 3},
        delay_pattern=[0, 1, 2],
    )
    torch.manual_seed(0)
    codes = batch(rows=6)
    inputs = {"input_ids": batch()["input_ids"], "labels": codes["labels"]}
    model = transformers.DiaForConditionalGeneration(config).to(DEVICE)
    return model, inputs | {"decoder_input_ids": codes["input_ids"].view(2, 12, 3)}


SEVERAL = {"future tokens": lambda: (Foresighted(), batch()), "musicgen": musicgen, "dia": dia}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", SEVERAL)
def test_every_head_of_a_model_is_fused(name, lazy):
    (model, inputs), (exact, _) = SEVERAL[name](), SEVERAL[name]()
    ours, expected = (
        step(hf.enable(model, lazy=lazy, strict=True), inputs),
        step(exact.double(), inputs),
    )
    assert_same(ours, expected)
    assert (hf.status(model).fused, hf.status(model).bytes_avoided) == (1, 3 * 24 * VOCAB * 4)
    if lazy:
        entropies = (idioms.entropy(x[0].logits).float() for x in (ours, expected))
        torch.testing.assert_close(*entropies)
        assert hf.verify(model, inputs).fused


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_heads_of_a_copy_belong_to_the_copy(clone):
    model = hf.enable(Foresighted())
    twin = clone(model)
    for head in twin.lm_head, *twin.later:
        assert isinstance(head(HIDDEN[:, :16]), tokenloss.Logits)
    assert (hf.status(twin).fused, hf.status(model).fused) == (3, 0)
    assert b"tokenloss" not in pickle.dumps(hf.disable(twin))


def test_a_model_that_shares_the_head_gets_no_estimate():
    stock, other = small(), small()
    other.lm_head = stock.lm_head
    expected = step(stock, batch())
    hf.enable(other, grad_samples=2)
    assert_same(step(stock, batch()), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "use",
    [
        lambda head: torch.export.export(head, (HIDDEN,)).module()(2 * HIDDEN),
        lambda head: torch.jit.trace(head, HIDDEN, check_trace=False)(2 * HIDDEN),
        lambda head: torch.func.jacrev(head)(HIDDEN[0]),
    ],
    ids=["export", "trace", "jacrev"],
)
def test_other_tracers_get_real_logits(use):
    model = small()
    expected = use(model.lm_head)
    torch.testing.assert_close(use(hf.enable(model, strict=True).lm_head), expected)


@pytest.mark.filterwarnings("ignore:tokenloss")
def test_a_hook_may_store_the_gradient_for_later():
    found = []
    for model in small(), hf.enable(small()):
        output = model(**batch())
        output.logits.register_hook(found.append)
        output.loss.backward()
    torch.testing.assert_close(found[1] * 1, found[0])


def with_another_weight(layer):
    """As code that tries out a weight does, without touching the original."""
    other = copy.copy(layer)
    other._parameters = layer._parameters | {"weight": nn.Parameter(2 * layer.weight.detach())}
    return other


def test_a_shallow_copy_of_a_head_runs_the_copy():
    head = hf.enable(small(), strict=True).lm_head
    other = with_another_weight(head)
    other(HIDDEN).sum().backward()
    assert head.weight.grad is None
    torch.testing.assert_close(other.weight.grad, HIDDEN.sum(0).expand_as(head.weight))


def test_a_shallow_copy_of_a_model_runs_the_copy_and_outlives_the_original():
    def changed(model):
        other = copy.copy(model)
        other._modules = model._modules | {"lm_head": with_another_weight(model.lm_head)}
        return other

    ours, stock = changed(hf.enable(small(), strict=True)), changed(small())
    assert_same(step(ours, batch()), step(stock, batch()))
    assert_same(step(pickle.loads(pickle.dumps(ours)), batch()), step(stock, batch()))
    assert hf.status(ours).fused == 1


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("unwraps", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_itself_after_accelerate_has_added_autocast(accelerator, clone, unwraps, lazy):
    model = accelerator.prepare(hf.enable(small(), lazy=lazy, strict=True))
    if unwraps:
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert inspect.signature(model.forward) == inspect.signature(small().forward)
    other, expected = clone(model), model(**batch()).loss
    nn.init.zeros_(model.lm_head.weight)
    output, gradients = step(other, batch())
    torch.testing.assert_close(output.loss, expected, rtol=1e-2, atol=0)  # A pickle drops autocast.
    assert "lm_head.weight" in gradients
    assert model.lm_head.weight.grad is None
    assert (hf.status(other).fused, hf.status(other).unfused) == (1, 0)


def test_a_prepared_model_compiles_into_one_graph(accelerator):
    torch.compiler.reset()
    model = accelerator.prepare(hf.enable(small(), lazy=False, strict=True))
    inputs = {"input_ids": batch()["input_ids"], "labels": batch()["labels"], "use_cache": False}
    loss = torch.compile(lambda: model(**inputs).loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        loss(), model(**inputs).loss, rtol=torch.finfo(torch.bfloat16).eps, atol=0
    )


def test_unfused_code_in_one_compiled_graph_is_counted():
    torch.compiler.reset()
    model, ids = hf.enable(small()), batch()["input_ids"]

    def call(model):
        return model(ids, use_cache=False).logits.softmax(-1).square().sum()

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    with our_warnings() as warnings:
        found = [compiled(model) for _ in range(3)]
    torch.testing.assert_close(found, [call(small())] * 3)
    gc.collect()  # The compiler's garbage holds back the count of one call.
    assert (len(warnings), hf.status(model).fused, hf.status(model).unfused) == (1, 0, 3)
