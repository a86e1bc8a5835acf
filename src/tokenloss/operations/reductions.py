"""Sums, means and the like: over the classes, over tokens, or both."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss.backends.protocol import precise
from tokenloss.lazy import reading
from tokenloss.lazy.positions import broadcast, contiguous_strides, grid
from tokenloss.lazy.rules import Call, call_of, general_rule
from tokenloss.lazy.strips import Groups
from tokenloss.lazy.values import Value, filled_like, recorded
from tokenloss.operations.pointwise import pointwise
from tokenloss.operations.sums import known_sums

_FEW_TOKENS = 8  # A reduction over so many is one more step. Over more, it adds up strips.

_LOW_BITS = 2**32 - 1

# Each gives a reduction over many axes if it is applied to one axis after another.
_SEPARABLE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "nansum": torch.nansum,
    "prod": torch.prod,
    "amax": torch.amax,
    "amin": torch.amin,
    "logsumexp": torch.logsumexp,
    "any": torch.any,
    "all": torch.all,
}


@general_rule(*_SEPARABLE, "mean", "nanmean", "count_nonzero", "max", "min")
def _reduction(call: Call) -> Any:
    name, known = call.name, _named(call, "dim", "keepdim")
    if known is None or (name in ("max", "min") and known.get("dim") is not None):
        return None
    value, dtype = known.pop("input"), known.pop("dtype", None)
    dims, keepdim = _dims(value, known.pop("dim", None)), known.pop("keepdim", False)
    if known or dims is None or (dtype is not None and not dtype.is_floating_point):
        return None
    if name in ("mean", "nanmean") and not (dtype or value.dtype).is_floating_point:
        return None  # for PyTorch to refuse
    if name == "count_nonzero":
        name, value = "sum", call_of("ne", torch.ne, value, 0)
    if name == "nanmean":
        counts = reduce("sum", call_of("eq", torch.eq, value, value), dims, keepdim)
        result = call_of("div", torch.div, reduce("nansum", value, dims, keepdim), counts)
    elif name == "mean":
        result = _mean(value, dims, keepdim)
    else:
        result = reduce({"max": "amax", "min": "amin"}.get(name, name), value, dims, keepdim)
    return result if result is None or dtype is None else call_of("to", Tensor.to, result, dtype)


@general_rule("max", "min")
def _extreme_token(call: Call) -> Any:
    """Along a token axis. One pass finds each class's best token, and another takes its value."""
    known = _named(call, "dim", "keepdim")
    dims = _dims(known["input"], known["dim"]) if known and type(known.get("dim")) is int else None
    if known is None or dims is None or not known["input"].dtype.is_floating_point:
        return None
    value, keepdim, (dim,) = known["input"], known.get("keepdim", False), dims
    places = torch.arange(value.shape[dim], device=value.device)
    places = places.view(-1, *[1] * (value.ndim - 1 - dim))
    keys = pointwise("", _ranked, (value, places, 1 if call.name == "max" else -1), {})
    best = None if keys is None else reduce("amax", keys, dims, True)
    best = reading.real(best) if isinstance(best, Value) else best
    if best is None:
        return None
    ids = _LOW_BITS - (best & _LOW_BITS)
    is_best = call_of("eq", torch.eq, filled_like(value.typed(torch.int64), places), ids)
    values = reduce("sum", call_of("where", torch.where, is_best, value, 0.0), dims, keepdim)
    values = reading.real(values) if isinstance(values, Value) else values
    return getattr(torch.return_types, call.name)((values, ids if keepdim else ids.squeeze(dim)))


def _ranked(rows: Tensor, places: Tensor, sign: int) -> Tensor:
    """Integers that are in the order of `sign * rows`. Of equal entries, the first is largest."""
    bits = (sign * rows.float() + 0.0).view(torch.int32).long()
    bits = torch.where(rows.isnan(), 2**31 - 1, torch.where(bits < 0, -(bits & (2**31 - 1)), bits))
    return bits * 2**32 + (_LOW_BITS - places)


@general_rule("var", "std")
def _variance(call: Call) -> Any:
    has_dim = len(call.args) < 2 or not isinstance(call.args[1], bool)
    known = _named(call, *(("dim", "unbiased", "keepdim") if has_dim else ("unbiased",)))
    dims = None if known is None else _dims(known["input"], known.get("dim"))
    if known is None or dims is None or not known["input"].dtype.is_floating_point:
        return None
    value, keepdim, correction = (
        known["input"],
        known.get("keepdim", False),
        known.get("correction"),
    )
    correction = int(known.get("unbiased", True)) if correction is None else correction
    size, classes = math.prod([value.shape[x] for x in dims]), value.ndim + value.axis
    if classes in dims:  # Each token's own variance, and that of the tokens' means
        within, means = reading.compute(value.then(_variance_and_mean, classes=1), call.name)
        within, means = value.shaped(within), value.shaped(means)
        squares = (within + (means - means.mean(dims, True)).square()).sum(
            dims, keepdim
        ) * value.classes
    else:
        gaps = call_of("sub", torch.sub, value, _mean(value, dims, True))
        squares = reduce("sum", call_of("square", torch.square, gaps), dims, keepdim)
    result = call_of(
        "mul", torch.mul, squares, 1 / (size - correction) if size > correction else math.nan
    )
    return result if call.name == "var" else call_of("sqrt", torch.sqrt, result)


def _variance_and_mean(rows: Tensor) -> tuple[Tensor, Tensor]:
    means = rows.mean(1, keepdim=True)
    return (rows - means).square().mean(1, keepdim=True), means


@general_rule("norm", "linalg_vector_norm", "linalg_norm")
def _norm(call: Call) -> Any:
    known = _named(call, "p" if call.name == "norm" else "ord", "dim", "keepdim")
    dims = None if known is None else _dims(known["input"], known.get("dim"))
    if known is None or dims is None or known.get("dtype") is not None:
        return None
    value, order = known["input"], known.get("p", known.get("ord"))
    is_of_matrix = call.name == "linalg_norm" and order not in (None, "fro") and len(dims) > 1
    order = 2 if order in (None, "fro") else order
    if is_of_matrix or isinstance(order, str) or order == 0:
        return None
    if value.ndim + value.axis not in dims:
        if not 0 < order < math.inf:
            return None
        powers = call_of("pow", torch.pow, call_of("abs", torch.abs, value), order)
        return call_of(
            "pow", torch.pow, reduce("sum", powers, dims, known.get("keepdim", False)), 1 / order
        )
    (rows,) = reading.compute(value.then(torch.linalg.vector_norm, order, 1, classes=1), call.name)
    return torch.linalg.vector_norm(value.shaped(rows), order, dims, known.get("keepdim", False))


def reduce(name: str, value: Value, dims: tuple[int, ...], keepdim: bool) -> Any:
    """A separable reduction. It is lazy if it keeps the classes and goes over a few tokens."""
    function, classes = _SEPARABLE[name], value.ndim + value.axis
    if classes not in dims:
        return _over_tokens(name, value, dims, keepdim)
    sums = (
        known_sums(value) if name == "sum" else _known_nansums(value) if name == "nansum" else None
    )
    if sums is not None:
        rows = value.shaped(sums)
    elif name in ("amax", "amin", "logsumexp") and len(dims) > 1:  # A kernel may give these too.
        rows = call_of(name, function, value, value.axis, True)
    else:
        rows = value.shaped(reading.compute(value.then(function, 1, classes=1), name)[0])
    if rows.is_floating_point():
        rows = rows.to(precise(value.dtype))
    for dim in sorted(dims, reverse=True) if name == "prod" else ():
        rows = rows.prod(dim, keepdim)
    return rows if name == "prod" else function(rows, dims, keepdim)


def _known_nansums(value: Value) -> Tensor | None:
    """The plain sums, unless one is NaN. Then only the rows themselves show what to leave out."""
    sums = None if torch.compiler.is_compiling() else known_sums(value)
    return None if sums is None or sums.isnan().any() else sums


def _mean(value: Value, dims: tuple[int, ...], keepdim: bool) -> Any:
    sums, size = reduce("sum", value, dims, keepdim), math.prod([value.shape[x] for x in dims])
    return None if sums is None else call_of("div", torch.div, sums, size)


def _over_tokens(name: str, value: Value, dims: tuple[int, ...], keepdim: bool) -> Any:
    classes, strides = value.ndim + value.axis, contiguous_strides(value.tokens)
    axes = [x - (x > classes) for x in dims]
    kept = tuple([1 if at in axes else size for at, size in enumerate(value.tokens)])
    tokens = kept if keepdim else tuple([x for at, x in enumerate(kept) if at not in axes])
    axis = value.axis if keepdim else value.axis + sum([x > classes for x in dims])
    size = math.prod([value.tokens[x] for x in axes])
    if 0 < size <= _FEW_TOKENS:
        starts = [0]
        for at in axes:
            starts = [x + y * strides[at] for x in starts for y in range(value.tokens[at])]
        parts = [value.take(grid(kept, strides, start), tokens) for start in starts]
        dtype = _SEPARABLE[name](value.probe()[None], 0).dtype
        result = recorded(
            name + " of a few", _of_stack, (_SEPARABLE[name], *parts), {}, value.classes
        )
        return result._replace(axis=axis).typed(dtype)
    if name in ("any", "all"):
        hits = call_of(
            "ne" if name == "any" else "eq", torch.ne if name == "any" else torch.eq, value, 0
        )
        counts = _over_tokens("sum", hits, dims, keepdim)
        return counts != 0 if name == "any" else counts == 0
    if name == "nansum":
        return _over_tokens(
            "sum",
            call_of("where", torch.where, call_of("isnan", torch.isnan, value), 0.0, value),
            dims,
            keepdim,
        )
    if name == "logsumexp" and size:
        top = _over_tokens("amax", value._replace(is_tracked=False, links={}), dims, True)
        top = top.where(top.isfinite(), 0).to(precise(top.dtype))
        masses = call_of("exp", torch.exp, call_of("sub", torch.sub, value, top))
        return _over_tokens("sum", masses, dims, keepdim).log() + (
            top if keepdim else top.squeeze(dims)
        )
    is_extreme = name in ("amax", "amin") and size > 0 and value.dtype != torch.bool
    if name != "sum" and (not is_extreme or value.is_tracked):
        return None
    index = broadcast(kept, value.tokens).tensor(value.home.device)
    (rows,) = reading.compute(value, name, Groups(index, math.prod(kept), name))  # type: ignore[arg-type]
    rows = rows.to(precise(value.dtype)) if rows.is_floating_point() else rows
    return value._replace(tokens=tokens, axis=axis).shaped(rows)


def _of_stack(function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    return function(torch.stack(parts), 0)


def _named(call: Call, *positional: str) -> dict[str, Any] | None:
    """The arguments by name, if the first is lazy."""
    if not call.args or not isinstance(call.args[0], Value) or len(call.args) > 1 + len(positional):
        return None
    known = dict(zip(("input", *positional), call.args, strict=False))
    for key, x in call.kwargs.items():
        if x is not None:
            known[{"axis": "dim", "keepdims": "keepdim"}.get(key, key)] = x
    return known


def _dims(value: Value, dim: Any) -> tuple[int, ...] | None:
    """Distinct axes, counted from the front."""
    dims = dim if isinstance(dim, (list, tuple)) else [dim]
    if dim is None or not dims:
        return tuple(range(value.ndim))
    if not all([type(x) is int and -value.ndim <= x < value.ndim for x in dims]):
        return None
    found = tuple(sorted([x % value.ndim for x in dims]))
    return found if len(set(found)) == len(found) else None
