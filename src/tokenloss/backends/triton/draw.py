"""Draws a class from each row's softmax, by the Gumbel-max trick."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import Block, Rows
from tokenloss.backends.triton.numerics import INF, LOWEST, log1p
from tokenloss.backends.triton.views import (
    TILE,
    coldness_of,
    read_logits,
    tile_at,
    tile_lines,
    view_of,
)


def draw(block: Block, rows: Rows, generator: torch.Generator | None) -> Tensor:
    values = block.values
    drawn = values.new_empty(len(values if block.index is None else block.index), dtype=torch.int64)
    seed = torch.randint(2**62, (1,), generator=generator, device=values.device)
    lines = tile_lines(block.classes, 32)
    _draw[(len(drawn),)](view_of(block), rows, seed, drawn, LINES=lines, num_warps=16)
    return drawn


@triton.jit
def _draw(view, rows, seed, drawn, LINES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    coldness, key = coldness_of(rows, row), tl.load(seed)
    scores, best = tl.full((LINES, TILE), -INF, tl.float32), tl.zeros((LINES, TILE), tl.int32)
    top = tl.full((), LOWEST, tl.float32)
    for step in range(tl.cdiv(view.classes, LINES * TILE)):
        columns, lines = tile_at(step, LINES)
        logits = read_logits(view, row, columns, lines, coldness, "evict_first")
        logits = tl.where(columns < view.classes, logits, -INF)
        # Scores are relative to the largest logit so far: a huge one would swallow the noise.
        new_top = tl.maximum(top, tl.max(logits))
        scores, top = scores + (top - new_top), new_top
        zeros = tl.zeros_like(columns)
        high, low, _, _ = tl.philox(key, columns, zeros + tl.program_id(0), zeros, zeros)
        # The rarest classes win on the smallest numbers, so those get 64 bits.
        uniform = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
        score = (logits - top) - tl.log(-log1p(-tl.minimum(uniform, 1 - 2.0**-24)))
        better = score > scores
        scores, best = tl.where(better, score, scores), tl.where(better, columns, best)
    tl.store(drawn + row, tl.min(tl.where(scores == tl.max(scores), best, view.classes)))
