"""Views of some rows: of a tensor, of a table and of a block. Nothing here copies a logit."""

import itertools
import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, Sparse, Stats, TokenInputs

Positions = slice | Tensor
"""Some rows: a run of them, or their indices."""

PerToken = TypeVar("PerToken", TokenInputs, Stats, Sparse)


class TokenRows(NamedTuple):
    """A tensor `[..., width]` as a matrix, with each token's row when they are not in order."""

    matrix: Tensor
    places: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor) -> "TokenRows":
        """Never a copy, whatever the strides."""
        if tensor.dim() == 2:
            return cls(tensor, None)
        *sizes, width = tensor.shape
        if tensor.is_contiguous():
            return cls(tensor.view(math.prod(sizes), width), None)
        axes = [axis for axis in zip(sizes, tensor.stride(), strict=False) if axis[0] != 1]
        if all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
            return cls(tensor.view(math.prod(sizes), width), None)
        # Every token starts at a multiple of the strides' common divisor.
        step = math.gcd(*(stride for _, stride in axes))
        index = torch.zeros((), dtype=torch.int64, device=tensor.device)
        for size, stride in axes:
            index = index[..., None] + torch.arange(size, device=tensor.device) * (stride // step)
        last = sum((size - 1) * stride for size, stride in axes) // step
        return cls(tensor.as_strided((last + 1, width), (step, tensor.stride(-1))), index.flatten())

    def part(self, rows: Positions) -> "TokenRows":
        if self.places is not None:
            return TokenRows(self.matrix, self.places[rows])
        if not isinstance(rows, slice):
            return TokenRows(self.matrix, rows)
        is_all = not rows.start and rows.stop >= self.matrix.shape[0]
        return self if is_all else TokenRows(self.matrix[rows], None)


def cut(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def take(table: PerToken, rows: Positions) -> PerToken:
    return type(table)(*[None if column is None else column[rows] for column in table])


def take_block(block: Block, rows: slice) -> Block:
    values, places = TokenRows(block.values, block.places).part(rows)
    tops, temperature = (
        x if x is None else x[rows] for x in (block.tops, block.stored_temperature)
    )
    return block._replace(values=values, places=places, tops=tops, stored_temperature=temperature)
