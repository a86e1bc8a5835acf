"""Each thread's call of one model has its own mode, and is counted."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tokenloss
from hf.models import batch, build
from tokenloss import hf


def overlapping(model, first, second):
    """Both results. `first` starts first, and waits before its head until `second` has ended."""
    started, ended = threading.Event(), threading.Event()

    def wait(*_):
        if not started.is_set():
            started.set()
            assert ended.wait(60)

    with model.model.register_forward_hook(wait), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(first)
        try:
            assert started.wait(60)
            result = second()
        finally:
            ended.set()
        return waiting.result(), result


@pytest.mark.parametrize("order", [1, -1])
def test_one_thread_trains_while_another_needs_real_logits(order):
    model, stock = hf.enable(build(), lazy=False, strict=True), build()(**batch())
    calls = [lambda: model(**batch()), torch.no_grad()(lambda: model(batch()["input_ids"]))]
    trained, scored = overlapping(model, *calls[::order])[::order]
    assert trained.logits is None
    torch.testing.assert_close(trained.loss, stock.loss)
    assert type(scored.logits) is torch.Tensor
    torch.testing.assert_close(scored.logits, stock.logits)
    assert (hf.status(model).fused, hf.status(model).unfused) == (1, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_one_thread_trains_while_another_generates(order):
    model, stock, ids = hf.enable(build(), strict=True), build(), batch()["input_ids"]
    calls = [lambda: model(**batch()), lambda: model.generate(ids, max_new_tokens=2)]
    trained, tokens = overlapping(model, *calls[::order])[::order]
    assert isinstance(trained.logits, tokenloss.Logits)
    torch.testing.assert_close(trained.loss, stock(**batch()).loss)
    assert torch.equal(tokens, stock.generate(ids, max_new_tokens=2))
    assert (hf.status(model).fused, hf.status(model).unfused) == (1, 2)


def test_compiled_code_reads_the_state_of_its_own_thread():
    torch.compiler.reset()
    model = hf.enable(build(num_hidden_layers=1, use_cache=False), lazy=False, strict=True)
    compiled, expected = (
        torch.compile(model, backend="eager", fullgraph=True),
        model(**batch()).loss,
    )
    with ThreadPoolExecutor(1) as pool:
        outputs = compiled(**batch()), pool.submit(compiled, **batch()).result()
    for output in outputs:
        assert output.logits is None
        torch.testing.assert_close(output.loss, expected)
    assert hf.status(model).fused == 3


def test_another_thread_that_calls_the_head_gets_real_logits():
    model = hf.enable(build(), lazy=False, strict=True)
    hidden = torch.ones_like(model.lm_head.weight[0])
    output, logits = overlapping(model, lambda: model(**batch()), lambda: model.lm_head(hidden))
    assert output.logits is None
    assert type(logits) is torch.Tensor
