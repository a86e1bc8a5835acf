"""The enabled models of this process, for code that is not given the model."""

import weakref
from typing import Any

from torch import nn

_models: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


def register(model: nn.Module) -> None:
    _models[id(model)] = model


def enabled_models() -> list[Any]:
    models = (reference() for reference in _models.valuerefs())  # a copy, which threads leave alone
    return [model for model in models if getattr(model, "_tokenloss", None) is not None]
