"""What a forward pass leaves behind."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import Slot, Source, Sparse, Stats, precise
from tokenloss.engine.blocks import Buffer
from tokenloss.engine.job import Job
from tokenloss.engine.plan import Plan

Gradients = tuple[Slot, ...]
"""Of a source's inputs, weight, bias, u and b. Those of inputs and u may have one row per token."""


class Outcome(NamedTuple):
    stats: Stats
    plan: Plan | None = None  # None if there is no head
    chosen: Tensor | None = None  # the tokens that were computed, if not all
    kept: tuple[Buffer | None, ...] = ()
    streamed: Gradients = ()  # for the goal; without one, for a slope of 1 on the first statistic
    clean: bool = False  # no token was masked, so no hidden state needs blanking
    samples: Sparse | None = None


def empty_stats(job: Job, tokens: int) -> Stats:
    empty, number = job.student.inputs.new_empty, precise(job.student.dtype)
    columns = {}
    for name in job.columns:
        shape = (tokens, job.rows.ids.shape[1]) if name == "id_logprobs" else tokens
        columns[name] = empty(shape, dtype=torch.int64 if name == "argmax" else number)
    return Stats(**columns)


def empty_samples(job: Job, tokens: int) -> Sparse:
    empty, shape = job.student.inputs.new_empty, (tokens, job.options.grad_samples or 0)
    return Sparse(empty(shape, dtype=torch.int32), empty(shape, dtype=precise(job.student.dtype)))


def shaped_like(source: Source, gradients: Gradients) -> Gradients:
    pairs = zip(gradients, source.leaves, strict=True)
    return tuple(
        x if x is None or x.shape == like.shape else x.view(like.shape) for x, like in pairs
    )
