"""Short calls: the commonest losses, at sizes where the host's time outweighs the GPU's.

The general path serves every option, which costs the host about two milliseconds. A short call has
one block of logits and a fixed list of launches. Its forward keeps the block and never waits for
the device. If forward skipped the masked tokens, backward reads their count.
"""

from typing import Any

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource, Sparse, Stats, TokenInputs
from tokenloss.backends.short import ClippedPolicy, Kept, Labels, ShortBackend
from tokenloss.engine.accumulation import grad_to_add_into, leaf_node
from tokenloss.engine.blocks import TokenRows, block_of, rows_of
from tokenloss.engine.live import LiveTokens, may_skip_masked
from tokenloss.engine.passes import log, on_device
from tokenloss.engine.plain import NO_SECOND_ORDER
from tokenloss.engine.sampled import draw_uniform
from tokenloss.engine.saved import empty_samples, shaped_like
from tokenloss.engine.sparse_grad import SparseGradient
from tokenloss.engine.spec import LossSpec, Options


def loss(
    backend: ShortBackend,
    source: LogitsSource,
    options: Options,
    labels: Labels,
    policy: ClippedPolicy | None,
) -> tuple[Tensor, ...]:
    """The cross-entropy alone or, given a `policy`, the fields of a `PolicyOutput`."""
    inputs, weight = source.inputs, source.weight
    log(source, backend, lambda: "short call")
    if weight is None:
        return (_DenseLoss.apply((backend, source, labels), inputs),)
    uniform = draw_uniform(source, options)
    tracks = torch.is_grad_enabled()
    needs_grad = tracks and inputs.requires_grad, tracks and weight.requires_grad
    with on_device(inputs):
        head = LogitsSource(inputs.contiguous(), _usable(weight, source.classes), *source[2:])
        live = _put_live_first(backend, source, options, labels)
        order, count = (None, None) if live is None else (live.indices, live.row_limit)
        results, kept = backend.short.forward(head, labels, policy, order, count, any(needs_grad))
    if not any(needs_grad):
        return results
    node = leaf_node(source, options, needs_grad)
    if uniform is not None:
        sampled = backend, head, kept, labels.temperature is not None, uniform, options, node
        return _SampledLoss.apply((results[0], sampled), inputs, weight), *results[1:]
    state = backend, head, kept, labels.temperature is not None, live, node
    return _HeadLoss.apply((results[0], state), inputs, weight), *results[1:]


def _usable(weight: Tensor, classes: int) -> Tensor:
    """The weight without its padding, as the kernels read it."""
    if classes < weight.shape[0]:
        weight = weight.detach()[:classes]
    if weight.dtype == torch.bfloat16 and weight.is_contiguous() and weight.data_ptr() % 16 == 0:
        return weight
    return weight.new_empty(weight.shape, dtype=torch.bfloat16).copy_(weight.detach())


def _put_live_first(
    backend: ShortBackend, source: LogitsSource, options: Options, labels: Labels
) -> LiveTokens | None:
    """None if the masked tokens are computed too."""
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


class _HeadLoss(torch.autograd.Function):
    """Attaches a finished loss to the head's operands."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Tensor, tuple], inputs: Tensor, weight: Tensor) -> Tensor:
        loss, (ctx.backend, head, kept, ctx.has_temperature, ctx.live, ctx.leaf_node) = call
        ctx.save_for_backward(head.weight, *kept)
        ctx.settings, ctx.leaves = head[2:], [(x.shape, x.dtype) for x in (inputs, weight)]
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_ORDER)
        weight, *tensors = ctx.saved_tensors
        kept, live, classes = Kept(*tensors), ctx.live, weight.shape[0]
        into = grad_to_add_into(ctx.leaf_node)
        needed = ctx.needs_input_grad[1], ctx.needs_input_grad[2] and into is None
        d_inputs, d_weight = [
            weight.new_empty(shape, dtype=dtype) if is_needed else None
            for (shape, dtype), is_needed in zip(ctx.leaves, needed, strict=True)
        ]
        if d_weight is not None and classes < d_weight.shape[0]:
            d_weight[classes:] = 0
        if live is not None and live.is_pending:
            live.wait()
        if live is not None and not live.count:
            return None, *[x if x is None else x.zero_() for x in (d_inputs, d_weight)]

        total = d_weight if into is None else into
        with on_device(upstream):
            ctx.backend.short.backward(
                LogitsSource(kept.inputs, _usable(weight, classes), *ctx.settings),
                kept,
                ctx.has_temperature,
                None if live is None else live.count,
                upstream,
                d_inputs,
                None if total is None else rows_of(total, slice(0, classes)),
                adds=into is not None,
            )
        return None, d_inputs, d_weight


class _SampledLoss(torch.autograd.Function):
    """The same with `grad_samples`. It keeps a sample of the block, and frees the block."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Tensor, tuple], *leaves: Tensor) -> Tensor:
        loss, (ctx.backend, head, kept, ctx.has_temperature, uniform, options, ctx.leaf_node) = call
        samples = empty_samples(LossSpec(head, options, TokenInputs(), ()), uniform.shape[0])
        block = block_of(head, "exponentials", kept.exponentials, slice(0, head.classes))
        token_inputs, _, _ = ctx.backend.short.unpack(head, kept.table, ctx.has_temperature)
        with on_device(loss):
            ctx.backend.sparsify(block, token_inputs._replace(uniform=uniform), samples)
        ctx.save_for_backward(*leaves, head.weight, kept.inputs, kept.table, *samples)
        ctx.settings = head[2:]
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_ORDER)
        inputs, weight, usable, staged, table, columns, amounts = ctx.saved_tensors
        tokens, source = columns.shape[0], LogitsSource(inputs, weight, *ctx.settings)
        head = LogitsSource(rows_of(staged, slice(0, tokens)), usable, *ctx.settings)
        token_inputs, stats, dlogprob = ctx.backend.short.unpack(head, table, ctx.has_temperature)
        needs_grad = *ctx.needs_input_grad[1:], False, False, False
        with on_device(upstream):
            known = head, token_inputs, stats, Stats(dlogprob * upstream)
            products = ctx.backend.sampled_products(
                Sparse(columns, amounts), "exponentials", *known
            )
            into = grad_to_add_into(ctx.leaf_node)
            found = SparseGradient(head, tokens, products).of_leaves(source, needs_grad, into)
        return None, *shaped_like(source, found)[:2]


class _DenseLoss(torch.autograd.Function):
    """The cross-entropy of existing logits. Forward makes the gradient in the same read."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[ShortBackend, LogitsSource, Labels], logits: Tensor
    ) -> Tensor:
        ctx.backend, source, labels = call
        ctx.settings, ctx.is_spent = source[1:], False
        with on_device(logits):
            token_inputs, stat_grads = ctx.backend.short.weigh(labels)
            loss, gradient = _measure(ctx.backend, source, token_inputs, stat_grads)
        ctx.save_for_backward(logits, gradient, *token_inputs[:2], stat_grads.logprob)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_ORDER)
        logits, gradient, live, target, dlogprob = ctx.saved_tensors
        with on_device(logits):
            if ctx.is_spent:  # The first backward has scaled the gradient and given it away.
                source = LogitsSource(logits.contiguous(), *ctx.settings)
                _, gradient = _measure(
                    ctx.backend, source, TokenInputs(live, target), Stats(dlogprob)
                )
            ctx.is_spent, matrix = True, TokenRows.of(gradient).matrix
            ctx.backend.scale_rows(matrix, upstream, matrix)
        return None, gradient.data  # Without `.data`, autograd would copy a tensor that is saved.


def _measure(
    backend: ShortBackend, source: LogitsSource, token_inputs: TokenInputs, stat_grads: Stats
) -> tuple[Tensor, Tensor]:
    gradient, classes = torch.empty_like(source.inputs), slice(0, source.classes)
    logits, out = [
        block_of(source, "logits", TokenRows.of(x).matrix, classes)
        for x in (source.inputs, gradient)
    ]
    return backend.short.dense(logits, token_inputs, stat_grads, out), gradient
