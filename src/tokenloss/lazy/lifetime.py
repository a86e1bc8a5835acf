"""Runs a clean-up when an object is freed, but never while the compiler reads what it changes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from tokenloss.torch_compat import is_building_graph, never_compiled_alone

postponed: list[Callable[[], None]] = []


def when_freed(watched: Any, clean_up: Callable[[], None]) -> weakref.ref:
    """Calls the method `clean_up` when `watched` is freed, if the returned reference is still held.

    This does not keep the method's object alive.
    """
    owner, method = weakref.ref(clean_up.__self__), clean_up.__func__  # type: ignore[attr-defined]
    return weakref.ref(watched, functools.partial(_run, owner, method))


def catch_up() -> None:
    while postponed and not is_building_graph():
        postponed.pop()()


@never_compiled_alone
def _run(owner: weakref.ref, method: Callable[[Any], None], _: Any = None) -> None:
    if is_building_graph():  # A change now would fail the guards of the new graph.
        postponed.append(functools.partial(_run, owner, method))
    elif (alive := owner()) is not None:
        method(alive)
