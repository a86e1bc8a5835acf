"""Runs verl's FSDP engine on CPU processes. See `verl_on_cpu.py`."""

import sys

import pandas
import pytest
import torch
import torch.distributed as dist

import frameworks.verl_on_cpu  # noqa: F401

# isort: split
from tensordict import TensorDict
from verl.models.transformers import monkey_patch
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.utils import torch_functional as functional
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

import tokenloss
from frameworks import tiny
from frameworks.commands import ONE_RANK, STEPS, train
from frameworks.comparison import (
    LENGTH,
    ROWS,
    assert_as_accurate,
    assert_fused,
    assert_same,
    backward,
    measure,
)
from frameworks.cpu import stand_in_for_cuda
from frameworks.manual import block
from frameworks.versions import assert_refused
from ranks import launch
from tokenloss.integrations import flash_attn


@pytest.mark.parametrize("has_flash", [True, False])
def test_its_own_functions(has_flash, monkeypatch):
    stand_in_for_cuda()
    assert functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE
    monkeypatch.setenv("VERL_DISABLE_FLASH_ATTN_CE", "0" if has_flash else "1")
    model, (ids, _) = tiny.model(), tiny.batch()

    def step():
        logits = model(ids).logits
        entropy = functional.entropy_from_logits_with_chunking(logits.flatten(0, 1), 300)
        squares = functional.calculate_sum_pi_squared_from_logits(logits)
        logprobs = functional.logprobs_from_logits(logits, ids, inplace_backward=False)
        return backward(logprobs.mean() + entropy.mean(), logprobs, entropy, squares)

    stock = measure(model, step)
    flash_attn.enable()
    tokenloss.hf.enable(model)
    assert_fused(measure(model, step), stock)


def run(path, route, packed=True, strategy="fsdp2", dtype="fp32", **settings):
    """One forward and backward of the engine, with a loss on the logprobs and the entropy.

    `route` is a backend of the fused kernels, or verl's "default" path, or that with "lazy" logits.
    """
    is_fused = route in ("tokenloss", "torch")
    model = HFModelConfig(
        path=path,
        override_config={"attn_implementation": "sdpa"},
        use_remove_padding=packed,
        use_fused_kernels=is_fused,
        fused_kernel_options={"impl_backend": route if is_fused else None},
        **settings,
    )
    # The stock run is not compiled, because on a CPU that makes its entropy inexact.
    options = FSDPEngineConfig(
        strategy=strategy, mixed_precision={"param_dtype": dtype}, use_torch_compile=route == "lazy"
    )
    optimizer = FSDPOptimizerConfig(total_training_steps=1)
    torch.manual_seed(0)
    engine = FSDPEngineWithLMHead(model, options, optimizer, CheckpointConfig())
    engine.initialize()
    if route == "lazy":
        tokenloss.hf.enable(engine.module)

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    ids, _ = tiny.batch(dist.get_rank())
    rows = ids.flatten().split([LENGTH - 3, LENGTH + 3] + [LENGTH] * (ROWS - 2))
    positions = nested(torch.arange(len(row)) for row in rows)
    data = TensorDict({"input_ids": nested(rows), "position_ids": positions}, batch_size=ROWS)
    tensordict_utils.assign_non_tensor(
        data,
        temperature=0.7,
        calculate_entropy=True,
        use_remove_padding=packed,
        use_fused_kernels=is_fused,
    )
    values = []

    def loss(model_output, **_):
        # A row's last token has no label, and each route gives it another.
        for name in "log_probs", "entropy":
            values.append(torch.cat([row[:-1] for row in model_output[name].unbind()]))
        return (values[0] * torch.linspace(-1, 2, len(values[0])) + 0.1 * values[1]).mean(), {}

    with engine.train_mode(zero_grad_on_exit=False):
        return measure(
            engine.module, lambda: backward(engine.forward_step(data, loss, False)[0], *values)
        )


def compare(plain, capped, tied):
    stand_in_for_cuda()
    for path, options in (
        (plain, {}),
        (plain, {"strategy": "fsdp"}),
        (capped, {}),
        (tied, {"lora_rank": 2, "target_modules": ["q_proj", "v_proj"]}),
    ):
        stock = run(path, "default", **options)
        for route in "tokenloss", "lazy":
            assert_fused(run(path, route, **options), stock)

    assert_fused(*(run(plain, route, packed=False) for route in ("tokenloss", "default")))
    with pytest.raises(UserWarning, match="tokenloss computes the full logits"):
        run(plain, "lazy", packed=False)

    exact, stock = run(plain, "default"), run(plain, "default", dtype="bf16")
    for route in "tokenloss", "lazy":
        assert_as_accurate(run(plain, route, dtype="bf16"), stock, exact)

    # verl's own backend comes last, because it changes the model's class for good.
    assert_same(run(tied, "tokenloss"), run(tied, "torch"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_its_engine(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_DISABLE_FLASH_ATTN_CE", "1")
    capped = tiny.save(tmp_path / "capped", "gemma2", final_logit_softcapping=3.0)
    tied = tiny.save(tmp_path / "tied", tie_word_embeddings=True)
    launch(compare, ranks, tiny.save(tmp_path / "plain"), capped, tied)


def test_its_command_line(tmp_path):
    def example(prompt, answer, *_):
        turns = {"user": prompt, "assistant": answer}
        return {"messages": [{"role": x, "content": y} for x, y in turns.items()]}

    lines = tiny.write_examples(tmp_path / "data.jsonl", example)
    pandas.read_json(lines, lines=True).to_parquet(tmp_path / "data.parquet")
    command = f"""python -m verl.trainer.sft_trainer model.path={tiny.save(tmp_path / "model")}
        +model.override_config.attn_implementation=sdpa data.train_files=data.parquet
        data.train_batch_size={ROWS} data.num_workers=0 engine.strategy=fsdp2
        +engine.mixed_precision={{param_dtype:fp32}} trainer.total_training_steps={STEPS}
        trainer.logger=console trainer.device=cpu trainer.resume_mode=disable
        checkpoint.save_contents=[] optim.lr=1e-5""".split()
    options = block("verl", "sh").split("...")[1].replace("\\", "").split()
    settings = {"VERL_USE_EXTERNAL_MODULES": "frameworks.verl_on_cpu", "VERL_ENGINE_DEVICE": "cuda"}
    settings |= {"VERL_DISABLE_FLASH_ATTN_CE": "1"}
    fused, stock = (train(tmp_path, *command, *x, **settings, **ONE_RANK) for x in (options, ()))
    assert_fused(fused, stock)


def test_verl_finds_the_entry_point():
    assert "tokenloss.integrations.verl" in sys.modules


def test_the_backend_without_fused_kernels():
    with pytest.raises(ValueError, match="Set use_fused_kernels=True"):
        monkey_patch.apply_monkey_patch(tiny.model(), fused_kernels_backend="tokenloss")


def test_another_version(monkeypatch):
    monkeypatch.setattr(monkey_patch, "patch_forward_with_backends", lambda model: None)
    assert_refused("verl", "0.9.1")
