"""A model with a `tp_plan` on real processes, against the whole model in float64."""

import functools
import os

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

import tokenloss
from hf.models import DEVICE, batch, build, our_warnings
from lazy import idioms
from ranks import launch
from tokenloss import hf

CLASSES = 1030  # No other axis has this size.
MODELS = {
    "gemma2": {"final_logit_softcapping": 5.0, "layer_types": ["full_attention"]},  # tied weights
    "phi": {},  # a bias
}


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it splits heads with hooks")
def test_two_ranks(tmp_path):
    for kind in MODELS:
        whole_model(kind).save_pretrained(tmp_path / kind)
    launch(everything, 2, str(tmp_path), gpu=DEVICE == "cuda")


def whole_model(kind):
    return build(kind, vocab_size=CLASSES, num_hidden_layers=1, **MODELS[kind])


def split_model(folder, kind, mesh, plan="auto"):
    config = transformers.DistributedConfig(tp_size=2, fsdp_size=mesh["dp"].size(), tp_plan=plan)
    return transformers.AutoModelForCausalLM.from_pretrained(
        f"{folder}/{kind}", distributed_config=config, device_mesh=mesh["tp"]
    ).train()


def inputs():
    """Both ranks hold some of the targets."""
    ids = batch()["input_ids"] * 8
    return ids, ids.masked_fill(batch()["labels"] == -100, -100)


def own_loss(model, ids, labels):
    return model(ids, labels=labels).loss


def policy(model, ids, _):
    """Logprobs, entropy and argmax."""
    found, argmax = idioms.policy_step(model(ids).logits, ids)
    return (found * (1 + argmax / CLASSES)).mean()


def lens(model, ids, labels):
    output = model(ids, labels=labels, output_hidden_states=True)
    return output.loss + idioms.entropy(model.lm_head(output.hidden_states[0])).mean()


def last_token(model, ids, _):
    return model(ids).logits[:, -1].softmax(-1).sort().values.cumsum(-1).square().mean()


def constant(logits):
    entries = torch.arange(logits.numel(), device=DEVICE).view(logits.shape)
    return (entries % 7).to(logits.dtype)


def against_a_whole_teacher(z):
    wanted = constant(z)
    wanted = tokenloss.dense(wanted) if isinstance(z, tokenloss.Logits) else wanted
    return F.kl_div(z.log_softmax(-1), wanted.softmax(-1), reduction="batchmean")


def with_a_ban(z):
    z = z.clone()
    z[..., 600] = -50
    return z.logsumexp(-1).mean()


# Code that needs every rank's classes.
GATHERING = {
    "pointwise": lambda z: (z.sin() * constant(z)).mean(),
    "some classes": lambda z: z[..., 500:700].logsumexp(-1).mean(),
    "one class": lambda z: z[..., 700].square().mean(),
    "a write": with_a_ban,
    "along the sequence": lambda z: z.cumsum(1).square().mean(),
    "soft targets": lambda z: F.cross_entropy(z[0], constant(z[0]).softmax(-1)),
    "a whole teacher": against_a_whole_teacher,
}


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.sum(-1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient[..., None].repeat(1, 1, CLASSES)


def whole(tensor):
    """Through the CPU, where gloo has every collective."""
    if not isinstance(tensor, DTensor):
        return tensor.double().cpu()
    local = tensor.to_local().double().cpu()
    for at, placement in enumerate(tensor.placements):  # FSDP splits what the plan has split.
        if not placement.is_replicate():
            parts = [None] * tensor.device_mesh.size(at)
            dist.all_gather_object(parts, local, tensor.device_mesh.get_group(at))
            local = torch.cat(parts, placement.dim)
    return local


def results(model, loss):
    trained = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
    return {"loss": whole(loss.detach())} | {x: whole(y.grad) for x, y in trained}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(x.norm() for name, x in expected.items() if name != "loss")
    for name, value in expected.items():
        most = 1e-5 * value.abs() if name == "loss" else 1e-4 * value.norm().clamp(min=floor)
        assert (found[name] - value).norm() <= most, name


class WholeRows(TorchDispatchMode):
    """Lists the operators whose result has rows of all the classes."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:  # It comes back as operators on each rank's part.
            return NotImplemented
        result = operator(*args, **kwargs or {})
        is_real = type(result) is torch.Tensor and not result.is_meta
        has_rows = is_real and result.shape[-1:] == (CLASSES,) and result.numel() > CLASSES
        if has_rows and result.stride(-1):
            self.operators.append(operator)
        return result


def check(model, exact, loss_of, gathers=False):
    model.zero_grad(set_to_none=True)
    with WholeRows() as seen:
        loss = loss_of(model, *inputs())
        loss.backward()
    assert bool(seen.operators) == gathers, seen.operators
    exact.zero_grad(set_to_none=True)
    (expected := loss_of(exact, *inputs())).backward()
    assert_close(results(model, loss), results(exact, expected))


def collectives_through_the_cpu():
    """For the model's own DTensors. gloo lacks some of their collectives for a GPU's tensors."""
    operators = torch.ops._c10d_functional
    library = torch.library.Library("_c10d_functional", "IMPL")

    def on_the_cpu(operator, tensor, *args):
        return operators.wait_tensor(operator(tensor.cpu(), *args)).to(tensor.device)

    for name in "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor":
        library.impl(name, functools.partial(on_the_cpu, getattr(operators, name)), "CUDA")
    return library


def everything(folder):
    _while_this_lives = collectives_through_the_cpu()
    os.environ["LOCAL_RANK"] = "0"  # The ranks share a card.
    transformers.logging.disable_progress_bar()
    # A mesh of one axis would switch to NCCL, which refuses two ranks on one card.
    mesh = init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    for kind in MODELS:
        model, exact = split_model(folder, kind, mesh), whole_model(kind).double()
        assert model.lm_head.weight.to_local().shape[0] == CLASSES // 2
        check(hf.enable(model, strict=True), exact, policy)
        assert (hf.status(model).fused, hf.status(model).unfused) == (1, 0)
        with_fsdp(split_model(folder, kind, mesh), exact, mesh, own_unit=kind == "phi")
    check(model, exact, lens)
    check(hf.enable(model, lazy=False, strict=True), exact, own_loss)
    with_real_logits(model, exact)
    after_a_step(model, exact)
    by_width = split_model(folder, "phi", mesh, {"lm_head": "rowwise_split_input"})
    with pytest.raises(RuntimeError, match="tp_plan is not colwise_gather_output"):
        own_loss(hf.enable(by_width, strict=True), *inputs())
    # An older PEFT sizes the adapter for one rank's classes, so the stock model fails too.
    if TorchVersion(peft.__version__) >= "0.22":
        with_lora_on_the_head(split_model(folder, "phi", mesh), exact)


def with_real_logits(model, exact):
    """They have all the classes, as the stock model's do."""
    ids, _ = inputs()
    check(hf.enable(model, strict=True), exact, last_token, gathers=True)
    with pytest.raises(RuntimeError, match="would have to compute the full logits"):
        GATHERING["pointwise"](model(ids).logits)
    for name, function in GATHERING.items():
        with our_warnings() as warnings:
            check(hf.enable(model), exact, lambda m, x, _, f=function: f(m(x).logits), gathers=True)
        assert (len(warnings), hf.status(model).unfused) == (1, 1), name
    with pytest.raises(RuntimeError, match=r"Pass the Function logits\.materialize"):
        Summed.apply(model(ids).logits).sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits.materialize(), exact(ids).logits.float())
    tokens = (x.generate(ids, max_new_tokens=1, do_sample=False) for x in (model, exact))
    assert torch.equal(*tokens)
    check(hf.disable(model), exact, own_loss, gathers=True)


def after_a_step(model, exact):
    ids, labels = inputs()
    output = hf.enable(model, strict=True)(ids, labels=labels)
    output.loss.backward()
    torch.optim.SGD(model.lm_head.parameters(), lr=10).step()
    torch.testing.assert_close(output.logits.logsumexp(-1), exact(ids).logits.logsumexp(-1).float())


def with_fsdp(model, exact, mesh, own_unit):
    for unit in *model.model.layers, *[model.lm_head] * own_unit, model:
        fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=True)
    check(hf.enable(model, strict=True), exact, policy)
    if own_unit:  # Otherwise the head's weight is sharded outside the model's call.
        check(model, exact, lens)
    else:
        check(hf.enable(model, lazy=False, strict=True), exact, own_loss)


def with_lora_on_the_head(model, exact):
    """Every rank holds the whole adapter."""
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model, exact = (peft.get_peft_model(x, config) for x in (model, exact))
    for ours, theirs in zip(model.lm_head.parameters(), exact.lm_head.parameters(), strict=True):
        theirs.detach().copy_(whole(ours.detach()))
    for each in model, exact:  # Some models add a bias after the head.
        each.late_bias = torch.nn.Parameter(
            torch.linspace(-1, 1, CLASSES).to(each.device, each.dtype)
        )
    hf.enable(model, strict=True)
    check(model, exact, lambda m, x, y: idioms.ce(m(x).logits + m.late_bias, y))
