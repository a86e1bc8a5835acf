"""Gradients from a few sampled classes of each token.

Off the target, a row of the logits' gradient is one factor times the softmax. Forward keeps an
unbiased sample of the softmax, and backward applies the factor. The target's entry, and the uniform
term of label smoothing, are exact.
"""

import math

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource, Outer, Sparse, Stats, filled
from tokenloss.engine.blocks import Chunk
from tokenloss.engine.formats import Format
from tokenloss.engine.plan import Plan
from tokenloss.engine.saved import Gradients
from tokenloss.engine.sparse_grad import SparseGradient
from tokenloss.engine.spec import LossSpec, Options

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


class SampledGradient:
    """The products of one sparse gradient. `chunk` holds all the tokens that were computed."""

    def __init__(self, chunk: Chunk, stat_grads: Stats, format: Format, square: int) -> None:
        self.head, self.token_inputs, self.stats, _ = chunk
        self.stat_grads, self.format, self.square = stat_grads, format, square

    def gradients(
        self,
        source: LogitsSource,
        plan: Plan,
        samples: Sparse,
        live_indices: Tensor | None,
        into: Tensor | None,
    ) -> Gradients:
        """Given `into`, the weight's gradient is added to it, and is None in the result."""
        head, tokens, products = self.head, self.head.inputs.shape[0], None
        if tokens and head.classes:
            products = plan.backend.sampled_products(
                samples, self.format.name, head, self.token_inputs, self.stats, self.stat_grads
            )
        uniform = self._uniform_term()
        gradient = SparseGradient(head, tokens, products, live_indices, uniform, self.square)
        return gradient.of_leaves(source, plan.needs_grad, into)

    def _uniform_term(self) -> Outer | None:
        head, grad = self.head, self.stat_grads.mean_logit
        if self.stat_grads.weighted_logit is not None:
            grad, weights = (
                self.stat_grads.weighted_logit,
                filled(head.class_weight)[: head.classes],
            )
        elif grad is not None:
            weights = grad.new_ones(head.classes)
        else:
            return None
        temperature, live = self.token_inputs.temperature, self.token_inputs.live
        grad = grad * (head.scale / (1 if temperature is None else temperature)) / head.vocab
        return Outer(grad if live is None else grad.where(live, 0), weights)
