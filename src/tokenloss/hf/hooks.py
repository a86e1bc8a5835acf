"""`enable` and `disable`: two hooks that put a stand-in for the head during a forward pass."""

import inspect
import warnings
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tokenloss.hf.heads import HeadCall, obstacle
from tokenloss.hf.lazy import defer, settle
from tokenloss.hf.shadow import Shadow
from tokenloss.logits import linear

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Settings:
    """What `enable` leaves on a model. It is copied and pickled with it."""

    strict: bool
    eval_logits: bool
    options: dict[str, Any]
    labels_position: int
    head_path: str | None
    handles: list[RemovableHandle] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # for running unfused, each warned of once
    quiet: bool = False


def enable(
    model: Model, *, strict: bool = False, eval_logits: bool = True, **linear_options: Any
) -> Model:
    """Fuses a transformers model's head with its loss, in place, and returns the model.

    A call with `labels` in training mode gives the same loss and gradients, and None for `logits`.
    Other calls are as before.

    Args:
        model: a transformers model, or a wrapper of one, such as PEFT's.
        strict: raise, instead of warning, if the logits have to be computed.
        eval_logits: with False, calls with `labels` are fused in eval mode too.
        linear_options: for `tokenloss.linear`, such as `memory_budget`.
    """
    inner = unwrap(model)
    _check_options(linear_options)
    disable(model)
    parameters = list(inspect.signature(type(inner).forward).parameters)[1:]
    position = parameters.index("labels") if "labels" in parameters else len(parameters)
    path = _path(inner, inner.get_output_embeddings())
    attach(inner, Settings(strict, eval_logits, linear_options, position, path))
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model."""
    detach(unwrap(model))
    return model


def unwrap(model: nn.Module) -> Any:
    """The transformers model inside a wrapper, such as PEFT's: the first that has a head."""
    try:
        from transformers import PreTrainedModel
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"tokenloss.hf needs transformers ({error}). Install it with: pip install "
            "transformers. For a model of your own, use tokenloss.Head.",
            name=error.name,
        ) from error

    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [module for module in modules if isinstance(module, PreTrainedModel)]:
        with_heads = (each for each in found if each.get_output_embeddings() is not None)
        return model if model is found[0] else next(with_heads, found[0])
    raise TypeError(
        f"model must be a transformers model or wrap one, but is a {type(model).__name__}. For a "
        "model of your own, use tokenloss.Head."
    )


def attach(model: Any, settings: Settings) -> None:
    # The second hook goes first, so that no other, such as FSDP's, meets the lazy logits.
    settings.handles = [
        model.register_forward_pre_hook(_before, with_kwargs=True),
        model.register_forward_hook(_after, prepend=True, always_call=True),
    ]
    model._tokenloss, model._tokenloss_stand_in = settings, None


def detach(model: Any) -> Settings | None:
    settings = model.__dict__.get("_tokenloss")
    if settings is not None:
        _withdraw(model)
        for handle in settings.handles:
            handle.remove()
        del model._tokenloss, model._tokenloss_stand_in
    return settings


class _StandIn:
    """Answers to the head's name. The head stays registered, so the parameters do not move."""

    def __init__(self, head: nn.Module, parent: nn.Module, name: str, settings: Settings) -> None:
        self._head, self._settings, self._used = head, settings, False
        self._calls: list[HeadCall] = []
        # torch.compile overlooks the first shadow, and would reuse a graph of the stock model. The
        # second changes nothing, but is noticed.
        self._shadows = Shadow(parent, name, self), Shadow(head, "forward", head.forward)

    def _step_out(self) -> None:
        for shadow in self._shadows:
            shadow.lift()
        for call in self._calls:
            call.expired = True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_head"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._used, settings = True, self._settings
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            _give_up(settings, "the head is called with more than the hidden states")
            return self._head(*args, **kwargs)
        call = HeadCall(self._head, args[0], settings.options, lambda why: _give_up(settings, why))
        self._calls.append(call)
        return defer(call)


def _before(model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    _withdraw(model)  # No hook runs after a KeyboardInterrupt.
    settings = model._tokenloss
    position = settings.labels_position
    labels = args[position] if position < len(args) else kwargs.get("labels")
    if labels is None or (settings.eval_logits and not model.training):
        return
    head = model.get_output_embeddings()
    if isinstance(head, _StandIn):  # An enabled model around this one is in charge.
        return
    reason = obstacle(head)
    if reason is not None:
        _give_up(settings, reason)
        return
    if settings.head_path is None or model.get_submodule(settings.head_path) is not head:
        settings.head_path = _path(model, head)
    if settings.head_path is None:
        _give_up(settings, "the head is not a submodule of the model")
        return
    parent_path, _, name = settings.head_path.rpartition(".")
    parent = model.get_submodule(parent_path)
    model._tokenloss_stand_in = _StandIn(head, parent, name, settings)


def _after(model: Any, args: tuple, output: Any) -> Any:
    stand_in = model._tokenloss_stand_in
    try:
        if stand_in is None or output is None:  # None: the forward raised
            return output
        if not stand_in._used:
            _give_up(model._tokenloss, "the model does not call its head")
        return settle(output)
    finally:
        _withdraw(model)


def _withdraw(model: Any) -> None:
    if model._tokenloss_stand_in is not None:
        model._tokenloss_stand_in._step_out()
        model._tokenloss_stand_in = None


def _give_up(settings: Settings, reason: str) -> None:
    message = f"tokenloss cannot fuse this model's loss: {reason}."
    if settings.strict:
        raise RuntimeError(f"{message} Pass strict=False to run it with the full logits.")
    if reason not in settings.reasons:
        settings.reasons.append(reason)
        if not settings.quiet:
            _warn(f"{message} It runs with the full logits, as it would without tokenloss.")


@torch.compiler.assume_constant_result  # Warns while tracing, and breaks no graph.
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _path(model: nn.Module, head: nn.Module | None) -> str | None:
    for path, module in model.named_modules():
        if module is head:
            return path
    return None


def _check_options(options: dict[str, Any]) -> None:
    for name in ("bias", "scale", "softcap", "vocab_size", "low_rank"):
        if name in options:
            raise TypeError(
                f"{name}={options[name]!r} would change the model's loss. Leave it out: enable() "
                "learns it from the model's own forward."
            )
    if options.get("group") is not None:
        raise TypeError(
            "group would take each rank's whole head for a shard. Leave it out; for a split "
            "vocabulary, use tokenloss.Head."
        )
    stand_in = torch.empty(1, 1, device="cpu")
    linear(stand_in, stand_in, **options)
