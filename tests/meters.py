"""What a call costs: its multiplications, its peak of memory and its launches. Nothing is timed."""

import contextlib
import copy
import re
import weakref
from operator import getitem
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from reference import run

READ = "read"
_READS = {"nonzero", "_local_scalar_dense"}


class Meter(TorchDispatchMode):
    """Counts the multiplications in matmuls, and the peak bytes of tensors made meanwhile."""

    def __init__(self):
        super().__init__()
        self.products, self.peak, self.live = 0, 0, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
            left, right = [argument for argument in args if torch.is_tensor(argument)][-2:]
            self.products += left.numel() * right.shape[-1]
        old = storages([*args, *(kwargs or {}).values()])
        for key, storage in storages(result if isinstance(result, tuple) else [result]).items():
            if key not in old and key not in self.live:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def storages(values):
    found = [value.untyped_storage() for value in values if torch.is_tensor(value)]
    found = [storage for storage in found if storage.device.type != "meta"]
    return {id(storage): storage for storage in found}


def matmuls(loss, problem, **options):
    """In units of one matmul of all the tokens with the whole head."""
    with Meter() as meter:
        run(loss, problem, problem.target, **options)
    return meter.products / (problem.target.numel() * problem.tensors["weight"].numel())


def extra_bytes(loss, problem, **options):
    """The peak of forward and backward, beyond the inputs, the results and the gradients."""
    arguments, options = (loss, problem, problem.target), {"upstream": 1.0, **options}
    if problem.target.is_cuda:
        run(*arguments, **options)  # cuBLAS allocates its workspaces once
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        found = run(*arguments, **options)
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    else:
        with Meter() as meter:
            found = run(*arguments, **options)
        peak = meter.peak
    return peak - sum(result.nbytes for result in found.values())


def least_budget(loss, problem, **options):
    problem.options["memory_budget"] = 1
    with pytest.raises(ValueError, match="memory_budget") as refusal:
        run(loss, problem, problem.target, **options)
    return int(re.search(r"at least ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self.depth = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        is_free = operator.is_view or "empty" in name or name in ("scalar_tensor", "_unsafe_view")
        is_count_copy = name == "_to_copy" and result.is_cpu and not args[0].is_cpu
        if not (self.depth or is_free or is_count_copy):
            self.events.append(READ if name in _READS else name)
        return result

    def as_one(self, name, function):
        def noted(*args, **kwargs):
            if not self.depth:
                self.events.append(name)
            self.depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self.depth -= 1

        return noted


@contextlib.contextmanager
def launches():
    """Lists each Triton kernel, library matmul ("mm"), PyTorch operator and `READ`, in order.

    The calls run as on a card, where no check reads a value.
    """
    from triton.runtime import KernelInterface

    from tokenloss.backends import matmul
    from tokenloss.backends.triton import TritonBackend, launch, popular, project

    recorder, within = _Recorder(), TritonBackend.within

    def noting(kind, name_of):
        usual = kind.__getitem__
        noted = lambda kernel, grid: recorder.as_one(name_of(kernel), usual(kernel, grid))  # noqa: E731
        return mock.patch.object(kind, "__getitem__", noted)

    def with_noted_matmul(backend, *room):
        bounded = copy.copy(within(backend, *room))
        bounded.multiply = recorder.as_one("mm", bounded.multiply)
        return bounded

    with (
        noting(KernelInterface, lambda kernel: kernel.fn.__name__),
        noting(launch._Launcher, lambda launcher: launcher._kernel.fn.__name__),
        mock.patch.object(project, "launches_for", return_value=getitem),
        mock.patch.object(TritonBackend, "within", with_noted_matmul),
        mock.patch.object(popular, "multiply", recorder.as_one("mm", matmul.multiply)),
        mock.patch("tokenloss.tokens.can_read", lambda tensor: False),  # noqa: PT008
        mock.patch("tokenloss.losses.ids.can_read", lambda tensor: False),  # noqa: PT008
        recorder,
    ):
        yield recorder.events
