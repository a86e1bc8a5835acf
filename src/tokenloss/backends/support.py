"""The table of each token's own few classes, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.backends.protocol import SupportTable, TokenInputs


def narrowed(ids: Tensor, vocab: int) -> Tensor:
    """As int32, which sorts faster. An id outside the vocabulary stays outside."""
    return ids.clamp(-2, vocab).int()


def is_outside(ids: Tensor, vocab: int) -> Tensor:
    """Whether each id is neither a class nor padding."""
    return (ids < -1) | (ids >= vocab)


def support_table(ids: Tensor, token_inputs: TokenInputs, vocab: int) -> SupportTable:
    """See `Backend.support_table`."""
    live, target = token_inputs.live, token_inputs.target
    ids = narrowed(ids, vocab)
    ordered = (ids if live is None else ids.where(live[:, None], -1)).sort(1).values
    is_bad = is_outside(ordered[:, 0], vocab) | is_outside(ordered[:, -1], vocab)
    classes = ordered.masked_fill(ordered == F.pad(ordered[:, :-1], (1, 0), value=-1), -1)
    if target is None:
        is_bad, column = is_bad | (ordered[:, -1] == -1), None
    else:
        last = narrowed(target if live is None else target.where(live, -1), vocab)
        classes = torch.cat([classes.masked_fill(classes == last[:, None], -1), last[:, None]], 1)
        is_bad = is_bad | (last < 0) | (last == vocab)
        column = torch.full_like(target, ids.shape[1])
    is_bad = is_bad if live is None else is_bad & live
    shifts = torch.zeros_like(classes, dtype=torch.float32).masked_fill(classes == -1, -math.inf)
    shifts = shifts.masked_fill(is_bad[:, None], math.nan)
    return SupportTable(ordered, classes, shifts, is_bad, column)
