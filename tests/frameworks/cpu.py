"""Lets code that asks for the current CUDA device run on a CPU. No arithmetic is replaced."""

import contextlib

import torch


def stand_in_for_cuda():
    # The compiler has a rule for each of these, so no two of them may be the same object.
    for name in "set_device", "synchronize", "reset_peak_memory_stats":
        setattr(torch.cuda, name, lambda *_, **__: None)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.max_memory_allocated = lambda *_: 0
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.current_stream = torch.cpu.current_stream
