"""Runs docs/reinforcement-learning.md, and checks each recipe against its formula in float64."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from pages import ROOT, run, tiny_models
from reference import ALLOWANCE, distance, rounding_floor

PAGE = ROOT / "docs" / "reinforcement-learning.md"


@pytest.fixture(scope="module")
def page():
    """The page's names, with the inputs of its model's head."""
    inputs = {}
    with (
        tiny_models(),
        register_module_forward_pre_hook(lambda module, args: inputs.update({module: args})),
    ):
        names = run(PAGE)
    head = names["model"].lm_head
    return SimpleNamespace(**names, hidden=inputs[head][0], weight=head.weight)


class Formulas:
    """Each paper's loss on probabilities, one sequence at a time. Named as on the page."""

    def __init__(self, page, hidden, weight):
        self.page, self.dtype = page, hidden.dtype
        self.probs = (hidden[:, -13:-1] @ weight.T).softmax(-1)
        self.new = self.pick(self.probs, page.tokens, page.mask)
        self.old, self.ref = (
            [row[live].to(self.dtype).exp() for row, live in zip(logprobs, page.mask, strict=True)]
            for logprobs in (page.old_logprobs, page.ref_logprobs)
        )
        rewards = page.rewards.to(self.dtype)
        centred = rewards - rewards.mean(1, keepdim=True)
        self.centred = centred.flatten()
        self.advantages = (centred / (rewards.std(1, keepdim=True) + 1e-6)).flatten()

    def pick(self, probs, tokens, mask):
        return [probs[row, mask[row], tokens[row, mask[row]]] for row in range(8)]

    def clipped(self, row, advantages, high=1.2):
        ratio = self.new[row] / self.old[row]
        return torch.minimum(ratio * advantages[row], ratio.clamp(0.8, high) * advantages[row])

    def gain(self, row):
        return (self.new[row] / self.ref[row]).prod().log()

    def likelihood(self, row):
        """The geometric mean of the tokens' probabilities."""
        return self.new[row].log().mean().exp()

    def grpo(self):
        def objective(row):
            inverse = self.ref[row] / self.new[row]
            return self.clipped(row, self.advantages) - 0.04 * (inverse - inverse.log() - 1)

        return -sum(objective(row).mean() for row in range(8)) / 8

    def ppo(self):
        return -torch.cat([self.clipped(row, self.advantages) for row in range(8)]).mean()

    def dapo(self):
        return -torch.cat([self.clipped(row, self.advantages, 1.28) for row in range(8)]).mean()

    def dr_grpo(self):
        return -sum(self.clipped(row, self.centred).sum() / 12 for row in range(8)) / 8

    def sapo(self):
        def objective(row):
            tau = 1.0 if self.advantages[row] > 0 else 1.05
            gate = 4 / tau / (1 + (tau - tau * self.new[row] / self.old[row]).exp())
            return gate.mean() * self.advantages[row]

        return -sum(map(objective, range(8))) / 8

    builtin_sapo = sapo

    def ratios(self):
        return [new / old for new, old in zip(self.new, self.old, strict=True)]

    def dual_clip(self):
        def objective(row):
            clipped, advantage = self.clipped(row, self.advantages), self.advantages[row]
            return clipped.clamp(min=1.25 * advantage) if advantage < 0 else clipped

        return -torch.cat([objective(row) for row in range(8)]).mean()

    def low_cispo(self):
        weights = [ratio.detach().clamp(max=0.9) for ratio in self.ratios()]
        terms = [weights[row] * self.advantages[row] * self.new[row].log() for row in range(8)]
        return -torch.cat(terms).mean()

    def luspo(self):
        def objective(ratios, advantage):
            ratio = ratios.prod() ** (1 / len(ratios))
            return min(ratio * advantage, ratio.clamp(0.98, 1.04) * advantage) * len(ratios)

        return -sum(map(objective, self.ratios(), self.advantages)) / 8

    def vespo(self):
        def objective(ratios, probs, advantage):
            whole, (power, decay) = ratios.prod().detach(), (2, 3) if advantage > 0 else (3, 2)
            return whole**power * (decay * (1 - whole)).exp() * advantage * probs.log()

        return -torch.cat(list(map(objective, self.ratios(), self.new, self.advantages))).mean()

    def unbiased_kl(self):
        def objective(row):
            inverse = self.ref[row] / self.new[row]
            penalty = self.ratios()[row] * (inverse - inverse.log() - 1)
            return self.clipped(row, self.advantages) - 0.04 * penalty

        return -torch.cat([objective(row) for row in range(8)]).mean()

    def replay(self):
        page = self.page
        kept = (page.nucleus[..., None] == torch.arange(self.probs.shape[-1])).any(-2)
        probs = self.probs * kept / (self.probs * kept).sum(-1, keepdim=True)
        ratio = torch.cat(self.pick(probs, page.sampled, page.mask))
        ratio = ratio / page.behaviour[page.mask].to(self.dtype).exp()
        advantage = self.advantages.repeat_interleave(page.mask.sum(1))
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    def focal(self):
        probs = torch.cat(self.new)
        return -((1 - probs).square() * probs.log()).mean()

    def dpo(self):
        margins = (0.1 * self.gain(row) - 0.1 * self.gain(row + 4) for row in range(4))
        return sum((-margin).exp().log1p() for margin in margins) / 4

    def simpo(self):
        ratios = (self.likelihood(row + 4) / self.likelihood(row) for row in range(4))
        return sum((ratio**2 * math.exp(0.5)).log1p() for ratio in ratios) / 4

    def orpo(self):
        odds = [self.likelihood(row) / (1 - self.likelihood(row)) for row in range(8)]
        penalties = ((odds[row + 4] / odds[row]).log1p() for row in range(4))
        return (0.1 * sum(penalties) - sum(self.likelihood(row).log() for row in range(4))) / 4

    def kto(self):
        mismatched = self.page.tokens.roll(1, 0), self.page.mask.roll(1, 0)
        ref_probs = self.page.ref_logits.materialize().to(self.dtype).softmax(-1)
        ours, theirs = (torch.cat(self.pick(x, *mismatched)) for x in (self.probs, ref_probs))
        drift = max(0, (ours / theirs).log().sum().item() / 8)
        values = [(0.1 * (self.gain(row) - drift)).sigmoid() for row in range(4)]
        values += [(0.1 * (drift - self.gain(row))).sigmoid() for row in range(4, 8)]
        return 1 - sum(values) / 8

    def surrogate(self):
        chosen = self.pick(self.probs, self.page.actions, self.page.mask)
        ones = torch.stack([(probs / probs.detach()).prod() for probs in chosen])
        return (self.page.odd_tokens * ones).mean()


RECIPES = "grpo dapo dr_grpo sapo focal dpo simpo orpo kto ppo surrogate"
RECIPES += " dual_clip low_cispo builtin_sapo luspo vespo unbiased_kl replay"


@pytest.mark.parametrize("name", RECIPES.split())
def test_recipe(page, name):
    def with_gradients(result, leaves):
        upstream = torch.linspace(0.5, 2, result.numel()).view_as(result).to(result)
        return result, *torch.autograd.grad(result, leaves, upstream, retain_graph=True)

    def formula(dtype):
        leaves = [leaf.detach().to(dtype).requires_grad_() for leaf in (page.hidden, page.weight)]
        return with_gradients(getattr(Formulas(page, *leaves), name)(), leaves)

    found = with_gradients(getattr(page, name), [page.hidden, page.weight])
    exact, eager = formula(torch.float64), formula(torch.float32)
    # One number's rounding error is luck, so a value has PyTorch's usual tolerance for fp32.
    torch.testing.assert_close(found[0], exact[0].float())
    for ours, right, plain in zip(found[1:], exact[1:], eager[1:], strict=True):
        assert right.any()
        allowed = ALLOWANCE * distance(plain, right) + rounding_floor(torch.float32, right)
        assert distance(ours, right) <= allowed


def test_the_batch_tells_the_recipes_apart(page):
    ratios = torch.cat(Formulas(page, page.hidden, page.weight).new)
    ratios = ratios / page.old_logprobs[page.mask].exp()
    assert torch.bucketize(ratios, torch.tensor([0.8, 1.2, 1.28])).unique().tolist() == [0, 1, 2, 3]
    assert len(page.mask.sum(1).unique()) > 1
    assert page.drift > 0
    assert page.dual_clip != page.policy()
    assert len((page.nucleus >= 0).sum(-1).unique()) > 2


def test_the_replayed_logprobs_are_the_samplers(page):
    kept = page.mass * (page.nucleus >= 0)
    chances = (kept / kept.sum(-1, keepdim=True)).gather(-1, page.choice)[..., 0]
    torch.testing.assert_close(page.behaviour.exp(), chances)
