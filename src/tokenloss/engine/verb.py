"""The verb behind every loss: statistics for each token, or a scalar that is made from them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, LogitsSource, Stats, filled, precise
from tokenloss.backends.rows import TokenRows
from tokenloss.engine import chunking
from tokenloss.engine.device import on_device
from tokenloss.engine.forecast import forecast_for
from tokenloss.engine.gradient import WEIGHT
from tokenloss.engine.memory import allocate, block_shapes, defaults_of, row_bytes
from tokenloss.engine.operator import GRADIENTS, Outcome
from tokenloss.engine.passes import Pass
from tokenloss.engine.plain import gradient_with_graph, refuse_second_order
from tokenloss.engine.plan import Plan, plan_for
from tokenloss.engine.spec import Gradients, Held, LossSpec, NeedsGrad, Reduction, Shapes
from tokenloss.engine.table import Count, room_for


class Measure(NamedTuple):
    """See `operator.Verb`. It gives the `published` statistics and the reduction's totals."""

    spec: LossSpec
    needs_grad: NeedsGrad
    reduction: Reduction | None
    published: tuple[str, ...]

    @property
    def results(self) -> tuple[str, ...]:
        return self.published + (() if self.reduction is None else self.reduction.names)

    @property
    def differentiable(self) -> tuple[str, ...]:
        return self.spec.differentiable if self.reduction is None else ("loss",)

    def forward(self, in_operator: bool) -> Outcome:
        spec, needs_grad, reduction, published = self
        plan = plan_for(spec, needs_grad, reduction, "operator" if in_operator else "eager")
        if (forecast := forecast_for(spec, plan)) is not None and forecast.waiting_pays():
            plan = plan_for(spec, needs_grad, None, "keep")
        run, sources = Pass(spec, plan, reduction), spec.sides
        table, held, totals, streamed = run.forward(spec, reduction)
        results = table.by_token(published, run.tokens) if published else {}
        results.update(zip(reduction.names if reduction else (), totals, strict=True))
        if not any(needs_grad):
            return Outcome(results, {})
        if (weight := held.pop("weight", None)) is not None:
            sources = spec.student._replace(weight=weight, fingerprint=None), *sources[1:]
        if in_operator and plan.schedules[0] == "stream":  # It hands on nothing but the gradients.
            held, streamed = {}, streamed or run.backward(sources, held, table, None, None)
        elif in_operator:
            held = self._defined(run, held)
        elif streamed:
            # Gradients that serve any first backward need no operands if they can serve a second
            # too. And a second is not worth a copy of an inference tensor.
            is_small = plan.is_projected and not needs_grad[WEIGHT]
            if len(self.differentiable) == 1 and (is_small or any(map(_needs_copy, sources))):
                held, sources = {}, ()
            if reduction is None and (live := spec.live) is not None:
                held["live_tokens"] = live
        for name, gradient in zip(GRADIENTS, streamed, strict=False):
            if gradient is not None:
                held[name] = gradient
        first = "loss" if reduction else spec.differentiable[0]
        note = None if forecast is None else functools.partial(forecast.note, spec.live)
        return Outcome(results, held, sources, _Backward(run, first if streamed else None, note))

    def shapes(self) -> tuple[Shapes, Shapes]:
        spec, tokens = self.spec, self.spec.tokens
        plan = Plan(spec, self.needs_grad, self.reduction, "operator")
        others = plan.columns.others.items()
        results: Shapes = dict.fromkeys(self.published, ((tokens,), plan.number))
        results |= {x: ((tokens, *axes), dtype) for x, (axes, dtype) in others if x in results}
        results |= dict.fromkeys(self.results[len(results) :], ((), plan.number))
        return results, self._held_shapes(plan, room_for(tokens))

    def backward(self, held: Held, upstream: Held) -> Gradients:
        spec, head = self.spec, self.spec.student
        plan = plan_for(spec, self.needs_grad, self.reduction, "operator")
        run = Pass(spec, plan, self.reduction)
        if "order" in held and plan.may_wait(run.tokens, run.device):
            with on_device(held["count"]):
                run.count = Count(held["count"])
        gradients = _Backward(run, None)(spec.sides, held, upstream, None)
        if plan.pads and (kept := min(run.chunking.kept, run.rows)):
            # An operator must leave its arguments as they were, so the targets' entries go again.
            values, table = held["logits0"][:kept], plan.columns.table(held, kept, kept)[0]
            block = Block("exponentials", values, head.classes, head.vocab, head.vocab_start)
            with on_device(values):
                plan.backend.fix_target_grad(block, *table[:2], Stats(), None, None)
        return gradients

    def scale(self, held: Held, upstream: Held) -> list[Tensor]:
        """The streamed gradients times their upstream gradient, for the compiler to trace."""
        spec, factor = self.spec, upstream[self.differentiable[0]]
        if self.reduction is None:
            factor = factor if (live := spec.live) is None else factor.where(live, 0)
            factor = factor.view(*spec.student.inputs.shape[:-1], 1)
        pairs = [
            (held[x], y) for x, y in zip(GRADIENTS, spec.student.leaves, strict=True) if x in held
        ]
        return [(x.to(precise(x.dtype)) * factor).to(filled(leaf).dtype) for x, leaf in pairs]

    def _held_shapes(self, plan: Plan, room: int) -> Shapes:
        spec, schedule = self.spec, plan.schedules[0]
        if schedule in ("forward", "stream"):
            leaves = zip(GRADIENTS, spec.student.leaves, self.needs_grad, strict=True)
            return {
                name: (x.shape, torch.float32 if plan.waits_for_scale else x.dtype)
                for name, x, is_needed in leaves
                if is_needed and x is not None
            }
        shapes = plan.columns.shapes(room, plan.always_reorders)
        if schedule == "sample":
            shapes |= plan.sample_shapes(room)
        if schedule == "keep":
            rows = chunking.tokens_to_keep(room, row_bytes(spec, plan.formats), defaults_of(spec))
            rows = torch.sym_max(rows, 2)  # Sizes of 0 and 1 would set a guard.
            for index, side in enumerate(spec.sides):
                if side.weight is not None:
                    shapes |= block_shapes(plan.formats[index], side, rows, side.classes, index)
        return shapes

    def _defined(self, run: Pass, held: Held) -> Held:
        """Just what `shapes` promises, with zeros wherever forward wrote nothing."""
        student, rows = self.spec.student, min(run.chunking.kept, run.wait())
        if run.plan.schedules[0] == "keep" and "logits0" not in held and "logits1" not in held:
            shapes = self._held_shapes(run.plan, run.room)
            held |= allocate(student.inputs, {x: y for x, y in shapes.items() if x not in held})
        for name, values in held.items():
            if name.startswith(("logits", "tops")) and rows < values.shape[0]:
                values[rows:] = 0
            if name.startswith("logits") and student.classes < values.shape[1]:
                values[:, student.classes :] = 0
        return held


class _Backward:
    """Scales the gradients that forward streamed for one result, or else makes them now."""

    def __init__(
        self, run: Pass, streamed_for: str | None, note: Callable[[Tensor], None] | None = None
    ) -> None:
        """`note` is told the upstream gradient, if just one result gets one."""
        self.run, self.streamed_for, self.note = run, streamed_for, note

    def __call__(
        self, sources: Sequence[LogitsSource], held: Held, upstream: Held, into: Tensor | None
    ) -> Gradients:
        run, factor = self.run, upstream.get("loss")
        if self.note is not None and [x.dim() for x in upstream.values()] == [1]:
            self.note(*upstream.values())
        if len(upstream) == 1 and self.streamed_for in upstream:
            refuse_second_order()
            return self._scale(held, upstream[self.streamed_for].contiguous())
        if not sources:
            raise RuntimeError(
                "A second backward needs a teacher's logits or a head's weight again, but they "
                "were made under torch.inference_mode(), which hides any change to them. Make "
                "them under torch.no_grad(), or pass a clone."
            )
        table, _ = run.plan.columns.table(held, run.all_rows, run.tokens)
        if torch.is_grad_enabled():
            gradient = gradient_with_graph(sources[0], table.token_inputs, upstream)
            return gradient, None, None, None, None
        table = table.with_gradients(Stats(**upstream)) if factor is None else table
        gradients = run.backward(sources, held, table, factor, into)
        if run.plan.options.overwrite:
            torch.autograd.graph.increment_version(sources[0].inputs)
        return gradients

    def _scale(self, held: Held, factor: Tensor) -> Gradients:
        """A large gradient is scaled where it lies, so it serves once.

        `.data` keeps autograd from objecting at a second backward, which computes it again.
        """
        found: list[Tensor | None] = [None] * 5
        plan = self.run.plan
        backend = plan.backend.within(self.run.chunking.scratch, None)
        if is_large := plan.needs_grad[WEIGHT] or not plan.is_projected:
            self.streamed_for = None
        with on_device(factor):
            for place, (_, dtype) in self.run.layouts.items():
                out = values = held[GRADIENTS[place]].data
                if not is_large or values.dtype != dtype:
                    out = torch.empty_like(values, dtype=dtype)
                matrices = TokenRows.of(values).matrix, TokenRows.of(out).matrix
                backend.scale_rows(*matrices, factor, held.get("live_tokens"))
                found[place] = out
        return tuple(found)


def _needs_copy(side: LogitsSource) -> bool:
    return (side.inputs if side.weight is None else side.weight).is_inference()
