"""TRL's trainers on tiny models. Each function takes the options of its config."""

import pytest

from hf.models import DEVICE, build, moved, tokenizer

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")


def texts(*columns):
    def text(row, column):
        return "".join(f" w{3 + (7 * row + 31 * column + 11 * i) % 120}" for i in range(2 + row))

    table = {name: [text(row, column) for row in range(8)] for column, name in enumerate(columns)}
    return datasets.Dataset.from_dict(table)


def model(**overrides):
    return build("gemma2", final_logit_softcapping=2.0, **overrides)


def sft(options):
    config = trl.SFTConfig(**options)
    return trl.SFTTrainer(
        model(), config, train_dataset=texts("prompt", "completion"), processing_class=tokenizer()
    )


def dpo(options):
    data, config = texts("prompt", "chosen", "rejected"), trl.DPOConfig(**options)
    return trl.DPOTrainer(
        model(), model(), args=config, train_dataset=data, processing_class=tokenizer()
    )


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def grpo(options):
    config = trl.GRPOConfig(num_generations=2, max_completion_length=6, temperature=0.8, **options)
    return trl.GRPOTrainer(
        model(), reward, args=config, train_dataset=texts("prompt"), processing_class=tokenizer()
    )


def rloo(options):
    config = trl.RLOOConfig(num_generations=2, max_completion_length=6, beta=0.0, **options)
    return trl.RLOOTrainer(
        model(), reward, args=config, train_dataset=texts("prompt"), processing_class=tokenizer()
    )


def kto(options):
    data = texts("prompt", "completion").add_column("label", [True, False] * 4)
    return trl.KTOTrainer(
        model(),
        model(),
        args=trl.KTOConfig(**options),
        train_dataset=data,
        processing_class=tokenizer(),
    )


def distill(options):
    config = trl.DistillationConfig(max_completion_length=6, beta=0.3, **options)
    return trl.DistillationTrainer(
        model(),
        teacher_model=build(hidden_size=32),
        args=config,
        train_dataset=texts("prompt"),
        processing_class=tokenizer(),
    )


def train(make, folder, prepare=lambda model: None):
    """How two steps move the weights, what the second logs, and the trainer."""
    options = {
        "output_dir": folder,
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "max_grad_norm": 0,
        "learning_rate": 0.1,
        "logging_steps": 1,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    }

    trainer = make(options)
    for each in trainer.model, getattr(trainer, "ref_model", None):
        if each is not None:
            prepare(each)
    with moved(trainer.model) as movement:
        trainer.train()
    log = {name: x for name, x in trainer.state.log_history[1].items() if "time" not in name}
    return movement, log, trainer
