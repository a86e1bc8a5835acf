"""`verify`: one batch through the stock forward and through the fused one."""

import copy
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tokenloss.checks import describe
from tokenloss.hf.models import disable, enable, settings_of, unwrap
from tokenloss.hf.settings import Settings

_INEXACT = "grad_samples", "precision"


@dataclass(frozen=True)
class Report:
    """How a fused step compares with the stock one.

    Attributes:
        fused: whether a fused loss ran, and the logits were never computed.
        reason: why not, or None.
        loss_error: the difference of the losses, relative to the stock loss.
        grad_error: the norm of the difference of all gradients, relative to the stock norm.
    """

    fused: bool
    reason: str | None
    loss_error: float
    grad_error: float


def verify(model: nn.Module, batch: Mapping[str, Any]) -> Report:
    """Runs `model(**batch)` forward and backward with and without fusion, and compares the two.

    An enabled model is checked with its own `lazy` and options, and any other with the defaults of
    `enable`. `grad_samples` and `precision` are left out, since their noise would hide a fault.
    The model may be in training or eval mode. Its gradients, its buffers and the random state are
    left as they were. The stock step needs its usual memory.
    """
    inner = unwrap(model)
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"batch must be a dict of the model's keyword arguments, but is {describe(batch)}. "
            "Pass {'input_ids': ids, 'labels': ids}."
        )
    if batch.get("labels") is None:
        raise ValueError(f"batch needs 'labels', for a loss, but has only {list(batch)}.")
    was_enabled = settings_of(inner) is not None
    own = (inner if was_enabled else enable(inner))._tokenloss
    options = {name: x for name, x in own.options.items() if name not in _INEXACT}
    trial = Settings(
        own.lazy, False, False, options, own.labels_position, own.other_heads, quiet=True
    )
    try:
        inner._tokenloss = None
        stock_loss, stock_gradients = _step(model, batch)
        inner._tokenloss = trial
        loss, gradients = _step(model, batch)
    finally:
        inner._tokenloss = own
        if not was_enabled:
            disable(inner)
    seen = trial.status()
    reasons = seen.reasons if seen.fused or seen.unfused else ("the model's forward did not run",)
    errors = relative_error([loss], [stock_loss]), relative_error(gradients, stock_gradients)
    return Report(not reasons, next(iter(reasons), None), *errors)


def _step(model: nn.Module, batch: Mapping[str, Any]) -> tuple[Tensor, list[Tensor | None]]:
    inputs = {name: _own(x) for name, x in batch.items()}
    with _restoring_model(model), _restoring_random_state(model), torch.enable_grad():
        output = model(**inputs)
        loss: Any = output[0] if isinstance(output, (tuple, list)) else output
        loss = loss["loss"] if isinstance(loss, Mapping) else getattr(loss, "loss", loss)
        if loss.requires_grad:
            loss.sum().backward()  # `autograd.grad` would fail under reentrant checkpointing.
        return loss.detach(), [_copy(parameter.grad) for parameter in model.parameters()]


def _own(value: Any) -> Any:
    """A step's own copy of an input. No gradient reaches the caller's, and no cache grows."""
    if isinstance(value, Tensor):  # Reentrant checkpointing needs an input that has a gradient.
        return value.detach().requires_grad_(value.requires_grad).clone()
    return copy.deepcopy(value) if hasattr(value, "get_seq_length") else value


def _copy(gradient: Tensor | None) -> Tensor | None:
    """DDP may write every step's gradients into the same memory."""
    return None if gradient is None else gradient.clone()


@contextmanager
def _restoring_model(model: nn.Module) -> Iterator[None]:
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):  # until then, it may show stand-ins for its parameters
            module.reshard()
    gradients = [(x, x.grad, _copy(x.grad)) for x in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        for parameter, gradient, before in gradients:
            parameter.grad = gradient
            if gradient is not None and before is not None:
                gradient.detach().copy_(before)
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            if not buffer.is_meta and not torch.equal(buffer, values):
                buffer.detach().copy_(values)


@contextmanager
def _restoring_random_state(model: nn.Module) -> Iterator[None]:
    import numpy as np  # Speech models draw their masks from it.

    devices = {x.device for x in model.parameters() if x.device.type not in ("cpu", "meta")}
    kind = next((device.type for device in devices), "cuda")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(devices), device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def relative_error(values: list[Any], references: list[Any]) -> float:
    """The relative error of many tensors taken as one vector. None counts as zeros."""
    difference = size = 0.0
    for value, reference in zip(values, references, strict=True):
        if value is not None or reference is not None:
            value = torch.zeros_like(reference) if value is None else value
            reference = torch.zeros_like(value) if reference is None else reference
            difference += _norm(value - reference) ** 2
            size += _norm(reference) ** 2
    return math.sqrt(difference / size if size else difference)


def _norm(values: Any) -> float:
    norm: Any = values.float().norm()
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
