"""Compiles, for a card that is not here, every kernel that a range of calls would launch.

    python tests/backends/build_kernels.py sm_90
    python tests/backends/build_kernels.py sm_86 --only _matmul
    python tests/backends/build_kernels.py sm_90 --once _scale _select  # their first variants

The library runs on CPU tensors with a stand-in driver, so each kernel is built with the very
arguments and alignment hints of a real call. Nothing is launched. Prints one line of JSON for each.
"""

import argparse
import gc
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import tokenloss
from schedules import always_skipping
from tokenloss.backends.torch import TorchBackend

# The target, its shared memory for one program, and its NVIDIA generation.
CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024, 8),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024, 8),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024, 8),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024, 9),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024, 10),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * 1024, 12),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024, 0),
}


def build(card, calls, only=(), once=()):
    """The kernels that `calls()` would launch on `card`."""
    target, shared, generation = CARDS[card]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    with mock.patch.object(torch.version, "hip", None if generation else "any"):
        from tokenloss.backends import triton as backend
    built, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        assert "enable_fp_fusion" in kwargs, f"{self} leaves its rounding to Triton's default"
        name = self.__name__
        is_repeat = name in once and any(x.name == name for x in built.values())
        if not is_repeat and (not only or name in only):
            kernel = run(self, *args, warmup=True, **kwargs)
            built[kernel.hash] = kernel

    def select(*arguments):
        """The host reads this kernel's results, so its twin supplies them."""
        with mock.patch.object(torch, "index_select"):
            backend.select.select(*arguments)
        TorchBackend().select(*arguments)

    with (
        mock.patch.object(backend.TritonBackend, "select", staticmethod(select)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(backend, "obstacle", return_value=None),
        mock.patch.object(
            backend, "describe_card", return_value=backend.Card(132, generation, shared)
        ),
    ):
        calls()
    return list(built.values())


def leaf(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def head(classes=16384, dtype=torch.bfloat16, width=256, **options):
    hidden, weight = leaf(16, width, dtype=dtype), leaf(classes, width, dtype=dtype)
    return tokenloss.linear(hidden, weight, backend="triton", **options)


def every_kernel():
    target = torch.zeros(16, dtype=torch.int64)
    everything = {
        "bias": leaf(16383),
        "low_rank": (leaf(16, 8), leaf(16383, 8)),
        "scale": 0.5,
        "softcap": 30.0,
        "skip_masked": False,
    }
    reported = {"temperature": 0.7, "return_stats": ("entropy", "mean_logit", "argmax")}
    existing = tokenloss.dense(leaf(16, 16384), backend="triton")

    from tokenloss.backends.triton import FUSING, _trial, checksums

    _trial[(1,)](0, **FUSING)
    for dtype, places in (torch.int16, None), (torch.int64, target):
        sums = torch.empty(16, 1, dtype=torch.int64)
        checksums.checksums(torch.zeros(16, 256, dtype=dtype), places, sums, None)
    tokenloss.cross_entropy(head(), target).backward()
    tokenloss.cross_entropy(head(width=1024), target).backward()
    tokenloss.cross_entropy(head(), target, z_loss=0.1).backward()
    gains = torch.zeros(16)
    policy = {"old_logprobs": gains, "ref_logprobs": gains, "token_weight": gains}
    tokenloss.policy_loss(head(), target, gains, temperature=0.7, **policy).loss.backward()
    tokenloss.cross_entropy(head(16383, **everything), target, **reported)[0].backward()
    tokenloss.cross_entropy(head(dtype=torch.float16), target, label_smoothing=0.1).backward()
    for width, rank in ((32, 8), (256, 128)):
        adapted = head(width=width, low_rank=(leaf(16, rank), leaf(16384, rank)))
        tokenloss.cross_entropy(adapted, target).backward()
    tokenloss.cross_entropy(existing, target).backward()
    with torch.no_grad():
        tokenloss.cross_entropy(existing, target)
    tokenloss.cross_entropy(tokenloss.dense(leaf(16, 32000), backend="triton"), target).backward()
    masked = target.where(torch.arange(16) % 2 == 0, -100)
    options = {"normalizer": torch.tensor(3), "temperature": 0.7}
    with always_skipping():
        tokenloss.cross_entropy(head(), masked, z_loss=0.1, **options).backward()
        tokenloss.logprobs(head(), target)[::2].sum().backward()
    tokenloss.cross_entropy(tokenloss.dense(leaf(16, 131071), backend="triton"), target).backward()
    stats = tokenloss.token_stats(existing, target, stats=["entropy"], ids=target[:, None] + 1)
    (stats.entropy + stats.id_logprobs[:, 0]).sum().backward()
    tokenloss.cross_entropy(head(grad_samples=512), target).backward()
    sampled = head(16383, torch.float16, bias=leaf(16383), grad_samples=5)
    tokenloss.cross_entropy(sampled, target, label_smoothing=0.1).backward()
    support = torch.zeros(16, 64, dtype=torch.int64)
    tokenloss.logprobs(head(16383, **everything), target, support=support).sum().backward()
    tokenloss.logprobs(head(accumulate=True), target, support=support).sum().backward()
    with mock.patch("tokenloss.backends.triton.popular.LEAST_TOKENS", 0):
        tokenloss.logprobs(head(), target, support=support).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        tokenloss.logprobs(head(dtype=torch.float32, width=4096), target, support=support)
    tokenloss.cross_entropy(head(width=4096, precision="int8"), target).backward()
    tokenloss.token_stats(head(16383, width=72, precision="int8", **everything), stats="entropy")
    tokenloss.js_divergence(head(), head()).backward()
    tokenloss.kl_divergence(head(bias=leaf(16384), softcap=1e6), head()).backward()
    tokenloss.kl_divergence(existing, existing, reverse=True).backward()
    tokenloss.soft_cross_entropy(existing, torch.zeros(16, 16384)).backward()
    smoothed = {"weight": torch.ones(16384), "label_smoothing": 0.1}
    tokenloss.soft_cross_entropy(head(), torch.zeros(16, 16384), **smoothed).backward()
    tokenloss.distillation_loss(head(), head(), target, temperature=2.0).backward()
    cached = tokenloss.TopK(target[:, None] + torch.arange(4), torch.full((16, 4), -2.0))
    tokenloss.distillation_loss(head(), cached, target, temperature=2.0).backward()
    with torch.no_grad():
        tokenloss.sample(existing)
        with mock.patch("tokenloss.engine.selection.FEWEST_LOGITS", 0):
            tokenloss.sample(head())


def spilled_bytes(kernel):
    """The stack of one thread, which holds whatever did not fit in its registers."""
    if "cubin" not in kernel.asm:
        return None
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("--only", nargs="*", default=())
    parser.add_argument("--once", nargs="*", default=())
    given = parser.parse_args()
    gc.freeze()
    for kernel in build(given.card, every_kernel, given.only, given.once):
        sizes = {"shared": kernel.metadata.shared, "limit": CARDS[given.card][1]}
        print(json.dumps({"name": kernel.name, "spilled": spilled_bytes(kernel), **sizes}))
