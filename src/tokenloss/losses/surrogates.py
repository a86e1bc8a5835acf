"""Each policy-gradient method's loss for one token."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import ClippedPolicy, Stats, filled

Method = Literal["reinforce", "ppo", "cispo", "gspo", "sapo", "vespo"]

# SAPO's gate is flat long before this log-ratio, whose exponential is still finite in fp32.
_SATURATED = 60.0


class Surrogate(NamedTuple):
    """The objective of `policy_loss`. Its numbers come from `Tokens.number`.

    Each pair holds the number for a positive advantage, and then that for the others.
    """

    method: Method
    low: Any
    high: Any
    dual_clip: Any  # None for no bound
    sapo_tau: tuple[Any, ...]
    vespo_power: tuple[Any, ...]
    vespo_decay: tuple[Any, ...]
    kl_coef: Any  # None for 0
    unbiased_kl: bool
    entropy_coef: Any  # None for 0

    def for_kernel(self) -> ClippedPolicy | None:
        """The same settings, if `backends/triton/objectives.py` has this formula too."""
        is_plain = not self.unbiased_kl and self.entropy_coef is None
        if not is_plain or self.method not in ("reinforce", "ppo", "cispo"):
            return None
        return ClippedPolicy(self.method, self.low, self.high, self.dual_clip, self.kl_coef)

    def losses(
        self,
        stats: Stats,
        advantage: Tensor,
        old: Tensor | None,
        ref: Tensor | None,
        weight: Tensor | None,
        share: Tensor | None,
        log_ratio: Tensor | None = None,
    ) -> Tensor:
        """`log_ratio` is the sequence's, for the methods that do not use the token's own."""
        logprob = filled(stats.logprob)
        log_ratio = token_log_ratio(logprob, old) if log_ratio is None else log_ratio
        losses = self._policy_term(logprob, log_ratio, advantage)
        if weight is not None:
            losses = losses * weight
        if self.kl_coef is not None:
            losses = losses + self.kl_coef * self.kl_term(logprob, old, filled(ref))
        if self.entropy_coef is not None:
            losses = losses - self.entropy_coef * filled(stats.entropy)
        return losses if share is None else losses * share

    def metrics(
        self,
        stats: Stats,
        advantage: Tensor,
        old: Tensor | None,
        ref: Tensor | None,
        weight: Tensor | None,
        share: Tensor | None,
        log_ratio: Tensor | None = None,
    ) -> list[Tensor]:
        """Each token's KL term, and 1 where its policy term is clipped."""
        logprob = filled(stats.logprob)
        log_ratio = token_log_ratio(logprob, old) if log_ratio is None else log_ratio
        kl = torch.zeros_like(logprob) if ref is None else self.kl_term(logprob, old, ref)
        return [kl, self.clipped(log_ratio, advantage).to(logprob.dtype)]

    def kl_term(self, logprob: Tensor, old: Tensor | None, ref: Tensor) -> Tensor:
        gap = ref - logprob
        if not self.unbiased_kl:
            return gap.expm1() - gap
        # For a large gap, exp(gap) may overflow although its product with the ratio is small.
        log_ratio, is_large = token_log_ratio(logprob, old), gap > 1
        ratio, small, large = log_ratio.exp(), gap.where(~is_large, 0), gap.where(is_large, 0)
        return torch.where(
            is_large,
            (log_ratio + large).exp() - ratio * (1 + large),
            ratio * (small.expm1() - small),
        )

    def clipped(self, log_ratio: Tensor, advantage: Tensor, ties: bool = False) -> Tensor:
        """Where a bound changes the term. With `ties`, an advantage of 0 counts as positive."""
        if self.method in ("reinforce", "sapo", "vespo"):
            return torch.zeros_like(log_ratio, dtype=torch.bool)
        ratio = log_ratio.detach().exp()
        if self.method == "cispo":
            return (ratio < self.low) | (ratio > self.high)
        rewarded = advantage >= 0 if ties else advantage > 0
        outside = ratio < self.low
        if self.dual_clip is not None:
            outside = outside | (ratio > self.dual_clip)
        return ((ratio > self.high) & rewarded) | (outside & (advantage < 0))

    def _policy_term(self, logprob: Tensor, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        if self.method == "reinforce":
            return -advantage * logprob
        if self.method == "sapo":
            tau = _by_sign(self.sapo_tau, advantage)
            gate = (tau * log_ratio.clamp(max=_SATURATED).expm1()).sigmoid()
            return -advantage * gate * (4 / tau)
        if self.method == "vespo":
            power = _by_sign(self.vespo_power, advantage)
            decay = _by_sign(self.vespo_decay, advantage)
            log_kernel = power * log_ratio.detach() - decay * log_ratio.detach().expm1()
            return -log_kernel.exp() * advantage * logprob

        ratio = log_ratio.detach().exp()
        bounded = ratio.clamp(self.low, self.high)
        if self.method == "cispo":
            return -bounded * advantage * logprob
        if self.dual_clip is not None:
            bounded = ratio.clamp(self.low, self.dual_clip).where(advantage < 0, bounded)
        # A clipped ratio may be huge. It skips the exp, whose gradient would be 0 * inf.
        clipped = self.clipped(log_ratio, advantage, ties=True)
        return -advantage * torch.where(clipped, bounded, log_ratio.where(~clipped, 0).exp())


def token_log_ratio(logprob: Tensor, old: Tensor | None) -> Tensor:
    return logprob - (logprob.detach() if old is None else old)


def _by_sign(pair: tuple[Any, ...], advantage: Tensor) -> Tensor:
    ones = torch.ones_like(advantage)
    return torch.where(advantage > 0, ones * pair[0], ones * pair[1])
