"""The kernels compile for cards that are not here, and fit their shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a card adds nothing to these")

ROW_KERNELS = {
    "_checksums",
    "_select",
    "_softmax",
    "_divergence",
    "_draw",
    "_scale",
    "_swap",
    "_weighted_sum",
    "_policy_loss",
    "_sparsify",
    "_trial",
}
SPARSE_KERNELS = {
    "_dots",
    "_support",
    "_list_ids",
    "_list_samples",
    "_transpose",
    "_choose",
    "_split",
    "_take",
    "_gather",
}
FUSED_KERNELS = {"_matmul", "_stage", "_guard", "_combine", "_fix_target_grad"}
INT8_KERNELS = {"_moments", "_balance", "_quantize", "_refine"}


def build(card, *flags):
    pytest.importorskip("triton", minversion="3.6")
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, Path(__file__).with_name("build_kernels.py"), card, *flags]
    printed = subprocess.check_output(command, env=os.environ | settings)
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert not [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]]
    return kernels


@pytest.mark.parametrize("card", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_kernel_builds_and_fits(card):
    # These have the same variants on all NVIDIA cards, and the oldest has the least to offer them.
    once = ROW_KERNELS | SPARSE_KERNELS if card in ("sm_90", "sm_100") else ()
    kernels = build(card, "--once", *once)
    fused = FUSED_KERNELS | INT8_KERNELS | {"_read_once", "_catch_up"}
    fused = set() if card == "gfx942" else fused
    assert {kernel["name"] for kernel in kernels} == ROW_KERNELS | SPARSE_KERNELS | fused
    # A sum for each lane. With more, each tile goes through shared memory, at twice the work.
    assert max(kernel["shared"] for kernel in kernels if kernel["name"] == "_softmax") <= 512 * 8


@pytest.mark.parametrize("card", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_the_matmul_for_smaller_cards_fits_without_spills(card):
    kernels = build(card, "--only", "_matmul")
    # One head is wide enough for a large program. The others leave room for two programs.
    assert sum(2 * kernel["shared"] > kernel["limit"] for kernel in kernels) == 1 < len(kernels)
    # On sm_120, the variant with an adapter and every other option is a few registers short.
    assert sum(kernel["spilled"] > 0 for kernel in kernels) <= (card == "sm_120")
