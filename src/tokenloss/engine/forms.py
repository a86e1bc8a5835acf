"""In which form and dtype a job's logits and gradients are held."""

import torch
from torch import Tensor

from tokenloss.backends.protocol import TILE, Backend, Form, Source, precise
from tokenloss.engine.job import Job


def padded(classes: int) -> int:
    """A block's stride. Matmuls and kernels are fast on aligned rows, whatever the vocabulary."""
    return -(-classes // 64) * 64


def block_form(job: Job, side: Source, backend: Backend, for_gradient: bool) -> Form:
    """The form in which `side` is best held."""
    if side.weight is None or not backend.fuses(side):
        return "logits"
    if job.teacher is not None or job.rows.ids is not None:
        return "offsets"
    if not for_gradient:
        return "unstored"
    plain = job.is_sampled or all(name in ("logprob", "logsumexp") for name in job.differentiable)
    anchored = job.rows.target is not None and side.dtype == torch.bfloat16
    return "exponentials" if plain and anchored else "offsets"


def block_dtype(form: Form, head: Source) -> torch.dtype:
    if form == "logits":
        return precise(head.dtype)
    return torch.float16 if form == "offsets" else torch.bfloat16


def row_bytes(form: Form, head: Source) -> int:
    """What one token takes in a block of all the classes."""
    if form == "unstored":
        return 0
    columns = padded(head.planned_classes)
    tops = 4 * -(-columns // TILE) if form == "offsets" else 0
    return columns * block_dtype(form, head).itemsize + tops


def is_usable(matrix: Tensor, dtype: torch.dtype, fused: bool) -> bool:
    """Whether a matmul can read `matrix` where it lies."""
    if matrix.dtype != dtype:
        return False
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    if fused:
        aligned = row_stride % 8 == 0 and matrix.data_ptr() % 16 == 0
        return column_stride == 1 and row_stride >= columns and aligned
    return (column_stride == 1 and row_stride >= columns) or (
        row_stride == 1 and column_stride >= rows
    )


def waits_for_scale(job: Job) -> bool:
    """Whether streamed gradients stay in fp32: in fp16 they would underflow before a loss scale."""
    return job.student.weight is not None and job.student.dtype == torch.float16
