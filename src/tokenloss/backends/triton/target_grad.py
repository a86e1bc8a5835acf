"""Turns a block of exponentials into the gradient, by rewriting one entry of each row.

`engine.formats.ScaledExp` has the algebra.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloss.backends.protocol import Block, Factors, Remainder, Stats, TokenInputs, filled
from tokenloss.backends.triton.launch import FUSING, remembering
from tokenloss.backends.triton.numerics import exp, expm1, narrow
from tokenloss.backends.triton.project import SAFE_RANGE
from tokenloss.backends.triton.statistics import get, is_live
from tokenloss.backends.triton.views import address, chain, column_of, inv_temperature_of, view_of

_STEP = tl.constexpr(1024)


def fix_target_grad(
    block: Block, token_inputs: TokenInputs, stats: Stats, stat_grads: Stats, inputs: Tensor | None
) -> Factors:
    """The kernel does not read the block, so it may run again with other `stat_grads`."""
    like = filled(stats.logprob)
    by_class, by_token, remainder = [torch.empty_like(like) for _ in range(3)]
    scaled = None if inputs is None else inputs.new_empty(inputs.shape)
    _fix_target_grad[like.shape](
        view_of(block),
        token_inputs,
        stats,
        stat_grads,
        by_class,
        by_token,
        remainder,
        inputs,
        None if inputs is None else inputs.stride(0),
        None if inputs is None else inputs.shape[1],
        scaled,
        num_warps=1 if inputs is None else 4,
        **FUSING,
    )
    return Factors(by_class, by_token, Remainder(remainder, filled(token_inputs.target)), scaled)


@remembering
@triton.jit
def _fix_target_grad(
    view,
    token_inputs,
    stats,
    stat_grads,
    by_class,
    by_token,
    remainders,
    inputs,
    stride,
    width,
    scaled,
):
    row = tl.program_id(0).to(tl.int64)
    dlogprob, dlse = get(stat_grads.logprob, row), get(stat_grads.logsumexp, row)
    factor, stretched, remainder = fix_row(view, token_inputs, stats, row, dlogprob, dlse)
    tl.store(by_class + row, stretched)
    tl.store(by_token + row, factor)
    tl.store(remainders + row, remainder)
    if inputs is not None:
        copy_row(inputs + row * stride, scaled + row * width, width, stretched, True)


@triton.jit
def fix_row(view, token_inputs, stats, row, dlogprob, dlse):
    """Stores the target's entry. Returns the row's `by_token`, `by_class` and remainder."""
    factor, stretched, remainder = 0.0, 0.0, 0.0
    if is_live(token_inputs, row):
        logprob, log_total = tl.load(stats.logprob + row), tl.load(stats.log_total + row)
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
        stored = narrow(tl.where(factor == 0, 0.0, entry / factor), tl.bfloat16)
        outweighs = tl.abs(entry) >= 0.5 * tl.abs(common * expm1(logprob))
        rounded = stored.to(tl.float32)
        stretched = tl.where(outweighs & (tl.abs(rounded) > 1e-30), entry / rounded, factor)
        remainder = entry - rounded * factor
        column = column_of(view, tl.load(token_inputs.target + row))
        tl.store(address(view, row, column), stored, column < view.classes)
    return factor, stretched, remainder


@triton.jit
def copy_row(source, out, width, factor, is_read):
    """`factor * source` in bf16, or zeros if it is not to be read."""
    for start in range(0, width, _STEP):
        at = start + tl.arange(0, _STEP)
        values = tl.load(source + at, (at < width) & is_read, 0.0).to(tl.float32)
        tl.store(out + at, narrow(values * factor, tl.bfloat16), at < width)
