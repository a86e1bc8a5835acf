"""The whole gradient of lazy logits, for a hook, a custom Function or `torch.autograd.grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource, precise
from tokenloss.lazy import gradient, reading, strips
from tokenloss.lazy.folding import some_classes
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.nodes import Formula, Port, Transform, leaves
from tokenloss.lazy.pending import Parts, unavailable
from tokenloss.lazy.positions import Positions
from tokenloss.lazy.root import Root, existing
from tokenloss.lazy.strips import Job
from tokenloss.torch_compat import backward_id

_RESHAPES = ("View", "UnsafeView", "Reshape", "Slice", "Index", "Expand", "AsStrided", "Clone")
_MOST_RESHAPES = 4
_LEAST_SLOPE = 2**-14  # of a softcap, where its input is about 5.5 times the cap


def job_maker(logits: Logits) -> Callable[[Tensor], Job] | None:
    """Turns a real gradient of these logits into work for their heads."""
    place = logits._place()
    if place is None or logits._root.source.shard is not None:
        return None
    rows = logits._rows(place, tracks=False, may_fold=False)._replace(is_tracked=True)
    value = some_classes(rows, place.classes, may_fold=False)
    if value is None:
        return None
    job, shape = reading.job_of(value), (value.count, value.classes)

    def job_for(real: Tensor) -> Job:
        real = (
            real._real("a gradient that a Function computed") if isinstance(real, Logits) else real
        )
        real = real if place.axis is None else real.movedim(place.axis, -1)
        return job._replace(grads=(real.reshape(shape),))

    return job_for


def note_results(
    source: LogitsSource,
    results: Sequence[Tensor],
    again: Callable[[LogitsSource], Sequence[Tensor]],
) -> None:
    """A loss has made its own pass, which gives no gradient of the logits. This can give one later.

    `again` computes the same results from logits that exist. It must not refer to `source`.
    """
    node = None if torch.compiler.is_compiling() else _operands_node(source)
    if node is None or (formula := node.formula) is None:
        return
    upstream: dict[int, tuple[int, Tensor | None]] = {}

    def note(at: int, output: int, gradients: Sequence[Tensor | None]) -> None:
        upstream[at] = backward_id(), gradients[output]

    for at, result in enumerate(results):
        if result.grad_fn is not None:  # A node's hooks run after the caller's hooks on the tensor.
            result.grad_fn.register_prehook(functools.partial(note, at, result.output_nr))
    shape, class_weight = source.inputs.shape[:-1], source.class_weight

    def job(backward: int, gradients: dict[int, tuple[int, Tensor | None]]) -> Job:
        root = formula.root
        with strips.quietly(root.device):
            rows = root.rows(root.operands, formula.positions).detach()
            with torch.enable_grad():
                logits = existing(rows.requires_grad_().view(*shape, rows.shape[1]))
                found = again(formula.transform.applied(logits._replace(class_weight=class_weight)))
            # An earlier backward may have used other results.
            own = {at: x for at, (when, x) in gradients.items() if when == backward}
            given = [(found[at], x) for at, x in own.items() if x is not None]
            grads = torch.autograd.grad([x for x, _ in given], rows, [x for _, x in given])
        raw = formula.but(transform=Transform(1.0, None, rows.shape[1]), kind="logits", factor=1.0)
        return Job(raw, precise(rows.dtype), None, grads)

    node.describe = lambda: functools.partial(job, backward_id(), upstream.copy())


def _operands_node(source: LogitsSource) -> Any:
    """The node that gave a loss these operands. The hidden states may have been reshaped since."""
    node: Any = None
    for leaf in source.leaves:
        node = leaf.grad_fn if leaf is not None and leaf.requires_grad else node
    for _ in range(_MOST_RESHAPES):
        if node is None or hasattr(node, "formula") or not node.name().startswith(_RESHAPES):
            break
        node = node.next_functions[0][0]
    return node if hasattr(node, "formula") else None


class RealGradient(NamedTuple):
    """Logits whose gradient follows from their root's. This does not keep the root alive."""

    port: Port
    positions: Positions
    transform: Transform
    tokens: tuple[int, ...]
    axis: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(logits: Logits) -> "RealGradient | None":
        place = logits._place()
        if place is None or place.axis is None or logits._root.source.shard is not None:
            return None
        value = some_classes(logits._rows(place, False, False), place.classes, may_fold=False)
        node = None if value is None else value.node
        if not isinstance(node, Formula) or node.kind != "logits" or node.port is None:
            return None
        if not node.positions.is_distinct or node.transform.scale == 0:
            return None
        own = place.tokens, place.axis, logits.dtype, logits.device
        return RealGradient(node.port, node.positions, node.transform, *own)

    def compute(self, parts: Parts) -> Tensor:
        jobs = _jobs(parts)
        if not jobs:
            return self._shaped(None) if parts.real is None else parts.real
        root, (scale, softcap, classes) = _root_of(*jobs[0]), self.transform
        root.observer.fall_back("the gradient")
        rows = self.positions.of(strips.logits_gradient(root, jobs))[:, :classes]
        rows = rows.to(precise(rows.dtype)) / scale
        if softcap is not None:
            raw = root.rows(root.operands, self.positions)[:, :classes].to(rows.dtype)
            slopes = 1 - torch.tanh(raw * (scale / softcap)).square()
            if (slopes < _LEAST_SLOPE).any():
                raise RuntimeError(
                    f"Some of these lazy logits are so near their softcap of {softcap:g} that "
                    "rounding would spoil their gradient. To read or change it, use "
                    "logits.materialize() in place of the logits."
                )
            rows = rows / slopes
        return self._shaped(rows) if parts.real is None else self._shaped(rows) + parts.real

    def replaced(self, parts: Parts, real: Tensor) -> Parts:
        """What takes the place of `parts`, if a hook has returned `real` for them."""
        jobs = _jobs(parts)
        if not jobs:
            return Parts(real=real)
        node = Formula(_root_of(*jobs[0]), self.positions, self.port, self.transform)
        rows = real.movedim(self.axis, -1).reshape(self.positions.count, node.classes)
        return gradient.addressed(Job(node, precise(real.dtype), None, (rows,)))

    def _shaped(self, rows: Tensor | None) -> Tensor:
        shape = *self.tokens, self.transform.classes
        rows = torch.zeros(shape, device=self.device) if rows is None else rows.reshape(shape)
        return rows.to(self.device, self.dtype).movedim(-1, self.axis)


def _jobs(parts: Parts) -> list[tuple[Port, Job]]:
    if any(parts.imbalance.values()) or any(None in x.jobs for x in parts.own.values()):
        raise unavailable("this code")
    jobs = [(port, gradient.as_job(work)) for port, work in parts.items()]
    for port, own in parts.own.items():
        jobs += [(port, job()) for job in own.jobs if job is not None]
    return jobs


def _root_of(port: Port, job: Job) -> Root:
    return next(leaf.root for leaf in leaves(job.node) if leaf.port is port)
