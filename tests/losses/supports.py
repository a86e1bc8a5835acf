"""Made-up supports, and the losses over them in plain PyTorch."""

import math

import torch

import reference
import tokenloss
from reference import check

BF16, INF = torch.bfloat16, math.inf
EVERYTHING = {"bias": True, "rank": 4, "scale": 0.5, "softcap": 9.0}
STATS = "entropy", "mean_logit", "argmax"


def members(logits, target, support, live):
    """`[..., V]`: each token's classes. A masked token has them all."""
    classes = torch.arange(logits.shape[-1], device=logits.device)
    listed = (support[..., None] == classes).any(-2) | ~live[..., None]
    return listed if target is None else listed | (target[..., None] == classes)


def token_stats(logits, target=None, *, support, stats=(), mask=None, temperature=1.0, ids=None):
    live = reference.live_tokens(logits, target, mask)
    kept, logits = members(logits, target, support, live), reference.tempered(logits, temperature)
    fields = reference.token_stats(
        logits.where(kept, -INF), target, stats=stats, mask=mask, ids=ids
    )
    if "mean_logit" in stats:
        fields["mean_logit"] = (logits.where(kept, 0).sum(-1) / kept.sum(-1)).where(live, 0)
    return fields


def logprobs(logits, target, **options):
    return token_stats(logits, target, **options)["logprob"]


def cross_entropy(
    logits, target, *, support, weight=None, shift=False, reduction="mean", **options
):
    """PyTorch's loss, one token at a time, on that token's classes alone."""
    if shift:
        logits, target, support = logits[..., :-1, :], target[..., 1:], support[..., 1:, :]
    live = target != -100
    kept, losses = members(logits, target, support, live).flatten(0, -2), []
    for row, classes, label in zip(logits.flatten(0, -2), kept, target.flatten(), strict=True):
        place = classes[:label].sum().where(label != -100, -100)
        few = None if weight is None else weight[classes]
        losses.append(
            reference.cross_entropy(row[classes], place, weight=few, reduction="sum", **options)
        )
    mass = None if weight is None else weight.to(losses[0])[target.clamp(min=0)][live].sum()
    return reference.reduce(torch.stack(losses).view(live.shape), live, reduction, mass)


def sampled(problem, count=6):
    """Likely classes and random ones, out of order, with padding. Half the targets are listed."""
    with torch.no_grad():
        logits = problem.full()
    scores = logits + problem.uniform(0, 8, shape=logits.shape, seed=8)
    support = scores.topk(min(count, logits.shape[-1])).indices
    padding = problem.uniform(shape=support.shape, seed=9) < 0.25
    padding[..., 0] = False
    return support.masked_fill(padding, -1).roll(1, -1)


def on_split_vocabulary(build):
    """`test_split_vocabulary.py` calls this on each rank."""
    for source, dtype in ("linear", BF16), ("linear", torch.float32), ("dense", BF16):
        problem = build(source, dtype, tokens=(2, 3), vocab_size=280, **EVERYTHING)
        arguments = problem, problem.ignoring()
        options = {"support": sampled(problem), "temperature": 0.7}
        check(tokenloss.token_stats, token_stats, *arguments, stats=STATS, **options)
    options |= {"weight": problem.uniform(shape=(280,)), "label_smoothing": 0.1}
    check(tokenloss.cross_entropy, cross_entropy, *arguments, **options)
