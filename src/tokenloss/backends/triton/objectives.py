"""The commonest objectives. Each is one program, which also writes its statistics' gradients.

The policy's formulas are those of `losses/surrogates.py`.
"""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import ClippedPolicy, Divisor, Stats
from tokenloss.backends.rows import Positions
from tokenloss.backends.triton.launch import FUSING, remembering, split_numbers
from tokenloss.backends.triton.numerics import exp, expm1, number_of

_STEP = tl.constexpr(4096)
_OPTIONS = {"num_warps": 16, **FUSING}


def weighted_sum(
    fields: Sequence[str], stats: Stats, weights: Stats, z_weight: Tensor | None
) -> Tensor:
    """See `Backend.weighted_sum`."""
    values = tuple(map(stats.__getattribute__, fields))
    total = values[0].new_empty(())
    _weighted_sum[(1,)](
        values,
        tuple(map(weights.__getattribute__, fields)),
        z_weight,
        total,
        values[0].shape[0],
        TERMS=len(fields),
        LOGSUMEXP=-1 if z_weight is None else fields.index("logsumexp"),
        **_OPTIONS,
    )
    return total


def policy_loss(
    policy: ClippedPolicy,
    per_token: Sequence[Any],
    positions: Positions,
    live: Tensor,
    logprob: Tensor,
    count: Tensor,
    divisor: Divisor,
    dlogprob: Tensor | None,
) -> tuple[Tensor, ...]:
    """The rows' shares of the loss, the mean KL and the clip fraction. Fills `dlogprob`.

    Args:
        per_token: the advantages, the old and the reference logprobs, and the weights. Those of a
            masked token may hold anything.
        count: of the whole call's live tokens.
    """
    method, low, high, dual_clip, kl_coef = policy
    dual_clip = math.inf if dual_clip is None else dual_clip
    is_run = isinstance(positions, slice)
    results = logprob.new_empty(()), logprob.new_empty(()), logprob.new_empty(())
    _policy_loss[(1,)](
        *split_numbers((low, high, dual_clip, kl_coef, divisor)),
        *per_token[:4],
        None if is_run else positions,
        positions.start if isinstance(positions, slice) else 0,
        live,
        logprob,
        count,
        dlogprob,
        results,
        live.shape[0],
        METHOD=method,
        BY_COUNT=divisor is None,
        HAS_KL=kl_coef is not None,
        **_OPTIONS,
    )
    return results


@remembering
@triton.jit(do_not_specialize=["rows"])
def _weighted_sum(
    values, weights, z_weights, total, rows, TERMS: tl.constexpr, LOGSUMEXP: tl.constexpr
):
    sums = tl.zeros((_STEP,), tl.float32)
    for start in range(0, rows, _STEP):
        row = start + tl.arange(0, _STEP)
        inside, losses = row < rows, tl.zeros((_STEP,), tl.float32)
        for term in tl.static_range(TERMS):
            value = tl.load(values[term] + row, inside, 0.0)
            weight = tl.load(weights[term] + row, inside, 0.0)
            losses += weight * value
            if term == LOGSUMEXP:
                slope = tl.load(z_weights + row, inside, 0.0) * value
                losses += slope * value
                tl.store(weights[term] + row, weight + 2 * slope, inside)
        sums += losses
    tl.store(total, tl.sum(sums))


@remembering
@triton.jit(do_not_specialize=["advantage", "old", "ref", "weight", "first", "rows"])
def _policy_loss(
    tensors,
    numbers,
    advantage,
    old,
    ref,
    weight,
    order,
    first,
    live,
    logprobs,
    count,
    dlogprobs,
    results,
    rows,
    METHOD: tl.constexpr,
    BY_COUNT: tl.constexpr,
    HAS_KL: tl.constexpr,
):
    low, high = number_of(tensors[0], numbers[0]), number_of(tensors[1], numbers[1])
    dual_clip, kl_coef = number_of(tensors[2], numbers[2]), number_of(tensors[3], numbers[3])
    number = tl.maximum(tl.load(count), 1).to(tl.float32)
    divisor = number if BY_COUNT else number_of(tensors[4], numbers[4])
    divisor = tl.where(tl.load(count) > 0, divisor, 1.0)  # With no live token, the loss is 0.
    zeros = tl.zeros((_STEP,), tl.float32)
    losses, kls, clips = zeros, zeros, zeros
    for start in range(0, rows, _STEP):
        row = start + tl.arange(0, _STEP)
        # A masked token reads zeros, for which every term below is 0.
        is_live = tl.load(live + row, row < rows, False)
        token = first + row if order is None else tl.load(order + row, is_live, 0)
        logprob = tl.load(logprobs + row, is_live, 0.0)
        sampled = logprob if old is None else tl.load(old + token, is_live, 0.0)
        gain, bounds = tl.load(advantage + token, is_live, 0.0), (low, high, dual_clip)
        term, slope, is_clipped = _policy_term(logprob, logprob - sampled, gain, bounds, METHOD)
        if weight is not None:
            scale = tl.load(weight + token, is_live, 0.0)
            term, slope = term * scale, slope * scale
        if ref is not None:
            gap = tl.load(ref + token, is_live, 0.0) - logprob
            kls += expm1(gap) - gap
            if HAS_KL:
                term, slope = term + kl_coef * (expm1(gap) - gap), slope - kl_coef * expm1(gap)
        losses += term
        clips += (is_clipped & is_live).to(tl.float32)
        if dlogprobs is not None:
            tl.store(dlogprobs + row, tl.div_rn(slope, zeros + divisor), row < rows)
    tl.store(results[0], tl.div_rn(tl.sum(losses), divisor))
    tl.store(results[1], tl.div_rn(tl.sum(kls), number))
    tl.store(results[2], tl.div_rn(tl.sum(clips), number))


@triton.jit
def _policy_term(logprob, log_ratio, advantage, bounds, METHOD: tl.constexpr):
    """Each token's term, its derivative by the logprob, and whether a bound changed it."""
    low, high, dual_clip = bounds
    ratio = exp(log_ratio)
    if METHOD == "reinforce":
        term, slope, is_clipped = -advantage * logprob, -advantage, ratio < 0
    elif METHOD == "cispo":
        slope = -advantage * _clamp(ratio, low, high)
        term, is_clipped = slope * logprob, (ratio < low) | (ratio > high)
    else:
        bounded = tl.where(advantage < 0, _clamp(ratio, low, dual_clip), _clamp(ratio, 0.0, high))
        is_bounded = (bounded < ratio) | (bounded > ratio)
        term = -advantage * bounded
        slope, is_clipped = tl.where(is_bounded, 0.0, term), is_bounded & (advantage != 0)
    return term, slope, is_clipped


@triton.jit
def _clamp(values, low, high):
    """Unlike `tl.maximum` and `tl.minimum`, it lets a NaN through."""
    return tl.where(values < low, low, tl.where(values > high, high, values))
