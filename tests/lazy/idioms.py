"""Ordinary PyTorch code on logits `z` of shape [B, T, V] and targets `y`, which must stay fused."""

import contextlib
import warnings

import torch
import torch.nn.functional as F

import tokenloss


@contextlib.contextmanager
def staying_lazy():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tokenloss")
        yield


def ramp(z, size, low=0.5, high=2.0):
    return torch.linspace(low, high, size, device=z.device)


def per_token(z):
    return ramp(z, z.shape[0] * z.shape[1]).view(*z.shape[:2], 1)


def some(y):
    return torch.arange(y.numel(), device=y.device).view_as(y) % 3 != 1


def ids(y):
    """Three classes for each token, of which the first two may be the same."""
    return torch.stack([y, y // 2 * 2, (y + 7) % 50], -1)


def logprobs(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])


def ce(z, y, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.reshape(-1), **options)


def ignoring(y):
    return y.where(some(y), -100)


def entropy(z):
    log_p = F.log_softmax(z, dim=-1)
    return -(log_p.exp() * log_p).sum(-1)


def policy_step(z, y):
    z = z[:, :-1].float() / 0.7
    other = z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)
    return logprobs(z, y[:, 1:])[..., 0] + 0.1 * other, z.argmax(-1)


def row_by_row(z, y):
    picked = torch.gather(z, dim=-1, index=y.unsqueeze(-1)).squeeze(-1)
    return picked - torch.stack([torch.logsumexp(row, dim=-1) for row in z])


def chunk_by_chunk(z, y):
    pairs = zip(z.flatten(0, 1).split(2), y.flatten().split(2), strict=True)
    return torch.cat([entropy(chunk) + F.cross_entropy(chunk, part) for chunk, part in pairs])


def label_smoother(z, y):
    log_probs = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    nll = log_probs.gather(dim=-1, index=y[..., 1:, None])
    smoothed = log_probs.sum(dim=-1, keepdim=True)
    nll.masked_fill_(~some(y)[..., 1:, None], 0.0)
    return 0.9 * nll.sum() + 0.1 * smoothed.sum() / z.shape[-1]


def divided_in_place(z, y):
    z = z.clone()[:, 1:]
    z.div_(0.7)
    z *= per_token(z)
    z += ramp(z, z.shape[-1])
    return logprobs(z, y[:, 1:])


def teacher_of(z):
    return (
        (z.detach() * 0.6)
        .flatten(0, 1)[torch.arange(z.shape[0] * z.shape[1]).roll(1)]
        .view(z.shape)
    )


IDIOMS = {
    "policy step": policy_step,
    "row by row": row_by_row,
    "chunk by chunk": chunk_by_chunk,
    "label smoother": label_smoother,
    "in place": divided_in_place,
    "logprobs": logprobs,
    "entropy": lambda z, y: entropy(z),
    "entropy, masked": lambda z, y: (-z.softmax(2) * z.log_softmax(2) * per_token(z)).sum(),
    "entropy of some": lambda z, y: torch.sum(z[some(y)].log_softmax(1) * z[some(y)].softmax(1), 1),
    "logits alone": lambda z, y: z.gather(-1, ids(y)),
    "several logprobs": lambda z, y: z.log_softmax(-1).gather(-1, ids(y)),
    "the first tokens": lambda z, y: z.log_softmax(-1).gather(2, ids(y)[:1, :2]),
    "probabilities": lambda z, y: (-z.softmax(-1)).gather(-1, ids(y)),
    "take_along_dim": lambda z, y: torch.take_along_dim(z.log_softmax(-1), y[..., None], -1),
    "index by target": lambda z, y: z[0].log_softmax(-1)[torch.arange(len(y[0])), y[0]],
    "one class": lambda z, y: z[:, -1, -3],
    "two temperatures": lambda z, y: logprobs(z, y) + logprobs(z / 2, y) + z.gather(-1, ids(y)),
    "sum and mean": lambda z, y: (z.sum(-1), z.mean(2, True), z.log_softmax(-1).mean((1, 2))),
    "nansum": lambda z, y: (z[some(y)].nansum(), torch.nansum(z, -1, keepdim=True)),
    "max": lambda z, y: (*z.max(-1), *z.softmax(-1).max(dim=2, keepdim=True)),
    "topk": lambda z, y: (*z.topk(3), *torch.topk(z.log_softmax(-1), 1, dim=-1)),
    "casts": lambda z, y: logprobs(z.to(z.device).contiguous().clone().type_as(z), y),
    "detach": lambda z, y: logprobs(z, y) * logprobs(z.detach(), y).exp(),
    "reshapes": lambda z, y: z.unsqueeze(0).squeeze(0).view(-1, z.size(-1))[None].logsumexp(-1),
    "swapped tokens": lambda z, y: logprobs(z.transpose(0, 1), y.T),
    "pieces": lambda z, y: [
        x.logsumexp(-1) for x in (*z.chunk(2, 1), *z.unbind(1), z.narrow(1, 1, 2))
    ],
    "repeated tokens": lambda z, y: logprobs(z[[1, 0, 1]], y[[1, 0, 1]]),
    "one token": lambda z, y: (z[0, 1].logsumexp(0), F.cross_entropy(z[0, 1], y[0, 1])),
    "no token": lambda z, y: logprobs(z[:, :0], y[:, :0]).sum() + logprobs(z, y),
    "first classes": lambda z, y: logprobs(z[..., :50], y % 50),
    "chosen classes": lambda z, y: logprobs(z[..., torch.arange(-9, 90, 2)], y % 50),
    "masked classes": lambda z, y: ce(z[:, 1:, torch.arange(z.shape[-1]) % 3 == 0], y[:, 1:] % 50),
    "softcap": lambda z, y: logprobs(torch.tanh(z / 5) * 5, y),
    "per-token temperature": lambda z, y: logprobs(z / per_token(z), y),
    "temperature after a softcap": lambda z, y: [
        function((z / 5).tanh() * 5 / per_token(z), y) for function in (logprobs, ce)
    ],
    "a 0-d temperature": lambda z, y: logprobs(torch.tensor(1.3) * z, y),
    "per-class vector": lambda z, y: logprobs(ramp(z, z.shape[-1], -3, 3) + z * 2, y),
    "masked tokens": lambda z, y: (lambda keep: F.cross_entropy(z[keep] / 2, y[keep]))(some(y)),
    "cross-entropy": lambda z, y: ce(z, ignoring(y)),
    "cross-entropy, per token": lambda z, y: ce(z, ignoring(y), reduction="none"),
    "cross-entropy of [B, V, T]": lambda z, y: [
        F.cross_entropy(x, y) for x in (z.transpose(1, 2), z.movedim(-1, 1), z.permute(0, 2, 1))
    ],
    "cross-entropy after a read": lambda z, y: (
        entropy(z),
        ce(z, ignoring(y), label_smoothing=0.2),
        ce(z, ignoring(y), weight=ramp(z, z.shape[-1]).to(z.dtype)),
    ),
    "soft targets": lambda z, y: F.cross_entropy(
        z[0], ramp(z, z.shape[-1]).expand(z.shape[1:]).to(z.dtype)
    ),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).transpose(1, 2), ignoring(y)),
    "statistics of [B, V, T]": lambda z, y: (
        z.movedim(-1, 1).log_softmax(1).gather(1, y[:, None]),
        z.movedim(-1, 1).logsumexp(1, keepdim=True),
    ),
    "kl_div": lambda z, y: F.kl_div(
        z.log_softmax(-1), teacher_of(z).softmax(-1), reduction="batchmean"
    ),
    "reverse kl_div": lambda z, y: F.kl_div(
        teacher_of(z).log_softmax(-1), z.log_softmax(-1), reduction="none", log_target=True
    )[some(y)].sum(-1),
    "KL by hand": lambda z, y: [
        function(p.log_softmax(-1), q.log_softmax(-1)).sum(-1)
        for p, q in ((z, teacher_of(z)), (teacher_of(z), z))
        for function in (
            lambda log_p, log_q: log_p.exp() * (log_p - log_q),
            lambda log_p, log_q: (-2 * (log_q - log_p) * log_p.exp())[:, 1:],
            lambda log_p, log_q: log_p.exp() * log_p - log_p.exp() * log_q,
        )
    ],
    "a teacher's softmax as the target": lambda z, y: [
        F.cross_entropy(z.transpose(1, 2), teacher_of(z).softmax(-1).transpose(1, 2)),
        F.cross_entropy(z[0] / 2, teacher_of(z)[0].softmax(-1), reduction="none"),
        -(teacher_of(z).softmax(-1) * z.log_softmax(-1) * per_token(z)).sum(),
    ],
    "one factor detached": lambda z, y: [
        (z.softmax(-1).detach() * z.log_softmax(-1)).sum(-1) + logprobs(z, y)[..., 0],
        (z.softmax(-1) * z.log_softmax(-1).detach()).sum(-1),
    ],
    "nansum of a softmax": lambda z, y: z.softmax(-1).nansum(-1) + logprobs(z, y)[..., 0],
    "amax": lambda z, y: z.logsumexp(-1) - z.detach().amax(-1),
    "a tokenloss function too": lambda z, y: (
        logprobs(z, y).sum() + tokenloss.cross_entropy(z / 2, y)
    ),
}
