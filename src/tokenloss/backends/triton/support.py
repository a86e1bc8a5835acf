"""One launch that sorts each token's support, drops its repeats and adds its target."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends import support
from tokenloss.backends.protocol import SupportTable, TokenInputs
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import INF
from tokenloss.backends.triton.statistics import is_live

_MOST_IDS = 1024  # A program sorts them in its registers. Longer lists hide PyTorch's launches.


def support_table(ids: Tensor, token_inputs: TokenInputs, vocab: int) -> SupportTable:
    """See `Backend.support_table`."""
    (tokens, count), target = ids.shape, token_inputs.target
    if not tokens or count > _MOST_IDS:
        return support.support_table(ids, token_inputs, vocab)
    width = count + (target is not None)
    table = SupportTable(
        ids.new_empty(tokens, count, dtype=torch.int32),
        ids.new_empty(tokens, width, dtype=torch.int32),
        ids.new_empty(tokens, width, dtype=torch.float32),
        ids.new_empty(tokens, dtype=torch.bool),
        None if target is None else torch.empty_like(target),
    )
    block = triton.next_power_of_2(max(count, 2))
    _support[(tokens,)](
        ids.contiguous(),
        token_inputs,
        table,
        count,
        width,
        vocab,
        BLOCK=block,
        num_warps=max(block // 512, 1),
        **FUSING,
    )
    return table


@remembering
@triton.jit(do_not_specialize=["count", "width"])
def _support(ids, token_inputs, table, count, width, vocab, BLOCK: tl.constexpr):
    row, slots = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live, inside = is_live(token_inputs, row), slots < count
    given = _narrowed(tl.load(ids + row * count + slots, inside & live, -1), vocab)
    is_bad = (tl.min(given) < -1) | (tl.max(given) == vocab)

    ordered = tl.sort(tl.where(inside, given, vocab))
    tl.store(table.ordered + row * count + slots, ordered, inside)
    tl.debug_barrier()
    previous = tl.load(table.ordered + row * count + slots - 1, inside & (slots > 0), -1)
    classes = tl.where(ordered == previous, -1, ordered)

    if token_inputs.target is None:
        is_bad = (is_bad | (tl.max(given) == -1)) & live
    else:
        last = _narrowed(tl.load(token_inputs.target + row, live, -1), vocab)
        is_bad = (is_bad | (last < 0) | (last == vocab)) & live
        classes = tl.where(classes == last, -1, classes)
        tl.store(table.classes + row * width + count, last)
        tl.store(table.shifts + row * width + count, _shifts(last, is_bad))
        tl.store(table.target + row, count)
    tl.store(table.classes + row * width + slots, classes, inside)
    tl.store(table.shifts + row * width + slots, _shifts(classes, is_bad), inside)
    tl.store(table.is_bad + row, is_bad)


@triton.jit
def _narrowed(ids, vocab):
    return tl.minimum(tl.maximum(ids, -2), vocab).to(tl.int32)


@triton.jit
def _shifts(classes, is_bad):
    return tl.where(is_bad, float("nan"), tl.where(classes == -1, -INF, 0.0))
