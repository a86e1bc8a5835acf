"""Makes rows agree to the last bit with the single entries that were read from them.

A gathered logit and a whole row are computed in different ways, so they may differ by a rounding.
That matters to code such as `z > z.gather(-1, target)` or `z < z.topk(k).values[..., -1:]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloss.lazy.positions import Positions

_ENTRIES_PER_TOKEN = 64  # Beyond that, the oldest reads are forgotten.


class Pins:
    """The entries of one matrix that the caller has been given."""

    def __init__(self) -> None:
        self._reads: list[tuple[Positions, Tensor, Tensor]] = []
        self._entries = 0
        self._origin: tuple[Pins, Callable[[Tensor, float], Tensor], float] | None = None

    def __bool__(self) -> bool:
        return bool(self._reads) or self._origin is not None

    def follow(self, other: "Pins", function: Callable[..., Tensor], number: float) -> None:
        """This matrix is `function(other's, number)`, and the caller may do the same to entries."""
        if other and not self and other is not self:
            self._origin = other, function, number

    def add(self, positions: Positions, ids: Tensor, values: Tensor, tokens: int) -> None:
        """`ids` and `values` are `[rows, K]`, and must never change. `tokens` sets the limit."""
        self._reads.append((positions, ids, values))
        self._entries += ids.numel()
        while self._entries > _ENTRIES_PER_TOKEN * tokens + ids.numel():
            self._entries -= self._reads.pop(0)[1].numel()

    def table(self, positions: Positions, classes: int) -> tuple[Tensor, Tensor]:
        """`[rows, K]` ids, with -1 for padding, and their latest values."""
        reads = self._all_reads()
        device = reads[0][1].device
        wanted, places = positions.tensor(device).unique(return_inverse=True)
        rows = torch.cat([x.tensor(device).repeat_interleave(y.shape[1]) for x, y, _ in reads])
        ids = torch.cat([ids.flatten() for _, ids, _ in reads])
        values = torch.cat([values.flatten() for _, _, values in reads])
        is_wanted = torch.isin(rows, wanted) & (ids < classes)
        rows, ids, values = (x[is_wanted] for x in (rows, ids, values))
        ids, table = latest_by_row(
            torch.searchsorted(wanted, rows), ids, values, len(wanted), classes
        )
        return ids[places], table[places]

    def _all_reads(self) -> list[tuple[Positions, Tensor, Tensor]]:
        chain = [self]
        while chain[-1]._origin is not None:
            chain.append(chain[-1]._origin[0])
        reads: list = []
        for pins in reversed(chain):
            if pins._origin is not None:
                _, function, number = pins._origin
                reads = [(x, ids, function(values, number)) for x, ids, values in reads]
            reads += pins._reads
        return reads


def pinned(rows: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """`rows` with the values of a table, and with their own gradient."""
    spare = torch.nn.functional.pad(rows, (0, 1))
    ids = ids.where(ids >= 0, rows.shape[1])
    old = spare.gather(1, ids)
    zero = (old - old.detach()).where(old.isfinite(), 0)
    return spare.scatter(1, ids, values + zero)[:, :-1]


def latest_by_row(
    rows: Tensor, ids: Tensor, values: Tensor, count: int, classes: int
) -> tuple[Tensor, Tensor]:
    """Single entries as `[count, K]` tables. Of several values for one entry, the last counts."""
    keys, inverse = (rows * classes + ids).unique(return_inverse=True)
    order = torch.arange(len(inverse), device=keys.device)
    last = torch.zeros_like(keys).scatter_reduce_(0, inverse, order, "amax")
    return tabulate(keys // classes, keys % classes, values[last], count)


def tabulate(rows: Tensor, ids: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Entries that are sorted by row, as `[count, K]` ids and values. Padding has the id -1."""
    slots = slots_of(rows)
    shape = count, int(slots.max()) + 1 if len(slots) else 1
    places = rows, slots
    return ids.new_full(shape, -1).index_put_(places, ids), values.new_zeros(shape).index_put(
        places, values
    )


def slots_of(rows: Tensor) -> Tensor:
    """For sorted row numbers: how many earlier entries have the same one."""
    return torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
