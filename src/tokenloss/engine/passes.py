"""A spec's forward and backward, without autograd.

`forward` and `backward` have one entry for each token in their statistics and gradients. The
functions that end in `_rows` have one for each token that was computed, which saves moving them.
"""

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from tokenloss.backends.protocol import Backend, LogitsSource, Stats
from tokenloss.engine.chunking import MIB, Candidates, Chunking
from tokenloss.engine.chunks import ChunkLoop
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.live import LiveTokens, may_skip_masked, spread
from tokenloss.engine.plan import Plan, plan_for
from tokenloss.engine.plan import backend_for as backend_for
from tokenloss.engine.reducers import Reducer, reducer_for
from tokenloss.engine.saved import Gradients, Saved
from tokenloss.engine.spec import LossSpec, NeedsGrad, Reduction, mapped, take, unit_reduction

logger = logging.getLogger("tokenloss")
_log_once = functools.lru_cache(maxsize=4096)(logger.info)
_thread = threading.local()


def on_device(tensor: Tensor) -> contextlib.AbstractContextManager:
    """Kernels launch on the current device, which need not be the tensors'."""
    if not tensor.is_cuda:
        return contextlib.nullcontext()
    if not hasattr(_thread, "has_context"):
        # A thread gets its CUDA context from its first call that needs one, as an event does.
        # Triton makes the matmul's descriptors without checking that there is a context.
        torch.cuda.current_stream(tensor.device).record_event()
        _thread.has_context = True
    return torch.cuda.device(tensor.get_device())


def forward(
    spec: LossSpec,
    needs_grad: NeedsGrad,
    reduction: Reduction | None,
    allowed: Candidates | None = None,
) -> Saved:
    """Measure every token. Given a reduction, also return its gradients, as `streamed`."""
    saved, reducer = forward_rows(spec, needs_grad, reduction, allowed)
    if reduction is not None and reducer is not None and not saved.streamed:
        saved = saved._replace(
            streamed=backward_rows(spec, needs_grad, saved, reducer.all_stat_grads())
        )
    if saved.live_indices is None:
        return saved
    return saved._replace(stats=spread(saved.stats, saved.live_indices, spec.tokens))


def backward(
    spec: LossSpec,
    needs_grad: NeedsGrad,
    saved: Saved,
    stat_grads: Stats,
    into: Tensor | None = None,
) -> Gradients:
    """The inputs' gradients, given the statistics'.

    Given `into`, the weight's gradient is added to it, and None is returned in its place.
    """
    saved = saved._replace(stats=take(saved.stats, saved.live_indices))
    return backward_rows(spec, needs_grad, saved, take(stat_grads, saved.live_indices), into)


def forward_rows(
    spec: LossSpec,
    needs_grad: NeedsGrad,
    reduction: Reduction | None,
    allowed: Candidates | None = None,
) -> tuple[Saved, Reducer | None]:
    """Measure the live tokens and evaluate the reduction. The stream schedule makes gradients."""
    spec = _verified(spec)
    plan = plan_for(spec, needs_grad, reduction is not None, allowed)
    live = LiveTokens(spec)
    # Sized for all the tokens first, so that whether a budget suffices does not hang on the mask.
    chunking = plan.chunking(spec, live.tokens)
    log(spec.student, plan.backend, lambda: _describe(spec, plan, chunking))
    is_micro_batch = plan.is_micro_batch(spec, chunking)
    starts_early = is_micro_batch or chunking.schedule in ("stream", "forward")
    with on_device(spec.student.inputs):
        live.select(plan.backend, reduction, skip=may_skip_masked(spec))
        if live.is_pending and plan.is_fused and starts_early:
            live.put_off_wait()
        elif live.is_pending:  # A library matmul needs the count, and so does what is kept.
            live.wait()
            chunking = chunking if live.indices is None else plan.chunking(spec, live.count)
        if reduction is None and chunking.schedule == "stream":
            reduction = unit_reduction(spec, live.count)
            live.weights = reduction.weights
        reducer = None if reduction is None else reducer_for(reduction, spec, live)
        saved = ChunkLoop(spec, plan, chunking, live).forward(reducer, keeps_weight=is_micro_batch)
        if reducer is not None and not saved.streamed and live.count:
            reducer.stat_grads(saved.stats, slice(0, live.count))
    return saved, reducer


def backward_rows(
    spec: LossSpec,
    needs_grad: NeedsGrad,
    saved: Saved,
    stat_grads: Stats,
    into: Tensor | None = None,
) -> Gradients:
    spec = _verified(spec)
    plan = plan_for(spec, needs_grad, scalar=False)
    with on_device(spec.student.inputs):
        live = LiveTokens(spec, saved.live_indices, saved.clean)
        loop = ChunkLoop(spec, plan, saved.chunking, live, saved.weight)
        return loop.backward(saved, mapped(stat_grads, Tensor.contiguous), into)


def _verified(spec: LossSpec) -> LossSpec:
    teacher = None if spec.teacher is None else verified(spec.teacher)
    return spec._replace(student=verified(spec.student), teacher=teacher)


def log(student: LogitsSource, backend: Backend, describe: Callable[[], str]) -> None:
    """Says once how such a call runs."""
    if not logger.isEnabledFor(logging.INFO):
        return
    *tokens, width = student.inputs.shape
    kind = "existing logits" if student.weight is None else f"width {width}"
    dtype = str(student.dtype).removeprefix("torch.")
    text = f"{math.prod(tokens)} tokens, {student.classes} classes, {kind}, {dtype}: "
    _log_once("%s", text + ", ".join(filter(None, (f"{backend.name} backend", describe()))))


def _describe(spec: LossSpec, plan: Plan, chunking: Chunking) -> str:
    if not plan.has_head:
        return ""
    format = (plan.forward_formats if chunking.schedule == "forward" else plan.formats)[0]
    kept = f" for {chunking.kept} tokens" * (0 < chunking.kept < spec.tokens)
    return (
        f"{chunking.schedule} schedule{kept}, {format.name} {min(chunking.rows, spec.tokens)} rows "
        f"at a time, holds up to {chunking.held / MIB:.1f} MiB if no token is masked"
    )
