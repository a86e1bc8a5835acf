"""From sums over a row to its statistics. Every kernel that measures ends here."""

import triton
import triton.language as tl

from tokenloss.backends.triton.numerics import INF, exp, finite_gap, log1p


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
def is_live(token_inputs, row):
    if token_inputs.live is not None:
        return tl.load(token_inputs.live + row)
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
    put(stats.row_offset, row, 0.0)
    put(stats.log_total, row, 0.0)
    put(stats.dlogp_sum, row, 0.0)


@triton.jit
def finish(view, token_inputs, stats, row, picked, row_offset, others, moment, valid):
    """Store and return `log_total` and `logprob`, and store what follows from them.

    `picked` is the target's logit. Over the other classes, `others` sums `exp(logit - row_offset)`
    in float64, and `moment` sums that times `logit - row_offset`. A confident row's total is barely
    above 1, and that excess keeps its digits.
    """
    gap = picked - row_offset
    mass = exp(gap)
    total, excess = (
        (others + mass).to(tl.float32),
        (others + (mass.to(tl.float64) - 1)).to(tl.float32),
    )
    log_total = tl.where(tl.abs(excess) < 0.5, log1p(excess), tl.log(total))
    if token_inputs.target is not None:
        target = tl.load(token_inputs.target + row)
        valid = valid & (target >= 0) & (target < view.vocab)
    log_total = tl.where(valid, log_total, float("nan"))
    put(stats.logsumexp, row, row_offset + log_total)
    log_total = tl.where(log_total == INF, float("nan"), log_total)  # such a row has no softmax
    put(stats.row_offset, row, row_offset)
    put(stats.log_total, row, log_total)
    put(stats.logprob, row, gap - log_total)
    put(stats.entropy, row, log_total - (moment + mass * finite_gap(gap)) / total)
    return log_total, gap - log_total
