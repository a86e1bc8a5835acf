"""Lazy logits as the output of a module, whose weight may be sharded and whose hooks need a tensor.

Inside a graph, only what our kernels compute is fused. So compiled code breaks its graph where the
caller gets the logits, unless `fullgraph=True` forbids that.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tokenloss import meter
from tokenloss.lazy.autograd import as_tensor
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.root import Root
from tokenloss.lazy.stored import note_call
from tokenloss.lazy.tensor import of_root
from tokenloss.logits import Logits, describe_head
from tokenloss.torch_compat import breaks_graph, is_managed_by_fsdp, may_break_graph


def lazy_output(
    module: nn.Linear,
    hidden: Tensor,
    weight: Tensor,
    options: dict[str, Any],
    observer: Observer,
    *,
    leaves_model: bool,
    has_adapter: bool = False,
    ends_graph: bool = False,
) -> Logits:
    """Lazy logits for the forward of `module` to return. They outlast the module's hooks.

    `weight` is the module's. The caller reads it just once, since a parametrisation may be random.
    `leaves_model` says that the model will return the logits too. `has_adapter` says that more
    terms will be added to them while the weight is still gathered. `ends_graph` says that the
    caller gets them as they are, so compiled code breaks its graph here.
    """
    arguments = module, hidden, weight, options, observer, leaves_model, has_adapter
    is_compiling = torch.compiler.is_compiling()
    if is_compiling and (ends_graph or _is_sharded(module, weight)) and may_break_graph():
        return _lazy_output_eagerly(*arguments)
    return _lazy_output(*arguments)


def for_caller(logits: Logits) -> Logits | Tensor:
    """Lazy logits as they leave a model."""
    if not torch.compiler.is_compiling():
        return as_tensor(logits)
    return _as_tensor_eagerly(logits) if may_break_graph() else logits


def _lazy_output(
    module: nn.Linear,
    hidden: Tensor,
    weight: Tensor,
    options: dict[str, Any],
    observer: Observer,
    leaves_model: bool,
    has_adapter: bool,
) -> Any:
    source, settings = describe_head(hidden, weight, module.bias, **options)
    if not torch.compiler.is_compiling():
        note_call()
        size = source.inputs.shape[:-1].numel() * source.classes
        is_trained = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
        source = source._replace(meter=meter.start_call(module, size, is_trained))
    root = Root(source, settings, observer)
    root.is_output = True
    root.set_head(module)
    if is_managed_by_fsdp(module):
        root.copy_weight(may_drop=not (leaves_model or has_adapter))
    return of_root(root)


def _is_sharded(module: nn.Linear, weight: Tensor) -> bool:
    return is_managed_by_fsdp(module) or hasattr(weight, "ds_id")


_lazy_output_eagerly, _as_tensor_eagerly = breaks_graph(_lazy_output), breaks_graph(as_tensor)
