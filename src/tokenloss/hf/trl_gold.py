"""Keeps lazy logits lazy where TRL's GOLD merges the tokens of two tokenizers.

Each merged row is one token's probabilities, times the chances of the other tokens of its group.
TRL writes those rows one by one into a real tensor, which nothing could fuse.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss.lazy.logits import Logits

_MODULE, _METHOD = (
    "trl.experimental.gold.gold_trainer",
    "_merge_probabilities_with_alignment_groups",
)


def patch_if_imported() -> None:
    loss = getattr(sys.modules.get(_MODULE), "ULDLoss", None)
    theirs = getattr(loss, _METHOD, None)
    if theirs is not None and not isinstance(vars(loss).get(_METHOD), functools.partialmethod):
        setattr(loss, _METHOD, functools.partialmethod(_merged, theirs))


def _merged(
    loss: Any, theirs: Callable[..., Tensor], probs: Any, groups: list, token_ids: Any = None
) -> Any:
    """TRL's own code says which row and which factor, when it is run on just two classes."""
    if not (isinstance(probs, Logits) and groups and token_ids):
        return theirs(loss, probs, groups, token_ids)

    def merge(chances: Tensor, column: Tensor) -> Tensor:
        return theirs(loss, torch.stack([chances, column], 1), groups, [0] * len(probs))[:, 1]

    chances = probs.gather(1, torch.tensor(token_ids, device=probs.device)[:, None])[:, 0]
    factors = merge(chances, torch.ones_like(chances))
    places = torch.arange(len(probs), dtype=torch.float64, device="cpu")
    rows = merge(torch.ones_like(places), places).to(probs.device, torch.int64)
    return probs[rows] * factors[:, None]
