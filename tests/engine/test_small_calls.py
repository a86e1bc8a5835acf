"""Calls of one chunk on the fast path, whatever the call before them looked like."""

import contextlib
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import reference
import tokenloss as tl
from reference import HERE, assert_identical, check, make, run
from schedules import always_skipping, forcing
from tokenloss.engine.passes import Pass
from tokenloss.engine.plan import plan_for
from tokenloss.losses.surrogates import Surrogate
from tokenloss.tokens import Tokens

pytest.importorskip("triton", minversion="3.6")

BF16 = torch.bfloat16
TRITON = SimpleNamespace(device=HERE.device, backend="triton")


@pytest.fixture(params=[False, True], ids=["all tokens", "live tokens"])
def skips(request):
    """Both ways to treat masked tokens."""
    with always_skipping() if request.param else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ({}, {}),
        ({"frozen": ("weight",)}, {"reduction": "sum"}),
        ({"frozen": ("hidden",), "vocab_size": 257}, {"normalizer": 7}),
        ({"scale": 0.5, "softcap": 5.0}, {"temperature": 0.7, "shift": True}),
        ({"kind": "negative", "classes": 256, "width": 40}, {"ignore_index": 3}),
        ({}, {"temperature": 0.05}),  # so that some rows are computed again
    ],
    ids=["plain", "frozen head", "frozen body", "softcap", "negative", "cold"],
)
def test_cross_entropy(skips, head, options):
    problem = make(TRITON, dtype=BF16, **head)
    target = problem.ignoring(options.get("ignore_index", -100))
    check(tl.cross_entropy, reference.cross_entropy, problem, target, **options)


def test_autocast_a_mask_and_a_normalizer_on_the_device(skips):
    problem = make(TRITON)
    options = {"mask": problem.mask(), "normalizer": torch.tensor(5, device=HERE.device)}
    check(
        tl.cross_entropy, reference.cross_entropy, problem, problem.target, autocast=BF16, **options
    )


@pytest.mark.parametrize("live", [0, 17] if HERE.device == "cpu" else [0, 1, 17, 33])
def test_masked_tokens_and_padding_leave_no_trace(skips, live):
    """33 tokens take 34 rows."""
    problem = make(TRITON, dtype=BF16, tokens=(33,), classes=130, width=8)
    mask = problem.uniform().argsort() < live

    def ours(hidden, weight):
        spoiled = hidden + torch.where(mask, 0, torch.nan)[:, None].to(hidden)
        return tl.cross_entropy(
            tl.linear(spoiled, weight, backend="triton"), problem.target, mask=mask
        )

    def formula(hidden, weight):
        return reference.cross_entropy(hidden @ weight.T, problem.target, mask=mask)

    check(ours, formula, *problem.tensors.values())


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_a_second_backward_gives_the_same_and_leaves_the_first_alone(skips, source):
    problem = make(TRITON, source, BF16)
    loss, leaves = tl.cross_entropy(problem.lazy(), problem.ignoring()), [*problem.tensors.values()]
    first = torch.autograd.grad(2 * loss, leaves, retain_graph=True)
    copies = [x.clone() for x in first]
    second = torch.autograd.grad(4 * loss, leaves)
    assert_identical([*first], copies)
    assert_identical([*second], [2 * x for x in copies])


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_the_labels_may_change_before_backward(skips, source):
    problem = make(TRITON, source, BF16)
    target, leaves = problem.ignoring(), [*problem.tensors.values()]
    loss = tl.cross_entropy(problem.lazy(), target)
    before = torch.autograd.grad(loss, leaves, retain_graph=True)
    target.zero_()
    assert_identical(torch.autograd.grad(loss, leaves), before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    ("head", "options"),
    [
        ({}, {}),
        ({"dtype": BF16, "vocab_size": 257}, {"reduction": "sum", "shift": True}),
        ({"scale": 0.5, "softcap": 5.0}, {"normalizer": 7}),
    ],
    ids=["plain", "padded", "softcap"],
)
def test_existing_logits_without_a_gradient(mode, head, options):
    frozen = ("logits",) if mode is torch.enable_grad else ()
    problem = make(TRITON, "dense", frozen=frozen, **head)
    target, before = problem.ignoring(), problem.tensors["logits"].detach().clone()
    expected = reference.cross_entropy(problem.full().detach().double(), target, **options)
    with mode():
        loss = tl.cross_entropy(problem.lazy(), target, **options)
    assert not loss.requires_grad
    torch.testing.assert_close(loss, expected.float())
    assert_identical(problem.tensors["logits"].detach(), before)


def test_a_hook_that_rounds_saved_activations_spoils_nothing(skips):
    problem = make(TRITON, dtype=BF16)
    expected = run(tl.cross_entropy, problem, problem.ignoring())
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.bfloat16().float() if x.dtype == torch.float32 else x, lambda x: x
    ):
        assert_identical(run(tl.cross_entropy, problem, problem.ignoring()), expected)


def test_a_frozen_head_keeps_only_the_gradient(skips):
    problem, saved = make(TRITON, frozen=("weight",)), []
    with (
        torch.autocast(HERE.device, BF16),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x),
    ):
        tl.cross_entropy(problem.lazy(), problem.ignoring())
    assert saved == [problem.tensors["hidden"].shape]


def test_a_weight_that_changes_before_backward_is_refused(skips):
    problem = make(TRITON, dtype=BF16)
    loss = tl.cross_entropy(problem.lazy(), problem.target)
    problem.tensors["weight"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def policy_inputs(problem):
    with torch.no_grad():
        current = reference.logprobs(problem.full(), problem.target)
    spoiled = torch.where(problem.mask(), 0, torch.nan)
    old, ref = (current + problem.uniform(-1.5, 1.5, seed=x) + spoiled for x in (4, 5))
    return {"old_logprobs": old, "ref_logprobs": ref, "mask": problem.mask()}


@pytest.mark.parametrize(
    "options",
    [
        {"method": "reinforce", "kl_coef": 0.1},
        {"method": "ppo", "clip": (0.2, 0.28)},
        {"method": "ppo", "dual_clip": 1.5, "kl_coef": 0.1, "normalizer": 9, "temperature": 0.9},
        {"method": "cispo", "clip": (math.inf, 0.1)},
    ],
    ids=["reinforce", "ppo", "dual clip", "cispo"],
)
def test_the_policy_kernel_has_the_formula_in_pytorch(skips, options):
    """`tests/losses/test_policy.py` compares each of them with float64."""
    problem = make(TRITON, dtype=BF16, tokens=(2, 6), classes=130, width=8)
    advantages = problem.uniform(-1.5, 1.5, seed=6).round()  # some are 0
    options = options | policy_inputs(problem) | {"token_weight": problem.uniform(seed=7)}
    found = run(tl.policy_loss, problem, problem.target, advantages, **options)
    with mock.patch.object(Surrogate, "for_kernel", return_value=None):
        general = run(tl.policy_loss, problem, problem.target, advantages, **options)
    torch.testing.assert_close(found, general)
    assert_identical(found["logprobs"], general["logprobs"])


@pytest.mark.parametrize("autocast", [None, BF16])
def test_a_sampled_gradient_is_the_same_in_several_chunks(autocast):
    """Both compute every token, so they give each the same random number."""
    head = {"grad_samples": 16, "skip_masked": False, "vocab_size": 120, "softcap": 9.0}
    dtype = torch.float32 if autocast else BF16
    problem = make(TRITON, dtype=dtype, tokens=(18,), classes=130, width=8, **head)

    def step():
        torch.manual_seed(0)
        target = problem.ignoring()
        return run(tl.cross_entropy, problem, target, temperature=0.7, autocast=autocast)

    found = step()
    with forcing("stream"):
        torch.testing.assert_close(found, step())


def test_calls_that_share_launches_may_differ_in_length_and_alignment(skips):
    """On a card, all but the first call skip Triton's look at their arguments."""
    problem = make(TRITON, dtype=BF16, tokens=(17,), classes=130, width=8)
    (hidden, weight), mask = problem.tensors.values(), problem.mask()
    for start, stop in (0, 16), (1, 2), (3, 17):
        shifted = torch.cat([hidden.new_zeros(start), hidden[start:stop].flatten()])[start:]
        part = problem.replace(hidden=shifted.view(-1, 8), weight=weight)
        labels = {"target": problem.target[start:stop], "mask": mask[start:stop]}
        check(tl.cross_entropy, reference.cross_entropy, part, **labels)


def padded_pass(tokens):
    problem = make(TRITON, dtype=BF16, tokens=(tokens,))
    spec = Tokens(problem.lazy(), problem.target).spec(("logprob",), ("entropy",))
    one_pass = Pass(spec, plan_for(spec, (True,) * 2 + (False,) * 3, None, "eager"))
    if not one_pass.plan.pads:
        pytest.skip("only the fused matmul pads its rows")
    return one_pass, spec


def test_the_vectors_share_one_allocation_and_are_aligned():
    one_pass, spec = padded_pass(33)
    with torch.no_grad():
        vectors = [x for x in one_pass.forward(spec, None)[0].stats if x is not None]
    assert len({x.untyped_storage().data_ptr() for x in vectors}) == 1
    assert [(len(x), x.data_ptr() % 16) for x in vectors] == [(34, 0)] * 4


def test_rounding_adds_few_rows_and_makes_few_sizes():
    rounded = padded_pass(1)[0].plan.rounded
    assert all(0 <= rounded(x, x) - x <= x / 16 for x in range(1, 5000))
    assert len({rounded(x, 2048) for x in range(1, 2049)}) == 32
