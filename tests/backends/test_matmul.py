"""Library matmuls, on cards and with settings that restrict their dtypes."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import reference
import tokenloss
from tokenloss.backends import matmul

SETTINGS = torch.backends.cuda.matmul


@pytest.fixture
def fp16_sums():
    SETTINGS.allow_fp16_accumulation = True
    yield
    SETTINGS.allow_fp16_accumulation = False


@pytest.fixture
def old_card(monkeypatch):
    """`torch.mm` as on a T4: no bf16, and no fp32 result while fp16 sums are allowed."""
    empty, mm = torch.empty, torch.mm

    def restricted(left, right, *, out_dtype, out=None):
        if left.dtype == torch.bfloat16 or SETTINGS.allow_fp16_accumulation:
            raise RuntimeError("not supported")
        return mm(left.to(out_dtype), right.to(out_dtype), out=out)

    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, device: empty(shape, dtype=dtype))
    monkeypatch.setattr(torch, "mm", restricted)
    matmul.has_mixed_matmul.cache_clear()
    yield torch.device("cuda")
    matmul.has_mixed_matmul.cache_clear()


def test_each_dtype_is_probed_for_itself(old_card, fp16_sums):
    assert not matmul.is_native(torch.bfloat16, old_card)
    assert matmul.is_native(torch.float16, old_card)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 32.00 MiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=["PyTorch", "CUDA", "cuBLAS"],
)
def test_a_lack_of_memory_is_not_taken_for_a_lack_of_support(old_card, error):
    with mock.patch.object(torch, "mm", side_effect=error), pytest.raises(type(error)):
        matmul.is_native(torch.float16, old_card)
    assert matmul.is_native(torch.float16, old_card)


@pytest.mark.parametrize("add", [False, True])
def test_a_mixed_product_can_be_counted(monkeypatch, add):
    monkeypatch.setattr(matmul, "_STRIP", 16)
    if reference.HERE.device == "cpu":  # It has no mixed product.
        mm = torch.mm
        monkeypatch.setattr(matmul, "has_mixed_matmul", lambda dtype, device: True)
        monkeypatch.setattr(
            torch, "mm", lambda x, y, out_dtype, out=None: mm(x.float(), y.float(), out=out)
        )
    left, right = (
        torch.ones(shape, dtype=torch.bfloat16, device=reference.HERE.device)
        for shape in ((5, 264), (257, 8))
    )
    out = left.new_ones(5, 8, dtype=torch.float32)
    assert matmul.is_native(left.dtype, left.device)  # Its probe must not be counted.
    with FlopCounterMode(display=False) as counter:
        matmul.multiply(left[:, :257], right, out, add=add, square=128)
    assert (out == 257 + add).all()
    assert counter.get_total_flops() == 2 * 5 * 257 * 8


@pytest.mark.gpu
def test_a_loss_with_a_ragged_vocabulary_can_be_counted(place):
    problem = reference.make(place, dtype=torch.bfloat16, width=64, classes=50_257)
    with FlopCounterMode(display=False):
        reference.check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.target)


def test_fp16_sums_are_suspended_and_restored(old_card, fp16_sums, monkeypatch):
    monkeypatch.setattr(matmul, "is_native", lambda dtype, device: True)
    ones, out = torch.ones(1, 4097, dtype=torch.float16), torch.zeros(1, 1)
    matmul.multiply(ones, ones.T, out, add=False, square=16)
    assert out.item() == 4097
    assert SETTINGS.allow_fp16_accumulation


@pytest.mark.gpu
def test_allowing_fp16_sums_changes_no_bit(place, fp16_sums):
    problem = reference.make(place, dtype=torch.float16)
    found = reference.run(tokenloss.cross_entropy, problem, problem.target)
    SETTINGS.allow_fp16_accumulation = False
    expected = reference.run(tokenloss.cross_entropy, problem, problem.target)
    reference.assert_identical(found, expected)
