"""Each buffer of a pass, described once. Its bytes, its memory and its fake tensor follow."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenloss.backends.protocol import (
    TILE,
    Backend,
    FormatName,
    LogitsSource,
    filled,
    padded,
    precise,
)
from tokenloss.backends.sparse import GROUP
from tokenloss.engine import int8
from tokenloss.engine.chunking import CPU, GPU, Costs, DeviceDefaults
from tokenloss.engine.spec import Held, LossSpec, Shapes

if TYPE_CHECKING:
    from tokenloss.engine.plan import Plan

_DTYPES = {"offsets": torch.float16, "exponentials": torch.bfloat16, "unstored": torch.bfloat16}
# Upper bounds, in numbers, on the table and on the small tensors that a loss makes.
_PER_TOKEN, _PER_ID, _EXCHANGED = 48, 40, 16
_BRIEF_WORK = 2.5e11  # tokens x width x classes, for about 2.5 ms of matmuls on an H100
_MICRO_BATCH = 4096  # tokens, below which one pass over the weight is a large part of a call


def allocate(like: Tensor, shapes: Shapes, zeroed: bool = False) -> Held:
    make = like.new_zeros if zeroed else like.new_empty
    return {name: make(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}


def block_shapes(
    format: FormatName, head: LogitsSource, rows: int, classes: int, side: int = 0
) -> Shapes:
    """See `FormatName` for what each format holds."""
    dtype = precise(head.dtype) if format == "logits" else _DTYPES[format]
    shape = rows, 0 if format == "unstored" else padded(classes)
    shapes: Shapes = {f"logits{side}": (shape, dtype)}
    if format == "offsets":
        shapes[f"tops{side}"] = (rows, math.ceil(classes / TILE)), torch.float32
    return shapes


def is_usable(matrix: Tensor, dtype: torch.dtype, fused: bool) -> bool:
    """Whether a matmul can read `matrix` where it lies."""
    if matrix.dtype != dtype:
        return False
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    by_row = column_stride == 1 and row_stride >= columns
    if fused:
        return by_row and row_stride % 8 == 0 and matrix.data_ptr() % 16 == 0
    return by_row or (row_stride == 1 and column_stride >= rows)


def row_bytes(spec: LossSpec, formats: list[FormatName]) -> int:
    """What one token's logits take, the teacher's included."""
    return sum(
        shape[1] * dtype.itemsize
        for side, format in zip(spec.sides, formats, strict=True)
        if side.weight is not None
        for shape, dtype in block_shapes(format, side, 1, side.planned_classes).values()
    )


def defaults_of(spec: LossSpec) -> DeviceDefaults:
    defaults = CPU if spec.student.inputs.is_cpu else GPU
    if not spec.options.is_frugal:
        return defaults
    little = defaults.chunk_bytes // 5
    return defaults._replace(chunk_bytes=little, kept_bytes=little)


def scratch_bytes(spec: LossSpec, backend: Backend) -> tuple[int, int]:
    is_paired = spec.teacher is not None or spec.token_inputs.soft_temperature is not None
    return backend.scratch_bytes(spec.sides, is_paired, spec.options.grad_samples)


def count_costs(spec: LossSpec, plan: "Plan", tokens: int) -> Costs:
    """For a call like `spec`, but with so many tokens. It reads only the plan's signature."""
    student, backend, needs_grad = spec.student, plan.backend, plan.needs_grad
    classes, number, defaults = student.planned_classes, plan.number.itemsize, defaults_of(spec)
    ids = 0 if spec.token_inputs.ids is None else spec.token_inputs.ids.shape[1]
    fixed = number * (tokens * (_PER_TOKEN + _PER_ID * ids) + 8 * student.vocab)
    fixed += 64 * 8 * (len(plan.columns.vectors) + 3 * ids + 4)  # the table's spare room
    if student.shard is not None:
        fixed += 8 * tokens * (student.shard.ranks + 1) * (_EXCHANGED + 4 * ids)
    measure_row = classes // 8 + 8 if ids else 0
    for head in spec.sides:
        if head.weight is None:
            continue
        fused, width, rank = backend.fuses(head), head.inputs.shape[-1], head.rank
        # Ranks must plan alike, even if only one of them has to copy its weight.
        if head.shard is not None or not is_usable(head.weight, head.dtype, fused):
            fixed += classes * width * head.dtype.itemsize
        fixed += classes * rank * (head.dtype.itemsize + number)
        extras = {"entropy", "mean_logit", "weighted_logit", "argmax"}.intersection(plan.measured)
        measure_row += (width + rank) * head.dtype.itemsize
        measure_row += fused * 4 * (2 + len(extras)) * math.ceil(classes / TILE)
    if plan.is_int8:
        whole, row = int8.extra_bytes(student, plan.is_fused)
        fixed, measure_row = fixed + whole, measure_row + row

    gradient_row = gradient_entry = sum_entry = wide_sum = unscaled = keeps_first = 0
    block_row, in_place = row_bytes(spec, plan.formats), True
    if student.weight is not None and any(needs_grad):
        width = student.inputs.shape[-1] + student.rank
        gradient_row = (width + 8) * (number + student.dtype.itemsize)
        if plan.formats[0] != "exponentials":
            gradient_entry = backend.gradient_dtype(student).itemsize
            in_place = gradient_entry == (2 if plan.formats[0] == "offsets" else number)
        if needs_grad[1]:
            sum_entry = student.weight.element_size()
            wide_sum = 4 * _stored(student) * student.inputs.shape[-1] * (sum_entry < 4)
        if plan.waits_for_scale:
            unscaled = wide_sum + 4 * tokens * width

        if not plan.is_scalar:  # Backward can then skip the tokens that get no gradient.
            keeps_first = 2 * defaults.chunk_bytes // block_row
        elif needs_grad[1] and plan.waits_for_scale:  # Streaming would need an fp32 sum.
            keeps_first = tokens
        elif needs_grad[1] and plan.formats[0] == "exponentials":  # It takes fewer launches.
            keeps_first = int(min(_BRIEF_WORK / plan.work, defaults.kept_bytes / 2 / block_row))
        # A streamed dW waits for backward, so a loop over chunks holds one for each. Where that is
        # more than the chunk's logits in fp32, it would take more memory than plain PyTorch.
        keeps_first = max(keeps_first, student.inputs.shape[-1] * sum_entry // 4)

    if "sample" in plan.schedules:
        count = spec.options.grad_samples or 0
        # Samples, their scaled copies, and the operands and sums of all the tokens at once.
        fixed += (tokens + 64) * 2 * (4 + number) * (count + 1) + tokens * 2 * gradient_row
        fixed += backend.sparse_bytes(student, tokens, count)
        measure_row += 4 * math.ceil(classes / GROUP)

    accumulates = spec.options.accumulate and needs_grad[1]
    # An existing `.grad` may be far larger than a chunk's share. Eager PyTorch rounds that large
    # sum once, and a third rounding would pass 1.5 times its error.
    usual, most = (min(x, 2) if accumulates else x for x in backend.rounded_sums)
    return Costs(
        tokens=tokens,
        classes=classes,
        columns=padded(classes),
        schedules=plan.schedules,
        fixed=fixed,
        copies=sum(_inference_bytes(side, tokens) for side in spec.sides) * any(needs_grad),
        scratch=scratch_bytes(spec, backend),
        measure_row=measure_row,
        gradient_row=gradient_row,
        block_row=block_row,
        forward_row=row_bytes(spec, plan.forward_formats),
        gradient_entry=gradient_entry,
        in_place=in_place,
        sum_entry=sum_entry,
        wide_sum=wide_sum,
        unscaled=unscaled,
        rounded_sums=usual,
        most_rounded_sums=most,
        keeps_first=keeps_first,
        brief_rows=int(max(_BRIEF_WORK / plan.work, _MICRO_BATCH * accumulates)),
        accumulates=accumulates,
        defaults=defaults,
        budget=spec.options.memory_budget,
    )


def _stored(side: LogitsSource) -> int:
    """Ranks must plan alike, so each counts as many classes as the widest has."""
    return side.stored_classes if side.shard is None else side.shard.widest


def _inference_bytes(side: LogitsSource, tokens: int) -> int:
    """Autograd cannot save an inference tensor, so backward reads a copy."""
    classes = _stored(side)
    width = classes if side.weight is None else side.inputs.shape[-1]
    entries = tokens * width, classes * width, classes, tokens * side.rank, classes * side.rank
    pairs = zip(side.leaves, entries, strict=True)
    return sum(filled(x).element_size() * n for x, n in pairs if x is not None and x.is_inference())
