"""Chooses a schedule and its sizes: a pure function from byte counts to a `Chunking`."""

import bisect
import functools
import math
from typing import Literal, NamedTuple

from torch import sym_max, sym_min

Schedule = Literal["forward", "keep", "stream", "recompute", "sample"]
"""When the gradient's blocks are made.

- forward: never, since nothing needs a gradient.
- keep: in backward, from logits that forward kept. Those that did not fit are computed again.
- stream: in forward, while each chunk of logits is still there.
- recompute: in backward, from logits computed again.
- sample: never; forward keeps a few entries of each row in their place.
"""

Candidates = tuple[tuple[Schedule, float], ...]
"""Schedules that can serve a call, each with the extra matmuls for a token that is not kept."""

MIB = 2**20
VOCAB_CHUNK_STEP = 512
# The most tokens in a chunk that sums no gradient. More would take memory and gain no speed.
_MOST_ROWS = 8192
# If one token's operands and partial sums take this many bytes, half those tokens fill a GPU.
_LARGE_ROW = 2**13


class DeviceDefaults(NamedTuple):
    """What suits a kind of device when the caller sets no budget."""

    chunk_bytes: int
    kept_bytes: int
    strip_entries: int
    flops_per_byte: int  # at which a matmul stops being bound by memory


# 1.3 GiB holds 4,096 tokens of a 152k vocabulary. Below about 2,000 tokens, adding each chunk to
# the weight gradient is bound by memory. A CPU's strips fit its cache.
GPU = DeviceDefaults(1331 * MIB, 2048 * MIB, 2**24, 230)
CPU = DeviceDefaults(56 * MIB, 256 * MIB, 2**19, 4)


class Costs(NamedTuple):
    """A call's shape, and what each part of it takes in bytes."""

    tokens: int
    classes: int
    columns: int  # classes, padded to a block's stride
    candidates: Candidates
    fixed: int  # per-token tables and copies of the weights
    measure_row: int  # a chunk's operands and partial sums
    partial_row: int  # those sums alone, which backward does without
    gradient_row: int  # a chunk's sums and scaled operands
    block_row: int  # a token's stored logits, the teacher's included
    forward_row: int  # the same when no gradient is made from them
    gradient_entry: int  # a logit's gradient, beside a kept block
    in_place: bool  # a block that is not kept can become its own gradient
    sum_entry: int  # of the weight gradient; 0 if it is not wanted
    wide_sum: int  # an fp32 sum for a 16-bit weight gradient
    rounded_sums: int  # chunks that need no such sum
    unscaled: int  # fp32 gradients that wait for an fp16 loss scale
    strip_entry: int  # the backend's temporaries
    tiled: bool  # matmuls upcast their operands in squares
    defaults: DeviceDefaults
    budget: int | None
    copies: int = 0  # of inference tensors, for a backward that reads them again
    accumulates: bool = False  # the weight's gradient is added into its `.grad`


class Chunking(NamedTuple):
    schedule: Schedule
    kept: int  # the first tokens, whose logits wait for backward
    rows: int  # tokens in a chunk, in forward
    backward_rows: int
    vocab_chunk: int  # classes in a block, in backward
    strip_entries: int  # logits that the backend gets at a time; 0 for all
    square: int  # see `matmul.multiply`
    held: int  # bytes at the peak, beyond outputs and returned gradients

    def chunks(self, tokens: int, rows: int) -> list[slice]:
        """A chunk is kept whole, or not at all."""
        return cut(min(self.kept, tokens), rows) + cut(tokens, rows, start=self.kept)

    def count_chunks(self, tokens: int, rows: int) -> int:
        """The length of `chunks`."""
        return _count_chunks(tokens, min(self.kept, tokens), rows)

    def is_single(self, tokens: int) -> bool:
        """Whether one chunk holds all the tokens, and none is computed twice."""
        is_whole = min(self.rows, self.backward_rows) >= tokens and self.kept in (0, tokens)
        return is_whole and self.schedule != "recompute"


def cut(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def tokens_to_keep(tokens: int, row_bytes: int, defaults: DeviceDefaults) -> int:
    """All that fit, and past that ever fewer: time has no cliff, and memory soon falls.

    Sheer arithmetic in `tokens`, so that it sets no guard when that is symbolic.
    """
    most = defaults.kept_bytes // row_bytes
    step, count = 128 if most >= 1024 else 16, sym_max(tokens, 1)
    is_worth_a_chunk = sym_min(4 * most // count, 1)
    return is_worth_a_chunk * sym_min(tokens, (most * most // count + step - 1) // step * step)


@functools.lru_cache(maxsize=256)
def choose_chunking(costs: Costs) -> Chunking:
    """`best_chunking`, or an error that names the least budget."""
    if chunking := best_chunking(costs):
        return chunking
    least = bisect.bisect_left(
        range(2**62), True, key=lambda budget: bool(best_chunking(costs._replace(budget=budget)))
    )
    remedy = " Or lower grad_samples." if ("sample", 0) in costs.candidates else ""
    raise ValueError(
        f"memory_budget={costs.budget} bytes is too small for {costs.tokens} tokens and "
        f"{costs.classes} classes. Give at least {least} bytes; "
        f"'{math.ceil(least / MIB)}MiB' will do.{remedy}"
    )


def best_chunking(costs: Costs) -> Chunking | None:
    """The fastest chunking within the budget, if there is any."""
    with_copies = costs._replace(fixed=costs.fixed + costs.copies)
    options = [
        (
            costs.accumulates and _needs_wide_sum(costs, chunking),  # only as a last resort
            matmuls * (1 - chunking.kept / max(costs.tokens, 1)) + _traffic(costs, chunking),
            order,
            chunking,
        )
        for order, (schedule, matmuls) in enumerate(costs.candidates)
        for chunking in _Sizer(
            costs if (schedule, matmuls) == ("stream", 0) else with_copies
        ).chunkings(schedule)
    ]
    return min(options)[-1] if options else None


def _needs_wide_sum(costs: Costs, chunking: Chunking) -> bool:
    """Whether backward sums in an fp32 copy of the weight's gradient."""
    chunks = chunking.count_chunks(costs.tokens, chunking.backward_rows)
    return costs.wide_sum > 0 and chunks > costs.rounded_sums


def _traffic(costs: Costs, chunking: Chunking) -> float:
    """The cost, in matmuls, of revisiting dW for each token chunk and dH for each class chunk."""
    tokens = max(costs.tokens, 1)
    chunks = _count_chunks(tokens, chunking.kept, chunking.backward_rows)
    vocab_chunks = -(-costs.classes // chunking.vocab_chunk)
    waits = chunking.schedule == "stream" and costs.unscaled > 0 and costs.sum_entry > 0
    sum_entry = 4 if waits or (costs.sum_entry and chunks > costs.rounded_sums) else costs.sum_entry
    per_width = (chunks - 1) * costs.classes * (2 * sum_entry + 2) + (vocab_chunks - 1) * tokens * 8
    per_width += 8 * costs.classes * waits  # written wide, then read and cast
    return per_width * costs.defaults.flops_per_byte / (2 * tokens * costs.classes)


def _count_chunks(tokens: int, kept: int, rows: int) -> int:
    return -(-kept // rows) + -(-(tokens - kept) // rows)


class _Sizer:
    """Shares out the memory: a little to temporaries, and the rest to a chunk."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.tokens = max(costs.tokens, 1)
        share = math.inf if costs.budget is None else max(costs.budget - costs.fixed, 0) // 8
        self.strip_entries = 0
        if costs.strip_entry:
            entries = min(costs.defaults.strip_entries, share / costs.strip_entry)
            self.strip_entries = max(int(min(entries, self.tokens * costs.classes)), costs.classes)
        self.square = max(int(min(1024, (share / 16) ** 0.5)), 16)
        self.fixed = costs.fixed + self.strip_entries * costs.strip_entry
        self.fixed += 16 * self.square**2 * costs.tiled

    def chunkings(self, schedule: Schedule) -> list[Chunking]:
        if schedule == "stream":
            return self._stream()
        if schedule in ("forward", "sample"):
            return self._one_pass(schedule)
        sizes = self._kept_sizes() if schedule == "keep" else [0]
        return [chunking for kept in sizes for chunking in self._measured_first(schedule, kept)]

    def _kept_sizes(self) -> list[int]:
        costs = self.costs
        if costs.budget is None:
            sizes = [tokens_to_keep(self.tokens, costs.block_row, costs.defaults)]
        else:
            most = (costs.budget - self.fixed) // costs.block_row
            sizes = [self.tokens, *(most * eighths // 8 // 128 * 128 for eighths in (7, 6, 4, 2))]
        return [size for size in sizes if 0 < size <= self.tokens]

    def _measured_first(self, schedule: Schedule, kept: int) -> list[Chunking]:
        """Chunkings whose forward only measures, and leaves the gradient to backward."""
        costs, rest = self.costs, self.tokens - kept
        kept_bytes = kept * costs.block_row
        row = costs.measure_row + (costs.forward_row if rest else 0)
        rows = self._even(min(self._room(kept_bytes, row) // row, _MOST_ROWS))
        if not rows:
            return []

        backward_row = costs.measure_row - costs.partial_row + costs.gradient_row
        chunkings = []
        for back in self._chunk_sizes(max(kept, rest)):
            entry = self._working_entry()
            if kept:
                entry = costs.gradient_entry + costs.block_row / costs.columns * min(rest / back, 1)
            sums = self._wide_sum(back, kept)
            spare = self._room(kept_bytes + sums, row) / back - backward_row
            if kept and costs.budget is None:  # what is kept takes a chunk's place
                spare = min(spare, costs.defaults.chunk_bytes / 4 / back)
            if not (vocab_chunk := self._vocab_chunk(spare, entry)):
                continue
            columns = costs.columns if vocab_chunk == costs.classes else vocab_chunk
            peak = max(rows * row, sums + back * (backward_row + columns * entry))
            chunkings.append(self._plan(schedule, kept, rows, back, vocab_chunk, kept_bytes + peak))
            if vocab_chunk == costs.classes:
                break
        return chunkings

    def _vocab_chunk(self, spare: float, entry: float) -> int:
        """The size of the fewest equal vocabulary chunks that fit `spare` bytes a row, or 0."""
        costs = self.costs
        if spare >= entry * costs.columns:
            return costs.classes
        if not entry or spare < entry * VOCAB_CHUNK_STEP:
            return 0
        vocab_chunks = -(
            -costs.classes // (int(spare / entry) // VOCAB_CHUNK_STEP * VOCAB_CHUNK_STEP)
        )
        return -(-costs.classes // (vocab_chunks * VOCAB_CHUNK_STEP)) * VOCAB_CHUNK_STEP

    def _stream(self) -> list[Chunking]:
        costs = self.costs
        row = costs.measure_row + costs.gradient_row + costs.columns * self._working_entry()
        for sums in (costs.unscaled, max(costs.unscaled, costs.wide_sum)):
            rows = self._even(self._room(sums, row) // row if row else self.tokens)
            if rows and self._wide_sum(rows) <= sums:
                return [self._plan("stream", 0, rows, rows, costs.classes, sums + rows * row)]
        return []

    def _one_pass(self, schedule: Schedule) -> list[Chunking]:
        """No gradient is summed over these chunks, so smaller ones are as fast."""
        costs = self.costs
        row = costs.measure_row + (costs.block_row if schedule == "sample" else costs.forward_row)
        room = min(self._room(0, row), max(0.45 * costs.defaults.chunk_bytes, 256 * row))
        most = _MOST_ROWS if costs.measure_row < _LARGE_ROW else _MOST_ROWS // 2
        rows = self._even(min(room // row, most))
        return [self._plan(schedule, 0, rows, rows, costs.classes, rows * row)] if rows else []

    def _working_entry(self) -> float:
        costs = self.costs
        return costs.block_row / costs.columns + costs.gradient_entry * (not costs.in_place)

    def _wide_sum(self, rows: int, kept: int = 0) -> int:
        chunks = _count_chunks(self.tokens, kept, rows)
        return self.costs.wide_sum * (chunks > self.costs.rounded_sums)

    def _room(self, taken: int, row: float) -> float:
        """Bytes left for a chunk."""
        if self.costs.budget is not None:
            return self.costs.budget - self.fixed - taken
        # A huge vocabulary must not shrink a chunk until its matmuls starve.
        chunk_bytes = self.costs.defaults.chunk_bytes
        return max(chunk_bytes, min(256 * row, 4 * chunk_bytes), 2 * row)

    def _even(self, most: float) -> int:
        """Rows of the fewest equal chunks, in steps that keep tiles full and pointers aligned."""
        if most >= self.tokens:
            return self.tokens
        if most < 1:
            return 0
        step = 128 if most >= 128 else 16 if most >= 16 else 1
        chunks = -(-self.tokens // (int(most) // step * step))
        return -(-self.tokens // (chunks * step)) * step

    def _chunk_sizes(self, tokens: int) -> list[int]:
        counts = [1, 2, 3, *(2**power for power in range(2, tokens.bit_length() + 1))]
        sizes = (-(-tokens // count) for count in counts)
        return [min(-(-size // 128) * 128, tokens) if size > 1024 else size for size in sizes]

    def _plan(
        self, schedule: Schedule, kept: int, rows: int, back: int, vocab_chunk: int, held: float
    ) -> Chunking:
        held = self.fixed + math.ceil(held)
        return Chunking(
            schedule, kept, rows, back, vocab_chunk, self.strip_entries, self.square, held
        )
