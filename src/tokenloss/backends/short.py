"""What the engine and a backend say to each other about short calls. See `engine/short.py`."""

from typing import NamedTuple, Protocol

from torch import Tensor

from tokenloss.backends.protocol import Backend, Block, Divisor, LogitsSource, Stats, TokenInputs


class Labels(NamedTuple):
    """A loss's flat inputs. A token is live if `mask` holds and its target is not ignored."""

    target: Tensor
    ignore_index: int
    mask: Tensor | None
    temperature: Tensor | None
    divisor: Divisor


class ClippedPolicy(NamedTuple):
    """The settings and flat inputs of `policy_loss`. Masked tokens' inputs may hold anything."""

    method: str  # "reinforce", "ppo" or "cispo"
    low: float
    high: float
    dual_clip: float  # inf for no bound
    kl_coef: float
    advantage: Tensor
    old: Tensor | None
    ref: Tensor | None
    weight: Tensor | None


class Kept(NamedTuple):
    """What a short forward leaves for its backward. The rows are the tokens and some padding."""

    inputs: Tensor  # the hidden states in bf16, with zeros for the masked tokens
    exponentials: Tensor
    # All the small vectors. Its dtype is int32, so hooks that compress saved floats leave it alone.
    table: Tensor
    order: Tensor | None  # each row's token, if the live ones were put first


class ShortCalls(Protocol):
    """Whole losses in a fixed, short list of launches."""

    work_worth_skipping: float
    """Masked tokens are skipped if tokens x width x classes is at least this."""

    def forward(
        self,
        head: LogitsSource,
        labels: Labels,
        policy: ClippedPolicy | None,
        order: Tensor | None,
        live_count: Tensor | None,
        keeps: bool,
    ) -> tuple[tuple[Tensor, ...], Kept]:
        """The cross-entropy alone or, given a `policy`, the fields of a `PolicyOutput`.

        The head's operands are contiguous, and its weight is bf16 and has no padding.
        """

    def backward(
        self,
        head: LogitsSource,
        kept: Kept,
        has_temperature: bool,
        live_count: int | None,
        upstream: Tensor,
        d_inputs: Tensor | None,
        d_weight: Tensor | None,
        adds: bool,
    ) -> None:
        """Fill the gradients or, with `adds`, add to `d_weight`. A `live_count` is above 0."""

    def unpack(
        self, head: LogitsSource, table: Tensor, has_temperature: bool
    ) -> tuple[TokenInputs, Stats, Tensor]:
        """The vectors in `Kept.table`. The last is the loss's gradient for each logprob."""

    def weigh(self, labels: Labels) -> tuple[TokenInputs, Stats]:
        """A copy of the labels, and the cross-entropy's gradient for each token's logprob."""

    def dense(
        self, logits: Block, token_inputs: TokenInputs, stat_grads: Stats, out: Block | None
    ) -> Tensor:
        """The cross-entropy of existing logits, given what `weigh` returns.

        If there is an `out`, the logits' gradient is written to it.
        """


class ShortBackend(Backend, Protocol):
    short: ShortCalls
