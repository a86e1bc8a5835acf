"""Takes blocks of the logits' gradient G to the gradients of the logits' inputs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tokenloss import meter, parallel
from tokenloss.backends.protocol import (
    Backend,
    Block,
    Factors,
    Remainder,
    Selection,
    TokenInputs,
    filled,
    padded,
    precise,
)
from tokenloss.backends.rows import TokenRows
from tokenloss.engine.boost import Boost
from tokenloss.engine.plan import Plan
from tokenloss.engine.sides import Sides
from tokenloss.engine.spec import Gradients
from tokenloss.engine.table import Count, Table, has_gradient

INPUTS, WEIGHT, BIAS, U, B = range(5)
"""The places of a source's leaves."""

Layouts = dict[int, tuple[torch.Size, torch.dtype]]
"""The shape and dtype of each leaf that gets a gradient, by its place."""


class Active:
    """The rows of a table that have a gradient. Their count starts on its way to the host."""

    def __init__(self, table: Table, plan: Plan, backend: Backend) -> None:
        self.mask = has_gradient(filled(table.token_inputs.live), table.stat_grads)
        self._plan, self._backend = plan, backend
        self._order = self.mask.new_empty(table.rows, dtype=torch.int64)
        self._count = self.mask.new_empty((), dtype=torch.int32)
        out = Selection(self._count, self._order, TokenInputs(), ())
        backend.select(TokenInputs(self.mask), None, (), 1.0, table.rows, out)
        self._arrival = Count(self._count)

    def swap(self, matrix: Tensor) -> None:
        """Bring their rows of `matrix` to the front, or take them back. The host does not wait."""
        self._backend.swap_rows(matrix, self._order, self._count)

    def wait(self) -> int:
        """How many rows at the front hold them all."""
        return min(self._plan.rounded(self._arrival.read(), len(self.mask)), len(self.mask))

    def of(self, table: Table) -> Table:
        """The table without its other rows, unless those are too few to matter."""
        rows, step = self.wait(), self._plan.rounded(1, table.rows)
        return table.take(self._order[:rows]) if rows + step <= table.rows else table


class DenseGradient:
    """The gradient of existing logits is G itself. This has the methods of `HeadGradient`."""

    boost = None

    def __init__(self, sides: Sides) -> None:
        self.sides, logits = sides, sides.student.source.inputs
        overwrites = sides.plan.options.overwrite
        self.gradient = logits.detach() if overwrites else logits.new_empty(logits.shape)
        self.rows = TokenRows.of(self.gradient)
        if not sides.student.source.classes:  # a shard of nothing but padding
            self.gradient.zero_()

    def add(
        self, table: Table, slabs: Iterable[list[Block]], *_: Any, measure: bool = False, **__: Any
    ) -> None:
        student = self.sides.student
        for blocks in slabs:
            values, places = student.columns(self.rows, table, student.source.span(blocks[0]))
            out = blocks[0]._replace(values=values, places=places)
            self.sides.softmax.gradient(table, blocks, out, measure)

    def finish(self) -> Gradients:
        return self.gradient, None, None, None, None


class HeadGradient:
    """Sums `G @ weight` for the hidden states and `G.T @ hidden` for the weight.

    The low-rank term is a second such pair, and the bias a third whose input is a column of ones.
    A factor on G's rows goes onto the small operands, so that nothing passes over G but matmuls.

    Args:
        rows: how many will be added, at most.
        is_whole: whether every token will be added.
        unscaled: the gradients are made before an fp16 loss scale, and stay in fp32.
        into: the weight's gradient is added to this, and `finish` returns None in its place.
    """

    def __init__(
        self,
        sides: Sides,
        layouts: Layouts,
        rows: int,
        is_whole: bool,
        unscaled: bool,
        into: Tensor | None,
    ) -> None:
        self.sides, self.backend, self.head = sides, sides.backend, sides.student.source
        self.layouts, self.rows, self.unscaled, self.into = layouts, rows, unscaled, into
        self.has_sums = False  # whether the sums by class hold anything yet
        self.scratch: Tensor | None = None
        rounds_little = sides.chunking.count_chunks(rows) <= sides.chunking.rounded_sums
        self.sums: dict[int, Tensor] = {}
        like = self.head.inputs
        for place, (shape, dtype) in layouts.items():
            is_by_token = place in (INPUTS, U)
            is_narrow = not unscaled and (is_by_token or (place == WEIGHT and rounds_little))
            if place == WEIGHT and into is not None:
                self.sums[place] = into if rounds_little else into.to(precise(into.dtype))
            else:
                make = like.new_zeros if is_by_token and not is_whole else like.new_empty
                self.sums[place] = make(shape, dtype=dtype if is_narrow else precise(dtype))
        self.boost = None
        if unscaled and self.backend.gradient_dtype(self.head) == torch.float16:
            self.boost = Boost(sides, [self.sums[x] for x in (WEIGHT, BIAS, B) if x in layouts])

    def add(
        self,
        table: Table,
        slabs: Iterable[list[Block]],
        upstream: Tensor | None,
        skips: bool = False,
        measure: bool = False,
        is_kept: bool = False,
    ) -> None:
        """Take in one chunk of rows, whose slabs cover the classes in order.

        Args:
            upstream: multiplies the gradients, if the blocks hold exponentials.
            skips: wait to learn which rows have a gradient, and multiply only those.
            measure: fill the statistics on the way.
            is_kept: the blocks must serve another backward.
        """
        head, sides, live = self.head, self.sides, table.token_inputs.live
        active = Active(table, sides.plan, self.backend) if skips else None
        factors, by_class, by_token, rows = None, [], [], table.rows
        for place, right in (INPUTS, head.weight), (U, head.b):
            if place in self.sums and right is not None:
                sums = right.new_empty(rows, right.shape[1], dtype=sides.plan.number)
                by_token.append((self.sums[place], right, sums))
        for blocks in slabs if head.classes else ():
            block, classes = blocks[0], head.span(blocks[0])
            if block.format == "exponentials":
                # A chunk's scaled hidden states serve all its slabs, so the first makes them.
                scales = WEIGHT in self.sums and not classes.start
                inputs = sides.student.inputs.part(table.positions) if scales else None
                factors = self.backend.fix_target_grad(block, *table[:3], upstream, inputs)
            else:
                block = self._destination(block, is_kept)
                sides.softmax.gradient(table, blocks, block, measure)
            if not classes.start:
                by_class = self._class_operands(table, factors)
            if active is not None:
                for matrix in block.values, *(x for _, x in by_class if not classes.start):
                    active.swap(matrix)
                rows = active.wait()
            if rows:
                self._multiply(block.values, rows, classes, by_token, by_class)
            if active is not None and is_kept and block is blocks[0]:
                active.swap(block.values)
        self.has_sums |= rows > 0
        del by_class
        for total, right, sums in by_token:
            if active is not None:
                active.swap(sums)
            self._finish_rows(sums, factors, right, total, table, active.mask if active else live)

    def finish(self) -> Gradients:
        found: list[Tensor | None] = [None] * 5
        self.scratch, classes = None, self.head.classes
        if self.boost is not None:
            self.boost.remove()
        for place, total in self.sums.items():
            if place == WEIGHT and self.into is not None:
                if total is not self.into:
                    self.into.copy_(total)
                continue
            if place not in (INPUTS, U) and not (self.has_sums and classes == total.shape[0]):
                total[classes * self.has_sums :] = 0
            dtype = self.layouts[place][1]
            found[place] = total if self.unscaled or total.dtype == dtype else total.to(dtype)
        return tuple(found)

    def _multiply(
        self, gradient: Tensor, rows: int, classes: slice, by_token: list, by_class: list
    ) -> None:
        """The matmuls of one slab, on its first `rows`."""
        size = classes.stop - classes.start
        if self.head.meter:
            meter.charge_gradient(
                self.head.meter, rows, size, len(self.sums.keys() & {INPUTS, WEIGHT})
            )
        if rows < gradient.shape[0]:
            by_token = [(total, right, sums[:rows]) for total, right, sums in by_token]
            by_class = [(total, right[:rows]) for total, right in by_class]
        gradient = gradient if gradient.shape == (rows, size) else gradient[:rows, :size]
        for _, right, sums in by_token:
            right = right if size == right.shape[0] else right[classes]
            self.backend.multiply(gradient, right, sums, classes.start > 0)
        for total, right in by_class:
            add = self.has_sums or (self.into is not None and total is self.sums[WEIGHT])
            total = total if size == total.shape[0] else total[classes]
            self.backend.multiply(gradient.T, right, total, add)

    def _destination(self, block: Block, is_kept: bool) -> Block:
        """Where the gradient of `block` goes: over it, unless it is kept or the sizes differ."""
        values, dtype = block.values, self.backend.gradient_dtype(self.head)
        if not is_kept and values.element_size() == dtype.itemsize:
            return block._replace(values=values.view(dtype))
        if self.scratch is None:
            chunking = self.sides.chunking
            entries = min(chunking.backward_rows, self.rows) * padded(chunking.slab)
            self.scratch = values.new_empty(entries, dtype=dtype)
        return block._replace(values=self.scratch[: values.numel()].view(values.shape))

    def _class_operands(self, table: Table, factors: Factors | None) -> list[tuple[Tensor, Tensor]]:
        """Each sum that has a row for each class, and a new matrix by which `G.T` is multiplied."""
        student, sums, pairs = self.sides.student, self.sums, []
        factor, scaled = (
            (None, None) if factors is None else (factors.by_class, factors.scaled_inputs)
        )
        if WEIGHT in sums:
            inputs = student.stage(student.inputs, table) if scaled is None else scaled
            pairs.append((sums[WEIGHT], inputs))
        if BIAS in sums:
            ones = filled(table.token_inputs.live) if factor is None else factor
            pairs.append((sums[BIAS][:, None], ones.to(self.head.dtype)[:, None]))
        if B in sums and student.u is not None:
            pairs.append((sums[B], student.stage(student.u, table, factor)))
        return pairs

    def _finish_rows(
        self,
        sums: Tensor,
        factors: Factors | None,
        right: Tensor,
        total: Tensor,
        table: Table,
        live: Tensor | None,
    ) -> None:
        """Write the table's tokens of `total`, from `sums = G @ right`."""
        shard, factor, plus = self.head.shard, None, None
        if not self.head.classes:
            sums.zero_()
        elif factors is not None:
            target, start = filled(table.token_inputs.target), shard.vocab_start if shard else 0
            factor, plus = factors.by_token, Remainder(factors.remainder, target, start, right)
        elif self.boost is not None:
            factor = filled(self.boost.factor).reciprocal()
        if shard is not None:  # summed before any rounding: the ranks' parts largely cancel
            self.backend.scale_rows(sums, sums, factor, live, plus)
            sums, factor, plus = parallel.sum_(sums, shard), None, None
        out, places = TokenRows.of(total).part(table.positions)
        self.backend.scale_rows(sums, out, factor, live, plus, places=places)
