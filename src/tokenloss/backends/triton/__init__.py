"""The Triton backend: a file for each kernel, and here, what runs where."""

import os
import shutil
from functools import partial
from typing import Any

import torch
import triton
from torch.torch_version import TorchVersion

from tokenloss.backends.matmul import Multiplier, is_out_of_memory
from tokenloss.backends.protocol import LogitsSource
from tokenloss.backends.triton import (
    bases,
    checksums,
    divergence,
    dots,
    draw,
    gather,
    objectives,
    popular,
    project,
    quantize,
    scale,
    select,
    softmax,
    sparsify,
    support,
    target_grad,
)
from tokenloss.backends.triton.launch import FUSING
from tokenloss.backends.triton.numerics import INTERPRETED
from tokenloss.backends.triton.tiling import Card, tiling_for


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run, if they cannot."""
    if TorchVersion(triton.__version__) < "3.6":  # the tests fail on 3.4
        return f"the kernels need Triton 3.6 or later, not {triton.__version__}"
    if INTERPRETED:
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, not on a GPU"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need compute capability 8.0 or more"
    return None


def build_failure(device: torch.device) -> str | None:
    """Why Triton cannot build a new kernel for this GPU, if it cannot."""
    # The trial below may come from Triton's cache, and would then not notice a missing compiler.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}"
    try:
        with torch.cuda.device(device):
            _trial[(1,)](0, **FUSING)
    except Exception as error:  # Each stage of the build has errors of its own.
        if is_out_of_memory(error):
            raise
        return f"Triton cannot build a kernel for it ({type(error).__name__}: {error})"
    return None


@triton.jit
def _trial(unused):
    """It takes no tensor, because the compiler plans a call with fake ones."""


def describe_card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(3, 9, 227 * 1024)  # The interpreter acts as a small Hopper.
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return Card(card.multi_processor_count, 0, 0)
    return Card(card.multi_processor_count, card.major, card.shared_memory_per_block_optin)


class TritonBackend(Multiplier):
    name = "triton"
    rounded_sums = 4, 8

    divergence = staticmethod(divergence.divergence)
    select = staticmethod(select.select)
    weighted_sum = staticmethod(objectives.weighted_sum)
    policy_loss: Any = staticmethod(objectives.policy_loss)
    softmax = staticmethod(softmax.softmax)
    swap_rows = staticmethod(scale.swap_rows)
    fix_target_grad = staticmethod(target_grad.fix_target_grad)
    draw = staticmethod(draw.draw)
    sparsify = staticmethod(sparsify.sparsify)
    sampled_products = staticmethod(gather.sampled_products)
    listed_products = staticmethod(gather.listed_products)
    support_table = staticmethod(support.support_table)
    checksums = staticmethod(checksums.checksums)
    dots = staticmethod(dots.dots)
    int8_bases = staticmethod(bases.bases)
    quantize = staticmethod(quantize.quantize)

    def __init__(self, device: torch.device) -> None:
        card = describe_card(device)
        self.tiling = tiling = tiling_for(card)
        self.scale_rows = partial(scale.scale_rows, cores=card.cores)
        if tiling is not None:
            self.project = partial(project.project, tiling=tiling)
        # About 1.7 ms of matmuls. Below that, skipping costs the host more than it saves the GPU.
        self.work_worth_skipping = card.cores * (1.4e9 if tiling and tiling.has_tma else 3.5e8)

    def sparse_bytes(self, head: LogitsSource, tokens: int, count: int) -> int:
        classes, width = head.planned_classes, head.inputs.shape[-1]
        size = popular.popular_count(head, classes, tokens, count)
        dense = 2 * tokens * size + (6 * size + 4 * tokens) * width if size else 0
        return dense + 40 * tokens * (count + 2) + 96 * classes

    def fuses(self, head: LogitsSource) -> bool:
        aligned = head.inputs.shape[-1] % 8 == 0
        return self.tiling is not None and head.dtype.itemsize == 2 and aligned

    def gradient_dtype(self, head: LogitsSource) -> torch.dtype:
        return head.dtype
