"""A plain loss and its gradient from one read of the logits, with several programs for each row.

A long row does not fit one program's registers. So each program holds a part of it, posts that
part's sum on a *board* in global memory, and waits until the row's other parts have posted theirs.

The card may start programs in any order, so each takes the next job from a counter. Then only the
newest row can lack a program, and the older rows finish and make room for it. But a card with few
free cores may never hold a whole row. So a program that has waited too long puts its job off, and
writes nothing. A second launch, in which every sum is already posted, does those jobs.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from tokenloss.backends.protocol import Stats, TokenInputs, filled
from tokenloss.backends.triton.launch import remembering
from tokenloss.backends.triton.numerics import INF, INTERPRETED, LOWEST, ON_NVIDIA, exp, expm1
from tokenloss.backends.triton.statistics import blank, finish, is_live
from tokenloss.backends.triton.views import (
    BlockView,
    chain,
    column_of,
    inv_temperature_of,
    read_logits,
    write,
)

PART = 8192
"""The classes that one program holds."""

# Warps and registers. With fp32, a softcap or padding, a thread has room for half as many classes.
LEAN, ROOMY = (4, 96), (8, 64)

# Shorter rows are still in the cache for a second read. A warp reads 32 posts at once.
_FEWEST_PARTS, _MOST_PARTS = 3, 32
# From this many GB/s, as on an H200, two reads are faster for rows of up to four parts too.
_FAST_MEMORY = 4000

PATIENCE = 1024
"""How often a program looks for the other posts. Each look takes a trip to the L2 cache."""

_CATCHING_UP = 256  # programs in the second launch, which usually have nothing to do

# The board holds the count of jobs taken and the count of jobs put off, in a cache line of their
# own. Then come a post for each job, and the list of the jobs put off.
_HEADER = tl.constexpr(16)
_POSTED = tl.constexpr(1 << 31)  # the sign bit of a post's sum, so that no post is 0


def can_read_once(view: BlockView, out: BlockView, stats: Stats) -> bool:
    """Whether `read_once` serves these rows, given that they have a target."""
    if not (ON_NVIDIA or INTERPRETED) or view.unaligned or out.unaligned:
        return False
    if _count_parts(out) not in served_parts(view.data.device):
        return False
    others = stats._replace(logprob=None, row_offset=None, log_total=None)
    return all(x is None for x in (view.tops, view.bias, *others))


def read_once(
    view: BlockView, token_inputs: TokenInputs, stats: Stats, stat_grads: Stats, out: BlockView
) -> None:
    """Fill `stats`, and write the logits' gradient to `out`, which may be their own memory."""
    parts = _count_parts(out)
    jobs = filled(stats.row_offset).shape[0] * parts
    board = view.data.new_zeros(_HEADER.value + 2 * jobs, dtype=torch.int64)
    arguments = view, token_inputs, stats, filled(stat_grads.logprob), out, board, jobs
    is_lean = view.data.element_size() == 2 and view.softcap is None and out.padded is None
    warps, registers = LEAN if is_lean else ROOMY
    options: dict[str, Any] = {"PART": PART, "PARTS": parts, "num_warps": warps}
    options |= {"maxnreg": registers, "enable_fp_fusion": False}  # a logit must round alike twice
    _read_once[(jobs,)](*arguments, PATIENCE=PATIENCE, **options)
    _catch_up[(min(jobs, _CATCHING_UP),)](*arguments, **options)


def _count_parts(out: BlockView) -> int:
    return -(-out.width // PART)


@functools.cache
def served_parts(device: torch.device) -> range:
    """How many parts a row may have, to be read once on this device."""
    if device.type != "cuda":
        return range(_FEWEST_PARTS, _MOST_PARTS + 1)
    fewest = 5 if triton.testing.get_dram_gbps(device.index) >= _FAST_MEMORY else _FEWEST_PARTS
    # A row's parts should all run at once. A core holds several, which leaves other streams room.
    cores = torch.cuda.get_device_properties(device).multi_processor_count
    return range(fewest, min(cores, _MOST_PARTS) + 1)


@remembering
@triton.jit(do_not_specialize=["jobs"])
def _read_once(
    view,
    token_inputs,
    stats,
    dlogprobs,
    out,
    board,
    jobs,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    PATIENCE: tl.constexpr,
):
    job = tl.atomic_add(board, 1, sem="relaxed").to(tl.uint32)
    _do_job(view, token_inputs, stats, dlogprobs, out, board, jobs, job, PART, PARTS, PATIENCE)


@remembering
@triton.jit(do_not_specialize=["jobs"])
def _catch_up(
    view, token_inputs, stats, dlogprobs, out, board, jobs, PART: tl.constexpr, PARTS: tl.constexpr
):
    for place in range(tl.program_id(0), tl.load(board + 1).to(tl.int32), tl.num_programs(0)):
        job = tl.load(board + _HEADER + jobs + place).to(tl.uint32)
        _do_job(view, token_inputs, stats, dlogprobs, out, board, jobs, job, PART, PARTS, 0)


@triton.jit
def _do_job(
    view,
    token_inputs,
    stats,
    dlogprobs,
    out,
    board,
    jobs,
    job,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    PATIENCE: tl.constexpr,
):
    """A `PATIENCE` of 0 means that the first launch has made every post."""
    row, part = (job // PARTS).to(tl.int64), (job % PARTS).to(tl.int32)
    columns, posts = part * PART + tl.arange(0, PART), board + _HEADER + row * PARTS
    target, dlogprob = tl.load(token_inputs.target + row), tl.load(dlogprobs + row)
    inv_temperature = inv_temperature_of(token_inputs, row)
    if is_live(token_inputs, row):
        logits = read_logits(view, row, columns, 0, inv_temperature, "evict_first")
        # One part leads: it sums the target apart, and stores the row's statistics. No other may
        # read the target's logit, which the gradient may replace.
        column = column_of(view, target)
        leads = part == tl.minimum(column, view.classes - 1) // PART
        picked = read_logits(view, row, tl.where(leads, column, view.width), 0, inv_temperature, "")
        picked = tl.where(leads & (column < view.classes), picked, -INF)
        if leads | ((part + 1) * PART > view.classes):
            tl.debug_barrier()  # keeps this a branch; as a select, every part would pay
            logits = tl.where((columns < view.classes) & (columns != column), logits, -INF)

        top = tl.maximum(tl.maximum(tl.max(logits), picked), LOWEST)
        masses = exp(logits - top)
        unscaled = chain(view, masses, logits, inv_temperature)  # now, to free the logits
        rest = tl.sum(masses)
        if PATIENCE:
            _post(posts + part, top, rest + exp(picked - top))
        tops, sums, has_all = _collect(posts, PARTS, PATIENCE)
        row_offset = tl.max(tops)
        decays = exp(tops - row_offset)
        factor = -dlogprob * exp(top - row_offset) / tl.sum(sums * decays)
        factor = tl.where((target >= 0) & (target < view.vocab), factor, float("nan"))
        write(out, row, columns, unscaled * factor, has_all)  # a branch would spill
        if leads & has_all:
            sums = tl.where(tl.arange(0, 32) == part, rest, sums)
            others = tl.sum(sums.to(tl.float64) * decays)
            _, logprob = finish(
                view, token_inputs, stats, row, picked, row_offset, others, 0.0, True
            )
            # 1 - p comes from expm1, so that a confident token keeps its gradient.
            entry = chain(view, -dlogprob * expm1(logprob), picked, inv_temperature)
            tl.debug_barrier()  # the entry replaces what another thread has just stored
            write(out, row, tl.where(column < view.classes, column, out.width), entry)
        if not has_all:
            place = tl.atomic_add(board + 1, 1, sem="relaxed")
            tl.store(board + _HEADER + jobs + place, job.to(tl.int64))
    else:
        write(out, row, columns, tl.zeros((PART,), tl.float32))
        if part == 0:
            blank(stats, row)


@triton.jit
def _post(at, top, total):
    """Both numbers go in one word, so a reader needs no fence."""
    high, low = top.to(tl.uint32, bitcast=True), total.to(tl.uint32, bitcast=True)
    tl.atomic_xchg(at, (high.to(tl.int64) << 32) | low.to(tl.int64) | _POSTED, sem="relaxed")


# Each thread waits for its own word. A loop in Triton would need the threads to agree at each turn.
# They agree once, at the end: if any thread has no word, all of them return 0.
_AWAIT = tl.constexpr("""{
    .reg .pred posted, waits, all_posted;
    .reg .b64 word;
    .reg .s32 looks;
    mov.s32 looks, $2;
again:
    ld.relaxed.gpu.global.b64 word, [$1];
    sub.s32 looks, looks, 1;
    setp.ne.b64 posted, word, 0;
    setp.gt.and.s32 waits, looks, 0, !posted;
    @waits bra again;
    barrier.red.and.pred all_posted, 0, posted;
    selp.b64 $0, word, 0, all_posted;
}""")


@triton.jit
def _collect(posts, PARTS: tl.constexpr, PATIENCE: tl.constexpr):
    """Each part's largest logit and its sum, and whether all came. Spare slots have no mass."""
    slots = tl.arange(0, 32)
    at = posts + tl.minimum(slots, PARTS - 1)
    if INTERPRETED:
        words = tl.load(at)
    else:
        looks = tl.full((32,), PATIENCE, tl.int32)
        words = tl.inline_asm_elementwise(
            _AWAIT, "=l,l,r", [at, looks], tl.int64, is_pure=False, pack=1
        )
    tops = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    sums = tl.abs(words.to(tl.int32).to(tl.float32, bitcast=True))
    return tops, tl.where(slots < PARTS, sums, 0.0), tl.min((words != 0).to(tl.int32)) != 0
