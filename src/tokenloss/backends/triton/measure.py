"""One pass over a row of logits, for its statistics."""

import triton
import triton.language as tl

from tokenloss.backends.triton.numerics import INF, LOWEST, as_offset, exp, finite_gap
from tokenloss.backends.triton.statistics import finish, put
from tokenloss.backends.triton.views import (
    TILE,
    by_lane,
    column_of,
    lane_max,
    lane_sum,
    read_logits,
    tile_at,
)


@triton.jit
def _keep_only(logits, kept):
    tl.debug_barrier()  # keeps the caller's branch a branch; as a select, every tile would pay
    return tl.where(kept, logits, -INF)


@triton.jit
def _is_listed(ids, row, step, LINES: tl.constexpr):
    """Which of a tile's columns the ids name.

    One load serves a thread's 8 columns. With one for each, Triton would lay the tile out anew.
    """
    firsts = step * LINES * TILE + 8 * tl.arange(0, LINES * TILE // 8)
    words = tl.load(ids.bits + row * ids.words + (firsts >> 5), (firsts >> 5) < ids.words, 0)
    bits = (words >> (firsts & 31))[:, None] & (1 << tl.arange(0, 8))[None, :]
    return bits.reshape(LINES, TILE) != 0


@triton.jit
def measure_row(
    view,
    body,
    rim,
    token_inputs,
    stats,
    row,
    inv_temperature,
    ids,
    LINES: tl.constexpr,
    LANES: tl.constexpr,
    IDS: tl.constexpr,
):
    """Returns the row's offset, log_total and logprob, and its last tile of logits.

    Each thread keeps a running maximum and sums of its own, so that none waits for another.
    `body` is `view` itself, unless there is a `rim` (see `unaligned.py`).
    """
    target = -1
    if token_inputs.target is not None:
        target = column_of(body, tl.load(token_inputs.target + row))
    zeros = tl.zeros((LANES,), tl.float32)
    tops, rests, peaks, moments = zeros + LOWEST, zeros, zeros, zeros
    totals, weighted, best_logits, bests = zeros, zeros, zeros - INF, zeros.to(tl.int32)
    if rim is not None:
        tl.static_assert(stats.mean_logit is None and stats.argmax is None)
        edge = read_logits(view, row, rim, 0, inv_temperature, "")
        is_other = (rim < view.classes) & (
            rim != column_of(view, tl.load(token_inputs.target + row))
        )
        tops = tl.maximum(tl.where(is_other, edge, -INF), LOWEST)
        rests = tl.where(is_other, exp(edge - tops), 0.0)
    logits, steps = tl.zeros((LINES, TILE), tl.float32), tl.cdiv(body.classes, LINES * TILE)
    for step in range(steps):
        columns, lines = tile_at(step, LINES)
        logits = read_logits(body, row, columns, lines, inv_temperature, "")
        inside = columns < body.classes
        if stats.mean_logit is not None:
            totals += lane_sum(by_lane(body, tl.where(inside, logits, 0.0), LANES))
        if stats.weighted_logit is not None:
            weights = tl.load(body.class_weight + columns, inside, 0.0)
            weighted += lane_sum(by_lane(body, tl.where(inside, logits, 0.0) * weights, LANES))
        if step == steps - 1:
            logits = _keep_only(logits, inside)
        if stats.argmax is not None:
            best_logit = lane_max(by_lane(body, logits, LANES))
            is_best = by_lane(body, logits, LANES) == best_logit[None, :, None]
            first = tl.min(
                tl.min(tl.where(is_best, by_lane(body, columns, LANES), body.classes), 0), 1
            )
            bests = tl.where(best_logit > best_logits, first, bests)
            best_logits = tl.maximum(best_logit, best_logits)
        if token_inputs.target is not None and step == target // (LINES * TILE):
            logits = _keep_only(logits, columns != target)
        if IDS:
            logits = tl.where(_is_listed(ids, row, step, LINES), -INF, logits)

        new_tops = as_offset(tl.maximum(tops, lane_max(by_lane(body, logits, LANES))))
        gaps, decay = by_lane(body, logits, LANES) - new_tops[None, :, None], exp(tops - new_tops)
        masses = exp(gaps)
        if stats.entropy is not None:
            moments = decay * (moments + (rests + peaks) * finite_gap(tops - new_tops))
            moments += lane_sum(masses * finite_gap(gaps))
        if token_inputs.target is None:  # the largest, of mass 1, are then the ones to count apart
            lesser, dethroned = lane_sum(tl.where(gaps == 0, 0.0, masses)), new_tops > tops
            rests = tl.where(dethroned, rests + peaks, rests) * decay + lesser
            new_peaks = tl.where(lesser == INF, 0.0, tl.floor(lane_sum(masses) - lesser + 0.5))
            peaks = tl.where(dethroned, 0.0, peaks) + new_peaks
        else:
            rests = rests * decay + lane_sum(masses)
        tops = new_tops

    picked = -INF
    if token_inputs.target is not None:
        target = column_of(view, tl.load(token_inputs.target + row))
        picked = read_logits(view, row, target, target // TILE, inv_temperature, "")
        picked = tl.where(target < view.classes, picked, -INF)
    top, moment = tl.max(tops), 0.0
    decay = exp(tops - top)
    rest = tl.sum((rests.to(tl.float64) + peaks) * decay)
    if stats.entropy is not None:
        moment = tl.sum(decay * (moments + (rests + peaks) * finite_gap(tops - top)))
    if stats.mean_logit is not None:
        tl.store(stats.mean_logit + row, tl.sum(totals) / view.vocab)
    if stats.weighted_logit is not None:
        tl.store(stats.weighted_logit + row, tl.sum(weighted) / view.vocab)
    if stats.argmax is not None:
        best_logit = tl.max(best_logits)
        best = tl.min(tl.where(best_logits == best_logit, bests, view.classes - 1))
        tl.store(stats.argmax + row, view.vocab_start + best)
        put(stats.top, row, best_logit)

    row_offset, valid = tl.maximum(top, picked), True
    if IDS:
        slots = tl.arange(0, IDS)
        classes = tl.load(token_inputs.ids + row * ids.size + slots, slots < ids.size, -1)
        id_columns = column_of(view, classes)
        id_logits = read_logits(view, row, id_columns, id_columns // TILE, inv_temperature, "")
        id_logits = tl.where(id_columns < view.classes, id_logits, -INF)
        row_offset = tl.maximum(row_offset, tl.max(id_logits))
        valid = (tl.min(classes) >= -1) & (tl.max(classes) < view.vocab)
    row_offset = as_offset(row_offset)
    others = rest * exp(top - row_offset)
    moment = exp(top - row_offset) * (moment + rest.to(tl.float32) * finite_gap(top - row_offset))
    if IDS:
        gaps = id_logits - row_offset
        others += tl.sum(exp(gaps).to(tl.float64))
        moment += tl.sum(exp(gaps) * finite_gap(gaps))
    log_total, logprob = finish(
        view, token_inputs, stats, row, picked, row_offset, others, moment, valid
    )
    if IDS:
        id_logprobs = tl.where(classes == -1, 0.0, gaps - log_total)
        tl.store(stats.id_logprobs + row * ids.size + slots, id_logprobs, slots < ids.size)
        tl.store(
            stats.rest_logprob + row, (top - row_offset) + tl.log(rest.to(tl.float32)) - log_total
        )
    return row_offset, log_total, logprob, logits
