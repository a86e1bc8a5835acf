"""The logits of a few listed classes for each token, as a step in autograd's graph.

One step serves a head and existing logits, whole or split over ranks. It gives the raw logits. The
scale and the softcap follow in plain PyTorch, since there are only `[tokens, K]` numbers by then.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from tokenloss import parallel
from tokenloss.backends import choose_backend, support
from tokenloss.backends.protocol import Backend, LogitsSource, SupportTable, TokenInputs, precise
from tokenloss.engine.accumulation import grad_to_add_into, leaf_node, needs_eager_mode
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.gather import gather_bytes, gather_gradients, gathered_logits
from tokenloss.engine.packing import pack, put_back, set_aside, unpack
from tokenloss.engine.passes import on_device
from tokenloss.engine.saved import Gradients, shaped_like
from tokenloss.engine.spec import NeedsGrad, Options
from tokenloss.torch_compat import call_eagerly, never_compiled_alone, uncompiled

# A loss over a support holds up to this many numbers for each listed class, and for each token: the
# ids and their order, the logits at each step, and the temporaries of their softmax.
_NUMBERS_PER_ENTRY, _NUMBERS_PER_TOKEN = 24, 48


def support_table(
    source: LogitsSource, options: Options, token_inputs: TokenInputs, ids: Tensor
) -> SupportTable:
    """See `Backend.support_table`. Compiled code traces the PyTorch version."""
    if torch.compiler.is_compiling():
        return support.support_table(ids, token_inputs, source.vocab)
    backend = choose_backend(options.backend, ids.device, (source.dtype,))
    with on_device(ids):
        return uncompiled(backend.support_table)(ids, token_inputs, source.vocab)


def listed_logits(source: LogitsSource, options: Options, ids: Tensor) -> Tensor:
    """The logits of `ids`, which are `[tokens, K]` and distinct in each row, on every rank.

    The result is float32 or float64, and has the scale and the softcap. An id that is no class
    gives 0 and is not read.
    """
    leaves = source.leaves
    needs_grad = tuple(
        torch.is_grad_enabled() and x is not None and x.requires_grad for x in leaves
    )
    call = _Call(source._replace(scale=1.0, softcap=None), options, needs_grad, ids)
    if not torch.compiler.is_compiling():
        logits = uncompiled(_eager)(call)
    elif needs_eager_mode(options, needs_grad):
        logits = call_eagerly(_eager, call)
    else:
        wanted = [x for x, needed in zip(leaves, needs_grad, strict=True) if needed]
        logits = _forward(wanted, *pack(call))
    if source.scale != 1:
        logits = logits * source.scale
    if source.softcap is not None:
        logits = torch.tanh(logits / source.softcap) * source.softcap
    return logits


class _Call(NamedTuple):
    source: LogitsSource
    options: Options
    needs_grad: NeedsGrad
    ids: Tensor

    def forward(self) -> Tensor:
        source, ids, backend = verified(self.source), self._local_ids(), self._backend()
        if source.weight is not None:
            self._check_budget(backend)
            logits = gathered_logits(source, None, ids, self.options.memory_budget, backend)
        elif source.classes:
            logits = source.inputs.gather(-1, self._index(ids)).reshape(ids.shape)
            logits = logits.to(precise(source.dtype)).where(self._is_here(ids), 0)
        else:
            logits = ids.new_zeros(ids.shape, dtype=precise(source.dtype))
        # One rank holds each class, and the others add 0.
        return logits if source.shard is None else parallel.sum_(logits, source.shard)

    def backward(self, grads: Tensor, into: Tensor | None = None) -> Gradients:
        source, ids, budget = verified(self.source), self._local_ids(), self.options.memory_budget
        if source.weight is not None:
            with on_device(ids):
                found = gather_gradients(
                    source, self.needs_grad, ids, grads, self._backend(), budget, into
                )
            return shaped_like(source, found)
        total = source.inputs.new_zeros(source.inputs.shape)
        if source.classes:
            # Only padding repeats an index. It adds 0, so the order of the sum does not matter.
            index, amounts = self._index(ids), grads.where(self._is_here(ids), 0).to(total.dtype)
            total.scatter_add_(-1, index, amounts.reshape(index.shape))
        return total, None, None, None, None

    def _backend(self) -> Backend:
        return choose_backend(self.options.backend, self.ids.device, (self.source.dtype,))

    def _local_ids(self) -> Tensor:
        """Counted from this rank's first row."""
        return self.ids if self.source.shard is None else self.ids - self.source.vocab_start

    def _is_here(self, ids: Tensor) -> Tensor:
        return (ids >= 0) & (ids < self.source.classes)

    def _index(self, ids: Tensor) -> Tensor:
        """An index into existing logits, whose token axes may be impossible to flatten."""
        index = ids.clamp(0, self.source.classes - 1).long()
        return index.reshape(*self.source.inputs.shape[:-1], ids.shape[1])

    def _check_budget(self, backend: Backend) -> None:
        if (budget := self.options.memory_budget) is None:
            return
        tokens, count = shape = self.ids.shape
        numbers = tokens * (count * _NUMBERS_PER_ENTRY + _NUMBERS_PER_TOKEN)
        held = numbers * precise(self.source.dtype).itemsize
        held += gather_bytes(self.source, self.needs_grad, shape, backend)
        least = math.ceil(held * 4 / 3)  # The products themselves may take a quarter.
        if budget < least:
            raise ValueError(
                f"memory_budget={budget} bytes is too small for a support of {count} classes, with "
                f"the target, for each of {tokens} tokens. Give at least {least} bytes; "
                f"'{math.ceil(least / 2**20)}MiB' will do. Or pass fewer tokens at a time."
            )


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True is not supported with support. For second derivatives, gather the "
            "support from logits.materialize() and take its log_softmax."
        )


def _eager(call: _Call) -> Tensor:
    """An operator would cost more on the host, and would load the compiler."""
    node = leaf_node(call.source, call.options, call.needs_grad)
    return _Listed.apply((call, node), *call.source.leaves)


class _Listed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[_Call, Node | None], *_: Tensor | None) -> Tensor:
        call, ctx.leaf_node = state
        if any(call.needs_grad):  # Autograd holds the tensors, for its hooks and its checks.
            tensors: list[Tensor | None] = []
            ctx.layout = set_aside(call, tensors)
            ctx.save_for_backward(*tensors)
        return call.forward()

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, grads: Tensor) -> tuple:
        _refuse_second_order()
        call = put_back(ctx.layout, iter(ctx.saved_tensors))
        return None, *call.backward(grads, grad_to_add_into(ctx.leaf_node))


@torch.library.custom_op("tokenloss::listed_forward", mutates_args=())
def _forward(
    leaves: list[Tensor], layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> Tensor:
    """`leaves` are the inputs that get gradients. The packed call holds them too, detached."""
    return unpack(layout, tensors, ints, floats).forward().contiguous()


@_forward.register_fake
def _(leaves: list[Tensor], *packed: Any) -> Tensor:
    call = unpack(*packed)
    return call.ids.new_empty(call.ids.shape, dtype=precise(call.source.dtype))


@torch.library.custom_op("tokenloss::listed_backward", mutates_args=())
def _backward(
    grads: Tensor, layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> list[Tensor]:
    return [x for x in unpack(layout, tensors, ints, floats).backward(grads) if x is not None]


@_backward.register_fake
def _(grads: Tensor, *packed: Any) -> list[Tensor]:
    call = unpack(*packed)
    pairs = zip(call.source.leaves, call.needs_grad, strict=True)
    return [x.new_empty(x.shape) for x, needed in pairs if needed]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, layout, tensors, ints, floats = inputs
    ctx.packed = layout, ints, floats
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grads: Tensor) -> tuple:
    _refuse_second_order()
    (layout, ints, floats), tensors = ctx.packed, list(ctx.saved_tensors)
    gradients = _backward(grads, layout, tensors, ints, floats)
    return gradients, None, [None] * len(tensors), None if ints else [], None if floats else []


_forward.register_autograd(_differentiate, setup_context=_save)
