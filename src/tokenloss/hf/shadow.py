"""Changes what a module answers to one name, for a while. Its registered parts stay as they are."""

from typing import Any

import torch
from torch import nn

# Older compilers cannot trace a deletion. There, the old value is written back as an attribute of
# the instance, which means the same and costs one more compilation.
_TRACES_DELETION = torch.__version__ >= "2.13"


class Shadow:
    """`getattr(module, name)` gives `value` until `lift` is called."""

    def __init__(self, module: nn.Module, name: str, value: Any) -> None:
        self._module, self._name = module, name
        self._previous, self._was_on_instance = getattr(module, name), name in module.__dict__
        object.__setattr__(module, name, value)

    def lift(self) -> None:
        if self._was_on_instance or (torch.compiler.is_compiling() and not _TRACES_DELETION):
            object.__setattr__(self._module, self._name, self._previous)
        else:
            self._module.__dict__.pop(self._name, None)
