"""Moves the rows of a matrix: scaled and cast into another, or exchanged where they lie."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import Remainder
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import narrow

_ENTRIES = tl.constexpr(4096)  # that a program moves at a time


def scale_rows(
    values: Tensor,
    out: Tensor,
    factor: Tensor | None = None,
    live: Tensor | None = None,
    plus: Remainder | None = None,
    sources: Tensor | None = None,
    places: Tensor | None = None,
    *,
    cores: int,
) -> None:
    """`out` is contiguous. In place, a lone factor of 1 is seen on the device and costs nothing."""
    rows, width = (out if places is None else places).shape[0], out.shape[1]
    if not (rows and width):
        return
    columns = min(1 << (width - 1).bit_length(), 1024)
    lines, is_lone = _ENTRIES.value // columns, factor is not None and not factor.dim()
    _scale[(min(-(-rows // lines) * -(-width // columns), 16 * cores),)](
        values,
        *values.stride(),
        out,
        factor,
        live,
        plus,
        *((plus.table.shape[0], plus.table.stride(0)) if plus else (None, None)),
        sources,
        places,
        rows,
        width,
        PLUS=plus is not None,
        LONE=is_lone,
        MAY_SKIP=is_lone and live is None and out.data_ptr() == values.data_ptr(),
        LINES=lines,
        COLUMNS=columns,
        **FUSING,
    )


def swap_rows(matrix: Tensor, order: Tensor, count: Tensor) -> None:
    """See `Backend.swap_rows`."""
    rows, width = matrix.shape
    if rows > 1:
        grid = rows // 2, min(-(-width // _ENTRIES.value), 4)
        _swap[grid](matrix, matrix.stride(0), rows, width, order, count, **FUSING)


@remembering
@triton.jit(do_not_specialize=["rows"])
def _scale(
    values,
    row_stride,
    column_stride,
    out,
    factors,
    live,
    plus,
    classes,
    table_stride,
    sources,
    places,
    rows,
    width,
    PLUS: tl.constexpr,
    LONE: tl.constexpr,
    MAY_SKIP: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    across = tl.cdiv(width, COLUMNS)
    tiles = tl.cdiv(rows, LINES) * across
    if MAY_SKIP:
        tiles = tl.where(tl.load(factors) == 1, 0, tiles)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row = (tile // across * LINES + tl.arange(0, LINES)[:, None]).to(tl.int64)
        column = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        is_read = row < rows
        if live is not None:
            is_read &= tl.load(live + row, row < rows, False)
        source = row if sources is None else tl.load(sources + row, is_read, 0)
        at = values + source * row_stride + column.to(tl.int64) * column_stride
        scaled = tl.load(at, is_read & (column < width), 0.0).to(tl.float32)
        if LONE:
            scaled = tl.where(is_read, scaled * tl.load(factors), 0.0)
        elif factors is not None:
            scaled *= tl.load(factors + row, is_read, 0.0)
        if PLUS:
            place = tl.load(plus.target + row, is_read, -1) - plus.vocab_start
            here = (place >= 0) & (place < classes) & (column < width)
            addend = tl.load(plus.table + place * table_stride + column, here, 0.0).to(tl.float32)
            scaled += tl.load(plus.amount + row, is_read, 0.0) * addend
        inside = (row < rows) & (column < width)
        if places is not None:
            row = tl.load(places + row, row < rows, 0)
        tl.store(out + row * width + column, narrow(scaled, out.dtype.element_ty), inside)


@remembering
@triton.jit(do_not_specialize=["rows"])
def _swap(matrix, stride, rows, width, order, chosen):
    """Pairs the last of the chosen rows with the first of the others, if it is not in front yet."""
    pair, count = tl.program_id(0), tl.load(chosen)
    late = tl.load(order + count - 1 - pair, (pair < count) & (count + pair < rows), -1)
    if late >= count:
        ours, theirs = matrix + late * stride, matrix + tl.load(order + count + pair) * stride
        for start in range(tl.program_id(1) * _ENTRIES, width, tl.num_programs(1) * _ENTRIES):
            at = start + tl.arange(0, _ENTRIES)
            first, second = tl.load(ours + at, at < width), tl.load(theirs + at, at < width)
            tl.store(ours + at, second, at < width)
            tl.store(theirs + at, first, at < width)
