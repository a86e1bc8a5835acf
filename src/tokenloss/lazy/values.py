"""What operations take and give: an expression, with the shape and dtype of a tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import traceable
from tokenloss.engine.device import is_capturing
from tokenloss.engine.spec import Options
from tokenloss.lazy import gradient
from tokenloss.lazy.nodes import Node, Operand, Step, detached, step, take
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.positions import Positions, broadcast, run
from tokenloss.lazy.root import Root, existing, private_root

_FEW_CLASSES, _COPIED_BYTES = 256, 2**20


@traceable
class Value(NamedTuple):
    """
    Attributes:
        tokens: the shape of the token axes. The node's rows are in their order.
        axis: where the classes are, counted from the end.
        dtype, device: those of the real tensor. Rows are computed in fp32 or fp64, beside `home`.
        home: the head whose options and warnings apply.
        is_tracked: whether a gradient flows to the node's ports. It goes through `links`.
        is_small: whether the real tensor is so small that computing it needs no warning.
    """

    node: Any
    tokens: tuple[int, ...]
    axis: int
    dtype: torch.dtype
    device: torch.device
    home: Root
    is_tracked: bool
    links: gradient.Links
    is_small: bool = False

    @property
    def classes(self) -> int:
        return self.node.classes

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.node.positions.count

    @property
    def ndim(self) -> int:
        return len(self.tokens) + 1

    @property
    def shape(self) -> torch.Size:
        return self.shape_with(self.classes)

    @property
    def rows(self) -> Any:
        """The node, to be used in another. It has ports only if a gradient should reach them."""
        return self.node if self.is_tracked else detached(self.node)

    @property
    def has_few_classes(self) -> bool:
        return self.are_few(self.classes)

    def are_few(self, classes: int) -> bool:
        """Whether a result with so many classes is simply computed."""
        return classes <= _FEW_CLASSES and 8 * classes <= self.home.source.vocab

    def shape_with(self, classes: int) -> torch.Size:
        before = self.ndim + self.axis
        return torch.Size((*self.tokens[:before], classes, *self.tokens[before:]))

    def is_class_axis(self, dim: Any) -> bool:
        if isinstance(dim, (tuple, list)) and len(dim) == 1:
            dim = dim[0]
        return type(dim) is int and dim in (self.axis, self.ndim + self.axis)

    def typed(self, dtype: torch.dtype) -> "Value":
        """For the result of a step. Only a floating one has a gradient."""
        if dtype.is_floating_point:
            return self._replace(dtype=dtype)
        return self._replace(node=detached(self.node), dtype=dtype, is_tracked=False, links={})

    def take(self, positions: Positions, tokens: Sequence[int]) -> "Value":
        node = take(self.node, positions, self.home.device)
        return self._replace(node=node, tokens=tuple(tokens))

    def numbered(self) -> Tensor:
        """Each token's row, in a tensor of this shape but for one class."""
        return torch.arange(self.count, device=self.home.device).view(self.shape_with(1))

    def shaped(self, rows: Tensor, keepdim: bool = True) -> Tensor:
        """`[count, K]` results in this shape, with K classes, and on this device."""
        rows = rows.to(self.device)
        if not keepdim:
            return rows.reshape(self.tokens)
        rows = rows.reshape(*self.tokens, rows.shape[-1])
        return rows if self.axis == -1 else rows.movedim(-1, self.axis)

    def probe(self) -> Tensor:
        """No rows, for an operation to show the dtype and the width of its result."""
        return torch.empty(0, self.classes, dtype=self.dtype, device=self.device)

    def then(self, function: Callable[..., Any], *args: Any, classes: int | None = None) -> "Value":
        """One more step, whose other arguments are constants or values of the same tokens."""
        nodes = [x.rows if isinstance(x, Value) else x for x in args]
        node = step(
            function, self.rows, *nodes, classes=self.classes if classes is None else classes
        )
        return combined([self, *[x for x in args if isinstance(x, Value)]], node)


def combined(values: Sequence[Value], node: Node) -> Value:
    """Like the first of `values`, but for `node`, which was made from the rows of them all."""
    links = gradient.merged([x.links for x in values])
    is_tracked = any([x.is_tracked for x in values])
    is_small = all([x.is_small for x in values])
    return values[0]._replace(node=node, is_tracked=is_tracked, links=links, is_small=is_small)


def lifted(tensor: Tensor, like: Value) -> Value:
    """A real tensor, broadcast to the tokens of `like`. Its class axis keeps its own size."""
    if not tensor.dim():
        return whole(tensor, like)
    tensor = tensor[(None,) * (like.ndim - tensor.dim())].movedim(like.axis, -1)
    if not tensor.requires_grad:  # What `expand` has repeated is held once.
        for axis, stride in enumerate(tensor.stride()[:-1]):
            tensor = tensor.narrow(axis, 0, 1) if stride == 0 and tensor.shape[axis] else tensor
    own = tuple(tensor.shape[:-1])
    if tensor.shape[-1] <= _FEW_CLASSES or math.prod(own) == 1 or tensor.nbytes <= _COPIED_BYTES:
        root = private_root(_copy(tensor))
    else:
        root = Root(existing(tensor), Options(), Observer())
    return _of_operand(Operand(root, broadcast(own, like.tokens), root.port), like)


def whole(tensor: Tensor, like: Value) -> Value:
    """A real tensor that every token uses all of, such as a scalar or a list of classes."""
    is_small = tensor.dim() < 2 or tensor.nbytes <= _COPIED_BYTES
    row = (_copy(tensor) if is_small else tensor.contiguous()).view(1, tensor.numel())
    root = private_root(row) if is_small else Root(existing(row), Options(), Observer())
    positions = Positions((like.count,), (0,), is_distinct=False)
    return _of_operand(Operand(root, positions, root.port, tuple(tensor.shape)), like)


def filled_like(like: Value, fill: Any) -> Value:
    """A number, a real tensor or another value, broadcast to the shape and dtype of `like`."""
    if isinstance(fill, Value):
        value = fill.take(broadcast(fill.tokens, like.tokens), like.tokens)
    else:
        fill = torch.as_tensor(fill, dtype=None if isinstance(fill, Tensor) else like.dtype)
        value = lifted(fill.reshape(fill.shape or (1,)), like)
    if value.classes != like.classes:
        value = value.then(Tensor.expand, -1, like.classes, classes=like.classes)
    return cast(value, like.dtype)._replace(device=like.device)


def cast(value: Value, dtype: torch.dtype) -> Value:
    """A cast between floating dtypes rounds nothing until the logits are real."""
    if dtype != value.dtype and not (dtype.is_floating_point and value.dtype.is_floating_point):
        value = value.then(Tensor.to, torch.float64 if dtype.is_floating_point else dtype)
    return value.typed(dtype)


def recorded(
    name: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], classes: int
) -> Value:
    """A step whose tensors are values of the same tokens. The first gives it its shape."""
    values = [x for x in (*args, *kwargs.values()) if isinstance(x, Value)]
    rows = tuple([x.rows if isinstance(x, Value) else x for x in args])
    named = {key: x.rows if isinstance(x, Value) else x for key, x in kwargs.items()}
    return combined(values, Step(name, function, rows, named, run(values[0].count), classes))


def is_finite(operand: Value, change: Callable[[Tensor], Tensor] | None = None) -> bool:
    """Whether a real operand is finite after `change`. Gives True if the host cannot read it."""
    tensor = operand.node.root.values.inputs
    if torch.compiler.is_compiling() or tensor.is_meta or is_capturing(tensor.device):
        return True
    return bool((tensor if change is None else change(tensor)).isfinite().all())


def _copy(tensor: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return tensor.clone(memory_format=torch.contiguous_format)
    with torch.inference_mode(False):  # Autograd may save it later.
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def _of_operand(node: Operand, like: Value) -> Value:
    is_tracked = node.port is not None
    links = (
        gradient.links_to_roots(node) if is_tracked and not torch.compiler.is_compiling() else {}
    )
    dtype = node.root.source.dtype
    return like._replace(node=node, dtype=dtype, is_tracked=is_tracked, links=links, is_small=True)
