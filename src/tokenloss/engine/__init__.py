"""When to compute what: the plan, the loops over chunks and autograd."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss.backends.protocol import Stats
from tokenloss.engine import autograd, ops, sampled
from tokenloss.engine.job import Goal, Job, Needs, mapped


def statistics(job: Job) -> Stats:
    """Each token's statistics, of which those in `job.differentiable` carry gradients."""
    return _statistics(job, needs_of(job))


def total(job: Job, goal: Goal) -> tuple[Tensor, Stats]:
    """The goal's value, and the statistics behind it, detached.

    Where it saves work, the gradients of the logits' inputs are made during forward. The
    objective's own graph then serves whatever else it depends on.
    """
    needs = needs_of(job)
    if any(needs) and _gains_from_streaming(job, goal):
        run = ops.total if torch.compiler.is_compiling() else _uncompiled(autograd.total)
        return run(job, needs, goal)
    stats = _statistics(job, needs)
    return goal.value(stats, job.rows.live), mapped(stats, Tensor.detach) if any(needs) else stats


def needs_of(job: Job) -> Needs:
    wanted = torch.is_grad_enabled() and bool(job.differentiable)
    return tuple(wanted and leaf is not None and leaf.requires_grad for leaf in job.student.leaves)


def _statistics(job: Job, needs: Needs) -> Stats:
    if job.is_sampled and any(needs):
        sampled.check(job)
    run = ops.statistics if torch.compiler.is_compiling() else _uncompiled(autograd.statistics)
    return run(job, needs)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where Dynamo has given up on a caller, it must not try the engine's loops instead."""
    return _disabled(function) if "torch._dynamo" in sys.modules else function


@functools.cache
def _disabled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)  # not at import: it would load Dynamo


def _gains_from_streaming(job: Job, goal: Goal) -> bool:
    if job.is_sampled:
        return False
    compiling = torch.compiler.is_compiling()
    if job.student.weight is not None:
        return not compiling or (ops.can_pack(goal.objective) and ops.may_stream(job))
    # Existing logits save a read, if one kernel can do all. An fp16 gradient must wait for its loss
    # scale, and logits must last until backward.
    waits = job.student.dtype == torch.float16 or job.options.overwrite
    return goal.is_linear and not waits and not compiling
