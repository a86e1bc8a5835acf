"""Runs a program a strip of tokens at a time, so that its rows never all exist.

Backward takes the programs of all the readers of a head together. It adds up their gradients for
each block of tokens, so that the head has one `dH` and one `dW`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenloss import meter
from tokenloss.backends.matmul import multiply
from tokenloss.backends.protocol import LogitsSource, filled, precise
from tokenloss.engine.spec import Gradients
from tokenloss.lazy.nodes import Formula, Node, Port, leaves, pieces
from tokenloss.lazy.positions import Positions, listed, run
from tokenloss.lazy.program import Program, have_one_matrix, is_whole, without_autocast
from tokenloss.lazy.root import SQUARE, Root, select
from tokenloss.torch_compat import recording

# Bytes for a strip's temporaries, and for a block of logits in backward, if there is no budget.
_ROOM, _ROOM_ON_A_CPU, _BLOCK = 5 * 2**29, 2**26, 2**30
_ROUNDED_SUMS = 4  # So many terms may be added in 16 bits. More are summed in fp32.


class Groups(NamedTuple):
    """Asks for one row for each group of tokens, in place of one for each token."""

    of_token: Tensor  # each token's group
    size: int
    reduction: Literal["sum", "amax", "amin"] = "sum"


class Job(NamedTuple):
    """What one reader computed and, in backward, the gradients of its results."""

    node: Node
    dtype: torch.dtype  # in which the program computes
    groups: Groups | None = None
    grads: Gradients = ()
    is_raw: bool = False  # whether a kernel gives logits or their logsumexp, which may cancel


@contextlib.contextmanager
def quietly(device: torch.device) -> Iterator[None]:
    """For what is computed once, and then used in any grad mode."""
    with recording(keeps_hooks=False), torch.no_grad(), without_autocast(device):
        yield


def forward(job: Job, home: Root, real_dtype: torch.dtype | None = None) -> list[Tensor]:
    """The job's results, as matrices. With `real_dtype`, they are the real logits in that dtype."""
    device, total, groups = home.device, job.node.positions.count, job.groups
    outputs: list[Tensor] = []
    with quietly(device):
        for node, places in pieces(job.node, device):
            runner = _Runner(Program(node, job.dtype, real_dtype is not None), home, False)
            if real_dtype is not None:
                runner.keep_large_heads()
            for strip in _cut(run(runner.program.count), runner.rows, device, at_least_one=True):
                found, where = runner.forward(strip), places.then(strip, device)
                if real_dtype is not None:
                    found = (found[0].to(real_dtype),)
                if groups is not None:
                    outputs = outputs or [_empty_groups(found[0], groups)]
                    _add_to_groups(outputs[0], found[0], where.of(groups.of_token), groups)
                elif where.covers(total):  # The caller may change its results, so they are copied.
                    outputs = [x.clone(memory_format=torch.contiguous_format) for x in found]
                else:
                    outputs = outputs or [x.new_empty(total, x.shape[1]) for x in found]
                    for output, rows in zip(outputs, found, strict=True):
                        _put(output, where, rows)
                del found
    return outputs


def backward(root: Root, jobs: Sequence[tuple[Port, Job]], into: Tensor | None) -> Gradients:
    """The gradients of the root's operands. Given `into`, the weight's is added to it."""
    source = root.values
    with quietly(root.device):
        if source.weight is None:
            gradient = logits_gradient(root, jobs).to(source.inputs.dtype)
            return gradient.view(source.inputs.shape), None, None, None, None
        tasks = _tasks(root, jobs)
        root.usage.runs_program |= any(not x.runner.program.has_kernel for x in tasks)
        needed = _needed(tasks, root)
        strip, is_wide = _strip_rows(tasks), any(x.runner.program.is_wide for x in tasks)
        # Kept logits become their own gradient, unless a program reads other tokens' rows too.
        is_kept = root.kept_as(is_wide) is not None
        reuses = is_kept and needed.is_run and not any(x.looks_aside for x in tasks)
        rows = (
            strip if root.options.memory_budget is not None else _block_rows(root, strip, is_wide)
        )
        rows = max(needed.count, 1) if reuses else rows
        operands = root.operands()
        factors = operands if root.kept is None else _without_idle_tokens(operands, tasks)
        head = _HeadGradient(root, factors, into, math.ceil(needed.count / rows))
        strips = _Strips(tasks, needed, rows, strip, root.device)
        for block in _cut(needed, rows, root.device):
            logits = root.rows(lambda: operands, block, is_wide)
            if is_kept and block.is_run and not reuses:
                logits = logits.clone()
            for at in range(0, block.count, strip):
                strips.write_next(logits[at : at + strip], out=logits[at : at + strip])
            head.add(block, logits)
            del logits
        return head.finish()


def logits_gradient(root: Root, jobs: Sequence[tuple[Port, Job]]) -> Tensor:
    """The gradient of all the root's raw logits, `[tokens, classes]`."""
    source, device = root.values, root.device
    classes = source.stored_classes if source.weight is None else source.classes
    total = source.inputs.new_zeros(root.tokens, classes, dtype=root.row_dtype)
    with quietly(device):
        tasks, operands = _tasks(root, jobs), functools.cache(root.operands)
        needed = _needed(tasks, root)
        rows, is_wide = _strip_rows(tasks), any(x.runner.program.is_wide for x in tasks)
        strips = _Strips(tasks, needed, rows, rows, device)
        for strip in _cut(needed, rows, device):
            gradient = total.new_empty(strip.count, source.classes)
            strips.write_next(root.rows(operands, strip, is_wide), out=gradient)
            _put(total[:, : source.classes], strip, gradient)
    return total


class _Runner:
    """Fetches a program's inputs for a strip, and runs it. `rows` is the most tokens in a strip."""

    def __init__(self, program: Program, home: Root, with_gradient: bool) -> None:
        self.program, self.home, self.device = program, home, home.device
        self.is_compiled = program.compiled(self.device)
        roots = dict.fromkeys(leaf.root for leaf in program.inputs)
        self._operands = {root: functools.cache(root.operands) for root in roots}
        for root in roots:
            if root.source.weight is not None and not with_gradient:
                root.usage.reads_wide |= not program.rounds
                root.usage.reads_rounded |= program.rounds
                if root.will_keep_wide or (root.will_keep and program.rounds):
                    root.keep(root.will_keep_wide)
        budget = home.options.memory_budget
        is_fused = self.is_compiled or (program.has_kernel and self.device.type == "cuda")
        row = program.row_bytes(with_gradient, is_fused and budget is None)
        room = _ROOM if self.device.type == "cuda" else _ROOM_ON_A_CPU
        if any(root.has_kept for root in roots) and not program.has_kernel:
            room //= 2  # Kept logits take their share. A kernel uses only half its room anyway.
        if budget is not None:
            fixed = sum(_fixed_bytes(root, with_gradient) for root in roots)
            if budget < fixed + row:
                raise ValueError(
                    f"memory_budget={budget} bytes is too small for this code on the logits. Give "
                    f"at least '{math.ceil((fixed + row) / 2**20)}MiB'."
                )
            room = min(room, budget - fixed)
        rows = max(room // row, 1)
        # A compiled reduction gives each row one program, and a GPU runs about 512 at a time.
        self.rows = rows - rows % (512 if rows > 512 else 64 if rows > 64 else 1)

    def keep_large_heads(self) -> None:
        """The real logits are being made, so later readers should not multiply again."""
        for leaf in self.program.inputs:
            is_head = isinstance(leaf, Formula) and leaf.root.source.weight is not None
            if is_head and not leaf.is_piece:  # type: ignore[union-attr]
                leaf.root.keep(is_wide=True)

    def forward(self, strip: Positions) -> tuple[Tensor, ...]:
        return self._either(self.program.run, self._fetch(strip))

    def gradient(self, strip: Positions, at: int, own: Tensor, grads: Gradients) -> Tensor | None:
        """The gradient of input `at`, whose rows for this strip are `own`."""
        return self._either(self.program.gradient, self._fetch(strip, at, own), at, grads)

    def _either(self, eagerly: Callable[..., Any], *arguments: Any) -> Any:
        if self.is_compiled:
            try:
                return self.program.run_compiled(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                result = eagerly(*arguments)  # If this fails too, the fault is the program's.
                self.program.give_up_compiling(error, self.home.observer)
                self.is_compiled = False
                return result
        return eagerly(*arguments)

    def _fetch(self, strip: Positions, at: int | None = None, own: Any = None) -> list[Tensor]:
        inputs = self.program.inputs
        rows: list[Tensor] = []
        for index, leaf in enumerate(inputs):
            twin = next(x for x in range(index + 1) if have_one_matrix(inputs[x], leaf))
            if at is not None and have_one_matrix(inputs[at], leaf):
                matrix = own
            elif twin < index:
                matrix = rows[twin]
            else:
                positions = run(1) if is_whole(leaf) else leaf.positions.then(strip, self.device)
                matrix = leaf.root.rows(self._operands[leaf.root], positions, self.program.is_wide)
                if self.program.rounds and at is None:  # Round them even if fp32 rows were kept.
                    matrix = matrix.to(leaf.root.row_dtype)
            matrix = matrix.view(leaf.shape) if is_whole(leaf) else matrix  # type: ignore[union-attr]
            rows.append(matrix.detach().to(self.device))
        return rows


class _Task:
    """One input of one program, for the tokens that can change its gradient.

    Attributes:
        tokens: of the program, in the order of `places`.
        places: the root's rows that they read, in ascending order.
    """

    def __init__(self, runner: _Runner, at: int, job: Job, among: Positions, live: Tensor) -> None:
        self.runner, self.at, self.job, self.among = runner, at, job, among
        leaf = runner.program.inputs[at]
        self.places, order = leaf.positions.tensor(live.device)[live].sort(stable=True)
        self.tokens, self.is_distinct = live[order], leaf.positions.is_distinct
        self.is_whole = is_whole(leaf)
        others = (x for x in runner.program.inputs if x.root is leaf.root)
        self.looks_aside = any(not have_one_matrix(x, leaf) for x in others)

    def gradient(self, start: int, stop: int, own: Tensor) -> Tensor | None:
        strip, job = listed(self.tokens[start:stop]), self.job
        rows = self.among.then(strip, self.tokens.device)
        rows = rows if job.groups is None else listed(rows.of(job.groups.of_token))
        grads = tuple(x if x is None else rows.of(x) for x in job.grads)
        return self.runner.gradient(strip, self.at, own, grads)


class _Strips:
    """Goes through the needed rows of a root in order, and adds up the tasks' gradients."""

    def __init__(
        self, tasks: list[_Task], needed: Positions, block: int, strip: int, device: torch.device
    ) -> None:
        self._needed, self._strip, self._done = needed.tensor(device), strip, 0
        self._may_cancel = _may_cancel(tasks)
        starts = [
            at + offset
            for at in range(0, needed.count, block)
            for offset in range(0, min(block, needed.count - at), strip)
        ]
        firsts = self._needed[starts]
        self._work: list[list[tuple[_Task, int, int]]] = [[] for _ in starts]
        for task in tasks:
            bounds = [*torch.searchsorted(task.places, firsts).tolist(), len(task.places)]
            for work, start, stop in zip(self._work, bounds, bounds[1:], strict=False):
                work += [(task, at, min(at + strip, stop)) for at in range(start, stop, strip)]
        self._work.reverse()

    def write_next(self, logits: Tensor, out: Tensor) -> None:
        """Writes the gradient of the next strip's `logits`, which may be `out` itself."""
        work, count = self._work.pop(), len(logits)
        places = self._needed[self._done : self._done + count]
        self._done += count
        if self._may_cancel:  # With fp32 logits, each task gives an fp32 gradient.
            logits = logits.to(precise(logits.dtype))
        # A few gradients are added in the logits' own dtype, as they would be without tokenloss.
        dtype = logits.dtype if len(work) <= _ROUNDED_SUMS else precise(logits.dtype)
        terms: list[Tensor] = []  # The last two are added straight into `out`.
        scattered = None
        for task, start, stop in work:
            is_all = task.is_whole or (task.is_distinct and stop - start == count)
            local = None if is_all else torch.searchsorted(places, task.places[start:stop])
            found = task.gradient(start, stop, logits if local is None else logits[local])
            if found is None:
                continue
            found = found.to(logits.device).reshape(-1, logits.shape[1])
            if local is None:
                terms = [terms[0].to(dtype) + terms[1], found] if terms[1:] else [*terms, found]
                continue
            if scattered is None:
                scattered = torch.zeros_like(logits, dtype=precise(logits.dtype))
            scattered.index_put_((local,), found.to(scattered.dtype), accumulate=True)
        if scattered is not None:
            terms = [functools.reduce(Tensor.add_, terms, scattered)]
        if len(terms) == 2:
            torch.add(*terms, out=out)
        elif terms:
            out.copy_(terms[0])
        else:
            out.zero_()


class _HeadGradient:
    """Takes blocks of the logits' gradient through the head's matmuls."""

    def __init__(
        self, root: Root, operands: LogitsSource, into: Tensor | None, blocks: int
    ) -> None:
        self.source, self.operands, self.into = root.values, operands, into
        rounds_little = blocks <= (_ROUNDED_SUMS if into is None else 2) and operands.inputs.is_cuda
        self.sums: list[Tensor | None] = []
        for at, (like, is_needed) in enumerate(
            zip(self.source.leaves, root.needs_grad, strict=True)
        ):
            if like is None or not is_needed:
                self.sums.append(None)
                continue
            is_narrow = at in (0, 3) or (at == 1 and (rounds_little or blocks <= 1))
            if at == 1 and into is not None:
                self.sums.append(into if is_narrow else into.to(precise(into.dtype)))
            else:
                dtype = like.dtype if is_narrow else precise(like.dtype)
                self.sums.append(like.new_zeros(like.shape, dtype=dtype))

    def add(self, block: Positions, gradient: Tensor) -> None:
        head, (d_inputs, d_weight, d_bias, d_u, d_b) = self.operands, self.sums
        matmuls = (d_inputs is not None) + (d_weight is not None)
        meter.charge_gradient(head.meter, block.count, head.classes, matmuls)
        if d_bias is not None:
            d_bias[: head.classes] += gradient.sum(0, dtype=d_bias.dtype)
        gradient = gradient.to(head.dtype)
        for total, right in (d_inputs, head.weight), (d_u, head.b):
            if total is not None:
                rows = total.new_empty(block.count, total.shape[-1], dtype=precise(head.dtype))
                multiply(gradient, filled(right), rows, add=False, square=SQUARE)
                _put(total.view(-1, total.shape[-1]), block, rows.to(total.dtype))
        for total, left in (d_weight, head.inputs), (d_b, head.u):
            if total is not None:
                left = select(filled(left), block).to(head.dtype)
                multiply(gradient.T, left, total[: head.classes], add=True, square=SQUARE)

    def finish(self) -> Gradients:
        if self.into is not None:
            if self.sums[1] is not self.into:
                self.into.copy_(filled(self.sums[1]))
            self.sums[1] = None
        pairs = zip(self.sums, self.source.leaves, strict=True)
        return tuple(x if x is None else x.to(filled(like).dtype) for x, like in pairs)


def _tasks(root: Root, jobs: Sequence[tuple[Port, Job]]) -> list[_Task]:
    tasks = []
    for port, job in jobs:
        home = _home_of(job.node, root)
        given = [x.ne(0).any(1) for x in job.grads if x is not None]
        is_live = torch.stack(given).any(0).to(home.device)
        is_live = is_live if job.groups is None else is_live[job.groups.of_token]
        for node, among in pieces(job.node, home.device):
            program, live = Program(node, job.dtype), among.of(is_live).nonzero()[:, 0]
            inputs = [at for at, leaf in enumerate(program.inputs) if leaf.port is port]
            if inputs and len(live):
                runner = _Runner(program, home, with_gradient=True)
                tasks += [_Task(runner, at, job, among, live.to(root.device)) for at in inputs]
    return tasks


def _home_of(node: Node, root: Root) -> Root:
    """The root whose device and budget govern a program: its first head, or else `root`."""
    if root.source.weight is not None:
        return root
    return next((x.root for x in leaves(node) if isinstance(x, Formula)), root)


def _needed(tasks: list[_Task], root: Root) -> Positions:
    """The root's rows that get a gradient, in ascending order."""
    if not tasks:
        return run(0)
    places = torch.cat([task.places for task in tasks]).unique()
    # Kept logits are cheaper to go through whole than to gather.
    is_most = len(places) == root.tokens or (
        root.kept is not None and 8 * len(places) > 7 * root.tokens
    )
    return run(root.tokens) if is_most else listed(places, is_distinct=True)


def _without_idle_tokens(head: LogitsSource, tasks: list[_Task]) -> LogitsSource:
    """Zeros the inputs of tokens that get no gradient. A NaN there would reach all of `dW`."""
    is_live = head.inputs.new_zeros(*head.inputs.shape[:-1], 1, dtype=torch.bool)
    for task in tasks:
        is_live.view(-1).index_fill_(0, task.places, True)
    u = None if head.u is None else head.u.where(is_live, 0)
    return head._replace(inputs=head.inputs.where(is_live, 0), u=u)


def _may_cancel(tasks: list[_Task]) -> bool:
    """Whether two gradients may nearly cancel, as those of `gather` and `logsumexp` can."""
    return sum(task.job.is_raw for task in tasks) > 1


def _strip_rows(tasks: list[_Task]) -> int:
    rows = min((task.runner.rows for task in tasks), default=1)
    return max(rows // 2, 1) if _may_cancel(tasks) else rows


def _block_rows(root: Root, strip: int, is_wide: bool) -> int:
    room = _BLOCK if root.device.type == "cuda" else _ROOM_ON_A_CPU
    return max(room // (root.values.classes * root.dtype_of(is_wide).itemsize * strip), 1) * strip


def _fixed_bytes(root: Root, with_gradient: bool) -> int:
    """What a head needs whatever the size of a strip: a cast of its weight, and an exact `dW`."""
    source = root.values
    if source.weight is None:
        return 0
    size = source.dtype.itemsize if source.weight.dtype != source.dtype else 0
    if with_gradient and root.needs_grad[1] and source.weight.element_size() == 2:
        size += 4
    squares = 12 * SQUARE**2 if source.inputs.is_cpu and source.dtype.itemsize == 2 else 0
    return size * source.weight.numel() + squares + 64 * root.tokens


def _cut(
    positions: Positions, rows: int, device: torch.device, at_least_one: bool = False
) -> Iterator[Positions]:
    for start in range(0, max(positions.count, at_least_one), rows):
        yield positions.then(run(min(rows, positions.count - start), start), device)


def _put(matrix: Tensor, positions: Positions, rows: Tensor) -> None:
    if positions.is_run:
        positions.of(matrix).copy_(rows)
    else:
        matrix.index_copy_(0, positions.tensor(matrix.device), rows)


def _empty_groups(rows: Tensor, groups: Groups) -> Tensor:
    most = math.inf if rows.is_floating_point() else torch.iinfo(torch.int64).max
    fill = {"sum": 0, "amax": -most, "amin": most}[groups.reduction]
    dtype = rows.dtype if rows.is_floating_point() else torch.int64
    return rows.new_full((groups.size, rows.shape[1]), fill, dtype=dtype)


def _add_to_groups(total: Tensor, rows: Tensor, index: Tensor, groups: Groups) -> None:
    if groups.size == 1 and groups.reduction == "sum":
        total += rows.sum(0)
    else:
        total.scatter_reduce_(0, index[:, None].expand_as(rows), rows.to(total), groups.reduction)
