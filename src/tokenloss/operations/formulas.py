"""Scales, softcaps and the softmax. Their results are still formulas, which our kernels know."""

import math
from typing import Any

import torch

from tokenloss.lazy.nodes import Formula, Kind, Operand, Step
from tokenloss.lazy.rules import Call, general_rule, rule
from tokenloss.lazy.values import Value, is_finite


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


def without_shift(value: Value) -> tuple[Value, Value | None, int]:
    """For logits plus or minus a number for each token: those logits, the numbers and their sign.

    Any other value is returned as it is. A softmax ignores the shift, and other results add it.
    """
    node = value.node
    is_sum = isinstance(node, Step) and node.name in ("add", "sub") and not node.kwargs
    if not is_sum or len(node.args) != 2 or not isinstance(node.args[1], Operand):
        return value, None, 0
    logits, shift = (value._replace(node=x) for x in node.args)
    if (
        not isinstance(node.args[0], Formula)
        or not is_formula(logits, "logits")
        or shift.classes != 1
    ):
        return value, None, 0
    return logits, shift, 1 if node.name == "add" else -1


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
    value, shift, _ = without_shift(value)
    if not is_formula(value, "logits", "logprobs") or type(dim) is not int:
        return None
    if not value.is_class_axis(dim) or not (shift is None or is_finite(shift)):
        return None
    # Autocast may widen the result.
    return _with(value, kind=kind)._replace(dtype=value.probe().softmax(1, dtype=dtype).dtype)


def _with(value: Value, **changes: Any) -> Value:
    return value._replace(node=value.node.but(**changes))


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))
