"""Opens enabled models that were pickled in format versions 1 and 2.

Those pickles name internals. `_NAMES` says what each name means now, so that no other file has to
keep one.
"""

import sys
import types
from typing import Any

from tokenloss.hf.call import Call
from tokenloss.hf.models import enable
from tokenloss.hf.settings import Settings
from tokenloss.hf.wrappers import Forward, Generate, GetHead, Reduce, Replicate


class _Settings1:
    """A model of version 1 has two forward hooks. Its first use enables it anew."""

    strict: bool
    eval_logits: bool
    options: dict[str, Any]
    handles: list[Any]

    def upgrade(self, model: Any) -> None:
        for handle in self.handles:
            handle.remove()
        del model._tokenloss, model._tokenloss_stand_in
        enable(model, lazy=False, strict=self.strict, eval_logits=self.eval_logits, **self.options)


def _before1(model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """PyTorch has already chosen the forward of this call, so hooks have to fuse it."""
    model._tokenloss.upgrade(model)
    call = Call(model._tokenloss)

    def after(model: Any, args: tuple, output: Any) -> Any:
        handle.remove()
        try:
            return output if output is None else call.finish(output)  # None: the forward raised
        finally:
            call.leave()

    handle = model.register_forward_hook(after, prepend=True, always_call=True)
    call.start(model, args, kwargs)


def _removed_hook(*_: Any) -> None:
    """Never runs, since the upgrade removes it."""


class _Settings2:
    def __setstate__(self, state: dict[str, Any]) -> None:
        state["handle"].remove()
        settings = Settings.from_dict(state | vars(state["tally"]))
        if (receipt := state["receipt"]) is not None:
            settings.tally.add(receipt.size, receipt.reason)
        self.__dict__, self.__class__ = vars(settings), Settings  # type: ignore[assignment]


def _forward2(model: Any, previous: Any) -> Forward:
    """Adds the two methods that version 2 lacks. The model's stored state is loaded afterwards."""
    GetHead.install(model)
    Reduce.install(model)
    return Forward(model, previous)


_NAMES: dict[str, dict[str, Any]] = {
    "hooks": {"Settings": _Settings1, "_before": _before1, "_after": _removed_hook},
    "calls": {"notice_trl": _removed_hook},
    "methods": {"Forward": _forward2, "Generate": Generate, "Replicate": Replicate},
    "state": {
        "State": _Settings2,
        "Tally": types.SimpleNamespace,
        "Receipt": types.SimpleNamespace,
    },
}
for _name, _objects in _NAMES.items():
    _path = f"tokenloss.hf.{_name}"
    sys.modules[_path] = types.ModuleType(_path)
    vars(sys.modules[_path]).update(_objects)

# A model of version 1 may be pickled again before its first use. It then keeps its old names.
for _name, _object in _NAMES["hooks"].items():
    _object.__module__, _object.__qualname__ = "tokenloss.hf.hooks", _name
