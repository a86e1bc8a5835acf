"""`fill_`, `copy_` and `logits[index] = x`. Each rule gives the logits as they are afterwards."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.lazy.folding import some_classes
from tokenloss.lazy.memory import overlaid
from tokenloss.lazy.pins import latest_by_row
from tokenloss.lazy.positions import Classes, listed
from tokenloss.lazy.rules import call_of, rule
from tokenloss.lazy.values import Value, combined, filled_like, lifted, whole
from tokenloss.operations.indexing import (
    at_tokens,
    class_ids,
    is_class_list,
    single_entries,
    split_index,
)


@rule("copy", "fill")
def _fill(value: Value, source: Any, non_blocking: bool = False) -> Value | None:
    if isinstance(source, (Value, Tensor)):
        extra = max(source.ndim - value.ndim, 0)
        is_alike = isinstance(source, Tensor) or (source.axis, source.classes) == (
            value.axis,
            value.classes,
        )
        if not is_alike or any(x != 1 for x in source.shape[:extra]):
            return None
        if torch.broadcast_shapes(value.shape, source.shape[extra:]) != value.shape:
            return None
        source = (
            source[(0,) * extra]
            if isinstance(source, Tensor)
            else source._replace(tokens=source.tokens[extra:])
        )
    return filled_like(value, source)


@rule("zero")
def _zero(value: Value) -> Value | None:
    return _fill(value, 0)


@rule("assignment")
def _assign(value: Value, index: Any, source: Any) -> Value | None:
    is_scalar = not isinstance(source, (Value, Tensor)) or source.ndim == 0
    if (
        isinstance(index, (Value, Tensor))
        and index.dtype == torch.bool
        and index.shape == value.shape
    ):
        return (
            call_of("masked_fill", torch.masked_fill, value, index, source) if is_scalar else None
        )
    parts = None if torch.compiler.is_compiling() else split_index(value, index)
    if parts is None:
        return None
    tokens, classes = parts
    if not isinstance(classes, slice) and not is_class_list(tokens, classes):
        return (
            None if isinstance(source, Value) else _assign_entries(value, tokens, classes, source)
        )
    old = at_tokens(value, tokens)
    is_slice = isinstance(classes, slice)
    ids: Any = Classes.of(classes, value.classes) if is_slice else class_ids(value, classes)
    like = some_classes(old, ids, may_fold=False)
    new = None if like is None else _fill(like, source)
    if new is None:
        return None
    if not is_slice:
        new = old.then(torch.index_copy, 1, whole(ids, old), new)  # type: ignore[arg-type]
    elif new.classes != old.classes:
        new = old.then(torch.slice_scatter, new, 1, ids.start, ids.stop, ids.step)
    return new if old is value else _with_rows(value, value.numbered()[tokens].flatten(), new)


def _assign_entries(value: Value, tokens: tuple, classes: Any, source: Any) -> Value:
    """As in `logits[rows, target] = 0`. Only the tokens that it touches get a further step."""
    numbers, ids = single_entries(value, tokens, classes)
    amounts = torch.as_tensor(source, dtype=value.dtype).to(ids.device).expand(ids.shape).flatten()
    touched, rows = numbers.flatten().unique(return_inverse=True)
    old = value.take(listed(touched, is_distinct=True), touched.shape)
    table = latest_by_row(rows, ids.flatten(), amounts, len(touched), value.classes)
    return _with_rows(value, touched, old.then(_put, *[lifted(x, old) for x in table]))


def _put(rows: Tensor, ids: Tensor, amounts: Tensor) -> Tensor:
    """An id of -1 is padding, which goes to a spare column."""
    return F.pad(rows, (0, 1)).scatter(1, ids.where(ids >= 0, rows.shape[1]), amounts)[:, :-1]


def _with_rows(value: Value, places: Tensor, new: Value) -> Value:
    return combined([value, new], overlaid(value.rows, places, new.rows))
