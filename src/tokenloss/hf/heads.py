"""Runs a fused loss inside an output head's hooks, through PEFT's wrappers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenloss.hf.shadow import Shadow
from tokenloss.logits import linear
from tokenloss.losses.cross_entropy import cross_entropy


class HeadCall:
    """A call of the head, put off until it is known whether a loss or the logits are wanted."""

    def __init__(
        self, head: nn.Module, hidden: Tensor, options: dict, give_up: Callable[[str], None]
    ) -> None:
        self.head, self.hidden, self.options, self.give_up = head, hidden, options, give_up
        self.classes = _layers(head)[-1].out_features
        self.fused, self.expired = False, False
        self._obstacle: str | None = None
        self.grad_mode = torch.is_grad_enabled()
        self._device = hidden.device.type
        self._autocast = torch.is_autocast_enabled(self._device)
        self._autocast_dtype = torch.get_autocast_dtype(self._device)
        self.dtype = self._autocast_dtype if self._autocast else hidden.dtype

    def logits(self, reason: str) -> Tensor:
        """The real logits, which are needed for the given reason."""
        self._check_not_expired()
        self.give_up(self._obstacle or reason)
        return self._as_when_called(self.head)

    def cross_entropy(self, transform: dict, target: Tensor, **loss_options: Any) -> Tensor | None:
        """The loss of the logits that `linear` makes with `transform`, or None if it cannot."""
        self._check_not_expired()
        layers, losses = _layers(self.head), []

        def innermost(hidden: Tensor) -> Tensor:
            operands = _operands(layers, hidden)
            if isinstance(operands, str):
                self._obstacle = operands
                return nn.Linear.forward(layers[-1], hidden)
            logits = linear(hidden, **operands, **{**transform, **self.options})
            loss = cross_entropy(logits, target, **loss_options)
            losses.append((loss, _version(loss)))
            return loss

        # A forward hook on the head is handed the loss. One that wanted logits fails or changes it.
        try:
            output = self._as_when_called(lambda hidden: _inside(layers, innermost, hidden))
        except (IndexError, RuntimeError, TypeError, ValueError):
            if not losses:
                raise
            output = None
        if losses and output is losses[0][0] and _version(output) == losses[0][1]:
            self.fused = True
            return output
        self._obstacle = (
            self._obstacle or "a hook on the head, perhaps a wrapper's, uses the logits"
        )
        return None

    def _as_when_called(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        autocast = torch.autocast(self._device, self._autocast_dtype, self._autocast)
        with autocast, torch.set_grad_enabled(self.grad_mode):
            return function(self.hidden)

    def _check_not_expired(self) -> None:
        if self.expired:
            raise RuntimeError(
                "These logits were never computed, and the forward pass that made them is over. "
                "To keep logits, or to checkpoint the loss, call the model without labels, or use "
                "tokenloss.hf.disable()."
            )


def obstacle(head: nn.Module | None) -> str | None:
    """Why this head cannot be fused, if it cannot."""
    if head is None:
        return "the model's get_output_embeddings() gives no head"
    layers = _layers(head)
    if type(layers[-1]).forward is not nn.Linear.forward:
        return f"the head is a {_class_name(layers[-1])}, not a plain nn.Linear"
    for layer in layers:
        if _forward_name(layer) == "forward" and _is_patched(layer):
            return "the head's forward has been replaced"
        for name in _active_adapters(layer):
            if name in layer.lora_variant:
                return f"the head's adapter is a {type(layer.lora_variant[name]).__name__}"
    return None


_LORA = "peft.tuners.lora.layer.Linear"
_MODULES_TO_SAVE = "peft.utils.other.ModulesToSaveWrapper"


def _class_name(module: nn.Module) -> str:
    """The class whose forward runs. FSDP makes subclasses, and PEFT need not be installed."""
    forward = type(module).forward
    for kind in reversed(type(module).__mro__):
        name = f"{kind.__module__}.{kind.__name__}"
        if name in (_LORA, _MODULES_TO_SAVE) and getattr(kind, "forward", None) is forward:
            return name
    return f"{type(module).__module__}.{type(module).__name__}"


def _layers(head: Any) -> list[Any]:
    """The modules that a call passes through, from the outermost wrapper to the projection."""
    kind = _class_name(head)
    if kind == _LORA:
        if head.disable_adapters and head.merged:
            head.unmerge()  # as its own forward would
        return [head, *_layers(head.base_layer)]
    if kind == _MODULES_TO_SAVE:
        names, copies = head.active_adapters, head.modules_to_save
        saved = names and not head.disable_adapters and all(name in copies for name in names)
        return [head, *_layers(copies[names[0]] if saved else head.original_module)]
    return [head]


def _active_adapters(layer: Any) -> list[str]:
    if _class_name(layer) != _LORA or layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _operands(layers: list[Any], hidden: Tensor) -> dict[str, Any] | str:
    """The weight, bias and low-rank pair for `linear`, or why it cannot take them."""
    weight, bias = layers[-1].weight, layers[-1].bias
    adapters = [(layer, name) for layer in layers for name in _active_adapters(layer)]
    for matrix in (weight, *(layer.lora_B[name].weight for layer, name in adapters)):
        ordinary = type(matrix) in (Tensor, nn.Parameter) and matrix.is_floating_point()
        if not ordinary or matrix.shape[:-1] != (layers[-1].out_features,):
            return "the head's weight is quantised or split over devices"
    downs, ups = [], []
    for layer, name in adapters:
        down, up, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        inputs = hidden.to(down.weight.dtype) if layer.cast_input_dtype_enabled else hidden
        reduced = down(layer.lora_dropout[name](inputs))
        version = _version(reduced)
        if _inside([up], lambda same: same, reduced) is not reduced or _version(reduced) != version:
            return "a hook on the head's adapter changes what it returns"
        downs.append(reduced * scaling)
        ups.append(up.weight)
        if up.bias is not None:
            bias = up.bias * scaling if bias is None else bias + up.bias * scaling
    low_rank = (torch.cat(downs, -1), torch.cat(ups, -1)) if adapters else None
    return {"weight": weight, "bias": bias, "low_rank": low_rank}


def _inside(layers: list[nn.Module], function: Callable[[Tensor], Tensor], hidden: Tensor) -> Any:
    """`function(hidden)` as the forward of each layer, so that FSDP or offloading has run."""
    if not layers:
        return function(hidden)
    layer = layers[0]

    def forward(hidden: Tensor, **extra: Any) -> Tensor:
        if extra:  # PEFT's mixed batches
            return type(layer).forward(layer, hidden, **extra)
        return _inside(layers[1:], function, hidden)

    shadow = Shadow(layer, _forward_name(layer), forward)
    try:
        return layer.__call__(hidden)  # Given `layer(hidden)`, older compilers skip the shadow.
    finally:
        shadow.lift()


def _forward_name(layer: nn.Module) -> str:
    """Accelerate's offloading takes the place of `forward`, and calls the original by this name."""
    return "_old_forward" if "_old_forward" in layer.__dict__ else "forward"


def _is_patched(layer: nn.Module) -> bool:
    if "forward" not in layer.__dict__:
        return False
    return not (inspect.ismethod(layer.forward) and layer.forward.__func__ == type(layer).forward)


def _version(tensor: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version
