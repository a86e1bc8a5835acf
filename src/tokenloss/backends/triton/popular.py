"""The dense part of a sparse gradient: its columns for the classes with the most entries.

A gather is bound by the cache, and a few thousand classes hold most of a trained model's entries.
The targets' entries stay out of the dense part, and in fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.matmul import multiply
from tokenloss.backends.protocol import LogitsSource
from tokenloss.backends.triton.entries import SLOTS, Lists, append, empty_lists
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import narrow
from tokenloss.backends.triton.transpose import LEVELS, SPAN, Census

# The dense part costs the host six launches. It saves more than that if the gathers are large, or
# if there are many tokens, since one program sums a class's whole list.
LEAST_PRODUCTS, LEAST_TOKENS = 2**28, 2048

_STEP = tl.constexpr(1024)


def popular_count(head: LogitsSource, classes: int, tokens: int, count: int) -> int:
    """How many classes go into the dense part.

    A class is faster there if more than 1% of the tokens list it. The dense part needs bf16,
    because an fp32 matmul is slow and fp16 would underflow.
    """
    pays = tokens >= LEAST_TOKENS or tokens * count * head.inputs.shape[-1] >= LEAST_PRODUCTS
    return min(8 * count, classes // 16) // 16 * 16 if pays and head.dtype == torch.bfloat16 else 0


class DensePart:
    """Takes the entries of up to `size` classes out of the lists. `of_class` changes in place.

    Attributes:
        rest: what is left of `of_token`.
        places: each class's column of the dense matrix, or -1.
    """

    def __init__(self, of_token: Lists, of_class: Lists, census: Census, size: int) -> None:
        like, classes = of_token.keys, census.levels.shape[0]
        tokens, entries = of_token.bounds.shape[0], like.shape[0]
        self.places, self._classes = like.new_empty(classes), like.new_empty(size)
        _choose[(census.tallies.shape[0],)](
            census, self.places, self._classes, of_class.bounds, classes, size, **FUSING
        )
        self.rest, self._tokens = empty_lists(like, tokens, entries), like.new_empty(tokens)
        self._matrix = like.new_empty(tokens, size, dtype=torch.bfloat16)
        _split[(tokens,)](
            of_token,
            self.places,
            self._matrix,
            self._tokens,
            self.rest,
            size,
            num_warps=1,
            **FUSING,
        )

    def by_token(self, table: Tensor) -> Tensor:
        return _product(self._matrix, _rows(table, self._classes))

    def by_class(self, table: Tensor, is_blanked: bool) -> Tensor:
        """Zeroes the rows of tokens with no entries, since a NaN there would reach every class."""
        return _product(self._matrix.T, table if is_blanked else _rows(table, self._tokens))


def _product(left: Tensor, right: Tensor) -> Tensor:
    product = left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)
    multiply(left, right, product, add=False, square=256)
    return product


def _rows(table: Tensor, names: Tensor) -> Tensor:
    """`table[names]` in bf16, with zeros for a name of -1."""
    rows, width = names.shape[0], table.shape[1]
    out = table.new_empty(rows, width, dtype=torch.bfloat16)
    _take[(rows, -(-width // _STEP.value))](table, *table.stride(), names, out, width, **FUSING)
    return out


@remembering
@triton.jit
def _choose(census, places, chosen, bounds, classes, size):
    """Give the places to the classes of the highest levels. Of equals, the lowest class wins.

    Each program adds up all the tallies, so that none waits for another.
    """
    program, spans, level = tl.program_id(0), tl.cdiv(classes, SPAN), tl.arange(0, LEVELS)
    total, earlier = tl.zeros((LEVELS,), tl.int32), tl.zeros((LEVELS,), tl.int32)
    for start in range(0, spans, 64):
        span = start + tl.arange(0, 64)[:, None]
        tallies = tl.load(census.tallies + span * LEVELS + level[None, :], span < spans, 0)
        total += tl.sum(tallies, 0)
        earlier += tl.sum(tl.where(span < program, tallies, 0), 0)
    # The classes above this level all fit, and those at it share the places that are left.
    cut = tl.sum((classes - tl.cumsum(total, 0) > size).to(tl.int32))
    next_above = tl.sum(tl.where(level > cut, earlier, 0))
    next_at = tl.sum(tl.where(level > cut, total, tl.where(level == cut, earlier, 0)))

    names = program * SPAN + tl.arange(0, SPAN)
    levels = tl.load(census.levels + names, names < classes, -1)
    above = next_above + tl.cumsum((levels > cut).to(tl.int32), 0)
    at = next_at + tl.cumsum((levels == cut).to(tl.int32), 0)
    place = tl.where(levels > cut, above, at) - 1
    fits = (levels >= cut) & (place < size)
    is_chosen = fits & (levels > 0)  # A class without entries leaves its place empty.
    tl.store(chosen + place, tl.where(is_chosen, names, -1), fits)
    tl.store(places + names, tl.where(is_chosen, place, -1), names < classes)
    tl.store(bounds + 2 * names, tl.load(census.targets + names, is_chosen), is_chosen)


@remembering
@triton.jit
def _split(lists, places, matrix, tokens, rest, size):
    """Move a token's popular entries into `matrix`, and the others into `rest`."""
    row = tl.program_id(0).to(tl.int64)
    matrix += row * size
    for start in range(0, size, _STEP):
        columns = start + tl.arange(0, _STEP)
        tl.store(matrix + columns, tl.zeros((_STEP,), tl.bfloat16), columns < size)
    tl.debug_barrier()

    first = tl.load(lists.bounds + 2 * row)
    length, end = (tl.load(lists.bounds + 2 * row + 1) - first).to(tl.int32), first
    for start in range(0, length, SLOTS):
        slots = start + tl.arange(0, SLOTS)
        keys = tl.load(lists.keys + first + slots, slots < length, 0)
        amounts = tl.load(lists.amounts + first + slots, slots < length, 0.0)
        place = tl.load(places + (keys >> 1), (slots < length) & ((keys & 1) == 0), -1)
        tl.store(matrix + place, narrow(amounts, tl.bfloat16), place >= 0)
        end = append(rest, end, keys, amounts, (slots < length) & (place < 0))
    tl.store(rest.bounds + 2 * row, first)
    tl.store(rest.bounds + 2 * row + 1, end)
    tl.store(tokens + row, tl.where(length > 0, row, -1))


@remembering
@triton.jit
def _take(table, row_stride, column_stride, names, out, width):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _STEP + tl.arange(0, _STEP)
    name, inside = tl.load(names + row).to(tl.int64), columns < width
    table += name * row_stride + columns.to(tl.int64) * column_stride
    values = tl.load(table, inside & (name >= 0), 0.0).to(tl.float32)
    tl.store(out + row * width + columns, narrow(values, tl.bfloat16), inside)
