"""Reductions that pick classes out of each row. They have no gradient."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.protocol import Block, Stats, TokenInputs, filled, precise
from tokenloss.backends.torch import TorchBackend, finished_logits
from tokenloss.engine import fused_selection
from tokenloss.engine.blocks import take_block
from tokenloss.engine.chunking import cut
from tokenloss.engine.chunks import logits_of
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.formats import RAW_LOGITS
from tokenloss.engine.packing import pack, unpack
from tokenloss.engine.passes import on_device
from tokenloss.engine.plan import backend_for, plan_for
from tokenloss.engine.saved import empty_stats
from tokenloss.engine.spec import LossSpec, take


def draw(spec: LossSpec, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """A class from each token's softmax, and its logprob."""
    if not torch.compiler.is_compiling():
        return _draw(spec, generator)
    if generator is not None:  # which cannot enter a graph
        return torch.compiler.disable(_draw)(spec, generator)
    # The salt keeps the compiler from merging two draws from the same logits.
    return _draw_op(torch.rand(()), *pack(spec))


def largest(spec: LossSpec, count: int) -> tuple[Tensor, Tensor]:
    """Each token's likeliest classes, in order, and their logprobs."""
    if torch.compiler.is_compiling():
        return _largest_op(count, *pack(spec))
    return _largest(spec, count)


@torch.no_grad()
def _draw(spec: LossSpec, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    spec = spec._replace(student=verified(spec.student))
    backend, student = backend_for(spec), spec.student
    drawn = student.inputs.new_empty(spec.tokens, dtype=torch.int64)
    stats = empty_stats(spec, ["logprob", *spec.columns], spec.tokens)
    if student.shard is not None:
        # Ranks that are seeded alike must still draw independently, and stay in step afterwards.
        seed = int(torch.randint(2**62, (), generator=generator, device=drawn.device))
        generator = torch.Generator(drawn.device).manual_seed(seed + student.vocab_start)
        parallel.fill_massless(stats)
        drawn.zero_()
    with on_device(drawn):
        if rows := fused_selection.rows_to_draw(spec, backend):
            fused_selection.draw(spec, backend, rows, drawn, stats, generator)
        else:
            for tokens, block, token_inputs in _blocks(spec, backend.temporaries(False) > 0):
                token_inputs = token_inputs._replace(target=drawn[tokens])
                backend.draw(block, token_inputs, take(stats, tokens), generator)
    if student.shard is None:
        return drawn, filled(stats.logprob)
    noise = torch.empty_like(filled(stats.logprob)).exponential_(generator=generator)
    noise = -noise.clamp(min=2**-64).log()
    return parallel.merge_draws(drawn, stats, noise, student.shard)


@torch.no_grad()
def _largest(spec: LossSpec, count: int) -> tuple[Tensor, Tensor]:
    spec = spec._replace(student=verified(spec.student))
    backend = backend_for(spec)
    ids, logprobs = _empty_choices(spec, count)
    shard, here = spec.student.shard, min(count, spec.student.classes)
    ids[:, here:], logprobs[:, here:] = -1, -math.inf
    stats = empty_stats(spec, spec.columns, spec.tokens)
    if rows := fused_selection.rows_to_rank(spec, backend, count):
        with on_device(ids):
            fused_selection.largest(spec, backend, rows, ids, logprobs, stats)
    else:
        for tokens, block, token_inputs in _blocks(spec, in_strips=True):
            TorchBackend().softmax_stats(block, token_inputs, take(stats, tokens))
            logprobs[tokens, :here], columns = finished_logits(block, token_inputs).topk(here)
            ids[tokens, :here] = columns + block.vocab_start
    if shard is not None:
        if not here:
            parallel.fill_massless(stats)
        parallel.merge(stats, TokenInputs(), shard, keep_row_offset=False)
        ids, logprobs = parallel.merge_largest(ids, logprobs, shard)
    row_offset, log_total = filled(stats.row_offset), filled(stats.log_total)
    return ids, logprobs.sub_(row_offset[:, None]).sub_(log_total[:, None])


def _blocks(spec: LossSpec, in_strips: bool) -> Iterator[tuple[slice, Block, TokenInputs]]:
    """Whole rows of logits from library matmuls, in fp32 at least."""
    if not spec.student.classes:
        return
    student, classes = spec.student, slice(0, spec.student.classes)
    spec = spec._replace(options=spec.options._replace(backend="torch", precision="exact"))
    plan = plan_for(spec, (False,) * 5, scalar=False)
    chunking = plan.chunking(spec, spec.tokens)
    side = logits_of(student, plan, chunking.square)
    buffer = side.buffer(RAW_LOGITS, min(chunking.rows, spec.tokens), classes.stop)
    strip = max(chunking.strip_entries // classes.stop, 1) if in_strips else chunking.rows
    for tokens in cut(spec.tokens, chunking.rows):
        corner = None if buffer is None else buffer.corner(tokens, classes)
        operands = side.operands(tokens, None)
        block = side.compute(operands, tokens, classes, corner, TokenInputs(), Stats(), False)
        for part in cut(tokens.stop - tokens.start, strip):
            among_all = slice(tokens.start + part.start, tokens.start + part.stop)
            yield among_all, take_block(block, part), take(spec.token_inputs, among_all)


def _empty_choices(spec: LossSpec, *count: int) -> tuple[Tensor, Tensor]:
    empty, shape = spec.student.inputs.new_empty, (spec.tokens, *count)
    return empty(shape, dtype=torch.int64), empty(shape, dtype=precise(spec.student.dtype))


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
