"""The statistics of one head, computed once for all the readers that ask for them.

Only the tokens that are asked for are measured. If more are asked for later, as in a loop over
rows, the pass reads ahead. In backward, the readers' gradients are merged into one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss import engine
from tokenloss.backends import choose_backend
from tokenloss.backends.protocol import LogitsSource, Stats, TokenInputs, filled, precise
from tokenloss.engine.device import is_capturing
from tokenloss.engine.fingerprint import verified
from tokenloss.engine.gather import gather_gradients, gathered_logits
from tokenloss.engine.spec import Gradients, LossSpec, Options
from tokenloss.engine.table import Count
from tokenloss.lazy.habits import STATISTICS
from tokenloss.lazy.nodes import Formula, Transform
from tokenloss.lazy.pins import slots_of, tabulate
from tokenloss.lazy.positions import Positions, listed, run
from tokenloss.lazy.root import Root, existing, select
from tokenloss.lazy.strips import quietly
from tokenloss.torch_compat import has_saved_tensor_hooks

RAW = ("logit", "logsumexp", "mean_logit")
"""The reads that would change if a number were added to all of a token's logits."""

_DIFFERENTIABLE = ("logsumexp", "entropy", "mean_logit")


class Read(NamedTuple):
    """Numbers that were read from a formula's logits, and in backward their gradient."""

    formula: Formula
    name: str  # a statistic, or "logit" or "logprob" for the classes `ids`
    ids: Tensor | None  # [tokens, K]
    kernel: Callable[..., Tensor]  # gives the same numbers, as `kernel(logits, name, ids)`
    grad: Tensor | None = None  # [tokens, K], where K is 1 for a statistic


class _Pass(NamedTuple):
    """One forward of the engine, with what its backward needs."""

    positions: Positions
    spec: LossSpec
    stats: Stats
    saved: Any
    target: Tensor | None  # the `ids` of the read that gave it its target

    def has_made(self, read: Read) -> bool:
        """Whether the read is just the logprobs of this pass's targets, or its logsumexp."""
        mine, theirs = self.positions, read.formula.positions
        if self.target is None or read.name not in ("logprob", "logsumexp"):
            return False
        if read.ids is not None:
            return read.ids is self.target
        return mine is theirs or (mine.index is theirs.index is None and mine.equals(theirs))


def read(request: Read, wants_gradient: bool) -> Tensor:
    """A new `[tokens, K]` tensor, without autograd."""
    root, transform = request.formula.root, request.formula.transform
    root.observer.was_read = True
    # A checkpoint is there to free memory, and a backward on strips needs no block of the engine's.
    keeps, is_kept = not (has_saved_tensor_hooks() or root.will_keep), root.will_keep_wide
    root.usage.reads_wide |= request.name != "logit"
    with quietly(root.device):
        if is_kept:
            root.keep(is_wide=True)
        if request.name == "logit":
            return _below_logsumexp(root, request.formula, _logits(root, request))
        if request.name in STATISTICS:
            root.usage.statistics.add(request.name)
        shared = root.shared.get(transform)
        if shared is None or request.name not in shared.names:
            names = expected_statistics(root) if shared is None else STATISTICS
            shared = root.shared[transform] = SharedPass(names | {request.name})
        shared.cover(root, request, is_kept, keeps and (wants_gradient or not root.has_loss))
        return shared.read(root, request)


def expected_statistics(root: Root) -> frozenset[str]:
    """Those that a first pass should measure. Each costs a little, and a second pass costs more."""
    return STATISTICS if root.habit is None else frozenset(root.habit.statistics)


class Targets:
    """A copy of a loss's targets. It is made first, so that reading it waits for no matmul."""

    def __init__(self, target: Tensor, ignore_index: int, device: torch.device) -> None:
        self.ids = target.to(device, torch.int64, copy=True).flatten()
        self._live = self.ids != ignore_index
        self._all_live = None if is_capturing(device) else Count(self._live.all())

    def live(self) -> Tensor | bool:
        """Which tokens the loss has measured, or True if it has measured them all."""
        return True if self._all_live is not None and self._all_live.read() else self._live


def remember(formula: Formula, stats: Any, targets: Targets) -> None:
    """Keeps the `TokenStats` of a loss's own pass, for later readers."""
    root = formula.root
    columns = {name: getattr(stats, name) for name in STATISTICS}
    columns = {name: x.flatten() for name, x in columns.items() if x is not None}
    shared = root.shared[formula.transform] = SharedPass(frozenset(columns))
    columns |= {"known_id": targets.ids, "known_logprob": stats.logprob.flatten()}
    shared.pending = formula.positions, columns, targets


class SharedPass:
    """The statistics of one root under one transform. It holds no reference to the root.

    Besides the statistics, it knows each token's logprob of one class to the last digit: the
    target's, or else the likeliest class's. So a tiny loss is not lost in a subtraction.
    """

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names | {"logprob", "logsumexp"}
        self.pending: tuple[Positions, dict[str, Tensor], Targets] | None = None
        self._columns: dict[str, Tensor] = {}
        self._is_done: Tensor | bool = False  # for each token, or for all
        self._covered: list[Positions] = []
        self._passes: list[_Pass] = []

    def cover(self, root: Root, request: Read, is_kept: bool, keeps: bool) -> None:
        """Measures the tokens of `request` that are still missing."""
        positions, device = request.formula.positions, root.device
        if self.pending is not None:
            (measured, columns, targets), self.pending = self.pending, None
            self._store(root, measured, columns, targets.live())
        if self._is_done is True or any(positions is x for x in self._covered):
            return
        target = None
        if is_kept:
            missing = run(root.tokens)
        elif self._is_done is False and positions.is_distinct:
            is_target = request.name == "logprob" and filled(request.ids).shape[1] == 1
            missing, target = positions, request.ids if is_target else None
        else:
            wanted = positions.tensor(device)
            if self._is_done is not False and self._is_done[wanted].all():
                return
            missing = self._read_ahead(root, positions, wanted)
        self._measure(root, request.formula.transform, missing, target, is_kept, keeps)
        self._covered.append(positions)
        if len(self._covered) > 2:  # It has read ahead to the end.
            self._is_done = True

    def read(self, root: Root, request: Read) -> Tensor:
        def column(name: str) -> Tensor:
            return request.formula.positions.of(self._columns[name])[:, None]

        floor = root.floors.get(request.formula.transform)
        if request.name == "logsumexp" and floor is not None:
            return column("logsumexp").maximum(request.formula.positions.of(floor)[:, None])
        if request.ids is None:
            return column(request.name).clone()
        if any(each.target is request.ids for each in self._passes):
            return column("known_logprob").clone()
        logprobs = (_logits(root, request) - column("logsumexp")).clamp_(max=0)
        return column("known_logprob").where(request.ids == column("known_id"), logprobs)

    def logsumexps(self) -> Tensor | None:
        """Each token's, or inf for a token that has not been measured."""
        if self._is_done is False:
            return None
        found = self._columns["logsumexp"]
        return found if self._is_done is True else found.where(self._is_done, math.inf)

    def release(self) -> None:
        """Frees the kept logits. A later backward runs on strips."""
        self._passes = []

    def _read_ahead(self, root: Root, positions: Positions, wanted: Tensor) -> Positions:
        """The second request measures the piece that it was cut from, and the third the rest."""
        if len(self._covered) >= 2 or (self._covered and not positions.scope):
            wanted = run(root.tokens).tensor(root.device)
        elif self._covered:
            scope = positions.scope[0]
            for inner in positions.scope[1:]:
                scope = scope.then(inner, root.device)
            wanted = torch.cat([wanted, scope.tensor(root.device)])
        wanted = wanted.unique()
        return listed(wanted if self._is_done is False else wanted[~self._is_done[wanted]], True)  # type: ignore[index]

    def _measure(
        self,
        root: Root,
        transform: Transform,
        positions: Positions,
        target: Tensor | None,
        is_kept: bool,
        keeps: bool,
    ) -> None:
        root.usage.rows += positions.count
        habit, options, needs_grad = root.habit, root.options, root.needs_grad
        if is_kept:
            head, options, needs_grad = (
                existing(filled(root.kept)),
                Options(options.backend),
                (False,) * 5,
            )
        else:
            head = _head(root, positions)
        # A block that serves one target is the fastest. It is chosen once the last step showed
        # that it suffices. Any other gradient needs a block that holds the logits themselves.
        is_general = any(needs_grad) and (habit is None or habit.needs_logits or target is None)
        differentiable: tuple[str, ...] = (
            ("logsumexp",) if target is None else ("logprob", "logsumexp")
        )
        if is_general:
            differentiable, target = _DIFFERENTIABLE, None
        token_inputs = TokenInputs(target=None if target is None else target[:, 0])
        names = {*self.names, *(["argmax"] if target is None else [])}
        reported = tuple(sorted(names & STATISTICS - set(differentiable)))
        spec = LossSpec(transform.applied(head), options, token_inputs, differentiable, reported)
        keeps = keeps and options.memory_budget is None
        stats, saved = engine.measure(spec, needs_grad, keeps)
        columns = {name: getattr(stats, name) for name in self.names & STATISTICS}
        if target is None:
            columns |= {"known_id": stats.argmax, "known_logprob": -filled(stats.log_total)}
        else:
            columns |= {"known_id": target[:, 0], "known_logprob": stats.logprob}
        self._store(root, positions, columns, True)
        if not is_kept:
            self._passes.append(_Pass(positions, spec, stats, saved, target))

    def _store(
        self, root: Root, positions: Positions, columns: dict[str, Tensor], live: Any
    ) -> None:
        if positions.covers(root.tokens) and (live is True or not self._columns):
            self._columns, self._is_done = columns, live
            if live is not True:  # A later pass writes into these.
                self._columns, self._is_done = (
                    {x: y.clone() for x, y in columns.items()},
                    live.clone(),
                )
            return
        if self._is_done is False:
            self._columns = {name: x.new_zeros(root.tokens) for name, x in columns.items()}
            self._is_done = torch.zeros(root.tokens, dtype=torch.bool, device=root.device)
        index = positions.tensor(root.device)
        for name, values in columns.items():
            self._columns[name][index] = values
        self._is_done[index] = live  # type: ignore[index]

    def plan_backward(self, root: Root, reads: Sequence[Read]) -> list[tuple[_Pass, tuple]] | None:
        """For each pass, the arguments of its backward. None if the passes cannot serve."""
        passes = self._passes
        if len(passes) == 1 and all(passes[0].has_made(x) for x in reads):
            sums: dict[str, Tensor] = {}  # They need no sorting, and so no wait for the device.
            for x in reads:
                grad = filled(x.grad)[:, 0]
                sums[x.name] = sums[x.name] + grad if x.name in sums else grad
            return [(passes[0], (passes[0].spec, Stats(**sums), None))]
        device, totals = root.device, _sums_by_token(root, reads)
        rows, ids, amounts = _entries(root, [x for x in reads if x.ids is not None])
        is_covered = torch.zeros(root.tokens, dtype=torch.bool, device=device)
        for each in passes:
            is_covered[each.positions.tensor(device)] = True
        is_live = torch.stack([x != 0 for x in totals.values()]).any(0).index_fill_(0, rows, True)
        widest = int(slots_of(rows).max()) + 1 if len(rows) else 1
        root.usage.needs_logits |= widest > 1 or len(totals) > 1
        is_ragged = widest * root.tokens > 8 * (len(rows) + root.tokens)
        if is_ragged or (is_live & ~is_covered).any():
            return None
        table = tabulate(rows, ids, amounts, root.tokens)
        plans = []
        for each in passes:
            own = {name: each.positions.of(x) for name, x in totals.items()}
            found = self._arguments(
                root, each, own, *[each.positions.of(x) for x in (*table, is_live)]
            )
            if found is None:
                root.usage.needs_logits = True
                return None
            plans.append((each, found))
        return plans

    def _arguments(
        self, root: Root, each: _Pass, stat_grads: dict, ids: Tensor, grads: Tensor, live: Tensor
    ) -> tuple | None:
        """Each token's first gathered class serves as its target."""
        stat_grads["logprob"] = grads[:, 0]
        if each.target is not None:
            is_plain = ids.shape[1] == 1 and len(stat_grads) == 2
            fits = is_plain and bool(((ids == each.target) | (ids < 0)).all())
            return (each.spec, Stats(**stat_grads), None) if fits else None
        head = each.spec.student
        likeliest = filled(each.stats.argmax).clamp(0, head.classes - 1)[:, None]
        chosen = ids.where(ids >= 0, likeliest)
        formula = Formula(
            root, each.positions, None, Transform(head.scale, head.softcap, head.classes)
        )
        logprobs = self.read(root, Read(formula, "logprob", chosen, torch.clone))
        token_inputs = TokenInputs(live=live, target=chosen[:, 0].contiguous())
        stats = each.stats._replace(logprob=logprobs[:, 0].contiguous())
        if ids.shape[1] > 1:
            token_inputs = token_inputs._replace(ids=ids[:, 1:].contiguous())
            stats = stats._replace(id_logprobs=logprobs[:, 1:].contiguous())
            stat_grads["id_logprobs"] = grads[:, 1:]
        return each.spec._replace(token_inputs=token_inputs), Stats(**stat_grads), stats


def backward(root: Root, reads: Sequence[Read], into: Tensor | None) -> Gradients | None:
    """The operands' gradients through the engine, or None if the reads must run on strips.

    Given `into`, the weight's gradient is added to it, and is None in the result.
    """
    transforms = dict.fromkeys(x.formula.transform for x in reads)
    # Strips give several transforms one `dW`. The engine can stay within a tighter budget.
    if root.kept is not None or (len(transforms) > 1 and root.options.memory_budget is None):
        return None
    total = _Total(root, into)
    with quietly(root.device):
        work = []
        for transform in transforms:
            own = [x for x in reads if x.formula.transform == transform]
            plans, shared = None, root.shared.get(transform)
            if any(x.name != "logit" for x in own):
                plans = None if shared is None else shared.plan_backward(root, own)
                if plans is None:
                    return None
            work.append((transform, own, plans))
        for transform, own, plans in work:
            if plans is None:
                _through_dots(root, transform, own, total)
            for each, (spec, stat_grads, stats) in plans or ():
                arguments = spec, root.needs_grad, each.saved, stat_grads, total.weight, stats
                total.add(each.positions, engine.differentiate(*arguments))
    return total.finish()


class _Total:
    """Adds up the gradients of passes over different tokens. They all add into one `dW`."""

    def __init__(self, root: Root, into: Tensor | None) -> None:
        self.source, self.into, self.weight = root.values, into, into
        self.tokens = root.tokens
        self.sums: list[Tensor | None] = [None] * 5

    def add(self, positions: Positions, gradients: Gradients) -> None:
        for at, (like, gradient) in enumerate(zip(self.source.leaves, gradients, strict=True)):
            if like is None or gradient is None:
                continue
            known = self.sums[at]
            if at in (0, 3) and not positions.covers(self.tokens):
                known = like.new_zeros(like.shape) if known is None else known
                index, rows = positions.tensor(like.device), known.view(-1, like.shape[-1])
                rows.index_put_((index,), gradient.to(like.dtype), accumulate=True)
                self.sums[at] = known
            else:
                gradient = gradient.view(like.shape)
                self.sums[at] = gradient if known is None else known.add_(gradient)
        self.weight = self.sums[1] if self.into is None else self.into

    def finish(self) -> Gradients:
        return tuple(self.sums)


def _head(root: Root, positions: Positions) -> LogitsSource:
    source = root.values
    u = None if source.u is None else select(source.u, positions)
    return source._replace(inputs=select(source.inputs, positions), u=u)


def _logits(root: Root, request: Read) -> Tensor:
    """Single logits. Each is one dot product, so they need no matmul."""
    formula, ids = request.formula, filled(request.ids)
    tokens, kept = formula.positions.tensor(root.device)[:, None], root.kept_as(True)
    if kept is None:
        head = formula.transform.applied(verified(root.values, root.options, ids))
        return gathered_logits(head, tokens, ids, root.options.memory_budget, _backend(root))
    scale, softcap, _ = formula.transform
    logits = kept[tokens, ids] * scale
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def _below_logsumexp(root: Root, formula: Formula, logits: Tensor) -> Tensor:
    """A dot product and a matmul round differently, but `logit - logsumexp` must not pass 0."""
    positions, shared = formula.positions, root.shared.get(formula.transform)
    if (floor := root.floors.get(formula.transform)) is None:
        floor = root.floors[formula.transform] = logits.new_full((root.tokens,), -math.inf)
    if shared is not None and (known := shared.logsumexps()) is not None:
        ceiling = positions.of(known).maximum(positions.of(floor))[:, None]
        logits = ceiling.where(logits > ceiling, logits)
    if logits.numel():
        floor.scatter_reduce_(0, positions.tensor(root.device), logits.amax(1), "amax")
    return logits


def _through_dots(root: Root, transform: Transform, reads: Sequence[Read], total: _Total) -> None:
    """A token with more entries than most takes several rows, so that little is padding."""
    rows, ids, amounts = _entries(root, reads)
    if not len(rows):
        return
    slots = slots_of(rows)
    starts = slots % -(-len(rows) // int((slots == 0).sum())) == 0
    tokens = listed(rows[starts])
    table = tabulate(starts.cumsum(0) - 1, ids, amounts, tokens.count)
    head = transform.applied(verified(_head(root, tokens), root.options, ids))
    budget = root.options.memory_budget
    with torch.cuda.device_of(rows):
        found = gather_gradients(
            head, root.needs_grad, *table, _backend(root), budget, total.weight
        )
    total.add(tokens, found)


def _backend(root: Root) -> Any:
    return choose_backend(root.options.backend, root.device, (root.values.dtype,))


def _sums_by_token(root: Root, reads: Sequence[Read]) -> dict[str, Tensor]:
    """The gradient of each statistic. A logit is its logprob plus the logsumexp."""
    source = root.values
    totals = {"logsumexp": source.inputs.new_zeros(root.tokens, dtype=precise(source.dtype))}
    for each in reads:
        if each.name != "logprob":
            name = "logsumexp" if each.name == "logit" else each.name
            if name not in totals:
                totals[name] = torch.zeros_like(totals["logsumexp"])
            index = each.formula.positions.tensor(root.device)
            totals[name].index_put_((index,), filled(each.grad).sum(1), accumulate=True)
    return totals


def _entries(root: Root, gathers: Sequence[Read]) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct entries that got a gradient, sorted: their rows, ids and summed gradients."""
    source, device = root.values, root.device
    empty = source.inputs.new_empty(0, dtype=precise(source.dtype))
    keys = [
        x.formula.positions.tensor(device)[:, None] * source.classes + filled(x.ids)
        for x in gathers
    ]
    amounts = torch.cat([empty, *(filled(x.grad).flatten() for x in gathers)])
    is_live = amounts != 0
    flat = torch.cat([empty.long(), *(x.flatten() for x in keys)])[is_live]
    distinct, inverse = flat.unique(return_inverse=True)
    sums = empty.new_zeros(len(distinct)).index_put_((inverse,), amounts[is_live], accumulate=True)
    return distinct // source.classes, distinct % source.classes, sums
