"""Calls that look reasonable, and must be right or raise."""

import io

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss as tl
from reference import HERE, assert_identical, make


def test_overwriting_the_teachers_memory():
    logits = make(HERE, "dense").tensors["logits"] * 1
    with pytest.raises(ValueError, match="shares the student's memory"):
        tl.kl_divergence(tl.dense(logits[1:], overwrite=True), logits.detach()[:-1])


def test_a_generator_under_checkpointing():
    logits, generator = make(HERE, "dense").tensors["logits"], torch.Generator(HERE.device)
    _, logprobs = checkpoint(tl.sample, logits, generator=generator, use_reentrant=False)
    with pytest.raises(RuntimeError, match="does not rewind generator"):
        logprobs.sum().backward()


def test_a_trailing_ellipsis_stands_for_the_remaining_axes():
    logits = make(HERE).lazy()
    assert logits[:, 1:, ...].shape == (3, 10, 301)
    assert logits[...].shape == logits[:, :, :, ...].shape == logits.shape
    assert logits[:, :, :4, ...].shape == (3, 11, 4)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_teacher_from_inference_mode(reduction):
    student, teacher = make(HERE), make(HERE, seed=1)
    with torch.inference_mode():
        logits = teacher.full()
    ours, expected = (
        reference.run(tl.kl_divergence, student, given, reduction=reduction)
        for given in (logits, logits.clone())
    )
    assert_identical(ours, expected)


def test_forward_mode():
    problem = make(HERE, "dense")
    logits = problem.tensors["logits"].detach()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="Forward-mode"):
        tl.logprobs(forward_ad.make_dual(logits, logits), problem.target)


def test_integers_of_numpy_but_not_none():
    problem = make(HERE, vocab_size=np.int64(300))
    assert tl.cross_entropy(problem.lazy(), problem.target, ignore_index=np.int64(3)).isfinite()
    with pytest.raises(TypeError, match="ignore_index must be an int"):
        tl.cross_entropy(problem.lazy(), problem.target, ignore_index=None, shift=True)


def test_an_objective_that_divides_with_no_live_token():
    problem, gain = make(HERE), torch.ones((), device=HERE.device, requires_grad=True)
    lengths = problem.uniform(1, 9)
    arguments = problem.lazy(), problem.target, lambda stats, n: gain * stats.logprob / n, lengths
    tl.token_loss(*arguments, mask=torch.zeros_like(lengths))[0].backward()
    assert gain.grad == 0


def test_a_baseline_stored_in_bfloat16():
    estimator = tl.Reinforce()
    stored = {name: value.bfloat16() for name, value in estimator.state_dict().items()}
    estimator.load_state_dict(stored, assign=True)
    assert {buffer.dtype for buffer in estimator.buffers()} == {torch.float32}


def test_saving_a_slice_of_a_cache_saves_no_more():
    cache, file = tl.top_k(torch.randn(500, 99), 64), io.BytesIO()
    torch.save(cache[7], file)
    assert file.tell() < cache.ids.nbytes / 20
    file.seek(0)
    assert torch.load(file).ids.equal(cache.ids[7])
