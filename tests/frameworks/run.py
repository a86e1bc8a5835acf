"""Installs each framework in an environment of its own, and runs its tests there.

    python tests/frameworks/run.py                  # every framework
    python tests/frameworks/run.py verl litgpt      # only these
    python tests/frameworks/run.py verl -- -x -k flash  # more arguments for pytest

The environments share a CPU build of PyTorch, which micromamba installs. To use another, set
FRAMEWORKS_PYTHON to a Python 3.12 that has torch and torchvision, and is not itself in a venv.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDERS = ROOT / ".venv" / "frameworks"

BASES = {
    "base": "python=3.12 pip pytorch=2.13.0=cpu* torchvision",
    "torchtitan-base": "python=3.13 pip pytorch=2.14.1=cpu*",  # Its FSDP fails on an older one.
}
EVERYWHERE = "pytest==9.2.0"

# Triton's interpreter, which runs flash-attention's kernel on a CPU, needs NumPy below 2.4.
FLASH = "flash-attn==2.8.3 triton==3.6.0 numpy<2.4"

# Each framework brings its own dependencies. The packages after it are ones that it leaves out.
FRAMEWORKS = {
    "llamafactory": "llamafactory==0.9.5",
    "swift": "ms-swift==4.6.0",
    "openrlhf": f"openrlhf==0.11.2 {FLASH}",
    "litgpt": "litgpt==0.5.13 requests transformers",
    "verl": f"verl==0.9.1 fastapi uvicorn {FLASH}",
    "axolotl": "axolotl==0.21.0 triton==3.6.0",
    "nemo_automodel": "nemo-automodel==0.7.0 triton==3.6.0",
    "torchtitan": "torchtitan==0.4.0 triton==3.6.0",
    "megatron": "megatron-core==0.21.0 triton==3.6.0",
    "trl": "trl==1.20.0",
    "lm_eval": "lm_eval[hf]==0.4.13",
    "torchmetrics": "torchmetrics==1.9.0 transformers",
}

# Never installed as a dependency: the shared PyTorch, and large packages that no test needs.
LEFT_OUT = """torch torchvision torchaudio xformers quack-kernels nvidia-cutlass-dsl
nvidia-cudnn-frontend gradio trackio openenv-core lm_eval"""

# flash-attention is installed as its Python files, with nothing compiled or downloaded for it.
BUILD = {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "FLASH_ATTENTION_FORCE_BUILD": "TRUE"}

# These are imported but never called, and their builds need CUDA. Each becomes an empty module.
EMPTY = {"llamafactory": "torchaudio", "openrlhf": "flash_attn_2_cuda", "verl": "flash_attn_2_cuda"}

# No test may report to anyone, or need the network.
QUIET = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "CUDA_VISIBLE_DEVICES": "",  # The tests measure the CPU's memory.
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}


def call(*command, **settings):
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | settings)


def base_python(name):
    if given := os.environ.get("FRAMEWORKS_PYTHON"):
        return given
    folder = FOLDERS / (f"{name}-base" if f"{name}-base" in BASES else "base")
    if not (folder / "ready").exists():
        if not shutil.which("micromamba"):
            sys.exit(
                "micromamba is not on PATH. Install it, or set FRAMEWORKS_PYTHON to a Python 3.12 "
                "that has torch and torchvision."
            )
        options = "--override-channels", "-c", "conda-forge"
        call("micromamba", "create", "-qy", "-p", folder, *options, *BASES[folder.name].split())
        (folder / "ready").touch()
    return str(folder / "bin" / "python")


def environment(name):
    """The framework's `bin` folder. The environment is made again when its recipe changes."""
    base, folder = base_python(name), FOLDERS / name
    python, record = folder / "bin" / "python", folder / "recipe.txt"
    packages = f"{FRAMEWORKS[name]} {EVERYWHERE}"
    recipe = "\n".join((base, packages, LEFT_OUT, EMPTY.get(name, "")))
    # Unlike pip, uv can leave out a dependency, and its environments share their files on disk.
    install = python, "-m", "uv", "pip", "install", "--quiet", "--python", python
    if not record.exists() or record.read_text() != recipe:
        call(base, "-m", "venv", "--clear", "--system-site-packages", "--without-pip", folder)
        call(python, "-m", "pip", "install", "--quiet", "--no-compile", "uv")
        left_out = folder / "left-out.txt"
        left_out.write_text("\n".join(x for x in LEFT_OUT.split() if x != name))
        options = "--excludes", left_out, "--no-build-isolation-package", "flash-attn"
        call(*install, *options, *packages.split(), **BUILD)
        if name in EMPTY:
            (next(folder.glob("lib/*/site-packages")) / f"{EMPTY[name]}.py").touch()
        record.write_text(recipe)
    call(*install, "--no-deps", "--editable", ROOT)  # for its entry points
    return folder / "bin"


def passes(name, arguments):
    print(f"== {name}: {FRAMEWORKS[name].split()[0]}", flush=True)
    programs = environment(name)
    settings = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", **QUIET}
    command = [programs / "python", "-m", "pytest", "-q", HERE / f"test_{name}.py", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | settings).returncode == 0


def main(words):
    split = words.index("--") if "--" in words else len(words)
    names, arguments = words[:split] or list(FRAMEWORKS), words[split + 1 :]
    if unknown := [name for name in names if name not in FRAMEWORKS]:
        sys.exit(f"There is no framework named {unknown[0]}. Choose from: {', '.join(FRAMEWORKS)}.")
    if failed := [name for name in names if not passes(name, arguments)]:
        sys.exit(f"These frameworks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
