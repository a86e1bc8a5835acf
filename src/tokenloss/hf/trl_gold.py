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
    """TRL's own code says which row and which factor, when it is run on a few made-up classes."""
    if not (isinstance(probs, Logits) and groups and token_ids):
        return theirs(loss, probs, groups, token_ids)

    def merge(chances: Tensor, *others: Tensor) -> Tensor:
        return theirs(loss, torch.stack([chances, *others], 1), groups, [0] * len(probs))[:, 1:]

    places = torch.arange(len(probs), dtype=torch.float64, device="cpu")
    rows, squares = merge(torch.ones_like(places), places, places.square()).unbind(1)
    if not torch.equal(rows.square(), squares):  # A later TRL may mix the rows of a group.
        return theirs(loss, probs._real("a new way of merging tokens"), groups, token_ids)
    chances = probs.gather(1, torch.tensor(token_ids, device=probs.device)[:, None])[:, 0]
    return probs[rows.to(probs.device, torch.int64)] * merge(chances, torch.ones_like(chances))
