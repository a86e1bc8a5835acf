"""How to compute one block of logits. Backends loop over no chunks."""

import functools
import warnings
from typing import Any

from torch import device as Device
from torch import dtype as DType
from torch import float64

from tokenloss.backends.torch import TorchBackend

NAMES = ("auto", "triton", "torch")


@functools.cache
def choose_backend(name: str, device: Device, dtypes: tuple[DType, ...]) -> Any:
    """The `Backend` called `name`, or for "auto" the fastest that can run."""
    if name == "torch":
        return TorchBackend()
    if name == "auto":
        if device.type != "cuda" or float64 in dtypes or not _triton_works(device):
            return TorchBackend()
    elif obstacle := "the kernels do not take float64" if float64 in dtypes else _obstacle(device):
        raise RuntimeError(f"backend='triton' cannot run: {obstacle}. Use backend='auto'.")
    from tokenloss.backends import triton

    return triton.TritonBackend(device)


def _obstacle(device: Device) -> str | None:
    try:
        from tokenloss.backends import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return triton.obstacle(device)


@functools.cache
def _triton_works(device: Device) -> bool:
    """Warns if it does not, and so once for each GPU."""
    if (obstacle := _obstacle(device)) is None:
        from tokenloss.backends import triton

        obstacle = triton.build_failure(device)
    if obstacle is not None:
        warnings.warn(
            f"tokenloss uses its slower PyTorch backend on {device}, because {obstacle}. Pass "
            "backend='torch' to choose it without this warning.",
            stacklevel=1,
        )
    return obstacle is None
