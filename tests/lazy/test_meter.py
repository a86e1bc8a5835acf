"""The library's own count of matmuls agrees with a count of what PyTorch really ran."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tokenloss
from meters import Meter
from schedules import always_skipping
from tokenloss import meter

STEPS = {
    "loss": lambda head, h, y: F.cross_entropy(head(h), y),
    "masked": lambda head, h, y: F.cross_entropy(head(h), y.where(y < 16, -100)),
    "slice": lambda head, h, y: head(h)[48:].log_softmax(-1).gather(1, y[48:, None]).sum(),
    "program": lambda head, h, y: head(h).sin().sum(),
    "two terms": lambda head, h, y: F.cross_entropy(z := head(h), y) + z.sin().sum(),
    "two calls": lambda head, h, y: head(h[:32]).sin().sum() + head(h[32:]).cos().sum(),
    "full logits": lambda head, h, y: head(h).materialize().tril().sum(),
    "checkpoint": lambda head, h, y: checkpoint(
        lambda h: tokenloss.logprobs(head(h), y).sum(), h, use_reentrant=False
    ),
}


@always_skipping()
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_the_last_step_is_counted(name, is_frozen):
    head = tokenloss.Head(8, 300, lazy=True).requires_grad_(not is_frozen)
    hidden, target = torch.randn(64, 8, requires_grad=True), torch.arange(64)
    assert meter.matmuls_of(head) is None
    for _ in range(2):
        with Meter() as counted:
            STEPS[name](head, hidden, target).backward()
        assert meter.matmuls_of(head) == counted.products / (64 * 8 * 300) > 0


def test_reading_an_earlier_steps_logits_is_not_counted():
    head, hidden = tokenloss.Head(8, 300, lazy=True), torch.randn(64, 8, requires_grad=True)
    earlier = head(hidden)
    for logits in earlier, head(hidden):
        logits.sin().sum().backward()
    F.cross_entropy(head(hidden), torch.arange(64)).backward()
    counted = meter.matmuls_of(head)
    earlier.cos().sum()
    assert meter.matmuls_of(head) == counted
