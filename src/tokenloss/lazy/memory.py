"""The memory that lazy logits would have, and the views of it.

Lazy logits have the sizes, strides and offset of the real tensor. So they share memory just where
it would, and the strides tell which axis holds the classes.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import traceable
from tokenloss.lazy.folding import some_classes
from tokenloss.lazy.lifetime import when_freed
from tokenloss.lazy.nodes import Joined, Node, joined, pieces, step, take
from tokenloss.lazy.positions import Classes, Positions, contiguous_strides, grid, listed, run
from tokenloss.lazy.values import Value, combined
from tokenloss.torch_compat import history, surely

_MOST_CODEBOOKS = 64


@traceable
class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def contiguous(shape: tuple[int, ...]) -> "Layout":
        return Layout(tuple(shape), contiguous_strides(shape), 0)

    @property
    def is_ordered(self) -> bool:
        """Whether the axes lie in memory in their own order."""
        strides = [
            y for x, y in zip(self.shape, self.strides, strict=True) if not surely(x <= 1) and y > 0
        ]
        return all([strides[at] >= strides[at + 1] for at in range(len(strides) - 1)])

    def on_meta(self, size: int, dtype: torch.dtype) -> Tensor:
        """For a view operation to work on. Its offset is 1 more, so a copy shows an offset of 0."""
        memory = torch.empty(size + 1, dtype=dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset + 1)

    @staticmethod
    def of_meta(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tuple(tensor.stride()), _offset_of(tensor) - 1)


class Place(NamedTuple):
    """Where a view lies, if its memory is taken as rows of `width` classes."""

    positions: Positions
    tokens: tuple[int, ...]
    axis: int | None  # None if it has one class and no axis for it
    classes: Classes
    width: int
    codebooks: Classes | None = None  # where each starts, if a token's row is split into several


class Claim:
    """Keeps a memory's history. All its tensors hold the same one, unless they are detached."""

    is_watched = False


class Memory:
    """What one tensor and all its views show.

    Attributes:
        value: all of it. A write in place replaces this.
        edits: how many writes there have been.
        real: the real tensor, once something has needed it. It then stands for `value`.
        base: a weak reference to the tensor that the views were made from.
        claim: a weak reference to the `Claim` of the tensors that are not detached.
        shared_writes: a count of the writes to this memory and to those paired with it.
        seen_writes: that count when this memory was last up to date.
        hooked_links: the way back through the last view that got a hook, if that is not the base.
        view_hooks: the ids of the hooks on views. Emptied when the memory becomes real, because
            a view's gradient is then mixed with that of the other views.
        has_lazy_readers: whether a gradient may come that does not pass through `real`.
        has_hidden_readers: whether a write without gradients has followed a reader. Our history
            then starts anew, unlike that of real logits, so a new hook would miss that reader.
        marks: for each layout, which input of a custom Function has the same values. See
            `functions.py`.
        is_base_detached: whether `detach_` has been called on the base.
        is_from_function: whether a custom `autograd.Function` computed it.
        is_replayed: whether a checkpoint has used it. Its second run must find it lazy too.
    """

    def __init__(self, value: Value) -> None:
        self.value, self.edits = value, 0
        self.layout = Layout.contiguous(value.shape)
        self.size = math.prod(self.layout.shape)
        self.real: Tensor | None = None
        self.real_history: object = None
        self.base: Any = None
        self.claim: Any = None
        self.shared_writes: list[int] | None = None
        self.seen_writes = 0
        self.hooked_links: Any = None
        self.view_hooks: list[int] = []
        self.marks: dict[Layout, object] = {}
        self.has_lazy_readers = self.has_hidden_readers = False
        self.is_from_function = self.is_replayed = self.is_base_detached = False
        # Between two classes of a token lie the tokens of the axes behind the class axis.
        self._inner = self.layout.strides[value.axis]

    @property
    def is_rewritten(self) -> bool:
        """Whether autograd has recorded a change in place to the real tensor."""
        return self.real is not None and history(self.real) is not self.real_history

    def set_real(self, real: Tensor) -> None:
        """`is_rewritten` will compare with the history that `real` has now."""
        self.real, self.real_history = real, history(real)

    def drop_history_with_claim(self) -> None:
        """A detached view holds this memory, but must not hold the model's activations."""
        if (claim := self.claim and self.claim()) is not None and not claim.is_watched:
            claim.is_watched = True
            self.claim = when_freed(claim, self.drop_history)

    def drop_history(self) -> None:
        self.value = self.value._replace(is_tracked=False, links={})
        self.hooked_links = self.real_history = None
        self.real = None if self.real is None else self.real.detach()

    def note_write(self) -> None:
        self.marks = {}
        if self.shared_writes is not None:
            self.seen_writes = self.shared_writes[0] = self.seen_writes + 1

    def pair_with(self, other: "Memory") -> None:
        """For a custom Function's result and its input, which real logits keep in one memory."""
        self.shared_writes = other.shared_writes = other.shared_writes or [0]
        self.seen_writes = other.seen_writes

    def place(self, layout: Layout) -> Place | None:
        """None if the view mixes classes and tokens."""
        if layout is self.layout:
            value, everything = self.value, Classes(0, 1, self.value.classes)
            return Place(run(value.count), value.tokens, value.axis, everything, value.classes)
        inner, width = self._inner, self.value.classes
        axes = [at for at, size in enumerate(layout.shape) if not surely(size <= 1)]
        inside = [at for at in axes if inner <= layout.strides[at] < inner * width]
        axis = inside[0] if inside else None
        for at in inside[1:]:
            axis = at if layout.strides[at] < layout.strides[axis] else axis  # type: ignore[index]
        ragged = [
            layout.strides[x] for x in axes if x != axis and layout.strides[x] % (inner * width)
        ]
        if ragged and inner == 1 and not torch.compiler.is_compiling():
            if self.value.home.source.shard is not None or max(ragged) > width:
                return None
            return _place_among_codebooks(layout, axis, inside, math.gcd(*ragged), width)
        return _place(layout, axis, inner, width)

    def positions_left(self, outer: Layout, inner: Layout) -> int | None:
        """If `inner` keeps one token of each sequence of `outer`: how many tokens follow it."""
        pairs = zip(outer.shape, outer.strides, strict=True)
        axes = [x for x in pairs if x[1] >= self.value.classes]
        if self._inner != 1 or not axes:
            return None
        length, stride = axes[-1]
        if surely(length == 1):  # as in a step of generation
            is_last = self.value.tokens[-1:] == (1,) and len(inner.shape) < len(outer.shape)
            return 0 if is_last and not self.value.is_tracked else None
        reach = 0  # how far it runs within one sequence
        for size, each in zip(inner.shape, inner.strides, strict=True):
            reach += 0 if surely(each >= stride * length) else (size - 1) * each
        if not surely(reach < stride) or surely(math.prod(inner.shape) == 0):
            return None
        step = (inner.offset - outer.offset) % (axes[-2][1] if len(axes) > 1 else self.size + 1)
        return length - 1 - step // stride

    def rows_at(self, place: Place, like: Value, may_fold: bool = True) -> Value:
        """A view's tokens, with all their classes. `like` is `value`, with the view's way back."""
        if place.codebooks is not None:
            like = _by_codebook(like, place.codebooks, may_fold)
        value = like.take(place.positions, place.tokens)._replace(axis=place.axis or -1)
        if isinstance(value.node, Joined) and not torch.compiler.is_compiling():
            found = pieces(value.node, value.home.device)
            value = value._replace(node=found[0][0]) if len(found) == 1 else value
        return value

    def write(self, place: Place, old: Value, new: Value) -> Value:
        """This memory's next value. `old` is its present one, with the writer's way back."""
        device, rows, node = old.home.device, old.rows, new.rows
        start, stop, stride = place.classes.start, place.classes.stop, place.classes.step
        if new.classes != old.classes:
            before = take(rows, place.positions, device)
            node = step(
                torch.slice_scatter, before, node, 1, start, stop, stride, classes=old.classes
            )
        if not place.positions.covers(old.count):
            node = overlaid(rows, place.positions.tensor(device), node)
        return combined([old, new], node)._replace(is_small=old.is_small)


def _offset_of(tensor: Tensor) -> int:
    """The compiler cannot trace `storage_offset`, but it can trace a size."""
    if torch.compiler.is_compiling():
        return torch.ops.tokenloss.as_long_as_offset(tensor).shape[0]
    return tensor.storage_offset()  # type: ignore[return-value]


torch.library.define("tokenloss::as_long_as_offset", "(Tensor tensor) -> Tensor")
torch.library.impl(
    "tokenloss::as_long_as_offset",
    "CompositeImplicitAutograd",
    lambda tensor: tensor.new_empty(tensor.storage_offset()),
)


def overlaid(old: Node, places: Tensor, new: Node) -> Joined:
    """`old`, with the rows of `new` at `places`."""
    parts = old.parts if isinstance(old, Joined) else (old,)
    known = old.positions if isinstance(old, Joined) else run(old.positions.count)
    start = sum([x.positions.count for x in parts])
    added = torch.arange(start, start + len(places), device=places.device)
    index = known.tensor(places.device).index_put((places,), added)
    return Joined((*parts, new), listed(index, known.is_distinct))


def _place(layout: Layout, axis: int | None, inner: int, width: int) -> Place | None:
    band = inner * width
    start, first = layout.offset % band // inner, layout.offset % inner
    count, stride = (1, inner) if axis is None else (layout.shape[axis], layout.strides[axis])
    stop, reach = start + (count - 1) * (stride // inner) + 1, first
    sizes, strides = [], []
    for at, (size, each) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        if at == axis:
            continue
        if each >= inner and each % band and size > 1:
            return None
        reach = reach + (size - 1) * each if each < inner and size > 1 else reach
        sizes.append(size)
        strides.append(each if each < inner else each // width)
    if stride % inner or stop > width or reach >= inner:
        return None
    positions = grid(tuple(sizes), tuple(strides), layout.offset // band * inner + first)
    axis = None if axis is None else axis - len(layout.shape)
    return Place(positions, tuple(sizes), axis, Classes(start, stride // inner, count), width)


def _place_among_codebooks(
    layout: Layout, axis: int | None, inside: list[int], width: int, classes: int
) -> Place | None:
    """For a view that splits the class axis. `inside` are the axes that step within a row."""
    start = layout.offset % classes
    reach = sum((layout.shape[at] - 1) * layout.strides[at] for at in inside) + 1
    count = math.ceil(reach / width)
    if start + count * width <= classes:  # The rest of each row, such as padding, is left out.
        row = count * width
        strides = tuple(x // classes * row + x % classes for x in layout.strides)
        layout = Layout(layout.shape, strides, layout.offset // classes * row)
    else:  # One axis may run through the codebooks of many tokens.
        start, width = 0, math.gcd(width, classes)
        count = classes // width
    place = _place(layout, axis, 1, width) if count <= _MOST_CODEBOOKS else None
    return place and place._replace(codebooks=Classes(start, width, count))


def _by_codebook(value: Value, codebooks: Classes, may_fold: bool) -> Value:
    """Each token becomes one token for each codebook."""
    starts = range(codebooks.start, codebooks.stop, codebooks.step)
    parts: list = [some_classes(value, Classes(x, 1, codebooks.step), may_fold) for x in starts]
    node = joined([x.rows for x in parts], value.home.device)
    order = grid((value.count, len(parts)), (1, value.count))
    return combined(parts, node).take(order, (order.count,))
