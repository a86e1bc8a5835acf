"""The test of accuracy rejects what its bound says it does."""

import pytest
import torch

import reference
from reference import ALLOWANCE, HERE, check, distance, make, rounding_floor, run
from tokenloss.logits import unwrap


def exact_loss(problem):
    wide = problem.replace(**{name: x.double() for name, x in problem.tensors.items()})
    return reference.cross_entropy(wide.full(), problem.target).detach()


def eager_error(problem):
    return distance(reference.cross_entropy(problem.full(), problem.target), exact_loss(problem))


@pytest.mark.parametrize("seed", range(12))
def test_an_error_in_a_scalar_loss_is_rejected(seed):
    problem = make(HERE, dtype=torch.bfloat16, frozen=("hidden", "weight"), seed=seed)
    generator, exact = torch.Generator().manual_seed(seed), exact_loss(problem)

    def nearby(tensor):
        noise = torch.randn(tensor.shape, generator=generator).to(tensor.device)
        return (tensor * (1 + noise / 64)).to(tensor)

    # Eager's usual error, from more draws than the checker's, and others.
    others = ({name: nearby(x) for name, x in problem.tensors.items()} for _ in range(64))
    usual = torch.tensor([eager_error(problem.replace(**x)) for x in others]).square().mean().sqrt()
    bound = ALLOWANCE * max(eager_error(problem), usual.item())
    bound += rounding_floor(torch.float32, exact)

    def off_by(error):
        def loss(logits, target):
            source, _ = unwrap(logits)
            near = problem.replace(hidden=source.inputs, weight=source.weight)
            return (exact_loss(near) + error).float()

        return loss

    check(off_by(bound / 2), reference.cross_entropy, problem, problem.target)
    with pytest.raises(AssertionError, match="value: error"):
        check(off_by(1.5 * bound), reference.cross_entropy, problem, problem.target)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_an_error_in_a_gradient_is_rejected(dtype):
    problem = make(HERE, "dense", dtype)

    def steeper(logits, target):
        logits = logits.materialize()
        logits = logits.view_as(logits)
        logits.register_hook(lambda gradient: gradient * (1 + 32 * torch.finfo(dtype).eps))
        return reference.cross_entropy(logits, target)

    right = run(reference.cross_entropy, problem, problem.target, materialize=True)
    assert run(steeper, problem, problem.target)["value"] == right["value"]
    with pytest.raises(AssertionError, match="d_logits: error"):
        check(steeper, reference.cross_entropy, problem, problem.target)
