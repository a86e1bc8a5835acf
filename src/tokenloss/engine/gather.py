"""Single logits of a head. Each is one dot product, so they need no matmul."""

import torch
from torch import Tensor

from tokenloss.backends import choose_backend
from tokenloss.backends.dots import pair_bytes
from tokenloss.backends.protocol import Backend, LogitsSource, filled, precise
from tokenloss.engine.device import on_device
from tokenloss.engine.sparse_grad import SparseGradient, flat
from tokenloss.engine.spec import Gradients, NeedsGrad

# What the PyTorch backend's products may take at a time. On a CPU they should stay in the cache.
_ROOM, _CPU_ROOM = 2**26, 2**22


def gathered_logits(
    head: LogitsSource,
    tokens: Tensor | None,
    ids: Tensor,
    budget: int | None,
    backend: Backend | None = None,
) -> Tensor:
    """The logits of the classes `ids` at the flat positions `tokens`, with scale and softcap.

    `tokens` broadcasts to the shape of `ids`, which is the result's. None stands for all tokens,
    with a row of `ids` each. An id that is not one of this rank's rows gives 0.
    """
    shape = ids.shape
    if not ids.numel() or not head.classes:
        return ids.new_zeros(shape, dtype=precise(head.dtype))
    if tokens is not None:
        if not tokens.dim() or tokens.shape[-1] != 1:
            tokens, ids = tokens[..., None], ids[..., None]
        tokens, ids = tokens.expand(*ids.shape[:-1], 1).flatten(), ids.reshape(-1, ids.shape[-1])
    backend = backend or choose_backend("auto", ids.device, (head.dtype,))
    room = _CPU_ROOM if ids.is_cpu else _ROOM
    room = room if budget is None else min(room, budget // 4)

    def dots(inputs: Tensor, weight: Tensor) -> Tensor:
        weight = weight[: head.classes] if head.classes < weight.shape[0] else weight
        return backend.dots(flat(inputs), weight, tokens, ids, head.dtype, room)

    with on_device(ids):
        logits = dots(head.inputs, filled(head.weight))
        if head.u is not None:
            logits += dots(head.u, filled(head.b))
    if head.bias is not None:
        inside = ids.clamp(0, head.classes - 1)
        logits += head.bias[inside].where(inside == ids, 0)
    if head.scale != 1:
        logits *= head.scale
    if head.softcap is not None:
        logits.div_(head.softcap).tanh_().mul_(head.softcap)
    return logits if logits.shape == shape else logits.view(shape)


def gather_gradients(
    head: LogitsSource,
    needs_grad: NeedsGrad,
    ids: Tensor,
    grads: Tensor,
    backend: Backend,
    budget: int | None,
    into: Tensor | None = None,
) -> Gradients:
    """The gradients of the head's leaves, given those of `gathered_logits`.

    `ids` and `grads` are `[tokens, K]`. A row's ids are distinct, and one that is not a row of the
    weight is padding. With a split vocabulary the ids count from this rank's first row, and every
    rank must make this call.

    Given `into`, the weight's gradient is added to it, and is None in the result.
    """
    if head.scale != 1:
        grads = grads * head.scale
    if head.softcap is not None:
        slopes = 1 - (gathered_logits(head, None, ids, budget, backend) / head.softcap).square()
        grads = grads * slopes.where(grads != 0, 0)  # A token that was not read may hold NaN.
    tokens = ids.shape[0]
    with on_device(ids):
        products = backend.listed_products(ids, grads, head) if tokens and head.classes else None
        return SparseGradient(head, tokens, products, backend).of_leaves(head, needs_grad, into)


def gather_bytes(
    head: LogitsSource, needs_grad: NeedsGrad, shape: torch.Size, backend: Backend
) -> int:
    """What single logits and their gradients may allocate for such ids, besides the results.

    The figure leaves out the quarter of the budget that `gathered_logits` may take.
    """
    tokens, count = shape
    width = max(head.inputs.shape[-1], head.rank)
    # The hidden states may be copied to flatten them, to blank the masked ones and to cast them.
    copies = (3 if any(needs_grad) else 1) * tokens * width * head.inputs.element_size()
    sparse = backend.sparse_bytes(head, tokens, count - 1) if any(needs_grad) else 0
    return copies + sparse + pair_bytes(width, head.dtype)
