"""Two distributions, a program for each row: their divergence, its gradient, or both at once."""

import triton
import triton.language as tl

from tokenloss.backends.protocol import Block, Divergence, Rows, Stats
from tokenloss.backends.triton.numerics import exp
from tokenloss.backends.triton.statistics import blank, is_live, measure_row
from tokenloss.backends.triton.views import (
    TILE,
    chain,
    coldness_of,
    read_logits,
    read_values,
    tile_at,
    tile_lines,
    view_of,
    write,
    write_zeros,
)

LINES, WARPS = 32, 8


def compare(
    block: Block,
    teacher: Block,
    divergence: Divergence,
    rows: Rows,
    stats: Stats,
    measure: bool,
    slopes: Stats | None,
    out: Block | None,
) -> None:
    _compare[(len(stats.shift),)](
        view_of(block),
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
        LINES=tile_lines(block.classes, LINES),
        num_warps=WARPS,
    )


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
):
    row = tl.program_id(0).to(tl.int64)
    if is_live(rows, row):
        coldness = coldness_of(rows, row)
        ours = _normalizer(view, rows, stats, row, coldness, NEW_STUDENT, LINES)
        theirs = ours
        if KIND != "soft":
            theirs = _normalizer(teacher, rows, teacher_stats, row, coldness, NEW_TEACHER, LINES)
        known = ours, theirs, coldness, beta

        if MEASURE:
            shares, pulls = tl.zeros((LINES, TILE), tl.float32), tl.zeros((LINES, TILE), tl.float32)
            for step in range(tl.cdiv(view.classes, LINES * TILE)):
                columns, _, _, share, pull = _tile(view, teacher, row, step, known, KIND, LINES, "")
                shares += tl.where(columns < view.classes, share, 0.0)
                pulls += tl.where(columns < view.classes, pull, 0.0)
            total_pull = tl.sum(pulls)
            tl.store(stats.divergence + row, tl.sum(shares))
            tl.store(stats.total_pull + row, total_pull)
        else:
            total_pull = tl.load(stats.total_pull + row)

        if GRADIENT:
            slope, steps = tl.load(slopes.divergence + row), tl.cdiv(out.width, LINES * TILE)
            for step in range(steps):  # backwards, to meet what is still in the cache
                columns, logits, p, _, pull = _tile(
                    view, teacher, row, steps - 1 - step, known, KIND, LINES, "evict_first"
                )
                write(
                    out,
                    row,
                    columns,
                    chain(view, slope * (pull - p * total_pull), logits, coldness),
                )
    else:
        if MEASURE:
            blank(stats, row)
            blank(teacher_stats, row)
        if GRADIENT:
            write_zeros(out, row, LINES)


@triton.jit
def _normalizer(view, rows, stats, row, coldness, NEW: tl.constexpr, LINES: tl.constexpr):
    if NEW:
        shift, log_total, _ = measure_row(view, rows, stats, row, coldness, None, LINES, 0)
        return shift, log_total
    else:
        return tl.load(stats.shift + row), tl.load(stats.log_total + row)


@triton.jit
def _tile(
    view, teacher, row, step, known, KIND: tl.constexpr, LINES: tl.constexpr, EVICT: tl.constexpr
):
    """A tile's columns, the student's logits and probabilities, and `divergences.terms`."""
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
        if KIND == "forward":
            pull = p - q
            share = _times(q, log_q - log_p) + pull
        elif KIND == "reverse":
            pull = _times(p, log_p - log_q)
            share = pull - (p - q)
        elif KIND == "total_variation":
            pull = tl.where(p == q, 0.0, tl.where(p > q, 0.5, -0.5) * p)
            share = tl.abs(p - q) * 0.5
        else:
            log_mixture = tl.log(tl.maximum(beta * q + (1 - beta) * p, 1.2e-38))
            pull = _times((1 - beta) * p, log_p - log_mixture)
            share = _times(beta * q, log_q - log_mixture) + pull
    return columns, logits, p, share, pull


@triton.jit
def _times(mass, log):
    return tl.where(mass == 0, 0.0, mass * log)
