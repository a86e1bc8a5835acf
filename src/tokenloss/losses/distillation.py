"""Cross-entropy and a divergence from a teacher, in one pass over the student's head."""

from collections.abc import Sequence, Set
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict, overload

from torch import Tensor

from tokenloss.backends.protocol import Stats, filled
from tokenloss.checks import check_integer, check_number
from tokenloss.engine.spec import Objective, WeightedSum
from tokenloss.logits import Logits
from tokenloss.losses.divergence import AgainstBuckets, Teacher
from tokenloss.losses.keywords import ReductionName, StatName
from tokenloss.losses.statistics import TokenStats, publish, requested
from tokenloss.losses.teacher import DivergenceName, compare
from tokenloss.tokens import Tokens

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it from Python 3.11

_Name = StatName | Literal["divergence"]
_Names = _Name | Sequence[_Name] | Set[_Name]


class _Keywords(TypedDict, total=False):
    hard_weight: float
    soft_weight: float
    divergence: DivergenceName
    beta: float
    temperature: float | Tensor
    mask: Tensor | None
    token_weight: Tensor | None
    ignore_index: int
    reduction: ReductionName
    normalizer: float | Tensor | None
    shift: bool


class _HardPlusBuckets(NamedTuple):
    against: AgainstBuckets

    def losses(
        self, stats: Stats, hard: Tensor, soft: Tensor, ids: Tensor, buckets: Tensor
    ) -> Tensor:
        return hard * filled(stats.logprob) + soft * self.against.divergences(stats, ids, buckets)


@overload
def distillation_loss(  # type: ignore[overload-overlap]
    student: Logits | Tensor,
    teacher: Teacher,
    target: Tensor,
    *,
    return_stats: tuple[()] = (),
    **options: "Unpack[_Keywords]",
) -> Tensor: ...
@overload
def distillation_loss(
    student: Logits | Tensor,
    teacher: Teacher,
    target: Tensor,
    *,
    return_stats: _Names,
    **options: "Unpack[_Keywords]",
) -> tuple[Tensor, TokenStats]: ...
def distillation_loss(
    student: Logits | Tensor,
    teacher: Teacher,
    target: Tensor,
    *,
    hard_weight: float = 0.5,
    soft_weight: float = 0.5,
    divergence: DivergenceName = "kl",
    beta: float = 0.5,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: ReductionName = "mean",
    normalizer: float | Tensor | None = None,
    shift: bool = False,
    return_stats: _Names = (),
) -> Tensor | tuple[Tensor, TokenStats]:
    """`hard_weight * cross_entropy + soft_weight * divergence`, over the same live tokens.

    The student's head runs once and gets one weight gradient, so two heads take four matmuls.

    Args:
        student: `[..., V]`, a tensor of logits or a `Logits`.
        teacher: any that `kl_divergence` takes, for the same positions as the student.
        target: `[...]`, the hard labels.
        hard_weight: multiplies the cross-entropy.
        soft_weight: multiplies the divergence. There is no T² factor, so include it here if you
            want it.
        divergence: `"kl"`, `"reverse_kl"`, `"js"` or `"total_variation"`.
        beta: for `"js"`, as in `js_divergence`.
        temperature: divides both sides' logits, in the divergence only. For a `TopK`, see
            `kl_divergence`.
        mask, token_weight, ignore_index, reduction, normalizer, shift: as for `cross_entropy`.
        return_stats: any of `"divergence"`, `"entropy"`, `"mean_logit"` and `"argmax"`.

    Returns:
        The loss or, with `return_stats`, the loss and a detached `TokenStats`. That always has the
        `logprob` and the `divergence`, and its other fields are at a temperature of 1.

    >>> import torch
    >>> teacher = torch.tensor([[0.9, 0.1]]).log()
    >>> distillation_loss(torch.zeros(1, 2), teacher, torch.tensor([0]))
    tensor(0.5306)
    """
    hard_weight = check_number("hard_weight", hard_weight, least=0)
    soft_weight = check_number("soft_weight", soft_weight, least=0)
    names = requested("return_stats", return_stats, also=("divergence",))
    check_integer("target", target, " For probabilities, use soft_cross_entropy.")
    tokens = Tokens(
        student,
        target,
        mask=mask,
        ignore_index=ignore_index,
        shift=shift,
        names=("student", "target"),
    )
    spec = tokens.spec(("logprob",), names if return_stats else ())
    comparison = compare(tokens, spec, teacher, divergence, beta, "temperature", temperature)

    if token_weight is None:
        weights = tokens.number(-hard_weight), tokens.number(soft_weight)
    else:
        scales = tokens.per_token("token_weight", token_weight)
        weights = -hard_weight * scales, soft_weight * scales
    objective: Objective = WeightedSum(("logprob", "divergence"))
    if comparison.against is not None:
        objective = _HardPlusBuckets(comparison.against)
    per_token = *weights, *comparison.per_token
    loss, stats = tokens.reduce(
        comparison.spec, objective, per_token, reduction, normalizer, None, bool(return_stats)
    )
    if not return_stats:
        return loss
    stats = comparison.detached(stats, tokens)
    return loss, publish(stats, (*names, "divergence"), tokens, detach=True)
