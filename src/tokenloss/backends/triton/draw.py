"""Draws a class from each row's softmax, by the Gumbel-max trick in two rounds.

Noise for every class would cost far more than reading it. So the row's tiles are stacked, the first
round picks a place in the stack by its total mass, and the second picks among the classes there.
"""

import torch
import triton
import triton.language as tl

from tokenloss.backends import protocol
from tokenloss.backends.protocol import Block, Stats, TokenInputs, filled
from tokenloss.backends.triton.launch import remembering
from tokenloss.backends.triton.measure import measure_row
from tokenloss.backends.triton.numerics import INF, LOWEST, exp, log1p
from tokenloss.backends.triton.views import (
    TILE,
    inv_temperature_of,
    launch_options,
    read_logits,
    tile_at,
    view_of,
)

# Lines and lanes. A measured row is read only once, so it need not stay in the cache.
FRESH_ROW, MEASURED_ROW = (64, 512), (16, 128)


def draw(
    block: Block, token_inputs: TokenInputs, stats: Stats, generator: torch.Generator | None
) -> None:
    """See `Backend.draw`. Of a measured block's statistics, only the logprob is still to fill."""
    seed = torch.randint(2**62, (1,), generator=generator, device=block.values.device)
    view = view_of(block)
    options = launch_options(view, *(MEASURED_ROW if block.measured else FRESH_ROW))
    steps = triton.next_power_of_2(-(-block.classes // (options["LINES"] * protocol.TILE)))
    _draw[(len(filled(token_inputs.target)),)](
        view, token_inputs, stats, seed, MEASURED=block.measured, STEPS=steps, **options
    )


@remembering
@triton.jit
def _draw(
    view,
    token_inputs,
    stats,
    seed,
    MEASURED: tl.constexpr,
    LINES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    inv_temperature, key = inv_temperature_of(token_inputs, row), tl.load(seed)
    masses, top = tl.zeros((LINES, TILE), tl.float32), tl.full((), LOWEST, tl.float32)
    if MEASURED:
        top = tl.load(stats.row_offset + row)
    # Small tiles need little noise, and unrolling still keeps several loads in flight.
    for step in tl.range(
        tl.cdiv(view.classes, LINES * TILE), loop_unroll_factor=4 if MEASURED else 1
    ):
        columns, lines = tile_at(step, LINES)
        logits = _read(view, row, columns, lines, inv_temperature)
        if not MEASURED:
            new_top = tl.maximum(top, tl.max(logits))
            masses, top = masses * exp(top - new_top), new_top
        masses += exp(logits - top)
    places, _ = tile_at(0, LINES)
    place = _choose(masses, places, key, 0)

    columns = place + tl.arange(0, STEPS) * (LINES * TILE)
    stacked = _read(view, row, columns, columns // TILE, inv_temperature)
    column = tl.minimum(_choose(exp(stacked - top), columns, key, 1), view.classes - 1)
    tl.store(token_inputs.target + row, view.vocab_start + column)
    if MEASURED:
        picked = read_logits(view, row, column, column // TILE, inv_temperature, "")
        tl.store(stats.logprob + row, (picked - top) - tl.load(stats.log_total + row))
    else:
        tl.debug_barrier()
        measure_row(
            view, view, None, token_inputs, stats, row, inv_temperature, None, LINES, LANES, 0
        )


@triton.jit
def _read(view, row, columns, lines, inv_temperature):
    logits = read_logits(view, row, columns, lines, inv_temperature, "")
    return tl.where(columns < view.classes, logits, -INF)


@triton.jit
def _choose(masses, names, key, turn):
    """One of `names`, in proportion to `masses`. If those are NaN, the first."""
    zeros = tl.zeros_like(names)
    high, low, _, _ = tl.philox(key, names, zeros + tl.program_id(0), zeros + turn, zeros)
    # The rarest classes win on the smallest numbers, so those get 64 bits.
    uniform = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
    scores = tl.where(masses > 0, masses / -log1p(-tl.minimum(uniform, 1 - 2.0**-24)), 0.0)
    return tl.min(tl.where(scores == tl.max(scores), names, 2**31 - 1))
