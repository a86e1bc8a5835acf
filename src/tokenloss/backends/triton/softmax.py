"""One distribution, a program for each row: its statistics, its gradient, or both at once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import Block, HardTerm, Stats, TokenInputs, filled
from tokenloss.backends.triton.launch import remembering
from tokenloss.backends.triton.measure import measure_row
from tokenloss.backends.triton.numerics import INF, exp, expm1, narrow
from tokenloss.backends.triton.one_read import can_read_once, read_once
from tokenloss.backends.triton.statistics import blank, get, is_live
from tokenloss.backends.triton.tile_grad import add_hard, hard_arguments, hard_row, smooth_part
from tokenloss.backends.triton.unaligned import body_of, can_split, rim_of
from tokenloss.backends.triton.views import (
    TILE,
    BlockView,
    address,
    chain,
    column_of,
    inv_temperature_of,
    launch_options,
    read_logits,
    tile_at,
    view_of,
    write,
    write_zeros,
)

# Lines, lanes and registers. Rows that are read twice get large programs, so that few of them share
# the cache.
ONE_READ, SHORT_ROW, LONG_ROW = (32, 128, 0), (64, 256, 64), (128, 512, 64)


class _Ids(NamedTuple):
    size: int
    bits: Tensor | None  # [tokens, words]: which columns the ids name
    words: int | None


def softmax(
    block: Block,
    token_inputs: TokenInputs,
    stats: Stats,
    measure: bool,
    stat_grads: Stats | None = None,
    out: Block | None = None,
    hard: HardTerm | None = None,
) -> None:
    """See `Backend.softmax`."""
    ids = None
    if token_inputs.ids is not None:
        bits = _bitmap(token_inputs.ids - block.vocab_start, block.classes) if measure else None
        ids = _Ids(token_inputs.ids.shape[1], bits, None if bits is None else bits.shape[1])
    view, out_view, layout, split = view_of(block), out and view_of(out), ONE_READ, False
    if measure and stat_grads is not None and out_view is not None:
        layout = LONG_ROW if block.classes * block.values.element_size() > 112 * 1024 else SHORT_ROW
        # Without a logsumexp, the caller reports no statistic whose bits must repeat.
        is_plain = token_inputs.target is not None and stats.logsumexp is None
        if is_plain and hard is None and can_read_once(view, out_view, stats):
            read_once(view, token_inputs, stats, stat_grads, out_view)
            return
        split = is_plain and can_split(view, out_view)
    _softmax[(filled(stats.row_offset).shape[0],)](
        view,
        token_inputs,
        stats,
        stat_grads,
        out_view,
        ids,
        *hard_arguments(hard),
        HARD=hard is not None,
        MEASURE=measure,
        GRADIENT=stat_grads is not None,
        SPLIT=split,
        IDS=triton.next_power_of_2(ids.size) if ids else 0,
        **launch_options(view._replace(unaligned=None) if split else view, *layout),
    )


def _bitmap(columns: Tensor, classes: int) -> Tensor:
    here = (columns >= 0) & (columns < classes)
    bitmap = columns.new_zeros(len(columns), -(-classes // 32), dtype=torch.int32)
    # The ids are distinct, so adding bits sets them.
    return bitmap.scatter_add_(1, (columns >> 5) * here, (here << (columns & 31)).int())


@remembering
@triton.jit
def _softmax(
    view,
    token_inputs,
    stats,
    stat_grads,
    out,
    ids,
    hard_view,
    hard_inputs,
    hard_stats,
    hard_grads,
    HARD: tl.constexpr,
    MEASURE: tl.constexpr,
    GRADIENT: tl.constexpr,
    SPLIT: tl.constexpr,
    LINES: tl.constexpr,
    LANES: tl.constexpr,
    IDS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if SPLIT:  # Made here, since a Triton function cannot return a None.
        body = BlockView(*body_of(view, row), None, *view[6:])  # type: ignore
        out_body = BlockView(*body_of(out, row), None, *out[6:])  # type: ignore
        rim = rim_of(view, body, LANES)
    else:
        body, out_body, rim = view, out, None
    if is_live(token_inputs, row):
        inv_temperature = inv_temperature_of(token_inputs, row)
        if MEASURE:
            row_offset, log_total, logprob, logits = measure_row(
                view, body, rim, token_inputs, stats, row, inv_temperature, ids, LINES, LANES, IDS
            )
        else:
            row_offset, log_total = tl.load(stats.row_offset + row), tl.load(stats.log_total + row)
            logprob = get(stats.logprob, row)
            columns, lines = tile_at((view.classes - 1) // (LINES * TILE), LINES)
            logits = read_logits(view, row, columns, lines, inv_temperature, "evict_first")
        if GRADIENT:
            if MEASURE:
                # These gradients would read statistics that another thread is still storing.
                tl.static_assert(stat_grads.entropy is None and not IDS)
            known = row_offset, log_total, logprob, inv_temperature
            parts = body, out_body, rim, logits
            hard = hard_view, hard_inputs, hard_stats, hard_grads
            _differentiate(
                view,
                token_inputs,
                stats,
                stat_grads,
                out,
                ids,
                row,
                known,
                parts,
                hard,
                HARD,
                LINES,
                IDS,
            )
    else:
        if MEASURE:
            blank(stats, row)
            if IDS:
                slots = tl.arange(0, IDS)
                tl.store(stats.id_logprobs + row * ids.size + slots, 0.0, slots < ids.size)
        if GRADIENT:
            write_zeros(out_body, row, 0, LINES)
            if SPLIT:
                write(out, row, rim, tl.zeros((LANES,), tl.float32))


@triton.jit
def _differentiate(
    view,
    token_inputs,
    stats,
    stat_grads,
    out,
    ids,
    row,
    known,
    parts,
    hard,
    HARD: tl.constexpr,
    LINES: tl.constexpr,
    IDS: tl.constexpr,
):
    """`p * (common - dentropy * log p)`, plus a uniform term and the sparse entries."""
    row_offset, log_total, logprob, inv_temperature = known
    body, out_body, rim, logits = parts
    dlogprob = get(stat_grads.logprob, row)
    common = get(stat_grads.logsumexp, row) - dlogprob - get(stat_grads.rest_logprob, row)
    hard_known = hard_row(hard, row, HARD)
    if IDS:
        slots = row * ids.size + tl.arange(0, IDS)
        classes = tl.load(token_inputs.ids + slots, tl.arange(0, IDS) < ids.size, -1)
        id_grads = tl.zeros((IDS,), tl.float32)
        if stat_grads.id_logprobs is not None:
            id_grads = tl.load(stat_grads.id_logprobs + slots, classes != -1, 0.0)
        common -= tl.sum(id_grads)
        # The ids' entries are written last, when the logits may be gone.
        id_columns, id_hard = column_of(view, classes), tl.zeros((IDS,), tl.float32)
        id_hard = add_hard(id_hard, hard, hard_known, row, id_columns, id_columns // TILE, "", HARD)
        if HARD:
            tl.debug_barrier()

    # Backwards: `logits` holds the last tile, and those before it may be in the cache still.
    steps = tl.cdiv(body.classes, LINES * TILE)
    for step in range(steps):
        columns, lines = tile_at(steps - 1 - step, LINES)
        if step > 0:
            logits = read_logits(body, row, columns, lines, inv_temperature, "evict_first")
        logprobs = (logits - row_offset) - log_total
        gradient = smooth_part(view, stats, stat_grads, row, columns, logprobs, common)
        if stat_grads.rest_logprob is not None:
            rest = tl.load(stats.rest_logprob + row)
            within_rest = exp(logprobs - tl.where(rest == -INF, 0.0, rest))
            gradient += tl.load(stat_grads.rest_logprob + row) * within_rest
        gradient = chain(view, gradient, logits, inv_temperature)
        write(
            out_body,
            row,
            columns,
            add_hard(gradient, hard, hard_known, row, columns, lines, "", HARD),
        )
    write_zeros(out_body, row, steps, LINES)
    if rim is not None:
        edge = read_logits(view, row, rim, 0, inv_temperature, "")
        smooth = smooth_part(
            view, stats, stat_grads, row, rim, (edge - row_offset) - log_total, common
        )
        write(out, row, rim, chain(view, smooth, edge, inv_temperature))

    tl.debug_barrier()  # the sparse entries replace what other threads have just stored
    if token_inputs.target is not None:
        target = tl.load(token_inputs.target + row)
        _write_sparse(
            view, stats, stat_grads, out, row, known, target, logprob, dlogprob, common, 0.0
        )
    if IDS:
        id_logprobs = tl.load(stats.id_logprobs + slots, classes != -1, 0.0)
        _write_sparse(
            view,
            stats,
            stat_grads,
            out,
            row,
            known,
            classes,
            id_logprobs,
            id_grads,
            common,
            id_hard,
        )


@triton.jit
def _write_sparse(
    view, stats, stat_grads, out, row, known, classes, logprobs, stat_grad, common, addend
):
    row_offset, log_total, _, inv_temperature = known
    columns = column_of(view, classes)
    # 1 - p comes from expm1, so that a confident token keeps its gradient.
    gradient = smooth_part(view, stats, stat_grads, row, columns, logprobs, common + stat_grad)
    gradient -= stat_grad * expm1(logprobs)
    gradient = chain(view, gradient, logprobs + log_total + row_offset, inv_temperature)
    gradient = narrow(gradient + addend, out.data.dtype.element_ty)
    tl.store(address(out, row, columns), gradient, columns < view.classes)
