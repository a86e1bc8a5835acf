"""A loss for NeMo Automodel's recipes."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from tokenloss.checks import check_choice
from tokenloss.integrations._interface import Framework
from tokenloss.logits import linear
from tokenloss.losses.cross_entropy import cross_entropy
from tokenloss.losses.keywords import ReductionName

__all__ = ["LinearCrossEntropy"]

_NEMO = Framework("nemo-automodel", ("0.7.0",))
# Of all NeMo's losses, only this one makes a recipe check the head, and raise where it would
# otherwise go back to full logits. So it is the base, though none of its arithmetic is used.
_BASE = "nemo_automodel.components.loss.chunked_ce:ChunkedCrossEntropy"
_Chunked: Any = _NEMO.find(_BASE)
_NEMO.find(f"{_BASE}.validate_lm_head", ("lm_head", "model_config"))
_NEMO.find(
    f"{_BASE}.forward",
    (
        *("self", "hidden_states", "labels", "lm_weight", "num_label_tokens"),
        *("grad_reduce_group", "loss_weights", "mask", "logits_dtype"),
    ),
)

# A recipe gives the loss only hidden states and a weight, so these settings would be lost.
_SCALE = re.compile(
    r"(?!.*(attn|attention|router|final_logit_softcapping))"
    r"(.*(logit|lm_head).*(scal|mult|cap|temperature)|output_multiplier)"
)


class LinearCrossEntropy(_Chunked):
    """Cross-entropy fused with the head. Name it as the `_target_` of a recipe's `loss_fn`.

    Args:
        ignore_index: tokens with this label do not count.
        reduction: `"sum"`, which the recipes need, or `"mean"` or `"none"`.
        logit_softcapping: the model's `final_logit_softcapping`, if it has one.
        memory_budget: as for `tokenloss.linear`.
    """

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: ReductionName = "sum",
        logit_softcapping: float | None = None,
        memory_budget: int | str | None = None,
    ) -> None:
        check_choice("reduction", reduction, ("sum", "mean", "none"))
        super().__init__(compile=False, ignore_index=ignore_index, reduction=reduction)
        self.logit_softcapping = logit_softcapping or None  # NeMo writes 0 for no softcap.
        self.memory_budget = memory_budget

    def validate_lm_head(self, lm_head: nn.Module | None, *, model_config: Any = None) -> Any:
        """Refuses a model whose logits are not the ones that `forward` describes."""
        if model_config is not None:
            config = model_config.get_text_config()
            softcap = getattr(config, "final_logit_softcapping", None) or None
            if softcap != self.logit_softcapping:
                raise ValueError(
                    f"logit_softcapping is {self.logit_softcapping}, but the model's softcap is "
                    f"{softcap}. Set logit_softcapping: {softcap or 0} under loss_fn."
                )
            for name, value in vars(config).items():
                if _SCALE.match(name) and isinstance(value, (int, float)) and value not in (0, 1):
                    raise ValueError(
                        f"The model's {name} is {value}, which this loss would leave out. Use "
                        "NeMo's MaskedCrossEntropy for this model."
                    )
        return super().validate_lm_head(lm_head)

    def forward(
        self,
        hidden_states: Tensor,
        labels: Tensor,
        lm_weight: Tensor,
        num_label_tokens: int | None = None,
        grad_reduce_group: Any = None,
        loss_weights: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        logits_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The float32 loss. `logits_dtype` has no effect, since the logits are never rounded."""
        for name, value in ("num_label_tokens", num_label_tokens), ("loss_weights", loss_weights):
            if value is not None and self.reduction != "sum":
                raise ValueError(
                    f"reduction is {self.reduction!r}, but must be 'sum' when {name} is given."
                )
        if labels.dim() == 1 and hidden_states.shape[:-1] == (1, len(labels)):  # packed sequences
            hidden_states = hidden_states[0]
        weight = self.materialize_lm_weight(lm_weight, grad_reduce_group=grad_reduce_group)
        device = hidden_states.device
        logits = linear(
            hidden_states.to(weight.dtype),  # FSDP casts a head's input in the same way.
            weight.to(device),
            softcap=self.logit_softcapping,
            memory_budget=self.memory_budget,
        )
        loss = cross_entropy(
            logits,
            labels.to(device),
            mask=None if mask is None else mask.to(device) != 0,
            token_weight=None if loss_weights is None else loss_weights.to(device, torch.float32),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
        )
        if num_label_tokens is None:
            return loss
        return loss / num_label_tokens if num_label_tokens else loss * 0
