"""The shapes, their inputs, and the floors: the least work that a loss on them could do."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tokenloss._measure import realistic_head, row_chunks


@dataclass(frozen=True)
class Shape:
    tokens: int
    width: int
    classes: int
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    layers: int = 0  # of a transformers model below the head

    def tiny(self):
        """A stand-in that any CPU runs in a moment."""
        return Shape(32, 16, 211, self.dtype, "cpu", min(self.layers, 1))

    def head(self, seed=1):
        """Hidden states, weight and targets."""
        device = torch.device(self.device)
        return realistic_head(self.tokens, self.width, self.classes, self.dtype, device, seed)

    def noise(self, size, seed):
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(size, generator=generator, device=self.device)


WIDE = Shape(8_192, 4_096, 128_256)  # Llama 3 8B
NARROW = Shape(16_384, 1_024, 151_936)  # Qwen3 0.6B
BIG_VOCABULARY = Shape(8_192, 2_304, 256_000)  # Gemma 2 2B
LONG = Shape(32_768, 4_096, 128_256)
GPT2 = Shape(16_384, 768, 50_257)
CPU = Shape(2_048, 576, 49_152, torch.float32, "cpu")  # SmolLM2 135M
QWEN3 = Shape(8_192, 1_024, 151_936, layers=28)
TINY_CALL = Shape(128, 256, 4_096)  # nothing but the host's time
# For logits that already exist, the width only serves to make them.
LOGITS_128K = Shape(8_192, 256, 128_256)
LOGITS_32K = Shape(16_384, 256, 32_000)
LOGITS_ODD = Shape(32_768, 256, 50_257)


def logprob_chunks(hidden, weight):
    """Yields a slice of tokens, and their fp32 log-softmax."""
    for rows in row_chunks(len(hidden), len(weight)):
        yield rows, F.linear(hidden[rows].detach(), weight.detach()).float().log_softmax(-1)


def matmul_floor(hidden, weight, teacher=None):
    """The bare matmuls: one for each head's logits, and one for each gradient that is needed.

    They run on real probabilities, as zeros draw less power and run faster. The classes are padded
    to a multiple of 64, as an odd stride would slow the floor and flatter everyone else.
    """
    classes = len(weight)
    needs_hidden, needs_weight = hidden.requires_grad, weight.requires_grad
    if needs_hidden or needs_weight:
        probs = hidden.new_zeros(len(hidden), classes + -classes % 64)
        for rows, logprobs in logprob_chunks(hidden, weight):
            probs[rows, :classes] = logprobs.exp()
    hidden, weight = hidden.detach(), F.pad(weight.detach(), (0, 0, 0, -classes % 64))
    logits = hidden.new_empty(len(hidden), len(weight))  # on a CPU, fresh pages would cost time

    def floor():
        torch.mm(hidden, weight.T, out=logits)
        if teacher is not None:
            F.linear(*teacher)
        if needs_hidden:
            torch.mm(probs, weight)
        if needs_weight:
            torch.mm(probs.T, hidden)

    return floor


def copy_floor(source):
    """One read and one write of the bytes."""
    source, destination = source.detach(), torch.empty_like(source)
    return lambda: destination.copy_(source)
