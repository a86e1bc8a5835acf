"""Soft targets, and divergences from a teacher."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.divergences import terms
from tokenloss.backends.protocol import Divergence, LogitsSource, Stats, filled
from tokenloss.checks import can_read, check_bool, check_constant, check_floating, check_number
from tokenloss.engine.spec import LossSpec, Objective, WeightedSum
from tokenloss.logits import Logits, unwrap
from tokenloss.losses.cross_entropy import checked_class_weight
from tokenloss.losses.ids import first_occurrences, flat_ids
from tokenloss.losses.keywords import ReductionName
from tokenloss.losses.top_k import TopK
from tokenloss.tokens import Tokens

Teacher = Logits | Tensor | TopK

_SAME_TEMPERATURE = 1e-6  # relative, so that a number equals its rounding to float32


def soft_cross_entropy(
    logits: Logits | Tensor,
    probs: Tensor,
    *,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: ReductionName = "mean",
    normalizer: float | Tensor | None = None,
    temperature: float | Tensor = 1.0,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-(probs * log_softmax(logits / temperature)).sum(-1)`, over the live tokens.

    `probs` is `[..., V]` in any float dtype. It need not sum to 1, may be negative, and must not
    require a gradient. The keyword arguments are those of `cross_entropy`.

    As in `F.cross_entropy`, `probs` is first replaced by
    `weight * ((1 - label_smoothing) * probs + label_smoothing / V)`, and the mean divides by the
    count of live tokens, whatever `weight` holds.

    >>> soft_cross_entropy(torch.zeros(1, 2), torch.tensor([[0.25, 0.25]]))
    tensor(0.3466)
    """
    smoothing = check_number("label_smoothing", label_smoothing, least=0, most=1)
    tokens = Tokens(logits, mask=mask, temperature=temperature)
    check_floating("probs", probs)
    check_constant("probs", probs)
    source, _ = unwrap(probs, "probs")
    if source.classes == tokens.source.stored_classes:
        source = source._replace(classes=tokens.source.classes, shard=tokens.source.shard)
    if weight is not None:
        class_weight = checked_class_weight(weight, tokens)[tokens.source.vocab_start :]
        source = source._replace(class_weight=class_weight)
    spec = paired_spec(tokens, source, Divergence("soft", smoothing), "probs")
    scales = _weights(tokens, token_weight)
    return tokens.reduce(spec, WeightedSum(("divergence",)), (scales,), reduction, normalizer)[0]


def kl_divergence(
    student: Logits | Tensor,
    teacher: Teacher,
    *,
    reverse: bool = False,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: ReductionName = "mean",
    normalizer: float | Tensor | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """`KL(teacher || student)` or, with `reverse`, `KL(student || teacher)`.

    Args:
        student: `[..., V]`, a tensor of logits or a `Logits`. Its options govern the computation.
        teacher: logits, a `Logits` with its own width, scale and softcap, or a `TopK`. It gets no
            gradient. Against a `TopK`, both sides are compared on its ids plus one bucket for all
            the other classes.
        reverse: see above.
        mask, token_weight, reduction, normalizer: as for `cross_entropy`.
        temperature: divides both sides' logits, with no T² factor. A `TopK` that lacks some
            classes must have been made at this temperature.

    >>> kl_divergence(torch.zeros(1, 2), torch.tensor([[0.9, 0.1]]).log())
    tensor(0.3681)
    """
    check_bool("reverse", reverse)
    tokens = Tokens(student, mask=mask, temperature=temperature, names=("student", ""))
    divergence = Divergence("reverse" if reverse else "forward")
    return _diverge(tokens, teacher, divergence, temperature, token_weight, reduction, normalizer)


def js_divergence(
    student: Logits | Tensor,
    teacher: Teacher,
    *,
    beta: float = 0.5,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: ReductionName = "mean",
    normalizer: float | Tensor | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """`beta * KL(t || m) + (1 - beta) * KL(s || m)`, with `m = beta * t + (1 - beta) * s`.

    `beta=0` is the forward KL and `beta=1` the reverse, as in GKD (Agarwal et al., 2024).
    The other arguments are those of `kl_divergence`.
    """
    beta = check_number("beta", beta, least=0, most=1)
    tokens = Tokens(student, mask=mask, temperature=temperature, names=("student", ""))
    divergence = jensen_shannon(beta)
    return _diverge(tokens, teacher, divergence, temperature, token_weight, reduction, normalizer)


def jensen_shannon(beta: float) -> Divergence:
    return Divergence(
        "forward" if beta == 0 else "reverse" if beta == 1 else "jensen_shannon", beta
    )


def total_variation(
    student: Logits | Tensor,
    teacher: Teacher,
    *,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: ReductionName = "mean",
    normalizer: float | Tensor | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """`|s - t|.sum(-1) / 2`: 1 minus a draft's acceptance rate in speculative decoding.

    The arguments are those of `kl_divergence`.
    """
    tokens = Tokens(student, mask=mask, temperature=temperature, names=("student", ""))
    divergence = Divergence("total_variation")
    return _diverge(tokens, teacher, divergence, temperature, token_weight, reduction, normalizer)


def _diverge(
    tokens: Tokens,
    teacher: Teacher,
    divergence: Divergence,
    temperature: float | Tensor,
    token_weight: Tensor | None,
    reduction: str,
    normalizer: float | Tensor | None,
) -> Tensor:
    per_token: tuple[Tensor | float, ...] = (_weights(tokens, token_weight),)
    objective: Objective
    if isinstance(teacher, TopK):
        ids, buckets = buckets_of(teacher, tokens, "temperature", temperature)
        spec = tokens.spec(("id_logprobs", "rest_logprob"), ids=ids)
        objective = AgainstBuckets.of(teacher, divergence)
        per_token = *per_token, ids, buckets
    else:
        spec = paired_spec(tokens, unwrap(teacher, "teacher")[0], divergence, "teacher")
        objective = WeightedSum(("divergence",))
    return tokens.reduce(spec, objective, per_token, reduction, normalizer)[0]


def _weights(tokens: Tokens, token_weight: Tensor | None) -> Tensor | float:
    return 1.0 if token_weight is None else tokens.per_token("token_weight", token_weight)


def paired_spec(
    tokens: Tokens, teacher: LogitsSource, divergence: Divergence, name: str
) -> LossSpec:
    if teacher.inputs.shape[:-1] != tokens.shape:
        raise ValueError(
            f"{name} has token axes {tuple(teacher.inputs.shape[:-1])}, but the student's logits "
            f"have {tuple(tokens.shape)}. Give both the same tokens, with classes on the last axis."
        )
    student = tokens.source
    if student.shard and not teacher.shard and teacher.classes == student.stored_classes:
        teacher = teacher._replace(classes=student.classes, shard=student.shard)
    if teacher.vocab == student.vocab and (
        teacher.vocab_start,
        teacher.classes,
        bool(teacher.shard),
    ) != (
        student.vocab_start,
        student.classes,
        bool(student.shard),
    ):
        raise ValueError(
            f"{name} holds {teacher.classes} classes from {teacher.vocab_start} on this rank, but "
            f"the student {student.classes} from {student.vocab_start}. Split both alike, over one "
            "group."
        )
    if teacher.vocab != student.vocab:
        raise ValueError(
            f"{name} has {teacher.vocab} classes, but the student's logits have "
            f"{student.vocab}. If one is padded, cut it with logits[..., :n], or give its linear() "
            "or dense() a vocab_size."
        )
    if tokens.options.overwrite and _share_memory(student.inputs, teacher.inputs):
        raise ValueError(
            f"overwrite=True would destroy {name}, which shares the student's memory. Pass a clone."
        )
    teacher = teacher.detach(tokens.device)
    return tokens.spec(("divergence",))._replace(teacher=teacher, divergence=divergence)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return not torch.compiler.is_compiling() and first.untyped_storage() is second.untyped_storage()


def buckets_of(
    teacher: TopK, tokens: Tokens, name: str, temperature: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Distinct ids, and the teacher's logprobs of them and, last, of all other classes.

    The logprobs are at the loss's `temperature`, which errors call `name`.
    """
    ids = flat_ids("teacher.ids", teacher.ids, tokens, shifts=False)
    ids = ids.where(first_occurrences(ids) == torch.arange(ids.shape[1], device=ids.device), -1)
    listed = teacher.logprobs.detach().to(tokens.device, tokens.dtype).reshape(ids.shape)
    listed = listed.where(ids != -1, -math.inf)
    total = listed.logsumexp(1, keepdim=True)
    too_much = total > 0.05  # well past any rounding
    if can_read(total) and too_much.any():
        raise ValueError(
            f"teacher.logprobs add up to a probability of {total.max().exp():.3g}. They must come "
            "from a log_softmax over the whole vocabulary, as those of top_k() do."
        )
    if _may_differ(teacher.temperature, temperature):
        listed = _at_temperature(listed, ids, teacher, tokens, name, temperature)
        total = listed.logsumexp(1, keepdim=True)
    rest = total.clamp(max=0).expm1().neg().log().masked_fill(too_much, math.nan)
    return ids, torch.cat([listed, rest], 1)


def _may_differ(made_at: float | Tensor | None, temperature: float | Tensor) -> bool:
    if made_at is None:
        return False
    if isinstance(made_at, Tensor) or isinstance(temperature, Tensor):
        return True
    return abs(made_at - temperature) > _SAME_TEMPERATURE * temperature


def _at_temperature(
    listed: Tensor,
    ids: Tensor,
    teacher: TopK,
    tokens: Tokens,
    name: str,
    temperature: float | Tensor,
) -> Tensor:
    """Only a list of all the classes can change its temperature. Others raise, or become NaN."""

    def refusal(made_at: float, wanted: float) -> ValueError:
        return ValueError(
            f"{name} is {wanted:g}, but teacher is a TopK that was made at a temperature of "
            f"{made_at:g} and lacks some classes. Give top_k() and the loss the same temperature."
        )

    made_at: Any = teacher.temperature
    if isinstance(made_at, Tensor):
        made_at = tokens.flat("teacher.temperature", made_at, shifts=False).to(tokens.dtype)
    elif isinstance(temperature, Tensor) or ids.shape[1] >= tokens.source.vocab:
        made_at = tokens.constant(made_at)
    else:
        raise refusal(made_at, temperature)
    wanted = tokens.temperatures(name, temperature)
    wanted = tokens.constant(1.0) if wanted is None else wanted
    ratio = made_at / wanted
    differs = tokens.blank((ratio - 1).abs() > _SAME_TEMPERATURE)  # False if it is unknown, as NaN
    is_lost = differs & ((ids != -1).sum(1) < tokens.source.vocab)
    if can_read(is_lost) and is_lost.any():
        raise refusal(made_at[is_lost][0].item(), wanted[is_lost][0].item())
    changed = (listed * ratio[:, None]).log_softmax(1).masked_fill(is_lost[:, None], math.nan)
    return changed.where(differs[:, None], listed)


class AgainstBuckets(NamedTuple):
    divergence: Divergence
    rounding: float  # a rest this small may be nothing but the rounding of the listed logprobs

    @classmethod
    def of(cls, teacher: TopK, divergence: Divergence) -> "AgainstBuckets":
        return cls(divergence, rounding=8 * torch.finfo(teacher.logprobs.dtype).eps)

    def losses(self, stats: Stats, weight: Tensor | float, ids: Tensor, teacher: Tensor) -> Tensor:
        return weight * self.divergences(stats, ids, teacher)

    def divergences(self, stats: Stats, ids: Tensor, teacher: Tensor) -> Tensor:
        rest, teacher_rest = filled(stats.rest_logprob)[:, None], teacher[:, -1:]
        student = torch.cat([filled(stats.id_logprobs).where(ids != -1, -math.inf), rest], 1)
        # Rounding must not make a KL infinite, by giving the teacher a rest or by taking it away.
        noise = (rest == -math.inf) & (teacher_rest < math.log(self.rounding))
        teacher_rest = teacher_rest.masked_fill(noise, -math.inf)
        if self.divergence.kind == "reverse":
            floor = math.log(torch.finfo(teacher.dtype).eps / 2)
            teacher_rest = teacher_rest.where(noise, teacher_rest.clamp(min=floor))
        teacher = torch.cat([teacher[:, :-1], teacher_rest], 1)

        shares, pulls = terms(self.divergence, student.detach(), teacher)
        # The pulls are the derivatives, and unlike autograd's they are finite at -inf.
        student = student.where(student != -math.inf, 0)
        moved = pulls.nan_to_num(math.nan) * (student - student.detach())
        return (shares + moved).sum(1)
