"""Adds `tokenloss` to the backends of verl's fused kernels.

verl imports this module in each of its processes, through the `verl.plugins` entry point. It
changes nothing for a model that is configured with another backend.
"""

from typing import Any

from torch import nn

from tokenloss import hf
from tokenloss.checks import check_bool
from tokenloss.hf.method import Method
from tokenloss.integrations._interface import Framework
from tokenloss.losses.statistics import token_stats

__all__: list[str] = []

_VERL = Framework("verl", ("0.9.1",))
_PATCHES = "verl.models.transformers.monkey_patch"
_stock_patch = _VERL.find(
    f"{_PATCHES}:patch_forward_with_backends",
    ("model", "use_fused_kernels", "fused_kernels_backend"),
)
_Output = _VERL.find(
    "verl.models.transformers.dense_common:CausalLMOutputForPPO", including=("log_probs", "entropy")
)


def _patch_forward(
    model: nn.Module, use_fused_kernels: bool = False, fused_kernels_backend: str | None = None
) -> None:
    if fused_kernels_backend != "tokenloss":
        _stock_patch(model, use_fused_kernels, fused_kernels_backend)
        return
    check_bool("use_fused_kernels", use_fused_kernels)
    if not use_fused_kernels:
        raise ValueError(
            "impl_backend is 'tokenloss', but use_fused_kernels is False. Set "
            "use_fused_kernels=True for this model."
        )
    hf.enable(model, strict=True)
    _Forward.install(model)


class _Forward(Method):
    """Returns logprobs and entropy in place of logits, as verl's engines then expect.

    verl's own backends read only the head's weight. This one runs the model's own forward, so that
    the model's scale, softcap and bias all count.
    """

    name = "forward"

    def __call__(
        self,
        input_ids: Any = None,
        *args: Any,
        labels: Any = None,
        shift_labels: Any = None,
        temperature: float = 1.0,
        **kwargs: Any,
    ) -> Any:
        if shift_labels is None:
            if labels is None and input_ids is None:
                raise ValueError("input_ids, labels and shift_labels are all None. Pass one.")
            shift_labels = (input_ids if labels is None else labels).roll(-1, -1)
        output = self.original(self.model, (input_ids, *args), kwargs | {"return_dict": True})
        stats = token_stats(output.logits, shift_labels, stats=["entropy"], temperature=temperature)
        others = {x: output.get(x) for x in ("past_key_values", "hidden_states", "attentions")}
        return _Output(log_probs=stats.logprob, entropy=stats.entropy, **others)


_VERL.module(_PATCHES).patch_forward_with_backends = _patch_forward
