"""Counts the matmuls that a head's logits cost in a step, so that a wasteful line can be seen."""

import itertools
import weakref
from collections.abc import Callable

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tokenloss.checks import is_in_backward

_keys = itertools.count(1)
_latest = WeakIdKeyDictionary()  # by head. Work on an earlier step's logits is not counted.
_meters: "weakref.WeakValueDictionary[int, _Meter]" = weakref.WeakValueDictionary()


class _Meter:
    """One step of one head. Sizes are entries of the logits."""

    def __init__(self) -> None:
        self.key, self.size, self.awaits_gradient = next(_keys), 0, False
        self._spent = 0
        self._unread: list[tuple[int, int, Callable[[], int]]] = []

    def add(self, rows: int, classes: int, most_rows: Callable[[], int] | None) -> None:
        if most_rows is None:
            self._spent += rows * classes
        else:
            self._unread.append((rows, classes, most_rows))

    def spent(self) -> int:
        while self._unread:
            rows, classes, most_rows = self._unread.pop()
            self._spent += min(rows, most_rows()) * classes
        return self._spent


def start_call(head: nn.Module, size: int, needs_gradient: bool) -> int:
    """Notes a call whose logits have `size` entries. Returns the key under which it is charged.

    It starts a new step, unless an earlier call awaits its backward or a checkpoint repeats one.
    """
    meter = _latest.get(head)
    if meter is not None and is_in_backward():
        return meter.key
    if meter is None or not meter.awaits_gradient:
        meter = _latest[head] = _Meter()
        _meters[meter.key] = meter
    meter.spent()  # so that the list of unread counts cannot grow
    meter.size, meter.awaits_gradient = meter.size + size, needs_gradient or meter.awaits_gradient
    return meter.key


def charge(key: int, rows: int, classes: int, most_rows: Callable[[], int] | None = None) -> None:
    """Notes a matmul that makes logits. `most_rows` reads the row at which the device stops it."""
    if (meter := _meters.get(key)) is not None:
        meter.add(rows, classes, most_rows)


def charge_gradient(key: int, rows: int, classes: int, matmuls: int) -> None:
    """Notes the matmuls that take a block of the logits' gradient to `dH`, to `dW` or to both."""
    if (meter := _meters.get(key)) is not None:
        meter.add(rows * matmuls, classes, None)
        meter.awaits_gradient = False


def matmuls_of(head: nn.Module) -> float | None:
    """The last step's cost, in matmuls of all its tokens with the head. None before any call."""
    meter = _latest.get(head)
    return meter.spent() / meter.size if meter is not None and meter.size else None
