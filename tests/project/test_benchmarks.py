"""The benchmarks run, and compare like with like. Their timings are not tested."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks import measure, sweep
from benchmarks.__main__ import main
from benchmarks.cases import BY_NAME, CASES

CPU = torch.device("cpu")


def run(out, *flags):
    assert main(["--tiny", "--rounds", "1", "--out", str(out), *flags]) == 0
    return json.loads(out.read_text())["cases"]


@pytest.fixture(autouse=True)
def single_calls(monkeypatch):
    monkeypatch.setattr("tokenloss._measure.ROUND_MS", 0)
    monkeypatch.setattr(measure.gc, "collect", lambda: None)  # slow, with all of pytest in memory


# TRL's trainers take seconds to start. `python -m benchmarks --tiny --only trainer/` runs them.
QUICK = [x for x in CASES if not x.name.startswith("trainer/") or x.name.endswith("nanogpt")]


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.name)
def test_ours_computes_what_the_plain_formula_does(case, tmp_path):
    cases = run(tmp_path / "out.json", "--only", f"^{case.name}$", "--peers", "none", "--check")
    results = cases[case.name]["contenders"]
    assert list(results) == ["floor", "tokenloss"]
    assert results["floor"]["ratio"] == 1
    # A different loss would be off by far more than the inputs' rounding.
    errors = results["tokenloss"]["error"].values()
    # One has fewer samples than the tiny shape has classes. In the other, rounding sets the order.
    if case.name.endswith(("-128", "sorted-l1-narrow")):
        errors = [results["tokenloss"]["error"]["value"]]
    assert errors or case.name.startswith("sample/")
    assert all(error < 8 * torch.finfo(case.shape.dtype).eps for error in errors)


def test_runs_merge_into_one_file(tmp_path):
    out = tmp_path / "out.json"
    run(out, "--only", "^cpu$", "--peers", "eager")
    cases = run(out, "--only", "^cpu$|ce/gpt2", "--peers", "none", "--profile", "--resume")
    assert set(cases["cpu"]["contenders"]) == {"floor", "tokenloss", "eager"}
    assert cases["ce/gpt2"]["contenders"]["tokenloss"]["unjudged"] == ["time"]


def test_a_case_that_raises_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setitem(BY_NAME, "ce/wide", replace(BY_NAME["ce/wide"], problem=None))
    out = tmp_path / "out.json"
    assert main(["--tiny", "--out", str(out), "--only", "ce/wide|ce/fp16", "--peers", "none"]) == 1
    assert list(json.loads(out.read_text())["cases"]) == ["ce/fp16"]


def test_cold_call_runs_in_its_own_process(tmp_path):
    result = run(tmp_path / "out.json", "--only", "cold")["cold"]["contenders"]["tokenloss"]
    assert list(result["kernels_by_new_token_count"].values()) == [[]] * 4


def test_the_sweep_sets_memory_against_the_plan(tmp_path):
    assert sweep.main(["--tiny", "--rounds", "1", "--out", str(tmp_path / "out.json")]) == 0
    points = json.loads((tmp_path / "out.json").read_text())["points"]
    assert {point["axis"] for point in points} == {"tokens", "classes", "budget"}
    assert all(0 < x["held"] <= x["planned"] <= x["budget"] for x in points if x["budget"])


def test_peers_that_cannot_run_are_listed():
    def missing():
        raise ModuleNotFoundError(name="quack")

    def refusing():
        raise ValueError("odd width\nand more")

    contenders = {"missing": missing, "refusing": refusing, "working": dict}
    results = measure.measure(contenders, dict, {}, CPU, rounds=1)
    assert results["missing"] == {"status": "not installed: quack"}
    assert results["refusing"] == {"status": "raises ValueError: odd width"}
    assert "ratio" in results["working"]


def test_the_pages_show_the_committed_results():
    from benchmarks import report

    assert report.PAGE.read_text("utf-8") == report.page()
    assert report.README.read_text("utf-8") == report.readme()


def test_a_nan_error_misses_its_target():
    ours = {"ratio": 9.0, "gib": 0.0, "error": {"dH": float("nan"), "dW": 0.0}}
    assert measure.verdict(CASES[0], {"tokenloss": ours})["missed"] == ["time", "dH error"]
