"""The backend, formats and schedules of a call, chosen once for each signature.

A signature is all that the decisions depend on: widths, dtypes, layouts and options. It leaves out
the token count, which changes at almost every step of training.
"""

import functools
import logging
from typing import Literal

import torch

from tokenloss.backends import choose_backend
from tokenloss.backends.protocol import Backend, FormatName, LogitsSource, precise
from tokenloss.engine import chunking as chunker
from tokenloss.engine.chunking import MIB, Chunking, Schedule
from tokenloss.engine.device import is_capturing
from tokenloss.engine.int8 import uses_int8
from tokenloss.engine.memory import count_costs, scratch_bytes
from tokenloss.engine.spec import LossSpec, NeedsGrad, Reduction, Shapes, WeightedSum
from tokenloss.engine.table import Columns

Mode = Literal["eager", "operator", "stream", "keep", "recompute"]
"""Who runs the plan, or else the schedule that a caller without autograd prefers.

An operator's outputs have shapes that follow from the token count alone.
"""

logger = logging.getLogger("tokenloss")
_log_once = functools.lru_cache(maxsize=4096)(logger.info)
_ALL = 2**62  # as a size: no limit
_MOST_REMEMBERED = 1024
_plans: dict[tuple, "Plan"] = {}


class Plan:
    """How to run the calls of one signature. It holds no tensor, and sizes may be symbolic.

    Attributes:
        schedules: those that can serve these calls.
        formats: how each side's logits are stored, if a gradient will be made from them.
        forward_formats: the same, if none will.
        measured: the fields of `Stats` that forward fills.
        columns: those of the table.
        work: a token's multiplications in one matmul of each head, as if in 16 bits.
        is_projected: whether the student's logits come from a head.
        pads: whether the rows are rounded up, which only a block of exponentials allows.
        is_fused: whether every matmul can take its row count from the device.
        waits_for_scale: whether streamed gradients stay in fp32, since fp16 would underflow
            before backward brings the loss scale.
    """

    def __init__(
        self, spec: LossSpec, needs_grad: NeedsGrad, reduction: Reduction | None, mode: Mode
    ) -> None:
        student, token_inputs = spec.student, spec.token_inputs
        heads = [side for side in spec.sides if side.weight is not None]
        self.needs_grad, self.mode, self.options = needs_grad, mode, spec.options
        self.backend, self.number = backend_for(spec), precise(student.dtype)
        self.is_scalar, self.has_head = reduction is not None, bool(heads)
        self.is_fused = all(self.backend.fuses(head) for head in heads)
        self.is_int8 = uses_int8(spec, self.backend)
        self.is_projected = student.weight is not None
        self.waits_for_scale = self.is_projected and student.dtype == torch.float16
        self.may_skip = self.is_projected and spec.options.skip_masked
        self.may_be_masked = spec.ignore_index is not None or token_inputs.live is not None
        self.always_reorders = mode == "operator" and self.may_skip and self.may_be_masked
        self.work = sum(
            x.inputs.shape[-1] * x.planned_classes * (1 if x.dtype.itemsize == 2 else 8)
            for x in heads
        )
        self.formats = [_format(spec, side, self.backend, True) for side in spec.sides]
        self.forward_formats = [_format(spec, side, self.backend, False) for side in spec.sides]
        self.pads = self.formats[0] == "exponentials" and token_inputs.uniform is None

        objective = None if reduction is None else reduction.objective
        self.is_linear = isinstance(objective, WeightedSum) and not objective.has_z_loss
        self.schedules = self._schedules(spec)
        # A stream of per-token results makes the gradient of the first statistic's sum.
        fields = spec.differentiable[:1] * ("stream" in self.schedules)
        if objective is not None:
            is_sum = isinstance(objective, WeightedSum)
            fields = objective.fields if is_sum else spec.differentiable * any(needs_grad)
        gradients = weights = [f"d_{name}" for name in fields]
        if objective is not None and not self.is_linear:
            weights = [*gradients, "z_weight"] if isinstance(objective, WeightedSum) else []
        self.measured = _measured(spec)
        given = [name for name, column in token_inputs._asdict().items() if column is not None]
        ids = () if token_inputs.ids is None else token_inputs.ids.shape[1:]
        names = "live", *given, *self.measured, *gradients
        self.columns = Columns(names, weights, ids, self.number)
        self._chunkings: dict[tuple[int, int], Chunking | None] = {}

    def _schedules(self, spec: LossSpec) -> tuple[Schedule, ...]:
        student, options, is_operator = spec.student, spec.options, self.mode == "operator"
        _, weight, bias, _, b = self.needs_grad
        if not any(self.needs_grad):
            return ("forward",)
        if spec.token_inputs.uniform is not None:
            return ("sample",)
        if self.mode not in ("eager", "operator"):
            return self.mode, "recompute"
        has_budget = options.memory_budget is not None
        may_keep = self.has_head and not (is_operator and has_budget)
        late: tuple[Schedule, ...] = ("keep", "recompute") if may_keep else ("recompute",)
        if student.weight is None:
            # One kernel saves a read of the logits. But an fp16 gradient must wait for its loss
            # scale, and logits that will be overwritten must last until backward.
            waits = student.dtype == torch.float16 or options.overwrite or is_operator
            streams = self.is_linear and not waits
        elif self.is_scalar:
            streams = not (weight and options.accumulate)  # Only backward may change `.grad`.
        else:  # A frozen head's dH is each token's upstream gradient times a row known in forward.
            is_single = len(spec.differentiable) == 1 or not is_operator
            streams = spec.differentiable[0] in ("logprob", "divergence") and is_single
            streams &= not (weight or bias or b) and spec.token_inputs.soft_temperature is None
        if streams and is_operator and self.waits_for_scale:
            # Its gradients leave forward in fp32, for which a budget may have no room.
            return late if has_budget else ("stream",)
        if streams and is_operator:
            return "stream", "recompute"
        return ("stream", *late) if streams else late

    def chunking(self, spec: LossSpec, tokens: int, rows: int) -> Chunking:
        """The schedule and sizes for computing `rows` of so many tokens.

        A single chunk that holds some rows also holds fewer. So a call that fits one chunk takes
        the sizes of a rounder, larger count, and a new count needs no new plan.
        """
        if not self.has_head:  # Existing logits take no memory of ours, so they are one chunk.
            if (0, 0) not in self._chunkings:
                scratch = scratch_bytes(spec, self.backend)[1]
                self._chunkings[0, 0] = Chunking(
                    self.schedules[0], 0, _ALL, _ALL, _ALL, 1, scratch, 0
                )
            return self._chunkings[0, 0]  # type: ignore[return-value]
        step = 1 << max(rows.bit_length() - 4, 6)
        most = (rows // step + (rows % step > 0 or not rows)) * step
        # The masked tokens' tables count only against a budget.
        key = most if self.options.memory_budget is None else max(tokens, most), most
        if key not in self._chunkings:
            if len(self._chunkings) >= _MOST_REMEMBERED:
                self._chunkings.clear()
            found = chunker.best_chunking(count_costs(spec, self, key[0])._replace(tokens=most))
            self._chunkings[key] = found if found and found.is_single(most) else None
        if single := self._chunkings[key]:
            return single
        return chunker.choose_chunking(count_costs(spec, self, tokens)._replace(tokens=rows))

    def rounded(self, rows: int, tokens: int) -> int:
        """Adds up to a sixteenth, because cuBLAS searches for a kernel at each size that is new.

        The extra rows are masked. The fused matmul computes whole tiles, so it fills them too.
        """
        step = min(1 << max(tokens.bit_length() - 5, 0), 64) if self.pads else 1
        return (rows + step - 1) // step * step

    def may_wait(self, rows: int, device: torch.device) -> bool:
        """Whether the matmuls of so many rows are long enough to pay for reading a count."""
        is_long = rows > 0 and rows * self.work >= self.backend.work_worth_skipping
        return self.may_skip and is_long and not is_capturing(device)

    def sample_shapes(self, room: int) -> Shapes:
        shape = room, self.options.grad_samples or 0
        return {"sample_columns": (shape, torch.int32), "sample_amounts": (shape, self.number)}

    def log(self, spec: LossSpec, chunking: Chunking) -> None:
        """Says once how such a call runs."""
        student, tokens = spec.student, spec.tokens
        kind = "existing logits" if student.weight is None else f"width {student.inputs.shape[-1]}"
        text = f"{tokens} tokens, {student.classes} classes, {kind}, "
        text += f"{str(student.dtype).removeprefix('torch.')}: {self.backend.name} backend"
        if self.has_head:
            formats = self.forward_formats if chunking.schedule == "forward" else self.formats
            text += f", {chunking.schedule} schedule"
            text += f" for {chunking.kept} tokens" * (0 < chunking.kept < tokens)
            text += f", {formats[0]} {min(chunking.rows, tokens)} rows at a time, holds up to "
            text += f"{chunking.held / MIB:.1f} MiB if no token is masked"
        _log_once("%s", text)


def plan_for(
    spec: LossSpec, needs_grad: NeedsGrad, reduction: Reduction | None, mode: Mode
) -> Plan:
    """The plan for a scalar loss or, without a reduction, for per-token results."""
    objective, ids = reduction and reduction.objective, spec.token_inputs.ids
    signature = (
        _describe(spec.student),
        spec.teacher and _describe(spec.teacher),
        spec.divergence and spec.divergence.kind,
        spec.options,
        spec.differentiable,
        spec.reported,
        spec.ignore_index is None,
        *map(type, spec.token_inputs),
        None if ids is None else ids.shape[1],
        needs_grad,
        objective if isinstance(objective, WeightedSum) else reduction is None,
        mode,
    )
    if (plan := _plans.get(signature)) is None:
        if len(_plans) >= _MOST_REMEMBERED:
            _plans.clear()
        plan = _plans[signature] = Plan(spec, needs_grad, reduction, mode)
    return plan


def backend_for(spec: LossSpec) -> Backend:
    dtypes = tuple(side.dtype for side in spec.sides)
    return choose_backend(spec.options.backend, spec.student.inputs.device, dtypes)


def _describe(side: LogitsSource) -> tuple:
    leaves = [x if x is None else (x.dtype, x.shape[-1], x.is_inference()) for x in side.leaves]
    weight = side.weight
    layout = None if weight is None else (weight.shape, weight.stride(), weight.data_ptr() % 16)
    return side.inputs.device, side.dtype, side.classes, side.shard, layout, *leaves


def _measured(spec: LossSpec) -> list[str]:
    token_inputs, names = spec.token_inputs, [*spec.published, "row_offset", "log_total"]
    if token_inputs.target is not None:
        names.append("logprob")
    if spec.student.shard is not None and "argmax" in names:
        names.append("top")
    if token_inputs.ids is not None:
        names += ["id_logprobs", "rest_logprob"]
    if spec.divergence is not None:
        names.append("dlogp_sum")
        if spec.divergence.kind != "soft":
            names += ["teacher_row_offset", "teacher_log_total"]
    if token_inputs.soft_temperature is not None:
        names += ["soft_row_offset", "soft_log_total"]
    return list(dict.fromkeys(names))


def _format(spec: LossSpec, side: LogitsSource, backend: Backend, for_gradient: bool) -> FormatName:
    token_inputs = spec.token_inputs
    if side.weight is None or not backend.fuses(side):
        return "logits"
    if spec.teacher is not None or token_inputs.ids is not None:
        return "offsets"
    if not for_gradient:
        return "unstored"
    is_plain = {"logprob", "logsumexp"} >= set(spec.differentiable)
    is_anchored = token_inputs.target is not None and side.dtype == torch.bfloat16
    is_sampled = token_inputs.uniform is not None
    return "exponentials" if (is_plain or is_sampled) and is_anchored else "offsets"
