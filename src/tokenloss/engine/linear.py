"""Logits that a head's matmul makes, for any tokens and classes."""

import torch
from torch import Tensor

from tokenloss.backends.matmul import multiply
from tokenloss.backends.protocol import Backend, Block, LogitsSource, Stats, TokenInputs, filled
from tokenloss.engine.blocks import Buffer, Positions, TokenRows, block_of, first_columns, rows_of
from tokenloss.engine.formats import Format


class LinearLogits:
    """One side's head. It casts the weights once, and the hidden states chunk by chunk."""

    def __init__(self, source: LogitsSource, backend: Backend, square: int) -> None:
        self.source, self.backend, self.square = source, backend, square
        self.fused = backend.fuses(source)
        self.inputs = TokenRows.of(source.inputs)
        self.u = None if source.u is None else TokenRows.of(source.u)
        self.weight = self._usable(rows_of(filled(source.weight), slice(0, source.classes)))
        self.bias = None if source.bias is None else source.bias.contiguous()
        self.b = None if source.b is None else source.b.to(source.dtype).contiguous()

    @property
    def cast_weight(self) -> Tensor | None:
        """The weight in the matmul's dtype, if it came in another."""
        return None if self.weight.dtype == filled(self.source.weight).dtype else self.weight

    def buffer(self, format: Format, rows: int, classes: int) -> Buffer:
        return format.empty(self.source, rows, classes)

    def operands(self, positions: Positions, live: Tensor | None) -> LogitsSource:
        """The source for these tokens alone, ready for a matmul. `live` zeroes the other rows."""
        inputs = self._gather(self.inputs.part(positions), live)
        u = None if self.u is None else self._gather(self.u.part(positions), live).contiguous()
        return self.source._replace(
            inputs=inputs, weight=self.weight, bias=self.bias, u=u, b=self.b
        )

    def view(
        self, operands: LogitsSource, positions: Positions, classes: slice, buffer: Buffer | None
    ) -> Block:
        """The block that already lies in `buffer`."""
        assert buffer is not None
        return block_of(operands, buffer.format, buffer.values, classes, None, buffer.tops)

    def compute(
        self,
        operands: LogitsSource,
        positions: Positions,
        classes: slice,
        buffer: Buffer | None,
        token_inputs: TokenInputs,
        stats: Stats,
        measure: bool,
        row_limit: Tensor | None = None,
    ) -> Block:
        """Run the matmul into `buffer`. A fused one also fills `stats`, if `measure`."""
        assert buffer is not None
        size = classes.stop - classes.start
        # Ids are summed apart from the other classes, which only a row kernel can do.
        measured = measure and self.fused and token_inputs.ids is None and size > 0
        format, values, tops = buffer
        block = block_of(operands, format, values, classes, None, tops, measured, row_limit)
        if 0 < size < operands.classes:
            b = None if self.b is None else self.b[classes]
            operands = operands._replace(weight=self.weight[classes], b=b)
        if size:
            self._multiply(operands, token_inputs, block, stats, is_forward=measure)
        return block

    def _multiply(
        self,
        operands: LogitsSource,
        token_inputs: TokenInputs,
        block: Block,
        stats: Stats,
        is_forward: bool,
    ) -> None:
        if self.fused:
            self.backend.project(operands, token_inputs, block, stats, block.measured)
            return
        logits = first_columns(block.values, block.classes)
        multiply(operands.inputs, filled(operands.weight).T, logits, add=False, square=self.square)
        if operands.u is not None:
            b = filled(operands.b)[: block.classes]
            multiply(operands.u, b.T, logits, add=True, square=self.square)

    def _gather(self, rows: TokenRows, live: Tensor | None) -> Tensor:
        matrix = rows.matrix if rows.places is None else rows.matrix.index_select(0, rows.places)
        if live is not None:
            # One NaN in a masked row would reach all of the weight's gradient, even times 0.
            matrix = matrix.where(live[:, None], 0)
        return self._usable(matrix)

    def _usable(self, matrix: Tensor) -> Tensor:
        if is_usable(matrix, self.source.dtype, self.fused):
            return matrix
        return matrix.new_empty(matrix.shape, dtype=self.source.dtype).copy_(matrix)


def is_usable(matrix: Tensor, dtype: torch.dtype, fused: bool) -> bool:
    """Whether a matmul can read `matrix` where it lies."""
    if matrix.dtype != dtype:
        return False
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    by_row = column_stride == 1 and row_stride >= columns
    if fused:
        return by_row and row_stride % 8 == 0 and matrix.data_ptr() % 16 == 0
    return by_row or (row_stride == 1 and column_stride >= rows)
