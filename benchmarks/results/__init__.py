"""The committed results. A case that they lack is left off the page."""

import json
from pathlib import Path

_HERE = Path(__file__).parent


def _cases(file):
    cases = json.loads((_HERE / file).read_text())["cases"]
    return {x: case for x, case in cases.items() if "status" not in case["contenders"]["tokenloss"]}


ON_GPU, ON_CPU = _cases("speed.json"), _cases("cpu.json")
RESULTS = {name: case["contenders"] for name, case in (ON_GPU | ON_CPU).items()}
REAL_HEADS = json.loads((_HERE / "real_heads.json").read_text())
_RUNS = [json.loads(line) for line in (_HERE / "training.jsonl").read_text().splitlines()]

HEADLINES = "ce/wide", "ce/narrow", "ce/big-vocabulary"
SAMPLES = {None: "exact", 512: "K=512", 128: "K=128"}
KINDS = {"scratch": "from scratch", "fine-tune": "fine-tuning SmolLM2-135M"}


def runs_of(kind, samples, precision="exact"):
    wanted = {"kind": kind, "samples": samples, "precision": precision}
    return [run["curve"] for run in _RUNS if wanted.items() <= run.items()]
