"""Recognises a head that a `tp_plan` has split by class.

transformers 5 replaces such a layer's forward with a closure, which multiplies by this rank's rows
and then gathers the logits. Lazy logits over a split vocabulary take the place of both steps.
"""

from typing import Any

from torch import Tensor, nn

from tokenloss.checks import is_distributed

_MODULE = "transformers.distributed.tensor_parallel"


class Split:
    """What a `tp_plan` did to a layer.

    Attributes:
        forward: the forward that it wrapped.
        gathers_classes: whether every rank gives it the same input, and gets all the classes back.
    """

    def __init__(self, style: Any, forward: Any) -> None:
        self.forward = forward
        self.gathers_classes = (
            (type(style).__module__, type(style).__name__) == (_MODULE, "ColwiseParallel")
            and style.input_layouts.is_replicate()
            and style.output_layouts.is_replicate()
            and style.use_local_output
        )

    @staticmethod
    def of(layer: nn.Module, forward: Any) -> "Split | None":
        """None unless `forward` is the closure that a `tp_plan` made for this very layer."""
        if getattr(forward, "__module__", None) != _MODULE or not hasattr(forward, "__closure__"):
            return None
        cells = zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)
        known = {name: cell.cell_contents for name, cell in cells}
        if known.get("module") is not layer or "original_forward" not in known:
            return None
        return Split(known.get("self"), known["original_forward"])


def group_of(weight: Any) -> Any:
    """The ranks that share out the weight's rows, or None if it is laid out in another way."""
    is_split = is_distributed(weight) and len(weight.placements) == 1
    return weight.device_mesh.get_group() if is_split and weight.placements[0].is_shard(0) else None


def whole_hidden(hidden: Any) -> Tensor:
    """Under sequence parallelism, each rank has only some of the tokens."""
    return hidden.full_tensor() if is_distributed(hidden) else hidden
