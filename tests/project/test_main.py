"""`python -m tokenloss`."""

from unittest import mock

import pytest
import torch

import tokenloss
from tokenloss import __main__ as command
from tokenloss import _measure

SMALL = ["--tokens", "40", "--hidden", "16", "--vocab", "301"]


@pytest.fixture(autouse=True)
def single_calls(monkeypatch):
    monkeypatch.setattr(_measure, "ROUND_MS", 0)


def table(capsys, flags):
    command.main(flags)
    lines = (line.split() for line in capsys.readouterr().out.splitlines() if line)
    return {name: cells for name, *cells in lines}


def test_both_losses_are_measured_and_accurate(capsys):
    rows = table(capsys, SMALL)
    rounding = torch.finfo(_measure.training_setup()[1]).eps
    for name in ("PyTorch", "tokenloss"):
        _, time_unit, _, memory_unit, *errors = rows[name]
        assert (time_unit, memory_unit, len(errors)) == ("ms", "MiB", 3)
        assert all(float(error) < 16 * rounding for error in errors)  # logits reach about 16


def test_prints_the_versions_that_a_bug_report_needs(capsys):
    command.main(SMALL)
    release = torch.__version__.partition("+")[0]
    assert f"tokenloss {tokenloss.__version__}, torch {release}" in capsys.readouterr().out


def test_the_two_sides_are_timed_in_turns(monkeypatch):
    timer = mock.Mock(wraps=_measure.median_ms)
    monkeypatch.setattr(_measure, "median_ms", timer)
    command.main(SMALL)
    assert [list(call.args[0]) for call in timer.mock_calls] == [["PyTorch", "tokenloss"]]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_survives_pytorch_running_out_of_memory(capsys, monkeypatch, error):
    run = _measure.value_and_gradients

    def run_unless_plain(loss, *arguments):
        if loss.__name__ == "plain":
            raise error
        return run(loss, *arguments)

    monkeypatch.setattr(_measure, "value_and_gradients", run_unless_plain)
    rows = table(capsys, SMALL)
    assert rows["PyTorch"] == ["out", "of", "memory"]
    assert rows["tokenloss"][1] == "ms"


def test_logits_too_large_for_the_host_are_not_attempted(capsys, monkeypatch):
    monkeypatch.setattr(_measure, "training_setup", lambda: (torch.device("cpu"), torch.float32))
    monkeypatch.setattr(command, "_host_bytes", lambda: 100_000)
    rows = table(capsys, SMALL)
    assert rows["PyTorch"] == ["out", "of", "memory"]
    assert rows["tokenloss"][-3:] == ["-"] * 3  # nor did the reference fit


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--tokens", "0", "--tokens: got '0'"),
        ("--hidden", "-4", "--hidden: got '-4'"),
        ("--vocab", "32k", "--vocab: got '32k'"),
        ("--vocab", "1", "--vocab: got 1"),
        ("--tokens", str(10**12), "lower --tokens"),
    ],
)
def test_bad_flags_are_named(capsys, flag, value, message):
    with pytest.raises(SystemExit, match="2"):
        command.main([flag, value])
    assert message in capsys.readouterr().err


def test_cpu_peak_counts_what_is_held_at_once():
    def call():
        for _ in range(3):
            held = [torch.empty(1000), torch.empty(500)]
            held.clear()

    assert _measure.peak_bytes(call, torch.device("cpu")) == 6000


@pytest.mark.parametrize("reduce", [torch.sum, torch.clone], ids=["scalar", "per token"])
def test_chunked_reference_equals_one_pass(monkeypatch, reduce):
    monkeypatch.setattr(_measure, "_CHUNK_ENTRIES", 33)
    hidden, weight, target = _measure.realistic_head(10, 4, 11, torch.float64, torch.device("cpu"))
    inputs = {"dH": hidden.requires_grad_(), "dW": weight.requires_grad_()}

    def formula(hidden, weight, rows=slice(None)):
        logits = hidden @ weight.T
        return reduce(torch.nn.functional.cross_entropy(logits, target[rows], reduction="none"))

    upstream = reduce(torch.arange(10.0))
    torch.testing.assert_close(
        _measure.reference(formula, inputs, 11, upstream),
        _measure.value_and_gradients(formula, inputs, upstream),
    )


def test_a_whole_model(tmp_path, capsys):
    pytest.importorskip("transformers")
    from hf.models import build

    build("gemma2", max_position_embeddings=16).save_pretrained(tmp_path)
    command.main(["--model", str(tmp_path), "--tokens", "40"])
    lines = capsys.readouterr().out.splitlines()
    assert f"{tmp_path}, forward and backward: 3 x 13 tokens" in lines
    ours = [line.split() for line in lines if line.startswith("tokenloss ")]
    rounding = torch.finfo(_measure.training_setup()[1]).eps
    assert [max(map(float, row[-2:])) < 16 * rounding for row in ours] == [True, True]
    assert ["unfused" in line for line in lines if "calls fused" in line] == [False, False]


def test_a_model_takes_no_width_even_the_default_one(capsys):
    width = command._DEFAULTS[_measure.training_setup()[0].type][1]
    with pytest.raises(SystemExit, match="2"):
        command.main(["--model", "any", "--hidden", str(width)])
    assert "leave them out with --model" in capsys.readouterr().err


@pytest.mark.parametrize("missing", ["transformers", "einops"])
def test_only_a_missing_transformers_is_blamed_on_transformers(missing, capsys):
    error = ModuleNotFoundError(f"No module named {missing!r}", name=missing)
    with mock.patch.object(command, "ModelSteps", side_effect=error), pytest.raises(SystemExit):
        command.main(["--model", "any"])
    message = capsys.readouterr().err
    assert f"--model: No module named {missing!r}" in message
    assert ("pip install transformers" in message) == (missing == "transformers")


@pytest.mark.parametrize("fault", ["missing", "empty", "damaged"])
def test_a_model_that_cannot_be_loaded_is_named(fault, tmp_path, capsys):
    pytest.importorskip("transformers")
    from hf.models import build

    folder = tmp_path / "absent" if fault == "missing" else tmp_path
    if fault == "damaged":
        build().save_pretrained(folder)
        (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(SystemExit, match="2"):
        command.main(["--model", str(folder)])
    message = capsys.readouterr().err
    assert f"--model: cannot load {str(folder)!r}" in message
    assert ("it is not a folder" in message) == (fault == "missing")
