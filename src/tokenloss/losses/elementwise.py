"""Lets an objective run on every token, for a CUDA graph, whose shapes cannot follow a mask.

A live token stands in for each masked one. That gives the live tokens their right losses only if
the objective is elementwise, so any other operation is refused.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloss.torch_compat import name_of, without_torch_function

# PyTorch tags most elementwise operations as pointwise, but not these.
_UNTAGGED = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"),
    *("detach", "contiguous", "zeros_like", "ones_like", "full_like", "log_sigmoid"),
    *("truediv", "rdiv", "rpow", "floordiv", "floor_divide", "mod", "invert", "and", "or"),
    *("multiply", "divide", "subtract", "negative", "special_expit", "special_xlogy"),
}
# These tell nothing about the tokens, not even their count.
_HARMLESS = {"dtype", "device", "requires_grad", "is_floating_point", "new_tensor", "ndim", "dim"}


def is_capturing(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def with_stand_ins(columns: Sequence[Tensor], live: Tensor) -> list[Tensor]:
    """The columns, on which only elementwise operations work."""
    # On zeros the objective might divide by 0, and even a discarded NaN reaches the gradients of
    # what it closes over.
    first = live.byte().argmax()[None]

    def replaced(column: Tensor) -> Tensor:
        chosen = column.detach()[first]
        chosen = chosen.where(live[first], 1) if column.is_floating_point() else chosen
        return column.where(live, chosen).as_subclass(_Column)

    return [replaced(column) for column in columns]


def unwrapped(result: Any) -> Any:
    return result.as_subclass(Tensor) if isinstance(result, _Column) else result


class _Column(Tensor):
    """One number for each token. Whatever is computed from it is a `_Column` too."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func).strip("_"), kwargs or {}
        is_lookup = name == "getitem" and not isinstance(args[0], cls)
        with without_torch_function():
            if name in _HARMLESS:
                return func(*args, **kwargs)
            if is_lookup or name in _UNTAGGED or _has_pointwise_form(name):
                result = func(*args, **kwargs)
                if isinstance(result, Tensor) and result.dim() == 1:  # `max` may be a reduction
                    return result.as_subclass(cls)
        raise RuntimeError(
            f"objective uses {name}, which may depend on the masked tokens. A CUDA graph cannot "
            "leave those out. Use only elementwise operations, or compute this loss outside it."
        )


def _has_pointwise_form(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if not callable(packet):
        return False
    return any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads())
