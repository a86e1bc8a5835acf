"""Autograd's interface for lazy logits: hooks, `retain_grad`, `backward` and `torch.autograd.grad`.

Each of them sees all of a tensor's gradient, or gets an error.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss import torch_compat
from tokenloss.lazy import gradient
from tokenloss.lazy.functions import guard
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.pending import Pending, Spec, unavailable
from tokenloss.lazy.readable import Readable
from tokenloss.lazy.real_gradient import RealGradient
from tokenloss.lazy.rules import Call
from tokenloss.lazy.trees import replace

_BYPASSED = (
    "Compiled code has used these lazy logits, and its gradient goes straight to the head. To see "
    "the gradient of the logits, give that code logits.materialize()."
)


def about_graph(call: Call) -> Any:
    """Runs an operation that concerns the autograd graph, and not the values."""
    if torch.compiler.is_compiling():
        if call.name == "register_hook" and any([x.was_traced for x in call.args[0]._roots]):
            _refuse_while_tracing()
        torch_compat.break_graph()
    name, function = call.name, call.function
    if function is torch.autograd.grad:
        return _gradients(*call.args, **call.kwargs)
    if name == "backward":
        return _backward(function, call.args, call.kwargs)
    args, kwargs = call.args, call.kwargs
    retainer = getattr(args[0], "_retainer", None)
    if name == "retains_grad" and retainer is not None:
        return True
    if name == "grad" and retainer is not None:
        if len(args) == 1:
            return retainer.read(args[0])
        retainer.grad = args[1]
        return None
    is_leaf_grad = name == "grad" and _is_own_leaf(args[0])
    if is_leaf_grad and len(args) == 1:
        return _leaf_gradient(args[0])
    # PyTorch asks about this very tensor, not about the one that has its history.
    is_own = is_leaf_grad or not torch_compat.has_torch_function()
    # Autograd clears the hooks of a tensor that a custom Function has marked dirty.
    is_dirty = name == "_backward_hooks" and args[1:] == (None,)
    if is_dirty and torch_compat.has_torch_function():
        args[0]._adopt_write()
    elif not is_own:
        sees_gradient = name in ("register_hook", "retain_grad")
        args, kwargs = replace((args, kwargs), Logits, _observed if sees_gradient else _in_graph)
    first = args[0]
    if not isinstance(first, Logits):
        return function(*args, **kwargs)
    if name in ("register_hook", "retain_grad"):
        if not first._is_tracked:
            raise RuntimeError(f"{name} needs a tensor that requires a gradient.")
        handle = add_hook(first, args[1]) if name == "register_hook" else None
        if name == "retain_grad" or first._retainer is not None:
            first._retainer = _Retainer(first, first._retainer)  # type: ignore[attr-defined]
        return handle
    with torch_compat.without_torch_function():
        own = getattr(Tensor, name)
        if callable(own):
            return own(*args, **kwargs)
        return own.__get__(first) if len(args) == 1 else own.__set__(*args)


def add_hook(logits: Any, hook: Callable[[Tensor], Any] | None) -> Any:
    """Gives `hook` a gradient that is computed if it is used.

    With no hook, that gradient goes to the backward of the Function that returned `logits`.
    """
    known, accumulates = RealGradient.of(logits), logits._root.options.accumulate
    is_base, view_hooks = logits._is_base(), logits._memory.view_hooks

    @torch_compat.never_compiled_alone
    def wrapped(given: Tensor | None) -> Tensor | None:
        if given is None:  # After a write, the old node of a view runs with no gradient.
            return None
        real = known if is_base or id(hook) in view_hooks else None
        shown = Readable.of(given, real and real.compute) if type(given) is Pending else given
        if hook is None:
            return shown
        result = hook(shown)
        if result is None or result is shown:
            if not (isinstance(shown, Readable) and shown.was_written()):
                return None
            result = shown
        if accumulates:  # Part of the gradient is in the weight's `.grad` by now.
            raise RuntimeError(
                "accumulate=True cannot be used with a hook that replaces the gradient of lazy "
                "logits. Leave out accumulate, or put the hook on logits.materialize()."
            )
        result = result.computed() if isinstance(result, Readable) else result
        # If `given` was readable, it is on its way to a custom Function, which takes a real one.
        if isinstance(result, Pending) or type(given) is not Pending or is_leaf:
            return result
        if real is None:
            raise unavailable("a hook")
        return Pending.make(Spec.of(given), real.replaced(given.parts, result))

    logits._intercept()
    if not is_base:
        view_hooks.append(id(hook))
        with torch_compat.recording():
            logits._memory.hooked_links = gradient.relayed(logits._links(), Spec.of(logits))
    is_leaf = logits._own("is_leaf")
    with torch_compat.without_torch_function():
        return Tensor.register_hook(logits, wrapped)


def as_tensor(logits: Logits) -> Tensor:
    """The same logits as a tensor: a lazy one if they are still lazy, and otherwise real."""
    return logits if logits._memory.real is None else logits._real(None)  # type: ignore[return-value]


def _is_own_leaf(logits: Any) -> bool:
    """Reentrant checkpointing makes such leaves. They get a `.grad` even if they are real."""
    return isinstance(logits, Logits) and logits._own("is_leaf") and logits._own("requires_grad")


def _leaf_gradient(logits: Any) -> Tensor | None:
    """The `.grad` of a leaf. A Function reads it after an inner backward, as a checkpoint does."""
    found, node = logits._own("grad"), torch_compat.running_node()
    if type(found) is Pending and node is not None:
        real = RealGradient.of(logits)
        found = logits.grad = Readable.of(found, real and real.compute)
        guard(node, logits)
    return found


def _in_graph(logits: Logits) -> Tensor:
    """The tensor that has the present history of these logits."""
    logits._prepare()
    if logits._memory.real is None:
        if logits._stand_in is not None:
            return _in_graph(logits._stand_in)
        if logits._is_tracked:
            logits._links()
    return as_tensor(logits)


def _observed(logits: Logits) -> Tensor:
    """The tensor through which all the gradient of these logits passes."""
    logits._prepare()
    memory = logits._memory
    if any(root.last_bypass.count >= logits._made_at.count for root in logits._roots):
        raise RuntimeError(_BYPASSED)
    if memory.has_hidden_readers and logits._is_tracked and not memory.is_rewritten:
        raise unavailable("this code")
    if memory.real is None or not logits._is_tracked or memory.is_rewritten:
        return _in_graph(logits)
    # A view of all the memory shares its base's real tensor, and would see the base's gradient.
    is_all = logits._layout == memory.layout
    is_apart = logits._held_base is None if is_all else not logits._has_views
    if not memory.has_lazy_readers and is_apart:
        memory.edits += 1  # Makes a later Function raise, since it would skip the hook.
        return _in_graph(logits)
    if logits._is_base() and logits._is_current():  # The real tensor's gradient comes here too.
        return logits  # type: ignore[return-value]
    raise unavailable("this code")


def _backward(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """`backward`, for outputs that may be lazy. A real gradient for them becomes a job."""
    if kwargs.get("inputs") is not None:
        kwargs = kwargs | {"inputs": replace(kwargs["inputs"], Logits, _as_input)}
    others = {name: x for name, x in kwargs.items() if name != "inputs"}
    args, others = replace((args, others), Logits, _as_output)
    kwargs = kwargs | others
    with torch_compat.without_torch_function():
        return (function if function is torch.autograd.backward else Tensor.backward)(
            *args, **kwargs
        )


def _as_input(logits: Any) -> Tensor:
    """`backward(inputs=...)` retains the gradients of its inputs."""
    tensor: Any = _observed(logits)
    if isinstance(tensor, Logits) and tensor._is_tracked and not _is_own_leaf(tensor):
        tensor.retain_grad()
        logits._retainer = tensor._retainer
    return tensor


def _as_output(logits: Logits) -> Tensor:
    if logits._has_few_classes() or logits._place() is None:
        return logits._real("backward")
    tensor = _in_graph(logits)
    if isinstance(tensor, Logits):
        tensor._expect_real_gradient()
    return tensor


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple:
    """`torch.autograd.grad`. The gradient of a lazy input is computed in full."""

    outputs, wanted = replace(outputs, Logits, _as_output), replace(inputs, Logits, _observed)
    with torch_compat.without_torch_function():
        found = torch.autograd.grad(outputs, wanted, **options)
    results = []
    for logits, result in zip(wanted, found, strict=True):
        if isinstance(result, Pending):
            real = RealGradient.of(logits) if isinstance(logits, Logits) else None
            if real is None:
                raise unavailable("torch.autograd.grad")
            result = real.compute(result.parts)
        results.append(result)
    return tuple(results)


class _Retainer:
    """Does the work of `retain_grad`. It must run last, so each new hook renews it."""

    def __init__(self, logits: Any, earlier: "_Retainer | None") -> None:
        self.grad: Tensor | None = None if earlier is None else earlier.grad
        self.edits, owner = logits._memory.edits, weakref.ref(self)

        def retain(given: Tensor) -> None:
            if (alive := owner()) is not None:
                alive.grad = given * 1 if alive.grad is None else alive.grad + given * 1

        add_hook(logits, retain)

    def read(self, logits: Logits) -> Tensor | None:
        """After a write, PyTorch would retain the gradient of the new values."""
        if self.edits != logits._memory.edits or logits._memory.is_rewritten:
            raise unavailable("retain_grad before a write in place")
        return self.grad


@torch.compiler.assume_constant_result
def _refuse_while_tracing() -> None:
    """An ordinary `raise` would only make the compiler run the caller eagerly."""
    raise RuntimeError(_BYPASSED)
