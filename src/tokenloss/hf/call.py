"""One call of an enabled model or of its head, during which the head returns lazy logits.

The model calls its heads as usual, and every hook on them runs. The forward of their linear layers
asks `call_using` whether this thread is inside such a call. If not, it makes a call of its own.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor, nn

from tokenloss.checks import is_in_backward
from tokenloss.head import Head
from tokenloss.hf import tensor_parallel
from tokenloss.hf.heads import Projection, is_plain_weight, projection_among, projections
from tokenloss.hf.method import Method
from tokenloss.hf.settings import Receipt, Settings
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.trees import replace
from tokenloss.outputs import for_caller, lazy_output
from tokenloss.torch_compat import (
    breaks_graph,
    checkpoint_depth,
    is_replica,
    is_transformed,
    may_break_graph,
)

OR_DISABLE = "tokenloss cannot save memory here, so you may call tokenloss.hf.disable(model)."
NOT_PLAIN = "the head's weight is quantised or split over devices"
_USE_LAZY = "tokenloss.hf.enable(model, lazy=True)"
_EXACT = {"grad_samples": None, "precision": "exact"}


class _Running(threading.local):
    """What this thread is in the middle of, outermost first."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.generations: list[Settings] = []


running = _Running()


class Call(Observer):
    """Use it as `start` or `start_head`, the forward, `finish`, and in any case `leave`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.strict, settings.warned)
        self.settings = settings
        self.projections: list[Projection] = []  # that this call is in charge of
        self.is_fusing = False  # whether they should give lazy logits
        self.size: int | None = None  # of the logits in bytes, once a head has made them
        self._checkpoints = checkpoint_depth()
        self._is_running = self._is_counted = self._is_metered = self._is_direct = False
        self._counts = True

    def start(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self._break_graph_early()
        found = projections(model, self.settings.other_heads)
        if kwargs.get("fused_lm_head") or self._is_nested(found):
            return  # TRL, or a call around this one, is in charge.
        self._enter(found)
        if reason := self._ordinary_reason(model, args, kwargs):
            self.note(reason)
        elif self.settings.lazy and is_replica(model):
            self.give_up("DataParallel gathers the logits", "Use DistributedDataParallel.")
        elif not found:
            self.give_up("the model's get_output_embeddings() gives no head", OR_DISABLE)
        else:
            self.is_fusing = True

    def start_head(self, projection: Projection) -> None:
        """For a head that is called outside its model."""
        self._break_graph_early()
        self._enter([projection])
        self.is_fusing = self._is_direct = True
        # An adapter is part of its base layer's call, and a checkpoint repeats an earlier one.
        self._counts = not (projection.is_adapter or is_in_backward())

    def projection_of(self, layer: nn.Module) -> Projection | None:
        return projection_among(self.projections, layer)

    def run_layer(self, forward: Method, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Takes the place of the `forward` of one of `projections`."""
        layer = forward.model
        projection = self.projection_of(layer)
        if self.is_fusing and projection is not None:
            if projection.obstacle is not None:
                self.give_up(projection.obstacle, OR_DISABLE)
            elif results := self._fused(projection, *args, **kwargs):
                return results[0]
        return forward.original(layer, args, kwargs)

    def finish(self, output: Any) -> Any:
        """The output, with the logits as the caller should get them."""
        if self.is_fusing and self.size is None and self.reason is None:
            self.give_up("the model does not call its head", OR_DISABLE)
        if self.is_fusing:
            output = replace(output, Logits, self._returned)
        if self._is_running and self._counts:
            self.count()
        return output

    def leave(self) -> None:
        if self._is_running:
            running.calls.pop()
        self._is_running, self.projections = False, []  # Lazy logits must not keep the head alive.

    def count(self) -> None:
        self._is_counted, self.settings.is_metered = True, self._is_metered
        if torch.compiler.is_compiling():
            self.settings.receipt = Receipt(self.settings.tally, self.size or 0, self.reason)
        else:
            self.settings.tally.add(self.size or 0, self.reason)

    def note(self, reason: str) -> None:
        if self._is_counted and self.reason is None:  # Lazy logits were computed after the call.
            settings = self.settings
            if torch.compiler.is_compiling():
                earlier = [settings.receipt]
                settings.receipt = Receipt(settings.tally, self.size or 0, reason, earlier)
            else:
                settings.tally.add(self.size or 0, reason, was_fused=True)
        super().note(reason)

    def warn_once(self, message: str) -> None:
        if not self.settings.quiet:
            super().warn_once(message)

    def _break_graph_early(self) -> None:
        """`finish` would break it too, but after the whole model was traced."""
        if self.settings.lazy and torch.compiler.is_dynamo_compiling() and may_break_graph():
            _break_graph()

    def _enter(self, found: list[Projection]) -> None:
        running.calls.append(self)
        self._is_running, self.projections = True, found

    def _is_nested(self, found: list[Projection]) -> bool:
        """Whether a running call is of this model too, or fuses the same head."""
        if any(call.settings is self.settings for call in running.calls):
            return True
        outer = call_using(found[0].layer) if found else None
        return outer is not None and outer.is_fusing

    def _fused(self, projection: Projection, input: Tensor, fn: Any = None) -> list[Any]:
        """The layer's result, or nothing if its own forward has to run."""
        layer = projection.layer
        options = {**getattr(layer, "linear_options", {}), **self.settings.options}
        if self._is_direct:  # The caller may be another model that shares the head.
            options |= {
                x: getattr(layer, "linear_options", {}).get(x, y) for x, y in _EXACT.items()
            }
        if fn is not None:  # The model runs a loss inside its own `Head`.
            self.was_read = True
            self._add_size(projection, size_of_logits(input, layer.out_features, input.dtype))
            return [Head.forward(layer, input, fn)]
        weight = layer.weight
        if _is_traced(input, weight):
            self.note("the model is exported, traced or transformed")
            return []
        if input.is_nested:
            self.give_up("the hidden states are a nested tensor", OR_DISABLE)
            return []
        if projection.is_split:
            group = options["group"] = tensor_parallel.group_of(weight)
            is_plain = group is not None and is_plain_weight(weight.to_local(), input)
        else:
            is_plain = options.get("group") is not None or is_plain_weight(weight, input)
        if not is_plain:
            self.give_up(NOT_PLAIN, OR_DISABLE)
            return []
        if not self.settings.lazy and checkpoint_depth() > self._checkpoints:
            # The checkpoint's second run comes after this call, and would compute real logits.
            self.give_up("the head runs under activation checkpointing", f"Use {_USE_LAZY}.")
            return []
        if projection.is_split:
            self.gathers, input = True, tensor_parallel.whole_hidden(input)
        logits = lazy_output(
            layer,
            input,
            weight,
            options,
            self,
            leaves_model=self.settings.lazy,
            has_adapter=any([x.is_adapter for x in self.projections]),
        )
        self._add_size(projection, size_of_logits(input, logits.shape[-1], logits.dtype))
        self._is_metered = not torch.compiler.is_compiling()
        return [logits]

    def _add_size(self, projection: Projection, size: int) -> None:
        self.size = (self.size or 0) + (0 if projection.is_adapter else size)

    def _ordinary_reason(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> str | None:
        """Why this call is meant to give real logits. Warns if the caller seems to be training."""
        settings = self.settings
        if settings.lazy:
            return "generate()" if is_generating(settings) else None
        position = settings.labels_position
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if labels is None:
            if model.training and torch.is_grad_enabled():
                self.warn_once(
                    "tokenloss computes the full logits, because the model is trained without "
                    "labels, as Trainer does for label smoothing or a compute_loss_func. To fuse a "
                    f"loss that is computed from the logits, use {_USE_LAZY}."
                )
            return "no labels"
        if settings.eval_logits and not model.training:
            if torch.is_grad_enabled():
                self.warn_once(
                    "tokenloss computes the full logits, because the model is in eval mode, as "
                    f"from_pretrained leaves it. Call model.train(), or use {_USE_LAZY}."
                )
            return "eval mode"
        return None

    def _returned(self, logits: Logits) -> Any:
        if self.settings.lazy:
            return for_caller(logits)
        if self.reason is None and self.was_read:
            return None
        if self.reason is None:
            self.give_up("the model computes no loss from the logits", f"Use {_USE_LAZY}.")
        return logits._real(None)


def call_using(layer: nn.Module) -> Call | None:
    """The innermost running call of this thread that is in charge of `layer`."""
    for call in running.calls[::-1]:
        if call.projection_of(layer) is not None:
            return call
    return None


def is_generating(settings: Settings) -> bool:
    return any(x is settings for x in running.generations)


def size_of_logits(hidden: Tensor, classes: int, dtype: torch.dtype) -> int:
    return math.prod(hidden.shape[:-1]) * classes * dtype.itemsize


def _is_traced(*tensors: Tensor) -> bool:
    """By a tool that records only plain PyTorch, unlike `torch.compile`."""
    if torch.compiler.is_dynamo_compiling():  # Under it, torch 2.11 always claims to be exporting.
        return False
    is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return is_recorded or any(map(is_transformed, tensors))


@breaks_graph
def _break_graph() -> None:
    pass
