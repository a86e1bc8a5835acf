"""From each token's list of entries to each class's: one sort and one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.triton.entries import Lists, empty_lists
from tokenloss.backends.triton.launch import FUSING, remembering

SPAN, LEVELS = tl.constexpr(512), tl.constexpr(64)
"""The classes or entries that one program serves, and the levels of popularity."""


class Census(NamedTuple):
    """How popular each class is. The targets' entries do not count."""

    levels: Tensor  # 0 for no entry, and then four levels for each doubling
    tallies: Tensor  # [spans, LEVELS]: how many classes of each span have each level
    targets: Tensor  # where, in each class's list, the targets' entries start


def empty_census(like: Tensor, classes: int) -> Census:
    return Census(
        like.new_empty(classes, dtype=torch.int32),
        like.new_empty(-(-classes // SPAN.value), LEVELS.value, dtype=torch.int32),
        like.new_empty(classes, dtype=torch.int64),
    )


def transpose(of_token: Lists, classes: int, census: Census | None) -> Lists:
    """Each class's list, in the order of the tokens but with the targets last. Fills `census`."""
    keys, order = of_token.keys.sort(stable=True)
    entries = keys.shape[0]
    out = empty_lists(keys, classes, entries)
    _transpose[(-(-classes // SPAN.value) + -(-entries // SPAN.value),)](
        keys,
        order,
        of_token.amounts,
        out,
        census,
        entries,
        entries.bit_length(),
        entries // of_token.bounds.shape[0],
        classes,
        **FUSING,
    )
    return out


@remembering
@triton.jit(do_not_specialize=["entries", "halvings", "room"])
def _transpose(keys, order, amounts, out, census, entries, halvings, room, classes):
    """The first programs find the classes' lists in the sorted keys. The others fill the lists."""
    program, spans = tl.program_id(0), tl.cdiv(classes, SPAN)
    if program < spans:
        names = program * SPAN + tl.arange(0, SPAN)
        inside, starts = names < classes, _count_below(2 * names, keys, entries, halvings)
        ends = _count_below(2 * names + 2, keys, entries, halvings)
        tl.store(out.bounds + 2 * names, starts, inside)
        tl.store(out.bounds + 2 * names + 1, ends, inside)
        if census is not None:
            targets = _count_below(2 * names + 1, keys, entries, halvings)
            levels, level = tl.where(inside, _level_of(targets - starts), -1), tl.arange(0, LEVELS)
            tally = tl.sum((levels[:, None] == level[None, :]).to(tl.int32), 0)
            tl.store(census.targets + names, targets, inside)
            tl.store(census.levels + names, levels, inside)
            tl.store(census.tallies + program * LEVELS + level, tally)
    else:
        at = (program - spans).to(tl.int64) * SPAN + tl.arange(0, SPAN)
        is_entry = tl.load(keys + at, at < entries, 2 * classes) < 2 * classes
        source = tl.load(order + at, is_entry, 0)
        tl.store(out.keys + at, 2 * (source // room), is_entry)
        tl.store(out.amounts + at, tl.load(amounts + source, is_entry), is_entry)


@triton.jit
def _count_below(limits, keys, entries, halvings):
    """By binary search."""
    count, one = tl.zeros(limits.shape, tl.int64), tl.full((), 1, tl.int64)
    for halving in range(halvings):
        further = count + (one << (halvings - 1 - halving))
        key = tl.load(keys + further - 1, further <= entries, 2**31 - 1)
        count = tl.where(key < limits, further, count)
    return count


@triton.jit
def _level_of(counts):
    """A float's exponent and its next two bits are a rough logarithm."""
    logarithm = (counts.to(tl.float32).to(tl.int32, bitcast=True) >> 21) - 4 * 127
    return tl.minimum(tl.maximum(logarithm + 1, 0), LEVELS - 1)
