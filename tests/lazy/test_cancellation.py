"""Results that nearly cancel must be rounded alike, whichever way each of them is computed."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical

import tokenloss
from reference import HERE
from tokenloss.lazy import root

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")


def confident(dtype, logit):
    """A head whose targets all have about that logit. The other logits spread by about 2."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(512, 64, generator=generator) / 4
    target = torch.randint(512, (128,), generator=generator)
    hidden = weight[target] * logit / weight[target].square().sum(-1, keepdim=True)
    return hidden.to(HERE.device, dtype), weight.to(HERE.device, dtype), target.to(HERE.device)


def picked(z, y):
    return z.gather(-1, y[:, None])[:, 0]


LOGPROBS = {
    "gather first": lambda z, y: picked(z, y) - z.logsumexp(-1),
    "logsumexp first": lambda z, y: -z.logsumexp(-1) + picked(z, y),
    "Categorical": lambda z, y: Categorical(logits=z).log_prob(y),
    "by hand": lambda z, y: picked(z, y) - z.exp().sum(-1).log(),
    "clamped": lambda z, y: -z.clamp(min=-50).logsumexp(-1) + picked(z, y),
    "shifted rows": lambda z, y: picked((z - z.logsumexp(-1, keepdim=True)).exp(), y).log(),
    "fall-back": lambda z, y: picked((z - z.logsumexp(-1, keepdim=True)).tril(512), y),
}


@pytest.mark.parametrize("budget", [None, "64MiB"])
@pytest.mark.parametrize("name", LOGPROBS)
def test_a_confident_token_is_as_exact_as_without_tokenloss(name, budget):
    """The penalty sends backward to strips, and makes later steps keep the logits."""
    hidden, weight, target = confident(torch.bfloat16, 13)

    def results(head, hidden):
        z = head(hidden := hidden.clone().requires_grad_())
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        logprobs = LOGPROBS[name](z, target)
        (logprobs.sum() + 1e-9 * z.square().mean()).backward()
        return logprobs.detach().double(), hidden.grad.double()

    exact = results(lambda x: x @ weight.double().T, hidden.double())
    stock = results(lambda x: x @ weight.T, hidden)
    for _ in range(3):
        ours = results(lambda x: tokenloss.linear(x, weight, memory_budget=budget), hidden)
        for found, eager, right in zip(ours, stock, exact, strict=True):
            assert (found - right).norm() <= 1.5 * (eager - right).norm()


OTHER_TERMS = {
    "an entropy": lambda z, t: Categorical(logits=z).entropy().mean(),
    "a program": lambda z, t: z.std(-1).mean(),
    "a KL": lambda z, t: F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction="sum"),
    "a program of two heads": lambda z, t: z.softmax(-1).minimum(t.softmax(-1)).sum(),
}


@pytest.mark.parametrize("room", [2**20, 128 * 512 * 2], ids=["float32 fits", "16 bits fit"])
@pytest.mark.parametrize("name", OTHER_TERMS)
def test_what_a_head_keeps_changes_no_result(name, room, monkeypatch):
    """PPO divides the new probabilities by old ones, which were computed without gradients."""
    for limit in "_MOST_KEPT", "_MOST_KEPT_ON_A_CPU":
        monkeypatch.setattr(root, limit, room)
    hidden, weight, target = confident(torch.bfloat16, 13)
    theirs, target, found = weight.flip(0), target.roll(1), []

    def results():
        z, t = (tokenloss.linear(hidden, x).float() for x in (weight.requires_grad_(), theirs))
        return OTHER_TERMS[name](z, t), picked(z.log_softmax(-1), target)

    with torch.no_grad():
        _, old = results()
    for _ in range(4):
        term, new = results()
        found.append((term, *torch.autograd.grad(term + new.sum(), weight)))
        torch.testing.assert_close(new, old, rtol=0, atol=1e-4)
    assert (found[3][1] - found[0][1]).float().norm() < 2e-2 * found[0][1].float().norm()


def test_the_last_token_and_a_softmax_agree_with_the_statistics():
    hidden, weight, target = confident(torch.bfloat16, 13)
    z = tokenloss.linear(hidden.view(32, 4, -1), weight).float()
    exact = (hidden.double() @ weight.double().T).log_softmax(-1).float()
    last = picked(z[:, -1], target[3::4]) - z.logsumexp(-1)[:, -1]
    torch.testing.assert_close(last, picked(exact, target)[3::4], rtol=0, atol=1e-5)
    squares = z.softmax(-1).square().sum(-1).flatten()
    torch.testing.assert_close(squares, exact.exp().square().sum(-1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["gather first", "logsumexp first"])
def test_a_logprob_never_passes_0(name):
    hidden, weight, target = confident(torch.float32, 60)
    logits = tokenloss.linear(hidden, weight)
    logprobs = LOGPROBS[name](logits, target)
    assert -1e-4 < logprobs.min() <= logprobs.max() <= 0
    assert torch.equal(LOGPROBS[name](logits, target), logprobs)


def test_a_softmax_does_not_ignore_an_infinite_shift():
    hidden, weight, target = confident(torch.float32, 1)
    shift = torch.where(target[:, None] % 2 == 0, 0, -torch.inf)
    found = (tokenloss.linear(hidden, weight) + shift).softmax(-1).nan_to_num().sum(-1)
    torch.testing.assert_close(found, (target % 2 == 0).float())
