"""The three ways from a value to real numbers: a program, the shared pass, or a loss's own pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource
from tokenloss.engine.device import is_capturing
from tokenloss.lazy import gradient, shared, strips
from tokenloss.lazy.nodes import Formula, Leaf, leaves
from tokenloss.lazy.positions import Positions
from tokenloss.lazy.program import Described
from tokenloss.lazy.root import select
from tokenloss.lazy.shared import Read
from tokenloss.lazy.strips import Groups, Job
from tokenloss.lazy.values import Value
from tokenloss.lazy.whole import evaluate_whole, with_true_values
from tokenloss.torch_compat import has_saved_tensor_hooks


def compute(value: Value, use: str, groups: Groups | None = None) -> tuple[Tensor, ...]:
    """The node's results, as matrices in fp32 or fp64. `use` names the operation, for a warning."""
    job = job_of(value, groups)
    if not can_run_strips(value):
        announce(value, use)
        return evaluate_whole(job, lambda leaf: operands_of(leaf, value))
    return _attached(value, job, strips.forward(job, value.home))


def real(value: Value) -> Tensor:
    """The real tensor, contiguous and private. Its gradient joins that of the other readers."""
    if can_run_strips(value):
        job = job_of(value)
        (rows,) = _attached(value, job, strips.forward(job, value.home, value.dtype))
        return value.shaped(rows).contiguous()
    return plain(value).clone(memory_format=torch.contiguous_format)


def real_memory(value: Value) -> Tensor:
    """Like `real`, but a head's unread logits come from an ordinary matmul.

    That way they and their gradient are rounded just as they would be without tokenloss.
    """
    node = value.node
    if isinstance(node, Formula) and node.kind == "logits" and node.root.can_share:
        root = node.root
        if not (root.readers or root.has_kept) and node.positions.covers(root.tokens):
            root.observer.was_read = True
            return plain(value).contiguous()
    return real(value)


def plain(value: Value) -> Tensor:
    """The real tensor, by ordinary operations. For a split vocabulary, see `Observer.gathers`."""
    is_raw = isinstance(value.node, Formula) and value.node.kind == "logits"
    job = job_of(value)
    if is_raw and value.node.root.row_dtype == value.dtype:  # No wider copy is needed.
        job = job._replace(dtype=value.dtype)
    (rows,) = evaluate_whole(job, lambda leaf: operands_of(leaf, value))
    return value.shaped(rows.to(value.dtype))


def announce(value: Value, use: str) -> None:
    """The value's rows are about to be computed all at once, because `use` needs them."""
    heads = [leaf.root for leaf in leaves(value.node) if isinstance(leaf, Formula)]
    if any([root.source.shard is not None and not root.observer.gathers for root in heads]):
        raise RuntimeError(
            f"{use} needs real logits, but their classes are split over a group. Call "
            "logits.materialize() for this rank's classes, or use a tokenloss function."
        )
    if heads and not value.is_small:
        heads[0].observer.fall_back(use)


def read(value: Value, name: str, ids: Tensor | None, kernel: Callable[..., Tensor]) -> Tensor:
    """`[count, K]` numbers of a formula's logits, from its root's shared pass. See `Read`."""
    is_tracked = value.is_tracked and value.node.port is not None and name != "argmax"
    request = Read(value.node.but(kind="logits", factor=1.0), name, ids, kernel)
    result = shared.read(request, is_tracked)
    if not is_tracked:
        return result
    request.formula.root.readers += 1
    return gradient.attach({value.node.port: value.links[value.node.port]}, request, [result])[0]


def goes_alone(value: Value) -> bool:
    """Whether a loss on this formula should make its own pass, which is the fastest for one loss.

    That pass makes its gradient at once, so any other reader would need a second backward.
    """
    formula, root = value.node, value.node.root
    if not root.can_share:
        return True
    if formula.is_piece or has_saved_tensor_hooks():  # A checkpoint's two runs must choose alike.
        return not formula.is_piece
    if root.readers or root.will_keep or formula.transform in root.shared:
        return False
    return not value.is_tracked or root.habit is None or root.habit.terms <= 1


def described(value: Value) -> Described:
    """The logits behind a formula, for a tokenloss function to make its own pass over."""
    formula = value.node
    root, positions = formula.root, formula.positions
    root.start_loss(positions.count)
    source = operands_of(formula, value)
    if value.is_tracked and not torch.compiler.is_compiling():
        root.readers += 1
    if not (positions.covers(root.tokens) and tuple(source.inputs.shape[:-1]) == value.tokens):
        if source.weight is None and source.fingerprint is not None:
            # The loss will check these tokens, so no row is checked here. Their checksums are
            # cloned, because a view would share the `Watch` of the whole matrix.
            own = positions.of(source.fingerprint).clone()
            source = with_true_values(root, source, rows=own[:0])._replace(fingerprint=own)
        u = None if source.u is None else _tokens(source.u, positions, value.tokens)
        source = source._replace(inputs=_tokens(source.inputs, positions, value.tokens), u=u)
    return Described(formula.transform.applied(source), root.options)


def operands_of(leaf: Leaf, value: Value) -> LogitsSource:
    """The operands of the leaf's root, whose gradients take the value's way back."""
    root = leaf.root
    if leaf.port is None or not value.is_tracked:
        return root.values
    if not torch.compiler.is_compiling():
        return gradient.operands(leaf, value.links[leaf.port])
    assert not root.is_cut_off
    root.was_traced = True
    root.note_bypass()
    return root.source


def operand_rows(value: Value) -> Tensor:
    """The rows of a small real operand, with their history."""
    return select(operands_of(value.node, value).inputs, value.node.positions)


def job_of(value: Value, groups: Groups | None = None) -> Job:
    dtypes = [value.dtype, *[leaf.root.source.dtype for leaf in leaves(value.node)]]
    return Job(value.rows, torch.float64 if torch.float64 in dtypes else torch.float32, groups)


def can_run_strips(value: Value) -> bool:
    if torch.compiler.is_compiling() or value.home.device.type == "meta":
        return False
    if is_capturing(value.home.device):
        return False  # Strips wait for the device.
    return all(leaf.root.source.shard is None for leaf in leaves(value.node))


def _attached(value: Value, job: Job, results: list[Tensor]) -> tuple[Tensor, ...]:
    tracked = [leaf for leaf in leaves(job.node) if leaf.port is not None]
    if not tracked or not any(x.is_floating_point() for x in results):
        return tuple(results)
    for leaf in tracked:
        leaf.root.readers += 1
    return gradient.attach({x.port: value.links[x.port] for x in tracked}, job, results)  # type: ignore[misc, index]


def _tokens(values: Tensor, positions: Positions, tokens: tuple[int, ...]) -> Tensor:
    """Some rows of `[..., width]`, as `[*tokens, width]`. A slice of them needs no copy."""
    width, is_grid = values.shape[-1], positions.index is None and len(positions.sizes) > 1
    if is_grid and values.is_contiguous() and not torch.compiler.is_compiling():
        strides = *[stride * width for stride in positions.strides], 1
        offset = values.storage_offset() + positions.start * width
        return values.as_strided((*positions.sizes, width), strides, offset).reshape(*tokens, width)
    return select(values, positions).reshape(*tokens, width)
