"""A softmax's statistics and their gradient, in plain PyTorch, for a strip of rows.

The gradient is written out and not left to autograd, because a strip may hold only some of a row's
classes: one slab, or one rank's share.
"""

import math

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, HardTerm, Stats, TokenInputs, filled
from tokenloss.backends.rows import take, take_block


def logprobs_of(
    block: Block, token_inputs: TokenInputs, stats: Stats, measures: bool
) -> tuple[Tensor, Tensor | float]:
    if measures and not block.measured:
        measure(block, token_inputs, stats)
    logits, chain = logits_of(block, token_inputs, stats)
    return _normalize(logits[:, :-1], stats), chain


def soft_targets(teacher: Block, smoothing: float, dtype: torch.dtype) -> Tensor:
    probs = _values(teacher).to(dtype)
    if smoothing:
        probs = probs.mul(1 - smoothing).add_(smoothing / teacher.vocab)
    return probs if teacher.class_weight is None else probs * teacher.class_weight


def gumbel_max(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    # Noise of exactly 0 would lift a class at -inf.
    noise = torch.empty_like(logits).exponential_(generator=generator).clamp_(min=2**-64)
    return logits.sub_(logits.amax(1, keepdim=True)).sub_(noise.log_()).argmax(1)


def _values(block: Block) -> Tensor:
    values = block.values[:, : block.classes]
    return values if block.places is None else values[block.places]


def logits_of(
    block: Block, token_inputs: TokenInputs, stats: Stats
) -> tuple[Tensor, Tensor | float]:
    """Finished logits, and their derivative by the block's values.

    One spare column at -inf stands for every target or id that is not in this block.
    """
    values = _values(block)
    padded = values.new_empty(len(values), block.classes + 1, dtype=filled(stats.row_offset).dtype)
    padded[:, -1] = -math.inf
    logits = padded[:, :-1].copy_(values)
    chain: Tensor | float = block.scale
    if block.bias is not None:
        logits += block.bias
    if block.scale != 1:
        logits *= block.scale
    if block.softcap is not None:
        squashed = logits.div_(block.softcap).tanh_()
        chain = squashed.square().neg_().add_(1).mul_(block.scale)
        logits *= block.softcap
    if token_inputs.temperature is not None:
        logits /= token_inputs.temperature[:, None]
        chain = chain / token_inputs.temperature[:, None]
    return padded, chain


def _normalize(logits: Tensor, stats: Stats) -> Tensor:
    return logits.sub_(filled(stats.row_offset)[:, None]).sub_(filled(stats.log_total)[:, None])


def _sparse(target: Tensor | None, ids: Tensor | None, like: Tensor, fill: float) -> Tensor:
    """The target's entry and the ids' side by side, with `fill` for a missing target."""
    first = like.new_full((len(like), 1), fill) if target is None else target[:, None]
    return first if ids is None else torch.cat([first, ids], 1)


def _columns(block: Block, token_inputs: TokenInputs, like: Tensor) -> Tensor:
    columns = (
        _sparse(token_inputs.target, token_inputs.ids, like[:, :0].long(), -1) - block.vocab_start
    )
    return columns.masked_fill_((columns < 0) | (columns >= block.classes), block.classes)


def measure(block: Block, token_inputs: TokenInputs, stats: Stats) -> None:
    padded, _ = logits_of(block, token_inputs, stats)
    logits = padded[:, :-1]
    found = {}
    if stats.mean_logit is not None:
        found["mean_logit"] = logits.sum(1) / block.vocab
    if stats.weighted_logit is not None:
        found["weighted_logit"] = (logits * filled(block.class_weight)).sum(1) / block.vocab
    if stats.argmax is not None:
        found["top"], best = padded.max(1)
        found["argmax"] = best + block.vocab_start

    # The target and ids (or the likeliest class) are summed apart: a tiny rest keeps its digits.
    if token_inputs.target is None and token_inputs.ids is None:
        columns = padded.argmax(1, keepdim=True)
    else:
        columns = _columns(block, token_inputs, padded)
    picked = padded.gather(1, columns)
    top = padded.scatter_(1, columns, -math.inf).amax(1)
    # With finite offsets, a logit of inf makes its row's sum inf, and not NaN.
    lowest, highest = torch.finfo(top.dtype).min, torch.finfo(top.dtype).max
    gaps = padded.sub_(top.clamp(lowest, highest)[:, None])
    if stats.entropy is None:
        rest = gaps.exp_().sum(1)
    else:
        masses = gaps.exp()
        rest, moment = masses.sum(1), masses.mul_(gaps.clamp_(min=lowest)).sum(1)

    row_offset = torch.maximum(top, picked.amax(1)).clamp_(lowest, highest)
    top_gap, gaps = (top - row_offset).clamp_(min=lowest), picked - row_offset[:, None]
    masses = gaps.exp()
    at_offset = gaps == 0
    others = rest * top_gap.exp() + masses.masked_fill(at_offset, 0).sum(1)
    log_total = (others + (at_offset.sum(1) - 1)).log1p()
    if token_inputs.target is not None:
        log_total.masked_fill_(
            (token_inputs.target < 0) | (token_inputs.target >= block.vocab), math.nan
        )
    if token_inputs.ids is not None:
        log_total.masked_fill_(
            ((token_inputs.ids < -1) | (token_inputs.ids >= block.vocab)).any(1), math.nan
        )
    found["logsumexp"] = row_offset + log_total
    log_total.masked_fill_(log_total == math.inf, math.nan)  # such a row has no softmax
    if token_inputs.ids is not None:
        found["id_logprobs"] = (gaps[:, 1:] - log_total[:, None]).masked_fill_(
            token_inputs.ids == -1, 0
        )
        found["rest_logprob"] = (top - row_offset) + rest.log() - log_total
    if stats.entropy is not None:
        moment = moment * top_gap.exp() + rest * (top_gap.exp() * top_gap)
        moment += (masses * gaps.clamp(min=lowest)).sum(1)
        found["entropy"] = log_total - moment * (-log_total).exp()
    found["logprob"] = gaps[:, 0] - log_total
    store(stats, token_inputs, row_offset=row_offset, log_total=log_total, **found)


def store(stats: Stats, token_inputs: TokenInputs, **found: Tensor) -> None:
    for name, value in found.items():
        if (out := getattr(stats, name)) is None:
            continue
        if token_inputs.live is not None:
            live = token_inputs.live if value.dim() == 1 else token_inputs.live[:, None]
            value = value.where(live, -1 if name == "argmax" else 0)
        out.copy_(value)


def gradient_of(block: Block, token_inputs: TokenInputs, stats: Stats, stat_grads: Stats) -> Tensor:
    """`p * (common - dentropy * log p)`, plus a uniform term and the sparse entries."""
    padded, chain = logits_of(block, token_inputs, stats)
    logprobs = _normalize(padded, stats).clamp_(min=torch.finfo(padded.dtype).min)
    columns = _columns(block, token_inputs, padded)
    picked = logprobs.gather(1, columns)
    sparse_grads = _sparse(stat_grads.logprob, stat_grads.id_logprobs, padded, 0).expand_as(picked)
    if stat_grads.id_logprobs is None:
        sparse_grads = sparse_grads * (torch.arange(picked.shape[1], device=picked.device) == 0)
    else:
        padding = torch.nn.functional.pad(filled(token_inputs.ids) == -1, (1, 0))
        sparse_grads = sparse_grads.masked_fill(padding, 0)

    common = -sparse_grads.sum(1, keepdim=True)
    if stat_grads.logsumexp is not None:
        common += stat_grads.logsumexp[:, None]
    if stat_grads.rest_logprob is not None:
        common -= stat_grads.rest_logprob[:, None]

    def smooth_part(logprobs: Tensor, factor: Tensor) -> Tensor:
        probs = logprobs.exp()
        if stat_grads.entropy is None:
            return probs.mul_(factor)
        surprise = (
            (logprobs + filled(stats.entropy)[:, None])
            .mul_(probs)
            .mul_(stat_grads.entropy[:, None])
        )
        return probs.mul_(factor).sub_(surprise)

    if stat_grads.entropy is None and stat_grads.rest_logprob is None:
        gradient = logprobs.exp_().mul_(common)  # in place, to stay in a CPU's cache
    else:
        gradient = smooth_part(logprobs, common)
    if stat_grads.rest_logprob is not None:
        within_rest = logprobs.sub_(filled(stats.rest_logprob).nan_to_num(neginf=0)[:, None]).exp_()
        gradient += within_rest.mul_(stat_grads.rest_logprob[:, None])
    # 1 - p comes from expm1, so that a confident token keeps its gradient.
    entries = smooth_part(picked, common + sparse_grads) - sparse_grads * picked.expm1()
    gradient = gradient.scatter_(1, columns, entries)[:, :-1]
    if stat_grads.mean_logit is not None:
        gradient += stat_grads.mean_logit[:, None] / block.vocab
    if stat_grads.weighted_logit is not None:
        gradient.addcmul_(
            stat_grads.weighted_logit[:, None] / block.vocab, filled(block.class_weight)
        )
    return gradient if isinstance(chain, float) and chain == 1 else gradient.mul_(chain)


def write(
    out: Block, rows: slice, gradient: Tensor, token_inputs: TokenInputs, hard: HardTerm | None
) -> None:
    if hard is not None:
        gradient += gradient_of(take_block(hard.block, rows), *(take(x, rows) for x in hard[1:]))  # type: ignore
    if token_inputs.live is not None:
        gradient.masked_fill_(~token_inputs.live[:, None], 0)
    where = rows if out.places is None else out.places[rows]
    if out.places is not None:
        gradient = gradient.to(out.values.dtype)
    out.values[where, : out.classes] = gradient
    out.values[where, out.classes :] = 0
