"""A loss for torchtitan, and the override that selects it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenloss.integrations._interface import Framework
from tokenloss.integrations._shadow import Shadow
from tokenloss.lazy.observer import Observer
from tokenloss.logits import linear
from tokenloss.losses.cross_entropy import cross_entropy

__all__ = ["fused_loss"]

_TITAN = Framework("torchtitan", ("0.4.0",))
_LOSSES = "torchtitan.components.loss"
_Chunked: Any = _TITAN.find(f"{_LOSSES}:ChunkedLossWrapper")
_CrossEntropy = _TITAN.find(f"{_LOSSES}:CrossEntropyLoss")
_IGNORE_INDEX = _TITAN.find(f"{_LOSSES}:IGNORE_INDEX")
_TITAN.find(
    f"{_LOSSES}:ChunkedLossWrapper.__call__",
    ("self", "pred", "labels", "global_loss_token_counts", "loss_inputs"),
)
_override = _TITAN.find("torchtitan.config.override:override", including=("target", "fqns"))
_mesh_group = _TITAN.find("torchtitan.distributed.spmd_types:spmd_mesh_group")
_Axis = _TITAN.find("torchtitan.distributed.parallelism_context:MeshAxisName")
_matmul = _TITAN.find(
    "torchtitan.models.common.linear:Linear._linear", ("self", "input", "weight", "bias")
)


@_override(
    target=_TITAN.find(f"{_LOSSES}:BaseLoss.Config"),
    fqns=["loss"],
    description="Fuses the cross-entropy with the head, through tokenloss.",
)
def fused_loss(config: Any, *, memory_budget: int | str | None = None) -> Any:
    """The config of a fused cross-entropy. Name this function after `--override`.

    Args:
        config: the recipe's loss, a `CrossEntropyLoss.Config`, alone or in a `ChunkedLossWrapper`.
        memory_budget: as for `tokenloss.linear`.
    """
    inner = config.loss_fn if type(config) is _Chunked.Config else config
    if type(inner) is not _CrossEntropy.Config:
        raise TypeError(
            f"The recipe's loss is a {type(inner).__qualname__}, but tokenloss replaces only "
            "CrossEntropyLoss. Leave this override out."
        )
    return _FusedLoss.Config(num_chunks=1, loss_fn=inner, memory_budget=memory_budget)


class _FusedLoss(_Chunked):
    """Runs the base class on one chunk, while the head's matmul gives lazy logits.

    The base class looks after FSDP. The head's own forward still runs, with any softcap in it.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(_Chunked.Config):
        memory_budget: int | str | None = None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.loss_fn = self._loss
        self.memory_budget = config.memory_budget

    def set_lm_head(self, lm_head: Any) -> None:
        if getattr(type(lm_head), "_linear", None) is not _matmul:
            raise TypeError(
                f"lm_head is a {type(lm_head).__name__}, whose matmul is not that of torchtitan's "
                "Linear. Leave the head unconverted, or leave the tokenloss override out."
            )
        super().set_lm_head(lm_head)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shadow = Shadow(self.lm_head, "_linear", self._lazy_logits)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            shadow.lift()

    def _lazy_logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        split: dict[str, Any] = {}
        if (group := _mesh_group(_Axis.TP)) is not None:
            split = {"group": group, "shard_sizes": [len(weight)] * group.size()}
            if hidden.requires_grad:  # Each rank gets the whole gradient, and torchtitan adds them.
                hidden = hidden.view_as(hidden)
                hidden.register_hook(lambda gradient: gradient / group.size())
        logits = linear(hidden, weight, bias, memory_budget=self.memory_budget, **split)
        logits._root.observer, logits._root.is_output = Observer(strict=True), True
        return logits  # type: ignore[return-value]

    @staticmethod
    def _loss(
        logits: Tensor, labels: Tensor, token_count: Tensor | None, **_: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss = cross_entropy(logits, labels, ignore_index=_IGNORE_INDEX, reduction="sum")
        return loss if token_count is None else loss / token_count, {}
