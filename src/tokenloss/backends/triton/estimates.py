"""Logits from an int8 matmul, in the form in which its epilogue and `refine` both see them."""

import triton
import triton.language as tl

from tokenloss.backends.triton.numerics import INF, LOG2E, LOWEST
from tokenloss.backends.triton.views import TILE


@triton.jit
def scaling_of(quantized, rows, tokens, columns, classes):
    """Loads the scales and terms as vectors. As matrices, they would change the logits' layout."""
    inputs, weight = quantized
    return (
        tl.load(inputs.scales + rows, rows < tokens, 0.0),
        tl.load(inputs.terms + rows, rows < tokens, 0.0),
        tl.load(weight.scales + columns, columns < classes, 0.0),
        tl.load(weight.terms + columns, columns < classes, 0.0),
    )


@triton.jit
def dequantize(total, scaling):
    row_scales, row_terms, scales, terms = scaling
    logits = tl.fma(total.to(tl.float32) * row_scales[:, None], scales[None, :], terms[None, :])
    return logits + row_terms[:, None]


@triton.jit
def with_places(view, logits, places):
    """Each logit with its place in its lowest bits, so that a tile's top also names its class."""
    marked = ((logits.to(tl.int32, bitcast=True) & -TILE) | places).to(tl.float32, bitcast=True)
    if view.bias is not None:  # Those bits would turn an infinity into NaN.
        marked = tl.where(tl.abs(logits) == INF, logits, marked)
    return marked


@triton.jit
def place_of(logits):
    return logits.to(tl.int32, bitcast=True) & (TILE - 1)


@triton.jit
def exponents_of(logits, row_offset):
    """For `exp2`. A mass that `refine` takes out of a sum must round as it did when it went in.

    The fma adds the offset's rounding error, which is far below the error of `with_places`.
    """
    return tl.fma(logits, LOG2E, tl.maximum(row_offset * -LOG2E, LOWEST))
