"""Casts and copies, and constants in the shape of the logits."""

from typing import Any

import torch
from torch import Tensor

from tokenloss.lazy.positions import run
from tokenloss.lazy.rules import Call, general_rule, rule
from tokenloss.lazy.values import Value, cast, filled_like

_FORMATS = (None, torch.contiguous_format, torch.preserve_format)


@rule("to")
def _to(
    value: Value,
    *args: Any,
    dtype: torch.dtype | None = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Value | Tensor | None:
    if sum([isinstance(x, bool) for x in args]) > 1:  # `copy`, given by position
        return None
    keywords: Any = {x: y for x, y in (("dtype", dtype), ("device", device)) if y is not None}
    like = value.probe().to(*args, **keywords)
    if like.is_meta and value.device.type != "meta":  # as when a pipeline's stage notes its shapes
        return like.new_empty(value.shape, requires_grad=value.typed(like.dtype).is_tracked)
    if like.is_complex():
        return None
    if (like.dtype, like.device) == (value.dtype, value.device) and not copy:
        return value
    return cast(value, like.dtype)._replace(device=like.device)


@rule("type_as")
def _type_as(value: Value, other: Tensor) -> Value | Tensor | None:
    return _to(value, other)


@rule("type")
def _type(value: Value, dtype: Any = None) -> Value | Tensor | str | None:
    if dtype is None:
        return value.probe().type()
    return _to(value, value.probe().type(dtype))


@rule("cuda")
def _cuda(value: Value) -> Value | Tensor | None:
    return value if value.device.type == "cuda" else _to(value, "cuda")


def _cast_to(name: str, target: Any) -> None:
    rule(name)(lambda value: _to(value, target))


_cast_to("cpu", "cpu")
_cast_to("float", torch.float32)
_cast_to("double", torch.float64)
_cast_to("half", torch.float16)
_cast_to("bfloat16", torch.bfloat16)
_cast_to("bool", torch.bool)
_cast_to("int", torch.int32)
_cast_to("long", torch.int64)


@rule("clone")
def _clone(value: Value, *, memory_format: Any = None) -> Value | None:
    return value._replace() if memory_format in _FORMATS else None


@general_rule("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
def _constant(call: Call) -> Value | None:
    """As for a one-hot target, or for the padding that `Trainer.evaluate` adds across processes."""
    (value, *args), options = call.args, dict(call.kwargs)
    fill = 0 if "zeros" in call.name else 1
    if "full" in call.name:
        fill = options.pop("fill_value") if "fill_value" in options else args.pop()
    if call.name.startswith("new"):
        sizes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
        if len(sizes) != value.ndim or value.ndim < 2 or int(sizes[value.axis]) != value.classes:
            return None
        sizes = [int(x) for x in sizes]
        del sizes[value.axis]
        value = value._replace(tokens=tuple(sizes))
    dtype = options.pop("dtype", None) or value.dtype
    device = value.probe().to(options.pop("device", None) or value.device).device
    is_plain = (
        not options.pop("requires_grad", False) and options.pop("memory_format", None) in _FORMATS
    )
    value = value._replace(device=device)
    if (
        options
        or not is_plain
        or device.type == "meta"
        or dtype.is_complex
        or value.home.source.shard is not None
    ):
        return None
    like = value._replace(
        node=value.node.but(positions=run(torch.Size(value.tokens).numel())), dtype=dtype
    )
    return filled_like(like, fill)._replace(is_small=False)
