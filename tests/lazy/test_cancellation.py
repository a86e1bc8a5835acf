"""Results that nearly cancel must be rounded alike, whichever way each of them is computed."""

import pytest
import torch
from torch.distributions import Categorical

import tokenloss
from reference import HERE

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
