"""The bytes that each part of a call takes."""

from tokenloss.backends import int8
from tokenloss.backends.matmul import is_native
from tokenloss.backends.protocol import (
    REFINED_TILES,
    ROTATED,
    TILE,
    Backend,
    LogitsSource,
    filled,
    padded,
    precise,
)
from tokenloss.backends.sparse import GROUP
from tokenloss.engine.chunking import CPU, GPU, Candidates, Costs, DeviceDefaults
from tokenloss.engine.formats import Format
from tokenloss.engine.int8 import uses_int8
from tokenloss.engine.linear import is_usable
from tokenloss.engine.spec import LossSpec, NeedsGrad

# Upper bounds, in numbers, on the small tensors that a loss and the engine make.
_PER_TOKEN, _PER_ID, _EXCHANGED = 48, 40, 16


def defaults_of(spec: LossSpec) -> DeviceDefaults:
    return CPU if spec.student.inputs.is_cpu else GPU


def rounded_sums(backend: Backend, accumulates: bool) -> int:
    """How many chunks may be summed straight into a 16-bit weight gradient.

    An existing `.grad` may be far larger than a chunk's share. Eager PyTorch rounds that large sum
    once, and a third rounding would pass 1.5 times its error.
    """
    return min(backend.rounded_sums, 2) if accumulates else backend.rounded_sums


def count_costs(
    spec: LossSpec,
    tokens: int,
    backend: Backend,
    needs_grad: NeedsGrad,
    allowed: Candidates,
    formats: list[Format],
    forward_formats: list[Format],
) -> Costs:
    """For a call like `spec`, but with so many tokens. It reads only the plan's signature."""
    student, device = spec.student, spec.student.inputs.device
    classes, number = student.planned_classes, precise(student.dtype).itemsize
    ids = 0 if spec.token_inputs.ids is None else spec.token_inputs.ids.shape[1]
    fixed = number * (tokens * (_PER_TOKEN + _PER_ID * ids) + 8 * student.vocab)
    stored = student.stored_classes
    if student.shard is not None:
        stored = student.shard.widest
        fixed += 8 * tokens * (student.shard.ranks + 1) * (_EXCHANGED + 4 * ids)
    measure_row = classes // 8 + 8 if ids and spec.heads else 0
    partial_row = block_row = forward_row = 0
    for head, format, forward_format in zip(spec.sides, formats, forward_formats, strict=True):
        if head.weight is None:
            continue
        fused = backend.fuses(head)
        rank = 0 if head.b is None else head.b.shape[1]
        # Ranks must plan alike, even if only one of them has to copy its weight.
        if head.shard is not None or not is_usable(head.weight, head.dtype, fused):
            fixed += classes * head.inputs.shape[-1] * head.dtype.itemsize
        fixed += classes * rank * (head.dtype.itemsize + number)
        copies = head.inputs.element_size() + 2 * head.dtype.itemsize
        measure_row += (head.inputs.shape[-1] + rank) * copies
        if fused:
            extras = {"entropy", "mean_logit", "weighted_logit", "argmax"}
            partials = 2 + len(extras.intersection(spec.differentiable + spec.reported))
            partial_row += 4 * partials * -(-classes // TILE)
        block_row += format.row_bytes(head)
        forward_row += forward_format.row_bytes(head)

    if uses_int8(spec, backend):
        whole, row = _int8_bytes(student, backend)
        fixed, measure_row = fixed + whole, measure_row + row

    gradient_row = gradient_entry = sum_entry = wide_sum = unscaled = 0
    in_place = True
    if student.weight is not None and any(needs_grad):
        width = student.inputs.shape[-1] + (0 if student.u is None else student.u.shape[-1])
        gradient_row = (width + 8) * (number + student.inputs.element_size())
        if not formats[0].is_gradient:
            gradient_entry = backend.gradient_dtype(student).itemsize
            in_place = gradient_entry == formats[0].matrices(student, classes)[0].dtype.itemsize
        if needs_grad[1]:
            sum_entry = student.weight.element_size()
            wide_sum = 4 * stored * student.inputs.shape[-1] * (sum_entry < 4)
        if spec.waits_for_scale:
            unscaled = wide_sum + 4 * tokens * width
        if backend.temporaries(False) and device.type != "cuda":  # `scale_rows` works in pieces
            fixed += (classes * needs_grad[1] + tokens + 128) * width // 8

    if spec.is_sampled and any(needs_grad):
        count = spec.options.grad_samples or 0
        # Samples, their scaled copies, and the operands and sums of all the tokens at once.
        fixed += tokens * (2 * (4 + number) * (count + 1) + 2 * gradient_row)
        fixed += backend.sparse_bytes(student, tokens, count)
        measure_row += 4 * -(-classes // GROUP) + 64 * count * bool(backend.temporaries(False))

    accumulates = spec.options.accumulate and needs_grad[1]
    return Costs(
        tokens=tokens,
        classes=classes,
        columns=padded(classes),
        candidates=allowed,
        fixed=fixed,
        measure_row=measure_row + partial_row,
        partial_row=partial_row,
        gradient_row=gradient_row,
        block_row=block_row,
        forward_row=forward_row,
        gradient_entry=gradient_entry,
        in_place=in_place,
        sum_entry=sum_entry,
        wide_sum=wide_sum,
        rounded_sums=rounded_sums(backend, accumulates),
        unscaled=unscaled,
        strip_entry=number * backend.temporaries(spec.is_paired),
        tiled=not all(is_native(head.dtype, device) for head in spec.heads),
        defaults=defaults_of(spec),
        budget=spec.options.memory_budget,
        copies=sum(_inference_bytes(side, tokens) for side in spec.sides) if any(needs_grad) else 0,
        accumulates=accumulates,
    )


def _int8_bytes(head: LogitsSource, backend: Backend) -> tuple[int, int]:
    """What the int8 matmul adds: for the whole call, and for each token of a chunk."""
    classes, number = head.planned_classes, precise(head.dtype).itemsize
    width = head.inputs.shape[-1] + ROTATED + (0 if head.u is None else head.u.shape[-1])
    whole, row = classes * (width + 8) + 24 * width, width + 8  # the copies, and their bases
    if backend.temporaries(False):  # The PyTorch backend upcasts the int8 operands again.
        whole += 16 * int8.SAMPLED_ROWS * width + 3 * number * int8.SEARCHED * classes
        row += number * (width + int8.STRIP + 24 * REFINED_TILES)
    return whole, row


def _inference_bytes(side: LogitsSource, tokens: int) -> int:
    """Ranks must plan alike, so each counts as many classes as the widest has."""
    found = [x is not None and x.is_inference() for x in side.leaves]
    if not any(found):
        return 0
    classes = side.stored_classes
    if side.shard is not None:
        classes = side.shard.widest
    width = classes if side.weight is None else side.inputs.shape[-1]
    rank = 0 if side.b is None else side.b.shape[1]
    entries = tokens * width, classes * width, classes, tokens * rank, classes * rank
    parts = zip(side.leaves, entries, found, strict=True)
    return sum(filled(x).element_size() * count for x, count, is_copied in parts if is_copied)
