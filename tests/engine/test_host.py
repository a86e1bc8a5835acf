"""The host's work: launches, reads from the device and planning are counted. Nothing is timed."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import reference
import tokenloss as tl
from reference import HERE, assert_identical, check, make, run
from schedules import forcing, general_path
from tokenloss import engine
from tokenloss.backends import choose_backend
from tokenloss.engine import chunking, head_grad, live, plan
from tokenloss.tokens import Tokens

BF16 = torch.bfloat16
TRITON = SimpleNamespace(device=HERE.device, backend="triton")
READ, READS = "read", {"nonzero", "_local_scalar_dense"}


class Recorder(TorchDispatchMode):
    """Notes each Triton kernel, library matmul, PyTorch operator and read, in order."""

    def __init__(self):
        super().__init__()
        self.events, self.depth = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        is_free = operator.is_view or "empty" in name or name in ("scalar_tensor", "_unsafe_view")
        is_count_copy = name == "_to_copy" and result.is_cpu and not args[0].is_cpu
        if not (self.depth or is_free or is_count_copy):
            self.events.append(READ if name in READS else name)
        return result

    def as_one(self, name, function):
        def noted(*args, **kwargs):
            self.events.append(name)
            self.depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self.depth -= 1

        return noted


class Kernel:
    def __init__(self, name, kernel, recorder):
        self.name, self.kernel, self.recorder = name, kernel, recorder

    def __getitem__(self, grid):
        return self.recorder.as_one(self.name, self.kernel[grid])


def look_up_every_launch(monkeypatch, backend):
    """Otherwise a short call would launch the kernels that it remembers, unseen by the recorder."""
    launches = SimpleNamespace(is_known=False, run=backend.launch.launch, finish=lambda: None)
    monkeypatch.setattr(backend.TritonShortCalls, "_find", lambda *_: launches)


@pytest.fixture
def events(monkeypatch):
    """Runs a loss's forward and backward as on a card, where no check reads a value."""
    backend = pytest.importorskip("tokenloss.backends.triton")
    if backend.TritonBackend(torch.device(HERE.device)).tiling is None:
        pytest.skip("the counts are those of the fused matmul")
    recorder = Recorder()
    look_up_every_launch(monkeypatch, backend)
    kernels = {
        "select": ["_select"],
        "project": ["_pick", "_guard", "_combine"],
        "matmul": ["_matmul"],
        "target_grad": ["_fix_target_grad"],
        "scale": ["_scale"],
        "softmax": ["_softmax"],
        "short": ["_stage", "_stretch", "_finish"],
        "objectives": ["_cross_entropy", "_policy_loss", "_weigh", "_weighted_sum"],
    }
    for module, names in ((getattr(backend, x), y) for x, y in kernels.items()):
        for name in names:
            monkeypatch.setattr(module, name, Kernel(name, getattr(module, name), recorder))
    monkeypatch.setattr(head_grad, "multiply", recorder.as_one("mm", head_grad.multiply))
    monkeypatch.setattr(backend.short, "multiply", recorder.as_one("mm", backend.short.multiply))
    monkeypatch.setattr("tokenloss.tokens.can_read", lambda tensor: False)

    def record(loss, problem, *arguments, **options):
        one, leaves = torch.ones((), device=HERE.device), list(problem.tensors.values())
        recorder.events = []
        with recorder:
            value = loss(problem.lazy(), *arguments, **options)
            if problem.options.get("accumulate"):
                value.backward(one)
            elif torch.is_grad_enabled():
                torch.autograd.grad(value, leaves, one)
        return recorder.events

    return record


FORWARD = "_stage", "_matmul", "_guard", "_matmul", "_combine"
BACKWARD = "_stretch", "mm", "mm", "_finish"


@pytest.mark.parametrize("accumulate", [False, True])
def test_the_launches_of_a_short_call(events, accumulate):
    problem = make(TRITON, dtype=BF16, tokens=(4,), accumulate=accumulate)
    problem.tensors["weight"].grad = torch.zeros_like(problem.tensors["weight"])
    found = events(tl.cross_entropy, problem, problem.ignoring())
    assert found == [*FORWARD, "_cross_entropy", *BACKWARD]


def test_the_launches_of_a_short_policy_loss(events):
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    advantages, old = problem.uniform(), problem.uniform(-3, -1)

    def loss(logits):
        return tl.policy_loss(logits, problem.target, advantages, old_logprobs=old).loss

    assert events(loss, problem) == [*FORWARD, "_policy_loss", *BACKWARD]


def test_a_short_call_that_skips_masked_tokens_reads_their_count_in_backward(events, monkeypatch):
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    backend = choose_backend("triton", problem.target.device, (BF16,))
    monkeypatch.setattr(backend.short, "work_worth_skipping", 0)
    found = events(tl.cross_entropy, problem, problem.ignoring())
    assert found == ["ne", "_select", *FORWARD, "_cross_entropy", READ, *BACKWARD]


def test_the_launches_of_a_short_call_on_existing_logits(events):
    problem = make(TRITON, "dense", BF16, tokens=(4,))
    found = events(tl.cross_entropy, problem, problem.ignoring())
    assert found == ["_weigh", "_softmax", "_weighted_sum", "_scale"]
    with torch.no_grad():
        assert events(tl.cross_entropy, problem, problem.ignoring()) == found[:-1]


@general_path()
@pytest.mark.parametrize("masked", [False, True], ids=["all live", "masked"])
@pytest.mark.parametrize("normalizer", [None, 5, "tensor"])
def test_the_launches_of_cross_entropy(events, masked, normalizer):
    """The first matmul is queued before the one read, and a mask adds one launch."""
    problem = make(TRITON, dtype=BF16, tokens=(4,))
    target = problem.ignoring() if masked else problem.target
    normalizer = torch.tensor(5.0, device=HERE.device) if normalizer == "tensor" else normalizer
    assert events(tl.cross_entropy, problem, target, normalizer=normalizer) == [
        *("full", "ne", "_select", "index_select"),
        *("_pick", "_matmul", "_guard", "_matmul", "_combine"),
        READ,
        *["new_zeros"] * masked,
        *("_fix_target_grad", "mm", "mm", "_scale"),
        *("mul", "sum"),
        *("_scale", "_scale"),
    ]


@general_path()
def test_the_launches_of_a_micro_batch_that_accumulates(events):
    """The first matmul is queued before the read here too, and nothing adds to `.grad` after it."""
    problem = make(TRITON, dtype=BF16, tokens=(4,), accumulate=True)
    problem.tensors["weight"].grad = torch.zeros_like(problem.tensors["weight"])
    assert events(tl.cross_entropy, problem, problem.target) == [
        *("full", "ne", "_select", "index_select"),
        *("_pick", "_matmul", "_guard", "_matmul", "_combine"),
        READ,
        *("mul", "sum"),
        *("mul", "_fix_target_grad", "mm", "mm", "_fix_target_grad", "_scale"),
    ]


def test_a_chunk_scales_its_hidden_states_once_for_all_its_blocks(monkeypatch):
    pytest.importorskip("triton", minversion="3.6")
    problem = make(TRITON, dtype=BF16, tokens=(4,), classes=600)
    backend = choose_backend("triton", problem.target.device, (BF16,))
    if backend.tiling is None:
        pytest.skip("only the fused matmul leaves a factor on each row")
    monkeypatch.setattr(backend, "fix_target_grad", spy := mock.Mock(wraps=backend.fix_target_grad))
    with forcing("recompute"):
        run(tl.logprobs, problem, problem.target)
    assert [call.args[-1] is not None for call in spy.mock_calls] == [True, False, False]


@general_path()
def test_the_launches_for_existing_logits(events):
    problem = make(TRITON, "dense", BF16, tokens=(4,))
    found = events(tl.cross_entropy, problem, problem.ignoring())
    assert found == ["full", "ne", "_select", "_softmax", "mul", "sum", "_scale"]


LOSSES = {
    "z_loss": lambda z, y: tl.cross_entropy(z, y, z_loss=0.1),
    "logprobs": lambda z, y: tl.logprobs(z, y).sum(),
    "policy": lambda z, y: tl.policy_loss(z, y, y % 3 - 1.0).loss,
}


@general_path()
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("skip_masked", [True, False])
def test_a_mask_costs_one_read_at_most_and_no_further_matmul(events, name, skip_masked):
    problem = make(TRITON, dtype=BF16, tokens=(4,), skip_masked=skip_masked)
    found = events(LOSSES[name], problem, problem.ignoring())
    assert (found.count(READ), found.count("_pick"), found.count("mm")) == (skip_masked, 1, 2)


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
            needs_grad = engine.needs_input_grad(spec)
            shared, own = plan.plan_for(spec, needs_grad, True), plan.Plan(spec, needs_grad, True)
            assert (shared.formats, shared.columns) == (own.formats, own.columns)
            assert shared.chunking(spec, spec.tokens) == own.chunking(spec, spec.tokens)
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
    problem = make(HERE, tokens=(4,))
    tokens = live.LiveTokens(Tokens(problem.lazy(), problem.target).spec(("logprob",)))
    card = mock.MagicMock()
    card.count.to.return_value.__int__.side_effect = lambda: card.read() and 3
    order = torch.arange(4, device=HERE.device)
    card.select.return_value = card.count, order, tokens.token_inputs, ()
    tokens.select(card, None, skip=True)
    with mock.patch.object(torch.cuda, "current_stream", return_value=card.stream):
        tokens.put_off_wait()
    card.matmul()
    tokens.wait()
    names = [name for name, _, _ in card.mock_calls if "__" not in name]
    assert names == [
        *("select", "count.to", "stream.record_event"),
        *("matmul", "stream.record_event().synchronize", "read"),
    ]
    card.count.to.assert_called_once_with("cpu", non_blocking=True)
    assert_identical(tokens.indices, order[:3])
