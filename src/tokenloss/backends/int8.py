"""The int8 matmul in plain PyTorch. It has the kernels' numerics, but not their speed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.backends.dots import dots, pair_bytes
from tokenloss.backends.protocol import (
    REFINED_TILES,
    ROTATED,
    TILE,
    Block,
    Int8Basis,
    Int8Operands,
    Int8Rows,
    LogitsSource,
    TokenInputs,
    filled,
)
from tokenloss.backends.rows import cut

STRIP, SEARCHED = 128, 8
"""Rows that are upcast at a time, and rows that are searched for their best classes at a time."""

SAMPLED_ROWS = 512
"""Rows of each operand from which the centres and the balance are estimated."""

LEAST_VARIANCE = 1e-3  # of a column, relative to the mean of all columns


def bases(inputs: Tensor, live: Tensor | None, weight: Tensor) -> tuple[Int8Basis, Int8Basis]:
    """See `Backend.int8_bases`."""
    if live is None:
        sample = inputs[:SAMPLED_ROWS]
    else:
        first = live.byte().argsort(descending=True, stable=True)[:SAMPLED_ROWS]
        sample = inputs[first].where(live[first, None], torch.nan)
    input_centre, input_variance = _moments(sample)
    weight_centre, weight_variance = _moments(weight[:: -(-len(weight) // SAMPLED_ROWS)])
    balance = (input_variance / weight_variance) ** 0.25
    columns = torch.arange(inputs.shape[1], device=inputs.device)
    signs = 1 - (columns * columns * 0x9E3779B1 >> 15 & 2)  # a hash, so the same at every call
    return (
        Int8Basis(input_centre, signs / balance, weight_centre),
        Int8Basis(weight_centre, signs * balance, input_centre),
    )


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and relative variance. A NaN or an inf must spoil only its own row."""
    rows = rows.float().nan_to_num(torch.nan, torch.nan, torch.nan)
    centre = rows.nanmean(0).nan_to_num_(0)
    variance = rows.sub_(centre).square_().nansum(0)
    return centre, variance / variance.mean().clamp(min=1e-30) + LEAST_VARIANCE


def empty_rows(matrix: Tensor) -> Int8Rows:
    rows, width = matrix.shape
    values = matrix.new_empty(rows, -(-width // ROTATED) * ROTATED, dtype=torch.int8)
    return Int8Rows(values, *(matrix.new_empty(rows, dtype=torch.float32) for _ in range(2)))


def quantize(matrix: Tensor, basis: Int8Basis) -> Int8Rows:
    """See `Backend.quantize`."""
    out, hadamard = empty_rows(matrix), basis.centre.new_ones(1, 1)
    while len(hadamard) < ROTATED:
        hadamard = torch.cat([hadamard.repeat(1, 2), torch.cat([hadamard, -hadamard], 1)])
    for strip, values, scales, terms in zip(*(x.split(STRIP) for x in (matrix, *out)), strict=True):
        centred = strip.float() - basis.centre
        terms.copy_(((centred + basis.centre / 2) * basis.other_centre).sum(1))
        padded = F.pad(centred.mul_(basis.factors), (0, values.shape[1] - strip.shape[1]))
        rotated = torch.mm(padded.view(-1, ROTATED), hadamard, out=values.float().view(-1, ROTATED))
        rotated = rotated.view(values.shape)
        steps = rotated.abs().amax(1) / 127
        values.copy_(rotated.div_(steps[:, None]).nan_to_num_(0).round_())
        scales.copy_(steps / ROTATED**0.5)
    return out


def project(
    head: LogitsSource,
    quantized: Int8Operands,
    token_inputs: TokenInputs,
    block: Block,
) -> None:
    """Fill a block of raw logits."""
    inputs, weight = quantized
    logits = block.values[:, : block.classes]
    left, u = inputs.integers.to(logits.dtype), None if head.u is None else head.u.to(logits.dtype)
    for classes in cut(block.classes, STRIP):
        part = torch.mm(left, weight.integers[classes].T.to(left.dtype), out=logits[:, classes])
        part.mul_(inputs.scales[:, None]).mul_(weight.scales[classes])
        part.add_(weight.terms[classes]).add_(inputs.terms[:, None])
        if u is not None:
            part.addmm_(u, filled(head.b)[classes].T.to(u.dtype))

    target = None if token_inputs.target is None else token_inputs.target - block.vocab_start
    ids = torch.cat([_best(block, rows, target) for rows in cut(len(logits), SEARCHED)])
    logits.scatter_(1, ids, _exact_products(head, ids))


def _exact_products(head: LogitsSource, ids: Tensor) -> Tensor:
    """The raw logits of each row's classes `ids`: before the bias, the scale and the softcap."""
    room = STRIP * pair_bytes(head.inputs.shape[1], head.dtype)
    products = dots(head.inputs, filled(head.weight), None, ids, head.dtype, room)
    if head.u is not None:
        products += dots(head.u, filled(head.b), None, ids, head.dtype, room)
    return products


def _best(block: Block, rows: slice, target: Tensor | None) -> Tensor:
    """The best class of each of the best tiles, and the target if there is one."""
    scores = block.values[rows, : block.classes]
    scores = (scores if block.bias is None else scores + block.bias) * block.scale
    if target is not None:  # Where another rank has the target, some other class is refined.
        target = target[rows, None].clamp(0, block.classes - 1)
        scores.scatter_(1, target, -torch.inf)
    tops, ids = F.max_pool1d(scores, TILE, ceil_mode=True, return_indices=True)
    ids = ids.gather(1, tops.topk(min(REFINED_TILES, tops.shape[1])).indices)
    return ids if target is None else torch.cat([ids, target], 1)
