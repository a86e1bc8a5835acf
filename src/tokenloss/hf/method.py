"""Wraps one method of one module, without changing the module's class."""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


class Method:
    """Unlike a bound method, it does not keep its module alive."""

    name: str

    def __init__(self, model: nn.Module, previous: Callable | None = None) -> None:
        self._model, self.previous = weakref.ref(model), previous

    @classmethod
    def install(cls, model: nn.Module, name: str | None = None) -> None:
        """`name` is where the method is now, if another wrapper has moved it."""
        name = name or cls.name
        model.__dict__[name] = cls(model, model.__dict__.get(name))

    @classmethod
    def uninstall(cls, model: nn.Module) -> None:
        """If something has wrapped the method since, it stays, and only passes calls on."""
        method = model.__dict__.get(cls.name)
        if isinstance(method, cls):
            del model.__dict__[cls.name]
            if method.previous is not None:
                model.__dict__[cls.name] = method.previous

    @property
    def model(self) -> Any:
        model = self._model()
        if model is None:
            raise ReferenceError(f"The model of this {self.name} is gone. Keep a reference to it.")
        return model

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def __signature__(self) -> inspect.Signature:
        model = self.model
        return inspect.signature(self.previous or getattr(type(model), self.name).__get__(model))

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return getattr(type(self.model), self.name).__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        """Without this, Accelerate ties `forward` to one model, and copies run the original."""
        kind, previous = type(self), self.previous and self.previous.__func__  # type: ignore[attr-defined]

        def unbound(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return kind(model, previous and MethodType(previous, model))(*args, **kwargs)

        # With `functools.wraps`, Accelerate's unwrapping would remove this function too.
        function: Any = unbound
        function.__name__ = self.name
        function.__signature__ = inspect.signature(previous or getattr(type(self.model), self.name))
        return unbound

    def __reduce__(self) -> tuple:
        return type(self), (self.model, self.previous)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.original(self.model, args, kwargs)

    def original(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return getattr(type(model), self.name)(model, *args, **kwargs)
