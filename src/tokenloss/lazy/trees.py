"""Finds and replaces objects in nested arguments and model outputs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LEAVES = (Tensor, int, float, str, torch.dtype, torch.device, slice)


def found_in(tree: Any, kind: type) -> list[Any]:
    """Each `kind` in nested containers."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, (dict, list, tuple)):
        found = []
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, kind):
                found.append(item)
            elif item is not None and not isinstance(item, _LEAVES):
                found += found_in(item, kind)
        return found
    if tree is None or tree is ... or isinstance(tree, _LEAVES):
        return []
    if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__"):
        return [x for x in vars(tree).values() if isinstance(x, kind)]
    return []


def replace(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Nested containers with each `kind` changed. Containers that hold none are not rebuilt."""
    if isinstance(tree, kind):
        return change(tree)
    if not found_in(tree, kind):
        return tree
    if isinstance(tree, dict):
        return type(tree)(**{key: replace(value, kind, change) for key, value in tree.items()})
    if dataclasses.is_dataclass(tree):
        fields = replace(vars(tree), kind, change)
        return dataclasses.replace(tree, **fields)  # type: ignore[type-var]
    items = [replace(item, kind, change) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
