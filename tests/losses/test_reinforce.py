"""`Reinforce`. Expectations are exact: every outcome is enumerated."""

import copy
import itertools
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import reference
import tokenloss
from meters import Meter
from properties import repeatable
from reference import assert_identical, check, make, run
from tokenloss import Reinforce

CPU = SimpleNamespace(device="cpu", backend="torch")
GPU = SimpleNamespace(device="cuda", backend="triton")


def warmed(*losses, **options):
    estimator = Reinforce(**options)
    for loss in losses:
        estimator.prepare_loss(torch.tensor(loss))
    return estimator


def state(estimator):
    return copy.deepcopy(estimator.state_dict())


def estimate(logits, actions, loss, mask=None):
    """With a baseline of 2."""
    estimator = warmed(2.0, beta=0.5, unbiased=True).to(loss.device)
    assert estimator.sample_categorical(logits, actions, mask) is actions
    return estimator.prepare_loss(loss)


def formula(logits, actions, loss, mask=None):
    """The loss less its baseline, with the gradient of that plus `(loss - 2) * score`."""
    logprobs = reference.logprobs(logits, actions, mask=mask)
    score = logprobs.flatten(1).sum(1) if loss.dim() else logprobs.sum()
    return (loss - 2 + (loss.detach() - 2) * (score - score.detach())).mean()


# Enumeration


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.25] * 3),
        ({"unbiased": False}, [0, 0.1244, 0.2176]),
        ({"use_baseline": False}, [0.25] * 3),
    ],
    ids=str,
)
def test_two_armed_bandit(options, expected):
    """Both arms have probability 0.5; arm 0 loses 1, and arm 1 nothing."""
    histories, means = [Reinforce(beta=0.99, **options)], []
    for _ in range(8):
        logits, longer = torch.zeros(2, requires_grad=True), []
        for history, arm in itertools.product(histories, [0, 1]):
            longer.append(estimator := Reinforce(beta=0.99, **options))
            estimator.load_state_dict(history.state_dict())
            estimator.register_action(logits.log_softmax(0)[arm])
            estimator.backward(torch.tensor(1.0 - arm))
        histories = longer
        means.append(logits.grad[0].item() / len(histories))
    assert [means[0], means[1], means[7]] == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("options", [{"use_baseline": False}, {"unbiased": True}], ids=str)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
def test_first_and_second_derivatives_of_two_dependent_actions(place, options):
    theta = torch.tensor([0.3, -0.5, 0.9], device=place.device, requires_grad=True)
    outcomes = list(itertools.product(range(3), range(2)))

    def logits_after(theta, first):
        return theta[:2] * (first - 0.5) * theta[2]

    def loss(theta, first, second):  # which also depends on the parameters directly
        return (theta[first] - second).square() + first

    def probability(theta, first, second):
        return theta.softmax(0)[first] * logits_after(theta, first).softmax(0)[second]

    def expected_loss(theta):
        return sum(probability(theta, *outcome) * loss(theta, *outcome) for outcome in outcomes)

    gradient = hessian = 0
    for first, second in outcomes:
        estimator, theta.grad = warmed(3.0, **options), None
        for logits, action in (theta, first), (logits_after(theta, first), second):
            lazy = tokenloss.dense(logits, backend=place.backend)
            estimator.sample_categorical(lazy, torch.tensor(action))
        estimator.backward(loss(theta, first, second), create_graph=True)
        rows = [torch.autograd.grad(entry, theta, retain_graph=True)[0] for entry in theta.grad]
        weight = probability(theta, first, second).detach()
        gradient, hessian = gradient + weight * theta.grad, hessian + weight * torch.stack(rows)
    exact, functional = theta.detach().double(), torch.autograd.functional
    torch.testing.assert_close(gradient, functional.jacobian(expected_loss, exact).float())
    torch.testing.assert_close(hessian, functional.hessian(expected_loss, exact).float())


# Actions and masks


@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("shape", [(), (3,)], ids=["one loss", "a loss for each sample"])
def test_the_estimate(place, source, shape):
    problem = make(place, source, tokens=(3, 3), classes=67)
    loss = problem.uniform(-3, 5, shape=shape).requires_grad_()
    check(estimate, formula, problem, problem.ignoring(), loss, mask=problem.mask())


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_sampled_actions_are_the_ones_registered(place, source):
    problem, estimator = make(place, source, tokens=(2, 3), classes=67), Reinforce(False)
    leaves, mask = list(problem.tensors.values()), problem.mask()
    torch.manual_seed(0)
    actions = estimator.sample_categorical(problem.lazy(), mask=mask)
    expected = 3 * reference.logprobs(problem.full(), actions.clone(), mask=mask).sum()
    actions.zero_()  # the caller's to change
    assert estimator.backward(torch.tensor(3.0)) == 3
    torch.testing.assert_close([x.grad for x in leaves], torch.autograd.grad(expected, leaves))


def test_actions_follow_the_softmax():
    torch.manual_seed(0)
    actions = Reinforce().sample_categorical(torch.tensor([0.2, 0, 0.8]).log().expand(10_000, 3))
    assert (actions.bincount() / 10_000).tolist() == pytest.approx([0.2, 0, 0.8], abs=4 * 0.004)
    assert (actions != 1).all()


@pytest.mark.parametrize("mask_shape", [(3, 3), (3, 3, 1)], ids=str)
@pytest.mark.parametrize("shape", [(3, 3), (3, 3, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_masks_select_and_do_not_broadcast(shape, mask_shape, dtype):
    live = torch.tensor([[1, 0, 0], [1, 1, 0], [0, 0, 0]])
    logprobs = torch.tensor([[-1, -math.inf, 0], [-2, -3, math.nan], [-4, -5, -6]])
    logprobs = logprobs.view(shape).requires_grad_()
    estimator = Reinforce(use_baseline=False)
    one = estimator.register_action(logprobs, live.view(mask_shape).to(dtype))
    assert_identical(one, torch.tensor(1.0))
    (slope,) = torch.autograd.grad(one, logprobs, retain_graph=True)
    assert_identical(slope, live.view(shape).float())
    assert estimator.backward(torch.tensor([3.0, 6.0, 9.0])) == 6
    assert logprobs.grad.view(3, 3).tolist() == [[1, 0, 0], [2, 2, 0], [0, 0, 0]]


@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("mask_shape", [(3,), (3, 1)], ids=str)
def test_a_masked_action_may_be_impossible(place, source, mask_shape):
    problem = reference.given(place, [[0, 1, -math.inf]] * 3, [1, 2, -100], source)
    loss, mask = problem.uniform(shape=()), torch.tensor([1, 0, 0], device=place.device)
    found = check(estimate, formula, problem, problem.target, loss, mask.view(mask_shape))
    assert all(result.isfinite().all() for result in found.values())


@pytest.mark.parametrize("sampled", [False, True])
def test_masked_rows_may_hold_garbage(place, sampled):
    problem = reference.given(place, [[0, -math.inf], [math.nan, 0], [-math.inf] * 2], [0, 7, 0])
    estimator, actions = Reinforce(use_baseline=False), None if sampled else problem.target
    estimator.sample_categorical(problem.lazy(), actions, torch.tensor([1, 0, 0]))
    assert estimator.backward(torch.tensor(5.0)) == 5
    assert not problem.tensors["logits"].grad.any()


def test_several_actions_add_up_and_are_then_forgotten():
    estimator = Reinforce(use_baseline=False)
    first, second = torch.zeros(2, requires_grad=True), torch.zeros(2, 3, requires_grad=True)
    estimator.register_action(first)
    estimator.register_action(second)
    prepared = estimator.backward(torch.tensor([2, 6]), retain_graph=True)
    assert (first.grad.tolist(), second.grad.tolist()) == ([1, 3], [[1] * 3, [3] * 3])
    prepared.backward()
    assert first.grad.tolist() == [2, 6]
    assert not estimator.prepare_loss(torch.tensor(1.0)).requires_grad


def test_a_long_bf16_sequence_gives_an_fp32_loss():
    logprobs = torch.full((1, 50_000), -9.0, dtype=torch.bfloat16, requires_grad=True)
    estimator = Reinforce(use_baseline=False)
    estimator.register_action(logprobs)
    assert_identical(estimator.backward(torch.tensor(3.0).bfloat16()), torch.tensor(3.0))
    assert (logprobs.grad == 3).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_registered_without_gradients(mode):
    estimator, logits = Reinforce(use_baseline=False), torch.zeros(4, 5, requires_grad=True)
    with mode():
        estimator.sample_categorical(logits)
        assert estimator.register_action(logits) == 1
    prepared = estimator.prepare_loss(torch.ones(7))  # four registered samples would be refused
    assert prepared == 1
    assert not prepared.requires_grad


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize("how", ["sampled", "given", "registered"])
def test_an_action_in_a_checkpoint_counts_once(place, how, early_stop):
    problem, estimator = make(place, tokens=(2, 2), classes=67), Reinforce(use_baseline=False)
    leaves, losses = list(problem.tensors.values()), problem.uniform(1, 3, shape=(2,))

    def act(hidden, weight):
        logits = tokenloss.linear(hidden, weight, **problem.options)
        if how == "registered":
            estimator.register_action(tokenloss.logprobs(logits, problem.target))
            return problem.target
        return estimator.sample_categorical(logits, problem.target if how == "given" else None)

    for _ in range(2):  # The second step would find whatever the first one's backward registered.
        with set_checkpoint_early_stop(early_stop):
            actions = checkpoint(act, *leaves, use_reentrant=False)
        found = torch.autograd.grad(estimator.prepare_loss(losses), leaves)
        hidden, weight = (leaf.double() for leaf in leaves)
        score = reference.logprobs(hidden @ weight.T, actions).sum(1)
        torch.testing.assert_close(found, torch.autograd.grad((losses * score).mean(), leaves))
    assert not estimator.prepare_loss(losses).requires_grad


@pytest.mark.parametrize("has_float_result", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_is_refused_if_gradients_are_on(has_float_result):
    estimator, logits = Reinforce(use_baseline=False), torch.zeros(2, requires_grad=True)

    def act(logits):
        action = estimator.sample_categorical(logits, torch.tensor(1))
        return action + logits.sum() if has_float_result else action

    with torch.no_grad():
        assert estimator.prepare_loss(checkpoint(act, logits, use_reentrant=True)) == 1
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        estimator.backward(checkpoint(act, logits, use_reentrant=True))
    estimator.backward(act(logits).detach())
    assert logits.grad.tolist() == [-0.5, 0.5]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_prepared_in_a_checkpoint_is_refused(reentrant):
    estimator, logits = Reinforce(), torch.zeros(2, requires_grad=True)

    def step(logits):
        return estimator.prepare_loss(estimator.sample_categorical(logits) + logits.sum())

    with pytest.raises(RuntimeError, match="outside activation checkpointing"):
        checkpoint(step, logits, use_reentrant=reentrant).backward()


def test_matmuls():
    problem = make(CPU)
    with Meter() as meter:
        run(estimate, problem, problem.target, torch.tensor(1.0))
    assert meter.products == 3 * problem.target.numel() * problem.tensors["weight"].numel()


# The baseline


@repeatable(30)
@given(
    st.lists(st.lists(st.floats(-10, 10, width=32), min_size=1, max_size=3), max_size=8),
    st.sampled_from([0, 0.5, 0.9, 0.99]),
    st.booleans(),
)
def test_the_baseline_is_a_weighted_mean_of_the_losses(batches, beta, unbiased):
    estimator, seen = Reinforce(beta=beta, unbiased=unbiased), []
    for losses in batches:
        seen.append(sum(losses) / len(losses))
        past = (seen[:-1] if unbiased else seen)[::-1]
        weights = [beta**age for age in range(len(past))]
        baseline = sum(x * y for x, y in zip(weights, past, strict=True)) / (sum(weights) or 1)
        found = estimator.prepare_loss(torch.tensor(losses)).item()
        # 1 - beta_cumprod magnifies the buffers' fp32 rounding by up to 1 / (1 - beta).
        assert found == pytest.approx(seen[-1] - baseline, abs=10 * 2**-21 / (1 - beta))


def test_a_stored_state_dict_keeps_loading():
    """Written after the losses 4 and 8, with beta 0.5."""
    stored = {"beta_cumprod": torch.tensor(0.25), "loss_mean_biased": torch.tensor(5.0)}
    assert_identical(dict(warmed(4.0, 8.0, beta=0.5).state_dict()), stored)
    for options, baseline in ({}, 5 / 0.75), ({"unbiased": False}, 3.5 / 0.875):
        estimator = Reinforce(beta=0.5, **options)
        estimator.load_state_dict(stored)
        assert estimator.prepare_loss(torch.tensor(2.0)).item() == pytest.approx(2 - baseline)


def test_a_pickle_keeps_its_own_baseline_rule():
    estimator = pickle.loads(pickle.dumps(warmed(4.0, 8.0, beta=0.5, unbiased=False)))
    assert estimator.prepare_loss(torch.tensor(2.0)) == 2 - 3.5 / 0.875


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_buffers_stay_fp32_when_the_model_is_cast(dtype):
    estimator, twin = warmed(1.2345), warmed(1.2345)
    torch.nn.Sequential(estimator).to(dtype)
    assert_identical(state(estimator), state(twin))
    estimator.prepare_loss(torch.tensor(3.0, dtype=dtype))
    twin.prepare_loss(torch.tensor(3.0))
    assert_identical(state(estimator), state(twin))
    assert estimator.to("meta", dtype).beta_cumprod.is_meta


def test_the_default_dtype_does_not_round_beta():
    expected = state(warmed(3.0))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_identical(state(warmed(3.0)), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, [1.0, math.nan]], ids=str)
@pytest.mark.parametrize("history", [(), (1.0, 2.0)], ids=["first", "later"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_a_non_finite_loss_shows_but_is_not_remembered(bad, history, unbiased):
    estimator, twin = (warmed(*history, unbiased=unbiased) for _ in range(2))
    assert not estimator.prepare_loss(torch.tensor(bad)).isfinite()
    assert_identical(state(estimator), state(twin))
    assert estimator.prepare_loss(torch.tensor(5.0)) == twin.prepare_loss(torch.tensor(5.0))


@pytest.mark.parametrize(("history", "baseline"), [((), 0), ((2.0,), 2)])
def test_in_eval_mode_the_baseline_stands_still(history, baseline):
    estimator = warmed(*history, beta=0.5).eval()
    before = state(estimator)
    assert estimator.prepare_loss(torch.tensor(7.0)) == 7 - baseline
    assert_identical(state(estimator), before)


def test_the_baseline_holds_no_graph_and_the_loss_is_unchanged():
    estimator, loss = Reinforce(), torch.tensor(3.0, requires_grad=True)
    prepared = [estimator.prepare_loss(loss) for _ in range(2)]
    sum(prepared).backward()
    assert (loss.item(), loss.grad.item()) == (3, 2)
    assert not any(buffer.requires_grad for buffer in estimator.buffers())


# Refusals


@pytest.mark.parametrize("beta", [-0.1, 1, 1.5, math.nan])
def test_beta_out_of_range(beta):
    with pytest.raises(ValueError, match="beta"):
        Reinforce(beta=beta)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("register_action", [torch.zeros(2, 3), torch.ones(3)], ValueError, "mask"),
        ("register_action", [torch.zeros(2, 3), torch.ones(3, 2)], ValueError, "mask"),
        ("register_action", [torch.zeros(2).long()], TypeError, "logprobs"),
        ("sample_categorical", [torch.zeros(2, 3), [0, 1]], TypeError, "actions"),
        ("sample_categorical", [torch.zeros(2, 3), torch.zeros(2)], TypeError, "actions"),
        ("sample_categorical", [torch.zeros(2, 3), torch.tensor([0, 3])], ValueError, "holds 3"),
        ("prepare_loss", [torch.zeros(3)], ValueError, r"loss has shape \(3,\)"),
        ("prepare_loss", [torch.zeros(2, 1)], ValueError, r"loss has shape \(2, 1\)"),
        ("prepare_loss", [1.0], TypeError, "loss"),
    ],
)
def test_a_refusal_changes_nothing(method, arguments, error, message):
    estimator, logprobs = warmed(2.0, beta=0.5, unbiased=True), torch.zeros(2, requires_grad=True)
    estimator.register_action(logprobs)
    with pytest.raises(error, match=message):
        getattr(estimator, method)(*arguments)
    estimator.backward(torch.tensor([4.0, 8.0]))
    assert logprobs.grad.tolist() == [1, 3]


@pytest.mark.gpu
def test_real_size():
    problem = make(GPU, dtype=torch.bfloat16, tokens=(3, 201), width=768, classes=50_257)
    check(estimate, formula, problem, problem.ignoring(), problem.uniform(-3, 5, shape=(3,)))
