"""Lazy logits that leave or enter a compiled graph keep their place in the autograd graph."""

import dataclasses
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import tokenloss
from lazy.test_compiled_readers import Logsumexp, Reversal
from reference import HERE

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")
reverse = Reversal.apply  # as users bind it, long before anything is compiled


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def assert_as_on_real_logits(step, rows=(20,), head=False):
    """`step` gets a function that makes logits, the hidden states, and `compiled` or a no-op."""
    torch.compiler.reset()
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": HERE.device}
    layer = tokenloss.Head(8, 50, lazy=True, **options)

    def real(hidden):
        return F.linear(hidden, layer.weight)

    def results(make, wrap, hidden):
        layer.zero_grad()
        hidden = hidden.clone().requires_grad_()
        loss = step(make, hidden, wrap).sin().sum() + hidden.sum()
        loss.backward()
        return loss, hidden.grad, layer.weight.grad

    lazy = layer if head else lambda hidden: tokenloss.linear(hidden, layer.weight)
    for count in rows:
        hidden = torch.randn(count, 8, **options)
        expected = results(real, lambda function, **_: function, hidden)
        torch.testing.assert_close(results(lazy, compiled, hidden), expected)


def hooked(logits):
    logits.register_hook(lambda gradient: -2 * gradient)
    return logits


def made_real(logits):
    logits.cumsum(0)
    return logits.mul_(2)


@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda z: reverse(z).logsumexp(-1),
        Logsumexp.apply,
        lambda z: hooked(z).logsumexp(-1),
        lambda z: checkpoint(torch.logsumexp, z, -1, use_reentrant=True),
    ],
    ids=["returning", "reading", "hook", "checkpoint"],
)
def test_autograd_sees_what_leaves_a_graph(use, head):
    assert_as_on_real_logits(lambda make, hidden, wrap: use(wrap(make)(hidden)), head=head)


@pytest.mark.parametrize(
    "change",
    [lambda z: z[2:].T.T, lambda z: z / 2, lambda z: z.div_(2), made_real],
    ids=["view", "scaled", "in place", "real"],
)
def test_logits_may_change_before_they_leave(change):
    def step(make, hidden, wrap):
        logits = wrap(lambda x: change(make(x)))(hidden)
        return reverse(logits).logsumexp(-1) + Logsumexp.apply(logits) * logits[:, 3]

    assert_as_on_real_logits(step)


def test_logits_of_any_size_leave_the_same_graph():
    def step(make, hidden, wrap):
        return reverse(wrap(make, dynamic=True)(hidden)).logsumexp(-1)

    assert_as_on_real_logits(step, rows=(20, 7, 11))


class Pair(NamedTuple):
    logits: torch.Tensor
    total: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Frozen:
    logits: torch.Tensor


def test_every_holder_gets_the_same_tensor():
    torch.compiler.reset()
    hidden, weight, seen = torch.randn(4, 8), torch.randn(50, 8, requires_grad=True), []

    @compiled
    def model():
        logits = tokenloss.linear(hidden, weight)
        seen.append(logits)
        return Pair(logits, hidden.sum()), Frozen(logits), {"logits": logits}

    pair, frozen, named = model()
    assert seen[0] is pair.logits is frozen.logits is named["logits"]
    assert torch.is_tensor(seen[0])
    assert seen[0].grad_fn is not None


def test_a_hook_sees_the_gradient_of_a_view_that_left_with_it():
    def step(make, hidden, wrap):
        view, logits = wrap(lambda x: ((z := make(x))[1:], z))(hidden)
        hooked(logits)
        return view.logsumexp(-1)

    assert_as_on_real_logits(step)


def test_a_reentrant_checkpoint_may_return_them():
    def step(make, hidden, wrap):
        return checkpoint(wrap(make), hidden, use_reentrant=True).logsumexp(-1)

    assert_as_on_real_logits(step)


def test_they_cross_a_graph_break():
    def step(make, hidden, wrap):
        def loss(hidden):
            logits = make(hidden)
            first = logits.logsumexp(-1)
            torch._dynamo.graph_break()
            return first + reverse(logits).logsumexp(-1) * logits.logsumexp(-1)

        return wrap(loss, fullgraph=False)(hidden)

    assert_as_on_real_logits(step)


@pytest.mark.parametrize("first", ["eager", "compiled"])
def test_a_whole_graph_takes_the_output_of_a_head(first):
    def step(make, hidden, wrap):
        logits = (wrap(make) if first == "compiled" else make)(hidden)
        return wrap(lambda z: z.logsumexp(-1))(logits)

    assert_as_on_real_logits(step, head=True)


@pytest.mark.parametrize("intercept", [hooked, reverse])
@pytest.mark.parametrize(
    "change",
    [lambda z, _: z[1:], lambda z, _: z / 2, lambda z, other: torch.cat([other, z])],
    ids=["view", "scaled", "joined"],
)
def test_compiled_code_does_not_go_round_a_hook_or_a_function(intercept, change):
    def step(make, hidden, wrap):
        logits = change(intercept(make(hidden)), make(2 * hidden))
        return wrap(lambda z: z.logsumexp(-1), fullgraph=False)(logits)

    assert_as_on_real_logits(step)


@pytest.mark.parametrize(
    "use",
    [lambda z: z.logsumexp(-1), lambda z: z[1:], lambda z: z.div_(2)],
    ids=["read", "view", "write"],
)
@pytest.mark.parametrize("bias", [False, True], ids=["plain", "with a bias"])
def test_a_hook_that_comes_too_late_is_refused(use, bias):
    torch.compiler.reset()
    logits = tokenloss.Head(8, 50, lazy=True)(torch.randn(4, 8))
    if bias:  # This makes a new head.
        logits.add_(torch.ones(50))
    compiled(use)(logits)
    with pytest.raises(RuntimeError, match="goes straight to the head"):
        hooked(logits)


def test_a_hook_after_the_loss_in_one_compiled_function_is_refused():
    torch.compiler.reset()

    def loss(hidden, weight):
        logits = tokenloss.linear(hidden, weight)
        return logits.logsumexp(-1), hooked(logits)

    with pytest.raises(RuntimeError, match="goes straight to the head"):
        compiled(loss, fullgraph=False)(torch.randn(4, 8), torch.randn(50, 8, requires_grad=True))


@pytest.mark.parametrize(
    "branch",
    [
        lambda z: z / 2 if isinstance(z, torch.Tensor) else z,
        lambda z: z / 2 if isinstance(z, (list, torch.Tensor)) else z,
        lambda z: z / 2 if isinstance(z, torch.nn.Parameter) else z,
        lambda z: z / 2 if torch.is_tensor(z) else z,
        lambda z: tree_map_only(torch.Tensor, lambda x: x / 2, {"z": z})["z"],
    ],
    ids=["isinstance", "tuple", "another class", "is_tensor", "tree_map_only"],
)
def test_they_count_as_a_tensor_inside_a_graph(branch):
    assert_as_on_real_logits(lambda make, x, wrap: wrap(lambda: branch(make(x)))().logsumexp(-1))


CHANGES = {
    "function": lambda z, x: reverse(z),
    "bias": lambda z, x: z + x[:7].flatten()[:50],
    "bias and factor": lambda z, x: (z + x[:7].flatten()[:50]) / x.square().mean(),
    "factor for each token": lambda z, x: z * x[:, :1],
    "mask": lambda z, x: z.masked_fill(x[:7].flatten()[:50] > 0, -9.0),
    "where": lambda z, x: torch.where(z > 0, z, 0.0),
    "pointwise": lambda z, x: z.clamp(-0.5, 0.5).sin(),
    "operators": lambda z, x: 1 - z**2,
    "classes": lambda z, x: z[:, 10:40],
    "tokens": lambda z, x: torch.cat([z, z.flip(0)]),
    "along the classes": lambda z, x: z.cumsum(-1),
}


@pytest.mark.parametrize("passed_in", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_whole_graph_returns_what_it_made_of_them(name, passed_in):
    def step(make, hidden, wrap):
        if passed_in:
            return wrap(CHANGES[name])(make(hidden), hidden).logsumexp(-1)
        return wrap(lambda x: CHANGES[name](make(x), x))(hidden).logsumexp(-1)

    assert_as_on_real_logits(step, head=True)


def test_a_function_on_frozen_logits_gives_its_other_gradients():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, factor):
            return logits * factor

        @staticmethod
        def backward(ctx, gradient):
            return gradient, gradient.square().sum()

    def step(make, hidden, wrap):
        def loss(hidden):
            return Scaled.apply(make(hidden).detach(), hidden.mean()).logsumexp(-1)

        return wrap(loss)(hidden)

    assert_as_on_real_logits(step)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_read_without_gradients_keeps_their_history(mode):
    def step(make, hidden, wrap):
        logits = make(hidden)
        with mode():
            read = wrap(lambda z: z.cumsum(0))(logits)
        return logits.logsumexp(-1) + read[:, 0]

    assert_as_on_real_logits(step)


def halve_without_gradients(z):
    with torch.no_grad():
        z.div_(2)
    return z


@pytest.mark.parametrize("use", [Logsumexp.apply, halve_without_gradients])
def test_a_hook_outlasts_a_compiled_function_or_write(use):
    def step(make, hidden, wrap):
        return wrap(lambda z: use(z), fullgraph=False)(hooked(make(hidden))).logsumexp(-1)

    assert_as_on_real_logits(step)


def test_the_first_graph_of_a_process_takes_them_as_a_tensor():
    code = """
import torch, tokenloss
logits = tokenloss.linear(torch.randn(4, 8), torch.randn(50, 8))
assert torch.compile(lambda z, x: x + torch.is_tensor(z), backend="eager")(logits, torch.zeros(()))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
