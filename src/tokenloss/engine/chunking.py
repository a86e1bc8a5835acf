"""Chooses a schedule and its sizes: a ladder of pure functions from byte counts to a `Chunking`."""

import bisect
from collections.abc import Iterator
from math import ceil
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

MIB = 2**20
SLAB_STEP = 512
_WIDE_SLAB = 8192  # With fewer classes in a slab, revisiting dH for each takes a noticeable time.
_LARGE_BLOCK = 100 * MIB  # A smaller block's matmuls are too short to hide their launches.
_MOST_ROWS = 8192  # in a chunk that sums no gradient. More would take memory and gain no speed.
_LARGE_ROW = 10_000  # bytes of operands and partial sums, from which half those rows fill a GPU
_FULL_CHUNK = 2048  # rows, from which adding a chunk to the weight's gradient costs little


class DeviceDefaults(NamedTuple):
    """What suits a kind of device when the caller sets no budget."""

    chunk_bytes: int
    kept_bytes: int
    flops_per_byte: int  # at which a matmul stops being bound by memory


GPU = DeviceDefaults(1331 * MIB, 2048 * MIB, 230)  # A chunk holds 4,096 tokens of 152k classes.
CPU = DeviceDefaults(56 * MIB, 256 * MIB, 4)


class Costs(NamedTuple):
    """A call's shape, and what each part of it takes in bytes."""

    tokens: int
    classes: int
    columns: int  # classes, padded to a block's stride
    schedules: tuple[Schedule, ...]  # that can serve the call
    fixed: int  # per-token tables and copies of the weights
    copies: int  # of inference tensors, for a backward that reads them again
    scratch: tuple[int, int]  # the least that the backend's temporaries need, and what they like
    measure_row: int  # a token's operands and partial sums
    gradient_row: int  # its sums and scaled operands
    block_row: int  # its stored logits, the teacher's included
    forward_row: int  # the same when no gradient is made from them
    gradient_entry: int  # a logit's gradient, beside a kept block
    in_place: bool  # a block that is not kept can become its own gradient
    sum_entry: int  # of the weight's gradient; 0 if it is not wanted
    wide_sum: int  # an fp32 sum for a 16-bit weight gradient
    unscaled: int  # fp32 gradients that wait for an fp16 loss scale
    rounded_sums: int  # chunks that need no fp32 sum
    most_rounded_sums: int  # the same, where a budget would otherwise cost a fourth matmul
    keeps_first: int  # the most tokens for which keeping all is better than streaming
    brief_rows: int  # the most tokens whose matmuls do not hide the host's time
    accumulates: bool  # the weight's gradient is added into its `.grad`
    defaults: DeviceDefaults
    budget: int | None


class Chunking(NamedTuple):
    schedule: Schedule
    kept: int  # the first rows, whose logits wait for backward
    rows: int  # in a chunk, in forward
    backward_rows: int
    slab: int  # classes in a block, in backward
    rounded_sums: int  # chunks that may be summed straight into a 16-bit weight gradient
    scratch: int  # bytes for the backend's temporaries
    held: int  # bytes at the peak, beyond outputs and returned gradients
    is_brief: bool = False  # all is kept, and time on the host matters more than a little memory

    def count_chunks(self, rows: int) -> int:
        """Those of backward. A chunk is kept whole, or not at all."""
        kept, step = min(self.kept, rows), self.backward_rows
        return ceil(kept / step) + ceil((rows - kept) / step)

    def is_single(self, rows: int) -> bool:
        """Whether one chunk holds all the rows, and none is computed twice."""
        is_whole = min(self.rows, self.backward_rows) >= rows and self.kept in (0, rows)
        return is_whole and self.schedule != "recompute"


def tokens_to_keep(tokens: int, row_bytes: int, defaults: DeviceDefaults) -> int:
    """All that fit, and past that ever fewer: time has no cliff, and memory soon falls.

    Sheer arithmetic in `tokens`, so that it sets no guard when that is symbolic.
    """
    most = defaults.kept_bytes // row_bytes
    step, count = 128 if most >= 1024 else 16, sym_max(tokens, 1)
    is_worth_a_chunk = sym_min(4 * most // count, 1)
    return is_worth_a_chunk * sym_min(tokens, (most * most // count + step - 1) // step * step)


def choose_chunking(costs: Costs) -> Chunking:
    """`best_chunking`, or an error that names the least budget."""
    if chunking := best_chunking(costs):
        return chunking
    least = bisect.bisect_left(
        range(2**62), True, key=lambda budget: bool(best_chunking(costs._replace(budget=budget)))
    )
    remedy = " Or lower grad_samples." if "sample" in costs.schedules else ""
    raise ValueError(
        f"memory_budget={costs.budget} bytes is too small for {costs.tokens} tokens and "
        f"{costs.classes} classes. Give at least {least} bytes; "
        f"'{ceil(least / MIB)}MiB' will do.{remedy}"
    )


def best_chunking(costs: Costs) -> Chunking | None:
    """The first rung of the ladder that fits the budget, if any does."""
    return next(filter(None, _Ladder(costs).rungs()), None)


class _Ladder:
    def __init__(self, costs: Costs) -> None:
        self.costs, self.tokens = costs, max(costs.tokens, 1)
        least, usual = costs.scratch
        self.scratch = usual if costs.budget is None else max(min(usual, costs.budget // 8), least)
        self.fixed = costs.fixed + self.scratch
        self.entry = costs.block_row / costs.columns + costs.gradient_entry * (not costs.in_place)

    def rungs(self) -> Iterator[Chunking | None]:
        """Stream, or else keep what fits, or else compute the logits again."""
        costs, schedules, tokens = self.costs, self.costs.schedules, self.tokens
        if schedules[0] in ("forward", "sample"):
            yield self.one_pass(schedules[0])
        sizes = self.kept_sizes() if "keep" in schedules else []
        if tokens in sizes and tokens <= costs.keeps_first:
            yield self.late(tokens)
        if "stream" in schedules:
            # With fewer rows, revisiting the weight for each chunk costs more than a fourth matmul.
            yield self.stream(min(tokens, costs.defaults.flops_per_byte * (costs.sum_entry + 1)))
        yield from map(self.late, sizes)
        if "recompute" in schedules:
            yield self.late(0)
        if "stream" in schedules:
            yield self.stream(1)

    def one_pass(self, schedule: Schedule) -> Chunking | None:
        """No gradient is summed over these chunks, so smaller ones are as fast."""
        costs = self.costs
        row = costs.measure_row + (costs.block_row if schedule == "sample" else costs.forward_row)
        fixed = costs.copies * (schedule == "sample")
        room = min(self.room(fixed, row), max(0.45 * costs.defaults.chunk_bytes, 256 * row))
        most = _MOST_ROWS if costs.measure_row < _LARGE_ROW else _MOST_ROWS // 2
        rows = self.even(min(room // row, most))
        return self.chunking(schedule, rows, fixed + rows * row) if rows else None

    def stream(self, least_rows: int) -> Chunking | None:
        costs = self.costs
        row = max(costs.measure_row, costs.gradient_row) + costs.columns * self.entry
        rounded, most = costs.most_rounded_sums, self.tokens
        if costs.budget is None:  # Up to four chunks, as long as each keeps a GPU busy.
            chunks = min(self.tokens // _FULL_CHUNK, ceil(self.tokens / max(costs.brief_rows, 1)))
            chunks = min(max(chunks, 1), 4)
            rounded, most = costs.rounded_sums, ceil(self.tokens / chunks / 128) * 128
        for sums in costs.unscaled, max(costs.unscaled, costs.wide_sum):
            rows = self.even(min(self.room(sums, row) // row, most))
            if rows >= least_rows and (sums >= costs.wide_sum or self.tokens <= rounded * rows):
                found = self.chunking("stream", rows, sums + rows * row)
                # An fp32 sum that has room is used for more than the usual count of chunks.
                return found if sums else found._replace(rounded_sums=rounded)
        return None

    def kept_sizes(self) -> list[int]:
        costs = self.costs
        if costs.budget is None:
            sizes = [tokens_to_keep(self.tokens, costs.block_row, costs.defaults)]
        else:
            most = (costs.budget - self.fixed) // costs.block_row
            sizes = [self.tokens, *(most * eighths // 8 // 128 * 128 for eighths in (7, 6, 4, 2))]
        return [size for size in sizes if 0 < size <= self.tokens]

    def late(self, kept: int) -> Chunking | None:
        """Forward only measures. Backward takes the largest chunks that leave it wide slabs."""
        costs, rest = self.costs, self.tokens - kept
        taken = kept * costs.block_row + costs.copies
        row = costs.measure_row + (costs.forward_row if rest else 0)
        if not (rows := self.even(min(self.room(taken, row) // row, _MOST_ROWS))):
            return None
        backward_row, options = costs.gradient_row + costs.measure_row * bool(rest), []
        for back in self.chunk_sizes(max(kept, rest)):
            is_wide = ceil(kept / back) + ceil(rest / back) > costs.rounded_sums
            sums, entry = costs.wide_sum * is_wide, self.entry
            spare = self.room(taken + sums, row) / back - backward_row
            if kept:
                entry = costs.gradient_entry + costs.block_row / costs.columns * min(rest / back, 1)
            if kept and costs.budget is None:  # What is kept takes a chunk's place.
                spare = min(spare, 0.22 * costs.defaults.chunk_bytes / back)
            if slab := self.slab(spare, entry):
                columns = costs.columns if slab == costs.classes else slab
                peak = max(rows * row, sums + back * (backward_row + columns * entry))
                found = self.chunking("keep" if kept else "recompute", rows, taken + peak)
                is_thin = slab < min(costs.classes, back, _WIDE_SLAB)
                if kept and costs.budget is not None and slab < costs.classes:
                    is_thin |= back * slab * entry < min(costs.budget / 5, _LARGE_BLOCK)
                faults = bool(costs.accumulates and sums), is_thin
                options.append((faults, -back, found._replace(backward_rows=back, slab=slab)))
                if not any(faults):
                    break
        if not options or (kept and costs.budget is not None and any(min(options)[0])):
            return None  # Keeping less leaves backward more room.
        is_brief = costs.budget is None and kept == self.tokens <= costs.brief_rows
        return min(options)[-1]._replace(kept=kept, is_brief=is_brief)

    def slab(self, spare: float, entry: float) -> int:
        """The classes in the fewest equal slabs that fit `spare` bytes a row, or 0."""
        classes = self.costs.classes
        if spare >= entry * self.costs.columns:
            return classes
        if not entry or spare < entry * SLAB_STEP:
            return 0
        slabs = ceil(classes / (int(spare / entry) // SLAB_STEP * SLAB_STEP))
        return ceil(classes / (slabs * SLAB_STEP)) * SLAB_STEP

    def room(self, taken: int, row: float) -> float:
        """Bytes left for a chunk."""
        if self.costs.budget is not None:
            return self.costs.budget - self.fixed - taken
        # A huge vocabulary must not shrink a chunk until its matmuls starve.
        chunk_bytes = self.costs.defaults.chunk_bytes
        return max(chunk_bytes, min(256 * row, 4 * chunk_bytes), 2 * row)

    def even(self, most: float) -> int:
        """Rows of the fewest equal chunks, in steps that keep tiles full and pointers aligned."""
        if most >= self.tokens or most < 1:
            return self.tokens * (most >= 1)
        step = 128 if most >= 128 else 16 if most >= 16 else 1
        chunks = ceil(self.tokens / (int(most) // step * step))
        return ceil(self.tokens / (chunks * step)) * step

    def chunk_sizes(self, tokens: int) -> list[int]:
        counts = [1, 2, 3, *(2**power for power in range(2, tokens.bit_length() + 1))]
        sizes = (ceil(tokens / count) for count in counts)
        return [min(ceil(size / 128) * 128, tokens) if size > 1024 else size for size in sizes]

    def chunking(self, schedule: Schedule, rows: int, held: float) -> Chunking:
        costs, held = self.costs, self.fixed + ceil(held)
        sizes = 0, rows, rows, costs.classes
        return Chunking(schedule, *sizes, costs.rounded_sums, self.scratch, held)
