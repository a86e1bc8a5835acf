"""An expression as a list of calls, which runs on any strip of its tokens."""

import contextlib
import functools
import itertools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource
from tokenloss.engine.spec import Gradients, Options
from tokenloss.lazy.nodes import Formula, Joined, Leaf, Node, Number, Operand, Step, ordered
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.pins import pinned
from tokenloss.lazy.positions import run
from tokenloss.lazy.root import existing, private_root
from tokenloss.torch_compat import without_saved_tensor_hooks

COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "sign", "sgn", "heaviside", "isclose"))
_BLIND_TO_ROUNDING = ("isinf", "isneginf", "isposinf", "isfinite", "isnan")
FEWEST_COMPILED = 2**22
"""Entries. For fewer, a compilation would never pay."""

# These make tensors that no compiler can fuse away, and `sort` needs a large workspace.
_WORKSPACE = {"sort": 12, "argsort": 12, "kthvalue": 12, "median": 12, "topk": 6, "kernel": 0}
_KERNEL_TEMPORARIES = 18  # on the PyTorch backend
_MOST_VARIANTS = 8  # of a program, that differ only in a number such as an exponent or a bound
# By family, by key, and by the input whose gradient it gives, if any.
_compiled: dict[str, dict[str, dict[int | None, Callable[..., Any]]]] = {}
_failed: set[str] = set()
_numbering = itertools.count()


class Described(NamedTuple):
    """Logits for a tokenloss function to use at once, without the guards of lazy logits."""

    source: LogitsSource
    options: Options


class _Slot(NamedTuple):
    """Stands for an argument: entry `place` of the inputs, the numbers or the results."""

    among: int
    place: int


_INPUTS, _NUMBERS, _RESULTS = range(3)
_Call = tuple[Callable[..., Any], tuple, tuple[tuple[str, Any], ...]]


class Program:
    """
    Attributes:
        inputs: the distinct leaves. `run` takes their raw rows, in this order.
        count: the number of tokens.
        rounds: whether it only compares the softmaxes of several heads. That is as exact with
            16-bit rows as it is without tokenloss, and much faster.
        is_wide: whether its rows must not be rounded, because its results may meet a statistic.
    """

    def __init__(self, node: Node, dtype: torch.dtype, is_real: bool = False) -> None:
        """It computes in `dtype`. With `is_real`, the caller will see the rows themselves."""
        nodes = ordered(node, into_parts=True)
        steps = [x for x in nodes if isinstance(x, Step)]
        self.count, self.dtype = node.positions.count, dtype
        self.inputs: list[Leaf] = []
        self._calls: list[_Call] = []
        self._numbers: list[float] = []
        self._numbers_there: Tensor | None = None  # the same, on the device
        self._widths: list[int] = []
        self._known: dict[tuple, _Slot] = {}
        self.has_kernel = any(x.is_kernel for x in steps)
        self._workspace = sum(_WORKSPACE.get(x.name, 0) * x.inputs[0].classes for x in steps)
        is_exact = is_real or any(_may_meet_an_entry(x) for x in steps)
        heads = [x.root for x in nodes if isinstance(x, Formula)]
        self.rounds = not is_real and any([x is not heads[0] for x in heads])
        self.rounds = self.rounds and (self.has_kernel or not _uses_logits(node, steps))
        is_exact = is_exact and not torch.compiler.is_compiling()
        slots: dict[Node, _Slot] = {}
        for each in nodes:
            slot = self._add(each, slots)
            if is_exact and not isinstance(each, Operand) and each.pins and self.count:
                self.rounds = False
                table = each.pins.table(each.positions, each.classes)
                slot = self._call(pinned, each.classes, slot, *map(self._table, table))
            slots[each] = slot
        self.is_wide = not (self.rounds or self.has_kernel)
        if slots[node].place != len(self._calls) - 1:  # The last call gives the result.
            self._calls.append((_same, (slots[node],), ()))

    def row_bytes(self, with_gradient: bool, is_fused: bool) -> int:
        """An upper bound on what each token needs. With `is_fused`, calls leave no temporaries."""
        by_token = [x for x in self.inputs if not is_whole(x)]
        inputs = [x.root.source.classes for x in by_token]
        widest, copies = max(*inputs, *self._widths), 2 if with_gradient else 1
        if is_fused:
            inputs = [
                leaf.root.source.classes
                for at, leaf in enumerate(by_token)
                if not any(have_one_matrix(leaf, x) for x in by_token[:at])
            ]
        numbers = self._workspace + copies * sum(inputs) * (1 if is_fused else 2)
        if not self.has_kernel:
            numbers += 0 if is_fused else sum(self._widths) + 2 * copies * widest
        elif self.inputs[0].root.device.type != "cuda":
            numbers += _KERNEL_TEMPORARIES * widest
        return numbers * self.dtype.itemsize

    def compiled(self, device: torch.device) -> bool:
        """Whether strips of this program go through `torch.compile`."""
        entries = self.count * max(self._widths)
        if not may_compile(device) or self.has_kernel or entries < FEWEST_COMPILED:
            return False
        return len(self._calls) > 1 and self._family not in _failed

    def run(self, rows: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _run(self._calls, self.dtype, rows, self._numbers)

    def gradient(self, rows: Sequence[Tensor], at: int, grads: Gradients) -> Tensor | None:
        """The gradient of input `at`, given the gradients of the results."""
        leaf = rows[at].detach().requires_grad_()
        with torch.enable_grad():
            pairs = zip(self.run([*rows[:at], leaf, *rows[at + 1 :]]), grads, strict=False)
            given = [(x, y.to(x)) for x, y in pairs if y is not None and x.requires_grad]
        if not given:
            return None
        outputs, upstream = zip(*given, strict=True)
        return torch.autograd.grad(outputs, leaf, upstream, allow_unused=True)[0]

    def run_compiled(
        self, rows: Sequence[Tensor], at: int | None = None, grads: Gradients = ()
    ) -> Any:
        """Like `run` or, given `at`, like `gradient`.

        Each structure is compiled once, for any number of tokens and any numbers.
        """
        pairs = zip(self.inputs, rows, strict=True)
        by_token = [x for leaf, x in pairs if not is_whole(leaf)]
        if len(by_token[0]) < 2:  # A size of 1 would be compiled apart.
            return self.run(rows) if at is None else self.gradient(rows, at, grads)
        variants = _compiled.setdefault(self._family, {})
        if self._key not in variants and len(variants) >= _MOST_VARIANTS:
            raise ValueError("a number in it keeps changing. Pass that number as a 0-d tensor.")
        functions = variants.setdefault(self._key, {})
        if at not in functions:
            functions[at] = _compile(tuple(self._calls), self.dtype, at)
        upstream = [x if x is None else x.to(rows[0].device).contiguous().detach() for x in grads]
        for each in *by_token, *upstream:
            if each is not None:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        if self._numbers_there is None:
            numbers = torch.tensor(self._numbers, dtype=self.dtype)
            self._numbers_there = numbers.to(rows[0].device, non_blocking=True)
        with without_saved_tensor_hooks():  # `torch.func` refuses them.
            return functions[at](list(rows), self._numbers_there, upstream)

    def give_up_compiling(self, error: Exception, observer: Observer) -> None:
        _failed.add(self._family)
        observer.warn_once(
            "tokenloss could not compile the code that uses the logits, so it runs more slowly. It "
            f"is still fused. The cause was {type(error).__name__}: {str(error).splitlines()[0]}"
        )

    @functools.cached_property
    def _key(self) -> str:
        inputs = [(x.root.source.classes, x.root.row_dtype, x.root.device) for x in self.inputs]
        return repr((self._calls, inputs, self.dtype))

    @functools.cached_property
    def _family(self) -> str:
        """The key without its floats."""
        return re.sub(r"-?\d+(\.\d+)?e[-+]\d+|-?\d+\.\d+", "", self._key)

    def _add(self, node: Node, slots: dict[Node, _Slot]) -> _Slot:
        if isinstance(node, Formula):
            return self._formula(node)
        if isinstance(node, Operand):
            return self._call(_same, node.classes * (node.shape is None), self._input(node))
        if isinstance(node, Joined):
            whole = self._call(_cat, node.classes, *[slots[x] for x in node.parts])
            return self._call(node.positions.of, node.classes, whole)
        assert isinstance(node, Step)

        def argument(value: Any) -> Any:
            return slots[value] if isinstance(value, Node) else value

        named = tuple([(name, argument(x)) for name, x in node.kwargs.items()])
        return self._call(
            node.function, node.classes, *[argument(x) for x in node.args], named=named
        )

    def _formula(self, node: Formula) -> _Slot:
        scale, softcap, classes = node.transform
        if self.has_kernel:
            options = Options(node.root.options.backend)
            return self._call(_described, 0, self._input(node), scale, softcap, classes, options)
        slot = self._call(_first, classes, self._input(node), classes)
        if softcap is not None:
            slot = self._call(torch.mul, classes, slot, Number(scale / softcap))
            slot, scale = self._call(torch.tanh, classes, slot), softcap
        if scale != 1:
            slot = self._call(torch.mul, classes, slot, Number(scale))
        if node.kind != "logits":
            function = torch.softmax if node.kind == "probs" else torch.log_softmax
            slot = self._call(function, classes, slot, -1)
        if node.factor != 1:
            slot = self._call(torch.mul, classes, slot, Number(node.factor))
        return slot

    def _input(self, leaf: Leaf) -> _Slot:
        for index, known in enumerate(self.inputs):
            is_same = known.root is leaf.root and known.port is leaf.port
            if is_same and known.positions.equals(leaf.positions):
                return _Slot(_INPUTS, index)
        self.inputs.append(leaf)
        return _Slot(_INPUTS, len(self.inputs) - 1)

    def _table(self, table: Tensor) -> _Slot:
        return self._call(
            _same, 0, self._input(Operand(private_root(table), run(len(table)), None))
        )

    def _call(
        self, function: Callable[..., Any], width: int, *args: Any, named: tuple = ()
    ) -> _Slot:
        """A call that has been made before is not made again."""
        key = None if torch.compiler.is_compiling() else (function, repr((args, named)))
        if key is not None and key in self._known:
            return self._known[key]
        given = []
        for value in args:
            if isinstance(value, Number):
                self._numbers.append(value.value)
                value = _Slot(_NUMBERS, len(self._numbers) - 1)
            given.append(value)
        self._calls.append((function, tuple(given), named))
        self._widths.append(width)
        slot = _Slot(_RESULTS, len(self._calls) - 1)
        if key is not None:
            self._known[key] = slot
        return slot


def may_compile(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    """A program has chosen its dtypes already."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _uses_logits(result: Node, steps: list[Step]) -> bool:
    """Whether any logits are used other than through a softmax."""
    used = [result, *(x for y in steps if y.name not in _BLIND_TO_ROUNDING for x in y.inputs)]
    used += [x for each in used if isinstance(each, Joined) for x in ordered(each, True)]
    return any([isinstance(x, Formula) and x.kind == "logits" for x in used])


def _may_meet_an_entry(node: Step) -> bool:
    """As in `z > target` or `z - best`, where one rounding could change a sign."""
    has_operand = any(isinstance(x, Operand) for x in node.inputs)
    return node.name in COMPARISONS or (has_operand and node.name in ("sub", "div"))


def have_one_matrix(first: Leaf, second: Leaf) -> bool:
    return first is second or (
        first.root is second.root and first.positions.equals(second.positions)
    )


def is_whole(leaf: Leaf) -> bool:
    return isinstance(leaf, Operand) and leaf.shape is not None


def _run(
    calls: Sequence[_Call], dtype: torch.dtype, rows: Sequence[Tensor], numbers: Any
) -> tuple[Tensor, ...]:
    results: list[Any] = []
    known = rows, numbers, results
    for function, args, named in calls:
        given = [known[x.among][x.place] if isinstance(x, _Slot) else x for x in args]
        keywords = {k: known[x.among][x.place] if isinstance(x, _Slot) else x for k, x in named}
        result = function(*given, **keywords)
        if isinstance(result, Tensor) and result.is_floating_point():
            result = result.to(dtype)
        results.append(result)
    last = (results[-1],) if isinstance(results[-1], Tensor) else tuple(results[-1])
    return tuple([x[:, None] if x.dim() == 1 else x for x in last])


def _compile(calls: tuple[_Call, ...], dtype: torch.dtype, at: int | None) -> Callable[..., Any]:
    """A gradient is one graph with its forward, so nothing is stored between the two."""

    def program(rows: list[Tensor], numbers: Tensor, grads: list[Tensor | None]) -> Any:
        if at is None:
            return _run(calls, dtype, rows, numbers)

        def weighted(own: Tensor) -> Tensor:
            results = _run(calls, dtype, [*rows[:at], own, *rows[at + 1 :]], numbers)
            pairs = zip(results, grads, strict=False)
            return sum([(x * y).sum() for x, y in pairs if y is not None])  # type: ignore[return-value]

        return torch.func.grad(weighted)(rows[at])

    # The compiler keeps only a few graphs for each code object, so each program gets its own.
    code = program.__code__.replace(co_name=f"program_{next(_numbering)}")
    own = types.FunctionType(code, program.__globals__, closure=program.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)


def _same(rows: Tensor) -> Tensor:
    return rows


def _first(rows: Tensor, classes: int) -> Tensor:
    return rows if classes >= rows.shape[1] else rows[:, :classes]


def _cat(*parts: Tensor) -> Tensor:
    return torch.cat(parts)


def _described(
    rows: Tensor, scale: float, softcap: float | None, classes: int, options: Options
) -> Described:
    return Described(
        existing(rows)._replace(scale=scale, softcap=softcap, classes=classes), options
    )
