"""Any objective on the tokens' statistics that can be written in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloss.backends.protocol import Stats, filled
from tokenloss.checks import describe
from tokenloss.logits import Logits
from tokenloss.losses import elementwise
from tokenloss.losses.divergence import Teacher
from tokenloss.losses.keywords import ReductionName, StatNames
from tokenloss.losses.statistics import TokenStats, publish, requested, split_by_gradient
from tokenloss.losses.support import tokens_of
from tokenloss.losses.teacher import Comparison, DivergenceName, compare


@dataclass(frozen=True)  # and no tuple, so that the engine never runs it on a chunk
class _UserObjective:
    function: Callable[..., Tensor]
    names: tuple[str, ...]
    live: Tensor | None
    places: Tensor | None  # of the live tokens, unless a CUDA graph is being captured

    @classmethod
    def of(
        cls, function: Callable[..., Tensor], names: tuple[str, ...], live: Tensor | None
    ) -> "_UserObjective":
        """Finding the places waits for the device, so do this before the matmul is queued."""
        if live is None or not live.shape[0]:
            return cls(function, names, None, None)
        places = None if elementwise.is_capturing(live) else live.nonzero()[:, 0]
        return cls(function, names, live, places)

    def losses(self, stats: Stats, *per_token: Tensor) -> Tensor:
        columns = [*(getattr(stats, name) for name in self.names), *per_token]
        like = filled(stats.logsumexp)
        if self.places is not None:
            losses = self._call([x[self.places] for x in columns], self.places)
            return torch.zeros_like(like).index_put((self.places,), losses.to(like.dtype))
        if self.live is not None:
            columns = elementwise.with_stand_ins(columns, self.live)
        return self._call(columns, like).to(like.dtype)

    def _call(self, columns: list[Tensor], like: Tensor) -> Tensor:
        given = TokenStats(**dict(zip(self.names, columns, strict=False)))
        try:
            losses = elementwise.unwrapped(self.function(given, *columns[len(self.names) :]))
        except (AttributeError, TypeError) as error:
            if "NoneType" not in str(error):
                raise
            raise type(error)(f"{error}. {self._missing}") from error
        if losses is None:
            raise ValueError(
                f"objective must return one loss for each token, but returned None. {self._missing}"
            )
        if not isinstance(losses, Tensor) or losses.shape != like.shape:
            raise ValueError(
                f"objective must return one loss for each token, shape {tuple(like.shape)}, but "
                f"returned {describe(losses)}. Leave the last sum or mean to reduction."
            )
        return losses

    @property
    def _missing(self) -> str:
        return (
            f"The objective is given {', '.join(self.names)}, and its other statistics are None. "
            "Ask for more with stats=[...], a target or a teacher."
        )


def token_loss(
    logits: Logits | Tensor,
    target: Tensor | None,
    objective: Callable[..., Tensor],
    *per_token: Tensor,
    stats: StatNames = (),
    mask: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float | Tensor = 1.0,
    reduction: ReductionName = "mean",
    normalizer: float | Tensor | None = None,
    support: Tensor | None = None,
    teacher: Teacher | None = None,
    divergence: DivergenceName = "kl",
    beta: float = 0.5,
    divergence_temperature: float | Tensor | None = None,
) -> tuple[Tensor, TokenStats]:
    """`objective(token_stats, *per_token)` over the live tokens.

    The objective is called once. It gets 1-D tensors that hold just the live tokens, in order, and
    returns one loss for each. So a mean inside it is over the live tokens, and if there are none
    its tensors are empty. Gradients reach the logits' inputs, `per_token` and whatever it closes
    over. While a CUDA graph is being captured, an objective with a target or a mask must be
    elementwise.

    Args:
        logits: `[..., V]`.
        target: `[...]`, or None for an objective that needs no `logprob`.
        objective: the formula.
        per_token: its further arguments, each `[...]`.
        stats: any of `"entropy"`, `"mean_logit"` and `"argmax"`, if the objective needs them.
        mask, ignore_index, temperature, reduction, normalizer, support: as for `cross_entropy`.
        teacher: any that `kl_divergence` takes. It adds `divergence` to the statistics.
        divergence, beta: as for `distillation_loss`.
        divergence_temperature: the divergence's own. None means `temperature`.

    Returns:
        The loss, and the statistics, detached.

    >>> focal = lambda stats: -((1 - stats.logprob.exp()) ** 2) * stats.logprob
    >>> token_loss(torch.zeros(3, 2), torch.tensor([0, 1, 1]), focal)[0]
    tensor(0.1733)
    """
    if not callable(objective):
        raise TypeError(f"objective must be a function, but is {describe(objective)}.")
    if teacher is None and divergence_temperature is not None:
        raise ValueError("divergence_temperature needs a teacher. Pass one, or leave it out.")
    if teacher is not None and support is not None:
        raise ValueError(
            "support cannot serve a teacher, whose divergence is over all the classes. Leave one "
            "of them out."
        )
    tokens = tokens_of(
        logits, target, support, mask=mask, ignore_index=ignore_index, temperature=temperature
    )
    names = requested("stats", stats, has_target=target is not None)
    inputs = [tokens.blank(tokens.flat(f"per_token[{i}]", x)) for i, x in enumerate(per_token)]
    comparison = Comparison(tokens.spec(*split_by_gradient(names)))
    if teacher is not None:
        soft = "temperature", temperature
        if divergence_temperature is not None:
            soft = "divergence_temperature", divergence_temperature
        comparison = compare(tokens, comparison.spec, teacher, divergence, beta, *soft)
        names = *names, "divergence"
    formula = comparison.serving(_UserObjective.of(objective, names, tokens.live))
    arguments = *comparison.per_token, *inputs
    loss, found = tokens.reduce(comparison.spec, formula, arguments, reduction, normalizer)
    return loss, publish(comparison.detached(found, tokens), names, tokens, detach=True)
