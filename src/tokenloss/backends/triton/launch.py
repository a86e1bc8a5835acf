"""Launches a kernel again without Triton's search for its variant, to save time on the host."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import triton
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenloss.backends.triton.numerics import ON_NVIDIA

_MOST_REMEMBERED = 512
_PLAIN_TENSORS = Tensor, nn.Parameter  # found faster than by `isinstance`
_sequences: dict[tuple, dict] = {}

FUSING: dict[str, Any] = {"enable_fp_fusion": True}
"""Multiplies and adds may fuse. Each launch must say, since Triton 3.10 changes the default."""


def remembering(kernel: Any) -> Any:
    """Goes above `triton.jit`. Keyword arguments must then be constants, or Triton's options."""
    # For AMD, Triton also tells variants apart by the size of each tensor's storage.
    return _Launcher(kernel) if ON_NVIDIA else kernel


def split_numbers(values: Sequence[Any]) -> tuple[tuple[Tensor | None, ...], tuple[float, ...]]:
    """Each value as a tensor or None, and as a float. A kernel reads the pair with `number_of`."""
    tensors, numbers = [], []
    for value in values:
        is_tensor = isinstance(value, Tensor)
        tensors.append(value if is_tensor else None)
        numbers.append(0.0 if is_tensor else float(value or 0))
    return tuple(tensors), tuple(numbers)


def launches_for(*arguments: Any) -> Callable[[Any, tuple[int, ...]], Callable[..., None]]:
    """A function like `kernel[grid]`, for a sequence of kernels that needs only one search.

    Whatever Triton may compile a variant for must follow from `arguments`, or be newly allocated.
    """
    if not ON_NVIDIA:
        return operator.getitem
    device = _driver().get_current_device()
    if len(_sequences) >= _MOST_REMEMBERED:
        _sequences.clear()
    return partial(_find, _sequences.setdefault((device, *_describe(arguments)), {}), device)


def _find(variants: dict, device: int, kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    if (variant := variants.get(kernel)) is not None:
        return partial(variant.run, device, grid)
    return lambda *args, **constants: variants.update({kernel: kernel[grid](*args, **constants)})


class _Variant(NamedTuple):
    """A compiled kernel. As in Inductor, its own launcher is called, without Triton's hooks."""

    launcher: Callable[..., None]
    stream_of: Callable[[int], int]
    kernel: tuple
    constants: list
    compiled: Any  # From Triton 3.8, the kernel is unloaded when this is freed.

    @classmethod
    def of(cls, compiled: Any, constants: list) -> "_Variant":
        kernel = compiled.function, compiled.packed_metadata, None, None, None
        return cls(compiled.run, _driver().get_current_stream, kernel, constants, compiled)

    def run(self, device: int, grid: tuple[int, ...], *arguments: Any, **_: Any) -> None:
        launcher, stream_of, kernel, constants, _compiled = self
        launcher(*(*grid, 1, 1)[:3], stream_of(device), *kernel, *arguments, *constants)


class _Launcher:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._unspecialized = [x.num for x in kernel.params if x.do_not_specialize]
        self._variants: dict[tuple, _Variant] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., _Variant | None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> _Variant | None:
        device, described = _driver().get_current_device(), _describe(arguments)
        for place in self._unspecialized:
            if type(arguments[place]) is int:  # Only its width matters.
                described[place] = int, -(2**31) <= arguments[place] < 2**31
        key = device, *described, *constants.items()
        if variant := self._variants.get(key):
            variant.run(device, grid, *arguments)
        elif (compiled := self._kernel[grid](*arguments, **constants)) is not None:
            if len(self._variants) >= _MOST_REMEMBERED:
                self._variants.clear()
            names = self._kernel.arg_names[len(arguments) :]
            variant = self._variants[key] = _Variant.of(compiled, [constants[x] for x in names])
        return variant


def _driver() -> Any:
    return triton.runtime.driver.active


def _describe(arguments: tuple) -> list:
    """All that Triton may compile a variant for, and more: integers count by their values."""
    described = list(arguments)
    for place, argument in enumerate(arguments):
        if argument is None or (kind := type(argument)) is int:
            continue
        if kind in _PLAIN_TENSORS:
            described[place] = argument.dtype, argument.data_ptr() % 16
        elif isinstance(argument, tuple):
            described[place] = tuple(_describe(argument))
        elif isinstance(argument, TensorDescriptor):
            described[place] = argument.base.dtype, *argument.block_shape
        elif isinstance(argument, Tensor):
            described[place] = argument.dtype, argument.data_ptr() % 16
        else:
            described[place] = float if kind is float else (kind, argument)
    return described
