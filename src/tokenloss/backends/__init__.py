"""How to compute one block of logits. Backends know no loss and loop over no chunks."""

import functools

from torch import device as Device
from torch import dtype as DType

from tokenloss.backends.protocol import Backend
from tokenloss.backends.torch import TorchBackend

NAMES = ("auto", "triton", "torch")


@functools.cache
def choose_backend(name: str, device: Device, dtypes: tuple[DType, ...]) -> Backend:
    """The backend called `name`, or for "auto" the fastest that can run."""
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return TorchBackend()
    try:
        from tokenloss.backends import triton
    except ImportError as error:
        obstacle: str | None = f"Triton cannot be imported ({error})"
    else:
        obstacle = triton.obstacle(device, dtypes)
    if obstacle is None:
        return triton.TritonBackend(device)
    if name == "triton":
        raise RuntimeError(f"backend='triton' cannot run: {obstacle}. Use backend='auto'.")
    return TorchBackend()
