"""Elementary functions for the kernels, which run on every target and in the interpreter."""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
ON_NVIDIA = tl.constexpr(torch.version.hip is None and not INTERPRETED)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
HIGHEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def exp(x):
    # exp2 flushes denormals, and so is one instruction where tl.exp is four.
    return tl.exp2(x * LOG2E)


@triton.jit
def expm1(x):
    series = 1 + x / 5 * (1 + x / 6 * (1 + x / 7 * (1 + x / 8)))
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * series)))
    return tl.where(tl.abs(x) < 0.5, series, exp(x) - 1)


@triton.jit
def log1p(x):
    # The quotient undoes the rounding of 1 + x (Kahan's trick).
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def coarse_tanh(x, gain):
    """`tanh(x * gain)` within 1e-6, in few instructions. The hardware's is as coarse as bf16."""
    root = tl.rsqrt(tl.exp2(x * (gain * (2 * LOG2E))) + 1)
    return tl.fma(root * root, -2.0, 1.0)


@triton.jit
def tanh(x, cap=1.0):
    """`cap * tanh(x)` within 2e-7 relative. Near 0 it is a Padé approximant."""
    square = x * x
    near = square < 0.5
    sign = tl.where(x < 0, -1.0, 1.0)
    above = tl.where(near, x * (945 + square * (105 + square)), -2 * sign)
    below = tl.where(near, 945 + square * (420 + square * 15), exp(2 * tl.abs(x)) + 1)
    # `chain` finds the slope from the distance to the cap, so a result near it is rounded once.
    return above / below * cap + tl.where(near, 0.0, sign * cap)


@triton.jit
def finite_gap(gap):
    """A log-ratio made safe to multiply by its exponential, which is 0 from here on."""
    return tl.maximum(gap, -200.0)


@triton.jit
def as_offset(top):
    """An offset below inf. A logit of inf then makes its row's sum inf, and not NaN."""
    return tl.minimum(top, HIGHEST)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """fp32 rounded to the nearest `dtype`. The interpreter would truncate to bf16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), bits) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(left, right, total):
    """`total + left @ right`. The interpreter's bf16 product is wrong."""
    if INTERPRETED and total.dtype == tl.float32:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, out_dtype=total.dtype)


@triton.jit
def number_of(tensor, number):
    """A value that `launch.split_numbers` has split."""
    if tensor is not None:
        return tl.load(tensor).to(tl.float32)
    return number
