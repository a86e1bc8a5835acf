"""Existing logits whose rows start anywhere in memory."""

import pytest
import torch

import reference
import tokenloss
from reference import check, make


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("edge", [0, -1], ids=["first", "last"])
def test_the_ends_of_odd_rows_count(place, dtype, edge):
    """The rows start at every offset. Each has a likely class at an end, and some their target."""
    problem = make(place, "dense", dtype, tokens=(10,), classes=137, softcap=30.0)
    logits, target = problem.tensors["logits"].detach().clone(), problem.target.clone()
    logits[:, edge] = logits.amax(1)
    target[::3], target[8] = edge % 137, -100
    problem = problem.replace(logits=logits)
    check(tokenloss.cross_entropy, reference.cross_entropy, problem, target, temperature=0.7)


def test_reported_statistics_do_not_depend_on_where_a_row_lies(place):
    row = torch.randn(1031, generator=torch.Generator().manual_seed(0)) * 3
    logits = row.to(place.device).repeat(8, 1).requires_grad_()
    target = torch.full((8,), 5, device=place.device)
    lazy = tokenloss.dense(logits, backend=place.backend)
    _, stats = tokenloss.cross_entropy(lazy, target, return_stats=["entropy"])
    assert len(stats.entropy.unique()) == len(stats.logprob.unique()) == 1


@pytest.mark.parametrize("classes", [256, 257])
def test_a_kernel_for_aligned_logits_is_not_launched_on_others(place, classes):
    problem = make(place, "dense", torch.bfloat16, tokens=(3,), classes=classes)
    logits = problem.tensors["logits"].detach()
    for offset in (0, 1, 0, 4):
        moved = logits.new_empty(offset + logits.numel())[offset:].view_as(logits).copy_(logits)
        moved = problem.replace(logits=moved)
        check(tokenloss.cross_entropy, reference.cross_entropy, moved, problem.target)
