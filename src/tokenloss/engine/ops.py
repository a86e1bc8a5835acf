"""The passes as `torch.library` operators, which is how `torch.compile` sees them.

An operator spans a whole loop over chunks, so one compiled graph serves any token count. Its
outputs must therefore not depend on the chunking. `plan.CompiledPlan` says what they hold.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import Sparse, Stats, filled, precise
from tokenloss.engine import passes
from tokenloss.engine.blocks import Buffer
from tokenloss.engine.packing import pack, unpack
from tokenloss.engine.plain import refuse_second_order
from tokenloss.engine.plan import CompiledPlan, plan_for
from tokenloss.engine.saved import Saved, empty_samples, empty_stats, shaped_like
from tokenloss.engine.spec import LossSpec, NeedsGrad, Reduction, unit_reduction


class _Call(NamedTuple):
    """An operator's arguments. Its outputs are the statistics, a carrier, then what is held."""

    spec: LossSpec
    needs_grad: NeedsGrad
    reduction: Reduction | None

    def plan(self) -> CompiledPlan:
        return CompiledPlan(self.spec, self.needs_grad, self.reduction is not None)

    def leaves(self) -> list[Tensor]:
        """The inputs that get gradients."""
        pairs = zip(self.spec.student.leaves, self.needs_grad, strict=True)
        return [filled(leaf) for leaf, needed in pairs if needed]

    def empty_held(self) -> list[Tensor]:
        """The samples, the early gradients or the kept blocks, unfilled."""
        spec, plan = self.spec, self.plan()
        if spec.is_sampled and any(self.needs_grad):
            return list(empty_samples(spec, spec.tokens))
        if plan.early:
            dtype = torch.float32 if spec.waits_for_scale else None
            return [leaf.new_empty(leaf.shape, dtype=dtype) for leaf in self.leaves()]
        # Blocks that are not kept have two rows, since sizes of 0 and 1 would set a guard.
        rows = torch.sym_max(plan.kept_rows, torch.sym_min(spec.tokens, 2))
        buffers = [format.empty(head, rows, head.classes) for format, head in plan.kept]
        return [tensor for buffer in buffers for tensor in buffer.tensors]


def statistics(spec: LossSpec, needs_grad: NeedsGrad) -> Stats:
    return _measure(spec, needs_grad, None)[0]


def total(spec: LossSpec, needs_grad: NeedsGrad, reduction: Reduction) -> tuple[Tensor, Stats]:
    stats, carrier = _measure(spec, needs_grad, reduction)
    return reduction.value(stats, spec.token_inputs.live) + carrier, stats


def _measure(
    spec: LossSpec, needs_grad: NeedsGrad, reduction: Reduction | None
) -> tuple[Stats, Tensor]:
    """The statistics, and a carrier of value 0 on which a reduction's gradients hang."""
    spec = spec._replace(options=spec.options._replace(skip_masked=False, overwrite=False))
    leaves = [leaf for leaf, needed in zip(spec.student.leaves, needs_grad, strict=True) if needed]
    outputs = _forward(leaves, *pack(_Call(spec, needs_grad, reduction)))
    names = spec.columns
    stats = Stats(**{name: outputs[index] for index, name in enumerate(names)})
    return stats, outputs[len(names)]


@torch.library.custom_op("tokenloss::forward", mutates_args=())
def _forward(
    leaves: list[Tensor], layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> list[Tensor]:
    """`leaves` are the inputs that get gradients. The packed call holds them too, detached."""
    call = spec, needs_grad, reduction = unpack(layout, tensors, ints, floats)
    plan = call.plan()
    if plan.early and reduction is None:
        reduction = unit_reduction(spec, spec.tokens)
    saved = passes.forward(spec, needs_grad, reduction, plan.allowed)
    if saved.samples is not None:
        held = list(saved.samples)
    elif plan.early:
        held = [x for x in shaped_like(spec.student, saved.streamed) if x is not None]
    else:
        buffers = [buffer for buffer in saved.kept if buffer]
        for buffer in buffers:
            buffer.values[:, spec.student.classes :] = 0  # an output holds nothing undefined
        held = [tensor for buffer in buffers for tensor in buffer.tensors]
        held = held or [unused.zero_() for unused in call.empty_held()]
    columns = [getattr(saved.stats, name) for name in spec.columns]
    return [*columns, filled(saved.stats.row_offset).new_zeros(()), *held]


@_forward.register_fake
def _(leaves: list[Tensor], *packed: Any) -> list[Tensor]:
    call = spec, _, _ = unpack(*packed)
    stats = empty_stats(spec, spec.columns, spec.tokens)
    columns = [getattr(stats, name) for name in spec.columns]
    return [*columns, filled(stats.row_offset).new_empty(()), *call.empty_held()]


@torch.library.custom_op("tokenloss::backward", mutates_args=())
def _backward(
    outputs: list[Tensor],
    upstream: list[Tensor],
    layout: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> list[Tensor]:
    """Late gradients, from forward's outputs and the gradients of its statistics."""
    call = spec, needs_grad, _ = unpack(layout, tensors, ints, floats)
    stats = Stats(**dict(zip(spec.columns, outputs, strict=False)))
    stat_grads = Stats(**dict(zip(spec.differentiable, upstream, strict=True)))
    plan = call.plan()
    chunking = plan_for(spec, needs_grad, False, plan.allowed).chunking(spec, spec.tokens)
    kept: list[Buffer | None] = []
    if plan.kept_rows:
        held = iter(outputs[len(spec.columns) + 1 :])
        buffers = (
            Buffer(format.name, *[next(held) for _ in format.matrices(head, head.classes)])
            for format, head in plan.kept
        )
        kept = [None if side.weight is None else next(buffers) for side in spec.sides]
    saved = Saved(stats, chunking, None, tuple(kept))
    if spec.is_sampled:
        saved = saved._replace(samples=Sparse(*outputs[-2:]))
    gradients = shaped_like(spec.student, passes.backward(spec, needs_grad, saved, stat_grads))
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _(outputs: list[Tensor], upstream: list[Tensor], *packed: Any) -> list[Tensor]:
    return [leaf.new_empty(leaf.shape) for leaf in unpack(*packed).leaves()]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    _, layout, tensors, ints, floats = inputs
    spec, _, reduction = unpack(layout, tensors, ints, floats)
    names = spec.columns
    carries = [name in spec.differentiable and reduction is None for name in names]
    carries.append(reduction is not None)
    carries += [False] * (len(output) - len(carries))
    ctx.mark_non_differentiable(*(x for x, yes in zip(output, carries, strict=True) if not yes))
    ctx.set_materialize_grads(False)
    ctx.packed, ctx.count = (layout, ints, floats), len(tensors)
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple:
    refuse_second_order()
    layout, ints, floats = ctx.packed
    held = [tensor.detach() for tensor in ctx.saved_tensors]
    tensors, outputs = held[: ctx.count], held[ctx.count :]
    call = spec, _, reduction = unpack(layout, tensors, ints, floats)
    names = spec.columns
    given = dict(zip(names, upstream, strict=False))
    stat_grads = [
        torch.zeros_like(outputs[names.index(name)]) if (x := given[name]) is None else x
        for name in spec.differentiable
    ]
    if call.plan().early:
        factor, live = upstream[len(names)], spec.token_inputs.live
        if reduction is None:
            factor = stat_grads[0] if live is None else stat_grads[0].where(live, 0)
            factor = factor.view(*spec.student.inputs.shape[:-1], 1)
        pairs = zip(outputs[len(names) + 1 :], call.leaves(), strict=True)
        gradients = [(x.to(precise(x.dtype)) * factor).to(leaf.dtype) for x, leaf in pairs]
    else:
        gradients = _backward(outputs, stat_grads, layout, tensors, ints, floats)
    return gradients, None, [None] * len(tensors), None if ints else [], None if floats else []


_forward.register_autograd(_differentiate, setup_context=_save)
