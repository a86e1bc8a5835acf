"""Every public loss under `torch.compile(fullgraph=True)`, and the operators behind them.

The operators hide the backend from the compiler. So tests of tracing alone use the default one.
"""

from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import tokenloss as tl
from reference import HERE, interpreted, make
from schedules import forcing
from tokenloss._measure import peak_bytes

EVERYTHING = {"z_loss": 0.01, "label_smoothing": 0.1, "temperature": 0.7, "shift": True}


def noise(target):
    return (target % 5 - 2) / 4


def policy(method, **options):
    def loss(logits, target, _):
        old = noise(target) - 5
        return tl.policy_loss(
            logits,
            target,
            noise(target),
            old_logprobs=old,
            ref_logprobs=old,
            method=method,
            **options,
        ).loss

    return loss


def statistics(logits, target, _):
    stats = tl.token_stats(logits, target, stats=["entropy", "argmax"], ids=target[..., None] % 3)
    return stats.logprob + stats.entropy * stats.id_logprobs[..., 0] + stats.argmax


LOSSES = {
    "cross_entropy": lambda z, y, _: tl.cross_entropy(z, y),
    "every option": lambda z, y, _: tl.cross_entropy(
        z, y, token_weight=noise(y), return_stats=["entropy"], **EVERYTHING
    )[0],
    "weighted": lambda z, y, _: tl.cross_entropy(z, y, weight=torch.ones(301, device=y.device)),
    "normalized": lambda z, y, _: tl.cross_entropy(z, y, normalizer=(y > 9).sum()),
    "logprobs": lambda z, y, _: tl.logprobs(z, y),
    "token_stats": statistics,
    "token_loss": lambda z, y, _: tl.token_loss(z, y, lambda s, x: s.logprob.exp() * x, noise(y))[
        0
    ],
    "ppo": policy("ppo", kl_coef=0.1, entropy_coef=0.01, aggregate="sequence"),
    "gspo": policy("gspo"),
    "soft": lambda z, y, other: tl.soft_cross_entropy(z, other.materialize().detach().softmax(-1)),
    "kl": lambda z, y, other: tl.kl_divergence(z, other, mask=y >= 0),
    "jsd": lambda z, y, other: tl.js_divergence(z, other, beta=0.3, reduction="none"),
    "top_k": lambda z, y, other: tl.total_variation(z, tl.top_k(other, 5)),
}


def step(loss, backend="auto", **options):
    def function(hidden, weight, target, teacher):
        if weight is None:
            logits = tl.dense(hidden, backend=backend)
        else:
            logits = tl.linear(hidden, weight, softcap=20.0, backend=backend, **options)
        return loss(logits, target, tl.linear(*teacher, backend=backend))

    return function


def arguments(place, source="linear", tokens=None, **options):
    tokens = tokens or ((1, 4) if interpreted(place) else (3, 7))
    problem = make(place, source, tokens=tokens, **options)
    options.pop("frozen", None)
    teacher = make(place, tokens=tokens, width=16, seed=1, **options).tensors
    tensors = problem.tensors
    first = tensors["logits" if source == "dense" else "hidden"]
    return first, tensors.get("weight"), problem.ignoring(), tuple(teacher.values())


def results(function, args):
    value = function(*args)
    leaves = [x for x in args[:2] if x is not None and x.requires_grad]
    upstream = torch.linspace(3, -1, value.numel()).view(value.shape).to(value)
    first = torch.autograd.grad(value, leaves, upstream)
    return value, *first


def assert_same(compiled, eager):
    """But for the order of sums: eager code drops masked rows, and a compiler fuses arithmetic."""
    for ours, theirs in zip(compiled, eager, strict=True):
        assert (ours - theirs).norm() <= 32 * torch.finfo(torch.float32).eps * theirs.norm()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


# The other losses ask the engine for nothing that these do not.
ON_EXISTING_LOGITS = (
    "cross_entropy",
    "every option",
    "logprobs",
    "token_stats",
    "ppo",
    "soft",
    "jsd",
    "top_k",
)


@pytest.mark.parametrize(
    ("source", "name"),
    [*(("linear", x) for x in LOSSES), *(("dense", x) for x in ON_EXISTING_LOGITS)],
)
def test_equal_to_eager_and_a_new_token_count_recompiles_once(name, source):
    counter = CompileCounterWithBackend("inductor" if HERE.device == "cuda" else "aot_eager")
    function = step(LOSSES[name])
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for length in (7, 9, 12):
        args = arguments(HERE, source, (3, length))
        assert_same(results(compiled, args), results(function, args))
    assert counter.frame_count == 2


@pytest.mark.parametrize("name", ["cross_entropy", "logprobs", "jsd"])
@pytest.mark.parametrize("frozen", [(), ("weight",)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("schedules", [("keep", "stream"), ("recompute",)], ids=" and ".join)
def test_sixteen_bits_under_every_schedule(place, schedules, name, frozen, dtype):
    """Schedules that keep as much share one graph."""
    if name == "jsd" and (frozen or dtype == torch.float16):
        pytest.skip("adds no new path")
    if place == ("cpu", "triton") and (frozen or dtype == torch.float16):
        pytest.skip("slow in the interpreter")
    function = step(LOSSES[name], place.backend)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    args = arguments(place, dtype=dtype, frozen=frozen)
    for schedule in schedules:
        with forcing(schedule):
            for ours, eager in zip(results(compiled, args), results(function, args), strict=True):
                assert (ours - eager).norm() <= 2 * torch.finfo(dtype).eps * eager.norm()


@pytest.mark.parametrize("name", ["every option", "logprobs"])
def test_inductor(name):
    function = step(LOSSES[name], memory_budget="1MiB" if name != "logprobs" else None)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    args = arguments(HERE)
    assert_same(results(compiled, args), results(function, args))
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), function(*args))


def test_one_graph_serves_token_counts_that_are_kept_and_recomputed(place, monkeypatch):
    monkeypatch.setattr(tl.engine.plan, "_plans", {})
    for device in ("CPU", "GPU"):
        small = getattr(tl.engine.memory, device)._replace(kept_bytes=30 * 256 * 4)
        monkeypatch.setattr(tl.engine.memory, device, small)
    counter = CompileCounterWithBackend("aot_eager")
    function = step(LOSSES["logprobs"], place.backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for length in (5, 7, 13, 6) if interpreted(place) else (5, 7, 13, 6, 90):
        args = arguments(place, tokens=(3, length))
        assert_same(results(compiled, args), results(function, args))
    assert counter.frame_count == 2


def test_fp16_gradients_stay_within_the_budget():
    place, budget = SimpleNamespace(device="cpu", backend="torch"), 2**20
    args = arguments(place, dtype=torch.float16, tokens=(16,), classes=4096)
    hidden, weight = (x.detach().repeat(1, 8).requires_grad_() for x in args[:2])
    args = hidden, weight, *args[2:]
    function = step(LOSSES["cross_entropy"], place.backend, memory_budget=budget)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    results(compiled, args)
    peak = peak_bytes(lambda: results(compiled, args), torch.device("cpu"))
    assert peak <= budget + hidden.nbytes + weight.nbytes


def test_two_compiled_draws_differ(place):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(logits):
        logits = tl.dense(logits, backend=place.backend)
        return tl.sample(logits), tl.sample(logits)

    logits = torch.zeros(
        4 if interpreted(place) else 16, 500, device=place.device, requires_grad=True
    )
    (first, logprobs), (second, _) = twice(logits)
    assert not torch.equal(first, second)
    torch.testing.assert_close(logprobs, tl.logprobs(logits, first))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tokenloss":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["cross_entropy", "logprobs", "top_k", "sample"])
def test_opcheck(place, name, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    loss = LOSSES.get(name, lambda logits, *_: tl.sample(logits)[1])
    with Recorder() as recorder:
        tokens = (1, 2) if interpreted(place) else (2, 3)
        results(step(loss, place.backend), arguments(place, tokens=tokens, dtype=torch.bfloat16))
    monkeypatch.undo()
    assert recorder.calls
    for operator, args in recorder.calls:
        torch.library.opcheck(operator, args)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_logits_survive_a_graph_break(source):
    def interrupted(logits, target, _):
        logits = logits[:, 1:]
        torch._dynamo.graph_break()
        return tl.cross_entropy(logits, target[:, 1:])

    function, args = step(interrupted), arguments(HERE, source, (2, 3))
    assert_same(
        results(torch.compile(function, backend="aot_eager"), args), results(function, args)
    )


def test_an_objective_may_break_the_graph():
    def objective(stats):
        torch._dynamo.graph_break()
        return stats.logprob.exp()

    function = step(lambda z, y, _: tl.token_loss(z, y, objective)[0])
    args = arguments(HERE, tokens=(2, 3))
    assert_same(
        results(torch.compile(function, backend="aot_eager"), args), results(function, args)
    )


@pytest.mark.parametrize("option", ["temperature", "normalizer", "kl_coef", "entropy_coef", "clip"])
def test_a_changing_number_recompiles_once(option):
    def function(hidden, weight, target, number):
        logits = tl.linear(hidden, weight)
        options = {option: (0.2, number) if option == "clip" else number}
        old = noise(target) - 5
        return tl.policy_loss(
            logits, target, old, old_logprobs=old, ref_logprobs=old, **options
        ).loss

    counter, args = CompileCounterWithBackend("aot_eager"), arguments(HERE, tokens=(1, 2))[:3]
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for number in (0.5, 0.7, 1.3, 2.5, 3.1):
        assert_same(results(compiled, (*args, number)), results(function, (*args, number)))
    assert counter.frame_count == 2


def test_a_seeded_draw_breaks_the_graph_and_repeats(place):
    def draw(hidden, weight, generator):
        return tl.sample(tl.linear(hidden, weight, backend=place.backend), generator=generator)

    compiled, head = torch.compile(draw, backend="aot_eager"), arguments(place, tokens=(1, 2))[:2]
    draws = (each(*head, torch.Generator(place.device).manual_seed(0)) for each in (compiled, draw))
    torch.testing.assert_close(*draws)
