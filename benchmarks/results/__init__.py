"""The committed results."""

import json
from pathlib import Path

_HERE = Path(__file__).parent
CASES = json.loads((_HERE / "speed.json").read_text())["cases"]
POINTS = json.loads((_HERE / "sweep.json").read_text())["points"]
_RUNS = [json.loads(line) for line in (_HERE / "training.jsonl").read_text().splitlines()]

OURS, GRAPHED, COMPILED = "tokenloss", "ours-graphed", "ours-compiled"
SAMPLES = {None: "exact", 512: "K=512", 128: "K=128"}
KINDS = {"scratch": "from scratch", "fine-tune": "fine-tuning SmolLM2-135M"}


def runs_of(kind, samples):
    return [run["curve"] for run in _RUNS if (run["kind"], run["samples"]) == (kind, samples)]


def points_of(axis, loss):
    return [point for point in POINTS if (point["axis"], point["loss"]) == (axis, loss)]
