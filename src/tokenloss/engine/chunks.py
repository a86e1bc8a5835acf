"""The loops over chunks of tokens and of classes, written once for every loss and backend."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, LogitsSource, Stats, filled
from tokenloss.engine.blocks import Buffer, Chunk, Positions, take_block
from tokenloss.engine.chunking import Chunking, cut
from tokenloss.engine.dense import DenseGradient, DenseLogits
from tokenloss.engine.formats import Format
from tokenloss.engine.head_grad import HeadGradient, Piece
from tokenloss.engine.int8 import Int8Logits
from tokenloss.engine.linear import LinearLogits
from tokenloss.engine.live import LiveTokens
from tokenloss.engine.plan import Plan
from tokenloss.engine.reducers import Reducer
from tokenloss.engine.sampled import SampledGradient
from tokenloss.engine.saved import Gradients, Saved, empty_samples, empty_stats
from tokenloss.engine.softmax import BlockSoftmax
from tokenloss.engine.spec import LossSpec, take

Buffers = tuple[Buffer | None, ...]
"""Memory for each side's blocks. Existing logits need none."""

Sink = DenseGradient | HeadGradient


def logits_of(source: LogitsSource, plan: Plan, square: int) -> DenseLogits | LinearLogits:
    if source.weight is None:
        return DenseLogits(source)
    return (Int8Logits if plan.is_int8 else LinearLogits)(source, plan.backend, square)


class ChunkLoop:
    """One pass over the rows of `live`. Statistics and their gradients have one entry per row."""

    def __init__(
        self,
        spec: LossSpec,
        plan: Plan,
        chunking: Chunking,
        live: LiveTokens,
        weight: Tensor | None = None,
    ) -> None:
        """`weight` is the student's, if an earlier pass has cast it already."""
        self.spec, self.plan, self.chunking, self.live = spec, plan, chunking, live
        self.softmax = BlockSoftmax(spec, plan.backend, chunking.strip_entries)
        self.format, self.classes = plan.formats[0], spec.student.classes
        sides = spec.sides
        if weight is not None:
            sides[0] = spec.student._replace(weight=weight)
        self.sides = [logits_of(side, plan, chunking.square) for side in sides]

    def forward(self, reducer: Reducer | None, keeps_weight: bool) -> Saved:
        """Measure every row. The stream schedule also makes the gradients of `reducer`."""
        spec, plan, chunking, live = self.spec, self.plan, self.chunking, self.live
        streams, is_sampled = chunking.schedule == "stream", chunking.schedule == "sample"
        stats = empty_stats(spec, plan.columns, live.count)
        samples = empty_samples(spec, live.count) if is_sampled else None
        kept = self._buffers(plan.formats, min(chunking.kept, live.count), self.classes)
        formats = plan.formats if streams or is_sampled else plan.forward_formats
        most = min(chunking.rows, live.count - chunking.kept)
        reused = self._buffers(formats, most, self.classes)

        early = None
        if live.is_pending:  # The first matmul runs while the host reads the count.
            most = min(chunking.rows, live.count)
            early = self._compute(slice(0, most), kept or reused, stats, blank=False)
            live.wait()
            stats = stats if live.indices is None else take(stats, slice(0, live.count))
        sink = self._sink(unscaled=spec.waits_for_scale) if streams else None

        for rows in chunking.chunks(live.count, chunking.rows):
            if early is not None:
                chunk, early = early if rows.stop == most else self._shorten(early, stats), None
            else:
                is_kept = rows.start < chunking.kept
                chunk = self._compute(rows, kept if is_kept else reused, stats, is_kept or streams)
            if sink is not None and reducer is not None:
                self._stream(chunk, rows, reducer, sink)
            else:
                self.softmax.measure(chunk)
            if samples is not None:
                self.softmax.sparsify(
                    chunk, self.format.masses(self.softmax, chunk), take(samples, rows)
                )
            del chunk  # freed before its successor is made

        del reused, early
        streamed = () if sink is None else sink.finish()
        student = self.sides[0]
        weight = student.cast_weight if keeps_weight and isinstance(student, LinearLogits) else None
        return Saved(stats, chunking, live.indices, kept, streamed, live.clean, samples, weight)

    def backward(self, saved: Saved, stat_grads: Stats, into: Tensor | None) -> Gradients:
        """The inputs' gradients, from samples, from kept blocks or from logits computed again."""
        chunking, live = self.chunking, self.live
        if saved.samples is not None:
            operands = self._operands(live.positions(slice(0, live.count)), live.token_inputs.live)
            chunk = Chunk(operands[0], live.token_inputs, saved.stats, [])
            gradient = SampledGradient(chunk, stat_grads, self.format, chunking.square)
            return gradient.gradients(
                self.spec.student, self.plan, saved.samples, live.indices, into
            )

        most = min(chunking.backward_rows, live.count - chunking.kept)
        reused = self._buffers(self.plan.formats, most, chunking.vocab_chunk)
        sink = self._sink(overwrite=self.spec.options.overwrite, into=into)

        def pieces(rows: slice, operands: list[LogitsSource]) -> Iterator[Piece]:
            token_inputs, stats = live.part(live.token_inputs, rows), live.part(saved.stats, rows)
            chunk = Chunk(operands[0], token_inputs, stats, [])
            grads = sink.lift(live.part(stat_grads, rows), chunk)
            is_kept, positions = rows.start < chunking.kept, live.positions(rows)
            # Such a block becomes the gradient where it lies, so it takes no further memory.
            is_whole = is_kept and self.format.is_gradient
            for classes in cut(
                self.classes, max(self.classes, 1) if is_whole else chunking.vocab_chunk
            ):
                buffers = self._place(saved.kept if is_kept else reused, rows, classes)
                if is_kept:
                    sides = zip(self.sides, operands, buffers, strict=True)
                    blocks = [
                        x.view(source, positions, classes, buffer) for x, source, buffer in sides
                    ]
                else:
                    blocks = self._blocks(chunk, operands, positions, classes, buffers, False)
                chunk = chunk._replace(blocks=blocks)
                yield self._piece(chunk, rows, grads, sink, measure=False, reuse=not is_kept)
                if is_kept:
                    self.format.restore(self.softmax, chunk)

        for rows in chunking.chunks(live.count, chunking.backward_rows):
            mask = live.token_inputs.live
            operands = self._operands(live.positions(rows), mask if mask is None else mask[rows])
            sink.add(rows, operands[0], pieces(rows, operands))
            del operands
        reused = ()
        return sink.finish()

    def _compute(self, rows: slice, buffers: Buffers, stats: Stats, blank: bool) -> Chunk:
        """The rows' logits for all the classes. `blank` zeroes the masked rows' hidden states."""
        live, classes = self.live, slice(0, self.classes)
        token_inputs, stats = live.part(live.token_inputs, rows), live.part(stats, rows)
        positions = live.positions(rows)
        operands = self._operands(positions, token_inputs.live if blank else None)
        chunk, places = (
            Chunk(operands[0], token_inputs, stats, []),
            self._place(buffers, rows, classes),
        )
        chunk.blocks.extend(self._blocks(chunk, operands, positions, classes, places, True))
        return chunk

    def _blocks(
        self,
        chunk: Chunk,
        operands: list[LogitsSource],
        positions: Positions,
        classes: slice,
        buffers: list[Buffer | None],
        measure: bool,
    ) -> list[Block]:
        """Run each side's matmul."""
        _, token_inputs, stats, _ = chunk
        if token_inputs.soft_temperature is not None:
            token_inputs, stats = token_inputs.soft(), stats.soft()
        blocks: list[Block] = []
        for side, source, buffer in zip(self.sides, operands, buffers, strict=True):
            known = stats.of_teacher() if blocks else stats
            arguments = source, positions, classes, buffer, token_inputs, known
            blocks.append(side.compute(*arguments, measure, self.live.row_limit))
        return blocks

    def _shorten(self, chunk: Chunk, stats: Stats) -> Chunk:
        """The early chunk without its masked rows, given that it holds all the live ones."""
        source, rows = chunk.source, slice(0, self.live.count)
        u = None if source.u is None else source.u[rows]
        source = source._replace(inputs=source.inputs[rows], u=u)
        blocks = [take_block(block, rows) for block in chunk.blocks]
        return Chunk(source, self.live.token_inputs, stats, blocks)

    def _stream(self, chunk: Chunk, rows: slice, reducer: Reducer, sink: Sink) -> None:
        """Turn a chunk into its share of the gradients, and measure it on the way if possible."""
        divergence = self.spec.divergence
        # These two gradients can be of any size, so they are measured before they are lifted.
        unbounded = sink.lifts and divergence is not None and divergence.kind in ("soft", "reverse")
        at_once = reducer.is_linear and self.spec.student.shard is None and not unbounded
        if not at_once:
            self.softmax.measure(chunk)
        reach = self._reach(chunk.stats, self.live.positions(rows)) if unbounded else None
        grads = sink.lift(reducer.stat_grads(chunk.stats, rows), chunk, reach)
        sink.add(rows, chunk.source, [self._piece(chunk, rows, grads, sink, at_once, reuse=True)])

    def _piece(
        self, chunk: Chunk, rows: slice, grads: Stats, sink: Sink, measure: bool, reuse: bool
    ) -> Piece:
        """The gradient of the student's block. With `reuse`, it may replace the block."""
        format, block = self.format, chunk.blocks[0]
        out = block if format.is_gradient else sink.destination(block, rows, reuse)
        # A chunk's scaled hidden states serve all its blocks, so only the first block makes them.
        scales_inputs = sink.needs_weight and not chunk.source.span(block).start
        return out, format.to_gradient(self.softmax, chunk, grads, out, measure, scales_inputs)

    def _reach(self, stats: Stats, positions: Positions) -> Tensor:
        """A bound on each row of `dlogp - p * dlogp_sum`, for soft targets or the reverse KL."""
        total = filled(stats.dlogp_sum).abs()
        if stats.teacher_row_offset is None:
            return total + self._largest_probs[positions]
        return 2 * total + 1  # the reverse KL's negative `dlogp` add up to less than 1

    @functools.cached_property
    def _largest_probs(self) -> Tensor:
        probs = self.spec.sides[1].inputs[..., : self.classes]
        if not self.classes:  # a shard of nothing but padding
            return probs.new_zeros(self.spec.tokens)
        return torch.maximum(probs.amax(-1), -probs.amin(-1)).flatten()

    def _operands(self, positions: Positions, mask: Tensor | None) -> list[LogitsSource]:
        return [side.operands(positions, None if self.live.clean else mask) for side in self.sides]

    def _buffers(self, formats: list[Format], rows: int, classes: int) -> Buffers:
        if rows <= 0:
            return ()
        pairs = zip(self.sides, formats, strict=True)
        return tuple([side.buffer(format, rows, classes) for side, format in pairs])

    def _place(self, buffers: Buffers, rows: slice, classes: slice) -> list[Buffer | None]:
        """Where a block lies: at its own place if it is kept, or else at the buffer's start."""
        place = Buffer.window if rows.start < self.chunking.kept else Buffer.corner
        return [None if buffer is None else place(buffer, rows, classes) for buffer in buffers]

    def _sink(
        self, unscaled: bool = False, overwrite: bool = False, into: Tensor | None = None
    ) -> Sink:
        student, plan = self.spec.student, self.plan
        if student.weight is None:
            return DenseGradient(student, overwrite)
        return HeadGradient(
            student, plan.needs_grad, self.live, plan.backend, self.chunking, unscaled, into
        )
