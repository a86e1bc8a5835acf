"""The plans that a Hopper card gets, from shapes alone."""

import pytest
import torch

import tokenloss
from tokenloss.engine import plan
from tokenloss.engine.costs import count_costs, schedules
from tokenloss.tokens import Tokens

GIB = 2**30


def plan_for(tokens, width=4096, classes=128_256, scalar=True, frozen=False, **options):
    backend = pytest.importorskip("tokenloss.backends.triton").TritonBackend(torch.device("meta"))
    hidden, weight = (
        torch.empty(rows, width, dtype=torch.bfloat16, device="meta") for rows in (tokens, classes)
    )
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    job = Tokens(tokenloss.linear(hidden, weight, **options), target).job(("logprob",))
    needs = True, not frozen, False, False, False
    return plan.make_plan(count_costs(job, backend, needs, schedules(job, needs, scalar)))


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({}, "stream"),
        ({"scalar": False}, "keep"),
        ({"scalar": False, "classes": 256_000}, "recompute"),
        ({"scalar": False, "classes": 256_000, "frozen": True}, "stream"),
        ({"memory_budget": "384MiB"}, "recompute"),
    ],
    ids=str,
)
def test_the_schedule(options, schedule):
    assert plan_for(8192, **options).schedule == schedule


@pytest.mark.parametrize("scalar", [True, False])
def test_memory_is_bounded_as_tokens_grow(scalar):
    assert max(plan_for(2**power, scalar=scalar).held for power in range(21)) < 4 * GIB


@pytest.mark.parametrize("scalar", [True, False])
@pytest.mark.parametrize(("tokens", "least"), [(1, 25), (777, 26), (8192, 28), (100_001, 31)])
def test_every_budget_is_kept(tokens, least, scalar):
    for budget in (2**power for power in range(least, 35)):
        assert plan_for(tokens, scalar=scalar, memory_budget=budget).held <= budget
