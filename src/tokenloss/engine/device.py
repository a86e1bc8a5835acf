"""The device on which kernels launch."""

import contextlib
import threading

import torch
from torch import Tensor

_thread = threading.local()
_NOTHING = contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded. The host may then not wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(tensor: Tensor) -> contextlib.AbstractContextManager:
    """Kernels launch on the current device, which need not be the tensors'."""
    if not tensor.is_cuda:
        return _NOTHING
    if not hasattr(_thread, "has_context"):
        # A thread gets its CUDA context from its first call that needs one, as an event does.
        # Triton makes the matmul's descriptors without checking that there is a context.
        torch.cuda.current_stream(tensor.device).record_event()
        _thread.has_context = True
    return torch.cuda.device_of(tensor)
