"""Statistics straight from a head: the small kernels around the fused matmul.

With a target, they run in this order: `_stage`, the matmul, `_guard`, the matmul again for the rows
that `_guard` found (usually none), and `_combine`. `target_grad.py` has the algebra.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tokenloss.backends import protocol
from tokenloss.backends.protocol import (
    Block,
    Int8Operands,
    LogitsSource,
    Stats,
    TokenInputs,
    filled,
)
from tokenloss.backends.rows import TokenRows
from tokenloss.backends.triton.launch import FUSING, launches_for, remembering
from tokenloss.backends.triton.matmul import Partials, prepare
from tokenloss.backends.triton.numerics import INF, LOWEST, as_offset, exp, finite_gap, narrow
from tokenloss.backends.triton.refine import refine
from tokenloss.backends.triton.statistics import blank, finish, is_live, put
from tokenloss.backends.triton.tiling import Tiling
from tokenloss.backends.triton.views import (
    TILE,
    inv_temperature_of,
    transformed,
    view_of,
)

SAFE_RANGE = tl.constexpr(40.0)
"""Nats above its row's offset that a logit may reach. bf16 would hold 88. But the row's factor is
as small as the exponentials are large, and must survive being multiplied into the hidden state."""

_STEP = tl.constexpr(1024)
_PER_ROW = {"num_warps": 2, **FUSING}


def project(
    head: LogitsSource,
    inputs: TokenRows | None,
    token_inputs: TokenInputs,
    block: Block,
    stats: Stats,
    quantize: Callable[..., Int8Operands] | None,
    *,
    tiling: Tiling,
) -> None:
    """Fill `block`. Given `inputs`, copy those hidden states for the matmul, and fill `stats` too.

    Otherwise `head.inputs` are ready for the matmul, and `stats` are only read.
    """
    view, row_offsets = view_of(block), filled(stats.row_offset)
    if inputs is None:
        offsets = row_offsets if block.format == "exponentials" else None
        untargeted = TokenInputs(token_inputs.live, None, token_inputs.temperature)
        prepare(head, head.inputs, untargeted, block, view, offsets, Partials(), tiling)[0]()
        return

    (matrix, places), weight, empty = inputs, head.weight, row_offsets.new_empty
    rows, width = row_offsets.shape[0], matrix.shape[1]
    shape, staged = (rows, -(-block.classes // protocol.TILE)), empty(rows, width, dtype=head.dtype)
    partials = Partials(
        sums=empty(shape),
        tops=empty(shape),
        moments=None if stats.entropy is None else empty(shape),
        totals=None if stats.mean_logit is None else empty(shape),
        weighted=None if stats.weighted_logit is None else empty(shape),
        best=None if stats.argmax is None else empty(shape, dtype=torch.int32),
    )
    picked = span = offsets = None
    if token_inputs.target is not None:
        picked, span, offsets = empty(rows), empty(2, dtype=torch.int32), row_offsets
    source = matrix, *matrix.stride(), places
    operands = (
        width,
        weight,
        filled(weight).stride(0),
        head.u,
        head.b,
        head.rank,
        view,
        token_inputs,
    )
    options = block.format, block.row_limit, head.dtype, quantize is None, hash(tiling)
    launch = launches_for(*source, *operands, stats, *options)
    launch(_stage, (rows,))(*source, staged, *operands, picked, offsets, span, **FUSING)
    quantized = quantize and quantize(staged, token_inputs.live)
    matmul, redo = prepare(
        head, staged, token_inputs, block, view, offsets, partials, tiling, quantized, span, launch
    )
    matmul()
    if picked is not None:
        launch(_guard, (rows,))(view, token_inputs, partials.tops, offsets, span, **_PER_ROW)
        redo()
    if quantized is not None:
        refine(head._replace(inputs=staged), token_inputs, block, partials, offsets)
    launch(_combine, (rows,))(view, token_inputs, stats, partials, picked, **_PER_ROW)


@triton.jit
def copy_row(values, row_stride, column_stride, places, out, width, factor, live):
    """This program's row of `out`, from its token's row of `values`. A masked row is 0."""
    row = tl.program_id(0).to(tl.int64)
    token = row if places is None else tl.load(places + row, live, 0)
    for start in range(0, width, _STEP):
        at = start + tl.arange(0, _STEP)
        source = values + token * row_stride + at.to(tl.int64) * column_stride
        entries = tl.load(source, (at < width) & live, 0.0).to(tl.float32)
        tl.store(out + row * width + at, narrow(entries * factor, out.dtype.element_ty), at < width)


@triton.jit
def _dot(left, right, size):
    total = tl.zeros((_STEP,), tl.float32)
    for start in range(0, size, _STEP):
        at = start + tl.arange(0, _STEP)
        ours, theirs = tl.load(left + at, at < size, 0.0), tl.load(right + at, at < size, 0.0)
        total += ours.to(tl.float32) * theirs.to(tl.float32)
    return tl.sum(total)


@remembering
@triton.jit
def _stage(
    inputs,
    row_stride,
    column_stride,
    places,
    staged,
    width,
    weight,
    weight_stride,
    u,
    b,
    rank,
    view,
    token_inputs,
    picked,
    row_offsets,
    span,
):
    """Copies a token's hidden state to its row, and picks its target's logit."""
    row = tl.program_id(0).to(tl.int64)
    live = is_live(token_inputs, row)
    copy_row(inputs, row_stride, column_stride, places, staged, width, 1.0, live)
    if picked is not None:
        tl.debug_barrier()  # The dot product reads what other threads have just stored.
        operands = staged, width, weight, weight_stride
        _pick(operands, u, b, rank, view, token_inputs, row, picked, row_offsets, span)


@triton.jit
def _pick(operands, u, b, rank, view, token_inputs, row, picked, row_offsets, span):
    """The target's logit, which is also the row's first offset."""
    staged, width, weight, weight_stride = operands
    column = tl.load(token_inputs.target + row) - view.vocab_start
    here = (column >= 0) & (column < view.classes)
    column = tl.where(here, column, 0)
    logit = _dot(staged + row * width, weight + column * weight_stride, width)
    if u is not None:
        logit += _dot(u + row * rank, b + column * rank, rank)
    logit, _ = transformed(view, logit, column)
    logit *= inv_temperature_of(token_inputs, row)
    tl.store(picked + row, tl.where(here, logit, -INF))
    # Where another rank holds the target, class 0 stands in. The likeliest class is above it by an
    # unknown gap, so an offset above it too puts the range on both sides to use.
    tl.store(row_offsets + row, as_offset(tl.where(here, logit, logit + 0.75 * SAFE_RANGE)))
    if row == 0:
        tl.store(span + tl.arange(0, 2), 0)


@triton.jit
def _row_top(tops, row, tiles):
    top = tl.full((_STEP,), LOWEST, tl.float32)
    for start in range(0, tiles, _STEP):
        at = start + tl.arange(0, _STEP)
        top = tl.maximum(top, tl.load(tops + row * tiles + at, at < tiles, LOWEST))
    return tl.max(top)


@remembering
@triton.jit
def _guard(view, token_inputs, tops, row_offsets, span):
    """Give a row a new offset if it left the safe range, and widen `span` to take it in.

    `span` counts the rows from the first such row to the end, and from the start to the last.
    """
    row = tl.program_id(0)
    top = _row_top(tops, row.to(tl.int64), tl.cdiv(view.classes, TILE))
    if (top - tl.load(row_offsets + row) > SAFE_RANGE) & is_live(token_inputs, row):
        tl.debug_barrier()  # every thread has read the old offset
        tl.store(row_offsets + row, tl.where(top == LOWEST, 0.0, as_offset(top)))
        tl.atomic_max(span, tl.num_programs(0) - row, sem="relaxed")
        tl.atomic_max(span + 1, row + 1, sem="relaxed")


@remembering
@triton.jit
def _combine(view, token_inputs, stats, partials, targets_logits):
    """A row's statistics from its tiles' parts."""
    row = tl.program_id(0).to(tl.int64)
    if is_live(token_inputs, row):
        tiles = tl.cdiv(view.classes, TILE)
        top = _row_top(partials.tops, row, tiles)
        picked, row_offset = -INF, as_offset(top)
        if token_inputs.target is not None:
            picked, row_offset = tl.load(targets_logits + row), tl.load(stats.row_offset + row)

        # In float64 the sum rounds to the same fp32 in whatever order a variant takes it.
        others = tl.zeros((), tl.float64)
        moment, total, weighted, best = 0.0, 0.0, 0.0, view.classes - 1
        for start in range(0, tiles, _STEP):
            inside = start + tl.arange(0, _STEP) < tiles
            at = row * tiles + start + tl.arange(0, _STEP)
            sums, tops = (
                tl.load(partials.sums + at, inside, 0.0),
                tl.load(partials.tops + at, inside, -INF),
            )
            gaps, sums = tl.zeros_like(tops), sums.to(tl.float64)
            if token_inputs.target is None:
                gaps, sums = finite_gap(tops - row_offset), sums + 1
            others += tl.sum(sums * exp(gaps))
            if partials.moments is not None:
                moment += tl.sum(
                    exp(gaps)
                    * (tl.load(partials.moments + at, inside, 0.0) + sums.to(tl.float32) * gaps)
                )
            if partials.totals is not None:
                total += tl.sum(tl.load(partials.totals + at, inside, 0.0))
            if partials.weighted is not None:
                weighted += tl.sum(tl.load(partials.weighted + at, inside, 0.0))
            if partials.best is not None:
                best = tl.minimum(best, tl.min(tl.load(partials.best + at, tops == top, best)))

        if partials.best is not None:
            best = view.vocab_start + best.to(tl.int64)
            if token_inputs.target is not None:
                target = tl.load(token_inputs.target + row)
                best = tl.where((picked > top) | ((picked == top) & (target < best)), target, best)
            tl.store(stats.argmax + row, best)
            put(stats.top, row, tl.maximum(top, picked))
        put(stats.mean_logit, row, total / view.vocab)
        put(stats.weighted_logit, row, weighted / view.vocab)
        finish(view, token_inputs, stats, row, picked, row_offset, others, moment, True)
    else:
        blank(stats, row)
