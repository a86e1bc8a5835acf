"""Turns a block of exponentials into the gradient, by rewriting one entry of each row.

This is the fast path: no kernel reads the block but the two gradient matmuls.

Take one token with hidden state h, logits z = W h, softmax p and target t. The loss depends on
logp = log p[t] and on lse = logsumexp(z), and has the gradients dlogp and dlse. Then

    dz[v] = (dlse - dlogp) * p[v]                 for v != t
    dz[t] = dlse * p[t] - dlogp * expm1(logp)     where expm1 keeps the digits of 1 - p[t]

1. The row's offset is c = z[t], which one dot product gives before the matmul.
2. The matmul stores E[v] = exp(z[v] - c), with 0 for the target, and sums each tile in fp32.
   If a logit is more than 40 above c, then c becomes the largest logit and the row is redone.
3. The sums give log_total = lse - c. So p[v] = E[v] * exp(-log_total), and

       dz[v] = f * E[v]    with f = (dlse - dlogp) * exp(-log_total)

4. Storing E[t] = dz[t] / f makes that hold for the target too, but for its rounding to bf16.
5. The factor goes onto the small operands, and each product makes up for that rounding:

       dh  = f * (E @ W) + (dz[t] - f * E[t]) * W[t]
       dW += outer(E, g * h)    with g = dz[t] / E[t]

   g is within a rounding of f, and makes the target's entry exact. Where that entry does not
   outweigh the others, g is f.

A scale or a temperature multiplies f. A softcap's derivative is multiplied into the stored E.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import Block, Factors, Stats, TokenInputs, filled
from tokenloss.backends.rows import TokenRows
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import exp, expm1, narrow
from tokenloss.backends.triton.project import SAFE_RANGE, copy_row
from tokenloss.backends.triton.statistics import get, is_live
from tokenloss.backends.triton.views import (
    address,
    chain,
    column_of,
    inv_temperature_of,
    view_of,
    write_zeros,
)


def fix_target_grad(
    block: Block,
    token_inputs: TokenInputs,
    stats: Stats,
    stat_grads: Stats,
    upstream: Tensor | None,
    inputs: TokenRows | None,
) -> Factors:
    """The kernel does not read the block, so it may run again with other `stat_grads`."""
    like, (matrix, places) = filled(stats.logprob), inputs or (None, None)
    vectors = torch.empty_like(like), torch.empty_like(like), torch.empty_like(like)
    scaled = None if matrix is None else block.values.new_empty(like.shape[0], matrix.shape[1])
    _fix_target_grad[like.shape](
        view_of(block),
        token_inputs,
        stats,
        stat_grads,
        upstream,
        *vectors,
        matrix,
        *((None,) * 3 if matrix is None else (*matrix.stride(), matrix.shape[1])),
        places,
        scaled,
        num_warps=1 if inputs is None else 4,
        **FUSING,
    )
    return Factors(*vectors, scaled)


@remembering
@triton.jit(do_not_specialize=["upstream"])
def _fix_target_grad(
    view,
    token_inputs,
    stats,
    stat_grads,
    upstream,
    by_class,
    by_token,
    remainders,
    inputs,
    row_stride,
    column_stride,
    width,
    places,
    scaled,
):
    row = tl.program_id(0).to(tl.int64)
    live, log_total = is_live(token_inputs, row), tl.load(stats.log_total + row)
    factor, stretched, remainder, rounded = 0.0, 0.0, 0.0, tl.zeros((), tl.float32)
    if live:
        logprob = tl.load(stats.logprob + row)
        dlogprob, dlse = get(stat_grads.logprob, row), get(stat_grads.logsumexp, row)
        if upstream is not None:
            dlogprob, dlse = dlogprob * tl.load(upstream), dlse * tl.load(upstream)
        inv_temperature = inv_temperature_of(token_inputs, row)
        # The exponentials already carry the softcap's derivative, which is 1 at a logit of 0.
        common = chain(view, dlse - dlogprob, 0.0, inv_temperature)
        logit = logprob + log_total + tl.load(stats.row_offset + row)
        entry = dlse * exp(logprob) - dlogprob * expm1(logprob)
        entry = chain(view, entry, logit, inv_temperature)

        # A factor of 0 cannot be divided by. One this small changes nothing in fp32.
        factor = common * exp(-log_total)
        least = tl.abs(entry) * 2.0**-24 * exp(-tl.minimum(log_total, SAFE_RANGE))
        factor = tl.where(tl.abs(factor) < least, least, factor)
        rounded = narrow(tl.where(factor == 0, 0.0, entry / factor), tl.bfloat16).to(tl.float32)
        outweighs = tl.abs(entry) >= 0.5 * tl.abs(common * expm1(logprob))
        stretched = tl.where(outweighs & (tl.abs(rounded) > 1e-30), entry / rounded, factor)
        remainder = entry - rounded * factor
    elif log_total != log_total:  # It was measured, but has no gradient. Its NaNs would spread.
        write_zeros(view, row, 0, 8)
    column = column_of(view, tl.load(token_inputs.target + row))
    tl.store(address(view, row, column), narrow(rounded, tl.bfloat16), column < view.classes)
    tl.store(by_class + row, stretched)
    tl.store(by_token + row, factor)
    tl.store(remainders + row, remainder)
    if inputs is not None:
        copy_row(inputs, row_stride, column_stride, places, scaled, width, stretched, live)
