"""After an int8 matmul, swaps each row's best logits for exact ones, in the sums and the block."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import protocol
from tokenloss.backends.protocol import Block, LogitsSource, TokenInputs, filled
from tokenloss.backends.triton.estimates import exponents_of, place_of
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.matmul import Partials
from tokenloss.backends.triton.numerics import INF, LN2, LOWEST, exp, narrow
from tokenloss.backends.triton.statistics import is_live
from tokenloss.backends.triton.views import TILE, address, inv_temperature_of, transformed, view_of

REFINED = tl.constexpr(protocol.REFINED_TILES)
_COLUMNS, _WARPS = 256, 4  # One warp spans the columns that are read at a time.
_NO_KEY = tl.constexpr(2**31 - 1)


def refine(
    head: LogitsSource,
    token_inputs: TokenInputs,
    block: Block,
    partials: Partials,
    row_offsets: Tensor | None,
) -> None:
    """`row_offsets` is None if there is no target, and each tile's sums are relative to its top."""
    inputs, weight = head.inputs, filled(head.weight)
    (tokens, width), tiles = inputs.shape, -(-block.classes // protocol.TILE)
    _refine[(tokens,)](
        inputs,
        inputs.stride(0),
        weight,
        weight.stride(0),
        head.u,
        head.b,
        view_of(block),
        token_inputs,
        partials,
        row_offsets,
        WIDTH=width,
        RANK=head.rank,
        FORMAT=block.format,
        SLOTS=max(1 << (tiles - 1).bit_length(), protocol.REFINED_TILES),
        COLUMNS=_COLUMNS,
        num_warps=_WARPS,
        **FUSING,
    )


@remembering
@triton.jit
def _refine(
    inputs,
    input_stride,
    weight,
    weight_stride,
    u,
    b,
    view,
    token_inputs,
    partials,
    row_offsets,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    FORMAT: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if is_live(token_inputs, row):
        count = tl.cdiv(view.classes, TILE)
        tiles = _best_tiles(partials.tops + row * count, count, SLOTS)
        at = row * count + tiles
        old = tl.load(partials.tops + at, tiles < count, -INF)
        ids = tl.minimum(tiles * TILE + place_of(old), view.classes - 1).to(tl.int64)
        changes = tl.abs(old) < INF  # A tile may hold nothing but the target and forbidden classes.

        new = _products(inputs + row * input_stride, weight + ids * weight_stride, WIDTH, COLUMNS)
        if RANK:
            new += _products(u + row * RANK, b + ids * RANK, RANK, 32)
        new, slope = transformed(view, new, ids)
        new *= inv_temperature_of(token_inputs, row)

        sums, moments = tl.load(partials.sums + at, changes, 0.0), 0.0
        if partials.moments is not None:
            moments = tl.load(partials.moments + at, changes, 0.0)
        if row_offsets is None:
            drop = old - new
            sums, moments = sums * exp(drop), (moments + drop * sums) * exp(drop)
        else:
            row_offset = tl.load(row_offsets + row)
            old_exponent, new_gap = exponents_of(old, row_offset), new - row_offset
            old_mass, new_mass = tl.exp2(old_exponent), exp(new_gap)
            sums = tl.where(sums < old_mass, 0.0, sums - old_mass) + new_mass  # keeps a NaN
            moments = moments - old_mass * old_exponent * LN2 + new_mass * new_gap
        if FORMAT == "exponentials":
            entries = narrow(new_mass * slope, tl.bfloat16)
        elif FORMAT == "offsets":  # From 4 up, `pack_offsets` gives the numbers another meaning.
            entries = tl.load(address(view, row, ids), changes, 0.0).to(tl.float32) + (new - old)
            entries = tl.where(entries > 3.99, 3.99, entries).to(tl.float16)

        tl.debug_barrier()  # every thread has read the old numbers
        tl.store(partials.tops + at, new, changes)
        tl.store(partials.sums + at, sums, changes)
        if partials.moments is not None:
            tl.store(partials.moments + at, moments, changes)
        if FORMAT != "unstored":
            tl.store(address(view, row, ids), entries, changes)


@triton.jit
def _best_tiles(tops, count, SLOTS: tl.constexpr):
    """The tiles with the largest tops. If too few are finite, some may be past `count`."""
    slots = tl.arange(0, SLOTS)
    found = tl.load(tops + slots, slots < count, -INF)
    found = tl.where(tl.abs(found) < INF, found, LOWEST)
    # Gaps are not negative, so their bits sort as they do. The slot makes each key unique.
    gaps = tl.max(found) - found
    keys = (gaps.to(tl.int32, bitcast=True) & -SLOTS) | slots
    best, key = tl.zeros((REFINED,), tl.int32), -1
    for turn in range(REFINED):
        key = tl.min(tl.where(keys > key, keys, _NO_KEY))
        best = tl.where(tl.arange(0, REFINED) == turn, key & (SLOTS - 1), best)
    return best


@triton.jit
def _products(vector, rows, SIZE: tl.constexpr, STEP: tl.constexpr):
    """The product of one vector with each of several. Both arguments point to first entries."""
    total = tl.zeros((REFINED, STEP), tl.float32)
    for start in range(0, SIZE, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        ours = tl.load(vector + columns, columns < SIZE, 0.0)
        theirs = tl.load(rows[:, None] + columns, columns < SIZE, 0.0)
        total += ours.to(tl.float32) * theirs.to(tl.float32)
    return tl.sum(total, 1)
