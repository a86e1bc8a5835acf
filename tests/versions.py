"""Runs a short set of tests against other releases of the libraries that tokenloss works with.

    python tests/versions.py                    # every set
    python tests/versions.py oldest triton-3.9  # only these
    python tests/versions.py oldest -- -x tests/hf/test_peft.py  # other arguments for pytest

Each set's wheels are unpacked into a folder that goes first on the import path, so the development
environment itself does not change.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ROOT / ".venv" / "versions"

MODELS = [
    f"tests/hf/test_{name}.py"
    for name in ("enable", "lazy_model", "peft", "trainer", "verify", "architectures")
]
KERNELS = [
    "tests/losses/test_cross_entropy.py::test_all_options_on_a_head",
    "tests/engine/test_small_calls.py::test_cross_entropy",
    "tests/backends/test_builds.py",
]

# The wheels and the tests of each set. Wheels after the first line are only what that line needs.
SETS = {
    "oldest": (  # as in pyproject.toml
        """transformers==4.57.1 peft==0.17.0
        tokenizers==0.22.1 huggingface-hub==0.36.0 datasets==4.4.1""",
        MODELS,
    ),
    "peft-0.20": (
        "peft==0.20.0 accelerate==1.15.0",
        [
            *MODELS,
            "tests/hf/test_stacks.py::test_accelerates_fsdp2",
            "tests/hf/test_tensor_parallel.py",
        ],
    ),
    "newest": (
        """transformers
        huggingface-hub kernels httpx2 httpcore2 tomlkit truststore""",
        MODELS,
    ),
    "trl-0.29": ("trl==0.29.0", ["tests/hf/test_trl_lazy.py"]),
    "trl-newest": ("trl", ["tests/hf/test_trl.py"]),
    "triton-3.7": ("triton==3.7.1", KERNELS),
    "triton-3.8": ("triton==3.8.0", KERNELS),
    "triton-3.9": ("triton==3.9.0", KERNELS),
}


def unpack(name, wheels):
    """The folder that holds the set. A set with an unpinned wheel is fetched again each time."""
    folder = FOLDERS / name
    record = folder / "wheels.txt"
    pinned = all("==" in wheel for wheel in wheels.split())
    if not (pinned and record.exists() and record.read_text() == wheels):
        shutil.rmtree(folder, ignore_errors=True)
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", *install, *wheels.split()], check=True)
        record.write_text(wheels)
    return folder


def passes(name, arguments):
    wheels, tests = SETS[name]
    folder = unpack(name, wheels)
    print(f"== {name}:", *sorted(x.stem for x in folder.glob("*.dist-info")), flush=True)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", *(arguments or ["-n", "2", *tests])]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}).returncode == 0


def main(words):
    split = words.index("--") if "--" in words else len(words)
    names, arguments = words[:split] or list(SETS), words[split + 1 :]
    if unknown := [name for name in names if name not in SETS]:
        sys.exit(f"There is no set named {unknown[0]}. Choose from: {', '.join(SETS)}.")
    if failed := [name for name in names if not passes(name, arguments)]:
        sys.exit(f"These sets failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
