"""The student's and the teacher's logits, for any rows and classes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokenloss import meter
from tokenloss.backends import int8
from tokenloss.backends.protocol import (
    TILE,
    Backend,
    Block,
    Divergence,
    FormatName,
    LogitsSource,
    Stats,
    TokenInputs,
    filled,
    padded,
)
from tokenloss.backends.rows import TokenRows
from tokenloss.engine.chunking import Chunking
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.int8 import Quantizer
from tokenloss.engine.memory import allocate, block_shapes, is_usable
from tokenloss.engine.plan import Plan
from tokenloss.engine.softmax import Softmax
from tokenloss.engine.spec import Held
from tokenloss.engine.table import Count, Table

_FORMATS: dict[torch.dtype, FormatName] = {torch.float16: "offsets", torch.bfloat16: "exponentials"}


class Sides:
    """What one direction of a pass works with: the student, any teacher, and their softmax."""

    def __init__(
        self,
        sources: Sequence[LogitsSource],
        plan: Plan,
        chunking: Chunking,
        divergence: Divergence | None,
    ) -> None:
        self.plan, self.chunking = plan, chunking
        self.backend = plan.backend.within(chunking.scratch, plan.options.strip_rows)
        self.all: list[Side] = []
        for index, source in enumerate(sources):
            fused = plan.formats[index] != "logits"
            checked = verified(source, plan.options, room=chunking.scratch)
            self.all.append(Side(checked, self.backend, fused, plan.is_int8, index))
        self.student, self.softmax = (
            self.all[0],
            Softmax(self.backend, divergence, sources[0].shard),
        )

    def buffers(self, formats: list[FormatName], rows: int, classes: int | None = None) -> Held:
        """Memory for each head's block, of so many classes or of all. Existing logits need none."""
        buffers: Held = {}
        for side in self.all:
            if (head := side.source).weight is not None:
                size = rows, head.classes if classes is None else classes, side.index
                buffers |= allocate(head.inputs, block_shapes(formats[side.index], head, *size))
        return buffers

    def slabs(
        self, chunk: Table, buffers: Held, rows: slice, size: int, is_kept: bool
    ) -> Iterator[list[Block]]:
        """The chunk's blocks, `size` classes at a time. Those that were not kept are computed."""
        classes = self.student.source.classes
        heads = [
            None if is_kept or x.source.weight is None else x.operands(chunk) for x in self.all
        ]
        if is_kept and "logits0" in buffers and buffers["logits0"].dtype == torch.bfloat16:
            size = max(classes, 1)  # Exponentials become the gradient where they lie.
        for start in range(0, classes, size):
            slab, blocks = slice(start, min(start + size, classes)), []
            for side, head in zip(self.all, heads, strict=True):
                blocks.append(side.block(chunk, buffers, rows, slab, start if is_kept else 0))
                if head is not None:
                    side.compute(blocks[-1], head, chunk)
                    meter.charge(head.meter, chunk.rows, blocks[-1].classes)
            yield blocks


class Side:
    """Existing logits are read where they lie. A head's weights are cast once, for all chunks."""

    def __init__(
        self,
        source: LogitsSource,
        backend: Backend,
        fused: bool,
        is_int8: bool = False,
        index: int = 0,
    ) -> None:
        """`index` is 1 for a teacher."""
        self.backend, self.fused, self.index = backend, fused, index
        self.inputs = TokenRows.of(source.inputs)
        (inputs, weight, bias, u, b), classes = source[:5], source.classes
        self.cast_weight = None
        if weight is not None:
            weight = weight[:classes] if classes < weight.shape[0] else weight
            if not is_usable(weight, source.dtype, fused):
                copy = weight.new_empty(weight.shape, dtype=source.dtype).copy_(weight)
                weight, self.cast_weight = copy, None if copy.dtype == weight.dtype else copy
            bias = None if bias is None else bias.contiguous()
            b = None if b is None else b[:classes].to(source.dtype).contiguous()
            source = LogitsSource._make((inputs, weight, bias, u, b, *source[5:]))
        self.source, self.u = source, None if u is None else TokenRows.of(u)
        self.quantize = Quantizer(backend, filled(weight)) if is_int8 else None

    def measure(self, chunk: Table, buffers: Held, rows: slice, count: Count | None) -> Block:
        """The chunk's block of all the classes. A fused matmul also fills its statistics.

        Given the `count` of live rows, a fused matmul stops there.
        """
        head, (token_inputs, stats) = self.source, self._known(chunk)
        row_limit = None if count is None else count.on_device
        if head.meter:
            meter.charge(
                head.meter, chunk.rows, head.classes, None if count is None else count.read
            )
        # Ids are summed apart from the other classes, which only a row kernel can do.
        measured = self.fused and token_inputs.ids is None and head.classes > 0
        block = self.block(chunk, buffers, rows, slice(0, head.classes), 0, measured, row_limit)
        if measured:
            head = head if self.u is None else head._replace(u=self.stage(self.u, chunk))
            inputs = self.inputs.part(chunk.positions)
            self.backend.project(head, inputs, token_inputs, block, stats, self.quantize)
        elif self.quantize is not None and head.classes:
            head = self.operands(chunk)
            int8.project(head, self.quantize(head.inputs, token_inputs.live), token_inputs, block)
        elif head.weight is not None and head.classes:
            self.compute(block, self.operands(chunk), chunk)
        return block

    def compute(self, block: Block, head: LogitsSource, chunk: Table) -> None:
        """The matmul alone, on the result of `operands`."""
        if block.classes < head.classes:
            classes = head.span(block)
            b = None if head.b is None else head.b[classes]
            head = head._replace(weight=filled(head.weight)[classes], b=b)
        if self.fused:
            token_inputs, stats = self._known(chunk)
            self.backend.project(head, None, token_inputs, block, stats, None)
            return
        logits = block.values[:, : block.classes]
        self.backend.multiply(head.inputs, filled(head.weight).T, logits, add=False)
        if head.u is not None:
            self.backend.multiply(head.u, filled(head.b).T, logits, add=True)

    def operands(self, table: Table) -> LogitsSource:
        """The head for the table's rows alone, ready for a matmul."""
        u = None if self.u is None else self.stage(self.u, table)
        return self.source._replace(inputs=self.stage(self.inputs, table), u=u)

    def stage(self, matrix: TokenRows, table: Table, factor: Tensor | None = None) -> Tensor:
        """A copy of the table's rows, in the matmul's dtype.

        Masked rows are 0, since one NaN would reach all of the weight's gradient, even times 0.
        """
        values, sources = matrix.part(table.positions)
        out = values.new_empty(table.rows, values.shape[1], dtype=self.source.dtype)
        self.backend.scale_rows(values, out, factor, table.token_inputs.live, sources=sources)
        return out

    def block(
        self,
        chunk: Table,
        buffers: Held,
        rows: slice,
        classes: slice,
        column: int,
        measured: bool = False,
        row_limit: Tensor | None = None,
    ) -> Block:
        """Where the chunk's logits for `classes` lie: from `column` on, in `rows` of a buffer."""
        source, size, tops, places = self.source, classes.stop - classes.start, None, None
        format: FormatName = "logits"
        if source.weight is None:
            values, places = self.columns(self.inputs, chunk, classes)
        else:
            values, tops = buffers[f"logits{self.index}"], buffers.get(f"tops{self.index}")
            format = (
                "unstored" if size and not values.shape[1] else _FORMATS.get(values.dtype, format)
            )
            if rows.stop - (rows.start or 0) < values.shape[0]:
                values, tops = values[rows], None if tops is None else tops[rows]
            if size < source.classes:
                values = values[:, column : column + padded(size)]
                tops = None if tops is None else tops[:, column // TILE :]
        bias, class_weight, shard = source.bias, source.class_weight, source.shard
        return Block(
            format=format,
            values=values,
            classes=size,
            vocab=source.classes if shard is None else shard.vocab,
            vocab_start=classes.start if shard is None else shard.vocab_start + classes.start,
            places=places,
            tops=tops,
            scale=source.scale,
            softcap=source.softcap,
            bias=bias if bias is None or bias.shape[0] == size else bias[classes],
            class_weight=None if class_weight is None else class_weight[classes],
            measured=measured,
            row_limit=row_limit,
        )

    def columns(self, matrix: TokenRows, chunk: Table, classes: slice) -> TokenRows:
        """Part of the existing logits, or of their gradient. The last classes take the padding."""
        values, places = matrix.part(chunk.positions)
        stop = classes.stop if classes.stop < self.source.classes else None
        return TokenRows(
            values[:, classes.start : stop] if classes.start or stop else values, places
        )

    def _known(self, chunk: Table) -> tuple[TokenInputs, Stats]:
        """What this side's matmul sees. If there are two softmaxes, it stores the soft one."""
        token_inputs, stats = chunk.token_inputs, chunk.stats
        if token_inputs.soft_temperature is not None:
            token_inputs, stats = token_inputs.soft(), stats.soft()
        return token_inputs, stats.of_teacher() if self.index else stats
