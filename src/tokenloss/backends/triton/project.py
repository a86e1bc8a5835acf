"""Statistics straight from a head: the small kernels around the fused matmul.

With a target, they run in this order: `pick`, the matmul, `_guard`, the matmul again for the rows
that `_guard` found (usually none), and `_combine`. `engine.formats.ScaledExp` has the algebra.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import protocol
from tokenloss.backends.protocol import (
    Block,
    Int8Operands,
    LogitsSource,
    Stats,
    TokenInputs,
    filled,
)
from tokenloss.backends.triton.launch import FUSING, launch, remembering
from tokenloss.backends.triton.matmul import Partials, prepare, rank_of
from tokenloss.backends.triton.numerics import INF, LOWEST, as_offset, exp, finite_gap
from tokenloss.backends.triton.refine import refine
from tokenloss.backends.triton.statistics import blank, finish, is_live, put
from tokenloss.backends.triton.tiling import Tiling
from tokenloss.backends.triton.views import (
    TILE,
    BlockView,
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
    token_inputs: TokenInputs,
    block: Block,
    stats: Stats,
    measure: bool,
    tiling: Tiling,
    quantized: Int8Operands | None = None,
) -> None:
    view = view_of(block)
    if not measure:
        row_offsets = stats.row_offset if block.format == "exponentials" else None
        untargeted = TokenInputs(token_inputs.live, None, token_inputs.temperature)
        prepare(head, untargeted, block, view, row_offsets, Partials(), tiling)()
        return

    inputs, weight, row_offsets = head.inputs, filled(head.weight), filled(stats.row_offset)
    tokens, width = inputs.shape
    shape, empty = (tokens, -(-block.classes // protocol.TILE)), row_offsets.new_empty
    partials = Partials(
        sums=empty(shape),
        tops=empty(shape),
        moments=None if stats.entropy is None else empty(shape),
        totals=None if stats.mean_logit is None else empty(shape),
        weighted=None if stats.weighted_logit is None else empty(shape),
        best=None if stats.argmax is None else empty(shape, dtype=torch.int32),
    )
    picked = None
    if token_inputs.target is None:
        prepare(head, token_inputs, block, view, None, partials, tiling, quantized)()
    else:
        picked, span = empty(tokens), empty(2, dtype=torch.int32)
        operands = inputs, inputs.stride(0), weight, weight.stride(0), width
        low_rank = head.u, head.b, rank_of(head)
        _pick[(tokens,)](
            *operands, *low_rank, view, token_inputs, picked, row_offsets, span, **FUSING
        )
        matmul = prepare(
            head, token_inputs, block, view, row_offsets, partials, tiling, quantized, span
        )
        multiply_in_range(matmul, tokens, view, token_inputs, partials, row_offsets, span)
    if quantized is not None:
        refine(head, token_inputs, block, partials, None if picked is None else row_offsets)
    combine(tokens, view, token_inputs, stats, partials, picked)


def multiply_in_range(
    matmul: Callable[..., None],
    tokens: int,
    view: BlockView,
    token_inputs: TokenInputs,
    partials: Partials,
    row_offsets: Tensor,
    span: Tensor,
    launch: Callable[..., None] = launch,
) -> None:
    """Run the matmul, and run it again for any rows whose logits left the safe range."""
    matmul(launch=launch)
    launch(_guard, tokens, view, token_inputs, partials.tops, row_offsets, span, **_PER_ROW)
    matmul(redo=True, launch=launch)


def combine(
    tokens: int,
    view: BlockView,
    token_inputs: TokenInputs,
    stats: Stats,
    partials: Partials,
    picked: Tensor | None,
    launch: Callable[..., None] = launch,
) -> None:
    launch(_combine, tokens, view, token_inputs, stats, partials, picked, **_PER_ROW)


@triton.jit
def _dot(left, right, size):
    total = tl.zeros((_STEP,), tl.float32)
    for start in range(0, size, _STEP):
        at = start + tl.arange(0, _STEP)
        ours, theirs = tl.load(left + at, at < size, 0.0), tl.load(right + at, at < size, 0.0)
        total += ours.to(tl.float32) * theirs.to(tl.float32)
    return tl.sum(total)


@triton.jit
def pick(
    inputs,
    input_stride,
    weight,
    weight_stride,
    width,
    u,
    b,
    rank,
    view,
    token_inputs,
    picked,
    row_offsets,
    span,
):
    """The target's logit, which is also the row's first offset."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.load(token_inputs.target + row) - view.vocab_start
    here = (column >= 0) & (column < view.classes)
    column = tl.where(here, column, 0)
    logit = _dot(inputs + row * input_stride, weight + column * weight_stride, width)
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


_pick = remembering(pick)  # The short calls run `pick` inside a kernel of their own.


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
