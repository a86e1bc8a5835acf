"""Compares a framework's stock run with its fused one: values, gradients and peak memory."""

import warnings
from typing import NamedTuple

import torch

from tokenloss._measure import peak_bytes
from tokenloss.engine import memory
from tokenloss.lazy import root, strips

ROWS, LENGTH, CLASSES, WIDTH = 4, 256, 8200, 16
LOGITS_BYTES = ROWS * LENGTH * CLASSES * 4
BOUND = 2e-5  # on a float32 error, as a share of the tensor's largest entry


class Run(NamedTuple):
    values: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]
    peak: int


def shrink_chunks():
    """By default, logits as small as these would be one chunk or one strip, or would be kept."""
    memory.CPU = memory.CPU._replace(chunk_bytes=2**19, kept_bytes=2**20)
    strips._ROOM_ON_A_CPU, root._MOST_KEPT_ON_A_CPU = 2**22, 2**20


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def measure(model, step):
    """Runs `step`, which calls backward and returns a list of tensors to compare."""
    shrink_chunks()
    model.zero_grad()
    values = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tokenloss")
        peak = peak_bytes(lambda: values.extend(step()), torch.device("cpu"))
    gradients = {x: whole(y.grad) for x, y in model.named_parameters() if y.grad is not None}
    return Run([whole(x) for x in values], gradients, peak)


def backward(loss, *others):
    loss.backward()
    return [loss, *others]


def assert_same(fused, stock):
    assert stock.values
    assert any(x.any() for x in stock.gradients.values())
    assert fused.gradients.keys() == stock.gradients.keys()
    pairs = dict(enumerate(zip(fused.values, stock.values, strict=True)))
    pairs |= {name: (fused.gradients[name], x) for name, x in stock.gradients.items()}
    for name, (found, expected) in pairs.items():
        bound = BOUND * expected.abs().max().item() if expected.is_floating_point() else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=bound, msg=f"{name}: {{}}".format)


def assert_fused(fused, stock, logits_bytes=LOGITS_BYTES):
    """The runs agree, and only the stock one ever had enough memory for the logits."""
    assert_same(fused, stock)
    assert fused.peak < logits_bytes <= stock.peak, (fused.peak, logits_bytes, stock.peak)


def assert_as_accurate(fused, stock, exact):
    """Of two bfloat16 runs, the fused one's gradients are at most 1.5 times as far from exact."""

    def error(run):
        return sum((run.gradients[x] - y).square().sum() for x, y in exact.gradients.items()).sqrt()

    size = sum(x.square().sum() for x in exact.gradients.values()).sqrt()
    assert 10 * BOUND * size < error(stock) < size / 2, "the stock run must be in bfloat16"
    assert error(fused) <= 1.5 * error(stock)
