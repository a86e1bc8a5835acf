"""Checksums of a matrix's rows, in one read. `backends/checksums.py` has the formula."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import checksums as formula
from tokenloss.backends.triton.launch import FUSING, remembering

_SPAN, _KEY_MASK = tl.constexpr(formula.SPAN), tl.constexpr(formula.KEY_MASK)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, formula.MIXERS)


def checksums(bits: Tensor, places: Tensor | None, out: Tensor, room: int | None) -> None:
    """See `Backend.checksums`. It needs no room."""
    rows, spans = out.shape
    lines, columns, warps = (2, 256, 1) if bits.stride(1) == 1 else (32, 64, 4)
    with torch.cuda.device_of(bits):
        _checksums[(-(-rows // lines) * spans,)](
            bits,
            *bits.stride(),
            places,
            out,
            rows,
            bits.shape[1],
            LINES=lines,
            COLUMNS=columns,
            num_warps=warps,
            **FUSING,
        )


@remembering
@triton.jit(do_not_specialize=["rows"])
def _checksums(
    bits,
    row_stride,
    column_stride,
    places,
    out,
    rows,
    width,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    spans = tl.cdiv(width, _SPAN)
    line = (tl.program_id(0) // spans).to(tl.int64) * LINES + tl.arange(0, LINES)
    span = tl.program_id(0) % spans
    row = line if places is None else tl.load(places + line, line < rows, 0)
    first = span.to(tl.int64) * _SPAN
    starts = bits + row[:, None] * row_stride + first * column_stride
    count = tl.minimum(width - first, _SPAN).to(tl.int32)
    sums = tl.zeros((LINES, COLUMNS), tl.int64)
    for start in range(0, count, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (line[:, None] < rows) & (column < count)
        words = tl.load(starts + column.to(tl.int64) * column_stride, inside, 0).to(tl.int64)
        if bits.dtype.element_ty == tl.int64:
            words ^= words >> 32 & 0xFFFFFFFF
        keys = (column + 1) * _FIRST_MIXER & _KEY_MASK
        keys = (keys ^ keys >> 15) * _SECOND_MIXER & _KEY_MASK
        keys = 2 * (keys ^ keys >> 15) + 1
        sums += words * keys.to(tl.int64)
    tl.store(out + line * spans + span, tl.sum(sums, 1), line < rows)
