"""What each kind of case computes: in plain PyTorch, with tokenloss, and with the peers.

A plain formula takes the differentiable inputs and `rows`, the tokens that the first of them
holds. It serves as the eager peer, as the compiled peer and, in chunks, as the reference.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import tokenloss
from benchmarks import peers
from benchmarks.inputs import copy_floor, logprob_chunks, matmul_floor
from tokenloss._measure import reference, value_and_gradients

OURS = "tokenloss"
COMPILED = "ours-compiled"  # the same call, inside torch.compile
DEFAULT = "ours-default"  # the same call, without the option that the case is about
ALL = slice(None)


@dataclass
class Problem:
    contenders: dict[str, Callable]  # each returns its value and gradients, by name
    make_floor: Callable
    make_reference: Callable


def _with_pytorch(plain, ours, others):
    # With fullgraph, Dynamo raises where it would otherwise fall back to eager.
    compiled = torch.compile(plain, dynamic=False, fullgraph=True)
    inside = torch.compile(ours, dynamic=False, fullgraph=True)
    return {OURS: ours, COMPILED: inside, "eager": plain, "compile": compiled, **others}


def _problem(shape, inputs, plain, ours, others, make_floor, upstream=None):
    contenders = {
        name: functools.partial(value_and_gradients, function, inputs, upstream)
        for name, function in _with_pytorch(plain, ours, others).items()
    }
    return Problem(
        contenders, make_floor, lambda: reference(plain, inputs, shape.classes, upstream)
    )


def _head_problem(shape, hidden, weight, plain, ours, others, upstream=None, teacher=None):
    inputs = {"dH": hidden, "dW": weight}
    make_floor = functools.partial(matmul_floor, hidden, weight, teacher)
    return _problem(shape, inputs, plain, ours, others, make_floor, upstream)


def _trainable_head(shape):
    hidden, weight, target = shape.head()
    return hidden.requires_grad_(), weight.requires_grad_(), target


def _upcast(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _pick(logprobs, target):
    return logprobs.gather(-1, target[:, None]).squeeze(-1)


def _entropy(logprobs):
    return -(logprobs.exp() * logprobs).sum(-1)


def cross_entropy(
    shape, frozen=False, flat=False, memory_budget=None, samples=None, precision="exact", **options
):
    """The options are `softcap`, `label_smoothing` and `masked`."""
    hidden, weight, target = _trainable_head(shape)
    if flat:  # as at initialisation
        weight.detach().mul_(0.02)
    weight.requires_grad_(not frozen)
    softcap, smoothing = options.get("softcap"), options.get("label_smoothing", 0.0)
    if options.get("masked"):
        target[shape.noise(shape.tokens, seed=2).argsort()[::2]] = -100
    live = int((target != -100).sum())
    # Nobody trains in fp16 without a loss scale.
    upstream = torch.tensor(4096.0, device=shape.device) if shape.dtype == torch.float16 else None

    def plain(hidden, weight, rows=ALL):
        logits = _upcast(F.linear(hidden, weight))
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        total = F.cross_entropy(logits, target[rows], reduction="sum", label_smoothing=smoothing)
        return total / live

    def ours(hidden, weight):
        how = {"memory_budget": memory_budget, "grad_samples": samples, "precision": precision}
        logits = tokenloss.linear(hidden, weight, softcap=softcap, **how)
        return tokenloss.cross_entropy(logits, target, label_smoothing=smoothing)

    candidates = peers.CPU_HEAD if shape.dtype == torch.float32 else peers.HEAD
    others = (
        {} if samples or precision == "int8" else peers.accepting(candidates, target, **options)
    )
    return _head_problem(shape, hidden, weight, plain, ours, others, upstream)


def cross_entropy_with_extras(shape, z_loss=1e-4):
    """A bias, z-loss and token weights, with the entropy and the argmax reported."""
    hidden, weight, target = _trainable_head(shape)
    bias = (0.1 * shape.noise(shape.classes, seed=2)).to(shape.dtype).requires_grad_()
    token_weight = shape.noise(shape.tokens, seed=3).sigmoid()
    report = {}

    def plain(hidden, weight, bias, rows=ALL):
        logits = _upcast(F.linear(hidden, weight, bias))
        losses = F.cross_entropy(logits, target[rows], reduction="none")
        losses = losses + z_loss * logits.logsumexp(-1).square()
        # Kept, so that the compiler cannot drop the work.
        report["entropy"] = _entropy(logits.detach().log_softmax(-1))
        report["argmax"] = logits.argmax(-1)
        return (losses * token_weight[rows]).sum() / shape.tokens

    def ours(hidden, weight, bias):
        loss, _ = tokenloss.cross_entropy(
            tokenloss.linear(hidden, weight, bias),
            target,
            token_weight=token_weight,
            z_loss=z_loss,
            return_stats=("entropy", "argmax"),
        )
        return loss

    inputs = {"dH": hidden, "dW": weight, "dB": bias}
    return _problem(shape, inputs, plain, ours, {}, lambda: matmul_floor(hidden, weight))


def accumulation(shape, autocast=False):
    """A micro-batch's cross-entropy, whose gradient is added to the weight's existing `.grad`.

    With `autocast`, the weight and its gradient are fp32. That `.grad` counts as an input.
    """
    hidden, narrow, target = _trainable_head(shape)
    weight = narrow.detach().float().requires_grad_() if autocast else narrow
    weight.grad, started = torch.zeros_like(weight), set()

    def plain(hidden, weight, rows=ALL):
        logits = _upcast(F.linear(hidden, weight))
        return F.cross_entropy(logits, target[rows], reduction="sum") / shape.tokens

    def ours(hidden, weight, accumulate=True):
        logits = tokenloss.linear(hidden, weight, accumulate=accumulate)
        return tokenloss.cross_entropy(logits, target)

    def step(function):
        if function not in started:  # A contender's first call is checked against the reference.
            started.add(function)
            weight.grad.zero_()
        leaf = hidden.detach().requires_grad_()
        with torch.autocast(shape.device, shape.dtype, enabled=autocast):
            value = function(leaf, weight)
        value.backward()
        return {"value": value.detach(), "dH": leaf.grad, "dW": weight.grad}

    functions = _with_pytorch(plain, ours, peers.accepting(peers.HEAD, target))
    functions[COMPILED] = torch.compile(ours, dynamic=False)  # It has to break its graph.
    functions[DEFAULT] = functools.partial(ours, accumulate=False)
    return Problem(
        {name: functools.partial(step, function) for name, function in functions.items()},
        lambda: matmul_floor(hidden, narrow),
        lambda: reference(plain, {"dH": hidden, "dW": weight}, shape.classes),
    )


def against_compile(shape, problem, like=None):
    """`problem`, with `torch.compile` of its plain formula as the floor, or of that of `like`."""
    found = problem(shape)
    plain = (found if like is None else like(shape)).contenders
    # A tiny shape only tests this program, and should not wait for a compiler.
    floor = plain["eager" if shape == shape.tiny() else "compile"]
    del found.contenders["compile"]
    return replace(found, make_floor=lambda: floor)


def inside_compile(shape, problem):
    """`problem`, in which tokenloss runs inside `torch.compile`."""
    found = problem(shape)
    compiled = found.contenders.pop(COMPILED)
    if shape != shape.tiny():
        found.contenders |= {DEFAULT: found.contenders[OURS], OURS: compiled}
    return found


def z_loss(shape, weight_of_z=1e-4):
    """Cross-entropy with a bias and z-loss."""
    hidden, weight, target = _trainable_head(shape)
    bias = (0.1 * shape.noise(shape.classes, seed=2)).to(shape.dtype).requires_grad_()

    def plain(hidden, weight, bias, rows=ALL):
        logits = _upcast(F.linear(hidden, weight, bias))
        total = F.cross_entropy(logits, target[rows], reduction="sum")
        return (total + weight_of_z * logits.logsumexp(-1).square().sum()) / shape.tokens

    def ours(hidden, weight, bias):
        logits = tokenloss.linear(hidden, weight, bias)
        return tokenloss.cross_entropy(logits, target, z_loss=weight_of_z)

    inputs = {"dH": hidden, "dW": weight, "dB": bias}
    return _problem(shape, inputs, plain, ours, {}, lambda: matmul_floor(hidden, weight))


def varying_tokens(shape):
    """Half-masked cross-entropy with another token count at each call, down to three quarters.

    The floor is the same call, always with the mean of those counts.
    """
    hidden, weight, target = _trainable_head(shape)
    target[shape.noise(shape.tokens, seed=2).argsort()[::2]] = -100
    # All the tokens come first, since the first call is checked against the reference.
    counts = [shape.tokens - less for less in range(shape.tokens // 4)]
    counts[1:] = random.Random(0).sample(counts[1:], len(counts) - 1)

    def cycling(counts):
        batches = [
            ({"dH": hidden[:n].detach().requires_grad_(), "dW": weight}, target[:n]) for n in counts
        ]
        upcoming = itertools.cycle(batches)

        def call():
            inputs, labels = next(upcoming)
            return value_and_gradients(
                lambda *head: tokenloss.cross_entropy(tokenloss.linear(*head), labels), inputs
            )

        return call

    def plain(hidden, weight, rows=ALL):
        logits = _upcast(F.linear(hidden, weight))
        return F.cross_entropy(logits, target[rows], reduction="sum") / (target != -100).sum()

    return Problem(
        {OURS: cycling(counts)},
        lambda: cycling([sum(counts) // len(counts)]),
        lambda: reference(plain, {"dH": hidden, "dW": weight}, shape.classes),
    )


def logprobs(shape, grad, precision="exact", share=1.0):
    """Only a `share` of the tokens, which are scattered, get a gradient."""
    hidden, weight, target = _trainable_head(shape) if grad else shape.head()

    def plain(hidden, weight, rows=ALL):
        return _pick(_upcast(F.linear(hidden, weight)).log_softmax(-1), target[rows])

    def ours(hidden, weight):
        logits = tokenloss.linear(hidden, weight, precision=precision)
        return tokenloss.logprobs(logits, target)

    candidates = {"fp8": peers.fp8_logprobs} if precision == "int8" else peers.LOGPROBS
    others = peers.accepting(candidates, target)
    upstream = shape.noise(shape.tokens, seed=2) / shape.tokens
    upstream[shape.noise(shape.tokens, seed=3).argsort()[round(share * shape.tokens) :]] = 0
    return _head_problem(shape, hidden, weight, plain, ours, others, upstream)


def support(shape, kept):
    """Logprobs over each token's likeliest classes and its target, as after top-k sampling."""
    hidden, weight, target = _trainable_head(shape)
    kept = min(kept, shape.classes)
    ids = torch.cat([chunk.topk(kept).indices for _, chunk in logprob_chunks(hidden, weight)])

    def plain(hidden, weight, rows=ALL):
        labels = target[rows, None]
        logits = _upcast(F.linear(hidden, weight).gather(-1, torch.cat([labels, ids[rows]], -1)))
        others = logits[:, 1:].masked_fill(ids[rows] == labels, -math.inf)
        return torch.cat([logits[:, :1], others], -1).log_softmax(-1)[:, 0]

    def ours(hidden, weight):
        return tokenloss.logprobs(tokenloss.linear(hidden, weight), target, support=ids)

    upstream = shape.noise(shape.tokens, seed=2) / shape.tokens
    return _head_problem(shape, hidden, weight, plain, ours, {}, upstream)


def policy(shape, entropy_coef=0.0, kl_coef=0.04, sequences=8, share=1.0):
    """PPO with a KL term, a little off policy. Only a `share` of the advantages are not 0."""
    hidden, weight, target = _trainable_head(shape)
    current = torch.cat(
        [_pick(chunk, target[rows]) for rows, chunk in logprob_chunks(hidden, weight)]
    )
    old, ref = (current + 0.1 * shape.noise(shape.tokens, seed) for seed in (2, 3))
    advantages = shape.noise(sequences, seed=4)
    advantages[shape.noise(sequences, seed=5).argsort()[round(share * sequences) :]] = 0
    token_advantages = advantages.repeat_interleave(shape.tokens // sequences)

    def objective(logprob, entropy=0.0, rows=ALL):
        ratio, advantage = (logprob - old[rows]).exp(), token_advantages[rows]
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        gap = ref[rows] - logprob
        losses = kl_coef * (gap.exp() - gap - 1) - gain - entropy_coef * entropy
        return losses.sum() / shape.tokens

    def plain(hidden, weight, rows=ALL):
        logprobs = _upcast(F.linear(hidden, weight)).log_softmax(-1)
        entropy = _entropy(logprobs) if entropy_coef else 0.0
        return objective(_pick(logprobs, target[rows]), entropy, rows)

    def ours(hidden, weight):
        return tokenloss.policy_loss(
            tokenloss.linear(hidden.unflatten(0, (sequences, -1)), weight),
            target.view(sequences, -1),
            advantages,
            old_logprobs=old.view(sequences, -1),
            ref_logprobs=ref.view(sequences, -1),
            kl_coef=kl_coef,
            entropy_coef=entropy_coef,
        ).loss

    def through(peer, *head):
        return objective(*peer(*head)) if entropy_coef else objective(peer(*head))

    options = {"entropy": True} if entropy_coef else {}
    others = {
        name: functools.partial(through, peer)
        for name, peer in peers.accepting(peers.LOGPROBS, target, **options).items()
    }
    return _head_problem(shape, hidden, weight, plain, ours, others)


def sample(shape):
    """Contenders draw different tokens, so there is no error to measure."""
    hidden, weight, _ = shape.head()

    def plain(hidden, weight):
        return torch.multinomial(_upcast(F.linear(hidden, weight)).softmax(-1), 1)

    def ours(hidden, weight):
        return tokenloss.sample(tokenloss.linear(hidden, weight))[0]

    return replace(_head_problem(shape, hidden, weight, plain, ours, {}), make_reference=dict)


def _kl(first, second):
    return (first.exp() * (first - second)).sum()


def _jsd(student, teacher):
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(student, mixture) + _kl(teacher, mixture)) / 2


# For each: its sum over log-softmaxes, our function, and the peers' options.
_DIVERGENCES = {
    "kl": (lambda student, teacher: _kl(teacher, student), "kl_divergence", {}),
    "jsd": (_jsd, "js_divergence", {"beta": 0.5}),
    "total-variation": (
        lambda student, teacher: (student.exp() - teacher.exp()).abs().sum() / 2,
        "total_variation",
        None,
    ),
}


def divergence(shape, kind):
    """Between two heads of one shape."""
    formula, function, peer_options = _DIVERGENCES[kind]
    hidden, weight, _ = _trainable_head(shape)
    teacher = teacher_hidden, teacher_weight = shape.head(seed=2)[:2]

    def plain(hidden, weight, rows=ALL):
        wanted = F.linear(teacher_hidden[rows].to(hidden.dtype), teacher_weight.to(hidden.dtype))
        given = F.linear(hidden, weight)
        return (
            formula(_upcast(given).log_softmax(-1), _upcast(wanted).log_softmax(-1)) / shape.tokens
        )

    def ours(hidden, weight):
        student = tokenloss.linear(hidden, weight)
        return getattr(tokenloss, function)(student, tokenloss.linear(*teacher))

    others = {}
    if peer_options is not None:
        others = peers.accepting(peers.DIVERGENCE, teacher, **peer_options)
    return _head_problem(shape, hidden, weight, plain, ours, others, teacher=teacher)


def hard_and_soft(shape, temperature=2.0):
    """Half the cross-entropy plus half the KL at a temperature, between two heads of one shape."""
    hidden, weight, target = _trainable_head(shape)
    teacher = teacher_hidden, teacher_weight = shape.head(seed=2)[:2]

    def plain(hidden, weight, rows=ALL):
        wanted = F.linear(teacher_hidden[rows].to(hidden.dtype), teacher_weight.to(hidden.dtype))
        given = _upcast(F.linear(hidden, weight))
        soft = _kl(*((x / temperature).log_softmax(-1) for x in (_upcast(wanted), given)))
        return (F.cross_entropy(given, target[rows], reduction="sum") + soft) / (2 * shape.tokens)

    def ours(hidden, weight):
        sides = tokenloss.linear(hidden, weight), tokenloss.linear(*teacher)
        return tokenloss.distillation_loss(*sides, target, temperature=temperature)

    others = peers.accepting(peers.HARD_AND_SOFT, teacher, target, temperature=temperature)
    return _head_problem(shape, hidden, weight, plain, ours, others, teacher=teacher)


def top_k_divergence(shape, kept=64):
    """The forward KL from a cached teacher."""
    hidden, weight, _ = _trainable_head(shape)
    tops = [chunk.topk(kept) for _, chunk in logprob_chunks(*shape.head(seed=2)[:2])]
    cached, ids = (torch.cat(parts) for parts in zip(*tops, strict=True))

    def with_rest(logprobs):
        rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp_min(1e-30)
        return torch.cat([logprobs, rest.log()], -1)

    def plain(hidden, weight, rows=ALL):
        student = _upcast(F.linear(hidden, weight)).log_softmax(-1).gather(-1, ids[rows])
        return _kl(with_rest(cached[rows]), with_rest(student)) / shape.tokens

    def ours(hidden, weight):
        return tokenloss.kl_divergence(
            tokenloss.linear(hidden, weight), tokenloss.TopK(ids, cached)
        )

    return _head_problem(shape, hidden, weight, plain, ours, {})


class _Activation(torch.autograd.Function):
    """Turns a leaf into an intermediate result, as real logits are, without a copy."""

    @staticmethod
    def forward(ctx, leaf):
        return leaf.data

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def _through_autograd(function, logits):
    # Not `backward()`: it may copy a gradient into a leaf's `.grad`, which real logits never pay.
    loss = function(_Activation.apply(logits))
    if not logits.requires_grad:
        return {"value": loss}
    return {"value": loss.detach(), "dZ": torch.autograd.grad(loss, logits)[0]}


def _dense_problem(shape, logits, plain, ours, others, copied):
    def logits_for(name):  # Liger overwrites them
        if name != "liger":
            return logits
        return logits.detach().clone().requires_grad_(logits.requires_grad)

    contenders = {
        name: functools.partial(_through_autograd, function, logits_for(name))
        for name, function in _with_pytorch(plain, ours, others).items()
    }
    return Problem(
        contenders,
        lambda: copy_floor(copied),
        lambda: reference(plain, {"dZ": logits}, shape.classes),
    )


def _hard_labels(shape):
    hidden, weight, target = shape.head()

    def plain(logits, rows=ALL):
        return F.cross_entropy(_upcast(logits), target[rows], reduction="sum") / shape.tokens

    return F.linear(hidden, weight), target, plain


def dense(shape, grad=True):
    logits, target, plain = _hard_labels(shape)
    logits.requires_grad_(grad)

    def ours(logits):
        return tokenloss.cross_entropy(logits, target)

    return _dense_problem(shape, logits, plain, ours, peers.accepting(peers.DENSE, target), logits)


def dense_overwritten(shape):
    """Calls after the first see its gradient as their logits, and move the same bytes."""
    logits, target, plain = _hard_labels(shape)
    scratch = logits.clone().requires_grad_()

    def ours(logits):
        return tokenloss.cross_entropy(tokenloss.dense(logits, overwrite=True), target)

    return Problem(
        {OURS: lambda: _through_autograd(ours, scratch)},
        lambda: copy_floor(logits),
        lambda: reference(plain, {"dZ": logits.requires_grad_()}, shape.classes),
    )


def dense_one_kernel(shape):
    """The mean loss and the gradient of the sum, with no autograd."""
    logits, target, plain = _hard_labels(shape)

    def ours(logits, target):
        from tokenloss.compat import triton_cross_entropy_forward_backward

        return triton_cross_entropy_forward_backward(logits, target, float(shape.tokens))

    def call(function):
        loss, gradient = function(logits, target)
        return {"value": loss, "dZ": gradient}

    def make_reference():
        inputs = {"dZ": logits.detach().requires_grad_()}
        return reference(plain, inputs, shape.classes, torch.tensor(float(shape.tokens)))

    contenders = {OURS: lambda: call(ours), "quack": lambda: call(peers.quack_one_kernel)}
    return Problem(contenders, lambda: copy_floor(logits), make_reference)


def dense_soft(shape):
    """16-bit logits and their gradient, with fp32 targets, are as many bytes as a copy of those."""
    logits = F.linear(*shape.head()[:2]).requires_grad_()
    probs = F.linear(*shape.head(seed=2)[:2]).float().softmax(-1)

    def plain(logits, rows=ALL):
        return -(probs[rows] * _upcast(logits).log_softmax(-1)).sum() / shape.tokens

    def ours(logits):
        return tokenloss.soft_cross_entropy(logits, probs)

    return _dense_problem(shape, logits, plain, ours, {}, probs)
