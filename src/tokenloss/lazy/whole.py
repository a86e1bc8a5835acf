"""An expression's rows all at once, in plain PyTorch, which can be compiled and differentiated."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.protocol import LogitsSource
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.plain import materialize
from tokenloss.engine.spec import Gradients
from tokenloss.lazy.nodes import Formula, Leaf, Operand, Port, leaves
from tokenloss.lazy.program import Program, without_autocast
from tokenloss.lazy.root import Root, select
from tokenloss.lazy.strips import Job


def evaluate_whole(job: Job, operands_of: Callable[[Leaf], LogitsSource]) -> tuple[Tensor, ...]:
    """`operands_of` gives a leaf's operands, with the history that its gradient should take."""
    program, device = Program(job.node, job.dtype, is_real=True), leaves(job.node)[0].root.device
    with without_autocast(device):
        is_wide = program.is_wide and len(program.inputs) > 1  # Another input may be a statistic.
        rows = [_rows(x, operands_of(x), is_wide and x.root.gave_raw) for x in program.inputs]
        results = program.run([x.to(device) for x in rows])
    if (groups := job.groups) is None:
        return results
    found = results[0] if results[0].is_floating_point() else results[0].long()
    empty, index = (
        found.new_zeros(groups.size, found.shape[1]),
        groups.of_token[:, None].expand_as(found),
    )
    return (empty.scatter_reduce(0, index, found, groups.reduction, include_self=False),)


def differentiate_whole(job: Job) -> dict[Port, Gradients]:
    """For `create_graph=True`: the gradients of each port's operands, with a graph of their own."""
    sources: dict[Port, LogitsSource] = {}
    heads = [leaf.root for leaf in leaves(job.node) if isinstance(leaf, Formula)]
    if heads:
        heads[0].observer.fall_back("a second derivative")

    def operands_of(leaf: Leaf) -> LogitsSource:
        if leaf.port is None:
            return leaf.root.values
        if leaf.port not in sources:  # Views, so that each gradient leaves out the others' paths.
            source = leaf.root.source
            views = [x if x is None else x.view_as(x) for x in source.leaves]
            sources[leaf.port] = LogitsSource(*views, *source[len(views) :])  # type: ignore[arg-type]
        return sources[leaf.port]

    pairs = zip(evaluate_whole(job, operands_of), job.grads, strict=True)
    outputs, upstream = zip(*[(x, y.to(x)) for x, y in pairs if y is not None], strict=True)
    wanted = [
        x for each in sources.values() for x in each.leaves if x is not None and x.requires_grad
    ]
    found = iter(
        torch.autograd.grad(outputs, wanted, upstream, create_graph=True, allow_unused=True)
    )
    return {
        port: tuple(next(found) if x is not None and x.requires_grad else None for x in each.leaves)
        for port, each in sources.items()
    }


def with_true_values(root: Root, source: LogitsSource, rows: Tensor | None = None) -> LogitsSource:
    """Like `verified`, but a copy that an optimiser's step caused takes the history along."""
    checked = verified(source, root.options, rows)
    field = "inputs" if source.weight is None else "weight"
    old, new = getattr(source, field), getattr(checked, field)
    if new is old or not old.requires_grad:
        return checked
    return checked._replace(**{field: new + (old - old.detach())})


def _rows(leaf: Leaf, source: LogitsSource, is_wide: bool) -> Tensor:
    source = with_true_values(leaf.root, source)
    if isinstance(leaf, Operand) and leaf.shape is not None:
        return source.inputs.reshape(leaf.shape)
    u = None if source.u is None else select(source.u, leaf.positions)
    source = source._replace(inputs=select(source.inputs, leaf.positions), u=u)
    source = source._replace(scale=1.0, softcap=None)
    if source.weight is not None and (dtype := leaf.root.dtype_of(is_wide)) != leaf.root.row_dtype:
        operands = [x if x is None else x.to(source.dtype) for x in source.leaves]
        source = LogitsSource(*operands, *source[len(operands) :])._replace(dtype=dtype)  # type: ignore[arg-type]
    if source.bias is None or leaf.root.row_dtype.itemsize <= source.dtype.itemsize:
        rows = materialize(source)
    else:
        rows = materialize(source._replace(bias=None)) + source.bias[: source.classes].float()
    if source.shard is not None and leaf.root.observer.gathers:
        return parallel.gathered(rows, source.shard)
    return rows
