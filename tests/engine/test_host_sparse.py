"""The launches of the sparse paths: `support` and `grad_samples`. Nothing is timed."""

import pytest
import torch

import tokenloss as tl
from engine.test_host import BF16, FORWARD, READ, TRITON, Kernel, Recorder, look_up_every_launch
from reference import HERE, make
from schedules import general_path

backend = pytest.importorskip("tokenloss.backends.triton")

KERNELS = {
    "select": ["_select"],
    "project": ["_pick", "_guard", "_combine"],
    "matmul": ["_matmul"],
    "softmax": ["_softmax"],
    "sparsify": ["_sparsify"],
    "support": ["_support"],
    "dots": ["_dots"],
    "entries": ["_list_ids", "_list_samples"],
    "transpose": ["_transpose"],
    "popular": ["_choose", "_split", "_take"],
    "gather": ["_gather"],
    "short": ["_stage"],
    "objectives": ["_cross_entropy"],
}
GATHERS = ["sort", "_transpose", "_gather", "_gather"]
WITH_DENSE_PART = [
    *("sort", "_transpose", "_choose", "_split"),
    *("_take", "mm", "_gather"),
    *("_take", "mm", "_gather"),
]


@pytest.fixture
def launches(monkeypatch):
    """Runs a loss's forward and backward as on a card, where no check reads a value."""
    recorder = Recorder()
    look_up_every_launch(monkeypatch, backend)
    for module, names in ((getattr(backend, x), y) for x, y in KERNELS.items()):
        for name in names:
            monkeypatch.setattr(module, name, Kernel(name, getattr(module, name), recorder))
    multiply = recorder.as_one("mm", backend.popular.multiply)
    monkeypatch.setattr(backend.popular, "multiply", multiply)
    for module in "tokens", "losses.ids":
        monkeypatch.setattr(f"tokenloss.{module}.can_read", lambda tensor: False)

    def record(loss, problem, target, **options):
        upstream = torch.ones(target.shape if loss is tl.logprobs else (), device=HERE.device)
        with recorder:
            value = loss(problem.lazy(), target, **options)
            torch.autograd.grad(value, list(problem.tensors.values()), upstream)
        return recorder.events

    return record


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
def test_the_launches_of_logprobs_over_a_support(launches, monkeypatch, is_large):
    """Nothing is read, and a mask adds nothing."""
    if is_large:
        monkeypatch.setattr(backend.popular, "LEAST_TOKENS", 4)
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    support = problem.uniform(0, 301, shape=(4, 5)).long()
    assert launches(tl.logprobs, problem, problem.ignoring(), support=support) == [
        *("ne", "_support", "_dots", "add", "_softmax", "clone", "clone"),
        *("_softmax", "_list_ids"),
        *(WITH_DENSE_PART if is_large else GATHERS),
    ]


def test_the_launches_of_a_short_call_with_a_sampled_gradient(launches):
    if backend.TritonBackend(torch.device(HERE.device)).tiling is None:
        pytest.skip("short calls need the fused matmul")
    problem = make(TRITON, dtype=BF16, tokens=(4,), grad_samples=8)
    assert launches(tl.cross_entropy, problem, problem.ignoring()) == [
        *("rand", *FORWARD, "_cross_entropy", "_sparsify"),
        *("mul", "_list_samples", *GATHERS),
    ]


@general_path()
def test_the_launches_of_a_sampled_gradient(launches):
    """The one read is the count of live tokens, as for the exact gradient."""
    if backend.TritonBackend(torch.device(HERE.device)).tiling is None:
        pytest.skip("the counts are those of the fused matmul")
    problem = make(TRITON, dtype=BF16, tokens=(4,), grad_samples=8)
    found = launches(tl.cross_entropy, problem, problem.target)
    assert found[found.index("_list_samples") + 1 :] == GATHERS
    assert found.count(READ) == 1
    assert len(found) - found.count(READ) <= 23
