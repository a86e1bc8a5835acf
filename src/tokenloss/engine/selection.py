"""Reductions that pick classes out of each row. They have no gradient."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.protocol import Block, Rows, Stats, precise
from tokenloss.backends.torch import TorchBackend, finished_logits
from tokenloss.engine import plan as planner
from tokenloss.engine.blocks import Reader, take_block
from tokenloss.engine.costs import count_costs
from tokenloss.engine.job import Job, take
from tokenloss.engine.outcome import empty_stats
from tokenloss.engine.packing import pack, unpack
from tokenloss.engine.passes import backend_for, on_device
from tokenloss.engine.plan import cut


def draw(job: Job, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """A class from each token's softmax, and its logprob."""
    if not torch.compiler.is_compiling():
        return _draw(job, generator)
    if generator is not None:  # which cannot enter a graph
        return torch.compiler.disable(_draw)(job, generator)
    # The salt keeps the compiler from merging two draws from the same logits.
    return _draw_op(torch.rand(()), *pack(job))


def largest(job: Job, count: int) -> tuple[Tensor, Tensor]:
    """Each token's likeliest classes, in order, and their logprobs."""
    if torch.compiler.is_compiling():
        return _largest_op(count, *pack(job))
    return _largest(job, count)


@torch.no_grad()
def _draw(job: Job, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    backend, student = backend_for(job), job.student
    drawn = student.inputs.new_empty(job.tokens, dtype=torch.int64)
    stats = empty_stats(job._replace(reported=("logprob",)), job.tokens)
    if student.shard is not None:
        # Ranks that are seeded alike must still draw independently, and stay in step afterwards.
        seed = int(torch.randint(2**62, (), generator=generator, device=drawn.device))
        generator = torch.Generator(drawn.device).manual_seed(seed + student.first)
        parallel.fill_massless(stats)
        drawn.zero_()
    with on_device(drawn):
        for tokens, block, rows in _blocks(job, in_strips=backend.temporaries(False) > 0):
            backend.draw(block, rows._replace(target=drawn[tokens]), take(stats, tokens), generator)
    if student.shard is None:
        return drawn, stats.logprob
    noise = -torch.empty_like(stats.shift).exponential_(generator=generator).clamp(min=2**-64).log()
    return parallel.merge_draws(drawn, stats, noise, student.shard)


@torch.no_grad()
def _largest(job: Job, count: int) -> tuple[Tensor, Tensor]:
    backend_for(job)  # a named backend that cannot run raises, though PyTorch does the work
    ids, logprobs = _empty_choices(job, count)
    shard, here = job.student.shard, min(count, job.student.classes)
    ids[:, here:], logprobs[:, here:] = -1, -math.inf
    stats = empty_stats(job, job.tokens)
    for tokens, block, rows in _blocks(job, in_strips=True):
        TorchBackend().sweep(block, rows, take(stats, tokens), measure=True)
        logprobs[tokens, :here], columns = finished_logits(block, rows).topk(here)
        ids[tokens, :here] = columns + block.first
    if shard is not None:
        if not here:
            parallel.fill_massless(stats)
        parallel.merge(stats, Rows(), shard, keep_shift=False)
        ids, logprobs = parallel.merge_largest(ids, logprobs, shard)
    return ids, logprobs.sub_(stats.shift[:, None]).sub_(stats.log_total[:, None])


def _blocks(job: Job, in_strips: bool) -> Iterator[tuple[slice, Block, Rows]]:
    """Whole rows of logits from library matmuls, in fp32 at least."""
    if not job.student.classes:
        return
    library, classes = TorchBackend(), slice(0, job.student.classes)
    plan = planner.make_plan(count_costs(job, library, (False,) * 5, (("forward", 0),)))
    reader = Reader(job.student, None, library, plan.tile)
    buffer = reader.buffer("logits", plan.rows, classes.stop)
    strip = plan.strip_entries // classes.stop if in_strips else plan.rows
    for tokens in cut(job.tokens, plan.rows):
        block = reader.view("logits", tokens, classes, buffer and buffer.corner(tokens, classes))
        block = reader.fill(block, reader.chunk(tokens, None), Rows(), Stats(), measure=False)
        for part in cut(tokens.stop - tokens.start, strip):
            among_all = slice(tokens.start + part.start, tokens.start + part.stop)
            yield among_all, take_block(block, part), take(job.rows, among_all)


def _empty_choices(job: Job, *count: int) -> tuple[Tensor, Tensor]:
    empty, shape = job.student.inputs.new_empty, (job.tokens, *count)
    return empty(shape, dtype=torch.int64), empty(shape, dtype=precise(job.student.dtype))


@torch.library.custom_op(
    "tokenloss::draw", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _draw_op(
    salt: Tensor, layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> tuple[Tensor, Tensor]:
    return _draw(unpack(layout, tensors, ints, floats), None)


@torch.library.custom_op("tokenloss::largest", mutates_args=())
def _largest_op(
    count: int, layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> tuple[Tensor, Tensor]:
    return _largest(unpack(layout, tensors, ints, floats), count)


@_draw_op.register_fake
def _(salt: Tensor, *packed: Any) -> tuple[Tensor, Tensor]:
    return _empty_choices(unpack(*packed))


@_largest_op.register_fake
def _(count: int, *packed: Any) -> tuple[Tensor, Tensor]:
    return _empty_choices(unpack(*packed), count)
