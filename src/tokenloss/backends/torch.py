"""The backend in plain PyTorch: any device and dtype, and the kernels' readable twin."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloss.backends import dots, formulas, int8, sparse, support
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
                formulas.measure(part, given, known)
            if stat_grads is not None and out is not None:
                formulas.write(
                    out,
                    rows,
                    formulas.gradient_of(part, given, known, take(stat_grads, rows)),
                    given,
                    hard,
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
            student, chain = formulas.logprobs_of(ours, given, known, measure)
            if divergence.kind == "soft":
                other = formulas.soft_targets(
                    take_block(teacher, rows), divergence.beta, student.dtype
                )
            else:
                other, _ = formulas.logprobs_of(
                    take_block(teacher, rows), given, known.of_teacher(), measure
                )
            shares, dlogps = terms(divergence, student, other)
            if measure:
                formulas.store(known, given, divergence=shares.sum(1), dlogp_sum=dlogps.sum(1))
            del other, shares
            if stat_grads is not None and out is not None:
                gradient = through_softmax(student, dlogps, filled(known.dlogp_sum)[:, None])
                gradient.mul_(filled(stat_grads.divergence)[rows, None]).mul_(chain)
                formulas.write(out, rows, gradient, given, hard)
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
            columns = formulas.gumbel_max(
                formulas.logits_of(part, given, known)[0][:, :-1], generator
            )
            filled(given.target).copy_(columns + block.vocab_start)
            formulas.measure(part, given, known)

    def largest(
        self, block: Block, token_inputs: TokenInputs, stats: Stats, logits: Tensor, ids: Tensor
    ) -> None:
        """Fill `stats`, and `logits` and `ids` with each row's likeliest classes, in order."""
        for rows, *strip in self._strips(block, token_inputs, stats):
            formulas.measure(*strip)
            logits[rows], columns = formulas.logits_of(*strip)[0][:, :-1].topk(ids.shape[1])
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
