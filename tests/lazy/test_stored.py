"""Logits that the caller stores from every batch do not hold that batch's memory."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import tokenloss
from reference import HERE

OPTIONS = {"dtype": torch.float64, "device": HERE.device}


@pytest.fixture
def head():
    torch.manual_seed(0)
    return tokenloss.Head(16, 300, lazy=True, strict=True, **OPTIONS)


def run_batches(head, store, after=lambda: None, tokens=200):
    """Returns what was stored, what real logits would have stored, and the roots still alive."""
    found, expected, roots = [], [], []
    for _ in range(8):
        hidden = torch.randn(tokens, 16, **OPTIONS)
        logits = head(hidden)
        roots.append(weakref.ref(logits._root))
        logits.logsumexp(-1), logits.topk(5), logits.std(-1)
        found.append(store(logits))
        expected.append(store(F.linear(hidden, head.weight)))
        after()
    del logits
    gc.collect()
    return found, expected, [x() for x in roots if x() is not None]


def assert_same(found, expected):
    for ours, stock in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.sin().sum(-1), stock.sin().sum(-1))


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_few_tokens_do_not_hold_the_hidden_states(head, has_gradients):
    with torch.set_grad_enabled(has_gradients):
        found, expected, roots = run_batches(head, lambda z: z[-3:].detach().clone())
    assert len(roots) == 2
    assert_same(found, expected)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_many_tokens_stay_lazy_and_do_not_hold_all_the_logits(head, has_gradients):
    with torch.set_grad_enabled(has_gradients):
        found, expected, roots = run_batches(head, lambda z: z[:150].detach().clone())
    assert [x.has_kept for x in roots] == [False] * 6 + [True] * 2
    assert_same(found, expected)
    assert [x.has_kept for x in roots] == [False] * 6 + [True] * 2


def test_a_call_that_waits_for_its_backward_keeps_its_logits(head):
    *_, roots = run_batches(head, lambda z: z)
    assert [x.has_kept for x in roots] == [False] + [True] * 7


@torch.no_grad()
def test_stored_logits_do_not_hold_a_weight_that_was_replaced(head):
    def update():
        head.weight.data = 0.9 * head.weight.data

    found, expected, roots = run_batches(head, lambda z: z[:5].clone(), update, tokens=20)
    assert len(roots) == 2
    assert_same(found, expected)


@pytest.mark.gpu
@torch.no_grad()
def test_logits_that_were_moved_to_the_cpu_free_the_gpu(head):
    found, expected, roots = run_batches(head, lambda z: z.cpu())
    assert len(roots) == 2
    assert_same(found, expected)


def test_logits_computed_in_inference_mode_can_be_trained_against(head):
    hidden = torch.randn(200, 16, **OPTIONS)
    with torch.no_grad():
        stored, expected = head(hidden)[:3].clone(), F.linear(hidden[:3], head.weight)
    with torch.inference_mode():
        head(hidden), head(hidden)
    assert stored._memory.real is not None
    scale = torch.ones(300, **OPTIONS, requires_grad=True)
    (stored * scale).sum().backward()
    torch.testing.assert_close(scale.grad, expected.sum(0))
