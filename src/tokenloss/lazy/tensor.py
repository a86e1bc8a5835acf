"""Lazy logits as a subclass of `Tensor`, for code that looks for tensors in a model's output.

DDP, FSDP, DeepSpeed and Accelerate all do. This class adds only what being a tensor requires: a
place in the autograd graph, and an answer for operations that autograd runs by itself.
"""

import math
import sys
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tokenloss import torch_compat
from tokenloss.checks import is_in_backward
from tokenloss.lazy import dispatch, gradient, lifetime  # noqa: F401 (dispatch adds the methods)
from tokenloss.lazy.autograd import add_hook
from tokenloss.lazy.functions import guard, mark_input
from tokenloss.lazy.gradient import Links
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.memory import Claim, Layout, Memory
from tokenloss.lazy.nodes import Formula, Port, with_ports
from tokenloss.lazy.pending import aten, is_copy
from tokenloss.lazy.positions import run
from tokenloss.lazy.real_gradient import job_maker
from tokenloss.lazy.root import Root, clock
from tokenloss.lazy.stored import note_view
from tokenloss.lazy.tracing import Tripwire, prepare_compiler
from tokenloss.lazy.trees import found_in, replace
from tokenloss.lazy.values import Value

_NO_MEMORY = (
    "Lazy logits have no memory to read. If you assigned them to a tensor's .data, or passed them "
    "to C++, use logits.materialize() there."
)
_ORPHANED = (
    "These lazy logits are a view of others, on which detach_() was called. Whether they still "
    "have a gradient is then unclear. Use detach() in place of detach_()."
)
_MISSED_WRITE = (
    "An autograd.Function returned the lazy logits that it was given. Its input or its result was "
    "then changed in place, and the other cannot show that. Let the Function return a clone()."
)


class LogitsTensor(Logits, Tensor):  # type: ignore[misc, override]
    """`Logits` that are also a tensor, with no memory. The tensor is its own link."""

    __tensor_flatten__ = Tripwire()  # The compiler looks this up on each tensor subclass.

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
        self._retainer: Any = None
        self._mark: object = None  # If a Function returned it, the mark of that Function's input.
        self._known_state = False, 0
        self._made_at = clock.now = SimpleNamespace(count=clock.now.count + 1)
        self._join_memory()
        if torch_compat.is_inside_autograd_function():
            self._intercept()
        note_view(self)
        if lifetime.postponed:
            lifetime.catch_up()

    def _join_memory(self) -> None:
        """The first tensor to show all of a memory is its base. Its views keep it alive."""
        memory, base, claim = self._memory, None, None
        if self._is_detached:
            memory.drop_history_with_claim()
        else:
            if memory.claim is None:
                memory.claim = weakref.ref(claim := Claim())
            claim = memory.claim()
            assert claim is not None
            base = memory.base and memory.base()
            if base is None and math.prod(self._layout.shape) == memory.size:
                memory.base = weakref.ref(self)
        self._held_base, self._claim = base, claim

    @staticmethod
    def _leave_graph(outputs: tuple["LogitsTensor", ...]) -> None:
        """Gives each output of a compiled graph its shape and its autograd history."""
        for root in {root for x in outputs if x._is_tracked for root in x._roots}:
            root.note_bypass()
        for logits in sorted(outputs, key=lambda x: x._layout != x._memory.layout):
            memory = logits._memory
            shaped = LogitsTensor.__new__(LogitsTensor, memory, logits._layout)
            torch_compat.swap_contents(logits, shaped)
            if memory.real is not None and memory.is_rewritten:  # Older views lack that history.
                memory.real_history = torch_compat.history(memory.real)
                memory.edits += 1
            memory.is_from_function |= torch_compat.is_inside_autograd_function()
            logits._start_history()
            if memory.real is not None:
                gradient.rejoin(logits._real(None), logits)
                logits._known_state = logits._state()
            elif logits._is_tracked:
                logits._links()
        for logits in outputs:
            if logits._memory.claim is None:  # Only detached views of it have left the graph.
                logits._memory.drop_history()
            if not logits._is_tracked:
                for root in logits._roots:
                    root.drop_unused_history()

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
            if is_copy(operator, args) and args[0]._memory.real is None:
                copy = args[0]._view(args[0]._layout, detaches=True)
                if operator.overloadpacket in (aten.clone, aten._to_copy):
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
        is_orphan = self._memory.is_base_detached and not self._is_detached
        is_orphan = is_orphan and not self._acts_as_base()
        if is_orphan and torch.is_grad_enabled() and not is_in_backward():
            raise RuntimeError(_ORPHANED)
        if torch.compiler.is_compiling():
            is_intercepted = any([root.is_intercepted for root in self._roots])
            if is_intercepted or (self._root.is_output and torch_compat.may_break_graph()):
                torch_compat.break_graph()
            return
        if torch_compat.has_saved_tensor_hooks() and torch_compat.checkpoint_depth():
            self._memory.is_replayed = True
        if (writes := self._memory.shared_writes) and writes[0] != self._memory.seen_writes:
            raise RuntimeError(_MISSED_WRITE)
        if self._state() != self._known_state:
            self._adopt_history()
        if torch_compat.is_inside_autograd_function():
            self._expect_real_gradient()

    def _links(self) -> Links:
        """The way back to the heads. After a write, a view takes a new one from its base."""
        if self._stand_in is not None:
            return self._stand_in._links()
        if self._is_detached:
            return self._links_of_base()
        if not self._is_current():
            is_base = self._is_base()
            with torch_compat.recording():
                self._follow(super()._links_of_base() if is_base else self._links_of_base())
        return dict.fromkeys(self._ports, self)

    def _links_of_base(self) -> Links:
        base = self._memory.base and self._memory.base()
        if base is not None:
            return base._links()
        return self._links() if self._is_current() else super()._links_of_base()

    def _is_base(self) -> bool:
        return self._memory.base is not None and self._memory.base() is self

    def _acts_as_base(self) -> bool:
        return (self if self._stand_in is None else self._stand_in)._is_base()

    def _is_current(self) -> bool:
        """Whether its own history includes every write."""
        return bool(self._ports) and self._edits == self._memory.edits

    def _follow(self, links: Links) -> None:
        """Gives this tensor a new history, which goes through `links`."""
        if self._stand_in is not None:
            return self._stand_in._follow(links)
        self._ports, self._edits = tuple(links), self._memory.edits
        with torch_compat.without_torch_function():
            gradient.follow(links, self, replaces=self._known_state[0])
        self._known_state = self._state()
        return None

    def _become(self, view: Logits) -> Logits:
        if self._acts_as_base():  # `view` becomes the base.
            self._memory.base, self._memory.is_base_detached = None, view._is_detached
            view._join_memory()
        if view._is_detached and not self._is_detached and self._may_free_graph():
            with torch_compat.without_torch_function():
                Tensor.detach_(self)
            self._ports, self._known_state = (), self._state()
            self._held_base = self._claim = None
        self._stand_in = view
        return super()._become(view)

    def _move_to(self, real: Tensor) -> None:
        """From now on this tensor stands for `real`. Other views keep the old memory."""
        own = Memory(self._memory.value._replace(dtype=real.dtype, device=real.device))
        own.layout, own.has_hidden_readers = Layout.contiguous(real.shape), True
        own.set_real(real)
        own.edits = self._edits + 1  # Makes a later Function raise, since it would skip `real`.
        if self._is_detached or not real.requires_grad:
            own.value = own.value._replace(is_tracked=False, links={})
        Logits.__init__(self, own, own.layout)
        self._stand_in = None

    def _note_real_detach(self) -> None:
        """`detach_` will change the real tensor, from which older views take their gradient."""
        if self._real(None).requires_grad:
            if self._is_detached:
                raise RuntimeError(
                    "These lazy logits were detached, and then got a gradient from a write in "
                    "place. To detach them again, use detach() in place of detach_()."
                )
            self._memory.is_base_detached |= self._acts_as_base()

    def _may_free_graph(self) -> bool:
        """A zero-bubble pipeline calls `detach_` between two backwards, and still needs the graph.

        Before torch 2.13, the nodes that it holds do not keep that graph alive.
        """
        return torch_compat.NODES_OWN_GRAPH or not any([x.is_retained for x in self._roots])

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
            if self._is_tracked or (memory.real is not None and self._real(None).requires_grad):
                raise _changed_in_place()
            return
        if self._stand_in is not None or self._edits != memory.edits or memory.is_rewritten:
            raise _changed_in_place()
        node, memory.has_lazy_readers = self._own("grad_fn"), True
        mark_input(self)
        if hasattr(node, "routes") or hasattr(node, "root"):
            node.job_for = job_maker(self)

    def _adopt_write(self) -> None:
        """A custom Function has changed this tensor in place, and every view must follow."""
        memory, state = self._memory, self._state()
        if state == self._known_state or not state[0] or self._is_detached:
            return
        self._known_state, real = state, self._real_memory("an autograd.Function")
        with torch_compat.recording():
            real.copy_(gradient.rejoin(self, real.detach().clone()))
        memory.real_history, memory.has_lazy_readers = torch_compat.history(real), False
        self._edits = memory.edits = memory.edits + 1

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
            own = Memory(memory.value._replace(is_tracked=True, links={}))
            own.layout = layout
            own.set_real(gradient.rejoin(self, real.detach()))
            if memory.real is None or real.untyped_storage() is not memory.real.untyped_storage():
                own.pair_with(memory)
            Logits.__init__(self, own, layout)
            self._edits = 0
            return
        ports: dict[Port, Port] = {}
        mark = memory.marks.get(self._layout)
        node = with_ports(value.node, lambda port: ports.setdefault(port, Port(port)))
        Logits.__init__(self, Memory(value._replace(node=node, is_tracked=True, links={})), layout)
        self._memory.pair_with(memory)
        self._ports, self._edits = tuple(ports.values()), 0
        self._join_memory()
        self._mark = mark
        if not self._own("is_leaf"):
            add_hook(self, None)
            guard(self._own("grad_fn"), self)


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


def _changed_in_place() -> RuntimeError:
    return RuntimeError(
        "These lazy logits were changed in place or given a hook, and an autograd.Function or "
        "TorchScript would miss that in its gradient. Pass it logits.clone()."
    )
