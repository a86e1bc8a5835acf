"""What the engine is asked to do."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tokenloss.backends.protocol import (
    ClippedPolicy,
    Divergence,
    Divisor,
    LogitsSource,
    Stats,
    TokenInputs,
    filled,
    traceable,
)
from tokenloss.backends.rows import PerToken

NeedsGrad = tuple[bool, ...]
"""Which of a source's inputs, weight, bias, u and b get a gradient."""

Gradients = tuple[Tensor | None, ...]
"""Of a source's inputs, weight, bias, u and b."""

Held = dict[str, Tensor]
Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""Buffers by name, and the shape and dtype of each."""


@traceable
class Options(NamedTuple):
    """How the caller wants it computed. Only `grad_samples` and `precision` change results."""

    backend: str = "auto"
    memory_budget: int | None = None
    skip_masked: bool = True
    overwrite: bool = False
    grad_samples: int | None = None
    strip_rows: int | None = None  # rows that the PyTorch backend upcasts at a time
    accumulate: bool = False
    precision: str = "exact"
    is_frugal: bool = False  # it replaces code that works in chunks, and must take no more memory


@traceable
class LossSpec(NamedTuple):
    """Statistics of some logits. `token_inputs` is flat; the sources keep their token axes."""

    student: LogitsSource
    options: Options
    token_inputs: TokenInputs
    differentiable: tuple[str, ...]  # fields of `Stats`; the likeliest to get a gradient first
    reported: tuple[str, ...] = ()  # further fields, which get none
    teacher: LogitsSource | None = None
    divergence: Divergence | None = None
    ignore_index: int | None = None  # masks the tokens with this target, whatever the mask says

    @property
    def tokens(self) -> int:
        return math.prod(self.student.inputs.shape[:-1])

    @property
    def live(self) -> Tensor | None:
        """Which tokens count, or None if all do."""
        mask, target = self.token_inputs[:2]
        if target is None or self.ignore_index is None:
            return mask
        return target != self.ignore_index if mask is None else mask & (target != self.ignore_index)

    @property
    def published(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.differentiable + self.reported))

    @property
    def sides(self) -> tuple[LogitsSource, ...]:
        return (self.student,) if self.teacher is None else (self.student, self.teacher)


class Objective(Protocol):
    """`losses(stats, *per_token)` is a formula for each token's loss.

    One that is a named tuple must be pure and elementwise, because it may run on each chunk.
    """

    @property
    def losses(self) -> Callable[..., Tensor]: ...


class WeightedSum(NamedTuple):
    """Statistics times their weights, which are numbers or have one entry for each token.

    With `has_z_loss`, the logsumexp is among the fields, and one more weight multiplies its square.
    """

    fields: tuple[str, ...]
    has_z_loss: bool = False

    def losses(self, stats: Stats, *weights: Tensor | float) -> Tensor:
        total = weights[0] * getattr(stats, self.fields[0])
        for index in range(1, len(self.fields)):
            total = total + weights[index] * getattr(stats, self.fields[index])
        if self.has_z_loss:
            total = total + weights[-1] * filled(stats.logsumexp).square()
        return total


class Reduction(NamedTuple):
    """The scalar `sum(objective.losses(stats, *per_token)) / divisor` over the live tokens.

    A divisor of None is their count. With no live token the result is 0, whatever the divisor.
    """

    objective: Any  # an `Objective`
    per_token: tuple[Tensor | float | None, ...]
    divisor: Divisor
    metrics: tuple[str, ...] = ()  # names the means of `objective.metrics(stats, *per_token)`
    policy: ClippedPolicy | None = None  # the objective again, if a kernel has its formula

    @property
    def names(self) -> tuple[str, ...]:
        """Those of its totals."""
        return "loss", *self.metrics

    @property
    def needs_graph(self) -> bool:
        """Whether autograd must see the objective, and on all the tokens at once."""
        if not isinstance(self.objective, tuple):
            return True
        for given in *self.per_token, self.divisor:
            if isinstance(given, Tensor) and given.requires_grad:
                return torch.is_grad_enabled()
        return False

    def evaluate(
        self, stats: Stats, live: Tensor | None, with_stats: bool = True
    ) -> tuple[list[Tensor], Stats]:
        """What `engine.total` gives, in plain PyTorch from the statistics of all the tokens."""
        losses = self.objective.losses(stats, *self.per_token)
        losses = losses if live is None else losses.where(live, 0)
        totals = [losses.sum() / safe_divisor(self.divisor, live)]
        if self.metrics:
            totals += self.means(stats, self.per_token, filled(live), filled(live).sum())
        # Copies, since the objective's backward may need the originals as they are.
        return totals, mapped(stats, lambda x: x.detach().clone()) if with_stats else Stats()

    def means(self, stats: Stats, per_token: Any, live: Tensor, count: Tensor) -> list[Tensor]:
        """These tokens' shares of the metrics, which are means over `count` live tokens."""
        with torch.no_grad():
            terms = self.objective.metrics(stats, *per_token) if self.metrics else ()
            return [term.where(live, 0).sum() / count.clamp(min=1) for term in terms]


def safe_divisor(divisor: Divisor, live: Tensor | None) -> Tensor | float:
    """Returns 1 if all tokens are masked, so that the loss is 0 and not NaN."""
    if divisor is None:
        return filled(live).sum().clamp(min=1)
    if live is None or not isinstance(divisor, Tensor):
        return divisor
    return divisor.where(live.any(), 1)


def mapped(table: PerToken, change: Callable[[Tensor], Tensor]) -> PerToken:
    """The same table with each of its columns changed."""
    return type(table)(*[None if column is None else change(column) for column in table])
