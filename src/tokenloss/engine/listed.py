"""The logits of a few listed classes for each token, as a step in autograd's graph.

One step serves a head and existing logits, whole or split over ranks. It gives the raw logits. The
scale and the softcap follow in plain PyTorch, since there are only `[tokens, K]` numbers by then.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends import choose_backend, support
from tokenloss.backends.protocol import (
    Backend,
    LogitsSource,
    SupportTable,
    TokenInputs,
    filled,
    precise,
)
from tokenloss.engine import needs_input_grad
from tokenloss.engine.device import on_device
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.gather import gather_bytes, gather_gradients, gathered_logits
from tokenloss.engine.operator import Outcome, adapter
from tokenloss.engine.plan import backend_for
from tokenloss.engine.spec import Gradients, Held, LossSpec, NeedsGrad, Options, Shapes
from tokenloss.torch_compat import uncompiled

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
    raw = source._replace(scale=1.0, softcap=None)
    spec = LossSpec(raw, options, TokenInputs(ids=ids), ("logits",))
    logits = adapter()(Listed(spec, needs_input_grad(spec)))["logits"]
    if source.scale != 1:
        logits = logits * source.scale
    if source.softcap is not None:
        logits = torch.tanh(logits / source.softcap) * source.softcap
    return logits


class Listed(NamedTuple):
    """See `operator.Verb`."""

    spec: LossSpec
    needs_grad: NeedsGrad

    @property
    def results(self) -> tuple[str, ...]:
        return ("logits",)

    @property
    def differentiable(self) -> tuple[str, ...]:
        return self.results

    def forward(self, in_operator: bool) -> Outcome:
        (source, ids), backend = self._operands(), backend_for(self.spec)
        if source.weight is not None:
            self._check_budget(backend)
            logits = gathered_logits(source, None, ids, self.spec.options.memory_budget, backend)
        elif source.classes:
            logits = source.inputs.gather(-1, _index(source, ids)).reshape(ids.shape)
            logits = _here(logits.to(precise(source.dtype)), source, ids)
        else:
            logits = ids.new_zeros(ids.shape, dtype=precise(source.dtype))
        # One rank holds each class, and the others add 0.
        logits = logits if source.shard is None else parallel.sum_(logits, source.shard)
        return Outcome({"logits": logits.contiguous()}, {}, self, Listed.backward)

    def shapes(self) -> tuple[Shapes, Shapes]:
        shape = filled(self.spec.token_inputs.ids).shape
        return {"logits": (shape, precise(self.spec.student.dtype))}, {}

    def backward(self, held: Held, upstream: Held, into: Tensor | None = None) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True is not supported with support. For second derivatives, gather "
                "the support from logits.materialize() and take its log_softmax."
            )
        (source, ids), grads = self._operands(), upstream["logits"]
        if source.weight is not None:
            backend, budget = backend_for(self.spec), self.spec.options.memory_budget
            return gather_gradients(source, self.needs_grad, ids, grads, backend, budget, into)
        total = source.inputs.new_zeros(source.inputs.shape)
        if source.classes:
            # Only padding repeats an index. It adds 0, so the order of the sum does not matter.
            index, amounts = _index(source, ids), _here(grads, source, ids).to(total.dtype)
            total.scatter_add_(-1, index, amounts.reshape(index.shape))
        return total, None, None, None, None

    def _operands(self) -> tuple[LogitsSource, Tensor]:
        """The source, and the ids counted from this rank's first row."""
        source = verified(self.spec.student, self.spec.options)
        ids = filled(self.spec.token_inputs.ids)
        return source, ids if source.shard is None else ids - source.vocab_start

    def _check_budget(self, backend: Backend) -> None:
        if (budget := self.spec.options.memory_budget) is None:
            return
        tokens, count = shape = filled(self.spec.token_inputs.ids).shape
        numbers = tokens * (count * _NUMBERS_PER_ENTRY + _NUMBERS_PER_TOKEN)
        held = numbers * precise(self.spec.student.dtype).itemsize
        held += gather_bytes(self.spec.student, self.needs_grad, shape, backend)
        least = math.ceil(held * 4 / 3)  # The products themselves may take a quarter.
        if budget < least:
            raise ValueError(
                f"memory_budget={budget} bytes is too small for a support of {count} classes, with "
                f"the target, for each of {tokens} tokens. Give at least {least} bytes; "
                f"'{math.ceil(least / 2**20)}MiB' will do. Or pass fewer tokens at a time."
            )


def _here(values: Tensor, source: LogitsSource, ids: Tensor) -> Tensor:
    """`values`, with 0 for the ids that are not this rank's classes."""
    return values.where((ids >= 0) & (ids < source.classes), 0)


def _index(source: LogitsSource, ids: Tensor) -> Tensor:
    """An index into existing logits, whose token axes may be impossible to flatten."""
    return ids.clamp(0, source.classes - 1).long().reshape(*source.inputs.shape[:-1], ids.shape[1])
