"""A softmax over given classes, against full logits in which all other classes are masked."""

import dataclasses
import math
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given as for_all
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss
from losses.supports import (
    BF16,
    EVERYTHING,
    INF,
    STATS,
    cross_entropy,
    logprobs,
    members,
    sampled,
    token_stats,
)
from meters import Meter, extra_bytes, least_budget, matmuls
from properties import repeatable
from reference import assert_identical, check, given, interpreted, make, run
from tokenloss.hf import trl_functions

CPU = SimpleNamespace(device="cpu", backend="torch")
FEW = {"tokens": (2, 2), "classes": 13}  # Triton's interpreter is slow for each token and class
every_source = pytest.mark.parametrize("source", ["linear", "dense"])


# Formulas


def run_logprobs(problem, support, target=None, **options):
    target = problem.target if target is None else target
    return run(tokenloss.logprobs, problem, target, support=support, **options)


# Values and gradients


@pytest.mark.parametrize(
    ("source", "dtype", "kind", "options"),
    [
        ("linear", torch.float32, "peaked", EVERYTHING | {"vocab_size": 11}),
        ("linear", BF16, "negative", {"width": 264, "classes": 257}),
        ("linear", torch.float16, "flat", {"bias": True}),
        ("dense", BF16, "peaked", {"scale": -2.0, "softcap": 9.0, "vocab_size": 11}),
    ],
)
def test_every_statistic(place, source, dtype, kind, options):
    problem = make(place, source, dtype, kind, **FEW | options)
    arguments = tokenloss.token_stats, token_stats, problem, problem.ignoring()
    check(*arguments, support=sampled(problem, 9), stats=STATS, temperature=problem.uniform(0.5, 2))


@repeatable(25)
@for_all(
    source=st.sampled_from(["linear", "dense"]),
    dtype=st.sampled_from([*reference.DTYPES, torch.float64]),
    kind=st.sampled_from(list(reference.KINDS)),
    count=st.integers(1, 40),
    weighted=st.booleans(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "label_smoothing": st.just(0.2),
            "z_loss": st.just(0.01),
            "temperature": st.sampled_from([0.05, 1.7]),
            "shift": st.just(True),
            "reduction": st.sampled_from(["sum", "none"]),
        },
    ),
)
def test_cross_entropy_with_any_options(source, dtype, kind, count, weighted, options):
    problem = make(CPU, source, dtype, kind, tokens=(2, 4), classes=37)
    options |= {"weight": problem.uniform(0.5, 2, shape=(37,)) if weighted else None}
    arguments = tokenloss.cross_entropy, cross_entropy, problem, problem.ignoring()
    check(*arguments, support=sampled(problem, count), **options)


def test_weights_and_smoothing_together(place):
    problem = make(place, **FEW)
    options = {"weight": problem.uniform(0.5, 2, shape=(13,)), "label_smoothing": 0.2}
    arguments = tokenloss.cross_entropy, cross_entropy, problem, problem.ignoring()
    check(*arguments, support=sampled(problem), temperature=0.7, shift=True, **options)


def test_without_a_target():
    problem = make(CPU)
    support = sampled(problem).masked_fill(~problem.mask()[..., None], -1)
    options = {"support": support, "stats": STATS, "mask": problem.mask()}
    check(tokenloss.token_stats, token_stats, problem, **options)


def test_ids_inside_and_outside_the_support(place):
    problem = given(place, [[0.0, 1.0, 2.0, 3.0, 4.0]], [3])
    support, ids = (torch.tensor([x]) for x in ([4, -1, 1, 4], [4, 0, 3, -1, 1, 4, 2]))
    arguments = tokenloss.token_stats, problem, problem.target
    found = run(*arguments, support=support, ids=ids, upstream=1.0)
    total = math.log(sum(map(math.exp, (1, 3, 4))))
    expected = [4 - total, -INF, 3 - total, 0, 1 - total, 4 - total, -INF]
    assert found["id_logprobs"][0].tolist() == pytest.approx(expected)
    # Five logprobs and one logsumexp each had a gradient of 1.
    probs = torch.tensor([-INF, 1, -INF, 3, 4]).softmax(0)
    torch.testing.assert_close(
        found["d_logits"][0].cpu(), torch.tensor([0, 1, 0, 2, 2]) - 4 * probs
    )


def test_token_loss():
    def term(logprob, entropy, mean_logit, gain):
        return gain * logprob.exp() + entropy * mean_logit

    def ours(logits, target, gain, support):
        def objective(stats, gain):
            return term(stats.logprob, stats.entropy, stats.mean_logit, gain)

        return tokenloss.token_loss(logits, target, objective, gain, stats=STATS, support=support)

    def formula(logits, target, gain, support):
        stats = token_stats(logits, target, stats=STATS, support=support)
        losses = term(stats["logprob"], stats["entropy"], stats["mean_logit"], gain)
        return reference.reduce(losses, target != -100), {x: y.detach() for x, y in stats.items()}

    problem = make(CPU)
    gain = problem.uniform(-1).requires_grad_()
    check(ours, formula, problem, problem.ignoring(), gain, sampled(problem))


@pytest.mark.parametrize("method", ["ppo", "gspo"])
def test_policy_loss(method):
    from losses.policies import formula

    def masked(logits, tokens, advantages, support, **options):
        kept = members(logits, tokens, support, tokens != -100)
        return formula(logits.where(kept, -INF), tokens, advantages, **options)

    problem = make(CPU)
    support, tokens = sampled(problem), problem.ignoring()
    now = logprobs(problem.full(), tokens, support=support).detach()
    options = {"old_logprobs": now + torch.tensor([[0.5], [0.05], [-0.5]]), "ref_logprobs": now - 1}
    options |= {"method": method, "kl_coef": 0.2, "entropy_coef": 0.1, "support": support}
    check(tokenloss.policy_loss, masked, problem, tokens, torch.tensor([1.0, -1, 2]), **options)


def test_the_whole_vocabulary_is_the_ordinary_loss():
    problem = make(CPU)
    support = torch.arange(301, dtype=torch.int16).expand(3, 11, -1)

    def ours(logits, target, **options):
        return tokenloss.cross_entropy(logits, target, support=support, **options)

    options = {"label_smoothing": 0.1, "return_stats": STATS, "token_weight": problem.uniform(-1)}
    check(ours, reference.cross_entropy, problem, problem.ignoring(), **options)


def test_order_repeats_and_listing_the_target_change_nothing():
    problem = make(CPU, dtype=torch.float64)
    support = sampled(problem)
    unlisted = support.masked_fill(support == problem.target[..., None], -1)
    crowded = torch.cat([support.flip(-1), problem.target[..., None], support], -1)
    torch.testing.assert_close(run_logprobs(problem, crowded), run_logprobs(problem, unlisted))


def test_of_equal_logits_the_lowest_class_is_the_argmax():
    arguments = torch.zeros(2, 9), torch.tensor([2, 8])
    stats = tokenloss.token_stats(*arguments, stats="argmax", support=torch.tensor([[7, 5]] * 2))
    assert stats.argmax.tolist() == [2, 5]


# Hazards


@every_source
def test_known_values(place, source):
    rows = [[20.0, 0, 99, -INF], [-20, -20, -20, -INF], [0, 5, 5, -INF], [-150, 50, 0, -INF]]
    problem = given(place, rows, [0, 0, 0, 0], source)
    support = torch.tensor([[1, -1], [1, 3], [-1, -1], [1, 0]])
    found = run(tokenloss.token_stats, problem, problem.target, support=support, stats="entropy")
    expected = [-math.exp(-20), -math.log(2), 0, -200]
    assert found["logprob"].tolist() == pytest.approx(expected, rel=1e-5, abs=0)
    assert found["entropy"][1:3].tolist() == pytest.approx([math.log(2), 0])
    assert all(result.isfinite().all() for result in found.values())


def test_the_scale_reaches_the_gradient_and_a_tiny_gradient_survives():
    problem = given(CPU, [[1.0, 0, 7], [10, 0, 70]], [0, 0], scale=2.0)
    found = run_logprobs(problem, torch.tensor([[1], [1]]), upstream=1.0)
    assert found["value"][0].item() == pytest.approx(-0.12693, abs=1e-5)
    expected = [0.23841, -0.23841, 0, 2 * math.exp(-20), -2 * math.exp(-20), 0]
    assert found["d_logits"].flatten().tolist() == pytest.approx(expected, rel=1e-4, abs=0)


@every_source
def test_garbage_under_the_mask_leaves_no_trace(place, source):
    problem = make(
        place, source, BF16, tokens=(3,), classes=13, **(EVERYTHING if source == "linear" else {})
    )
    support, mask = sampled(problem), torch.tensor([1, 0, 1])
    options = {"mask": mask, "stats": STATS}
    expected = run(tokenloss.token_stats, problem, problem.target, support=support, **options)
    per_token = {x: y.detach().clone() for x, y in problem.tensors.items() if len(y) == 3}
    for tensor in per_token.values():
        tensor[1] = math.nan
    support[1], problem.target[1] = 2**40, -7
    arguments = tokenloss.token_stats, problem.replace(**per_token), problem.target
    assert_identical(run(*arguments, support=support, **options), expected)


def test_other_rows_of_the_head_are_not_read(place):
    problem = make(place, bias=True, **FEW)
    problem.target.clamp_(min=1)
    support = sampled(problem, 3).masked_fill(sampled(problem, 3) == 0, -1)
    others = ~torch.isin(
        torch.arange(13, device=place.device), torch.cat([support, problem.target[..., None]], -1)
    )
    spoilt = {x: problem.tensors[x].detach().clone() for x in ("weight", "bias")}
    assert others[0]  # the row that padding would be clamped to
    for tensor in spoilt.values():
        tensor[others] = math.nan
    assert_identical(
        run_logprobs(problem.replace(**spoilt), support), run_logprobs(problem, support)
    )


@every_source
@pytest.mark.parametrize("tokens", [0, 2])
def test_nothing_to_learn_from(place, source, tokens):
    problem = make(place, source, tokens=(tokens,), classes=5, bias=True)
    options = {"support": problem.target[:, None], "normalizer": 0, "label_smoothing": 0.1}
    found = run(tokenloss.cross_entropy, problem, torch.full_like(problem.target, -100), **options)
    assert len(found) == 1 + len(problem.tensors)
    assert not any(result.any() for result in found.values())


@every_source
def test_a_bad_id_gives_nan_where_it_cannot_be_checked(place, source):
    problem = make(place, source, tokens=(7,), classes=11, vocab_size=9)
    support, target = sampled(problem, 3), problem.target.clone()
    ids = target[:, None].clone()
    support[:3, 0], target[3:5], ids[5] = (
        torch.tensor([9, -2, 2**32]),
        torch.tensor([-1, 2**32]),
        9,
    )
    with mock.patch("tokenloss.tokens.can_read", return_value=False):
        found = run(tokenloss.token_stats, problem, target, support=support, ids=ids, stats=STATS)
    for name in "logprob", "logsumexp", "entropy", "mean_logit", "id_logprobs":
        assert found[name].flatten().isnan().tolist() == [True] * 6 + [False], name
    gradient = found["d_hidden" if source == "linear" else "d_logits"]
    assert gradient.isnan().any(1).tolist() == [True] * 6 + [False]


def test_an_empty_softmax_gives_nan_where_it_cannot_be_checked():
    with mock.patch("tokenloss.losses.support.can_read", return_value=False):
        stats = tokenloss.token_stats(torch.zeros(2, 3), support=torch.tensor([[-1], [1]]))
    assert stats.logsumexp.isnan().tolist() == [True, False]


@every_source
def test_strides(place, source):
    def spread(tensor):
        """The same numbers, with the axes reversed in memory and a gap after each."""
        flipped = tensor.detach().permute(*reversed(range(tensor.dim())))
        return torch.stack([flipped, flipped], -1)[..., 0].permute(*reversed(range(tensor.dim())))

    problem = make(place, source, **FEW)
    support = sampled(problem)
    strided = problem.replace(**{name: spread(x) for name, x in problem.tensors.items()})
    arguments = tokenloss.logprobs, logprobs, strided, spread(problem.target)
    check(*arguments, support=spread(support), upstream=3.0)


@pytest.mark.parametrize("frozen", [("weight", "up"), ("hidden", "bias", "down")])
def test_partial_gradients(frozen):
    problem = make(CPU, frozen=frozen, **EVERYTHING)
    check(tokenloss.logprobs, logprobs, problem, problem.target, support=sampled(problem))


def test_autocast_rounds_the_operands(place):
    problem = make(place, tokens=(3,), classes=13, bias=True)
    support = sampled(problem)
    found = check(
        tokenloss.logprobs, logprobs, problem, problem.target, support=support, autocast=BF16
    )
    rounded = {x: problem.tensors[x].to(BF16).double() for x in ("hidden", "weight")}
    exact = F.linear(*rounded.values(), problem.tensors["bias"].double())
    torch.testing.assert_close(
        found["value"], logprobs(exact, problem.target, support=support).float()
    )


def test_a_loss_scale_saves_small_fp16_gradients():
    problem = make(CPU, dtype=torch.float16)
    options = {"support": sampled(problem), "normalizer": 2**24, "upstream": 2.0**24}

    def formula(logits, target, support, normalizer):
        return -logprobs(logits, target, support=support).sum() / normalizer

    check(tokenloss.cross_entropy, formula, problem, problem.target, **options)


def test_micro_batches_add_up():
    problem = make(CPU, dtype=torch.float64)
    support, target = sampled(problem), problem.ignoring()

    def in_parts(logits):
        live, parts = (target != -100).sum(), (slice(1), slice(1, None))
        return sum(
            tokenloss.cross_entropy(logits[x], target[x], support=support[x], normalizer=live)
            for x in parts
        )

    whole = run(tokenloss.cross_entropy, problem, target, support=support)
    torch.testing.assert_close(run(in_parts, problem), whole)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_twice_after_the_support_has_changed(checkpointed):
    problem = make(CPU, bias=True)
    support, leaves = sampled(problem), list(problem.tensors.values())
    expected = run_logprobs(problem, support, upstream=1.0)

    def loss():
        return tokenloss.logprobs(problem.lazy(), problem.target, support=support).sum()

    total = checkpoint(loss, use_reentrant=False) if checkpointed else loss()
    if not checkpointed:
        support.fill_(0)
    both = [torch.autograd.grad(total, leaves, retain_graph=True) for _ in range(2)]
    assert_identical(both, [[expected[f"d_{name}"] for name in problem.tensors]] * 2)


def test_a_weight_that_changes_before_backward_is_noticed():
    problem = make(CPU)
    loss = tokenloss.cross_entropy(problem.lazy(), problem.target, support=sampled(problem))
    problem.tensors["weight"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_frozen_weight_from_inference_mode():
    problem = make(CPU, frozen=("weight",))
    with torch.inference_mode():
        weight = problem.tensors["weight"].clone()
    found = run_logprobs(
        dataclasses.replace(problem, tensors=problem.tensors | {"weight": weight}), sampled(problem)
    )
    assert_identical(found, run_logprobs(problem, sampled(problem)))


def test_rows_past_two_to_the_31(place):
    """Only the pages that are written take memory."""
    memory = torch.empty(2**31 + 8, dtype=BF16, device=place.device)
    hidden, weight = (memory.as_strided((3, 4), (2**30, 1), start) for start in (0, 4))
    for tensor in hidden, weight:
        tensor.copy_(torch.arange(12).view(3, 4) / 8)
    target, support = torch.tensor([[2, 0, 1], [0, 2, 2]], device=place.device)
    logits = tokenloss.linear(hidden, weight, backend=place.backend)
    expected = logprobs(hidden.float() @ weight.float().T, target, support=support[:, None])
    torch.testing.assert_close(
        tokenloss.logprobs(logits, target, support=support[:, None]), expected
    )


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 64, 513])
@pytest.mark.parametrize("has_dense_part", [False, True])
def test_real_sizes(monkeypatch, count, has_dense_part):
    if has_dense_part:
        monkeypatch.setattr("tokenloss.backends.triton.popular.LEAST_TOKENS", 0)
    place = SimpleNamespace(device="cuda", backend="triton")
    problem = make(place, dtype=BF16, tokens=(2, 37), width=1096, classes=20_011, **EVERYTHING)
    arguments = problem, problem.ignoring()
    options = {"support": sampled(problem, count), "stats": STATS}
    found = check(tokenloss.token_stats, token_stats, *arguments, **options)
    assert_identical(run(tokenloss.token_stats, *arguments, **options), found)


# With the other options


def test_there_is_no_matmul_and_grad_samples_changes_nothing():
    problem = make(CPU)
    support = sampled(problem)
    assert matmuls(tokenloss.cross_entropy, problem, support=support) == 0
    expected = run_logprobs(problem, support)
    problem.options["grad_samples"] = 2
    assert_identical(run_logprobs(problem, support), expected)


@pytest.mark.parametrize(
    ("count", "head"),
    [(1, {"width": 256}), (200, EVERYTHING), (200, {"frozen": ("hidden", "weight")})],
)
def test_the_least_budget_holds(place, count, head):
    if interpreted(place):
        pytest.skip("too large for Triton's interpreter")
    problem = make(place, dtype=BF16, tokens=(2, 40), **head)
    options = {"support": sampled(problem, count), "weight": problem.uniform(shape=(301,))}
    options |= {"label_smoothing": 0.1, "z_loss": 0.1, "shift": True, "return_stats": STATS}
    budget = least_budget(tokenloss.cross_entropy, problem, **options)
    problem.options["memory_budget"] = budget
    assert extra_bytes(tokenloss.cross_entropy, problem, **options) <= budget


def test_lazy_logits_after_other_operations():
    problem = make(CPU, bias=True)
    support, target = sampled(problem)[:, 1:] % 290, problem.target[:, 1:] % 290

    def after(loss):
        return lambda z: loss((z[:, :-1, :290] / 4).tanh() * 6, target, support=support)

    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Computing the real logits warns.
        check(after(tokenloss.logprobs), after(logprobs), problem)


def test_gather_on_lazy_logits_uses_the_backend(place):
    problem = make(place, dtype=BF16, **FEW, **EVERYTHING)
    index = sampled(problem).clamp(min=0)

    def gathered(logits):
        return (
            logits.float().gather(-1, index) if logits.dtype == BF16 else logits.gather(-1, index)
        )

    backend = tokenloss.backends.choose_backend(place.backend, index.device, (BF16,))
    with mock.patch.object(type(backend), "dots", side_effect=backend.dots) as dots:
        check(gathered, gathered, problem)
    assert dots.called


@every_source
def test_compiled_equals_eager_and_a_new_shape_recompiles_once(source):
    def loss(first, weight, target, support):
        logits = first if weight is None else tokenloss.linear(first, weight, softcap=9.0)
        options = {"label_smoothing": 0.1, "shift": True, "return_stats": STATS}
        options = options if weight is None else {}  # Tracing them for any shape is slow.
        return tokenloss.cross_entropy(logits, target, support=support, **options)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, backend=counter, fullgraph=True)
    for length, count in [(7, 4), (9, 5), (12, 6)][: 3 if source == "linear" else 1]:
        problem = make(reference.HERE, source, tokens=(3, length))
        first, weight = [*problem.tensors.values(), None][:2]
        arguments = first, weight, problem.ignoring(), sampled(problem, count)
        torch.testing.assert_close(run(compiled, *arguments), run(loss, *arguments))
    assert counter.frame_count == (2 if source == "linear" else 1)


@pytest.mark.parametrize(("outputs", "expected"), [(("log_probs",), 0), (("entropy",), 3)])
def test_trl_needs_matmuls_only_for_statistics_of_the_whole_vocabulary(outputs, expected):
    problem = make(CPU, tokens=(5,))
    head = *problem.tensors.values(), None
    arguments = *head, problem.target, 0.7, 64, None, 1.0, outputs, sampled(problem)
    with Meter() as meter:
        found = trl_functions.logprobs(*arguments)[0]
        found.sum().backward()
    assert meter.products == expected * 5 * head[1].numel()
    wanted = logprobs(problem.full(), problem.target, support=sampled(problem), temperature=0.7)
    torch.testing.assert_close(found, wanted)


# Refusals


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"support": torch.zeros(2, 3)}, TypeError, "support must hold integer"),
        ({"support": [[1], [2]]}, TypeError, "support must be a tensor"),
        ({"support": torch.tensor([1, 2])}, ValueError, r"support has shape \(2,\)"),
        ({"support": torch.zeros(2, 0).long()}, ValueError, "support.*at least one id"),
        ({"support": torch.tensor([[1], [5]])}, ValueError, "support holds 5.*0 to 4.*-1"),
        ({"support": torch.tensor([[1], [-100]])}, ValueError, "support holds -100"),
        ({"support": torch.tensor([[1], [-1]]), "target": None}, ValueError, "only -1.*Mask"),
        ({"target": torch.tensor([0, 5])}, ValueError, "target holds 5"),
        (
            {"logits": tokenloss.dense(torch.zeros(2, 5), overwrite=True)},
            ValueError,
            "overwrite.*support",
        ),
    ],
)
def test_refusals(options, error, message):
    valid = {"logits": torch.zeros(2, 5), "target": torch.tensor([0, 1])}
    with pytest.raises(error, match=message):
        tokenloss.token_stats(**valid | {"support": torch.tensor([[1], [2]])} | options)


def test_second_derivatives_are_refused():
    logits, target = torch.zeros(2, 5, requires_grad=True), torch.tensor([0, 1])
    total = tokenloss.logprobs(logits, target, support=target[:, None] + 1).sum()
    with pytest.raises(RuntimeError, match=r"create_graph=True.*support"):
        torch.autograd.grad(total, logits, create_graph=True)
