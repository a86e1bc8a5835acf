"""Every decision about a call, made once for each signature.

A signature is all that the decisions depend on: widths, dtypes, layouts and options. It leaves out
the token count, which changes at almost every step of training.
"""

from typing import cast

import torch
from torch import Tensor

from tokenloss.backends import choose_backend
from tokenloss.backends.protocol import Backend, LogitsSource, filled
from tokenloss.backends.short import ClippedPolicy, Labels, ShortBackend
from tokenloss.engine import chunking as chunker
from tokenloss.engine.chunking import Candidates, Chunking, Schedule
from tokenloss.engine.costs import count_costs, defaults_of
from tokenloss.engine.formats import OFFSETS, RAW_LOGITS, SCALED_EXP, UNSTORED, Format
from tokenloss.engine.int8 import uses_int8
from tokenloss.engine.spec import LossSpec, NeedsGrad, Options, Reduction
from tokenloss.torch_compat import is_in_forward_mode

_ALL = 2**62  # as a size: no limit
_MOST_PLANS = 1024
_MICRO_BATCH = 4096  # tokens, below which one pass over the weight is a large part of a call
# The limits of a short call. Beyond them, the GPU's work hides the general path's time on the host.
_SHORT_TOKENS, _SHORT_LOGITS, _SHORT_WORK = 2**16, 2**29, 5e11
_WIDE_RANGE = torch.bfloat16, torch.float32  # An fp16 gradient must wait for its loss scale.
_plans: dict[tuple, "Plan"] = {}


class Plan:
    """How to run the calls of one signature. It holds no tensor.

    Attributes:
        backend: what computes each block.
        candidates: the schedules that can serve these calls.
        formats: how each side's logits are stored, if a gradient will be made from them.
        forward_formats: the same, if none will.
        columns: the fields of `Stats` that forward fills.
        has_head: whether any side needs a matmul.
        is_fused: whether every such matmul can take its row count from the device.
        is_int8: whether the forward matmul runs in int8.
    """

    def __init__(
        self, spec: LossSpec, needs_grad: NeedsGrad, scalar: bool, allowed: Candidates | None = None
    ) -> None:
        """Sizes may be symbolic here. `allowed` replaces the plan's own candidates."""
        self.needs_grad, self.backend = needs_grad, backend_for(spec)
        self.candidates = allowed or _candidates(spec, needs_grad, scalar)
        self.formats = [_format(spec, side, self.backend, True) for side in spec.sides]
        self.forward_formats = [_format(spec, side, self.backend, False) for side in spec.sides]
        self.columns, self.has_head = spec.columns, bool(spec.heads)
        self.is_fused = all(self.backend.fuses(head) for head in spec.heads)
        self.is_int8 = uses_int8(spec, self.backend)
        self._single_chunks: dict[tuple[int, int], Chunking | None] = {}

    def chunking(self, spec: LossSpec, rows: int) -> Chunking:
        """The schedule and sizes for computing `rows` of the spec's tokens.

        A single chunk that holds some tokens also holds fewer. So a call that fits one chunk takes
        the sizes of a rounder, larger count, which are remembered. Larger calls search afresh, in
        far less time than their matmuls take.
        """
        if not self.has_head:
            return self._whole(spec)
        most = _round_up(rows)
        # The masked tokens' tables count only against a budget.
        key = most if spec.options.memory_budget is None else _round_up(spec.tokens), most
        if key not in self._single_chunks:
            found = chunker.best_chunking(self.costs(spec, key[0])._replace(tokens=most))
            self._single_chunks[key] = found if found and found.is_single(most) else None
        if single := self._single_chunks[key]:
            return single
        return chunker.choose_chunking(self.costs(spec, spec.tokens)._replace(tokens=rows))

    def is_micro_batch(self, spec: LossSpec, chunking: Chunking) -> bool:
        """Whether this call of `accumulate=True` is so short that it should trade memory for time.

        It then keeps room for its masked tokens too, so that the matmul need not wait for their
        count. It also keeps the weight's cast, so that backward need not make it again.
        """
        if not (spec.options.accumulate and self.needs_grad[1]):
            return False
        is_one_chunk = min(chunking.kept, chunking.rows, _MICRO_BATCH) >= spec.tokens
        return is_one_chunk and chunking.schedule == "keep" and spec.options.memory_budget is None

    def _whole(self, spec: LossSpec) -> Chunking:
        """Existing logits take no memory of ours, so they are one chunk whatever their size."""
        schedule: Schedule = "stream" if self.candidates[0][0] == "stream" else "recompute"
        in_strips = self.backend.temporaries(spec.is_paired)
        strip = defaults_of(spec).strip_entries if in_strips else 0
        return Chunking(schedule, 0, _ALL, _ALL, _ALL, strip, square=0, held=0)

    def costs(self, spec: LossSpec, tokens: int) -> chunker.Costs:
        formats = self.formats, self.forward_formats
        return count_costs(spec, tokens, self.backend, self.needs_grad, self.candidates, *formats)


def plan_for(
    spec: LossSpec, needs_grad: NeedsGrad, scalar: bool, allowed: Candidates | None = None
) -> Plan:
    """The plan for a scalar loss, or else for per-token results."""
    token_inputs, teacher, divergence = spec.token_inputs, spec.teacher, spec.divergence
    signature = (
        _describe(spec.student),
        None if teacher is None else _describe(teacher),
        None if divergence is None else divergence.kind,
        spec.options,
        spec.differentiable,
        spec.reported,
        token_inputs.target is None,
        token_inputs.uniform is None,
        token_inputs.soft_temperature is None,
        None if token_inputs.ids is None else token_inputs.ids.shape[1],
        needs_grad,
        scalar,
        allowed,
    )
    if (plan := _plans.get(signature)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[signature] = Plan(spec, needs_grad, scalar, allowed)
    return plan


def _describe(side: LogitsSource) -> tuple:
    leaves = [x if x is None else (x.dtype, x.shape[-1], x.is_inference()) for x in side.leaves]
    weight = side.weight
    layout = None if weight is None else (weight.shape, weight.stride(), weight.data_ptr() % 16)
    return side.inputs.device, side.dtype, side.classes, side.shard, layout, *leaves


def _round_up(tokens: int) -> int:
    """One of eight counts between two powers of two, and a multiple of 64."""
    step = 1 << max(tokens.bit_length() - 4, 6)
    return max(-(-tokens // step), 1) * step


def backend_for(spec: LossSpec) -> Backend:
    dtypes = tuple(side.dtype for side in spec.sides)
    return choose_backend(spec.options.backend, spec.student.inputs.device, dtypes)


def short_backend(
    source: LogitsSource, options: Options, labels: Labels, policy: ClippedPolicy | None
) -> ShortBackend | None:
    """The backend, if this loss should run as a short call."""
    if torch.compiler.is_compiling() or is_in_forward_mode() or source.shard is not None:
        return None
    backend = choose_backend(options.backend, source.inputs.device, (source.dtype,))
    tokens = labels.target.shape[0]
    if not backend.has_short_calls or not 0 < tokens <= _SHORT_TOKENS:
        return None
    # A short call gives gradients only to the logits' own inputs.
    if any(isinstance(x, Tensor) and x.requires_grad for x in (labels.divisor, *(policy or ()))):
        return None
    backend = cast(ShortBackend, backend)
    if source.weight is None:
        fits = policy is None and labels.temperature is None and _is_short_dense(source, options)
    else:
        fits = _is_short_head(source, options, tokens, backend)
    return backend if fits else None


def _is_short_dense(source: LogitsSource, options: Options) -> bool:
    logits = source.inputs
    if logits.requires_grad and logits.is_inference():  # Autograd could not save it.
        return False
    return source.dtype in _WIDE_RANGE and logits.is_contiguous() and not options.overwrite


def _is_short_head(
    head: LogitsSource, options: Options, tokens: int, backend: ShortBackend
) -> bool:
    weight = filled(head.weight)
    logits = tokens * head.classes
    work = logits * head.inputs.shape[-1]
    if options.grad_samples is None:
        is_small = logits <= _SHORT_LOGITS and work <= _SHORT_WORK
    else:  # Sampling is meant to save memory, and its short call cannot skip masked tokens.
        is_small = logits <= _SHORT_LOGITS // 4 and work < backend.short.work_worth_skipping
    return (
        is_small
        and head.bias is None
        and head.u is None
        and head.dtype == torch.bfloat16
        and weight.dtype in _WIDE_RANGE
        and not weight.is_inference()
        and options.memory_budget is None
        and options.precision == "exact"
        and backend.fuses(head)
    )


def reduces_in_forward(spec: LossSpec, reduction: Reduction) -> bool:
    """Whether the pass should see the reduction, so that it can make gradients during forward."""
    # The library's objectives are named tuples. A user's function must see all the tokens at once.
    if spec.is_sampled or not isinstance(reduction.objective, tuple):
        return False
    compiling = torch.compiler.is_compiling()
    if spec.student.weight is not None:
        return not compiling or _may_stream_early(spec)
    # Existing logits save a read, if one kernel can do all. An fp16 gradient must wait for its loss
    # scale, and logits that will be overwritten must last until backward.
    waits = spec.student.dtype == torch.float16 or spec.options.overwrite
    return reduction.is_linear and not waits and not compiling


class CompiledPlan:
    """What an operator's outputs hold. One graph serves any token count, so no guard may be set.

    Attributes:
        early: whether forward returns the gradients. Otherwise backward makes them.
        kept: the format and source of each side whose logits may be kept until backward.
        kept_rows: for how many tokens they are kept.
    """

    def __init__(self, spec: LossSpec, needs_grad: NeedsGrad, scalar: bool) -> None:
        plan = Plan(spec, needs_grad, scalar)
        self._candidates = plan.candidates
        self.early = plan.candidates[0] == ("stream", 0) and _may_stream_early(spec)
        self.kept: list[tuple[Format, LogitsSource]] = []
        self.kept_rows = 0
        if self.early and spec.waits_for_scale:  # early gradients are fp32 in any schedule
            self._candidates = (("stream", 0),)
        elif not self.early and not spec.is_sampled and any(needs_grad):
            if spec.options.memory_budget is None and plan.has_head:
                pairs = zip(plan.formats, spec.sides, strict=True)
                self.kept = [(format, side) for format, side in pairs if side.weight is not None]
                row = sum(format.row_bytes(head) for format, head in self.kept)
                self.kept_rows = chunker.tokens_to_keep(spec.tokens, row, defaults_of(spec))
            self._candidates = ()

    @property
    def allowed(self) -> Candidates:
        """The schedules that give these outputs. This looks at the token count."""
        return self._candidates or (("keep" if self.kept_rows else "recompute", 0),)


def _may_stream_early(spec: LossSpec) -> bool:
    """Compiled fp16 gradients leave forward in fp32, for which a budget may have no room."""
    return not spec.waits_for_scale or spec.options.memory_budget is None


def _candidates(spec: LossSpec, needs_grad: NeedsGrad, scalar: bool) -> Candidates:
    if not any(needs_grad):
        return (("forward", 0),)
    if spec.is_sampled:
        return (("sample", 0),)
    general: Candidates = ("keep", len(spec.heads)), ("recompute", len(spec.heads))
    _, weight, bias, _, b = needs_grad
    if weight and spec.options.accumulate:  # Only backward may change `.grad`.
        return general
    if scalar:  # Keeping can beat a stream whose weight gradient must wait in fp32.
        return ("stream", 0), *(general if weight and spec.waits_for_scale else general[1:])
    frozen = spec.student.weight is not None and not (weight or bias or b)
    has_two = spec.token_inputs.soft_temperature is not None  # and both will get a gradient
    if not frozen or has_two or spec.differentiable[0] not in ("logprob", "divergence"):
        return general
    # With a frozen head, a row's gradient is its upstream gradient times a vector known in forward.
    # With several statistics, that only pays if the first alone gets a gradient.
    return ("stream", 0 if len(spec.differentiable) == 1 else 0.5), *general


def _format(spec: LossSpec, side: LogitsSource, backend: Backend, for_gradient: bool) -> Format:
    if side.weight is None or not backend.fuses(side):
        return RAW_LOGITS
    if spec.teacher is not None or spec.token_inputs.ids is not None:
        return OFFSETS
    if not for_gradient:
        return UNSTORED
    plain = spec.is_sampled or all(x in ("logprob", "logsumexp") for x in spec.differentiable)
    anchored = spec.token_inputs.target is not None and side.dtype == torch.bfloat16
    return SCALED_EXP if plain and anchored else OFFSETS
