"""How an enabled model is pickled and copied.

A pickle names only `tokenloss.hf._restore`. Its arguments are the stored format: a later release
must accept each key of `_PARTS`, with the same values.
"""

import copyreg
from collections.abc import Callable
from typing import Any

from tokenloss.hf.settings import Settings
from tokenloss.hf.wrappers import Forward, Generate, GetHead, LayerForward, Reduce, Replicate

_METHODS = {
    "forward": Forward,
    "layer forward": LayerForward,
    "generate": Generate,
    "get head": GetHead,
    "reduce": Reduce,
    "replicate": Replicate,
}
_KEYS = {kind: key for key, kind in _METHODS.items()}
_PARTS: dict[str, Callable[..., Any]] = {**_METHODS, "settings": Settings.from_dict}


def _restore(key: str, *values: Any) -> Any:
    return _PARTS[key](*values)


_restore.__module__ = "tokenloss.hf"
copyreg.pickle(Settings, lambda settings: (_restore, ("settings", settings.as_dict())))
for _kind in _KEYS:
    copyreg.pickle(_kind, lambda x: (_restore, (_KEYS[type(x)], x.model, x.previous)))
