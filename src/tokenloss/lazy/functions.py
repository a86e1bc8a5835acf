"""Lets the gradient of lazy logits pass through a custom Function that returns them unchanged.

That gradient is only right for the input that the Function returned. Its backward may send it to
another, as a straight-through estimator does. So the input and the result share a mark.
"""

from typing import Any

from torch import Tensor

from tokenloss.lazy.logits import Logits
from tokenloss.lazy.nodes import Port
from tokenloss.lazy.pending import Pending, unavailable
from tokenloss.lazy.readable import Readable, passed_on


def mark_input(logits: Any) -> None:
    mark = logits._memory.marks.setdefault(logits._layout, object())
    if (node := logits._own("grad_fn")) is not None:
        node.metadata[__name__, logits._own("output_nr")] = mark


def guard(node: Any, logits: Any) -> None:
    """Checks where a Function's `node` sends the gradient of `logits`.

    They are its result, or a leaf that its backward made from an input.
    """
    mark, ports = logits._mark, logits._ports
    is_source = [mark is not None and _mark_of(*edge) is mark for edge in node.next_functions]

    def checked(gradient: Tensor, may_stay_lazy: bool) -> Tensor:
        lazy = passed_on(gradient)
        if not isinstance(lazy, Pending):
            return lazy
        if not _is_for(lazy, ports):  # It belongs to another result.
            return gradient
        if may_stay_lazy:
            return lazy
        if not isinstance(gradient, Readable):
            raise unavailable("an autograd.Function")
        return gradient.computed()

    node.register_hook(lambda sent, _: tuple(map(checked, sent, is_source)))


def _mark_of(node: Any, output: int) -> object:
    if isinstance(leaf := getattr(node, "variable", None), Logits):
        return leaf._memory.marks.get(leaf._layout)
    return None if node is None else node.metadata.get((__name__, output))


def _is_for(gradient: Pending, ports: tuple[Port, ...]) -> bool:
    """Whether it has a part for one of `ports`, or for the port of a later Function's result."""
    port: Any
    for port in {*gradient.parts.own, *[port for port, _ in gradient.parts.items()]}:
        while port is not None and port not in ports:
            port = port.parent
        if port is not None:
            return True
    return False
