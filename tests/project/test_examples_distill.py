"""examples/distill.py, with a tiny teacher from a folder instead of the network."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("matplotlib")

import tokenizers  # noqa: E402

from examples import distill  # noqa: E402

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def saved_teacher(folder, config_class=transformers.LlamaConfig, **options):
    """The arguments that name a random teacher, with sharp predictions over 256 bytes."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: index for index, byte in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = config_class(
        vocab_size=256, num_attention_heads=2, initializer_range=0.5, **SIZES, **options
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return ["--teacher", str(folder), "--out", str(folder / "out")]


def test_the_draft_learns_from_both_teachers(tmp_path):
    runs = distill.main([*saved_teacher(tmp_path), "--batches", "12", "--length", "16", "--k", "8"])
    assert list(runs) == ["live", "cached top 8"]
    for first, *_, last in runs.values():
        assert last.step == 24
        assert last.kl < first.kl
        assert last.acceptance > first.acceptance
    assert [batch.shape for batch in torch.load(tmp_path / "out/teacher.pt")] == [(4, 16, 8)] * 12
    assert (tmp_path / "out/distill.png").read_bytes().startswith(b"\x89PNG")


def test_too_little_text_is_explained():
    with pytest.raises(SystemExit, match="smaller --batches"):
        distill.split(torch.arange(10), distill.parse_arguments([]))


def test_a_folder_with_no_model_is_explained(tmp_path):
    with pytest.raises(SystemExit, match="--teacher: cannot load"):
        distill.load(str(tmp_path))


def test_a_teacher_keeps_its_own_scale(tmp_path):
    saved_teacher(tmp_path, transformers.GraniteConfig, logits_scaling=4.0)
    teacher, tokens = distill.load(str(tmp_path))
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    found = distill.logits_of(teacher, tokens[None, :8]).materialize()
    torch.testing.assert_close(found, stock(tokens[None, :8]).logits)
