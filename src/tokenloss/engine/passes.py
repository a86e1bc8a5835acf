"""A job's forward and backward, without autograd: its backend, its plan and its live tokens."""

import contextlib
import functools
import logging

import torch
from torch import Tensor

from tokenloss.backends import choose_backend
from tokenloss.backends.protocol import Backend, Stats
from tokenloss.engine import existing
from tokenloss.engine import plan as planner
from tokenloss.engine.chunks import Run
from tokenloss.engine.costs import candidates, count_costs
from tokenloss.engine.forms import block_form
from tokenloss.engine.job import Goal, Job, Needs, mapped, take
from tokenloss.engine.masking import Bet, LostBetError, may_drop_masked
from tokenloss.engine.outcome import Gradients, Outcome
from tokenloss.engine.plan import Candidates, Plan

logger = logging.getLogger("tokenloss")
_log_once = functools.lru_cache(maxsize=4096)(logger.info)


def backend_for(job: Job) -> Backend:
    dtypes = tuple(side.dtype for side in job.sides)
    return choose_backend(job.options.backend, job.student.inputs.device, dtypes)


def on_device(tensor: Tensor) -> contextlib.AbstractContextManager:
    """Kernels launch on the current device, which need not be the tensors'."""
    return torch.cuda.device(tensor.get_device()) if tensor.is_cuda else contextlib.nullcontext()


def forward(
    job: Job, needs: Needs, goal: Goal | None, allowed: Candidates | None = None
) -> Outcome:
    """Measure every token and, given a goal or a frozen head, perhaps make the gradients too."""
    with on_device(job.student.inputs):
        backend = backend_for(job)
        if not job.heads:
            _log(job, backend, None)
            return existing.forward(job, backend, goal)
        allowed = allowed or candidates(job, needs, goal is not None)
        costs = count_costs(job, backend, needs, allowed)
        # Planned for all tokens first, so that whether a budget suffices does not hang on the mask.
        plan = planner.make_plan(costs)
        _log(job, backend, plan)
        if not may_drop_masked(job):
            return Run(job, backend, plan, None).forward(needs, goal)
        if all(backend.fuses(head) for head in job.heads):
            with contextlib.suppress(LostBetError):
                return Run(job, backend, plan, None).forward(needs, goal, Bet(job.rows.live))
        chosen = job.rows.live.nonzero()[:, 0]
        if len(chosen) == job.tokens:
            job = job._replace(rows=job.rows._replace(live=None))
            return Run(job, backend, plan, None, clean=True).forward(needs, goal)
        plan = planner.make_plan(costs._replace(tokens=len(chosen)))
        return Run(job, backend, plan, chosen).forward(needs, goal)


def backward(job: Job, needs: Needs, outcome: Outcome, slopes: Stats) -> Gradients:
    """The gradients for any slopes, from the kept blocks or from logits computed again."""
    slopes = mapped(slopes, Tensor.contiguous)
    with on_device(job.student.inputs):
        if outcome.plan is None:
            return existing.backward(job, backend_for(job), outcome.stats, slopes)
        run = Run(job, backend_for(job), outcome.plan, outcome.chosen, outcome.clean)
        stats, slopes = take(outcome.stats, outcome.chosen), take(slopes, outcome.chosen)
        if outcome.samples is not None:
            return run.backward_from(outcome.samples, needs, stats, slopes)
        return run.backward(needs, stats, slopes, outcome.kept)


def _log(job: Job, backend: Backend, plan: Plan | None) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    student = job.student
    width = "existing logits" if student.weight is None else f"width {student.inputs.shape[-1]}"
    dtype = str(student.dtype).removeprefix("torch.")
    text = f"{job.tokens} tokens, {student.classes} classes, {width}, {dtype}: "
    text += f"{backend.name} backend"
    if plan is not None:
        form = block_form(job, student, backend, plan.schedule != "forward")
        kept = f" for {plan.kept} tokens" * (0 < plan.kept < job.tokens)
        text += f", {plan.schedule} schedule{kept}, {form} {plan.rows} rows at a time"
        text += f", holds up to {plan.held / planner.MIB:.1f} MiB if no token is masked"
    _log_once("%s", text)
