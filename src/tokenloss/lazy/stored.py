"""Computes stored logits at their second optimiser step, if that frees memory.

Lazy logits that outlast an optimiser's step hold a copy of the weight. A list of a few tokens'
logits from every step would hold as many copies.
"""

import contextlib
import functools
import weakref
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tokenloss.engine.fingerprint import watch_of
from tokenloss.lazy import reading
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.memory import Memory
from tokenloss.lazy.nodes import Operand, leaves
from tokenloss.lazy.positions import run
from tokenloss.lazy.root import private_root
from tokenloss.torch_compat import breaks_graph

_recent: "weakref.WeakValueDictionary[int, Logits]" = weakref.WeakValueDictionary()
_older: "list[weakref.ref[Logits]]" = []  # from the step before
_optimizers: set[int] = set()  # When one of them steps again, a new step has begun.
_judged: "weakref.WeakSet[Memory]" = weakref.WeakSet()


def note_view(logits: Logits) -> None:
    _listen_to_optimizers()
    _recent[id(logits)] = logits


@functools.cache
def _listen_to_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@breaks_graph
def _before_step(optimizer: Any, *_: Any) -> None:
    """The logits of this step are left alone, since a loop's variables last until its next turn."""
    if not _optimizers or id(optimizer) in _optimizers:
        recent = _recent.valuerefs()
        _compute(*([x for each in refs if (x := each()) is not None] for refs in (_older, recent)))
        _older[:] = recent
        _recent.clear()
        _optimizers.clear()
    _optimizers.add(id(optimizer))


def _compute(older: list[Logits], recent: list[Logits]) -> None:
    """All the views of one memory move together, so that they still see each other's writes."""
    views: dict[Memory, list[Logits]] = {x._memory: [] for x in older if x._memory not in _judged}
    for logits in *older, *recent:
        views.get(logits._memory, []).append(logits)
    _judged.update(views)
    for memory, own in views.items():
        if not any(x._is_tracked for x in own) and (real := _without_heads(memory)) is not None:
            for logits in own:
                logits._become(type(logits)(real, logits._layout, is_detached=True))


def _without_heads(memory: Memory) -> Memory | None:
    """The same values in real memory. None if that would free none on the head's device."""
    watches = {watch_of(leaf.root.source) for leaf in leaves(memory.value.node)}
    copied = sum(x.values.nbytes for x in watches if x and x.is_copy and x.values is not None)
    if not copied:
        return None
    value = memory.value._replace(is_tracked=False, links={})
    real: Tensor | None = memory.real
    is_smaller = value.device != value.home.device or memory.size * value.dtype.itemsize <= copied
    if real is None and is_smaller and reading.can_run_strips(value):
        with contextlib.suppress(RuntimeError):  # Stale logits raise when the user reads them.
            real = reading.real(value)
    if real is None:
        return None
    root = private_root(real.detach().movedim(value.axis, -1))
    found = Memory(value._replace(node=Operand(root, run(value.count), None), home=root))
    found.real = real.detach()
    return found
