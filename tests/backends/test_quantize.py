"""The kernels that prepare an int8 matmul's operands, against their PyTorch twins."""

import math

import pytest
import torch

from reference import HERE
from tokenloss.backends import int8

pytest.importorskip("triton", minversion="3.6")

from tokenloss.backends.triton import bases, quantize


def matrix(rows, width, seed):
    """Its rows are not contiguous, and each column has its own mean and spread."""
    generator = torch.Generator().manual_seed(seed)
    entries = torch.randn(rows + 2, width + 8, generator=generator)
    return (entries[2:] * entries[0].exp() + entries[1]).to(HERE.device, torch.bfloat16)[:, :width]


@pytest.mark.parametrize("every", [None, 1, 2, 9, 2000], ids=lambda x: f"live every {x}")
def test_bases(every):
    inputs, weight = matrix(1100, 40, seed=0), matrix(1300, 40, seed=1)
    inputs[1, 3], inputs[17, 4], inputs[:, 5], weight[3, 6] = math.nan, math.inf, math.nan, math.inf
    live = None if every is None else torch.arange(1, 1101, device=HERE.device) % every == 0
    found, expected = (x.bases(inputs, live, weight) for x in (bases, int8))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("width", [8, 72, 1024, 2304, 4096, 8192, 8200])
def test_quantized_rows_keep_their_products(width):
    height = 1100 if HERE.device == "cuda" else 9
    inputs, weight = matrix(height, width, seed=0), matrix(height + 2, width, seed=1)
    exact, both = inputs.double() @ weight.double().T, int8.bases(inputs, None, weight)

    def error(backend):
        left, right = map(backend.quantize, (inputs, weight), both)
        products = left.integers.double() @ right.integers.double().T
        products = products * left.scales[:, None] * right.scales
        return (products + left.terms[:, None] + right.terms - exact).norm()

    assert error(quantize) < 1.5 * error(int8)
