"""Whole steps of TRL's trainers, with the optimiser. The floor is the trainer without tokenloss.

The only difference is `hf.enable` on each model that the trainer is given. The learning rate is 0,
which does the same work and keeps the two sides' losses comparable.
"""

import functools
import itertools
import os
import random
import tempfile

import torch

import tokenloss.hf
from benchmarks.problems import OURS, Problem
from benchmarks.whole_model import stock_model

SEQUENCES = 4
_WORDS = 200  # that the text uses. The model has all of its classes.


def problem(shape, trainer, **options):
    """`trainer` is one of the functions below, and `options` go to its config."""
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()

    def steps(prepare):
        def new_model(seed=0):
            return prepare(stock_model(shape, seed))

        with tempfile.TemporaryDirectory() as folder:
            config = _config(shape, folder) | options
            return _started(trainer(new_model, shape.tokens // SEQUENCES, config))

    ours = functools.cache(lambda: steps(tokenloss.hf.enable))
    stock = functools.cache(lambda: steps(lambda model: model))
    return Problem({OURS: lambda: ours()()}, stock, lambda: stock()())


def _config(shape, folder):
    return {
        "output_dir": folder,
        "max_steps": 1,
        "per_device_train_batch_size": SEQUENCES,
        "gradient_checkpointing": False,
        "learning_rate": 0.0,
        "bf16": True,
        "use_cpu": shape.device == "cpu",
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _started(trainer):
    """Lets `train` set up and take one step. Returns the body of its loop, for further steps."""
    from transformers import PrinterCallback

    trainer.remove_callback(PrinterCallback)
    trainer.train()
    arguments, model = trainer.args, trainer.model
    count = arguments.gradient_accumulation_steps
    loader = itertools.cycle(itertools.islice(trainer.get_train_dataloader(), count))

    def step():
        batches, items = trainer.get_batch_samples(loader, count, arguments.device)
        loss = sum(trainer.training_step(model, batch, items) for batch in batches)
        trainer.accelerator.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
        trainer.optimizer.step()
        model.zero_grad()
        return {"value": torch.tensor(loss.item())}  # The loop waits for the loss too.

    return step


def _tokenizer():
    import tokenizers
    import transformers

    words = {f"w{index}": index for index in range(_WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def _ids(length, rows=SEQUENCES, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(_WORDS), k=length) for _ in range(rows)]


def _texts(*arguments):
    return ["".join(f" w{index}" for index in row) for row in _ids(*arguments)]


def _data(**columns):
    import datasets

    return {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": _tokenizer()}


def sft(new_model, length, config):
    """Every token has a label."""
    import trl

    config = trl.SFTConfig(max_length=length, **config)
    return trl.SFTTrainer(new_model(), config, **_data(input_ids=_ids(length)))


def dpo(new_model, length, config):
    """Two pairs, with a reference model. An eighth of each sequence is the prompt."""
    import trl

    pairs, prompt = SEQUENCES // 2, length // 8
    config = trl.DPOConfig(max_length=length, **config | {"per_device_train_batch_size": pairs})
    chosen, rejected = (_texts(length - prompt - 1, pairs, seed) for seed in (1, 2))
    data = _data(prompt=_texts(prompt, pairs), chosen=chosen, rejected=rejected)
    return trl.DPOTrainer(new_model(), new_model(), args=config, **data)


def grpo(new_model, length, config):
    """One group. Fixed completions stand in for generation, after a prompt of an eighth."""
    import trl

    prompt = length // 8
    rollouts = {
        "prompt_ids": _ids(prompt, 1) * SEQUENCES,
        "completion_ids": _ids(length - prompt, seed=1),
        "logprobs": None,
    }

    def reward(completions, **_):
        return [float(rank) for rank in range(len(completions))]

    config = trl.GRPOConfig(num_generations=SEQUENCES, max_completion_length=length, **config)
    data = _data(prompt=_texts(prompt, 1))
    return trl.GRPOTrainer(new_model(), reward, config, rollout_func=lambda *_: rollouts, **data)


def gkd(new_model, length, config):
    """Off policy, so nothing is generated. Two micro-batches let the stock run fit in 80 GB."""
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    halves = {"per_device_train_batch_size": SEQUENCES // 2, "gradient_accumulation_steps": 2}
    config = GKDConfig(lmbda=0.0, max_length=length, **config | halves)
    data = _data(prompt=_texts(length // 8), input_ids=_ids(length))
    return GKDTrainer(new_model(), new_model(seed=1), config, **data)
