"""From a sparse gradient of the logits to the gradients of the head's leaves."""

import torch
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.protocol import (
    Backend,
    LogitsSource,
    Outer,
    SparseProducts,
    filled,
    precise,
)
from tokenloss.engine.spec import Gradients, NeedsGrad


def flat(inputs: Tensor) -> Tensor:
    """With one token axis, and without the cost of a view if it has only one already."""
    return inputs if inputs.dim() == 2 else inputs.reshape(-1, inputs.shape[-1])


class SparseGradient:
    """The logits' gradient is the matrix of `products`, plus `uniform`.

    Args:
        head: the operands, for the `tokens` that were computed.
        products: None if there are no such tokens, or no classes.
        live_indices: those tokens, if they are not all.
    """

    def __init__(
        self,
        head: LogitsSource,
        tokens: int,
        products: SparseProducts | None,
        backend: Backend,
        live_indices: Tensor | None = None,
        uniform: Outer | None = None,
    ) -> None:
        self.head, self.tokens, self.products = head, tokens, products
        self.live_indices, self.uniform, self.backend = live_indices, uniform, backend

    def of_leaves(
        self, source: LogitsSource, needs_grad: NeedsGrad, into: Tensor | None
    ) -> Gradients:
        """Given `into`, the weight's gradient is added to it, and is None in the result."""

        def of_weight(like: Tensor, table: Tensor | None) -> Tensor | None:
            if into is None:
                return self._by_class(like, table)
            self._fill_classes(into, table, add=True)
            return None

        head = self.head
        makers = self._by_token, of_weight, self._by_class, self._by_token, self._by_class
        tables = head.weight, head.inputs, None, head.b, head.u
        parts = zip(makers, source.leaves, tables, needs_grad, strict=True)
        return tuple(
            [make(filled(like), table) if needed else None for make, like, table, needed in parts]
        )

    def _by_token(self, like: Tensor, table: Tensor | None) -> Tensor:
        head, uniform = self.head, self.uniform
        # The ranks' parts largely cancel, so they are summed before any rounding.
        dtype = like.dtype if head.shard is None else precise(head.dtype)
        rows = like.new_empty(self.tokens, like.shape[-1], dtype=dtype)
        if self.products is None:
            rows.zero_()
        else:
            table = filled(table)[: head.classes]
            outer = uniform and Outer(uniform.rows, self._sum(uniform.columns, table))
            self.products.by_token(table, rows, outer)
        if head.shard is not None:
            rows = parallel.sum_(rows, head.shard).to(like.dtype)
        if self.live_indices is None:
            return rows.view(like.shape)
        total = like.new_zeros(like.shape)
        flat(total).index_copy_(0, self.live_indices, rows)
        return total

    def _by_class(self, like: Tensor, table: Tensor | None) -> Tensor:
        if self.products is None:
            return like.new_zeros(like.shape)
        total = like.new_empty(like.shape)
        if self.head.classes < like.shape[0]:
            total[self.head.classes :] = 0
        self._fill_classes(total if total.dim() == 2 else total[:, None], table, add=False)
        return total

    def _fill_classes(self, out: Tensor, table: Tensor | None, add: bool) -> None:
        """The bias has no table, since it is multiplied by 1."""
        if self.products is None:
            return
        head, uniform = self.head, self.uniform
        table = out.new_ones(self.tokens, 1, dtype=head.dtype) if table is None else flat(table)
        table = table.to(head.dtype)
        outer = uniform and Outer(uniform.columns, self._sum(uniform.rows, table))
        self.products.by_class(table, out[: head.classes], outer, add)

    def _sum(self, weights: Tensor, table: Tensor) -> Tensor:
        """`weights @ table`. As two narrow halves, the weights keep their digits in a matmul."""
        total = weights.new_empty(2, table.shape[1])
        size = weights.abs().amax().clamp(min=1e-30)
        high = (weights / size).to(table.dtype)
        halves = torch.stack([high, (weights / size - high).to(table.dtype)])
        self.backend.multiply(halves, table, total, add=False)
        return total.sum(0) * size
