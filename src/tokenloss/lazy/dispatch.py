"""Runs an operation on lazy logits: as a view, as a write, by a rule, or on the real tensor."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss.checks import is_in_backward
from tokenloss.lazy import gradient, names, reading
from tokenloss.lazy.autograd import about_graph
from tokenloss.lazy.indices import is_basic, items_of
from tokenloss.lazy.logits import Logits, lazy
from tokenloss.lazy.memory import Layout
from tokenloss.lazy.nodes import Formula, Node, Step, leaves
from tokenloss.lazy.rules import REWRITES, RULES, Call, by_rule, is_pointwise
from tokenloss.lazy.trees import found_in, replace
from tokenloss.lazy.values import Value, lifted
from tokenloss.torch_compat import (
    is_inside_autograd_function,
    name_of,
    never_compiled_alone,
    version,
)


@never_compiled_alone
def apply(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs an operation whose arguments hold lazy logits."""
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {x: y for x, y in kwargs.items() if x != "input"}
    if name in names.REFLECTED:
        name, args = names.REFLECTED[name], (args[1], args[0])
        function = _METHODS[name]
    name = names.SYNONYMS.get(name, name)
    if name in names.METADATA_OF_OTHERS:
        others, kwargs = replace((args[1:], kwargs), Logits, _stand_in)
        args = (args[0], *others)
    if "size_average" in kwargs:
        kwargs = names.with_reduction(kwargs)
    call = Call(name, function, args, kwargs)
    if name in names.METADATA:
        return _from_metadata(call)
    if name in names.GRAPH:
        return about_graph(call)
    everyone = found_in((args, kwargs), Logits)
    for logits in everyone:
        logits._prepare()
        if name in names.STRIDED or (name in names.EXPORTS and logits.device.type == "cpu"):
            logits._real_memory(name)
    is_in_place = (name[-1] == "_" and name[-2] != "_") or kwargs.get("inplace") is True
    is_lazy = any([x._memory.real is None for x in everyone])
    for each in REWRITES.get(name, []) if is_lazy else ():
        if (result := each(call)) is not None:
            return result
    result = None
    if args and isinstance(args[0], Logits) and args[0]._memory.real is None:
        result = _in_place(call) if is_in_place else _aliasing(call)
    if result is None and not is_in_place and kwargs.get("out") is None:
        result = _by_rule(call, everyone[0] if everyone else None)
    return _on_real(call, everyone, is_in_place) if result is None else result


def _by_rule(call: Call, first: Logits | None) -> Any:
    if first is None or not (call.name in RULES or is_pointwise(call.name)):
        return None
    ruled = _with_operands(call)
    values = found_in((ruled.args, ruled.kwargs), Value)
    result = by_rule(ruled) if values else None
    if values and result is values[0]:  # as after `float()` on float32 logits
        return first
    keeps_strides = call.name in names.KEEPING_STRIDES or is_pointwise(call.name)
    if call.name == "masked_fill" or call.kwargs.get("memory_format") == torch.contiguous_format:
        keeps_strides = False

    def finished(value: Value) -> Logits | Tensor:
        if value.has_few_classes:
            if not reading.can_run_strips(value):
                reading.announce(value, call.name)
            return reading.real(value)
        logits = lazy(value, first if keeps_strides else None)
        logits._memory.is_from_function = first._memory.is_from_function
        if is_inside_autograd_function():
            if value.node is not values[0].node:
                logits._memory.is_from_function = True
            elif logits.shape == first.shape:
                logits._memory.marks[logits._layout] = first._memory.marks.get(first._layout)
        return logits

    return replace(result, Value, finished)


def _aliasing(call: Call) -> Any:
    """The result of an operation that shares its input's memory, or None for any other."""
    name, (logits, *args) = call.name, call.args
    if name in ("detach", "data"):
        logits._root.hold_on()
        view = logits._view(logits._layout, detaches=True)
        view._is_data = view._is_data or name == "data"
        return view
    if name in names.ADDRESSES:
        if not any(isinstance(x, Formula) for x in leaves(logits._memory.value.node)):
            return getattr(logits._real_memory(None), name)()
        raise RuntimeError(
            f"{name} needs real memory, but lazy logits have none. Call logits.materialize() "
            "first, and use its result in place of the logits."
        )
    if name == "indexing":
        args = [items_of(args[0])]
    if name not in names.VIEWS or (name == "indexing" and not is_basic(args[0])):
        return None
    meta = logits._layout.on_meta(logits._memory.size, logits.dtype)
    if name == "storage_offset":
        return logits._layout.offset
    if name in ("stride", "is_contiguous"):
        return call.function(meta, *args, **call.kwargs)
    if name == "contiguous" and not call.kwargs and meta.is_contiguous():
        return logits
    if name == "view" and any([isinstance(x, torch.dtype) for x in (*args, *call.kwargs.values())]):
        return call.function(logits._real_memory("view as another dtype"), *args, **call.kwargs)
    result = call.function(meta, *args, **call.kwargs)
    if not isinstance(result, Tensor):
        return tuple([_view(logits, x) for x in result])
    if Layout.of_meta(result).offset >= 0:
        return _view(logits, result)
    copy = logits.clone(memory_format=torch.contiguous_format)
    return copy if name == "contiguous" else call.function(copy, *args, **call.kwargs)


def _view(logits: Logits, meta: Tensor) -> Logits | Tensor:
    view = logits._view(Layout.of_meta(meta))
    # Compiled code may return it, and its caller expects a tensor.
    return view._real(None) if torch.compiler.is_compiling() and view._has_few_classes() else view


def _in_place(call: Call) -> Logits | None:
    """Replaces what the logits' memory shows. None if that needs the real tensor."""
    name, logits = call.name.removesuffix("_"), call.args[0]
    if name == "requires_grad":
        wanted = (*call.args[1:], *call.kwargs.values(), True)[0]
        if wanted == logits._is_tracked:
            return logits
        # Reentrant checkpointing makes a leaf. Anyone else will want to read its gradient.
        return about_graph(call) if is_in_backward() else None
    if call.name in names.REBINDING:
        return None
    if name == "detach" and not logits._is_tracked:
        logits._root.hold_on()
        return logits
    if name in names.VIEWS or name == "detach":
        return logits._become(getattr(logits, name)(*call.args[1:], **call.kwargs))
    if name == "assignment" and is_basic(items := items_of(call.args[1])):
        meta = logits._layout.on_meta(logits._memory.size, logits.dtype)[items]
        target, source = logits._view(Layout.of_meta(meta)), call.args[2]
        if items and target._layout == logits._layout:
            target = logits
        is_itself = logits._shares_with(source) and source._layout == target._layout
        if not is_itself:  # `z[0] += 1` ends by assigning a view to itself.
            apply("copy_", _copy, (target, source), {})
        return logits
    place, memory = logits._place(), logits._memory
    if place is None or place.codebooks is not None or not place.positions.is_distinct:
        return None
    if memory.value.is_tracked and is_inside_autograd_function():
        return None  # The Function's backward will expect the whole gradient.
    if memory.value.home.source.shard is not None and logits.shape[-1] != place.width:
        return None
    if logits._is_data and memory.value.is_tracked and _is_read_by_backward(memory.value.node):
        raise RuntimeError(
            f"{call.name} writes through .data into the result of a softmax or a similar function. "
            "PyTorch's backward would read the changed values, and that of lazy logits cannot. "
            "Make a new tensor without .data, or start from logits.materialize()."
        )
    new = None
    if not logits._is_simply_computed():
        kwargs = {x: y for x, y in call.kwargs.items() if x != "inplace"}
        function = _METHODS.get(name, call.function) if call.name != name else call.function
        # In `z.add_(z)`, a hook on `z` sees the second operand only. A new view keeps them apart.
        others = [x._view(x._layout) if x is logits else x for x in call.args[1:]]
        new = by_rule(_with_operands(Call(name, function, (logits, *others), kwargs)))
    if isinstance(new, Value):
        if (
            new.shape != logits.shape
            or torch.promote_types(new.dtype, logits.dtype).is_floating_point
            != logits.dtype.is_floating_point
        ):
            return None
    elif logits._is_piece() and logits.shape.numel() < memory.size:
        real = logits._real(call.name).clone()
        args, kwargs = replace((call.args[1:], call.kwargs), Logits, lambda x: x._real(call.name))
        call.function(real, *args, **kwargs)
        new = _as_value(real, logits)
    else:
        return None
    if new.is_tracked and logits._is_detached:
        return None  # It would get a history that the other views of its memory lack.
    logits._write(new)
    return logits


def _is_read_by_backward(node: Node) -> bool:
    """Whether PyTorch computes the gradient of this node's operation from its result."""
    if isinstance(node, Formula):
        return node.kind != "logits" and node.factor == 1
    return isinstance(node, Step) and node.name in names.SAVING_RESULT


def _on_real(call: Call, everyone: list[Logits], is_in_place: bool) -> Any:
    """A collective may write into any of its arguments, and leaves no trace of that."""
    written: list[Any] = [*call.args[:is_in_place], call.kwargs.get("out")]
    if not torch.compiler.is_compiling() and "distributed" in str(
        getattr(call.function, "__module__", "")
    ):
        written = everyone
    for logits in found_in(written, Logits):
        logits._real_memory(call.name)
        if call.name == "detach_":
            logits._note_real_detach()
        elif call.name != "requires_grad_":
            logits._memory.note_write()
    args, kwargs = replace((call.args, call.kwargs), Logits, lambda x: x._real(call.name))
    if torch.compiler.is_compiling():
        return call.function(*args, **kwargs)
    is_alone = call.name in names.REBINDING or call.name == "requires_grad_"
    if is_alone and isinstance(call.args[0], Logits):
        return _on_alias(call, args, kwargs)
    result = call.function(*args, **kwargs)
    for logits in everyone:
        known = logits._known_real
        if logits._memory.real is None and known is not None and known[2] != version(known[1]):
            logits._write(_as_value(known[1], logits))
    if not (args and result is args[0] and isinstance(first := call.args[0], Logits)):
        return result
    may_be_marked_dirty = is_in_place and first._is_tracked and is_inside_autograd_function()
    return first if first._memory.real is None or may_be_marked_dirty else result


def _on_alias(call: Call, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs the call on a new alias of the real tensor, so that older views do not change."""
    logits, real = call.args[0], args[0]
    if not real.requires_grad:
        real = real.detach()
    elif call.name == "requires_grad_":
        return call.function(*args, **kwargs)
    elif not real.is_leaf:
        real = gradient.rejoin(real, real.detach())
    result = call.function(real, *args[1:], **kwargs)
    logits._move_to(real)
    return result


def _from_metadata(call: Call) -> Any:
    """A constant in the shape of lazy logits is lazy too, unless a custom kernel may fill it."""
    logits = call.args[0] if call.args else None
    if call.name in ("new_tensor", "new_full", "full_like"):  # Their other arguments are values.
        others, kwargs = replace((call.args[1:], call.kwargs), Logits, lambda x: _read(x, call))
        call = call._replace(args=(logits, *others), kwargs=kwargs)
    if call.name in RULES and isinstance(logits, Logits) and not torch.compiler.is_compiling():
        may_be_lazy = not (is_in_backward() or is_inside_autograd_function() or logits._is_small)
        value = logits._value(may_fold=False) if may_be_lazy else None
        if value is not None and not value.has_few_classes:
            result = by_rule(call._replace(args=(value, *call.args[1:])))
            if result is not None:
                return lazy(result, logits if call.name in names.KEEPING_STRIDES else None)
    args, kwargs = replace((call.args, call.kwargs), Logits, _stand_in)
    return call.function(*args, **kwargs)


def _read(logits: Logits, call: Call) -> Tensor:
    logits._prepare()
    return logits._real(call.name).detach()


def _with_operands(call: Call) -> Call:
    args, kwargs = replace((call.args, call.kwargs), Logits, lambda x: x._operand(call.name))
    return Call(call.name, call.function, args, kwargs)


def _as_value(real: Tensor, logits: Logits) -> Value:
    """`real` has the shape of `logits`."""
    place = logits._place()
    assert place is not None
    like = logits._rows(place, tracks=False)
    return lifted(real[..., None] if place.axis is None else real, like)


def _stand_in(logits: Logits) -> Tensor:
    """A tensor with the same shape, dtype and device, and one entry of memory."""
    return torch.empty((), dtype=logits.dtype, device=logits.device).expand(logits.shape)


def _copy(target: Tensor, source: Any) -> Tensor:
    target[...] = source
    return target


_METHODS: dict[str, Callable] = {}


def _add_method(name: str) -> None:
    is_operator = name.startswith("__") and name in vars(operator)

    def function(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if is_operator:  # `tensor` may be a number.
            return getattr(operator, name)(tensor, *args)
        return getattr(tensor, name)(*args, **kwargs)

    @never_compiled_alone
    def method(self: Logits, *args: Any, **kwargs: Any) -> Any:
        # Compiled code can return logits that hold a function from a table, but not a closure.
        return apply(name, _METHODS[name], (self, *args), kwargs)

    _METHODS[name] = function
    setattr(Logits, name, method)


def _add_property(name: str) -> None:
    def read(tensor: Tensor) -> Any:
        return getattr(tensor, name)

    def write(tensor: Tensor, value: Any) -> None:
        setattr(tensor, name, value)

    @never_compiled_alone
    def getter(self: Logits) -> Any:
        if name != "requires_grad":
            return apply(name, read, (self,), {})
        self._prepare()
        return self._is_tracked if self._memory.real is None else self._real(None).requires_grad

    def setter(self: Logits, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            apply(
                name if name in names.GRAPH else f"assigning to {name}_", write, (self, value), {}
            )

    setattr(Logits, name, property(getter, setter))


@never_compiled_alone
def _torch_function(
    cls: type, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
) -> Any:
    return apply(name_of(function), function, args, kwargs or {})


# The compiler traces only methods that are written in Python, so each of a tensor's gets one here.
for _name in (*[x for x in dir(Tensor) if not x.startswith("_")], *names.SPECIAL_METHODS):
    if _name not in vars(Logits) and hasattr(Tensor, _name):
        (_add_method if callable(getattr(Tensor, _name)) else _add_property)(_name)
Logits.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
