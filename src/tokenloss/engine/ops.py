"""The passes as `torch.library` operators, which is how `torch.compile` sees them.

An operator spans a whole loop over chunks, so one compiled graph serves any token count. Its
outputs must therefore not depend on the plan. Gradients are made either "early", in forward, or
"late", in backward, and which is settled without looking at the token count.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import TILE, Form, Slot, Source, Sparse, Stats, precise
from tokenloss.engine import passes
from tokenloss.engine import plan as planner
from tokenloss.engine.blocks import Buffer
from tokenloss.engine.costs import candidates, count_costs, habits_of
from tokenloss.engine.forms import block_dtype, block_form, padded, row_bytes, waits_for_scale
from tokenloss.engine.job import Goal, Job, Needs, unit_goal
from tokenloss.engine.outcome import Outcome, empty_samples, empty_stats, shaped_like
from tokenloss.engine.packing import pack, unpack
from tokenloss.engine.plain import NO_SECOND_ORDER


class _Call(NamedTuple):
    """An operator's arguments. Its outputs are the statistics, a carrier, then what is held."""

    job: Job
    needs: Needs
    goal: Goal | None

    @property
    def early(self) -> bool:
        first = candidates(self.job, self.needs, self.goal is not None)[0]
        return first == ("stream", 0) and may_stream(self.job)

    def candidates(self) -> planner.Candidates:
        if self.early and waits_for_scale(self.job):  # early gradients are fp32 in any schedule
            return (("stream", 0),)
        if self.early or self.job.is_sampled or not any(self.needs):
            return candidates(self.job, self.needs, self.goal is not None)
        return (("keep" if self.kept_rows() else "recompute", 0),)

    def kept_sides(self) -> list[tuple[Form, Source]]:
        """The heads whose logits may be kept, and in which form."""
        job = self.job
        if self.early or job.is_sampled or not any(self.needs):
            return []
        if job.options.memory_budget is not None:
            return []
        return [(block_form(job, head, passes.backend_for(job), True), head) for head in job.heads]

    def kept_rows(self) -> int:
        row = sum(row_bytes(*side) for side in self.kept_sides())
        return planner.tokens_to_keep(self.job.tokens, row, habits_of(self.job)) if row else 0

    def empty_held(self) -> list[Tensor]:
        """The samples, the early gradients or the kept blocks, unfilled."""
        student = self.job.student
        if self.job.is_sampled and any(self.needs):
            return list(empty_samples(self.job, self.job.tokens))
        if self.early:
            dtype = torch.float32 if waits_for_scale(self.job) else None
            wanted = (x for x, needed in zip(student.leaves, self.needs, strict=True) if needed)
            return [leaf.new_empty(leaf.shape, dtype=dtype) for leaf in wanted]
        # Blocks that are not kept have two rows, since sizes of 0 and 1 would set a guard.
        rows = torch.sym_max(self.kept_rows(), torch.sym_min(self.job.tokens, 2))
        held, empty = [], student.inputs.new_empty
        for form, head in self.kept_sides():
            held.append(empty(rows, padded(student.classes), dtype=block_dtype(form, head)))
            if form == "offsets":
                held.append(empty(rows, -(-student.classes // TILE), dtype=torch.float32))
        return held


def may_stream(job: Job) -> bool:
    """Early fp16 gradients are outputs in fp32, for which a budget may have no room."""
    return not waits_for_scale(job) or job.options.memory_budget is None


def can_pack(objective: object) -> bool:
    """The library's objectives are named tuples. A user's function cannot enter an operator."""
    return isinstance(objective, tuple)


def statistics(job: Job, needs: Needs) -> Stats:
    return _measure(job, needs, None)[0]


def total(job: Job, needs: Needs, goal: Goal) -> tuple[Tensor, Stats]:
    stats, carrier = _measure(job, needs, goal)
    return goal.value(stats, job.rows.live) + carrier, stats


def _measure(job: Job, needs: Needs, goal: Goal | None) -> tuple[Stats, Tensor]:
    """The job's statistics, and a carrier of value 0 on which a goal's gradients hang."""
    job = job._replace(options=job.options._replace(skip_masked=False, overwrite=False))
    leaves = [leaf for leaf, needed in zip(job.student.leaves, needs, strict=True) if needed]
    outputs = _forward(leaves, *pack(_Call(job, needs, goal)))
    names = job.columns
    stats = Stats(**{name: outputs[index] for index, name in enumerate(names)})
    return stats, outputs[len(names)]


@torch.library.custom_op("tokenloss::forward", mutates_args=())
def _forward(
    leaves: list[Tensor], layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> list[Tensor]:
    """`leaves` are the inputs that get gradients. The packed call holds them too, detached."""
    call = job, needs, goal = unpack(layout, tensors, ints, floats)
    outcome = passes.forward(job, needs, goal, call.candidates())
    if outcome.samples is not None:
        held = list(outcome.samples)
    elif call.early:
        gradients = outcome.streamed
        if not gradients:  # the budget had no room to stream
            slopes = (goal or unit_goal(job)).slopes(outcome.stats, job.differentiable)
            gradients = passes.backward(job, needs, outcome, slopes)
        held = [x for x in shaped_like(job.student, gradients) if x is not None]
    else:
        buffers = [buffer for buffer in outcome.kept if buffer]
        for buffer in buffers:
            buffer.values[:, job.student.classes :] = 0  # an output holds nothing undefined
        held = [x for buffer in buffers for x in buffer if x is not None]
        held = held or [unused.zero_() for unused in call.empty_held()]
    stats = outcome.stats
    return [*(getattr(stats, name) for name in job.columns), stats.shift.new_zeros(()), *held]


@_forward.register_fake
def _(leaves: list[Tensor], *packed: Any) -> list[Tensor]:
    call = unpack(*packed)
    stats = empty_stats(call.job, call.job.tokens)
    columns = [getattr(stats, name) for name in call.job.columns]
    return [*columns, stats.shift.new_empty(()), *call.empty_held()]


@torch.library.custom_op("tokenloss::backward", mutates_args=())
def _backward(
    outputs: list[Tensor],
    upstream: list[Tensor],
    layout: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> list[Tensor]:
    """Late gradients, from forward's outputs and a slope for each differentiable statistic."""
    call = job, needs, _ = unpack(layout, tensors, ints, floats)
    stats = Stats(**dict(zip(job.columns, outputs, strict=False)))
    slopes = Stats(**dict(zip(job.differentiable, upstream, strict=True)))
    plan = None
    if job.heads:
        costs = count_costs(job, passes.backend_for(job), needs, call.candidates())
        plan = planner.make_plan(costs)
    kept: list[Buffer | None] = []
    if call.kept_rows():
        held = iter(outputs[len(job.columns) + 1 :])
        forms = (form for form, _ in call.kept_sides())
        buffers = (Buffer(next(held), next(held) if x == "offsets" else None) for x in forms)
        kept = [None if side.weight is None else next(buffers) for side in job.sides]
    outcome = Outcome(stats, plan, None, tuple(kept))
    if job.is_sampled:
        outcome = outcome._replace(samples=Sparse(*outputs[-2:]))
    gradients = shaped_like(job.student, passes.backward(job, needs, outcome, slopes))
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _(outputs: list[Tensor], upstream: list[Tensor], *packed: Any) -> list[Tensor]:
    job, needs, _ = unpack(*packed)
    return [
        x.new_empty(x.shape) for x, needed in zip(job.student.leaves, needs, strict=True) if needed
    ]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    _, layout, tensors, ints, floats = inputs
    job, _, goal = unpack(layout, tensors, ints, floats)
    names = job.columns
    carries = [name in job.differentiable and goal is None for name in names] + [goal is not None]
    carries += [False] * (len(output) - len(carries))
    ctx.mark_non_differentiable(*(x for x, yes in zip(output, carries, strict=True) if not yes))
    ctx.set_materialize_grads(False)
    ctx.packed, ctx.count = (layout, ints, floats), len(tensors)
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, upstream: list[Slot]) -> tuple:
    if torch.is_grad_enabled():
        raise RuntimeError(NO_SECOND_ORDER)
    layout, ints, floats = ctx.packed
    saved = [tensor.detach() for tensor in ctx.saved_tensors]
    tensors, outputs = saved[: ctx.count], saved[ctx.count :]
    call = job, needs, goal = unpack(layout, tensors, ints, floats)
    names = job.columns
    given = dict(zip(names, upstream, strict=False))
    slopes = [
        torch.zeros_like(outputs[names.index(name)]) if given[name] is None else given[name]
        for name in job.differentiable
    ]
    if call.early:
        factor = upstream[len(names)]
        if goal is None:
            factor = slopes[0] if job.rows.live is None else slopes[0].where(job.rows.live, 0)
            factor = factor.view(*job.student.inputs.shape[:-1], 1)
        leaves = [x for x, needed in zip(job.student.leaves, needs, strict=True) if needed]
        pairs = zip(outputs[len(names) + 1 :], leaves, strict=True)
        gradients = [(x.to(precise(x.dtype)) * factor).to(leaf.dtype) for x, leaf in pairs]
    else:
        gradients = _backward(outputs, slopes, layout, tensors, ints, floats)
    return gradients, None, [None] * len(tensors), None if ints else [], None if floats else []


_forward.register_autograd(_differentiate, setup_context=_save)
