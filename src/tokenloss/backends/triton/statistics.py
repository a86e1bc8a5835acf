"""From sums over a row to its statistics. Every kernel that measures ends here."""

import triton
import triton.language as tl

from tokenloss.backends.triton.numerics import INF, LOWEST, exp, finite_gap, log1p
from tokenloss.backends.triton.views import TILE, column_of, read_logits, tile_at


@triton.jit
def put(column, row, value):
    if column is not None:
        tl.store(column + row, value)


@triton.jit
def get(column, row):
    """A row's entry, or 0 from a column that is not there."""
    if column is not None:
        return tl.load(column + row)
    return 0.0


@triton.jit
def is_live(rows, row):
    if rows.live is not None:
        return tl.load(rows.live + row)
    return True


@triton.jit
def blank(stats, row):
    """A masked row's statistics, but for the ids'."""
    put(stats.logprob, row, 0.0)
    put(stats.logsumexp, row, 0.0)
    put(stats.entropy, row, 0.0)
    put(stats.mean_logit, row, 0.0)
    put(stats.weighted_logit, row, 0.0)
    put(stats.rest_logprob, row, 0.0)
    put(stats.divergence, row, 0.0)
    put(stats.argmax, row, -1)
    put(stats.top, row, 0.0)
    put(stats.shift, row, 0.0)
    put(stats.log_total, row, 0.0)
    put(stats.total_pull, row, 0.0)


@triton.jit
def finish(view, rows, stats, row, picked, shift, others, moment, valid):
    """Store and return `log_total` and `logprob`, and store what follows from them.

    `picked` is the target's logit. Over the other classes, `others` sums `exp(logit - shift)` in
    float64, and `moment` sums that times `logit - shift`. A confident row's total is barely above
    1, and that excess keeps its digits.
    """
    gap = picked - shift
    mass = exp(gap)
    total, excess = (
        (others + mass).to(tl.float32),
        (others + (mass.to(tl.float64) - 1)).to(tl.float32),
    )
    log_total = tl.where(tl.abs(excess) < 0.5, log1p(excess), tl.log(total))
    if rows.target is not None:
        target = tl.load(rows.target + row)
        valid = valid & (target >= 0) & (target < view.vocab)
    log_total = tl.where(valid, log_total, float("nan"))
    put(stats.shift, row, shift)
    put(stats.log_total, row, log_total)
    put(stats.logsumexp, row, shift + log_total)
    put(stats.logprob, row, gap - log_total)
    put(stats.entropy, row, log_total - (moment + mass * finite_gap(gap)) / total)
    return log_total, gap - log_total


@triton.jit
def measure_row(view, rows, stats, row, coldness, ids, LINES: tl.constexpr, IDS: tl.constexpr):
    """One sweep with a running maximum. Returns shift, log_total, logprob and the last tile."""
    picked = -INF
    if rows.target is not None:
        target = column_of(view, tl.load(rows.target + row))
        picked = read_logits(view, row, target, target // TILE, coldness, "")
        picked = tl.where(target < view.classes, picked, -INF)

    top, rest, moment = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float64), 0.0
    total, weighted, best_logit, best = 0.0, 0.0, -INF, 0
    logits = tl.zeros((LINES, TILE), tl.float32)
    for step in range(tl.cdiv(view.classes, LINES * TILE)):
        columns, lines = tile_at(step, LINES)
        logits = read_logits(view, row, columns, lines, coldness, "")
        summed = columns < view.classes
        if stats.mean_logit is not None:
            total += tl.sum(tl.where(summed, logits, 0.0))
        if stats.weighted_logit is not None:
            weights = tl.load(view.class_weight + columns, summed, 0.0)
            weighted += tl.sum(tl.where(summed, logits, 0.0) * weights)
        if stats.argmax is not None:
            tile_best = tl.max(tl.where(summed, logits, -INF))
            first = tl.min(tl.where(summed & (logits == tile_best), columns, view.classes - 1))
            best = tl.where(tile_best > best_logit, first, best)
            best_logit = tl.maximum(tile_best, best_logit)
        if rows.target is not None:
            summed &= columns != target
        if IDS:
            words = tl.load(ids.bits + row * ids.words + (columns >> 5), columns < view.classes, 0)
            summed &= ((words >> (columns & 31)) & 1) == 0
        logits = tl.where(summed, logits, -INF)
        new_top = tl.maximum(top, tl.max(logits))
        masses, decay = exp(logits - new_top), exp(top - new_top)
        if stats.entropy is not None:
            moment = decay * (moment + rest.to(tl.float32) * finite_gap(top - new_top))
            moment += tl.sum(masses * finite_gap(logits - new_top))
        top, rest = new_top, rest * decay
        if rows.target is None:  # the largest, of mass 1, is then the one to sum apart
            rest += tl.sum((logits == top).to(tl.float32))
            masses = tl.where(logits == top, 0.0, masses)
        rest += tl.sum(masses)
    put(stats.mean_logit, row, total / view.vocab)
    put(stats.weighted_logit, row, weighted / view.vocab)
    put(stats.argmax, row, view.first + best)
    put(stats.top, row, best_logit)

    shift, valid = tl.maximum(top, picked), True
    if IDS:
        slots = tl.arange(0, IDS)
        classes = tl.load(rows.ids + row * ids.size + slots, slots < ids.size, -1)
        id_columns = column_of(view, classes)
        id_logits = read_logits(view, row, id_columns, id_columns // TILE, coldness, "")
        id_logits = tl.where(id_columns < view.classes, id_logits, -INF)
        shift = tl.maximum(shift, tl.max(id_logits))
        valid = (tl.min(classes) >= -1) & (tl.max(classes) < view.vocab)
    others = rest * exp(top - shift)
    moment = exp(top - shift) * (moment + rest.to(tl.float32) * finite_gap(top - shift))
    if IDS:
        gaps = id_logits - shift
        others += tl.sum(exp(gaps).to(tl.float64))
        moment += tl.sum(exp(gaps) * finite_gap(gaps))
    log_total, logprob = finish(view, rows, stats, row, picked, shift, others, moment, valid)
    if IDS:
        id_logprobs = tl.where(classes == -1, 0.0, gaps - log_total)
        tl.store(stats.id_logprobs + row * ids.size + slots, id_logprobs, slots < ids.size)
        tl.store(stats.rest_logprob + row, (top - shift) + tl.log(rest.to(tl.float32)) - log_total)
    return shift, log_total, logprob, logits
