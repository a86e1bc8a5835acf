"""The last step of Megatron-core's `GPTModel.forward`, fused."""

from typing import Any

from torch import Tensor

from tokenloss.integrations._interface import Framework
from tokenloss.integrations._shadow import Shadow
from tokenloss.logits import linear
from tokenloss.losses.cross_entropy import cross_entropy

__all__ = ["output_processor"]

_MEGATRON = Framework("megatron-core", ("0.21.0",))
_ColumnParallelLinear = _MEGATRON.find("megatron.core.tensor_parallel:ColumnParallelLinear")
_gather = _MEGATRON.find("megatron.core.tensor_parallel:gather_from_sequence_parallel_region")
_MEGATRON.find("megatron.core.models.gpt:GPTModel.forward", including=("output_processor",))

_NEEDED = ("hidden_states", "output_layer", "output_weight", "labels", "loss_mask", "scale_logits")
# Each of these settings keeps part of the head's work, or of its gradient, in Megatron's own layer.
_UNSUPPORTED = ("mtp_num_layers", "defer_embedding_wgrad_compute")


def output_processor(**arguments: Any) -> Tensor:
    """Each token's cross-entropy, `[batch, sequence]`. Pass it to `GPTModel.forward` by this name.

    The head may be split by tensor parallelism, with or without sequence parallelism. A token whose
    `loss_mask` is 0 is not computed, and its loss is 0.
    """
    if missing := [name for name in _NEEDED if name not in arguments]:
        raise _MEGATRON.mismatch(f"gives its output_processor no {missing[0]}")
    hidden, layer, shared_weight, labels, loss_mask, scale = (arguments[x] for x in _NEEDED)
    if labels is None:
        raise ValueError(
            "labels is None, but output_processor computes a loss. Pass the model labels, or leave "
            "output_processor out to get logits."
        )
    _check_layer(layer)

    def forward(hidden: Tensor, weight: Tensor | None) -> tuple[Tensor, None]:
        group = layer.tp_group
        if layer.sequence_parallel:  # Every rank gets the whole gradient, so backward only splits.
            hidden = _gather(hidden, tensor_parallel_output_grad=False, group=group)
        weight = layer.weight if weight is None else weight
        split = {"group": group, "shard_sizes": [len(weight)] * group.size()}
        logits = linear(hidden, weight, layer.bias, **(split if group.size() > 1 else {}))
        mask = None if loss_mask is None else loss_mask.T != 0
        return cross_entropy(scale(logits), labels.T, mask=mask, reduction="none"), None

    # The layer's hooks must run, because one of them may wait for the weight to be gathered.
    shadow = Shadow(layer, "forward", forward)
    try:
        losses, _ = layer(hidden, weight=shared_weight)
    finally:
        shadow.lift()
    return losses.T.contiguous()


def _check_layer(layer: Any) -> None:
    if type(layer).forward is not _ColumnParallelLinear.forward:
        raise TypeError(
            f"output_layer is a {type(layer).__name__}, but must be a plain ColumnParallelLinear. "
            "Leave output_processor out for this model."
        )
    settings = {name: getattr(layer.config, name) for name in _UNSUPPORTED}
    if layer.gtp_remat_size > 1:  # The layer holds only a part of this rank's rows.
        settings["gtp_remat_size"] = layer.gtp_remat_size
    for name, value in settings.items():
        if value:
            raise ValueError(
                f"{name} is {value}, which tokenloss does not support. Turn it off, or leave "
                "output_processor out."
            )
