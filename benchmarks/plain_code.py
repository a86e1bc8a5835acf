"""Plain PyTorch on the logits of a lazy `Head`. The same code runs on real logits as a peer.

Each function takes the logits `z` of some tokens, a teacher's `t`, the targets `y` and which tokens
to `keep`. It returns the sum of those tokens' losses.
"""

import functools
import math

import torch
import torch.nn.functional as F

import tokenloss
from benchmarks.inputs import matmul_floor
from benchmarks.problems import ALL, OURS, Problem
from tokenloss._measure import reference, value_and_gradients


def _logprobs(z, y):
    return z.log_softmax(-1).gather(-1, y[:, None])[:, 0]


def cross_entropy(z, t, y, keep):
    return F.cross_entropy(z, y, reduction="sum")


def logprobs(z, t, y, keep):
    return -_logprobs(z, y).sum()


def last_quarter(z, t, y, keep):
    return -_logprobs(z[keep], y[keep]).sum()


def masked_afterwards(z, t, y, keep):
    return -_logprobs(z, y)[keep].sum()


def logged(z, t, y, keep):
    loss = F.cross_entropy(z, y, reduction="sum")
    with torch.no_grad():
        log_p = z.log_softmax(-1)
        entropy, hits = -(log_p.exp() * log_p).sum(-1), z.argmax(-1) == y
    return loss + 0 * (entropy + hits).sum()


def z_loss(z, t, y, keep):
    return F.cross_entropy(z, y, reduction="sum") + 1e-4 * z.logsumexp(-1).square().sum()


def hard_and_soft(z, t, y, keep):
    soft = F.kl_div((z / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="sum")
    return F.cross_entropy(z, y, reduction="sum") + 4 * soft


def jsd(z, t, y, keep):
    """As TRL's GKD trainer writes it."""
    log_p, log_q = z.log_softmax(-1), t.log_softmax(-1)
    log_m = torch.stack([log_p + math.log(0.5), log_q + math.log(0.5)]).logsumexp(0)
    to_q, to_p = (F.kl_div(log_m, x, reduction="none", log_target=True) for x in (log_q, log_p))
    return (0.5 * to_q + 0.5 * to_p).sum()


def skewed_kl(z, t, y, keep):
    p, q = z.softmax(-1), t.softmax(-1)
    terms = q * (0.1 * q + 0.9 * p).log()
    return -terms.masked_fill(z.isinf() | t.isinf(), 0).sum()


def sorted_l1(z, t, y, keep):
    p, q = (x.softmax(-1).sort(descending=True).values for x in (z, t))
    return F.l1_loss(p, q, reduction="sum")


WITH_A_TEACHER = (hard_and_soft, jsd, skewed_kl, sorted_l1)


def problem(shape, code):
    hidden, weight, target = shape.head()
    teacher = shape.head(seed=2)[:2] if code in WITH_A_TEACHER else None
    head, their_head = _lazy_head(weight), teacher and _lazy_head(teacher[1]).requires_grad_(False)
    inputs = {"dH": hidden.requires_grad_(), "dW": head.weight}
    first_kept = shape.tokens * 3 // 4

    def loss(z, t, rows):
        keep = slice(max(first_kept - (rows.start or 0), 0), None)
        return code(z, t, target[rows], keep) / shape.tokens

    def plain(hidden, weight, rows=ALL):
        wide = torch.promote_types(hidden.dtype, torch.float32)
        theirs = teacher and F.linear(
            teacher[0][rows].to(hidden.dtype), teacher[1].to(hidden.dtype)
        )
        return loss(F.linear(hidden, weight).to(wide), teacher and theirs.to(wide), rows)

    def ours(hidden, weight):
        head._parameters["weight"] = weight
        logits = head(hidden).float()
        head._parameters["weight"] = None  # Freeing its gradient later would hide that much memory.
        return loss(logits, teacher and their_head(teacher[0]).float(), ALL)

    functions = {OURS: ours, "eager": plain, "compile": torch.compile(plain, dynamic=False)}
    contenders = {
        name: functools.partial(value_and_gradients, function, inputs)
        for name, function in functions.items()
    }
    contenders[OURS]()  # A training loop repeats, so its first step is not the one to measure.
    return Problem(
        contenders,
        lambda: matmul_floor(*inputs.values(), teacher),
        lambda: reference(plain, inputs, shape.classes),
    )


def _lazy_head(weight):
    head = tokenloss.Head(*weight.shape[::-1], device="meta", lazy=True, strict=True)
    head.weight = torch.nn.Parameter(weight)
    return head
