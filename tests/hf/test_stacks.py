"""Two ranks on the CPU, each with batches of its own, against the stock model on all those batches.

A case is named stack/variant/way. To run some of them, give shell patterns:

    PYTHONPATH=src:tests python -m hf.test_stacks zero3/lora-head/labels 'fsdp1/*' 'trl/*'
"""

import fnmatch
import functools
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from hf.models import assert_same, batch, build, errors, movement_error, step
from hf.stacks import STACKS, Training, make, train_with_trl
from ranks import launch
from tokenloss import hf


def test_pytorchs_stacks():
    launch(run_cases, 2, "ddp*", "fsdp*", "other/*")


def test_accelerates_fsdp2():
    launch(run_cases, 2, "accelerate*")


def test_deepspeed():
    pytest.importorskip("deepspeed")
    pytest.importorskip("trl")
    launch(run_cases, 2, "zero*", "trl/*")


def own_loss(model, inputs):
    output = model(**inputs)
    return output.loss, output.logits


def policy_loss(model, inputs):
    ids = inputs["input_ids"]
    logits = model(input_ids=ids).logits
    logprobs = logits[:, :-1].float().log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return -(logprobs.gather(-1, ids[:, 1:, None]).squeeze(-1) + 0.3 * entropy).mean(), logits


class Way(NamedTuple):
    options: dict  # for `enable`
    loss: Callable  # of a model and a batch. It returns the model's logits too.


WAYS = {"labels": Way({"lazy": False}, own_loss), "lazy": Way({}, policy_loss)}

# Whether each pass trains. A stack may treat its first step apart, and a pass without a backward
# may leave something behind for the next step.
PASSES = True, True, False, True


def train(training, loss_function, ranks):
    """The loss, the logits and the gradients of each pass, on the batches of the given ranks."""

    results = []
    for index, trains in enumerate(PASSES):
        for rank in ranks:
            with torch.set_grad_enabled(trains):
                loss, logits = loss_function(training.model, batch(seed=2 * index + rank))
            if trains:
                training.backward(loss / len(ranks))
            if rank == dist.get_rank():
                result = SimpleNamespace(loss=loss.detach(), has_logits=logits is not None)
        result.gradients = training.gradients() if trains else None
        results.append(result)
        if trains:
            training.update()
    return results


@functools.cache
def unwrapped(variant, way):
    """The float32 result of one process that takes the batches of both ranks."""

    return train(Training(make(variant)), WAYS[way].loss, ranks=(0, 1))


def worst_errors(results, expected):
    """The largest relative errors of a loss and of a gradient, over all passes."""

    losses, gradients = [], []
    for x, y in zip(results, expected, strict=True):
        losses.append((x.loss.float() / y.loss.float() - 1).abs().item())
        if y.gradients is not None:
            gradients.append(errors((x, x.gradients), (y, y.gradients))[1])
    return torch.tensor(losses).max().item(), torch.tensor(gradients).max().item()  # keeps a NaN


def assert_close(results, expected, loss_bound=1e-5, grad_bound=1e-4):
    loss_error, grad_error = worst_errors(results, expected)
    assert loss_error < loss_bound, f"the loss is off by {loss_error:.1e}"
    assert grad_error < grad_bound, f"a gradient is off by {grad_error:.1e}"


def compare(stack, variant, way):

    options, loss_function = WAYS[way]
    ranks = [dist.get_rank()]
    # In float32, the stock model in a stack says no more than the one in a single process.
    if stack.bfloat16 or not stack.fused:
        stock = train(stack.wrap(make(variant)), loss_function, ranks)

    model = make(variant)
    if not stack.enable_last:
        hf.enable(model, strict=stack.fused, **options)
    training = stack.wrap(model)
    if stack.enable_last:
        hf.enable(model, strict=stack.fused, **options)
    ours = train(training, loss_function, ranks)

    status = hf.status(model)
    if not stack.fused:
        assert (status.fused, status.unfused) == (0, len(PASSES)), status
        assert training.head_calls == len(PASSES), f"{training.head_calls} calls of the head"
        assert_close(ours, stock)
        return

    assert (status.fused, status.unfused) == (len(PASSES), 0), status
    if way == "labels":
        assert not any(x.has_logits for x in ours), "the logits were computed"
    # Always float32, except in Accelerate 1.15's bfloat16, whose root casts even the stock loss.
    dtype = stock[0].loss.dtype if stack.bfloat16 else torch.float32
    assert {x.loss.dtype for x in ours} == {dtype}, [x.loss for x in ours]
    if dtype == torch.float32:
        assert any(x.loss != x.loss.bfloat16() for x in ours), "the loss was rounded on the way"

    exact = unwrapped(variant, way)
    if stack.bfloat16:
        # Rounding parts ours from stock, so each is measured from float32.
        eps, stock_error = torch.finfo(torch.bfloat16).eps, worst_errors(stock, exact)[1]
        assert stock_error < 8 * eps, f"a stock gradient is off by {stock_error:.1e}"
        assert_close(ours, exact, eps, 1.5 * stock_error)
    else:
        assert_close(ours, exact)


def verify_leaves_the_gradients():
    from torch.distributed.fsdp import fully_shard

    ddp = functools.partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    for wrap in ddp, fully_shard:
        model = wrap(build(num_hidden_layers=1))
        step(model, batch())
        before = step(model, batch())[1]
        copies = {name: gradient.clone() for name, gradient in before.items()}
        with torch.no_grad():
            model(**batch())  # leaves FSDP's root gathered
        assert 0 < hf.verify(model, batch(seed=3)).grad_error < 1e-5
        for name, parameter in model.named_parameters():
            assert (parameter.grad - copies[name]).abs().max() == 0


def a_split_head_is_not_fused():
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    with pytest.raises(TypeError, match="group would"):
        hf.enable(build(), group=dist.group.WORLD)

    split = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    model = parallelize_module(build(vocab_size=132), init_device_mesh("cpu", (2,)), split)
    report = hf.verify(model, batch())
    assert "split over devices" in report.reason
    assert report.grad_error < 1e-6


def trl_under_zero3(kind, variant):

    enabled = []

    def enable(model):
        enabled.append(hf.enable(model, strict=True))
        return model

    stock, stock_losses = train_with_trl(kind, variant)
    ours, losses = train_with_trl(kind, variant, enable)
    assert hf.status(enabled[0]).fused == 2
    error = movement_error(ours, stock)
    assert error < 1e-4, f"the updates are off by {error:.1e}"
    assert losses == pytest.approx(stock_losses, rel=1e-3)


def trl_under_fsdp2():
    """TRL gathers the head's weight into a new tensor, and still only one model is served."""
    from torch.distributed.fsdp import fully_shard
    from trl.trainer.utils import add_fused_lm_head

    models = hf.enable(build(num_hidden_layers=1), strict=True), build(num_hidden_layers=1)
    results = []
    for model in models:
        add_fused_lm_head(model)
        fully_shard(model.lm_head)
        output, gradients = step(fully_shard(model), batch() | {"fused_lm_head": True})
        results.append((output, {name: x.full_tensor() for name, x in gradients.items()}))
    assert_same(*results)
    assert (hf.status(models[0]).fused, hf.status(models[0]).unfused) == (1, 0)


def cases():

    for name, stack in STACKS.items():
        for variant in stack.variants:
            for way in WAYS:
                yield f"{name}/{variant}/{way}", functools.partial(compare, stack, variant, way)
    yield "other/verify", verify_leaves_the_gradients
    yield "other/split", a_split_head_is_not_fused
    yield "trl/fsdp2", trl_under_fsdp2
    for kind, variant in ("sft", "full"), ("sft", "tied"), ("distill", "full"):
        yield f"trl/{variant}/{kind}", functools.partial(trl_under_zero3, kind, variant)


def run_cases(*patterns):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(DS_ACCELERATOR="cpu")
    warnings.filterwarnings("ignore", "`torch.distributed.", FutureWarning)  # at each collective
    every = dict(cases())
    for pattern in patterns:
        assert fnmatch.filter(every, pattern), f"{pattern} matches none of {list(every)}"
    failures = []
    for name, case in every.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            if rank == "0":
                print(name, file=sys.stderr, flush=True)
            gc.freeze()  # DeepSpeed collects garbage often, and would walk every imported module.
            try:
                case()
            except Exception as error:
                traceback.print_exc()
                failures.append(f"{name}: {error!r:.200}")
    assert not failures, "\n".join([f"{len(failures)} cases failed on rank {rank}:", *failures])


if __name__ == "__main__":
    launch(run_cases, 2, *(sys.argv[1:] or ["*"]))
