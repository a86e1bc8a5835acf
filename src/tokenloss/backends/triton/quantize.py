"""Turns a matrix into int8 in one read. `engine/int8.py` has the recipe."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import protocol
from tokenloss.backends.int8 import empty_rows
from tokenloss.backends.protocol import Int8Basis, Int8Rows
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import dot, narrow

ROTATED = tl.constexpr(protocol.ROTATED)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Added to a small number, it leaves an int in the low bits.

_STEP, _LONG_STEP = 4096, 8192  # entries; longer steps would not fit every card's shared memory
_MOST_STEPS = 32  # for one program, which reads the basis only once
_ENOUGH_PROGRAMS = 512


def quantize(matrix: Tensor, basis: Int8Basis) -> Int8Rows:
    """See `Backend.quantize`."""
    (height, width), out = matrix.shape, empty_rows(matrix)
    columns = max(1 << (width - 1).bit_length(), protocol.ROTATED)
    entries = max(_STEP if columns < _STEP else _LONG_STEP, columns)
    rows = entries // columns
    share = rows * min(height // (rows * _ENOUGH_PROGRAMS) + 1, _MOST_STEPS)
    _quantize[(-(-height // share),)](
        matrix,
        matrix.stride(0),
        basis,
        out,
        height,
        share,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        STAGES=3 if entries <= _LONG_STEP else 1,
        num_warps=4 if columns <= _STEP else 8,  # 16 warps gave wrong results on Triton 3.6.
        **FUSING,
    )
    return out


@remembering
@triton.jit(do_not_specialize=["height", "share"])
def _quantize(
    matrix,
    stride,
    basis,
    out,
    height,
    share,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    PADDED: tl.constexpr = (WIDTH + ROTATED - 1) // ROTATED * ROTATED
    # Without this hint a thread takes 16 columns, to suit the int8 store, and its loads get slower.
    columns = tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]
    inside, hadamard = columns < WIDTH, _hadamard()
    centre = tl.load(basis.centre + columns, inside, 0.0)
    factors = tl.load(basis.factors + columns, inside, 0.0)
    other_centre = tl.load(basis.other_centre + columns, inside, 0.0)
    half_product = 0.5 * tl.sum(centre * other_centre)

    first = tl.program_id(0) * share
    for top in tl.range(first, tl.minimum(first + share, height), ROWS, num_stages=STAGES):
        rows = (top + tl.arange(0, ROWS)).to(tl.int64)
        exists = rows < height
        entries = tl.load(matrix + rows[:, None] * stride + columns, exists[:, None] & inside, 0.0)
        centred = entries.to(tl.float32) - centre
        tl.store(out.terms + rows, tl.sum(centred * other_centre, 1) + half_product, exists)
        # Rounding to bf16 adds about a hundredth to the variance of int8's own error.
        rotated = _rotate(narrow(centred * factors, tl.bfloat16), hadamard)
        step = tl.max(tl.abs(rotated), 1) / 127
        tl.store(out.scales + rows, step * ROTATED**-0.5, exists)
        rounded = rotated * tl.where(step > 0, 1 / step, 0.0)[:, None] + _ROUNDER
        integers = rounded.to(tl.int32, bitcast=True).to(tl.int8)
        at = out.integers + rows[:, None] * PADDED + columns
        tl.store(at, integers, exists[:, None] & (columns < PADDED))


@triton.jit
def _hadamard():
    """Entry (i, j) is -1 if `i & j` has an odd number of bits, and otherwise 1."""
    bits = tl.arange(0, ROTATED)[:, None] & tl.arange(0, ROTATED)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return narrow(tl.where((bits & 1) == 0, 1.0, -1.0), tl.bfloat16)


@triton.jit
def _rotate(rows, hadamard):
    GROUPS: tl.constexpr = rows.numel // ROTATED
    rotated = dot(rows.reshape(GROUPS, ROTATED), hadamard, tl.zeros((GROUPS, ROTATED), tl.float32))
    # The columns may be in any order, since both operands get the same one. In this order, the
    # columns that one thread holds are next to each other.
    return rotated.reshape(GROUPS, ROTATED // 8, 4, 2).permute(0, 2, 1, 3).reshape(rows.shape)
