"""These functions choose their own backend: Triton on a GPU, PyTorch elsewhere."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import reference
from reference import HERE, assert_identical, check, make
from tokenloss import compat


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def problem(request):
    return make(HERE, "dense", request.param)


@pytest.fixture
def logits(problem):
    return problem.tensors["logits"]


def test_log_softmax_and_gather(problem, logits):
    def formula(logits, index):
        return reference.widen(logits).log_softmax(-1).gather(-1, index[..., None])[..., 0]

    check(compat.log_softmax_and_gather, formula, logits[:, :-1], problem.target[:, 1:])


@pytest.mark.parametrize("ignore_index", [-100, 5])
def test_compute_cross_entropy_sums_by_default(problem, logits, ignore_index):
    def formula(logits, targets, ignore_index):
        logits = reference.widen(logits)
        return F.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum")

    targets = problem.ignoring(ignore_index).flatten()
    check(compat.compute_cross_entropy, formula, logits.flatten(0, 1), targets, ignore_index)
    mean = partial(F.cross_entropy, ignore_index=ignore_index)
    ours = partial(compat.compute_cross_entropy, ignore_index=ignore_index, reduction="mean")
    check(ours, lambda z, y: mean(reference.widen(z), y), logits.flatten(0, 1), targets)


@pytest.mark.parametrize(
    "options",
    [{}, {"chunk_len": 1}, {"chunk_len": 4, "compile": False}, {"ignore_index": 5}],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_chunked_cross_entropy_is_the_mean_over_live_tokens(problem, logits, flat, masked, options):
    def formula(logits, targets, mask, ignore_index=-100, **_):
        return reference.cross_entropy(logits, targets, mask=mask, ignore_index=ignore_index)

    targets = problem.ignoring(options.get("ignore_index", -100))
    if flat:
        logits, targets = logits.flatten(0, 1), targets.flatten()
    mask = problem.mask().long() if masked else None
    check(compat.chunked_cross_entropy, formula, logits, targets, mask, **options)


def test_chunked_cross_entropy_of_no_live_token(problem, logits):
    mask = torch.zeros_like(problem.target)
    found = reference.run(compat.chunked_cross_entropy, logits, problem.target, mask)
    assert not found["value"].any()
    assert not found["d_0"].any()


def test_chunk_len_is_positive(problem, logits):
    with pytest.raises(ValueError, match="chunk_len"):
        compat.chunked_cross_entropy(logits, problem.target, chunk_len=0)


def forward_backward(logits, target, grad_output, logits_scale_factor=1.0, ignore_index=-100):
    logits = logits.detach().requires_grad_()
    scaled = reference.widen(logits) * logits_scale_factor
    live = (target >= 0) & (target != ignore_index)
    loss = reference.cross_entropy(scaled, target, mask=live, normalizer=target.numel())
    if grad_output is None:
        return loss.detach(), None
    return loss.detach(), torch.autograd.grad(loss * grad_output, logits)[0]


@pytest.mark.parametrize("grad_output", [None, 1.0, -2.5, 0.0])
@pytest.mark.parametrize(
    "options", [{}, {"logits_scale_factor": 2.0}, {"ignore_index": 5}], ids=str
)
def test_forward_backward_is_the_mean_over_all_rows(problem, logits, options, grad_output):
    target = problem.ignoring().flatten()
    target[:3] = torch.tensor([-1, -7, 5])
    ours = compat.triton_cross_entropy_forward_backward
    check(ours, forward_backward, logits.flatten(0, 1), target, grad_output, **options)


def test_forward_backward_needs_no_autograd_and_no_loss_mask(problem, logits):
    arguments = logits.flatten(0, 1), problem.ignoring().flatten(), 1.0
    expected = compat.triton_cross_entropy_forward_backward(*arguments)
    with torch.inference_mode():
        found = compat.triton_cross_entropy_forward_backward(*arguments, apply_loss_mask=True)
    assert_identical(found, expected)
