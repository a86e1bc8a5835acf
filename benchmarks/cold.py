"""The first call with an empty Triton cache, and what other token counts compile after it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenloss
from benchmarks.inputs import WIDE
from tokenloss._measure import value_and_gradients

NAME = "cold"
TARGET_SECONDS = 10


def measure(tiny):
    """Runs this file in a process that has compiled nothing."""
    with tempfile.TemporaryDirectory() as cache:
        child = subprocess.run(
            [sys.executable, "-m", __name__, *["--tiny"] * tiny],
            env={**os.environ, "TRITON_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.PIPE,
            check=False,
        )
    if child.returncode:
        return {"status": f"exited with {child.returncode}"}
    result = json.loads(child.stdout.splitlines()[-1])
    missed = {
        "time": result["seconds"] > TARGET_SECONDS,
        "recompiles": any(result["kernels_by_new_token_count"].values()),
    }
    return {**result, "missed": [what for what, is_missed in missed.items() if is_missed]}


def _first_calls(shape):
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    hidden, weight, target = shape.head()
    (hidden[:8] @ weight.T).sum().item()  # cuBLAS starts up here, as it would in the model

    def kernels_compiled_by(tokens):
        def loss(hidden, weight):
            return tokenloss.cross_entropy(tokenloss.linear(hidden, weight), target[:tokens])

        before = set(cache.rglob("*.ttir"))
        inputs = {"dH": hidden[:tokens].requires_grad_(), "dW": weight.requires_grad_()}
        value_and_gradients(loss, inputs)["dW"][0, 0].item()
        return sorted(path.stem for path in set(cache.rglob("*.ttir")) - before)

    began = time.perf_counter()
    kernels = kernels_compiled_by(shape.tokens)
    seconds = round(time.perf_counter() - began, 2)
    # Triton specialises on an integer that is 1, or a multiple of 16.
    counts = (shape.tokens - 1, shape.tokens * 3 // 4, shape.tokens // 8 + 3, 1)
    later = {count: kernels_compiled_by(count) for count in counts}
    return {"seconds": seconds, "kernels": kernels, "kernels_by_new_token_count": later}


if __name__ == "__main__":
    print(json.dumps(_first_calls(WIDE.tiny() if "--tiny" in sys.argv else WIDE)))
