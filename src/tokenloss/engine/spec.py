"""What the engine is asked to do."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tokenloss.backends.protocol import (
    Divergence,
    Divisor,
    LogitsSource,
    Sparse,
    Stats,
    TokenInputs,
    filled,
    precise,
    traceable,
)

NeedsGrad = tuple[bool, ...]
"""Which of a source's inputs, weight, bias, u and b get a gradient."""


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

    @property
    def tokens(self) -> int:
        return math.prod(self.student.inputs.shape[:-1])

    @property
    def columns(self) -> list[str]:
        """Every field of `Stats` that forward fills."""
        names = [*self.differentiable, *self.reported, "row_offset", "log_total"]
        if self.token_inputs.target is not None:
            names.append("logprob")
        if self.student.shard is not None and "argmax" in names:
            names.append("top")
        if self.token_inputs.ids is not None:
            names += ["id_logprobs", "rest_logprob"]
        if self.divergence is not None:
            names.append("dlogp_sum")
            if self.divergence.kind != "soft":
                names += ["teacher_row_offset", "teacher_log_total"]
        if self.token_inputs.soft_temperature is not None:
            names += ["soft_row_offset", "soft_log_total"]
        return list(dict.fromkeys(names))

    @property
    def is_paired(self) -> bool:
        """Whether a row kernel works on two distributions at once."""
        return self.teacher is not None or self.token_inputs.soft_temperature is not None

    @property
    def is_sampled(self) -> bool:
        return self.token_inputs.uniform is not None

    @property
    def waits_for_scale(self) -> bool:
        """Whether streamed gradients stay in fp32, as fp16 would underflow before a loss scale."""
        return self.student.weight is not None and self.student.dtype == torch.float16

    @property
    def sides(self) -> list[LogitsSource]:
        return [self.student] if self.teacher is None else [self.student, self.teacher]

    @property
    def heads(self) -> list[LogitsSource]:
        return [side for side in self.sides if side.weight is not None]


class Objective(Protocol):
    """`losses(stats, *per_token)` is a formula for each token's loss.

    One that is a named tuple must be pure and elementwise, because it may run on each chunk.
    """

    @property
    def losses(self) -> Callable[..., Tensor]: ...


class WeightedSum(NamedTuple):
    """The objective whose per-token inputs are its own gradients, known before any logit is."""

    fields: tuple[str, ...]

    def losses(self, stats: Stats, *weights: Tensor) -> Tensor:
        total = weights[0] * getattr(stats, self.fields[0])
        for index in range(1, len(self.fields)):
            total = total + weights[index] * getattr(stats, self.fields[index])
        return total


class Reduction(NamedTuple):
    """The scalar `sum(objective.losses(stats, *per_token)) / divisor` over the live tokens.

    A divisor of None is their count. With no live token the result is 0, whatever the divisor.
    """

    objective: Objective
    per_token: tuple[Tensor | None, ...]
    divisor: Divisor

    @property
    def is_linear(self) -> bool:
        return isinstance(self.objective, WeightedSum)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The weights of a linear reduction, and nothing for any other."""
        if not self.is_linear:
            return ()
        return tuple([filled(x).contiguous() for x in self.per_token])

    @property
    def requires_grad(self) -> bool:
        return any(
            isinstance(x, Tensor) and x.requires_grad for x in (*self.per_token, self.divisor)
        )

    def value(self, stats: Stats, live: Tensor | None) -> Tensor:
        """In plain PyTorch, and differentiable, from the statistics of all the tokens."""
        losses = self.objective.losses(stats, *self.per_token)
        if live is not None and not self.is_linear:
            losses = losses.where(live, 0)
        return losses.sum() / safe_divisor(self.divisor, live)


def safe_divisor(divisor: Divisor, live: Tensor | None) -> Tensor | float:
    """Returns 1 if all tokens are masked, so that the loss is 0 and not NaN."""
    if divisor is None:
        return filled(live).sum().clamp(min=1)
    if live is None or not isinstance(divisor, Tensor):
        return divisor
    return divisor.where(live.any(), 1)


def unit_reduction(spec: LossSpec, tokens: int) -> Reduction:
    """The plain sum of the spec's first statistic."""
    ones = spec.student.inputs.new_ones(tokens, dtype=precise(spec.student.dtype))
    return Reduction(WeightedSum(spec.differentiable[:1]), (ones,), 1.0)


PerToken = TypeVar("PerToken", TokenInputs, Stats, Sparse)


def mapped(table: PerToken, change: Callable[[Tensor], Tensor]) -> PerToken:
    """The same table with each of its columns changed."""
    return type(table)(*[None if column is None else change(column) for column in table])


def take(table: PerToken, tokens: Tensor | slice | None) -> PerToken:
    """The same table for some of its tokens. A slice gives views, and None the table itself."""
    if tokens is None:
        return table
    return type(table)(*[None if column is None else column[tokens] for column in table])
