"""How gradients travel from the readers of lazy logits to the head's operands.

DDP, FSDP and DeepSpeed hook into the graph at the logits, so backward has to pass through them. The
real gradient would be as large as the logits. A `Pending` tensor travels in its place, and lists
what each reader found. The root's node turns that list into the operands' gradients.

A link is a tensor without memory that stands for some logits in the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from tokenloss import torch_compat
from tokenloss.backends.protocol import LogitsSource, filled
from tokenloss.engine.accumulation import grad_to_add_into, leaf_node
from tokenloss.engine.plain import refuse_second_order
from tokenloss.engine.saved import Gradients
from tokenloss.engine.shared import Read
from tokenloss.lazy.root import Root
from tokenloss.lazy.staleness import Watch
from tokenloss.lazy.view import Transform, View

aten = torch.ops.aten
COPIES = (aten.alias, aten.clone, aten.detach, aten.view, aten._to_copy)
"""The operators with which autograd passes a tensor on. A view counts if it keeps the shape."""


class Parts(NamedTuple):
    """The parts of a gradient, which add up to the whole."""

    operands: Gradients = (None,) * 5  # from losses that made a pass of their own
    reads: tuple[tuple[Transform, Read], ...] = ()
    dense: tuple[tuple[View | None, Tensor], ...] = ()  # None until the view's own node is reached

    def plus(self, other: "Parts") -> "Parts":
        operands = _add(self.operands, other.operands)
        return Parts(operands, self.reads + other.reads, self.dense + other.dense)


class Spec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(like: Tensor | View) -> "Spec":
        return Spec(like.shape, like.dtype, like.device)


class Pending(Tensor):
    """A gradient of lazy logits that has not been computed."""

    parts: Parts
    __torch_function__ = torch_compat.no_torch_function

    @staticmethod
    def make(spec: Spec, parts: Parts) -> "Pending":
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
        if packet in (aten.add, aten.add_) and not kwargs and _are_alike(*args):
            parts = _parts(first).plus(_parts(args[1]))
            if packet is aten.add:
                return Pending.make(Spec.of(first), parts)
            if isinstance(first, Pending):
                first.parts = parts
                return first
        if is_copy(operator, args):
            dtype, device = kwargs.get("dtype", first.dtype), kwargs.get("device", first.device)
            return Pending.make(Spec(first.shape, dtype, device), first.parts)
        if packet is aten.isnan:  # for anomaly detection, which checks the operands' gradients too
            return torch.zeros((), dtype=torch.bool, device=first.device)
        raise RuntimeError(
            f"The gradient of lazy logits is never computed, but {packet.__name__} needs it. To "
            "read or change it in a hook or an autograd.Function, use logits.materialize() in "
            "place of the logits."
        )


def is_copy(operator: Any, args: Sequence[Any]) -> bool:
    packet = operator.overloadpacket
    return packet in COPIES and (packet is not aten.view or args[1] == list(args[0].shape))


def root_link(root: Root) -> Tensor:
    with torch_compat.recording():
        return _RootNode.apply(root, *root.source.leaves)


def follow(link: Tensor, view: View, result: Tensor | None = None) -> Tensor:
    """Gives `result`, or a new link, the history of `view`, which was made from `link`."""
    result = Pending.make(Spec.of(view), Parts()) if result is None else result
    return _ViewNode.apply(link, view, [result])


def operands(link: Tensor, root: Root) -> LogitsSource:
    """The root's operands, as tensors whose gradients go through `link`."""
    inputs, weight, bias, u, b = _OperandsNode.apply(link, root)
    return root.source._replace(inputs=inputs, weight=weight, bias=bias, u=u, b=b)


def attach(link: Tensor, values: Tensor, transform: Transform, read: Read) -> Tensor:
    """Gives the numbers of a read a history that goes through `link`."""
    return _ReadNode.apply(link, [values], transform, read)


def rejoin(link: Tensor, values: Tensor) -> Tensor:
    """Real values, whose whole gradient goes to `link`."""
    with torch_compat.recording():
        return _RejoinNode.apply(link, [values.detach()])


def observing(hook: Callable[[Tensor], Any]) -> Callable[[Tensor], None]:
    """A hook that may not replace the gradient, part of which is in the weight's `.grad` by now."""

    def checked(gradient: Tensor) -> None:
        if (result := hook(gradient)) is not None and result is not gradient:
            raise RuntimeError(
                "accumulate=True cannot be used with a hook that replaces the gradient of lazy "
                "logits. Leave out accumulate, or put the hook on logits.materialize()."
            )

    return checked


class _RootNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, root: Root, *_: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.root, ctx.view = root, View.of(root.source)
        ctx.leaf_node = leaf_node(root.source, root.options, root.needs_grad)
        return Pending.make(Spec.of(ctx.view), Parts())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        if gradient is None:
            return (None,) * 6
        root, parts = ctx.root, _parts(gradient, ctx.view)
        total = parts.operands
        if parts.reads or parts.dense:
            total = _add(total, _resolve(root, parts, ctx.leaf_node))
        if root is not None:
            root.release()
        if not torch_compat.backward_retains_graph():
            ctx.root = None  # A loss that is kept must not keep the hidden states.
        Watch.backward_passes += 1
        return None, *total


class _ViewNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, view: View, result: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.view = Spec.of(link), view
        return result[0]  # It comes in a list, so that autograd does not take it for an input.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        if gradient is None:
            return None, None, None
        return Pending.make(ctx.spec, _parts(gradient, ctx.view)), None, None


class _OperandsNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, root: Root) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.spec, leaves = Spec.of(link), root.source.detach().leaves
        pairs = zip(leaves, root.needs_grad, strict=True)
        ctx.mark_non_differentiable(*(x for x, needed in pairs if x is not None and not needed))
        return leaves

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        return Pending.make(ctx.spec, Parts(operands=gradients)), None


class _ReadNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, values: list[Tensor], transform: Transform, read: Read
    ) -> Any:
        ctx.spec, ctx.transform, ctx.read = Spec.of(link), transform, read
        return values[0].clone()  # Autograd would not let the caller change a view in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        reads = ((ctx.transform, ctx.read._replace(grad=gradient)),)
        return Pending.make(ctx.spec, Parts(reads=reads)), None, None, None


class _RejoinNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        return gradient, None


def _resolve(root: Root | None, parts: Parts, node: Node | None) -> Gradients:
    """The operands' gradients from the reads, with one backward for each transform."""
    if root is None:
        raise RuntimeError(
            "Trying to backward through lazy logits a second time. Pass retain_graph=True to the "
            "first backward."
        )
    refuse_second_order()
    root.watch.check("logits")
    total = Parts().operands
    into = grad_to_add_into(node) if parts.reads else None
    passes = {transform: root.shared_pass(transform) for transform, _ in parts.reads}
    # A pass that kept its logits goes first, and frees them.
    for transform, shared in sorted(passes.items(), key=lambda item: not item[1].keeps_logits):
        reads = [
            read for key, read in parts.reads if key == transform and filled(read.grad).numel()
        ]
        if reads:
            total = _add(total, shared.backward(root.needs_grad, reads, into))
        shared.release()
    for view, gradient in parts.dense:
        assert view is not None
        total = _add(total, _through_real_logits(root, view, gradient))
    inputs, weight, *others = root.needs_grad
    returned = inputs, weight and into is None, *others
    pairs = zip(total, root.source.leaves, returned, strict=True)
    return tuple(
        torch.zeros_like(filled(y)) if x is None and needed else x for x, y, needed in pairs
    )


def _through_real_logits(root: Root, view: View, gradient: Tensor) -> Gradients:
    """For a whole gradient, which a custom `autograd.Function` gave to lazy logits."""
    source = root.source.detach()
    pairs = zip(source.leaves, root.needs_grad, strict=True)
    wanted = [filled(leaf).requires_grad_() for leaf, needed in pairs if needed]
    with torch.enable_grad():
        real = view.materialize(source, root.temperature)
    found = iter(torch.autograd.grad(real, wanted, gradient))
    return tuple(next(found) if needed else None for needed in root.needs_grad)


def _parts(gradient: Tensor, view: View | None = None) -> Parts:
    """The parts of any gradient. Whole ones that belong to no view yet are given `view`."""
    parts = gradient.parts if isinstance(gradient, Pending) else Parts(dense=((None, gradient),))
    dense = tuple((view if owner is None else owner, x) for owner, x in parts.dense)
    return parts._replace(dense=dense)


def _are_alike(first: Any, second: Any) -> bool:
    return isinstance(second, Tensor) and first.shape == second.shape


def _add(first: Gradients, second: Gradients) -> Gradients:
    pairs = zip(first, second, strict=True)
    return tuple(y if x is None else x if y is None else x + y for x, y in pairs)
