from unittest import mock

import pytest
import yaml
from axolotl.cli.config import load_cfg
from axolotl.integrations.base import BasePlugin, PluginManager
from axolotl.utils.dict import DictDefault

from frameworks import tiny
from frameworks.commands import STEPS, train
from frameworks.comparison import ROWS, assert_fused
from frameworks.manual import block
from frameworks.versions import assert_refused
from tokenloss.integrations.axolotl import Plugin

INSTRUCTIONS = {"path": "data.jsonl", "ds_type": "json", "type": "alpaca"}
PAIRS = {"field_prompt": "instruction", "field_chosen": "output", "field_rejected": "other"}
RUNS = {
    "full": {"val_set_size": 4, "eval_steps": 2},
    "lora with eaft": {
        "adapter": "lora",
        "lora_r": 2,
        "lora_alpha": 4,
        "lora_target_linear": True,
        "use_eaft": True,
        **{f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")},  # They need a GPU.
    },
    "dpo": {"rl": "dpo", "datasets": [INSTRUCTIONS | {"split": "train", "type": PAIRS}]},
}


@pytest.mark.parametrize("name", RUNS)
def test_its_command_line(name, tmp_path):
    tiny.write_examples(
        tmp_path / "data.jsonl", lambda x, y, z, _: {"instruction": x, "output": y, "other": z}
    )
    config = {
        "base_model": tiny.save(tmp_path / "model"),
        "datasets": [INSTRUCTIONS],
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "sequence_len": 512,
        "pad_to_sequence_len": False,
        "micro_batch_size": ROWS,
        "gradient_accumulation_steps": 1,
        "max_steps": STEPS,
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "bf16": False,
        "seed": 0,
    }
    stock = yaml.dump(config | RUNS[name])
    (tmp_path / "stock.yaml").write_text(stock)
    (tmp_path / "fused.yaml").write_text(stock + block("Axolotl", "yaml"))
    command = "axolotl", "train", "--launcher", "python"
    fused = train(tmp_path, *command, "fused.yaml", prints="calls fused, avoiding")
    assert_fused(fused, train(tmp_path, *command, "stock.yaml"))


def test_its_settings_reach_enable(tmp_path):
    config = {"base_model": tiny.save(tmp_path / "model"), "datasets": [INSTRUCTIONS]}
    config |= {"learning_rate": 0.01, "micro_batch_size": 1, "gradient_accumulation_steps": 1}
    config |= {"output_dir": str(tmp_path), "tokenloss": {"strict": True}}
    (tmp_path / "config.yaml").write_text(yaml.dump(config) + block("Axolotl", "yaml"))
    model = tiny.model()
    cfg = load_cfg(str(tmp_path / "config.yaml"))
    PluginManager.get_instance().post_model_load(cfg, model)
    with pytest.raises(RuntimeError, match="would have to compute the full logits"):
        model(tiny.batch()[0]).logits.cumsum(1)


def test_each_run_logs_its_status_once():
    plugin, cfg = Plugin(), DictDefault()
    with mock.patch("tokenloss.integrations.axolotl._LOG") as log:
        for run in 1, 2:
            plugin.post_model_load(cfg, model := tiny.model())
            plugin.post_train(cfg, model)
            plugin.post_train(cfg, model)
            assert log.info.call_count == run


def test_another_fused_loss_is_refused():
    with pytest.raises(ValueError, match="cut_cross_entropy is True"):
        Plugin().post_model_load(DictDefault(cut_cross_entropy=True), tiny.model())


def test_another_version(monkeypatch):
    monkeypatch.delattr(BasePlugin, "post_model_load")
    assert_refused("axolotl", "0.21.0")
