"""Which tokens of a root some lazy logits show, and what has been done to them."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource, traceable
from tokenloss.engine.plain import materialize

Kind = Literal["logits", "logprobs", "probs", "terms", "log_ratio", "padded"]
"""What the entries are.

- logits, logprobs, probs: `z`, `log_softmax(z)` and `softmax(z)`.
- terms: a product, such as `p * log p`, of which only the sum over the classes is known.
- log_ratio: `log p - log q`, which waits to be multiplied by `p` or `q`.
- padded: logits among rows that hold one constant. The position of such a row is -1.
"""


@traceable
class Transform(NamedTuple):
    """`softcap * tanh(scale * z / softcap)`, or `scale * z`, for the first `classes` classes."""

    scale: float
    softcap: float | None
    classes: int

    def times(self, factor: float) -> "Transform":
        softcap = None if self.softcap is None else self.softcap * factor
        return Transform(self.scale * factor, softcap, self.classes)

    def applied(self, source: LogitsSource) -> LogitsSource:
        classes = self.classes if source.shard is None else source.classes
        return source._replace(scale=self.scale, softcap=self.softcap, classes=classes)


@traceable
class Terms(NamedTuple):
    sums: Tensor | None  # [tokens]; a log-ratio has none
    compute: Callable[[], Tensor]  # all the terms, [..., classes]
    sides: Any = None  # a log-ratio's two formulas


@traceable
class View(NamedTuple):
    """Lazy logits, apart from their operands. Every operation makes a new view.

    Attributes:
        tokens: the shape of the token axes.
        picked: `[*tokens, 1]`, each token's flat position in the root. None means all, in order.
        path: the slices and reshapes that lead from the root's tokens to these, if nothing else
            was used. They select the hidden states without a copy.
        is_piece: whether this is a small part of the root, as in a loop over rows or chunks.
        axis: where the classes are, counted from the end.
        factor: multiplies entries of any kind but "logits", whose factor is in `transform`.
        fill: the constant of padded logits.
        is_blank: whether padded logits hold nothing but that constant.
        lineage: differs between views whose gradients go through different custom Functions.
    """

    transform: Transform
    dtype: torch.dtype
    device: torch.device
    tokens: tuple[int, ...]
    picked: Tensor | None = None
    path: tuple[Any, ...] | None = ()
    is_piece: bool = False
    axis: int = -1
    kind: Kind = "logits"
    factor: float = 1.0
    terms: Terms | None = None
    fill: float = 0.0
    is_blank: bool = False
    lineage: object = None

    @staticmethod
    def of(source: LogitsSource) -> "View":
        """All of a root."""
        transform = Transform(source.scale, source.softcap, source.vocab)
        return View(transform, source.dtype, source.inputs.device, tuple(source.inputs.shape[:-1]))

    @property
    def classes(self) -> int:
        return self.transform.classes

    @property
    def ndim(self) -> int:
        return len(self.tokens) + 1

    @property
    def shape(self) -> torch.Size:
        before = self.ndim + self.axis
        return torch.Size((*self.tokens[:before], self.classes, *self.tokens[before:]))

    def is_class_axis(self, dim: Any) -> bool:
        if isinstance(dim, (tuple, list)) and len(dim) == 1:
            dim = dim[0]
        return type(dim) is int and dim in (self.axis, self.ndim + self.axis)

    def has_entries_of(self, other: "View") -> bool:
        """Whether two views of one root differ at most by a cast."""
        mine, theirs = ((x.transform, x.axis, x.kind, x.factor) for x in (self, other))
        return self.picked is other.picked and mine == theirs

    def positions(self, device: torch.device) -> Tensor:
        if self.picked is not None:
            return self.picked
        return torch.arange(math.prod(self.tokens), device=device).view(*self.tokens, 1)

    def showing(self, picked: Tensor, step: Any = None, by_mask: bool = False) -> "View":
        """Other tokens. `step` is the slice or the shape that led to them, if one did."""
        path = None if step is None or self.path is None else (*self.path, step)
        is_piece = self.is_piece
        if not by_mask and not torch.compiler.is_compiling():
            is_piece = is_piece or 0 < 2 * picked.numel() <= math.prod(self.tokens)
        tokens = tuple(picked.shape[:-1])
        return self._replace(tokens=tokens, picked=picked, path=path, is_piece=is_piece)

    def select(self, values: Tensor) -> Tensor:
        """This view's rows of a tensor that has the root's token axes and one more."""
        if self.path is None:
            assert self.picked is not None
            rows = values.reshape(-1, values.shape[-1])
            rows = rows.index_select(0, self.picked.flatten().to(values.device))
            return rows.view(*self.tokens, values.shape[-1])
        for step in self.path:
            is_shape = isinstance(step, torch.Size)
            values = values.reshape(*step, values.shape[-1]) if is_shape else values[step]
        return values

    def operands(self, source: LogitsSource) -> LogitsSource:
        """The root's operands, for this view's tokens and transform."""
        if self.picked is not None:
            u = None if source.u is None else self.select(source.u)
            source = source._replace(inputs=self.select(source.inputs), u=u)
        return self.transform.applied(source)

    def materialize(self, source: LogitsSource, temperature: Tensor | None) -> Tensor:
        """The real tensor, in plain PyTorch, given the root's operands and temperature."""
        if self.terms is not None:
            values = self.select(self.terms.compute())
        elif self.is_blank:
            values = torch.full((*self.tokens, self.classes), self.fill, device=self.device)
        elif self.kind == "padded":
            assert self.picked is not None
            rows = self._replace(kind="logits", picked=self.picked.clamp(min=0), axis=-1)
            values = rows.materialize(source, temperature).to(self.picked.device)
            values = values.where(self.picked >= 0, self.fill)
        else:
            values = self._logits(self.operands(source))
            if temperature is not None:
                values = values / temperature[self.positions(values.device)]
            if self.kind != "logits":
                values = values.log_softmax(-1) if self.kind == "logprobs" else values.softmax(-1)
        if self.factor != 1:
            values = values * self.factor
        values = values.to(self.device, self.dtype)
        return values if self.axis == -1 else values.movedim(-1, self.axis)

    def _logits(self, source: LogitsSource) -> Tensor:
        """A cast to a wider dtype comes before the scale and the softcap."""
        wide = torch.promote_types(source.dtype, self.dtype)
        raw = materialize(source._replace(scale=1.0, softcap=None)).to(wide)
        return materialize(source._replace(inputs=raw, weight=None))
