"""The methods that `enable` puts on a model and on its head. They keep nothing about a call."""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from tokenloss.hf import trl_patches
from tokenloss.hf.call import Call, call_using, is_generating, running
from tokenloss.hf.heads import forward_name, projection_among, projections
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
            wrap_every_head()
        else:
            wrap_heads(model)
        call = Call(settings)
        try:
            call.start(model, args, kwargs)
            return call.finish(self.original(model, args, kwargs))
        finally:
            call.leave()


class LayerForward(Method):
    """The forward of one of a model's projections."""

    name = "forward"
    owner: weakref.ref | None = None  # the model that had the layer when it was last wrapped

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.model
        if (outer := call_using(layer)) is not None:
            return outer.run_layer(self, args, kwargs)
        wrap_every_head()  # The layer may be a copy, or have been given an adapter.
        model = None if self.owner is None else self.owner()
        settings = None if model is None else model.__dict__.get("_tokenloss")
        if settings is None or not settings.lazy or is_generating(settings):
            return self.original(layer, args, kwargs)
        projection = projection_among(projections(model, settings.other_heads), layer)
        if projection is None:  # It is no longer part of the head.
            return self.original(layer, args, kwargs)
        call = Call(settings)
        try:
            call.start_head(projection)
            return call.finish(call.run_layer(self, args, kwargs))
        finally:
            call.leave()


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
    """DataParallel copies a module's attributes."""

    name = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        return _with_own_methods(self.original(self.model, (), {}))


class Reduce(Method):
    """Keeps our methods working in a shallow copy or a pickle. Both call this on the module."""

    name = "__reduce_ex__"

    def __call__(self, protocol: int) -> Any:
        model, caller = self.model, sys._getframe(1).f_code
        recipe = self.original(model, (protocol,), {})
        if caller is copy.copy.__code__:
            shallow = copy.copy(SimpleNamespace(__reduce_ex__=lambda _: recipe))
            return _with_own_methods, (shallow,)
        is_rebound = "_tokenloss" in model.__dict__ and inspect.ismethod(model.forward)
        if is_rebound and caller is not copy.deepcopy.__code__:
            # A pickle stores only the name of a bound method, and would lose our forward inside it.
            return *recipe[:2], recipe[2] | {"forward": Forward(model)}
        return recipe


def _with_own_methods(module: Any) -> Any:
    """A shallow copy has the methods of its original, and they would run the original."""
    for name, method in list(module.__dict__.items()):
        if isinstance(method, Method):
            module.__dict__[name] = type(method)(module, method.previous)
    return module


def wrap_heads(model: Any) -> None:
    settings = model.__dict__.get("_tokenloss")
    for projection in () if settings is None else projections(model, settings.other_heads):
        layer = projection.layer
        name = forward_name(layer)
        if not isinstance(layer.__dict__.get(name), LayerForward):
            LayerForward.install(layer, name)
        layer.__dict__[name].owner = weakref.ref(model)
        for method in Replicate, Reduce:
            if method.name not in layer.__dict__:
                method.install(layer)


@torch.compiler.assume_constant_result
def wrap_every_head() -> None:
    """Runs while the compiler traces. Torch 2.11 cannot pass a model to such a function."""
    for model in enabled_models():
        wrap_heads(model)
