"""`precision="int8"`: a head whose forward matmul runs on int8 copies of its operands.

Plain int8 logits would be far noisier than bf16's. Four steps make them more exact than bf16's:

1. Centre. With any rows `a` and `c`, `h @ w = (h - a) @ (w - c) + h @ c + a @ (w - c)`. Only the
   first product is quantised. The other two are one number for each token and one for each class.
2. Balance. Each column of `h` is divided, and that of `w` multiplied, by
   `(var(h) / var(w)) ** 0.25`, as in SmoothQuant (Xiao et al., 2023).
3. Rotate. Each 64 columns get random signs and a Hadamard rotation, which spreads an outlier over
   all of them, as in QuaRot (Ashkboos et al., 2024). Each row is then scaled to fill int8.
4. Refine. The logits that matter most are computed again exactly: the target's, and the largest in
   each of the best few tiles of classes. They replace the estimates in the sums and in the block.

The two gradient matmuls use the original operands. So do logits that backward computes again.
"""

from torch import Tensor

from tokenloss.backends import int8
from tokenloss.backends.protocol import (
    REFINED_TILES,
    ROTATED,
    Backend,
    Int8Basis,
    Int8Operands,
    Int8Rows,
    LogitsSource,
    precise,
)
from tokenloss.engine.spec import LossSpec


def uses_int8(spec: LossSpec, backend: Backend) -> bool:
    """A teacher or `ids` may depend on any class, so refining the best few would not do."""
    if spec.options.precision != "int8" or spec.student.weight is None:
        return False
    is_alone = spec.teacher is None and spec.token_inputs.ids is None
    return is_alone and (backend.fuses(spec.student) or backend.name == "torch")


def extra_bytes(head: LogitsSource, is_fused: bool) -> tuple[int, int]:
    """What the int8 matmul adds: for the whole call, and for each token of a chunk."""
    classes, number = head.planned_classes, precise(head.dtype).itemsize
    width = head.inputs.shape[-1] + ROTATED + head.rank
    whole, row = classes * (width + 8) + 24 * width, width + 8  # the copies, and their bases
    if not is_fused:  # The PyTorch backend upcasts the int8 operands again.
        whole += 16 * int8.SAMPLED_ROWS * width + 3 * number * int8.SEARCHED * classes
        row += number * (width + int8.STRIP + 24 * REFINED_TILES)
    return whole, row


class Quantizer:
    """The weight is quantised once, in the basis that the first chunk of tokens suggests."""

    def __init__(self, backend: Backend, weight: Tensor) -> None:
        self._backend, self._weight = backend, weight
        self._prepared: tuple[Int8Basis, Int8Rows] | None = None

    def __call__(self, inputs: Tensor, live: Tensor | None) -> Int8Operands:
        if self._prepared is None:
            basis, of_weight = self._backend.int8_bases(inputs, live, self._weight)
            self._prepared = basis, self._backend.quantize(self._weight, of_weight)
        basis, weight = self._prepared
        return Int8Operands(self._backend.quantize(inputs, basis), weight)
