"""The losses of `torch.nn.functional`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.backends.protocol import precise
from tokenloss.checks import check_integer, check_number
from tokenloss.lazy import reading, shared
from tokenloss.lazy.rules import Call, call_of, general_rule, rule
from tokenloss.lazy.values import Value
from tokenloss.losses.cross_entropy import cross_entropy
from tokenloss.losses.divergence import soft_cross_entropy
from tokenloss.operations.formulas import is_formula
from tokenloss.operations.pointwise import pointwise
from tokenloss.operations.statistics import can_diverge, divergence

_REDUCTIONS = ("mean", "sum", "none")


@rule("cross_entropy")
def _cross_entropy(
    value: Value,
    target: Any,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    check_number("label_smoothing", label_smoothing, least=0, most=1)
    if not _fits(value, weight, reduction):
        return None
    is_plain = is_formula(value, "logits", "logprobs") and (
        weight is None or not weight.requires_grad
    )
    if target.dtype.is_floating_point:
        if target.shape != value.shape:
            return None
        is_constant = isinstance(target, Tensor) and not target.requires_grad
        is_plain = is_plain and value.node.root.source.shard is None  # `target` is not split.
        if not (is_plain and is_constant and reading.goes_alone(value)):
            return _against_probs(value, target, weight, reduction, label_smoothing)
        logits: Any = reading.described(value)
        options = {"reduction": reduction, "weight": weight, "label_smoothing": label_smoothing}
        return _finished(
            value, soft_cross_entropy(logits, target.movedim(value.axis, -1), **options)
        )
    if not isinstance(target, Tensor) or tuple(target.shape) != value.tokens:
        return None
    check_integer("target", target)
    if not (is_plain and reading.goes_alone(value)):
        log_p = call_of("log_softmax", torch.log_softmax, value, value.axis)
        return _from_entries(log_p, target, weight, ignore_index, reduction, label_smoothing)
    root = value.node.root
    wanted = sorted(shared.expected_statistics(root)) if root.can_share else []
    targets = shared.Targets(target, ignore_index, root.device) if wanted else None
    loss = cross_entropy(
        reading.described(value),  # type: ignore[call-overload]
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        return_stats=wanted,
    )
    if targets is not None:
        loss, stats = loss
        shared.remember(value.node, stats, targets)
    return _finished(value, loss)


@rule("nll_loss")
def _nll_loss(
    value: Value,
    target: Any,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Any = "mean",
) -> Tensor | None:
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    if is_formula(value, "logprobs"):
        return _cross_entropy(value, target, weight, ignore_index, reduction)
    if not _fits(value, weight, reduction) or target.shape != value.tokens:
        return None
    check_integer("target", target)
    return _from_entries(value, target, weight, ignore_index, reduction, 0.0)


@general_rule("kl_div")
def _kl_div(call: Call) -> Any:
    """`KL(target || input)`."""
    options = call.named("input", "target", "reduction", "log_target")
    value, target = options["input"], options["target"]
    reduction, log_target = options.get("reduction", "mean"), options.get("log_target", False)
    if reduction not in (*_REDUCTIONS, "batchmean"):
        return None
    is_pair = is_formula(value, "logprobs") and is_formula(
        target, "logprobs" if log_target else "probs"
    )
    if reduction != "none" and is_pair and can_diverge(target, value):
        divisor = {"sum": 1, "mean": value.shape.numel(), "batchmean": value.shape[0]}[reduction]
        dtype = torch.promote_types(value.dtype, target.dtype)
        return (divergence(target, value, "sum") / divisor).to(value.device, precise(dtype))
    terms = pointwise("kl_div", _kl_terms, (value, target, log_target), {})
    if terms is None or reduction != "batchmean":
        return _reduced(terms, reduction)
    return _reduced(terms, "sum") / value.shape[0]


def _kl_terms(log_q: Tensor, p: Tensor, log_target: bool) -> Tensor:
    return F.kl_div(log_q, p, reduction="none", log_target=log_target)


@general_rule(
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
def _pointwise_loss(call: Call) -> Any:
    options = call.kwargs
    is_weighted = call.name in ("l1_loss", "mse_loss") and options.get("weight") is not None
    reduction = options.get("reduction", "mean")
    if len(call.args) != 2 or reduction not in _REDUCTIONS or is_weighted:
        return None
    terms = pointwise(call.name, call.function, call.args, options | {"reduction": "none"})
    return _reduced(terms, reduction)


def _from_entries(
    log_p: Value,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    """From each target's entry, and with smoothing from each row's sum."""
    target = target.to(log_p.device, torch.int64)
    live = target != ignore_index
    target = target.where(live, 0)
    index = log_p.shaped(target.reshape(log_p.count, 1))
    losses, mass = (
        -call_of("gather", torch.gather, log_p, log_p.axis, index).reshape(live.shape),
        live,
    )
    if weight is not None:
        mass = weight.to(losses)[target.clamp(0, len(weight) - 1)] * live
        losses = losses * mass
    if smoothing:
        rows = (
            log_p if weight is None else call_of("mul", torch.mul, log_p, _by_class(weight, log_p))
        )
        uniform = call_of("sum", torch.sum, rows, log_p.axis) / -log_p.classes
        losses = (1 - smoothing) * losses + smoothing * uniform
    losses = losses.where(live, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / mass.sum().where(live.any(), 1)


def _against_probs(
    value: Value, probs: Any, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor | None:
    log_p = call_of("log_softmax", torch.log_softmax, value, value.axis)
    if smoothing:
        probs = call_of(
            "add",
            torch.add,
            call_of("mul", torch.mul, probs, 1 - smoothing),
            smoothing / value.classes,
        )
    terms = call_of("mul", torch.mul, log_p, probs)
    if terms is not None and weight is not None:
        terms = call_of("mul", torch.mul, terms, _by_class(weight, value))
    if terms is None:
        return None
    losses = -call_of("sum", torch.sum, terms, value.axis)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _fits(value: Value, weight: Any, reduction: str) -> bool:
    is_weight = weight is None or (isinstance(weight, Tensor) and weight.shape == (value.classes,))
    return reduction in _REDUCTIONS and is_weight and value.is_class_axis(min(value.ndim - 1, 1))


def _by_class(weight: Tensor, value: Value) -> Tensor:
    return weight.view(-1, *[1] * (-1 - value.axis))


def _finished(value: Value, loss: Tensor) -> Tensor:
    return loss.to(value.device, precise(value.dtype))


def _reduced(terms: Value | None, reduction: str) -> Any:
    if terms is None or reduction == "none":
        return terms
    return call_of(reduction, torch.sum if reduction == "sum" else torch.mean, terms)
