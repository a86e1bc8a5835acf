"""Decides when backward may add straight into a weight's `.grad`, for `accumulate=True`.

Backward then returns None for the weight. Autograd still runs the weight's own node, and so the
hooks with which DDP and others wait for `.grad`. Wherever that could change a result, backward
returns the gradient as usual.

Autograd orders CUDA streams only along the gradients that it passes on. So this module makes the
weight's node, and the next loss, wait for the stream that has added to `.grad`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge, increment_version

from tokenloss.backends.protocol import LogitsSource, filled, precise
from tokenloss.checks import is_distributed
from tokenloss.engine.spec import NeedsGrad, Options
from tokenloss.torch_compat import (
    has_hook_that_needs_gradient,
    leaf_of,
    may_break_graph,
    will_accumulate,
)

_KEY = "tokenloss.leaf_node"
_WRITER = "tokenloss.writer"


def leaf_node(source: LogitsSource, options: Options, needs_grad: NeedsGrad) -> Node | None:
    """In forward: the node of the leaf into whose `.grad` backward should add, if there is one."""
    if not (options.accumulate and needs_grad[1]):
        return None
    return _leaf_node_of(filled(source.weight))


def stand_in_for(weight: Tensor | None, stand_in: Tensor | None) -> None:
    """Notes that the gradient of `stand_in` reaches `weight` unchanged, so it may go there at once.

    Only this library may hold `stand_in`, because a hook on it would miss that gradient.
    """
    if torch.compiler.is_compiling() or weight is None or stand_in is None:
        return
    node: Any = stand_in.grad_fn
    if node is not None:
        node.metadata[_KEY, stand_in.output_nr] = _leaf_node_of(weight)


def grad_to_add_into(node: Node | None) -> Tensor | None:
    """In backward: this rank's rows of the leaf's `.grad`, or None if autograd must do the adding.

    A missing `.grad` is made here, so that later losses of the same backward find it. The caller
    must do its adding on the current stream, before its own backward returns.
    """
    if node is None or not will_accumulate(node):
        return None
    _wait_for_writer(node.metadata)
    if has_hook_that_needs_gradient(node):
        return None
    leaf = leaf_of(node)
    if not (leaf.requires_grad and leaf.is_contiguous()):  # It may have been frozen since forward.
        return None
    if leaf.grad is None:
        leaf.grad = torch.zeros_like(leaf, dtype=getattr(leaf, "grad_dtype", None))
    grad = leaf.grad
    if is_distributed(grad) and grad.placements == leaf.placements:
        grad = grad.to_local()
    is_plain = type(grad) is Tensor and grad.layout == torch.strided and not grad.requires_grad
    if not (is_plain and grad.is_contiguous() and grad.dtype in (leaf.dtype, precise(leaf.dtype))):
        return None
    increment_version(leaf.grad)  # Autograd would not notice a Triton kernel's writes.
    _note_writer(node, grad.device)
    return grad


def _note_writer(node: Node, device: torch.device) -> None:
    metadata: Any = node.metadata  # A hook that held the node would keep it alive.
    hook = node.register_prehook(lambda _: _wait_for_writer(metadata))
    metadata[_WRITER] = hook, device, _current_stream(device)


def _wait_for_writer(metadata: Any) -> None:
    """Makes the current stream wait for the last loss that added to `.grad`, and drops its hook."""
    if _WRITER in metadata:
        hook, device, writer = metadata.pop(_WRITER)
        hook.remove()
        if (stream := _current_stream(device)) != writer:
            stream.wait_stream(writer)


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def needs_eager_mode(options: Options, needs_grad: NeedsGrad) -> bool:
    """In compiled code: whether this loss must run eagerly, since a graph cannot change `.grad`."""
    if not (options.accumulate and needs_grad[1]):
        return False
    if not may_break_graph():
        raise ValueError(
            "accumulate=True cannot be used with torch.compile(fullgraph=True), because a compiled "
            "graph cannot add into .grad. Leave out accumulate or fullgraph."
        )
    return True


def _leaf_node_of(weight: Tensor) -> Node | None:
    node: Any = weight.grad_fn
    if node is not None:
        return node.metadata.get((_KEY, weight.output_nr))
    return get_gradient_edge(weight).node if weight.requires_grad else None
