"""When to compute what: the plan, the loop over chunks, and autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import Stats, filled
from tokenloss.engine import sampled
from tokenloss.engine.operator import adapter
from tokenloss.engine.passes import Pass
from tokenloss.engine.plan import plan_for
from tokenloss.engine.spec import Gradients, Held, LossSpec, NeedsGrad, Reduction
from tokenloss.engine.table import Table
from tokenloss.engine.verb import Measure
from tokenloss.torch_compat import is_in_forward_mode


def statistics(spec: LossSpec) -> Stats:
    """Each token's statistics, of which those in `spec.differentiable` carry gradients."""
    return Stats(**adapter()(Measure(spec, needs_input_grad(spec), None, spec.published)))


def total(
    spec: LossSpec, reduction: Reduction, with_stats: bool = True
) -> tuple[list[Tensor], Stats]:
    """The scalar loss followed by its metrics, and the detached statistics if they are wanted."""
    if reduction.needs_graph or is_in_forward_mode():
        return reduction.evaluate(statistics(spec), spec.live, with_stats)
    published = spec.published if with_stats else ()
    found = adapter()(Measure(spec, needs_input_grad(spec), reduction, published))
    return [*map(found.pop, reduction.names)], Stats(**found)


def statistics_and_gradients(spec: LossSpec, reduction: Reduction) -> tuple[Stats, Gradients]:
    """The statistics, and the reduction's gradient for the logits' inputs, without autograd."""
    plan = plan_for(spec, (True, False, False, False, False), reduction, "stream")
    table, _, _, gradients = Pass(spec, plan, reduction).forward(spec, reduction)
    return Stats(**table.by_token(spec.published, spec.tokens)), gradients


class Saved(NamedTuple):
    """What `measure` leaves for `differentiate`. Emptying `kept` frees the logits."""

    stats: Stats
    run: Pass
    table: Table
    kept: Held


def measure(spec: LossSpec, needs_grad: NeedsGrad, keep: bool) -> tuple[Stats, Saved]:
    """A forward without autograd. With `keep`, it may keep logits to spare backward a matmul."""
    run = Pass(spec, plan_for(spec, needs_grad, None, "keep" if keep else "recompute"))
    table, held, _, _ = run.forward(spec, None)
    kept = {name: x for name, x in held.items() if name.startswith(("logits", "tops", "sample"))}
    stats = Stats(**table.by_token(run.plan.measured, run.tokens))
    return stats, Saved(stats, run, table, kept)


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
    run = Pass(spec, plan_for(spec, needs_grad, None, "keep" if saved.kept else "recompute"))
    table = saved.table
    if saved.kept:
        run.chunking = saved.run.chunking
    if stats is not None:
        given = Table(spec.token_inputs._replace(live=spec.live), stats, Stats(), slice(0, 0))
        given = given if isinstance(table.positions, slice) else given.take(table.positions)
        live = filled(table.token_inputs.live)[: run.tokens]
        live = live if given.token_inputs.live is None else live & given.token_inputs.live
        token_inputs = given.token_inputs._replace(live=live)
        table = given._replace(token_inputs=token_inputs, positions=table.positions)
    run.rows = min(saved.run.wait(), table.rows)
    return run.backward(spec.sides, saved.kept, table.with_gradients(stat_grads), None, into)


def needs_input_grad(spec: LossSpec) -> NeedsGrad:
    """Which leaves get a gradient. Raises if `grad_samples` cannot estimate it."""
    if not (torch.is_grad_enabled() and spec.differentiable):
        return (False,) * 5
    needs_grad = tuple([x is not None and x.requires_grad for x in spec.student.leaves])
    if spec.token_inputs.uniform is not None and any(needs_grad):
        sampled.check(spec)
    return needs_grad
