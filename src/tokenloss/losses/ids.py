"""Lists of class ids, one list for each token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.checks import can_read, check_integer
from tokenloss.tokens import Tokens


def flat_ids(name: str, ids: Tensor, tokens: Tokens, shifts: bool = True) -> Tensor:
    """`ids` as `[tokens, K]`, all padding for the masked tokens.

    With `shifts` they belong to the target and shift with it. A teacher's belong to the logits.
    """
    return tokens.blank(checked_ids(name, ids, tokens, shifts), -1).contiguous()


def checked_ids(name: str, ids: Tensor, tokens: Tokens, shifts: bool = True) -> Tensor:
    """Like `flat_ids`, but a masked token's ids are left as they are."""
    check_integer(name, ids)
    if not ids.dim() or ids.shape[:-1] != tokens.shape or not ids.shape[-1]:
        raise ValueError(
            f"{name} has shape {tuple(ids.shape)}, but must be {tuple(tokens.shape)} plus one last "
            "axis of at least one id."
        )
    ids = ids.to(tokens.device, torch.int64)
    if shifts and tokens.shift and tokens.shape[-1]:
        ids = F.pad(ids[..., 1:, :], (0, 0, 0, 1), value=-1)
    ids = ids if ids.dim() == 2 else ids.reshape(-1, ids.shape[-1])
    if can_read(ids):
        tokens.check_classes(name, ids, tokens.blank(ids, -1) == -1, "Pad with -1.")
    return ids


def first_occurrences(ids: Tensor) -> Tensor:
    """For each entry, where its id first stands in its row."""
    ordered, order = ids.sort(dim=1, stable=True)
    return order.gather(1, torch.searchsorted(ordered, ids))
