"""The losses of a short call. Each is one program, which also writes the logprobs' gradient.

The formulas are those of `losses/cross_entropy.py` and `losses/surrogates.py`. A caller's tensor
may start at any address, so no kernel is specialised for its alignment.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import Stats, TokenInputs
from tokenloss.backends.short import ClippedPolicy, Labels
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import exp, expm1

_STEP = tl.constexpr(4096)
_OPTIONS = {"num_warps": 16, **FUSING}
_LABELS = ["target", "ignore_index", "mask", "divisor", "number", "tokens"]


def cross_entropy(
    labels: Labels, live: Tensor, logprob: Tensor, dlogprob: Tensor, launch: Callable[..., None]
) -> tuple[Tensor]:
    """Fills `dlogprob`, and returns the loss."""
    loss, by_count = labels.target.new_empty((), dtype=torch.float32), labels.divisor is None
    arguments = *_flattened(labels), live, logprob, dlogprob, loss
    launch(_cross_entropy, 1, *arguments, BY_COUNT=by_count, **_OPTIONS)
    return (loss,)


def policy_loss(
    labels: Labels,
    policy: ClippedPolicy,
    order: Tensor | None,
    live: Tensor,
    stats: Stats,
    dlogprob: Tensor,
    launch: Callable[..., None],
) -> tuple[Tensor, ...]:
    """Fills `dlogprob`, and returns the fields of a `PolicyOutput`."""
    like = policy.advantage
    results = tuple([like.new_empty(shape) for shape in ((), like.shape, like.shape, (), ())])
    arguments = *_flattened(labels), *policy[1:], order, live, stats, dlogprob, results
    constants = {"BY_COUNT": labels.divisor is None, "METHOD": policy.method}
    launch(_policy_loss, 1, *arguments, **constants, **_OPTIONS)
    return results


def weigh(labels: Labels) -> tuple[TokenInputs, Stats]:
    """See `ShortCalls.weigh`."""
    target = torch.empty_like(labels.target)
    live, dlogprob = (torch.empty_like(target, dtype=x) for x in (torch.bool, torch.float32))
    arguments = *_flattened(labels), target, live, dlogprob
    _weigh[(1,)](*arguments, BY_COUNT=labels.divisor is None, **_OPTIONS)
    return TokenInputs(live, target, labels.temperature), Stats(logprob=dlogprob)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    total = values.new_empty(())
    _weighted_sum[(1,)](weights, values, total, values.shape[0], **_OPTIONS)
    return total


def _flattened(labels: Labels) -> tuple:
    """The arguments that `_LABELS` names."""
    target, ignore_index, mask, _, divisor = labels
    if isinstance(divisor, Tensor):
        return target, ignore_index, mask, divisor, 1.0, target.shape[0]
    return target, ignore_index, mask, None, float(divisor or 1), target.shape[0]


@triton.jit
def read_labels(target, ignore_index, mask, token, inside):
    """The tokens' targets, and whether they are live."""
    classes = tl.load(target + token, inside, 0)
    live = inside & (classes != ignore_index)
    if mask is not None:
        live &= tl.load(mask + token, inside, False)
    return classes, live


@triton.jit
def _divisors(labels, BY_COUNT: tl.constexpr):
    """The loss's divisor and the count of live tokens. Both are 1 if no token is live."""
    target, ignore_index, mask, divisor, number, tokens = labels
    ones = tl.zeros((_STEP,), tl.float32)
    for start in range(0, tokens, _STEP):
        token = start + tl.arange(0, _STEP)
        ones += read_labels(target, ignore_index, mask, token, token < tokens)[1].to(tl.float32)
    count = tl.sum(ones)
    if BY_COUNT:
        number = count
    elif divisor is not None:
        number = tl.load(divisor)
    return tl.where(count > 0, number, 1.0), tl.maximum(count, 1.0)


@remembering
@triton.jit(do_not_specialize=_LABELS)
def _cross_entropy(
    target,
    ignore_index: tl.int64,
    mask,
    divisor,
    number,
    tokens,
    live,
    logprob,
    dlogprob,
    loss,
    BY_COUNT: tl.constexpr,
):
    number, _ = _divisors((target, ignore_index, mask, divisor, number, tokens), BY_COUNT)
    losses = tl.zeros((_STEP,), tl.float32)
    for start in range(0, tokens, _STEP):
        row = start + tl.arange(0, _STEP)
        is_live = tl.load(live + row, row < tokens, False)
        losses -= tl.load(logprob + row, is_live, 0.0)
        tl.store(dlogprob + row, tl.where(is_live, tl.div_rn(-1.0, number), 0.0), row < tokens)
    tl.store(loss, tl.div_rn(tl.sum(losses), number))


@remembering
@triton.jit(do_not_specialize=_LABELS)
def _weigh(
    target,
    ignore_index: tl.int64,
    mask,
    divisor,
    number,
    tokens,
    copied,
    live,
    dlogprob,
    BY_COUNT: tl.constexpr,
):
    number, _ = _divisors((target, ignore_index, mask, divisor, number, tokens), BY_COUNT)
    for start in range(0, tokens, _STEP):
        token = start + tl.arange(0, _STEP)
        inside = token < tokens
        classes, is_live = read_labels(target, ignore_index, mask, token, inside)
        tl.store(copied + token, classes, inside)
        tl.store(live + token, is_live, inside)
        tl.store(dlogprob + token, tl.where(is_live, tl.div_rn(-1.0, number), 0.0), inside)


@remembering
@triton.jit(do_not_specialize=["tokens"])
def _weighted_sum(weights, values, total, tokens):
    sums = tl.zeros((_STEP,), tl.float32)
    for start in range(0, tokens, _STEP):
        at = start + tl.arange(0, _STEP)
        sums += tl.load(weights + at, at < tokens, 0.0) * tl.load(values + at, at < tokens, 0.0)
    tl.store(total, tl.sum(sums))


@remembering
@triton.jit(do_not_specialize=[*_LABELS, *ClippedPolicy._fields[1:]])
def _policy_loss(
    target,
    ignore_index: tl.int64,
    mask,
    divisor,
    number,
    tokens,
    low,
    high,
    dual_clip,
    kl_coef,
    advantage,
    old,
    ref,
    weight,
    order,
    live,
    stats,
    dlogprob,
    results,
    BY_COUNT: tl.constexpr,
    METHOD: tl.constexpr,
):
    number, count = _divisors((target, ignore_index, mask, divisor, number, tokens), BY_COUNT)
    loss, logprobs, entropy, mean_kl, clip_fraction = results
    zeros = tl.zeros((_STEP,), tl.float32)
    losses, kls, clips = zeros, zeros, zeros
    for start in range(0, tokens, _STEP):
        row = start + tl.arange(0, _STEP)
        inside = row < tokens
        token = row if order is None else tl.load(order + row, inside, 0)
        # A masked token reads zeros, for which every term below is 0.
        is_live = tl.load(live + row, inside, False)
        logprob = tl.load(stats.logprob + row, is_live, 0.0)
        sampled = logprob if old is None else tl.load(old + token, is_live, 0.0)
        gain, bounds = tl.load(advantage + token, is_live, 0.0), (low, high, dual_clip)
        term, slope, is_clipped = _policy_term(logprob, logprob - sampled, gain, bounds, METHOD)
        if weight is not None:
            scale = tl.load(weight + token, is_live, 0.0)
            term, slope = term * scale, slope * scale
        if ref is not None:
            gap = tl.load(ref + token, is_live, 0.0) - logprob
            kls += expm1(gap) - gap
            if kl_coef != 0:  # or an infinite KL would spoil a loss that leaves it out
                term, slope = term + kl_coef * (expm1(gap) - gap), slope - kl_coef * expm1(gap)
        losses += term
        clips += (is_clipped & is_live).to(tl.float32)
        tl.store(dlogprob + row, tl.div_rn(slope, zeros + number), inside)
        tl.store(logprobs + token, logprob, inside)
        tl.store(entropy + token, tl.load(stats.entropy + row, is_live, 0.0), inside)
    tl.store(loss, tl.div_rn(tl.sum(losses), number))
    tl.store(mean_kl, tl.div_rn(tl.sum(kls), count))
    tl.store(clip_fraction, tl.div_rn(tl.sum(clips), count))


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
