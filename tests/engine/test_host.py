"""The host's work: launches, reads from the device and planning are counted. Nothing is timed."""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import interpreter
import reference
import tokenloss as tl
from meters import READ, launches
from reference import HERE, check, make, run
from schedules import always_skipping, forcing
from tokenloss.backends import choose_backend
from tokenloss.backends.matmul import is_native
from tokenloss.engine import chunking, fingerprint, plan
from tokenloss.engine.spec import Reduction, WeightedSum
from tokenloss.engine.table import Count
from tokenloss.tokens import Tokens

BF16 = torch.bfloat16
TRITON = SimpleNamespace(device=HERE.device, backend="triton")


@pytest.fixture
def fused():
    backend = pytest.importorskip("tokenloss.backends.triton")
    if backend.TritonBackend(torch.device(HERE.device)).tiling is None:
        pytest.skip("the counts are those of the fused matmul")
    is_native(BF16, torch.empty(0, device=HERE.device).device)  # Its first call tries a matmul.
    return backend


@pytest.fixture
def events(fused):
    """Lists what a loss's forward and backward launch, given operands that need no checking."""

    def record(loss, problem, *arguments, **options):
        leaves = list(problem.tensors.values())
        ones = [torch.ones(shape, device=HERE.device) for shape in ((), problem.target.shape)]
        logits = problem.lazy()
        with unverified(), launches() as found:
            value = loss(logits, *arguments, **options)
            if problem.options.get("accumulate"):
                value.backward(ones[0])
            elif torch.is_grad_enabled():
                torch.autograd.grad(value, leaves, ones[value.dim()])
        return found

    return record


@contextlib.contextmanager
def unverified():
    """The comparison of a weight with its fingerprint belongs to lazy logits."""
    with (
        mock.patch("tokenloss.engine.sides.verified", lambda source, _, room: source),
        mock.patch("tokenloss.engine.listed.verified", lambda source, _: source),
    ):
        yield


FORWARD = "_select", "_stage", "_matmul", "_guard", "_matmul", "_combine"
BACKWARD = "_fix_target_grad", "mm", "mm", "_scale"


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("options", [{}, {"z_loss": 0.1}, {"normalizer": 5}], ids=str)
def test_the_launches_of_cross_entropy(events, options, accumulate):
    """Nothing is read, and nothing adds to `.grad` after the matmul."""
    problem = make(TRITON, dtype=BF16, tokens=(4,), accumulate=accumulate)
    problem.tensors["weight"].grad = torch.zeros_like(problem.tensors["weight"])
    found = events(tl.cross_entropy, problem, problem.ignoring(), **options)
    assert found == [*FORWARD, "_weighted_sum", *BACKWARD]


def test_the_launches_of_a_policy_loss(events):
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    advantages, old = problem.uniform(), problem.uniform(-3, -1)

    def loss(logits):
        return tl.policy_loss(logits, problem.target, advantages, old_logprobs=old).loss

    assert events(loss, problem) == [*FORWARD, "_policy_loss", "clone", "clone", *BACKWARD]


def test_the_launches_of_logprobs(events):
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    found = events(tl.logprobs, problem, problem.ignoring())
    assert found == [*FORWARD, "clone", "logical_and", *BACKWARD]


@always_skipping()
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_call_that_keeps_its_logits_reads_the_live_count_in_backward(events, accumulate):
    problem = make(TRITON, dtype=BF16, tokens=(4,), accumulate=accumulate)
    problem.tensors["weight"].grad = torch.zeros_like(problem.tensors["weight"])
    found = [x for x in events(tl.cross_entropy, problem, problem.ignoring()) if x != "new_zeros"]
    assert found == ["fill_", *FORWARD, "_weighted_sum", READ, *BACKWARD]


@pytest.mark.parametrize("masked", [False, True], ids=["all live", "masked"])
@pytest.mark.parametrize("normalizer", [None, 5, "tensor"])
def test_a_streamed_loss_queues_its_first_matmul_before_its_one_read(events, masked, normalizer):
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    target = problem.ignoring() if masked else problem.target
    normalizer = torch.tensor(5.0, device=HERE.device) if normalizer == "tensor" else normalizer
    with forcing("stream"):
        found = events(tl.cross_entropy, problem, target, normalizer=normalizer)
    hidden_gradient = ["new_zeros"] * masked
    assert found == [
        *("fill_", *FORWARD, READ, *hidden_gradient),
        *(*BACKWARD, "_weighted_sum", "_scale", "_scale"),
    ]


def test_the_launches_for_existing_logits(events):
    problem = make(TRITON, "dense", BF16, tokens=(4,))
    found = events(tl.cross_entropy, problem, problem.ignoring())
    assert found == ["_select", "_softmax", "_weighted_sum", "_scale"]
    with torch.no_grad():
        assert events(tl.cross_entropy, problem, problem.ignoring()) == found[:-1]


def test_a_chunk_scales_its_hidden_states_once_for_all_its_blocks(fused, monkeypatch):
    problem = make(TRITON, dtype=BF16, tokens=(4,), classes=600)
    backend = choose_backend("triton", problem.target.device, (BF16,))
    monkeypatch.setattr(backend, "fix_target_grad", spy := mock.Mock(wraps=backend.fix_target_grad))
    with forcing("recompute"):
        run(tl.logprobs, problem, problem.target)
    assert [call.args[-1] is not None for call in spy.mock_calls] == [True, False, False]


# Each loss, and whether a live token's gradient may be 0, which takes another read to find out.
LOSSES = {
    "z_loss": (lambda z, y: tl.cross_entropy(z, y, z_loss=0.1), False),
    "logprobs": (lambda z, y: tl.logprobs(z, y).sum(), True),
    "policy": (lambda z, y: tl.policy_loss(z, y, y % 2 - 0.5).loss, True),
}


@always_skipping()
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("skip_masked", [True, False])
def test_a_mask_costs_one_read_at_most_and_no_further_matmul(events, name, skip_masked):
    problem = make(TRITON, dtype=BF16, tokens=(4,), skip_masked=skip_masked)
    loss, may_vanish = LOSSES[name]
    found = events(loss, problem, problem.ignoring())
    assert found.count(READ) == skip_masked * (1 + may_vanish)
    assert (found.count("_stage"), found.count("mm")) == (1, 2)


GATHERS = ["sort", "_transpose", "_gather", "_gather"]
WITH_DENSE_PART = [
    *("sort", "_transpose", "_choose", "_split"),
    *("_take", "mm", "_gather"),
    *("_take", "mm", "_gather"),
]


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
def test_the_launches_of_logprobs_over_a_support(fused, events, monkeypatch, is_large):
    """Nothing is read, and a mask adds nothing."""
    if is_large:
        monkeypatch.setattr(fused.popular, "LEAST_TOKENS", 4)
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    support = problem.uniform(0, 301, shape=(4, 5)).long()
    assert events(tl.logprobs, problem, problem.ignoring(), support=support) == [
        *("ne", "_support", "_dots", "add", "_select", "_softmax", "clone"),
        *("logical_and", "_softmax", "_list_ids"),
        *(WITH_DENSE_PART if is_large else GATHERS),
    ]


@pytest.mark.parametrize("skips", [False, True])
def test_the_launches_of_a_sampled_gradient(events, skips):
    """The one read is the count of live tokens, as for the exact gradient."""
    problem = make(TRITON, dtype=BF16, tokens=(4,), grad_samples=8)
    with always_skipping() if skips else contextlib.nullcontext():
        found = events(tl.cross_entropy, problem, problem.target)
    assert [x for x in found if x not in ("fill_", "new_zeros", "index_copy_")] == [
        *("rand", *FORWARD, *[READ] * skips, "_weighted_sum", "_sparsify"),
        *("mul", "_scale", "_list_samples", *GATHERS),
    ]
    assert len(found) - found.count(READ) <= 23


def python_calls(step):
    """The calls in each part of the library, and the most frames on the way to the matmul."""
    source, calls, depths = str(Path(tl.__file__).parent), [], []

    def profile(frame, event, _):
        if event != "call":
            return
        stack = [frame]
        while stack[-1].f_back is not None:
            stack.append(stack[-1].f_back)
        files = [each.f_code.co_filename for each in stack]
        if frame.f_code.co_name == "_matmul" and files[0].startswith(source):
            depths.append(sum(file.startswith(source) for file in files[1:]))
        is_in_kernel = any("triton/runtime" in x or x == interpreter.__file__ for x in files)
        if files[0].startswith(source) and not is_in_kernel:
            calls.append(Path(files[0]).relative_to(source).parts[0])

    step()  # The first call makes the plan.
    sys.setprofile(profile)
    try:
        step()
    finally:
        sys.setprofile(None)
    return Counter(calls), max(depths)


@pytest.fixture(params=["z_loss", "logprobs"])
def shape(request, fused):
    if HERE.device != "cpu":
        pytest.skip("counted in Triton's interpreter")
    name = request.param
    problem = make(TRITON, dtype=BF16, tokens=(2,), classes=9, width=8, bias=name == "z_loss")
    return python_calls(lambda: LOSSES[name][0](problem.lazy(), problem.target).backward())


def test_the_path_to_the_matmul_is_short(shape):
    calls, frames = shape
    assert frames <= 9
    assert calls["engine"] + calls["backends"] <= 175
    assert calls.total() <= 325


@pytest.mark.xfail(strict=True, reason="making lazy logits and their gradient takes over 100 calls")
def test_forward_and_backward_take_at_most_260_calls(shape):
    assert shape[0].total() <= 260


def test_an_assertion_on_a_gpu_has_a_message_that_cuda_accepts():
    assert max(map(len, fingerprint._MESSAGES.values())) <= 254


@pytest.mark.parametrize("budget", [None, "64MiB"])
def test_a_new_token_count_is_not_planned(monkeypatch, budget):
    def step(tokens):
        problem = make(HERE, tokens=(tokens,), memory_budget=budget)
        run(tl.cross_entropy, problem, problem.ignoring())
        run(tl.logprobs, problem, problem.ignoring())

    step(60)
    for module, name in ((plan, "Plan"), (plan, "count_costs"), (chunking, "best_chunking")):
        monkeypatch.setattr(module, name, mock.Mock(side_effect=AssertionError(name)))
    for tokens in 1, 17, 33, 59, 64:
        step(tokens)


def test_calls_share_a_plan_only_if_their_costs_agree(place, monkeypatch):
    monkeypatch.setattr(plan, "_plans", {})
    base = make(place, dtype=BF16)
    with torch.inference_mode():
        unversioned = base.tensors["weight"].clone()
    problems = [
        base,
        base.replace(weight=base.tensors["weight"].T.contiguous().T),
        make(place, dtype=BF16, tokens=(5,)),
        make(place, dtype=BF16, frozen=("weight",)),
        make(place, dtype=BF16, frozen=("weight",)).replace(weight=unversioned),
        *(make(place, dtype=dtype) for dtype in (torch.float16, torch.float32)),
        *(make(place, dtype=BF16, **{x: y}) for x, y in _OPTIONS),
    ]
    for problem in problems:
        tokens = Tokens(problem.lazy(), problem.target)
        ids = problem.target.view(-1, 1)
        specs = [tokens.spec(("logprob",), *more) for more in ((), [("entropy",)], [(), ids])]
        for spec in *specs, tokens.spec(("logprob", "entropy")):
            needs_grad = tuple(x is not None and x.requires_grad for x in spec.student.leaves)
            call = spec, needs_grad, Reduction(WeightedSum(("logprob",)), (1.0,), None), "eager"
            shared, own = plan.plan_for(*call), plan.Plan(*call)
            assert (shared.formats, shared.measured) == (own.formats, own.measured)
            sizes = spec, spec.tokens, spec.tokens
            assert shared.chunking(*sizes) == own.chunking(*sizes)
    assert len(plan._plans) == 4 * (len(problems) - 1)  # the token count alone does not matter


_OPTIONS = [
    *(("width", width) for width in (24, 33)),
    *(("rank", rank) for rank in (4, 8)),
    ("classes", 400),
    ("vocab_size", 200),
    ("bias", True),
    ("grad_samples", 8),
    ("memory_budget", 2**24),
]


@pytest.mark.parametrize("count", [0, 3, 16, 17, 20])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_early_matmul_serves_any_live_count(dtype, count):
    """Chunks have 16 rows. The live tokens end before the first chunk does, with it, or after."""
    pytest.importorskip("triton", minversion="3.6")
    problem = make(TRITON, dtype=dtype, tokens=(20,), classes=130, width=8)
    mask = problem.uniform().argsort() < count
    hidden = problem.tensors["hidden"]

    def ours(hidden, weight):
        spoiled = hidden + torch.where(mask, 0, torch.nan)[:, None].to(hidden)
        logits = tl.linear(spoiled, weight, backend="triton")
        return tl.cross_entropy(logits, problem.target, mask=mask)

    def formula(hidden, weight):
        return reference.cross_entropy(hidden @ weight.T, problem.target, mask=mask)

    with forcing("stream"):
        check(ours, formula, hidden, problem.tensors["weight"])


def test_the_host_waits_for_the_count_and_not_for_the_matmul():
    """With stand-ins for a card's count and stream. Reading before the event would be a race."""
    card = mock.MagicMock()
    card.count.to.return_value.__int__.side_effect = lambda: card.read() and 3
    with mock.patch.object(torch.cuda, "current_stream", return_value=card.stream):
        count = Count(card.count)
    card.matmul()
    assert count.read() == 3
    names = [name for name, _, _ in card.mock_calls if "__" not in name]
    assert names == [
        *("count.to", "stream.record_event"),
        *("matmul", "stream.record_event().synchronize", "read"),
    ]
    card.count.to.assert_called_once_with("cpu", non_blocking=True)
