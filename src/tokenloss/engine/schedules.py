"""The loops over chunks of tokens and slabs of classes, written once for every loss and backend."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss.backends import choose_backend
from tokenloss.backends.protocol import (
    Backend,
    Block,
    Form,
    Rows,
    Source,
    Sparse,
    Stats,
    precise,
)
from tokenloss.engine import plan as planner
from tokenloss.engine.blocks import Buffer, Reader, cut
from tokenloss.engine.costs import Needs, block_form, count_costs, schedules, waits_for_scale
from tokenloss.engine.gradients import DenseGradient, Gradients, HeadGradient, Piece
from tokenloss.engine.job import Goal, Job, PerToken, mapped, take, unit_goal
from tokenloss.engine.masking import Bet, may_drop_masked
from tokenloss.engine.plan import Candidates, Costs, Plan
from tokenloss.engine.sampled import SampledGradient, empty_samples
from tokenloss.engine.sweeps import Sweeper

logger = logging.getLogger("tokenloss")
_logged: set[tuple] = set()


class Outcome(NamedTuple):
    """What forward leaves for the caller and for backward."""

    stats: Stats
    plan: Plan
    chosen: Tensor | None  # the tokens that were computed, if not all
    kept: tuple[Buffer | None, ...] = ()
    streamed: Gradients = ()  # for the goal; without one, for a slope of 1 on the first statistic
    clean: bool = False  # no token was masked
    samples: Sparse | None = None


class _LostBetError(Exception):
    """Too many tokens are masked to compute them all."""


def backend_for(job: Job) -> Backend:
    dtypes = tuple(side.dtype for side in job.sides)
    return choose_backend(job.options.backend, job.student.inputs.device, dtypes)


def on_device(tensor: Tensor) -> contextlib.AbstractContextManager:
    """Kernels launch on the current device, which need not be the tensors'."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def empty_stats(job: Job, tokens: int) -> Stats:
    def empty(name: str) -> Tensor:
        shape = (tokens, job.rows.ids.shape[1]) if name == "id_logprobs" else (tokens,)
        dtype = torch.int64 if name == "argmax" else precise(job.student.dtype)
        return job.student.inputs.new_empty(shape, dtype=dtype)

    return Stats(**{name: empty(name) for name in job.columns})


def forward(
    job: Job, needs: Needs, goal: Goal | None, allowed: Candidates | None = None
) -> Outcome:
    """Measure every token and, given a goal or a frozen head, perhaps make the gradients too."""
    with on_device(job.student.inputs):
        backend = backend_for(job)
        costs = count_costs(job, backend, needs, allowed or schedules(job, needs, goal is not None))
        # Planned for all tokens first, so that whether a budget suffices does not hang on the mask.
        plan = planner.make_plan(costs)
        _log(job, backend, costs, plan)
        if not may_drop_masked(job):
            return _Run(job, backend, plan, None).forward(needs, goal)
        if all(backend.fuses(head) for head in job.heads):
            with contextlib.suppress(_LostBetError):
                return _Run(job, backend, plan, None).forward(needs, goal, Bet(job.rows.live))
        chosen = job.rows.live.nonzero()[:, 0]
        if len(chosen) == job.tokens:
            return _Run(job, backend, plan, None, clean=True).forward(needs, goal)
        plan = planner.make_plan(costs._replace(tokens=len(chosen)))
        return _Run(job, backend, plan, chosen).forward(needs, goal)


def backward(
    job: Job, needs: Needs, outcome: Outcome, slopes: Stats, unscaled: bool = False
) -> Gradients:
    """The gradients for any slopes, from the kept blocks or from logits computed again."""
    with on_device(job.student.inputs):
        run = _Run(job, backend_for(job), outcome.plan, outcome.chosen, outcome.clean)
        stats = take(outcome.stats, outcome.chosen)
        slopes = take(mapped(slopes, Tensor.contiguous), outcome.chosen)
        if outcome.samples is not None:
            return run.backward_from(outcome.samples, needs, stats, slopes)
        return run.backward(needs, stats, slopes, outcome.kept, unscaled)


def rescale(job: Job, streamed: Gradients, factor: Tensor) -> Gradients:
    """Streamed gradients times their upstream gradient, in place where the dtype allows."""
    backend, scaled = backend_for(job), []
    with on_device(factor):
        for gradient, like in zip(streamed, job.student.leaves, strict=True):
            out = gradient
            if gradient is not None and gradient.dtype != like.dtype:
                out = torch.empty_like(gradient, dtype=like.dtype)
            if gradient is not None and gradient.numel():
                width = gradient.shape[-1]
                backend.scale_rows(gradient.view(-1, width), factor, out.view(-1, width))
            scaled.append(out)
    return tuple(scaled)


def _log(job: Job, backend: Backend, costs: Costs, plan: Plan) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    student = job.student
    form = block_form(job, student, backend, plan.schedule != "forward")
    width = "existing logits" if student.weight is None else f"width {student.inputs.shape[-1]}"
    shape = costs.tokens, costs.classes, width, str(student.dtype).removeprefix("torch.")
    if (key := (shape, backend.name, form, plan)) not in _logged:
        _logged.add(key)
        logger.info(
            "%d tokens, %d classes, %s, %s: %s backend, %s schedule, %s %d rows at a time, "
            "holds up to %.1f MiB",
            *(*shape, backend.name, plan.schedule, form, plan.rows, plan.held / planner.MIB),
        )


class _Run:
    """One pass of a job over its chosen tokens."""

    def __init__(
        self, job: Job, backend: Backend, plan: Plan, chosen: Tensor | None, clean: bool = False
    ) -> None:
        self.job, self.backend, self.plan = job, backend, plan
        self.chosen, self.clean = chosen, clean
        self.sweeper = Sweeper(job, backend, plan.strip_entries)
        self.tokens = job.tokens if chosen is None else len(chosen)
        self.rows = job.rows if chosen is None else take(job.rows._replace(live=None), chosen)
        self.classes = job.student.classes
        self.readers = [Reader(side, chosen, backend, plan.tile) for side in job.sides]

    def forward(self, needs: Needs, goal: Goal | None, bet: Bet | None = None) -> Outcome:
        job, plan, shard = self.job, self.plan, self.job.student.shard
        stats = empty_stats(job, self.tokens)
        keep, stream = plan.schedule == "keep", plan.schedule == "stream"
        samples = empty_samples(job, self.tokens) if plan.schedule == "sample" else None
        forms = self._forms(for_gradient=keep or stream or samples is not None)
        buffers = self._buffers(forms, self.tokens if keep else plan.rows, self.classes)
        sink = self._sink(needs, unscaled=waits_for_scale(job), overwrite=False) if stream else None
        if stream and goal is None:
            goal = unit_goal(job)

        classes, wanted = slice(0, self.classes), None if bet is None else bet.holds
        for tokens in cut(self.tokens, plan.rows):
            rows, part = self._take(self.rows, tokens), self._take(stats, tokens)
            chunks = self._chunks(tokens, rows.live if keep or stream else None)
            blocks = self._views(forms, buffers, tokens, classes, keep, wanted)
            blocks = self._fill(blocks, chunks, rows, part, measure=True)
            if bet is not None and not tokens.start:
                self._settle(bet)
            # Slopes that are known beforehand let one sweep both measure and differentiate.
            at_once = sink is not None and goal is not None and goal.is_linear and not shard
            if not at_once:
                self.sweeper.measure(blocks, rows, part)
            if samples is not None:
                self.sweeper.thin(blocks[0], rows, part, take(samples, tokens))
            if sink is not None and goal is not None:
                among_all = tokens if self.chosen is None else self.chosen[tokens]
                slopes = goal.slopes(part, job.differentiable, among_all)
                slopes = sink.prepare(slopes, rows.temperature)
                out = sink.destination(blocks[0], tokens, reuse=True)
                factors = self.sweeper.sweep(blocks, rows, part, at_once, slopes, out)
                sink.add(tokens, chunks[0], [(out, factors)])
                del out
            del chunks, blocks  # freed before their successors are made

        kept = tuple(buffers) if keep else ()
        buffers.clear()
        streamed = () if sink is None else sink.finish()
        return Outcome(self._spread(stats), plan, self.chosen, kept, streamed, self.clean, samples)

    def backward(
        self, needs: Needs, stats: Stats, slopes: Stats, kept: tuple, unscaled: bool
    ) -> Gradients:
        plan, forms = self.plan, self._forms(for_gradient=True)
        buffers = list(kept) or self._buffers(forms, plan.backward_rows, plan.slab)
        sink = self._sink(needs, unscaled, overwrite=self.job.options.overwrite)

        def pieces(tokens: slice, rows: Rows, chunks: list[Source]) -> Iterator[Piece]:
            part = self._take(stats, tokens)
            part_slopes = sink.prepare(self._take(slopes, tokens), rows.temperature)
            for classes in cut(self.classes, plan.slab):
                blocks = self._views(forms, buffers, tokens, classes, whole=bool(kept))
                if not kept:
                    blocks = self._fill(blocks, chunks, rows, part, measure=False)
                out = sink.destination(blocks[0], tokens, reuse=not kept)
                yield out, self.sweeper.sweep(blocks, rows, part, False, part_slopes, out)
                if kept and out.form == "exponentials":  # leave what was saved as it was
                    self.sweeper.sweep(blocks, rows, part, False, Stats(), out)

        for tokens in cut(self.tokens, plan.backward_rows):
            rows = self._take(self.rows, tokens)
            chunks = self._chunks(tokens, rows.live)
            sink.add(tokens, chunks[0], pieces(tokens, rows, chunks))
            del chunks
        buffers.clear()
        return sink.finish()

    def backward_from(
        self, samples: Sparse, needs: Needs, stats: Stats, slopes: Stats
    ) -> Gradients:
        (chunk,), (form,) = self._chunks(slice(0, self.tokens), self.rows.live), self._forms(True)
        gradient = SampledGradient(chunk, self.rows, stats, slopes, self.plan.tile)
        return gradient.gradients(self.job.student, needs, samples, form, self.chosen, self.backend)

    def _settle(self, bet: Bet) -> None:
        count = bet.live_count()
        if count < bet.least:
            raise _LostBetError
        self.clean = count == self.tokens

    def _chunks(self, tokens: slice, live: Tensor | None) -> list[Source]:
        return [reader.chunk(tokens, None if self.clean else live) for reader in self.readers]

    def _take(self, table: PerToken, tokens: slice) -> PerToken:
        return table if tokens.stop - tokens.start == self.tokens else take(table, tokens)

    def _forms(self, for_gradient: bool) -> list[Form]:
        job, backend = self.job, self.backend
        return [block_form(job, reader.source, backend, for_gradient) for reader in self.readers]

    def _buffers(self, forms: list[Form], rows: int, classes: int) -> list[Buffer | None]:
        pairs = zip(self.readers, forms, strict=True)
        return [reader.buffer(form, rows, classes) for reader, form in pairs]

    def _sink(self, needs: Needs, unscaled: bool, overwrite: bool) -> DenseGradient | HeadGradient:
        student = self.job.student
        if student.weight is None:
            return DenseGradient(student, overwrite)
        return HeadGradient(student, needs, self.chosen, self.backend, self.plan, unscaled)

    def _views(
        self,
        forms: list[Form],
        buffers: list,
        tokens: slice,
        classes: slice,
        whole: bool,
        wanted: Tensor | None = None,
    ) -> list[Block]:
        """Each side's block, at its place in a buffer for everything, or in one that is reused."""
        place = Buffer.window if whole else Buffer.corner
        return [
            reader.view(form, tokens, classes, buffer and place(buffer, tokens, classes), wanted)
            for reader, form, buffer in zip(self.readers, forms, buffers, strict=True)
        ]

    def _fill(
        self, blocks: list[Block], chunks: list[Source], rows: Rows, stats: Stats, measure: bool
    ) -> list[Block]:
        sides = zip(self.readers, blocks, chunks, (stats, stats.of_teacher()), strict=False)
        return [
            reader.fill(block, chunk, rows, known, measure) for reader, block, chunk, known in sides
        ]

    def _spread(self, stats: Stats) -> Stats:
        """The chosen tokens' statistics at their places among all."""
        if (chosen := self.chosen) is None:
            return stats

        def spread(column: Tensor) -> Tensor:
            blank = 0 if column.is_floating_point() else -1
            everyone = column.new_full((self.job.tokens, *column.shape[1:]), blank)
            return everyone.index_copy_(0, chosen, column)

        return mapped(stats, spread)
