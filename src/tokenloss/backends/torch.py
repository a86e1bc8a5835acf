"""The backend in plain PyTorch: any device and dtype, and the kernels' readable twin."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from tokenloss.backends import dots, int8, sparse, support
from tokenloss.backends.divergences import terms, through_softmax
from tokenloss.backends.matmul import is_native
from tokenloss.backends.protocol import (
    Block,
    Divergence,
    Divisor,
    HardTerm,
    Int8Operands,
    LogitsSource,
    Remainder,
    Selection,
    Stats,
    TokenInputs,
    filled,
    precise,
)


class TorchBackend:
    name = "torch"
    rounded_sums = 1
    has_short_calls = False

    sparsify = staticmethod(sparse.sparsify)
    sampled_products = staticmethod(sparse.sampled_products)
    listed_products = staticmethod(sparse.listed_products)
    support_table = staticmethod(support.support_table)
    dots = staticmethod(dots.dots)
    int8_bases = staticmethod(int8.bases)
    quantize = staticmethod(int8.quantize)

    def temporaries(self, paired: bool) -> int:
        return 18 if paired else 6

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
        weights: tuple[Tensor, ...],
        divisor: Divisor,
        reorder: bool,
    ) -> Selection:
        live = filled(token_inputs.live)
        count = live.sum(dtype=torch.int32)
        divisor = count if divisor is None else divisor
        weights = tuple((weight / divisor).where(live, 0) for weight in weights)
        if not reorder:
            return Selection(count, None, token_inputs, weights)
        order = live.byte().argsort(descending=True, stable=True)
        moved = TokenInputs(*(x if x is None else x[order] for x in token_inputs))
        return Selection(count, order, moved, tuple(weight[order] for weight in weights))

    def _lacks_fused_matmul(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the PyTorch backend has no fused matmul")

    project = fix_target_grad = clear_target_grad = _lacks_fused_matmul

    def has_int8(self, head: LogitsSource) -> bool:
        return True

    def project_int8(
        self,
        head: LogitsSource,
        quantized: Int8Operands,
        token_inputs: TokenInputs,
        block: Block,
        stats: Stats,
    ) -> None:
        int8.project(head, quantized, token_inputs, block)

    def softmax_stats(self, block: Block, token_inputs: TokenInputs, stats: Stats) -> None:
        _measure(block, token_inputs, stats)

    def softmax_grad(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        stat_grads: Stats,
        out: Block,
        measure: bool,
        hard: HardTerm | None = None,
    ) -> None:
        if measure:
            _measure(block, token_inputs, stats)
        _write(out, _gradient(block, token_inputs, stats, stat_grads), token_inputs, hard)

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
        def logprobs(side: Block, known: Stats) -> tuple[Tensor, Tensor | float]:
            if measure and not side.measured:
                _measure(side, token_inputs, known)
            logits, chain = _logits(side, token_inputs, filled(known.row_offset).dtype)
            return _normalize(logits[:, :-1], known), chain

        student, chain = logprobs(block, stats)
        if divergence.kind == "soft":
            other = _values(teacher).to(student.dtype)
            if divergence.beta:
                other = other.mul(1 - divergence.beta).add_(divergence.beta / teacher.vocab)
            if teacher.class_weight is not None:
                other = other * teacher.class_weight
        else:
            other, _ = logprobs(teacher, stats.of_teacher())
        shares, dlogps = terms(divergence, student, other)
        if measure:
            _store(stats, token_inputs, divergence=shares.sum(1), dlogp_sum=dlogps.sum(1))
        if stat_grads is not None and out is not None:
            gradient = through_softmax(student, dlogps, filled(stats.dlogp_sum)[:, None])
            _write(
                out,
                gradient.mul_(filled(stat_grads.divergence)[:, None]).mul_(chain),
                token_inputs,
                hard,
            )

    def draw(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        generator: torch.Generator | None,
    ) -> None:
        logits = _logits(block, token_inputs, precise(block.values.dtype))[0][:, :-1]
        # The Gumbel-max trick. Noise of exactly 0 would lift a class at -inf.
        noise = torch.empty_like(logits).exponential_(generator=generator).clamp_(min=2**-64)
        columns = logits.sub_(logits.amax(1, keepdim=True)).sub_(noise.log_()).argmax(1)
        filled(token_inputs.target).copy_(columns + block.vocab_start)
        _measure(block, token_inputs, stats)

    def scale_rows(
        self,
        values: Tensor,
        factor: Tensor,
        out: Tensor,
        plus: Remainder | None = None,
        places: Tensor | None = None,
    ) -> None:
        assert plus is None, "only a fused matmul leaves a remainder"
        factor = factor.reshape(-1, 1)
        if places is not None:
            out.index_copy_(0, places, (values * factor).to(out.dtype))
            return
        if out.dtype == factor.dtype == values.dtype or out.is_cuda:
            torch.mul(values, factor, out=out)
            return
        # A CPU would make a temporary of the whole for mixed dtypes.
        factors = factor.expand(len(values), 1)
        pieces = (tensor.tensor_split(_PIECES) for tensor in (values, factors, out))
        for piece, piece_factor, piece_out in zip(*pieces, strict=True):
            piece_out.copy_(piece.to(factor.dtype, copy=True).mul_(piece_factor))


_PIECES = 64


def finished_logits(block: Block, token_inputs: TokenInputs) -> Tensor:
    """The block's logits after bias, scale, softcap and temperature, in a new tensor."""
    return _logits(block, token_inputs, precise(block.values.dtype))[0][:, :-1]


def _values(block: Block) -> Tensor:
    values = block.values[:, : block.classes]
    return values if block.places is None else values[block.places]


def _logits(
    block: Block, token_inputs: TokenInputs, dtype: torch.dtype
) -> tuple[Tensor, Tensor | float]:
    """Finished logits, and their derivative by the block's values.

    One spare column at -inf stands for every target or id that is not in this block.
    """
    values = _values(block)
    padded = values.new_empty(len(values), block.classes + 1, dtype=dtype)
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
    padded, _ = _logits(block, token_inputs, filled(stats.row_offset).dtype)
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
    padded, chain = _logits(block, token_inputs, filled(stats.row_offset).dtype)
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


def _write(out: Block, gradient: Tensor, token_inputs: TokenInputs, hard: HardTerm | None) -> None:
    if hard is not None:
        gradient += _gradient(*hard)
    if token_inputs.live is not None:
        gradient.masked_fill_(~token_inputs.live[:, None], 0)
    where = slice(None) if out.places is None else out.places
    if out.places is not None:
        gradient = gradient.to(out.values.dtype)
    out.values[where, : out.classes] = gradient
    out.values[where, out.classes :] = 0
