"""The launches of a short call: the fast path on one block, at the least cost to the host.

The arithmetic is that of the general path, whose kernels and device functions run here too.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.matmul import multiply
from tokenloss.backends.protocol import (
    TILE,
    Block,
    LogitsSource,
    Stats,
    TokenInputs,
    filled,
    padded,
)
from tokenloss.backends.short import ClippedPolicy, Kept, Labels
from tokenloss.backends.triton import objectives
from tokenloss.backends.triton.launch import FUSING, Launches, remembering
from tokenloss.backends.triton.matmul import Partials, prepare
from tokenloss.backends.triton.numerics import narrow
from tokenloss.backends.triton.objectives import read_labels
from tokenloss.backends.triton.project import combine, multiply_in_range, pick
from tokenloss.backends.triton.softmax import softmax
from tokenloss.backends.triton.target_grad import copy_row, fix_row
from tokenloss.backends.triton.tiling import Card, Tiling
from tokenloss.backends.triton.views import BlockView, view_of

_STEP = tl.constexpr(1024)


class _Table(NamedTuple):
    """The parts of `Kept.table`: tensors, or only their addresses, which are faster to make."""

    target: Any
    live: Any
    span: Any
    temperature: Any
    picked: Any
    row_offset: Any
    log_total: Any
    logprob: Any
    entropy: Any
    dlogprob: Any
    factor: Any
    remainder: Any
    sums: Any  # These three have a column for each tile of classes.
    tops: Any
    moments: Any

    @classmethod
    def of(cls, memory: Tensor, classes: int, as_addresses: bool) -> "_Table":
        """`memory` is `[parts, room]` in int32. A part takes one row of it, or several."""
        starts = _starts(classes)
        if as_addresses:
            address, step = memory.data_ptr(), 4 * memory.shape[1]
            return cls(*[address + start * step for start in starts[:-1]])
        cuts = [start * memory.shape[1] for start in starts[1:-1]]
        target, live, span, *rest = memory.view(-1).view(torch.float32).tensor_split(cuts)
        return cls(target.view(torch.int64), live.view(torch.bool), span.view(torch.int32), *rest)

    def token_inputs(self, has_temperature: bool) -> TokenInputs:
        return TokenInputs(self.live, self.target, self.temperature if has_temperature else None)

    def stats(self, has_entropy: bool = False) -> Stats:
        entropy = self.entropy if has_entropy else None
        return Stats(
            self.logprob, entropy=entropy, row_offset=self.row_offset, log_total=self.log_total
        )


@functools.cache
def _starts(classes: int) -> list[int]:
    """The first row of each part, and then the count of rows. The int64 targets take two."""
    tiles = -(-classes // TILE)
    return [0, *itertools.accumulate([2, *[1] * (len(_Table._fields) - 4), tiles, tiles, tiles])]


class TritonShortCalls:
    """See `ShortCalls`."""

    weigh = staticmethod(objectives.weigh)

    def __init__(self, device: torch.device, card: Card, tiling: Tiling) -> None:
        # About 1.7 ms of matmuls. Below that, skipping costs the host more than it saves the GPU.
        self.work_worth_skipping = card.cores * (1.4e9 if tiling.has_tma else 3.5e8)
        self._device, self.tiling = device.index, tiling
        self._launches: dict[tuple, Launches] = {}

    def forward(
        self,
        head: LogitsSource,
        labels: Labels,
        policy: ClippedPolicy | None,
        order: Tensor | None,
        live_count: Tensor | None,
        keeps: bool,
    ) -> tuple[tuple[Tensor, ...], Kept]:
        inputs, weight, tokens = head.inputs, filled(head.weight), labels.target.shape[0]
        (classes, width), has_entropy = weight.shape, policy is not None
        rows = _rounded(tokens, tokens)
        staged = weight.new_empty(rows, width)
        values = weight.new_empty(rows, padded(classes) if keeps else 0)
        parts = _starts(classes)[-1 if has_entropy else -2]
        memory = weight.new_empty(parts, -(-rows // 16) * 16, dtype=torch.int32)
        block = _block(head, values, live_count)
        view = view_of(block)

        optional = labels.mask, labels.temperature, labels.divisor, order, *(policy or ())
        method = policy and policy.method
        launches = self._find(head, view, keeps, method, *[type(x) for x in optional])
        table, run = _Table.of(memory, classes, launches.is_known), launches.run
        token_inputs = table.token_inputs(labels.temperature is not None)
        stats = table.stats(has_entropy)
        partials = Partials(table.sums, table.tops, table.moments if has_entropy else None)

        outputs = table.picked, table.row_offset, table.span
        operands = staged, weight, width, view, token_inputs
        run(_stage, rows, inputs, *labels[:4], tokens, order, *operands, *outputs, **FUSING)
        head = head._replace(inputs=staged)
        row_offset, span = table.row_offset, table.span
        matmul = prepare(
            head, token_inputs, block, view, row_offset, partials, self.tiling, None, span
        )
        multiply_in_range(matmul, rows, view, token_inputs, partials, row_offset, span, run)
        combine(rows, view, token_inputs, stats, partials, table.picked, run)
        results: tuple[Tensor, ...]
        if policy is None:
            results = objectives.cross_entropy(
                labels, table.live, table.logprob, table.dlogprob, run
            )
        else:
            results = objectives.policy_loss(
                labels, policy, order, table.live, stats, table.dlogprob, run
            )
        launches.finish()
        return results, Kept(staged, values, memory, order)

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
        staged, values, memory, order = kept
        weight, view = filled(head.weight), view_of(_block(head, values, None))
        (room, width), classes = staged.shape, head.classes
        rows = room if live_count is None else _rounded(live_count, filled(order).shape[0])
        wanted = d_inputs is not None and d_inputs.dtype, d_weight is None
        launches = self._find(head, view, has_temperature, order is None, wanted)
        table, run = _Table.of(memory, classes, launches.is_known), launches.run
        token_inputs, factors = table.token_inputs(has_temperature), (table.factor, table.remainder)

        scaled = None if d_weight is None else staged.new_empty(rows, width)
        known = view, token_inputs, table.stats(), table.dlogprob
        run(_stretch, rows, upstream, *known, *factors, staged, scaled, width, **FUSING)
        if values.shape != (rows, classes):
            values = values[:rows, :classes]
        if d_weight is not None:
            multiply(values.T, filled(scaled), d_weight, add=adds, square=256)
        if d_inputs is not None:
            sums = upstream.new_empty(rows, width)
            multiply(values, weight, sums, add=False, square=256)
            operands = sums, *factors, token_inputs, weight, classes, width
            run(_finish, d_inputs.numel() // width, *operands, order, d_inputs, **FUSING)
        launches.finish()

    def unpack(
        self, head: LogitsSource, table: Tensor, has_temperature: bool
    ) -> tuple[TokenInputs, Stats, Tensor]:
        parts = _Table.of(table, head.classes, as_addresses=False)
        return parts.token_inputs(has_temperature), parts.stats(), parts.dlogprob

    def dense(
        self, logits: Block, token_inputs: TokenInputs, stat_grads: Stats, out: Block | None
    ) -> Tensor:
        dlogprob = filled(stat_grads.logprob)
        logprob, row_offset, log_total = (torch.empty_like(dlogprob) for _ in range(3))
        stats = Stats(logprob, row_offset=row_offset, log_total=log_total)
        softmax(logits, token_inputs, stats, None if out is None else stat_grads, out, measure=True)
        return objectives.weighted_sum(dlogprob, logprob)

    def _find(self, head: LogitsSource, view: BlockView, *options: Any) -> Launches:
        """The key must include everything that makes Triton compile another variant."""
        transform = view.scale is None, view.softcap is None, view.large_cap
        key = head.inputs.dtype, filled(head.weight).shape, transform, self.tiling, options
        return self._launches.get(key) or self._launches.setdefault(key, Launches(self._device))


def _rounded(rows: int, tokens: int) -> int:
    """Rounds `rows` up, because cuBLAS searches for a kernel at each size that is new to it.

    The extra rows are masked. The fused matmul computes whole tiles, so it has filled them too.
    """
    step = min(1 << max(tokens.bit_length() - 5, 0), 64)
    return -(-rows // step) * step


def _block(head: LogitsSource, values: Tensor, row_limit: Tensor | None) -> Block:
    format: Any = "exponentials" if values.shape[1] else "unstored"
    classes, scale, softcap = head.classes, head.scale, head.softcap
    return Block(
        format, values, classes, classes, scale=scale, softcap=softcap, row_limit=row_limit
    )


@remembering
@triton.jit(do_not_specialize=["inputs", "target", "ignore_index", "mask", "temperature", "tokens"])
def _stage(
    inputs,
    target,
    ignore_index: tl.int64,
    mask,
    temperature,
    tokens,
    order,
    staged,
    weight,
    width,
    view,
    token_inputs,
    picked,
    row_offsets,
    span,
):
    """Copies a token's inputs to its row, and picks its target's logit."""
    row = tl.program_id(0).to(tl.int64)
    token = row if order is None else tl.load(order + row, row < tokens, 0)
    label, is_live = read_labels(target, ignore_index, mask, token, row < tokens)
    tl.store(token_inputs.target + row, label)
    tl.store(token_inputs.live + row, is_live)
    if temperature is not None:
        tl.store(token_inputs.temperature + row, tl.load(temperature + token, is_live, 1.0))
    # One NaN in a masked row would reach all of the weight's gradient, even times 0.
    copy_row(inputs + token * width, staged + row * width, width, 1.0, is_live)
    tl.debug_barrier()  # `pick` reads what other threads have just stored
    pick(
        staged,
        width,
        weight,
        width,
        width,
        None,
        None,
        0,
        view,
        token_inputs,
        picked,
        row_offsets,
        span,
    )


@remembering
@triton.jit(do_not_specialize=["upstream"])
def _stretch(
    upstream, view, token_inputs, stats, dlogprob, factors, remainders, staged, scaled, width
):
    """Step 4 of `ScaledExp`, and the small operand of the weight's gradient."""
    row = tl.program_id(0).to(tl.int64)
    slope = tl.load(dlogprob + row) * tl.load(upstream)
    factor, stretched, remainder = fix_row(view, token_inputs, stats, row, slope, 0.0)
    tl.store(factors + row, factor)
    tl.store(remainders + row, remainder)
    if scaled is not None:
        copy_row(staged + row * width, scaled + row * width, width, stretched, True)


@remembering
@triton.jit
def _finish(sums, factors, remainders, token_inputs, weight, classes, width, order, out):
    """A token's row of the hidden states' gradient, as in step 5 of `ScaledExp`."""
    row = tl.program_id(0).to(tl.int64)
    token = row if order is None else tl.load(order + row)
    is_live, target = tl.load(token_inputs.live + row), tl.load(token_inputs.target + row)
    factor, remainder = (
        tl.load(factors + row, is_live, 0.0),
        tl.load(remainders + row, is_live, 0.0),
    )
    is_class = is_live & (target >= 0) & (target < classes)
    for start in range(0, width, _STEP):
        at = start + tl.arange(0, _STEP)
        total = factor * tl.load(sums + row * width + at, (at < width) & is_live, 0.0)
        own = tl.load(weight + target * width + at, (at < width) & is_class, 0.0).to(tl.float32)
        total += remainder * own
        tl.store(out + token * width + at, narrow(total, out.dtype.element_ty), at < width)
