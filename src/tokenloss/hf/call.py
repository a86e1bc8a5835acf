"""One call of an enabled model, during which the head returns lazy logits.

The model calls its head once, as usual, and every hook on the head runs. The forward of the head's
linear layers asks `call_using` whether this thread is inside such a call.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor, nn

from tokenloss.head import Head
from tokenloss.hf.heads import is_plain_weight, projections
from tokenloss.hf.settings import Receipt, Settings
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.trees import replace
from tokenloss.outputs import for_caller, lazy_output
from tokenloss.torch_compat import breaks_graph, checkpoint_depth, is_replica, may_break_graph

OR_DISABLE = "tokenloss cannot save memory here, so you may call tokenloss.hf.disable(model)."
NOT_PLAIN = "the head's weight is quantised or split over devices"
_USE_LAZY = "tokenloss.hf.enable(model, lazy=True)"


class _Running(threading.local):
    """What this thread is in the middle of, outermost first."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.generations: list[Settings] = []


running = _Running()


class Call(Observer):
    """Use it as `start`, the model's forward, `finish`, and in any case `leave`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.strict, settings.warned)
        self.settings = settings
        self.layers: list[nn.Linear] = []  # that give lazy logits during this call
        self.size: int | None = None  # of the logits in bytes, once the head has made them
        self._checkpoints = checkpoint_depth()
        self._is_running = self._is_counted = False

    def start(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if self.settings.lazy and torch.compiler.is_compiling() and may_break_graph():
            _break_graph()  # `finish` would break it too, but after the whole model was traced.
        layers = projections(model.get_output_embeddings())
        if kwargs.get("fused_lm_head") or self._is_nested(layers):
            return  # TRL, or a call around this one, is in charge.
        running.calls.append(self)
        self._is_running = True
        if reason := self._ordinary_reason(model, args, kwargs):
            self.note(reason)
        elif self.settings.lazy and is_replica(model):
            self.give_up("DataParallel gathers the logits", "Use DistributedDataParallel.")
        elif isinstance(layers, str):
            self.give_up(layers, OR_DISABLE)
        else:
            self.layers = layers

    def run_layer(self, layer: nn.Linear, input: Tensor, fn: Any = None) -> Any:
        """Takes the place of the forward of one of `layers`."""
        options = {**getattr(layer, "linear_options", {}), **self.settings.options}
        if fn is not None:  # The model runs a loss inside its own `Head`.
            self.was_read = True
            self.size = self.size or size_of_logits(input, layer.out_features, input.dtype)
            return Head.forward(layer, input, fn)  # type: ignore[arg-type]
        weight = layer.weight
        if options.get("group") is None and not is_plain_weight(weight, input):
            self.give_up(NOT_PLAIN, OR_DISABLE)
        elif checkpoint_depth() > self._checkpoints:
            # The checkpoint's second run comes after this call, and would compute real logits.
            self.give_up(
                "the head runs under activation checkpointing", "Leave the head out of it."
            )
        else:
            logits = lazy_output(
                layer,
                input,
                weight,
                options,
                self,
                leaves_model=self.settings.lazy,
                has_adapter=len(self.layers) > 1,
            )
            if self.size is None:
                self.size = size_of_logits(input, logits.shape[-1], logits.dtype)
            return logits
        return type(layer).forward(layer, input)

    def finish(self, output: Any) -> Any:
        """The model's output, with the logits as the caller should get them."""
        if self.layers and self.size is None and self.reason is None:
            self.give_up("the model does not call its head", OR_DISABLE)
        if self.layers:
            output = replace(output, Logits, self._returned)
        if self._is_running:
            self.count()
        return output

    def leave(self) -> None:
        if self._is_running:
            running.calls.pop()
        self._is_running, self.layers = False, []  # Lazy logits must not keep the head alive.

    def count(self) -> None:
        self._is_counted = True
        if torch.compiler.is_compiling():
            self.settings.receipt = Receipt(self.settings.tally, self.size or 0, self.reason)
        else:
            self.settings.tally.add(self.size or 0, self.reason)

    def note(self, reason: str) -> None:
        if self._is_counted and self.reason is None:  # Lazy logits were computed after the call.
            self.settings.tally.add(self.size or 0, None, calls=-1)
            self.settings.tally.add(0, reason)
        super().note(reason)

    def warn_once(self, message: str) -> None:
        if not self.settings.quiet:
            super().warn_once(message)

    def _is_nested(self, layers: list[nn.Linear] | str) -> bool:
        """Whether a running call is of this model too, or of one with the same head."""
        if any(call.settings is self.settings for call in running.calls):
            return True
        return not isinstance(layers, str) and call_using(layers[0]) is not None

    def _ordinary_reason(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> str | None:
        """Why this call is meant to give real logits. Warns if the caller seems to be training."""
        settings = self.settings
        if settings.lazy:
            return "generate()" if any(x is settings for x in running.generations) else None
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
    """The running call of this thread that wants lazy logits from `layer`."""
    for call in running.calls:
        if any(each is layer for each in call.layers):
            return call
    return None


def size_of_logits(hidden: Tensor, classes: int, dtype: torch.dtype) -> int:
    return math.prod(hidden.shape[:-1]) * classes * dtype.itemsize


@breaks_graph
def _break_graph() -> None:
    pass
