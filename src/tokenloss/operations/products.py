"""Products along the classes, as for an expected embedding or the mean of a value per class."""

from typing import Any

import torch
from torch import Tensor

from tokenloss.lazy.rules import Call, call_of, general_rule, rule
from tokenloss.lazy.values import Value, whole
from tokenloss.operations.classes import on_rows


@rule("matmul", "mm", "mv")
def _matmul(value: Value, other: Any) -> Any:
    if value.axis != -1 or not isinstance(other, Tensor) or other.dim() not in (1, 2):
        return None
    dtype = torch.matmul(value.probe(), other.new_empty(value.classes, 0)).dtype
    # A GPU multiplies in that dtype. A CPU is faster in fp32, to which a program widens both.
    narrow = dtype if value.home.device.type == "cuda" else None
    arguments = value._replace(dtype=other.dtype), whole(other, value), narrow
    return call_of("to", Tensor.to, on_rows(Call("matmul", _product, arguments, {}), value), dtype)


def _product(rows: Tensor, other: Tensor, dtype: torch.dtype | None) -> Tensor:
    return rows @ other if dtype is None else rows.to(dtype) @ other.to(dtype)


@rule("linear")
def _linear(value: Value, weight: Any, bias: Any = None) -> Any:
    product = _matmul(value, weight.T) if isinstance(weight, Tensor) and weight.dim() == 2 else None
    if product is None or bias is None:
        return product
    return call_of("add", torch.add, product, bias.to(product.dtype))


@general_rule("einsum")
def _einsum(call: Call) -> Any:
    """Two operands, summed over the classes: a product with a matrix, or of two rows."""
    equation, *operands = call.args
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = list(operands[0])
    if not isinstance(equation, str) or len(operands) != 2:
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    (first, second), (own, others) = operands, inputs.split(",")
    if not isinstance(first, Value):
        first, second, own, others = second, first, others, own
    tokens, summed = own[:-1], own[-1]
    if first.axis != -1 or summed in output:
        return None
    if own == others and own.count(summed) == 1 and (arrow or "." not in own):
        terms = call_of("mul", torch.mul, first, second)
        sums = None if terms is None else call_of("sum", torch.sum, terms, -1)
        return None if sums is None else torch.einsum(f"{tokens}->{output}", sums)
    if not (arrow and output.startswith(tokens)):
        return None
    rest = output[len(tokens) :]
    if isinstance(second, Value) or len(rest) > 1 or others not in (summed + rest, rest + summed):
        return None
    return _matmul(first, second if others[0] == summed else second.T)
