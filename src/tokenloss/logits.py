"""What to compute: a description of logits that computes nothing until a loss asks."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tokenloss import backends, shards
from tokenloss.backends.protocol import LogitsSource
from tokenloss.checks import (
    check_bool,
    check_choice,
    check_floating,
    check_has_classes,
    check_int,
    check_number,
    check_untransformed,
    describe,
    is_distributed,
)
from tokenloss.engine.spec import Options
from tokenloss.lazy import reading
from tokenloss.lazy.folding import folded
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.nodes import Formula
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.program import Described
from tokenloss.lazy.root import Root, existing
from tokenloss.lazy.stored import note_call
from tokenloss.lazy.tensor import of_root
from tokenloss.torch_compat import never_compiled_alone


def linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    group: Any = None,
    shard_sizes: Sequence[int] | None = None,
    memory_budget: int | str | None = None,
    skip_masked: bool = True,
    grad_samples: int | None = None,
    backend: str = "auto",
    accumulate: bool = False,
    precision: Literal["exact", "int8"] = "exact",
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
        group: a process group over which the vocabulary is split, in rank order. `weight`, `bias`
            and `b` are this rank's rows, or DTensors; targets, ids and `vocab_size` are global.
            `hidden` and `u` are the same on every rank, and get their whole gradient.
        shard_sizes: each rank's rows, which may differ. Without it, and without a DTensor, the
            ranks exchange them at each call.
        memory_budget: bytes, or text such as `"2GiB"`. Caps what a loss allocates beyond its
            results and the returned gradients. None is fast first, and bounded as tokens grow.
        skip_masked: masked tokens cost no matmul, and backward skips tokens whose gradient is 0.
            The host waits for the device to count them, so a very small call skips nothing.
        grad_samples: estimate the gradient, without bias, from at most this many classes of each
            token besides its target (on each rank of a `group`). The loss stays exact.
        backend: `"auto"`, `"triton"` or `"torch"`.
        accumulate: backward adds the weight's gradient straight into `weight.grad`, and allocates
            no second one. Use it for gradient accumulation, or for several losses on one head.
        precision: with `"int8"`, the forward matmul runs in int8. The target's logit and each
            token's largest logits are still exact. A loss with a teacher or `ids` ignores it.

    >>> linear(torch.randn(2, 5, 16), torch.randn(100, 16))[:, :-1].shape
    torch.Size([2, 4, 100])
    """
    head = hidden, weight, bias, scale, softcap, vocab_size, low_rank, group, shard_sizes
    options = memory_budget, skip_masked, grad_samples, backend, accumulate, precision
    if not torch.compiler.is_compiling():
        note_call()
    return of_root(Root(*describe_head(*head, *options), Observer()))


def describe_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    group: Any = None,
    shard_sizes: Sequence[int] | None = None,
    memory_budget: int | str | None = None,
    skip_masked: bool = True,
    grad_samples: int | None = None,
    backend: str = "auto",
    accumulate: bool = False,
    precision: str = "exact",
) -> Described:
    """Checks the arguments of `linear`. The result refers to the caller's own tensors."""
    check_bool("accumulate", accumulate)
    check_bool("skip_masked", skip_masked)
    check_choice("precision", precision, ("exact", "int8"))
    if isinstance(hidden, Logits):
        hidden = _real(hidden, "linear")
    if group is not None and shard_sizes is None and is_distributed(weight):
        shard_sizes = shards.chunk_sizes(weight.shape[0], group)
    weight = shards.local_part("weight", weight, group, 0, accumulate)
    bias = shards.local_part("bias", bias, group, 0)
    hidden = shards.local_part("hidden", hidden, group, None)
    _check_values("hidden", hidden)
    _check_values("weight", weight, hidden)
    if weight.dim() > 2:
        raise ValueError(f"weight must be a [V, H] matrix, but has shape {tuple(weight.shape)}.")
    if weight.dim() != 2 or not weight.shape[1] or (not weight.shape[0] and group is None):
        raise ValueError(
            f"weight must be a whole [V, H] matrix, but has shape {tuple(weight.shape)}. If the "
            "head is sharded or offloaded, use tokenloss.Head, which runs inside its hooks."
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
        if not isinstance(low_rank, (tuple, list)) or len(low_rank) != 2:
            raise TypeError(f"low_rank must be a pair (u, b), but is {describe(low_rank)}.")
        u = shards.local_part("low_rank[0]", low_rank[0], group, None)
        b = shards.local_part("low_rank[1]", low_rank[1], group, 0)
        _check_values("low_rank[0]", u, hidden)
        _check_values("low_rank[0]", u, hidden, shape=(*hidden.shape[:-1], max(u.shape[-1], 1)))
        _check_values("low_rank[1]", b, hidden, shape=(rows, u.shape[-1]))
    if grad_samples is not None:
        grad_samples = check_int("grad_samples", grad_samples)
        if grad_samples < 1:
            raise ValueError(f"grad_samples must be at least 1, or None, but is {grad_samples}.")
    options = Options(
        backend,
        _bytes(memory_budget),
        skip_masked,
        grad_samples=grad_samples,
        accumulate=accumulate,
        precision=precision,
    )
    dtype = _matmul_dtype(hidden, weight)
    shard = shards.locate(rows, group, shard_sizes, hidden.device)
    source = LogitsSource(hidden, weight, bias, u, b, scale, softcap, rows, dtype, shard=shard)
    return _make(source, vocab_size, options)


def dense(
    logits: Logits | Tensor,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    group: Any = None,
    shard_sizes: Sequence[int] | None = None,
    overwrite: bool = False,
    backend: str = "auto",
) -> Logits:
    """Options for logits `[..., V]` that already exist. See `linear` for the shared ones.

    With `overwrite=True`, backward writes the gradient over the logits. Autograd is told, so any
    later use of them by the graph raises, and so does a second backward.

    >>> dense(torch.randn(3, 128), vocab_size=100).shape
    torch.Size([3, 100])
    """
    check_bool("overwrite", overwrite)
    if isinstance(logits, Logits) and group is None and check_number("scale", scale) > 0:
        return _transformed(logits, scale, softcap, vocab_size)
    options = vocab_size, group, shard_sizes, overwrite, backend
    return of_root(Root(*describe_existing(logits, scale, softcap, *options), Observer()))


def describe_existing(
    logits: Logits | Tensor,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    group: Any = None,
    shard_sizes: Sequence[int] | None = None,
    overwrite: bool = False,
    backend: str = "auto",
) -> Described:
    """What `dense` stands for. A loss that takes it at once needs no fingerprint."""
    if isinstance(logits, Logits):
        logits = _real(logits, "dense")
    if is_distributed(logits) and group is not None and shard_sizes is None:
        shard_sizes = shards.chunk_sizes(logits.shape[-1], group)
    logits = shards.local_part("logits", logits, group, -1)
    _check_values("logits", logits)
    if group is None:
        check_has_classes("logits", logits)
    if overwrite and _overlaps_itself(logits):
        raise ValueError(
            f"overwrite=True needs memory for each entry, but logits has strides {logits.stride()} "
            f"for shape {tuple(logits.shape)}. Leave overwrite out."
        )
    options = Options(backend, overwrite=overwrite)
    shard = shards.locate(logits.shape[-1], group, shard_sizes, logits.device)
    source = existing(logits)._replace(scale=scale, softcap=softcap, shard=shard)
    return _make(source, vocab_size, options)


def unwrap(logits: Logits | Tensor, name: str = "logits") -> tuple[LogitsSource, Options]:
    """The operands behind a loss's argument."""
    if isinstance(logits, Described):
        return logits
    if isinstance(logits, Logits):
        return _unwrap_lazy(logits, name)
    if not isinstance(logits, Tensor):
        raise TypeError(f"{name} must be a tensor or a Logits, but is {describe(logits)}.")
    if is_distributed(logits):
        raise TypeError(f"{name} is a DTensor. Pass dense({name}, group=...), naming its ranks.")
    _check_values(name, logits)
    return existing(logits if torch.is_grad_enabled() else logits.detach()), Options()


def wrap(source: LogitsSource, options: Options) -> Any:
    """The reverse of `unwrap`, for a loss to take at once."""
    return Described(source, options)


@never_compiled_alone
def _unwrap_lazy(logits: Logits, name: str) -> tuple[LogitsSource, Options]:
    logits._prepare()
    value = logits._value()
    value = None if value is None else folded(value, for_own_pass=True)
    node: Formula | None = None if value is None else value.node
    if node is not None and node.kind == "probs" and name != "probs":
        raise ValueError(
            f"{name} is the result of a softmax, but must be logits. Leave out the softmax, which "
            "the loss applies itself."
        )
    if value is not None and node is not None and (node.kind, value.axis) == ("logits", -1):
        return reading.described(value)
    return unwrap(logits._real("a tokenloss function after other operations"), name)


@never_compiled_alone
def _real(logits: Logits, use: str) -> Tensor:
    logits._prepare()
    return logits._real(use)


def _transformed(
    logits: Logits, scale: float, softcap: float | None, vocab_size: int | None
) -> Logits:
    """What `dense` gives for logits that are lazy already."""
    logits = logits[..., : _checked_vocab_size(vocab_size, logits.shape[-1])] * scale
    if softcap is not None:
        softcap = check_number("softcap", softcap, above=0)
        logits = (logits / softcap).tanh() * softcap
    return logits if isinstance(logits, Logits) else dense(logits)


def _checked_vocab_size(vocab_size: int | None, stored: int) -> int:
    vocab_size = stored if vocab_size is None else check_int("vocab_size", vocab_size)
    if not 0 < vocab_size <= stored:
        raise ValueError(f"vocab_size={vocab_size} must be from 1 to the {stored} stored classes.")
    return vocab_size


def _make(source: LogitsSource, vocab_size: int | None, options: Options) -> Described:
    """Check the options that `linear` and `dense` share, and take off the padding."""
    check_choice("backend", options.backend, backends.NAMES)
    scale = check_number("scale", source.scale)
    softcap = None if source.softcap is None else check_number("softcap", source.softcap, above=0)
    source = source._replace(scale=scale, softcap=softcap)
    if vocab_size is not None:
        vocab_size = _checked_vocab_size(vocab_size, source.vocab)
        classes = max(min(source.classes, vocab_size - source.vocab_start), 0)
        shard = None if source.shard is None else source.shard._replace(vocab=vocab_size)
        source = source._replace(classes=classes, shard=shard)
    return Described(source, options)


def _check_values(
    name: str, tensor: Tensor, beside: Tensor | None = None, shape: tuple | None = None
) -> None:
    check_floating(name, tensor)
    check_untransformed(name, tensor)
    if not tensor.dim():
        raise ValueError(f"{name} must have at least one axis, but is a scalar.")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but hidden is on {beside.device}. Move one of them."
        )
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, but has {tuple(tensor.shape)}.")


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous() or torch.compiler.is_compiling():  # which overwrites nothing
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    device = hidden.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    if autocast and torch.float64 not in (hidden.dtype, weight.dtype):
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
