"""The fused matmul without a TMA, on shapes that end inside a tile."""

import pytest
import torch

import reference
import tokenloss
from benchmarks.cards import CARDS, tiled_as
from reference import HERE, check, make

pytest.importorskip("triton", minversion="3.6")


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16, "width": 64, "classes": 256},
        {"dtype": torch.bfloat16, "width": 1032, "classes": 300},
        {"dtype": torch.bfloat16, "width": 72, "bias": True, "rank": 5, "softcap": 30.0},
        {"dtype": torch.float16, "width": 40, "vocab_size": 259},
        {"dtype": torch.bfloat16, "width": 72, "precision": "int8"},
    ],
    ids=["whole tiles", "two tiles in a job", "exponentials", "offsets", "int8"],
)
def test_cross_entropy(card, options):
    tokens = (3, 47) if HERE.device == "cuda" else (1, 5)
    problem = make(HERE, tokens=tokens, backend="triton", **options)
    with tiled_as(card):
        check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring())
