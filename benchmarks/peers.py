"""Other libraries' losses, behind one signature for each job.

Each imports its library when called, so that one that is missing fails alone. A peer takes part
in a case if it has a parameter for each of the case's options.
"""

import functools
import inspect

import torch
import torch.nn.functional as F

DISTRIBUTIONS = ("liger-kernel", "cut-cross-entropy", "trl", "quack-kernels", "fla-core")


def accepting(peers, *arguments, **options):
    """The peers that take these options, as functions of the differentiable inputs alone."""

    def bind(peer):
        return lambda *inputs: peer(*inputs, *arguments, **options)

    return {
        name: bind(peer)
        for name, peer in peers.items()
        if options.keys() <= inspect.signature(peer).parameters.keys()
    }


# Per-token logprobs from a head. With `entropy`, the pair of logprobs and entropies.


def liger_logprobs(hidden, weight, target, entropy=False):
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import (
        LigerFusedLinearScaledCrossEntropyFunction as Function,
    )

    result = Function.apply(hidden, weight, target, return_entropy=entropy)
    return (-result[0], result[1]) if entropy else -result


def cut_logprobs(hidden, weight, target):
    from cut_cross_entropy import linear_cross_entropy

    return -linear_cross_entropy(hidden, weight, target, reduction="none")


def trl_logprobs(hidden, weight, target, entropy=False, softcap=None):
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    temperature, scale, chunk_classes = 1.0, 1.0, 32_768  # as TRL's trainers call it
    outputs = ("entropy",) if entropy else ()
    result = ChunkedLogProbFunction.apply(
        hidden, weight, None, target, temperature, chunk_classes, softcap, scale, outputs
    )
    return result[:2] if entropy else result[0]


def to_fp8(matrix):
    """The rows in FP8, and a scale for each."""
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
    return (matrix / scales).to(torch.float8_e4m3fn), scales


@functools.cache
def _compiled_fp8():
    def logprobs(hidden, weight, target):
        (left, left_scales), (right, right_scales) = to_fp8(hidden), to_fp8(weight)
        logits = torch._scaled_mm(
            left, right.T, left_scales, right_scales.T, out_dtype=hidden.dtype
        )
        return -F.cross_entropy(logits.float(), target, reduction="none")

    return torch.compile(logprobs, dynamic=False)


def fp8_logprobs(hidden, weight, target):
    """A plain FP8 head under `torch.compile`. It has no gradient."""
    return _compiled_fp8()(hidden, weight, target)


LOGPROBS = {"liger-scaled": liger_logprobs, "cce": cut_logprobs, "trl": trl_logprobs}


# Mean cross-entropy from a head. `masked` says that some targets are -100.


def liger_head(hidden, weight, target, softcap=None, label_smoothing=0.0, masked=False, chunk=1):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(
        hidden,
        weight,
        target,
        softcap=softcap,
        label_smoothing=label_smoothing,
        chunk_mem_const=chunk,
    )


def liger_sm90_head(hidden, weight, target, masked=False):
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import (
        liger_fused_linear_cross_entropy_sm90,
    )

    return liger_fused_linear_cross_entropy_sm90(hidden, weight, target)


def cut_head(hidden, weight, target, softcap=None, masked=False):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, target, softcap=softcap)


def trl_head(hidden, weight, target, softcap=None):
    return -trl_logprobs(hidden, weight, target, softcap=softcap).mean()


def quack_head(hidden, weight, target, masked=False):
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    # It raises when the chunk size equals the width.
    chunk_size = 8_192 if hidden.shape[-1] == 4_096 else 4_096
    return chunked_linear_cross_entropy(hidden, weight, target, chunk_size=chunk_size)


def torch_chunked_head(hidden, weight, target, **settings):
    options = torch.nn.LinearCrossEntropyOptions(**settings)
    return F.linear_cross_entropy(hidden, weight, target, options=options)


HEAD = {
    "liger": liger_head,
    "liger-chunk8": functools.partial(liger_head, chunk=8),
    "liger-sm90": liger_sm90_head,
    "cce": cut_head,
    "trl": trl_head,
    "quack": quack_head,
}
CPU_HEAD = {
    "torch-chunked": torch_chunked_head,
    "torch-chunk256": functools.partial(
        torch_chunked_head, batch_chunk_size=256, chunking_method=None
    ),
}


# Mean divergence between two heads: the forward KL, or with `beta` the JSD.


def liger_divergence(hidden, weight, teacher, beta=0.0):
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return liger_fused_linear_jsd(hidden, weight, *teacher, jsd_beta=beta)


def fla_divergence(hidden, weight, teacher):
    from fla.modules.fused_kl_div import fused_kl_div_loss

    teacher_hidden, teacher_weight = teacher
    # Its default, an fp32 matmul for the weight gradient, more than doubles its time.
    return fused_kl_div_loss(
        hidden, teacher_hidden, weight, teacher_weight, accumulate_grad_in_fp32=False
    )


def trl_divergence(hidden, weight, teacher, beta=0.0):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    return ChunkedDivergenceFunction.apply(hidden, weight, None, *teacher, None, beta)[0].mean()


DIVERGENCE = {"liger": liger_divergence, "fla": fla_divergence, "trl": trl_divergence}


# Half the mean cross-entropy, plus half the forward KL at a temperature.


def liger_hard_and_soft(hidden, weight, teacher, target, temperature=1.0):
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(0.5, 0.5, beta=0.0, temperature=temperature)
    return loss(hidden, weight, *teacher, target)


HARD_AND_SOFT = {"liger": liger_hard_and_soft}


# Mean cross-entropy of logits that already exist.


def liger_dense(logits, target):
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, target)


def quack_dense(logits, target):
    from quack.cross_entropy import cross_entropy

    return cross_entropy(logits, target)


def quack_one_kernel(logits, target):
    """The mean loss, and the gradient of the sum."""
    from quack.cross_entropy import cross_entropy_fwd

    losses, gradient = cross_entropy_fwd(logits, target, return_dx=True)
    return losses.mean(), gradient


DENSE = {"liger": liger_dense, "quack": quack_dense}
