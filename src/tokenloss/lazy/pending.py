"""The gradient of lazy logits, before it is computed.

DDP, FSDP and DeepSpeed hook into the graph at the logits, so backward has to pass through them. The
real gradient would be as large as the logits. A `Pending` tensor travels in its place, and lists
what each reader found.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss import torch_compat
from tokenloss.engine.spec import Gradients
from tokenloss.lazy.nodes import Port
from tokenloss.lazy.shared import Read
from tokenloss.lazy.strips import Job

aten = torch.ops.aten
COPIES = (aten.alias, aten.clone, aten.detach, aten.view, aten._to_copy)
"""The operators with which autograd passes a tensor on. A view counts if it keeps the shape."""

Work = Read | Job


class OwnPass(NamedTuple):
    """What losses found that made a pass of their own."""

    gradients: Gradients
    jobs: tuple[Callable[[], Job] | None, ...]  # for each loss, a job that would give the same


class Parts(NamedTuple):
    """The parts of a gradient, which add up to the whole."""

    work: Any = None  # a list of (port, work) or, so that adding is quick, a pair of such trees
    own: dict[Port, OwnPass] = {}  # noqa: RUF012
    real: Tensor | None = None  # until it reaches the logits that it belongs to
    imbalance: dict[Port, int] = {}  # noqa: RUF012 (see `_Fork` in gradient.py)

    def plus(self, other: "Parts") -> "Parts":
        own = self.own | other.own
        for port in self.own.keys() & other.own.keys():
            first, second = self.own[port], other.own[port]
            own[port] = OwnPass(added(first.gradients, second.gradients), first.jobs + second.jobs)
        imbalance = self.imbalance | other.imbalance
        for port in self.imbalance.keys() & other.imbalance.keys():
            imbalance[port] = self.imbalance[port] + other.imbalance[port]
        return Parts((self.work, other.work), own, added((self.real,), (other.real,))[0], imbalance)

    def items(self) -> Iterator[tuple[Port, Work]]:
        waiting = [self.work]
        while waiting:
            if isinstance(tree := waiting.pop(), list):
                yield from tree
            elif tree is not None:
                waiting += reversed(tree)


class Spec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(like: Any) -> "Spec":
        return Spec(like.shape, like.dtype, like.device)


class Pending(Tensor):
    """A gradient of lazy logits that has not been computed. It can only be copied and added."""

    parts: Parts
    __torch_function__ = torch_compat.no_torch_function

    @staticmethod
    def make(spec: Spec, parts: Parts = Parts()) -> "Pending":  # noqa: B008
        pending = torch_compat.without_memory(Pending, *spec)
        pending.parts = parts
        return pending

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Pending(the gradient of lazy logits, shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, packet, kwargs = args[0], operator.overloadpacket, kwargs or {}
        is_sum = packet is aten.add or (packet is aten.add_ and type(first) is Pending)
        if is_sum and not kwargs and _are_alike(*args):
            with torch_compat.autograd_in_operator():  # A second derivative passes through the sum.
                parts = parts_of(first).plus(parts_of(args[1]))
            if packet is aten.add:
                return Pending.make(Spec.of(first), parts)
            first.parts = parts
            return first
        adds_nothing = packet is aten.add and isinstance(args[1], int) and args[1] == 0
        if is_copy(operator, args) or adds_nothing:  # Python's `sum` starts with 0.
            dtype, device = kwargs.get("dtype", first.dtype), kwargs.get("device", first.device)
            return Pending.make(Spec(first.shape, dtype, device), first.parts)
        # Anomaly detection calls these two in turn. It will check the operands' gradients too.
        if packet is aten.isnan:
            return Pending.make(Spec(first.shape, torch.bool, first.device))
        if packet is aten._is_any_true:
            return torch.zeros((), dtype=torch.bool, device=first.device)
        raise unavailable(packet.__name__)


def unavailable(use: str) -> RuntimeError:
    return RuntimeError(
        f"The gradient of these lazy logits is never computed, but {use} needs it. To read or "
        "change it, use logits.materialize() in place of the logits."
    )


def is_copy(operator: Any, args: Sequence[Any]) -> bool:
    packet = operator.overloadpacket
    return packet in COPIES and (packet is not aten.view or args[1] == list(args[0].shape))


def parts_of(gradient: Tensor) -> Parts:
    return gradient.parts if isinstance(gradient, Pending) else Parts(real=gradient)


def _are_alike(first: Any, second: Any) -> bool:
    return isinstance(second, Tensor) and first.shape == second.shape


def added(first: Gradients, second: Gradients) -> Gradients:
    pairs = zip(first, second, strict=True)
    return tuple([y if x is None else x if y is None else x + y for x, y in pairs])
