"""Operations along the classes. Each is PyTorch's own function, run on a strip of rows."""

from typing import Any

import torch
from torch import Tensor

from tokenloss.backends.protocol import precise
from tokenloss.lazy import reading
from tokenloss.lazy.folding import some_classes
from tokenloss.lazy.nodes import Formula, Operand
from tokenloss.lazy.rules import Call, call_of, general_rule, rule
from tokenloss.lazy.values import Value, recorded, whole
from tokenloss.operations.pointwise import aligned, broadcast_like
from tokenloss.operations.statistics import as_rows, first_tokens, picked, pin

_NO_DEFAULT = object()
# The place of `dim` among the arguments, and its default.
_DIM: dict[str, tuple[int, Any]] = {
    **dict.fromkeys(
        """softmax log_softmax softmin cumsum cumprod logcumsumexp cummax cummin max min argmax
        argmin median nanmedian scatter scatter_add scatter_reduce gather index_fill index_add
        index_copy""".split(),  # noqa: SIM905
        (1, _NO_DEFAULT),
    ),
    **dict.fromkeys(("sort", "argsort", "mode"), (1, -1)),
    **dict.fromkeys(("topk", "kthvalue", "diff"), (2, -1)),
    **dict.fromkeys(("roll", "repeat_interleave"), (2, _NO_DEFAULT)),
    "flip": (1, _NO_DEFAULT),
    "normalize": (2, 1),
    "cosine_similarity": (2, 1),
}
_PICKING = ("max", "min", "median", "nanmedian", "mode", "topk", "kthvalue")
_TAKING_A_LIST = ("index_fill", "index_add", "index_copy", "repeat_interleave")


@general_rule(*_DIM)
def _along_classes(call: Call) -> Any:
    tensors = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, (Value, Tensor))]
    like: Any = next(x for x in tensors if isinstance(x, Value))
    dim, call = _along_last_axis(call)
    if not like.is_class_axis(dim):
        return None
    index = tensors[1] if call.name == "gather" and isinstance(tensors[1], Tensor) else None
    if index is not None:
        like = first_tokens(like, index)
        call = call._replace(args=(like, *call.args[1:]))
    elif call.name == "cosine_similarity":
        like = broadcast_like(tensors)
    if like is None:
        return None

    def operand(x: Any) -> Any:
        if not isinstance(x, (Value, Tensor)):
            return x
        is_list = x.ndim == 1 and call.name in _TAKING_A_LIST and not x.dtype.is_floating_point
        if isinstance(x, Tensor) and (x.ndim == 0 or is_list):
            return whole(x, like)
        fits = call.name == "cosine_similarity" or _has_tokens_of(x, like)
        if (
            fits
            and "scatter" in call.name
            and x.dtype.is_floating_point
            and like.dtype.is_floating_point
        ):
            return aligned(x, like)._replace(dtype=like.dtype)  # Fused results are float32.
        return aligned(x, like) if fits else NotImplemented

    args = tuple([operand(x) for x in call.args])
    kwargs = {key: operand(x) for key, x in call.kwargs.items()}
    if any([x is NotImplemented for x in (*args, *kwargs.values())]):
        return None
    call, is_picking = call._replace(args=args, kwargs=kwargs), call.name in _PICKING
    if is_picking and isinstance(like.node, Formula):  # The values must equal those of `gather`.
        untracked = like._replace(is_tracked=False, links={})
        found = on_rows(call._replace(args=(untracked, *args[1:])), like, is_small=True)
        has_axis = found[1].ndim == like.ndim
        ids = as_rows(like, found[1] if has_axis else found[1].unsqueeze(like.axis))
        return type(found)(picked(like, ids.to(like.home.device), has_axis))
    result = on_rows(call, like, is_picking or index is not None)
    if index is not None:
        _pin(like, result, index)
    elif is_picking:
        _pin(like, *result)
    return result


def _along_last_axis(call: Call) -> tuple[Any, Call]:
    """The call's `dim`, and the same call with -1 in its place."""
    args, kwargs = list(call.args), dict(call.kwargs)
    if call.name == "flip" and len(args) > 2:
        args[1:] = [args[1:]]
    place, default = _DIM[call.name]
    key = next((x for x in ("dim", "dims", "axis") if x in kwargs), None)
    dim = kwargs[key] if key else args[place] if place < len(args) else default
    last = (-1,) if isinstance(dim, (tuple, list)) else -1
    if key or place >= len(args):
        kwargs[key or "dim"] = last
    else:
        args[place] = last
    return dim, call._replace(args=tuple(args), kwargs=kwargs)


def _has_tokens_of(x: Value | Tensor, like: Value) -> bool:
    if x.ndim != like.ndim or (isinstance(x, Value) and x.axis != like.axis):
        return False
    return x.shape == like.shape_with(x.shape[like.axis])


def _pin(like: Value, values: Tensor, ids: Tensor) -> None:
    if values.ndim < like.ndim:
        values, ids = values.unsqueeze(like.axis), ids.unsqueeze(like.axis)
    device = like.home.device
    pin(
        like,
        as_rows(like, ids).to(device, torch.int64, copy=True),
        as_rows(like, values).to(device),
    )


def on_rows(call: Call, like: Value, is_small: bool = False) -> Any:
    """Runs a function of `[rows, classes]` matrices. A result with far fewer classes is real."""
    shown = call.function(*map(_probe, call.args), **{k: _probe(x) for k, x in call.kwargs.items()})
    outputs = (shown,) if isinstance(shown, Tensor) else tuple(shown)
    has_classes = outputs[0].dim() > 1
    classes = outputs[0].shape[1] if has_classes else 1
    value = recorded(call.name, call.function, call.args, call.kwargs, classes)
    value = value._replace(axis=like.axis, device=like.device, home=like.home)
    results: list[Any] = []
    if is_small or 2 * classes <= like.classes or not has_classes:
        for rows, output in zip(reading.compute(value, call.name), outputs, strict=True):
            dtype = precise(output.dtype) if output.is_floating_point() else output.dtype
            results.append(value.shaped(rows.to(dtype), has_classes))
    elif isinstance(shown, Tensor):
        results.append(value.typed(shown.dtype))
    else:
        results += [value.then(_item, at).typed(x.dtype) for at, x in enumerate(outputs)]
    return results[0] if isinstance(shown, Tensor) else type(shown)(results)


def _probe(argument: Any) -> Any:
    """What a function gets in place of a value, to show the shape and the dtype of its result."""
    if not isinstance(argument, Value):
        return argument
    node = argument.node
    is_whole = isinstance(node, Operand) and node.shape is not None
    return node.root.values.inputs.view(node.shape) if is_whole else argument.probe()


def _item(results: tuple, at: int) -> Tensor:
    return results[at]


@general_rule("take_along_dim")
def _take_along_dim(call: Call) -> Any:
    known = call.named("input", "indices", "dim")
    value, index, dim = known["input"], known["indices"], known.get("dim", ())
    if not isinstance(value, Value) or not value.is_class_axis(dim) or index.ndim != value.ndim:
        return None
    if isinstance(index, Tensor):
        sizes = [1 if at == dim % value.ndim else x for at, x in enumerate(index.shape)]
        like = broadcast_like([value, index.new_empty(()).expand(sizes)])
        if like is None:
            return None
        index = index.where(index >= 0, index + value.classes)
        value, index = like, index.expand(like.shape_with(index.shape[dim]))
    return call_of("gather", torch.gather, value, dim, index)


@rule("index_select")
def _index_select(value: Value, dim: int, index: Any) -> Any:
    if not value.is_class_axis(dim) or not isinstance(index, Tensor) or index.dim() != 1:
        return None
    return chosen_classes(
        value, torch.arange(value.classes, device=index.device).index_select(0, index)
    )


def chosen_classes(value: Value, ids: Tensor) -> Value | Tensor | None:
    """`ids` is a private vector of valid classes. A few of them need no matmul."""
    ids = ids.to(value.home.device)
    if not value.are_few(len(ids)) or value.home.source.shard is not None:
        return some_classes(value, ids)
    index = value.shaped(ids.expand(value.count, len(ids)))
    return call_of("gather", torch.gather, value, value.axis, index).to(value.dtype)


@general_rule("layer_norm", "rms_norm")
def _norm(call: Call) -> Any:
    value, shape = call.args[:2]
    if not isinstance(value, Value) or value.axis != -1 or tuple(shape) != (value.classes,):
        return None
    if any([isinstance(x, Value) for x in (*call.args[1:], *call.kwargs.values())]):
        return None
    args = tuple([whole(x, value) if isinstance(x, Tensor) else x for x in call.args])
    kwargs = {
        key: whole(x, value) if isinstance(x, Tensor) else x for key, x in call.kwargs.items()
    }
    return on_rows(call._replace(args=args, kwargs=kwargs), value)
