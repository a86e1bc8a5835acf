"""`distillation_loss`, and the same in plain PyTorch."""

import reference
import tokenloss as tl
from losses.teachers import formula as divergence_formula

NAMES = {"kl": "forward", "reverse_kl": "reverse", "js": "js", "total_variation": "tv"}
WEIGHTS = {"hard_weight": 0.3, "soft_weight": 2.8, "beta": 0.3}


def whole(teacher):
    """A cached teacher comes as its two tensors, which `check` can convert and watch."""
    return tl.TopK(*teacher) if len(teacher) == 2 else teacher[0]


def ours(student, target, *teacher, **options):
    return tl.distillation_loss(student, whole(teacher), target, **WEIGHTS, **options)


def formula(
    student,
    target,
    *teacher,
    divergence="kl",
    temperature=1.0,
    mask=None,
    token_weight=None,
    shift=False,
    return_stats=(),
    **reduction,
):
    live = reference.live_tokens(student, target, mask)
    soft = divergence_formula(
        NAMES[divergence], student, *teacher, temperature=temperature, reduction="none"
    )
    if shift:
        student, soft, target, live = (
            student[..., :-1, :],
            soft[..., :-1],
            target[..., 1:],
            live[..., 1:],
        )
        token_weight = None if token_weight is None else token_weight[..., 1:]
    stats = reference.token_stats(student, target, stats=return_stats, mask=live)
    losses = WEIGHTS["soft_weight"] * soft - WEIGHTS["hard_weight"] * stats["logprob"]
    losses = losses if token_weight is None else losses * token_weight
    loss = reference.reduce(losses, live, **reduction)
    stats = {name: x.detach() for name, x in (stats | {"divergence": soft.where(live, 0)}).items()}
    return (loss, stats) if return_stats else loss
