import gc
import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    # Inductor would build and load a program for each of the CPU's sets of vector instructions.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

# Test processes run side by side. Each would start a thread and a compiler for every core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(1)
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # It makes each build slower.
gc.set_threshold(20_000)  # Imports and compilers make objects by the million.


class Place(NamedTuple):
    device: str
    backend: str


@pytest.fixture(params=["torch", "triton"], scope="session")
def place(request):
    """Each backend, on the GPU if there is one. Without one, kernels run in the interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton", minversion="3.6")
    return Place("cuda" if HAS_GPU else "cpu", request.param)


@pytest.fixture(params=["keep", "stream", "recompute"])
def schedule(request):
    from schedules import forcing

    with forcing(request.param):
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def interpreter():
    if not HAS_GPU and importlib.util.find_spec("triton"):
        importlib.import_module("interpreter").adjust()


@pytest.fixture(autouse=True, scope="session")
def tiling(request):
    """With `--card`, the fused matmul is laid out as on that card, wherever it runs."""
    if (name := request.config.getoption("--card")) is None:
        yield
        return
    from benchmarks.cards import tiled_as

    with tiled_as(name):
        yield


def pytest_addoption(parser):
    parser.addoption("--card", choices=["a100", "rtx4090"], help="use this card's matmul tiling")
    parser.addoption("--download", action="store_true", help="run the manual on the real models")


def pytest_collection_finish():
    gc.freeze()  # Later collections need not walk all that was imported.


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks at exit


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
