"""Every kernel on ragged shapes. Short enough to run under NVIDIA's memory checker:

export PYTORCH_NO_CUDA_MEMORY_CACHING=1
compute-sanitizer python -m pytest tests/backends/test_kernel_bounds.py
"""

import contextlib

import pytest
import torch

import reference
import tokenloss
from reference import HERE, check, make
from schedules import always_skipping, forcing
from tokenloss.engine import selection

pytestmark = pytest.mark.gpu

RAGGED = {"dtype": torch.bfloat16, "tokens": (3, 47), "width": 72, "classes": 9_001}
sources = pytest.mark.parametrize("source", ["linear", "dense"])


def test_the_fast_path_with_a_redo():
    problem = make(HERE, bias=True, rank=5, softcap=30.0, skip_masked=False, **RAGGED)
    arguments = tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring()
    check(*arguments, temperature=0.1, return_stats=("entropy", "argmax"))


@pytest.mark.parametrize("skips", [True, False], ids=["live tokens", "all tokens"])
def test_padded_rows(skips):
    problem = make(HERE, **RAGGED)
    target = problem.ignoring()
    with always_skipping() if skips else contextlib.nullcontext():
        check(tokenloss.cross_entropy, reference.cross_entropy, problem, target, temperature=0.1)
        found = reference.run(tokenloss.policy_loss, problem, target, problem.uniform().round())
    assert all(result.isfinite().all() for result in found.values())


@pytest.mark.parametrize("stats", [(), ("entropy",)], ids=["exponentials", "offsets"])
def test_tokens_without_a_gradient(stats):
    problem = make(HERE, bias=True, rank=5, **RAGGED)
    arguments = tokenloss.token_stats, reference.token_stats, problem, problem.ignoring()
    with forcing("keep some"):
        check(*arguments, stats=stats, upstream=problem.uniform() < 0.3)


def test_a_support_with_its_dense_part(monkeypatch):
    monkeypatch.setattr("tokenloss.backends.triton.popular.LEAST_TOKENS", 0)
    problem = make(HERE, **RAGGED)
    support = problem.uniform(-1.9, 9_001, shape=(3, 47, 37)).long()
    found = reference.run(tokenloss.logprobs, problem, problem.ignoring(), support=support)
    assert all(result.isfinite().all() for result in found.values())


def test_int8():
    problem = make(HERE, bias=True, rank=5, precision="int8", **RAGGED)
    check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring())


def test_odd_rows_in_one_kernel():
    problem = make(HERE, "dense", **RAGGED)
    check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring())


def test_long_rows_in_parts():
    problem = make(HERE, "dense", **RAGGED | {"classes": 32_784}, vocab_size=32_775)
    check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring())


@sources
def test_statistics_with_ids(source):
    problem = make(HERE, source, **RAGGED)
    ids = problem.uniform(-1.9, 9_001, shape=(3, 47, 5)).long()
    arguments = tokenloss.token_stats, reference.token_stats, problem, problem.ignoring()
    check(*arguments, stats=("entropy",), ids=ids)


@sources
def test_targets_outside_the_vocabulary(source):
    problem = make(HERE, source, **RAGGED)
    target = problem.target.clone()
    target[:, -1] = torch.tensor([-1, 9_001, 2**40])
    assert reference.run(tokenloss.cross_entropy, problem, target)["value"].isnan()


@sources
def test_two_distributions(source):
    def formula(student, teacher):
        ours, theirs = student.log_softmax(-1), teacher.detach().log_softmax(-1)
        return (ours.exp() * (ours - theirs)).sum(-1).mean()

    def loss(student, teacher):
        return tokenloss.kl_divergence(student, teacher, reverse=True)

    check(loss, formula, make(HERE, source, **RAGGED), make(HERE, source, seed=1, **RAGGED))


def test_sampled_gradients():
    problem = make(HERE, bias=True, rank=5, grad_samples=100, skip_masked=False, **RAGGED)
    found = reference.run(tokenloss.cross_entropy, problem, problem.ignoring(), label_smoothing=0.1)
    assert all(result.isfinite().all() for result in found.values())


def test_choices_from_the_fused_matmul(monkeypatch):
    monkeypatch.setattr(selection, "FEWEST_LOGITS", 0)
    logits = make(HERE, **RAGGED).lazy()
    with torch.no_grad():
        assert (tokenloss.sample(logits)[1] <= tokenloss.top_k(logits, 1).logprobs[..., 0]).all()


def test_a_draw():
    logits = make(HERE, "dense", **RAGGED).tensors["logits"].detach()
    drawn, logprobs = tokenloss.sample(logits)
    torch.testing.assert_close(logprobs, reference.logprobs(logits, drawn))
