"""One launch that lists each token's entries of a sparse gradient."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import FormatName, LogitsSource, Sparse, Stats, TokenInputs
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import exp, expm1
from tokenloss.backends.triton.statistics import get, is_live

SLOTS = tl.constexpr(128)
"""How many of a token's entries are read at a time. One warp does it, and needs no barrier."""


class Lists(NamedTuple):
    """A list of entries for each token, or for each class.

    A key is twice the class or the token that the entry names. In a token's list, the target's has
    1 more, so that it sorts after that class's other entries.
    """

    keys: Tensor
    amounts: Tensor
    bounds: Tensor  # [lists, 2]: where each list starts and ends


def empty_lists(like: Tensor, lists: int, entries: int) -> Lists:
    return Lists(
        like.new_empty(entries, dtype=torch.int32),
        like.new_empty(entries, dtype=torch.float32),
        like.new_empty(lists, 2, dtype=torch.int64),
    )


def of_samples(
    samples: Sparse,
    format: FormatName,
    head: LogitsSource,
    token_inputs: TokenInputs,
    stats: Stats,
    stat_grads: Stats,
) -> Lists:
    """See `Backend.sampled_products`."""
    tokens, count = samples.columns.shape
    out = empty_lists(samples.columns, tokens, tokens * (count + 1))
    _list_samples[(tokens,)](
        samples,
        token_inputs,
        stats,
        stat_grads,
        out,
        count,
        head.classes,
        head.vocab_start,
        float(head.scale),
        head.softcap,
        EXPONENTIALS=format == "exponentials",
        num_warps=1,
        **FUSING,
    )
    return out


def of_ids(ids: Tensor, grads: Tensor, classes: int) -> Lists:
    """See `Backend.listed_products`."""
    tokens, count = ids.shape
    out = empty_lists(ids, tokens, tokens * count)
    _list_ids[(tokens,)](
        ids.contiguous(), grads.contiguous(), out, count, classes, num_warps=1, **FUSING
    )
    return out


@remembering
@triton.jit
def _list_samples(
    samples,
    token_inputs,
    stats,
    stat_grads,
    out,
    count,
    classes,
    vocab_start,
    scale,
    softcap,
    EXPONENTIALS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    first = row * (count + 1)
    end = first
    if is_live(token_inputs, row):
        logprob, log_total = tl.load(stats.logprob + row), tl.load(stats.log_total + row)
        dlogprob, dlse = get(stat_grads.logprob, row), get(stat_grads.logsumexp, row)
        temperature = 1.0
        if token_inputs.temperature is not None:
            temperature = tl.load(token_inputs.temperature + row)
        factor, gain = dlse - dlogprob, scale / temperature
        if EXPONENTIALS:
            factor = factor * exp(-log_total) * gain
        entry = (dlse * exp(logprob) - dlogprob * expm1(logprob)) * gain
        if softcap is not None:
            ratio = (logprob + log_total + tl.load(stats.row_offset + row)) * temperature / softcap
            entry *= tl.maximum(1 - ratio * ratio, 0.0)

        for start in range(0, count, SLOTS):
            slots = start + tl.arange(0, SLOTS)
            columns = tl.load(samples.columns + row * count + slots, slots < count, classes)
            masses = tl.load(samples.amounts + row * count + slots, slots < count, 0.0)
            end = append(out, end, 2 * columns, masses * factor, columns < classes)
        target = tl.load(token_inputs.target + row) - vocab_start
        is_here = (target >= 0) & (target < classes)
        tl.store(out.keys + end, 2 * target + 1, is_here)
        tl.store(out.amounts + end, entry, is_here)
        end += is_here.to(tl.int64)
    _close(out, row, first, end, count + 1, classes)


@remembering
@triton.jit(do_not_specialize=["count"])
def _list_ids(ids, grads, out, count, classes):
    row = tl.program_id(0).to(tl.int64)
    first = row * count
    end = first
    for start in range(0, count, SLOTS):
        slots = start + tl.arange(0, SLOTS)
        columns = tl.load(ids + first + slots, slots < count, -1)
        amounts = tl.load(grads + first + slots, slots < count, 0.0)
        keys = 2 * columns.to(tl.int32) + (slots == count - 1).to(tl.int32)
        end = append(out, end, keys, amounts, (columns >= 0) & (columns < classes) & (amounts != 0))
    _close(out, row, first, end, count, classes)


@triton.jit
def append(lists, end, keys, amounts, wanted):
    """Add the wanted entries to the list that ends at `end`, and return its new end."""
    ones = wanted.to(tl.int32)
    at = end + tl.cumsum(ones, 0) - 1
    tl.store(lists.keys + at, keys, wanted)
    tl.store(lists.amounts + at, amounts, wanted)
    return end + tl.sum(ones)


@triton.jit
def _close(lists, row, first, end, room, classes):
    """The room that a list leaves gets keys that sort after every class."""
    tl.store(lists.bounds + 2 * row, first)
    tl.store(lists.bounds + 2 * row + 1, end)
    for start in range((end - first).to(tl.int32), room, SLOTS):
        slots = start + tl.arange(0, SLOTS)
        tl.store(lists.keys + first + slots, 2 * classes, slots < room)
