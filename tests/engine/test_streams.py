"""Every loss on a GPU: no host read, CUDA graphs, side streams and the same bits twice."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import tokenloss as tl
from reference import HERE, assert_identical, make

SHAPE = {"tokens": (3, 211), "width": 128, "classes": 9_001}
LOSSES = {
    "cross_entropy": lambda z, y, _: tl.cross_entropy(z, y),
    "smoothed": lambda z, y, _: tl.cross_entropy(z, y, label_smoothing=0.1, z_loss=0.1, shift=True),
    "logprobs": lambda z, y, _: tl.logprobs(z, y, temperature=0.05),
    "token_loss": lambda z, y, _: tl.token_loss(z, y, lambda stats: stats.logprob.exp())[0],
    "ppo": lambda z, y, _: tl.policy_loss(z, y, y % 3 - 1.0, entropy_coef=0.1).loss,
    "plain ppo": lambda z, y, _: tl.policy_loss(z, y, y % 3 - 1.0).loss,
    "gspo": lambda z, y, _: tl.policy_loss(z, y, y % 3 - 1.0, method="gspo").loss,
    "kl": lambda z, y, other: tl.kl_divergence(z, other, mask=y >= 0),
    "top_k": lambda z, y, other: tl.js_divergence(z, tl.top_k(other, 9), mask=y >= 0),
}


def inputs(source, seed=0):
    options = {"skip_masked": False} if source == "linear" else {}
    problem = make(HERE, source, torch.bfloat16, seed=seed, **SHAPE, **options)
    teacher = make(HERE, dtype=torch.bfloat16, seed=seed + 9, **SHAPE)
    target = problem.target.masked_fill(problem.uniform(seed=seed) < 0.3, -100)
    tensors = [target, *problem.tensors.values(), *teacher.tensors.values()]
    return SimpleNamespace(problem=problem, teacher=teacher, target=target, tensors=tensors)


def step(name, given):
    value = LOSSES[name](given.problem.lazy(), given.target, given.teacher.lazy())
    leaves = list(given.problem.tensors.values())
    return value.detach(), *torch.autograd.grad(3 * value.sum(), leaves)


@contextlib.contextmanager
def forbidding_reads():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", LOSSES)
def test_two_runs_give_the_same_bits(name):
    assert_identical(step(name, inputs("linear")), step(name, inputs("linear")))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_no_read_on_a_side_stream_and_a_graph_replays_on_new_inputs(source, name, schedule):
    assert_replays(source, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cross_entropy", "plain ppo"])
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_the_same_for_a_call_of_one_chunk(source, name):
    assert_replays(source, name)


def assert_replays(source, name):
    static, side = inputs(source), torch.cuda.Stream()
    expected = step(name, inputs(source))
    side.wait_stream(torch.cuda.current_stream())
    # Outside a graph, `token_loss` reads which tokens are live.
    reads = contextlib.nullcontext() if name == "token_loss" else forbidding_reads()
    with torch.cuda.stream(side), reads:
        found = step(name, static)
    side.synchronize()
    assert_identical(found, expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        found = step(name, static)
    for seed in (1, 2):
        fresh = inputs(source, seed)
        for old, new in zip(static.tensors, fresh.tensors, strict=True):
            old.detach().copy_(new.detach())
        graph.replay()
        assert_identical(found, step(name, fresh))


@pytest.mark.gpu
def test_a_graph_draws_anew_at_each_replay():
    problem = inputs("linear").problem
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with forbidding_reads():
            tl.sample(problem.lazy())
        with torch.cuda.graph(graph):
            drawn, _ = tl.sample(problem.lazy())
    graph.replay()
    first = drawn.clone()
    graph.replay()
    assert not drawn.equal(first)


@pytest.mark.gpu
def test_the_matmul_may_be_the_first_launch_of_a_new_thread():
    problem = inputs("linear").problem

    def measure():
        with torch.no_grad():
            return tl.token_stats(problem.lazy()).logsumexp

    expected = measure()
    measure()  # It leaves its memory in PyTorch's cache, so the thread allocates none from CUDA.
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(measure).result(), expected)
