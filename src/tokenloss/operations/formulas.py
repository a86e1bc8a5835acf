"""Scales, softcaps and the softmax. Their results are still formulas, which our kernels know."""

import math
from typing import Any

import torch
from torch import Tensor

from tokenloss.lazy.nodes import Formula, Kind
from tokenloss.lazy.rules import Call, general_rule, rule
from tokenloss.lazy.values import Value
from tokenloss.torch_compat import version


@general_rule("mul")
def _multiply(call: Call) -> Value | None:
    if len(call.args) != 2 or call.kwargs:
        return None
    value, other = call.args if isinstance(call.args[0], Value) else call.args[::-1]
    return _scaled(value, torch.mul, other) if _is_number(other) else None


@rule("div")
def _divide(value: Value, other: Any) -> Value | None:
    return _scaled(value, torch.div, other) if _is_number(other) and other else None


@rule("neg")
def _negate(value: Value) -> Value | None:
    return _scaled(value, torch.mul, -1.0)


@rule("tanh")
def _tanh(value: Value) -> Value | None:
    if not is_formula(value, "logits") or value.node.transform.softcap is not None:
        return None
    return _with(value, transform=value.node.transform._replace(softcap=1.0))


@rule("log_softmax")
def _log_softmax(
    value: Value, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0
) -> Value | None:
    return _normalized(value, "logprobs", dim, dtype)


@rule("softmax")
def _softmax(
    value: Value, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0
) -> Value | None:
    return _normalized(value, "probs", dim, dtype)


@rule("exp")
def _exp(value: Value) -> Value | None:
    if not is_formula(value, "logprobs"):
        return None
    return _with(value, kind="probs")._replace(dtype=value.probe().exp().dtype)


@rule("sub")
def _subtract(value: Value, other: Any) -> Value | None:
    """`z - z.logsumexp(-1, keepdim=True)` is a log-softmax, if nothing has changed the second."""
    if torch.compiler.is_compiling() or not isinstance(other, Tensor):
        return None
    origin = value.node.root.normalizers.get(other) if is_formula(value, "logits") else None
    if origin is None or other.shape != value.shape_with(1):
        return None
    node, is_tracked = value.node, value.is_tracked and value.node.port is not None
    is_same = origin[:3] == (version(other), node.port, node.transform)
    if not is_same or other.requires_grad != is_tracked or not origin[3].equals(node.positions):
        return None
    return _with(value, kind="logprobs")._replace(
        dtype=torch.promote_types(value.dtype, other.dtype)
    )


def is_formula(value: Any, *kinds: Kind) -> bool:
    """Whether it is one of these kinds, with a factor of 1."""
    node = value.node if isinstance(value, Value) else None
    return isinstance(node, Formula) and node.kind in kinds and node.factor == 1


def _scaled(value: Value, function: Any, number: float) -> Value | None:
    node, factor = value.node, number if function is torch.mul else 1 / number
    if not isinstance(node, Formula) or not -math.inf < factor < math.inf:
        return None
    if node.kind != "logits":
        result = _with(value, factor=node.factor * factor)
    elif factor > 0:
        result = _with(value, transform=node.transform.times(factor))
    else:
        return None
    if not torch.compiler.is_compiling() and node.root.pins:
        result.node.pins.follow(node.pins, function, number)
    return result


def _normalized(value: Value, kind: Kind, dim: Any, dtype: Any) -> Value | None:
    if not is_formula(value, "logits", "logprobs") or type(dim) is not int:
        return None
    if not value.is_class_axis(dim):
        return None
    # Autocast may widen the result.
    return _with(value, kind=kind)._replace(dtype=value.probe().softmax(1, dtype=dtype).dtype)


def _with(value: Value, **changes: Any) -> Value:
    return value._replace(node=value.node.but(**changes))


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))
