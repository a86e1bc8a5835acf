"""A plug-in for Axolotl."""

import logging
from typing import Any

from pydantic import BaseModel

from tokenloss import hf
from tokenloss.integrations._interface import Framework

__all__ = ["Plugin"]

_AXOLOTL = Framework("axolotl", ("0.21.0",))
_BASE = "axolotl.integrations.base:BasePlugin"
_BasePlugin: Any = _AXOLOTL.find(_BASE)
_AXOLOTL.find(f"{_BASE}.post_model_load", ("self", "cfg", "model"))
_AXOLOTL.find(f"{_BASE}.get_input_args", ("self",))

# Each of these settings replaces the model's loss with one that cannot take lazy logits.
_OTHER_LOSSES = ("cut_cross_entropy", "liger_fused_linear_cross_entropy", "liger_cross_entropy")
_LOG = logging.getLogger("axolotl.tokenloss")  # Axolotl shows only the loggers under its name.


class _Settings(BaseModel):
    tokenloss: dict[str, Any] | None = None


class Plugin(_BasePlugin):
    """Gives lazy logits to every model that Axolotl loads. Name it under `plugins` in the config.

    The config's `tokenloss` section holds keywords for `tokenloss.hf.enable`, such as `strict` and
    `memory_budget`.
    """

    _logged: hf.Status | None = None

    def get_input_args(self) -> str:
        return f"{__name__}.{_Settings.__name__}"

    def post_model_load(self, cfg: Any, model: Any) -> None:
        for name in _OTHER_LOSSES:
            if cfg.get(name):
                raise ValueError(
                    f"{name} is {cfg.get(name)}, but tokenloss computes the same loss. Remove "
                    f"either {name} or the tokenloss plug-in from the config."
                )
        hf.enable(model, **(cfg.get("tokenloss") or {}))
        self._logged = None

    def post_train(self, cfg: Any, model: Any) -> None:
        if (status := hf.status(model)) != self._logged:  # Axolotl calls this twice for each run.
            _LOG.info("tokenloss: %s", status)
        self._logged = status
