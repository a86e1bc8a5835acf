"""The GRPO example, on a task short enough to learn in seconds."""

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("matplotlib")

from examples import grpo


def test_the_reward_rises_and_is_plotted(tmp_path):
    path = tmp_path / "reward.png"
    rewards = grpo.main(["--steps", "20", "--digits", "1", "--plot", str(path)])
    assert rewards[0].mean() < 0.2 < 0.7 < rewards[-1].mean()
    assert path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("answer", "expected"), [("321", 1), ("32=", 2 / 3), ("123", 1 / 3), ("132", 0)]
)
def test_reward(answer, expected):
    tokens = torch.tensor([[grpo.ALPHABET.index(letter) for letter in "123=" + answer]])
    assert grpo.reward(tokens[:, :4], tokens[:, 4:]).item() == pytest.approx(expected)


def test_a_missing_folder_is_refused_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        grpo.main(["--plot", str(tmp_path / "missing" / "reward.png")])
    assert "no folder" in capsys.readouterr().err
