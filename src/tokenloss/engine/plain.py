"""Whole logits in plain PyTorch: for whoever asks for them, and for second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss import meter, parallel
from tokenloss.backends.protocol import LogitsSource, TokenInputs, filled, precise
from tokenloss.torch_compat import is_backward_batched

NO_SECOND_ORDER = (
    "create_graph=True is supported only for logprobs() of a plain tensor. For second derivatives, "
    "pass logits.materialize() to logprobs() and build the loss from its result."
)


def refuse_second_order() -> None:
    """Call this in a backward, where grad mode is on only if `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError(NO_SECOND_ORDER)


def refuse_batched() -> None:
    """Call this in a backward. No kernel can run under a `vmap`."""
    if is_backward_batched():
        raise RuntimeError(
            "is_grads_batched=True and vectorize=True are not supported by tokenloss. Take the "
            "gradients one at a time, or use plain PyTorch on logits.materialize()."
        )


def materialize(source: LogitsSource) -> Tensor:
    """All of this rank's logits, in plain PyTorch."""
    logits = source.inputs
    if source.weight is not None:
        inputs, weight = source.inputs.to(source.dtype), source.weight.to(source.dtype)
        bias, u, b = [x if x is None else x.to(source.dtype) for x in source.leaves[2:]]
        if source.shard is not None:
            inputs = parallel.replicated(inputs, source.shard)
            u = None if u is None else parallel.replicated(u, source.shard)
        with torch.autocast(inputs.device.type, enabled=False):
            logits = F.linear(inputs, weight, bias)
            if not torch.compiler.is_compiling() and source.meter:
                _charge(source, logits)
            if u is not None:
                logits = logits + F.linear(u, filled(b))
    if source.classes < logits.shape[-1]:
        logits = logits[..., : source.classes]
    if source.scale != 1:
        logits = logits * source.scale
    if source.softcap is not None:
        logits = torch.tanh(logits / source.softcap) * source.softcap
    return logits


def _charge(source: LogitsSource, logits: Tensor) -> None:
    size = logits.shape[:-1].numel(), logits.shape[-1]
    meter.charge(source.meter, *size)
    if logits.requires_grad:
        matmuls = source.inputs.requires_grad + filled(source.weight).requires_grad
        key = source.meter  # The hook must not keep the operands alive.
        logits.register_hook(lambda _: meter.charge_gradient(key, *size, matmuls))


def gradient_with_graph(
    source: LogitsSource, token_inputs: TokenInputs, stat_grads: dict[str, Tensor]
) -> Tensor:
    """The gradient of existing logits in plain PyTorch, which can be differentiated again."""
    whole = source.weight is None and source.shard is None
    if not whole or not set(stat_grads) <= {"logprob", "logsumexp"}:
        raise RuntimeError(NO_SECOND_ORDER)
    inputs = source.inputs.reshape(-1, source.inputs.shape[-1]).to(precise(source.dtype))
    live = filled(token_inputs.live)
    logits = materialize(source._replace(inputs=inputs.where(live[:, None], 0)))
    if token_inputs.temperature is not None:
        logits = logits / token_inputs.temperature[:, None]
    found = {"logsumexp": logits.logsumexp(1)}
    if token_inputs.target is not None:
        target = token_inputs.target.where(live, 0)[:, None]
        found["logprob"] = logits.log_softmax(1).gather(1, target)[:, 0]
    upstream = [stat_grad.where(live, 0) for stat_grad in stat_grads.values()]
    outputs = [found[name] for name in stat_grads]
    return torch.autograd.grad(outputs, source.inputs, upstream, create_graph=True)[0]
