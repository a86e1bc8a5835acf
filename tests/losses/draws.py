"""Checks on what `sample` draws."""

import torch

import reference
import tokenloss
from reference import check

SIGNIFICANCE = 1e-4


def seeded(place, seed=0):
    return torch.Generator(place.device).manual_seed(seed)


def affordable(place, draws, interpreted):
    return interpreted if (place.device, place.backend) == ("cpu", "triton") else draws


def repeated(place, row, count, source="dense", dtype=torch.float32):
    """`count` tokens that all have the logits `row`."""
    problem = reference.given(place, [row], [0], source, dtype)
    name = "logits" if source == "dense" else "hidden"
    return problem.replace(**{name: problem.tensors[name].expand(count, -1)})


@torch.no_grad()
def draw(place, problem, seed=0, **options):
    return tokenloss.sample(problem.lazy(), generator=seeded(place, seed), **options)[0]


def assert_distributed(drawn, probs):
    """Pearson's chi-square test. Rare classes are pooled, from the rarest up, and none left out."""
    counts = drawn.flatten().bincount(minlength=len(probs)).cpu()
    expected, order = (probs.double().cpu() * drawn.numel()).sort()
    assert len(counts) == len(probs)
    assert not counts[order][expected == 0].any()
    bins = [[0, 0.0]]
    for count, mean in zip(counts[order].tolist(), expected.tolist(), strict=True):
        if bins[-1][1] >= 5:
            bins.append([0, 0.0])
        bins[-1] = [bins[-1][0] + count, bins[-1][1] + mean]
    assert len(bins) > 1, "too few draws"
    statistic = sum((count - mean) ** 2 / mean for count, mean in bins)
    p_value = torch.special.gammaincc(*torch.tensor([len(bins) - 1, statistic]).double() / 2)
    assert p_value > SIGNIFICANCE, f"chi-square {statistic:.1f} in {len(bins)} bins"


def check_logprobs(place, problem, **options):
    drawn = draw(place, problem, **options)
    return check(
        lambda logits, **options: tokenloss.sample(logits, generator=seeded(place), **options),
        lambda logits, **options: (drawn, reference.logprobs(logits, drawn, **options)),
        problem,
        **options,
    )
