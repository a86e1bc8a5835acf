"""Takes blocks of the logits' gradient G through a head, to the gradients of its inputs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.matmul import multiply
from tokenloss.backends.protocol import (
    Backend,
    Block,
    Factors,
    LogitsSource,
    Remainder,
    Stats,
    filled,
    padded,
    precise,
)
from tokenloss.engine.blocks import Chunk, first_columns, rows_of
from tokenloss.engine.chunking import Chunking
from tokenloss.engine.costs import rounded_sums
from tokenloss.engine.live import LiveTokens
from tokenloss.engine.saved import Gradients
from tokenloss.engine.spec import NeedsGrad, mapped

Piece = tuple[Block, Factors | None]
"""A block of G, perhaps up to a factor for each row."""


class HeadGradient:
    """Sums `G @ weight` for the hidden states and `G.T @ hidden` for the weight.

    The low-rank term is a second such pair, and the bias a third whose input is a column of ones.
    A factor on G's rows goes onto the small operands, so that nothing passes over G but matmuls.
    """

    def __init__(
        self,
        source: LogitsSource,
        needs_grad: NeedsGrad,
        live: LiveTokens,
        backend: Backend,
        chunking: Chunking,
        unscaled: bool,
        into: Tensor | None,
    ) -> None:
        """With `unscaled`, the gradients are made before an fp16 loss scale, and stay in fp32.

        Given `into`, the weight's gradient is added to it, and `finish` returns None in its place.
        """
        self.source, self.live, self.backend, self.chunking = source, live, backend, chunking
        self.unscaled, self.needs_weight, self.into = unscaled, needs_grad[1], into
        self.dtype = backend.gradient_dtype(source)
        self.lifts = unscaled and self.dtype == torch.float16
        self.boost: Tensor | None = None
        self.scratch: Tensor | None = None
        chunks = chunking.count_chunks(live.count, chunking.backward_rows)
        rounds_little = chunks <= rounded_sums(backend, accumulates=into is not None)

        def by_token(like: Tensor) -> Tensor:
            make = like.new_empty if live.indices is None else like.new_zeros
            dtype = torch.float32 if unscaled else like.dtype
            return make(live.tokens, like.shape[-1], dtype=dtype)

        def by_class(like: Tensor) -> Tensor:
            narrow = like is source.weight and rounds_little and not unscaled
            total = like.new_empty(like.shape, dtype=like.dtype if narrow else precise(like.dtype))
            if not live.count or source.classes < like.shape[0]:
                total[source.classes if live.count else 0 :] = 0
            return total

        def of_weight(like: Tensor) -> Tensor:
            if into is None:
                return by_class(like)
            return into if rounds_little else into.to(precise(into.dtype))

        makers = by_token, of_weight, by_class, by_token, by_class
        self.sums: list[Tensor | None] = [
            make(like) if needed and like is not None else None
            for make, like, needed in zip(makers, source.leaves, needs_grad, strict=True)
        ]

    def lift(self, stat_grads: Stats, chunk: Chunk, reach: Tensor | None = None) -> Stats:
        """Multiply unscaled `stat_grads` by a power of two, so that small entries of G fit fp16.

        `reach` bounds each row of G for a gradient of 1, where that bound may be far above 1.
        """
        if not self.lifts:
            return stat_grads
        live, temperature = chunk.token_inputs.live, chunk.token_inputs.temperature
        if (soft := chunk.token_inputs.soft_temperature) is not None:
            temperature = soft.clamp(max=1) if temperature is None else soft.minimum(temperature)
        size = torch.column_stack([x for x in stat_grads if x is not None]).abs().sum(1)
        size = size * abs(self.source.scale) / (1 if temperature is None else temperature)
        if reach is not None:
            size = size * (reach if live is None else reach.where(live, 0))
        boost = (10 - size.nan_to_num(0, 0).amax().log2().ceil()).clamp(max=60).exp2()
        if self.boost is not None:
            boost = torch.minimum(boost, self.boost)
            self._rescale_class_sums(boost / self.boost)
        self.boost = boost
        return mapped(stat_grads, boost.mul)

    def destination(self, block: Block, rows: slice, reuse: bool) -> Block:
        """Where the gradient of `block` goes: over it if it may be reused and the sizes agree."""
        values = block.values
        if reuse and values.element_size() == self.dtype.itemsize:
            return block._replace(values=values.view(self.dtype))
        if self.scratch is None:
            most = min(self.chunking.backward_rows, self.live.count)
            self.scratch = values.new_empty(
                most, padded(self.chunking.vocab_chunk), dtype=self.dtype
            )
        return block._replace(values=self.scratch[: len(values), : values.shape[1]])

    def add(self, rows: slice, operands: LogitsSource, pieces: Iterable[Piece]) -> None:
        """Take in one chunk of rows, whose pieces cover the classes in order."""
        d_inputs, d_weight, _, d_u, _ = self.sums
        count, dtype = rows.stop - rows.start, precise(self.source.dtype)
        by_token = [
            (total, right, right.new_empty(count, right.shape[1], dtype=dtype))
            for total, right in ((d_inputs, operands.weight), (d_u, operands.b))
            if total is not None and right is not None
        ]
        square, factors, by_class = self.chunking.square, None, []
        for block, factors in pieces:
            if not block.classes:
                continue
            classes, gradient = operands.span(block), first_columns(block.values, block.classes)
            if not classes.start:
                by_class = self._class_operands(operands, factors)
            for _, right, partial in by_token:
                add = classes.start > 0
                multiply(gradient, rows_of(right, classes), partial, add=add, square=square)
            for total, right in by_class:
                add = rows.start > 0 or (self.into is not None and total is d_weight)
                multiply(gradient.T, right, rows_of(total, classes), add=add, square=square)
        del by_class
        for total, right, partial in by_token:
            self._finish_rows(partial, factors, right, total, rows)

    def finish(self) -> Gradients:
        self.scratch = None
        if self.boost is not None:
            self._rescale_class_sums(self.boost.reciprocal())
        if self.unscaled:
            return tuple(self.sums)
        if self.into is not None:
            if self.sums[1] is not self.into:
                self.into.copy_(filled(self.sums[1]))
            self.sums[1] = None
        pairs = zip(self.sums, self.source.leaves, strict=True)
        return tuple([x if x is None or like is None else x.to(like.dtype) for x, like in pairs])

    def _class_operands(
        self, operands: LogitsSource, factors: Factors | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Each sum that has a row for each class, and the matrix by which `G.T` is multiplied."""
        _, d_weight, d_bias, _, d_b = self.sums
        pairs = [] if d_b is None else [(d_b, filled(operands.u))]
        if d_bias is not None:
            pairs.append((d_bias[:, None], operands.inputs.new_ones(len(operands.inputs), 1)))
        if factors is not None:
            pairs = [(total, self._scaled(right, factors.by_class)) for total, right in pairs]
        if d_weight is not None:
            inputs = operands.inputs if factors is None else filled(factors.scaled_inputs)
            pairs.append((d_weight, inputs))
        return pairs

    def _finish_rows(
        self, sums: Tensor, factors: Factors | None, right: Tensor, total: Tensor, rows: slice
    ) -> None:
        """Write these rows of `total`, from `sums = G @ right`."""
        source, factor, plus = self.source, None, None
        if not source.classes:
            sums.zero_()
        elif factors is not None:
            factor, (amount, target, _, _) = factors.by_token, factors.remainder
            table = rows_of(right, slice(0, source.classes))
            plus = Remainder(amount, target, source.vocab_start, table)
        elif self.boost is not None:
            factor = self.boost.reciprocal()
        if source.shard is not None:  # summed before any rounding: the ranks' parts largely cancel
            if factor is not None:
                self.backend.scale_rows(sums, factor, sums, plus)
            sums, factor = parallel.sum_(sums, source.shard), None

        positions = self.live.positions(rows)
        places = None if isinstance(positions, slice) else positions
        out = rows_of(total, rows) if places is None else total
        if factor is not None:
            self.backend.scale_rows(sums, factor, out, plus, places)
        elif places is None:
            out.copy_(sums)
        else:
            out.index_copy_(0, places, sums.to(out.dtype))

    def _scaled(self, values: Tensor, factor: Tensor) -> Tensor:
        scaled = values.new_empty(values.shape)
        self.backend.scale_rows(values, factor, scaled)
        return scaled

    def _rescale_class_sums(self, factor: Tensor) -> None:
        _, d_weight, d_bias, _, d_b = self.sums
        for total in (d_weight, d_bias, d_b):
            if total is not None and len(total):
                matrix = total.view(len(total), -1)
                self.backend.scale_rows(matrix, factor, matrix)
