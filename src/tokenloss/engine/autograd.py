"""Ties the passes to autograd, in eager mode.

Forward runs outside any autograd Function, so that a user's objective can keep its own graph. A
small Function then attaches the results to the logits' inputs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import Node

from tokenloss.backends.protocol import LogitsSource, Stats, filled
from tokenloss.engine import passes
from tokenloss.engine.accumulation import grad_to_add_into, leaf_node
from tokenloss.engine.blocks import TokenRows
from tokenloss.engine.live import spread
from tokenloss.engine.packing import put_back, set_aside
from tokenloss.engine.plain import gradient_with_graph, refuse_second_order
from tokenloss.engine.plan import backend_for
from tokenloss.engine.saved import Gradients, Saved, shaped_like
from tokenloss.engine.spec import LossSpec, NeedsGrad, Reduction, mapped, take
from tokenloss.torch_compat import has_saved_tensor_hooks, is_in_forward_mode, never_compiled_alone

_State = tuple[LossSpec, NeedsGrad, Saved, Stats, Node | None]


def statistics(spec: LossSpec, needs_grad: NeedsGrad) -> Stats:
    spec, node = _with_leaf_node(spec, needs_grad)
    if is_in_forward_mode():
        _refuse_tangents(spec)
    with torch.no_grad():
        saved, _ = passes.forward_rows(spec, needs_grad, None)
        stats = spread(saved.stats, saved.live_indices, spec.tokens)
    if not any(needs_grad):
        return stats
    if spec.options.overwrite and has_saved_tensor_hooks():
        # Autograd does not check what hooks save, so another reader would get the gradient.
        spec = spec._replace(options=spec.options._replace(overwrite=False))
    columns = _Statistics.apply((spec, needs_grad, saved, stats, node), *spec.student.leaves)
    return stats._replace(**dict(zip(spec.differentiable, columns, strict=True)))


def total(
    spec: LossSpec, needs_grad: NeedsGrad, reduction: Reduction, with_stats: bool
) -> tuple[Tensor, Stats]:
    spec, node = _with_leaf_node(spec, needs_grad)
    needs_graph = reduction.requires_grad
    if is_in_forward_mode():
        _refuse_tangents(spec)
        needs_graph = True  # so that autograd sees any other tangent, and refuses it
    with torch.no_grad():
        saved, reducer = passes.forward_rows(spec, needs_grad, reduction)
        assert reducer is not None
        value = reducer.value(saved.stats) if reducer.has_value and not needs_graph else None
        stats = Stats()
        if with_stats or value is None:
            stats = spread(saved.stats, saved.live_indices, spec.tokens)
        # For a backward that recomputes. By then a user's objective may give other values.
        state = spec, needs_grad, saved, reducer.all_stat_grads(), node
    if value is None:  # Other inputs need gradients too, which the objective's own graph gives.
        value = reduction.value(stats, spec.token_inputs.live)
    return _Total.apply(state, value, *spec.student.leaves), stats


def _with_leaf_node(spec: LossSpec, needs_grad: NeedsGrad) -> tuple[LossSpec, Node | None]:
    """A weight that has no `.grad` of its own gets the ordinary plan, which may stream."""
    node = leaf_node(spec.student, spec.options, needs_grad)
    if node is None and spec.options.accumulate:
        spec = spec._replace(options=spec.options._replace(accumulate=False))
    return spec, node


def _refuse_tangents(spec: LossSpec) -> None:
    if any(x is not None and unpack_dual(x).tangent is not None for x in spec.student.leaves):
        raise RuntimeError("Forward-mode derivatives are not supported. Use backward().")


class _Statistics(torch.autograd.Function):
    """Attaches the differentiable statistics to the logits' inputs."""

    @staticmethod
    def forward(ctx: Any, state: _State, *_: Any) -> tuple:
        spec, needs_grad, saved, stats, node = state
        ctx.set_materialize_grads(False)
        ctx.record = _Record(ctx, spec, needs_grad, saved, None, node)
        columns = [getattr(stats, name) for name in spec.differentiable]
        # The caller may change its results in place, so they must not be the saved ones.
        return tuple([x.clone() for x in columns] if stats is saved.stats else columns)

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple:
        record, tensors = ctx.record, ctx.saved_tensors
        spec, saved, _ = record.restore(tensors)
        pairs = zip(spec.differentiable, upstream, strict=True)
        given = {name: grad for name, grad in pairs if grad is not None}
        if not given:
            return (None,) * 6
        if torch.is_grad_enabled():
            return None, gradient_with_graph(spec, given), None, None, None, None
        if record.has_streamed and list(given) == [spec.differentiable[0]]:
            factor, live = filled(upstream[0]).contiguous(), spec.token_inputs.live
            return None, *record.spend(tensors, factor if live is None else factor.where(live, 0))
        return None, *record.differentiate(spec, saved, take(Stats(**given), saved.live_indices))


class _Total(torch.autograd.Function):
    """Attaches the inputs' gradients, usually made in forward already, to the scalar loss."""

    @staticmethod
    def forward(ctx: Any, state: _State, value: Tensor, *_: Any) -> Tensor:
        ctx.record = _Record(ctx, *state)
        return value.detach()

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        refuse_second_order()
        record, tensors = ctx.record, ctx.saved_tensors
        if record.has_streamed:
            return None, upstream, *record.spend(tensors, upstream)
        spec, saved, stat_grads = record.restore(tensors)
        return None, upstream, *record.differentiate(spec, saved, mapped(stat_grads, upstream.mul))


class _Record:
    """What backward needs, without the tensors. Autograd holds those, for its hooks and checks."""

    def __init__(
        self,
        ctx: Any,
        spec: LossSpec,
        needs_grad: NeedsGrad,
        saved: Saved,
        stat_grads: Stats | None,
        node: Node | None,
    ) -> None:
        self._leaf_node = node
        self.needs_grad, self.has_streamed = needs_grad, bool(saved.streamed)
        tensors = list(shaped_like(spec.student, saved.streamed)) if self.has_streamed else []
        self._first = len(tensors)
        self._backend = backend_for(spec)
        self._dtypes = [x if x is None else x.dtype for x in spec.student.leaves]
        self._lacks_inputs = False
        # These streamed gradients serve any first backward. A second is not worth a large copy.
        if self.has_streamed and (stat_grads is not None or len(spec.differentiable) == 1):
            self._lacks_inputs = any(_largest_input(side).is_inference() for side in spec.sides)
        if self._lacks_inputs:
            spec = spec._replace(student=_emptied(spec.student), teacher=None)
        self._layout = set_aside((spec, saved._replace(streamed=()), stat_grads), tensors)
        ctx.save_for_backward(*tensors)

    def restore(self, tensors: tuple[Tensor | None, ...]) -> tuple[LossSpec, Saved, Stats]:
        return put_back(self._layout, iter(tensors[self._first :]))

    def differentiate(self, spec: LossSpec, saved: Saved, stat_grads: Stats) -> Gradients:
        """The inputs' gradients, for `stat_grads` that have an entry for each computed token."""
        if self._lacks_inputs:
            raise RuntimeError(
                "A second backward needs a teacher's logits or a head's weight again, but they "
                "were made under torch.inference_mode(), which hides any change to them. Make "
                "them under torch.no_grad(), or pass a clone."
            )
        into = grad_to_add_into(self._leaf_node)
        gradients = passes.backward_rows(spec, self.needs_grad, saved, stat_grads, into)
        if spec.options.overwrite:
            torch.autograd.graph.increment_version(spec.student.inputs)
        return shaped_like(spec.student, gradients)

    def spend(self, tensors: tuple[Tensor | None, ...], factor: Tensor) -> Gradients:
        """The streamed gradients times their upstream gradient, in place where the dtype allows.

        So they serve once. `.data` keeps autograd from objecting at a second backward, which
        computes them again.
        """
        self.has_streamed = False

        def scaled(gradient: Tensor, dtype: Any) -> Tensor:
            out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
            if gradient.numel():
                matrix = TokenRows.of(gradient).matrix
                out_matrix = matrix if out is gradient else TokenRows.of(out).matrix
                self._backend.scale_rows(matrix, factor, out_matrix)
            return out

        pairs = zip(tensors, self._dtypes, strict=False)
        with passes.on_device(factor):
            return tuple([x if x is None else scaled(x.data, dtype) for x, dtype in pairs])


def _largest_input(side: LogitsSource) -> Tensor:
    return side.inputs if side.weight is None else side.weight


def _emptied(side: LogitsSource) -> LogitsSource:
    return side if side.weight is None else side._replace(weight=side.weight.new_empty(0))
