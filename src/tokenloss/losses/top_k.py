"""A cached teacher: its likeliest classes at each token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from tokenloss.backends.protocol import filled
from tokenloss.checks import (
    check_floating,
    check_int,
    check_integer,
    check_number,
    check_token_index,
)
from tokenloss.engine import selection
from tokenloss.logits import Logits
from tokenloss.tokens import Tokens
from tokenloss.torch_compat import collate_functions


@dataclass(frozen=True, eq=False)
class TopK:
    """Some classes of each token, `[..., K]` with -1 for padding, and their logprobs.

    The logprobs are of the whole vocabulary, not renormalised: what is missing from 1 is the mass
    of the other classes. A repeated id counts once. It indexes over the token axes, and goes
    through `torch.save` and, once `tokenloss` is imported, the default `torch.load`. A
    `DataLoader` stacks it into batches.

    `temperature` is the one at which the logprobs were taken: a number, or `[...]`. With None, or
    NaN for a token, a loss takes the logprobs to be at its own temperature.
    """

    ids: Tensor
    logprobs: Tensor
    temperature: float | Tensor | None = None

    def __post_init__(self) -> None:
        check_integer("ids", self.ids)
        check_floating("logprobs", self.logprobs)
        if self.ids.shape != self.logprobs.shape or not self.ids.dim():
            raise ValueError(
                f"ids and logprobs must both be [..., K], but have shapes {tuple(self.ids.shape)} "
                f"and {tuple(self.logprobs.shape)}."
            )
        if isinstance(self.temperature, Tensor):
            if self.temperature.shape != self.ids.shape[:-1]:
                raise ValueError(
                    f"temperature has shape {tuple(self.temperature.shape)}, but must be a number, "
                    f"or {tuple(self.ids.shape[:-1])} with one entry for each token."
                )
        elif self.temperature is not None:  # The default `torch.load` refuses NumPy's numbers.
            number = check_number("temperature", self.temperature, above=0)
            object.__setattr__(self, "temperature", number)

    @property
    def shape(self) -> torch.Size:
        """The token axes, then K."""
        return self.ids.shape

    def __getitem__(self, index: Any) -> "TopK":
        check_token_index(index, self.ids.dim())
        temperature = self.temperature
        if isinstance(temperature, Tensor):  # The index may name the last axis too.
            temperature = temperature[..., None][index][..., 0]
        return TopK(self.ids[index], self.logprobs[index], temperature)

    def to(self, *args: Any, **kwargs: Any) -> "TopK":
        """As `Tensor.to`. A dtype applies to the logprobs alone."""
        logprobs = self.logprobs.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)

        def moved(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return part
            return part.to(logprobs.device, non_blocking=non_blocking)

        return TopK(moved(self.ids), logprobs, moved(self.temperature))

    def __reduce__(self) -> tuple:
        """The stored format: a call of `tokenloss.TopK` on its fields. Old files have only two."""

        def alone(part: Any) -> Any:
            """A slice would take its whole storage along."""
            is_slice = isinstance(part, Tensor) and part.untyped_storage().size() > part.nbytes
            return part.clone() if is_slice else part

        return TopK, (alone(self.ids), alone(self.logprobs), alone(self.temperature))


TopK.__module__ = "tokenloss"  # saved files name it, so it must outlive any move of this file
torch.serialization.add_safe_globals([TopK])


def _collate(batch: Sequence[TopK], **_: Any) -> TopK:
    ids, logprobs = default_collate([(teacher.ids, teacher.logprobs) for teacher in batch])
    temperatures = [teacher.temperature for teacher in batch]
    if not any(isinstance(x, Tensor) for x in temperatures) and len(set(temperatures)) == 1:
        return TopK(ids, logprobs, temperatures[0])
    return TopK(ids, logprobs, torch.stack([_temperature_by_token(x) for x in batch]))


def _temperature_by_token(teacher: TopK) -> Tensor:
    if isinstance(teacher.temperature, Tensor):
        return teacher.temperature
    number = math.nan if teacher.temperature is None else teacher.temperature
    return teacher.ids.new_full(teacher.shape[:-1], number, dtype=torch.float32)


collate_functions[TopK] = _collate  # as the docs of `default_collate` say to extend it


def top_k(logits: Logits | Tensor, k: int, *, temperature: float | Tensor = 1.0) -> TopK:
    """The `k` likeliest classes of each token, in order, without gradients or the whole logits.

    >>> top_k(torch.tensor([[0.1, 0.6, 0.3]]).log(), 2).ids
    tensor([[1, 2]])
    """
    tokens = Tokens(logits, temperature=temperature)
    k = check_int("k", k)
    if not 0 < k <= tokens.source.vocab:
        raise ValueError(f"k={k} must be from 1 to the {tokens.source.vocab} classes.")
    ids, logprobs = selection.largest(tokens.spec(()), k)
    if isinstance(temperature, Tensor):
        temperature = tokens.unflatten(filled(tokens.temperature))
    return TopK(tokens.unflatten(ids), tokens.unflatten(logprobs), temperature)
