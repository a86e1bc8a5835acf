"""When to compute what: the plan, the loops over chunks, and autograd."""

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource, Stats
from tokenloss.backends.short import ClippedPolicy, Labels
from tokenloss.engine import autograd, ops, passes, plan, sampled, short
from tokenloss.engine.accumulation import needs_eager_mode
from tokenloss.engine.chunking import Candidates
from tokenloss.engine.saved import Gradients, Saved, shaped_like
from tokenloss.engine.spec import LossSpec, NeedsGrad, Options, Reduction, mapped
from tokenloss.torch_compat import call_eagerly, uncompiled


def statistics(spec: LossSpec) -> Stats:
    """Each token's statistics, of which those in `spec.differentiable` carry gradients."""
    needs_grad = needs_input_grad(spec)
    if spec.is_sampled and any(needs_grad):
        sampled.check(spec)
    if torch.compiler.is_compiling():
        if needs_eager_mode(spec.options, needs_grad):
            return call_eagerly(statistics, spec)
        return ops.statistics(spec, needs_grad)
    # Where Dynamo has given up on a caller, it must not try the engine's loops instead.
    return uncompiled(autograd.statistics)(spec, needs_grad)


def total(spec: LossSpec, reduction: Reduction, with_stats: bool = True) -> tuple[Tensor, Stats]:
    """The scalar loss, and the detached statistics behind it.

    Without `with_stats`, the statistics may be left out, which saves a few launches.
    """
    needs_grad = needs_input_grad(spec)
    if any(needs_grad) and plan.reduces_in_forward(spec, reduction):
        if torch.compiler.is_compiling():
            if needs_eager_mode(spec.options, needs_grad):
                return call_eagerly(total, spec, reduction, with_stats)
            return ops.total(spec, needs_grad, reduction)
        return uncompiled(autograd.total)(spec, needs_grad, reduction, with_stats)
    stats = statistics(spec)
    loss = reduction.value(stats, spec.token_inputs.live)
    return loss, mapped(stats, Tensor.detach) if any(needs_grad) else stats


def short_loss(
    source: LogitsSource, options: Options, labels: Labels, policy: ClippedPolicy | None = None
) -> tuple[Tensor, ...] | None:
    """The results of `short.loss`, or None if this call must take the general path."""
    backend = plan.short_backend(source, options, labels, policy)
    if backend is None:
        return None
    return uncompiled(short.loss)(backend, source, options, labels, policy)


def measure(spec: LossSpec, needs_grad: NeedsGrad, keep: bool) -> tuple[Stats, Saved]:
    """A forward without autograd. With `keep`, it may keep logits to spare backward a matmul."""
    allowed: Candidates = (("keep", 1), ("recompute", 1)) if keep else (("recompute", 1),)
    saved = passes.forward(spec, needs_grad, None, allowed if any(needs_grad) else None)
    return saved.stats, saved


def differentiate(
    spec: LossSpec,
    needs_grad: NeedsGrad,
    saved: Saved,
    stat_grads: Stats,
    into: Tensor | None = None,
    stats: Stats | None = None,
) -> Gradients:
    """The backward of `measure`. Given `into`, the weight's gradient is added to it.

    If forward had no target, and an entropy among its differentiable statistics, `spec` may now
    have a target, ids and a mask. `stats` are then forward's, with the logprobs of those classes.
    """
    saved = saved if stats is None else saved._replace(stats=stats)
    return shaped_like(spec.student, passes.backward(spec, needs_grad, saved, stat_grads, into))


def needs_input_grad(spec: LossSpec) -> NeedsGrad:
    wanted = torch.is_grad_enabled() and bool(spec.differentiable)
    return tuple([wanted and x is not None and x.requires_grad for x in spec.student.leaves])
