import os
import re
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "many_gpus.py"


def test_four_ranks_learn():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=4", f"--master-port={port}"]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(
        [sys.executable, *launcher, EXAMPLE], env=os.environ | settings, text=True, timeout=300
    )
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first - 1
