"""Makes PyTorch's compiler treat plain `Logits`, which it can trace, as a tensor."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tokenloss.lazy.logits import Logits
from tokenloss.lazy.names import SPECIAL_METHODS
from tokenloss.torch_compat import never_compiled_alone, without_memory

_METHODS = {
    getattr(operator, method): method
    for method in SPECIAL_METHODS
    if method in vars(operator) and hasattr(Tensor, method) and method.startswith(("__i", "__mat"))
}


@torch.compiler.assume_constant_result
def prepare_compiler() -> None:
    """Runs while the compiler traces. Loading the compiler any earlier would take seconds."""
    _patch()


class Tripwire:
    """An attribute that is always missing. When the compiler looks it up, it gets our patches."""

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        if torch._guards.TracingContext.try_get() and not _patch.cache_info().currsize:
            _patch()  # The compiler may be inside one of the old methods, so it must start again.
            raise torch._dynamo.exc.RestartAnalysis(restart_reason="lazy logits")
        raise AttributeError


@functools.cache
def _patch() -> None:
    from torch._dynamo import output_graph, variables

    graphs: Any = output_graph.OutputGraph
    builtins: Any = variables.BuiltinVariable
    operations: Any = variables.TorchInGraphFunctionVariable
    filters: Any = variables.functions.TreeMapOnlyFunctionVariable
    functions: Any = variables.AutogradFunctionVariable
    graphs.codegen_suffix = _with_tensors_as_outputs(graphs.codegen_suffix)
    builtins.call_function = _with_tensor_class(_with_own_operators(builtins.call_function))
    operations.call_function = _with_tensor_class(operations.call_function)
    filters._matches_allowed_type = _with_tensor_leaves(filters._matches_allowed_type)
    functions.call_apply = _with_real_logits(functions.call_apply)


def _with_tensors_as_outputs(codegen_suffix: Callable[..., None]) -> Callable[..., None]:
    """Logits that outlive a graph must be tensors, or autograd and its hooks would not see them.

    After the graph has run, the compiler's code allocates each new object, puts it wherever it
    belongs, and sets its attributes. We make it allocate a tensor, and then call `_finish`.
    """
    from torch._dynamo import bytecode_transformation, source, variables
    from torch._dynamo.variables.base import AttributeMutationNew

    def generate(graph: Any, tracer: Any, stack: Any, code: Any, *args: Any, **kwargs: Any) -> None:
        living = filter(_is_logits, graph.side_effects.id_to_variable.values())
        made = [x for x in living if isinstance(x.mutation_type, AttributeMutationNew)]
        for each in made:
            where = source.AttrSource(tracer.import_source(__name__), _Output.__name__)
            each.base_cls_vt = variables.UserDefinedClassVariable(_Output, source=where)
            each.init_args = []
        codegen_suffix(graph, tracer, stack, code, *args, **kwargs)
        if made:
            code.add_push_null(lambda: code.load_import_from(__name__, _finish.__name__))
            code.foreach(made)
            code.extend_output(bytecode_transformation.create_call_function(len(made), False))
            code.pop_top()

    return generate


class _Output:
    @never_compiled_alone
    def __new__(cls) -> Any:
        return without_memory(Logits._eager_class, (), torch.float32, torch.device("cpu"))


@never_compiled_alone
def _finish(*outputs: Logits) -> None:
    Logits._eager_class._leave_graph(outputs)


def _with_tensor_class(call_function: Callable[..., Any]) -> Callable[..., Any]:
    """Code that tests for a tensor must take the same branch as it does eagerly."""

    def trace(callee: Any, tracer: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function = getattr(callee, "fn", None) or getattr(callee, "value", None)
        if (function is isinstance or function is torch.is_tensor) and args and _is_logits(args[0]):
            kind = args[1].as_python_constant() if function is isinstance else Tensor
            answer = issubclass(Logits._eager_class, kind)
            return torch._dynamo.variables.ConstantVariable.create(answer)
        return call_function(callee, tracer, args, kwargs)

    return trace


def _with_tensor_leaves(matches: Callable[..., bool]) -> Callable[..., bool]:
    """The same for `tree_map_only`, which the compiler does not trace but imitates."""

    def test(selection: Any, leaf: Any) -> bool:
        if _is_logits(leaf):
            return issubclass(Logits._eager_class, selection.allowed_types)
        return matches(selection, leaf)

    return test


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
    """A copy, because the compiler skips a Function that returns a view of a graph's output."""
    logits._prepare()
    return logits._real("an autograd.Function").clone() if torch.is_grad_enabled() else logits
