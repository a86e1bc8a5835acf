"""The plans that a Hopper card gets, from shapes alone."""

import itertools

import pytest
import torch

import tokenloss
from tokenloss.engine import plan
from tokenloss.engine.spec import Reduction, WeightedSum
from tokenloss.tokens import Tokens

GIB = 2**30


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    backend = pytest.importorskip("tokenloss.backends.triton").TritonBackend(torch.device("meta"))
    monkeypatch.setattr(plan, "backend_for", lambda spec: backend)
    monkeypatch.setattr(plan, "_plans", {})


def plan_for(
    tokens, width=4096, classes=128_256, scalar=True, frozen=False, dtype=torch.bfloat16, **options
):
    needs_grad = options.pop("needs_grad", (True, not frozen, False, False, False))
    hidden, weight = (
        torch.empty(rows, width, dtype=dtype, device="meta") for rows in (tokens, classes)
    )
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    is_frugal = options.pop("is_frugal", False)
    spec = Tokens(tokenloss.linear(hidden, weight, **options), target).spec(("logprob",))
    spec = spec._replace(options=spec.options._replace(is_frugal=is_frugal))
    mean = Reduction(WeightedSum(("logprob",)), (-1.0,), None) if scalar else None
    return plan.plan_for(spec, needs_grad, mean, "eager").chunking(spec, tokens, tokens)


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({}, "stream"),
        ({"scalar": False}, "keep"),
        ({"scalar": False, "classes": 1_000_000}, "recompute"),
        ({"scalar": False, "classes": 256_000, "frozen": True}, "stream"),
        ({"dtype": torch.float16}, "keep"),
        ({"dtype": torch.float16, "classes": 256_000}, "stream"),
        ({"dtype": torch.float16, "frozen": True}, "stream"),
        ({"memory_budget": "384MiB"}, "stream"),
        ({"memory_budget": "128MiB"}, "recompute"),
        ({"scalar": False, "frozen": True}, "keep"),
    ],
    ids=str,
)
def test_the_schedule(options, schedule):
    assert plan_for(8192, **options).schedule == schedule


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("tokens", [512, 2048, 8192])
def test_a_call_in_place_of_trls_holds_little(tokens, frozen):
    found = plan_for(tokens, 1024, 151_936, scalar=False, frozen=frozen, is_frugal=True)
    assert found.held <= 0.3 * GIB


def test_a_scalar_loss_streams_in_four_chunks_that_need_no_fp32_sum():
    found, gradients = plan_for(8192), (8192 + 128_256) * 4096 * 2
    assert found.count_chunks(8192) == found.rounded_sums == 4
    assert found.held + gradients <= 1.61 * GIB


@pytest.mark.parametrize("tokens", [512, 2049, 4000])
def test_a_small_batch_is_one_chunk(tokens):
    assert plan_for(tokens).count_chunks(tokens) == 1


def test_a_budget_takes_more_chunks_before_it_takes_a_fourth_matmul():
    found = plan_for(8192, memory_budget="512MiB")
    assert found.schedule == "stream"
    assert 4 < found.count_chunks(8192) <= found.rounded_sums


@pytest.mark.parametrize("classes", [32_000, 128_256, 262_144])
def test_what_is_computed_again_grows_without_a_cliff(classes):
    counts = [round(4096 * 1.02**step) for step in range(180)]
    matmuls = [4 - min(plan_for(x, classes=classes, scalar=False).kept / x, 1) for x in counts]
    assert (matmuls[0], matmuls[-1]) == (3, 4)
    assert all(after / before < 1.03 for before, after in itertools.pairwise(matmuls))


@pytest.mark.parametrize(("width", "classes"), [(4096, 128_256), (1024, 151_936)])
def test_a_micro_batch_that_accumulates_takes_three_matmuls_and_little_memory(width, classes):
    found, hidden_gradient = plan_for(2048, width, classes, accumulate=True), 2048 * width * 2
    assert (found.kept, found.backward_rows) == (2048, 2048)
    assert found.held + hidden_gradient <= 0.7 * GIB


@pytest.mark.parametrize("tokens", [8192, 12_000, 16_384, 32_768, 50_000])
def test_a_call_that_accumulates_avoids_an_fp32_sum(tokens):
    found = plan_for(tokens, accumulate=True)
    assert found.count_chunks(tokens) <= 2


@pytest.mark.parametrize(("width", "classes"), [(4096, 128_256), (1024, 151_936)])
def test_a_call_without_gradients_takes_little_memory(width, classes):
    found = plan_for(16_384, width, classes, needs_grad=(False,) * 5)
    assert (found.schedule, found.rows) == ("forward", 4096)
    assert found.held <= 0.15 * GIB


def test_a_larger_budget_keeps_more():
    kept = [plan_for(8192, scalar=False, memory_budget=f"{x}GiB").kept for x in (1, 1.5, 2, 3)]
    assert 0 < kept[0] < kept[1] < kept[2] < kept[3] == 8192


@pytest.mark.parametrize("scalar", [True, False])
def test_memory_is_bounded_as_tokens_grow(scalar):
    assert max(plan_for(2**power, scalar=scalar).held for power in range(21)) < 4 * GIB


@pytest.mark.parametrize("scalar", [True, False])
@pytest.mark.parametrize(("tokens", "least"), [(1, 25), (777, 26), (8192, 28), (100_001, 31)])
def test_every_budget_is_kept(tokens, least, scalar):
    for budget in (2**power for power in range(least, 35)):
        assert plan_for(tokens, scalar=scalar, memory_budget=budget).held <= budget
