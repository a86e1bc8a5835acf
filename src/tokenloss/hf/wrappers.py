"""The methods that `enable` puts on a model and on its head. They keep nothing about a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tokenloss.hf import trl_patches
from tokenloss.hf.call import Call, call_using, running
from tokenloss.hf.heads import forward_name, projections
from tokenloss.hf.method import Method
from tokenloss.hf.registry import enabled_models, register


class Forward(Method):
    """PEFT may call `model.forward` directly, so hooks on the model would not be enough."""

    name = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if args and args[0] is model:  # Accelerate binds a forward again when it unwraps a model.
            args = args[1:]
        settings = model.__dict__.get("_tokenloss")
        if settings is None:
            return self.original(model, args, kwargs)
        # The head may have been replaced, or given an adapter, since the last call.
        if torch.compiler.is_compiling():
            _wrap_every_head()
        else:
            wrap_head(model)
        call = Call(settings)
        try:
            call.start(model, args, kwargs)
            return call.finish(self.original(model, args, kwargs))
        finally:
            call.leave()


class LayerForward(Method):
    """The forward of a linear layer of the head."""

    name = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.model
        call = call_using(layer)
        if call is None:
            return self.original(layer, args, kwargs)
        return call.run_layer(layer, *args, **kwargs)


class Generate(Method):
    """Generation needs real logits, and has only a few."""

    name = "generate"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        running.generations.append(model.__dict__.get("_tokenloss"))
        try:
            return self.original(model, args, kwargs)
        finally:
            running.generations.pop()


class GetHead(Method):
    """Each TRL trainer that bypasses the head asks for it first, however late TRL was imported."""

    name = "get_output_embeddings"

    def __init__(self, model: nn.Module, previous: Callable | None = None) -> None:
        super().__init__(model, previous)
        register(model)  # here, so that copies and unpickled models are registered too

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trl_patches.patch_imported_modules()
        return self.original(self.model, args, kwargs)


class Replicate(Method):
    """DataParallel copies a module's attributes. Each copy needs methods that run the copy."""

    name = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        replica = self.original(self.model, (), {})
        for name, method in list(replica.__dict__.items()):
            if isinstance(method, Method):
                replica.__dict__[name] = type(method)(replica, method.previous)
        return replica


def wrap_head(model: Any) -> None:
    layers = projections(model.get_output_embeddings())
    for layer in () if isinstance(layers, str) else layers:
        name = forward_name(layer)
        if not isinstance(layer.__dict__.get(name), LayerForward):
            LayerForward.install(layer, name)
        if Replicate.name not in layer.__dict__:
            Replicate.install(layer)


@torch.compiler.assume_constant_result
def _wrap_every_head() -> None:
    """Runs while the compiler traces. Torch 2.11 cannot pass a model to such a function."""
    for model in enabled_models():
        wrap_head(model)
