import functools
import json

import pytest
import yaml
from llamafactory.train import trainer_utils
from llamafactory.train.sft.metric import eval_logit_processor

import tokenloss
from frameworks import tiny
from frameworks.commands import STEPS, train
from frameworks.comparison import ROWS, assert_fused, backward, measure
from frameworks.manual import block


def logps(output, labels, reference, **options):
    sums, _ = trainer_utils.get_batch_logps(output.logits.float(), labels, **options)
    return sums.mean()


LOSSES = {
    "logps": logps,
    "logps with ld_alpha": functools.partial(logps, ld_alpha=0.3),
    "dft": lambda output, labels, _: trainer_utils.dft_loss_func(output, labels),
    "eaft": lambda output, labels, _: trainer_utils.eaft_loss_func(output, labels),
    "asft": lambda output, labels, other: trainer_utils.asft_loss_func(output, labels, other()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_its_own_losses(name):
    model, reference = tiny.model(), tiny.model(seed=1).requires_grad_(False)
    ids, labels = tiny.batch()

    def step():
        output = model(ids)
        loss = LOSSES[name](output, labels, lambda: reference(ids).logits)
        return backward(loss, eval_logit_processor(output.logits, labels))

    stock = measure(model, step)
    for each in model, reference:
        tokenloss.hf.enable(each)
    assert_fused(measure(model, step), stock)


STAGES = {
    "sft": (
        {"finetuning_type": "lora", "val_size": 4, "eval_strategy": "steps", "eval_steps": 2},
        {},
    ),
    "dpo": (
        {"finetuning_type": "full"},
        {"ranking": True, "columns": {"chosen": "output", "rejected": "other"}},
    ),
    "kto": ({"finetuning_type": "lora"}, {"columns": {"response": "output", "kto_tag": "is_good"}}),
}


@pytest.mark.parametrize("stage", STAGES)
def test_its_command_line(stage, tmp_path):
    settings, layout = STAGES[stage]
    fields = "instruction", "output", "other", "is_good"
    tiny.write_examples(
        tmp_path / "data.jsonl", lambda *x: dict(zip(fields, x, strict=True), input="")
    )
    datasets = {"tiny": {"file_name": "data.jsonl", **layout}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(datasets))
    config = {
        "model_name_or_path": tiny.save(tmp_path / "model"),
        "stage": stage,
        "do_train": True,
        "compute_accuracy": stage == "sft",
        "dataset_dir": ".",
        "dataset": "tiny",
        "template": "empty",
        "output_dir": "out",
        "overwrite_output_dir": True,
        "per_device_train_batch_size": ROWS,
        "max_steps": STEPS,
        "optim": "sgd",
        "learning_rate": 0.01,
        "use_cpu": True,
        "report_to": "none",
    }
    (tmp_path / "config.yaml").write_text(yaml.dump(config | settings))
    (tmp_path / "fused.py").write_text(block("LlamaFactory", "python"))
    stock = train(tmp_path, "llamafactory-cli", "train", "config.yaml")
    assert_fused(train(tmp_path, "python", "fused.py", "config.yaml"), stock)
