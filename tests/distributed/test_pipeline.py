"""Lazy logits as the output of a pipeline's last stage, against one float64 process.

The ranks always use the CPU, because gloo cannot send a GPU's tensors from one rank to another.
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

import tokenloss
from ranks import launch
from reference import ALLOWANCE, distance, rounding_floor

CLASSES, WIDTH, MICRO_BATCHES = 131, 16, 4

# The stages that each rank holds. The last schedule splits backward into inputs and weights.
SCHEDULES = {
    pipelining.ScheduleGPipe: ([0], [1]),
    pipelining.Schedule1F1B: ([0], [1]),
    pipelining.ScheduleInterleaved1F1B: ([0, 2], [1, 3]),
    pipelining.ScheduleInterleavedZeroBubble: ([0, 2], [1, 3]),
}


def test_two_ranks():
    launch(two_ranks, 2)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def several_terms(logits, labels):
    """The logsumexp comes from a kernel, and the other term from a program."""
    return cross_entropy(logits, labels) + logits.logsumexp(-1).mean() + logits.sin().mean()


def own_head(bias, **options):
    stock = nn.Linear(WIDTH, CLASSES, bias)
    return stock, tokenloss.Head.from_linear(
        copy.deepcopy(stock), lazy=True, strict=True, **options
    )


class Decoder(nn.Module):
    """The last layers of a transformers model, which are given hidden states."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, hidden):
        return self.model(inputs_embeds=hidden, use_cache=False).logits


def enabled_model():
    """Its head has a bias."""
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config = transformers.PhiConfig(vocab_size=CLASSES, num_attention_heads=2, **sizes)
    stock = transformers.PhiForCausalLM(config)
    stock.set_input_embeddings(None)
    return Decoder(stock), Decoder(tokenloss.hf.enable(copy.deepcopy(stock), strict=True))


def gradients(modules):
    return [x.grad.clone() for module in modules for x in module.parameters()]


def alone(modules, dtype, loss, tokens, labels, mine):
    """The losses, the gradients of this rank's stages and the logits, with no pipeline."""
    model = copy.deepcopy(nn.Sequential(*modules)).to(dtype)
    logits = model(tokens)
    pairs = zip(logits.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True)
    losses = torch.stack([loss(*pair) for pair in pairs])
    losses.mean().backward()
    return [*gradients(model[at] for at in mine), losses, logits]


def check(kind, last_stages, loss):
    mine, count = SCHEDULES[kind][dist.get_rank()], 2 * len(SCHEDULES[kind][0])
    stock, fused = last_stages
    body = [nn.Embedding(CLASSES, WIDTH)]
    body += [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count - 2)]
    modules = [[*body, fused][at] for at in mine]
    stages = [
        pipelining.PipelineStage(module, at, count, torch.device("cpu"))
        for at, module in zip(mine, modules, strict=True)
    ]
    schedule = kind(stages if len(stages) > 1 else stages[0], MICRO_BATCHES, loss_fn=loss)
    for _ in range(2):  # The first step also finds the shapes, and the second follows its habits.
        tokens, labels = torch.randint(CLASSES, (2, 2 * MICRO_BATCHES, 5))
        labels[::3, :2] = -100
        for module in modules:
            module.zero_grad()
        losses = []
        logits = schedule.step(*[tokens] * (0 in mine), target=labels, losses=losses)
        found = gradients(modules)
        if count - 1 in mine:
            assert isinstance(logits, tokenloss.Logits)
            assert not logits.requires_grad
            found += [torch.stack(losses), logits.materialize()]
        exact, eager = (
            alone([*body, stock], dtype, loss, tokens, labels, mine)
            for dtype in (torch.float64, torch.float32)
        )
        for ours, right, plain in zip(found, exact, eager, strict=False):
            allowed = ALLOWANCE * distance(plain, right) + rounding_floor(torch.float32, right)
            assert distance(ours, right) <= allowed


def two_ranks():
    torch.manual_seed(0)
    for kind in SCHEDULES:
        check(kind, own_head(bias=False), several_terms)
        check(kind, own_head(bias=True), cross_entropy)
        check(kind, own_head(bias=True, accumulate=True), cross_entropy)
        check(kind, enabled_model(), cross_entropy)
