"""The items of an index, as PyTorch reads them."""

import operator
from typing import Any

import torch
from torch import Tensor


def items_of(index: Any) -> tuple:
    """Each item as an int, a slice of ints, None, `...`, a bool or a tensor. Lazy ones stay."""
    if type(index) is list and len(index) < 32 and any([_is_item(x) for x in index]):
        index = tuple(index)  # PyTorch takes such a list for a tuple.
    return tuple([_normalized(x) for x in (index if type(index) is tuple else (index,))])


def is_basic(items: tuple) -> bool:
    """Whether indexing a tensor with these gives a view of it."""
    plain = (int, slice, torch.SymInt)
    return all(
        [x is None or x is ... or (isinstance(x, plain) and not isinstance(x, bool)) for x in items]
    )


def _is_item(entry: Any) -> bool:
    return entry is None or entry is ... or isinstance(entry, (Tensor, slice, list, tuple, range))


def _normalized(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*[_bound(x) for x in (item.start, item.stop, item.step)])
    if item is None or item is ... or isinstance(item, (int, torch.SymInt)):
        return item
    if type(item) is not Tensor and hasattr(item, "materialize"):
        return item
    if isinstance(item, (list, tuple, range)) and not item:
        return torch.empty(0, dtype=torch.int64)
    item = torch.as_tensor(item)
    return int(item) if item.dim() == 0 and item.dtype in (torch.int32, torch.int64) else item


def _bound(bound: Any) -> Any:
    is_plain = bound is None or isinstance(bound, (int, torch.SymInt))
    return bound if is_plain else operator.index(bound)
