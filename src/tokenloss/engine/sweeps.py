"""Hands blocks to a backend: in strips if it makes temporaries, and merging a split vocabulary."""

from typing import NamedTuple

import torch

from tokenloss import parallel
from tokenloss.backends.protocol import Backend, Block, Factors, Rows, Sparse, Stats
from tokenloss.engine.blocks import take_block
from tokenloss.engine.job import Goal, Job, take
from tokenloss.engine.plan import cut


class Sweeper(NamedTuple):
    """`blocks` is the student's and, if there is one, the teacher's."""

    job: Job
    backend: Backend
    strip_entries: int

    def is_at_once(self, goal: Goal | None) -> bool:
        """Slopes that are known beforehand let one sweep both measure and differentiate."""
        return goal is not None and goal.is_linear and self.job.student.shard is None

    def measure(self, blocks: list[Block], rows: Rows, stats: Stats) -> None:
        """Fill `stats` for the whole vocabulary."""
        shard = self.job.student.shard
        if shard is None:
            self.sweep(blocks, rows, stats, measure=True)
            return
        if not blocks[0].classes:
            parallel.fill_massless(stats)
        for block, known in zip(blocks, (stats, stats.of_teacher()), strict=False):
            if known.shift is not None:  # soft targets have none
                self.sweep([block], rows, known, measure=True)
                parallel.merge(known, rows, shard, keep_shift=block.form == "exponentials")
        if len(blocks) == 2:
            self.sweep([block._replace(measured=True) for block in blocks], rows, stats, True)
            parallel.merge_divergence(stats, shard)

    def sweep(
        self,
        blocks: list[Block],
        rows: Rows,
        stats: Stats,
        measure: bool,
        slopes: Stats | None = None,
        out: Block | None = None,
    ) -> Factors | None:
        """The backend's `sweep` or `compare`."""
        block, divergence = blocks[0], self.job.divergence
        if not block.classes or not (strips := self._strips(block)):
            return None
        if len(strips) > 1:
            for strip in strips:
                parts = [take_block(side, strip) for side in blocks]
                gradient = (take(slopes, strip), take_block(out, strip)) if slopes and out else ()
                self.sweep(parts, take(rows, strip), take(stats, strip), measure, *gradient)
        elif divergence is not None and len(blocks) == 2:
            self.backend.compare(block, blocks[1], divergence, rows, stats, measure, slopes, out)
        elif (measure := measure and not block.measured) or slopes is not None:
            return self.backend.sweep(block, rows, stats, measure, slopes, out)
        return None

    def thin(self, block: Block, rows: Rows, stats: Stats, out: Sparse) -> None:
        """Sample the logsumexp's gradient, which exponentials already are, but for a factor."""
        if not block.classes:
            return
        masses = block
        if block.form == "offsets":
            masses = block._replace(values=block.values.view(torch.bfloat16))
        if block.form != "exponentials":
            slopes = Stats(logsumexp=torch.ones_like(stats.shift))
            self.sweep([block], rows, stats, False, slopes, masses)
        for strip in self._strips(block):
            self.backend.thin(take_block(masses, strip), take(rows, strip), take(out, strip))

    def _strips(self, block: Block) -> list[slice]:
        count = (block.values if block.places is None else block.places).shape[0]
        rows = count
        if self.strip_entries:
            rows = self.job.options.strip_rows or self.strip_entries // block.classes
        return cut(count, max(rows, 1))
