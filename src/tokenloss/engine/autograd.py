"""Ties the schedules to autograd, in eager mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tokenloss import parallel
from tokenloss.backends.protocol import Slot, Source, Stats, precise
from tokenloss.engine import schedules
from tokenloss.engine.costs import Needs
from tokenloss.engine.gradients import Gradients
from tokenloss.engine.job import Goal, Job, mapped

NO_SECOND_ORDER = (
    "create_graph=True is supported only for logprobs() of a plain tensor. For second derivatives, "
    "pass logits.materialize() to logprobs() and build the loss from its result."
)


def measure(job: Job, needs: Needs, goal: Goal | None) -> tuple[Stats, Tensor | None]:
    """The job's statistics and, given a goal, the carrier of its gradients."""
    if any(x is not None and unpack_dual(x).tangent is not None for x in job.student.leaves):
        raise RuntimeError("Forward-mode derivatives are not supported. Use backward().")
    if not any(needs):
        with torch.no_grad():
            return schedules.forward(job, needs, None).stats, None
    *columns, carrier = _Measure.apply(job, needs, goal, *job.student.leaves)
    return Stats(*columns), carrier


def attach(loss: Tensor, carrier: Tensor) -> Tensor:
    return _Attach.apply(loss, carrier)


def materialize(source: Source) -> Tensor:
    """All of this rank's logits, in plain PyTorch."""
    logits = source.inputs
    if source.weight is not None:
        cast: list[Slot] = [x if x is None else x.to(source.dtype) for x in source.leaves]
        inputs, weight, bias, u, b = cast
        if source.shard is not None:
            inputs = parallel.replicated(inputs, source.shard)
            u = None if u is None else parallel.replicated(u, source.shard)
        with torch.autocast(inputs.device.type, enabled=False):
            logits = F.linear(inputs, weight, bias)
            if u is not None:
                logits = logits + F.linear(u, b)
    if source.classes < logits.shape[-1]:
        logits = logits[..., : source.classes]
    if source.scale != 1:
        logits = logits * source.scale
    if source.softcap is not None:
        logits = torch.tanh(logits / source.softcap) * source.softcap
    return logits


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, needs: Needs, goal: Goal | None, *_: Tensor | None) -> tuple:
        outcome = schedules.forward(job, needs, goal)
        stats, slopes, carrier = outcome.stats, None, None
        if goal is None:
            # Copies, so that the caller may change its results in place.
            stats = stats._replace(**{x: getattr(stats, x).clone() for x in job.differentiable})
        else:
            slopes = goal.slopes(stats, job.differentiable, slice(None))
            carrier = stats.shift.new_zeros(())
        fixed = stats._replace(**dict.fromkeys(job.differentiable)) if goal is None else stats
        ctx.mark_non_differentiable(*(column for column in fixed if column is not None))
        ctx.set_materialize_grads(False)

        saved: list[Tensor] = []
        ctx.layout = _replace(Tensor, partial(_set_aside, saved), (job, outcome, slopes))
        ctx.save_for_backward(*saved)
        ctx.needs, ctx.spent = needs, False
        return *stats, carrier

    @staticmethod
    def backward(ctx: Any, *upstream: Slot) -> tuple:
        saved = iter(ctx.saved_tensors)
        job, outcome, goal_slopes = _replace(type(...), lambda _: next(saved), ctx.layout)
        *columns, factor = upstream
        slopes = Stats(*columns)
        given = [name for name in job.differentiable if getattr(slopes, name) is not None]
        if not given and factor is None:
            return (None,) * 8
        if torch.is_grad_enabled():
            return None, None, None, _with_graph(job, slopes, given), None, None, None, None

        if goal_slopes is None and given == [job.differentiable[0]] and outcome.streamed:
            factor = getattr(slopes, given[0]).contiguous()
            factor = factor if job.rows.live is None else factor.where(job.rows.live, 0)
        if outcome.streamed and factor is not None and not ctx.spent:
            # The first backward takes the streamed gradients for its own. `.data` keeps autograd
            # from objecting at a second, which computes them again.
            ctx.spent = True
            streamed = tuple(x if x is None else x.data for x in outcome.streamed)
            gradients = schedules.rescale(job, streamed, factor)
        else:
            if goal_slopes is not None:
                slopes = mapped(goal_slopes, lambda slope: slope * factor)
            gradients = schedules.backward(job, ctx.needs, outcome, slopes)
            if job.options.overwrite:
                torch.autograd.graph.increment_version(job.student.inputs)
        return None, None, None, *shaped_like(job.student, gradients)


class _Attach(torch.autograd.Function):
    """`loss + carrier`, which refuses second derivatives: the loss saw only detached statistics."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, carrier: Tensor) -> Tensor:
        ctx.dtype = carrier.dtype
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_ORDER)
        return upstream, upstream.to(ctx.dtype)


def shaped_like(source: Source, gradients: Gradients) -> Gradients:
    pairs = zip(gradients, source.leaves, strict=True)
    return tuple(
        x if x is None or x.shape == like.shape else x.view(like.shape) for x, like in pairs
    )


def _with_graph(job: Job, slopes: Stats, given: list[str]) -> Tensor:
    """The gradient of existing logits in plain PyTorch, which can be differentiated again."""
    source, rows = job.student, job.rows
    whole = source.weight is None and source.shard is None
    if not whole or not given or not set(given) <= {"logprob", "logsumexp"}:
        raise RuntimeError(NO_SECOND_ORDER)
    inputs = source.inputs.reshape(-1, source.inputs.shape[-1]).to(precise(source.dtype))
    live = torch.ones_like(inputs[:, 0], dtype=torch.bool) if rows.live is None else rows.live
    logits = materialize(source._replace(inputs=inputs.where(live[:, None], 0)))
    if rows.temperature is not None:
        logits = logits / rows.temperature[:, None]
    found = {"logsumexp": logits.logsumexp(1)}
    if rows.target is not None:
        target = rows.target.where(live, 0)[:, None]
        found["logprob"] = logits.log_softmax(1).gather(1, target)[:, 0]
    upstream = [getattr(slopes, name).where(live, 0) for name in given]
    outputs = [found[name] for name in given]
    return torch.autograd.grad(outputs, source.inputs, upstream, create_graph=True)[0]


def _set_aside(saved: list[Tensor], tensor: Tensor) -> Any:
    if tensor.is_inference():  # such as a teacher's logits, which autograd refuses to save
        return tensor
    saved.append(tensor)
    return ...


def _replace(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """Nested tuples with each leaf of one kind changed."""
    leaves = list(tree)
    for place, leaf in enumerate(leaves):
        if leaf is None:
            continue
        if isinstance(leaf, tuple):
            leaves[place] = _replace(kind, change, leaf)
        elif isinstance(leaf, kind):
            leaves[place] = change(leaf)
    return tuple.__new__(type(tree), leaves)
