"""`token_loss`, against the same objective applied to materialised logits."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss
from meters import Meter
from properties import repeatable
from reference import DTYPES, KINDS, assert_identical, check, make, run
from schedules import forcing
from tokenloss.losses import elementwise

CPU = SimpleNamespace(device="cpu", backend="torch")
GPU = SimpleNamespace(device="cuda", backend="triton")
SMALL = {"tokens": (2, 2), "classes": 67}  # Triton's interpreter takes a while for each token
ALL_FLOATING = ("entropy", "mean_logit")


def formula(
    logits, target, objective, *per_token, stats=(), reduction="mean", normalizer=None, **options
):
    """The objective sees the live tokens alone."""
    fields = reference.token_stats(logits, target, stats=stats, **options)
    options.pop("temperature", None)
    live = reference.live_tokens(logits, target, **options)
    seen = tokenloss.TokenStats(**{name: field[live] for name, field in fields.items()})
    losses = objective(seen, *(values.reshape(live.shape)[live] for values in per_token))
    losses = torch.zeros_like(fields["logsumexp"]).masked_scatter(live, losses)
    detached = {name: field.detach() for name, field in fields.items()}
    return reference.reduce(losses, live, reduction, normalizer), detached


def check_loss(problem, target, objective, *per_token, **options):
    return check(tokenloss.token_loss, formula, problem, target, objective, *per_token, **options)


def focal(stats):
    return -((1 - stats.logprob.exp()) ** 2) * stats.logprob


def weighted(stats, weight):
    return weight * F.softplus(-stats.logprob)


def everything(stats, weight):
    spread = stats.logsumexp - stats.mean_logit
    return weighted(stats, weight) + stats.entropy.square() + 0.1 * spread


def with_closure(token_loss):
    """A learned gain, and a division that a masked token's zeros would turn into NaN."""

    def loss(logits, target, length, gain, **options):
        sharpness = gain.exp()  # a closure over more than a leaf

        def objective(stats, length):
            return F.softplus(-sharpness[0] * stats.logprob) * gain[1] / length

        return token_loss(logits, target, objective, length, **options)

    return loss


def closure_inputs(problem):
    length, gain = problem.uniform(1, 3), problem.uniform(0.2, 0.7, shape=(2,))
    return length.requires_grad_(), gain.requires_grad_()


def check_closure(problem, target, *inputs, **options):
    losses = with_closure(tokenloss.token_loss), with_closure(formula)
    return check(*losses, problem, target, *(inputs or closure_inputs(problem)), **options)


# Values and gradients


def test_gradients_reach_the_head_the_inputs_and_the_closure(place, schedule):
    problem = make(place, dtype=torch.bfloat16, tokens=(2, 4), classes=67)
    found = check_closure(problem, problem.ignoring())
    assert {"d_hidden", "d_weight", "d_2", "d_3"} <= found.keys()


@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_statistic(place, source, reduction):
    problem = make(place, source, tokens=(2, 3), classes=67, scale=0.7, softcap=9.0, vocab_size=61)
    options = {"stats": ("entropy", "mean_logit"), "temperature": problem.uniform(0.5, 2)}
    weight = problem.uniform(-1, 2).requires_grad_()
    check_loss(problem, problem.ignoring(), everything, weight, reduction=reduction, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy(place, dtype, kind):
    problem = make(place, dtype=dtype, kind=kind, tokens=(2,), classes=67)
    check_loss(problem, problem.target, focal, upstream=1024.0)


def test_argmax_and_integer_inputs_may_select_tokens(place):
    def mistakes(stats, label, counted):
        return -stats.logprob * ((stats.argmax != label) & counted)

    problem = make(place, **SMALL)
    check_loss(problem, problem.target, mistakes, problem.target, problem.mask(), stats=["argmax"])


def test_no_target(place, schedule):
    problem = make(place, **SMALL)
    found = check_loss(problem, None, lambda stats: -stats.entropy.sqrt(), stats=["entropy"])
    assert "1.logprob" not in found


def test_slopes_that_cancel(place):
    """logprob + logsumexp is the target's logit: the softmax drops out of the gradient."""
    problem = make(place, dtype=torch.bfloat16, **SMALL)
    check_loss(problem, problem.target, lambda stats: stats.logprob + stats.logsumexp)


def test_an_objective_that_ignores_the_logits(schedule):
    problem = make(CPU)
    weight = problem.uniform().requires_grad_()
    found = run(tokenloss.token_loss, problem, problem.target, lambda _, x: x, weight, upstream=1.0)
    torch.testing.assert_close(found["0"], weight.mean())
    torch.testing.assert_close(found["d_3"], torch.full_like(weight, 1 / weight.numel()))
    assert not any(found[name].any() for name in ("d_hidden", "d_weight") if name in found)


@pytest.mark.parametrize("frozen", [("weight",), ("hidden",), ("hidden", "weight")], ids="+".join)
def test_partial_gradients(schedule, frozen):
    problem = make(CPU, frozen=frozen)
    check_closure(problem, problem.ignoring())


def test_an_input_may_share_a_graph_with_the_logits(schedule):
    def gated(token_loss, linear):
        def loss(target, hidden, weight):
            def objective(stats, gate):
                return weighted(stats, gate) * weight.square().mean()

            return token_loss(linear(hidden, weight), target, objective, hidden[..., 0].sigmoid())

        return loss

    problem = make(CPU)
    losses = gated(tokenloss.token_loss, tokenloss.linear), gated(formula, F.linear)
    check(*losses, problem.ignoring(), **problem.tensors)


def test_the_objective_gets_flat_slices_of_what_it_asked_for(schedule):
    def objective(stats, weight):
        assert stats.logprob.shape == stats.entropy.shape == weight.shape == (len(weight),)
        assert stats.mean_logit is stats.argmax is stats.id_logprobs is None
        return weighted(stats, weight)

    problem = make(CPU)
    check_loss(problem, problem.target, objective, problem.uniform()[..., None], stats=["entropy"])


def test_negative_logprob_is_cross_entropy(place):
    problem = make(place, **SMALL)
    check(
        lambda *args: tokenloss.token_loss(*args, lambda stats: -stats.logprob)[0],
        reference.cross_entropy,
        problem,
        problem.ignoring(),
    )


# Objectives that are not elementwise


def centred(stats, advantage):
    return -(advantage - advantage.mean()) * stats.logprob


def coupled(stats, advantage):
    """Each loss depends on the other tokens' statistics, on their order and on their count."""
    shares = stats.logprob.softmax(0) + stats.logsumexp.flip(0) / stats.logprob.shape[0]
    return shares * centred(stats, advantage)


@pytest.mark.parametrize("skip_masked", [True, False])
def test_an_objective_may_mix_the_live_tokens(place, schedule, skip_masked):
    problem = make(place, classes=67, skip_masked=skip_masked)
    check_loss(problem, problem.ignoring(), coupled, problem.uniform(-1, 2).requires_grad_())


@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_mixing_objective_on_any_logits(source, reduction, mode):
    problem = make(CPU, source)
    with mode():
        check_loss(problem, problem.ignoring(), coupled, problem.uniform(), reduction=reduction)


@pytest.mark.parametrize("frozen", [(), ("weight",)], ids=["trained", "frozen"])
def test_a_mixing_objective_on_more_logits_than_the_budget_holds(frozen):
    problem = make(CPU, tokens=(512,), classes=1024, width=16, memory_budget="1MiB", frozen=frozen)
    check_loss(problem, problem.ignoring(), centred, torch.linspace(-1, 2, 512))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_mixing_objective_compiled(fullgraph):
    def loss(token_loss, linear):
        def of_tensors(target, advantage, hidden, weight):
            return token_loss(linear(hidden, weight), target, coupled, advantage)[0]

        return of_tensors

    torch.compiler.reset()
    ours = loss(tokenloss.token_loss, tokenloss.linear)
    compiled, problem = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph), make(CPU)
    for target in problem.ignoring(), problem.target:
        check(
            compiled, loss(formula, F.linear), target, problem.uniform(), *problem.tensors.values()
        )


@pytest.mark.parametrize("form", ["whole", "cached", "support"])
def test_the_objective_is_called_once_with_the_live_tokens(schedule, form):
    problem, seen = make(CPU), []

    def objective(stats, place):
        seen.append(place.tolist())
        return stats.logprob.exp()

    teacher = make(CPU, seed=1).full().detach()
    options = {
        "whole": {"teacher": teacher},
        "cached": {"teacher": tokenloss.top_k(teacher, 4)},
        "support": {"support": teacher.topk(4).indices},
    }
    target, places = problem.ignoring(), torch.arange(33).view(3, 11)
    run(tokenloss.token_loss, problem, target, objective, places, **options[form])
    assert seen == [places[target != -100].tolist()]


@pytest.fixture
def capturing(monkeypatch):
    monkeypatch.setattr(elementwise, "is_capturing", lambda tensor: True)


def many_operations(stats, weight, label):
    ratio, table = (stats.logprob / 9 - weight).exp(), torch.arange(301, dtype=weight.dtype)
    gain = torch.minimum(ratio * weight, torch.max(ratio.clamp(0.8, 1.2), -ratio.detach()))
    gate = torch.where((weight > 0) & ~(label % 2 == 0), 1.0, 1.5).to(weight.dtype)
    return gate * gain - F.logsigmoid(2**ratio) + 1 / (3 - ratio.tanh()) * table[label]


def test_a_cuda_graph_takes_an_elementwise_objective(capturing):
    problem = make(CPU)
    check_closure(problem, problem.ignoring())
    check_loss(problem, problem.ignoring(), many_operations, problem.uniform(), problem.target)
    found = run(
        with_closure(tokenloss.token_loss),
        problem,
        problem.target * 0 - 100,
        *closure_inputs(problem),
    )
    assert [name for name, result in found.items() if result.any()] == []


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("mean", lambda x: x.mean()),
        ("max", lambda x: x.exp().max()),
        ("len", len),
        ("shape", lambda x: x.shape[0]),
        ("getitem", lambda x: x[:1]),
        ("cumsum", lambda x: torch.cumsum(x, 0)),
        ("softmax", lambda x: F.softmax(x, 0)),
    ],
)
def test_a_cuda_graph_refuses_a_mixing_objective(capturing, name, mix):
    problem = make(CPU)
    with pytest.raises(RuntimeError, match=f"objective uses {name},.*CUDA graph"):
        tokenloss.token_loss(problem.lazy(), problem.target, lambda x: x.logprob * mix(x.logprob))


# Masks and divisors


@pytest.mark.parametrize("skip_masked", [True, False])
def test_garbage_in_masked_tokens(place, schedule, skip_masked):
    count = 20 if place.backend == "torch" else 5
    problem = make(place, tokens=(count,), classes=67, skip_masked=skip_masked)
    mask = torch.arange(count, device=place.device) >= count - 3  # of 20, a whole chunk is masked
    length, gain = closure_inputs(problem)
    clean = check_closure(problem, problem.target, length, gain, mask=mask)
    dirty = problem.replace(hidden=problem.tensors["hidden"].where(mask[:, None], math.nan))
    length = length.detach().where(mask, math.nan).requires_grad_()
    target = problem.target.where(mask, 10**6)
    found = run(with_closure(tokenloss.token_loss), dirty, target, length, gain, mask=mask)
    assert_identical(found, clean)


@pytest.mark.parametrize("tokens", [(2, 3), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize("normalizer", [None, 0])
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_nothing_to_learn_from(place, source, tokens, normalizer):
    def loss(logits, target, length, gain):
        def objective(stats, length):  # on zeros, NaN in all but the closure's part
            return stats.logprob / length + gain.sum() * focal(stats)

        return tokenloss.token_loss(logits, target, objective, length, normalizer=normalizer)

    problem = make(place, source, tokens=tokens, classes=67)
    found = run(loss, problem, torch.full_like(problem.target, -100), *closure_inputs(problem))
    assert {f"d_{name}" for name in (*problem.tensors, 2, 3)} <= found.keys()
    assert [name for name, result in found.items() if result.any()] == []


def test_micro_batches_add_up():
    def in_two(logits, target):
        parts = slice(0, 1), slice(1, 8)
        return sum(
            tokenloss.token_loss(logits[x], target[x], focal, normalizer=8)[0] for x in parts
        )

    problem = make(CPU, tokens=(8,))
    check(in_two, lambda *args: formula(*args, focal)[0], problem, problem.target)


# Autograd


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(place, schedule, reentrant):
    problem = make(place, tokens=(33 if place.backend == "torch" else 2,), classes=67)
    target, inputs = problem.ignoring(), closure_inputs(problem)
    leaves = [*problem.tensors.values(), *inputs]

    def loss(hidden):  # all but the hidden states are closed over
        logits = tokenloss.linear(hidden, leaves[1], **problem.options)
        return with_closure(tokenloss.token_loss)(logits, target, *inputs)[0]

    expected = torch.autograd.grad(3 * loss(leaves[0]), leaves)
    (3 * checkpoint(loss, leaves[0], use_reentrant=reentrant)).backward()
    assert_identical([leaf.grad for leaf in leaves], list(expected))


def test_backward_twice(place, schedule):
    problem = make(place, **SMALL)
    inputs = closure_inputs(problem)
    leaves = [*problem.tensors.values(), *inputs]
    loss, stats = with_closure(tokenloss.token_loss)(problem.lazy(), problem.target, *inputs)
    stats.logprob.zero_()  # the caller's to change
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    copies = tuple(gradient.clone() for gradient in first)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first)
    assert_identical(first, copies)
    expected = with_closure(formula)(problem.full(), problem.target, *inputs)[0]
    torch.testing.assert_close(first, torch.autograd.grad(expected, leaves))


@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("first", ["logits", "gain"])
def test_second_derivatives(source, reduction, first):
    problem = make(CPU, source, torch.float64)
    inputs = [values.double() for values in closure_inputs(problem)]
    leaves = {"logits": next(iter(problem.tensors.values())), "gain": inputs[1]}

    def curvature(token_loss, logits):
        loss = with_closure(token_loss)(logits, problem.target, *inputs, reduction=reduction)[0]
        (slope,) = torch.autograd.grad(loss.sum(), leaves[first], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(leaves.values()))

    expected = curvature(formula, problem.full())
    if source == "dense" or first == "gain":
        torch.testing.assert_close(curvature(tokenloss.token_loss, problem.lazy()), expected)
    else:
        with pytest.raises(RuntimeError, match="create_graph"):
            curvature(tokenloss.token_loss, problem.lazy())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(place, mode):
    problem = make(place, **SMALL)
    with mode():
        check_closure(problem, problem.ignoring())


def test_autocast(place):
    problem = make(place, bias=True, **SMALL)
    found = check_closure(problem, problem.ignoring(), autocast=torch.bfloat16)
    assert found["0"].dtype == found["d_weight"].dtype == torch.float32


def test_compiled():
    def loss(token_loss, linear):
        def of_tensors(target, length, gain, hidden, weight):
            return with_closure(token_loss)(linear(hidden, weight), target, length, gain)[0]

        return of_tensors

    problem = make(CPU)
    compiled = torch.compile(
        loss(tokenloss.token_loss, tokenloss.linear), backend="aot_eager", fullgraph=True
    )
    arguments = problem.ignoring(), *closure_inputs(problem), *problem.tensors.values()
    check(compiled, loss(formula, F.linear), *arguments)


@pytest.mark.parametrize(
    ("name", "frozen", "expected"),
    [("keep", (), 3), ("recompute", (), 4), ("keep", ("weight",), 2)],
)
def test_matmuls(name, frozen, expected):
    problem = make(CPU, frozen=frozen)
    with forcing(name):
        found = count_matmuls(problem, everything, problem.uniform())
    assert found == expected


@pytest.mark.parametrize(("budget", "expected"), [(None, 3), ("1MiB", 3.75), ("512KiB", 4)])
def test_a_fourth_matmul_only_for_logits_that_do_not_fit(budget, expected):
    problem = make(CPU, tokens=(512,), classes=1024, width=16, memory_budget=budget)
    assert count_matmuls(problem, everything, problem.uniform()) == expected
    with torch.no_grad():
        assert count_matmuls(problem, everything, problem.uniform()) == 1


def count_matmuls(problem, *arguments):
    with Meter() as meter:
        run(tokenloss.token_loss, problem, problem.target, *arguments, stats=ALL_FLOATING)
    return meter.products / (problem.target.numel() * problem.tensors["weight"].numel())


@repeatable(30)
@given(st.data())
def test_any_combination(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    source = pick("linear", "dense")
    head = pick({}, {"bias": True, "rank": 2}, {"skip_masked": False}) if source == "linear" else {}
    problem = make(
        CPU,
        source,
        pick(*DTYPES, torch.float64),
        pick(*KINDS),
        tokens=pick((), (1,), (33,), (4, 5), (2, 3, 4)),
        classes=data.draw(st.integers(2, 600)),
        **head,
        **pick({}, {"scale": 0.3}, {"softcap": 50.0}),
    )
    options = pick({}, {"normalizer": 50}, {"reduction": "sum"}, {"reduction": "none"})
    options = options | pick({}, {"mask": problem.mask()}, {"mask": problem.mask()[..., None] * 1})
    options |= pick({}, {"temperature": 0.3}, {"temperature": problem.uniform(0.5, 2)})
    weight = problem.uniform(-1, 2).requires_grad_(pick(False, True))
    with forcing(pick("keep", "stream", "recompute")):
        check_loss(problem, problem.ignoring(), everything, weight, stats=ALL_FLOATING, **options)


# Refusals


@pytest.mark.parametrize(
    "objective",
    [
        lambda stats: stats.logprob.mean(),
        lambda stats: stats.logprob[:, None],
        lambda stats: stats.logprob[1:],
        lambda stats: stats.logprob[:, None] * stats.logprob,
        lambda stats: (stats.logprob, stats.logsumexp),
        lambda stats: 1.0,
        lambda stats: None,
    ],
    ids=["scalar", "column", "short", "square", "tuple", "number", "nothing"],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_objective_of_the_wrong_shape(schedule, objective, reduction):
    problem = make(CPU)
    with pytest.raises(ValueError, match="objective must return one loss for each token"):
        tokenloss.token_loss(problem.lazy(), problem.target, objective, reduction=reduction)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (["focal"], {}, TypeError, "objective"),
        ([weighted, torch.ones(2)], {}, ValueError, r"per_token\[0\].*\(2,\).*\(2, 3\)"),
        ([weighted, 0.5], {}, TypeError, r"per_token\[0\].*0\.5"),
        ([focal], {"stats": ["variance"]}, ValueError, "stats.*variance"),
        ([focal], {"reduction": "batchmean"}, ValueError, "reduction.*batchmean"),
        ([focal], {"reduction": "sum", "normalizer": 4}, ValueError, "normalizer"),
        ([focal], {"temperature": 0}, ValueError, "temperature"),
        ([focal], {"mask": torch.ones(3)}, ValueError, "mask"),
    ],
)
def test_refusals(arguments, options, error, message):
    with pytest.raises(error, match=message):
        tokenloss.token_loss(torch.zeros(2, 3, 5), torch.ones(2, 3).long(), *arguments, **options)


@pytest.mark.gpu
def test_real_size(schedule):
    problem = make(GPU, dtype=torch.bfloat16, tokens=(3, 201), width=768, classes=50_257)
    check_closure(problem, problem.ignoring())


@pytest.mark.parametrize(
    "objective", [lambda s: s.entropy, lambda s: s.logprob - s.entropy, lambda s: s.entropy.abs()]
)
def test_a_statistic_that_was_not_asked_for(objective):
    with pytest.raises(
        (AttributeError, TypeError, ValueError), match=r"Ask for more with stats=\[...\]"
    ):
        tokenloss.token_loss(torch.zeros(3, 2), torch.tensor([0, 1, 1]), objective)
