"""One call of a head: its operands as they were then, and what has been computed from them."""

import math
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tokenloss import meter
from tokenloss.backends.matmul import multiply
from tokenloss.backends.protocol import LogitsSource, filled, padded, precise
from tokenloss.engine.accumulation import stand_in_for
from tokenloss.engine.fingerprint import fingerprint_of, verified, watch, watch_of
from tokenloss.engine.spec import NeedsGrad, Options
from tokenloss.lazy import habits
from tokenloss.lazy.nodes import Port, Transform
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.pins import Pins
from tokenloss.lazy.positions import Positions, run
from tokenloss.torch_compat import has_saved_tensor_hooks, version

_MOST_KEPT, _MOST_KEPT_ON_A_CPU = 3 * 2**30, 2**29  # bytes of logits, if there is no budget
SQUARE = 256  # the side of the pieces in which a CPU upcasts a 16-bit matmul

_NEVER = SimpleNamespace(count=-1)
clock = SimpleNamespace(now=SimpleNamespace(count=0))
"""Counts the lazy tensors made so far. A bare int would cause a new compilation for each value."""


class Root:
    """
    Attributes:
        source: the operands with their autograd history. Nobody else can change them unnoticed.
        values: the same, without history.
        nodes: weak references to the autograd nodes through which gradients come here.
        is_retained: whether the last backward kept its graph.
        is_cut_off: whether `source` has lost its history, since no gradient can come any more.
        is_retired: whether newer calls have been read. It then keeps nothing large.
        port: where gradients are sent, or None if no operand needs one.
        is_output: whether a module returned these logits. Wrappers such as FSDP hook into those.
        is_intercepted: whether a hook or a custom Function may lie on a gradient's way here.
        was_traced: whether compiled code has read these logits, with gradients.
        last_bypass: the `clock` when compiled code last used the operands directly. A hook on
            a tensor that is older would miss that gradient.
        shared: the statistics that have been computed, for each transform.
        children: heads that were made of some of this one's classes.
        gave_raw: whether a logit, a logsumexp or the like has been read.
        floors: for each transform, each token's largest logit that has been read.
    """

    source: LogitsSource
    values: LogitsSource

    def __init__(
        self, source: LogitsSource, options: Options, observer: Observer, is_private: bool = False
    ) -> None:
        """With `is_private`, nobody else holds the operands, or they have a fingerprint."""
        self.options, self.observer = options, observer
        tracks = torch.is_grad_enabled()
        self.needs_grad: NeedsGrad = tuple(
            [tracks and x is not None and x.requires_grad for x in source.leaves]
        )
        self.port = Port() if any(self.needs_grad) else None
        self.tokens = math.prod(source.inputs.shape[:-1])
        self.is_output = self.has_loss = self.is_held = self.is_intercepted = False
        self.last_bypass = _NEVER
        self.gave_raw = self.was_traced = False
        self.floors: dict[Transform, Tensor] = {}
        self.shared: dict[Transform, Any] = {}
        self.pins: dict[tuple, Pins] = {}
        self.children: list[tuple[Any, Root]] = []
        self.link: weakref.ref[Tensor] | None = None
        self.is_cut_off = self.is_retained = self.is_retired = False
        self.nodes: list[weakref.ref] = []
        self.readers = 0  # that may send a gradient
        self._head: Any = None
        self._depth = 0  # how many roots this one descends from
        self._known_usages: tuple[habits.Usage, habits.Usage | None] | None = None
        self._kept: tuple[Tensor, int] | None = None  # all the raw logits, and their version
        self._operands: LogitsSource | None = None
        self._original: LogitsSource | None = None
        if source.weight is not None and not is_private:
            self.set_head(source.weight)
        self._hold(source if is_private else self._owned(source))

    @property
    def can_share(self) -> bool:
        """If not, each reader of statistics makes a pass of its own."""
        source = self.source
        plain = source.weight is not None and source.shard is None and not self.options.grad_samples
        return plain and not torch.compiler.is_compiling()

    @property
    def transform(self) -> Transform:
        return Transform(self.source.scale, self.source.softcap, self.source.vocab)

    @property
    def device(self) -> torch.device:
        return self.source.inputs.device

    def child(self, source: LogitsSource, is_private: bool = True) -> "Root":
        """The root of logits that an operation made from other operands."""
        child = Root(source, self.options, self.observer, is_private)
        child.is_output = self.is_output
        if not torch.compiler.is_compiling():
            child._head, child._depth = self._head, self._depth + 1
        return child

    # Owning the operands

    def copy_weight(self, may_drop: bool) -> None:
        """Work from a copy, because FSDP may free the weight when the head returns.

        With `may_drop`, the first loss goes back to the original if that is still there.
        """
        source = self.source
        self._original = source if may_drop else None
        weight = filled(source.weight).clone()
        if self.options.accumulate:
            stand_in_for(source.weight, weight)
        self._hold(source._replace(weight=weight, fingerprint=None))

    def own_weight_bytes(self) -> int:
        """The size of the weight if it is a copy or an old one, and otherwise 0."""
        found = watch_of(self.source)
        return filled(self.source.weight).nbytes if found is None or found.is_apart() else 0

    def hold_on(self) -> None:
        """The caller has these logits without a gradient, and may want them in a later step."""
        self.is_held = True
        self.set_spent(False)

    def drop_unused_history(self) -> None:
        """Detached logits hold this root, but must not hold the model's activations."""
        if self.port is not None and not any([node() for node in self.nodes]):
            self.source, self._original, self.is_cut_off = self.values, None, True

    def take_history(self, twin: "Root") -> None:
        """Gets back its history from `twin`, a newer root with the same values."""
        self._hold(twin.source)
        self.is_cut_off = False

    def note_bypass(self) -> None:
        self.last_bypass = clock.now

    def set_spent(self, is_spent: bool) -> None:
        if not torch.compiler.is_compiling() and (found := watch_of(self.source)) is not None:
            found.is_spent = is_spent and not self.is_held

    def _owned(self, source: LogitsSource) -> LogitsSource:
        """Copies what is small. The weight, or existing logits, get an alias and a fingerprint."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # Autograd may save them later.
                return self._owned(source)
        large = 0 if source.weight is None else 1
        leaves = source.leaves
        matrix = filled(leaves[large])
        alias = matrix.view_as(matrix) if self.needs_grad[large] else matrix.detach()
        if self.options.accumulate:  # A compiled alias would hide the weight's `.grad`.
            alias = matrix if torch.compiler.is_compiling() and self.needs_grad[large] else alias
            stand_in_for(matrix, alias)
        fingerprint = fingerprint_of(matrix, self.options)
        self._watch = watch(matrix, fingerprint, self.needs_grad[large] and matrix.is_leaf)
        owned: list[Any] = [
            alias if at == large else x if x is None else x.clone() for at, x in enumerate(leaves)
        ]
        owned += [*source[len(owned) : -1], fingerprint]
        return LogitsSource(*owned)

    def _hold(self, source: LogitsSource) -> None:
        self.source = source
        self.values = source if self.port is None else source.detach()
        if source.weight is not None and not torch.compiler.is_compiling():
            # The fingerprint guards it. Autograd's own check would refuse a step of a teacher.
            self.values = self.values._replace(weight=source.weight.data)

    # What the last step did

    def set_head(self, head: Any) -> None:
        """`head` is the object whose calls form a loop: a module, or else the weight."""
        if not torch.compiler.is_compiling():  # `swap_tensors` refuses a weakly referenced tensor.
            self._head = weakref.ref(head.untyped_storage() if isinstance(head, Tensor) else head)

    @property
    def usage(self) -> habits.Usage:
        return self._usages()[0]

    @property
    def habit(self) -> habits.Usage | None:
        """A checkpoint's second run must choose as its first did, so it follows no habit."""
        return None if has_saved_tensor_hooks() else self._usages()[1]

    def _usages(self) -> tuple[habits.Usage, habits.Usage | None]:
        """This call's and the last one's. A call counts from when its logits are first read."""
        if self._known_usages is None:
            usage, head = habits.Usage(self.tokens), self._head and self._head()
            kind = self.port is None, self._depth
            habit = None if head is None else habits.succeed(head, kind, usage)
            self._known_usages = usage, habit
            if head is not None:
                usage.roots = [*_retire([] if habit is None else habit.roots), weakref.ref(self)]
        return self._known_usages

    def start_loss(self, rows: int) -> None:
        """A loss is about to make a pass of its own."""
        self.observer.was_read = True
        if torch.compiler.is_compiling():
            return
        self.has_loss = True
        usage = self.usage
        usage.rows, usage.reads_wide = usage.rows + rows, True
        found = None if self._original is None else watch_of(self._original)
        if self._original is not None and found is not None and found.state() == "intact":
            self._hold(self._original)
        self._original = None

    # Rows of raw logits. These methods are called without gradients.

    @property
    def row_dtype(self) -> torch.dtype:
        """The matmul's, as without tokenloss. A wider bias may hold what 16 bits cannot."""
        source = self.values
        is_wide = source.bias is not None and source.bias.dtype != source.dtype
        return precise(source.dtype) if is_wide else source.dtype

    @property
    def kept(self) -> Tensor | None:
        """All the raw logits, if they are at hand."""
        if self._kept is not None and version(self._kept[0]) != self._kept[1]:
            self._kept = None  # They were given to the caller, who changed them.
        return None if self._kept is None else self._kept[0]

    @property
    def has_kept(self) -> bool:
        return self._kept is not None

    @property
    def will_keep(self) -> bool:
        """Whether all the logits are kept, or will be because the last step reread them."""
        return self._dtype_to_keep() is not None

    @property
    def will_keep_wide(self) -> bool:
        return self._dtype_to_keep() == self.dtype_of(True)

    def dtype_of(self, is_wide: bool) -> torch.dtype:
        """The dtype of rows of logits. Wide rows are not rounded to 16 bits."""
        return precise(self.values.dtype) if is_wide else self.row_dtype

    def kept_as(self, is_wide: bool) -> Tensor | None:
        """The kept logits. None if wide rows are wanted, and only 16-bit ones were kept."""
        kept = self.kept
        return None if kept is None or (is_wide and kept.dtype != self.dtype_of(True)) else kept

    def keep(self, is_wide: bool) -> None:
        if self.kept is None and self._may_keep:
            kept = self._multiply(self.operands(), run(self.tokens), is_wide)
            self._kept = kept, version(kept)

    @property
    def _may_keep(self) -> bool:
        return self.options.memory_budget is None and not self.is_retired

    def _dtype_to_keep(self) -> torch.dtype | None:
        if (kept := self.kept) is not None:
            return kept.dtype
        source, habit = self.values, self.habit
        if habit is None or not habit.rereads or not self._may_keep:
            return None
        most = _MOST_KEPT_ON_A_CPU if source.inputs.is_cpu else _MOST_KEPT
        dtypes = [self.dtype_of(True)] * habit.reads_wide + [self.row_dtype] * habit.reads_rounded
        return next((x for x in dtypes if self.tokens * source.classes * x.itemsize <= most), None)

    def operands(self) -> LogitsSource:
        """A head's, checked and cast for a matmul. That reads the whole weight."""
        if self._operands is not None:
            return self._operands
        source = verified(self.values, self.options)
        weight, b = (x if x is None else x[: source.classes] for x in (source.weight, source.b))
        cast = source._replace(weight=filled(weight).to(source.dtype))
        cast = cast if b is None else cast._replace(b=b.to(source.dtype))
        if filled(source.weight).dtype != source.dtype and self._may_keep:
            self._operands = cast  # A loop over small pieces must not cast it each time.
        return cast

    def rows(
        self, operands: Callable[[], LogitsSource], positions: Positions, is_wide: bool = False
    ) -> Tensor:
        """The logits before scale and softcap. They may be a view of something that is kept.

        `operands` is called only for a matmul. A loop should pass one that remembers its result.
        """
        if (source := self.values).weight is None:
            if source.fingerprint is not None:
                source = verified(source, self.options, positions.tensor(self.device))
            return select(source.inputs, positions)[:, : source.classes]
        self.observer.was_read = True
        self.usage.rows += positions.count
        kept = self.kept_as(is_wide)
        if kept is None:
            return self._multiply(operands(), positions, is_wide)
        return positions.of(kept)

    def release(self) -> None:
        """Frees what was kept for backward. A later reader computes it again."""
        self._kept = self._operands = None
        for shared in self.shared.values():
            shared.release()

    def _multiply(self, head: LogitsSource, positions: Positions, is_wide: bool = False) -> Tensor:
        shape = positions.count, head.classes if head.inputs.is_cpu else padded(head.classes)
        out = head.inputs.new_empty(shape, dtype=self.dtype_of(is_wide))[:, : head.classes]
        meter.charge(head.meter, positions.count, head.classes)
        if head.bias is not None:
            out.copy_(head.bias[: head.classes])
        for add, left, right in (
            (head.bias is not None, head.inputs, head.weight),
            (True, head.u, head.b),
        ):
            if left is not None and positions.count:
                left = select(left, positions).to(head.dtype)
                multiply(left, filled(right).T, out, add=add, square=SQUARE)
        return out


def _retire(roots: list[weakref.ref]) -> list[weakref.ref]:
    """Frees what old calls of a head keep, or a few stored tokens would hold all their logits.

    Returns those that are spared: the latest call, and any that still waits for its backward.
    """
    spared = []
    for reference in roots[:-1]:
        if (root := reference()) is None:
            continue
        if root.port is None or root.is_cut_off or root.usage.terms:
            root.is_retired = True
            root.release()
        else:
            spared.append(reference)
    return spared + roots[-1:]


def existing(logits: Tensor) -> LogitsSource:
    """The source of logits that already exist."""
    return LogitsSource(logits, None, None, None, None, 1.0, None, logits.shape[-1], logits.dtype)


def private_root(rows: Tensor) -> Root:
    """The root of a real tensor that nobody else holds."""
    return Root(existing(rows), Options(), Observer(), is_private=True)


def select(values: Tensor, positions: Positions) -> Tensor:
    """Some rows of `[..., width]`, at a cost that does not depend on the other rows."""
    if values.dim() <= 2 or values.is_contiguous() or positions.count == 0:
        return positions.of(values.reshape(math.prod(values.shape[:-1]), values.shape[-1]))
    return values[torch.unravel_index(positions.tensor(values.device), values.shape[:-1])]
