"""Dot products with a few listed rows of the weight, in plain PyTorch."""

import torch
from torch import Tensor

from tokenloss.backends.protocol import precise
from tokenloss.backends.rows import cut


def pair_bytes(width: int, dtype: torch.dtype) -> int:
    """The temporaries of one product, which are the least `room` that `dots` keeps to."""
    return 4 * width * precise(dtype).itemsize


def dots(
    inputs: Tensor, weight: Tensor, rows: Tensor | None, ids: Tensor, dtype: torch.dtype, room: int
) -> Tensor:
    """See `Backend.dots`."""
    out = inputs.new_zeros(ids.shape, dtype=precise(dtype))
    if not len(weight):
        return out
    classes = ids.flatten().clamp(0, len(weight) - 1)
    rows = torch.arange(len(ids), device=ids.device) if rows is None else rows
    tokens = rows[:, None].expand(ids.shape).flatten()
    for part in cut(len(classes), max(room // pair_bytes(inputs.shape[1], dtype), 1)):
        products = inputs.index_select(0, tokens[part]).to(dtype).to(out.dtype)
        products *= weight.index_select(0, classes[part]).to(dtype)
        out.view(-1)[part] = products.sum(1)
    return out.masked_fill_(classes.view(ids.shape) != ids, 0)
