"""Evaluates a reduction once: each chunk's gradients in its turn, and then the value."""

import torch
from torch import Tensor

from tokenloss.backends.protocol import Stats, filled
from tokenloss.engine.live import LiveTokens
from tokenloss.engine.spec import LossSpec, Reduction, WeightedSum, safe_divisor
from tokenloss.torch_compat import autograd_in_operator


class LinearReducer:
    """A weighted sum of statistics. Its gradients are its weights, known before any logit is."""

    is_linear = True
    has_value = True

    def __init__(self, objective: WeightedSum, live: LiveTokens) -> None:
        self.fields, self.live = objective.fields, live

    def stat_grads(self, stats: Stats, rows: slice) -> Stats:
        return self.live.part(self.all_stat_grads(), rows)

    def all_stat_grads(self) -> Stats:
        return Stats(**dict(zip(self.fields, self.live.weights, strict=True)))

    def value(self, stats: Stats) -> Tensor:
        return WeightedSum(self.fields).losses(stats, *self.live.weights).sum()


class ObjectiveReducer:
    """Any other objective. Autograd differentiates it on a small graph of its own."""

    is_linear = False

    def __init__(self, reduction: Reduction, spec: LossSpec, live: LiveTokens) -> None:
        self.reduction, self.fields, self.live = reduction, spec.differentiable, live
        self._divisor: Tensor | float | None = None
        self._losses: list[Tensor] = []
        self._grads: list[dict[str, Tensor]] = []

    @property
    def has_value(self) -> bool:
        return bool(self._losses)

    def stat_grads(self, stats: Stats, rows: slice) -> Stats:
        """The loss's gradients for the next rows, whose statistics are `stats`."""
        positions = self.live.positions(rows)
        per_token = [x if x is None else x.detach()[positions] for x in self.reduction.per_token]
        leaves = {name: getattr(stats, name).detach().requires_grad_() for name in self.fields}
        # Identity hooks hide this small graph from activation checkpointing and offloading.
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        upstream = torch.ones_like(filled(stats.row_offset)).div_(self._find_divisor())
        with autograd_in_operator(), hooks, torch.enable_grad():
            losses = self.reduction.objective.losses(stats._replace(**leaves), *per_token)
            grads = torch.autograd.grad(losses, list(leaves.values()), upstream, allow_unused=True)
        pairs = zip(self.fields, grads, strict=True)
        found = {name: grad.contiguous() for name, grad in pairs if grad is not None}
        self._losses.append(losses.detach())
        self._grads.append(found)
        return Stats(**found)

    def all_stat_grads(self) -> Stats:
        """What `stat_grads` has returned, joined."""
        if len(self._grads) == 1:
            return Stats(**self._grads[0])
        names = self._grads[0] if self._grads else ()
        return Stats(**{x: torch.cat([found[x] for found in self._grads]) for x in names})

    def value(self, stats: Stats) -> Tensor:
        losses = self._losses[0] if len(self._losses) == 1 else torch.cat(self._losses)
        if (live := self.live.token_inputs.live) is not None and not self.live.clean:
            losses = losses.where(live, 0)
        return losses.sum() / self._find_divisor()

    def _find_divisor(self) -> Tensor | float:
        if self._divisor is None:
            divisor, live = self.reduction.divisor, self.live
            if not live.clean:
                self._divisor = safe_divisor(divisor, live.token_inputs.live)
            elif divisor is None or not live.count:  # the host knows the count
                self._divisor = max(live.count, 1)
            else:
                self._divisor = divisor
        return self._divisor


Reducer = LinearReducer | ObjectiveReducer


def reducer_for(reduction: Reduction, spec: LossSpec, live: LiveTokens) -> Reducer:
    if isinstance(reduction.objective, WeightedSum):
        return LinearReducer(reduction.objective, live)
    return ObjectiveReducer(reduction, spec, live)
