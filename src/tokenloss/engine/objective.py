"""Evaluates a reduction on one chunk: its share of the totals, and its statistics' gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloss.backends.protocol import Backend, filled
from tokenloss.backends.rows import take
from tokenloss.engine.spec import Reduction, WeightedSum
from tokenloss.engine.table import Table
from tokenloss.torch_compat import autograd_in_operator


def evaluate(
    reduction: Reduction | None, table: Table, count: Tensor, backend: Backend
) -> Sequence[Tensor]:
    """The loss and the metrics. `count` is that of the whole call's live tokens."""
    if reduction is None:
        return ()
    objective, (token_inputs, stats, stat_grads, positions, z_weight) = reduction.objective, table
    if isinstance(objective, WeightedSum):  # whose weights are in the table, over the divisor
        return [backend.weighted_sum(objective.fields, stats, stat_grads, z_weight)]
    live, divisor = filled(token_inputs.live), reduction.divisor
    if reduction.policy is not None and backend.policy_loss is not None:
        known = positions, live, filled(stats.logprob), count, divisor, stat_grads.logprob
        return backend.policy_loss(reduction.policy, reduction.per_token, *known)

    per_token = [
        x[positions] if isinstance(x, Tensor) and x.dim() else x for x in reduction.per_token
    ]
    real = positions.stop - positions.start if isinstance(positions, slice) else len(positions)
    if real < len(live):  # The padding has no inputs.
        stats, stat_grads = take(stats, slice(real)), take(stat_grads, slice(real))
        live = live[:real]
    if divisor is None or isinstance(divisor, Tensor):  # With no live token, the loss is 0.
        divisor = count.clamp(min=1) if divisor is None else divisor.where(count > 0, 1)
    names = [name for name, x in stat_grads._asdict().items() if x is not None]
    leaves = {name: getattr(stats, name).detach().requires_grad_() for name in names}
    # Identity hooks hide this small graph from activation checkpointing and offloading.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with autograd_in_operator(), hooks, torch.set_grad_enabled(bool(names)):
        losses = objective.losses(stats._replace(**leaves), *per_token)
        loss = losses.where(live, 0).sum() / divisor
        if names:
            found = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    for index, name in enumerate(names):
        getattr(stat_grads, name).copy_(found[index])
    return [loss.detach(), *reduction.means(stats, per_token, live, count)]
