"""Launches a kernel again without Triton's search for its variant, to save time on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenloss.backends.triton.numerics import ON_NVIDIA

_MOST_REMEMBERED = 512

FUSING: dict[str, Any] = {"enable_fp_fusion": True}
"""Multiplies and adds may fuse. Each launch must say, since Triton 3.10 changes the default."""


def remembering(kernel: Any) -> Any:
    """Goes above `triton.jit`. Keyword arguments must then be constants, or Triton's options."""
    # For AMD, Triton also tells variants apart by the size of each tensor's storage.
    return _Launcher(kernel) if ON_NVIDIA else kernel


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """The ordinary launch, in the form of `Launches.run`."""
    kernel[(programs,)](*arguments, **constants)


class Launches:
    """Remembers the compiled kernels of a function's first call, and reuses them in later calls.

    Later arguments are not checked. So the caller needs one of these for each combination of dtypes
    and constants. Once `is_known` is true, it may pass an address in place of a tensor.
    """

    def __init__(self, device: int) -> None:
        self.is_known = False
        self._device = device
        self._variants: dict[Any, _Variant] = {}

    def run(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        if (variant := self._variants.get(kernel)) is not None:
            variant.run(self._device, (programs, 1, 1), arguments)
        elif isinstance(variant := kernel[(programs,)](*arguments, **constants), _Variant):
            self._variants[kernel] = variant

    def finish(self) -> None:
        """The function has launched all its kernels."""
        self.is_known = bool(self._variants)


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

    def run(self, device: int, grid: tuple[int, ...], arguments: tuple) -> None:
        launcher, stream_of, kernel, constants, _ = self
        launcher(*grid, stream_of(device), *kernel, *arguments, *constants)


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
            if isinstance(arguments[place], (int, float)):  # Only a number's width matters.
                described[place] = type(arguments[place]), arguments[place] < 2**31
        key = device, *described, *constants.items()
        if variant := self._variants.get(key):
            variant.run(device, (*grid, 1, 1)[:3], arguments)
        elif (compiled := self._kernel[grid](*arguments, **constants)) is not None:
            if len(self._variants) >= _MOST_REMEMBERED:
                self._variants.clear()
            names = self._kernel.arg_names[len(arguments) :]
            variant = self._variants[key] = _Variant.of(compiled, [constants[x] for x in names])
        return variant


def _driver() -> Any:
    return triton.runtime.driver.active


def _describe(arguments: tuple) -> list:
    """All that Triton may compile a variant for, and more: numbers count by their values."""
    return [x if x is None or type(x) is int else _describe_one(x) for x in arguments]


def _describe_one(argument: Any) -> tuple:
    if isinstance(argument, tuple):
        return tuple(_describe(argument))
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    return type(argument), argument  # or 1.0 would pass for 1
