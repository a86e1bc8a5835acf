"""Every operation that works on each entry alone. PyTorch's own tag says which those are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss.engine.fingerprint import watch_of
from tokenloss.lazy.folding import folded
from tokenloss.lazy.nodes import Formula, Number, ordered
from tokenloss.lazy.positions import broadcast
from tokenloss.lazy.program import COMPARISONS
from tokenloss.lazy.rules import POINTWISE, Call, general_rule
from tokenloss.lazy.values import Value, lifted, recorded

_MOST_HEADS = 32  # calls of a head that one token's row may be made from

# These take a 0-d tensor wherever they take a number.
_ARITHMETIC = frozenset(("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"))
_UNTAGGED = """where masked_fill clamp floor_divide isclose isfinite log_sigmoid softplus gelu silu
    relu relu6 elu selu celu leaky_relu hardtanh hardsigmoid hardswish mish softsign tanhshrink
    threshold _threshold special_entr special_expit special_xlogy special_xlog1py special_log1p
    special_expm1 special_exp2 special_erf special_erfc special_logit special_digamma
    special_gammaln rsub""".split()  # noqa: SIM905


@general_rule(POINTWISE, *_UNTAGGED)
def _pointwise(call: Call) -> Value | None:
    if call.name == "where" and len(call.args) + len(call.kwargs) < 3:
        return None
    value = pointwise(call.name, call.function, call.args, call.kwargs)
    return None if value is None else folded(value) or value


@general_rule("max", "min")
def _larger_of_two(call: Call) -> Value | None:
    is_pair = len(call.args) == 2 and isinstance(call.args[1], (Value, Tensor))
    return pointwise(call.name, call.function, call.args, call.kwargs) if is_pair else None


def pointwise(
    name: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> Value | None:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, (Value, Tensor))]
    like = broadcast_like(tensors)
    if like is None or _outgrows_the_logits([x for x in tensors if isinstance(x, Value)]):
        return None

    def probe(x: Any) -> Any:
        if isinstance(x, Value):
            return x.probe()
        return x.new_empty((0, like.classes) if x.dim() else ()) if isinstance(x, Tensor) else x

    result = function(*[probe(x) for x in args], **{key: probe(x) for key, x in kwargs.items()})
    if not isinstance(result, Tensor) or result.is_complex():
        return None
    # A comparison sees the rounding of 16-bit logits, as it would without tokenloss.
    narrow = like.dtype if name in COMPARISONS and like.dtype.itemsize == 2 else None

    def operand(x: Any) -> Any:
        if isinstance(x, (Value, Tensor)):
            x = aligned(x, like)
            is_rounded = (
                narrow is not None and narrow.is_floating_point and x.dtype.is_floating_point
            )
            return x.then(Tensor.to, narrow) if is_rounded else x
        is_number = isinstance(x, float) or (type(x) is int and like.dtype.is_floating_point)
        return Number(x) if is_number and name in _ARITHMETIC else x

    args = tuple([operand(x) for x in args])
    kwargs = {key: operand(x) if isinstance(x, (Value, Tensor)) else x for key, x in kwargs.items()}
    value = recorded(name, function, args, kwargs, like.classes)
    return value._replace(device=like.device, home=like.home).typed(result.dtype)


def _outgrows_the_logits(values: list[Value]) -> bool:
    """A running average would hold every step's copy of the weight, and repeat every matmul."""
    if torch.compiler.is_compiling() or all(x.home is values[0].home for x in values):
        return False
    heads = {x.root for value in values for x in ordered(value.node) if isinstance(x, Formula)}
    watches = [watch_of(root.source) for root in heads]
    steps = {x.made_after for x in watches if x is not None and x.is_copy}
    return len(heads) > _MOST_HEADS or len(steps) > 1


def broadcast_like(tensors: list[Any]) -> Value | None:
    """The first value, with the shape that they all broadcast to. None if their classes differ."""
    first = next(x for x in tensors if isinstance(x, Value))
    for x in tensors:
        if isinstance(x, Value) and (x.axis, x.classes) != (first.axis, first.classes):
            return None
        if isinstance(x, Tensor) and (x.is_complex() or x.is_sparse or hasattr(x, "device_mesh")):
            return None
    shapes = [x.shape for x in tensors if x.shape != first.shape]
    shape = list(torch.broadcast_shapes(first.shape, *shapes) if shapes else first.shape)
    if shape.pop(first.axis) != first.classes:
        return None
    return aligned(first, first._replace(tokens=tuple(shape)))


def aligned(x: Value | Tensor, like: Value) -> Value:
    """Broadcast to the tokens of `like`."""
    if isinstance(x, Tensor):
        return lifted(x, like)
    return x if x.tokens == like.tokens else x.take(broadcast(x.tokens, like.tokens), like.tokens)
