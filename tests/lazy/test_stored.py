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


def train(head, before_backward=lambda *_: None, after_step=lambda *_: None):
    """The callbacks get lazy and real logits. Returns how many roots are still alive."""
    optimizer, roots = torch.optim.SGD(head.parameters(), 1.0), []
    for _ in range(8):
        hidden = torch.randn(200, 16, **OPTIONS)
        logits, real = head(hidden), F.linear(hidden, head.weight)
        roots.append(weakref.ref(logits._root))
        before_backward(logits, real)
        logits.logsumexp(-1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(logits, real)
    del logits
    gc.collect()
    return sum(x() is not None for x in roots)


@pytest.mark.parametrize("order", [1, -1])
def test_a_running_cat_does_not_hold_every_call(head, order):
    totals = [[], []]

    def join(*pair):
        for total, logits in zip(totals, pair, strict=True):
            total[:] = [torch.cat([*total, logits[3:5].detach()][::order])]

    assert train(head, join) <= 2
    assert_same(*totals)


@pytest.mark.parametrize("when", ["before_backward", "after_step"])
def test_results_without_gradients_outlast_later_steps(head, when):
    pairs = []

    @torch.no_grad()
    def store(*pair):
        pairs.append([logits[3:5].softmax(-1) for logits in pair])

    assert train(head, **{when: store}) == 1
    assert_same(*zip(*pairs, strict=True))


def test_the_unread_result_of_a_function_does_not_keep_the_old_weight(head):
    module, results = torch.nn.Identity(), []
    module.register_full_backward_hook(lambda *_: None)  # It wraps its input in a Function.
    train(head, lambda logits, _: results.append(module(logits)))
    assert [x._root.own_weight_bytes() for x in results] == [0] * 7 + [head.weight.nbytes]


@pytest.mark.parametrize("metric", [lambda z: z[3:5].std(-1), lambda z: z.logsumexp(-1)])
def test_a_metric_with_a_graph_does_not_hold_the_hidden_states(head, metric):
    pairs = []
    assert train(head, lambda *pair: pairs.append([metric(logits) for logits in pair])) == 0
    torch.testing.assert_close(*zip(*pairs, strict=True))
    with pytest.raises(RuntimeError, match="a second time"):
        pairs[-1][0].sum().backward()


def test_a_result_serves_another_operand_after_the_heads_backward(head):
    hidden = torch.randn(200, 16, **OPTIONS)
    scales = torch.rand(300, **OPTIONS, requires_grad=True)

    def gradient(logits):
        result = (logits.sin() * scales).sum()
        logits.logsumexp(-1).mean().backward()
        return torch.autograd.grad(result, scales)

    torch.testing.assert_close(gradient(head(hidden)), gradient(F.linear(hidden, head.weight)))


@torch.no_grad()
def test_offloading_does_not_delay_it(head):
    with torch.autograd.graph.save_on_cpu():
        found, expected, roots = run_batches(head, lambda z: z[-3:].clone())
    assert len(roots) == 2
    assert_same(found, expected)
