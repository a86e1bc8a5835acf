"""`is_grads_batched` runs backward under a `vmap`, which no kernel can join."""

import pytest
import torch

import tokenloss
from reference import HERE, make

READERS = {
    "the logits": lambda z, y: z,
    "the shared pass": lambda z, y: z.logsumexp(-1),
    "a program": lambda z, y: z.sin().sum(-1),
    "a loss": tokenloss.cross_entropy,
    "logprobs": tokenloss.logprobs,
}


@pytest.mark.parametrize("name", READERS)
def test_they_are_refused(name):
    problem = make(HERE)
    result = READERS[name](problem.lazy(), problem.target)
    upstream = torch.ones(2, *result.shape, device=result.device)
    with pytest.raises(RuntimeError, match=r"is_grads_batched=True .* not supported"):
        torch.autograd.grad(result, problem.tensors["hidden"], upstream, is_grads_batched=True)
