"""`logits[index]` with tensors in the index: for tokens, for classes, or for single entries."""

from typing import Any

import torch
from torch import Tensor

from tokenloss.lazy import reading
from tokenloss.lazy.folding import some_classes
from tokenloss.lazy.indices import is_basic, items_of
from tokenloss.lazy.positions import Classes, listed
from tokenloss.lazy.rules import call_of, rule
from tokenloss.lazy.values import Value
from tokenloss.operations.classes import chosen_classes
from tokenloss.operations.tokens import moved


@rule("indexing")
def _index(value: Value, index: Any) -> Value | Tensor | None:
    parts = split_index(value, index)
    if parts is None:
        return None
    tokens, classes = parts
    if isinstance(classes, slice):
        some = some_classes(at_tokens(value, tokens), Classes.of(classes, value.classes))
        is_last = some is not None and some.is_small and not value.is_small
        return reading.real(some) if is_last and reading.can_run_strips(some) else some  # type: ignore[arg-type]
    if is_class_list(tokens, classes):
        return chosen_classes(at_tokens(value, tokens), class_ids(value, classes))
    numbers, ids = single_entries(value, tokens, classes)
    rows = value.take(listed(numbers), numbers.shape)
    return call_of("gather", torch.gather, rows, -1, ids.to(value.device)[..., None])[..., 0]


def split_index(value: Value, index: Any) -> tuple[tuple, Any] | None:
    """The items for the token axes and the item for the class axis, if they can be told apart."""
    if value.axis != -1 or isinstance(index, Value):
        return None
    if type(index) is tuple and any([isinstance(x, Value) for x in index]):
        return None
    items = list(items_of(index))
    if not all([_is_known(x) for x in items]) or sum([x is ... for x in items]) > 1:
        return None
    spare = value.ndim - sum([_axes_taken(item) for item in items])
    if spare < 0:
        raise IndexError(f"too many indices for logits of dimension {value.ndim}: {index!r}")
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    items = [x.to(value.home.device) if isinstance(x, Tensor) else x for x in items]
    *tokens, classes = items[:at] + [slice(None)] * spare + items[at + 1 :]
    return (tuple(tokens), classes) if _axes_taken(classes) == 1 else None


def at_tokens(value: Value, items: tuple) -> Value:
    if all([isinstance(x, slice) and (x.start, x.stop, x.step) == (None,) * 3 for x in items]):
        return value
    numbers = value.numbered()[items]
    is_distinct = all([not isinstance(x, Tensor) or x.dtype == torch.bool for x in items])
    # One token of each sequence, as in `logits[torch.arange(B), lengths - 1]`
    is_last = (
        sum([isinstance(x, Tensor) for x in items]) > 1 and numbers.shape[:-1] == value.tokens[:-1]
    )
    return moved(value, numbers, is_distinct)._replace(is_small=value.is_small or is_last)


def is_class_list(tokens: tuple, classes: Any) -> bool:
    """Whether the index picks the same classes of every token, and leaves them on the last axis."""
    return isinstance(classes, Tensor) and classes.dim() == 1 and is_basic(tokens)


def class_ids(value: Value, classes: Tensor) -> Tensor:
    """This resolves masks and negative ids, and checks the range."""
    return torch.arange(value.classes, device=classes.device)[classes]


def single_entries(value: Value, tokens: tuple, classes: Any) -> tuple[Tensor, Tensor]:
    """The token and the class of each entry. Neither expansion takes memory."""
    items, ids = (*tokens, classes), torch.arange(value.classes, device=value.home.device)
    return value.numbered().expand(value.shape)[items], ids.expand(value.shape)[items]


def _is_known(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.dim() > 0 and item.dtype in (torch.bool, torch.int32, torch.int64)
    return is_basic((item,))


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.dim() if isinstance(item, Tensor) and item.dtype == torch.bool else 1
