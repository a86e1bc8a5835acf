"""Problems whose whole gradient fits in a few samples."""

import math

import torch

from reference import make

EVERYTHING = {"bias": True, "rank": 4, "scale": -0.5, "vocab_size": 290}


def few_classes(place, dtype, **options):
    """All but twenty classes are forbidden, so that 32 samples hold the whole gradient."""
    problem = make(place, dtype=dtype, grad_samples=32, **options | {"bias": True})
    allowed = torch.arange(301, device=place.device) % 15 == 3
    sign = math.copysign(1, options.get("scale", 1))
    bias = problem.tensors["bias"].detach().masked_fill(~allowed, -sign * 3000)
    problem.target.copy_(problem.target // 15 * 15 % 285 + 3)
    return problem.replace(bias=bias)
