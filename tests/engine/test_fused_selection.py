"""`sample` and `top_k` through the fused matmul, which here serves calls of any size."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tokenloss
from losses.draws import affordable, assert_distributed, check_logprobs, draw, repeated
from losses.likeliest import parts, verify
from meters import Meter
from ranks import launch
from reference import HERE, assert_identical, given, make
from tokenloss.engine import selection

TRITON = SimpleNamespace(device=HERE.device, backend="triton")
BF16, CLASSES = torch.bfloat16, 3_001


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    backend = pytest.importorskip("tokenloss.backends.triton")
    if backend.TritonBackend(torch.device(HERE.device)).tiling is None:
        pytest.skip("this card has no fused matmul")
    monkeypatch.setattr(selection, "FEWEST_LOGITS", 0)
    spy, chunks = mock.Mock(), selection._chunks

    def noting(spec, table, fused, *others):
        if fused is not None:
            spy(fused)
        return chunks(spec, table, fused, *others)

    with (
        mock.patch.object(selection, "_chunks", noting),
        torch.no_grad(),
    ):
        yield spy


def head(dtype=BF16, kind="peaked", **options):
    return make(TRITON, "linear", dtype, kind, **{"tokens": (2, 2), "classes": CLASSES} | options)


def test_the_distribution(fused):
    row = torch.full((CLASSES,), -math.inf)
    row[[0, 127, 128, 2048, CLASSES - 1]] = torch.tensor([-100, -101, -100.5, -99.5, -100])
    problem = repeated(TRITON, row.tolist(), affordable(TRITON, 20_000, 30), "linear", BF16)
    assert_distributed(draw(TRITON, problem), row.softmax(0))
    assert fused.called


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_logprob_of_a_draw(fused, dtype):
    problem = head(dtype, classes=301, bias=True, rank=4, scale=0.7, softcap=12.0, vocab_size=290)
    options = {"temperature": problem.uniform(0.3, 2)}
    drawn, logprobs = check_logprobs(TRITON, problem, **options).values()
    expected = tokenloss.logprobs(problem.lazy(), drawn, **options)
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)
    assert fused.called


@pytest.mark.parametrize(
    ("dtype", "kind"), [(BF16, "flat"), (BF16, "negative"), (torch.float16, "peaked")], ids=str
)
def test_the_likeliest_classes(fused, dtype, kind):
    problem = head(dtype, kind, rank=4, scale=0.7, vocab_size=CLASSES - 9)
    verify(problem, 3, temperature=problem.uniform(0.3, 2))
    assert fused.called


def test_classes_that_fp16_cannot_tell_apart(fused):
    weight = torch.zeros(3072, 8, dtype=BF16, device=HERE.device)
    weight[0, 0], weight[1:6, 0], weight[1:6, 1] = 30, 10, torch.tensor([1, 5, 2, 4, 3]) / 4096
    logits = tokenloss.linear(weight.new_ones(1, 8), weight, backend="triton")
    assert tokenloss.top_k(logits, 3).ids.tolist() == [[0, 2, 4]]
    assert fused.called


def test_a_confident_class_keeps_its_logprob(fused):
    row = torch.full((1, CLASSES), -200.0)
    row[0, 5], row[0, -1] = 1, 21
    logits = given(TRITON, row, [0], "linear", BF16).lazy()
    for ids, logprobs in tokenloss.sample(logits), parts(tokenloss.top_k(logits, 1)):
        assert ids.item() == CLASSES - 1
        assert logprobs.item() == pytest.approx(-math.exp(-20), rel=1e-4, abs=0)
    assert fused.call_count == 2


def test_a_tiny_temperature_is_greedy():
    problem = head()
    drawn, logprobs = tokenloss.sample(problem.lazy(), temperature=1e-6)
    assert drawn.equal(tokenloss.top_k(problem.lazy(), 1, temperature=1e-6).ids[..., 0])
    assert not logprobs.any()


def test_a_broken_row_shows_in_its_own_logprobs():
    problem = head(tokens=(2,))
    problem.tensors["hidden"][0, 0] = math.nan
    for ids, logprobs in (
        tokenloss.sample(problem.lazy()),
        parts(tokenloss.top_k(problem.lazy(), 3)),
    ):
        assert logprobs[0].isnan().all()
        assert logprobs[1].isfinite().all()
        assert ((ids >= 0) & (ids < CLASSES)).all()


def test_chunks_within_a_budget(fused):
    problem, budget = head(tokens=(12,)), 220_000
    expected = parts(tokenloss.top_k(problem.lazy(), 3))
    problem.options["memory_budget"] = budget
    with Meter() as meter:
        found = parts(tokenloss.top_k(problem.lazy(), 3))
        drawn, logprobs = tokenloss.sample(problem.lazy())
    assert meter.peak <= budget
    assert fused.call_count == 3
    assert fused.call_args_list[1].args[0].rows < 12
    assert_identical(found, expected)
    torch.testing.assert_close(logprobs, tokenloss.logprobs(problem.lazy(), drawn))


def test_compiled(fused):
    def function(hidden, weight):
        logits = tokenloss.linear(hidden, weight, backend="triton")
        return parts(tokenloss.top_k(logits, 2)), tokenloss.sample(logits, temperature=1e-4)

    inputs = head().tensors.values()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(*inputs), function(*inputs))
    assert fused.call_count == 4


def split_choices():
    torch.set_grad_enabled(False)
    selection.FEWEST_LOGITS = 0
    hidden, weight = head(classes=2 * CLASSES).tensors.values()
    exact = (hidden.double() @ weight.double().T).log_softmax(-1).float()
    own = weight.chunk(2)[dist.get_rank()]
    logits = tokenloss.linear(hidden, own, group=dist.group.WORLD, backend="triton")
    cached, (drawn, logprobs) = tokenloss.top_k(logits, 3), tokenloss.sample(logits)
    torch.testing.assert_close(parts(cached), exact.topk(3)[::-1])
    torch.testing.assert_close(logprobs, exact.gather(-1, drawn[..., None])[..., 0])


def test_a_split_vocabulary():
    launch(split_choices, 2, gpu=HERE.device == "cuda")


@pytest.mark.gpu
def test_real_sizes(fused):
    problem = head(tokens=(2, 131), width=320, classes=50_257)
    check_logprobs(TRITON, problem)
    verify(problem, 64)
    assert fused.called
