"""One call of an enabled model, during which the head returns lazy logits.

The model calls its head once, as usual, and every hook on the head runs. Only the forward of the
head's linear layers is replaced, and only until the call ends.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenloss.head import Head
from tokenloss.hf.heads import forward_name, is_plain_weight, projections
from tokenloss.hf.shadow import Shadow
from tokenloss.hf.state import Receipt, State
from tokenloss.hf.trl_kernels import is_trl_enabled
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.trees import replace
from tokenloss.outputs import for_caller, lazy_output
from tokenloss.torch_compat import (
    breaks_graph,
    has_forward_hooks,
    has_saved_tensor_hooks,
    is_replica,
    may_break_graph,
)

_USE_LAZY = "tokenloss.hf.enable(model, lazy=True)"
_OR_DISABLE = "tokenloss cannot save memory here, so you may call tokenloss.hf.disable(model)."


class Call(Observer):
    """Use it as `start`, the model's forward, `finish`, and in any case `restore`."""

    def __init__(self, state: State) -> None:
        super().__init__(state.strict, state.warned)
        self.state = state
        self.size: int | None = None  # of the logits in bytes, once the head has made them
        self.was_checkpointed = has_saved_tensor_hooks()
        self._undo: list[Callable[[], None]] = []
        self._counts = self._is_counted = False

    def start(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if self.state.lazy and torch.compiler.is_compiling() and may_break_graph():
            _break_graph()  # `finish` would break it too, but after the whole model was traced.
        head = model.get_output_embeddings()
        if kwargs.get("fused_lm_head") or _is_deferred(head):
            return  # TRL, or an enabled model around this one, is in charge.
        self._counts = True
        if reason := self._ordinary_reason(model, args, kwargs):
            self.note(reason)
            return
        layers = projections(head)
        if self.state.lazy and is_replica(model):
            self.give_up("DataParallel gathers the logits", "Use DistributedDataParallel.")
        elif isinstance(layers, str):
            self.give_up(layers, _OR_DISABLE)
        else:
            for layer in layers:
                self._defer(layer, has_adapter=len(layers) > 1)

    def finish(self, output: Any) -> Any:
        """The model's output, with the logits as the caller should get them."""
        if self._undo and self.size is None and self.reason is None:
            self.give_up("the model does not call its head", _OR_DISABLE)
        if self._undo:
            output = replace(
                output, Logits, lambda logits: logits._call(Call._returned, self, logits)
            )
        if self._counts:
            self.count()
        return output

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        self._undo = []

    def count(self) -> None:
        self._is_counted = True
        if torch.compiler.is_compiling():
            self.state.receipt = Receipt(self.state.tally, self.size or 0, self.reason)
        else:
            self.state.tally.add(self.size or 0, self.reason)

    def note(self, reason: str) -> None:
        if self._is_counted and self.reason is None:  # Lazy logits were computed after the call.
            self.state.tally.add(self.size or 0, None, calls=-1)
            self.state.tally.add(0, reason)
        super().note(reason)

    def warn_once(self, message: str) -> None:
        if not self.state.quiet:
            super().warn_once(message)

    def _ordinary_reason(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> str | None:
        """Why this call is meant to give real logits. Warns if the caller seems to be training."""
        state = self.state
        if state.lazy:
            return "generate()" if state.is_generating else None
        position = state.labels_position
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if labels is None:
            if model.training and torch.is_grad_enabled():
                self.warn_once(
                    "tokenloss computes the full logits, because the model is trained without "
                    "labels, as Trainer does for label smoothing or a compute_loss_func. To fuse a "
                    f"loss that is computed from the logits, use {_USE_LAZY}."
                )
            return "no labels"
        if state.eval_logits and not model.training:
            if torch.is_grad_enabled():
                self.warn_once(
                    "tokenloss computes the full logits, because the model is in eval mode, as "
                    f"from_pretrained leaves it. Call model.train(), or use {_USE_LAZY}."
                )
            return "eval mode"
        return None

    def _defer(self, layer: nn.Linear, has_adapter: bool) -> None:
        forward = _LazyForward(self, layer, has_adapter)

        # Compiled code would be compiled again for each new object, but not for each new closure.
        def lazy_forward(input: Tensor, fn: Any = None) -> Any:
            return forward.run(input, fn)

        self._undo.append(Shadow(layer, forward_name(layer), lazy_forward).lift)
        if has_forward_hooks(layer) and not self.state.lazy and not torch.compiler.is_compiling():
            self._undo.append(layer.register_forward_hook(forward.check_hooks).remove)

    def _returned(self, logits: Logits) -> Any:
        if self.state.lazy:
            return for_caller(logits)
        if self.reason is None and self.was_read:
            return None
        if self.reason is None:
            self.give_up("the model computes no loss from the logits", f"Use {_USE_LAZY}.")
        return logits._current()._replay()


class _LazyForward:
    """Takes the place of a linear layer's forward."""

    def __init__(self, call: Call, layer: nn.Linear, has_adapter: bool) -> None:
        self.call, self.layer, self.has_adapter = call, layer, has_adapter
        self.made: Any = None

    def run(self, input: Tensor, fn: Any) -> Any:
        call, layer = self.call, self.layer
        options = {**getattr(layer, "linear_options", {}), **call.state.options}
        if fn is not None:  # The model runs a loss inside its own `Head`.
            call.was_read = True
            call.size = call.size or _size(input, layer.out_features, input.dtype)
            return Head.forward(layer, input, fn)  # type: ignore[arg-type]
        weight = layer.weight
        if options.get("group") is None and not is_plain_weight(weight, input):
            call.give_up("the head's weight is quantised or split over devices", _OR_DISABLE)
        elif has_saved_tensor_hooks() and not call.was_checkpointed:
            # The checkpoint's second run comes after this call, and would meet the stock head.
            call.give_up(
                "the head runs under activation checkpointing", "Leave the head out of it."
            )
        else:
            logits = lazy_output(
                layer,
                input,
                weight,
                options,
                call,
                leaves_model=call.state.lazy,
                has_adapter=self.has_adapter,
            )
            if call.size is None:
                call.size = _size(input, logits.shape[-1], logits.dtype)
            self.made = logits._root, logits._view
            return logits
        return type(layer).forward(layer, input)

    def check_hooks(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        """Runs after the layer's own hooks. They may cast or wrap the logits, and no more."""
        if self.made is None or not isinstance(output, Logits):
            return None
        return output._call(_LazyForward._real_if_changed, self, output)

    def _real_if_changed(self, output: Logits) -> Tensor | None:
        root, view = self.made
        logits = output._current()
        if logits._root is root and logits._view.has_entries_of(view):
            return None
        part = "the head or its adapter" if self.has_adapter else "the head"
        self.call.give_up(f"a hook on {part} uses the logits", f"Use {_USE_LAZY}.")
        return logits._replay()


def notice_trl(model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. TRL puts a forward of its own on the model, which bypasses the head."""
    state = model.__dict__.get("_tokenloss")
    if state is None or not kwargs.get("fused_lm_head"):
        return
    call = Call(state)
    if not is_trl_enabled():
        call.note("TRL computes its own logprobs")
        call.warn_once(
            "tokenloss is not used, because TRL computes the logprobs with a head of its own. Call "
            "tokenloss.hf.enable_trl() before training."
        )
    elif isinstance(labels := kwargs.get("labels"), Tensor):
        classes = model.config.get_text_config().vocab_size
        call.size = labels.numel() * classes * model.dtype.itemsize
    call.count()


@breaks_graph
def _break_graph() -> None:
    pass


def _is_deferred(head: nn.Module | None) -> bool:
    modules = () if head is None else head.modules()
    forwards = (module.__dict__.get(forward_name(module)) for module in modules)
    return any(getattr(forward, "__name__", None) == "lazy_forward" for forward in forwards)


def _size(hidden: Tensor, classes: int, dtype: torch.dtype) -> int:
    return math.prod(hidden.shape[:-1]) * classes * dtype.itemsize
