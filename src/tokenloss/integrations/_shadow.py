"""Changes what a module answers to one name, for a while. Its registered parts stay as they are."""

from typing import Any

import torch
from torch import nn

from tokenloss.torch_compat import HAS_OLD_COMPILER, pretend_to_have_hooks


class Shadow:
    """`getattr(module, name)` gives `value` until `lift` is called."""

    def __init__(self, module: nn.Module, name: str, value: Any) -> None:
        self._module, self._name, self._was_on_instance = module, name, name in module.__dict__
        self._previous = module.__dict__[name] if self._was_on_instance else getattr(module, name)
        object.__setattr__(module, name, value)
        if name == "forward" and torch.compiler.is_compiling() and HAS_OLD_COMPILER:
            # Such a compiler calls the class's forward, unless the module seems to have hooks.
            pretend_to_have_hooks(module)

    def lift(self) -> None:
        # An old compiler cannot trace a deletion. Writing the old value to the instance means the
        # same, and costs one more compilation.
        if self._was_on_instance or (torch.compiler.is_compiling() and HAS_OLD_COMPILER):
            object.__setattr__(self._module, self._name, self._previous)
        else:
            self._module.__dict__.pop(self._name, None)
