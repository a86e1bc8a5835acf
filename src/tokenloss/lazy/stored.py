"""Computes logits that the caller has stored, if that frees memory.

Lazy logits hold all the hidden states of their call. If they outlast a change of the weight, they
hold the old weight too. A list of a few tokens' logits from every batch would hold as many copies.
"""

import contextlib
import functools
import weakref
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from tokenloss.checks import is_in_backward
from tokenloss.lazy import reading
from tokenloss.lazy.logits import Logits
from tokenloss.lazy.memory import Memory
from tokenloss.lazy.nodes import Operand, leaves
from tokenloss.lazy.positions import run
from tokenloss.lazy.root import Root, private_root
from tokenloss.torch_compat import breaks_graph, checkpoint_depth, is_inside_autograd_function


class _Turns:
    """Looks at lazy logits once, two turns of a loop after the oldest call that they depend on.

    Newer logits are left alone, since a loop's variables last until its next turn.
    """

    def __init__(self) -> None:
        self.waiting: weakref.WeakValueDictionary[int, Logits] = weakref.WeakValueDictionary()
        self._seen: weakref.WeakSet[Root] = weakref.WeakSet()  # in an earlier turn

    def advance(self) -> None:
        views: dict[Memory, list[Logits]] = {}
        for reference in self.waiting.valuerefs():
            if (logits := reference()) is not None:
                views.setdefault(logits._memory, []).append(logits)
        if not views:
            return
        roots = {memory: set(own[0]._roots) for memory, own in views.items()}
        due = [x for x in views if any(root in self._seen for root in roots[x])]
        for memory, own in views.items():
            self._seen.update(roots[memory])
            # Results made under `no_grad` must outlast later steps, as detached logits do.
            if not all(x._own("requires_grad") for x in own):
                for root in roots[memory]:
                    root.hold_on()
        if self is _calls and _may_be_checkpointed():
            return
        for memory in due:
            for logits in views[memory]:
                self.waiting.pop(id(logits), None)
                _calls.waiting.pop(id(logits), None)  # A later call would find nothing new.
            _free_heads(memory, views[memory])


_steps, _calls = _Turns(), _Turns()  # of optimisers, and of heads
note_call = _calls.advance  # Run it before making a root, which drops old copies of the weight.
_optimizers: set[int] = set()  # When one of them steps again, a new step has begun.


def note_view(logits: Logits) -> None:
    _listen_to_optimizers()
    _steps.waiting[id(logits)] = _calls.waiting[id(logits)] = logits


@functools.cache
def _listen_to_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@breaks_graph
def _before_step(optimizer: Any, *_: Any) -> None:
    if not _optimizers or id(optimizer) in _optimizers:
        _steps.advance()
        _optimizers.clear()
    _optimizers.add(id(optimizer))


def _may_be_checkpointed() -> bool:
    """Both runs of a checkpoint must find the same memories real, so the next turn must wait."""
    return is_in_backward() or checkpoint_depth() > 0 or is_inside_autograd_function()


def _free_heads(memory: Memory, views: list[Logits]) -> None:
    """Makes the memory real, if that is better than holding the operands of its heads."""
    value = memory.value
    roots = {x.root for x in leaves(value.node) if x.root.source.weight is not None}
    if value.is_tracked or not roots or not reading.can_run_strips(value):
        return
    if memory.real is None and _is_worth_computing(memory, roots):
        with contextlib.suppress(RuntimeError):  # Stale logits raise when the user reads them.
            views[0]._real_memory(None)
    if memory.real is not None and memory.real.shape == value.shape:  # `.data` can change it.
        root = private_root(memory.real.detach().movedim(value.axis, -1))
        memory.value = value._replace(node=Operand(root, run(value.count), None), home=root)
        for logits in views:
            logits._known_rows = None


def _is_worth_computing(memory: Memory, roots: set[Root]) -> bool:
    value, weights = memory.value, sum(x.own_weight_bytes() for x in roots)
    if memory.is_replayed and not weights:  # Its checkpoint may not have run again yet.
        return False
    if value.device != value.home.device and (weights or value.device.type == "cpu"):
        return True  # The caller moved them to free the head's device.
    held = weights + sum(x.source.inputs.nbytes for x in roots)
    return memory.size * value.dtype.itemsize <= held
