"""Dot products of each token's hidden state with a few listed rows of the weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import narrow

# A program's listed rows, and the columns that it reads at a time. One warp spans the columns, so
# each thread has the same columns of every row and needs no barrier. Neither number depends on the
# shape of the ids, so a product has the same bits in any batch and in any list.
IDS, COLUMNS = 8, 256

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def dots(
    inputs: Tensor, weight: Tensor, rows: Tensor | None, ids: Tensor, dtype: torch.dtype, room: int
) -> Tensor:
    """See `Backend.dots`. The kernel needs no `room`."""
    (lists, count), (classes, width) = ids.shape, weight.shape
    out = inputs.new_empty(lists, count, dtype=torch.float32)
    if not out.numel() or not classes:
        return out.zero_()
    _dots[(lists * -(-count // IDS),)](
        inputs,
        *inputs.stride(),
        weight,
        *weight.stride(),
        None if rows is None else rows.contiguous(),
        ids.contiguous(),
        out,
        len(inputs),
        classes,
        count,
        width,
        DTYPE=_DTYPES[dtype],
        IDS=IDS,
        COLUMNS=min(COLUMNS, triton.next_power_of_2(width)),
        num_warps=1,
        **FUSING,
    )
    return out


@remembering
@triton.jit(do_not_specialize=["tokens", "count"])
def _dots(
    inputs,
    input_row_stride,
    input_column_stride,
    weight,
    weight_row_stride,
    weight_column_stride,
    rows,
    ids,
    out,
    tokens,
    classes,
    count,
    width,
    DTYPE: tl.constexpr,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # Neighbouring programs serve one token, and so find its hidden state in the cache.
    parts = tl.cdiv(count, IDS)
    line = (tl.program_id(0) // parts).to(tl.int64)
    slots = tl.program_id(0) % parts * IDS + tl.arange(0, IDS)
    row = line if rows is None else tl.load(rows + line).to(tl.int64)
    names = tl.load(ids + line * count + slots, slots < count, -1).to(tl.int64)
    listed = (names >= 0) & (names < classes) & (row >= 0) & (row < tokens)

    total = tl.zeros((IDS, COLUMNS), tl.float32)
    if tl.max(listed.to(tl.int32)) > 0:  # A masked token, or a run of padding, reads nothing.
        for start in range(0, width, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            inside, offsets = columns < width, columns.to(tl.int64)
            state = inputs + row * input_row_stride + offsets * input_column_stride
            table = weight + names[:, None] * weight_row_stride + offsets * weight_column_stride
            left = _rounded(tl.load(state, inside, 0.0), DTYPE)
            total += left * _rounded(tl.load(table, listed[:, None] & inside, 0.0), DTYPE)
    tl.store(out + line * count + slots, tl.where(listed, tl.sum(total, 1), 0.0), slots < count)


@triton.jit
def _rounded(values, DTYPE: tl.constexpr):
    """In fp32, with the digits that a matmul in `DTYPE` would see."""
    if values.dtype != DTYPE:
        values = narrow(values.to(tl.float32), DTYPE)
    return values.to(tl.float32)
