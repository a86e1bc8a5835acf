"""A softmax's statistics and their gradient, in plain PyTorch, for a strip of rows.

The gradient is not left to autograd. A strip may hold only one slab or one rank's share of each
row, and autograd would then find a confident token's `1 - p` by subtracting, which gives 0.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, Stats, TokenInputs, filled
from tokenloss.backends.rows import take, take_block
from tokenloss.backends.support import is_outside


class Strip(NamedTuple):
    """Some rows of a block, with their inputs and statistics.

    Its matrices have one spare class at -inf, which stands for any class that is not in the block.
    They are changed in place where that keeps them in a CPU's cache.
    """

    block: Block
    token_inputs: TokenInputs
    stats: Stats

    def part(self, rows: slice) -> "Strip":
        block, token_inputs, stats = self
        return Strip(take_block(block, rows), take(token_inputs, rows), take(stats, rows))

    def logits(self) -> tuple[Tensor, Tensor | float]:
        """Finished logits, and their slope by the block's values."""
        block, temperature = self.block, self.token_inputs.temperature
        like = filled(self.stats.row_offset)
        padded = like.new_empty(len(like), block.classes + 1)
        padded[:, -1] = -math.inf
        logits = padded[:, :-1].copy_(values_of(block))
        slope: Tensor | float = block.scale
        if block.bias is not None:
            logits += block.bias
        if block.scale != 1:
            logits *= block.scale
        if block.softcap is not None:
            squashed = logits.div_(block.softcap).tanh_()
            slope = squashed.square().neg_().add_(1).mul_(block.scale)
            logits *= block.softcap
        if temperature is not None:
            logits /= temperature[:, None]
            slope = slope / temperature[:, None]
        return padded, slope

    def logprobs(self) -> tuple[Tensor, Tensor | float]:
        logits, slope = self.logits()
        logits -= filled(self.stats.row_offset)[:, None]
        logits -= filled(self.stats.log_total)[:, None]
        return logits, slope

    def listed(self) -> Tensor:
        """The columns of each row's target, and then of its ids."""
        block, target, ids = self.block, self.token_inputs.target, self.token_inputs.ids
        if target is None:
            target = torch.full_like(filled(self.stats.row_offset), -1, dtype=torch.int64)
        classes = target[:, None] if ids is None else torch.column_stack([target, ids])
        columns = classes - block.vocab_start
        return columns.where((columns >= 0) & (columns < block.classes), block.classes)

    def measure(self) -> None:
        """Fill the statistics, as if the block had all the classes."""
        block, stats, (_, target, _, ids, *_) = self.block, self.stats, self.token_inputs
        logits, _ = self.logits()
        if stats.mean_logit is not None:
            self.store(mean_logit=logits[:, :-1].sum(1) / block.vocab)
        if stats.weighted_logit is not None:
            weighted = logits[:, :-1] * filled(block.class_weight)
            self.store(weighted_logit=weighted.sum(1) / block.vocab)
        if stats.argmax is not None:
            top, best = logits.max(1)
            self.store(top=top, argmax=best + block.vocab_start)

        # With a finite offset, a logit of inf makes its row's sum inf, and not NaN.
        row_offset = logits.amax(1).nan_to_num(math.nan)
        gaps = logits.sub_(row_offset[:, None])
        columns = gaps.argmax(1, keepdim=True) if target is None and ids is None else self.listed()
        picked = gaps.gather(1, columns)
        if stats.rest_logprob is not None:
            rest = gaps.scatter(1, columns, -math.inf).logsumexp(1)
        masses = gaps.exp_() if stats.entropy is None else gaps.exp()
        if stats.entropy is not None:
            moment = _finite(gaps).mul_(masses).sum(1)

        # The likeliest listed class gives up the sum's 1, so that a tiny rest keeps its digits.
        gap, place = picked.max(1, keepdim=True)
        others = masses.scatter_(1, columns.gather(1, place), 0).sum(1)
        log_total = (others + gap[:, 0].expm1()).log1p()
        if target is not None:
            log_total.masked_fill_((target < 0) | (target >= block.vocab), math.nan)
        if ids is not None:
            log_total.masked_fill_(is_outside(ids, block.vocab).any(1), math.nan)
        self.store(row_offset=row_offset, logsumexp=row_offset + log_total)

        log_total.masked_fill_(log_total == math.inf, math.nan)  # such a row has no softmax
        logprobs = picked - log_total[:, None]
        self.store(log_total=log_total, logprob=logprobs[:, 0])
        if ids is not None:
            self.store(id_logprobs=logprobs[:, 1:].masked_fill(ids == -1, 0))
        if stats.rest_logprob is not None:
            self.store(rest_logprob=rest - log_total)
        if stats.entropy is not None:
            self.store(entropy=log_total - moment * (-log_total).exp())

    def store(self, **found: Tensor) -> None:
        """Fill those of these statistics that were asked for."""
        live = self.token_inputs.live
        for name, value in found.items():
            if (out := getattr(self.stats, name)) is not None:
                out.copy_(value)
                if live is not None:
                    out.movedim(0, -1).masked_fill_(~live, -1 if name == "argmax" else 0)

    def gradient(self, grads: Stats) -> Tensor:
        """That of the block's values, given those of the measured statistics."""
        block, stats, columns = self.block, self.stats, self.listed()
        logprobs, slope = self.logprobs()
        picked = logprobs.gather(1, columns)
        if grads.entropy is not None:
            surprise = _finite(logprobs + filled(stats.entropy)[:, None]).mul_(logprobs.exp())

        dlogps = torch.zeros_like(picked)
        if grads.logprob is not None:
            dlogps[:, 0] = grads.logprob
        if grads.id_logprobs is not None:
            dlogps[:, 1:] = grads.id_logprobs.masked_fill(filled(self.token_inputs.ids) == -1, 0)
        dlogp_sum = dlogps.sum(1)
        if grads.logsumexp is not None:
            dlogp_sum -= grads.logsumexp
        if grads.rest_logprob is None:
            factor = -dlogp_sum
        else:  # The rest is like one more listed class, whose members share its gradient.
            rest, dlogp_sum = filled(stats.rest_logprob), dlogp_sum + grads.rest_logprob
            factor = through_softmax(rest, grads.rest_logprob, dlogp_sum)
            logprobs -= rest.nan_to_num(neginf=0)[:, None]
        entries = through_softmax(picked, dlogps, dlogp_sum[:, None])
        gradient = logprobs.exp_().mul_(factor[:, None]).scatter_(1, columns, entries)[:, :-1]

        if grads.entropy is not None:
            gradient.addcmul_(surprise[:, :-1], -grads.entropy[:, None])
        if grads.mean_logit is not None:
            gradient += grads.mean_logit[:, None] / block.vocab
        if grads.weighted_logit is not None:
            gradient.addcmul_(
                filled(block.class_weight), grads.weighted_logit[:, None] / block.vocab
            )
        return gradient if isinstance(slope, float) and slope == 1 else gradient.mul_(slope)


def through_softmax(logprobs: Tensor, dlogps: Tensor, dlogp_sum: Tensor) -> Tensor:
    """The logits' gradient, `dlogp - p * dlogp_sum`. A nearly certain class keeps its digits."""
    precise = (dlogps - dlogp_sum) - logprobs.expm1() * dlogp_sum
    return torch.where(logprobs > -0.1, precise, dlogps - logprobs.exp() * dlogp_sum)


def values_of(block: Block) -> Tensor:
    values = block.values[:, : block.classes]
    return values if block.places is None else values[block.places]


def _finite(logs: Tensor) -> Tensor:
    """In place. It makes 0 * log 0 come out as 0."""
    return logs.clamp_(min=torch.finfo(logs.dtype).min)
