"""The gradient that a hook or a custom Function is given. Its first use computes it.

Most hooks of frameworks never look at it, and so cost nothing.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss import torch_compat
from tokenloss.engine.fingerprint import fingerprint_of
from tokenloss.engine.spec import Options
from tokenloss.lazy.pending import Parts, Pending, Spec, parts_of, unavailable
from tokenloss.lazy.trees import replace


class Readable(Pending):
    """Acts as the real gradient. Unless it is written to, backward goes on with its parts."""

    _real: Tensor | None
    _parts: Parts | None  # None once backward is over
    _compute: Callable[[Parts], Tensor]
    _fingerprint: Tensor

    @staticmethod
    def of(pending: Pending, compute: Callable[[Parts], Tensor] | None) -> "Readable":
        readable = torch_compat.without_memory(Readable, *Spec.of(pending))
        readable._real, readable._parts = None, pending.parts
        readable._compute = compute or _refuse
        torch_compat.after_backward(functools.partial(_settle, weakref.ref(readable)))
        return readable

    @property
    def parts(self) -> Parts:  # type: ignore[override]
        return parts_of(passed_on(self))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.computed().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.computed().data = values

    def was_written(self) -> bool:
        """A version would miss a write through `.data`, through NumPy or by a kernel."""
        if self._real is None:
            return False
        return not torch.equal(fingerprint_of(self._real, Options()), self._fingerprint)

    def computed(self) -> Tensor:
        if self._real is None:
            if self._parts is None:
                raise unavailable("this code")
            with torch_compat.autograd_in_operator():
                self._real = self._compute(self._parts).to(self.device, self.dtype).contiguous()
            self._fingerprint = fingerprint_of(self._real, Options())
        return self._real

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.inplace_view in operator.tags:  # Only the real tensor would change its shape.
            raise unavailable(operator.overloadpacket.__name__)
        args, kwargs = replace((args, kwargs or {}), Readable, Readable.computed)
        return operator(*args, **kwargs)


def _forward(name: str) -> None:
    def method(self: Readable, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.computed(), name)(*args, **kwargs)

    setattr(Readable, name, method)


# These methods call no operator.
for _name in ("__repr__", "__reduce_ex__", "__deepcopy__", "numpy", "tolist", "data_ptr"):
    _forward(_name)


@torch.no_grad()
def _settle(reference: "weakref.ref[Readable]") -> None:
    """Someone has stored this gradient. Its parts would hold a `dW`, and go stale."""
    if (readable := reference()) is not None:
        with contextlib.suppress(RuntimeError):  # It will raise when it is read.
            readable.computed()
        readable._parts = None


def _refuse(_: Parts) -> Tensor:
    raise unavailable("this code")


def passed_on(gradient: Tensor) -> Tensor:
    """Turns a readable gradient back into a pending one, which autograd can add at no cost."""
    if not isinstance(gradient, Readable):
        return gradient
    if gradient._parts is None or gradient.was_written():
        return gradient.computed()
    return Pending.make(Spec.of(gradient), gradient._parts)
