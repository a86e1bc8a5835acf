"""Finds the linear layers that make a model's logits, through the wrappers of PEFT and FSDP."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tokenloss.head import Head
from tokenloss.hf import tensor_parallel
from tokenloss.hf.method import Method

_LORA = "peft.tuners.lora.layer.Linear"
_MODULES_TO_SAVE = "peft.utils.other.ModulesToSaveWrapper"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"


class Projection:
    """A module of a head that has one output for each class.

    Attributes:
        obstacle: why it cannot be fused, or None.
        is_split: whether tensor parallelism splits its classes, and then gathers its output.
        is_adapter: whether its output is added to another projection's.
    """

    def __init__(self, layer: Any, obstacle: str | None = None, is_split: bool = False) -> None:
        self.layer, self.obstacle, self.is_split = layer, obstacle, is_split
        self.is_adapter = False


def projections(model: Any, other_heads: tuple[str, ...]) -> list[Projection]:
    """Those of the model's own head, and of the modules that `other_heads` names."""
    heads = [model.get_output_embeddings()]
    for path in other_heads:
        module = model
        for name in path.split("."):
            module = getattr(module, name, None)
        heads.append(module)
    return _of_all(heads)


def projection_among(found: list[Projection], layer: nn.Module) -> Projection | None:
    for each in found:
        if each.layer is layer:
            return each
    return None


def find_other_heads(model: Any) -> tuple[str, ...]:
    """The names of the heads that `get_output_embeddings` does not give.

    Such a head is a linear layer outside the backbone, with one output for each class. If it is the
    model's own child, it may hold several vocabularies side by side. A layer whose output has the
    width of some hidden state is no head, though a small vocabulary may have that size too.
    """
    own, config = model.get_output_embeddings(), getattr(model, "config", None)
    others = dict(_layers_outside_backbones(model, own))
    heads = [x.layer for x in _of(own) if isinstance(x.layer, nn.Linear) and not x.is_adapter]
    sizes = {*_sizes(config, "vocab_size", "codebook_size"), *(x.out_features for x in heads)}
    widths = {*_sizes(config, "hidden_size"), *(x.in_features for x in (*heads, *others.values()))}

    def is_head(path: str, width: int) -> bool:
        holds_several = "." not in path and any(size and width % size == 0 for size in sizes)
        return width not in widths and (width in sizes or holds_several)

    return tuple(path for path, layer in others.items() if is_head(path, layer.out_features))


def is_plain_weight(weight: Tensor, hidden: Tensor) -> bool:
    """Asked inside the layer's forward, when FSDP or offloading has put the weight in place."""
    is_ordinary = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    return is_ordinary and weight.dim() == 2 and weight.shape[1] == hidden.shape[-1]


def forward_name(layer: nn.Module) -> str:
    """Accelerate's offloading takes the place of `forward`, and calls the original by this name."""
    return "_old_forward" if "_old_forward" in layer.__dict__ else "forward"


def _of_all(heads: Any) -> list[Projection]:
    return [found for head in heads for found in _of(head)]


def _of(head: Any) -> list[Projection]:
    """The wrappers' own code stays in charge. It chooses among these and adds their outputs."""
    if head is None or isinstance(head, nn.Embedding):  # which takes ids, and makes no logits
        return []
    if isinstance(head, (nn.ModuleList, list, tuple)):
        return _of_all(head)
    if isinstance(head, nn.ModuleDict):
        return _of_all(head.values())
    if not isinstance(head, nn.Module):
        return []
    forward = _without_ours(head.__dict__.get(forward_name(head)))
    split = tensor_parallel.Split.of(head, forward)
    if split is not None:
        if not split.gathers_classes:
            return [Projection(head, "the head's tp_plan is not colwise_gather_output")]
        forward = _without_ours(split.forward)
    if forward is not None and not _is_own(forward, head):
        return [Projection(head, "the head's forward has been replaced")]
    if type(head).forward is nn.Linear.forward or type(head).forward is Head.forward:
        return [Projection(head, is_split=split is not None)]
    kind = _class_name(head)
    if split is None and kind == _FSDP1:
        return _of(head.module)
    if split is None and kind == _MODULES_TO_SAVE:
        return _of_all([head.original_module, head.modules_to_save])
    if split is None and kind == _LORA:
        return _of_lora(head)
    return [Projection(head, f"the head is a {kind}, not a plain nn.Linear")]


def _of_lora(head: Any) -> list[Projection]:
    for name in [] if head.disable_adapters or head.merged else head.active_adapters:
        if name in head.lora_variant:
            variant = type(head.lora_variant[name]).__name__
            return [Projection(head, f"the head's adapter is a {variant}")]
    base, adapters = _of(head.base_layer), _of(head.lora_B)
    for each in adapters:
        each.is_adapter = True
    for each in base + adapters:
        if each.obstacle is not None:  # One real term makes the sum real.
            return [Projection(head, each.obstacle)]
    return base + adapters


def _sizes(config: Any, *names: str) -> Iterator[int]:
    yield from (size for name in names if isinstance(size := getattr(config, name, None), int))
    for part in getattr(config, "sub_configs", ()):
        yield from _sizes(getattr(config, part, None), *names)


def _layers_outside_backbones(module: nn.Module, own: Any) -> Iterator[tuple[str, Any]]:
    """Each linear layer but `own`, with its path. A wrapper stands for the layers in it."""
    for name, child in module.named_children():
        if child is own or hasattr(child, "get_output_embeddings"):  # a model of its own
            continue
        if hasattr(child, "in_features") and hasattr(child, "out_features"):
            yield name, child
        else:
            for path, layer in _layers_outside_backbones(child, own):
                yield f"{name}.{path}", layer


def _class_name(module: nn.Module) -> str:
    """The class whose forward runs. FSDP makes subclasses, and PEFT need not be installed."""
    forward = type(module).forward
    for kind in reversed(type(module).__mro__):
        name = f"{kind.__module__}.{kind.__name__}"
        if name in (_LORA, _MODULES_TO_SAVE) and getattr(kind, "forward", None) is forward:
            return name
    return f"{type(module).__module__}.{type(module).__name__}"


def _without_ours(forward: Any) -> Any:
    while isinstance(forward, Method):
        forward = forward.previous
    return forward


def _is_own(forward: Any, layer: nn.Module) -> bool:
    return inspect.ismethod(forward) and forward.__func__ == type(layer).forward
