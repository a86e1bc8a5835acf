"""Gradients from a few sampled classes of each token.

Off the target, a row of the logits' gradient is one factor times the softmax. Forward keeps an
unbiased sample of the softmax, and backward applies the factor. The target's entry, and the uniform
term of label smoothing, are exact.
"""

import math

import torch
from torch import Tensor

from tokenloss.backends.protocol import Block, LogitsSource, Outer, Sparse, Stats, filled
from tokenloss.engine.sides import Sides
from tokenloss.engine.softmax import Softmax
from tokenloss.engine.sparse_grad import SparseGradient
from tokenloss.engine.spec import Gradients, Held, LossSpec, Options
from tokenloss.engine.table import Table

_UNIFORM = {"mean_logit", "weighted_logit"}


def draw_uniform(source: LogitsSource, options: Options) -> Tensor | None:
    """A random number for each token, if the gradient is to be sampled.

    It is drawn without gradients too, as for dropout, to keep checkpointing's two runs in step.
    """
    if (options.grad_samples or math.inf) >= source.vocab:
        return None
    tokens = math.prod(source.inputs.shape[:-1])
    return torch.rand(tokens, dtype=torch.float32, device=source.inputs.device)


def check(spec: LossSpec) -> None:
    """Refuse a gradient that a sample of the softmax cannot estimate."""
    token_inputs = spec.token_inputs
    obstacles = {
        "a teacher, soft targets or ids": spec.teacher is not None or token_inputs.ids is not None,
        "statistics without a target": token_inputs.target is None,
        "a differentiable entropy": "entropy" in spec.differentiable,
        "a softcap together with label smoothing or a differentiable mean logit": (
            spec.student.softcap is not None and not _UNIFORM.isdisjoint(spec.differentiable)
        ),
    }
    for what, is_present in obstacles.items():
        if is_present:
            raise ValueError(
                f"grad_samples={spec.options.grad_samples} cannot serve {what}. Leave it out here, "
                "or use torch.no_grad() if you need no gradient."
            )


def sparsify(softmax: Softmax, table: Table, blocks: list[Block], held: Held, rows: slice) -> None:
    """Hold an unbiased sample of the logsumexp's gradient, which replaces the block."""
    masses = blocks[0]
    if masses.format == "offsets":  # fp16 would underflow
        masses = masses._replace(values=masses.values.view(torch.bfloat16))
    if masses.format != "exponentials":
        ones = Stats(logsumexp=torch.ones_like(filled(table.stats.row_offset)))
        softmax.gradient(table._replace(stat_grads=ones), blocks, masses, measure=False)
    if masses.classes:
        softmax.backend.sparsify(masses, table.token_inputs, _samples(held, rows))


def gradients(
    source: LogitsSource, sides: Sides, table: Table, held: Held, into: Tensor | None
) -> Gradients:
    """Given `into`, the weight's gradient is added to it, and is None in the result."""
    head, backend, products = sides.student.operands(table), sides.backend, None
    if table.rows and head.classes:
        samples = _samples(held, slice(table.rows))
        products = backend.sampled_products(samples, sides.plan.formats[0], head, *table[:3])
    indices = None if isinstance(table.positions, slice) else table.positions
    gradient = SparseGradient(head, table.rows, products, backend, indices, _uniform(head, table))
    return gradient.of_leaves(source, sides.plan.needs_grad, into)


def _samples(held: Held, rows: slice) -> Sparse:
    return Sparse(held["sample_columns"][rows], held["sample_amounts"][rows])


def _uniform(head: LogitsSource, table: Table) -> Outer | None:
    """The part of the gradient that is the same for every class, but for its weight."""
    grad = table.stat_grads.mean_logit
    if table.stat_grads.weighted_logit is not None:
        grad, weights = table.stat_grads.weighted_logit, filled(head.class_weight)[: head.classes]
    elif grad is not None:
        weights = grad.new_ones(head.classes)
    else:
        return None
    temperature = table.token_inputs.temperature
    grad = grad * (head.scale / (1 if temperature is None else temperature)) / head.vocab
    return Outer(grad.where(filled(table.token_inputs.live), 0), weights)
