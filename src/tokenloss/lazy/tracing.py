"""Corrects two things that PyTorch's compiler does with an object that only acts as a tensor."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss.lazy.logits import Logits
from tokenloss.lazy.names import SPECIAL_METHODS

_METHODS = {
    getattr(operator, method): method
    for method in SPECIAL_METHODS
    if method in vars(operator) and hasattr(Tensor, method) and method.startswith(("__i", "__mat"))
}


@torch.compiler.assume_constant_result
def prepare_compiler() -> None:
    """Runs while the compiler traces. Loading the compiler any earlier would take seconds."""
    _patch()


@functools.cache
def _patch() -> None:
    from torch._dynamo import variables

    builtins: Any = variables.BuiltinVariable
    functions: Any = variables.AutogradFunctionVariable
    builtins.call_function = _with_own_operators(builtins.call_function)
    functions.call_apply = _with_real_logits(functions.call_apply)


def _with_own_operators(call_function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler would swap the operands of `logits @ x`, and make a copy for `logits += x`."""

    def trace(builtin: Any, tracer: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (method := _METHODS.get(builtin.fn)) and args and _is_logits(args[0]):
            return args[0].call_method(tracer, method, list(args[1:]), kwargs)
        return call_function(builtin, tracer, args, kwargs)

    return trace


def _with_real_logits(call_apply: Callable[..., Any]) -> Callable[..., Any]:
    """A custom Function gives gradients only to tensors, so it must get the real logits."""

    def trace(function: Any, tracer: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        traced = torch._dynamo.variables.VariableTracker.build(tracer, _real)

        def real(x: Any) -> Any:
            return traced.call_function(tracer, [x], {}) if _is_logits(x) else x

        named = {name: real(x) for name, x in kwargs.items()}
        return call_apply(function, tracer, [real(x) for x in args], named)

    return trace


def _is_logits(variable: Any) -> bool:
    is_object = isinstance(variable, torch._dynamo.variables.UserDefinedObjectVariable)
    return is_object and isinstance(variable.value, Logits)


def _real(logits: Logits) -> Logits | Tensor:
    return logits._real("an autograd.Function") if logits._is_tracked else logits
