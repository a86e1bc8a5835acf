"""Class weights and label smoothing for soft targets, against `F.cross_entropy`."""

import math
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given as for_all
from hypothesis import strategies as st

import reference
import tokenloss
from meters import extra_bytes, least_budget
from properties import repeatable
from reference import assert_identical, check, given, make, run

CPU = SimpleNamespace(device="cpu", backend="torch")


def formula(logits, probs, *, mask=None, weight=None, label_smoothing=0.0, reduction="mean"):
    logits, classes = reference.widen(logits), logits.shape[-1]
    losses = F.cross_entropy(
        logits.reshape(-1, classes),
        probs[..., :classes].reshape(-1, classes).to(logits.dtype),
        None if weight is None else weight[:classes].to(logits.dtype),
        label_smoothing=label_smoothing,
        reduction="none",
    )
    live = reference.live_tokens(logits, mask=mask)
    return reference.reduce(losses.view(live.shape), live, reduction)


def inputs(problem, classes=301):
    """Targets that do not sum to 1, and class weights."""
    probs = problem.uniform(shape=(*problem.target.shape, classes)) ** 8 / 20
    return probs, problem.uniform(0, 2, shape=(classes,), seed=4)


@pytest.mark.parametrize(
    ("source", "dtype"), [("linear", torch.bfloat16), ("dense", torch.float32)]
)
def test_with_padding_and_a_softcap(place, source, dtype):
    problem = make(place, source, dtype, tokens=(3,), vocab_size=290, softcap=9.0)
    probs, weight = inputs(problem)
    options = {"weight": weight, "label_smoothing": 0.2, "mask": problem.uniform() >= 0}
    options["mask"][1] = False
    found = check(tokenloss.soft_cross_entropy, formula, problem, probs, **options)
    probs[1], probs[:, 290:], weight[290:] = math.nan, math.nan, math.nan
    assert_identical(run(tokenloss.soft_cross_entropy, problem, probs, **options), found)


def test_every_schedule(schedule):
    problem = make(CPU, bias=True)
    probs, weight = inputs(problem)
    check(tokenloss.soft_cross_entropy, formula, problem, probs, weight=weight, label_smoothing=0.1)


@repeatable(12)
@for_all(
    source=st.sampled_from(["linear", "dense"]),
    kind=st.sampled_from(list(reference.KINDS)),
    classes=st.integers(2, 200),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_any_combination(source, kind, classes, weighted, smoothing, reduction):
    problem = make(CPU, source, kind=kind, classes=classes)
    probs, weight = inputs(problem, classes)
    options = {"label_smoothing": smoothing, "reduction": reduction, "mask": problem.mask()}
    options["weight"] = weight if weighted else None
    check(tokenloss.soft_cross_entropy, formula, problem, probs, **options)


def test_a_forbidden_class_of_weight_zero(place):
    problem = given(place, [[0.0, 0.0, -math.inf]], [0])
    probs, weight = torch.tensor([[[1.0, 0.0, 0.0]], [[1.0, 1.0, 0.0]]], device=place.device)
    options = {"weight": weight[0], "label_smoothing": 0.3, "upstream": 1.0}
    found = run(tokenloss.soft_cross_entropy, problem, probs, **options)
    assert found["value"].item() == pytest.approx(0.9 * math.log(2))
    assert found["d_logits"][0].tolist() == pytest.approx([-0.35, 0.35, 0.0])


def test_the_budget_holds():
    problem = make(CPU, tokens=(2, 3), classes=601)
    probs, weight = inputs(problem, 601)

    def loss(logits, _):
        return tokenloss.soft_cross_entropy(logits, probs, weight=weight, label_smoothing=0.1)

    budget = problem.options["memory_budget"] = least_budget(loss, problem)
    assert extra_bytes(loss, problem) <= budget


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_pytorchs_function_is_fused_on_lazy_logits(reduction):
    def loss(logits, probs, weight):
        sides = logits.movedim(-1, 1), probs.movedim(-1, 1)
        return F.cross_entropy(*sides, weight, label_smoothing=0.1, reduction=reduction)

    problem = make(CPU)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Computing the real logits warns.
        check(loss, loss, problem, *inputs(problem))


def test_it_compiles():
    problem = make(CPU)
    probs, classes = inputs(problem)

    def loss(hidden, weight):
        logits = tokenloss.linear(hidden, weight)
        return tokenloss.soft_cross_entropy(logits, probs, weight=classes, label_smoothing=0.1)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(run(x, *problem.tensors.values()) for x in (compiled, loss)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": torch.ones(2)}, ValueError, r"weight has shape \(2,\).*token_weight"),
        ({"weight": torch.ones(5).long()}, TypeError, "weight must be float32"),
        ({"weight": torch.ones(5, requires_grad=True)}, ValueError, r"weight\.detach"),
        ({"label_smoothing": 1.5}, ValueError, r"label_smoothing.*1\.5"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        tokenloss.soft_cross_entropy(torch.zeros(2, 5), torch.zeros(2, 5), **options)
