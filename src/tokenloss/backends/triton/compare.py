"""Two distributions, a program for each row: their divergence, its gradient, or both at once."""

import triton
import triton.language as tl

from tokenloss.backends.protocol import Block, Divergence, Rows, Stats
from tokenloss.backends.triton.launch import remembering
from tokenloss.backends.triton.measure import measure_row
from tokenloss.backends.triton.numerics import exp
from tokenloss.backends.triton.statistics import blank, is_live
from tokenloss.backends.triton.views import (
    TILE,
    by_lane,
    chain,
    coldness_of,
    lane_sum,
    launch_options,
    read_logits,
    read_values,
    tile_at,
    view_of,
    write,
    write_zeros,
)

# See `launch_options`. Two heads' rows are too long for the cache, so smaller programs win.
MEASURED, UNMEASURED = (32, 256, 64), (64, 512, 64)
NEARLY_CERTAIN = tl.constexpr(-(2.0**-10))


def compare(
    block: Block,
    teacher: Block,
    divergence: Divergence,
    rows: Rows,
    stats: Stats,
    measure: bool,
    slopes: Stats | None = None,
    out: Block | None = None,
) -> None:
    _compare[(stats.shift.shape[0],)](
        view := view_of(block),
        view_of(teacher),
        rows,
        stats,
        stats.of_teacher(),
        slopes,
        out and view_of(out),
        divergence.beta,
        KIND=divergence.kind,
        MEASURE=measure,
        GRADIENT=slopes is not None,
        NEW_STUDENT=measure and not block.measured,
        NEW_TEACHER=measure and not teacher.measured,
        **launch_options(view, *(MEASURED if block.form == "offsets" else UNMEASURED)),
    )


@remembering
@triton.jit
def _compare(
    view,
    teacher,
    rows,
    stats,
    teacher_stats,
    slopes,
    out,
    beta,
    KIND: tl.constexpr,
    MEASURE: tl.constexpr,
    GRADIENT: tl.constexpr,
    NEW_STUDENT: tl.constexpr,
    NEW_TEACHER: tl.constexpr,
    LINES: tl.constexpr,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    if is_live(rows, row):
        coldness = coldness_of(rows, row)
        ours = _normalizer(view, rows, stats, row, coldness, NEW_STUDENT, LINES, LANES)
        theirs = ours
        if KIND != "soft":
            theirs = _normalizer(
                teacher, rows, teacher_stats, row, coldness, NEW_TEACHER, LINES, LANES
            )
        known = ours, theirs, coldness, beta
        # The likeliest class's logprob is -log_total. Other rows skip a fifth of the work.
        if -ours[1] > NEARLY_CERTAIN:
            _walk(
                view,
                teacher,
                out,
                stats,
                slopes,
                row,
                known,
                KIND,
                True,
                MEASURE,
                GRADIENT,
                LINES,
                LANES,
            )
        else:
            _walk(
                view,
                teacher,
                out,
                stats,
                slopes,
                row,
                known,
                KIND,
                False,
                MEASURE,
                GRADIENT,
                LINES,
                LANES,
            )
    else:
        if MEASURE:
            blank(stats, row)
            blank(teacher_stats, row)
        if GRADIENT:
            write_zeros(out, row, 0, LINES)


@triton.jit
def _walk(
    view,
    teacher,
    out,
    stats,
    slopes,
    row,
    known,
    KIND: tl.constexpr,
    CONFIDENT: tl.constexpr,
    MEASURE: tl.constexpr,
    GRADIENT: tl.constexpr,
    LINES: tl.constexpr,
    LANES: tl.constexpr,
):
    """A live row's divergence and gradient. Only if `CONFIDENT` may a class be nearly certain."""
    coldness = known[2]
    # The forward KL's pulls are `p - q`, which sums to 0, so its gradient need not wait.
    AT_ONCE: tl.constexpr = MEASURE and GRADIENT and KIND == "forward"
    steps = tl.cdiv(view.classes, LINES * TILE)
    if MEASURE:
        shares, pulls = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
        for step in range(steps):
            columns, logits, _, share, pull = _tile(
                view, teacher, row, step, known, KIND, CONFIDENT, LINES, ""
            )
            shares += lane_sum(by_lane(view, tl.where(columns < view.classes, share, 0.0), LANES))
            if KIND != "forward":
                pulls += lane_sum(by_lane(view, tl.where(columns < view.classes, pull, 0.0), LANES))
            if AT_ONCE:
                gradient = tl.load(slopes.divergence + row) * pull
                write(out, row, columns, chain(view, gradient, logits, coldness))
        total_pull = tl.sum(pulls)
        tl.store(stats.divergence + row, tl.sum(shares))
        tl.store(stats.total_pull + row, total_pull)
    else:
        total_pull = tl.load(stats.total_pull + row)

    if GRADIENT and not AT_ONCE:
        slope = tl.load(slopes.divergence + row)
        for step in range(steps):  # backwards, to meet what is still in the cache
            columns, logits, log_p, _, pull = _tile(
                view, teacher, row, steps - 1 - step, known, KIND, CONFIDENT, LINES, "evict_first"
            )
            mass = exp(log_p)
            if CONFIDENT:  # see `divergences.through_softmax`
                near = log_p > NEARLY_CERTAIN
                mass = tl.where(near, _less_one(log_p), mass)
                pull = tl.where(near, pull - total_pull, pull)
            gradient = tl.fma(mass, -total_pull, pull)
            write(out, row, columns, chain(view, slope * gradient, logits, coldness))
    if GRADIENT:
        write_zeros(out, row, steps, LINES)


@triton.jit
def _normalizer(
    view, rows, stats, row, coldness, NEW: tl.constexpr, LINES: tl.constexpr, LANES: tl.constexpr
):
    if NEW:
        shift, log_total, _, _ = measure_row(
            view, view, None, rows, stats, row, coldness, None, LINES, LANES, 0
        )
        return shift, log_total
    return tl.load(stats.shift + row), tl.load(stats.log_total + row)


@triton.jit
def _tile(
    view,
    teacher,
    row,
    step,
    known,
    KIND: tl.constexpr,
    CONFIDENT: tl.constexpr,
    LINES: tl.constexpr,
    EVICT: tl.constexpr,
):
    """A tile's columns, the student's logits and logprobs, and `divergences.terms`."""
    ours, theirs, coldness, beta = known
    columns, lines = tile_at(step, LINES)
    logits = read_logits(view, row, columns, lines, coldness, EVICT)
    log_p = (logits - ours[0]) - ours[1]
    p = exp(log_p)
    if KIND == "soft":
        pull = -read_values(teacher, row, columns, EVICT)
        share = _times(pull, log_p)
    else:
        log_q = (read_logits(teacher, row, columns, lines, coldness, EVICT) - theirs[0]) - theirs[1]
        q = exp(log_q)
        gap = p - q
        if CONFIDENT:
            near = tl.minimum(log_p, log_q) > NEARLY_CERTAIN
            gap = tl.where(near, _less_one(log_p) - _less_one(log_q), gap)
        if KIND == "forward":
            pull = gap
            share = _times(q, log_q - log_p) + pull
        elif KIND == "reverse":
            pull = _times(p, log_p - log_q)
            share = pull - gap
        elif KIND == "total_variation":
            pull = tl.where(gap > 0, 0.5, tl.where(gap < 0, -0.5, gap)) * p
            share = tl.abs(gap) * 0.5
        else:
            mixture = tl.fma(beta, q, (1 - beta) * p)
            log_mixture = tl.log(tl.maximum(mixture, 1.2e-38, tl.PropagateNan.ALL))
            if CONFIDENT:
                deficit = tl.fma(beta, _less_one(log_q), (1 - beta) * _less_one(log_p))
                log_mixture = tl.where(near, tl.fma(-0.5 * deficit, deficit, deficit), log_mixture)
            pull = _times((1 - beta) * p, log_p - log_mixture)
            share = _times(beta * q, log_q - log_mixture) + pull
    return columns, logits, log_p, share, pull


@triton.jit
def _less_one(logprob):
    """`expm1`, for a class that is nearly certain."""
    return tl.fma(0.5 * logprob, logprob, logprob)


@triton.jit
def _times(mass, nats):
    return tl.where(mass == 0, 0.0, mass * nats)
