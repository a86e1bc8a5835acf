"""Chooses a schedule and its sizes: a pure function from byte counts to a `Plan`."""

import bisect
import functools
import math
from typing import Literal, NamedTuple

Schedule = Literal["forward", "keep", "stream", "recompute", "sample"]
"""When the gradient's blocks are made.

- forward: never, since nothing needs a gradient.
- keep: in backward, from a block of all the logits that forward kept.
- stream: in forward, while each chunk of logits is still there.
- recompute: in backward, from logits computed again.
- sample: never; forward keeps a few entries of each row in their place.
"""

Candidates = tuple[tuple[Schedule, float], ...]
"""Schedules that can serve a job, each with the matmuls that it adds to the least possible."""

MIB = 2**20
SLAB_STEP = 512


class Habits(NamedTuple):
    """What suits a kind of device when the caller sets no budget."""

    chunk_bytes: int
    kept_bytes: int
    strip_entries: int
    flops_per_byte: int  # at which a matmul stops being bound by memory


# 1.3 GiB holds 4,096 tokens of a 152k vocabulary. Below about 2,000 tokens, adding each chunk to
# the weight gradient is bound by memory. A CPU's strips fit its cache.
GPU = Habits(1331 * MIB, 2048 * MIB, 2**24, 230)
CPU = Habits(56 * MIB, 256 * MIB, 2**19, 4)


class Costs(NamedTuple):
    """A job's shape, and what each part of it takes in bytes."""

    tokens: int
    classes: int
    columns: int  # classes, padded to a block's stride
    candidates: Candidates
    fixed: int  # per-token tables and copies of the weights
    measure_row: int  # a chunk's operands and partial sums
    gradient_row: int  # a chunk's sums and scaled operands
    block_entry: float  # a stored logit, the teacher's included
    measure_entry: float  # the same when no gradient is made from it
    gradient_entry: int  # its gradient, beside a kept block
    in_place: bool  # a block that is not kept can become its own gradient
    sum_entry: int  # of the weight gradient; 0 if it is not wanted
    wide_sum: int  # an fp32 sum for a 16-bit weight gradient
    rounded_sums: int  # chunks that need no such sum
    unscaled: int  # fp32 gradients that wait for an fp16 loss scale
    strip_entry: int  # the backend's temporaries
    tiled: bool  # matmuls upcast their operands in squares
    habits: Habits
    budget: int | None


class Plan(NamedTuple):
    schedule: Schedule
    rows: int  # tokens in a chunk, in forward
    backward_rows: int
    slab: int  # classes in a block, in backward
    strip_entries: int  # logits that the backend gets at a time; 0 for all
    tile: int  # see `matmul.multiply`
    held: int  # bytes at the peak, beyond outputs and returned gradients


@functools.lru_cache(maxsize=256)
def make_plan(costs: Costs) -> Plan:
    """The fastest plan within the budget."""
    if plan := _best(costs):
        return plan
    least = bisect.bisect_left(
        range(2**62), True, key=lambda budget: bool(_best(costs._replace(budget=budget)))
    )
    remedy = " Or lower grad_samples." if ("sample", 0) in costs.candidates else ""
    raise ValueError(
        f"memory_budget={costs.budget} bytes is too small for {costs.tokens} tokens and "
        f"{costs.classes} classes. Give at least {least} bytes; "
        f"'{math.ceil(least / MIB)}MiB' will do.{remedy}"
    )


def _best(costs: Costs) -> Plan | None:
    options = [
        (matmuls + _traffic(costs, plan), order, plan)
        for order, (schedule, matmuls) in enumerate(costs.candidates)
        for plan in _Planner(costs).plans(schedule)
    ]
    return min(options)[2] if options else None


def _traffic(costs: Costs, plan: Plan) -> float:
    """What it costs, in matmuls, to revisit the weight with each chunk and dH with each slab."""
    tokens = max(costs.tokens, 1)
    chunks, slabs = -(-tokens // plan.backward_rows), -(-costs.classes // plan.slab)
    sum_entry = 4 if costs.sum_entry and chunks > costs.rounded_sums else costs.sum_entry
    per_width = (chunks - 1) * costs.classes * (2 * sum_entry + 2) + (slabs - 1) * tokens * 8
    return per_width * costs.habits.flops_per_byte / (2 * tokens * costs.classes)


class _Planner:
    """Shares out the memory: a little to temporaries, and the rest to a chunk."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.tokens = max(costs.tokens, 1)
        share = math.inf if costs.budget is None else max(costs.budget - costs.fixed, 0) // 8
        self.strip_entries = 0
        if costs.strip_entry:
            entries = min(costs.habits.strip_entries, share / costs.strip_entry)
            self.strip_entries = max(int(min(entries, self.tokens * costs.classes)), costs.classes)
        self.tile = max(int(min(1024, (share / 16) ** 0.5)), 16)
        self.fixed = costs.fixed + self.strip_entries * costs.strip_entry
        self.fixed += 16 * self.tile**2 * costs.tiled

    def plans(self, schedule: Schedule) -> list[Plan]:
        if schedule == "stream":
            return self._stream()
        if schedule == "sample":
            return self._sample()
        costs = self.costs
        kept = math.ceil(self.tokens * costs.columns * costs.block_entry) * (schedule == "keep")
        if costs.budget is None and kept > costs.habits.kept_bytes:
            return []
        row = costs.measure_row + (0 if kept else costs.columns * costs.measure_entry)
        # More rows would gain no speed, and their partial sums would add up.
        most = 8192 if row else self.tokens
        rows = self._even(min(self._room(kept, row) // max(row, 1), most))
        if not rows:
            return []
        if schedule == "forward":
            return [self._plan(schedule, rows, rows, costs.classes, rows * row)]

        entry = costs.gradient_entry if kept else self._working_entry()
        gradient_row = costs.measure_row + costs.gradient_row
        plans = []
        for backward_rows in self._chunk_sizes():
            sums = self._wide_sum(backward_rows)
            spare = self._room(kept + sums, row) / backward_rows - gradient_row
            if spare >= entry * costs.columns:
                slab, columns = costs.classes, costs.columns
            elif entry and spare >= entry * SLAB_STEP:
                slabs = -(-costs.classes // (int(spare / entry) // SLAB_STEP * SLAB_STEP))
                slab = columns = -(-costs.classes // (slabs * SLAB_STEP)) * SLAB_STEP
            else:
                continue
            peak = max(rows * row, sums + backward_rows * (gradient_row + columns * entry))
            plans.append(self._plan(schedule, rows, backward_rows, slab, kept + peak))
            if slab == costs.classes:
                break
        return plans

    def _stream(self) -> list[Plan]:
        costs = self.costs
        row = costs.measure_row + costs.gradient_row + costs.columns * self._working_entry()
        for sums in (costs.unscaled, max(costs.unscaled, costs.wide_sum)):
            rows = self._even(self._room(sums, row) // row if row else self.tokens)
            if rows and self._wide_sum(rows) <= sums:
                return [self._plan("stream", rows, rows, costs.classes, sums + rows * row)]
        return []

    def _sample(self) -> list[Plan]:
        costs = self.costs
        row = costs.measure_row + costs.columns * costs.block_entry
        # No gradient is summed over these chunks, so smaller ones are as fast.
        room = min(self._room(0, row), max(0.45 * costs.habits.chunk_bytes, 256 * row))
        rows = self._even(room // row)
        return [self._plan("sample", rows, rows, costs.classes, rows * row)] if rows else []

    def _working_entry(self) -> float:
        return self.costs.block_entry + self.costs.gradient_entry * (not self.costs.in_place)

    def _wide_sum(self, rows: int) -> int:
        return self.costs.wide_sum * (self.tokens > rows * self.costs.rounded_sums)

    def _room(self, taken: int, row: float) -> float:
        """Bytes left for a chunk."""
        if self.costs.budget is not None:
            return self.costs.budget - self.fixed - taken
        # A huge vocabulary must not shrink a chunk until its matmuls starve.
        chunk_bytes = self.costs.habits.chunk_bytes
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

    def _chunk_sizes(self) -> list[int]:
        counts = [1, 2, 3, *(2**power for power in range(2, self.tokens.bit_length() + 1))]
        sizes = (-(-self.tokens // count) for count in counts)
        return [min(-(-size // 128) * 128, self.tokens) if size > 1024 else size for size in sizes]

    def _plan(self, schedule: Schedule, rows: int, back: int, slab: int, held: float) -> Plan:
        held = self.fixed + math.ceil(held)
        return Plan(schedule, rows, back, slab, self.strip_entries, self.tile, held)
