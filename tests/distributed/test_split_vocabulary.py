"""A vocabulary split over real processes, against the unsharded float64 result."""

import contextlib
import dataclasses
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import reference
import tokenloss as tl
from losses.supports import on_split_vocabulary
from ranks import launch
from reference import Problem, check, make
from schedules import forcing

BF16 = torch.bfloat16
# Uneven, and with vocab_size=280 the last of four is all padding.
SIZES = {2: [173, 128], 4: [150, 0, 131, 20]}


@pytest.mark.parametrize("ranks", [2, 4])
def test_on_the_cpu(ranks):
    launch(everything, ranks, "cpu", "torch")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the card runs the kernels")
def test_the_kernels_in_the_interpreter():
    pytest.importorskip("triton", minversion="3.6")
    launch(kernels, 2, "cpu", "triton")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "part", ["kernels", "hard_labels", "sampled", "teachers", "choices", "real_sizes"]
)
def test_two_ranks_on_one_card(part):
    launch(globals()[part], 2, "cuda", "triton", gpu=True)


class _SumGradients(torch.autograd.Function):
    """Gives every rank the gradient of all the rows, of which each made its own."""

    @staticmethod
    def forward(ctx, whole):
        return whole.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.double()
        dist.all_reduce(total)
        return total.to(gradient.dtype)


@dataclasses.dataclass
class Split(Problem):
    """A problem of which the library sees only this rank's classes."""

    sizes: list
    tell_sizes: bool = True

    def mine(self, whole, axis):
        return _SumGradients.apply(whole).split(self.sizes, axis)[dist.get_rank()]

    def lazy(self):
        axes = {"weight": 0, "bias": 0, "up": 0, "logits": -1}
        tensors = {
            name: self.mine(tensor, axes[name]) if name in axes else tensor
            for name, tensor in self.tensors.items()
        }
        split = {"group": dist.group.WORLD, "shard_sizes": self.sizes if self.tell_sizes else None}
        return Problem(tensors, self.options | split, self.target).lazy()


def split(problem, sizes=None, **options):
    sizes = sizes or SIZES[dist.get_world_size()]
    return Split(problem.tensors, problem.options, problem.target, sizes, **options)


def maker(device, backend):
    place = SimpleNamespace(device=device, backend=backend)
    return lambda *args, sizes=None, **options: split(make(place, *args, **options), sizes)


def check_loss(problem, target=None, **options):
    target = problem.ignoring() if target is None else target
    return check(tl.cross_entropy, reference.cross_entropy, problem, target, **options)


def check_stats(problem):
    ids = problem.uniform(-1.9, 280, shape=(*problem.target.shape, 5)).long()
    options = {"stats": ("entropy", "mean_logit", "argmax"), "ids": ids, "mask": problem.mask()}
    check(tl.token_stats, reference.token_stats, problem, problem.target, **options)


def everything(device, backend):
    for part in (hard_labels, sampled, teachers, choices):
        part(device, backend)
    compiled()
    on_split_vocabulary(maker(device, backend))
    traffic()
    refusals()


def kernels(device, backend):
    build = maker(device, backend)
    for schedule in ("keep some", "stream", "recompute"):
        with forcing(schedule):
            check_loss(build(dtype=BF16, bias=True, softcap=30.0), z_loss=0.01)
            check_divergence("js_divergence", build(dtype=BF16), build(dtype=BF16, seed=1))
    check_loss(build(dtype=BF16, vocab_size=170))
    check_loss(build(dtype=BF16, precision="int8"))
    check_distillation(build(dtype=BF16), build(dtype=BF16, seed=1))
    check_stats(build(dtype=BF16))
    check_stats(build("dense", BF16))
    wild_rows(build)


def wild_rows(build):
    """Each rank redoes other rows, or none, and one's logits may be far below another's."""
    problem = build(dtype=BF16, bias=True)
    check_loss(problem, temperature=0.05, reduction="none")
    for gap in (-120, 120):
        bias = torch.zeros_like(problem.tensors["bias"])
        bias[: problem.sizes[0]] = gap
        check_loss(problem.replace(bias=bias), problem.target, reduction="none")
    bias[: problem.sizes[0]] = -math.inf
    check_loss(problem.replace(bias=bias), problem.target.clamp(min=problem.sizes[0]))
    bias[-1] = math.inf
    assert tl.token_stats(problem.replace(bias=bias).lazy()).logsumexp.isposinf().all()


def hard_labels(device, backend):
    build = maker(device, backend)
    options = {"bias": True, "rank": 4, "scale": 0.5, "softcap": 20.0, "vocab_size": 280}
    for schedule in ("keep", "stream", "recompute"):
        with forcing(schedule):
            for dtype in reference.DTYPES:
                problem = build(dtype=dtype, **options)
                check_loss(problem, upstream=512.0)
            problem = build(**options)
            extras = {"label_smoothing": 0.1, "z_loss": 0.01, "shift": True}
            extras["weight"] = problem.uniform(shape=(280,))
            check_loss(problem, token_weight=problem.uniform(), **extras)
            # The mean of these would cancel, and the error of that one number would be luck.
            check_loss(problem, token_weight=problem.uniform(-1), reduction="none", **extras)
            check_loss(problem, label_smoothing=0.1, temperature=0.7, reduction="none")
            check_loss(problem, mask=torch.zeros_like(problem.target))
            check_loss(build(frozen=("weight",), skip_masked=False), reduction="none")
            check_stats(problem)
            check_policy(problem)
    dense = build("dense", softcap=20.0, vocab_size=280)
    check_loss(dense, label_smoothing=0.1)
    check_stats(dense)
    check_loss(dataclasses.replace(build(), tell_sizes=False))
    check_loss(build(dtype=BF16, memory_budget="400KiB", tokens=(150,)))
    check_loss(build(tokens=(0,)))
    check_loss(build(dtype=BF16, precision="int8", vocab_size=170))
    wild_rows(build)
    confident = build("dense")
    ahead = confident.tensors["logits"] * 0.1 + 25 * F.one_hot(confident.target, 301)
    found = check_loss(confident.replace(logits=ahead), confident.target, reduction="none")
    exact = reference.cross_entropy(ahead.double(), confident.target, reduction="none")
    torch.testing.assert_close(found["value"], exact.float(), rtol=1e-4, atol=0)


def check_policy(problem):
    def ours(logits, tokens, advantages):
        return tl.policy_loss(logits, tokens, advantages, method="reinforce", entropy_coef=0.1).loss

    def formula(logits, tokens, advantages):
        stats = reference.token_stats(logits, tokens, stats=["entropy"])
        return -(advantages * stats["logprob"] + 0.1 * stats["entropy"]).mean()

    check(ours, formula, problem, problem.target, problem.uniform(-1))


def _kl(first, second):
    return (first.exp() * (first - second)).sum(-1)


def _jsd(student, teacher):
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(student, mixture) + _kl(teacher, mixture)) / 2


DIVERGENCES = {
    "kl_divergence": lambda student, teacher: _kl(teacher, student),
    "js_divergence": _jsd,
    "total_variation": lambda student, teacher: (student.exp() - teacher.exp()).abs().sum(-1) / 2,
}


def check_divergence(name, student, teacher):
    def formula(student, teacher, mask):
        losses = DIVERGENCES[name](student.log_softmax(-1), teacher.detach().log_softmax(-1))
        return reference.reduce(losses, mask)

    check(getattr(tl, name), formula, student, teacher, mask=student.mask())


def check_distillation(student, teacher):
    def formula(student, teacher, target, temperature):
        ours, theirs = ((x / temperature).log_softmax(-1) for x in (student, teacher.detach()))
        soft = reference.reduce(_kl(theirs, ours), target != -100)
        return (reference.cross_entropy(student, target) + soft) / 2

    check(tl.distillation_loss, formula, student, teacher, student.ignoring(), temperature=2.0)


def sampled(device, backend):
    """All but a few classes are far below the rest, so that the samples hold the whole gradient."""
    for dtype, options in ((BF16, {}), (torch.float32, {"label_smoothing": 0.1})):
        problem = maker(device, backend)(dtype=dtype, bias=True, vocab_size=280, grad_samples=32)
        bias = problem.tensors["bias"].detach().clone()
        bias[::15] += 60
        check_loss(problem.replace(bias=bias - 60), problem.target // 15 * 15, **options)


def teachers(device, backend):
    build = maker(device, backend)
    teacher = build(width=16, seed=1, vocab_size=280)
    for name, schedule in zip(DIVERGENCES, ("keep", "stream", "recompute"), strict=True):
        with forcing(schedule):
            check_divergence(name, build(vocab_size=280), teacher)
            check_divergence(name, build("dense", vocab_size=280), teacher)
            check_divergence(name, build(), build("dense", seed=1))
            check_distillation(build(vocab_size=280), teacher)

    student = build(vocab_size=280)
    probs = student.uniform(shape=(*student.target.shape, 301))
    check(
        lambda logits: tl.soft_cross_entropy(logits, student.mine(probs, -1)),
        lambda logits: -(probs[..., :280] * logits.log_softmax(-1)).sum(-1).mean(),
        student,
    )
    weight = student.uniform(shape=(280,), seed=4)
    smoothed = weight * (0.75 * probs[..., :280].double() + 0.25 / 280)
    options = {"weight": weight, "label_smoothing": 0.25}
    check(
        lambda logits: tl.soft_cross_entropy(logits, student.mine(probs, -1), **options),
        lambda logits: -(smoothed.to(logits) * logits.log_softmax(-1)).sum(-1).mean(),
        student,
    )

    cached = tl.top_k(teacher.full().detach(), 7)

    def buckets(logprobs):
        return torch.cat([logprobs, (-logprobs.logsumexp(-1, keepdim=True).expm1()).log()], -1)

    def against_cache(logits):
        given = logits.log_softmax(-1).gather(-1, cached.ids)
        return _kl(buckets(cached.logprobs.to(given)), buckets(given)).mean()

    check(lambda logits: tl.kl_divergence(logits, cached), against_cache, student)


def choices(device, backend):
    build = maker(device, backend)
    for source in ("linear", "dense"):
        problem = build(source, vocab_size=280)
        exact = (problem.full().double() / 2).log_softmax(-1).detach()
        for k in (3, 200):
            found, wanted = tl.top_k(problem.lazy(), k, temperature=2.0), exact.topk(k).values
            torch.testing.assert_close(found.logprobs, wanted.float())
            torch.testing.assert_close(exact.gather(-1, found.ids).float(), wanted.float())

        torch.manual_seed(dist.get_rank())
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                drawn, logprobs = tl.sample(problem.lazy(), temperature=2.0)
            torch.testing.assert_close(logprobs, exact.gather(-1, drawn[..., None])[..., 0].float())
            first_ranks = drawn.clone()
            dist.broadcast(first_ranks, 0)
            assert drawn.equal(first_ranks)

    torch.manual_seed(0)  # as tensor-parallel ranks are: alike
    flat, draws = build("dense", kind="flat", tokens=(1,)), 30_000
    logits = flat.tensors["logits"].detach()
    drawn, _ = tl.sample(flat.replace(logits=logits.expand(draws, -1)).lazy())
    expected = draws * logits[0].softmax(-1)
    chi_square = ((drawn.bincount(minlength=301) - expected).square() / expected).sum()
    assert abs(chi_square - 300) < 4 * math.sqrt(2 * 300)


def real_sizes(device, backend):
    shape = {"tokens": (2, 259), "width": 320, "classes": 128_256, "sizes": [70_001, 58_255]}
    problem = maker(device, backend)(dtype=BF16, **shape)
    check_loss(problem)
    check_loss(problem, reduction="none")


def _shard(problem):
    """Plain shards, as Megatron holds them, and the options that go with them."""
    weight = problem.tensors["weight"].detach().split(problem.sizes)[dist.get_rank()]
    options = {"group": dist.group.WORLD, "shard_sizes": problem.sizes}
    return problem.tensors["hidden"], weight.clone().requires_grad_(), options


def compiled():
    problem = maker("cpu", "torch")()
    hidden, weight, options = _shard(problem)

    def loss(hidden, weight):
        logits, support = tl.linear(hidden, weight, **options), problem.target.flip(0)[..., None]
        kept = tl.cross_entropy(logits, problem.target, support=support)
        return tl.cross_entropy(logits, problem.target) + kept

    traced = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(reference.run(each, hidden, weight) for each in (traced, loss)))


@contextlib.contextmanager
def counting():
    """The collectives, each with the bytes that this rank puts in."""
    calls = []

    def spy(name, position):
        def record(*args, original=getattr(dist, name), **kwargs):  # noqa: B008
            calls.append((name, args[position].nbytes))
            return original(*args, **kwargs)

        return mock.patch.object(dist, name, record)

    with spy("all_gather", 1), spy("all_reduce", 0):
        yield calls


def traffic():
    """The formula of docs/many-gpus.md."""
    chunks, rows, width = 4, 16, 32
    problem = maker("cpu", "torch")(dtype=BF16, tokens=(chunks * rows,), width=width)
    hidden, weight, options = _shard(problem)
    with forcing("stream"), counting() as calls:
        tl.cross_entropy(tl.linear(hidden, weight, **options), problem.target).backward()
    assert calls == [("all_gather", 24 * rows), ("all_reduce", 4 * rows * width)] * chunks


def refusals():
    problem = maker("cpu", "torch")()
    hidden, weight, options = _shard(problem)
    with pytest.raises(ValueError, match=r"shard_sizes is \[1\]"):
        tl.linear(hidden, weight, group=dist.group.WORLD, shard_sizes=[1])
    with pytest.raises(ValueError, match="target holds 301"):
        tl.logprobs(tl.linear(hidden, weight, **options), torch.full_like(problem.target, 301))
    with pytest.raises(ValueError, match="Split both alike"):
        tl.kl_divergence(tl.linear(hidden, weight, **options), problem.full())
    with pytest.raises(TypeError, match="group must be a process group"):
        tl.linear(hidden, weight, group="world")
