"""Short calls: the commonest losses, at sizes where the host's time outweighs the GPU's.

The general path serves every option, which costs the host about two milliseconds. A short call has
one block of logits and a fixed list of launches. Forward keeps the block for backward. If forward
skipped the masked tokens, the gradient matmuls wait for the count of live ones. With a frozen head,
forward runs the gradient matmul too, and keeps only its result.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from tokenloss.backends.protocol import Block, LogitsSource, Sparse, Stats, TokenInputs, filled
from tokenloss.backends.short import ClippedPolicy, Kept, Labels, ShortBackend
from tokenloss.engine.accumulation import grad_to_add_into, leaf_node
from tokenloss.engine.blocks import TokenRows, block_of, rows_of
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.live import LiveTokens, may_skip_masked
from tokenloss.engine.passes import log, on_device
from tokenloss.engine.plain import refuse_second_order
from tokenloss.engine.sampled import draw_uniform
from tokenloss.engine.saved import empty_samples, shaped_like
from tokenloss.engine.sparse_grad import SparseGradient
from tokenloss.engine.spec import LossSpec, Options
from tokenloss.torch_compat import backward_retains_graph, never_compiled_alone


def loss(
    backend: ShortBackend,
    source: LogitsSource,
    options: Options,
    labels: Labels,
    policy: ClippedPolicy | None,
) -> tuple[Tensor, ...]:
    """The cross-entropy alone or, given a `policy`, the fields of a `PolicyOutput`."""
    inputs, weight = source.inputs, source.weight
    fingerprint, source = source.fingerprint, verified(source)
    log(source, backend, lambda: "short call")
    tracks = torch.is_grad_enabled()
    if weight is None:
        if tracks and inputs.requires_grad:
            return (_DenseLoss.apply((backend, source, labels), inputs),)
        with on_device(inputs):
            return (_measure(backend, source, *backend.short.weigh(labels), None),)
    uniform = draw_uniform(source, options)
    needs_grad = tracks and inputs.requires_grad, tracks and weight.requires_grad
    with on_device(inputs):
        head = source._replace(
            inputs=inputs.contiguous(), weight=_usable(filled(source.weight), source.classes)
        )
        live = _put_live_first(backend, source, options, labels)
        order, count = (None, None) if live is None else (live.indices, live.row_limit)
        results, kept = backend.short.forward(head, labels, policy, order, count, any(needs_grad))
    if not any(needs_grad):
        return results
    node = leaf_node(source, options, needs_grad)
    source = source._replace(fingerprint=fingerprint)
    call = _Call(backend, _without_tensors(source), labels.temperature is not None, live, node)
    value, *others = results
    if uniform is not None:
        return _SampledLoss.apply((value, call, kept, uniform, options), inputs, weight), *others
    if needs_grad[1]:
        return _HeadLoss.apply((value, call, kept, head.weight), inputs, weight), *others
    gradient = value.new_empty(inputs.shape)
    call.fill_gradients(filled(head.weight), kept, value.new_ones(()), gradient, None, adds=False)
    return _FrozenHeadLoss.apply((value, gradient), inputs), *others


def _usable(weight: Tensor, classes: int) -> Tensor:
    """The weight without its padding, as the kernels read it."""
    if classes < weight.shape[0]:
        weight = weight.detach()[:classes]
    if weight.dtype == torch.bfloat16 and weight.is_contiguous() and weight.data_ptr() % 16 == 0:
        return weight
    return weight.new_empty(weight.shape, dtype=torch.bfloat16).copy_(weight.detach())


def _without_tensors(source: LogitsSource) -> LogitsSource:
    """A copy to keep until backward. Autograd saves the tensors, so its hooks can offload them."""
    return source._replace(inputs=cast(Tensor, None), weight=None)


def _put_live_first(
    backend: ShortBackend, source: LogitsSource, options: Options, labels: Labels
) -> LiveTokens | None:
    """Starts to count the live tokens. Returns None if the masked ones will be computed too."""
    work = source.inputs.numel() * source.classes
    if not options.skip_masked or work < backend.short.work_worth_skipping:
        return None
    is_live = labels.target != labels.ignore_index
    is_live = is_live if labels.mask is None else is_live & labels.mask
    spec = LossSpec(source, options, TokenInputs(is_live), ())
    if not may_skip_masked(spec):
        return None
    live = LiveTokens(spec)
    live.select(backend, None, skip=True)
    live.put_off_wait()
    return live


class _Call(NamedTuple):
    """What backward needs, besides the tensors that autograd saves."""

    backend: ShortBackend
    source: LogitsSource  # without its tensors
    has_temperature: bool
    live: LiveTokens | None
    leaf_node: Node | None

    def without_fingerprint(self) -> "_Call":
        """A loss that is kept after backward must not make the optimiser copy the weight."""
        return self._replace(source=self.source._replace(fingerprint=None))

    def fill_gradients(
        self,
        weight: Tensor,
        kept: Kept,
        upstream: Tensor,
        d_inputs: Tensor | None,
        d_weight: Tensor | None,
        adds: bool,
    ) -> None:
        """With `adds`, it adds to `d_weight`. Unlike `weight`, `d_weight` includes the padding."""
        live, classes = self.live, weight.shape[0]
        if live is not None and live.is_pending:
            live.wait()
        count = None if live is None else live.count
        if d_weight is not None and not adds and (count == 0 or classes < d_weight.shape[0]):
            d_weight[0 if count == 0 else classes :] = 0
        if count == 0:
            if d_inputs is not None:
                d_inputs.zero_()
            return
        head = self.source._replace(inputs=kept.inputs, weight=_usable(weight, classes))
        d_weight = None if d_weight is None else rows_of(d_weight, slice(0, classes))
        with on_device(upstream):
            self.backend.short.backward(
                head, kept, self.has_temperature, count, upstream, d_inputs, d_weight, adds
            )


class _HeadLoss(torch.autograd.Function):
    """Attaches a finished loss to the head's operands."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Tensor, _Call, Kept, Tensor], *leaves: Tensor) -> Tensor:
        value, ctx.call, kept, usable_weight = state
        ctx.save_for_backward(usable_weight, *kept)
        ctx.leaves = [(x.shape, x.dtype) for x in leaves]
        return value

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        refuse_second_order()
        (weight, *kept), into = ctx.saved_tensors, grad_to_add_into(ctx.call.leaf_node)
        if (weight.shape, weight.dtype) == ctx.leaves[1]:  # Otherwise forward has copied it.
            weight = filled(verified(ctx.call.source._replace(weight=weight)).weight)
        ctx.call = ctx.call if backward_retains_graph() else ctx.call.without_fingerprint()
        needed = ctx.needs_input_grad[1], into is None
        d_inputs, d_weight = [
            weight.new_empty(shape, dtype=dtype) if is_needed else None
            for (shape, dtype), is_needed in zip(ctx.leaves, needed, strict=True)
        ]
        total = d_weight if into is None else into
        ctx.call.fill_gradients(weight, Kept(*kept), upstream, d_inputs, total, into is not None)
        return None, d_inputs, d_weight


class _FrozenHeadLoss(torch.autograd.Function):
    """The hidden states' gradient is far smaller than the block, so forward has made it already."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Tensor, Tensor], inputs: Tensor) -> Tensor:
        value, gradient = state
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        refuse_second_order()
        return None, ctx.saved_tensors[0] * upstream


class _SampledLoss(torch.autograd.Function):
    """With `grad_samples`, forward keeps a sample of the block and frees the block."""

    @staticmethod
    def forward(
        ctx: Any, state: tuple[Tensor, _Call, Kept, Tensor, Options], *leaves: Tensor
    ) -> Tensor:
        value, ctx.call, kept, uniform, options = state
        backend = ctx.call.backend
        source = ctx.call.source._replace(inputs=leaves[0], weight=leaves[1])
        samples = empty_samples(LossSpec(source, options, TokenInputs(), ()), uniform.shape[0])
        block = block_of(source, "exponentials", kept.exponentials, slice(0, source.classes))
        token_inputs, _, _ = backend.short.unpack(source, kept.table, ctx.call.has_temperature)
        with on_device(value):
            backend.sparsify(block, token_inputs._replace(uniform=uniform), samples)
        ctx.save_for_backward(*leaves, kept.inputs, kept.table, *samples)
        return value

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        refuse_second_order()
        (inputs, weight, staged, table, *samples), call = ctx.saved_tensors, ctx.call
        source = verified(call.source._replace(inputs=inputs, weight=weight))
        weight, tokens = filled(source.weight), samples[0].shape[0]
        ctx.call = call if backward_retains_graph() else call.without_fingerprint()
        staged = rows_of(staged, slice(0, tokens))
        head = source._replace(inputs=staged, weight=_usable(weight, source.classes))
        token_inputs, stats, dlogprob = call.backend.short.unpack(head, table, call.has_temperature)
        needs_grad = *ctx.needs_input_grad[1:], False, False, False
        with on_device(upstream):
            known = head, token_inputs, stats, Stats(dlogprob * upstream)
            products = call.backend.sampled_products(Sparse(*samples), "exponentials", *known)
            into = grad_to_add_into(call.leaf_node)
            found = SparseGradient(head, tokens, products).of_leaves(source, needs_grad, into)
        return None, *shaped_like(source, found)[:2]


class _DenseLoss(torch.autograd.Function):
    """The cross-entropy of existing logits. Forward makes the gradient in the same read."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[ShortBackend, LogitsSource, Labels], logits: Tensor
    ) -> Tensor:
        ctx.backend, source, labels = call
        ctx.source, ctx.is_spent = _without_tensors(source), False
        with on_device(logits):
            token_inputs, stat_grads = ctx.backend.short.weigh(labels)
            gradient = torch.empty_like(logits)
            loss = _measure(ctx.backend, source, token_inputs, stat_grads, gradient)
        ctx.save_for_backward(logits, gradient, *token_inputs[:2], stat_grads.logprob)
        return loss

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        refuse_second_order()
        logits, gradient, live, target, dlogprob = ctx.saved_tensors
        with on_device(logits):
            if ctx.is_spent:  # The first backward has scaled the gradient and given it away.
                source = ctx.source._replace(inputs=logits.contiguous())
                gradient = torch.empty_like(source.inputs)
                _measure(ctx.backend, source, TokenInputs(live, target), Stats(dlogprob), gradient)
            ctx.is_spent, matrix = True, TokenRows.of(gradient).matrix
            ctx.backend.scale_rows(matrix, upstream, matrix)
        return None, gradient.data  # Without `.data`, autograd would copy a tensor that is saved.


def _measure(
    backend: ShortBackend,
    source: LogitsSource,
    token_inputs: TokenInputs,
    stat_grads: Stats,
    gradient: Tensor | None,
) -> Tensor:
    """The cross-entropy of existing logits. Fills `gradient`, if there is one."""

    def block(values: Tensor) -> Block:
        return block_of(source, "logits", TokenRows.of(values).matrix, slice(0, source.classes))

    out = None if gradient is None else block(gradient)
    return backend.short.dense(block(source.inputs), token_inputs, stat_grads, out)
