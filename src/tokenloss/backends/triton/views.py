"""How kernels see a block: its description, and reading and writing a tile of one row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import protocol
from tokenloss.backends.triton.numerics import INF, ON_NVIDIA, coarse_tanh, narrow, tanh

TILE = tl.constexpr(protocol.TILE)

# `coarse_tanh` errs by up to 1e-6 of the softcap. Up to here that is less than 16-bit logits do.
_LARGE_CAP = 64

# Less this, the bits of bf16's 65,536 are those of fp16's 4, and its largest number is fp16's.
_FAR_BITS = tl.constexpr(0x4780 - 0x4400)
_FAR_FACTOR = tl.constexpr(65536.0 / 4)
_BF16_MAX = tl.constexpr(3.3895313892515355e38)


class BlockView(NamedTuple):
    """A `Block` with its strides. Triton compiles away whatever is None.

    The softmax kernel replaces the first six fields by their places, to view a part of a row.
    """

    data: Tensor
    row_stride: int
    width: int
    classes: int
    vocab_start: int
    unaligned: int | None  # 1 if a thread must load one number at a time
    column_stride: int
    padded: int | None  # 1 if it is wider than its classes
    places: Tensor | None
    tops: Tensor | None
    tops_stride: int | None
    vocab: int
    scale: float | None
    softcap: float | None
    bias: Tensor | None
    class_weight: Tensor | None
    large_cap: int | None  # 1 if the softcap needs the exact tanh
    stored_temperature: Tensor | None


def view_of(block: protocol.Block) -> BlockView:
    values, tops = block.values, block.tops
    (row_stride, column_stride), width = values.stride(), values.shape[1]
    # As far as Triton can tell.
    is_aligned = column_stride == 1 and (row_stride | width | values.data_ptr()) % 16 == 0
    return BlockView(
        values,
        row_stride,
        width,
        block.classes,
        block.vocab_start,
        None if is_aligned else 1,
        column_stride,
        1 if width > block.classes else None,
        block.places,
        tops,
        None if tops is None else tops.stride(0),
        block.vocab,
        None if block.scale == 1 else block.scale,
        block.softcap,
        block.bias,
        block.class_weight,
        1 if (block.softcap or 0) > _LARGE_CAP else None,
        block.stored_temperature,
    )


def launch_options(view: BlockView, lines: int, lanes: int, registers: int = 0) -> dict[str, Any]:
    """For a kernel in which up to `lanes` threads walk a row in tiles of up to `[lines, TILE]`."""
    lines //= 2 if view.unaligned else 1  # narrow loads need a register each
    lines = min(lines, max(4, 1 << ((view.classes - 1) // protocol.TILE).bit_length()))
    lanes = min(lanes, lines * protocol.TILE // 8)
    options = {"LINES": lines, "LANES": lanes, "num_warps": lanes // (32 if ON_NVIDIA else 64)}
    reads_vector = view.bias is not None or view.class_weight is not None  # which would spill
    if registers and ON_NVIDIA and not reads_vector:
        options["maxnreg"] = registers
    return options | {"enable_fp_fusion": False}  # a logit must round alike wherever it is used


@triton.jit
def tile_at(step, LINES: tl.constexpr):
    """A tile's columns, and the line of the row on which each stands."""
    lines = step * LINES + tl.arange(0, LINES)[:, None]
    return lines * TILE + tl.arange(0, TILE)[None, :], lines


@triton.jit
def by_lane(view, tile, LANES: tl.constexpr):
    """A tile as `[runs, LANES, load]`. Axes 0 and 2 lie within a thread, and reduce for free."""
    LOAD: tl.constexpr = 8 if view.unaligned is None else 1
    return tile.reshape(tile.numel // (LANES * LOAD), LANES, LOAD)


@triton.jit
def lane_sum(values):
    return tl.sum(tl.sum(values, 0), 1)


@triton.jit
def lane_max(values):
    return tl.max(tl.max(values, 0), 1)


@triton.jit
def offset_base(top):
    """What a tile's logits lose before they are stored in fp16.

    It leaves the likeliest classes within 2 of zero, and never further from it than they were.
    The likeliest of all loses no digit.
    """
    return top - tl.minimum(tl.maximum(top, 0.0), 2.0).to(tl.float16).to(tl.float32)


@triton.jit
def pack_offsets(view, offsets):
    """Offsets in fp16. A bias that masks a class, such as -1e9, takes them below fp16's range.

    No offset needs fp16's numbers from 4 up, so these stand for the offsets from -65,536 down.
    They have fp16's precision if the bias is fp16, and otherwise bf16's range and precision.
    """
    if view.bias is not None:
        is_far = (offsets < -65504) & (offsets > -INF)
        if view.bias.dtype.element_ty == tl.float16:
            far = tl.minimum(tl.maximum(offsets / -_FAR_FACTOR, 4.0), 65504.0).to(tl.float16)
        else:
            far = narrow(tl.minimum(-offsets, _BF16_MAX), tl.bfloat16).to(tl.int16, bitcast=True)
            far = (far - _FAR_BITS).to(tl.int16).to(tl.float16, bitcast=True)
        near = tl.where(offsets == 4, 3.998, offsets)  # a base of about 2**25 can be rounded so far
        return tl.where(is_far, far, near.to(tl.float16))
    return offsets.to(tl.float16)


@triton.jit
def unpack_offsets(view, stored):
    """The inverse of `pack_offsets`, for its numbers widened to fp32."""
    if view.bias is not None:
        if view.bias.dtype.element_ty == tl.float16:
            far = stored * _FAR_FACTOR
        else:
            bits = stored.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) + _FAR_BITS
            far = (bits << 16).to(tl.float32, bitcast=True)
        return tl.where((stored >= 4) & (stored < INF), -far, stored)
    return stored


@triton.jit
def squash(view, logits):
    """`tanh(logits / softcap)` for the fused matmul, in as few instructions as the cap allows."""
    if view.large_cap is not None:
        return tanh(logits * (1 / view.softcap))
    return coarse_tanh(logits, 1 / view.softcap)


@triton.jit
def transformed(view, products, columns):
    """Dot products after the bias, the scale and the softcap, and the softcap's slope."""
    logits, slope = products, 1.0
    if view.bias is not None:
        logits += tl.load(view.bias + columns).to(tl.float32)
    if view.scale is not None:
        logits *= view.scale
    if view.softcap is not None:
        squashed = squash(view, logits)
        logits, slope = squashed * view.softcap, tl.fma(squashed, -squashed, 1.0)
    return logits, slope


@triton.jit
def address(view, row, columns):
    if view.places is not None:
        row = tl.load(view.places + row)
    return view.data + row * view.row_stride + columns.to(tl.int64) * view.column_stride


@triton.jit
def read_values(view, row, columns, EVICT: tl.constexpr):
    """Masking by the stored width, not by the classes, keeps loads wide. Padding holds anything."""
    inside = columns < view.width
    values = tl.load(address(view, row, columns), inside, other=0.0, eviction_policy=EVICT)
    return values.to(tl.float32)


@triton.jit
def read_logits(view, row, columns, lines, inv_temperature, EVICT: tl.constexpr):
    """Finished logits. `inv_temperature` is 1 / temperature."""
    logits = read_values(view, row, columns, EVICT)
    if view.tops is not None:
        tops = tl.load(view.tops + row * view.tops_stride + lines, lines * TILE < view.classes, 0.0)
        logits = unpack_offsets(view, logits) + offset_base(tops)
        if view.stored_temperature is not None:
            logits *= tl.load(view.stored_temperature + row) * inv_temperature
        return logits
    if view.bias is not None:
        logits += tl.load(view.bias + columns, columns < view.classes, 0.0).to(tl.float32)
    if view.scale is not None:
        logits *= view.scale
    if view.softcap is not None:
        logits = tanh(logits / view.softcap, view.softcap)
    return logits * inv_temperature


@triton.jit
def inv_temperature_of(token_inputs, row):
    if token_inputs.temperature is not None:
        return 1 / tl.load(token_inputs.temperature + row)
    return 1.0


@triton.jit
def chain(view, gradient, logits, inv_temperature):
    """A gradient of finished logits, taken back through temperature, softcap and scale."""
    if view.softcap is not None:
        cap = (
            inv_temperature * view.softcap
        )  # 1 - tanh², factored so that it keeps its digits near 0
        if view.large_cap is not None:  # whose square may overflow
            gradient *= tl.maximum(((cap - logits) / cap) * ((cap + logits) / cap), 0.0)
        else:
            gradient *= tl.maximum((cap - logits) * (cap + logits), 0.0) * (1 / (cap * cap))
    if view.scale is not None:
        return gradient * (inv_temperature * view.scale)
    return gradient * inv_temperature


@triton.jit
def write(out, row, columns, gradient, wanted=None):
    """Store a tile of the gradient, with zeros for the padding."""
    if out.padded is not None:
        gradient = tl.where(columns < out.classes, gradient, 0.0)
    gradient = narrow(gradient, out.data.dtype.element_ty)
    inside = columns < out.width
    if wanted is not None:
        inside &= wanted
    tl.store(address(out, row, columns), gradient, inside, eviction_policy="evict_first")


@triton.jit
def write_zeros(out, row, first_step, LINES: tl.constexpr):
    for step in range(first_step, tl.cdiv(out.width, LINES * TILE)):
        columns, _ = tile_at(step, LINES)
        write(out, row, columns, tl.zeros((LINES, TILE), tl.float32))


@triton.jit
def column_of(view, classes):
    """Where these classes stand in the block; for those elsewhere, a column past its end."""
    columns = classes - view.vocab_start
    return tl.where((columns >= 0) & (columns < view.classes), columns, view.width).to(tl.int32)
