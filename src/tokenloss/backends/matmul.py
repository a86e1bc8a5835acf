"""Library matmuls that sum in fp32, whatever the dtypes and the device."""

import contextlib
import copy
import functools
import itertools
import math
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource, precise
from tokenloss.torch_compat import is_counting_flops

_SETTING_LOCK = threading.Lock()
_NOTHING = contextlib.nullcontext()
_STRIP = 2**22  # entries in a temporary product


@functools.cache
def has_mixed_matmul(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `torch.mm` takes operands of this 16-bit dtype to an fp32 result on this device."""
    if device.type != "cuda":
        return False
    probe = torch.empty(16, 16, dtype=dtype, device=device)
    try:
        with _without_fp16_sums():
            torch.mm(probe, probe, out_dtype=torch.float32)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


def is_out_of_memory(error: Exception) -> bool:
    """Such an error says nothing about what the device supports, so it must not be remembered."""
    # The last is what cuBLAS says if it has no room for its handle.
    signs = "out of memory|ALLOC_FAILED|STATUS_NOT_INITIALIZED"
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or bool(
        re.search(signs, str(error))
    )


def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `multiply` takes operands of `dtype` without temporaries."""
    return dtype.itemsize > 2 or has_mixed_matmul(dtype, device)


@contextlib.contextmanager
def _without_fp16_sums() -> Iterator[None]:
    """Suspend `allow_fp16_accumulation`, with which PyTorch refuses an fp32 result from fp16."""
    settings = torch.backends.cuda.matmul
    with _SETTING_LOCK:  # the setting is global, and each device's backward has its own thread
        allowed, settings.allow_fp16_accumulation = settings.allow_fp16_accumulation, False
        try:
            yield
        finally:
            settings.allow_fp16_accumulation = allowed


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool, square: int = 1024) -> None:
    """Write or add `left @ right` to `out`.

    Where the library has no such product, squares of side `square` are upcast one at a time. On a
    CPU without bf16 units that is also far faster than a bf16 matmul.
    """
    dtype = left.dtype
    fits = out.dtype == dtype or (out.dtype == torch.float32 and dtype.itemsize == 2)
    if fits and right.dtype == dtype and is_native(dtype, out.device):
        with _without_fp16_sums() if dtype == torch.float16 else _NOTHING:
            _multiply_natively(left, right, out, add)
        return

    dtype, (height, width), depth = precise(out.dtype), out.shape, left.shape[1]
    for row, column in itertools.product(range(0, height, square), range(0, width, square)):
        rows, columns = slice(row, row + square), slice(column, column + square)
        part = out[rows, columns]
        total = part.to(dtype) if add else torch.zeros_like(part, dtype=dtype)
        for start in range(0, depth, square):
            inner = slice(start, start + square)
            operands = left[rows, inner].to(dtype), right[inner, columns].to(dtype)
            torch.addmm(total, *operands, out=total)
        part.copy_(total)


def _multiply_natively(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    # cuBLAS is several times slower on a run of numbers that is no multiple of 8, even in a
    # padded block. So the last few classes of such a vocabulary get a product of their own.
    if not (left.shape[0] % 8 or left.shape[1] % 8 or out.shape[1] % 8):
        pass
    elif cut := _aligned_size(left, 1):
        _multiply_natively(left[:, :cut], right[:cut], out, add)
        left, right, add = left[:, cut:], right[cut:], True
    elif cut := _aligned_size(left, 0):
        _multiply_natively(left[:cut], right, out[:cut], add)
        left, out = left[cut:], out[cut:]
    elif cut := _aligned_size(out, 1):
        _multiply_natively(left, right[:, :cut], out[:, :cut], add)
        right, out = right[:, cut:], out[:, cut:]
    wider: dict = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if not add:
        torch.mm(left, right, out=out, **wider)
    elif wider and is_counting_flops():  # whose counter refuses an `addmm` with an `out_dtype`
        rows = max(_STRIP // max(out.shape[1], 1), 1)
        for strip, total in zip(left.split(rows), out.split(rows), strict=True):
            total += torch.mm(strip, right, **wider)
    else:
        torch.addmm(out, left, right, out=out, **wider)


def _aligned_size(matrix: Tensor, axis: int) -> int:
    """Where to cut this axis, if its ragged end is all that keeps the matrix from being aligned."""
    size, strides = matrix.shape[axis], matrix.stride()
    ragged = size % 8 and matrix.is_cuda and strides[axis] == 1 and strides[1 - axis] % 8 == 0
    return size - size % 8 if ragged else 0


class Multiplier:
    """What both backends share: library matmuls, and a bound on their temporaries."""

    room, strip_rows = 16 * 1024**2, None
    multiply: Any = staticmethod(multiply)

    def within(self, room: int, strip_rows: int | None) -> Any:
        """See `Backend.within`."""
        if not room:
            return self
        bounded: Any = copy.copy(self)
        square = min(max(math.isqrt(room // 16), 16), 1024)
        bounded.room, bounded.strip_rows = room, strip_rows
        bounded.multiply = functools.partial(multiply, square=square)
        return bounded

    def scratch_bytes(self, sides: Sequence[LogitsSource], *_: Any) -> tuple[int, int]:
        """Four upcast squares, if the library has no such matmul."""
        heads = [side for side in sides if side.weight is not None]
        if all(is_native(head.dtype, head.inputs.device) for head in heads):
            return 0, 0
        return 16 * 16**2, 16 * 1024**2
