"""Turns a matrix into int8 in one read. `engine/int8.py` has the recipe."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import protocol
from tokenloss.backends.int8 import bases as bases
from tokenloss.backends.int8 import empty_rows
from tokenloss.backends.protocol import Int8Basis, Int8Rows
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import dot, narrow

ROTATED = tl.constexpr(protocol.ROTATED)
_ROWS = tl.constexpr(16)  # for each program, which then reads the basis only once


def quantize(matrix: Tensor, basis: Int8Basis) -> Int8Rows:
    """See `Backend.quantize`."""
    (rows, width), out = matrix.shape, empty_rows(matrix)
    groups = max(triton.next_power_of_2(-(-width // protocol.ROTATED)), 16)
    _quantize[(-(-rows // _ROWS.value),)](
        matrix,
        matrix.stride(0),
        basis,
        out,
        rows,
        WIDTH=width,
        GROUPS=groups,
        num_warps=min(max(groups // 8, 2), 16),
        **FUSING,
    )
    return out


@triton.jit
def _hadamard():
    """Entry (i, j) is -1 if `i & j` has an odd number of bits, and otherwise 1."""
    bits = tl.arange(0, ROTATED)[:, None] & tl.arange(0, ROTATED)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return narrow(tl.where((bits & 1) == 0, 1.0, -1.0), tl.bfloat16)


@remembering
@triton.jit(do_not_specialize=["rows"])
def _quantize(matrix, stride, basis, out, rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr):
    PADDED: tl.constexpr = (WIDTH + ROTATED - 1) // ROTATED * ROTATED
    columns = tl.arange(0, GROUPS)[:, None] * ROTATED + tl.arange(0, ROTATED)[None, :]
    inside, hadamard = columns < WIDTH, _hadamard()
    centre = tl.load(basis.centre + columns, inside, 0.0)
    factors = tl.load(basis.factors + columns, inside, 0.0)
    other_centre = tl.load(basis.other_centre + columns, inside, 0.0)
    half_product = 0.5 * tl.sum(centre * other_centre)

    first = tl.program_id(0) * _ROWS
    for index in range(first, tl.minimum(first + _ROWS, rows)):
        row = tl.cast(index, tl.int64)
        centred = tl.load(matrix + row * stride + columns, inside, 0.0).to(tl.float32) - centre
        tl.store(out.terms + row, tl.sum(centred * other_centre) + half_product)
        # Rounding to bf16 adds about a hundredth to the variance of int8's own error.
        balanced = narrow(centred * factors, tl.bfloat16)
        rotated = dot(balanced, hadamard, tl.zeros((GROUPS, ROTATED), tl.float32))
        step = tl.max(tl.abs(rotated)) / 127
        tl.store(out.scales + row, step * ROTATED**-0.5)
        values = tl.floor(rotated * tl.where(step > 0, 1 / step, 0.0) + 0.5)
        tl.store(out.integers + row * PADDED + columns, values.to(tl.int8), columns < PADDED)
