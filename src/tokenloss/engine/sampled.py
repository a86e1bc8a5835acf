"""Gradients from a few sampled classes of each token.

Off the target, a row of the logits' gradient is one factor times the softmax. Forward keeps an
unbiased sample of that, which then serves any slopes. The target's entry, and the uniform term of
label smoothing, are exact.
"""

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.matmul import multiply
from tokenloss.backends.protocol import (
    Backend,
    Form,
    Outer,
    Rows,
    Slot,
    Source,
    Sparse,
    Stats,
    precise,
)
from tokenloss.engine.job import Job, Needs
from tokenloss.engine.outcome import Gradients

_UNIFORM = {"mean_logit", "weighted_logit"}


def check(job: Job) -> None:
    """Refuse a gradient that a sample of the softmax cannot estimate."""
    obstacles = {
        "a teacher, soft targets or ids": job.teacher is not None or job.rows.ids is not None,
        "statistics without a target": job.rows.target is None,
        "a differentiable entropy": "entropy" in job.differentiable,
        "a softcap together with label smoothing or a differentiable mean logit": (
            job.student.softcap is not None and not _UNIFORM.isdisjoint(job.differentiable)
        ),
    }
    for what, is_present in obstacles.items():
        if is_present:
            raise ValueError(
                f"grad_samples={job.options.grad_samples} cannot serve {what}. Leave it out here, "
                "or use torch.no_grad() if you need no gradient."
            )


class SampledGradient:
    """The products of one sparse gradient. `chunk` holds all the tokens that were computed."""

    def __init__(self, chunk: Source, rows: Rows, stats: Stats, slopes: Stats, tile: int) -> None:
        self.chunk, self.rows, self.stats, self.slopes, self.tile = chunk, rows, stats, slopes, tile
        self.gain = chunk.scale / (1 if rows.temperature is None else rows.temperature)

    def gradients(
        self,
        source: Source,
        needs: Needs,
        samples: Sparse,
        form: Form,
        chosen: Tensor | None,
        backend: Backend,
    ) -> Gradients:
        chunk, tokens, classes = self.chunk, len(self.chunk.inputs), source.classes
        products = None
        if tokens and classes:
            products = backend.sparse_products(self._entries(samples, form), classes, chunk.dtype)
        uniform = self._uniform_term()

        def by_token(like: Tensor, table: Slot) -> Tensor:
            # The ranks' parts largely cancel, so they are summed before any rounding.
            dtype = like.dtype if chunk.shard is None else precise(chunk.dtype)
            rows = like.new_empty(tokens, like.shape[-1], dtype=dtype)
            if products is None:
                rows.zero_()
            else:
                outer = uniform and Outer(uniform.rows, self._sum(uniform.columns, table[:classes]))
                products.by_token(table[:classes], rows, outer)
            if chunk.shard is not None:
                rows = parallel.sum_(rows, chunk.shard).to(like.dtype)
            if chosen is None:
                return rows
            return like.new_zeros(like.shape).view(-1, like.shape[-1]).index_copy_(0, chosen, rows)

        def by_class(like: Tensor, table: Slot) -> Tensor:
            if products is None:
                return like.new_zeros(like.shape)
            table = chunk.inputs.new_ones(tokens, 1) if table is None else table
            total = like.new_empty(like.shape)
            total[classes:] = 0
            outer = uniform and Outer(uniform.columns, self._sum(uniform.rows, table))
            products.by_class(table, total.view(len(like), -1)[:classes], outer)
            return total

        makers = by_token, by_class, by_class, by_token, by_class
        tables = chunk.weight, chunk.inputs, None, chunk.b, chunk.u
        parts = zip(makers, source.leaves, tables, needs, strict=True)
        return tuple(make(like, table) if needed else None for make, like, table, needed in parts)

    def _entries(self, samples: Sparse, form: Form) -> Sparse:
        """The samples times their row's factor, and the target's entry."""
        chunk, rows, stats, slopes = self.chunk, self.rows, self.stats, self.slopes
        target_slope, total_slope = (
            torch.zeros_like(stats.shift) if slope is None else slope
            for slope in (slopes.logprob, slopes.logsumexp)
        )
        factor = total_slope - target_slope
        if form == "exponentials":
            factor = factor * (-stats.log_total).exp() * self.gain
        entry = (
            total_slope * stats.logprob.exp() - target_slope * stats.logprob.expm1()
        ) * self.gain
        if chunk.softcap is not None:
            temperature = 1 if rows.temperature is None else rows.temperature
            logit = (stats.logprob + stats.log_total + stats.shift) * temperature
            entry = entry * (1 - (logit / chunk.softcap).square()).clamp(min=0)

        target = rows.target - chunk.first
        here = self._live((target >= 0) & (target < chunk.classes))
        columns = torch.column_stack([samples.columns, target.where(here, chunk.classes).int()])
        amounts = samples.amounts.new_empty(columns.shape)
        torch.mul(samples.amounts, self._live(factor)[:, None], out=amounts[:, :-1])
        amounts[:, -1] = entry.where(here, 0)
        return Sparse(columns, amounts)

    def _uniform_term(self) -> Outer | None:
        chunk, slope = self.chunk, self.slopes.mean_logit
        if self.slopes.weighted_logit is not None:
            slope, weights = self.slopes.weighted_logit, chunk.class_weight[: chunk.classes]
        elif slope is not None:
            weights = slope.new_ones(chunk.classes)
        else:
            return None
        return Outer(self._live(slope * self.gain / chunk.vocab), weights)

    def _live(self, values: Tensor) -> Tensor:
        return values if self.rows.live is None else values.masked_fill(~self.rows.live, 0)

    def _sum(self, weights: Tensor, table: Tensor) -> Tensor:
        """`weights @ table`. As two narrow halves, the weights keep their digits in a matmul."""
        total = weights.new_empty(2, table.shape[1])
        size = weights.abs().amax().clamp(min=1e-30)
        high = (weights / size).to(table.dtype)
        halves = torch.stack([high, (weights / size - high).to(table.dtype)])
        multiply(halves, table, total, add=False, tile=self.tile)
        return total.sum(0) * size
