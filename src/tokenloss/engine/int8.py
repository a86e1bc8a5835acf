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

from tokenloss.backends.protocol import (
    Backend,
    Block,
    Int8Basis,
    Int8Operands,
    Int8Rows,
    LogitsSource,
    Stats,
    TokenInputs,
)
from tokenloss.engine.linear import LinearLogits
from tokenloss.engine.spec import LossSpec


def uses_int8(spec: LossSpec, backend: Backend) -> bool:
    """A teacher or `ids` may depend on any class, so refining the best few would not do."""
    if spec.options.precision != "int8" or spec.student.weight is None:
        return False
    return not spec.is_paired and spec.token_inputs.ids is None and backend.has_int8(spec.student)


class Int8Logits(LinearLogits):
    """The weight is quantised once, in the basis that the first chunk of tokens suggests."""

    _prepared: tuple[Int8Basis, Int8Rows] | None = None

    def _multiply(
        self,
        operands: LogitsSource,
        token_inputs: TokenInputs,
        block: Block,
        stats: Stats,
        is_forward: bool,
    ) -> None:
        if not is_forward:
            super()._multiply(operands, token_inputs, block, stats, is_forward)
            return
        if self._prepared is None:
            basis, of_weight = self.backend.int8_bases(
                operands.inputs, token_inputs.live, self.weight
            )
            self._prepared = basis, self.backend.quantize(self.weight, of_weight)
        basis, weight = self._prepared
        quantized = Int8Operands(self.backend.quantize(operands.inputs, basis), weight)
        self.backend.project_int8(operands, quantized, token_inputs, block, stats)
