"""What the engine and a backend say to each other.

These are named tuples so that the engine can slice them by token, autograd can save them, and
Triton kernels can take them whole.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tokenloss.backends.rows import TokenRows

FormatName = Literal["logits", "offsets", "exponentials", "unstored"]
"""How a block holds its numbers.

- logits: as the caller or a library matmul left them, before bias, scale, softcap and temperature.
- offsets: finished logits in fp16, less a base for each tile of classes. The base follows from the
  tile's largest logit, in `tops`. The likeliest classes then lie near 0, where fp16 is fine.
- exponentials: the fast path, in bf16. `triton/target_grad.py` has the algebra.
- unstored: nothing. Only the statistics come out of the fused matmul.
"""

Divisor = Tensor | float | None
"""What a sum over tokens is divided by. None stands for the number of live tokens."""

Kind = TypeVar("Kind", bound=type)

TILE = 128
"""Classes that share one base in a block of offsets."""

ROTATED, REFINED_TILES = 64, 16
"""For int8: columns that are rotated together, and tiles whose best logit is made exact."""


def traceable(kind: Kind) -> Kind:
    """Lets what a named tuple's `_replace` returns cross a graph break, which torch 2.11 cannot."""

    def replace(self: Any, **changes: Any) -> Any:
        values = list(self)
        for name, value in changes.items():
            values[places[name]] = value
        return kind(*values)

    places = {name: place for place, name in enumerate(kind._fields)}  # type: ignore[attr-defined]
    kind._replace = replace  # type: ignore[attr-defined]
    return kind


@traceable
class Shard(NamedTuple):
    """This rank's part of a vocabulary that is split over a process group."""

    group: str  # its name
    ranks: int
    vocab_start: int  # the class of this rank's first row
    widest: int  # the most rows that any rank stores
    stored: int  # the rows of all ranks, padding included
    vocab: int  # and without it


@traceable
class LogitsSource(NamedTuple):
    """The recipe `scale * (inputs @ weight.T + u @ b.T + bias)`, then the softcap.

    Without a weight, `inputs` are logits that already exist.
    """

    inputs: Tensor
    weight: Tensor | None
    bias: Tensor | None
    u: Tensor | None
    b: Tensor | None
    scale: float
    softcap: float | None
    classes: int  # rows of the weight, or columns of the logits, that are not padding
    dtype: torch.dtype  # of the matmul's operands
    class_weight: Tensor | None = None  # for `Stats.weighted_logit`
    shard: Shard | None = None
    meter: int = 0  # of the head whose matmuls are counted; see `tokenloss.meter`
    fingerprint: Tensor | None = None  # of the weight, or of existing logits; see `verified`

    @staticmethod
    def of_existing(logits: Tensor) -> "LogitsSource":
        return LogitsSource(
            inputs=logits,
            weight=None,
            bias=None,
            u=None,
            b=None,
            scale=1.0,
            softcap=None,
            classes=logits.shape[-1],
            dtype=logits.dtype,
        )

    @property
    def vocab(self) -> int:
        """The classes of all ranks."""
        return self.classes if self.shard is None else self.shard.vocab

    @property
    def vocab_start(self) -> int:
        return 0 if self.shard is None else self.shard.vocab_start

    @property
    def planned_classes(self) -> int:
        """The classes to plan for. Every rank has the same figure, and so makes the same plan."""
        return self.classes if self.shard is None else self.shard.widest

    @property
    def rank(self) -> int:
        """Of the low-rank term, or 0."""
        return 0 if self.b is None else self.b.shape[1]

    @property
    def leaves(self) -> tuple[Tensor | None, ...]:
        """What can get a gradient."""
        return self.inputs, self.weight, self.bias, self.u, self.b

    def detach(self, device: torch.device | None = None) -> "LogitsSource":
        fields: list[Any] = [x if x is None else x.detach().to(device) for x in self.leaves]
        fields += self[len(fields) : -1]
        fields.append(None if self.fingerprint is None else self.fingerprint.to(device))
        return LogitsSource(*fields)

    def span(self, block: "Block") -> slice:
        """This rank's rows of the weight that `block` covers."""
        start = block.vocab_start - (0 if self.shard is None else self.shard.vocab_start)
        return slice(start, start + block.classes)

    @property
    def stored_classes(self) -> int:
        """With the padding."""
        return self.inputs.shape[-1] if self.weight is None else self.weight.shape[0]


@traceable
class TokenInputs(NamedTuple):
    """What is known of each token beforehand. The target and the ids name distinct classes."""

    live: Tensor | None = None
    target: Tensor | None = None
    temperature: Tensor | None = None
    ids: Tensor | None = None  # [tokens, K], -1 for padding
    uniform: Tensor | None = None  # a random number, if the gradient is to be sampled
    # If set, the logits have two softmaxes. The soft one has this temperature, and serves the ids
    # or the teacher. The hard one has `temperature`, and serves every other statistic.
    soft_temperature: Tensor | None = None

    def soft(self) -> "TokenInputs":
        return TokenInputs(self.live, None, self.soft_temperature, self.ids)

    def hard(self) -> "TokenInputs":
        return TokenInputs(self.live, self.target, self.temperature)


@traceable
class Stats(NamedTuple):
    """A few numbers for each token, or the gradient of a loss with respect to them."""

    logprob: Tensor | None = None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    mean_logit: Tensor | None = None
    weighted_logit: Tensor | None = None  # the mean of class_weight * logit
    id_logprobs: Tensor | None = None
    rest_logprob: Tensor | None = None  # of all classes but the target and the ids
    divergence: Tensor | None = None
    argmax: Tensor | None = None
    top: Tensor | None = None  # its logit, by which ranks settle the argmax
    # The rest is for the gradient. logsumexp is split in two so that large logits lose no digits.
    row_offset: Tensor | None = None
    log_total: Tensor | None = None
    teacher_row_offset: Tensor | None = None
    teacher_log_total: Tensor | None = None
    dlogp_sum: Tensor | None = None  # see `divergences.terms`
    soft_row_offset: Tensor | None = None
    soft_log_total: Tensor | None = None

    def soft(self) -> "Stats":
        """Those of the soft softmax, where there are two. See `TokenInputs.soft_temperature`."""
        own = {name: getattr(self, name) for name in _SOFT_FIELDS}
        return Stats(row_offset=self.soft_row_offset, log_total=self.soft_log_total, **own)

    def hard(self) -> "Stats":
        return self._replace(**dict.fromkeys((*_SOFT_FIELDS, "soft_row_offset", "soft_log_total")))

    def of_teacher(self) -> "Stats":
        return Stats(row_offset=self.teacher_row_offset, log_total=self.teacher_log_total)


_SOFT_FIELDS = (
    "id_logprobs",
    "rest_logprob",
    "divergence",
    "dlogp_sum",
    "teacher_row_offset",
    "teacher_log_total",
)


class Divergence(NamedTuple):
    """How two distributions are compared.

    With "soft" the teacher holds probabilities. They are smoothed by `beta`, and then multiplied by
    the teacher's `class_weight`.
    """

    kind: Literal["soft", "forward", "reverse", "jensen_shannon", "total_variation"]
    beta: float = 0.5


class ClippedPolicy(NamedTuple):
    """The settings of `policy_loss`, as its kernel takes them. Numbers may be 0-d tensors."""

    method: str  # "reinforce", "ppo" or "cispo"
    low: Any
    high: Any
    dual_clip: Any  # None for no bound
    kl_coef: Any  # None for 0


class Block(NamedTuple):
    """Logits, or their gradient, for some tokens and a run of classes."""

    format: FormatName
    values: Tensor  # [rows, columns]; columns past `classes` are padding
    classes: int
    vocab: int  # classes in all blocks together
    vocab_start: int = 0  # the class of column 0
    places: Tensor | None = None  # each token's row of `values`, when they are not in order
    tops: Tensor | None = None  # for offsets: the largest logit of each tile
    scale: float = 1.0
    softcap: float | None = None
    bias: Tensor | None = None
    class_weight: Tensor | None = None
    measured: bool = False  # its statistics came out of the matmul
    row_limit: Tensor | None = None  # 0-d; a fused matmul may leave the rows from there unfilled
    # For offsets that are read at another temperature: the one at which they were stored.
    stored_temperature: Tensor | None = None


class HardTerm(NamedTuple):
    """A second, measured softmax of the same logits. Its gradient is added to the first's."""

    block: Block
    token_inputs: TokenInputs
    stats: Stats
    stat_grads: Stats


class Remainder(NamedTuple):
    """For each row, `amount` times the row of `table` that belongs to its target."""

    amount: Tensor
    target: Tensor
    vocab_start: int  # the class of the table's row 0; other ranks' classes add nothing
    table: Tensor


class Factors(NamedTuple):
    """What each row of a block of exponentials must be multiplied by, to be the gradient.

    The target's entry is rounded to bf16, and the two matmuls make up for that in their own ways.
    """

    by_class: Tensor  # makes the target's entry exact, which outweighs the others in dW
    by_token: Tensor  # is exact for the others, and leaves a remainder of the target's
    remainder: Tensor
    scaled_inputs: Tensor | None  # `by_class[:, None] * inputs`, if it was asked for


class Selection(NamedTuple):
    """What `Backend.select` fills. Its vectors may have more rows than there are tokens."""

    live_count: Tensor  # 0-d
    order: Tensor | None  # each row's token, if the live ones are to come first
    token_inputs: TokenInputs
    weights: tuple[Tensor, ...]  # divided, and 0 for the masked tokens


class Int8Basis(NamedTuple):
    """How one operand of a matmul is transformed before it is quantised. All are `[width]`."""

    centre: Tensor
    factors: Tensor  # The other operand's are their reciprocals.
    other_centre: Tensor


class Int8Rows(NamedTuple):
    """Rows i and j of two of these have the product `scale_i * scale_j * dot + term_i + term_j`."""

    integers: Tensor  # int8, padded to a multiple of `ROTATED` columns
    scales: Tensor
    terms: Tensor


class Int8Operands(NamedTuple):
    inputs: Int8Rows
    weight: Int8Rows


class Sparse(NamedTuple):
    """`[tokens, K]` entries of a block. An empty slot's column is the count of classes."""

    columns: Tensor
    amounts: Tensor


class SupportTable(NamedTuple):
    """Each token's support in K columns, and then its target in one more, if there are targets."""

    ordered: Tensor  # [tokens, K], the support in ascending order
    classes: Tensor  # of each column, or -1 for padding, a repeat and a masked token
    shifts: Tensor  # to add to the columns' logits: 0, -inf for no class, or NaN for a bad token
    is_bad: Tensor  # [tokens]: it is live, and has an id outside the vocabulary or no class at all
    target: Tensor | None  # [tokens], the target's column


class Outer(NamedTuple):
    """The outer product of two vectors."""

    rows: Tensor
    columns: Tensor


class SparseProducts(Protocol):
    """Products with a sparse gradient G, whose last slot in each row is the target's."""

    def by_token(self, table: Tensor, out: Tensor, outer: Outer | None) -> None:
        """`out = G @ table + outer`."""

    def by_class(self, table: Tensor, out: Tensor, outer: Outer | None, add: bool = False) -> None:
        """`out = G.T @ table + outer`, or with `add`, `out +=` the same, rounded once."""


class Backend(Protocol):
    """Computes one block at a time. Masked rows give zeros, and a bad target or id gives NaN."""

    name: str
    rounded_sums: tuple[int, int]
    """How many chunks are summed straight into a 16-bit weight gradient: usually, and at most."""
    work_worth_skipping: float
    """Masked tokens are skipped if tokens x width x classes is at least this."""
    multiply: Callable[..., None]
    """`matmul.multiply`, within the backend's room."""
    policy_loss: Callable[..., Sequence[Tensor]] | None
    """A kernel for a `ClippedPolicy`. Without one, autograd differentiates the formula."""

    def scratch_bytes(
        self, sides: Sequence[LogitsSource], is_paired: bool, samples: int | None
    ) -> tuple[int, int]:
        """The least room that its temporaries need, and the room in which they are fastest."""

    def within(self, room: int, strip_rows: int | None) -> "Backend":
        """The same backend, whose temporaries take at most `room` bytes."""

    def fuses(self, head: LogitsSource) -> bool:
        """Whether `project` and `fix_target_grad` can serve this head. They need not exist."""

    def gradient_dtype(self, head: LogitsSource) -> torch.dtype:
        """The dtype in which the logits' gradient enters this head's matmuls."""

    def select(
        self,
        token_inputs: TokenInputs,
        ignore_index: int | None,
        weights: Sequence[Any],
        divisor: Divisor,
        tokens: int,
        out: Selection,
    ) -> None:
        """Count the live tokens, copy their inputs, and divide `weights`.

        A weight is a number, or has one for each token. Nothing is read back from the device.
        """

    def weighted_sum(
        self, fields: Sequence[str], stats: Stats, weights: Stats, z_weight: Tensor | None
    ) -> Tensor:
        """The sum of these fields times their weights, and of `z_weight * logsumexp**2`.

        That last term's gradient is added to `weights.logsumexp`.
        """

    def int8_bases(
        self, inputs: Tensor, live: Tensor | None, weight: Tensor
    ) -> tuple[Int8Basis, Int8Basis]:
        """How to transform the hidden states, and the weight. Masked rows play no part."""

    def quantize(self, matrix: Tensor, basis: Int8Basis) -> Int8Rows:
        """Centre, balance and rotate the rows, and round them to int8."""

    def softmax(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        measure: bool,
        stat_grads: Stats | None = None,
        out: Block | None = None,
        hard: HardTerm | None = None,
    ) -> None:
        """Fill `stats` if `measure`. Then, given `stat_grads`, write the logits' gradient to `out`.

        `out` may share the block's memory.
        """

    def divergence(
        self,
        block: Block,
        teacher: Block,
        divergence: Divergence,
        token_inputs: TokenInputs,
        stats: Stats,
        measure: bool,
        stat_grads: Stats | None = None,
        out: Block | None = None,
        hard: HardTerm | None = None,
    ) -> None:
        """The same for two distributions."""

    def draw(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        generator: torch.Generator | None,
    ) -> None:
        """Fill `token_inputs.target` with a draw from each row's softmax, and then `stats`.

        If the matmul has measured the block already, this fills only `stats.logprob`.
        """

    def sparsify(self, block: Block, token_inputs: TokenInputs, out: Sparse) -> None:
        """Fill `out` with an unbiased sample of the block's values, less the target's."""

    def dots(
        self,
        inputs: Tensor,
        weight: Tensor,
        rows: Tensor | None,
        ids: Tensor,
        dtype: torch.dtype,
        room: int,
    ) -> Tensor:
        """`out[i, k] = inputs[rows[i]] @ weight[ids[i, k]]`, or 0 where the id is not a row.

        If `rows` is None, `rows[i]` is i. The operands are rounded to `dtype`, as for a
        matmul. Temporaries take up to `room` bytes.
        """

    def support_table(self, ids: Tensor, token_inputs: TokenInputs, vocab: int) -> SupportTable:
        """`ids` are `[tokens, K]`, with -1 for padding. A masked token's may hold anything."""

    def sampled_products(
        self,
        samples: Sparse,
        format: FormatName,
        head: LogitsSource,
        token_inputs: TokenInputs,
        stats: Stats,
        stat_grads: Stats,
    ) -> SparseProducts:
        """G is the samples times their row's factor, and the target's entry.

        If `format` is "exponentials", the samples were drawn from such a block. Otherwise they were
        drawn from the logsumexp's gradient. In the matrices that G multiplies, a masked token's row
        must be 0.
        """

    def listed_products(self, ids: Tensor, grads: Tensor, head: LogitsSource) -> SparseProducts:
        """G has `grads` at `ids`, which are distinct in each row.

        An id that is not a row of the head, or whose gradient is 0, makes no entry. A token without
        entries may have anything in a table.
        """

    def sparse_bytes(self, head: LogitsSource, tokens: int, count: int) -> int:
        """What those products may allocate, with `count` samples for each token."""

    def scale_rows(
        self,
        values: Tensor,
        out: Tensor,
        factor: Tensor | None = None,
        live: Tensor | None = None,
        plus: Remainder | None = None,
        sources: Tensor | None = None,
        places: Tensor | None = None,
    ) -> None:
        """`out[places] = factor * values[sources] + plus`, or 0 for a row that is not live.

        The factor is 0-d, or one for each row. If no row moves, `out` may be `values`.
        """

    def checksums(self, bits: Tensor, places: Tensor | None, out: Tensor, room: int | None) -> None:
        """Of each row of an integer matrix, or of the rows `places`. See `checksums.py`.

        `out` is `[rows, spans]`. `room` limits the temporaries, in bytes.
        """

    def swap_rows(self, matrix: Tensor, order: Tensor, count: Tensor) -> None:
        """Exchange rows, so that those in `order[:count]` come first. A second call undoes it.

        `order` and the 0-d `count` are as `select` leaves them.
        """

    project: Callable[..., None]
    """The fused matmul, which writes the formats other than "logits". See `triton/project.py`."""

    def fix_target_grad(
        self,
        block: Block,
        token_inputs: TokenInputs,
        stats: Stats,
        stat_grads: Stats,
        upstream: Tensor | None,
        inputs: "TokenRows | None",
    ) -> Factors:
        """Write each target's entry into a block of exponentials, and find the rows' factors."""


def filled(field: Tensor | None) -> Tensor:
    """An optional tensor that the call's spec guarantees, such as a statistic that it asked for."""
    assert field is not None
    return field


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which numbers of `dtype` are summed and reported."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def padded(classes: int) -> int:
    """A block's stride. Matmuls and kernels are fast on aligned rows, whatever the vocabulary."""
    return -(-classes // 64) * 64
