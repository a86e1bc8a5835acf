"""Estimates the centres and the balance of an int8 matmul. `engine/int8.py` has the recipe."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import int8
from tokenloss.backends.protocol import Int8Basis
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import INF

SAMPLED_ROWS = tl.constexpr(int8.SAMPLED_ROWS)
LEAST_VARIANCE = tl.constexpr(int8.LEAST_VARIANCE)
_ROWS, _COLUMNS = tl.constexpr(128), tl.constexpr(32)  # of a sample, at a time
_STEP = tl.constexpr(1024)


def bases(inputs: Tensor, live: Tensor | None, weight: Tensor) -> tuple[Int8Basis, Int8Basis]:
    """See `Backend.int8_bases`."""
    (tokens, width), classes = inputs.shape, weight.shape[0]
    vectors = inputs.new_empty(6, width, dtype=torch.float32).unbind()
    centres, variances, factors = vectors[:2], vectors[2:4], vectors[4:]
    skip = -(-classes // int8.SAMPLED_ROWS)
    _moments[(-(-width // _COLUMNS.value),)](
        inputs,
        inputs.stride(0),
        live,
        tokens,
        weight,
        weight.stride(0) * skip,
        -(-classes // skip),
        centres,
        variances,
        WIDTH=width,
        **FUSING,
    )
    _balance[(-(-width // _STEP.value),)](variances, factors, WIDTH=width, **FUSING)
    return (
        Int8Basis(centres[0], factors[0], centres[1]),
        Int8Basis(centres[1], factors[1], centres[0]),
    )


@remembering
@triton.jit(do_not_specialize=["tokens"])
def _moments(
    inputs,
    input_stride,
    live,
    tokens,
    weight,
    weight_stride,
    classes,
    centres,
    variances,
    WIDTH: tl.constexpr,
):
    """Each column's mean, and a multiple of its variance, for both operands."""
    columns = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    _measure(inputs, input_stride, live, tokens, columns, centres[0], variances[0], WIDTH)
    _measure(weight, weight_stride, None, classes, columns, centres[1], variances[1], WIDTH)


@triton.jit
def _measure(matrix, stride, live, height, columns, centres, variances, WIDTH: tl.constexpr):
    centre = tl.zeros((_COLUMNS,), tl.float32)
    count, total, _ = _sample_sums(matrix, stride, live, height, columns, centre, WIDTH)
    centre = total / tl.maximum(count, 1.0)
    _, _, squares = _sample_sums(matrix, stride, live, height, columns, centre, WIDTH)
    tl.store(centres + columns, centre, columns < WIDTH)
    tl.store(variances + columns, squares, columns < WIDTH)


@triton.jit
def _sample_sums(matrix, stride, live, height, columns, centre, WIDTH: tl.constexpr):
    """Over the first live rows, the sums of `entry - centre` to the powers 0, 1 and 2."""
    count = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    total, squares, start, seen = count, count, 0, 0
    while (start < height) & (seen < SAMPLED_ROWS):
        rows = start + tl.arange(0, _ROWS)
        taken = rows < height
        if live is not None:
            taken = tl.load(live + rows, taken, 0) != 0
            taken &= seen + tl.cumsum(taken.to(tl.int32), 0) <= SAMPLED_ROWS
        at = matrix + rows[:, None].to(tl.int64) * stride + columns[None, :]
        inside = taken[:, None] & (columns < WIDTH)[None, :]
        entries = tl.load(at, inside, 0.0).to(tl.float32)
        counts = inside & (tl.abs(entries) < INF)  # A NaN or an inf must spoil only its own row.
        gaps = tl.where(counts, entries - centre[None, :], 0.0)
        count, total, squares = count + counts.to(tl.float32), total + gaps, squares + gaps * gaps
        start, seen = start + _ROWS, seen + tl.sum(taken.to(tl.int32))
    return tl.sum(count, 0), tl.sum(total, 0), tl.sum(squares, 0)


@remembering
@triton.jit
def _balance(variances, factors, WIDTH: tl.constexpr):
    columns = tl.program_id(0) * _STEP + tl.arange(0, _STEP)
    ratio = _relative(variances[0], columns, WIDTH) / _relative(variances[1], columns, WIDTH)
    balance = tl.sqrt(tl.sqrt(ratio))
    hashes = columns.to(tl.int64) * columns * 0x9E3779B1  # so the signs are the same at every call
    signs = (1 - (hashes >> 15 & 2)).to(tl.float32)
    tl.store(factors[0] + columns, signs / balance, columns < WIDTH)
    tl.store(factors[1] + columns, signs * balance, columns < WIDTH)


@triton.jit
def _relative(variances, columns, WIDTH: tl.constexpr):
    """These columns' variances, relative to the mean of all."""
    total = tl.zeros((_STEP,), tl.float32)
    for start in range(0, WIDTH, _STEP):
        at = start + tl.arange(0, _STEP)
        total += tl.load(variances + at, at < WIDTH, 0.0)
    mean = tl.maximum(tl.sum(total) / WIDTH, 1e-30)
    return tl.load(variances + columns, columns < WIDTH, 0.0) / mean + LEAST_VARIANCE
