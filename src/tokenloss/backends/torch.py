"""The backend in plain PyTorch: any device and dtype, and the kernels' readable twin."""

import math

import torch
from torch import Tensor

from tokenloss.backends import sparse
from tokenloss.backends.divergences import terms, through_softmax
from tokenloss.backends.matmul import is_native
from tokenloss.backends.protocol import Block, Divergence, Remainder, Rows, Source, Stats, precise


class TorchBackend:
    name = "torch"
    rounded_sums = 1

    thin = staticmethod(sparse.thin)
    sparse_products = staticmethod(sparse.Products)

    def temporaries(self, paired: bool) -> int:
        return 18 if paired else 6

    def sparse_bytes(self, head: Source, tokens: int, count: int) -> int:
        strips = 4 * min(sparse.STRIP, head.inputs.shape[-1]) * (tokens + head.planned_classes)
        return precise(head.dtype).itemsize * (strips + 12 * tokens * (count + 1))

    def fuses(self, head: Source) -> bool:
        return False

    def gradient_dtype(self, head: Source) -> torch.dtype:
        return head.dtype if is_native(head.dtype, head.inputs.device) else torch.float32

    def project(self, head: Source, rows: Rows, block: Block, stats: Stats, measure: bool) -> None:
        raise NotImplementedError("the PyTorch backend has no fused matmul")

    def sweep(
        self,
        block: Block,
        rows: Rows,
        stats: Stats,
        measure: bool,
        slopes: Stats | None = None,
        out: Block | None = None,
    ) -> None:
        if measure:
            _measure(block, rows, stats)
        if slopes is not None and out is not None:
            _write(out, _gradient(block, rows, stats, slopes), rows)

    def compare(
        self,
        block: Block,
        teacher: Block,
        divergence: Divergence,
        rows: Rows,
        stats: Stats,
        measure: bool,
        slopes: Stats | None = None,
        out: Block | None = None,
    ) -> None:
        def logprobs(side: Block, known: Stats) -> tuple[Tensor, Tensor | float]:
            if measure and not side.measured:
                _measure(side, rows, known)
            logits, chain = _logits(side, rows, known.shift.dtype)
            return _normalize(logits[:, :-1], known), chain

        student, chain = logprobs(block, stats)
        if divergence.kind == "soft":
            other = _values(teacher).to(student.dtype)
        else:
            other, _ = logprobs(teacher, stats.of_teacher())
        shares, pulls = terms(divergence, student, other)
        if measure:
            _store(stats, rows, divergence=shares.sum(1), total_pull=pulls.sum(1))
        if slopes is not None and out is not None:
            gradient = through_softmax(student, pulls, stats.total_pull[:, None])
            _write(out, gradient.mul_(slopes.divergence[:, None]).mul_(chain), rows)

    def draw(
        self, block: Block, rows: Rows, stats: Stats, generator: torch.Generator | None
    ) -> None:
        logits = _logits(block, rows, precise(block.values.dtype))[0][:, :-1]
        # The Gumbel-max trick. Noise of exactly 0 would lift a class at -inf.
        noise = torch.empty_like(logits).exponential_(generator=generator).clamp_(min=2**-64)
        columns = logits.sub_(logits.amax(1, keepdim=True)).sub_(noise.log_()).argmax(1)
        rows.target.copy_(columns + block.first)
        _measure(block, rows, stats)

    def scale_rows(
        self, values: Tensor, factor: Tensor, out: Tensor, plus: Remainder | None = None
    ) -> None:
        assert plus is None, "only a fused matmul leaves a remainder"
        factor = factor.reshape(-1, 1)
        if out.dtype == factor.dtype == values.dtype or out.is_cuda:
            torch.mul(values, factor, out=out)
            return
        # A CPU would make a temporary of the whole for mixed dtypes.
        factors = factor.expand(len(values), 1)
        pieces = (tensor.tensor_split(_PIECES) for tensor in (values, factors, out))
        for piece, piece_factor, piece_out in zip(*pieces, strict=True):
            piece_out.copy_(piece.to(factor.dtype, copy=True).mul_(piece_factor))


_PIECES = 64


def finished_logits(block: Block, rows: Rows) -> Tensor:
    """The block's logits after bias, scale, softcap and temperature, in a new tensor."""
    return _logits(block, rows, precise(block.values.dtype))[0][:, :-1]


def _values(block: Block) -> Tensor:
    values = block.values[:, : block.classes]
    return values if block.places is None else values[block.places]


def _logits(block: Block, rows: Rows, dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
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
    if rows.temperature is not None:
        logits /= rows.temperature[:, None]
        chain = chain / rows.temperature[:, None]
    return padded, chain


def _normalize(logits: Tensor, stats: Stats) -> Tensor:
    return logits.sub_(stats.shift[:, None]).sub_(stats.log_total[:, None])


def _sparse(target: Tensor | None, ids: Tensor | None, like: Tensor, fill: float) -> Tensor:
    """The target's entry and the ids' side by side, with `fill` for a missing target."""
    first = like.new_full((len(like), 1), fill) if target is None else target[:, None]
    return first if ids is None else torch.cat([first, ids], 1)


def _columns(block: Block, rows: Rows, like: Tensor) -> Tensor:
    columns = _sparse(rows.target, rows.ids, like[:, :0].long(), -1) - block.first
    return columns.masked_fill_((columns < 0) | (columns >= block.classes), block.classes)


def _measure(block: Block, rows: Rows, stats: Stats) -> None:
    padded, _ = _logits(block, rows, stats.shift.dtype)
    logits = padded[:, :-1]
    found = {}
    if stats.mean_logit is not None:
        found["mean_logit"] = logits.sum(1) / block.vocab
    if stats.weighted_logit is not None:
        found["weighted_logit"] = (logits * block.class_weight).sum(1) / block.vocab
    if stats.argmax is not None:
        found["top"], best = padded.max(1)
        found["argmax"] = best + block.first

    # The target and ids (or the likeliest class) are summed apart: a tiny rest keeps its digits.
    if rows.target is None and rows.ids is None:
        columns = padded.argmax(1, keepdim=True)
    else:
        columns = _columns(block, rows, padded)
    picked = padded.gather(1, columns)
    top = padded.scatter_(1, columns, -math.inf).amax(1)
    lowest = torch.finfo(top.dtype).min
    gaps = padded.sub_(top.clamp(min=lowest)[:, None])
    if stats.entropy is None:
        rest = gaps.exp_().sum(1)
    else:
        masses = gaps.exp()
        rest, moment = masses.sum(1), masses.mul_(gaps.clamp_(min=lowest)).sum(1)

    shift = torch.maximum(top, picked.amax(1)).clamp_(min=lowest)
    top_gap, gaps = (top - shift).clamp_(min=lowest), picked - shift[:, None]
    masses = gaps.exp()
    at_shift = gaps == 0
    others = rest * top_gap.exp() + masses.masked_fill(at_shift, 0).sum(1)
    log_total = (others + (at_shift.sum(1) - 1)).log1p()
    if rows.target is not None:
        log_total.masked_fill_((rows.target < 0) | (rows.target >= block.vocab), math.nan)
    if rows.ids is not None:
        log_total.masked_fill_(((rows.ids < -1) | (rows.ids >= block.vocab)).any(1), math.nan)
        found["id_logprobs"] = (gaps[:, 1:] - log_total[:, None]).masked_fill_(rows.ids == -1, 0)
        found["rest_logprob"] = (top - shift) + rest.log() - log_total
    if stats.entropy is not None:
        moment = moment * top_gap.exp() + rest * (top_gap.exp() * top_gap)
        moment += (masses * gaps.clamp(min=lowest)).sum(1)
        found["entropy"] = log_total - moment * (-log_total).exp()
    found.update(logprob=gaps[:, 0] - log_total, logsumexp=shift + log_total)
    _store(stats, rows, shift=shift, log_total=log_total, **found)


def _store(stats: Stats, rows: Rows, **found: Tensor) -> None:
    for name, value in found.items():
        if (out := getattr(stats, name)) is None:
            continue
        if rows.live is not None:
            live = rows.live if value.dim() == 1 else rows.live[:, None]
            value = value.where(live, -1 if name == "argmax" else 0)
        out.copy_(value)


def _gradient(block: Block, rows: Rows, stats: Stats, slopes: Stats) -> Tensor:
    """`p * (common - entropy_slope * log p)`, plus a uniform term and the sparse entries."""
    padded, chain = _logits(block, rows, stats.shift.dtype)
    logprobs = _normalize(padded, stats).clamp_(min=torch.finfo(padded.dtype).min)
    columns = _columns(block, rows, padded)
    picked = logprobs.gather(1, columns)
    sparse_slopes = _sparse(slopes.logprob, slopes.id_logprobs, padded, 0).expand_as(picked)
    if slopes.id_logprobs is None:
        sparse_slopes = sparse_slopes * (torch.arange(picked.shape[1], device=picked.device) == 0)
    else:
        padding = torch.nn.functional.pad(rows.ids == -1, (1, 0))
        sparse_slopes = sparse_slopes.masked_fill(padding, 0)

    common = -sparse_slopes.sum(1, keepdim=True)
    if slopes.logsumexp is not None:
        common += slopes.logsumexp[:, None]
    if slopes.rest_logprob is not None:
        common -= slopes.rest_logprob[:, None]

    def smooth_part(logprobs: Tensor, factor: Tensor) -> Tensor:
        probs = logprobs.exp()
        if slopes.entropy is None:
            return probs.mul_(factor)
        surprise = (logprobs + stats.entropy[:, None]).mul_(probs).mul_(slopes.entropy[:, None])
        return probs.mul_(factor).sub_(surprise)

    if slopes.entropy is None and slopes.rest_logprob is None:
        gradient = logprobs.exp_().mul_(common)  # in place, to stay in a CPU's cache
    else:
        gradient = smooth_part(logprobs, common)
    if slopes.rest_logprob is not None:
        within_rest = logprobs.sub_(stats.rest_logprob.nan_to_num(neginf=0)[:, None]).exp_()
        gradient += within_rest.mul_(slopes.rest_logprob[:, None])
    # 1 - p comes from expm1, so that a confident token keeps its gradient.
    entries = smooth_part(picked, common + sparse_slopes) - sparse_slopes * picked.expm1()
    gradient = gradient.scatter_(1, columns, entries)[:, :-1]
    if slopes.mean_logit is not None:
        gradient += slopes.mean_logit[:, None] / block.vocab
    if slopes.weighted_logit is not None:
        gradient.addcmul_(slopes.weighted_logit[:, None] / block.vocab, block.class_weight)
    return gradient if isinstance(chain, float) and chain == 1 else gradient.mul_(chain)


def _write(out: Block, gradient: Tensor, rows: Rows) -> None:
    if rows.live is not None:
        gradient.masked_fill_(~rows.live[:, None], 0)
    where = slice(None) if out.places is None else out.places
    if out.places is not None:
        gradient = gradient.to(out.values.dtype)
    out.values[where, : out.classes] = gradient
    out.values[where, out.classes :] = 0
