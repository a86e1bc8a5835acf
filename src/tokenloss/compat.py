"""Drop-in names, for code written against the programs that this library replaces."""

import math
from typing import Any

import torch
from torch import Tensor

from tokenloss import engine
from tokenloss.backends.protocol import filled
from tokenloss.checks import check_bool, check_integer, check_number, check_tensor
from tokenloss.engine.spec import Reduction, WeightedSum
from tokenloss.logits import describe_existing, unwrap, wrap
from tokenloss.losses.cross_entropy import cross_entropy
from tokenloss.losses.divergence import soft_cross_entropy
from tokenloss.losses.keywords import ReductionName
from tokenloss.losses.statistics import logprobs
from tokenloss.tokens import Tokens

__all__ = [
    "LogSoftmaxLoss",
    "chunked_cross_entropy",
    "compute_cross_entropy",
    "log_softmax_and_gather",
    "triton_cross_entropy_forward_backward",
]


def log_softmax_and_gather(logits: Tensor, index: Tensor) -> Tensor:
    """open-instruct's name for `logprobs`."""
    return logprobs(logits, index)


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int = -100, reduction: ReductionName = "sum"
) -> Tensor:
    """NeMo Automodel's name for `cross_entropy`, which sums by default."""
    return cross_entropy(logits, targets, ignore_index=ignore_index, reduction=reduction)


def chunked_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor | None = None,
    chunk_len: int = 32,
    compile: bool = True,
    ignore_index: int = -100,
) -> Tensor:
    """NeMo Automodel's mean cross-entropy over the live tokens. `targets` is left unchanged.

    `mask` is flattened to fit flat targets. On the PyTorch backend, `chunk_len` rows are upcast at
    a time. The fused kernel needs neither `chunk_len` nor `compile`, and nothing is compiled.
    """
    if isinstance(chunk_len, bool) or not isinstance(chunk_len, int) or chunk_len < 1:
        raise ValueError(f"chunk_len must be a positive int, but is {chunk_len!r}.")
    check_bool("compile", compile)
    check_integer("targets", targets)
    if mask is not None:
        check_tensor("mask", mask)
        if targets.dim() == 1 and mask.numel() == targets.numel():
            mask = mask.reshape(-1)
    source, options = unwrap(logits)
    chunked = wrap(source, options._replace(strip_rows=chunk_len))
    return cross_entropy(chunked, targets, mask=mask, ignore_index=ignore_index)


@torch.no_grad()
def triton_cross_entropy_forward_backward(
    logits: Tensor,
    target: Tensor,
    grad_output: float | Tensor | None,
    logits_scale_factor: float = 1.0,
    ignore_index: int = -100,
    apply_loss_mask: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Fast-LLM's loss and gradient, from one kernel and without autograd. Works on a CPU too.

    The loss is that of `logits_scale_factor * logits`, and the mean is over all rows, ignored ones
    included. Any negative label is ignored. `grad_output=None` skips the gradient.
    `apply_loss_mask` changes nothing, as in the original.
    """
    check_bool("apply_loss_mask", apply_loss_mask)
    check_integer("target", target)
    scaled: Any = describe_existing(
        logits, check_number("logits_scale_factor", logits_scale_factor)
    )
    if ignore_index < 0:
        target, mask, ignore_index = target.long().clamp(min=-1), None, -1
    else:
        mask = target >= 0
    tokens = Tokens(scaled, target, mask=mask, ignore_index=ignore_index)
    rows, spec = max(tokens.count, 1), tokens.spec(("logprob",))
    if grad_output is None:
        return filled(engine.statistics(spec).logprob).sum() / -rows, None
    if isinstance(grad_output, Tensor):
        slope: float | Tensor = -grad_output.to(tokens.device, tokens.dtype).reshape(())
    else:
        slope = -check_number("grad_output", grad_output)
    reduction = Reduction(WeightedSum(("logprob",)), (slope,), rows)
    stats, gradients = engine.statistics_and_gradients(spec, reduction)
    return filled(stats.logprob).sum() / -rows, gradients[0]


class LogSoftmaxLoss:
    """SpecForge's loss on soft targets. Unlike the original, it leaves the logits alone."""

    @staticmethod
    def apply(logits: Tensor, target_p: Tensor, position_mask: Tensor) -> Tensor:
        """Shapes are `[B, T, V]`, `[B, T, V]` and `[B, T, 1]`. The mean is over all B * T."""
        check_tensor("target_p", target_p)
        positions = max(math.prod(target_p.shape[:-1]), 1)
        return soft_cross_entropy(
            logits, target_p.detach(), mask=position_mask, normalizer=positions
        )
