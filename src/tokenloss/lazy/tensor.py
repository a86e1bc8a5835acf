"""Lazy logits as a subclass of `Tensor`, for code that looks for tensors in a model's output.

DDP, FSDP, DeepSpeed and Accelerate all do. This class adds only what being a tensor requires: a
place in the autograd graph, and an answer for operations that autograd runs by itself.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tokenloss import torch_compat
from tokenloss.lazy import dispatch, gradient  # noqa: F401 (dispatch adds the methods)
from tokenloss.lazy.gradient import Links, Pending, Spec
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.memory import Layout, Memory
from tokenloss.lazy.nodes import Formula, Port, with_ports
from tokenloss.lazy.positions import run
from tokenloss.lazy.real_gradient import RealGradient, job_maker
from tokenloss.lazy.root import Root
from tokenloss.lazy.rules import Call
from tokenloss.lazy.stored import note_view
from tokenloss.lazy.tracing import prepare_compiler
from tokenloss.lazy.trees import found_in, replace
from tokenloss.lazy.values import Value

_NO_MEMORY = (
    "Lazy logits have no memory to read. If you assigned them to a tensor's .data, or passed them "
    "to C++, use logits.materialize() there."
)


class LogitsTensor(Logits, Tensor):  # type: ignore[misc, override]
    """`Logits` that are also a tensor, with no memory. The tensor is its own link."""

    @staticmethod
    def __new__(cls, memory: Memory, layout: Layout, is_detached: bool = False) -> "LogitsTensor":
        value = memory.value
        logits = torch_compat.without_memory(cls, layout.shape, value.dtype, value.device)
        torch_compat.refuse_reading(logits, _NO_MEMORY)
        return logits

    def __init__(self, memory: Memory, layout: Any = None, is_detached: bool = False) -> None:
        if layout is None:  # `Tensor(logits)` makes an alias, and Python then initialises it again.
            return
        Logits.__init__(self, memory, layout, is_detached)
        self._start_history()

    def _start_history(self) -> None:
        self._ports: tuple[Port, ...] = ()
        self._edits = self._memory.edits  # how many of them its own history includes
        self._stand_in: Logits | None = None  # which has the history that this tensor cannot take
        self._retained: Tensor | None = None
        self._known_state = False, 0
        self._last_bypass = self._root.last_bypass  # Only a later one can have gone round it.
        if torch_compat.is_inside_autograd_function():
            self._intercept()
        note_view(self)

    @staticmethod
    def _leave_graph(outputs: tuple["LogitsTensor", ...]) -> None:
        """A graph has made these. So far they have only the attributes of `Logits`."""
        for root in {root for x in outputs if x._is_tracked for root in x._roots}:
            root.note_bypass()
        bases: dict[Memory, LogitsTensor] = {}
        for logits in sorted(outputs, key=lambda x: x._layout != x._memory.layout):
            memory = logits._memory
            torch_compat.swap_contents(
                logits, LogitsTensor.__new__(LogitsTensor, memory, logits._layout)
            )
            if memory.real is not None and _is_rewritten(memory):  # Older views lack that history.
                memory.real_history = torch_compat.history(memory.real)
                memory.edits += 1
            memory.is_from_function |= torch_compat.is_inside_autograd_function()
            logits._start_history()
            if memory.real is not None:
                gradient.rejoin(logits._real(None), logits)
                logits._known_state = logits._state()
            elif logits._is_tracked:
                with torch_compat.recording():
                    logits._follow(bases.get(memory, logits)._links())
                if logits._layout == memory.layout:
                    bases.setdefault(memory, logits)

    def _intercept(self) -> None:
        """Compiled code would miss a hook or a custom Function, so it must leave these alone."""
        for root in self._roots:
            root.is_intercepted = True

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only from C++, as when a custom Function returns its input."""
        kwargs = kwargs or {}
        if torch_compat.mutates(operator):
            raise RuntimeError(
                f"{operator} changes a tensor in place, from outside Python, and was given lazy "
                "logits. Pass it logits.materialize()."
            )
        for logits in found_in((args, kwargs), LogitsTensor):
            logits._prepare()
            logits._expect_real_gradient()
        with torch.no_grad(), torch_compat.autograd_in_operator():
            if gradient.is_copy(operator, args) and args[0]._memory.real is None:
                copy = args[0]._view(args[0]._layout, detaches=True)
                if operator.overloadpacket in (gradient.aten.clone, gradient.aten._to_copy):
                    copy = copy.to(
                        **{x: kwargs[x] for x in ("dtype", "device") if x in kwargs}, copy=True
                    )
                return copy
            use = str(operator)
            args, kwargs = replace((args, kwargs), Logits, lambda x: x._real_memory(use).detach())
        return operator(*args, **kwargs)

    @torch_compat.never_compiled_alone
    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """A `Parameter` would be this very object, with no memory for an optimiser to change."""
        caller = None if torch.compiler.is_compiling() else sys._getframe(1).f_code
        if caller is Parameter.__new__.__code__:
            raise TypeError(
                "nn.Parameter needs real memory, but lazy logits have none. Pass it "
                "logits.materialize()."
            )
        return Logits.requires_grad_(self, requires_grad)  # type: ignore[attr-defined]

    def _prepare(self) -> None:
        if torch.compiler.is_compiling():
            prepare_compiler()
            is_intercepted = any([root.is_intercepted for root in self._roots])
            if (is_intercepted and torch.is_grad_enabled()) or (
                self._root.is_output and torch_compat.may_break_graph()
            ):
                _break_graph()
            return
        if torch_compat.has_saved_tensor_hooks() and torch_compat.checkpoint_depth():
            self._memory.is_replayed = True
        if self._state() != self._known_state:
            self._adopt_history()
        if torch_compat.is_inside_autograd_function():
            self._expect_real_gradient()

    def _links(self) -> Links:
        if self._stand_in is not None:
            return self._stand_in._links()
        if self._ports and self._edits == self._memory.edits:
            return dict.fromkeys(self._ports, self)
        return super()._links()

    def _follow(self, links: Links) -> None:
        if self._stand_in is not None:
            return self._stand_in._follow(links)
        self._ports, self._edits = tuple(links), self._memory.edits
        with torch_compat.without_torch_function():
            gradient.follow(links, self, replaces=self._known_state[0])
        self._known_state = self._state()
        return None

    def _become(self, view: Logits) -> Logits:
        self._stand_in = view
        return super()._become(view)

    def _own(self, attribute: str) -> Any:
        """As PyTorch has it for this very tensor."""
        with torch_compat.without_torch_function():
            return getattr(Tensor, attribute).__get__(self)

    def _state(self) -> tuple[bool, int]:
        with torch_compat.without_torch_function():
            return Tensor.requires_grad.__get__(self), torch_compat.version(self)  # type: ignore[attr-defined]

    def _expect_real_gradient(self) -> None:
        """C++ or a custom Function uses this tensor, and its backward will not give a `Pending`."""
        memory = self._memory
        self._intercept()
        if not self._known_state[0]:
            if self._is_tracked and not torch_compat.is_inside_autograd_function():
                raise _changed_in_place()
            return
        if self._stand_in is not None or self._edits != memory.edits or _is_rewritten(memory):
            raise _changed_in_place()
        node = self._own("grad_fn")
        if hasattr(node, "routes") or hasattr(node, "root"):
            node.job_for = job_maker(self)

    def _adopt_history(self) -> None:
        """A custom Function has returned this tensor, so gradients must now pass through it."""
        memory, was_tracked = self._memory, self._known_state[0]
        self._known_state = self._state()
        if not self._known_state[0] or (was_tracked and memory.real is None):
            return
        self._intercept()
        value = None
        if not (memory.is_from_function or self._edits != memory.edits or self._has_few_classes()):
            with torch.no_grad():
                value = self._value(may_fold=False)
        layout = Layout.contiguous(self._layout.shape)
        if value is None or not value.node.has_port:
            # The Function's backward expects the whole gradient of what its forward computed.
            real = self._real("an autograd.Function").contiguous()
            memory = Memory(memory.value._replace(is_tracked=True, links={}))
            memory.layout, memory.real = layout, gradient.rejoin(self, real.detach())
            memory.real_history = torch_compat.history(memory.real)
            Logits.__init__(self, memory, layout)
            self._edits = 0
            return
        ports: dict[Port, Port] = {}
        node = with_ports(value.node, lambda port: ports.setdefault(port, Port(port)))
        Logits.__init__(self, Memory(value._replace(node=node, is_tracked=True, links={})), layout)
        self._ports, self._edits = tuple(ports.values()), 0
        self._hook(lambda _: None)  # The Function's backward may want to read the gradient.

    def _hook(self, hook: Callable[[Tensor], Any]) -> Any:
        """`hook` gets a gradient that is computed if it is used."""
        real, accumulates = RealGradient.of(self), self._root.options.accumulate

        @torch_compat.never_compiled_alone
        def wrapped(given: Tensor | None) -> Tensor | None:
            if isinstance(given, Pending) and real is not None:
                given.compute = real.compute
            result = hook(given)  # type: ignore[arg-type]
            if result is None or result is given:
                return None
            if accumulates:  # Part of the gradient is in the weight's `.grad` by now.
                raise RuntimeError(
                    "accumulate=True cannot be used with a hook that replaces the gradient of lazy "
                    "logits. Leave out accumulate, or put the hook on logits.materialize()."
                )
            if isinstance(result, Pending) or not isinstance(given, Pending) or is_leaf:
                return result
            if real is None:
                raise gradient.unavailable("a hook")
            return Pending.make(Spec.of(given), real.replaced(given.parts, result))

        self._intercept()
        is_leaf = self._own("is_leaf")
        with torch_compat.without_torch_function():
            return Tensor.register_hook(self, wrapped)

    @staticmethod
    def _about_graph(call: Call) -> Any:
        if torch.compiler.is_compiling():
            _break_graph()
        name, function = call.name, call.function
        if function is torch.autograd.grad:
            return _gradients(*call.args, **call.kwargs)
        if name == "backward":
            return _backward(function, call.args, call.kwargs)
        retained = getattr(call.args[0], "_retained", None)
        if name == "grad" and retained is not None and len(call.args) == 1:
            return retained
        args, kwargs = call.args, call.kwargs
        if torch_compat.has_torch_function():  # Otherwise PyTorch asks about this very tensor.
            sees_gradient = name in ("register_hook", "retain_grad")
            args, kwargs = replace(
                (args, kwargs), Logits, _observed if sees_gradient else _in_graph
            )
        first = args[0]
        if not isinstance(first, LogitsTensor):
            return function(*args, **kwargs)
        if name in ("register_hook", "retain_grad"):
            if not first._is_tracked:
                raise RuntimeError(f"{name} needs a tensor that requires a gradient.")
            return first._hook(args[1] if name == "register_hook" else _retainer(first))
        with torch_compat.without_torch_function():
            own = getattr(Tensor, name)
            if callable(own):
                return own(*args, **kwargs)
            return own.__get__(first) if len(args) == 1 else own.__set__(*args)


Logits._eager_class = LogitsTensor


def of_root(root: Root) -> Logits:
    """The lazy logits of a head's call."""
    source, is_tracked = root.source, root.port is not None
    node = Formula(root, run(root.tokens), root.port, root.transform)
    tokens = tuple(source.inputs.shape[:-1])
    memory = Memory(Value(node, tokens, -1, source.dtype, root.device, root, is_tracked, {}))
    if torch.compiler.is_compiling():
        prepare_compiler()
        return Logits(memory, memory.layout)
    memory.is_from_function = torch_compat.is_inside_autograd_function()
    logits = LogitsTensor(memory, memory.layout)
    if root.port is not None:
        gradient.root_link(root, logits)
        logits._ports, logits._known_state = (root.port,), (True, 0)
    return logits


def as_tensor(logits: Logits) -> Tensor:
    """The same logits as a tensor: a lazy one if they are still lazy, and otherwise real."""
    return logits if logits._memory.real is None else logits._real(None)  # type: ignore[return-value]


def _in_graph(logits: Logits) -> Tensor:
    """The tensor that has the present history of these logits."""
    logits._prepare()
    if logits._memory.real is None:
        if logits._stand_in is not None:
            return _in_graph(logits._stand_in)
        if logits._is_tracked and logits._edits != logits._memory.edits:
            with torch_compat.recording():
                logits._follow(logits._links())
    return as_tensor(logits)


def _observed(logits: Logits) -> Tensor:
    """The tensor through which all the gradient of these logits passes."""
    logits._prepare()
    memory, root = logits._memory, logits._root
    if logits._last_bypass is not root.last_bypass:
        raise RuntimeError(
            "Compiled code has used these lazy logits, and its gradient goes straight to the head. "
            "To see the gradient of the logits, give that code logits.materialize()."
        )
    # Earlier readers went through the lazy tensor, and so does the real one.
    is_both = memory.real is not None and not _is_rewritten(memory) and root.readers > 1
    is_current = logits._ports and logits._edits == memory.edits
    if is_both and is_current and logits._layout == memory.layout:
        return logits  # type: ignore[return-value]
    return _in_graph(logits)


def _is_rewritten(memory: Memory) -> bool:
    """Whether autograd has recorded a change in place to the real tensor."""
    return memory.real is not None and torch_compat.history(memory.real) is not memory.real_history


def _backward(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """`backward`, for outputs that may be lazy. A real gradient for them becomes a job."""
    args, kwargs = replace((args, kwargs), Logits, _as_output)
    with torch_compat.without_torch_function():
        return (function if function is torch.autograd.backward else Tensor.backward)(
            *args, **kwargs
        )


def _as_output(logits: Logits) -> Tensor:
    if logits._has_few_classes() or logits._place() is None:
        return logits._real("backward")
    tensor = _in_graph(logits)
    if isinstance(tensor, LogitsTensor):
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
                raise gradient.unavailable("torch.autograd.grad")
            result = real.compute(result.parts)
        results.append(result)
    return tuple(results)


def _retainer(logits: LogitsTensor) -> Callable[[Tensor], None]:
    owner = weakref.ref(logits)

    def retain(given: Tensor) -> None:
        if (logits := owner()) is not None and given is not None:
            logits._retained = (
                given * 1 if logits._retained is None else logits._retained + given * 1
            )

    return retain


def _changed_in_place() -> RuntimeError:
    return RuntimeError(
        "These lazy logits were changed in place through another view, and an autograd.Function or "
        "TorchScript would miss that in its gradient. Pass it logits.clone()."
    )


@torch_compat.breaks_graph
def _break_graph() -> None:
    pass
