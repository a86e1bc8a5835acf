"""A whole step of a compiled GPT-2, as nanoGPT trains it. The floor has a plain last layer."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import tokenloss
from benchmarks.problems import OURS, Problem

SEQUENCES = 8


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(1, width // 64)
        self.norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, classes, width, length, layers):
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        blocks = (Block(width) for _ in range(layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width, bias=False))
        self.head = nn.Linear(width, classes, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens, targets):
        logits = self.head(self.body(self.embedding(tokens) + self.positions))
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


def problem(shape):
    """The weights are fp32, under autocast. A learning rate of 0 keeps the losses comparable."""
    is_tiny, length = shape == shape.tiny(), shape.tokens // SEQUENCES
    torch.manual_seed(0)
    with torch.device(shape.device):
        stock = GPT(shape.classes, shape.width, length, layers=1 if is_tiny else 12)
        tokens, targets = (torch.randint(shape.classes, (SEQUENCES, length)) for _ in range(2))
    lazy = copy.deepcopy(stock)
    lazy.head = tokenloss.Head.from_linear(lazy.head, lazy=True, strict=True)

    def steps(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        compiled = torch.compile(model, dynamic=False, disable=is_tiny)

        def step():
            with torch.autocast(shape.device, shape.dtype):
                loss = compiled(tokens, targets)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return {"value": loss.detach()}

        return step

    floor = steps(stock)
    return Problem({OURS: steps(lazy)}, lambda: floor, floor)
