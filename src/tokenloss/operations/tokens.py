"""Operations that copy, join or pad tokens. They are run on the tokens' numbers, not on rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.lazy.nodes import joined
from tokenloss.lazy.positions import listed, run
from tokenloss.lazy.rules import Call, general_rule
from tokenloss.lazy.values import Value, cast, combined, filled_like, lifted, recorded
from tokenloss.operations.classes import on_rows
from tokenloss.operations.rewrites import is_same_along


def moved(value: Value, numbers: Tensor, is_distinct: bool = False) -> Value:
    """The tokens whose numbers these are. Like `value.numbered()`, they have a class axis."""
    numbers = numbers.squeeze(value.axis)
    return value.take(listed(numbers.contiguous(), is_distinct), numbers.shape)


@general_rule("flip", "roll", "repeat_interleave", "index_select", "repeat", "tile")
def _move(call: Call) -> Value | None:
    name, (value, *args) = call.name, call.args
    if not isinstance(value, Value) or any([isinstance(x, Value) for x in args]):
        return None
    if name in ("repeat", "tile", "flip") and args and not isinstance(args[0], (tuple, list)):
        args = [args]
    place = {"flip": 0, "index_select": 0}.get(name, 1)
    dims = call.kwargs.get(
        "dim", call.kwargs.get("dims", args[place] if place < len(args) else None)
    )
    if name in ("repeat", "tile"):
        counts = args[0] if args else dims
        if counts is None or (len(counts) >= -value.axis and counts[value.axis] != 1):
            return None
    elif dims is None or dims == [] or any([value.is_class_axis(x) for x in _several(dims)]):
        return None
    numbers = value.numbered().to(value.device)
    return moved(
        value,
        call.function(numbers, *args, **call.kwargs).to(value.home.device),
        name in ("flip", "roll"),
    )


@general_rule("gather", "take_along_dim")
def _gather_tokens(call: Call) -> Value | None:
    """With an index that is the same for every class."""
    order = ("input", "dim", "index") if call.name == "gather" else ("input", "indices", "dim")
    known = call.named(*order)
    value, dim, index = known["input"], known.get("dim"), known.get("index", known.get("indices"))
    if not isinstance(value, Value) or not isinstance(index, Tensor) or index.dim() != value.ndim:
        return None
    if dim is None or value.is_class_axis(dim):
        return None
    size = index.shape[value.axis]
    is_same = size == value.classes and is_same_along(index, value.axis)
    if not (is_same or (call.name != "gather" and size == 1)):
        return None
    index, numbers = index.narrow(value.axis, 0, 1).to(value.home.device), value.numbered()
    found = (
        numbers.gather(dim, index) if call.name == "gather" else numbers.take_along_dim(index, dim)
    )
    is_last = index.shape[dim] == 1 and dim % value.ndim == value.ndim - 2
    return moved(value, found)._replace(is_small=value.is_small or is_last)


@general_rule("cat", "stack")
def _join(call: Call) -> Value | None:
    known = call.named("tensors", "dim")
    tensors, dim = list(known["tensors"]), known.get("dim", known.get("axis", 0))
    like = next(x for x in tensors if isinstance(x, Value))
    if call.name == "cat":
        tensors = [x for x in tensors if x.shape != (0,)]
    stand_ins = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors]
    result = (torch.cat if call.name == "cat" else torch.stack)(stand_ins, dim)
    values = [_as_value(x, like) for x in tensors]
    if any([x.axis != like.axis or x.device != like.device for x in values]):
        return None
    values, dim = [cast(x, result.dtype) for x in values], dim % result.dim()
    if call.name == "cat" and like.is_class_axis(dim):
        value = recorded("cat", _side_by_side, tuple(values), {}, result.shape[dim])
        return value._replace(home=like.home)
    numbers, start = [], 0
    for each in values:
        numbers.append(each.numbered().to(like.home.device) + start)
        start += each.count
    numbered = (torch.cat if call.name == "cat" else torch.stack)(numbers, dim)
    is_behind = call.name == "stack" and dim > like.ndim + like.axis
    return moved(concatenated(values, like)._replace(axis=like.axis - is_behind), numbered, True)


def concatenated(values: Sequence[Value], like: Value) -> Value:
    """All their tokens, one after another."""
    node = joined([x.rows for x in values], like.home.device)
    return combined(values, node)._replace(tokens=(node.positions.count,), home=like.home)


@general_rule("pad")
def _pad(call: Call) -> Any:
    known = call.named("input", "pad", "mode", "value")
    value, amounts, fill = known["input"], list(known["pad"]), known.get("value") or 0
    if known.get("mode", "constant") != "constant":
        return None
    at = 2 * (-1 - value.axis)
    if any(own := amounts[at : at + 2]):
        amounts[at : at + 2] = 0, 0
        value = on_rows(Call("pad", F.pad, (value, tuple(own)), {"value": fill}), value)
        if isinstance(value, Tensor):
            return F.pad(value, amounts, value=fill)
    if not any(amounts):
        return value._replace()
    one = value._replace(node=value.node.but(positions=run(1)), tokens=(1,) * len(value.tokens))
    both = concatenated([value, filled_like(one, fill)], value)
    return moved(both, F.pad(value.numbered(), amounts, value=value.count))


def _as_value(tensor: Value | Tensor, like: Value) -> Value:
    if isinstance(tensor, Value):
        return tensor
    tokens = tuple(tensor.movedim(like.axis, -1).shape[:-1])
    return lifted(tensor, like._replace(tokens=tokens))._replace(device=tensor.device)


def _side_by_side(*rows: Tensor) -> Tensor:
    return torch.cat(rows, 1)


def _several(dims: Any) -> Sequence[Any]:
    return dims if isinstance(dims, (tuple, list)) else [dims]
