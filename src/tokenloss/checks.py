"""Checks on arguments. Each error names the argument, what was given and what is wanted."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from tokenloss.torch_compat import is_transformed

_TRACKER = ModuleTracker()
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    text = repr(value)
    return text if len(text) < 40 else f"a {type(value).__name__}"


def is_distributed(value: Any) -> bool:
    """Whether this is a DTensor, whose module takes a second to import."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    least: float = -math.inf,
    most: float = math.inf,
) -> float:
    """`value` as a float, if it is a finite number within the bounds."""
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(f"{name} must be a number, but is {describe(value)}.")
    number = float(value)
    if not (above < number < math.inf and least <= number <= most):
        bounds = {"above": above, "at least": least, "at most": most}
        wanted = "".join(f", {word} {x}" for word, x in bounds.items() if math.isfinite(x))
        raise ValueError(f"{name} must be a finite number{wanted}, but is {value}.")
    return number


def check_divisor(name: str, number: float, dtype: torch.dtype) -> float:
    """A positive `number`, if `dtype` holds both it and its reciprocal."""
    limits = torch.finfo(dtype)
    if not limits.tiny <= number <= limits.max:
        raise ValueError(
            f"{name} is {number}, which is outside the range of {dtype}. Give a number from "
            f"{limits.tiny:.2g} to {limits.max:.2g}."
        )
    return number


def check_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int, but is {describe(value)}.")
    return int(value)


def check_bool(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {describe(value)}.")


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is {describe(value)}.")


def check_floating(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        check_tensor(name, value)
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, but is {describe(value)}."
        )


def check_integer(name: str, value: Any, hint: str = "") -> None:
    if not isinstance(value, Tensor) or value.dtype not in _INTEGERS:
        check_tensor(name, value)
        raise TypeError(f"{name} must hold integer class ids, but is {describe(value)}.{hint}")


def check_has_classes(name: str, logits: Tensor) -> None:
    if not logits.shape[-1]:
        raise ValueError(f"{name} has shape {tuple(logits.shape)}: its last axis needs a class.")


def check_constant(name: str, value: Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but gets none here. Pass {name}.detach().")


def check_untransformed(name: str, value: Tensor) -> None:
    if not torch.compiler.is_compiling() and is_transformed(value):
        raise NotImplementedError(
            f"{name} comes from a torch.func transform, which tokenloss does not support. "
            "Use torch.autograd.grad, and put a batch on the token axes in place of vmap."
        )


def is_in_backward() -> bool:
    """Whether this is the second run of code under activation checkpointing."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def can_read(tensor: Tensor) -> bool:
    """Whether a check may look at the values. Elsewhere a bad one gives NaN, and costs no wait."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def check_token_index(index: Any, axes: int) -> None:
    """Refuse an index that would reach the last of `axes` axes."""

    def consumed(item: Any) -> int:
        if item is None or item is ... or isinstance(item, bool):
            return 0
        if isinstance(item, (int, slice)):
            return 1
        item = torch.as_tensor(item)
        return item.dim() if item.dtype in (torch.bool, torch.uint8) else 1

    items = index if isinstance(index, tuple) else (index,)
    if items and items[-1] is ...:  # it stands for the classes, unless no axis is left for it
        items = items[:-1]
    if any(item is ... for item in items) or sum(consumed(item) for item in items) >= axes:
        last = items[-1]
        if not (isinstance(last, slice) and last == slice(None)):
            raise IndexError(
                f"Only the token axes can be indexed, but {index!r} reaches the classes. "
                "End the index with ':', or use vocab_size or token_stats(ids=...)."
            )
