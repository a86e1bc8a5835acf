"""Cross-entropy against hard labels."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from torch import Tensor, nn

from tokenloss.backends.protocol import filled
from tokenloss.checks import check_bool, check_constant, check_floating, check_integer, check_number
from tokenloss.engine.spec import WeightedSum
from tokenloss.logits import Logits, describe_head
from tokenloss.losses.keywords import (
    CrossEntropyKeywords,
    CrossEntropySettings,
    LinearCrossEntropyKeywords,
    LinearKeywords,
    ReductionName,
    StatNames,
)
from tokenloss.losses.statistics import TokenStats, publish, requested
from tokenloss.losses.support import tokens_of
from tokenloss.tokens import Tokens

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it from Python 3.11

Result = TypeVar("Result")


@overload
def cross_entropy(  # type: ignore[overload-overlap]
    logits: Logits | Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    return_stats: tuple[()] = (),
    **options: "Unpack[CrossEntropyKeywords]",
) -> Tensor: ...
@overload
def cross_entropy(
    logits: Logits | Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    return_stats: StatNames,
    **options: "Unpack[CrossEntropyKeywords]",
) -> tuple[Tensor, TokenStats]: ...
def cross_entropy(
    logits: Logits | Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: ReductionName = "mean",
    normalizer: float | Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    temperature: float | Tensor = 1.0,
    shift: bool = False,
    return_stats: StatNames = (),
    support: Tensor | None = None,
) -> Tensor | tuple[Tensor, TokenStats]:
    """`-log_softmax(logits / temperature)[target]`, over the live tokens.

    Args:
        logits: `[..., V]`, a tensor or a `Logits`.
        target: `[...]`, of any integer dtype.
        mask: `[...]`. A token is live if this is non-zero and its target is not `ignore_index`.
            Others give 0 and get no gradient, whatever their inputs hold.
        token_weight: `[...]`; multiplies each token's loss, and leaves the divisor alone.
        weight: `[V]`, for each class, as in `F.cross_entropy`.
        ignore_index: the target of tokens that do not count.
        reduction: `"mean"` over the live tokens (0 if there are none), `"sum"` or `"none"`.
        normalizer: replaces the mean's divisor, for gradient accumulation.
        label_smoothing: as in `F.cross_entropy`.
        z_loss: adds `z_loss * logsumexp**2` for each token.
        temperature: a positive number, or `[...]` aligned with the logits.
        shift: scores position t against target t + 1. `mask`, `token_weight` and `support` shift
            too.
        return_stats: any of `"entropy"`, `"mean_logit"` and `"argmax"`.
        support: `[..., K]` class ids, with -1 for padding. Each token's softmax is then over these
            classes and its target, each counted once, and only their rows of the head are read.
            Label smoothing spreads over the same classes.

    Returns:
        The loss in float32 or, with `return_stats`, the loss and a detached `TokenStats`.

    >>> import torch
    >>> from tokenloss import linear
    >>> hidden, head = torch.randn(2, 5, 16), torch.zeros(100, 16)
    >>> cross_entropy(linear(hidden, head), torch.randint(100, (2, 5))).exp().round()
    tensor(100.)
    """
    smoothing = check_number("label_smoothing", label_smoothing, least=0, most=1)
    z_loss = check_number("z_loss", z_loss, least=0)
    names = requested("return_stats", return_stats)
    check_integer("target", target, " For probabilities, use soft_cross_entropy.")
    tokens = tokens_of(
        logits,
        target,
        support,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        shift=shift,
    )
    scales = None if token_weight is None else tokens.per_token("token_weight", token_weight)

    def scaled(factor: float) -> Tensor | float:
        return tokens.number(factor) if scales is None else factor * scales

    stat_grads, mass = {"logprob": scaled(smoothing - 1)}, None
    if weight is not None:
        class_weight = checked_class_weight(weight, tokens)
        mass = tokens.blank(class_weight[filled(tokens.target).clamp(0, len(class_weight) - 1)])
        stat_grads["logprob"] = stat_grads["logprob"] * mass
        if smoothing:
            stat_grads["logsumexp"] = scaled(smoothing) * tokens.weigh_classes(class_weight)
            stat_grads["weighted_logit"] = scaled(-smoothing)
    elif smoothing:
        stat_grads.update(logsumexp=scaled(smoothing), mean_logit=scaled(-smoothing))

    if z_loss:  # The engine adds this term's gradient to that of the logsumexp.
        stat_grads.setdefault("logsumexp", 0.0)
    fields, per_token = tuple(stat_grads), tuple(stat_grads.values())
    objective = WeightedSum(fields, has_z_loss=z_loss > 0)
    per_token = (*per_token, scaled(z_loss)) if z_loss else per_token
    spec = tokens.spec(fields, names if return_stats else ())
    loss, stats = tokens.reduce(
        spec, objective, per_token, reduction, normalizer, mass, bool(return_stats)
    )
    return (loss, publish(stats, names, tokens, detach=True)) if return_stats else loss


def checked_class_weight(weight: Tensor, tokens: Tokens) -> Tensor:
    """`weight` for the classes of all ranks, without padding, on the logits' device."""
    check_floating("weight", weight)
    check_constant("weight", weight)
    source = tokens.source
    stored = source.stored_classes if source.shard is None else source.shard.stored
    if weight.dim() != 1 or len(weight) not in (source.vocab, stored):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must have one entry for each of the "
            f"{source.vocab} classes. To weight tokens, use token_weight."
        )
    return weight.detach()[: source.vocab].to(tokens.device, tokens.dtype).contiguous()


_LINEAR_OPTIONS = tuple(LinearKeywords.__annotations__)


@overload
def linear_cross_entropy(  # type: ignore[overload-overlap]
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: tuple[()] = (),
    **options: "Unpack[LinearCrossEntropyKeywords]",
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: StatNames,
    **options: "Unpack[LinearCrossEntropyKeywords]",
) -> tuple[Tensor, TokenStats]: ...
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, TokenStats]:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, in PyTorch's spelling.

    Takes the keyword arguments of both `linear` and `cross_entropy`. PyTorch's `options` may only
    be None.
    """
    if options.pop("options", None) is not None:
        raise TypeError("options sets PyTorch's own chunking. Give a memory_budget in its place.")
    head = {name: options.pop(name) for name in _LINEAR_OPTIONS if name in options}
    if options.get("ignore_index", 0) is None:  # PyTorch's way to ask for the default
        del options["ignore_index"]
    logits: Any = describe_head(input, linear_weight, linear_bias, **head)  # They are used at once.
    return cross_entropy(logits, target, **options)


class CrossEntropyLoss(nn.Module, Generic[Result]):
    """`cross_entropy` as a module. What changes with each batch is passed to the call.

    >>> import torch
    >>> CrossEntropyLoss(reduction="sum")(torch.zeros(2, 1), torch.tensor([0, 0]))
    tensor(0.)
    """

    weight: Tensor | None

    @overload
    def __init__(
        self: "CrossEntropyLoss[Tensor]",
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        return_stats: tuple[()] = (),
        **settings: "Unpack[CrossEntropySettings]",
    ) -> None: ...
    @overload
    def __init__(
        self: "CrossEntropyLoss[tuple[Tensor, TokenStats]]",
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        return_stats: StatNames,
        **settings: "Unpack[CrossEntropySettings]",
    ) -> None: ...
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: ReductionName = "mean",
        normalizer: float | Tensor | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        temperature: float | Tensor = 1.0,
        shift: bool = False,
        return_stats: StatNames = (),
    ) -> None:
        super().__init__()
        check_bool("shift", shift)
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction, self.normalizer = ignore_index, reduction, normalizer
        self.label_smoothing, self.z_loss, self.temperature = label_smoothing, z_loss, temperature
        self.shift, self.return_stats = shift, return_stats

    @overload
    def forward(
        self,
        logits: Logits | Tensor,
        target: Tensor,
        *,
        ignore_index: int = ...,
        **options: "Unpack[CrossEntropyKeywords]",
    ) -> Result: ...
    @overload
    def forward(  # type: ignore[overload-overlap]
        self,
        logits: Logits | Tensor,
        target: Tensor,
        *,
        ignore_index: int = ...,
        return_stats: tuple[()],
        **options: "Unpack[CrossEntropyKeywords]",
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        logits: Logits | Tensor,
        target: Tensor,
        *,
        ignore_index: int = ...,
        return_stats: StatNames,
        **options: "Unpack[CrossEntropyKeywords]",
    ) -> tuple[Tensor, TokenStats]: ...
    def forward(self, logits: Logits | Tensor, target: Tensor, **options: Any) -> Any:
        """Takes any keyword argument of `cross_entropy`, over the module's own."""
        settings: dict[str, Any] = {name: getattr(self, name) for name in _SETTINGS}
        return cross_entropy(logits, target, **{**settings, **options})

    if TYPE_CHECKING:
        __call__ = forward


_SETTINGS = (
    "weight",
    "ignore_index",
    "reduction",
    "normalizer",
    "label_smoothing",
    "z_loss",
    "temperature",
    "shift",
    "return_stats",
)
