"""Each divergence, one class at a time. `triton/divergence.py` has the same formulas."""

import torch
from torch import Tensor

from tokenloss.backends.formulas import values_of
from tokenloss.backends.protocol import Block, Divergence


def terms(divergence: Divergence, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's share of the divergence between two sets of logprobs, and `dlogp`.

    `dlogp` is the share's derivative by the student's logprob. Through the softmax, the gradient
    of the logits is `dlogp - p * dlogp.sum()`.

    The KL terms carry `p - q`, which sums to zero. It makes every share non-negative and of second
    order in the gap, so that a small divergence is not the difference of large numbers.
    """
    kind, beta = divergence
    p = student.exp()
    if kind == "soft":
        return _times(-teacher, student), -teacher
    q = teacher.exp()
    # Near certainty, the digits are in the distance from 1.
    near, below = torch.minimum(student, teacher) > -0.1, (student.expm1(), teacher.expm1())
    gap = torch.where(near, below[0] - below[1], p - q)
    if kind == "forward":
        return _times(q, teacher - student) + gap, gap
    if kind == "reverse":
        dlogp = _times(p, student - teacher)
        return dlogp - gap, dlogp
    if kind == "total_variation":
        return gap.abs() / 2, p * gap.where(gap.isnan(), gap.sign()) / 2  # sign() hides a NaN
    # Floored, because the mixture can underflow where one of its parts does not.
    mixture = (beta * q + (1 - beta) * p).clamp(min=torch.finfo(p.dtype).tiny).log()
    mixture = torch.where(near, torch.lerp(*below, beta).log1p(), mixture)
    dlogp = _times((1 - beta) * p, student - mixture)
    return _times(beta * q, teacher - mixture) + dlogp, dlogp


def soft_targets(teacher: Block, smoothing: float, dtype: torch.dtype) -> Tensor:
    probs = values_of(teacher).to(dtype)
    if smoothing:
        probs = probs.mul(1 - smoothing).add_(smoothing / teacher.vocab)
    return probs if teacher.class_weight is None else probs * teacher.class_weight


def _times(mass: Tensor, log: Tensor) -> Tensor:
    """A product in which 0 * log 0 is 0."""
    return torch.where(mass == 0, 0, mass * log)
