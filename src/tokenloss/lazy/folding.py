"""Makes a new head out of an old one and a step, so that our kernels can still serve the result.

A bias, a second head such as a LoRA adapter, a factor for each token and a choice of classes can
all go into the matmul's operands.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloss import parallel
from tokenloss.backends.protocol import LogitsSource, filled, precise
from tokenloss.lazy import gradient
from tokenloss.lazy.nodes import Formula, Node, Operand, Step
from tokenloss.lazy.positions import Classes, run
from tokenloss.lazy.reading import operand_rows, operands_of
from tokenloss.lazy.root import Root, select
from tokenloss.lazy.values import Value, is_finite, whole
from tokenloss.lazy.whole import with_true_values
from tokenloss.torch_compat import recording


def folded(value: Value, for_own_pass: bool = False) -> Value | None:
    """The value as a formula, if its last steps allow that.

    Each new head has a `dW` of its own. So a piece, or a factor that fp16 might not hold, is folded
    only `for_own_pass`, where the alternative is to compute the full logits.
    """
    node = value.node
    if isinstance(node, Formula):
        return value
    if not isinstance(node, Step) or node.name not in ("add", "mul", "div") or node.kwargs:
        return None
    if len(node.args) != 2 or not isinstance(node.args[1], Node):
        return None
    first, second = node.args
    if node.name != "div" and isinstance(first, Operand):
        first, second = second, first
    left = folded(value._replace(node=first), True) if for_own_pass else value._replace(node=first)
    if left is None or not _is_linear(left.node) or (left.node.is_piece and not for_own_pass):
        return None
    other = value._replace(node=second)
    if node.name == "add" and _is_linear(second):
        source = _plus_logits(left, other, for_own_pass)
    elif node.name == "add":
        source = _plus_bias(left, other, for_own_pass)
    else:
        source = _times_tokens(left, other, node.name == "div", for_own_pass)
    return None if source is None else _of_root(left.node.root.child(source), value)


def some_classes(value: Value, classes: Classes | Tensor, may_fold: bool = True) -> Value | None:
    """A tensor of `classes` is a private vector of valid ids."""
    node = value.node
    count = classes.size if isinstance(classes, Classes) else len(classes)
    if isinstance(classes, Classes) and count == value.classes:
        return value
    if value.home.source.shard is not None or not count:
        return None
    is_logits = isinstance(node, Formula) and node.kind == "logits"
    if isinstance(classes, Tensor):
        result = value.then(torch.index_select, 1, whole(classes, value), classes=count)
    elif is_logits and (classes.start, classes.step) == (0, 1):
        return value._replace(node=node.but(transform=node.transform._replace(classes=count)))
    else:
        result = value.then(_sliced, classes.start, classes.stop, classes.step, classes=count)
    if not (may_fold and is_logits) or node.root.source.weight is None or result.has_few_classes:
        return result
    child = _of_root(_child_of_classes(value, classes), value)
    # Another view may have made the child. A hook on this view must then refuse, not be skipped.
    if child.links:
        own = value.links[node.port]
        links = {x: gradient.fork(node.port, y, own) for x, y in child.links.items()}
        child = child._replace(links=links)
    transform = node.transform._replace(classes=count)
    return child._replace(node=child.node.but(positions=node.positions, transform=transform))


def _child_of_classes(value: Value, classes: Any) -> Root:
    """A head of the chosen rows, for all the root's tokens. So pieces can share it."""
    root, port = value.node.root, value.node.port if value.is_tracked else None

    def make() -> Root:
        is_copy = isinstance(classes, Tensor)
        index: Any = classes if is_copy else slice(classes.start, classes.stop, classes.step)
        rows = torch.arange(value.classes, device=root.device)[index]
        source = with_true_values(root, operands_of(value.node, value), rows)
        weight, bias, b = (
            x if x is None else x[index] for x in source.leaves[1:3] + source.leaves[4:]
        )
        source = source._replace(weight=weight, bias=bias, b=b, classes=len(filled(weight)))
        return root.child(source, is_private=is_copy)

    if torch.compiler.is_compiling():
        return make()
    for (known_port, known), child in root.children:
        if known_port is port and type(known) is type(classes) and _are_equal(known, classes):
            if child.is_cut_off:
                with recording():
                    child.take_history(make())
            return child
    with recording():
        child = make()
    root.children.append(((port, classes), child))
    return child


def _of_root(root: Root, like: Value) -> Value:
    node = Formula(root, run(root.tokens), root.port, root.transform)
    is_tracked = root.port is not None
    links = (
        gradient.links_to_roots(node) if is_tracked and not torch.compiler.is_compiling() else {}
    )
    return like._replace(node=node, is_tracked=is_tracked, links=links)


def _times_tokens(value: Value, other: Value, divides: bool, for_own_pass: bool) -> Any:
    """`factor * (h @ W.T + u @ b.T + bias)`. The bias becomes one more column of `b`."""
    if not isinstance(other.node, Operand) or other.classes != 1:
        return None
    is_half = value.node.root.source.dtype == torch.float16
    if is_half and not (for_own_pass or torch.compiler.is_compiling()):
        return None
    if not (for_own_pass or is_finite(other, torch.reciprocal if divides else None)):
        return None  # The logits would be infinite, but a matmul would make them NaN.
    source = _operands(value)
    factor = operand_rows(other).to(source.inputs.device, precise(source.dtype))
    factor = factor.reciprocal() if divides else factor
    u, b = source.u, source.b
    if source.bias is not None:
        ones = factor.new_ones(factor.shape)
        u = ones if u is None else torch.cat([u, ones], -1)
        column = source.bias[:, None].clone()  # The compiler cannot return this as a view.
        b = column if b is None else torch.cat([b, column], -1)
    u = None if u is None else u * factor
    dtype = torch.float32 if is_half else source.dtype
    return source._replace(inputs=source.inputs * factor, u=u, b=b, bias=None, dtype=dtype)


def _plus_bias(value: Value, other: Value, for_own_pass: bool) -> LogitsSource | None:
    """The bias goes in before the scale, so a ban of `finfo.min` may overflow."""
    node, scale = other.node, value.node.transform.scale
    if not isinstance(node, Operand) or node.root.tokens != 1 or node.classes != value.classes:
        return None
    dtype = precise(value.node.root.source.dtype)
    may_overflow = abs(scale) < 1 and not for_own_pass
    if may_overflow and not is_finite(other, lambda x: x.where(x.isfinite(), 0).to(dtype) / scale):
        return None
    source = _operands(value)
    bias = operands_of(node, other).inputs.to(source.inputs.device, dtype).flatten()
    if scale != 1:
        most = torch.finfo(dtype).max
        bias = (bias / scale).clamp(-most, most).where(bias.isfinite(), bias / scale)
    bias = F.pad(bias, (0, _all_rows(source) - value.classes))
    return source._replace(bias=_sum(source.bias, _own_rows(bias, source)))


def _plus_logits(value: Value, other: Value, any_width: bool) -> LogitsSource | None:
    """The second head becomes a low-rank term of the first. This is how LoRA is fused."""
    first, second = value.node.root.source, other.node.root.source
    is_narrower = second.inputs.shape[-1] < first.inputs.shape[-1]
    if first.inputs.device != second.inputs.device or _all_rows(first) != second.stored_classes:
        return None
    # A second head as wide as the first is a model of its own, whose weight is too large to copy.
    any_width = (any_width or torch.compiler.is_compiling()) and first.dtype == second.dtype
    if not (is_narrower or any_width) or second.shard is not None:
        return None
    first, second = _operands(value), with_true_values(other.node.root, _operands(other))
    ratio = second.scale / first.scale
    us = [first.u, *(x if x is None else x * ratio for x in (second.inputs, second.u))]
    bs = [first.b, _own_rows(second.weight, first), _own_rows(second.b, first)]
    bias = _sum(first.bias, None if second.bias is None else _own_rows(second.bias * ratio, first))
    u, b = (torch.cat([x for x in parts if x is not None], -1) for parts in (us, bs))
    return first._replace(u=u, b=b, bias=bias)


def _all_rows(source: LogitsSource) -> int:
    return source.stored_classes if source.shard is None else source.shard.stored


def _own_rows(tensor: Tensor | None, source: LogitsSource) -> Tensor | None:
    """This rank's classes, of a tensor that every rank holds whole, as PEFT's adapters are."""
    if tensor is None or source.shard is None:
        return tensor
    start = source.vocab_start
    return parallel.replicated(tensor, source.shard)[start : start + source.stored_classes]


def _operands(value: Value) -> LogitsSource:
    """For the formula's tokens, in one axis."""
    source = operands_of(value.node, value)
    u = None if source.u is None else select(source.u, value.node.positions)
    source = source._replace(inputs=select(source.inputs, value.node.positions), u=u)
    return value.node.transform.applied(source)


def _is_linear(node: Any) -> bool:
    """Whether it is a head's matmul times a number, to which more terms can be added."""
    if not isinstance(node, Formula) or node.kind != "logits":
        return False
    source, (scale, softcap, _) = node.root.source, node.transform
    return source.weight is not None and softcap is None and scale != 0


def _are_equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else first == second


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _sliced(rows: Tensor, start: int, stop: int, step: int) -> Tensor:
    return rows[:, start:stop:step]
