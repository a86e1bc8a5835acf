"""A lazy `Head` under each wrapper, over NCCL. One card allows just one rank."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import tokenloss
from ranks import launch
from reference import ALLOWANCE, distance, rounding_floor

CLASSES, WIDTH = 1_001, 64


@pytest.mark.gpu
def test_one_rank():
    launch(one_rank, 1, "cuda", "nccl", gpu=True)


def loss(logits, labels):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()) + 0.01 * logits.logsumexp(-1).square().mean()


def gradients(model, step):
    """Of a second step, which follows the habits of the first."""
    for _ in range(2):
        model.zero_grad()
        step()
    return [getattr(x.grad, "full_tensor", x.grad.clone)() for x in model.parameters()]


def one_rank(device, backend):
    torch.manual_seed(0)
    device, group = torch.empty(0, device=device).device, dist.new_group(backend=backend)
    stock = nn.Sequential(nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES))
    stock = stock.to(device, torch.bfloat16)
    tokens, labels = torch.randint(CLASSES, (2, 4, 33), device=device)

    def lazy(**options):
        body, head = copy.deepcopy(stock)
        return nn.Sequential(
            body, tokenloss.Head.from_linear(head, lazy=True, strict=True, **options)
        )

    def trained(model):
        return gradients(model, lambda: loss(model(tokens), labels).backward())

    stage = pipelining.PipelineStage(last := lazy(), 0, 1, device, group=group)
    schedule = pipelining.Schedule1F1B(stage, 1, loss_fn=loss)
    found = {
        "DDP": trained(nn.parallel.DistributedDataParallel(lazy(), process_group=group)),
        "FSDP2": trained(fully_shard(lazy(), mesh=DeviceMesh.from_group(group, device.type))),
        "a split vocabulary": trained(lazy(group=group)),
        "a pipeline": gradients(last, lambda: schedule.step(tokens, target=labels)),
    }
    exact, eager = trained(copy.deepcopy(stock).double()), trained(stock)
    for name, each in found.items():
        for ours, right, plain in zip(each, exact, eager, strict=True):
            allowed = ALLOWANCE * distance(plain, right) + rounding_floor(torch.bfloat16, right)
            assert distance(ours, right) <= allowed, name
