"""`Head` under DDP, FSDP2 and tensor parallelism, against one float64 process with every batch."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tokenloss as tl
from distributed.syncing import fsdp_unsynced
from ranks import launch
from schedules import forcing

CLASSES, WIDTH, MICRO_BATCHES = 131, 16, 2


def test_two_ranks():
    launch(two_ranks, 2)


def test_fsdp_with_a_split_vocabulary_on_four_ranks():
    launch(four_ranks, 4)


class Model(nn.Module):
    def __init__(self, tied=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.body = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = tl.Head(WIDTH, CLASSES, bias=not tied, **options)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels, normalizer, fused=True):
        hidden = self.body(self.embedding(tokens)).tanh()
        if fused:
            return self.head(hidden, lambda z: tl.cross_entropy(z, labels, normalizer=normalizer))
        logits = self.head(hidden).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten(), reduction="sum") / normalizer


def batches(replica):
    """Uneven masks. The second replica's first micro-batch has no live token."""
    generator = torch.Generator().manual_seed(replica)
    tokens, labels = torch.randint(CLASSES, (2, MICRO_BATCHES, 3, 17), generator=generator)
    labels[0, :, : 17 if replica == 1 else 5] = -100
    return list(zip(tokens, labels, strict=True))


def exact_gradients(tied):
    model = Model(tied).double()
    everything = [*batches(0), *batches(1)]
    count = sum((labels != -100).sum() for _, labels in everything)
    for batch in everything:
        model(*batch, count, fused=False).backward()
    return [parameter.grad for parameter in model.parameters()]


def train(model, unsynced, replicas=None, fused=True):
    """One step of accumulation, with the normalizer of docs/many-gpus.md."""
    mine = batches(dist.get_rank(replicas))
    count = sum((labels != -100).sum() for _, labels in mine)
    dist.all_reduce(count, group=replicas)
    for batch in mine:
        with contextlib.nullcontext() if batch is mine[-1] else unsynced(model):
            model(*batch, count / dist.get_world_size(replicas), fused).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]


def errors(found, exact):
    pairs = zip(found, exact, strict=True)
    return torch.stack([(ours - wanted).norm() / wanted.norm() for ours, wanted in pairs])


def assert_as_good_as_plain(ours, plain, tied):
    exact = exact_gradients(tied)
    rounding = 4 * torch.finfo(torch.float32).eps
    assert (errors(ours, exact) <= 1.5 * errors(plain, exact) + rounding).all()


def sharded(tied, apart, **options):
    model = Model(tied)
    if apart:
        fully_shard([model.embedding, model.head] if tied else model.head, **options)
    return fully_shard(model, **options)


def count_gathers(function, *args, **kwargs):
    with torch.autograd.profiler.profile() as profile:
        result = function(*args, **kwargs)
    return result, sum("c10d::_allgather" in x.name() for x in profile.kineto_results.events())


def two_ranks():
    ddp = nn.parallel.DistributedDataParallel
    for tied in (False, True):
        ours, plain = (train(ddp(Model(tied)), ddp.no_sync, fused=x) for x in (True, False))
        assert_as_good_as_plain(ours, plain, tied)

    schedules = itertools.cycle(["keep some", "stream", "recompute"])
    for tied, apart, reshard, mixed in itertools.product([False, True], repeat=4):
        policy = MixedPrecisionPolicy(torch.bfloat16 if mixed else None, torch.float32)
        model = sharded(tied, apart, reshard_after_forward=reshard, mp_policy=policy)
        twin = sharded(tied, apart, reshard_after_forward=reshard, mp_policy=policy)
        with forcing(next(schedules)):
            ours, gathers = count_gathers(train, model, fsdp_unsynced)
        plain, plain_gathers = count_gathers(train, twin, fsdp_unsynced, fused=False)
        assert_as_good_as_plain(ours, plain, tied)
        assert 0 < gathers <= plain_gathers

    head, labels = fully_shard(Model().head, reshard_after_forward=True), batches(0)[0][0]
    hidden = torch.ones(*labels.shape, WIDTH, requires_grad=True)
    head(hidden, lambda logits: tl.logprobs(logits, labels)).mul_(2).sum().backward()
    expected = 2 * tl.logprobs(Model().head(hidden), labels).sum()
    torch.testing.assert_close(hidden.grad, torch.autograd.grad(expected, hidden)[0])

    with pytest.raises(TypeError, match=r"weight is a DTensor.*tokenloss\.Head"):
        tl.linear(torch.zeros(1, WIDTH), sharded(False, True).head.weight)


def four_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "classes"))
    group, replicas = mesh.get_group("classes"), mesh.get_group("data")
    plain = train(fully_shard(Model(), mesh=mesh["data"]), fsdp_unsynced, replicas, fused=False)
    styles = ColwiseParallel(), ColwiseParallel(output_layouts=Replicate())
    for schedule, style in itertools.product(["keep", "stream", "recompute"], styles):
        model = parallelize_module(Model(group=group), mesh["classes"], {"head": style})
        fully_shard(model.head, mesh=mesh["data"])
        with forcing(schedule):
            ours = train(fully_shard(model, mesh=mesh["data"]), fsdp_unsynced, replicas)
        assert_as_good_as_plain(ours, plain, tied=False)

    head = parallelize_module(copy.deepcopy(Model(group=group).head), mesh["classes"], styles[1])
    torch.testing.assert_close(head(torch.ones(2, WIDTH)), Model().head(torch.ones(2, WIDTH)))

    with pytest.raises(ValueError, match=r"placements.*tokenloss\.Head"):
        tl.linear(torch.zeros(1, WIDTH), model.head.weight, group=group)
