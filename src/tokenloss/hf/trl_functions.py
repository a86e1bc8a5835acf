"""What TRL's two functions compute, under TRL's names for the arguments.

Each function also takes the options of its heads, for `linear`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tokenloss.logits import describe_head, wrap
from tokenloss.losses.divergence import js_divergence
from tokenloss.losses.keywords import StatName
from tokenloss.losses.statistics import token_stats

_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = _OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
    options: dict[str, Any] | None = None,
) -> tuple[Tensor | None, ...]:
    """The targets' logprobs, each of `_OUTPUTS` or None, and the logprobs of `score_ids`."""
    head = hidden, weight, bias, logit_scale, final_logit_softcapping, vocab_size
    logits = _linear(*head, options)
    # TRL's other outputs describe the whole vocabulary, even when there is a support.
    if support_ids is not None and score_ids is None and set(outputs).isdisjoint(_OUTPUTS):
        kept = token_stats(logits, targets, temperature=temperature, support=support_ids)
        return kept.logprob, None, None, None, None, None
    names: dict[str, StatName] = {
        "entropy": "entropy",
        "mean_logits": "mean_logit",
        "is_top1": "argmax",
    }
    entropy = None
    if options and options.get("grad_samples") and "entropy" in outputs:
        # Sampling cannot give the entropy's gradient, and TRL does not say whether it will need it.
        exact = _linear(*head, options | {"grad_samples": None})
        entropy = token_stats(exact, stats=[names.pop("entropy")], temperature=temperature).entropy
    ids = [x for x in (support_ids, score_ids) if x is not None]
    stats: Any = token_stats(
        logits,
        targets,
        stats=[ours for theirs, ours in names.items() if theirs in outputs],
        ids=torch.cat(ids, -1) if ids else None,
        temperature=temperature,
    )
    chosen, scores, log_sum_squares = stats.logprob, None, None

    log_mass: Tensor | float = 0.0
    if support_ids is not None:
        others = stats.id_logprobs[:, : support_ids.shape[1]]
        others = others.where(_distinct_others(support_ids, targets), -math.inf)
        chosen = torch.cat((chosen[:, None], others), -1).log_softmax(-1)[:, 0]
        log_mass = (stats.logprob - chosen)[:, None]
    if score_ids is not None:
        scores = stats.id_logprobs[:, -score_ids.shape[1] :] - log_mass
        scores = scores.where(score_ids >= 0, 0)
    if "log_sum_sq_probs" in outputs:  # log(sum(p^2)) = logsumexp(2 z) - 2 logsumexp(z)
        with torch.no_grad():
            doubled = token_stats(logits, temperature=temperature / 2)
            log_sum_squares = doubled.logsumexp - 2 * stats.logsumexp
    mean_logits = None if stats.mean_logit is None else stats.mean_logit.detach()
    is_top1 = None if stats.argmax is None else stats.argmax == targets
    entropy = stats.entropy if entropy is None else entropy
    return chosen, entropy, log_sum_squares, mean_logits, is_top1, scores


def divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
    vocab_size: int | None = None,
    student_options: dict[str, Any] | None = None,
    teacher_options: dict[str, Any] | None = None,
) -> tuple[Tensor, Any]:
    """Each token's divergence, and the student's entropy without a gradient."""
    student_head = student_hidden, student_weight, student_bias
    teacher_head = teacher_hidden, teacher_weight, teacher_bias
    student = _linear(
        *student_head,
        student_logit_scale,
        student_final_logit_softcapping,
        vocab_size,
        student_options,
    )
    teacher = _linear(
        *teacher_head,
        teacher_logit_scale,
        teacher_final_logit_softcapping,
        vocab_size,
        teacher_options,
    )
    values = js_divergence(student, teacher, beta=beta, temperature=temperature, reduction="none")
    with torch.no_grad():
        stats = token_stats(student, stats=["entropy"], temperature=temperature)
    return values, stats.entropy


def _linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    vocab_size: int | None,
    options: dict[str, Any] | None,
) -> Any:
    """A head for a loss to take at once."""
    if hasattr(weight, "ds_id"):
        from trl.trainer.utils import maybe_gather_lm_head_ctx

        # ZeRO-3 empties the parameters before backward, but views keep their memory.
        with maybe_gather_lm_head_ctx(weight, bias):
            weight, bias = weight.view_as(weight), None if bias is None else bias.view_as(bias)
    if not torch.is_autocast_enabled(hidden.device.type):
        weight = weight.to(hidden.dtype)  # TRL computes in the dtype of the hidden states.
    head = hidden, weight, bias, scale, softcap, vocab_size
    source, settings = describe_head(*head, **options or {})
    return wrap(source, settings._replace(is_frugal=True))  # TRL keeps no logits for backward.


def _distinct_others(ids: Tensor, targets: Tensor) -> Tensor:
    """Which ids are not padding, not the target, and not a repeat of an earlier one."""
    ordered, order = ids.sort(-1)
    first = ordered.diff(dim=-1, prepend=torch.full_like(ordered[:, :1], -1)) != 0
    return first.scatter(-1, order, first) & (ids != targets[:, None])
