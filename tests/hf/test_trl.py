import inspect
import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch

from hf.models import DEVICE, VOCAB, assert_same, batch, build, movement_error, our_warnings, step
from tokenloss import hf
from tokenloss.logits import describe_head

trl = pytest.importorskip("trl")
pytest.importorskip("datasets")
utils = pytest.importorskip("trl.trainer.utils")
distillation = pytest.importorskip("trl.trainer.distillation_trainer")

from trl.kernels.chunked_divergence import ChunkedDivergenceFunction  # noqa: E402
from trl.kernels.chunked_logprob import ChunkedLogProbFunction  # noqa: E402

from hf.trl_trainers import distill, dpo, grpo, kto, rloo, sft, train  # noqa: E402

OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# What follows the arguments of TRL 1.20: nothing, or a `vocab_size`.
PADDING = [()]
if "vocab_size" in inspect.signature(ChunkedLogProbFunction.forward).parameters:
    PADDING.append((VOCAB - 3,))


@pytest.fixture(autouse=True)
def heads(monkeypatch):
    """Starts from TRL's own functions, and lists the options of each head that is fused."""
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", ChunkedLogProbFunction)
    monkeypatch.setattr(distillation, "ChunkedDivergenceFunction", ChunkedDivergenceFunction)
    found = []
    monkeypatch.setattr(
        hf.trl_functions, "describe_head", lambda *x, **y: found.append(y) or describe_head(*x, **y)
    )
    return found


def head(width, tokens=6):
    shapes = (tokens, width), (VOCAB, width), (VOCAB,)
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def assert_serves(heads, function, leaves, *arguments):
    """Our function gives the outputs of TRL's, and its gradients under random upstream ones."""
    results = []
    for _ in "stock", "ours":
        torch.manual_seed(1)
        outputs = function().apply(*leaves, *arguments)
        tracked = [x for x in outputs if x is not None and x.requires_grad]
        gradients = torch.autograd.grad(tracked, leaves, [torch.randn_like(x) for x in tracked])
        results.append((outputs, gradients))
        assert bool(heads) == (len(results) == 2)
        hf.enable_trl()
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("outputs", [("log_probs",), OUTPUTS])
@pytest.mark.parametrize(("support", "score"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("padding", PADDING)
def test_logprobs_and_statistics(outputs, support, score, padding, heads):
    torch.manual_seed(0)
    hidden, weight, bias = leaves = head(8)
    targets = torch.tensor([5, 9, 0, 7, 7, 0], device=DEVICE)
    targets[-1] = (hidden[-1] @ weight.T + bias)[:-3].argmax()
    # Full, padded, all repeats (TRL's masked rows), repeated, the target alone, the likeliest.
    ids = [[1, 5, 2, 127], [9, 4, -1, -1], [0, 0, 0, 0], [3, 7, 3, 8], [7, -1, -1, -1]]
    ids = torch.tensor([*ids, [targets[-1], 1, 2, -1]], device=DEVICE)
    extra = ids if support else None, ids[:, :3] if score else None
    settings = targets, 0.7, 64, 5.0, 0.5, outputs, *extra, *padding
    assert_serves(heads, lambda: utils._ChunkedLogProbFunction, leaves, *settings)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("padding", PADDING)
def test_divergence(beta, padding, heads):
    torch.manual_seed(0)
    settings = *head(12), beta, 1.5, 0.5, 5.0, 0.8, None, *padding
    assert_serves(heads, lambda: distillation.ChunkedDivergenceFunction, head(8), *settings)


def test_no_live_token():
    hf.enable_trl()
    leaves, targets = head(8, tokens=0), torch.zeros(0, dtype=torch.long, device=DEVICE)
    logprobs = utils._ChunkedLogProbFunction.apply(*leaves, targets, 1.0, 64)[0]
    assert not torch.autograd.grad(logprobs.sum(), leaves[1])[0].any()


@pytest.mark.parametrize("make", [sft, dpo, kto, grpo, rloo, distill])
def test_enable_alone_fuses_a_trainer(make, tmp_path, heads):
    stock, stock_log, _ = train(make, tmp_path)
    assert not heads
    with our_warnings() as warnings:
        ours, log, trainer = train(
            make, tmp_path, lambda x: hf.enable(x, strict=True, memory_budget="64MiB")
        )
    assert not warnings
    status = hf.status(trainer.model)
    assert status.fused >= 4
    assert status.bytes_avoided > 0
    assert set(status.reasons) <= {"generate()"}
    assert heads[0]["memory_budget"] == "64MiB"
    assert movement_error(ours, stock) < 1e-4
    assert log == pytest.approx(stock_log, rel=1e-3, abs=1e-5)


def test_enable_trl_fuses_a_model_that_is_not_enabled(tmp_path, heads):
    stock = train(sft, tmp_path)[0]
    hf.enable_trl()
    assert movement_error(train(sft, tmp_path)[0], stock) < 1e-4
    assert len(heads) == 4


def trl_step(model):
    return step(model, batch() | {"fused_lm_head": True})


def with_trls_head(model):
    utils.add_fused_lm_head(model)
    return model


@pytest.mark.parametrize("lazy", [False, True])
def test_only_an_enabled_model_is_served(lazy, heads):
    model, other = with_trls_head(hf.enable(build(), lazy=lazy)), with_trls_head(build())
    ours = trl_step(model)
    assert_same(ours, trl_step(other))
    assert hf.status(model) == hf.Status(1, 0, (), mock.ANY)
    trl_step(hf.disable(model))
    assert len(heads) == 1


def test_sampled_gradients_leave_the_entropy_exact():
    results = []
    for model in hf.enable(build(), strict=True, grad_samples=4), build():
        utils.add_fused_lm_head(model, outputs=("log_probs", "entropy"))
        output, weight = model(**batch(), fused_lm_head=True), model.lm_head.weight
        (of_entropy,) = torch.autograd.grad(output.entropy.sum(), weight, retain_graph=True)
        results.append(
            (output.loss, output.entropy, of_entropy, *torch.autograd.grad(output.loss, weight))
        )
    ours, stock = results
    torch.testing.assert_close(ours[:3], stock[:3])
    assert 1e-2 < (ours[3] - stock[3]).norm() / stock[3].norm() < 1


def test_peft_calls_the_forward_that_trl_put_on_an_enabled_model():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    ours, stock = (
        peft.get_peft_model(with_trls_head(prepare(build())), config)
        for prepare in (hf.enable, lambda model: model)
    )
    assert_same(trl_step(ours), trl_step(stock))
    assert hf.status(ours).fused == 1


def test_each_side_of_a_divergence_has_its_own_options_and_count(heads):
    student, teacher = (hf.enable(build(), memory_budget=x) for x in ("64MiB", "32MiB"))
    weights = [model.get_output_embeddings().weight for model in (student, teacher)]
    hidden, mask = torch.randn(2, 1, 3, 64, device=DEVICE), torch.ones(1, 3, device=DEVICE)
    distillation._chunked_divergence_loss(*hidden, *weights, mask, 0.5)
    assert [options["memory_budget"] for options in heads] == ["64MiB", "32MiB"]
    assert hf.status(student) == hf.status(teacher) == hf.Status(1, 0, (), 3 * VOCAB * 4)


def test_trl_may_be_imported_after_enable():
    code = f"""
import sys; sys.path = {sys.path}
from hf.models import batch, build
from tokenloss import hf
model = hf.enable(build())
assert "trl" not in sys.modules
from trl.trainer.utils import add_fused_lm_head
add_fused_lm_head(model)
model(**batch(), fused_lm_head=True)
assert hf.status(model).fused == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


class Packed(torch.nn.Parameter):
    """As a quantised weight is: a subclass."""


def test_a_head_that_cannot_be_fused_keeps_trls_code_and_says_so(heads):
    model = with_trls_head(hf.enable(build()))
    model.lm_head.weight.__class__ = Packed
    with pytest.warns(UserWarning, match="quantised"):
        assert_same(trl_step(model), trl_step(with_trls_head(build())))
    assert (hf.status(model).unfused, heads) == (1, [])
    with pytest.raises(RuntimeError, match="quantised"):
        trl_step(hf.enable(model, strict=True))


def test_a_new_keyword_is_accepted_until_it_is_used(monkeypatch):
    signature = inspect.signature(ChunkedLogProbFunction.forward)
    new = inspect.Parameter("margin", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=0.0)
    signature = signature.replace(parameters=[*signature.parameters.values(), new])
    monkeypatch.setattr(ChunkedLogProbFunction.forward, "__signature__", signature, raising=False)
    hf.enable_trl()
    hidden, weight, bias = head(8)
    arguments = hidden, weight, bias, torch.zeros(6, dtype=torch.long, device=DEVICE), 1.0, 64
    found = utils._ChunkedLogProbFunction.apply(*arguments, margin=0.0)[0]
    torch.testing.assert_close(found, (hidden @ weight.T + bias).log_softmax(-1)[:, 0])
    with pytest.raises(RuntimeError, match=r"passes 0\.5 as margin"):
        utils._ChunkedLogProbFunction.apply(*arguments, margin=0.5)


def test_a_missing_dependency_is_not_blamed_on_the_version():
    missing = ModuleNotFoundError("No module named 'datasets'", name="datasets")
    with (
        mock.patch("importlib.import_module", side_effect=missing),
        pytest.raises(ModuleNotFoundError, match="datasets"),
    ):
        hf.enable_trl()


@pytest.mark.parametrize("change", ["arguments", "missing"])
def test_another_interface_is_refused_and_trl_keeps_its_code(change, monkeypatch, heads):
    if change == "missing":
        monkeypatch.delattr(distillation, "ChunkedDivergenceFunction")
    else:
        monkeypatch.setattr(distillation.ChunkedDivergenceFunction, "forward", lambda ctx, x: x)
    with pytest.raises(RuntimeError, match=r"tested with: 1\.20 or 1\.21"):
        hf.enable_trl()
    trl_step(with_trls_head(build()))
    assert not heads
