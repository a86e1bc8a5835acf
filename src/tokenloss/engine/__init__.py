"""When to compute what: the plan, the schedules and autograd."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from tokenloss.backends.protocol import Stats
from tokenloss.engine import autograd, ops, sampled
from tokenloss.engine.costs import Needs
from tokenloss.engine.job import Goal, Job, mapped


def statistics(job: Job) -> Stats:
    """Each token's statistics, of which those in `job.differentiable` carry gradients."""
    return _run(job, None)[0]


def total(job: Job, goal: Goal) -> tuple[Tensor, Stats]:
    """The goal's value, and the statistics behind it, detached.

    Where it saves work, the gradients of the logits' inputs are made during forward. They hang on
    a `carrier` of value 0, and the objective's own graph serves whatever else it depends on.
    """
    stats, carrier = _run(job, goal if _gains_from_streaming(job, goal) else None)
    losses = goal.objective.losses(stats, *goal.per_token)
    if job.rows.live is not None and not goal.is_linear:
        losses = losses.where(job.rows.live, 0)
    loss = losses.sum() / goal.divisor
    if carrier is not None:
        loss = loss + carrier if torch.compiler.is_compiling() else autograd.attach(loss, carrier)
    return loss, mapped(stats, Tensor.detach)


def needs_of(job: Job) -> Needs:
    wanted = torch.is_grad_enabled() and bool(job.differentiable)
    return tuple(wanted and leaf is not None and leaf.requires_grad for leaf in job.student.leaves)


def _run(job: Job, goal: Goal | None) -> tuple[Stats, Tensor | None]:
    needs = needs_of(job)
    if job.is_sampled and any(needs):
        sampled.check(job)
    measure = ops.measure if torch.compiler.is_compiling() else _eager_measure()
    return measure(job, needs, goal if any(needs) else None)


def _eager_measure() -> Callable[..., tuple[Stats, Tensor | None]]:
    """Where Dynamo has given up on a caller, it must not try the engine's loops instead."""
    return _hidden_measure() if "torch._dynamo" in sys.modules else autograd.measure


@functools.cache
def _hidden_measure() -> Callable[..., tuple[Stats, Tensor | None]]:
    return torch.compiler.disable(autograd.measure)  # not at import: it would load Dynamo


def _gains_from_streaming(job: Job, goal: Goal) -> bool:
    if job.is_sampled:
        return False
    compiling = torch.compiler.is_compiling()
    if job.student.weight is not None:
        return not compiling or ops.can_pack(goal.objective)
    # Existing logits save a read, if one kernel can do all. An fp16 gradient must wait for its loss
    # scale, and logits must last until backward.
    waits = job.student.dtype == torch.float16 or job.options.overwrite
    return (goal.is_linear or bool(job.heads)) and not waits and not compiling
