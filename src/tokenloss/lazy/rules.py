"""The table of operations on lazy logits. `tokenloss.operations` fills it."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from tokenloss.lazy.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


class Call(NamedTuple):
    """An operation, with a `Value` in place of each lazy tensor. `function` takes real ones."""

    name: str
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]

    def named(self, *positional: str) -> dict[str, Any]:
        """All the arguments by name."""
        return dict(zip(positional, self.args, strict=False)) | self.kwargs


Rule = Callable[[Call], Any]
"""Gives the result, in which a `Value` stands for a lazy tensor, or None if it does not apply."""

RULES: dict[str, list[Rule]] = {}
REWRITES: dict[str, list[Rule]] = {}
POINTWISE = "any pointwise operation"


def general_rule(*names: str) -> Callable[[Function], Function]:
    """A rule for the methods and functions of these names. Earlier rules are tried first."""

    def register(function: Function) -> Function:
        for name in names:
            RULES.setdefault(name, []).append(function)
        return function

    return register


def rule(*names: str) -> Callable[[Function], Function]:
    """A rule that has the operation's own signature, and whose first argument is a value."""

    def register(function: Function) -> Function:
        general_rule(*names)(_if_it_fits(function, Value))
        return function

    return register


def rewrite(*names: str) -> Callable[[Function], Function]:
    """A function with the operation's own signature, that gets lazy tensors and not their values.

    It is tried before any rule, and returns None if it does not apply.
    """

    def register(function: Function) -> Function:
        for name in names:
            REWRITES.setdefault(name, []).append(_if_it_fits(function, object))
        return function

    return register


def _if_it_fits(function: Callable[..., Any], first: type) -> Rule:
    spec = inspect.getfullargspec(function)
    keywords, most = (
        (*spec.args[1:], *spec.kwonlyargs),
        math.inf if spec.varargs else len(spec.args),
    )

    def checked(call: Call) -> Any:
        args, kwargs = call.args, call.kwargs
        fits = 0 < len(args) <= most and all([x in keywords for x in kwargs])
        return function(*args, **kwargs) if fits and isinstance(args[0], first) else None

    return checked


def by_rule(call: Call) -> Any:
    """The result of the first rule that applies, or None."""
    for each in RULES.get(call.name, []) + (RULES[POINTWISE] if is_pointwise(call.name) else []):
        if (result := each(call)) is not None:
            return result
    return None


def call_of(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a rule that is made of other operations. The arguments may all be real."""
    if not any([isinstance(x, Value) for x in args]):
        return function(*args, **kwargs)
    return by_rule(Call(name, function, args, kwargs))


@torch.compiler.assume_constant_result
def is_pointwise(name: str) -> bool:
    return _has_pointwise_tag(name)


@functools.cache
def _has_pointwise_tag(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
