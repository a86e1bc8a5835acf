"""Runs a test's function in several real processes, joined by gloo on the loopback address."""

import datetime
import gc
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

SECONDS = 400


def launch(function, ranks, *arguments, gpu=False):
    """Call `function(*arguments)` on each rank. Arguments are strings. Fails if any rank does."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    settings |= {"OMP_NUM_THREADS": "1"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    settings |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # TRL reports each trainer
    settings |= {"PYTHONFAULTHANDLER": "1"}  # A rank that crashes says where.
    where = function.__code__.co_filename, function.__name__
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, Path(folder, "store").as_uri(), str(ranks), *where]
        subprocess.run(
            [*command, *arguments], env=os.environ | settings, timeout=SECONDS, check=True
        )


def run_rank(rank, store, size, path, name, *arguments):
    patience = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", store, patience, world_size=int(size), rank=rank)
    runpy.run_path(path)[name](*arguments)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _, _, size, path, *_ = sys.argv
    # Imports would be most of a rank's time, so forks share them. CUDA does not survive a fork.
    forks = sys.platform == "linux" and os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if forks:
        gc.disable()
        import torch._dynamo  # Any optimiser or distributed wrapper imports it.

        runpy.run_path(path)
        gc.freeze()
        gc.enable()
    method = "fork" if forks else "spawn"
    torch.multiprocessing.start_processes(run_rank, sys.argv[1:], int(size), start_method=method)
