"""Takes the tensors out of nested named tuples, for an operator or for autograd, and back."""

import functools
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MARKS = {"tensor": ..., "int": int, "float": float}
_PLAIN = frozenset((bool, int, float, str))  # found faster than `isinstance` rules out a tensor


class Packed(NamedTuple):
    layout: str
    tensors: list[Tensor]
    ints: list[int]
    floats: list[float]


def pack(tree: tuple) -> Packed:
    """Written so that Dynamo can trace it. Numbers stay out of the layout: they may be symbolic."""
    tensors, floats = [], []
    ints: list[Any] = []

    def visit(node: Any) -> str:
        if node is None or isinstance(node, bool):
            return "null" if node is None else "true" if node else "false"
        if isinstance(node, str):
            return f'"{node}"'
        if isinstance(node, torch.dtype):
            return f'["dtype", "{str(node)[6:]}"]'
        if isinstance(node, tuple):
            kind = type(node)
            name = "tuple" if kind is tuple else f"{kind.__module__}:{kind.__name__}"
            return "[" + ", ".join([f'"{name}"'] + [visit(child) for child in node]) + "]"
        if isinstance(node, Tensor):
            tensors.append(node.detach())
            return '["tensor"]'
        if isinstance(node, (int, torch.SymInt)):
            ints.append(node)
            return '["int"]'
        floats.append(node)
        return '["float"]'

    return Packed(visit(tree), tensors, ints, floats)


def unpack(layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]) -> Any:
    return put_back(_skeleton(layout), iter(tensors), {int: iter(ints), float: iter(floats)})


@functools.lru_cache(maxsize=256)
def _skeleton(layout: str) -> Any:
    """The packed tree as `set_aside` gives it, with `int` or `float` in place of each number."""

    def visit(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        name, *children = node
        if name in _MARKS:
            return _MARKS[name]
        if name == "dtype":
            return getattr(torch, children[0])
        if name == "tuple":
            return tuple(map(visit, children))
        module, kind = name.split(":")
        return getattr(sys.modules[module], kind)._make(map(visit, children))

    return visit(json.loads(layout))


def set_aside(tree: tuple, tensors: list[Tensor | None]) -> Any:
    """`tree` with `...` for each tensor, which goes to `tensors`. It is far faster than `pack`."""
    leaves = list(tree)
    for place, leaf in enumerate(tree):
        if leaf is None:
            continue
        if isinstance(leaf, tuple):
            leaves[place] = set_aside(leaf, tensors)
        elif type(leaf) not in _PLAIN and isinstance(leaf, Tensor):
            # An inference tensor has no version by which autograd could see that it was changed.
            tensors.append(leaf.clone() if leaf.is_inference() else leaf)
            leaves[place] = ...
    return tuple.__new__(type(tree), leaves)


def put_back(tree: tuple, tensors: Iterator[Tensor | None], numbers: Any = None) -> Any:
    leaves = list(tree)
    for place, leaf in enumerate(tree):
        if leaf is ...:
            leaves[place] = next(tensors)
        elif leaf is int or leaf is float:
            leaves[place] = next(numbers[leaf])
        elif isinstance(leaf, tuple):
            leaves[place] = put_back(leaf, tensors, numbers)
    return tuple.__new__(type(tree), leaves)
