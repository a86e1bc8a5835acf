"""A softmax over each token's own few classes.

The listed classes' logits are gathered into a `[tokens, K + 1]` table, whose last column is the
target's. The engine then treats that table as existing logits, with -inf for padding.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tokenloss import engine
from tokenloss.backends.protocol import LogitsSource, Stats, TokenInputs, filled
from tokenloss.backends.support import is_outside, narrowed
from tokenloss.checks import can_read
from tokenloss.engine.listed import listed_logits, support_table
from tokenloss.engine.spec import LossSpec, Options, Reduction
from tokenloss.logits import Logits
from tokenloss.losses.ids import checked_ids
from tokenloss.tokens import Tokens

# The engine would count the padding in these, or give a column in place of a class.
_OUTSIDE_THE_ENGINE = ("mean_logit", "weighted_logit", "argmax")


def tokens_of(
    logits: Logits | Tensor, target: Tensor | None, support: Tensor | None, **options: Any
) -> Tokens:
    """`Tokens`, whose statistics are over `support` if there is one."""
    if support is None:
        return Tokens(logits, target, **options)
    return SupportTokens(logits, target, support, **options)


class SupportTokens(Tokens):
    """Tokens whose softmax is over their support and their target.

    A bad token's statistics are NaN, where a check would wait for a GPU.
    """

    def __init__(
        self, logits: Logits | Tensor, target: Tensor | None, support: Tensor, **options: Any
    ) -> None:
        super().__init__(logits, target, **options)
        if self.options.overwrite:
            raise ValueError(
                "overwrite=True cannot serve support, whose gradient is a new tensor. Leave "
                "overwrite out, or pass linear(), which needs no logits at all."
            )
        self.options = self.options._replace(grad_samples=None)  # The exact gradient is sparse.
        self.class_weight: Tensor | None = None

        ids = checked_ids("support", support, self)
        token_inputs = TokenInputs(self.live, self.target)
        self.table = support_table(self.source, self.options, token_inputs, ids)
        self.classes = self.table.classes
        if self.target is None:
            self._check_not_empty()

    def weigh_classes(self, class_weight: Tensor) -> Tensor:
        self.class_weight = class_weight[self.classes.clamp(0, len(class_weight) - 1)]
        return self._mean(self.class_weight)

    def statistics(self, spec: LossSpec) -> Stats:
        ids, is_bad, shifts = spec.token_inputs.ids, self.table.is_bad, self.table.shifts
        if ids is not None:
            is_bad = is_bad | is_outside(ids, self.source.vocab).any(1)
            shifts = shifts.masked_fill(is_bad[:, None], math.nan)
        # The NaN is added, so that it reaches the gradient too.
        logits = listed_logits(self.source, self.options, self.classes) + shifts

        def poisoned(values: Tensor) -> Tensor:
            poison = torch.zeros_like(is_bad, dtype=self.dtype).masked_fill(is_bad, math.nan)
            return values + (poison if values.dim() == 1 else poison[:, None])

        columns = None if ids is None else self._columns_of(ids)
        found = engine.statistics(self._of_table(spec, logits, columns))
        if columns is not None:
            is_elsewhere = (ids != -1) & (columns == -1)
            id_logprobs = filled(found.id_logprobs).masked_fill(is_elsewhere, -math.inf)
            found = found._replace(id_logprobs=poisoned(id_logprobs))

        wanted = (*spec.differentiable, *spec.reported)
        if "argmax" in wanted:  # Of equal logits, the lowest class wins.
            is_lower = (logits < logits.amax(1, keepdim=True)) | (self.classes == -1)
            lowest = self.classes.masked_fill(is_lower, self.source.vocab).amin(1)
            found = found._replace(argmax=self.blank(lowest.long(), -1).masked_fill(is_bad, -1))
        temperature = 1 if self.temperature is None else self.temperature
        if "mean_logit" in wanted:
            found = found._replace(mean_logit=poisoned(self._mean(logits) / temperature))
        if "weighted_logit" in wanted:
            weighted = logits * filled(self.class_weight)
            found = found._replace(weighted_logit=poisoned(self._mean(weighted) / temperature))
        return found

    def total(
        self, spec: LossSpec, reduction: Reduction, with_stats: bool = True
    ) -> tuple[list[Tensor], Stats]:
        return reduction.evaluate(self.statistics(spec), self.live, with_stats)

    def _of_table(self, spec: LossSpec, logits: Tensor, columns: Tensor | None) -> LossSpec:
        """The same request, of the table's logits."""
        table = LogitsSource.of_existing(logits)
        differentiable, reported = (
            tuple(x for x in names if x not in _OUTSIDE_THE_ENGINE)
            for names in (spec.differentiable, spec.reported)
        )
        token_inputs = TokenInputs(self.live, self.table.target, self.temperature, columns)
        return LossSpec(
            table, Options(self.options.backend), token_inputs, differentiable, reported
        )

    def _columns_of(self, ids: Tensor) -> Tensor:
        """Where each id stands in the table, or -1. None of them is its token's target."""
        ordered = self.table.ordered
        columns = torch.searchsorted(ordered, narrowed(ids, self.source.vocab))
        columns = columns.clamp(max=ordered.shape[1] - 1)
        return columns.where((self.classes.gather(1, columns) == ids) & (ids != -1), -1)

    def _mean(self, values: Tensor) -> Tensor:
        """Over each token's classes, and 0 for a masked token."""
        listed = self.classes != -1
        return values.where(listed, 0).sum(1) / listed.sum(1).clamp(min=1)

    def _check_not_empty(self) -> None:
        if not can_read(self.classes):
            return
        is_empty = self.blank(self.table.ordered[:, -1] == -1)
        if is_empty.any():
            raise ValueError(
                f"support holds only -1 for {int(is_empty.sum())} live tokens, and there is no "
                "target, so their softmax has no class. Mask such tokens."
            )
