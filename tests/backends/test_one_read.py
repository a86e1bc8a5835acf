"""The kernel in which several programs share a long row, and read it once."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import reference
import tokenloss
from reference import HERE, assert_identical, check, given, make, run
from tokenloss.backends.protocol import Block, Stats, TokenInputs

pytest.importorskip("triton", minversion="3.6")
from tokenloss.backends.triton import one_read, softmax

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="only for NVIDIA's cards")

TRITON = SimpleNamespace(device=HERE.device, backend="triton")
BF16, PART = torch.bfloat16, one_read.PART
CLASSES = 2 * PART + 48
LOSSES = tokenloss.cross_entropy, reference.cross_entropy


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(one_read, "_FAST_MEMORY", math.inf)  # so that an H200 serves short rows too
    monkeypatch.setattr(one_read, "served_parts", one_read.served_parts.__wrapped__)
    with mock.patch.object(softmax, "read_once", wraps=softmax.read_once) as spy:
        yield spy


@pytest.fixture
def served(launches):
    yield
    assert launches.called


def long_rows(dtype=BF16, kind="peaked", **options):
    return make(TRITON, "dense", dtype, kind, **{"tokens": (4,), "classes": CLASSES} | options)


def in_one_kernel(logits, target, out):
    """Each row's logprob. The gradient of their sum goes to `out`."""
    rows, classes = logits.shape
    logprob, row_offset, log_total, ones = (logits.new_ones(rows).float() for _ in range(4))
    stats = Stats(logprob, row_offset=row_offset, log_total=log_total)
    block, out = (Block("logits", values, classes, classes) for values in (logits, out))
    softmax.softmax(block, TokenInputs(target=target), stats, True, Stats(ones), out)
    return logprob


@pytest.mark.parametrize("kind", reference.KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_loss_and_gradient(served, dtype, kind):
    problem = long_rows(dtype, kind)
    check(*LOSSES, problem, problem.ignoring())


@pytest.mark.parametrize("vocab_size", [CLASSES - 5, PART - 1])
def test_every_option(served, vocab_size):
    problem = long_rows(tokens=(2, 3), scale=0.7, softcap=12.0, vocab_size=vocab_size)
    logits = problem.tensors["logits"].detach().clone()
    logits[..., vocab_size:] = math.nan
    problem, target = problem.replace(logits=logits[:, :-1]), problem.target[:, :-1]
    temperature, weight = (problem.uniform(low, 2, shape=(2, 2)) for low in (0.3, -1))
    check(*LOSSES, problem, target, temperature=temperature, token_weight=weight)


def test_targets_at_the_ends_of_parts(served):
    problem = long_rows(torch.float32)
    check(*LOSSES, problem, problem.target.new_tensor([0, PART - 1, PART, CLASSES - 1]))


@pytest.mark.parametrize("rival", [PART + 1, 7], ids=["same part", "another part"])
def test_a_confident_token_among_forbidden_classes(served, rival):
    logits = torch.full((1, CLASSES), -math.inf)
    logits[0, PART], logits[0, rival] = -80, -100
    problem = given(TRITON, logits, [PART])
    found, expected = run(LOSSES[0], problem, problem.target, upstream=1), torch.zeros(1, CLASSES)
    expected[0, PART], expected[0, rival] = -math.exp(-20), math.exp(-20)
    assert found["value"].item() == pytest.approx(math.exp(-20), rel=1e-5, abs=0)
    torch.testing.assert_close(found["d_logits"].cpu(), expected, rtol=1e-5, atol=0)


def test_a_masked_row_leaves_no_trace(served):
    problem = long_rows()
    target, logits = problem.ignoring(), problem.tensors["logits"].detach().clone()
    logits[target < 0] = math.nan
    assert_identical(
        *(run(LOSSES[0], x, target) for x in (problem.replace(logits=logits), problem))
    )


def test_broken_rows_are_nan_and_spare_the_others(served):
    logits = torch.zeros(8, CLASSES, device=HERE.device)
    logits[0, 5], logits[1], logits[2], logits[3, -1] = math.nan, math.nan, -math.inf, math.inf
    target = torch.tensor([PART, 0, 0, 0, -1, CLASSES, 2**40, 0], device=HERE.device)
    logprobs = in_one_kernel(logits, target, out := torch.empty_like(logits))
    assert logprobs[:-1].isnan().all()
    assert out[:-1].isnan().all()
    assert logprobs[-1].item() == pytest.approx(-math.log(CLASSES))
    assert out[-1].isfinite().all()


def test_the_gradient_may_replace_the_logits(served):
    problem = long_rows(tokens=(4 if reference.interpreted(TRITON) else 4096,))
    logits = problem.tensors["logits"].detach()
    expected = in_one_kernel(logits, problem.target, out := torch.empty_like(logits))
    assert_identical((in_one_kernel(logits, problem.target, logits), logits), (expected, out))


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (2 * PART, {}),
        (CLASSES + 1, {}),
        (32 * PART + 16, {}),
        (CLASSES, {"label_smoothing": 0.1}),
        (CLASSES, {"return_stats": ["entropy"]}),
        (CLASSES, {"return_stats": ["logsumexp"]}),
    ],
    ids=str,
)
def test_other_calls_keep_the_row_kernel(launches, classes, options):
    problem = long_rows(tokens=(1,), classes=classes)
    tokenloss.cross_entropy(problem.lazy(), problem.target, **options)
    assert not launches.called


@pytest.mark.parametrize(
    ("bandwidth", "cores", "fewest", "most"),
    [(3352, 132, 3, 32), (4814, 132, 5, 32), (3352, 16, 3, 16)],
    ids=["H100", "H200", "a slice of an H100"],
)
def test_the_card_decides_which_rows_are_read_once(bandwidth, cores, fewest, most):
    card = SimpleNamespace(multi_processor_count=cores)
    with (
        mock.patch("triton.testing.get_dram_gbps", return_value=bandwidth),
        mock.patch("torch.cuda.get_device_properties", return_value=card),
    ):
        parts = one_read.served_parts.__wrapped__(torch.device("cuda", 0))
    assert parts == range(fewest, most + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("classes", "dtype", "options"),
    [
        (32_000, BF16, {}),
        (128_256, BF16, {}),
        (50_304, torch.float32, {"vocab_size": 50_257}),
        (262_144, BF16, {"softcap": 30.0}),
    ],
    ids=str,
)
def test_real_widths(served, classes, dtype, options):
    """More programs than the card holds at once."""
    problem = long_rows(dtype, tokens=(3, 101), classes=classes, **options)
    target = problem.ignoring()
    assert_identical(check(*LOSSES, problem, target), run(LOSSES[0], problem, target))


@pytest.mark.gpu
def test_programs_that_give_up_waiting_change_no_bit(served, monkeypatch):
    """In the interpreter, every part of a row but the last gives up in all the tests above."""
    problem = long_rows(tokens=(512,), classes=128_256)
    logits = problem.tensors["logits"].detach()
    expected = in_one_kernel(logits, problem.target, out := torch.empty_like(logits))
    monkeypatch.setattr(one_read, "PATIENCE", 1)
    assert_identical((in_one_kernel(logits, problem.target, logits), logits), (expected, out))


@pytest.mark.gpu
def test_more_entries_than_an_int32_counts(served):
    logits = torch.zeros(16_386, 131_072, dtype=BF16, device="cuda")
    logits[-1] = logits[0].normal_(0, 4)
    logprobs = in_one_kernel(logits, logits.new_full((len(logits),), 99_999, dtype=int), logits)
    assert_identical((logprobs[-1], logits[-1]), (logprobs[0], logits[0]))
    del logits
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_graphs_on_several_streams(served):
    problem = long_rows(tokens=(512,), classes=128_256)
    logits, target = problem.tensors["logits"].detach(), problem.target
    in_one_kernel(logits, target, expected := torch.empty_like(logits))
    graphs = {torch.cuda.CUDAGraph(): torch.empty_like(logits) for _ in range(4)}
    for graph, out in graphs.items():
        with torch.cuda.graph(graph):
            in_one_kernel(logits, target, out)
    for _ in range(2):  # The second replay must not find the first one's posts.
        in_one_kernel(logits.mul_(0.5), target, expected)
        torch.cuda.synchronize()
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        assert all(out.equal(expected) for out in graphs.values())
