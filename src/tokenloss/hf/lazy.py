"""What a model holds in place of its logits, and what it may do to them without computing them."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.backends.protocol import traceable
from tokenloss.hf.heads import HeadCall


@traceable
class View(NamedTuple):
    """`scale * z` or `scale * tanh(inner * z)`, for some of the head's tokens and classes.

    `positions` has the shape of the token axes, and holds each token's place in the head's input.
    """

    positions: Tensor
    classes: int
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    inner: float | None = None

    def options(self) -> dict[str, Any]:
        """The same, in the words of `linear`."""
        if self.inner is None:
            return {"scale": self.scale, "vocab_size": self.classes}
        return {"scale": self.inner * self.scale, "softcap": self.scale, "vocab_size": self.classes}


class Tape:
    """Everything that was done to the output of one call of the head, in order."""

    def __init__(self, call: HeadCall) -> None:
        self.call = call
        self.steps: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self.values: list[Tensor] = []

    @property
    def is_recording(self) -> bool:
        return not self.values and torch.is_grad_enabled() == self.call.grad_mode

    def replay(self, reason: str) -> list[Tensor]:
        """The real tensors. All are made at once, so that a later change in place is faithful."""
        if not self.values:
            self.values.append(self.call.logits(reason))
            with torch.set_grad_enabled(self.call.grad_mode):
                for source, step in self.steps:
                    self.values.append(step(self.values[source]))
        return self.values


class LazyLogits:
    """Acts as a tensor of logits until `F.cross_entropy` consumes it.

    It is no subclass of `Tensor`: torch.compile traces through a plain object, and no kernel can
    be handed one by mistake.
    """

    def __init__(self, tape: Tape, index: int, view: View) -> None:
        self._tape, self._index, self._view = tape, index, view

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._view.positions.shape, self._view.classes))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._view.dtype

    @property
    def device(self) -> torch.device:
        return self._view.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"The logits have no attribute {name!r}.")
        if name in _RULES:
            return lambda *args, **kwargs: self._apply(name, _method(name), args, kwargs)
        return getattr(self._real(name), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if args and isinstance(args[0], LazyLogits):
            if function is F.cross_entropy:
                loss = args[0]._cross_entropy(*args[1:], **kwargs)
                if loss is not None:
                    return loss
            return args[0]._apply(name, function, args[1:], kwargs)
        return _run_on_tensors(name, function, args, kwargs)

    def materialize(self) -> Tensor:
        """For this library's own losses, when the model calls one."""
        return self._real("a loss of its own")

    def _real(self, operation: str) -> Tensor:
        if self._tape.call.grad_mode and _inside_autograd_function():
            raise RuntimeError(
                "The model hands its logits to an autograd.Function, such as a custom loss kernel "
                "or a reentrant checkpoint, where they would get no gradient. Pass logits.clone() "
                "there, or use tokenloss.hf.disable()."
            )
        return self._tape.replay(f"the model uses {operation} on the logits")[self._index]

    def _apply(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        tape = self._tape
        rule = _RULES.get(name) if tape.is_recording else None
        view = None if rule is None else rule(self._view, *args, **kwargs)
        if view is None:
            return _run_on_tensors(name, function, (self, *args), kwargs)
        tape.steps.append((self._index, lambda logits: function(logits, *args, **kwargs)))
        return LazyLogits(tape, len(tape.steps), view)

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """`F.cross_entropy`, fused, or None if it cannot be."""
        view, tape = self._view, self._tape
        plain = self.ndim == 2 and size_average is None and reduce is None
        if not tape.is_recording or not plain or target.shape != view.positions.shape:
            return None
        tokens = tape.call.hidden.shape[:-1]
        sliced = target.numel() != math.prod(tokens)
        if sliced:  # The tokens that were cut off are ignored, so the head's input needs no copy.
            ignored = target.new_full((math.prod(tokens),), ignore_index)
            target = ignored.scatter(0, view.positions.to(target.device), target)
        loss = tape.call.cross_entropy(
            view.options(),
            target.reshape(tokens),
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        if loss is None:
            return None
        loss = loss.to(view.device)
        return loss.flatten()[view.positions.to(view.device)] if reduction == "none" else loss


def defer(call: HeadCall) -> LazyLogits:
    """The output of a call of the head that has not been made."""
    tokens, device = call.hidden.shape[:-1], call.hidden.device
    positions = torch.arange(math.prod(tokens), device=device).view(tokens)
    return LazyLogits(Tape(call), 0, View(positions, call.classes, call.dtype, device))


def settle(output: Any) -> Any:
    """A model's output with None for the logits that a fused loss consumed, and the rest real."""

    def final(logits: LazyLogits) -> Tensor | None:
        tape = logits._tape
        if tape.call.fused and not tape.values:
            return None
        return tape.replay("the model computes no cross-entropy from the logits")[logits._index]

    return _replace(output, final)


def _inside_autograd_function() -> bool:
    """Unlike `no_grad`, the forward of a Function switches off forward-mode gradients too."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch._C._is_fwd_grad_enabled()


def _run_on_tensors(name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
    args, kwargs = _replace((args, kwargs), lambda logits: logits._real(name))
    return function(*args, **kwargs)


def _replace(tree: Any, change: Callable[[LazyLogits], Any]) -> Any:
    """Nested containers with each `LazyLogits` changed. Those that hold none are not rebuilt."""
    if isinstance(tree, LazyLogits):
        return change(tree)
    if not _holds_logits(tree):
        return tree
    if isinstance(tree, dict):
        return type(tree)(**{key: _replace(value, change) for key, value in tree.items()})
    if dataclasses.is_dataclass(tree):
        return dataclasses.replace(tree, **_replace(vars(tree), change))  # type: ignore[type-var]
    items = [_replace(item, change) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _holds_logits(tree: Any) -> bool:
    if isinstance(tree, (dict, list, tuple)):
        return any(_holds_logits(x) for x in (tree.values() if isinstance(tree, dict) else tree))
    if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__"):
        return any(isinstance(x, LazyLogits) for x in vars(tree).values())
    return isinstance(tree, LazyLogits)


# A rule takes an operation's arguments and gives the view that results, or None if there is none.


def _multiply(view: View, factor: Any = None, **unknown: Any) -> View | None:
    if unknown or not isinstance(factor, (int, float)) or factor <= 0:
        return None
    return view._replace(scale=view.scale * factor)


def _divide(view: View, divisor: Any = None, **unknown: Any) -> View | None:
    if unknown or not isinstance(divisor, (int, float)) or divisor <= 0:
        return None
    return view._replace(scale=view.scale / divisor)


def _tanh(view: View, **unknown: Any) -> View | None:
    if unknown or view.inner is not None:
        return None
    return view._replace(scale=1.0, inner=view.scale)


def _to(view: View, *args: Any, **kwargs: Any) -> View | None:
    if _holds_logits((args, kwargs)):
        return None
    like = torch.empty(0, dtype=view.dtype, device=view.device).to(*args, **kwargs)
    return view._replace(dtype=like.dtype, device=like.device) if like.is_floating_point() else None


def _reshape(view: View, *shape: Any, **unknown: Any) -> View | None:
    if len(shape) == 1 and isinstance(shape[0], (list, tuple)):
        shape = tuple(shape[0])
    if unknown or not shape or isinstance(shape[0], torch.dtype):
        return None
    tokens, classes = shape[:-1], shape[-1]
    if classes == view.classes or (classes == -1 and math.prod(tokens) == view.positions.numel()):
        return view._replace(positions=view.positions.reshape(tokens))
    return None


def _flatten(view: View, start_dim: int = 0, end_dim: int = -1) -> View | None:
    axes = view.positions.dim() + 1
    if end_dim % axes == axes - 1:
        return None
    return view._replace(positions=view.positions.flatten(start_dim % axes, end_dim % axes))


def _index(view: View, index: Any) -> View | None:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is ... or isinstance(item, slice) or type(item) is int for item in items):
        return None
    axes, classes = view.positions.dim() + 1, view.classes
    if items and items[-1] is not ... and (len(items) == axes or any(x is ... for x in items)):
        last = items.pop()
        if not isinstance(last, slice) or last.start or last.step not in (None, 1):
            return None
        classes = len(range(classes)[last])
    return view._replace(positions=view.positions[tuple(items)], classes=classes)


_RULES: dict[str, Callable[..., View | None]] = {
    "__getitem__": _index,
    "__mul__": _multiply,
    "__rmul__": _multiply,
    "__truediv__": _divide,
    "contiguous": lambda view, **_: view,
    "div": _divide,
    "flatten": _flatten,
    "float": lambda view: view._replace(dtype=torch.float32),
    "mul": _multiply,
    "reshape": _reshape,
    "tanh": _tanh,
    "to": _to,
    "view": _reshape,
}


def _method(name: str) -> Callable:
    if name == "__getitem__":
        return operator.getitem
    return lambda logits, *args, **kwargs: getattr(logits, name)(*args, **kwargs)


def _operator(name: str) -> Callable:
    return lambda self, *args: self._apply(name, _method(name), args, {})


# Python looks for operators on the class, and never asks `__getattr__`.
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("matmul", "rmatmul", "neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge", "bool")
_CONTAINER = ("getitem", "setitem", "iter", "len")
for _name in (*(x + y for x in ("", "r", "i") for y in _BINARY), *_OTHERS, *_CONTAINER):
    setattr(LazyLogits, f"__{_name}__", _operator(f"__{_name}__"))
