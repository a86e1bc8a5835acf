"""The recipes of docs/other-models.md and the one across tokenizers, against float64 formulas."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from pages import ROOT, examples, run
from reference import ALLOWANCE, distance, rounding_floor


@pytest.fixture(scope="module")
def page():
    blocks = examples(ROOT / "docs" / "distillation.md")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tokenloss")
        names = run(ROOT / "docs" / "other-models.md")
        exec(next(x for x in blocks if "across_tokenizers" in x), names)
    return SimpleNamespace(**names)


def diffusion(page, embedding, weight):
    probs = ((embedding[page.noisy] + page.places) @ weight.T).softmax(-1)
    terms = (
        -probs[row, at, page.clean[row, at]].log() / page.share[row, 0]
        for row, at in (page.noisy == page.mask_id).nonzero()
    )
    return sum(terms) / 128


def recommender(page, items):
    scores = items[page.history].mean(1) @ items.T
    return (scores.exp().sum(1).log() - scores[range(3), page.bought]).mean()


def contrastive(page, images, texts, log_scale):
    cosines = images @ texts.T / images.norm(dim=1)[:, None] / texts.norm(dim=1)
    odds = (cosines * log_scale.exp()).exp()
    return -(odds.diagonal().square() / odds.sum(0) / odds.sum(1)).log().mean() / 2


def across_tokenizers(page, weight):
    def in_order(states, weight):
        return (states.to(weight) @ weight.T).softmax(-1).sort(descending=True).values

    own = in_order(page.states[0][[0, 1, 3, 4]], weight)  # the first token of each word
    other = in_order(page.states[1][[0, 1, 2, 4]], page.large_head.weight.to(weight))
    return ((own - other[:, :3000]).abs().sum() + other[:, 3000:].sum()) / 4


LEAVES = {
    diffusion: lambda page: (page.denoiser.weight, page.head.weight),
    recommender: lambda page: (page.items.weight,),
    contrastive: lambda page: (page.image_tower.weight, page.text_tower.weight, page.log_scale),
    across_tokenizers: lambda page: (page.small_head.weight,),
}


@pytest.mark.parametrize("formula", LEAVES, ids=lambda x: x.__name__)
def test_recipe(page, formula):
    def by_formula(dtype):
        copies = [leaf.detach().to(dtype).requires_grad_() for leaf in leaves]
        return (loss := formula(page, *copies)), *torch.autograd.grad(loss, copies)

    leaves, loss = LEAVES[formula](page), getattr(page, formula.__name__)
    exact, eager = by_formula(torch.float64), by_formula(torch.float32)
    torch.testing.assert_close(loss, exact[0].float())
    found = torch.autograd.grad(loss, leaves)
    for ours, right, plain in zip(found, exact[1:], eager[1:], strict=True):
        assert right.any()
        allowed = ALLOWANCE * distance(plain, right) + rounding_floor(torch.float32, right)
        assert distance(ours, right) <= allowed


def test_the_surest_hidden_token_is_revealed(page):
    states = page.denoiser(page.noisy) + page.places
    probs = (states.double() @ page.head.weight.double().T).softmax(-1)
    expected = page.noisy.clone()
    for row, is_hidden in enumerate(page.is_hidden):
        at, guess = divmod((probs[row] * is_hidden[:, None]).argmax().item(), page.classes)
        expected[row, at] = guess if is_hidden.any() else expected[row, at]
    assert torch.equal(page.revealed, expected)
    assert not torch.equal(page.revealed, page.noisy)


def test_the_ranking_leaves_out_the_history(page):
    items = page.items.weight.detach().double()
    for user, history in enumerate(page.history):
        scores = (items @ items[history].mean(0)).index_fill(0, history, -torch.inf)
        assert torch.equal(page.best[user], scores.topk(10).indices)
        # Among a million scores, float32 cannot order the very closest.
        gaps = scores - scores[page.bought[user]]
        assert (gaps > 1e-6).sum() < page.rank[user] <= (gaps > -1e-6).sum()
