"""Policy-gradient losses, and the advantages that go with them."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from tokenloss.backends.protocol import filled, precise
from tokenloss.checks import (
    check_bool,
    check_choice,
    check_integer,
    check_number,
    check_tensor,
    describe,
)
from tokenloss.engine.spec import Reduction
from tokenloss.logits import Logits
from tokenloss.losses.support import tokens_of
from tokenloss.losses.surrogates import Method, Surrogate, token_log_ratio
from tokenloss.tokens import Tokens

_METHODS = get_args(Method)
_METRICS = "kl", "clip_fraction"


@dataclass(frozen=True)
class PolicyOutput:
    """The loss and, detached, what a training log wants.

    Attributes:
        loss: a scalar.
        logprobs: of each token; 0 where masked.
        entropy: of each position; 0 where masked.
        kl: the mean KL term over the live tokens; 0 without `ref_logprobs`.
        clip_fraction: the share of live tokens whose policy term the clip changed.
    """

    loss: Tensor
    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    clip_fraction: Tensor


torch.export.register_dataclass(PolicyOutput)  # so that FSDP and DDP find the loss inside


def policy_loss(
    logits: Logits | Tensor,
    tokens: Tensor,
    advantages: Tensor,
    *,
    mask: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    token_weight: Tensor | None = None,
    method: Method = "ppo",
    clip: tuple[float, float] = (0.2, 0.2),
    kl_coef: float = 0.0,
    entropy_coef: float = 0.0,
    temperature: float | Tensor = 1.0,
    aggregate: Literal["token", "sequence"] = "token",
    normalizer: float | Tensor | None = None,
    ignore_index: int = -100,
    support: Tensor | None = None,
    dual_clip: float | None = None,
    unbiased_kl: bool = False,
    sapo_tau: tuple[float, float] = (1.0, 1.05),
    vespo_power: tuple[float, float] = (2.0, 3.0),
    vespo_decay: tuple[float, float] = (3.0, 2.0),
) -> PolicyOutput:
    """A policy-gradient loss on sampled tokens.

    With `r = exp(logprob - old_logprobs)`, `c` that ratio clipped to `[1 - clip[0], 1 + clip[1]]`
    and `A` the advantage, each token's policy term is, by `method`:

    - `"reinforce"`: `-A * logprob` (Williams, 1992).
    - `"ppo"`: `-min(r * A, c * A)` (Schulman et al., 2017).
    - `"cispo"`: `-c.detach() * A * logprob` (MiniMax, 2025).
    - `"gspo"`: ppo, with `log r` averaged over each sequence's live tokens (Zheng et al., 2025).
    - `"sapo"`: `-A * sigmoid(tau * (r - 1)) * 4 / tau` (Soft Adaptive Policy Optimization).
    - `"vespo"`: `-(w**power * exp(decay * (1 - w))).detach() * A * logprob`, where `w` is the
      product of `r` over the sequence (Variational Sequence-Level Soft Policy Optimization).

    Args:
        logits: `[B, T, V]`. The last token axis runs along a sequence.
        tokens: `[B, T]`.
        advantages: `[B]` or `[B, T]`.
        mask: `[B, T]`. Masked positions of every input may hold anything.
        old_logprobs: `[B, T]`, of the policy that sampled. None means on-policy.
        ref_logprobs: `[B, T]`, of the reference policy. Neither this nor `old_logprobs` gets a
            gradient.
        token_weight: `[B, T]`; scales the policy term only, as a rollout correction does.
        method: see above.
        clip: how far below and above 1 the ratio may go. For cispo the second may be negative,
            which puts the upper bound under 1.
        kl_coef: adds this times `exp(d) - d - 1`, with `d = ref_logprobs - logprob`.
        entropy_coef: subtracts this times the entropy.
        temperature: the one that the tokens were sampled at; a number or `[B, T]`.
        aggregate: `"token"` averages over all live tokens; `"sequence"` within each sequence, then
            over the sequences that have a live token.
        normalizer: replaces that count of tokens, or of sequences.
        ignore_index: masks the tokens that have this id.
        support: `[B, T, K]`, the classes that the sampler kept, with -1 for padding. The logprobs
            and the entropy are then those of the softmax over these and the token.
        dual_clip: for ppo and gspo, the most that the ratio counts for where the advantage is
            negative (Ye et al., 2020). It is above 1.
        unbiased_kl: multiplies the KL term by the token's ratio, gradient included, as in
            DeepSeek-V3.2. That changes the gradient on-policy too.
        sapo_tau, vespo_power, vespo_decay: each is a pair, for positive and for other advantages.

    >>> tokens, advantages = torch.zeros(2, 3, dtype=torch.long), torch.tensor([1.0, 3.0])
    >>> policy_loss(torch.randn(2, 3, 10), tokens, advantages).loss
    tensor(-2.)
    """
    check_choice("method", method, _METHODS)
    check_choice("aggregate", aggregate, ("token", "sequence"))
    check_bool("unbiased_kl", unbiased_kl)
    kl_coef = check_number("kl_coef", kl_coef)
    entropy_coef = check_number("entropy_coef", entropy_coef)
    if kl_coef != 0 and ref_logprobs is None:
        raise ValueError(f"kl_coef={kl_coef} needs ref_logprobs, the reference policy's logprobs.")
    check_integer("tokens", tokens)
    names = "logits", "tokens"
    flat = tokens_of(
        logits,
        tokens,
        support,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        names=names,
    )
    below, above = (flat.number(bound) for bound in _bounds(clip, method))
    policy = Surrogate(
        method,
        1 - below,
        1 + above,
        None if dual_clip is None else flat.number(_dual_bound(dual_clip, method)),
        _positive_pair("sapo_tau", sapo_tau, flat),
        _positive_pair("vespo_power", vespo_power, flat),
        _positive_pair("vespo_decay", vespo_decay, flat),
        flat.number(kl_coef) if kl_coef != 0 else None,
        unbiased_kl,
        flat.number(entropy_coef) if entropy_coef != 0 else None,
    )
    named = {
        "advantages": _spread(advantages, flat.shape),
        "old_logprobs": _constant(old_logprobs),
        "ref_logprobs": _constant(ref_logprobs),
        "token_weight": token_weight,
    }
    given = [x if x is None else flat.flat(name, x).to(flat.dtype) for name, x in named.items()]
    kernel = policy.for_kernel() if aggregate == "token" and support is None else None
    # The kernel reads no masked token's inputs. In a formula, their garbage could reach a gradient.
    if kernel is None or any(x is not None and x.requires_grad for x in given):
        given = [x if x is None else flat.blank(x) for x in given]
    share, divisor = None, flat.divisor(normalizer)
    if aggregate == "sequence":
        share = flat.blank(1 / _sequence_sums(filled(flat.live).to(flat.dtype), flat))
        if normalizer is None:
            divisor = _by_sequence(filled(flat.live), flat).any(1).sum().to(flat.dtype)
    spec = flat.spec(("logprob", "entropy") if entropy_coef != 0 else ("logprob",), ("entropy",))
    if method in ("gspo", "vespo"):  # A token's loss needs its whole sequence, so it cannot stream.
        stats = flat.statistics(spec)
        log_ratio = _sequence_sums(token_log_ratio(filled(stats.logprob), given[1]), flat)
        if method == "gspo":
            lengths = _sequence_sums(filled(flat.live).to(flat.dtype), flat)
            log_ratio = log_ratio / lengths.clamp(min=1)
        reduction = Reduction(policy, (*given, share, flat.blank(log_ratio)), divisor, _METRICS)
        (loss, kl, clip_fraction), stats = reduction.evaluate(stats, flat.live)
    else:
        reduction = Reduction(policy, (*given, share), divisor, _METRICS, kernel)
        (loss, kl, clip_fraction), stats = flat.total(spec, reduction)
    logprobs, entropy = flat.unflatten(filled(stats.logprob)), flat.unflatten(filled(stats.entropy))
    return PolicyOutput(loss, logprobs, entropy, kl, clip_fraction)


def _constant(logprobs: Tensor | None) -> Tensor | None:
    """A graph that these logprobs share with the policy would cancel the policy's gradient."""
    return logprobs.detach() if isinstance(logprobs, Tensor) else logprobs


def _check_pair(name: str, pair: tuple[float, float], example: str) -> None:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair such as {example}, but is {describe(pair)}.")


def _bounds(clip: tuple[float, float], method: Method) -> tuple[float, float]:
    _check_pair("clip", clip, "(0.2, 0.28)")
    below, above = clip
    if below != math.inf:
        below = check_number("clip", below, least=0)
    if above != math.inf:
        above = check_number("clip", above, least=-math.inf if method == "cispo" else 0)
    if above <= -1 or above < -below:
        raise ValueError(
            f"clip={tuple(clip)} bounds the ratio from {1 - below:g} to {1 + above:g}, which "
            "leaves it no positive value. For an upper bound b alone, pass clip=(1.0, b - 1)."
        )
    return below, above


def _dual_bound(dual_clip: float, method: Method) -> float:
    if method not in ("ppo", "gspo"):
        raise ValueError(
            f"dual_clip={dual_clip} bounds the ratio of 'ppo' and 'gspo', but method is "
            f"{method!r}. Leave dual_clip out."
        )
    return check_number("dual_clip", dual_clip, above=1)


def _positive_pair(
    name: str, pair: tuple[float, float], flat: Tokens
) -> tuple[float | Tensor, ...]:
    _check_pair(name, pair, "(1.0, 2.0), for positive and for other advantages")
    return tuple(flat.number(check_number(name, x, above=0)) for x in pair)


def _spread(advantages: Tensor, shape: torch.Size) -> Tensor:
    """One advantage for each token, given that or one for each sequence."""
    check_tensor("advantages", advantages)
    if advantages.shape == shape or advantages.shape == (*shape, 1):
        return advantages
    if advantages.shape == shape[:-1] or advantages.shape == (*shape[:-1], 1):
        return advantages.reshape(*shape[:-1], 1).expand(shape)
    raise ValueError(
        f"advantages has shape {tuple(advantages.shape)}, but must be {tuple(shape[:-1])}, one for "
        f"each sequence, or {tuple(shape)}, one for each token."
    )


def _by_sequence(values: Tensor, flat: Tokens) -> Tensor:
    return values.view(math.prod(flat.shape[:-1]), flat.shape[-1] if flat.shape else 1)


def _sequence_sums(values: Tensor, flat: Tokens) -> Tensor:
    """For each token, the sum of `values` over its sequence."""
    sequences = _by_sequence(values, flat)
    return sequences.sum(1, keepdim=True).expand_as(sequences).reshape(-1)


def group_advantages(
    rewards: Tensor, *, baseline: Literal["mean", "leave_one_out"] = "mean", normalize: bool = True
) -> Tensor:
    """Each reward against the others for the same prompt.

    Args:
        rewards: `[prompts, samples]`, with at least two samples.
        baseline: `"mean"` of the group (GRPO), or `"leave_one_out"`, of the others (RLOO).
        normalize: divide by the group's sample standard deviation plus 1e-6.

    >>> group_advantages(torch.tensor([[1.0, 0.0, 0.0]]), baseline="leave_one_out", normalize=False)
    tensor([[ 1.0000, -0.5000, -0.5000]])
    """
    check_tensor("rewards", rewards)
    check_choice("baseline", baseline, ("mean", "leave_one_out"))
    check_bool("normalize", normalize)
    if rewards.dim() != 2 or rewards.shape[1] < 2:
        raise ValueError(
            f"rewards has shape {tuple(rewards.shape)}, but must be [prompts, samples] with at "
            "least two samples. For a flat batch, pass rewards.view(-1, samples)."
        )
    rewards, samples = rewards.to(precise(rewards.dtype)), rewards.shape[1]
    # Equal rewards become exact zeros, where the mean's rounding over 1e-6 would be noise.
    rewards = rewards - rewards[:, :1]
    advantages = rewards - rewards.mean(1, keepdim=True)
    if baseline == "leave_one_out":
        advantages = advantages * (samples / (samples - 1))
    return advantages / (rewards.std(1, keepdim=True) + 1e-6) if normalize else advantages
