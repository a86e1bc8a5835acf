"""How a block of logits is stored, and how it becomes their gradient: a class for each way."""

from typing import NamedTuple

import torch

from tokenloss.backends.protocol import (
    TILE,
    Block,
    Factors,
    FormatName,
    LogitsSource,
    Stats,
    filled,
    padded,
    precise,
)
from tokenloss.engine.blocks import Buffer, Chunk
from tokenloss.engine.softmax import BlockSoftmax


class Matrix(NamedTuple):
    """A matrix with a row for each token. Its bytes, its memory and its fake tensor follow."""

    columns: int
    dtype: torch.dtype


class Format:
    """What the formats share. By default, a row kernel turns a block into its gradient."""

    name: FormatName
    is_gradient = False
    """Whether the block is its gradient already, but for a factor and one entry in each row."""

    def matrices(self, head: LogitsSource, classes: int) -> tuple[Matrix, ...]:
        """The parts of a `Buffer` for so many classes."""
        raise NotImplementedError

    def row_bytes(self, head: LogitsSource) -> int:
        """What one token takes in a block of all the classes."""
        return sum(x.columns * x.dtype.itemsize for x in self.matrices(head, head.planned_classes))

    def empty(self, head: LogitsSource, rows: int, classes: int) -> Buffer:
        empty = head.inputs.new_empty
        matrices = self.matrices(head, classes)
        return Buffer(self.name, *[empty(rows, x.columns, dtype=x.dtype) for x in matrices])

    def to_gradient(
        self,
        softmax: BlockSoftmax,
        chunk: Chunk,
        stat_grads: Stats,
        out: Block,
        measure: bool,
        scales_inputs: bool,
    ) -> Factors | None:
        """Write the logits' gradient to `out`, up to the factors that are returned, if any.

        With `measure`, the chunk's statistics are filled first. With `scales_inputs`, the factors
        include the hidden states times their row's factor, which the weight's gradient needs.
        """
        softmax.gradient(chunk, stat_grads, out, measure)
        return None

    def restore(self, softmax: BlockSoftmax, chunk: Chunk) -> None:
        """Leave a kept block as it was before `to_gradient`, for another backward."""

    def masses(self, softmax: BlockSoftmax, chunk: Chunk) -> Block:
        """The logsumexp's gradient, from which `grad_samples` draws. It replaces the block."""
        out = self._for_masses(chunk.blocks[0])
        ones = Stats(logsumexp=torch.ones_like(filled(chunk.stats.row_offset)))
        softmax.gradient(chunk, ones, out, measure=False)
        return out

    def _for_masses(self, block: Block) -> Block:
        return block


class RawLogits(Format):
    """As the caller or a library matmul left them: before bias, scale, softcap and temperature."""

    name: FormatName = "logits"

    def matrices(self, head: LogitsSource, classes: int) -> tuple[Matrix, ...]:
        return (Matrix(padded(classes), precise(head.dtype)),)


class Unstored(Format):
    """No logit is stored. Only the statistics come out of the fused matmul."""

    name: FormatName = "unstored"

    def matrices(self, head: LogitsSource, classes: int) -> tuple[Matrix, ...]:
        return (Matrix(0, torch.bfloat16),)


class Offsets(Format):
    """Finished logits in fp16, less a base for each tile of classes.

    The second matrix holds each tile's largest logit, from which the base follows. The likeliest
    classes then lie near 0, where fp16 is fine.
    """

    name: FormatName = "offsets"

    def matrices(self, head: LogitsSource, classes: int) -> tuple[Matrix, ...]:
        return Matrix(padded(classes), torch.float16), Matrix(-(-classes // TILE), torch.float32)

    def _for_masses(self, block: Block) -> Block:
        return block._replace(values=block.values.view(torch.bfloat16))  # fp16 would underflow


class ScaledExp(Format):
    """The fast path: exponentials in bf16, which no kernel reads but the two gradient matmuls.

    Take one token with hidden state h, logits z = W h, softmax p and target t. The loss depends on
    logp = log p[t] and on lse = logsumexp(z), and has the gradients dlogp and dlse. Then

        dz[v] = (dlse - dlogp) * p[v]                 for v != t
        dz[t] = dlse * p[t] - dlogp * expm1(logp)     where expm1 keeps the digits of 1 - p[t]

    1. The row's offset is c = z[t], which one dot product gives before the matmul.
    2. The matmul stores E[v] = exp(z[v] - c), with 0 for the target, and sums each tile in fp32.
       If a logit is more than 40 above c, then c becomes the largest logit and the row is redone.
    3. The sums give log_total = lse - c. So p[v] = E[v] * exp(-log_total), and

           dz[v] = f * E[v]    with f = (dlse - dlogp) * exp(-log_total)

    4. Storing E[t] = dz[t] / f makes that hold for the target too, but for its rounding to bf16.
    5. The factor goes onto the small operands, and each product makes up for that rounding:

           dh  = f * (E @ W) + (dz[t] - f * E[t]) * W[t]
           dW += outer(E, g * h)    with g = dz[t] / E[t]

       g is within a rounding of f, and makes the target's entry exact. Where that entry does not
       outweigh the others, g is f.

    A scale or a temperature multiplies f. A softcap's derivative is multiplied into the stored E.
    """

    name: FormatName = "exponentials"
    is_gradient = True

    def matrices(self, head: LogitsSource, classes: int) -> tuple[Matrix, ...]:
        return (Matrix(padded(classes), torch.bfloat16),)

    def to_gradient(
        self,
        softmax: BlockSoftmax,
        chunk: Chunk,
        stat_grads: Stats,
        out: Block,
        measure: bool,
        scales_inputs: bool,
    ) -> Factors | None:
        if not out.classes:  # a shard of nothing but padding
            return None
        inputs = chunk.source.inputs if scales_inputs else None
        fix = softmax.backend.fix_target_grad
        return fix(out, chunk.token_inputs, chunk.stats, stat_grads, inputs)

    def restore(self, softmax: BlockSoftmax, chunk: Chunk) -> None:
        if chunk.blocks[0].classes:
            softmax.backend.clear_target_grad(chunk.blocks[0], chunk.token_inputs, chunk.stats)

    def masses(self, softmax: BlockSoftmax, chunk: Chunk) -> Block:
        return chunk.blocks[0]


RAW_LOGITS, UNSTORED, OFFSETS, SCALED_EXP = RawLogits(), Unstored(), Offsets(), ScaledExp()
