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

    programs: int  # that run at once; each loops over many jobs
    tiles: int  # of classes, in one job
    depth: int  # columns of the operands in one step
    warps: int
    stages: int
    has_tma: bool  # whether the tensor memory accelerator moves the tiles
    rows: int = 128
    group: int = 16  # row tiles that walk the classes together, to share the weight in L2
    is_one_pipeline: bool = False  # whether a job's tiles load during the last job's epilogue
    is_persistent: bool = True  # If not, each job gets a program of its own.
    # The tilings that some calls take instead of this one.
    for_int8: "Tiling | None" = None
    for_narrow: "Tiling | None" = None  # for a width below `least_width`
    for_extras: "Tiling | None" = None  # An adapter or a longer epilogue needs more registers.
    least_width: int = 0


def tiling_for(card: Card) -> Tiling | None:
    """None if the card should run a library matmul and the row kernels."""
    if card.generation >= 9 and card.shared_memory >= 227 * 1024:
        return _hopper(card) if card.generation == 9 else _blackwell(card)
    return _without_tma(card) if card.generation >= 8 else None


def variant_of(tiling: Tiling, width: int, rank: int, is_int8: bool, has_extras: bool) -> Tiling:
    """The tiling that one call takes."""
    if is_int8:
        tiling = tiling.for_int8 or tiling
    if width < tiling.least_width and not rank:  # An adapter is too much for a small program.
        tiling = tiling.for_narrow or tiling
    return (tiling.for_extras or tiling) if has_extras else tiling


def _hopper(card: Card) -> Tiling:
    usual = Tiling(card.cores, 2, 64, warps=8, stages=4, has_tma=True, is_one_pipeline=True)
    # Triton waits for each int8 product before it starts the next. A narrow head gets two
    # programs on each core, so one multiplies while the other waits. That costs a third more loads.
    wide = Tiling(card.cores, 1, 128, warps=8, stages=4, has_tma=True, rows=256, group=8)
    narrow = Tiling(2 * card.cores, 1, 128, 4, 3, has_tma=True, group=32, is_persistent=False)
    return usual._replace(for_int8=wide._replace(for_narrow=narrow, least_width=2048))


def _blackwell(card: Card) -> Tiling:
    # Triton 3.6 fails to build some epilogues on half an accumulator, so a job is one tile.
    usual = Tiling(card.cores, 1, 64, warps=8, stages=4, has_tma=True, is_one_pipeline=True)
    return usual._replace(for_int8=usual._replace(depth=128))


def _without_tma(card: Card) -> Tiling:
    """An RTX 5090 has a TMA, but too little shared memory for its buffers."""
    depth, stages = (64, 3) if card.shared_memory >= 163 * 1024 else (32, 4)

    def small(depth: int) -> Tiling:
        """Two programs share a core, so one can multiply while the other runs its epilogue."""
        plain = Tiling(2 * card.cores, 1, depth, warps=4, stages=stages, has_tma=False)
        return plain._replace(for_extras=plain._replace(warps=8))

    # One large program loads less, but it runs out of registers on narrow heads and with options.
    large = Tiling(card.cores, 2, depth, warps=8, stages=stages, has_tma=False)
    narrow = small(depth)
    return large._replace(
        for_int8=small(2 * depth), for_narrow=narrow, for_extras=narrow.for_extras, least_width=1024
    )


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
