"""Trains a tiny language model with FSDP2 and a vocabulary split over pairs of ranks.

    torchrun --standalone --nproc-per-node 4 examples/many_gpus.py

It uses one GPU for each rank if there are enough, and the CPU if not.
"""

import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tokenloss

WIDTH, BATCH, LENGTH, STEPS = 64, 8, 64, 30


class Model(nn.Module):
    def __init__(self, classes, group):
        super().__init__()
        self.embedding = nn.Embedding(classes, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.head = tokenloss.Head(WIDTH, classes, group=group)

    def forward(self, tokens, mask, normalizer):
        def loss(logits):
            return tokenloss.cross_entropy(
                logits, tokens, mask=mask, shift=True, normalizer=normalizer
            )

        return self.head(self.body(self.embedding(tokens)), loss)


def main():
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks % 2:
        raise SystemExit(f"Run this under torchrun with an even number of ranks, not {ranks}.")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh(device, (ranks // 2, 2), mesh_dim_names=("data", "classes"))
    replicas = mesh.get_group("data")

    words = " ".join(topics.values()).split()
    numbers = {word: number for number, word in enumerate(sorted(set(words)))}
    text = torch.tensor([numbers[word] for word in words], device=device)

    torch.manual_seed(0)
    model = Model(len(numbers), mesh.get_group("classes")).to(device)
    parallelize_module(model, mesh["classes"], {"head": ColwiseParallel()})
    fully_shard(model.head, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)

    torch.manual_seed(replicas.rank())  # ranks that split the vocabulary share their batch
    positions = torch.arange(LENGTH, device=device)
    for step in range(STEPS):
        tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1), device=device) + positions]
        mask = positions < torch.randint(2, LENGTH + 1, (BATCH, 1), device=device)
        count = mask[:, 1:].sum()
        dist.all_reduce(count, group=replicas)

        loss = model(tokens, mask, normalizer=count / replicas.size())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        mean = loss.detach() / replicas.size()
        dist.all_reduce(mean, group=replicas)
        if dist.get_rank() == 0 and step % 5 == 0:
            print(f"step {step:2}: loss {mean.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
