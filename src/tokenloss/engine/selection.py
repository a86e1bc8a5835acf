"""The verbs that pick classes out of each row: a draw, and the likeliest. They have no gradient.

On a large head, the fused matmul measures each row and stores it as fp16 offsets, by which classes
are chosen. Dot products then give those few classes their exact logits.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.protocol import TILE, Block, Stats, TokenInputs, filled, precise
from tokenloss.backends.rows import cut
from tokenloss.backends.torch import TorchBackend
from tokenloss.engine.chunking import Chunking, best_chunking
from tokenloss.engine.device import on_device
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.gather import gathered_logits
from tokenloss.engine.memory import allocate, block_shapes, count_costs, row_bytes
from tokenloss.engine.operator import Outcome, adapter, eager
from tokenloss.engine.plan import backend_for, plan_for
from tokenloss.engine.sides import Side
from tokenloss.engine.spec import LossSpec, NeedsGrad, Shapes
from tokenloss.engine.table import Table
from tokenloss.torch_compat import call_eagerly

FEWEST_LOGITS = 2**26
"""In a smaller call, the further launches would cost more than the fused matmul saves."""

_SPARE = 8  # candidates beyond k, since fp16 may swap classes that are nearly tied
_CANDIDATE_BYTES = 10 * TILE  # its tile in fp16 and in fp32, and the work of sorting that
_NO_GRAD = (False,) * 5


def draw(spec: LossSpec, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """A class from each token's softmax, and its logprob."""
    if not torch.compiler.is_compiling():
        found = adapter()(Draw(spec, _NO_GRAD, generator))
    elif generator is None:  # The salt keeps the compiler from merging two draws.
        found = adapter()(Draw(spec, _NO_GRAD, None, torch.rand(())))
    else:  # A generator cannot enter a graph.
        found = call_eagerly(eager, Draw(spec, _NO_GRAD, generator))
    return found["drawn"], found["logprobs"]


def largest(spec: LossSpec, count: int) -> tuple[Tensor, Tensor]:
    """Each token's likeliest classes, in order, and their logprobs."""
    found = adapter()(Largest(spec, _NO_GRAD, count))
    return found["ids"], found["logprobs"]


class Draw(NamedTuple):
    """See `operator.Verb`."""

    spec: LossSpec
    needs_grad: NeedsGrad
    generator: Any
    salt: Tensor | None = None

    @property
    def results(self) -> tuple[str, ...]:
        return "drawn", "logprobs"

    def shapes(self) -> tuple[Shapes, Shapes]:
        return _shapes(self, self.spec.tokens), {}

    def forward(self, in_operator: bool) -> Outcome:
        spec, generator = _verified(self.spec), self.generator
        drawn, logprobs = allocate(spec.student.inputs, self.shapes()[0]).values()
        table, shard = _table(spec, drawn, logprobs), spec.student.shard
        if shard is not None:
            # Ranks that are seeded alike must still draw independently, and stay in step after.
            seed = int(torch.randint(2**62, (), generator=generator, device=drawn.device))
            generator = torch.Generator(drawn.device).manual_seed(seed + shard.vocab_start)
            parallel.fill_massless(table.stats)
            drawn.zero_()
        with on_device(drawn):
            for side, chunk, block in _chunks(spec, table, _fused_chunking(spec, 0)):
                token_inputs, stats = chunk.token_inputs, chunk.stats
                side.backend.draw(block, token_inputs, stats, generator)
                if block.measured:
                    columns = filled(token_inputs.target)[:, None] - block.vocab_start
                    rough = filled(stats.logprob)
                    gaps = _exact_logits(side, chunk, columns, rough[:, None])[:, 0]
                    torch.sub(gaps - filled(stats.row_offset), filled(stats.log_total), out=rough)
        if shard is not None:
            noise = torch.empty_like(logprobs).exponential_(generator=generator)
            noise = -noise.clamp(min=2**-64).log()
            drawn, logprobs = parallel.merge_draws(drawn, table.stats, noise, shard)
        return Outcome({"drawn": drawn, "logprobs": logprobs}, {})


class Largest(NamedTuple):
    """See `operator.Verb`."""

    spec: LossSpec
    needs_grad: NeedsGrad
    size: int

    @property
    def results(self) -> tuple[str, ...]:
        return "ids", "logprobs"

    def shapes(self) -> tuple[Shapes, Shapes]:
        return _shapes(self, self.spec.tokens, self.size), {}

    def forward(self, in_operator: bool) -> Outcome:
        spec = _verified(self.spec)
        head, table, candidates = spec.student, _table(spec), self.size + _SPARE
        ids, logits = allocate(head.inputs, self.shapes()[0]).values()
        here = min(self.size, head.classes)
        ids[:, here:], logits[:, here:] = -1, -math.inf
        # Only the backend can decode offsets that include a bias. And a shortlist that covers most
        # of the tiles would save nothing.
        may_fuse = head.bias is None and 2 * candidates * TILE <= head.classes
        fused = _fused_chunking(spec, candidates * _CANDIDATE_BYTES) if may_fuse else None
        with on_device(ids):
            for side, chunk, block in _chunks(spec, table, fused, TorchBackend()):
                stats, tokens = chunk.stats, chunk.positions
                if block.measured:
                    rough, columns = _shortlist(block, candidates)
                    rough = rough - filled(stats.row_offset)[:, None]
                    rough -= filled(stats.log_total)[:, None]
                    logits[tokens], places = _exact_logits(side, chunk, columns, rough).topk(here)
                    ids[tokens] = columns.gather(1, places) + block.vocab_start
                elif isinstance(side.backend, TorchBackend):
                    out = logits[tokens, :here], ids[tokens, :here]
                    side.backend.largest(block, chunk.token_inputs, stats, *out)
        if head.shard is not None:
            if not here:
                parallel.fill_massless(table.stats)
            parallel.merge(table.stats, TokenInputs(), head.shard, keep_row_offset=False)
            ids, logits = parallel.merge_largest(ids, logits, head.shard)
        logits.sub_(filled(table.stats.row_offset)[:, None])
        logits.sub_(filled(table.stats.log_total)[:, None])
        return Outcome({"ids": ids, "logprobs": logits}, {})


def _verified(spec: LossSpec) -> LossSpec:
    return spec._replace(student=verified(spec.student, spec.options))


def _shapes(verb: Draw | Largest, *shape: int) -> Shapes:
    classes, logprobs = verb.results
    return {classes: (shape, torch.int64), logprobs: (shape, precise(verb.spec.student.dtype))}


def _table(spec: LossSpec, target: Tensor | None = None, logprob: Tensor | None = None) -> Table:
    empty, dtype = spec.student.inputs.new_empty, precise(spec.student.dtype)
    row_offset, log_total = (empty(spec.tokens, dtype=dtype) for _ in range(2))
    stats = Stats(logprob=logprob, row_offset=row_offset, log_total=log_total)
    return Table(spec.token_inputs._replace(target=target), stats, Stats(), slice(0, spec.tokens))


def _fused_chunking(spec: LossSpec, extra_bytes: int) -> Chunking | None:
    """None if a library matmul should serve. Each token needs `extra_bytes` besides its offsets."""
    head = spec.student
    is_large = spec.tokens * head.classes > FEWEST_LOGITS
    if head.weight is None or not is_large or not backend_for(spec).fuses(head):
        return None
    if head.shard is not None and spec.options.memory_budget is not None:
        return None  # Ranks may choose differently here, but must all accept or refuse a budget.
    spec = spec._replace(options=spec.options._replace(precision="exact"))
    costs = count_costs(spec, plan_for(spec, _NO_GRAD, None, "eager"), spec.tokens)
    row = extra_bytes + row_bytes(spec, ["offsets"]) + TILE  # with the rest of the last tile
    return best_chunking(costs._replace(forward_row=row))


def _chunks(
    spec: LossSpec, table: Table, fused: Chunking | None, unfused_backend: Any = None
) -> Iterator[tuple[Side, Table, Block]]:
    """Whole rows: measured offsets padded to whole tiles, or else logits from a library matmul."""
    head, chunking, backend = spec.student, fused, backend_for(spec)
    if not head.classes:
        return
    if chunking is None:
        spec = spec._replace(options=spec.options._replace(backend="torch", precision="exact"))
        chunking = plan_for(spec, _NO_GRAD, None, "eager").chunking(spec, spec.tokens, spec.tokens)
        backend = unfused_backend or backend
    side, buffers = Side(head, backend.within(chunking.scratch, None), fused is not None), {}
    if head.weight is not None:
        columns = math.ceil(head.classes / TILE) * TILE if fused else head.classes
        size = min(chunking.rows, spec.tokens), columns
        buffers = allocate(head.inputs, block_shapes("offsets" if fused else "logits", head, *size))
    for tokens in cut(spec.tokens, chunking.rows):
        chunk = table.part(tokens.start, tokens.stop)
        untargeted = chunk._replace(token_inputs=chunk.token_inputs._replace(target=None))
        yield side, chunk, side.measure(untargeted, buffers, slice(chunk.rows), None)


def _shortlist(block: Block, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest stored logits, and their columns, in any order.

    They all lie in the `count` tiles that have the largest tops.
    """
    tops, tiles = filled(block.tops).topk(count, sorted=False)
    tiles = tiles[:, :, None]
    offsets = block.values.unflatten(1, (-1, TILE)).gather(1, tiles.expand(-1, -1, TILE))
    if block.classes % TILE:  # Padding must lose even to a class that is below fp16's range.
        is_padding = torch.arange(TILE, device=tiles.device) >= block.classes - tiles * TILE
        offsets.clamp_(min=torch.finfo(offsets.dtype).min).masked_fill_(is_padding, -math.inf)
    bases = tops - offsets.amax(2)
    logits, places = (offsets + bases[:, :, None]).flatten(1).topk(count, sorted=False)
    return logits, tiles[:, :, 0].gather(1, places // TILE) * TILE + places % TILE


def _exact_logits(side: Side, chunk: Table, columns: Tensor, rough: Tensor) -> Tensor:
    """The exact logits of `[rows, K]` columns. `rough` has their logprobs from the fp16 offsets."""
    logits = gathered_logits(side.operands(chunk), None, columns, None, side.backend)
    if chunk.token_inputs.temperature is not None:
        logits /= chunk.token_inputs.temperature[:, None]
    # The dot product and the matmul round differently, by more than a confident class's logprob.
    # Such a class is the row's largest, so it takes the matmul's own value, which is the offset.
    top = filled(chunk.stats.row_offset)[:, None]
    return top.where(rough > -0.5, logits.minimum(top))
