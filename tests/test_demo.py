"""`make demo`, without a network."""

import codecs

import pytest
import torch

pytest.importorskip("transformers")

from examples import demo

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


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, ending):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + TEXT.replace("\n", ending).encode(encoding))
    assert demo.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read"),
        (b"", "has 0 tokens"),
        (b"Too short.", "longer --text"),
        (TEXT.encode("cp1252"), "byte 0 .* UTF-8"),
        ("No mark".encode("utf-16-le"), "UTF-16 with no mark"),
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
