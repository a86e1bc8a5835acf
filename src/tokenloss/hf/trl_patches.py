"""Sends the calls with which TRL's trainers bypass an enabled model's head to this library.

TRL gives its two functions only tensors, and under FSDP2 only a copy of the weight. So the step
before each function is wrapped too, to learn whose head it is.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from tokenloss.checks import describe
from tokenloss.hf import trl_functions, trl_gold
from tokenloss.hf.call import NOT_PLAIN, OR_DISABLE, Call, size_of_logits
from tokenloss.hf.heads import is_plain_weight
from tokenloss.hf.registry import enabled_models
from tokenloss.hf.settings import Settings
from tokenloss.torch_compat import breaks_graph

_INSTALL = "Install a version of TRL that tokenloss is tested with: 1.20 or 1.21."


class _Origins(threading.local):
    """The head, or its own weight, behind each weight argument of this thread's next function."""

    def __init__(self) -> None:
        self.heads: dict[str, Any] = {}

    @contextlib.contextmanager
    def being(self, heads: dict[str, Any]) -> Iterator[None]:
        before, self.heads = self.heads, heads
        try:
            yield
        finally:
            self.heads = before


_origins = _Origins()


class _Function:
    """Stands in for one of TRL's autograd functions, which models that are not enabled keep."""

    def __init__(
        self,
        theirs: Any,
        ours: Callable[..., Any],
        sides: tuple[str, ...],
        serves_every_model: bool = False,
    ) -> None:
        self.theirs, self.ours, self.sides = theirs, ours, sides
        self.serves_every_model = serves_every_model
        _context, *parameters = inspect.signature(theirs.forward).parameters.values()
        self.signature = inspect.Signature(parameters)
        self.known = inspect.signature(ours).parameters

    def fits(self) -> bool:
        """Whether each function has every argument that the other cannot do without."""
        theirs, ours = self.signature.parameters, self.known
        unshared = [x for name, x in {**theirs, **ours}.items() if name not in theirs.keys() & ours]
        return all(x.default is not x.empty for x in unshared)

    @breaks_graph
    def apply(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        calls = {}
        for side in self.sides:
            name = f"{side}weight"
            if (settings := _settings_of(_origins.heads.get(name, given.get(name)))) is not None:
                calls[side] = Call(settings)
        if not calls and not self.serves_every_model:
            return self.theirs.apply(*args, **kwargs)
        if obstacle := self._obstacle(given):
            for call in calls.values():
                call.give_up(*obstacle)
            result = self.theirs.apply(*args, **kwargs)
        else:
            options = {f"{side}options": call.settings.options for side, call in calls.items()}
            result = self.ours(**self._known_arguments(given), **options)
            for side, call in calls.items():
                hidden, weight = given[f"{side}hidden"], given[f"{side}weight"]
                classes = given.get("vocab_size") or _shape(weight)[0]
                call.size = size_of_logits(hidden, classes, hidden.dtype)
        for call in calls.values():
            call.count()
        return result

    def _obstacle(self, given: dict[str, Any]) -> tuple[str, str] | None:
        """Why TRL's own function has to run, and the remedy."""
        if not self.fits():
            return f"TRL's {self.theirs.__name__} takes other arguments", _INSTALL
        for side in self.sides:
            weight = given[f"{side}weight"]
            if not hasattr(weight, "ds_id") and not is_plain_weight(weight, given[f"{side}hidden"]):
                return NOT_PLAIN, OR_DISABLE
        return None

    def _known_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        for name, value in given.items():
            default = self.signature.parameters[name].default
            if name not in self.known and (isinstance(value, Tensor) or value != default):
                raise RuntimeError(
                    f"TRL passes {describe(value)} as {name} to {self.theirs.__name__}, and "
                    f"tokenloss does not know that argument. {_INSTALL}"
                )
        return {name: value for name, value in given.items() if name in self.known}


def _noting_head(align_module_device: Callable[..., Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def wrapped(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[None]:
        with align_module_device(module, *args, **kwargs), _origins.being({"weight": module}):
            yield

    return wrapped


def _noting_weights(loss: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(loss)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(loss).bind(*args, **kwargs).arguments
        with _origins.being({name.replace("_lm_head", ""): x for name, x in given.items()}):
            return loss(*args, **kwargs)

    return wrapped


# For each module of TRL: its function and ours, the prefixes of their heads, and the step before.
_PATCHES: dict[str, tuple] = {
    "trl.trainer.utils": (
        ("_ChunkedLogProbFunction", trl_functions.logprobs, ("",)),
        ("align_module_device", _noting_head),
    ),
    "trl.trainer.distillation_trainer": (
        ("ChunkedDivergenceFunction", trl_functions.divergence, ("student_", "teacher_")),
        ("_chunked_divergence_loss", _noting_weights),
    ),
}
_wrapped_steps: set[Callable[..., Any]] = set()


def enable_trl() -> None:
    """Fuses the head of every model that a TRL trainer uses in this process, enabled or not.

    Use it for a model that the trainer builds itself. An enabled model does not need it.
    """
    import trl

    patched = []
    for path, ((name, *_), _) in _PATCHES.items():
        try:
            function = _patch(module := importlib.import_module(path))
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "trl":  # one of its dependencies
                raise
            function = None
        if function is None or not function.fits():
            raise RuntimeError(
                f"TRL {trl.__version__} has no {path}.{name} with the arguments that tokenloss "
                f"serves. {_INSTALL}"
            )
        patched.append((module, name, function))
    for module, name, function in patched:
        setattr(module, name, _Function(function.theirs, function.ours, function.sides, True))


@torch.compiler.assume_constant_result  # Runs while tracing, and breaks no graph.
def patch_imported_modules() -> None:
    """Imports nothing, since importing TRL takes seconds."""
    for path in _PATCHES:
        if (module := sys.modules.get(path)) is not None:
            _patch(module)
    trl_gold.patch_if_imported()


def _patch(module: Any) -> _Function | None:
    (name, ours, sides), (step_name, noting) = _PATCHES[module.__name__]
    function, step = vars(module).get(name), vars(module).get(step_name)
    if function is None:
        return None
    if step is not None and step not in _wrapped_steps:
        _wrapped_steps.add(step := noting(step))
        setattr(module, step_name, step)
    if not isinstance(function, _Function):
        setattr(module, name, function := _Function(function, ours, sides))
    return function


def _settings_of(origin: Any) -> Settings | None:
    """The settings of the enabled model that has this head, or this weight in its head."""
    for model in enabled_models():
        if (head := model.get_output_embeddings()) is None:
            continue
        # Reading a parametrised weight would compute it, and might draw random numbers.
        if origin is head or (
            not is_parametrized(head) and origin is getattr(head, "weight", head)
        ):
            return model._tokenloss
    return None


def _shape(weight: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter, and remembers its shape."""
    return getattr(weight, "ds_shape", weight.shape)
