"""The loop over chunks, forward and backward. It serves every loss, size and backend."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, LogitsSource, Selection
from tokenloss.backends.rows import take_block
from tokenloss.engine import sampled
from tokenloss.engine.device import on_device
from tokenloss.engine.gradient import Active, DenseGradient, HeadGradient, Layouts
from tokenloss.engine.memory import allocate
from tokenloss.engine.objective import evaluate
from tokenloss.engine.plan import Plan, logger
from tokenloss.engine.sides import Sides
from tokenloss.engine.spec import Gradients, Held, LossSpec, Reduction, WeightedSum, mapped
from tokenloss.engine.table import Count, Table, room_for

_BLANKS = {"numbers": 0, "id_logprobs": 0, "argmax": -1}


class Pass:
    """One call's forward and backward. Between them it holds no tensor, so that autograd can.

    Attributes:
        rows: how many are computed. Until `wait`, that includes those of the masked tokens.
        may_vanish: whether a live token's gradient may be 0, as it is where its weight is.
    """

    def __init__(self, spec: LossSpec, plan: Plan, reduction: Reduction | None = None) -> None:
        self.plan, self.tokens, self.divergence = plan, spec.tokens, spec.divergence
        self.rows = self.all_rows = plan.rounded(self.tokens, self.tokens)
        self.room, self.device = room_for(self.tokens), spec.student.inputs.device
        # Sized for all the tokens, so that whether a budget suffices does not hang on the mask.
        most = self.room if plan.mode == "operator" else self.rows
        self.chunking = plan.chunking(spec, most, most)
        self.count: Count | None = None
        self.layouts: Layouts = {}
        for place, leaf in enumerate(spec.student[:5]):
            if plan.needs_grad[place]:
                self.layouts[place] = leaf.shape, leaf.dtype  # type: ignore[union-attr]
        self.may_vanish = reduction is None
        for given in () if reduction is None else reduction.per_token:
            self.may_vanish |= isinstance(given, Tensor) and given.dim() == 1

    def forward(
        self, spec: LossSpec, reduction: Reduction | None
    ) -> tuple[Table, Held, Sequence[Tensor], Gradients]:
        """Returns the table, what backward needs, the totals, and any streamed gradients."""
        plan, like = self.plan, spec.student.inputs
        if logger.isEnabledFor(logging.INFO):
            plan.log(spec, self.chunking)
        with on_device(like):
            table, held = self._select(spec, reduction)
            chunking, count = self.chunking, held["count"]
            schedule, kept, step = chunking.schedule, min(chunking.kept, self.rows), chunking.rows
            sides = Sides(spec.sides, plan, chunking, self.divergence)
            if kept:
                size = min(chunking.kept, self.room) if plan.mode == "operator" else kept
                held |= sides.buffers(plan.formats, size)
            if schedule == "sample":
                held |= allocate(like, plan.sample_shapes(self.room), plan.mode == "operator")
            formats = plan.formats if schedule in ("stream", "sample") else plan.forward_formats
            reused = sides.buffers(formats, min(step, self.rows - kept)) if kept < self.rows else {}

            sink, shares, start = None, [], 0
            while start < self.rows:
                stop = min(start + step, kept if start < kept else self.rows, self.rows)
                chunk = table.part(start, stop)
                buffers, first = (held, start) if start < kept else (reused, 0)
                rows, blocks = slice(first, first + stop - start), []
                for side in sides.all:
                    blocks.append(side.measure(chunk, buffers, rows, self.count))
                # The device is busy with that matmul while the host reads the count.
                is_done = stop == self.rows and schedule in ("keep", "forward")
                if self.count is not None and not is_done and self.wait() < stop:
                    if not (stop := self.rows):
                        break
                    chunk = chunk.part(0, stop)
                    blocks = [take_block(block, slice(stop)) for block in blocks]
                if schedule == "stream":
                    sink = sink or self._sink(sides, self.rows, True, plan.waits_for_scale)
                    shares.append(self._stream(chunk, blocks, sink, reduction, count))
                else:
                    sides.softmax.measure(chunk, blocks)
                    shares.append(evaluate(reduction, chunk, count, sides.backend))
                if schedule == "sample":
                    sampled.sparsify(sides.softmax, chunk, blocks, held, slice(start, stop))
                start = stop

            reused, buffers, blocks = {}, {}, []  # freed before the sums are cast
            if schedule == "stream":
                sink = sink or self._sink(sides, 0, True, plan.waits_for_scale)
            if chunking.is_brief and sides.student.cast_weight is not None:
                held["weight"] = sides.student.cast_weight  # so that backward need not cast again
            totals = shares[0] if len(shares) == 1 else self._add_up(shares, reduction, like)
            return table, held, totals, () if sink is None else sink.finish()

    def backward(
        self,
        sources: Sequence[LogitsSource],
        held: Held,
        table: Table,
        upstream: Tensor | None,
        into: Tensor | None,
    ) -> Gradients:
        """The inputs' gradients, for the table's gradients times `upstream`.

        Given `into`, the weight's gradient is added to it, and None is returned in its place.
        """
        plan, chunking = self.plan, self.chunking
        with on_device(sources[0].inputs):
            sides, rows = Sides(sources, plan, chunking, self.divergence), self.wait()
            if upstream is not None and not plan.pads:  # Exponentials take it in their factors.
                table = table._replace(stat_grads=mapped(table.stat_grads, upstream.mul))
                upstream = None
            if chunking.schedule == "sample":
                return sampled.gradients(sources[0], sides, table.part(0, rows), held, into)

            kept, step, slab = min(chunking.kept, rows), chunking.backward_rows, chunking.slab
            others = table.part(kept, rows) if kept < rows else None
            skips = others is not None and self._skips(others.rows)
            active = Active(others, plan, sides.backend) if others and skips else None
            sink = self._sink(sides, rows, active is None, False, into)
            for start in range(0, kept, step):
                part = slice(start, min(start + step, kept))
                chunk, skips = table.part(start, part.stop), self._skips(part.stop - start)
                slabs = sides.slabs(chunk, held, part, slab, is_kept=True)
                sink.add(chunk, slabs, upstream, skips, is_kept=True)
            if others is not None:
                others = others if active is None else active.of(others)
                self._recompute(others, rows - kept, sink, upstream)
            return sink.finish()

    def wait(self) -> int:
        """Read the count of live tokens if it is on its way, and leave the masked rows out."""
        if self.count is not None:
            self.rows, self.count = self.plan.rounded(self.count.read(), self.tokens), None
        return self.rows

    def _select(self, spec: LossSpec, reduction: Reduction | None) -> tuple[Table, Held]:
        """Copy the tokens' inputs to the table. If masked tokens are skipped, they go last."""
        plan, tokens, chunking = self.plan, self.tokens, self.chunking
        skips = plan.may_be_masked and plan.may_wait(tokens, self.device)
        # The shapes of an operator's outputs must not hang on whether it may wait.
        shapes = plan.columns.shapes(self.room, skips or plan.always_reorders)
        is_output = plan.mode == "operator" and plan.schedules[0] not in ("stream", "forward")
        held = allocate(spec.student.inputs, shapes, zeroed=is_output)
        table, divided = plan.columns.table(held, self.all_rows, tokens)
        for name in held.keys() & _BLANKS if skips else ():  # No kernel visits the skipped rows.
            held[name].fill_(_BLANKS[name])
        weights: Sequence = (1.0,) * len(divided)
        if reduction is not None and isinstance(reduction.objective, WeightedSum):
            weights = reduction.per_token
        out = Selection(held["count"], held.get("order"), table.token_inputs, divided)
        divisor = reduction.divisor if reduction and divided else 1.0
        if tokens:
            plan.backend.select(spec.token_inputs, spec.ignore_index, weights, divisor, tokens, out)
        if skips:
            self.count = Count(held["count"])
            # Our own matmul can start without the count. A library's cannot, and neither can the
            # choice of what to keep.
            is_late = chunking.schedule in ("keep", "recompute") and not chunking.is_brief
            if (is_late or not plan.is_fused) and self.wait() and plan.mode != "operator":
                self.chunking = plan.chunking(spec, self.all_rows, self.rows)
        return table, held

    def _stream(
        self,
        chunk: Table,
        blocks: list[Block],
        sink: DenseGradient | HeadGradient,
        reduction: Reduction | None,
        count: Tensor,
    ) -> Sequence[Tensor]:
        """Turn a chunk into its share of the gradients. Returns its share of the totals."""
        softmax, boost = sink.sides.softmax, sink.boost
        # With weights that are known beforehand, one kernel measures a row and writes its gradient.
        at_once = (reduction is None or self.plan.is_linear) and softmax.shard is None
        at_once &= boost is None or not boost.needs_statistics
        if not at_once:
            softmax.measure(chunk, blocks)
            totals = evaluate(reduction, chunk, count, softmax.backend)
        skips = reduction is not None and self._skips(chunk.rows)
        lifted = chunk if boost is None else boost.lift(chunk, blocks)
        sink.add(lifted, [blocks], None, skips, measure=at_once)
        return evaluate(reduction, chunk, count, softmax.backend) if at_once else totals

    def _recompute(
        self,
        table: Table,
        planned: int,
        sink: DenseGradient | HeadGradient,
        upstream: Tensor | None,
    ) -> None:
        """Add rows whose logits were not kept. Fewer than were `planned` get wider slabs."""
        sides, step = sink.sides, min(self.chunking.backward_rows, planned)
        if not (size := min(step, table.rows)):
            return
        slab = min(self.chunking.slab * (step // size), max(sides.student.source.classes, 1))
        buffers = sides.buffers(self.plan.formats, size, slab)
        for start in range(0, table.rows, size):
            chunk = table.part(start, min(start + size, table.rows))
            sink.add(chunk, sides.slabs(chunk, buffers, slice(chunk.rows), slab, False), upstream)

    def _skips(self, rows: int) -> bool:
        """This wait leaves the device idle for a moment, so it needs twice as long a matmul."""
        return self.may_vanish and self.plan.may_wait((rows + 1) // 2, self.device)

    def _sink(
        self, sides: Sides, rows: int, adds_all: bool, unscaled: bool, into: Tensor | None = None
    ) -> DenseGradient | HeadGradient:
        if not self.plan.is_projected:
            return DenseGradient(sides)
        is_whole = adds_all and rows >= self.all_rows
        return HeadGradient(sides, self.layouts, rows, is_whole, unscaled, into)

    def _add_up(self, shares: list, reduction: Reduction | None, like: Tensor) -> list[Tensor]:
        if reduction is not None and not shares:
            return [like.new_zeros((), dtype=self.plan.number) for _ in reduction.names]
        return [torch.stack(parts).sum() for parts in zip(*shares, strict=True)]
