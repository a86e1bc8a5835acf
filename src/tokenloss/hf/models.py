"""`enable`, `disable` and `status`."""

import inspect
from typing import Any, TypeVar

import torch
from torch import nn

from tokenloss import meter
from tokenloss.checks import check_bool
from tokenloss.hf.heads import find_other_heads, projections
from tokenloss.hf.settings import Settings, Status
from tokenloss.hf.wrappers import (
    Forward,
    Generate,
    GetHead,
    LayerForward,
    Reduce,
    Replicate,
    wrap_every_head,
    wrap_heads,
)
from tokenloss.logits import linear
from tokenloss.losses.keywords import LinearKeywords

Model = TypeVar("Model", bound=nn.Module)

# The keywords of `linear` that `enable` reads from the model, and so does not take.
_FROM_THE_MODEL = ("bias", "scale", "softcap", "vocab_size", "low_rank")


def enable(
    model: Model,
    *,
    lazy: bool = True,
    strict: bool = False,
    eval_logits: bool = True,
    **linear_options: Any,
) -> Model:
    """Fuses a transformers model's head with its loss, in place, and returns the model.

    Every call of the model or of its head then returns lazy logits, and the code that uses them is
    fused. So are the TRL trainers that bypass the head.

    Args:
        model: a transformers model, or a wrapper of one, such as PEFT's.
        lazy: with False, logits are never lazy. A call with `labels` in training mode is fused and
            returns None for `logits`, and other calls are as before. `generate()` always uses
            real logits.
        strict: raise, instead of warning, if the logits have to be computed.
        eval_logits: matters only with `lazy=False`. If it is False too, calls with `labels` are
            also fused in eval mode.
        linear_options: for `tokenloss.linear`, such as `memory_budget` or `accumulate`.
    """
    inner = unwrap(model)
    check_bool("lazy", lazy)
    check_bool("strict", strict)
    check_bool("eval_logits", eval_logits)
    _check_options(linear_options)
    disable(inner)
    parameters = list(inspect.signature(type(inner).forward).parameters)[1:]
    position = parameters.index("labels") if "labels" in parameters else len(parameters)
    inner._tokenloss = Settings(
        lazy, strict, eval_logits, linear_options, position, find_other_heads(inner)
    )
    for method in Forward, GetHead, Reduce, Replicate:
        method.install(inner)
    wrap_heads(inner)
    if lazy and hasattr(inner, "generate"):
        Generate.install(inner)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model."""
    inner = unwrap(model)
    if settings_of(inner) is not None:
        del inner._tokenloss
    for method in Forward, Generate, GetHead, Reduce, Replicate:
        method.uninstall(inner)
    for module in inner.modules():
        if "_tokenloss" not in module.__dict__:  # An inner model may be enabled on its own.
            for of_layer in LayerForward, Reduce, Replicate:
                of_layer.uninstall(module)
    wrap_every_head()  # which may share its head with this one
    return model


def status(model: nn.Module) -> Status:
    """How many of an enabled model's calls were fused, why others were not, and a step's cost."""
    inner = unwrap(model)
    settings = settings_of(inner)
    if settings is None:
        raise ValueError(
            f"model is a {type(model).__name__} that is not enabled, so no call was counted. Call "
            "tokenloss.hf.enable(model) first."
        )
    found = projections(inner, settings.other_heads) if settings.is_metered else []
    costs = [meter.matmuls_of(x.layer) for x in found if not x.is_adapter]
    return settings.status(max((x for x in costs if x is not None), default=None))


def settings_of(model: Any) -> Settings | None:
    found = model.__dict__.get("_tokenloss")
    if found is not None and not isinstance(found, Settings):  # pickled in format version 1
        found.upgrade(model)
    return model.__dict__.get("_tokenloss")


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
        f"model must be a transformers model or wrap one, but is a {type(model).__name__}. Pass "
        "what from_pretrained returns, or the .model of a Trainer or a pipeline. For a model of "
        "your own, use tokenloss.Head."
    )


def _check_options(options: dict[str, Any]) -> None:
    for name in _FROM_THE_MODEL:
        if name in options:
            raise TypeError(
                f"{name}={options[name]!r} would change the model's loss. Leave it out: enable() "
                "learns it from the model's own forward."
            )
    if options.get("group") is not None:
        raise TypeError(
            "group would take each rank's whole head for a shard. Leave it out: enable() "
            "finds the group of a model that has a tp_plan. For a split of your own, use "
            "tokenloss.Head."
        )
    if unknown := options.keys() - LinearKeywords.__annotations__.keys():
        refused = *_FROM_THE_MODEL, "group", "shard_sizes"
        taken = ", ".join(name for name in LinearKeywords.__annotations__ if name not in refused)
        raise TypeError(
            f"enable() has no option {min(unknown)!r}. It takes lazy, strict, eval_logits, {taken}."
        )
    stand_in = torch.empty(1, 1, device="cpu")
    linear(stand_in, stand_in, **options)
