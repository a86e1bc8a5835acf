"""What to compute: a description of logits that computes nothing until a loss asks."""

import re
from typing import Any

import torch
from torch import Tensor

from tokenloss import backends
from tokenloss.backends.protocol import Source
from tokenloss.checks import check_choice, check_floating, check_number, check_token_index, describe
from tokenloss.engine.autograd import materialize
from tokenloss.engine.job import Options

_LEAVES = ("hidden", "weight", "bias", "low_rank[0]", "low_rank[1]")


class Logits:
    """Logits of shape `[..., V]` that need not exist. Made by `linear` and `dense`.

    They index like a tensor over the token axes, and remember the autocast state and the grad mode
    in which they were made.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._versions = _versions(source)

    @property
    def shape(self) -> torch.Size:
        """The token axes, then the number of classes without padding."""
        return torch.Size((*self._source.inputs.shape[:-1], self._source.classes))

    def materialize(self) -> Tensor:
        """The real logits, with scale and softcap, in plain PyTorch."""
        return materialize(unwrap(self)[0])

    def __getitem__(self, index: Any) -> "Logits":
        source, options = unwrap(self)
        check_token_index(index, source.inputs.dim())
        u = None if source.u is None else source.u[index]
        return Logits(source._replace(inputs=source.inputs[index], u=u), options)

    def __repr__(self) -> str:
        kind = "dense" if self._source.weight is None else "linear"
        return f"Logits({kind}, shape={tuple(self.shape)}, dtype={self._source.dtype})"


def linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    memory_budget: int | str | None = None,
    skip_masked: bool = True,
    backend: str = "auto",
) -> Logits:
    """The logits of an output head. Reads like `F.linear`, and computes nothing yet.

    `z = scale * (hidden @ weight.T + u @ b.T + bias)`, then `z = softcap * tanh(z / softcap)`.

    Args:
        hidden: `[..., H]`, with any strides.
        weight: `[V, H]`.
        bias: `[V]`.
        scale: multiplies the logits.
        softcap: bounds them, as in Gemma 2.
        vocab_size: only the first that many classes exist. The rest get no mass and no gradient.
        low_rank: `(u, b)` of shapes `[..., r]` and `[V, r]`: a LoRA adapter on the head.
        memory_budget: bytes, or text such as `"2GiB"`. Caps what a loss allocates beyond its
            results and the returned gradients. None is fast first, and bounded as tokens grow.
        skip_masked: masked tokens cost no matmul, at the price of one read from the device.
        backend: `"auto"`, `"triton"` or `"torch"`.

    >>> linear(torch.randn(2, 5, 16), torch.randn(100, 16))[:, :-1].shape
    torch.Size([2, 4, 100])
    """
    _check_values("hidden", hidden)
    _check_values("weight", weight, hidden)
    if weight.dim() != 2 or not weight.numel():
        raise ValueError(
            f"weight must be a whole [V, H] matrix, but has shape {tuple(weight.shape)}. If the "
            "head is sharded or offloaded, use tokenloss.Head, which runs inside the module's hooks."
        )
    rows, width = weight.shape
    if hidden.shape[-1] != width:
        raise ValueError(
            f"hidden has width {hidden.shape[-1]}, but weight has shape {tuple(weight.shape)}. "
            "Pass hidden as [..., H] and weight as [V, H], as for F.linear."
        )
    if bias is not None:
        _check_values("bias", bias, hidden, shape=(rows,))
    u = b = None
    if low_rank is not None:
        if not isinstance(low_rank, tuple | list) or len(low_rank) != 2:
            raise TypeError(f"low_rank must be a pair (u, b), but is {describe(low_rank)}.")
        u, b = low_rank
        _check_values("low_rank[0]", u, hidden)
        _check_values("low_rank[0]", u, hidden, shape=(*hidden.shape[:-1], max(u.shape[-1], 1)))
        _check_values("low_rank[1]", b, hidden, shape=(rows, u.shape[-1]))
    options = Options(backend, _bytes(memory_budget), skip_masked=bool(skip_masked))
    dtype = _matmul_dtype(hidden, weight)
    return _make((hidden, weight, bias, u, b), scale, softcap, vocab_size, rows, dtype, options)


def dense(
    logits: Tensor,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    overwrite: bool = False,
    backend: str = "auto",
) -> Logits:
    """Options for logits `[..., V]` that already exist. See `linear` for the shared ones.

    With `overwrite=True`, backward writes the gradient over the logits. Autograd is told, so any
    later use of them by the graph raises, and so does a second backward.

    >>> dense(torch.randn(3, 128), vocab_size=100).shape
    torch.Size([3, 100])
    """
    _check_values("logits", logits)
    columns = logits.shape[-1]
    if not columns:
        raise ValueError(f"logits has shape {tuple(logits.shape)}: its last axis needs a class.")
    options = Options(backend, overwrite=bool(overwrite))
    leaves = logits, None, None, None, None
    return _make(leaves, scale, softcap, vocab_size, columns, logits.dtype, options)


def unwrap(logits: Logits | Tensor, name: str = "logits") -> tuple[Source, Options]:
    """The recipe behind a loss's argument, provided that its inputs are as they were."""
    if not isinstance(logits, Logits):
        if not isinstance(logits, Tensor):
            raise TypeError(f"{name} must be a tensor or a Logits, but is {describe(logits)}.")
        _check_values(name, logits)
        logits = dense(logits)
        return logits._source, logits._options
    source = logits._source
    for leaf, then, now in zip(_LEAVES, logits._versions, _versions(source), strict=False):
        if then != now:
            changed = "its tensor" if source.weight is None else leaf
            raise RuntimeError(
                f"{name} is stale: {changed} was changed in place, or freed, after it was made. "
                "Call linear() or dense() again; with a sharded head, use tokenloss.Head."
            )
    return source, logits._options


def _make(
    leaves: tuple,
    scale: float,
    softcap: float | None,
    vocab_size: int | None,
    stored: int,
    dtype: torch.dtype,
    options: Options,
) -> Logits:
    check_choice("backend", options.backend, backends.NAMES)
    scale = check_number("scale", scale)
    softcap = None if softcap is None else check_number("softcap", softcap, above=0)
    if vocab_size is not None:
        if isinstance(vocab_size, bool) or not isinstance(vocab_size, int):
            raise TypeError(f"vocab_size must be an int or None, but is {describe(vocab_size)}.")
        if not 0 < vocab_size <= stored:
            raise ValueError(
                f"vocab_size={vocab_size} must be from 1 to the {stored} stored classes."
            )
    if not torch.is_grad_enabled():
        leaves = tuple(None if leaf is None else leaf.detach() for leaf in leaves)
    return Logits(Source(*leaves, scale, softcap, vocab_size or stored, dtype), options)


def _versions(source: Source) -> list[tuple[int, int] | None]:
    if torch.compiler.is_compiling():
        return []
    return [
        None
        if leaf is None or leaf.is_inference()
        else (leaf._version, leaf.untyped_storage().size())
        for leaf in source[:5]
    ]


def _check_values(
    name: str, tensor: Tensor, beside: Tensor | None = None, shape: tuple | None = None
) -> None:
    check_floating(name, tensor)
    if hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor, whose gradient needs sums across ranks. Under FSDP, use "
            "tokenloss.Head, which sees the gathered weight."
        )
    if not tensor.dim():
        raise ValueError(f"{name} must have at least one axis, but is a scalar.")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but hidden is on {beside.device}. Move one of them."
        )
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, but has {tuple(tensor.shape)}.")


def _matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    device = hidden.device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in (hidden.dtype, weight.dtype):
        return torch.get_autocast_dtype(device)
    if hidden.dtype != weight.dtype:
        raise TypeError(
            f"hidden is {hidden.dtype}, but weight is {weight.dtype}. Cast one of them, or use "
            "torch.autocast."
        )
    return hidden.dtype


def _bytes(budget: int | float | str | None) -> int | None:
    if budget is None:
        return None
    if isinstance(budget, str):
        return _parse_bytes(budget)
    return int(check_number("memory_budget", budget, above=0))


@torch.compiler.assume_constant_result
def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b|bytes)?\s*", text.lower())
    if match is None:
        raise ValueError(f"memory_budget={text!r} is not a size. Write it like '512MiB' or '2GB'.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
