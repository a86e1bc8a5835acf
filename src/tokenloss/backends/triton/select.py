"""One launch that counts the live tokens, puts them first, and divides the loss's weights."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tokenloss.backends.protocol import Divisor, Selection, TokenInputs, filled
from tokenloss.backends.triton.launch import FUSING, remembering, split_numbers
from tokenloss.backends.triton.numerics import number_of

_STEP = tl.constexpr(2048)
_MOST_PROGRAMS = 128  # each reads the whole mask, so that none waits for another


def select(
    token_inputs: TokenInputs,
    ignore_index: int | None,
    weights: Sequence[Any],
    divisor: Divisor,
    tokens: int,
    out: Selection,
) -> None:
    """See `Backend.select`."""
    count, order, moved, divided = out
    rows = tokens if moved.live is None else moved.live.shape[0]
    span = -(-rows // (_STEP.value * _MOST_PROGRAMS)) * _STEP.value
    tensors, numbers = split_numbers((*weights, divisor))
    _select[(-(-rows // span),)](
        token_inputs,
        ignore_index or 0,
        tensors,
        numbers,
        tuple([x if x is None else x.dim() for x in tensors]),
        count,
        order,
        moved,
        divided or None,
        tokens,
        rows,
        span,
        IGNORES=ignore_index is not None,
        BY_COUNT=divisor is None,
        WEIGHTS=len(weights),
        num_warps=8,
        **FUSING,
    )
    if moved.ids is not None and order is not None:
        torch.index_select(filled(token_inputs.ids), 0, order[:tokens], out=moved.ids)
    elif moved.ids is not None:
        moved.ids.copy_(filled(token_inputs.ids))


@remembering
@triton.jit(do_not_specialize=["ignore_index", "tokens", "rows", "span"])
def _select(
    token_inputs,
    ignore_index: tl.int64,
    tensors,
    numbers,
    strides,
    count,
    order,
    moved,
    divided,
    tokens,
    rows,
    span,
    IGNORES: tl.constexpr,
    BY_COUNT: tl.constexpr,
    WEIGHTS: tl.constexpr,
):
    """A program serves `span` rows. The divisor follows the weights in `tensors` and `numbers`."""
    first = tl.program_id(0) * span
    total, before = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for start in range(0, tokens, _STEP):
        token = start + tl.arange(0, _STEP)
        some = tl.sum(_is_live(token_inputs, ignore_index, token, tokens, IGNORES).to(tl.int32))
        total += some
        before += tl.where(start < first, some, 0)
    if first == 0:
        tl.store(count, total)
    zeros = tl.zeros((_STEP,), tl.float32)
    divisors = zeros + (total if BY_COUNT else number_of(tensors[WEIGHTS], numbers[WEIGHTS]))

    for start in range(first, tl.minimum(first + span, rows), _STEP):
        token = start + tl.arange(0, _STEP)
        is_token, is_row = token < tokens, token < rows
        live, row = _is_live(token_inputs, ignore_index, token, tokens, IGNORES), token
        if order is not None:
            ones = live.to(tl.int32)
            earlier = before + tl.cumsum(ones, 0) - ones  # the live tokens before each
            row = tl.where(live, earlier, total + token - earlier)
            before += tl.sum(ones)
            tl.store(order + row, token, is_token)
        if moved.live is not None:
            tl.store(moved.live + row, live, is_row)
        places = token, is_token, row, is_row
        _move(token_inputs.target, moved.target, places)
        _move(token_inputs.temperature, moved.temperature, places)
        _move(token_inputs.soft_temperature, moved.soft_temperature, places)
        _move(token_inputs.uniform, moved.uniform, places)
        for index in tl.static_range(WEIGHTS):
            weight = zeros + numbers[index]
            if tensors[index] is not None:
                weight = tl.load(tensors[index] + token * strides[index], live, 0.0)
            weight = tl.where(live, tl.div_rn(weight, divisors), 0.0)
            tl.store(divided[index] + row, weight, is_row)


@triton.jit
def _is_live(token_inputs, ignore_index, token, tokens, IGNORES: tl.constexpr):
    live = token < tokens
    if token_inputs.live is not None:
        live &= tl.load(token_inputs.live + token, token < tokens, False)
    if IGNORES:
        live &= tl.load(token_inputs.target + token, token < tokens, 0) != ignore_index
    return live


@triton.jit
def _move(column, out, places):
    """Padding gets a 1, which is a valid temperature."""
    token, is_token, row, is_row = places
    if column is not None:
        tl.store(out + row, tl.load(column + token, is_token, 1), is_row)
