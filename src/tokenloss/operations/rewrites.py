"""Operations that are fused by writing them in terms of others. Each gets the lazy tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss.lazy.logits import Logits
from tokenloss.lazy.rules import rewrite


@rewrite("broadcast_tensors")
def _broadcast_tensors(*tensors: Any) -> tuple:
    shape = torch.broadcast_shapes(*[x.shape for x in tensors])
    return tuple([x.expand(shape) for x in tensors])


@rewrite("dropout")
def _dropout(z: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return None if training and p else z


@rewrite("masked_select", "indexing")
def _whole_tokens(z: Any, mask: Any) -> Any:
    """With a mask of the logits' own shape that is the same for every class."""
    is_mask = type(mask) is Tensor and mask.dtype == torch.bool and mask.dim() == z.ndim > 1
    if not is_mask or mask.shape != z.shape or not is_same_along(mask, -1):
        return None
    return z[mask[..., 0]].reshape(-1)


@rewrite("masked_select", "indexing")
def _as_many_of_each_token(z: Any, mask: Any) -> Any:
    """As in `z[~is_target].view(len(z), -1)`.

    Kept entries move to the front of their row. The others go to its last column, which is cut off.
    """
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == z.shape
    if not (is_mask and _is_class_axis(z, -1) and z.numel()) or torch.compiler.is_compiling():
        return None
    mask = torch.zeros_like(z, dtype=torch.bool) | mask
    least, most = map(int, mask.sum(-1).aminmax())
    if least != most or not least:
        return None
    places = (mask.cumsum(-1) - 1).where(mask, z.shape[-1] - 1)
    return torch.zeros_like(z).scatter(-1, places, z)[..., :most].clone().reshape(-1)


@rewrite("masked_select")
def _broadcast_mask(z: Any, mask: Any) -> Any:
    is_narrow = type(mask) is Tensor and mask.shape[-1:] == (1,) and mask.dim() <= z.ndim
    return _whole_tokens(z, mask.expand(z.shape)) if is_narrow else None


@rewrite("index_fill_")
def _index_fill_(z: Any, dim: int, index: Any, value: Any) -> Any:
    if not _is_token_axis(z, dim):
        return None
    z[(*[slice(None)] * (dim % z.ndim), index)] = value
    return z


@rewrite("index_fill")
def _index_fill(z: Any, dim: int, index: Any, value: Any) -> Any:
    return z.clone().index_fill_(dim, index, value) if _is_token_axis(z, dim) else None


@rewrite("softmax")
def _softmax(z: Any, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
    log_p = _log_softmax(z, dim, dtype)
    return None if log_p is None else log_p.exp()


@rewrite("log_softmax")
def _log_softmax(z: Any, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
    if not _is_token_axis(z, dim):
        return None
    return (z - z.logsumexp(dim, keepdim=True)).to(dtype or z.dtype)


@rewrite("diff")
def _diff(z: Any, n: int = 1, dim: int = -1) -> Any:
    if n != 1 or not _is_token_axis(z, dim):
        return None
    return z.narrow(dim, 1, z.shape[dim] - 1) - z.narrow(dim, 0, z.shape[dim] - 1)


@rewrite("argmax")
def _argmax_of_all(z: Any) -> Any:
    if z.ndim < 2 or _is_token_axis(z, -1):
        return None
    values, ids = z.detach().max(-1)
    token = values.argmax()
    return token * z.shape[-1] + ids.flatten()[token]


@rewrite("quantile")
def _quantile(z: Any, q: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if type(dim) is not int or not isinstance(q, float) or not 0 <= q <= 1:
        return None
    place = q * (z.shape[dim] - 1)
    low, ordered = math.floor(place), z.sort(dim).values
    index = torch.tensor([low, math.ceil(place)], device=z.device)
    below, above = ordered.index_select(dim, index).split(1, dim)
    return (
        below.lerp(above, place - low) if keepdim else below.lerp(above, place - low).squeeze(dim)
    )


@rewrite("allclose")
def _allclose(z: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(torch.isclose(z, other, rtol, atol).all())


@rewrite("cosine_embedding_loss")
def _cosine_embedding_loss(
    first: Any,
    second: Any,
    target: Tensor,
    margin: float = 0,
    reduction: str = "mean",
) -> Any:
    cosines = F.cosine_similarity(first, second, -1)
    losses = (target == 1) * (1 - cosines) + (target == -1) * (cosines - margin).clamp(min=0)
    return _reduced(losses, reduction)


@rewrite("multilabel_soft_margin_loss")
def _multilabel_soft_margin_loss(
    z: Any, target: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    terms = target * F.logsigmoid(z) + (1 - target) * F.logsigmoid(-z)
    return _reduced(-(terms if weight is None else terms * weight).mean(-1), reduction)


@rewrite("multi_margin_loss")
def _multi_margin_loss(
    z: Any,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Any = None,
    reduction: str = "mean",
) -> Any:
    fits = z.ndim == 2 and target.shape == z.shape[:1] and p in (1, 2)
    if not fits or (weight is not None and weight.shape != z.shape[1:]):
        return None
    index = target[:, None]
    losses = ((margin - z.gather(1, index) + z).relu() ** p).scatter(1, index, 0.0).mean(1)
    return _reduced(losses if weight is None else losses * weight[target], reduction)


@rewrite("linalg_vecdot")
def _vecdot(first: Any, second: Any, *, dim: int = -1) -> Any:
    return (first * second).sum(dim)


@rewrite("inner")
def _inner(z: Any, other: Any) -> Any:
    return z @ other.movedim(0, -1) if z.ndim and other.ndim in (1, 2) else None


@rewrite("bmm", "matmul")
def _batched_product(z: Any, other: Any) -> Any:
    """With one matrix that was expanded to a batch, or with one column for each token."""
    if not (isinstance(other, Tensor) and z.ndim == other.ndim > 2 and _is_class_axis(z, -1)):
        return None
    if other.shape[:-1] != (*z.shape[:-2], z.shape[-1]):
        return None
    if other.shape[-1] == 1 and z.dtype == other.dtype:
        return (z * other.mT).sum(-1, keepdim=True)
    is_one = not (any(other.stride()[:-2]) or other.requires_grad) and other.numel() > 0
    return z @ other[(0,) * (z.ndim - 2)] if is_one else None


@rewrite("pairwise_distance")
def _pairwise_distance(
    first: Any, second: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return torch.linalg.vector_norm(first - second + eps, p, -1, keepdim)


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., Any]:
    def both(z: Any, dim: Any = None, *, correction: Any = 1, keepdim: bool = False) -> Any:
        if isinstance(dim, bool):  # `unbiased`
            return None
        return spread(z, dim, correction=correction, keepdim=keepdim), z.mean(dim, keepdim)

    return both


rewrite("var_mean")(_with_mean(torch.var))
rewrite("std_mean")(_with_mean(torch.std))


@rewrite("aminmax")
def _aminmax(z: Any, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return torch.return_types.aminmax((z.amin(dims, keepdim), z.amax(dims, keepdim)))


@rewrite("pad_sequence")
def _pad_sequence(
    rows: Any, batch_first: bool = False, value: float = 0.0, side: str = "right"
) -> Any:
    longest, padded = max([len(x) for x in rows]), []
    for z in rows:
        amounts = (0, longest - len(z)) if side == "right" else (longest - len(z), 0)
        padded.append(F.pad(z, (0, 0) * (z.ndim - 1) + amounts, value=value))
    return torch.stack(padded, 0 if batch_first else 1)


def is_same_along(values: Tensor, dim: int) -> bool:
    """Whether it is constant along `dim`, as after `expand` or `repeat`."""
    if values.stride(dim) == 0 or torch.compiler.is_compiling():
        return values.stride(dim) == 0
    return torch.equal(values, values.narrow(dim, 0, 1).expand_as(values))


def _reduced(losses: Tensor, reduction: str) -> Tensor | None:
    """None for an unknown reduction, which PyTorch will refuse."""
    if reduction == "none":
        return losses
    return getattr(losses, reduction)() if reduction in ("mean", "sum") else None


def _is_token_axis(z: Any, dim: Any) -> bool:
    value = z._value(may_fold=False) if isinstance(z, Logits) and not z._is_last else None
    is_axis = type(dim) is int and -z.ndim <= dim < z.ndim and z.shape[dim] > 0
    return value is not None and is_axis and not value.is_class_axis(dim)


def _is_class_axis(z: Any, dim: int) -> bool:
    is_lazy = isinstance(z, Logits) and not z._is_simply_computed()
    value = z._value(may_fold=False) if is_lazy else None
    return value is not None and value.is_class_axis(dim) and value.home.source.shard is None
