"""How the fused matmul is laid on each kind of card, and how it loads and stores its tiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Card(NamedTuple):
    cores: int
    generation: int  # NVIDIA's major compute capability, or 0 for another maker's card
    shared_memory: int  # the most that one program may have


class Tiling(NamedTuple):
    """The fused matmul's sizes. They must not depend on the token count."""

    programs: int  # each loops over many jobs
    tiles: int  # of classes, in one job
    depth: int  # columns of the operands in one step
    warps: int
    stages: int
    has_tma: bool  # whether the tensor memory accelerator moves the tiles
    warps_for_extras: int = 8  # An adapter or a longer epilogue needs more registers.
    rows: int = 128
    group: int = 16  # row tiles that walk the classes together, to share the weight in L2


def tiling_for(card: Card) -> Tiling | None:
    """None if the card should run a library matmul and the row kernels."""
    if card.generation >= 9 and card.shared_memory >= 227 * 1024:
        # For Blackwell, Triton 3.6 fails to build some epilogues on half an accumulator.
        tiles = 2 if card.generation == 9 else 1
        return Tiling(card.cores, tiles, depth=64, warps=8, stages=4, has_tma=True)
    if card.generation < 8:
        return None
    # Two programs share a core, so one can multiply while the other runs its epilogue. An RTX
    # 5090 has a TMA, but its buffers would leave no room for the second program.
    depth, stages = (64, 3) if card.shared_memory >= 163 * 1024 else (32, 4)
    return Tiling(2 * card.cores, 1, depth, warps=4, stages=stages, has_tma=False)


class Strided(NamedTuple):
    """A matrix whose rows start at multiples of 16 bytes, for a card with no TMA."""

    data: Tensor
    vectors: int  # the stride in units of 16 bytes, which lets Triton prove the alignment


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Leaves out Triton's checks, which are slow. The engine has aligned every operand."""


def matrix_for(
    tiling: Tiling, matrix: Tensor, columns: int, tile: list[int]
) -> TensorDescriptor | Strided:
    """The first `columns` of `matrix`, for `load_tile` and `store_tile`."""
    if tiling.has_tma:
        return _Descriptor(matrix, [matrix.shape[0], columns], matrix.stride(), tile)
    return Strided(matrix, matrix.stride(0) * matrix.itemsize // 16)


@triton.jit
def _addresses(matrix, rows, columns):
    VECTOR: tl.constexpr = 128 // matrix.data.dtype.element_ty.primitive_bitwidth
    return matrix.data + (rows.to(tl.int64) * matrix.vectors * VECTOR)[:, None] + columns[None, :]


@triton.jit
def load_tile(
    matrix, top, left, height, WIDTH: tl.constexpr, SHAPE: tl.constexpr, HAS_TMA: tl.constexpr
):
    """Columns past `WIDTH` are 0. Rows past `height` hold anything."""
    if HAS_TMA:
        tile = matrix.load([top, left])
    else:
        columns = left + tl.arange(0, SHAPE[1])
        at = _addresses(matrix, tl.minimum(top + tl.arange(0, SHAPE[0]), height - 1), columns)
        if WIDTH % SHAPE[1] == 0:  # noqa: SIM108
            tile = tl.load(at)
        else:
            tile = tl.load(at, columns[None, :] < WIDTH, 0)
    return tile


@triton.jit
def store_tile(matrix, top, left, height, width, tile, HAS_TMA: tl.constexpr):
    """Up to seven columns of padding after `width` may be written too."""
    if HAS_TMA:
        matrix.store([top, left], tile)
    else:
        rows, columns = top + tl.arange(0, tile.shape[0]), left + tl.arange(0, tile.shape[1])
        inside = (rows < height)[:, None] & (columns < tl.cdiv(width, 8) * 8)[None, :]
        tl.store(_addresses(matrix, rows, columns), tile, inside)
