"""Whether a frozen head should stream its per-token results, or wait for backward.

A stream takes two matmuls for every live token. Waiting takes one, and two more for each token that
gets a gradient. So waiting pays if fewer than half do, and a training loop's last step shows that.
"""

import weakref

import torch
from torch import Tensor

from tokenloss.backends.protocol import filled
from tokenloss.engine.plan import Plan
from tokenloss.engine.spec import LossSpec
from tokenloss.engine.table import Count
from tokenloss.torch_compat import has_saved_tensor_hooks


class Forecast:
    """What the last backward through one weight was given."""

    def __init__(self) -> None:
        self._was_sparse: Count | None = None

    def waiting_pays(self) -> bool:
        return self._was_sparse is not None and bool(self._was_sparse.read())

    def note(self, live: Tensor | None, upstream: Tensor) -> None:
        votes = torch.where(upstream != 0, 1, -1)
        self._was_sparse = Count((votes if live is None else votes * live).sum() < 0)


_forecasts: "weakref.WeakKeyDictionary[torch.UntypedStorage, Forecast]" = (
    weakref.WeakKeyDictionary()
)


def forecast_for(spec: LossSpec, plan: Plan) -> Forecast | None:
    """None if this call has no such choice. A checkpoint's two runs must choose alike."""
    if plan.is_scalar or plan.mode != "eager" or plan.schedules[0] != "stream":
        return None
    if not plan.may_wait(spec.tokens, spec.student.inputs.device) or has_saved_tensor_hooks():
        return None
    return _forecasts.setdefault(filled(spec.student.weight).untyped_storage(), Forecast())
