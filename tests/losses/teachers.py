"""Made-up teachers, and each divergence in plain PyTorch."""

import math
from functools import partial
from types import SimpleNamespace

import torch

import reference
from reference import make

CPU = SimpleNamespace(device="cpu", backend="torch")
FEW = {"tokens": (2, 2), "classes": 37}  # Triton's interpreter takes its time over each token
LOG_ZERO = -1e30  # stands for -inf in the formulas, so that autograd finds 0 * log 0 = 0


def relative_entropy(first, second):
    return (first.exp() * (first - second)).sum(-1)


def jensen_shannon(student, teacher, beta):
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    of_teacher, of_student = relative_entropy(teacher, mixture), relative_entropy(student, mixture)
    return beta * of_teacher + (1 - beta) * of_student


FORMULAS = {
    "soft": lambda student, probs: -(probs * student).sum(-1),
    "forward": lambda student, teacher: relative_entropy(teacher, student),
    "reverse": relative_entropy,
    "js": partial(jensen_shannon, beta=0.3),
    "tv": lambda student, teacher: (student.exp() - teacher.exp()).abs().sum(-1) / 2,
}


def in_buckets(student, ids, listed):
    """Both sides' logprobs of the ids and, last, of all the other classes."""
    classes = torch.arange(student.shape[-1], device=ids.device)
    rest = student.masked_fill((ids[..., None] == classes).any(-2), LOG_ZERO).logsumexp(-1, True)
    student = student.gather(-1, ids.long().clamp(min=0)).where(ids >= 0, LOG_ZERO)
    listed = listed.to(student.dtype).where(ids >= 0, LOG_ZERO)
    missing = (1 - listed.exp().sum(-1, keepdim=True)).clamp(min=0).log()
    return torch.cat([student, rest], -1), torch.cat([listed, missing], -1).clamp(min=LOG_ZERO)


def formula(name, student, *teacher, mask=None, token_weight=None, temperature=1.0, **reduction):
    def log_softmax(logits):
        return reference.tempered(logits, temperature).log_softmax(-1).clamp(min=LOG_ZERO)

    sides = log_softmax(student), teacher[0].detach()
    if len(teacher) == 2:
        sides = in_buckets(sides[0], *teacher)
    elif name != "soft":
        sides = sides[0], log_softmax(sides[1])
    losses = FORMULAS[name](*sides).to(sides[0].dtype)
    losses = losses if token_weight is None else losses * token_weight
    return reference.reduce(losses, reference.live_tokens(student, mask=mask), **reduction)


def teach(name, student, form="tensor", kind="peaked", dtype=None, k=5):
    """A teacher for this student, as a tuple of arguments. For "soft" it is probabilities."""
    first = next(iter(student.tensors.values()))
    place = SimpleNamespace(device=first.device, backend=student.options["backend"])
    with torch.no_grad():
        *tokens, classes = student.full().shape
    build = partial(make, place, dtype=dtype or first.dtype, kind=kind, tokens=tokens, seed=5)
    if form == "head":
        return (build(classes=classes, width=48, bias=True, scale=0.8, softcap=9.0),)
    if form == "plain head":
        return (build(classes=classes, width=64),)
    if form == "padded adapter":
        return (build(classes=classes + 11, vocab_size=classes, width=16, rank=8),)
    if form == "dense":
        options = {"vocab_size": classes, "scale": 1.3, "softcap": 7.0}
        return (build(source="dense", classes=classes + 3, **options),)
    logits = build(source="dense", classes=classes).tensors["logits"].detach()
    if form == "cached":
        listed, ids = (reference.widen(logits) / 2).log_softmax(-1).topk(k)
        return ids, listed
    return (logits.softmax(-1) if name == "soft" else logits,)
