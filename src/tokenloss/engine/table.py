"""The rows of a pass: which token each holds, and its small vectors."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.backends.protocol import Stats, TokenInputs, filled
from tokenloss.backends.rows import Positions, take
from tokenloss.engine.spec import Held, Shapes, mapped

_GRADIENTS = tuple(f"d_{name}" for name in Stats._fields)


class Table(NamedTuple):
    """One entry for each row. Any rows past the last token are padding, and are masked."""

    token_inputs: TokenInputs
    stats: Stats
    stat_grads: Stats
    positions: Positions  # each row's token: a run of them, or their indices
    z_weight: Tensor | None = None  # multiplies the square of the logsumexp

    @property
    def rows(self) -> int:
        return self.stats.row_offset.shape[0]  # type: ignore[union-attr]

    def part(self, start: int, stop: int) -> "Table":
        """Views of a run of rows."""
        if not start and stop >= self.rows:
            return self
        return self.take(slice(start, stop))

    def take(self, rows: Positions) -> "Table":
        positions = self.positions
        if not isinstance(positions, slice):
            positions = positions[rows]
        elif isinstance(rows, slice):
            tokens = range(positions.start, positions.stop)[rows]
            positions = slice(tokens.start, tokens.stop)
        else:
            positions = rows + positions.start
        parts = take(self.token_inputs, rows), take(self.stats, rows), take(self.stat_grads, rows)
        return Table(*parts, positions, None if self.z_weight is None else self.z_weight[rows])

    def by_token(self, names: Sequence[str], tokens: int) -> dict[str, Tensor]:
        """New tensors that hold these statistics, in the order of the tokens."""
        found = {}
        for name in names:
            column = getattr(self.stats, name)
            column = column if column.shape[0] == tokens else column[:tokens]
            if isinstance(self.positions, slice):
                found[name] = column.clone()
            else:
                found[name] = torch.empty_like(column).index_copy_(0, self.positions, column)
        return found

    def with_gradients(self, stat_grads: Stats) -> "Table":
        """Takes them in the order of the tokens. A row whose gradients are all 0 is masked."""
        live, positions = filled(self.token_inputs.live), self.positions

        def by_row(column: Tensor) -> Tensor:
            column = column if isinstance(positions, slice) else column[positions]
            padding = live.shape[0] - column.shape[0]
            return F.pad(column, (0, padding)) if padding else column.contiguous()

        stat_grads = mapped(stat_grads, by_row)
        token_inputs = TokenInputs(has_gradient(live, stat_grads), *self.token_inputs[1:])
        return Table(token_inputs, self.stats, stat_grads, positions)


class Columns:
    """Where the columns of a table lie. The vectors of floats share one allocation.

    Args:
        names: those of the fields. A statistic's gradient has `d_` before its name.
        weights: the columns that get a reduction's weights over its divisor.
        ids: the further axis of those columns that have one entry for each id.
    """

    def __init__(
        self, names: Sequence[str], weights: Sequence[str], ids: Sequence[int], number: torch.dtype
    ) -> None:
        kinds: Shapes = {"live": ((), torch.bool), "ids": (tuple(ids), torch.int64)}
        kinds |= dict.fromkeys(("target", "argmax"), ((), torch.int64))
        kinds |= dict.fromkeys(("id_logprobs", "d_id_logprobs"), (tuple(ids), number))
        names = [*dict.fromkeys([*names, *weights])]
        self.vectors, self.number = [name for name in names if name not in kinds], number
        self.others = {name: kinds[name] for name in names if name in kinds}
        # A missing column is found past the last one, where `table` puts a None.
        places = {name: place for place, name in enumerate([*self.vectors, *self.others])}
        groups = TokenInputs._fields, Stats._fields, _GRADIENTS, ("z_weight", *weights, "")
        self._pickers = [itemgetter(*(places.get(name, -1) for name in x)) for x in groups]

    def shapes(self, room: int, reorders: bool) -> Shapes:
        # With an integer's dtype, hooks that compress saved activations leave the floats alone.
        bits = torch.int64 if self.number == torch.float64 else torch.int32
        shapes: Shapes = {"numbers": ((len(self.vectors), room), bits), "count": ((), torch.int32)}
        for name, (axes, dtype) in self.others.items():
            shapes[name] = (room, *axes), dtype
        return shapes | {"order": ((room,), torch.int64)} if reorders else shapes

    def table(self, held: Held, rows: int, tokens: int) -> tuple[Table, tuple[Tensor, ...]]:
        """Views of the first `rows` of the held columns, and the weights among them."""
        numbers, order = held["numbers"].view(self.number), held.get("order")
        others = [*map(held.__getitem__, self.others)]
        if rows < numbers.shape[1]:
            numbers, others = numbers[:, :rows], [column[:rows] for column in others]
        columns, (inputs, stats, grads, weights) = (*numbers.unbind(), *others, None), self._pickers
        parts = TokenInputs(*inputs(columns)), Stats(*stats(columns)), Stats(*grads(columns))
        z_weight, *divided, _ = weights(columns)
        positions = slice(0, tokens) if order is None else order[:tokens]
        return Table(*parts, positions, z_weight), tuple(divided)


def room_for(tokens: int) -> int:
    """The length of a table's columns: room for any padding, and a stride that aligns them."""
    return (tokens + 63) // 64 * 64


def has_gradient(live: Tensor, stat_grads: Stats) -> Tensor:
    """Which live rows have any gradient but 0."""
    first, *others = [x if x.dim() == 1 else x.any(1) for x in stat_grads if x is not None]
    for column in others:
        first = first.logical_or(column)
    return live.logical_and(first)


class Count:
    """A number on its way from the device. Reading it does not wait for work queued after it."""

    def __init__(self, number: Tensor) -> None:
        self.on_device, self._copy = number, number.to("cpu", non_blocking=True)
        self._arrival = (
            torch.cuda.current_stream(number.device).record_event() if number.is_cuda else None
        )

    def read(self) -> int:
        if self._arrival is not None:
            self._arrival.synchronize()
        return int(self._copy)
