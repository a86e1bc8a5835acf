"""What a call costs: matmuls are counted and memory is measured. Nothing is timed."""

import logging
import re
from types import SimpleNamespace

import pytest
import torch

import reference
import tokenloss
from meters import Meter, extra_bytes, least_budget, matmuls
from reference import check, interpreted, make, run
from schedules import forcing

CPU = SimpleNamespace(device="cpu", backend="torch")
MIB = 2**20


@pytest.mark.parametrize(
    ("loss", "frozen", "expected"),
    [
        (tokenloss.cross_entropy, (), 3),
        (tokenloss.cross_entropy, ("weight",), 2),
        (tokenloss.cross_entropy, ("hidden",), 2),
        (tokenloss.cross_entropy, ("hidden", "weight"), 1),
        (tokenloss.logprobs, (), 3),
        (tokenloss.logprobs, ("weight",), 2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_matmul_is_wasted(dtype, loss, frozen, expected):
    problem = make(CPU, dtype=dtype, tokens=(600,), frozen=frozen)
    assert matmuls(loss, problem) == expected
    with torch.no_grad():
        assert matmuls(loss, problem) == 1


@pytest.mark.parametrize(
    ("name", "loss", "frozen", "expected"),
    [
        ("keep", tokenloss.logprobs, (), 3),
        ("keep some", tokenloss.logprobs, (), 3 + 16 / 33),
        ("stream", tokenloss.cross_entropy, (), 3),
        ("stream", tokenloss.logprobs, ("weight",), 2),
        ("recompute", tokenloss.cross_entropy, (), 4),
        ("recompute", tokenloss.logprobs, (), 4),
    ],
)
def test_matmuls_of_each_schedule(name, loss, frozen, expected):
    with forcing(name):
        assert matmuls(loss, make(CPU, frozen=frozen)) == expected


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("stats", [(), ("entropy",)], ids=["plain", "entropy"])
def test_kept_and_recomputed_tokens_add_up(place, dtype, stats):
    problem = make(place, dtype=dtype, tokens=(6 if interpreted(place) else 96,), bias=True)
    arguments = tokenloss.token_stats, reference.token_stats, problem, problem.ignoring()
    with forcing("keep some"):
        check(*arguments, stats=stats)


def test_options_and_reported_statistics_cost_no_matmul():
    problem = make(CPU, softcap=12.0)
    options = {"z_loss": 0.1, "label_smoothing": 0.1, "return_stats": ("entropy", "argmax")}
    assert matmuls(tokenloss.cross_entropy, problem, **options) == 3


@pytest.mark.parametrize("loss", [tokenloss.cross_entropy, tokenloss.logprobs])
def test_masked_tokens_cost_no_matmul(schedule, loss):
    problem = make(CPU)
    mask = problem.mask()
    share = mask.sum().item() / mask.numel()
    assert matmuls(loss, problem, mask=mask) == pytest.approx(share * matmuls(loss, problem))
    assert matmuls(loss, problem, mask=torch.zeros_like(mask)) == 0


def copied_bytes(logits):
    """Lazy logits copy every operand but the weight, of which they keep a fingerprint."""
    source = logits._root.source
    copies = source.inputs, source.bias, source.u, source.b, source.fingerprint
    return sum(x.nbytes for x in copies if x is not None)


def test_making_logits_computes_nothing():
    problem = make(CPU, bias=True, rank=8, softcap=12.0)
    with Meter() as meter:
        logits = problem.lazy()
        logits[:, :-1]
    assert (meter.products, sum(meter.live.values())) == (0, copied_bytes(logits))


# The loss, the options of the head, and those of the call.
CALLS = {
    "fp32": (tokenloss.cross_entropy, {}, {}),
    "bf16": (tokenloss.cross_entropy, {"dtype": torch.bfloat16}, {}),
    "fp16": (tokenloss.cross_entropy, {"dtype": torch.float16}, {}),
    "autocast": (tokenloss.cross_entropy, {}, {"autocast": torch.bfloat16}),
    "options": (
        tokenloss.cross_entropy,
        {"dtype": torch.bfloat16, "bias": True, "rank": 8, "softcap": 12.0},
        {"label_smoothing": 0.1, "z_loss": 0.05, "shift": True},
    ),
    "logprobs": (tokenloss.logprobs, {"dtype": torch.bfloat16}, {}),
    "frozen": (tokenloss.logprobs, {"dtype": torch.bfloat16, "frozen": ("weight",)}, {}),
    "no gradient": (tokenloss.logprobs, {"frozen": ("hidden", "weight")}, {}),
    "sampled": (tokenloss.cross_entropy, {"dtype": torch.bfloat16, "grad_samples": 16}, {}),
    "int8": (tokenloss.cross_entropy, {"dtype": torch.bfloat16, "precision": "int8"}, {}),
    "entropy": (tokenloss.token_stats, {}, {"stats": ("entropy", "mean_logit", "argmax")}),
}


@pytest.mark.parametrize("masked", [False, True], ids=["all live", "masked"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("tight", [True, False], ids=["least", "roomy"])
def test_the_budget_holds(place, tight, call, masked):
    if interpreted(place):
        pytest.skip("too large for Triton's interpreter")
    loss, head, options = CALLS[call]
    # The least budget means tiny blocks, which are slow. The roomy shape has 6.3 MiB of logits.
    shape = {"tokens": (2, 3), "classes": 601} if tight else {"tokens": (2, 200), "classes": 4099}
    problem = make(place, **shape, **head)
    options = options | ({"mask": problem.mask()} if masked else {})
    budgets = (
        [least_budget(loss, problem, **options)]
        if tight
        else [3 * MIB, 8 * MIB, 16 * MIB][call == "sampled" :]
    )
    for budget in budgets:
        problem.options["memory_budget"] = budget
        assert extra_bytes(loss, problem, **options) - copied_bytes(problem.lazy()) <= budget


@pytest.mark.parametrize("loss", ["cross_entropy", "logprobs"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_least_budget_works_and_no_smaller_one(place, dtype, loss):
    ours, formula = getattr(tokenloss, loss), getattr(reference, loss)
    problem = make(place, dtype=dtype, tokens=(6,))
    problem.options["memory_budget"] = least_budget(ours, problem)
    check(ours, formula, problem, problem.target)
    problem.options["memory_budget"] -= 1
    with pytest.raises(ValueError, match="memory_budget"):
        ours(problem.lazy(), problem.target)


@pytest.mark.parametrize(("unit", "size"), [("KiB", 2**10), (" MiB", 2**20), ("GiB", 2**30)])
def test_a_budget_may_be_text(unit, size):
    problem = make(CPU, tokens=(2,))
    least = least_budget(tokenloss.logprobs, problem)
    problem.options["memory_budget"] = f"{least / size:.30f}{unit}"
    assert tokenloss.logprobs(problem.lazy(), problem.target).isfinite().all()
    problem.options["memory_budget"] = f"{(least - 1) / size:.30f}{unit}"
    with pytest.raises(ValueError, match="memory_budget"):
        tokenloss.logprobs(problem.lazy(), problem.target)


@pytest.mark.parametrize(
    ("loss", "frozen"),
    [
        (tokenloss.cross_entropy, ()),
        (tokenloss.logprobs, ("weight",)),
        (tokenloss.logprobs, ("hidden", "weight")),
    ],
)
def test_by_default_memory_does_not_follow_the_logits(loss, frozen):
    problem = make(CPU, tokens=(8192,), width=8, classes=4099, frozen=frozen)
    assert extra_bytes(loss, problem) < 8192 * 4099 * 4 / 2


def test_a_frozen_head_gets_no_buffer(schedule):
    problem = make(CPU, tokens=(4,), width=512, classes=1000, frozen=("weight",))
    assert extra_bytes(tokenloss.cross_entropy, problem) < problem.tensors["weight"].nbytes / 4


def test_the_plan_is_logged_once_per_shape(place, schedule, caplog):
    # Shapes that no other test uses, since what has been logged is remembered.
    classes = 171 + ["keep", "stream", "recompute"].index(schedule)
    with caplog.at_level(logging.INFO, logger="tokenloss"):
        for tokens in 2, 2, 3, 2:
            problem = make(place, tokens=(tokens,), classes=classes)
            run(tokenloss.cross_entropy, problem, problem.target)
    records = [record for record in caplog.records if record.name.startswith("tokenloss")]
    assert [record.levelname for record in records] == ["INFO", "INFO"]
    for record in records:
        assert place.backend in record.getMessage().lower()
        assert schedule in record.getMessage()
        assert re.search(r"\d ?(bytes|[KMG]iB)", record.getMessage())
