"""Which rows of a matrix some tokens stand for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss.torch_compat import surely


class Classes(NamedTuple):
    """Evenly spaced classes. The compiler cannot trace the methods of a `slice`."""

    start: int
    step: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + (self.size - 1) * self.step + 1

    @staticmethod
    def of(index: slice, classes: int) -> "Classes":
        def bound(value: int | None, default: int) -> int:
            value = default if value is None else value + classes if value < 0 else value
            return min(max(value, 0), classes)

        start, step = bound(index.start, 0), 1 if index.step is None else index.step
        if step < 1:
            raise ValueError("step must be greater than zero")
        return Classes(start, step, max((bound(index.stop, classes) - start + step - 1) // step, 0))


class Positions:
    """A list of row numbers. It is a tensor, or else a grid like that of a strided view.

    Attributes:
        count: how many there are.
        sizes, strides, start: the grid. A run of rows has one axis, with a stride of 1.
        is_distinct: whether no row is listed twice, as far as the host knows.
        scope: the larger piece that these were cut from, as positions to apply one after another.
    """

    def __init__(
        self,
        sizes: tuple[int, ...],
        strides: tuple[int, ...] = (1,),
        start: int = 0,
        index: Tensor | None = None,
        is_distinct: bool = True,
    ) -> None:
        self.sizes, self.strides, self.start, self.index = sizes, strides, start, index
        self.count, self.is_distinct = math.prod(sizes), is_distinct
        self.is_run = index is None and strides == (1,)
        self.scope: tuple[Positions, ...] = ()

    @property
    def is_repeated(self) -> bool:
        """Whether every token has the same row."""
        return self.index is None and self.strides == (0,)

    def covers(self, rows: int) -> bool:
        """Whether these are all the rows, in order."""
        return self.is_run and surely(self.start == 0) and surely(self.count == rows)

    def tensor(self, device: torch.device) -> Tensor:
        if self.index is not None:
            # Autograd refuses to save a tensor that was made under `inference_mode`.
            is_safe = torch.compiler.is_compiling() or not self.index.is_inference()
            return self.index.to(device, copy=not is_safe)
        index = None
        for size, stride in zip(self.sizes, self.strides, strict=True):
            first = self.start if index is None else 0
            if stride:
                steps = torch.arange(first, first + size * stride, stride, device=device)
            else:
                steps = torch.full((size,), first, device=device)
            index = steps if index is None else index[..., None] + steps
        assert index is not None
        return index.flatten()

    def of(self, matrix: Tensor) -> Tensor:
        """These rows of `matrix`. The result may be a view of it."""
        if self.is_run:
            return matrix if self.covers(len(matrix)) else matrix.narrow(0, self.start, self.count)
        if self.is_repeated:
            return matrix.narrow(0, self.start, 1).expand(self.count, *matrix.shape[1:])
        return matrix.index_select(0, self.tensor(matrix.device))

    def then(self, later: "Positions", device: torch.device) -> "Positions":
        """The rows that remain if `later` chooses among these."""
        if later.covers(self.count):
            return self
        is_distinct = self.is_distinct and later.is_distinct
        if self.is_repeated:
            result = Positions((later.count,), (0,), self.start, is_distinct=False)
        elif self.index is not None:
            result = listed(later.of(self.index), is_distinct)
        elif later.index is None and len(self.sizes) == 1:
            strides = tuple([stride * self.strides[0] for stride in later.strides])
            start = self.start + later.start * self.strides[0]
            result = Positions(later.sizes, strides, start, is_distinct=is_distinct)
        else:
            result = listed(self._at(later.tensor(device)), is_distinct)
        result.scope = (self, *later.scope)
        return result

    def equals(self, other: "Positions") -> bool:
        """In compiled code, only as far as the host can tell."""
        if self is other or not surely(self.count == other.count):
            return self is other
        if self.index is None and other.index is None:
            mine, theirs = ((x.sizes, x.strides, x.start) for x in (self, other))
            return mine == theirs
        if torch.compiler.is_compiling():
            return self.index is other.index
        device = (other if self.index is None else self).index.device  # type: ignore[union-attr]
        return torch.equal(self.tensor(device), other.tensor(device))

    def _at(self, index: Tensor) -> Tensor:
        """Some entries of the grid, at a cost that does not depend on its size."""
        rows: Tensor | int = self.start
        for size, stride in zip(self.sizes[:0:-1], self.strides[:0:-1], strict=True):
            rows, index = rows + index % max(size, 1) * stride, index // max(size, 1)
        return index if self.is_run and not self.start else rows + index * self.strides[0]


def run(count: int, start: int = 0) -> Positions:
    return Positions((count,), (1,), start)


def listed(index: Tensor, is_distinct: bool = False) -> Positions:
    """`index` must never change afterwards."""
    return Positions((index.numel(),), index=index.flatten(), is_distinct=is_distinct)


def grid(sizes: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Positions:
    """With as few axes as possible."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if axes and surely(axes[-1][1] == size * stride):
            axes[-1] = axes[-1][0] * size, stride
        elif not surely(size == 1):
            axes.append((size, stride))
    if surely(math.prod(sizes) == 0):
        return run(0)
    if not axes:
        return run(1, start)
    sizes, strides = tuple([x[0] for x in axes]), tuple([x[1] for x in axes])
    return Positions(sizes, strides, start, is_distinct=all(x != 0 for x in strides))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride if surely(size == 0) else stride * size
    return tuple(reversed(strides))


def broadcast(shape: tuple[int, ...], to: tuple[int, ...]) -> Positions:
    """The rows of a contiguous `shape`, as `expand(to)` would repeat them."""
    shape = (1,) * (len(to) - len(shape)) + tuple(shape)
    pairs = zip(shape, contiguous_strides(shape), strict=True)
    return grid(to, tuple([0 if surely(size == 1) else stride for size, stride in pairs]))
