"""The real stacks that people train with, on CPU ranks, and the models that they put in them."""

import contextlib
import copy
import functools
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from hf.models import build

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

LEARNING_RATE = 0.1

# The options of the model, and those of its LoRA adapter if it has one.
VARIANTS = {
    "full": ({}, None),
    "tied": ({"tie_word_embeddings": True}, None),
    "lora": ({}, {"target_modules": ["q_proj"]}),
    "lora-head": ({}, {"target_modules": ["q_proj", "lm_head"]}),
    "saved-head": ({}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
}


def make(variant):
    return copy.deepcopy(_original(variant))


@functools.cache
def _original(variant):
    options, lora = VARIANTS[variant]
    model = build(num_hidden_layers=1, **options)
    if lora is None:
        return model
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **lora))


def _inner(model):
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


class Training:
    """A wrapped model and its optimiser. `gradients` gives whole ones, by parameter name."""

    def __init__(self, model):
        self.model, self.optimizer = model, _optimizer(model)

    def backward(self, loss):
        loss.backward()

    def gradients(self):
        found = {name: x.grad for name, x in self.model.named_parameters() if x.requires_grad}
        return {name.removeprefix("module."): _whole(x) for name, x in found.items()}

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


def _optimizer(model):
    return torch.optim.SGD([x for x in model.parameters() if x.requires_grad], LEARNING_RATE)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def ddp(model, **options):
    return Training(DistributedDataParallel(model, **options))


class Fsdp1(Training):
    def __init__(self, model):
        self.trainable = [name for name, x in model.named_parameters() if x.requires_grad]
        if isinstance(model, peft.PeftModel):
            policy = peft.utils.other.fsdp_auto_wrap_policy(model)
        else:
            policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy([type(model.model.layers[0])])
        cpu = torch.device("cpu")  # FSDP1 refuses a CPU unless it is asked for by name.
        super().__init__(FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu))

    def gradients(self):
        # FSDP1 gathers flat weights but not flat gradients, so the two change places meanwhile.
        self._swap()
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            found = {name: x.detach().clone() for name, x in self.model.named_parameters()}
        self._swap()
        return {name: found[name] for name in self.trainable}

    def _swap(self):
        for shard in self.optimizer.param_groups[0]["params"]:
            weights = shard.data.clone()
            shard.data.copy_(shard.grad)
            shard.grad.copy_(weights)


def fsdp2(model, units, reshard):
    """`units` picks the modules that are sharded on their own, beside the layers and the root."""
    inner = _inner(model)
    for unit in (*inner.model.layers, *units(inner), model):
        fully_shard(unit, reshard_after_forward=reshard)
    return Training(model)


def _head(inner):
    """FSDP2 needs the two users of a tied weight in one unit."""
    tied = inner.config.tie_word_embeddings
    return [inner.model.embed_tokens, inner.lm_head] if tied else [inner.lm_head]


LAYOUTS = {
    "root": lambda inner: [],
    "head": lambda inner: [_head(inner)],
    "norm-head": lambda inner: [[inner.model.norm, *_head(inner)]],
    "base-layer": lambda inner: [inner.lm_head.base_layer],
}


def fsdp2_cast(model):
    """Only the head's unit casts its output, so the root returns the loss as it was computed."""
    inner = _inner(model)
    plain = MixedPrecisionPolicy(torch.bfloat16)
    casting = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16)
    fully_shard(inner.model.layers[0], mp_policy=plain)
    fully_shard([inner.model.norm, *_head(inner)], mp_policy=casting, reshard_after_forward=False)
    return Training(fully_shard(model, mp_policy=plain))


class Fsdp2WithHook(Training):
    """A hook changes the logits in a way that no fused loss can follow."""

    def __init__(self, model):
        head, self.head_calls = _inner(model).lm_head, 0
        head.register_forward_pre_hook(self._count)
        head.register_forward_hook(lambda module, inputs, logits: logits + logits.tril())
        super().__init__(fsdp2_cast(model).model)

    def _count(self, module, inputs):
        self.head_calls += 1


@contextlib.contextmanager
def as_on_gpus():
    """Accelerate uses FSDP and DeepSpeed only on accelerators, so it is told the ranks are GPUs."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    found = "gloo", accelerate.DistributedType.MULTI_GPU
    with (
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"),
        mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=found),
    ):
        yield


class AccelerateFsdp2(Training):
    def __init__(self, model, precision):
        with as_on_gpus():
            plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                reshard_after_forward=True,
            )
            self.accelerator = accelerate.Accelerator(mixed_precision=precision, fsdp_plugin=plugin)
            self.model, self.optimizer = self.accelerator.prepare(model, _optimizer(model))
        assert isinstance(_inner(model).lm_head, torch.distributed.fsdp.FSDPModule)

    def backward(self, loss):
        self.accelerator.backward(loss)


def zero_config(stage):
    # By default, ZeRO-3 never splits a weight this small, and keeps it whole until backward.
    sizes = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    sizes |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}  # 2 GB by default
    return {
        "zero_optimization": {"stage": stage, **sizes},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
    }


def import_deepspeed():
    import deepspeed

    # Otherwise it compiles a shared-memory all-reduce, which only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class Zero(Training):
    def __init__(self, model, stage):
        self.model, *_ = import_deepspeed().initialize(
            model=model, optimizer=_optimizer(model), config=zero_config(stage)
        )
        self.stage = stage

    def backward(self, loss):
        self.model.backward(loss)

    def gradients(self):
        whole = import_deepspeed().utils.safe_get_full_grad
        parameters = self.model.module.named_parameters()
        return {name: whole(x).clone() for name, x in parameters if x.requires_grad}

    def update(self):
        self.model.step()
        if self.stage == 3:
            head = _inner(self.model.module).lm_head
            assert not any(x.numel() for x in head.parameters()), "the head is left gathered"


class Stack(NamedTuple):
    wrap: Callable[[torch.nn.Module], Training]
    variants: tuple[str, ...] = tuple(VARIANTS)
    enable_last: bool = False  # after wrapping, which puts the hooks in another order
    bfloat16: bool = False
    fused: bool = True


STACKS = {
    "ddp": Stack(ddp),
    "ddp-unused": Stack(functools.partial(ddp, find_unused_parameters=True)),
    "fsdp1": Stack(Fsdp1),
    "fsdp1-late": Stack(Fsdp1, ("full", "saved-head"), enable_last=True),
    "accelerate": Stack(functools.partial(AccelerateFsdp2, precision="no")),
    "accelerate-bf16": Stack(functools.partial(AccelerateFsdp2, precision="bf16"), bfloat16=True),
    **{
        f"fsdp2-{layout}{'-reshard' * reshard}": Stack(
            functools.partial(fsdp2, units=units, reshard=reshard),
            variants=("lora-head",) if layout == "base-layer" else tuple(VARIANTS),
            enable_last=True,
        )
        for layout, units in LAYOUTS.items()
        for reshard in (False, True)
    },
    "fsdp2-cast": Stack(fsdp2_cast, bfloat16=True),
    "fsdp2-hook": Stack(Fsdp2WithHook, bfloat16=True, fused=False),
    "zero2": Stack(functools.partial(Zero, stage=2)),
    "zero3": Stack(functools.partial(Zero, stage=3)),
    "zero3-late": Stack(functools.partial(Zero, stage=3), ("full", "lora-head"), enable_last=True),
}


def train_with_trl(kind, variant, prepare=lambda model: model):
    """The change of each weight, and the logged losses, in two steps of a trainer under ZeRO-3."""
    import trl
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from hf.models import tokenizer
    from hf.trl_trainers import texts

    deepspeed = import_deepspeed()
    # The models come first: once the config exists, transformers splits each one that it builds.
    model, teacher = prepare(make(variant)), build(num_hidden_layers=1, hidden_size=32)
    before = [x.detach().clone() for x in model.parameters()]
    with tempfile.TemporaryDirectory() as folder, as_on_gpus():
        options = {
            "output_dir": folder,
            "deepspeed": zero_config(3),
            "max_steps": 2,
            "per_device_train_batch_size": 2,
            "optim": "sgd",
            "max_grad_norm": 0,
            "learning_rate": LEARNING_RATE,
            "logging_steps": 1,
            "bf16": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        try:
            if kind == "sft":
                data = texts("prompt", "completion")
                extra = {"args": trl.SFTConfig(**options)}
            else:
                data = texts("prompt")
                config = trl.DistillationConfig(max_completion_length=4, beta=0.3, **options)
                extra = {"args": config, "teacher_model": teacher}
            make_trainer = trl.SFTTrainer if kind == "sft" else trl.DistillationTrainer
            trainer = make_trainer(model, train_dataset=data, processing_class=tokenizer(), **extra)
            trainer.train()
        finally:
            unset_hf_deepspeed_config()
    assert model.lm_head.weight.numel() == 0, "the head is not split"
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        changes = [x.detach() - y for x, y in zip(model.parameters(), before, strict=True)]
    return changes, [x["loss"] for x in trainer.state.log_history[:2]]
