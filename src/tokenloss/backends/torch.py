"""The backend in plain PyTorch: any device and dtype, and the kernels' readable twin."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloss.backends import dots, int8, sparse, support
from tokenloss.backends.divergences import terms, through_softmax
from tokenloss.backends.matmul import Multiplier, is_native
from tokenloss.backends.protocol import (
    Block,
    Divergence,
    Divisor,
    HardTerm,
    LogitsSource,
    Remainder,
    Selection,
    Sparse,
    Stats,
    TokenInputs,
    filled,
    precise,
)
from tokenloss.backends.rows import cut, take, take_block

# The most tensors of a strip's size that one softmax, or a pair of them, has at a time.
_TEMPORARIES, _PAIRED_TEMPORARIES = 6, 18
_STRIP, _CPU_STRIP = 2**24, 2**19  # logits at a time. A CPU's should stay in its cache.
_SAMPLE_BYTES = 64


class TorchBackend(Multiplier):
    """It works on strips of a few rows, so that its temporaries stay within its room."""

    name = "torch"
    rounded_sums = 1, 1
    work_worth_skipping = 0.0
    policy_loss = None

    sampled_products = staticmethod(sparse.sampled_products)
    listed_products = staticmethod(sparse.listed_products)
    support_table = staticmethod(support.support_table)
    dots = staticmethod(dots.dots)
    int8_bases = staticmethod(int8.bases)
    quantize = staticmethod(int8.quantize)

    def scratch_bytes(
        self, sides: Sequence[LogitsSource], is_paired: bool = False, samples: int | None = None
    ) -> tuple[int, int]:
        student, squares = sides[0], super().scratch_bytes(sides)
        entry = precise(student.dtype).itemsize * (
            _PAIRED_TEMPORARIES if is_paired else _TEMPORARIES
        )
        widths = [32 * (x.inputs.shape[-1] + x.rank) for x in sides if x.weight is not None]
        row = entry * (student.planned_classes + 1) + _SAMPLE_BYTES * (samples or 0)
        least = max(row, squares[0], *widths)
        return least, max(least, squares[1], entry * _strip_entries(student.inputs))

    def sparse_bytes(self, head: LogitsSource, tokens: int, count: int) -> int:
        strips = 4 * min(sparse.STRIP, head.inputs.shape[-1]) * (tokens + head.planned_classes)
        return precise(head.dtype).itemsize * (strips + 12 * tokens * (count + 1))

    def fuses(self, head: LogitsSource) -> bool:
        return False

    def gradient_dtype(self, head: LogitsSource) -> torch.dtype:
        return head.dtype if is_native(head.dtype, head.inputs.device) else torch.float32

    def select(
        self,
        token_inputs: TokenInputs,
        ignore_index: int | None,
        weights: Sequence[Any],
        divisor: Divisor,
        tokens: int,
        out: Selection,
    ) -> None:
        live = token_inputs.live
        live = out.live_count.new_ones(tokens, dtype=torch.bool) if live is None else live
        if ignore_index is not None:
            live = live & (filled(token_inputs.target) != ignore_index)
        order: Tensor | slice = slice(None)
        if out.order is not None:
            order = out.order[:tokens] = live.byte().argsort(descending=True, stable=True)
        out.live_count.copy_(live.sum())
        for column, moved in zip((live, *token_inputs[1:]), out.token_inputs, strict=True):
            if column is not None and moved is not None:
                moved.copy_(column[order])
        for weight, divided in zip(weights, out.weights, strict=True):
            weight = divided.copy_(weight) if isinstance(weight, Tensor) else divided.fill_(weight)
            weight = weight / (out.live_count if divisor is None else divisor)
            divided.copy_(weight.where(live, 0)[order])

    def weighted_sum(
        self, fields: Sequence[str], stats: Stats, weights: Stats, z_weight: Tensor | None
    ) -> Tensor:
        losses: Any = sum(getattr(weights, name) * getattr(stats, name) for name in fields)
        if z_weight is not None:
            losses += z_weight * filled(stats.logsumexp).square()
            filled(weights.logsumexp).addcmul_(z_weight, filled(stats.logsumexp), value=2)
        return losses.sum()

    def softmax(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        measure: bool,
        stat_grads: Stats | None = None,
        out: Block | None = None,
        hard: HardTerm | None = None,
    ) -> None:
        temporaries = _TEMPORARIES if hard is None else _PAIRED_TEMPORARIES
        for rows, part, given, known in self._strips(block, token_inputs, stats, temporaries):
            if measure:
                _measure(part, given, known)
            if stat_grads is not None and out is not None:
                _write(
                    out, rows, _gradient(part, given, known, take(stat_grads, rows)), given, hard
                )

    def divergence(
        self,
        block: Block,
        teacher: Block,
        divergence: Divergence,
        token_inputs: TokenInputs,
        stats: Stats,
        measure: bool,
        stat_grads: Stats | None = None,
        out: Block | None = None,
        hard: HardTerm | None = None,
    ) -> None:
        for rows, ours, given, known in self._strips(
            block, token_inputs, stats, _PAIRED_TEMPORARIES
        ):
            student, chain = _logprobs(ours, given, known, measure)
            if divergence.kind == "soft":
                other = _soft_targets(take_block(teacher, rows), divergence.beta, student.dtype)
            else:
                other, _ = _logprobs(take_block(teacher, rows), given, known.of_teacher(), measure)
            shares, dlogps = terms(divergence, student, other)
            if measure:
                _store(known, given, divergence=shares.sum(1), dlogp_sum=dlogps.sum(1))
            del other, shares
            if stat_grads is not None and out is not None:
                gradient = through_softmax(student, dlogps, filled(known.dlogp_sum)[:, None])
                gradient.mul_(filled(stat_grads.divergence)[rows, None]).mul_(chain)
                _write(out, rows, gradient, given, hard)
                del gradient
            del student, chain, dlogps

    def draw(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        generator: torch.Generator | None,
    ) -> None:
        for _, part, given, known in self._strips(block, token_inputs, stats):
            columns = _gumbel_max(_logits(part, given, known)[0][:, :-1], generator)
            filled(given.target).copy_(columns + block.vocab_start)
            _measure(part, given, known)

    def largest(
        self, block: Block, token_inputs: TokenInputs, stats: Stats, logits: Tensor, ids: Tensor
    ) -> None:
        """Fill `stats`, and `logits` and `ids` with each row's likeliest classes, in order."""
        for rows, *strip in self._strips(block, token_inputs, stats):
            _measure(*strip)
            logits[rows], columns = _logits(*strip)[0][:, :-1].topk(ids.shape[1])
            ids[rows] = columns + block.vocab_start

    def sparsify(self, block: Block, token_inputs: TokenInputs, out: Sparse) -> None:
        row = _TEMPORARIES * out.amounts.itemsize * (block.classes + 1)
        row += _SAMPLE_BYTES * out.columns.shape[1]
        for rows in cut(len(out.columns), max(self.room // row, 1)):
            sparse.sparsify(take_block(block, rows), take(token_inputs, rows), take(out, rows))

    def scale_rows(
        self,
        values: Tensor,
        out: Tensor,
        factor: Tensor | None = None,
        live: Tensor | None = None,
        plus: Remainder | None = None,
        sources: Tensor | None = None,
        places: Tensor | None = None,
    ) -> None:
        assert plus is None, "only a fused matmul leaves a remainder"
        live = _unless_all(live)
        for rows in cut(len(out if places is None else places), self._rows_at_a_time(out)):
            part = values[rows if sources is None else sources[rows]]
            if factor is not None:
                part = part.to(factor.dtype) * (factor[rows, None] if factor.dim() else factor)
            part = part if live is None else part.where(live[rows, None], 0)
            out[rows if places is None else places[rows]] = part.to(out.dtype)

    def swap_rows(self, matrix: Tensor, order: Tensor, count: Tensor) -> None:
        chosen, others = order.tensor_split([int(count)])
        late = chosen[chosen >= len(chosen)]
        for pairs in cut(len(late), self._rows_at_a_time(matrix)):
            ours, theirs = late[pairs], others[pairs]
            matrix[ours], matrix[theirs] = matrix[theirs], matrix[ours]

    def _rows_at_a_time(self, matrix: Tensor) -> int:
        return max(self.room // (32 * max(matrix.shape[1], 1)), 1)

    def _strips(
        self, block: Block, token_inputs: TokenInputs, stats: Stats, temporaries: int = _TEMPORARIES
    ) -> Iterator[Any]:
        """Each strip's rows, and its part of the three."""
        like = filled(stats.row_offset)
        entries = min(self.room // (temporaries * like.itemsize), _strip_entries(like))
        token_inputs = token_inputs._replace(live=_unless_all(token_inputs.live))
        for rows in cut(len(like), self.strip_rows or max(entries // (block.classes + 1), 1)):
            yield rows, take_block(block, rows), take(token_inputs, rows), take(stats, rows)


def _strip_entries(like: Tensor) -> int:
    return _CPU_STRIP if like.is_cpu else _STRIP


def _unless_all(live: Tensor | None) -> Tensor | None:
    """None for a mask that hides nothing, if that can be seen without waiting for a device."""
    return None if live is None or (live.is_cpu and live.all()) else live


def _logprobs(
    block: Block, token_inputs: TokenInputs, stats: Stats, measure: bool
) -> tuple[Tensor, Tensor | float]:
    if measure and not block.measured:
        _measure(block, token_inputs, stats)
    logits, chain = _logits(block, token_inputs, stats)
    return _normalize(logits[:, :-1], stats), chain


def _soft_targets(teacher: Block, smoothing: float, dtype: torch.dtype) -> Tensor:
    probs = _values(teacher).to(dtype)
    if smoothing:
        probs = probs.mul(1 - smoothing).add_(smoothing / teacher.vocab)
    return probs if teacher.class_weight is None else probs * teacher.class_weight


def _gumbel_max(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    # Noise of exactly 0 would lift a class at -inf.
    noise = torch.empty_like(logits).exponential_(generator=generator).clamp_(min=2**-64)
    return logits.sub_(logits.amax(1, keepdim=True)).sub_(noise.log_()).argmax(1)


def _values(block: Block) -> Tensor:
    values = block.values[:, : block.classes]
    return values if block.places is None else values[block.places]


def _logits(block: Block, token_inputs: TokenInputs, stats: Stats) -> tuple[Tensor, Tensor | float]:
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


def _measure(block: Block, token_inputs: TokenInputs, stats: Stats) -> None:
    padded, _ = _logits(block, token_inputs, stats)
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
    _store(stats, token_inputs, row_offset=row_offset, log_total=log_total, **found)


def _store(stats: Stats, token_inputs: TokenInputs, **found: Tensor) -> None:
    for name, value in found.items():
        if (out := getattr(stats, name)) is None:
            continue
        if token_inputs.live is not None:
            live = token_inputs.live if value.dim() == 1 else token_inputs.live[:, None]
            value = value.where(live, -1 if name == "argmax" else 0)
        out.copy_(value)


def _gradient(block: Block, token_inputs: TokenInputs, stats: Stats, stat_grads: Stats) -> Tensor:
    """`p * (common - dentropy * log p)`, plus a uniform term and the sparse entries."""
    padded, chain = _logits(block, token_inputs, stats)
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


def _write(
    out: Block, rows: slice, gradient: Tensor, token_inputs: TokenInputs, hard: HardTerm | None
) -> None:
    if hard is not None:
        gradient += _gradient(take_block(hard.block, rows), *(take(x, rows) for x in hard[1:]))  # type: ignore
    if token_inputs.live is not None:
        gradient.masked_fill_(~token_inputs.live[:, None], 0)
    where = rows if out.places is None else out.places[rows]
    if out.places is not None:
        gradient = gradient.to(out.values.dtype)
    out.values[where, : out.classes] = gradient
    out.values[where, out.classes :] = 0
