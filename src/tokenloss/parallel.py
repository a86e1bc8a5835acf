"""The collectives of a split vocabulary. Fused code sends only dH and per-token numbers."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tokenloss.backends.protocol import Shard, Stats, TokenInputs, filled
from tokenloss.torch_compat import process_group


def exchange_sizes(rows: int, group: Any, device: torch.device) -> list[int]:
    """Each rank's number of rows."""
    return _gather(torch.tensor(rows, device=device), group.group_name).tolist()


def sum_(tensor: Tensor, shard: Shard) -> Tensor:
    dist.all_reduce(tensor, group=process_group(shard.group))
    return tensor


def replicated(tensor: Tensor, shard: Shard) -> Tensor:
    """`tensor`, whose gradient is summed over the ranks."""
    return _Replicated.apply(tensor, shard)


def gathered(logits: Tensor, shard: Shard) -> Tensor:
    """`[N, V]`, from each rank's columns of it. The ranks must split them as `torch.chunk` does."""
    return _Gathered.apply(logits, shard)


def merge(stats: Stats, token_inputs: TokenInputs, shard: Shard, keep_row_offset: bool) -> None:
    """Turn this rank's statistics, in place, into those of the whole vocabulary.

    A block of exponentials has its row offset built in, so it needs `keep_row_offset`.
    """
    names = [name for name in _MERGED if getattr(stats, name) is not None]
    columns = [getattr(stats, name) for name in names]
    widths = [math.prod(column.shape[1:]) for column in columns]
    table = torch.cat(
        [column.double().view(-1, width) for column, width in zip(columns, widths, strict=True)], 1
    )
    ranks = dict(zip(names, _gather(table, shard.group).split(widths, 2), strict=True))

    totals = ranks["row_offset"] + ranks["log_total"]
    logsumexp, holds_mass = totals.logsumexp(0), ranks["log_total"] != -math.inf
    shares = totals - logsumexp

    def of_whole(name: str) -> Tensor:
        return (ranks[name] + shares).where(holds_mass, -math.inf).logsumexp(0)

    row_offset = ranks["row_offset"].gather(0, totals.argmax(0, keepdim=True))[0]
    row_offset = table[:, :1] if keep_row_offset else row_offset
    merged = {"row_offset": row_offset, "log_total": logsumexp - row_offset, "logsumexp": logsumexp}
    if "logsumexp" in ranks:  # A rank that holds a logit of inf has a `log_total` of NaN.
        merged["logsumexp"] = logsumexp.where(~logsumexp.isnan(), ranks["logsumexp"].logsumexp(0))
    merged |= {name: of_whole(name) for name in names if "logprob" in name}
    merged |= {name: ranks[name].sum(0) for name in names if name.endswith("_logit")}
    if "id_logprobs" in ranks:
        merged["id_logprobs"].masked_fill_(token_inputs.ids == -1, 0)
    if "entropy" in ranks:
        merged["entropy"] = (shares.exp() * (ranks["entropy"] - shares)).where(holds_mass, 0).sum(0)
    if "argmax" in ranks:
        merged["argmax"] = ranks["argmax"].gather(0, ranks["top"].argmax(0, keepdim=True))[0]
    for name, values in merged.items():
        if (column := getattr(stats, name)) is not None:
            if token_inputs.live is not None:
                values = values.where(token_inputs.live[:, None], -1 if name == "argmax" else 0)
            column.copy_(values.view(column.shape))


def fill_massless(stats: Stats) -> None:
    """The statistics of a rank that holds no class."""
    for name, column in stats._asdict().items():
        if column is not None:
            column.fill_(
                -math.inf if name.endswith(("logprob", "logprobs", "log_total", "top")) else 0
            )


def merge_divergence(stats: Stats, shard: Shard) -> None:
    columns = [filled(stats.divergence), filled(stats.dlogp_sum)]
    for column, total in zip(columns, sum_(torch.stack(columns), shard), strict=True):
        column.copy_(total)


def merge_draws(drawn: Tensor, stats: Stats, noise: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """Choose among the ranks' draws in proportion to their mass, by each rank's Gumbel `noise`."""
    totals = filled(stats.row_offset).double() + filled(stats.log_total)
    own = filled(stats.logprob)
    table = torch.stack([drawn.double(), own.double(), totals, noise.double()])
    drawn, logprobs, totals, noise = _gather(table, shard.group).unbind(1)
    winner = (totals + noise).argmax(0, keepdim=True)
    logprobs = (logprobs + totals.log_softmax(0)).gather(0, winner)[0]
    return drawn.gather(0, winner)[0].long(), logprobs.to(own.dtype)


def merge_largest(ids: Tensor, logits: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """The largest of the ranks' largest logits, and their classes."""
    table = _gather(torch.stack([ids.double(), logits.double()]), shard.group)
    all_ids, all_logits = table.movedim(0, 2).flatten(2)
    largest, places = all_logits.topk(ids.shape[1])
    return all_ids.gather(1, places).long(), largest.to(logits.dtype)


_MERGED = (
    "row_offset",
    "log_total",
    "logsumexp",
    "logprob",
    "id_logprobs",
    "rest_logprob",
    "entropy",
    "mean_logit",
    "weighted_logit",
    "argmax",
    "top",
)


def _gather(tensor: Tensor, name: str) -> Tensor:
    group = process_group(name)
    everyone = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(everyone.unbind()), tensor, group=group)
    return everyone


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True is not supported with a split vocabulary.")
        return sum_(gradient.clone(memory_format=torch.contiguous_format), ctx.shard), None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, shard: Shard) -> Tensor:
        ctx.own = shard.vocab_start, logits.shape[1]
        parts = _gather(F.pad(logits, (0, shard.widest - logits.shape[1])), shard.group)
        return parts.movedim(0, 1).flatten(1)[:, : shard.vocab].contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        start, classes = ctx.own  # Every rank has the same gradient.
        return gradient[:, start : start + classes], None
