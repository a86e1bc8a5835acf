"""Products with a sparse gradient: a gather for each list, plus the popular classes' dense part."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import FormatName, LogitsSource, Outer, Sparse, Stats, TokenInputs
from tokenloss.backends.triton import entries
from tokenloss.backends.triton.entries import Lists
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import narrow
from tokenloss.backends.triton.popular import DensePart, popular_count
from tokenloss.backends.triton.transpose import empty_census, transpose

# Columns, warps, and rows in flight. The slice of the table that the columns span should be cached.
BY_TOKEN, BY_CLASS = (256, 1, 8), (1024, 4, 8)


class Products:
    """Every sum has a fixed order. With `is_blanked`, masked tokens' hidden states are 0."""

    def __init__(self, of_token: Lists, head: LogitsSource, is_blanked: bool) -> None:
        tokens, classes = of_token.bounds.shape[0], head.classes
        popular = popular_count(head, classes, tokens, of_token.keys.shape[0] // tokens - 1)
        census = empty_census(of_token.keys, classes) if popular else None
        self.of_class, self.is_blanked = transpose(of_token, classes, census), is_blanked
        self.dense = None if census is None else DensePart(of_token, self.of_class, census, popular)
        self.of_token = of_token if self.dense is None else self.dense.rest

    def by_token(self, table: Tensor, out: Tensor, outer: Outer | None) -> None:
        dense = None if self.dense is None else self.dense.by_token(table)
        _launch(self.of_token, table, dense, None, outer, out, False, *BY_TOKEN)

    def by_class(self, table: Tensor, out: Tensor, outer: Outer | None, add: bool = False) -> None:
        dense = places = None
        if self.dense is not None:
            dense, places = self.dense.by_class(table, self.is_blanked), self.dense.places
        _launch(self.of_class, table, dense, places, outer, out, add, *BY_CLASS)


def sampled_products(
    samples: Sparse,
    format: FormatName,
    head: LogitsSource,
    token_inputs: TokenInputs,
    stats: Stats,
    stat_grads: Stats,
) -> Products:
    lists = entries.of_samples(samples, format, head, token_inputs, stats, stat_grads)
    return Products(lists, head, is_blanked=True)


def listed_products(ids: Tensor, grads: Tensor, head: LogitsSource) -> Products:
    return Products(entries.of_ids(ids, grads, head.classes), head, is_blanked=False)


def _launch(
    lists: Lists,
    table: Tensor,
    dense: Tensor | None,
    places: Tensor | None,
    outer: Outer | None,
    out: Tensor,
    add: bool,
    columns: int,
    warps: int,
    unroll: int,
) -> None:
    rows, width = out.shape
    columns = min(columns, triton.next_power_of_2(width))
    _gather[(rows, -(-width // columns))](
        *lists,
        table,
        *table.stride(),
        dense,
        places,
        *(outer or (None, None)),
        out,
        width,
        ADD=add,
        COLUMNS=columns,
        UNROLL=unroll,
        num_warps=min(warps, max(columns // 256, 1)),
        **FUSING,
    )


@remembering
@triton.jit
def _gather(
    keys,
    amounts,
    bounds,
    table,
    row_stride,
    column_stride,
    dense,
    places,
    outer_rows,
    outer_columns,
    out,
    width,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """A row of `out` is the sum, over its list, of an amount times the named row of `table`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, total = columns < width, tl.zeros((COLUMNS,), tl.float32)
    first = tl.load(bounds + 2 * row)
    length = (tl.load(bounds + 2 * row + 1) - first).to(tl.int32)
    keys, amounts = keys + first, amounts + first
    table += columns.to(tl.int64) * column_stride
    for start in range(0, length, UNROLL):
        for step in tl.static_range(UNROLL):
            listed = start + step < length
            name = (tl.load(keys + start + step, listed, 0) >> 1).to(tl.int64)
            values = tl.load(table + name * row_stride, inside & listed, 0.0).to(tl.float32)
            total += tl.load(amounts + start + step, listed, 0.0) * values
    if dense is not None:
        place = row if places is None else tl.load(places + row).to(tl.int64)
        total += tl.load(dense + place * width + columns, inside & (place >= 0), 0.0)
    if outer_rows is not None:
        total += tl.load(outer_rows + row) * tl.load(outer_columns + columns, inside, 0.0)
    if ADD:
        total += tl.load(out + row * width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, narrow(total, out.dtype.element_ty), inside)
