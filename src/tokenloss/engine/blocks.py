"""Views of tokens, of buffers and of blocks. Nothing here computes or copies a logit."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import (
    TILE,
    Block,
    FormatName,
    LogitsSource,
    Stats,
    TokenInputs,
    padded,
)

Positions = slice | Tensor
"""Some of a call's tokens: a run of them, or their flat indices."""


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, without the cost of a view if that is all of it."""
    return tensor[rows] if rows.start or rows.stop < tensor.shape[0] else tensor


def first_columns(matrix: Tensor, count: int) -> Tensor:
    """`matrix[:, :count]`, without the cost of a view if that is all of it."""
    return matrix[:, :count] if count < matrix.shape[1] else matrix


def columns_of(matrix: Tensor, classes: slice, vocab: int) -> Tensor:
    """The columns for `classes`. The last of them take the padding along."""
    if classes.stop < vocab:
        return matrix[:, classes]
    return matrix[:, classes.start :] if classes.start else matrix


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

    def part(self, positions: Positions) -> "TokenRows":
        if self.places is not None:
            return TokenRows(self.matrix, self.places[positions])
        if isinstance(positions, slice):
            return TokenRows(rows_of(self.matrix, positions), None)
        return TokenRows(self.matrix, positions)


class Buffer(NamedTuple):
    """Memory for a block."""

    format: FormatName
    values: Tensor
    tops: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values] if self.tops is None else [self.values, self.tops]

    def window(self, rows: slice, classes: slice) -> "Buffer":
        values = first_columns(rows_of(self.values, rows), padded(classes.stop))
        tops = None if self.tops is None else rows_of(self.tops, rows)
        if classes.start:
            values = values[:, classes.start :]
            tops = None if tops is None else tops[:, classes.start // TILE :]
        return Buffer(self.format, values, tops)

    def corner(self, rows: slice, classes: slice) -> "Buffer":
        """As much as `window` gives, from the start."""
        return self.window(slice(0, rows.stop - rows.start), slice(0, classes.stop - classes.start))


class Chunk(NamedTuple):
    """Some rows of a pass, and their logits for some classes."""

    source: LogitsSource  # the student's; a head's `inputs` and `u` hold these rows alone
    token_inputs: TokenInputs
    stats: Stats
    blocks: list[Block]  # the student's and, if there is one, the teacher's


def block_of(
    source: LogitsSource,
    format: FormatName,
    values: Tensor,
    classes: slice,
    places: Tensor | None = None,
    tops: Tensor | None = None,
    measured: bool = False,
    row_limit: Tensor | None = None,
) -> Block:
    """`values`, described as the source's `classes`."""
    return Block(
        format,
        values,
        classes.stop - classes.start,
        source.vocab,
        source.vocab_start + classes.start,
        places,
        tops,
        source.scale,
        source.softcap,
        None if source.bias is None else rows_of(source.bias, classes),
        None if source.class_weight is None else rows_of(source.class_weight, classes),
        measured,
        row_limit,
    )


def take_block(block: Block, rows: slice) -> Block:
    values, places = TokenRows(block.values, block.places).part(rows)
    tops = None if block.tops is None else block.tops[rows]
    return block._replace(values=values, places=places, tops=tops)
