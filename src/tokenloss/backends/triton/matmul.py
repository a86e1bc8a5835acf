"""The head's matmul, whose epilogue works on the fp32 accumulator: no logit is rounded to bf16.

Each tile of classes leaves partial sums, in an order that does not depend on the other tokens.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import protocol
from tokenloss.backends.protocol import Block, Int8Operands, LogitsSource, TokenInputs, filled
from tokenloss.backends.triton.estimates import dequantize, exponents_of, scaling_of, with_places
from tokenloss.backends.triton.launch import remembering
from tokenloss.backends.triton.numerics import (
    INF,
    LN2,
    LOG2E,
    ON_NVIDIA,
    as_offset,
    dot,
    finite_gap,
    narrow,
)
from tokenloss.backends.triton.tiling import Tiling, load_tile, matrix_for, store_tile, variant_of
from tokenloss.backends.triton.views import TILE, BlockView, offset_base, pack_offsets, squash


class Partials(NamedTuple):
    """`[tokens, tiles]`: each tile's part of a row's statistics.

    The sums leave out the target. Without one, a tile's top is its offset, and is left out instead.
    """

    sums: Tensor | None = None  # of exp(logit - row_offset)
    tops: Tensor | None = None
    moments: Tensor | None = None
    totals: Tensor | None = None
    weighted: Tensor | None = None
    best: Tensor | None = None


def _stages_beside_low_rank(width: int, tiling: Tiling) -> int:
    """Its operands need shared memory too, and Triton stages them if the loop has one step."""
    return tiling.stages - 1 if width > tiling.depth else 1


def prepare(
    head: LogitsSource,
    left: Tensor,
    token_inputs: TokenInputs,
    block: Block,
    view: BlockView,
    row_offsets: Tensor | None,
    partials: Partials,
    tiling: Tiling,
    quantized: Int8Operands | None = None,
    span: Tensor | None = None,
    launch: Callable[..., Callable[..., None]] = operator.getitem,
) -> tuple[Callable[[], None], Callable[[], None]]:
    """A launch that fills `block` and `partials`, and one that does so for the rows in `span`.

    `left` takes the place of the head's inputs.
    """
    right, rank = filled(head.weight), head.rank
    if quantized is not None:
        left, right = quantized.inputs.integers, quantized.weight.integers
    (tokens, width), tile = left.shape, protocol.TILE
    options = head.bias, head.softcap, head.u, token_inputs.temperature
    outputs = view.tops, partials.moments, partials.totals, partials.weighted
    has_extras = {*map(type, (*options, *outputs))} != {type(None)}
    tiling = variant_of(tiling, width, rank, quantized is not None, has_extras)
    inputs = matrix_for(tiling, left, width, [tiling.rows, tiling.depth])
    weight = matrix_for(tiling, right, width, [tiling.tiles * tile, tiling.depth])
    out = None
    if block.format != "unstored":
        out = matrix_for(tiling, block.values, block.classes, [tiling.rows, tile])
    jobs = -(-tokens // tiling.rows) * -(-block.classes // (tiling.tiles * tile))
    operands = (
        inputs,
        weight,
        out,
        view,
        head.u,
        head.b,
        quantized,
        token_inputs,
        row_offsets,
        partials,
        span,
        block.row_limit,
    )
    constants = {
        "WIDTH": width,
        "RANK": rank,
        "FORMAT": block.format,
        "RAGGED": block.classes % tile != 0,
        "ROWS": tiling.rows,
        "TILES": tiling.tiles,
        "DEPTH": tiling.depth,
        "GROUP": tiling.group * (2 if width <= 1024 else 1),  # narrow rows leave room in L2
        "HAS_TMA": tiling.has_tma,
        "ONE_PIPELINE": tiling.is_one_pipeline,
        "num_warps": tiling.warps,
        "num_stages": _stages_beside_low_rank(width, tiling) if rank else tiling.stages,
        "enable_fp_fusion": False,  # so that every variant rounds alike
    }
    # A redo usually has nothing to do, and even an idle program takes time to start.
    few = min(jobs, tiling.programs)
    return (
        partial(
            launch(_matmul, (few if tiling.is_persistent else jobs,)),
            *operands,
            0,
            tokens,
            **constants,
        ),
        partial(launch(_matmul, (few,)), *operands, 1, tokens, **constants),
    )


@remembering
@triton.jit(do_not_specialize=["redo", "tokens"])
def _matmul(
    inputs,
    weight,
    out,
    view,
    u,
    b,
    quantized,
    token_inputs,
    row_offsets,
    partials,
    span,
    row_limit,
    redo,
    tokens,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    FORMAT: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    ONE_PIPELINE: tl.constexpr,
):
    begin, end = 0, tokens
    if span is not None:
        begin = tl.where(redo != 0, tokens - tl.load(span), 0)
        end = tl.where(redo != 0, tl.load(span + 1), tokens)
    if row_limit is not None:
        end = tl.minimum(end, tl.load(row_limit))
    begin = begin // ROWS
    down, across = tl.maximum(tl.cdiv(end, ROWS) - begin, 0), tl.cdiv(view.classes, TILES * TILE)

    # With ONE_PIPELINE, a job's tiles load during the previous job's epilogue. Without it, this
    # loop has one stage, which lets the TMA store reuse the operands' shared memory.
    for job in tl.range(
        tl.program_id(0),
        down * across,
        tl.num_programs(0),
        num_stages=1 if HAS_TMA and not ONE_PIPELINE else None,
        flatten=ONE_PIPELINE,
        disable_licm=not ONE_PIPELINE,
    ):
        group = job // (GROUP * across) * GROUP
        height, place = tl.minimum(down - group, GROUP), job % (GROUP * across)
        top_row, left = (begin + group + place % height) * ROWS, place // height * (TILES * TILE)

        total = tl.zeros((ROWS, TILES * TILE), tl.float32 if quantized is None else tl.int32)
        row = top_row + tl.arange(0, ROWS)
        columns = left + tl.arange(0, TILES * TILE)
        # Loading the int8 scales before the product hides their latency. With ONE_PIPELINE they
        # load after it, because Triton would keep a copy of them for each stage.
        if quantized is not None and not ONE_PIPELINE:
            scaling = scaling_of(quantized, row, tokens, columns, view.classes)
        if RANK and quantized is None:
            total = _add_low_rank(total, u, b, row, tokens, left, view.classes, RANK)
        for depth in range(0, WIDTH, DEPTH):
            hidden = load_tile(inputs, top_row, depth, tokens, WIDTH, (ROWS, DEPTH), HAS_TMA)
            rows = load_tile(
                weight, left, depth, view.classes, WIDTH, (TILES * TILE, DEPTH), HAS_TMA
            )
            total = dot(hidden, rows.T, total)

        row_offset, target, inv_temperature = _row_inputs(
            view, token_inputs, row_offsets, row, tokens
        )
        if quantized is not None:
            if ONE_PIPELINE:
                scaling = scaling_of(quantized, row, tokens, columns, view.classes)
            total = dequantize(total, scaling)
            if RANK:
                total = _add_low_rank(total, u, b, row, tokens, left, view.classes, RANK)
        holds_targets = False
        if token_inputs.target is not None:
            holds_targets = (
                tl.max(((target >= left) & (target < left + TILES * TILE)).to(tl.int32)) != 0
            )
        shared = (
            view,
            quantized,
            token_inputs,
            partials,
            row,
            tokens,
            top_row,
            row_offset,
            target,
            holds_targets,
            inv_temperature,
        )
        if TILES == 2:
            halves = total.reshape(ROWS, 2, TILE).permute(0, 2, 1).split()
            _epilogue(halves[0], left, out, row_offsets, shared, FORMAT, RAGGED, HAS_TMA)
            _epilogue(halves[1], left + TILE, out, row_offsets, shared, FORMAT, RAGGED, HAS_TMA)
        else:
            _epilogue(total, left, out, row_offsets, shared, FORMAT, RAGGED, HAS_TMA)


@triton.jit
def _add_low_rank(total, u, b, row, tokens, left, classes, RANK: tl.constexpr):
    columns = left + tl.arange(0, total.shape[1])
    for start in tl.static_range(0, RANK, 32):
        ranks = start + tl.arange(0, 32)[None, :]
        u_at = u + row[:, None].to(tl.int64) * RANK + ranks
        b_at = b + columns[:, None].to(tl.int64) * RANK + ranks
        u_tile = tl.load(u_at, (row[:, None] < tokens) & (ranks < RANK), 0.0)
        b_tile = tl.load(b_at, (columns[:, None] < classes) & (ranks < RANK), 0.0)
        total = dot(u_tile, b_tile.T, total)
    return total


@triton.jit
def _row_inputs(view, token_inputs, row_offsets, row, tokens):
    row_offset, target, inv_temperature = 0.0, 0, 1.0
    if row_offsets is not None:
        row_offset = tl.load(row_offsets + row, row < tokens, 0.0)
        if token_inputs.live is not None:  # a masked row's exponentials are all 0
            row_offset = tl.where(
                tl.load(token_inputs.live + row, row < tokens, False), row_offset, INF
            )
    if token_inputs.target is not None:
        classes = tl.load(token_inputs.target + row, row < tokens, -1) - view.vocab_start
        target = tl.where((classes >= 0) & (classes < view.classes), classes, -1).to(tl.int32)
    if token_inputs.temperature is not None:
        inv_temperature = (1 / tl.load(token_inputs.temperature + row, row < tokens, 1.0))[:, None]
    return row_offset, target, inv_temperature


@triton.jit
def _keep_only(logits, kept):
    # A side effect keeps the caller's branch a branch. A barrier would stop the pipeline.
    if ON_NVIDIA:
        tl.inline_asm_elementwise("", "=r", [], tl.int32, is_pure=False, pack=1)
    return tl.where(kept, logits, -INF)


@triton.jit
def _epilogue(
    logits,
    left,
    out,
    row_offsets,
    shared,
    FORMAT: tl.constexpr,
    RAGGED: tl.constexpr,
    HAS_TMA: tl.constexpr,
):
    (
        view,
        quantized,
        token_inputs,
        partials,
        row,
        tokens,
        top_row,
        row_offset,
        target,
        holds_targets,
        inv_temperature,
    ) = shared
    places = tl.arange(0, TILE)[None, :]
    inside = left + places < view.classes
    if view.bias is not None:
        logits += tl.load(view.bias + left + places, inside, 0.0).to(tl.float32)
    if view.scale is not None:
        logits *= view.scale
    if view.softcap is not None:
        squashed = squash(view, logits)
        logits = squashed * view.softcap
    if token_inputs.temperature is not None:
        logits *= inv_temperature

    tile = left // TILE
    # Triton 3.9's interpreter makes integers of a scalar comparison that is broadcast.
    stored = ((row < tokens) & (left < view.classes)) != 0
    at = row.to(tl.int64) * tl.cdiv(view.classes, TILE) + tile
    if partials.totals is not None:
        tl.store(partials.totals + at, tl.sum(tl.where(inside, logits, 0.0), 1), stored)
    if partials.weighted is not None:
        weights = tl.load(view.class_weight + left + places, inside, 0.0)
        tl.store(partials.weighted + at, tl.sum(logits * weights, 1), stored)
    if quantized is not None:
        logits = with_places(view, logits, places)
    if RAGGED and left + TILE > view.classes:
        logits = _keep_only(logits, inside)
    if token_inputs.target is not None and holds_targets:
        logits = _keep_only(logits, places != (target - left)[:, None])
    top = tl.max(logits, 1)
    if partials.tops is not None:
        tl.store(partials.tops + at, top, stored)
    if partials.best is not None:
        best = tl.min(tl.where(logits == top[:, None], places, TILE), 1)
        tl.store(partials.best + at, left + best, stored)

    top = as_offset(top)
    finite_top = tl.where(top == -INF, 0.0, top)
    if FORMAT == "offsets":
        tl.store(view.tops + row.to(tl.int64) * view.tops_stride + tile, top, stored)
        offsets = pack_offsets(view, logits - offset_base(finite_top)[:, None])
        store_tile(out, top_row, left, tokens, view.classes, offsets, HAS_TMA)
    if row_offsets is None:
        row_offset = finite_top
    if quantized is not None and row_offsets is not None:
        exponents = exponents_of(logits, row_offset[:, None])
    else:  # One fma would leave a large offset's rounding.
        exponents = (logits - row_offset[:, None]) * LOG2E
    masses = tl.exp2(exponents)
    if FORMAT == "exponentials":
        entries = masses
        if view.softcap is not None:
            entries *= tl.fma(squashed, -squashed, 1.0)
        store_tile(out, top_row, left, tokens, view.classes, narrow(entries, tl.bfloat16), HAS_TMA)
    if partials.sums is not None:
        total = tl.sum(masses, 1)
        if token_inputs.target is None:  # less the top's mass of 1, which would swamp a small rest
            lesser = tl.sum(tl.where(masses > 0.5, 0.0, masses), 1)
            total = tl.where((total > 0.5) & (total < 1.5), lesser, total - 1)
        tl.store(partials.sums + at, total, stored)
    if partials.moments is not None:
        tl.store(partials.moments + at, LN2 * tl.sum(masses * finite_gap(exponents), 1), stored)
