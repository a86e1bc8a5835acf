"""`Logits`: a view of lazy memory. It gives rules its value, and other code the real tensor."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tokenloss.lazy import gradient, reading
from tokenloss.lazy.folding import some_classes
from tokenloss.lazy.memory import Layout, Memory, Place
from tokenloss.lazy.nodes import Formula, leaves
from tokenloss.lazy.pending import Spec
from tokenloss.lazy.positions import contiguous_strides, grid
from tokenloss.lazy.root import Root
from tokenloss.lazy.rules import Call, by_rule
from tokenloss.lazy.values import Value, cast
from tokenloss.torch_compat import (
    break_graph,
    never_compiled_alone,
    recording,
    surely,
    version,
)

_REAL = -1  # in place of a count of edits: all the memory is real


class Logits:
    """Logits of shape `[..., V]` that need not exist.

    `linear`, `dense`, `Head(lazy=True)` and `hf.enable` make them. They act as a tensor. Code that
    treats each token's logits on their own, or reduces them over tokens, is fused. Any other code
    computes the real tensor, and warns. They keep the values, the autocast state and the grad mode
    of the moment at which they were made.
    """

    _eager_class: Any  # `LogitsTensor`. A plain `Logits` exists only while the compiler traces.

    def __init__(self, memory: Memory, layout: Layout, is_detached: bool = False) -> None:
        self._memory, self._layout, self._is_detached = memory, layout, is_detached
        self._is_small = memory.value.is_small
        self._has_views = False
        self._is_data = False  # whether it comes from `.data`, whose writes autograd does not count
        self._is_last = False  # whether it is just the last token of each sequence
        self._family: list[Tensor] = []  # the real memory, as the views of one `detach` share it
        self._outer: Layout | None = None  # the piece that this view was cut from
        # Caches. The last two hold the count of edits for which they are right.
        self._known_place: tuple[Place | None] | None = None
        self._known_rows: tuple[int, Any] | None = None
        self._known_real: tuple[int, Tensor, int] | None = None  # with its version

    @property
    def shape(self) -> torch.Size:
        """The token axes, then the number of classes without padding."""
        return torch.Size(self._layout.shape)

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._memory.value.dtype

    @property
    def device(self) -> torch.device:
        return self._memory.value.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @never_compiled_alone
    def materialize(self) -> Tensor:
        """The real logits, with no warning. With a `group`, only this rank's classes."""
        self._prepare()
        if self._has_few_classes():
            return self._real(None).clone()
        if not self._is_piece():
            self._root.observer.note("the code calls materialize()")
        value = self._value()
        return self._real(None) if value is None else reading.plain(value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(
                "One entry of lazy logits has no len(). To make a tensor of such entries, use "
                "torch.stack in place of torch.tensor."
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: dict) -> Tensor:
        self._prepare()
        return copy.deepcopy(self._real("deepcopy"), memo)

    def __repr__(self) -> str:
        if self._memory.real is not None or self._has_few_classes():
            return repr(self._real(None))
        return f"Logits(shape={tuple(self.shape)}, dtype={self.dtype})"

    if TYPE_CHECKING:  # `dispatch.py` adds the methods of a tensor.

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...

    # `LogitsTensor` overrides the next two methods, and adds `_links` and `_follow`.

    def _prepare(self) -> None:
        """Called before every use."""

    def _links_of_base(self) -> gradient.Links:
        """The way back from all of the memory."""
        value = self._memory.value
        return value.links or gradient.links_to_roots(value.node)

    @property
    def _root(self) -> Root:
        return self._memory.value.home

    @property
    def _roots(self) -> list[Root]:
        return [leaf.root for leaf in leaves(self._memory.value.node)]

    @property
    def _is_tracked(self) -> bool:
        return self._memory.value.is_tracked and not self._is_detached

    def _whole(self, tracks: bool) -> Value:
        """The value of all the memory, with this tensor's way back."""
        value = self._memory.value
        if not (tracks and value.is_tracked):
            return value._replace(is_tracked=False, links={}) if value.is_tracked else value
        return value._replace(links={} if torch.compiler.is_compiling() else self._links())

    def _of_base(self, links: gradient.Links | None = None) -> Value:
        """The value of all the memory, with `links` if given, or else with the base's way back."""
        value = self._memory.value
        if value.is_tracked and not torch.compiler.is_compiling():
            return value._replace(links=links or self._links_of_base())
        return self._whole(True)

    def _place(self) -> Place | None:
        if self._known_place is None:
            place = self._memory.place(self._layout)
            outer = None if self._outer is None else self._memory.place(self._outer)
            if place is not None and outer is not None and outer.codebooks == place.codebooks:
                place.positions.scope = (outer.positions,)
            self._known_place = (place,)
        return self._known_place[0]

    def _rows(self, place: Place, tracks: bool, may_fold: bool = True) -> Value:
        """This view's tokens, with all their classes."""
        memory, whole = self._memory, self._whole(tracks)
        if place.codebooks is not None:
            value = memory.rows_at(place, whole, may_fold)
        else:
            if self._known_rows is None or self._known_rows[0] != memory.edits:
                self._known_rows = memory.edits, memory.rows_at(place, whole).node
            value = whole._replace(node=self._known_rows[1], tokens=place.tokens)
        return value._replace(axis=place.axis or -1, is_small=self._is_small)

    def _value(self, may_fold: bool = True) -> Value | None:
        """None if these logits are real, or have no axis that holds just the classes."""
        memory, tracks = self._memory, not self._is_detached and torch.is_grad_enabled()
        if memory.real is not None:
            return None
        if self._layout is memory.layout and isinstance(memory.value.node, Formula):
            return self._whole(tracks)
        if (place := self._place()) is None or place.axis is None:
            return None
        return some_classes(self._rows(place, tracks, may_fold), place.classes, may_fold)

    def _has_few_classes(self) -> bool:
        place, value = self._place(), self._memory.value
        if place is None or self._memory.real is not None or value.home.source.shard is not None:
            return False
        count = place.classes.size
        return place.axis is None or (count < place.width and value.are_few(count))

    def _is_piece(self) -> bool:
        return self._is_small or surely(2 * math.prod(self.shape) <= self._memory.size)

    def _is_simply_computed(self) -> bool:
        return (self._is_last and self._root.source.shard is None) or self._has_few_classes()

    def _operand(self, use: str) -> Value | Tensor:
        """What a rule gets: a value, or else the real tensor."""
        value = None if self._is_simply_computed() else self._value()
        return self._real(use) if value is None else value

    def _real(self, use: str | None) -> Tensor:
        """The real tensor, which `use` needs. For a piece, no other token is computed."""
        memory, place, known = self._memory, self._place(), self._known_real
        is_all = surely(math.prod(self.shape) == memory.size) and not self._has_few_classes()
        stays_lazy = memory.is_replayed or (self._is_piece() and not is_all) or _may_lose(memory)
        if memory.real is not None or place is None or not stays_lazy:
            return self._real_memory(use)
        if known is not None and (known[0], known[2]) == (memory.edits, version(known[1])):
            return known[1]
        with _recording():
            rows = self._rows(place, not self._is_detached)
            if self._has_few_classes():
                start, stride, _ = place.classes
                ids = torch.arange(start, place.classes.stop, stride, device=self.device)
                index = rows.shaped(ids.expand(rows.count, len(ids)))
                real = by_rule(Call("gather", torch.gather, (rows, rows.axis, index), {}))
                real = (real.squeeze(-1) if place.axis is None else real).to(self.dtype)
            elif (value := some_classes(rows, place.classes)) is None:
                return self._real_memory(use)
            else:
                if use is not None:
                    reading.announce(value, use)
                real = reading.real(value)
        if not torch.compiler.is_compiling():
            self._known_real = memory.edits, real, version(real)
        return real

    def _real_memory(self, use: str | None) -> Tensor:
        """From now on, this tensor and all that share its memory are real."""
        memory = self._memory
        if memory.real is None:
            if _may_lose(memory):
                break_graph()
            if use is not None and not (self._is_small and self.shape.numel() == memory.size):
                reading.announce(memory.value, use)
            had_readers = memory.has_lazy_readers
            with _recording():
                memory.real = reading.real_memory(self._of_base(memory.hooked_links))
            if not torch.compiler.is_compiling():
                # `rejoin` gives a tensor that is not a view. Hooks on a view can miss gradients.
                memory.set_real(gradient.rejoin(memory.real, memory.real.detach()))
                memory.has_lazy_readers = had_readers
                memory.view_hooks.clear()
        if self._known_real is None or self._known_real[0] != _REAL:
            with _recording():
                if self._is_detached and not self._family:
                    is_data = self._is_data and not torch.compiler.is_compiling()
                    self._family.append(memory.real.data if is_data else memory.real.detach())
                real = self._family[0] if self._is_detached else memory.real
                is_all = self._layout == memory.layout
                self._known_real = _REAL, real if is_all else real.as_strided(*self._layout), 0
        return self._known_real[1]

    def _view(self, layout: Layout, detaches: bool = False) -> "Logits":
        tracks = not (detaches or self._is_detached) and torch.is_grad_enabled()
        is_detached = detaches or self._is_detached or (self._is_tracked and not tracks)
        view = _class()(self._memory, layout, is_detached)
        left = self._memory.positions_left(self._layout, layout)
        view._is_small, view._is_last = (
            self._is_small or left is not None,
            self._is_last or left == 0,
        )
        view._is_data = self._is_data
        if self._is_detached and not detaches:
            view._family = self._family
        if not torch.compiler.is_compiling():
            is_cut = view.shape.numel() < self.shape.numel()
            view._outer = self._layout if is_cut else self._outer
            if tracks and self._is_tracked:
                view._follow(self._links())
                self._has_views = True
        return view

    def _become(self, view: "Logits") -> "Logits":
        """For `transpose_`, `detach_` and the like."""
        is_small = self._is_small
        Logits.__init__(self, view._memory, view._layout, view._is_detached)
        self._is_small, self._family, self._is_data = is_small, view._family, view._is_data
        return self

    def _write(self, new: Value) -> None:
        """`new` has this tensor's shape, and takes its place in the memory."""
        memory, place, new = self._memory, self._place(), cast(new, self.dtype)
        assert place is not None
        own, old = new, self._of_base()
        is_recorded = not self._is_detached and torch.is_grad_enabled()
        memory.has_hidden_readers = memory.has_lazy_readers and not is_recorded
        if old.is_tracked and not is_recorded:
            if self._is_detached:  # Its cached rows have no history if it has written before.
                self._known_rows = None
            before = some_classes(self._rows(place, True, False), place.classes, may_fold=False)
            new = before.then(_with_values, new)  # type: ignore[union-attr]
            own = own if self._is_detached else new
        if old.links:  # As for real logits, the old values' gradient skips the view that writes.
            mine = self._links()
            links = {x: y for x, y in new.links.items() if y is not mine.get(x)}
            new = new._replace(links=links)
        value = memory.write(place, old, new)
        if is_recorded:  # A new history begins.
            memory.hooked_links, memory.has_lazy_readers = None, False
        memory.note_write()
        memory.value, memory.edits = value, memory.edits + 1
        if new.classes == value.classes:
            self._known_rows = memory.edits, own.rows
        if value.is_tracked and torch.compiler.is_compiling():
            for root in self._roots:  # The gradient will now go straight to these roots.
                root.note_bypass()
        elif value.is_tracked:
            with recording():
                links = gradient.relayed(value.links, Spec.of(value))
            gradient.note_readers(*[x for x in value.links.values() if not self._shares_with(x)])
            memory.value = value._replace(links=links)
            self._links()

    def _shares_with(self, other: Any) -> bool:
        return isinstance(other, Logits) and other._memory is self._memory


def lazy(value: Value, like: Logits | None = None) -> Logits:
    """New lazy logits. Their axes lie in memory in the order of `like`'s."""
    shape = tuple(value.shape)
    layout = None
    if like is not None and not like._layout.is_ordered and like._layout.shape == shape:
        meta = torch.empty_like(like._layout.on_meta(like._memory.size, like.dtype))
        layout = Layout(shape, tuple(meta.stride()), 0)
        order = sorted(range(value.ndim), key=lambda at: -layout.strides[at])
        axis, strides = value.ndim + value.axis, contiguous_strides(value.tokens)
        axes = [x - (x > axis) for x in order if x != axis]
        tokens = tuple([value.tokens[x] for x in axes])
        value = value.take(grid(tokens, tuple([strides[x] for x in axes])), tokens)
        value = value._replace(axis=order.index(axis) - value.ndim)
    memory = Memory(value)
    logits = _class()(memory, memory.layout if layout is None else layout)
    if value.is_tracked and not torch.compiler.is_compiling():
        gradient.note_readers(*value.links.values())
        logits._follow(value.links)
    return logits


def _with_values(rows: Tensor, values: Tensor) -> Tensor:
    """A write without gradients changes the values, but not their history."""
    result = rows.clone()
    result.detach().copy_(values.detach())
    return result


def _may_lose(memory: Memory) -> bool:
    """Whether a real tensor that is made now might get no autograd history.

    Compiled code that runs without gradients may be under `inference_mode`, and cannot leave it.
    """
    return torch.compiler.is_compiling() and memory.value.is_tracked and not torch.is_grad_enabled()


def _class() -> type[Logits]:
    return Logits if torch.compiler.is_compiling() else Logits._eager_class


def _recording() -> contextlib.AbstractContextManager:
    return torch.enable_grad() if torch.compiler.is_compiling() else recording()
