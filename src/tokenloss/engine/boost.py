"""Keeps the small entries of an fp16 gradient in range, while its loss scale is still unknown."""

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, filled
from tokenloss.engine.sides import Sides
from tokenloss.engine.spec import mapped
from tokenloss.engine.table import Table


class Boost:
    """A power of two that multiplies the statistics' gradients, and so the `sums` made from them.

    Attributes:
        needs_statistics: whether the logits' gradient can be of any size, and must be measured.
    """

    def __init__(self, sides: Sides, sums: list[Tensor]) -> None:
        self._backend, self._scale = sides.backend, abs(sides.student.source.scale)
        self._matrices = [x.view(len(x), -1) for x in sums if len(x)]
        divergence = sides.softmax.divergence
        self.needs_statistics = divergence is not None and divergence.kind in ("soft", "reverse")
        self.factor: Tensor | None = None
        self._largest: Tensor | None = None

    def lift(self, table: Table, blocks: list[Block]) -> Table:
        """The table with boosted gradients. A chunk that needs less lowers the boost for all."""
        live, temperature = filled(table.token_inputs.live), table.token_inputs.temperature
        if (soft := table.token_inputs.soft_temperature) is not None:
            temperature = soft.clamp(max=1) if temperature is None else soft.minimum(temperature)
        size = torch.column_stack([x for x in table.stat_grads if x is not None]).abs().sum(1)
        size = size * self._scale / (1 if temperature is None else temperature)
        size = size * self._reach(table, blocks[1]) if self.needs_statistics else size
        factor = 10 - size.where(live, 0).nan_to_num(0, 0).amax().log2().ceil()
        factor = factor.clamp(max=60).exp2()
        if self.factor is not None:
            factor = torch.minimum(factor, self.factor)
            self._rescale(factor / self.factor)
        self.factor = factor
        return table._replace(stat_grads=mapped(table.stat_grads, factor.mul))

    def remove(self) -> None:
        """Take it out of the sums."""
        if self.factor is not None:
            self._rescale(self.factor.reciprocal())

    def _rescale(self, factor: Tensor) -> None:
        for matrix in self._matrices:
            self._backend.scale_rows(matrix, matrix, factor)

    def _reach(self, table: Table, teacher: Block) -> Tensor:
        """A bound on each row of `dlogp - p * dlogp_sum`, for soft targets or the reverse KL."""
        total = filled(table.stats.dlogp_sum).abs()
        if table.stats.teacher_row_offset is not None:
            return 2 * total + 1  # the reverse KL's negative `dlogp` add up to less than 1
        if not teacher.classes:  # a shard of nothing but padding
            return total
        if self._largest is None or teacher.places is None:  # With places, it has every chunk's.
            probs = teacher.values[:, : teacher.classes]
            self._largest = torch.maximum(probs.amax(1), -probs.amin(1))
        return total + (self._largest if teacher.places is None else self._largest[teacher.places])
