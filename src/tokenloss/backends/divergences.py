"""Each divergence, one class at a time. `triton/compare.py` has the same formulas."""

import torch
from torch import Tensor

from tokenloss.backends.protocol import Divergence


def terms(divergence: Divergence, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's share of the divergence between two sets of logprobs, and its pull.

    The pull is the share's derivative by the student's logprob. Through the softmax, the gradient
    of the logits is `pull - p * pull.sum()`.

    The KL terms carry `p - q`, which sums to zero. It makes every share non-negative and of second
    order in the gap, so that a small divergence is not the difference of large numbers.
    """
    kind, beta = divergence
    p = student.exp()
    if kind == "soft":
        return _times(-teacher, student), -teacher
    q = teacher.exp()
    if kind == "forward":
        return _times(q, teacher - student) + (p - q), p - q
    if kind == "reverse":
        pull = _times(p, student - teacher)
        return pull - (p - q), pull
    if kind == "total_variation":
        gap = p - q
        return gap.abs() / 2, p * gap.where(gap.isnan(), gap.sign()) / 2  # sign() hides a NaN
    # Floored, because the mixture can underflow where one of its parts does not.
    mixture = (beta * q + (1 - beta) * p).clamp(min=torch.finfo(p.dtype).tiny).log()
    pull = _times((1 - beta) * p, student - mixture)
    return _times(beta * q, teacher - mixture) + pull, pull


def _times(mass: Tensor, log: Tensor) -> Tensor:
    """A product in which 0 * log 0 is 0."""
    return torch.where(mass == 0, 0, mass * log)
