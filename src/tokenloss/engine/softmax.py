"""From a chunk's blocks to its statistics, and back to the logits' gradient.

A backend does this for one softmax of one rank's classes. Here, a second softmax of the same block
is added, and a split vocabulary is merged.
"""

from typing import NamedTuple

from tokenloss import parallel
from tokenloss.backends.protocol import Backend, Block, Divergence, HardTerm, Shard, Stats
from tokenloss.engine.table import Table


class Softmax(NamedTuple):
    """The softmax of one block, or the divergence between two."""

    backend: Backend
    divergence: Divergence | None
    shard: Shard | None

    def measure(self, table: Table, blocks: list[Block]) -> None:
        """Fill the table's statistics, for the whole vocabulary."""
        token_inputs, stats = table.token_inputs, table.stats
        if token_inputs.soft_temperature is not None:
            for part in _split(table, blocks):
                self.measure(*part)
        elif self.shard is None:
            self._run(table, blocks, measure=True)
        else:
            if not blocks[0].classes:
                parallel.fill_massless(stats)
            for block, known in zip(blocks, (stats, stats.of_teacher()), strict=False):
                if known.row_offset is not None:  # soft targets have none
                    self._run(table._replace(stats=known), [block], measure=True)
                    parallel.merge(known, token_inputs, self.shard, block.format == "exponentials")
            if len(blocks) == 2:
                self._run(table, [x._replace(measured=True) for x in blocks], measure=True)
                parallel.merge_divergence(stats, self.shard)

    def gradient(self, table: Table, blocks: list[Block], out: Block, measure: bool) -> None:
        """Write the logits' gradient to `out`. With `measure`, fill the statistics on the way."""
        if table.token_inputs.soft_temperature is None:
            self._run(table, blocks, measure, out)
            return
        # One kernel writes the sum of both softmaxes' gradients.
        (soft, _), (hard, again) = _split(table, blocks)
        has_soft, has_hard = (any(x is not None for x in y.stat_grads) for y in (soft, hard))
        self._run(hard, again, measure)
        if has_soft:
            term = HardTerm(again[0], hard.token_inputs, hard.stats, hard.stat_grads)
            self._run(soft, blocks, measure, out, term if has_hard else None)
        else:
            self._run(soft, blocks, measure)
            self._run(hard, again, False, out)

    def _run(
        self,
        table: Table,
        blocks: list[Block],
        measure: bool,
        out: Block | None = None,
        hard: HardTerm | None = None,
    ) -> None:
        token_inputs, stats, block = table.token_inputs, table.stats, blocks[0]
        stat_grads: Stats | None = None if out is None else table.stat_grads
        measure = measure and (len(blocks) == 2 or not block.measured)
        if not block.classes or not (measure or out):
            return
        arguments = token_inputs, stats, measure, stat_grads, out, hard
        if self.divergence is not None and len(blocks) == 2:
            self.backend.divergence(block, blocks[1], self.divergence, *arguments)
        else:
            self.backend.softmax(block, *arguments)


def _split(table: Table, blocks: list[Block]) -> list[tuple[Table, list[Block]]]:
    """The soft and the hard softmax. A fused matmul has stored and measured the soft one."""
    token_inputs, stats, stat_grads, positions, _ = table
    again = blocks[0]._replace(measured=False, stored_temperature=token_inputs.soft_temperature)
    return [
        (Table(token_inputs.soft(), stats.soft(), stat_grads.soft(), positions), blocks),
        (Table(token_inputs.hard(), stats.hard(), stat_grads.hard(), positions), [again]),
    ]
