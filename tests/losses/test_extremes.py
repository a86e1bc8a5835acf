"""Inputs and settings at the edge of what 16 bits, autograd or PyTorch's defaults allow."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss as tl
from reference import HERE, assert_identical, check, interpreted, make, run
from schedules import forcing

BF16, FP16 = torch.bfloat16, torch.float16


def kl(student, teacher, reverse=False, reduction="mean"):
    first, second = teacher.detach().log_softmax(-1), student.log_softmax(-1)
    first, second = (second, first) if reverse else (first, second)
    losses = (first.exp() * (first - second)).sum(-1)
    return losses if reduction == "none" else losses.mean()


def soft(logits, probs, mask):
    losses = -(probs.where(mask[..., None], 0) * logits.log_softmax(-1)).sum(-1)
    return reference.reduce(losses, mask)


# Saved tensors


def hooked(function, *arguments):
    with saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return function(*arguments)


@pytest.mark.parametrize("wrap", [hooked, functools.partial(checkpoint, use_reentrant=False)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_overwrite_spares_logits_that_hooks_have_saved(place, wrap, reduction):
    problem = make(place, "dense")

    def two_losses(cross_entropy, leaf, target):
        logits = leaf * 1
        other = logits.square().mean()  # its backward runs last, and reads the logits
        return other + cross_entropy(logits, target, reduction=reduction)

    def overwriting(logits, target, reduction):
        lazy = tl.dense(logits, overwrite=True, **problem.options)
        return tl.cross_entropy(lazy, target, reduction=reduction)

    ours = functools.partial(wrap, two_losses, overwriting)
    formula = functools.partial(two_losses, reference.cross_entropy)
    check(ours, formula, problem.tensors["logits"], problem.target)


def inference_teacher(place, source):
    with torch.inference_mode():
        return make(place, source, seed=1, frozen=("logits", "hidden", "weight"))


@pytest.mark.parametrize("source", ["dense", "linear"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_inference_teacher_may_be_refilled_before_backward(place, schedule, source, reduction):
    def refilled(student, _, reduction):
        teacher = inference_teacher(place, source)
        loss = tl.kl_divergence(student, teacher.lazy(), reduction=reduction)
        with torch.inference_mode():
            for tensor in teacher.tensors.values():
                tensor.neg_().add_(1)
        return loss

    teacher = make(place, source, seed=1, frozen=("logits", "hidden", "weight"))
    check(refilled, kl, make(place), teacher, reduction=reduction)


def test_inference_targets_may_be_refilled_before_backward(place):
    def refilled(logits, target):
        with torch.inference_mode():
            target = target.clone()
        found = tl.logprobs(logits, target)
        with torch.inference_mode():
            target.zero_()
        return found

    problem = make(place)
    check(refilled, reference.logprobs, problem, problem.target)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_does_not_keep_an_inference_teacher_alive(reduction):
    logits = inference_teacher(HERE, "dense").tensors["logits"]
    memory = weakref.ref(logits.untyped_storage())
    loss = tl.kl_divergence(make(HERE).lazy(), logits, reduction=reduction).sum()
    loss.backward()
    del logits
    gc.collect()
    assert memory() is None


def test_a_streamed_loss_refuses_to_read_an_inference_teacher_again():
    loss = tl.kl_divergence(make(HERE).lazy(), inference_teacher(HERE, "dense").lazy())
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"inference_mode.*no_grad"):
        loss.backward()


def test_the_copy_of_an_inference_teacher_counts_against_the_budget():
    with torch.inference_mode():
        teacher = torch.zeros(512, 2048, device=HERE.device)  # 4 MiB
    student = make(HERE, tokens=(512,), classes=2048, memory_budget="2MiB").lazy()
    assert tl.kl_divergence(student, teacher) > 0  # streamed, with no copy
    with pytest.raises(ValueError, match="memory_budget"):
        tl.kl_divergence(student, teacher, reduction="none")


# The default dtype


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def calls(place):
    problem, teacher = make(place), make(place, seed=1).full().detach()
    target, mask, weights = problem.ignoring(), problem.mask(), problem.uniform(1, 2, shape=(301,))
    samples = 20 if interpreted(place) else 1000  # bf16 counts exactly only up to 256
    sampled = make(place, kind="flat", classes=3 * samples, grad_samples=samples)
    old, advantages = -problem.uniform(1, 9), problem.uniform(-1, 1, shape=target.shape[:1])
    options = {"weight": weights, "label_smoothing": 0.1, "z_loss": 0.01, "temperature": 0.7}
    return {
        "sampled": lambda: run(tl.cross_entropy, sampled, sampled.target, upstream=1),
        "cross_entropy": lambda: run(tl.cross_entropy, problem, target, upstream=1, **options),
        "js": lambda: run(tl.js_divergence, problem, teacher, mask=mask, upstream=1),
        "top_k": lambda: run(tl.kl_divergence, problem, tl.top_k(teacher, 9), upstream=1),
        **{
            aggregate: lambda aggregate=aggregate: run(
                tl.policy_loss,
                problem,
                target,
                advantages,
                old_logprobs=old,
                ref_logprobs=old,
                kl_coef=0.1,
                aggregate=aggregate,
                upstream=1,
            )
            for aggregate in ("token", "sequence")
        },
    }


@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["sampled", "cross_entropy", "js", "top_k", "token", "sequence"])
def test_the_default_dtype_changes_no_bit(place, name, dtype):
    call = calls(place)[name]
    torch.manual_seed(0)
    expected = call()
    with default_dtype(dtype):
        torch.manual_seed(0)
        assert_identical(call(), expected)


# The range of fp16


@pytest.mark.parametrize("frozen", [("weight",), ()], ids=["frozen", "trained"])
@pytest.mark.parametrize("entries", [(100, 0), (3000, -3000)], ids=str)
def test_large_soft_targets_on_an_fp16_head(place, frozen, entries):
    options = {"frozen": frozen, "skip_masked": bool(frozen), "seed": 1}
    problem = make(place, dtype=FP16, kind="flat", **options)
    probs, mask = problem.uniform(0, 0.01, shape=(*problem.target.shape, 301)), problem.mask()
    probs[..., 7], probs[..., 200] = entries
    probs[~mask] = 1e30
    with forcing("stream"):
        check(tl.soft_cross_entropy, soft, problem, probs, mask=mask, upstream=0.25)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_reverse_kl_from_a_masked_teacher_on_an_fp16_head(place, reduction):
    student = make(place, dtype=FP16, kind="flat", frozen=("weight",))
    teacher = make(place, seed=1).full().detach()
    teacher[..., ::2] = -1e4
    teacher[..., 1], student.tensors["weight"][0] = 0, student.tensors["weight"][0] * 20
    check(tl.kl_divergence, kl, student, teacher, reverse=True, reduction=reduction)


def masked_by_bias(place, dtype, fill, **options):
    scale = 2.0 if dtype == FP16 else 1.0  # which takes an fp16 bias out of fp16's range
    problem = make(place, dtype=dtype, classes=200, bias=True, scale=scale, **options)
    problem.tensors["bias"].detach()[100:150] = fill
    return problem


@pytest.mark.parametrize(
    ("dtype", "fill"), [(BF16, -1e9), (BF16, -7e4), (BF16, -1e30), (FP16, -6e4)], ids=str
)
def test_a_bias_that_masks_classes_gives_finite_divergences(place, dtype, fill):
    masked, plain = masked_by_bias(place, dtype, fill), make(place, "linear", dtype, classes=200)
    check(tl.kl_divergence, kl, masked, plain.full().detach(), reduction="none")
    teacher = masked_by_bias(place, dtype, fill, seed=1, frozen=("hidden", "weight", "bias"))
    check(tl.kl_divergence, kl, plain, teacher, reverse=True, upstream=0.01)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(BF16).min, -torch.inf])
def test_a_bias_that_masks_classes_gives_their_logprobs(place, fill):
    problem = masked_by_bias(place, BF16, fill)
    ids = torch.tensor([3, 110, 140], device=place.device).expand(*problem.target.shape, 3)
    check(tl.token_stats, reference.token_stats, problem, ids=ids)


def test_a_huge_bias_is_not_taken_for_a_mask(place):
    problem = reference.given(place, [[4.0, 0.0, 0.0]], [0], "linear", BF16)
    bias = torch.tensor([2.0**25, 0, 0], dtype=BF16, device=place.device)
    ids = torch.tensor([[0]], device=place.device)
    assert tl.token_stats(problem.replace(bias=bias).lazy(), ids=ids).id_logprobs.item() == 0


# Large softcaps


@pytest.mark.parametrize("softcap", [64.0, 1e3, 1e6, 1e30])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_large_softcap_is_as_exact_as_eager(place, dtype, softcap):
    problem = make(place, dtype=dtype, kind="flat", softcap=softcap)
    check(tl.logprobs, reference.logprobs, problem, problem.target)
    check(tl.token_stats, reference.token_stats, problem, problem.target, stats=["entropy"])
