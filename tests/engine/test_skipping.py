"""Tokens whose gradient is 0 are left out of the gradient matmuls and of any recomputation."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import reference
import tokenloss as tl
from meters import Meter, extra_bytes, least_budget
from reference import HERE, assert_identical, check, interpreted, make, run
from schedules import always_skipping, forcing
from tokenloss import engine
from tokenloss.backends import matmul
from tokenloss.backends.protocol import Stats
from tokenloss.engine import chunking
from tokenloss.tokens import Tokens

CPU = SimpleNamespace(device="cpu", backend="torch")
BF16, FP32 = torch.bfloat16, torch.float32


def a_quarter(problem):
    """1 for a quarter of the tokens, which are scattered, and 0 for the others."""
    return (problem.uniform().flatten().argsort() % 4 == 0).view_as(problem.target).float()


def matmuls(step, problem):
    """In units of one matmul of all the tokens with the whole head."""
    with Meter() as meter:
        step(problem.lazy(), problem.target, a_quarter(problem)).backward()
    return meter.products / (problem.target.numel() * problem.tensors["weight"].numel())


PER_TOKEN = {
    "logprobs": lambda z, y, w: (tl.logprobs(z, y) * w).sum(),
    "entropy": lambda z, y, w: (tl.token_stats(z, stats="entropy").entropy * w).sum(),
    "token_loss": lambda z, y, w: tl.token_loss(z, y, lambda s, w: s.logprob.exp() * w, w)[0],
    "gspo": lambda z, y, w: tl.policy_loss(z[:, None], y[:, None], w, method="gspo").loss,
}
SCALAR = {
    "ppo": lambda z, y, w: tl.policy_loss(z, y, w).loss,
    "sapo": lambda z, y, w: tl.policy_loss(z, y, w, method="sapo").loss,
    "clipped": lambda z, y, w: tl.policy_loss(z, y, w + 1, old_logprobs=-99 * (1 - w)).loss,
    "token_weight": lambda z, y, w: tl.cross_entropy(z, y, token_weight=w, z_loss=0.1),
}


@pytest.mark.parametrize("name", PER_TOKEN | SCALAR)
def test_only_forward_multiplies_every_token(schedule, name):
    found = matmuls((PER_TOKEN | SCALAR)[name], make(CPU, tokens=(64,)))
    assert found == 1 + (3 if schedule == "recompute" else 2) / 4


@pytest.mark.parametrize("name", ["logprobs", "ppo"])
def test_compiled_code_skips_them_too_and_its_masked_tokens(name):
    problem = make(CPU, tokens=(64,))
    loss = (PER_TOKEN | SCALAR)[name]

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(hidden, weight, target, weights):
        return loss(tl.linear(hidden, weight), target, weights)

    def multiplied(target, weights):
        with mock.patch.object(matmul, "_multiply_natively", wraps=matmul._multiply_natively) as mm:
            step(*problem.tensors.values(), target, weights).backward()
        products = sum(x.args[0].numel() * x.args[1].shape[1] for x in mm.call_args_list)
        return products / (64 * problem.tensors["weight"].numel())

    torch.compiler.reset()
    assert multiplied(problem.target, a_quarter(problem)) == 1.5
    assert multiplied(problem.ignoring(), torch.ones(64)) == 3 * 0.75


def test_a_frozen_head_streams_unless_most_tokens_had_no_gradient_in_its_last_step():
    problem, found = make(CPU, tokens=(64,), frozen=("weight",)), []
    with forcing("stream"), mock.patch.object(chunking, "tokens_to_keep", return_value=0):
        for weights in *[a_quarter(problem)] * 2, *[torch.ones(64)] * 2:
            with Meter() as meter:
                ours = run(tl.logprobs, problem, problem.target, upstream=weights)
            found.append(meter.products / (64 * problem.tensors["weight"].numel()))
            plain = run(
                reference.logprobs, problem, problem.target, upstream=weights, materialize=True
            )
            torch.testing.assert_close(ours, plain)
    assert found == [2, 1.5, 3, 2]


def test_without_skip_masked_nothing_is_skipped():
    assert matmuls(PER_TOKEN["logprobs"], make(CPU, tokens=(64,), skip_masked=False)) == 3


@pytest.mark.parametrize("name", ["keep", "keep some", "stream", "recompute"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1], ids=["exponentials", "offsets"])
def test_values_and_gradients(place, name, smoothing):
    """One chunk has no gradient at all, and a second backward finds the kept logits in order."""
    tokens = (20,) if interpreted(place) else (70,)
    problem = make(place, dtype=BF16, tokens=tokens, classes=259, width=8, bias=True, rank=2)
    weights = problem.uniform(-1, 2, seed=5) * (problem.uniform() < 0.5)
    weights[16:48] = 0
    options = {"token_weight": weights, "label_smoothing": smoothing}

    def twice(logits, target, **options):
        loss = tl.cross_entropy(logits, target, **options)
        torch.autograd.grad(loss, problem.tensors["weight"], retain_graph=True, allow_unused=True)
        return loss

    with forcing(name):
        ours = twice if name == "keep" else tl.cross_entropy
        found = check(ours, reference.cross_entropy, problem, problem.ignoring(), **options)
    assert not found["d_hidden"][weights == 0].any()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_no_token_has_a_gradient(place, schedule, dtype):
    problem = make(place, dtype=dtype, tokens=(3,), bias=True)
    found = run(tl.logprobs, problem, problem.target, upstream=0.0)
    assert not any(found[f"d_{name}"].any() for name in problem.tensors)


@pytest.mark.parametrize("skip_masked", [True, False])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_nan_in_a_token_without_a_gradient_leaves_no_trace(place, dtype, skip_masked):
    problem = make(place, dtype=dtype, tokens=(4,), skip_masked=skip_masked)
    upstream = torch.tensor([0.0, 1, 0, 2], device=place.device)
    spoiled = problem.tensors["hidden"].where(upstream[:, None] != 0, torch.nan)
    with always_skipping():
        found, expected = (
            run(tl.logprobs, x, problem.target, upstream=upstream)
            for x in (problem.replace(hidden=spoiled), problem)
        )
    assert_identical(found | {"value": 0}, expected | {"value": 0})


@pytest.mark.parametrize("name", ["logprobs", "token_weight"])
def test_skipping_stays_within_the_least_budget(name):
    problem = make(CPU, dtype=BF16, tokens=(12,), classes=601)
    weights = a_quarter(problem)

    def loss(logits, target):
        return (PER_TOKEN | SCALAR)[name](logits, target, weights)

    budget = problem.options["memory_budget"] = least_budget(loss, problem)
    assert extra_bytes(loss, problem) <= budget


@pytest.mark.parametrize("keeps", [True, False, "freed"])
@pytest.mark.parametrize("field", ["logprob", "logsumexp"])
def test_differentiate_takes_some_of_the_gradients(place, field, keeps):
    problem = make(place, dtype=BF16, tokens=(5,))
    upstream = torch.tensor([0.0, 1, 0, -2, 3], device=place.device)

    def ours(hidden, weight, target):
        logits = tl.linear(hidden, weight, backend=place.backend)
        spec = Tokens(logits, target).spec(("logprob", "logsumexp"), ("argmax",))
        needs_grad = True, True, False, False, False
        with torch.no_grad(), always_skipping():
            _, saved = engine.measure(spec, needs_grad, bool(keeps))
            assert bool(saved.kept) == bool(keeps)
            if keeps == "freed":
                saved.kept.clear()
            return engine.differentiate(spec, needs_grad, saved, Stats(**{field: upstream}))[:2]

    def formula(*inputs):
        *leaves, target = inputs
        leaves = [x.detach().requires_grad_() for x in leaves]
        found = reference.token_stats(leaves[0] @ leaves[1].T, target)[field]
        return torch.autograd.grad(found, leaves, upstream.to(found))

    check(ours, formula, *(x.detach() for x in problem.tensors.values()), problem.ignoring())


@pytest.mark.gpu
def test_a_graph_of_compiled_code_needs_no_count():
    problem = make(HERE, dtype=BF16, tokens=(300,))
    leaves, target = list(problem.tensors.values()), problem.ignoring()

    def loss(hidden, weight):
        return tl.logprobs(tl.linear(hidden, weight), target)[::2].sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    with always_skipping():
        expected = torch.autograd.grad(loss(*leaves), leaves)
        for _ in range(4):  # It warms up, records, and then replays.
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(torch.autograd.grad(compiled(*leaves), leaves), expected)
