"""`make demo`, without a network."""

import codecs
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

from examples import demo
from tokenloss import _measure

TEXT = "Ça va?\nA naïve line.\n"
TINY = ["--from-scratch", "--steps", "3", "--batch", "2", "--length", "16"]


def test_training_follows_pytorch(tmp_path, capsys):
    path = tmp_path / "text.txt"
    path.write_text(TEXT * 20, encoding="utf-8")
    pytorch, fused = demo.main([*TINY, "--text", str(path)])
    assert fused.losses[-1] < fused.losses[0]
    rounding = torch.finfo(demo.training_setup()[1]).eps
    assert fused.losses == pytest.approx(pytorch.losses, rel=max(rounding, 1e-5))
    assert f"{fused.losses[-1]:.4f}" in capsys.readouterr().out


@pytest.fixture
def cuda_clock(monkeypatch):
    """Stand-ins for CUDA's events, by which everything takes a whole round."""
    event = mock.Mock(**{"elapsed_time.return_value": _measure.ROUND_MS})
    monkeypatch.setattr(_measure, "torch", mock.Mock(**{"cuda.Event.return_value": event}))
    return torch.device("cuda")


def test_a_step_timed_on_a_gpu_takes_one_batch(cuda_clock, monkeypatch):
    def on_a_gpu(call, device, **options):
        return _measure.elapsed_ms(call, cuda_clock, **options)

    monkeypatch.setattr(demo, "training_setup", lambda: (torch.device("cpu"), torch.float32))
    monkeypatch.setattr(demo, "elapsed_ms", on_a_gpu)
    monkeypatch.setattr(demo, "peak_bytes", lambda call, device: 0)
    run = demo.train("", demo.from_scratch(TEXT)[0], torch.randint(100, (3, 1, 4)), 1e-3)
    assert len(run.losses) == 3
    assert run.milliseconds == _measure.ROUND_MS


def test_benchmarks_time_a_gpu_that_is_already_busy(cuda_clock):
    call = mock.Mock()
    _measure.median_ms({"": call}, cuda_clock, rounds=2)
    assert call.call_count == 2 * 3  # an untimed call before the trial, and before each round


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_utf8_reads_the_same_however_it_was_saved(tmp_path, mark, ending):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + TEXT.replace("\n", ending).encode())
    assert demo.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read"),
        (b"", "has 0 tokens"),
        (b"Too short.", "longer --text"),
        (TEXT.encode("cp1252"), "byte 0 .* UTF-8"),
        (TEXT.encode("utf-16"), "byte 0 .* UTF-8"),
    ],
)
def test_unusable_text_is_explained(tmp_path, data, message):
    path = tmp_path / "text.txt"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        demo.main([*TINY, "--text", str(path)])


def test_a_folder_with_no_model_is_explained(tmp_path):
    with pytest.raises(SystemExit, match="--from-scratch"):
        demo.main(["--model", str(tmp_path)])
