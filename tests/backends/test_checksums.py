"""Checksums of rows: the same from every backend and layout, and different after any change."""

import importlib

import pytest
import torch

from meters import Meter
from reference import HERE
from tokenloss.backends.checksums import SPAN
from tokenloss.engine.fingerprint import fingerprint_of
from tokenloss.engine.spec import Options

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def by_python(row):
    """With integers that cannot overflow."""
    total = 0
    for column, word in enumerate(row.tolist(), 1):
        key = column * 0x2C1B3C6D % 2**30
        key = (key ^ key >> 15) * 0x297A2D39 % 2**30
        key = 2 * (key ^ key >> 15) + 1
        total += key * (word ^ (word % 2**64 >> 32) if row.dtype == torch.int64 else word)
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("module", ["checksums", "triton.checksums"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (19, 72), (5, 1001), (3, SPAN + 9)], ids=str)
def test_every_backend_and_layout_gives_the_formula(module, dtype, shape):
    if module != "checksums":
        pytest.importorskip("triton", minversion="3.6")
    checksums = importlib.import_module(f"tokenloss.backends.{module}").checksums
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    bits = torch.randint(limits.min, limits.max, shape, dtype=dtype, generator=generator)
    expected = torch.tensor([[by_python(x) for x in row.split(SPAN)] for row in bits])
    bits, places = bits.to(HERE.device), torch.tensor([len(bits) - 1, 0, 0], device=HERE.device)
    for matrix, rows in (bits, None), (bits.T.contiguous().T, places):
        wanted = expected if rows is None else expected[rows.cpu()]
        out = torch.full_like(wanted, -1, device=HERE.device)
        checksums(matrix, rows, out, None)
        assert torch.equal(out.cpu(), wanted)


def fingerprint(matrix, **options):
    return fingerprint_of(matrix, Options(**options))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_bit_any_two_signs_and_any_swap_show(dtype):
    width, torch_bits = 48, {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    row = torch.linspace(1, 9, width, dtype=dtype, device=HERE.device)
    count = 8 * dtype.itemsize
    masks = (1 << torch.arange(count, device=HERE.device)).to(torch_bits)
    one_bit = row.view(torch_bits) ^ torch.diag_embed(masks[:, None].expand(count, width))
    pairs = torch.combinations(torch.arange(width, device=HERE.device))
    rows = row.expand(len(pairs), width)
    signs = rows.scatter(1, pairs, -row[pairs])
    swaps = rows.scatter(1, pairs, row[pairs.flip(1)])
    for changed in one_bit.view(dtype), signs, swaps:
        assert (fingerprint(changed) != fingerprint(row)).all()


def test_no_two_swaps_of_neighbours_cancel():
    keys = fingerprint(torch.eye(2048, dtype=torch.int8, device=HERE.device))[:, 0]
    assert len(keys.diff().abs().unique()) == len(keys) - 1


def test_token_axes_count_in_their_order_whatever_the_strides():
    matrix = torch.randn(5, 4, 33, device=HERE.device).transpose(0, 1)[:, 1:]
    assert torch.equal(fingerprint(matrix), fingerprint(matrix.reshape(-1, 33)))


@pytest.mark.parametrize("shape", [(4096, 512), (1, 2**23)], ids=["a weight", "one long row"])
def test_the_temporaries_are_a_small_part_of_the_matrix(shape):
    matrix = torch.zeros(shape)
    with Meter() as meter:
        fingerprint(matrix)
    assert meter.peak < matrix.nbytes / 8
