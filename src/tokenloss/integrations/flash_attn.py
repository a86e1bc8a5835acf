"""Lets flash-attention's cross-entropy take lazy logits. Its kernel needs real memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.checks import check_bool, check_number
from tokenloss.integrations._interface import Framework
from tokenloss.logits import Logits

__all__ = ["enable"]

_FLASH = Framework("flash-attn", ("2.8.3",))
_FUNCTION = "flash_attn.ops.triton.cross_entropy:CrossEntropyLoss"
_PARAMETERS = (
    *("ctx", "logits", "labels", "precomputed_lse", "smoothing", "logit_scale"),
    *("lse_square_scale", "ignore_index", "inplace_backward", "process_group"),
)


def enable() -> None:
    """Makes flash-attention's `cross_entropy_loss` fuse lazy logits, in this process.

    It also reaches code that has already imported that function. Real logits still go to
    flash-attention's kernel.
    """
    _FLASH.find(f"{_FUNCTION}.forward", _PARAMETERS)
    _FLASH.find(_FUNCTION).apply = classmethod(_apply)


def _apply(function: Any, logits: Any, *others: Any) -> Any:
    if isinstance(logits, Logits):
        return _losses(logits, *others)
    return super(function, function).apply(logits, *others)


def _losses(
    logits: Any,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,  # The fused pass measures it at no cost.
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,  # There are no logits to overwrite.
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, which includes its z-loss, and the z-loss alone without a gradient.

    This is plain PyTorch on the lazy logits, so that an entropy of them shares its pass.
    """
    check_bool("inplace_backward", inplace_backward)
    if process_group is not None:
        raise ValueError(
            f"process_group is {process_group}, but must be None for lazy logits. For a split "
            "vocabulary, call tokenloss.cross_entropy on tokenloss.linear(..., group=...)."
        )
    if check_number("logit_scale", logit_scale, above=0) != 1:
        logits = logits * logit_scale
    losses = F.cross_entropy(
        logits, labels, ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
    )
    if not lse_square_scale:
        return losses, torch.zeros_like(losses)
    z_losses = lse_square_scale * logits.logsumexp(-1).where(labels != ignore_index, 0).square()
    return losses + z_losses, z_losses.detach()
