"""`policy_loss` and `group_advantages`, against the formulas of their papers."""

import contextlib
import itertools
import math
import statistics
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss
from losses.policies import formula
from meters import Meter
from properties import repeatable
from reference import DTYPES, KINDS, assert_identical, check, make, run
from schedules import SCHEDULES, forcing

CPU = SimpleNamespace(device="cpu", backend="torch")
GPU = SimpleNamespace(device="cuda", backend="triton")
METHODS = ["reinforce", "ppo", "cispo", "gspo", "sapo", "vespo"]
TINY = {"tokens": (3, 2), "classes": 67}
GPT2 = {"dtype": torch.bfloat16, "tokens": (6, 101), "width": 768, "classes": 50_257}


def rollout(problem, temperature=1.0):
    """Sequences whose ratios lie below, inside and above the clip, with advantages of both signs.

    No ratio is near a bound, where rounding would decide on which side it falls.
    """
    with torch.no_grad():
        exact = problem.replace(**{name: x.double() for name, x in problem.tensors.items()})
        logprobs = reference.logprobs(exact.full(), problem.target, temperature=temperature).float()
    rows = range(len(logprobs))
    drift = logprobs.new_tensor([[[0.6, -0.6, 0.0][row % 3]] for row in rows])
    signs = logprobs.new_tensor([[1, 1, -1, -1, -1, 1][row % 6] for row in rows])
    return {
        "advantages": signs * problem.uniform(0.5, 2, shape=signs.shape),
        "old_logprobs": logprobs - drift + problem.uniform(-0.1, 0.1, seed=4),
        "ref_logprobs": logprobs + problem.uniform(-1, 1, seed=5),
        "temperature": temperature,
    }


def ragged(problem):
    """A mask with holes, in which the first token of each sequence is live."""
    mask = problem.mask()
    mask[:, 0] = True
    return mask


def check_loss(problem, **options):
    return check(tokenloss.policy_loss, formula, problem, problem.target, **options)


# Values and gradients


@pytest.mark.parametrize("aggregate", ["token", "sequence"])
@pytest.mark.parametrize("method", METHODS)
def test_methods(method, aggregate):
    problem = make(CPU, tokens=(7, 9))
    mask = ragged(problem)
    mask[-1] = False
    options = rollout(problem) | {"method": method, "aggregate": aggregate, "mask": mask}
    found = check_loss(problem, **options)
    assert (0 < found["clip_fraction"] < 1) == (method in ("ppo", "cispo", "gspo"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_every_term_at_once_and_gradients_to_every_input(place, source, method):
    problem = make(place, source, **TINY, scale=0.7, softcap=9.0, vocab_size=61)
    inputs = rollout(problem, problem.uniform(0.5, 2, seed=6))
    inputs |= {"advantages": problem.uniform(-1, 1), "token_weight": problem.uniform(0, 2, seed=7)}
    for name in inputs.keys() - {"temperature"}:
        inputs[name].requires_grad_()
    options = {"method": method, "clip": (0.25, 0.35), "kl_coef": 0.3, "entropy_coef": 0.2}
    check_loss(problem, mask=ragged(problem), **inputs, **options)


@pytest.mark.parametrize("method", ["ppo", "gspo"])
def test_schedules(place, schedule, method):
    shape = {"tokens": (6, 9)} if place.backend == "torch" else TINY
    problem = make(place, dtype=torch.bfloat16, **shape)
    check_loss(problem, **rollout(problem), method=method, kl_coef=0.1, aggregate="sequence")


@pytest.mark.parametrize(
    ("dtype", "kind", "temperature"),
    [
        (torch.float16, "flat", 1.0),
        (torch.bfloat16, "negative", 1.0),
        (torch.bfloat16, "peaked", 0.05),
        (torch.float32, "negative", 0.05),
    ],
    ids=str,
)
def test_hard_logits(place, dtype, kind, temperature):
    problem = make(place, dtype=dtype, kind=kind, **TINY)
    check_loss(problem, **rollout(problem, temperature), kl_coef=0.1, upstream=1024.0)


@pytest.mark.parametrize(
    ("method", "losses", "slopes", "clip_fraction"),
    [
        ("ppo", [-1.3, 2, -0.5, 0.9], [0, 2, -0.5, 0], 0.5),
        ("gspo", [-1.3, 2, -0.5, 0.9], [0, 2, -0.5, 0], 0.5),
        ("cispo", [x * math.log(2) for x in (1.3, -1.3, 0.9, -0.9)], [-1.3, 1.3, -0.9, 0.9], 1),
        ("reinforce", [x * math.log(2) for x in (1, -1, 1, -1)], [-1, 1, -1, 1], 0),
    ],
)
def test_the_four_corners_of_the_clip(method, losses, slopes, clip_fraction):
    logits = torch.zeros(4, 1, 2, requires_grad=True)
    ratios, advantages = torch.tensor([[2], [2], [0.5], [0.5]]), torch.tensor([1.0, -1, 1, -1])
    options = {"old_logprobs": (0.5 / ratios).log(), "clip": (0.1, 0.3), "method": method}
    output = tokenloss.policy_loss(logits, torch.zeros(4, 1).long(), advantages, **options)
    output.loss.backward()
    assert output.loss.item() == pytest.approx(sum(losses) / 4, abs=1e-6)
    assert (logits.grad[:, 0, 0] * 4 * 2).tolist() == pytest.approx(slopes)
    assert output.clip_fraction == clip_fraction


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("clip", [(0.2, 0.2), (0, 0), (math.inf, math.inf)], ids=str)
def test_on_policy_every_method_is_the_policy_gradient(method, clip):
    problem = make(CPU)
    arguments = problem, problem.target, problem.uniform(-1, 1, shape=(3,))
    found = run(tokenloss.policy_loss, *arguments, method=method, clip=clip, mask=problem.mask())
    expected = run(formula, *arguments, method="reinforce", mask=problem.mask(), materialize=True)
    for name in "d_hidden", "d_weight", "kl", "clip_fraction":
        torch.testing.assert_close(found[name], expected[name])


@pytest.mark.parametrize("method", ["ppo", "cispo", "gspo", "sapo", "vespo"])
@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_a_clipped_ratio_may_overflow(method, advantage):
    problem = make(CPU)
    arguments = tokenloss.policy_loss, problem, problem.target, torch.full((3,), advantage)
    old = rollout(problem)["old_logprobs"]
    found, expected = (run(*arguments, old_logprobs=old - x, method=method) for x in (1000, 5))
    assert_identical(found, expected)


SETTINGS = {
    "dual clip": {"dual_clip": 1.4},
    "dual clip inside the clip": {"dual_clip": 1.4, "clip": (0.2, 2.0)},
    "dual clip of a sequence": {"dual_clip": 1.4, "method": "gspo"},
    "cispo under 1": {"method": "cispo", "clip": (1.0, -0.25)},
    "sapo": {"method": "sapo", "sapo_tau": (0.7, 3.0)},
    "vespo": {"method": "vespo", "vespo_power": (0.5, 1.5), "vespo_decay": (0.2, 0.6)},
    "unbiased kl": {"unbiased_kl": True},
    "unbiased kl by token in gspo": {"unbiased_kl": True, "method": "gspo"},
    "unbiased kl on-policy": {"unbiased_kl": True, "old_logprobs": None},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name):
    problem = make(CPU, tokens=(7, 5))
    inputs = rollout(problem) | {"mask": ragged(problem), "kl_coef": 0.3}
    inputs["ref_logprobs"] += problem.uniform(0, 2, seed=6)  # gaps on both sides of 1
    inputs |= SETTINGS[name]
    found = check_loss(problem, **inputs)
    usual = {
        x: y
        for x, y in inputs.items()
        if x not in SETTINGS[name] or x in ("method", "old_logprobs")
    }
    without = run(tokenloss.policy_loss, problem, problem.target, **usual)
    assert not torch.allclose(found["d_weight"], without["d_weight"], atol=1e-4)

    garbage = {
        x: inputs[x].where(inputs["mask"], math.nan)
        for x in ("old_logprobs", "ref_logprobs")
        if inputs[x] is not None
    }
    assert_identical(run(tokenloss.policy_loss, problem, problem.target, **inputs | garbage), found)


def test_the_settings_compile():
    problem = make(CPU, tokens=(7, 5))
    inputs = rollout(problem) | {"kl_coef": 0.3, "unbiased_kl": True}

    def losses(hidden, weight):
        arguments = tokenloss.linear(hidden, weight), problem.target
        names = "dual clip", "sapo", "vespo"
        return [tokenloss.policy_loss(*arguments, **inputs, **SETTINGS[x]).loss for x in names]

    compiled = torch.compile(losses, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(run(x, *problem.tensors.values()) for x in (compiled, losses)))


def test_a_dual_clipped_ratio_may_overflow():
    problem = make(CPU)
    old = rollout(problem)["old_logprobs"] - 1000
    arguments = tokenloss.policy_loss, problem, problem.target, -torch.ones(3)
    found = run(*arguments, old_logprobs=old, dual_clip=3.0)
    assert (found["loss"], found["clip_fraction"]) == (3, 1)
    assert not found["d_hidden"].any()


def test_the_unbiased_kl_has_the_true_value_and_gradient():
    """Each class is sampled once, and weighted by its chance under the old policy."""
    torch.manual_seed(0)
    logits, old, ref = torch.randn(3, 7, dtype=torch.float64).log_softmax(-1).unbind()
    logits = logits.clone().requires_grad_()
    options = {"kl_coef": 1.0, "unbiased_kl": True}
    estimate = sum(
        old[x].exp()
        * tokenloss.policy_loss(
            logits[None], x, torch.zeros(1), old_logprobs=old[x], ref_logprobs=ref[x], **options
        ).loss
        for x in torch.arange(7)[:, None]
    )[0]
    exact = (logits.softmax(-1) * (logits.log_softmax(-1) - ref)).sum()
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, logits)) for x in (estimate, exact)))


def test_the_unbiased_kl_of_a_token_that_has_become_unlikely():
    logits, zero = torch.tensor([[-200.0, 0.0]], requires_grad=True), torch.zeros(1)
    options = {"old_logprobs": zero - 1, "ref_logprobs": zero - 2, "unbiased_kl": True}
    loss = tokenloss.policy_loss(logits, zero.long(), zero, kl_coef=1.0, **options).loss
    assert loss.item() == pytest.approx(math.exp(-1))
    assert torch.autograd.grad(loss, logits)[0].abs().max() < 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_old_and_reference_logprobs_are_constants(place, method):
    def with_graphs(policy_loss, logprobs):
        def loss(logits, tokens, advantages):
            own = logprobs(logits, tokens)
            options = {"old_logprobs": own, "ref_logprobs": own - 0.5, "kl_coef": 0.3}
            return policy_loss(logits, tokens, advantages, method=method, **options)

        return loss

    problem = make(place, **TINY)
    ours = with_graphs(tokenloss.policy_loss, tokenloss.logprobs)
    advantages = rollout(problem)["advantages"]
    check(ours, with_graphs(formula, reference.logprobs), problem, problem.target, advantages)


def test_ignore_index():
    problem = make(CPU)
    inputs = rollout(problem) | {"aggregate": "sequence"}
    tokens = problem.ignoring(7)
    check(tokenloss.policy_loss, formula, problem, tokens, ignore_index=7, **inputs)
    with pytest.raises(ValueError, match=r"tokens holds -100.*ignore_index, 7"):
        run(tokenloss.policy_loss, problem, problem.ignoring(), ignore_index=7, **inputs)


def test_a_small_kl_survives():
    ref = torch.full((1, 1), 1e-4)  # one class, so the logprob is 0
    output = tokenloss.policy_loss(
        torch.zeros(1, 1, 1), ref.long(), torch.zeros(1), ref_logprobs=ref, kl_coef=1.0
    )
    assert output.loss.item() == output.kl.item() == pytest.approx(5e-9, rel=1e-2)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_an_entropy_bonus_with_forbidden_classes(place, source):
    problem = reference.given(place, [[0, 0, -math.inf], [1, 0, -math.inf]], [0, 1], source)

    def one_sequence(loss):
        return lambda logits, *rest: loss(logits[None], *rest, entropy_coef=0.5)

    losses = one_sequence(tokenloss.policy_loss), one_sequence(formula)
    found = check(*losses, problem, problem.target[None], problem.uniform(shape=(1,)))
    assert found["entropy"][0, 0].item() == pytest.approx(math.log(2))


def test_advantages_of_a_square_batch_go_by_sequence():
    problem = make(CPU, tokens=(4, 4))
    advantages = torch.tensor([3, -1, 0, 2])
    expected = check_loss(problem, advantages=advantages)
    for same in advantages[:, None], advantages[:, None].expand(4, 4).bfloat16():
        assert_identical(run(tokenloss.policy_loss, problem, problem.target, same), expected)


@repeatable(40)
@given(st.data())
def test_any_combination(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    source = pick("linear", "dense")
    heads = {}, {"bias": True, "rank": 2}, {"skip_masked": False}, {"frozen": ("weight",)}
    problem = make(
        CPU,
        source,
        pick(*DTYPES, torch.float64),
        pick(*KINDS),
        tokens=pick((1, 1), (1, 9), (7, 1), (6, 6), (3, 17)),
        classes=data.draw(st.integers(2, 600)),
        **(pick(*heads) if source == "linear" else {}),
    )
    options = rollout(problem, pick(1.0, 0.7, problem.uniform(0.5, 2)))
    choices = {
        "method": METHODS,
        "aggregate": ["token", "sequence"],
        "advantages": [options["advantages"], problem.uniform(-1, 1)],
        "old_logprobs": [options["old_logprobs"].T.contiguous().T, None],
        "mask": [None, ragged(problem), ragged(problem)[..., None].float()],
        "token_weight": [None, problem.uniform(-1, 2)],
        "kl_coef": [0.0, 0.1],
        "entropy_coef": [0.0, 0.1],
        "normalizer": [None, 50, torch.tensor(7)],
    }
    options |= {name: pick(*values) for name, values in choices.items()}
    with forcing(pick(*SCHEDULES)):
        check_loss(problem, **options)


# Masks and divisors


class FiniteExponentials(TorchDispatchMode):
    """Fails if an exponential of a per-token vector is not finite."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__ in ("exp", "expm1") and result.dim() == 1:
            assert result.isfinite().all()
        return result


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("skip_masked", [True, False])
def test_garbage_under_the_mask(place, method, skip_masked):
    problem = make(place, **TINY, skip_masked=skip_masked)
    mask = ragged(problem)
    mask[2] = False
    inputs = rollout(problem, problem.uniform(0.5, 2))
    inputs |= {"advantages": problem.uniform(-1, 1), "token_weight": problem.uniform(seed=7)}
    garbage = {"old_logprobs": -100, "ref_logprobs": math.inf, "temperature": 0}
    options = {"method": method, "kl_coef": 0.1, "entropy_coef": 0.1, "aggregate": "sequence"}

    def outcome(problem, tokens, inputs, **mask):
        leaves = {x: y.detach().requires_grad_(x != "temperature") for x, y in inputs.items()}
        return run(tokenloss.policy_loss, problem, tokens, **leaves, **options, **mask)

    clean = outcome(problem, problem.target, inputs, mask=mask)
    dirty = problem.replace(hidden=problem.tensors["hidden"].where(mask[..., None], math.nan))
    inputs = {name: x.where(mask, garbage.get(name, math.nan)) for name, x in inputs.items()}
    # Rows that are not skipped go through the backend's own softmax, NaN and all.
    with FiniteExponentials() if skip_masked else contextlib.nullcontext():
        assert_identical(outcome(dirty, problem.target.where(mask, -100), inputs), clean)
    assert all(result.isfinite().all() for result in clean.values())


@pytest.mark.parametrize("tokens", [(2, 3), (0, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("method", ["ppo", "gspo"])
@pytest.mark.parametrize(
    "options", [{}, {"aggregate": "sequence"}, {"aggregate": "sequence", "normalizer": 0}], ids=str
)
def test_nothing_to_learn_from(place, tokens, method, options):
    problem = make(place, tokens=tokens, classes=67)
    inputs = {name: problem.uniform() for name in ("advantages", "old_logprobs", "ref_logprobs")}
    inputs |= {"kl_coef": 0.1, "method": method}
    found = run(tokenloss.policy_loss, problem, problem.target * 0 - 100, **inputs, **options)
    assert {"d_hidden", "d_weight"} <= found.keys()
    assert [name for name, result in found.items() if result.any()] == []


@pytest.mark.parametrize("method", ["ppo", "gspo"])
@pytest.mark.parametrize("aggregate", ["token", "sequence"])
def test_micro_batches_add_up(method, aggregate):
    problem = make(CPU, tokens=(6, 5))
    inputs = rollout(problem) | {"tokens": problem.target, "mask": ragged(problem)}
    del inputs["temperature"]
    options = {"method": method, "aggregate": aggregate, "kl_coef": 0.1}
    count = inputs["mask"].sum() if aggregate == "token" else 6

    def part(logits, rows):
        sliced = {name: values[rows] for name, values in inputs.items()}
        return tokenloss.policy_loss(logits[rows], **sliced, **options, normalizer=count).loss

    check(
        lambda logits: part(logits, slice(0, 1)) + part(logits, slice(1, 6)),
        lambda logits: formula(logits, **inputs, **options)["loss"],
        problem,
    )


# Autograd and costs


@pytest.mark.parametrize("method", ["ppo", "gspo"])
def test_backward_twice_and_checkpointing(schedule, method):
    problem = make(CPU)
    leaves, inputs = list(problem.tensors.values()), rollout(problem)

    def loss(*head):
        logits = tokenloss.linear(*head)
        output = tokenloss.policy_loss(logits, problem.ignoring(), **inputs, method=method)
        output.logprobs.zero_()  # the caller's to change
        output.entropy.zero_()
        return 3 * output.loss

    expected = formula(problem.full(), problem.ignoring(), **inputs, method=method)["loss"]
    expected, once = torch.autograd.grad(3 * expected, leaves), loss(*leaves)
    found = [torch.autograd.grad(once, leaves, retain_graph=True) for _ in range(2)]
    found.append(torch.autograd.grad(checkpoint(loss, *leaves, use_reentrant=False), leaves))
    checkpoint(loss, *leaves, use_reentrant=True).backward()
    found.append([leaf.grad for leaf in leaves])
    torch.testing.assert_close(found, [expected] * 4)


def test_autocast(place):
    problem = make(place, bias=True, **TINY)
    found = check_loss(problem, **rollout(problem), autocast=torch.bfloat16)
    assert found["loss"].dtype == found["d_weight"].dtype == torch.float32


@pytest.mark.parametrize("method", ["ppo", "gspo"])
def test_compiled(method):
    def loss(policy_loss, linear):
        return lambda hidden, weight, **inputs: policy_loss(linear(hidden, weight), **inputs)

    problem = make(CPU, **TINY)
    ours = loss(tokenloss.policy_loss, tokenloss.linear)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=False)
    inputs = problem.tensors | rollout(problem) | {"tokens": problem.ignoring(), "method": method}
    check(compiled, loss(formula, F.linear), **inputs, kl_coef=0.1, aggregate="sequence")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("entropy_coef", [0.0, 0.1])
def test_no_matmul_is_wasted(method, entropy_coef):
    def count(frozen=(), **mask):
        problem = make(CPU, frozen=frozen)
        options = rollout(problem) | {"method": method, "entropy_coef": entropy_coef} | mask
        with Meter() as meter:
            run(tokenloss.policy_loss, problem, problem.target, **options, kl_coef=0.1)
        return meter.products / (problem.target.numel() * problem.tensors["weight"].numel())

    assert count() == 3
    assert count(frozen=("weight",)) == 2
    assert count(mask=torch.arange(33).view(3, 11) % 3 == 0) == 1
    with torch.no_grad():
        assert count() == 1


@pytest.mark.parametrize("method", ["reinforce", "ppo", "cispo"])
def test_three_matmuls_in_less_memory_than_the_logits(method):
    problem = make(CPU, tokens=(4, 128), classes=1024, width=16, memory_budget="1.5MiB")
    options = rollout(problem) | {"method": method, "entropy_coef": 0.1, "kl_coef": 0.1}
    with Meter() as meter:
        found = run(tokenloss.policy_loss, problem, problem.target, **options, aggregate="sequence")
    assert meter.products == 3 * 512 * 1024 * 16
    assert meter.peak - sum(result.nbytes for result in found.values()) <= 1.5 * 2**20


# Batch invariance


def ways_to_a_logprob(temperature):
    def policy(logits, tokens, **options):
        advantages = torch.ones_like(tokens[:, 0])
        options |= {"temperature": temperature}
        return tokenloss.policy_loss(logits, tokens, advantages, **options).logprobs

    return {
        "logprobs": lambda *args: tokenloss.logprobs(*args, temperature=temperature),
        "token_stats": lambda *args: (
            tokenloss.token_stats(*args, stats=["entropy"], temperature=temperature).logprob
        ),
        "ppo": policy,
        "entropy bonus": lambda *args: policy(*args, entropy_coef=0.01),
    }


def assert_batch_invariant(problem, temperature):
    ways, tokens = ways_to_a_logprob(temperature), problem.target
    with torch.no_grad():
        expected = ways["logprobs"](problem.lazy(), tokens)
    batches = {"all": (slice(None),), "alone": (slice(1, 2), slice(2, 3))}
    batches["reordered"] = (list(range(len(tokens)))[:0:-1], slice(1, None))
    different = []
    cases = itertools.product(SCHEDULES, [False, True], batches, ways)
    for schedule, trainable, batch, way in cases:
        problem.tensors["weight"].requires_grad_(trainable)  # logprobs stream if it is frozen
        index = batches[batch]
        with forcing(schedule):
            if not ways[way](problem.lazy()[index], tokens[index]).equal(expected[index]):
                different.append((way, schedule, trainable, batch))
    masked = problem.ignoring()
    for with_gradients, way in itertools.product([True, False], ways):
        with torch.set_grad_enabled(with_gradients):
            if not ways[way](problem.lazy(), masked).equal(expected.where(masked >= 0, 0)):
                different.append((way, "masked", with_gradients))
    assert different == []


def assert_ratio_is_one(problem, temperature):
    """With no room in the clip, one bit of difference in a logprob counts as clipped."""
    with torch.no_grad():
        rows = [slice(row, row + 1) for row in range(len(problem.target))]
        parts = [(problem.lazy()[row], problem.target[row]) for row in rows]
        old = torch.cat([tokenloss.logprobs(*part, temperature=temperature) for part in parts])
    inputs = {"old_logprobs": old, "ref_logprobs": old, "temperature": temperature, "clip": (0, 0)}
    arguments = problem.lazy(), problem.target, torch.ones_like(old)
    for method, entropy_coef in itertools.product(["ppo", "cispo", "gspo"], [0.0, 0.01]):
        output = tokenloss.policy_loss(
            *arguments, **inputs, method=method, entropy_coef=entropy_coef
        )
        assert_identical(output.logprobs, old)
        assert output.clip_fraction == output.kl == 0


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("assertion", [assert_batch_invariant, assert_ratio_is_one])
def test_batch_invariance(assertion, temperature):
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the fast path needs compute capability 9.0")
    problem = make(GPU, **GPT2)
    with torch.no_grad():
        problem.tensors["hidden"][3, 5] *= 16  # a row out of range must not disturb the others
        problem.target[3, 5] = 7
    assertion(problem, temperature)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"method": "ppo", "kl_coef": 0.04},
        {"method": "ppo", "entropy_coef": 0.01},
        {"method": "cispo"},
        {"method": "gspo", "aggregate": "sequence"},
    ],
    ids=str,
)
def test_real_size(options):
    problem = make(GPU, **GPT2)
    check_loss(problem, **rollout(problem, 0.7), mask=ragged(problem), **options)


@pytest.mark.gpu
def test_inputs_may_be_on_another_device():
    problem = make(GPU, **GPT2)
    inputs = rollout(problem, problem.uniform(0.5, 2))
    inputs |= {"tokens": problem.target, "mask": ragged(problem)}
    found = run(tokenloss.policy_loss, problem, **{name: x.cpu() for name, x in inputs.items()})
    assert_identical(found, run(tokenloss.policy_loss, problem, **inputs))


# Refusals


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "grpo"}, ValueError, "method.*'ppo'.*'grpo'"),
        ({"aggregate": "batch"}, ValueError, "aggregate.*'batch'"),
        ({"clip": 0.2}, TypeError, r"clip.*pair.*0\.2"),
        ({"clip": (-0.2, 0.2)}, ValueError, r"clip.*-0\.2"),
        ({"clip": (0.2, math.nan)}, ValueError, "clip.*nan"),
        ({"clip": (1.0, -0.5)}, ValueError, r"clip.*at least 0.*-0\.5"),
        ({"clip": (0.2, -0.5), "method": "cispo"}, ValueError, r"from 0\.8 to 0\.5"),
        ({"clip": (2.0, -1.0), "method": "cispo"}, ValueError, "no positive value"),
        ({"dual_clip": 1.0}, ValueError, "dual_clip.*above 1"),
        ({"dual_clip": 3.0, "method": "sapo"}, ValueError, "dual_clip=3.0.*'sapo'"),
        ({"sapo_tau": 1.0}, TypeError, "sapo_tau.*pair"),
        ({"sapo_tau": (1.0, 0.0)}, ValueError, "sapo_tau.*above 0"),
        ({"vespo_power": (2.0, math.nan)}, ValueError, "vespo_power.*nan"),
        ({"vespo_decay": (-1.0, 2.0)}, ValueError, "vespo_decay.*-1"),
        ({"ignore_index": None}, TypeError, "ignore_index"),
        ({"kl_coef": 0.1}, ValueError, "kl_coef.*ref_logprobs"),
        ({"entropy_coef": math.nan}, ValueError, "entropy_coef"),
        ({"advantages": torch.ones(3)}, ValueError, r"advantages.*\(3,\).*\(2,\).*\(2, 3\)"),
        ({"advantages": 1.0}, TypeError, "advantages"),
        ({"old_logprobs": torch.ones(2)}, ValueError, "old_logprobs"),
        ({"ref_logprobs": torch.ones(2, 4)}, ValueError, "ref_logprobs"),
        ({"token_weight": torch.ones(3, 2)}, ValueError, "token_weight"),
        ({"mask": torch.ones(2, 1)}, ValueError, "mask"),
        ({"tokens": torch.ones(2, 3)}, TypeError, "tokens.*integer"),
        ({"tokens": None}, TypeError, "tokens"),
        ({"tokens": torch.full((2, 3), 5)}, ValueError, "tokens holds 5"),
        ({"logits": torch.zeros(2, 5, 3)}, ValueError, "movedim"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"temperature": torch.ones(2, 3, requires_grad=True)}, ValueError, "temperature"),
        ({"normalizer": -1}, ValueError, "normalizer"),
    ],
)
def test_refusals(options, error, message):
    valid = {"logits": torch.zeros(2, 3, 5), "tokens": torch.ones(2, 3).long()}
    with pytest.raises(error, match=message):
        tokenloss.policy_loss(**valid | {"advantages": torch.ones(2)} | options)


# Advantages


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.int64, torch.bool], ids=str)
def test_group_advantages(dtype, baseline, normalize):
    def advantage(group, index):
        others = group if baseline == "mean" else group[:index] + group[index + 1 :]
        scale = statistics.stdev(group) + 1e-6 if normalize else 1
        return (group[index] - statistics.mean(others)) / scale

    rewards = torch.tensor([[1, 0, 0, 1, 1], [0.3, -2, 7, 0, 1], [1e4, 10_001, 1e4, 1e4, 9_999]])
    rewards = rewards.to(dtype)
    before = rewards.clone()
    expected = [[advantage(group, x) for x in range(5)] for group in rewards.double().tolist()]
    found = tokenloss.group_advantages(rewards, baseline=baseline, normalize=normalize)
    result = torch.float64 if dtype == torch.float64 else torch.float32
    torch.testing.assert_close(found, torch.tensor(expected, dtype=result))
    assert_identical(rewards, before)


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
def test_equal_rewards_have_no_advantage(baseline):
    rewards = torch.tensor([[0.1], [0.7], [1234.567]]).expand(3, 7)
    assert not tokenloss.group_advantages(rewards, baseline=baseline).any()


def test_a_nan_reward_shows_in_its_group_alone():
    found = tokenloss.group_advantages(torch.tensor([[0, math.nan], [0, 1]]))
    assert found.isnan().tolist() == [[True, True], [False, False]]


def test_gradients_reach_the_rewards():
    rewards = torch.tensor([[0.3, -2, 7], [1, 0, 0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(tokenloss.group_advantages, rewards)


@pytest.mark.parametrize(
    ("rewards", "options", "error", "message"),
    [
        (torch.ones(8), {}, ValueError, r"rewards.*\(8,\).*view"),
        (torch.ones(8, 1), {}, ValueError, "two samples"),
        ([[1, 0]], {}, TypeError, "rewards"),
        (torch.ones(2, 2), {"baseline": "median"}, ValueError, "baseline.*median"),
    ],
)
def test_refusals_of_group_advantages(rewards, options, error, message):
    with pytest.raises(error, match=message):
        tokenloss.group_advantages(rewards, **options)
