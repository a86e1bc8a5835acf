"""The backend in plain PyTorch: any device and dtype, and the kernels' readable twin."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloss.backends import checksums, dots, int8, sparse, support
from tokenloss.backends.divergences import soft_targets, terms
from tokenloss.backends.formulas import Strip, through_softmax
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
    checksums = staticmethod(checksums.checksums)
    dots = staticmethod(dots.dots)
    int8_bases = staticmethod(int8.bases)
    quantize = staticmethod(int8.quantize)

    def scratch_bytes(
        self, sides: Sequence[LogitsSource], is_paired: bool = False, samples: int | None = None
    ) -> tuple[int, int]:
        student, squares = sides[0], super().scratch_bytes(sides)
        entry = _entry_bytes(student.dtype, is_paired)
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
        for rows, strip in self._strips(Strip(block, token_inputs, stats), hard is not None):
            if measure:
                strip.measure()
            if stat_grads is not None and out is not None:
                _write(strip.gradient(take(stat_grads, rows)), out, rows, strip, hard)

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
        for rows, ours in self._strips(Strip(block, token_inputs, stats), is_paired=True):
            theirs = Strip(take_block(teacher, rows), ours.token_inputs, ours.stats.of_teacher())
            student, slope = _logprobs(ours, measure)
            if divergence.kind == "soft":
                other = soft_targets(theirs.block, divergence.beta, student.dtype)
            else:
                other, _ = _logprobs(theirs, measure)
            shares, dlogps = terms(divergence, student, other)
            if measure:
                ours.store(divergence=shares.sum(1), dlogp_sum=dlogps.sum(1))
            del other, shares
            if stat_grads is not None and out is not None:
                dlogps = through_softmax(student, dlogps, filled(ours.stats.dlogp_sum)[:, None])
                dlogps.mul_(filled(stat_grads.divergence)[rows, None]).mul_(slope)
                _write(dlogps, out, rows, ours, hard)
            del student, slope, dlogps

    def draw(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        generator: torch.Generator | None,
    ) -> None:
        for _, strip in self._strips(Strip(block, token_inputs, stats)):
            columns = _gumbel_max(strip.logits()[0][:, :-1], generator)
            filled(strip.token_inputs.target).copy_(columns + block.vocab_start)
            strip.measure()

    def largest(
        self, block: Block, token_inputs: TokenInputs, stats: Stats, logits: Tensor, ids: Tensor
    ) -> None:
        """Fill `stats`, and `logits` and `ids` with each row's likeliest classes, in order."""
        for rows, strip in self._strips(Strip(block, token_inputs, stats)):
            strip.measure()
            logits[rows], columns = strip.logits()[0][:, :-1].topk(ids.shape[1])
            ids[rows] = columns + block.vocab_start

    def sparsify(self, block: Block, token_inputs: TokenInputs, out: Sparse) -> None:
        row = _entry_bytes(out.amounts.dtype) * (block.classes + 1)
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
        if factor is not None and factor.is_cpu and not factor.dim() and factor == 1:
            factor = None  # Most losses get an upstream gradient of 1.
        if out is values and factor is None and live is None:
            return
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

    def _strips(self, whole: Strip, is_paired: bool = False) -> Iterator[tuple[slice, Strip]]:
        block, token_inputs, stats = whole
        whole = Strip(block, token_inputs._replace(live=_unless_all(token_inputs.live)), stats)
        like = filled(stats.row_offset)
        entries = min(self.room // _entry_bytes(like.dtype, is_paired), _strip_entries(like))
        for rows in cut(len(like), self.strip_rows or max(entries // (block.classes + 1), 1)):
            yield rows, whole.part(rows)


def _logprobs(strip: Strip, measure: bool) -> tuple[Tensor, Tensor | float]:
    if measure and not strip.block.measured:
        strip.measure()
    logprobs, slope = strip.logprobs()
    return logprobs[:, :-1], slope


def _write(gradient: Tensor, out: Block, rows: slice, strip: Strip, hard: HardTerm | None) -> None:
    if hard is not None:
        gradient += Strip(*hard[:3]).part(rows).gradient(take(hard.stat_grads, rows))
    if (live := strip.token_inputs.live) is not None:
        gradient.masked_fill_(~live[:, None], 0)
    where: Tensor | slice = rows
    if out.places is not None:
        where, gradient = out.places[rows], gradient.to(out.values.dtype)
    out.values[where, : out.classes] = gradient
    out.values[where, out.classes :] = 0


def _gumbel_max(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    # Noise of exactly 0 would lift a class at -inf.
    noise = torch.empty_like(logits).exponential_(generator=generator).clamp_(min=2**-64)
    return logits.sub_(logits.amax(1, keepdim=True)).sub_(noise.log_()).argmax(1)


def _entry_bytes(dtype: torch.dtype, is_paired: bool = False) -> int:
    """The most that one softmax, or a pair of them, holds at a time for each logit."""
    return precise(dtype).itemsize * (18 if is_paired else 6)


def _strip_entries(like: Tensor) -> int:
    return _CPU_STRIP if like.is_cpu else _STRIP


def _unless_all(live: Tensor | None) -> Tensor | None:
    """None for a mask that hides nothing, if that can be seen without waiting for a device."""
    return None if live is None or (live.is_cpu and live.all()) else live
