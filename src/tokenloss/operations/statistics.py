"""Results that our kernels give: statistics of a formula's rows, single entries and divergences.

They come as `[count, K]`, on the head's device.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tokenloss.backends.protocol import precise
from tokenloss.checks import can_read
from tokenloss.lazy import reading, shared
from tokenloss.lazy.nodes import Formula, Operand
from tokenloss.lazy.positions import grid
from tokenloss.lazy.rules import Call, call_of, general_rule, rule
from tokenloss.lazy.values import Value, recorded
from tokenloss.losses.divergence import kl_divergence
from tokenloss.losses.statistics import logprobs, token_stats
from tokenloss.losses.top_k import top_k
from tokenloss.operations.formulas import is_formula, without_shift


def statistic(value: Value, name: str, ids: Tensor | None = None) -> Tensor:
    """A statistic of the logits behind a formula, or their "logit" or "logprob" at `ids`."""
    root = value.node.root
    if root.can_share:
        found = reading.read(value, name, ids, _kernel)
    else:
        found = _by_own_pass(value, name, ids)
    root.gave_raw = root.gave_raw or name in shared.RAW
    return found


def _by_own_pass(value: Value, name: str, ids: Tensor | None) -> Tensor:
    with torch.set_grad_enabled(value.is_tracked and name != "argmax"):
        ids = None if ids is None else ids.view(*value.tokens, ids.shape[1])
        found = _kernel(reading.described(value), name, ids)
        return found.reshape(value.count, found.shape[-1])


def _kernel(logits: Any, name: Any, ids: Tensor | None = None) -> Tensor:
    if ids is None:
        return getattr(token_stats(logits, stats=[name]), name)[..., None]
    if name == "logprob" and ids.shape[-1] == 1:
        return logprobs(logits, ids[..., 0])[..., None]
    stats = token_stats(logits, ids=ids)
    assert stats.id_logprobs is not None
    return (
        stats.id_logprobs if name == "logprob" else stats.id_logprobs + stats.logsumexp[..., None]
    )


def entries(value: Value, ids: Tensor) -> Tensor:
    """A formula's entries at `ids`, which are `[count, K]`. One entry always has the same bits."""
    node = value.node
    ids = ids.to(node.root.device, torch.int64)
    inside = ids.clamp(0, node.classes - 1)  # a copy, which the caller cannot change
    if can_read(ids) and not torch.equal(inside, ids):
        raise ValueError(
            f"The index or target holds {ids[inside != ids][0].item()}, but the classes run from 0 "
            f"to {node.classes - 1}. Clamp the index, and mask the result of such tokens."
        )
    found = statistic(value, "logit" if node.kind == "logits" else "logprob", inside)
    found = found if can_read(ids) else found * torch.where(inside == ids, 1.0, math.nan)
    found = found.exp() if node.kind == "probs" else found
    found = found if node.factor == 1 else found * node.factor
    found = found.to(precise(value.dtype))
    pin(value, inside, found)
    return found


def pin(value: Value, ids: Tensor, found: Tensor) -> None:
    """Notes that the caller has been given these entries. `ids` must never change."""
    node = value.node
    if (
        not torch.compiler.is_compiling()
        and found.is_floating_point()
        and not isinstance(node, Operand)
    ):
        tokens = node.root.tokens if isinstance(node, Formula) else value.count
        node.pins.add(
            node.positions, ids, found.detach().to(precise(found.dtype), copy=True), tokens
        )


def first_tokens(value: Value, index: Any) -> Value | None:
    """The tokens that a `gather` with this index reads. It may leave out the last of an axis."""
    is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    if not is_index or index.dim() != value.ndim:
        return None
    tokens = tuple(index.movedim(value.axis, -1).shape[:-1])
    if tokens == value.tokens:
        return value
    if any([size > most for size, most in zip(tokens, value.tokens, strict=True)]):
        return None
    strides = torch.empty(value.tokens, device="meta").stride()
    return value.take(grid(tokens, tuple(strides)), tokens)


def as_rows(value: Value, tensor: Tensor) -> Tensor:
    """A tensor in the value's shape, but for its number of classes, as `[count, K]`."""
    return tensor.movedim(value.axis, -1).reshape(value.count, tensor.shape[value.axis])


@rule("gather")
def _gather(value: Value, dim: int, index: Any) -> Tensor | None:
    some = first_tokens(value, index) if value.is_class_axis(dim) else None
    if some is None:
        return None
    logits, shift, sign = without_shift(some)
    if not isinstance(logits.node, Formula):
        return None
    return some.shaped(_shifted(entries(logits, as_rows(some, index)), shift, sign))


@rule("logsumexp")
def _logsumexp(value: Value, dim: Any, keepdim: bool = False) -> Tensor | None:
    logits, shift, sign = without_shift(value)
    if not is_formula(logits, "logits") or not value.is_class_axis(dim):
        return None
    found = statistic(logits, "logsumexp").to(precise(value.dtype))
    return value.shaped(_shifted(found, shift, sign), keepdim)


def _shifted(found: Tensor, shift: Value | None, sign: int) -> Tensor:
    return found if shift is None else found.add(reading.operand_rows(shift).to(found), alpha=sign)


@rule("argmax")
def _argmax(
    value: Value, dim: Any = None, keepdim: bool = False, *, axis: Any = None
) -> Tensor | None:
    if not _keeps_order(value, axis if dim is None else dim):
        return None
    return value.shaped(statistic(value, "argmax"), keepdim)


@rule("max")
def _max(value: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if not _keeps_order(value, dim):
        return None
    return torch.return_types.max(picked(value, statistic(value, "argmax"), keepdim))


@general_rule("amax", "amin")
def _extreme(call: Call) -> Tensor | None:
    known = call.named("input", "dim", "keepdim")
    value, dim, keepdim = known["input"], known.get("dim"), known.get("keepdim", False)
    if not isinstance(value.node, Formula) or not value.is_class_axis(dim) or "out" in known:
        return None
    name, function = ("max", torch.max) if call.name == "amax" else ("min", torch.min)
    untracked = value._replace(is_tracked=False, links={})
    found = call_of(name, function, untracked, value.axis, keepdim).values
    if not value.is_tracked:
        return found
    # Equal entries share the gradient, which only the rows themselves can show.
    rows = value.then(torch.amax if name == "max" else torch.amin, 1, classes=1)
    shared = value.shaped(reading.compute(rows, call.name)[0], keepdim)
    return found + (shared - shared.detach()).where(shared.isfinite(), 0)


@rule("topk")
def _topk(value: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not _keeps_order(value, dim) or not largest or not 0 < k <= value.classes:
        return None
    if k == 1:
        ids = statistic(value, "argmax")
    elif value.node.root.can_share and value.node.root.will_keep_wide:
        (ids,) = _on_strips(_likeliest, value._replace(is_tracked=False, links={}), k)
    else:
        with torch.no_grad():
            ids = top_k(reading.described(value._replace(is_tracked=False)), k).ids  # type: ignore[arg-type]
    return torch.return_types.topk(picked(value, ids.reshape(value.count, k), True))


def _likeliest(logits: Any, k: int) -> Tensor:
    return top_k(logits, k).ids


def picked(value: Value, ids: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The values and the indices that `max` and the like return."""
    return value.shaped(entries(value, ids), keepdim), value.shaped(ids, keepdim)


def _keeps_order(value: Value, dim: Any) -> bool:
    """Whether the largest entries along `dim` are those of the largest logits."""
    is_increasing = isinstance(value.node, Formula) and 0 < value.node.factor < math.inf
    return is_increasing and type(dim) is int and value.is_class_axis(dim)


def _on_strips(kernel: Any, *args: Any) -> tuple[Tensor, ...]:
    """A tokenloss function, as a step of a program. It then shares the other readers' backward."""
    return reading.compute(recorded("kernel", kernel, args, {}, 1), "a divergence")


# Divergences


def can_diverge(p: Value, q: Value) -> bool:
    """Whether one fused loss gives their KL. Either may be the student, but not both."""
    is_alike = (p.shape, p.axis, p.node.root.device) == (q.shape, q.axis, q.node.root.device)
    is_alike &= (p.node.root.source.shard is None) == (q.node.root.source.shard is None)
    return is_alike and not (_learns(p) and _learns(q))


def divergence(p: Value, q: Value, reduction: Any = "none") -> Tensor:
    """`KL(p || q)` between the softmaxes behind two formulas: `[count, 1]`, or their sum."""
    reverse = _learns(p)
    student, teacher = (p, q) if reverse else (q, p)
    teacher = teacher._replace(is_tracked=False, links={})
    is_alone = reading.goes_alone(student) and not (
        teacher.node.root.can_share and teacher.node.root.will_keep
    )
    if is_alone or not (student.node.root.can_share and reading.can_run_strips(teacher)):
        sides: Any = reading.described(student), reading.described(teacher)
        found = kl_divergence(*sides, reverse=reverse, reduction=reduction)
        return found.reshape(p.count, 1) if reduction == "none" else found
    (found,) = _on_strips(_kl, student, teacher, reverse)
    return found if reduction == "none" else found.sum()


def _kl(student: Any, teacher: Any, reverse: bool) -> Tensor:
    return kl_divergence(student, teacher, reverse=reverse, reduction="none")


def _learns(value: Value) -> bool:
    return value.is_tracked and value.node.port is not None
