"""`sample` and `top_k` on a large head, through the fused matmul.

The matmul measures each row and stores it as fp16 offsets, by which classes are chosen. Dot
products then give those few classes their exact logits.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloss.backends.protocol import TILE, Backend, Block, Stats, filled
from tokenloss.engine.blocks import Chunk
from tokenloss.engine.chunking import best_chunking, cut
from tokenloss.engine.formats import OFFSETS
from tokenloss.engine.gather import gathered_logits
from tokenloss.engine.linear import LinearLogits
from tokenloss.engine.plan import plan_for
from tokenloss.engine.spec import LossSpec, take

FEWEST_LOGITS = 2**26
"""In a smaller call, the further launches would cost more than the fused matmul saves."""

_SPARE = 8  # candidates beyond k, since fp16 may swap classes that are nearly tied
_CANDIDATE_BYTES = 10 * TILE  # its tile in fp16 and in fp32, and the work of sorting that


def rows_to_draw(spec: LossSpec, backend: Backend) -> int:
    """The tokens in a chunk of `draw`, or 0 if it does not serve this call."""
    return _chunk_rows(spec, backend, 0)


def rows_to_rank(spec: LossSpec, backend: Backend, count: int) -> int:
    """The tokens in a chunk of `largest`, or 0 if it does not serve this call."""
    head, candidates = spec.student, count + _SPARE
    # Only the backend can decode offsets that include a bias. And a shortlist that covers most of
    # the tiles would save nothing.
    if head.bias is not None or 2 * candidates * TILE > head.classes:
        return 0
    return _chunk_rows(spec, backend, candidates * _CANDIDATE_BYTES)


def draw(
    spec: LossSpec,
    backend: Backend,
    rows: int,
    drawn: Tensor,
    stats: Stats,
    generator: torch.Generator | None,
) -> None:
    """Fill `drawn` with a class from each token's softmax, and `stats` with that as the target."""
    for tokens, chunk in _chunks(spec, backend, rows, stats):
        _, token_inputs, known, (block,) = chunk
        backend.draw(block, token_inputs._replace(target=drawn[tokens]), known, generator)
        columns, logprobs = drawn[tokens, None] - block.vocab_start, filled(known.logprob)
        logits = _exact_logits(chunk, backend, columns, logprobs[:, None])[:, 0]
        torch.sub(logits - filled(known.row_offset), filled(known.log_total), out=logprobs)


def largest(
    spec: LossSpec, backend: Backend, rows: int, ids: Tensor, logits: Tensor, stats: Stats
) -> None:
    """Fill `ids` and `logits` with each token's likeliest classes, in order, and fill `stats`."""
    count = ids.shape[1]
    for tokens, chunk in _chunks(spec, backend, rows, stats):
        _, _, known, (block,) = chunk
        rough, columns = _shortlist(block, count + _SPARE)
        rough = rough - filled(known.row_offset)[:, None] - filled(known.log_total)[:, None]
        logits[tokens], places = _exact_logits(chunk, backend, columns, rough).topk(count)
        ids[tokens] = columns.gather(1, places) + block.vocab_start


def _chunk_rows(spec: LossSpec, backend: Backend, row_bytes: int) -> int:
    """The tokens in a chunk, or 0 if the library matmul should serve this call.

    Each token needs `row_bytes` besides its offsets.
    """
    head = spec.student
    is_large = spec.tokens * head.classes > FEWEST_LOGITS
    if head.weight is None or not is_large or not backend.fuses(head):
        return 0
    if head.shard is not None and spec.options.memory_budget is not None:
        return 0  # Ranks may choose differently here, but must all accept or refuse a budget.
    spec = spec._replace(options=spec.options._replace(precision="exact"))
    costs = plan_for(spec, (False,) * 5, scalar=False).costs(spec, spec.tokens)
    row_bytes += OFFSETS.row_bytes(head) + TILE  # with the rest of the last tile
    chunking = best_chunking(costs._replace(forward_row=row_bytes))
    return 0 if chunking is None else chunking.rows


def _chunks(
    spec: LossSpec, backend: Backend, rows: int, stats: Stats
) -> Iterator[tuple[slice, Chunk]]:
    """Measured blocks of offsets, padded to whole tiles."""
    side, classes = LinearLogits(spec.student, backend, square=0), slice(0, spec.student.classes)
    whole_tiles = slice(0, -(-classes.stop // TILE) * TILE)
    buffer = side.buffer(OFFSETS, min(rows, spec.tokens), whole_tiles.stop)
    for tokens in cut(spec.tokens, rows):
        operands, corner = side.operands(tokens, None), buffer.corner(tokens, whole_tiles)
        token_inputs, known = take(spec.token_inputs, tokens), take(stats, tokens)
        block = side.compute(operands, tokens, classes, corner, token_inputs, known, True)
        yield tokens, Chunk(operands, token_inputs, known, [block])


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


def _exact_logits(chunk: Chunk, backend: Backend, columns: Tensor, rough: Tensor) -> Tensor:
    """The exact logits of `[rows, K]` columns. `rough` has their logprobs from the fp16 offsets."""
    logits = gathered_logits(chunk.source, None, columns, None, backend)
    if chunk.token_inputs.temperature is not None:
        logits /= chunk.token_inputs.temperature[:, None]
    # The dot product and the matmul round differently, by more than a confident class's logprob.
    # Such a class is the row's largest, so it takes the matmul's own value, which is the offset.
    top = filled(chunk.stats.row_offset)[:, None]
    return top.where(rough > -0.5, logits.minimum(top))
