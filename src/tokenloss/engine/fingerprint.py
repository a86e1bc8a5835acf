"""Lets a matrix that is too large to copy be read later, with the values that it has now.

The matrix is a head's weight, or logits that already exist. Its *fingerprint* is the checksums of
its rows. If an optimiser is about to change the matrix while a fingerprint is still in use, the
matrix is copied first. Any other change raises an error when a changed row is next read.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tokenloss.backends import choose_backend
from tokenloss.backends.checksums import SPAN
from tokenloss.backends.protocol import LogitsSource, filled
from tokenloss.backends.rows import TokenRows
from tokenloss.checks import is_distributed, is_in_backward
from tokenloss.engine.device import is_capturing
from tokenloss.engine.spec import Options
from tokenloss.torch_compat import assert_on_device, breaks_graph, never_compiled_alone, version

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_copied: "weakref.WeakSet[Watch]" = weakref.WeakSet()  # those that hold a copy
_listing = threading.Lock()


class Watch:
    """What is known about one fingerprint's matrix. It lives as long as the fingerprint does.

    Attributes:
        values: the matrix, or its copy, or None if the copy has been dropped.
        is_trained: whether the matrix gets a gradient from this use.
        is_spent: whether backward is over, and nothing has asked to keep the values for longer.
    """

    backward_passes: ClassVar[int] = 0  # through any lazy logits

    def __init__(self, matrix: Tensor, is_trained: bool) -> None:
        self.values: Tensor | None = matrix.data
        self.is_trained, self.is_copy, self.is_spent = is_trained, False, False
        self.storage, self.made_after = matrix.untyped_storage(), Watch.backward_passes
        self._matrix = matrix if matrix.is_leaf else matrix.detach()  # It must hold no graph.
        self._version, self._size = version(matrix), self.storage.size()

    def state(self) -> Literal["intact", "written", "gone"]:
        """As far as the host can tell. A write in place may have left the values as they were."""
        if self.is_copy:
            return "gone" if self.values is None else "intact"
        if self.storage.size() != self._size:
            return "gone"
        # After `matrix.data = other`, the version is the other's.
        is_ours = self._matrix.untyped_storage() is self.storage
        return "written" if is_ours and version(self._matrix) != self._version else "intact"

    def is_apart(self) -> bool:
        """Whether it holds values that the caller's matrix no longer shares."""
        is_replaced = self._matrix.untyped_storage() is not self.storage
        return self.values is not None and (self.is_copy or is_replaced)


def fingerprint_of(matrix: Tensor, options: Options) -> Tensor:
    checksums = _checksums_later if torch.compiler.is_compiling() else _checksums
    return checksums(matrix.detach(), None, options.backend, options.memory_budget)


@never_compiled_alone
def _checksums(matrix: Tensor, rows: Tensor | None, backend: str, room: int | None) -> Tensor:
    """Of all the rows of `[..., width]`, or of those at the flat positions `rows`."""
    count = math.prod(matrix.shape[:-1]) if rows is None else len(rows)
    out = matrix.new_empty(count, -(-matrix.shape[-1] // SPAN), dtype=torch.int64)
    if out.numel() and not matrix.is_meta:
        bits = TokenRows.of(matrix.resolve_neg().view(_BITS[matrix.element_size()]))
        # All the backends give the same checksums, and Triton's interpreter would be slow.
        chosen = choose_backend(backend if backend == "torch" else "auto", matrix.device, ())
        chosen.checksums(*(bits if rows is None else bits.part(rows)), out, room)
    return out


_checksums_later = torch.library.custom_op("tokenloss::checksums", _checksums, mutates_args=())


@_checksums_later.register_fake
def _(matrix: Tensor, rows: Tensor | None, backend: str, room: int | None) -> Tensor:
    count = math.prod(matrix.shape[:-1]) if rows is None else rows.shape[0]
    return matrix.new_empty(count, (matrix.shape[-1] + SPAN - 1) // SPAN, dtype=torch.int64)


def watch(matrix: Tensor, fingerprint: Tensor, is_trained: bool) -> Any:
    """Starts to watch the matrix. Keep the result for as long as the fingerprint."""
    if torch.compiler.is_compiling():  # The compiler drops this unless the result leaves the graph.
        return _watch_later(matrix.detach(), fingerprint, is_trained)
    return _watch_now(matrix, fingerprint, is_trained)


def _watch_now(matrix: Tensor, fingerprint: Tensor, is_trained: bool) -> Watch:
    _listen_to_optimizers()
    found = Watch(matrix, is_trained)
    if is_trained and _copied:  # A step has begun, and an old copy would add to its peak of memory.
        for each in _living(_copied):
            if each.is_spent and each.storage is found.storage:
                each.values = None
    # Every alias of the fingerprint has this storage, even inside an operator.
    fingerprint.untyped_storage().watch = found  # type: ignore[attr-defined]
    with _listing:
        _watches.add(found)
    return found


def _living(watches: "weakref.WeakSet[Watch]") -> list[Watch]:
    with _listing:
        return list(watches)


def watch_of(source: LogitsSource) -> Watch | None:
    fingerprint = source.fingerprint
    return None if fingerprint is None else getattr(fingerprint.untyped_storage(), "watch", None)


def verified(
    source: LogitsSource, options: Options, rows: Tensor | None = None, room: int = 0
) -> LogitsSource:
    """The source with the values that were fingerprinted. Raises if they are gone.

    A caller that will read only some `rows` of the matrix names them, and pays only for those.
    If given, `room` limits the bytes of temporaries in place of the memory budget.
    """
    if (expected := source.fingerprint) is None:
        return source
    field = "inputs" if source.weight is None else "weight"
    matrix, may_wait, checksums = getattr(source, field), False, _checksums
    if torch.compiler.is_compiling():
        rows, checksums = None, _checksums_later
    elif (found := watch_of(source)) is not None:
        if (state := found.state()) == "gone":
            raise RuntimeError(_MESSAGES[field])
        if found.is_copy:  # It is compared too, in case the change came before the copy.
            matrix = filled(found.values)
        rows = None if state == "written" else rows
        # Waiting for a GPU gives a better error. It pays only if a change is likely.
        is_old = found.made_after != Watch.backward_passes and not is_in_backward()
        may_wait = (state == "written" or is_old) and not is_capturing(matrix.device)
    if rows is not None and rows.numel() < len(expected):
        rows = rows.flatten().long().clamp(0, len(expected) - 1)  # The reader refuses a bad id.
        expected = expected[rows]
    else:
        rows = None
    present = checksums(matrix.detach(), rows, options.backend, room or options.memory_budget)
    is_same = (present == expected).all()
    if not may_wait:
        assert_on_device(is_same, _MESSAGES[field])
    elif not is_same:
        raise RuntimeError(_MESSAGES[field])
    return source._replace(**{field: matrix}, fingerprint=None)


_MESSAGES = {
    "weight": (
        "These lazy logits are stale: the head's weight was changed in place, or freed. Call "
        "materialize() first. They outlast a torch.optim step until the head is next called with "
        "gradients, or longer after detach(). With a sharded head, use tokenloss.Head."
    ),
    "inputs": (
        "These lazy logits are stale: a tensor that they were made from was changed in place, and "
        "it was too large to copy. Use them before the change, or make them from a clone."
    ),
}


@torch.library.custom_op("tokenloss::watch", mutates_args=())
def _watch_later(matrix: Tensor, fingerprint: Tensor, is_trained: bool) -> Tensor:
    _watch_now(matrix, fingerprint, is_trained)
    return matrix.new_empty(0)


@_watch_later.register_fake
def _(matrix: Tensor, fingerprint: Tensor, is_trained: bool) -> Tensor:
    return matrix.new_empty(0)


@functools.cache
def _listen_to_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@breaks_graph
def _before_step(optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple:
    """A closure runs inside the step, and may make more logits."""

    def copying(closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = closure(*args, **kwargs)
            _copy_what_will_change(optimizer)
            return result

        return run

    if kwargs.get("closure") is not None:
        return args, kwargs | {"closure": copying(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], copying(args[1]), *args[2:]), kwargs
    _copy_what_will_change(optimizer)
    return args, kwargs


def _copy_what_will_change(optimizer: torch.optim.Optimizer) -> None:
    """A trained matrix counts too, since this optimiser may step on a master copy of it."""
    watches = [x for x in _living(_watches) if not x.is_copy and x.state() == "intact"]
    stepped = set() if all(x.is_trained for x in watches) else _storages_of(optimizer)
    copies: dict[tuple, Tensor] = {}
    for each in watches:
        if each.values is not None and (each.is_trained or each.storage in stepped):
            key = (
                each.storage,
                each.values.storage_offset(),
                each.values.shape,
                each.values.stride(),
            )
            if key not in copies:
                copies[key] = each.values.clone()
            each.values, each.is_copy = copies[key], True
            with _listing:
                _copied.add(each)


def _storages_of(optimizer: torch.optim.Optimizer) -> set[torch.UntypedStorage]:
    parameters = (x for group in optimizer.param_groups for x in group["params"])
    tensors = (x.detach().to_local() if is_distributed(x) else x for x in parameters)
    plain = (x for x in tensors if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided)
    return {x.untyped_storage() for x in plain}
