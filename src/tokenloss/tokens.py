"""Which tokens count: targets, masks, shifting and the mean's divisor."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss import engine
from tokenloss.backends.protocol import Divisor, LogitsSource, Stats, TokenInputs, filled, precise
from tokenloss.checks import (
    can_read,
    check_bool,
    check_choice,
    check_constant,
    check_divisor,
    check_has_classes,
    check_int,
    check_integer,
    check_number,
    check_tensor,
    describe,
)
from tokenloss.engine.sampled import draw_uniform
from tokenloss.engine.spec import LossSpec, Objective, Options, Reduction
from tokenloss.lazy.real_gradient import note_results
from tokenloss.logits import Logits, unwrap

_NO_LOGITS: Any = None


class Tokens:
    """A loss's tokens, checked and laid out flat.

    With `shift`, it is the targets that move, and the last position is masked. The logits stay
    whole, so that neither they nor their gradient is copied.
    """

    def __init__(
        self,
        logits: Logits | Tensor,
        target: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        ignore_index: int = -100,
        temperature: float | Tensor = 1.0,
        shift: bool = False,
        names: tuple[str, str] = ("logits", "target"),
    ) -> None:
        self.source, self.options = unwrap(logits, names[0])
        if isinstance(logits, Tensor):
            check_has_classes(names[0], logits)
        self.shape = self.source.inputs.shape[:-1]
        self.device, self.dtype = self.source.inputs.device, precise(self.source.dtype)
        check_bool("shift", shift)
        self.shift = shift
        if shift and not self.shape:
            raise ValueError("shift=True needs a token axis, but logits has only classes.")

        self.mask: Tensor | None = None if mask is None else self.flat("mask", mask)
        if self.mask is not None and self.mask.dtype != torch.bool:
            self.mask = self.mask != 0
        self._live = self.mask if target is None else None
        self.target: Tensor | None = None
        self.ignore_index: int | None = None
        if target is not None:
            self._set_target(names[1], target, ignore_index)
        self.temperature = self.temperatures("temperature", temperature)

    @property
    def live(self) -> Tensor | None:
        """Which tokens count, or None if all do. The engine never asks, and saves a launch."""
        if self._live is None and self.target is not None:
            kept = self.target.ne(self.ignore_index or 0)
            self._live = kept if self.mask is None else self.mask & kept
        return self._live

    @property
    def may_be_masked(self) -> bool:
        return self.target is not None or self.mask is not None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def flat(self, name: str, values: Tensor, *, last: int = 0, shifts: bool = True) -> Tensor:
        """A per-token input as a vector on the logits' device. A shift puts `last` at each end."""
        check_tensor(name, values)
        if values.shape != self.shape:
            if values.shape != (*self.shape, 1):
                raise ValueError(self._mismatch(name, values))
            values = values[..., 0]
        if values.device != self.device:
            values = values.to(self.device)
        if shifts and self.shift and self.shape[-1]:
            values = F.pad(values[..., 1:], (0, 1), value=last)
        return (values if values.dim() == 1 else values.reshape(-1)).contiguous()

    def per_token(self, name: str, values: Tensor) -> Tensor:
        """A per-token input as a vector of floats, with zeros for the masked tokens."""
        return self.blank(self.flat(name, values).to(self.dtype))

    def blank(self, values: Tensor, fill: float = 0) -> Tensor:
        """`values`, one row per token, with `fill` for the masked ones."""
        if self.live is None:
            return values
        live = self.live if values.dim() == 1 else self.live.view(-1, *[1] * (values.dim() - 1))
        return values.where(live, bool(fill) if values.dtype == torch.bool else fill)

    def constant(self, value: float) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ones(self.count, dtype=self.dtype, device=self.device) * value
        return torch.full((self.count,), value, dtype=self.dtype, device=self.device)

    def number(self, value: float) -> Any:
        """A number that may change from step to step. Only as a factor does it not recompile."""
        if torch.compiler.is_compiling():
            return torch.ones((), dtype=self.dtype, device=self.device) * value
        return value

    def unflatten(self, values: Tensor) -> Tensor:
        """Per-token results in the shape of the token axes."""
        if len(self.shape) == 1 and not self.shift:
            return values.contiguous()
        values = values.view((*self.shape, *values.shape[1:]))
        if self.shift:
            values = values.narrow(len(self.shape) - 1, 0, max(self.shape[-1] - 1, 0))
        # FSDP loses its hook on a view that is then changed in place.
        return values.clone() if values.requires_grad else values.contiguous()

    def spec(
        self,
        differentiable: tuple[str, ...],
        reported: tuple[str, ...] = (),
        ids: Tensor | None = None,
    ) -> LossSpec:
        uniform = draw_uniform(self.source, self.options) if differentiable else None
        token_inputs = TokenInputs(self.mask, self.target, self.temperature, ids, uniform)
        return LossSpec(
            self.source,
            self.options,
            token_inputs,
            differentiable,
            reported,
            ignore_index=self.ignore_index,
        )

    def weigh_classes(self, class_weight: Tensor) -> Tensor:
        """Sets the weights of `Stats.weighted_logit`. Returns their mean over the classes."""
        self.source = self.source._replace(class_weight=class_weight[self.source.vocab_start :])
        return class_weight.mean()

    # A softmax over a support overrides these two, and `weigh_classes`.
    def statistics(self, spec: LossSpec) -> Stats:
        stats = engine.statistics(spec)
        again = functools.partial(_statistics_again, spec._replace(student=_NO_LOGITS))
        note_results(spec.student, [getattr(stats, x) for x in spec.differentiable], again)
        return stats

    def total(
        self, spec: LossSpec, reduction: Reduction, with_stats: bool = True
    ) -> tuple[list[Tensor], Stats]:
        totals, stats = engine.total(spec, reduction, with_stats)
        again = functools.partial(_total_again, spec._replace(student=_NO_LOGITS), reduction)
        note_results(spec.student, totals[:1], again)
        return totals, stats

    def reduce(
        self,
        spec: LossSpec,
        objective: Objective,
        per_token: tuple[Tensor | float | None, ...],
        reduction: str,
        normalizer: float | Tensor | None,
        mass: Tensor | None = None,
        with_stats: bool = True,
    ) -> tuple[Tensor, Stats]:
        """The reduced loss and the flat statistics. `mass` is each token's part of the divisor.

        Without `with_stats`, the statistics may be left out.
        """
        _check_reduction(reduction, normalizer)
        if reduction == "none":
            stats = self.statistics(spec)
            return self.unflatten(self.blank(objective.losses(stats, *per_token))), stats
        divisor = self.divisor(normalizer, mass) if reduction == "mean" else 1.0
        (loss,), stats = self.total(spec, Reduction(objective, per_token, divisor), with_stats)
        return loss, stats

    def divisor(self, normalizer: float | Tensor | None, mass: Tensor | None = None) -> Divisor:
        """The mean's divisor as a `Reduction` takes it, which leaves any counting to the engine."""
        if normalizer is None:
            if mass is None:
                return None if self.may_be_masked else max(self.count, 1)
            divisor = mass.sum()
        elif isinstance(normalizer, Tensor):
            if normalizer.numel() != 1:
                raise ValueError(f"normalizer must be one number, but is {describe(normalizer)}.")
            divisor = normalizer.reshape(()).to(self.device, self.dtype)
        elif check_number("normalizer", normalizer, least=0):
            return self.number(check_divisor("normalizer", float(normalizer), self.dtype))
        else:
            divisor = torch.zeros((), dtype=self.dtype, device=self.device)
        return divisor if self.may_be_masked or self.count else 1.0

    def check_classes(self, name: str, classes: Tensor, allowed: Tensor, fix: str) -> None:
        """Refuse ids outside the vocabulary, except where `allowed`."""
        if not can_read(classes):
            return
        bad = ((classes < 0) | (classes >= self.source.vocab)) & ~allowed
        if bad.any():
            raise ValueError(
                f"{name} holds {classes[bad][0].item()}, but the classes run from 0 to "
                f"{self.source.vocab - 1}. {fix}"
            )

    def _set_target(self, name: str, target: Tensor, ignore_index: int) -> None:
        check_integer(name, target, " For probabilities, use soft_cross_entropy.")
        if target.shape != self.shape:
            raise ValueError(self._mismatch(name, target))
        self.ignore_index = ignore_index = check_int("ignore_index", ignore_index)
        self.target = target = self.flat(name, target.long(), last=ignore_index)
        if can_read(target):
            fix = f"Mask such tokens, or give them the ignore_index, {ignore_index}."
            self.check_classes(name, target, ~filled(self.live), fix)

    def temperatures(self, name: str, temperature: float | Tensor) -> Tensor | None:
        """One for each token, or None if it is the number 1."""
        if not isinstance(temperature, Tensor):
            temperature = check_divisor(name, check_number(name, temperature, above=0), self.dtype)
            return None if temperature == 1 else self.constant(temperature)
        check_constant(name, temperature)
        if not temperature.dim():
            temperature = temperature.expand(self.shape)
        values = self.flat(name, temperature.detach(), shifts=False)  # it is the logits'
        values = self.blank(values.to(self.dtype), 1)
        valid = values > 0
        if can_read(values) and not valid.all():
            raise ValueError(f"{name} must be above 0, but holds {values[~valid][0].item()}.")
        return values.where(valid, math.nan)

    def _mismatch(self, name: str, values: Tensor) -> str:
        shape = (*self.shape, self.source.vocab)
        message = f"{name} has shape {tuple(values.shape)}, but logits of shape {shape} need "
        message += f"{tuple(self.shape)}: one entry for each token."
        if len(shape) > 2 and values.shape == (shape[0], *shape[2:]):
            message += " Classes go on the last axis; for [B, V, T], pass logits.movedim(1, -1)."
        return message


def _exactly(spec: LossSpec, logits: LogitsSource) -> LossSpec:
    """The same request of existing logits, with no sampling."""
    token_inputs, options = spec.token_inputs._replace(uniform=None), Options(spec.options.backend)
    return spec._replace(student=logits, options=options, token_inputs=token_inputs)


def _statistics_again(spec: LossSpec, logits: LogitsSource) -> list[Tensor]:
    stats = engine.statistics(_exactly(spec, logits))
    return [getattr(stats, name) for name in spec.differentiable]


def _total_again(spec: LossSpec, reduction: Reduction, logits: LogitsSource) -> list[Tensor]:
    return engine.total(_exactly(spec, logits), reduction, with_stats=False)[0][:1]


def _check_reduction(reduction: str, normalizer: float | Tensor | None) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if normalizer is not None and reduction != "mean":
        raise ValueError(
            f"normalizer replaces the divisor of the mean, but reduction is {reduction!r}. "
            "Use reduction='mean', or leave normalizer out."
        )
