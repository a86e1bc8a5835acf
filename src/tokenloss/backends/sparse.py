"""Sampled gradients in plain PyTorch: drawing a few entries of each row, and multiplying by them.

A mass m is kept with chance `min(1, m / threshold)`, and divided by that chance. The draws are
systematic: the chances are laid end to end, and a point falls every 1 from one random offset. So
chances that add up to K give K entries at most. They are in fixed point, and rounded up, so that
their sums are exact and no class is too rare to be drawn.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.backends.formulas import through_softmax
from tokenloss.backends.protocol import (
    Block,
    FormatName,
    LogitsSource,
    Outer,
    Sparse,
    Stats,
    TokenInputs,
    filled,
    precise,
)
from tokenloss.backends.rows import cut

GROUP = 32
"""The kernel keeps a running sum for every so many classes."""

STRIP = 64
"""Columns of a table that are upcast at a time."""


def fixed_point(count: int, classes: int) -> tuple[int, float]:
    """A chance of 1 as an integer, and what is left of `count` after allowing for roundings."""
    one = 2 ** min(24, 30 - (count - 1).bit_length())
    return one, count * (1 - 2**-14) - classes / one


def sparsify(block: Block, token_inputs: TokenInputs, out: Sparse) -> None:
    count, classes = out.columns.shape[1], block.classes
    one, room = fixed_point(count, classes)
    # A spare column of 0 stands for a target that is elsewhere, and for a slot that stays empty.
    masses = F.pad(block.values[:, :classes].to(out.amounts.dtype), (0, 1))
    target = filled(token_inputs.target)[:, None] - block.vocab_start
    masses.scatter_(1, target.where((target >= 0) & (target < classes), classes), 0)

    # With the largest j kept whole, the others share what room is left. The best j has the least
    # threshold.
    sizes = masses.abs().nan_to_num_(0, 0)
    largest, places = sizes.topk(min(count, classes))
    others = sizes.scatter(1, places, 0).sum(1, keepdim=True) + largest.flip(1).cumsum(1).flip(1)
    whole = torch.arange(largest.shape[1], dtype=masses.dtype, device=masses.device)
    spare = (room - whole).clamp(min=0)
    threshold = (others / spare).nan_to_num(torch.inf, torch.inf).amin(1, keepdim=True)

    chances = sizes.mul_(one / threshold.clamp(min=1e-30)).clamp_(max=one).ceil_()
    first = (filled(token_inputs.uniform)[:, None] * one).int()
    points = first + one * torch.arange(count, device=masses.device)
    running = chances.int().cumsum(1, dtype=torch.int32)
    columns = torch.searchsorted(running, points.int(), right=True).clamp_(max=classes)
    out.columns.copy_(columns)
    out.amounts.copy_(masses.gather(1, columns) * (one / chances.gather(1, columns).clamp_(min=1)))


class Products:
    def __init__(self, matrix: Sparse, classes: int) -> None:
        self.matrix, self.classes = matrix, classes

    def by_token(self, table: Tensor, out: Tensor, outer: Outer | None) -> None:
        columns, amounts = self.matrix
        starts = torch.arange(0, columns.numel(), columns.shape[1], device=columns.device)
        _sum_lists(columns.flatten().long(), amounts.flatten(), starts, table, out, outer)

    def by_class(self, table: Tensor, out: Tensor, outer: Outer | None, add: bool = False) -> None:
        columns, amounts = self.matrix
        keys, order = columns.flatten().sort(stable=True)
        starts = torch.searchsorted(keys, torch.arange(self.classes + 1, device=keys.device).int())
        tokens = order // columns.shape[1]
        _sum_lists(tokens, amounts.flatten()[order], starts, table, out, outer, add)


def sampled_products(
    samples: Sparse,
    format: FormatName,
    head: LogitsSource,
    token_inputs: TokenInputs,
    stats: Stats,
    stat_grads: Stats,
) -> Products:
    """See `Backend.sampled_products`."""
    logprob, log_total = filled(stats.logprob), filled(stats.log_total)
    dlogprob, dlse = (
        torch.zeros_like(logprob) if stat_grad is None else stat_grad
        for stat_grad in (stat_grads.logprob, stat_grads.logsumexp)
    )
    temperature = 1 if token_inputs.temperature is None else token_inputs.temperature
    factor, gain = dlse - dlogprob, head.scale / temperature
    if format == "exponentials":
        factor = factor * (-log_total).exp() * gain
    entry = through_softmax(logprob, dlogprob, dlogprob - dlse) * gain
    if head.softcap is not None:
        logit = (logprob + log_total + filled(stats.row_offset)) * temperature
        entry = entry * (1 - (logit / head.softcap).square()).clamp(min=0)

    target = filled(token_inputs.target) - head.vocab_start
    is_here = (target >= 0) & (target < head.classes)
    if (live := token_inputs.live) is not None:
        factor, is_here = factor.where(live, 0), is_here & live
    columns = torch.column_stack([samples.columns, target.where(is_here, head.classes).int()])
    amounts = samples.amounts.new_empty(columns.shape)
    torch.mul(samples.amounts, factor[:, None], out=amounts[:, :-1])
    amounts[:, -1] = entry.where(is_here, 0)
    return Products(Sparse(columns, amounts), head.classes)


def listed_products(ids: Tensor, grads: Tensor, head: LogitsSource) -> Products:
    """See `Backend.listed_products`."""
    is_entry = (ids >= 0) & (ids < head.classes) & (grads != 0)
    matrix = Sparse(ids.where(is_entry, head.classes).int(), grads.where(is_entry, 0))
    return Products(matrix, head.classes)


def _sum_lists(
    names: Tensor,
    amounts: Tensor,
    starts: Tensor,
    table: Tensor,
    out: Tensor,
    outer: Outer | None,
    add: bool = False,
) -> None:
    """Empty slots name a spare row of zeros or, by class, fall in a spare list."""
    for strip in cut(table.shape[1], STRIP):
        rows = F.pad(table[:, strip].to(precise(amounts.dtype)), (0, 0, 0, 1))
        sums = F.embedding_bag(names, rows, starts, mode="sum", per_sample_weights=amounts)
        sums = sums[: len(out)]
        if add:
            sums += out[:, strip]
        out[:, strip] = sums if outer is None else sums.addr_(outer.rows, outer.columns[strip])
