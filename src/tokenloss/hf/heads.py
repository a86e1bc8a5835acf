"""Finds the linear layers that make a model's logits, through the wrappers of PEFT and FSDP."""

import inspect
from typing import Any

from torch import Tensor, nn

from tokenloss.head import Head
from tokenloss.hf.method import Method

_LORA = "peft.tuners.lora.layer.Linear"
_MODULES_TO_SAVE = "peft.utils.other.ModulesToSaveWrapper"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"


def projections(head: Any) -> list[nn.Linear] | str:
    """Every layer of the head that has one output for each class, or why it cannot be fused.

    The wrappers' own code stays in charge. It chooses among these layers and adds their outputs.
    """
    if head is None:
        return "the model's get_output_embeddings() gives no head"
    if _is_patched(head):
        return "the head's forward has been replaced"
    kind = _class_name(head)
    if kind == _FSDP1:
        parts = [head.module]
    elif kind == _MODULES_TO_SAVE:
        parts = [head.original_module, *head.modules_to_save.values()]
    elif kind == _LORA:
        names = [] if head.disable_adapters or head.merged else head.active_adapters
        for name in names:
            if name in head.lora_variant:
                return f"the head's adapter is a {type(head.lora_variant[name]).__name__}"
        parts = [head.base_layer, *head.lora_B.values()]
    elif type(head).forward is nn.Linear.forward or type(head).forward is Head.forward:
        return [head]
    else:
        return f"the head is a {kind}, not a plain nn.Linear"

    layers = []
    for part in parts:
        found = projections(part)
        if isinstance(found, str):
            return found
        layers += found
    return layers


def is_plain_weight(weight: Tensor, hidden: Tensor) -> bool:
    """Asked inside the layer's forward, when FSDP or offloading has put the weight in place."""
    is_ordinary = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    return is_ordinary and weight.dim() == 2 and weight.shape[1] == hidden.shape[-1]


def forward_name(layer: nn.Module) -> str:
    """Accelerate's offloading takes the place of `forward`, and calls the original by this name."""
    return "_old_forward" if "_old_forward" in layer.__dict__ else "forward"


def _class_name(module: nn.Module) -> str:
    """The class whose forward runs. FSDP makes subclasses, and PEFT need not be installed."""
    forward = type(module).forward
    for kind in reversed(type(module).__mro__):
        name = f"{kind.__module__}.{kind.__name__}"
        if name in (_LORA, _MODULES_TO_SAVE) and getattr(kind, "forward", None) is forward:
            return name
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_patched(layer: nn.Module) -> bool:
    forward = layer.__dict__.get(forward_name(layer))
    if forward is None or isinstance(forward, Method):
        return False
    return not (inspect.ismethod(forward) and forward.__func__ == type(layer).forward)
