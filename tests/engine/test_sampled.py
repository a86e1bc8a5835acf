"""`grad_samples`: exact values, and gradients that are right on average."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss as tl
from engine.sparse_problems import EVERYTHING, few_classes
from reference import HERE, assert_identical, check, distance, given, interpreted, make, run
from schedules import forcing
from tokenloss.backends import choose_backend
from tokenloss.backends.protocol import Block, Sparse, TokenInputs

BF16 = torch.bfloat16


def draws(place, masses, count, repeats, uniform=None):
    """`repeats` samples of one row whose target is class 0, as dense rows."""
    device, classes = torch.device(place.device), len(masses)
    torch.manual_seed(0)
    uniform = torch.rand(repeats, device=device) if uniform is None else uniform.to(device)
    token_inputs = TokenInputs(
        target=torch.zeros(repeats, dtype=torch.int64, device=device), uniform=uniform
    )
    block = Block("logits", masses.to(device).repeat(repeats, 1), classes, classes)
    out = Sparse(
        *(torch.empty(repeats, count, dtype=x, device=device) for x in (torch.int32, None))
    )
    choose_backend(place.backend, device, (torch.float32,)).sparsify(block, token_inputs, out)
    dense = torch.zeros(repeats, classes + 1, dtype=torch.float64, device=device)
    return dense.scatter_add_(1, out.columns.long(), out.amounts.double())[:, :-1].cpu()


def softmax_of(kind, classes):
    generator = torch.Generator().manual_seed(1)
    noise = torch.randn(classes, generator=generator)
    zipf = -1.3 * torch.arange(classes).float().log1p() + noise
    masses = (zipf if kind == "peaked" else 0.1 * noise).softmax(0)
    return F.pad(masses[1:], (1, 0), value=0.5)


@pytest.mark.parametrize("kind", ["peaked", "flat"])
def test_the_mean_converges_at_the_root_rate(place, kind):
    if interpreted(place):
        pytest.skip("too many draws; the next test covers the kernel")
    masses = softmax_of(kind, 5000)
    found, exact = draws(place, masses, 64, 4096), F.pad(masses[1:], (1, 0)).double()
    variance = (found - exact).square().sum(1).mean()
    assert variance <= exact.sum() ** 2 / 64
    rare = exact < exact.median()
    rare_variance = (found - exact)[:, rare].square().sum(1).mean()
    for size in (16, 256, 4096):
        errors = found.view(-1, size, 5000).mean(1) - exact
        assert 0.7 < errors.square().sum(1).mean() * size / variance < 1.4
        assert 0.7 < errors[:, rare].square().sum(1).mean() * size / rare_variance < 1.4


@pytest.mark.parametrize("kind", ["peaked", "flat"])
def test_evenly_spread_offsets_give_each_class_its_mass(place, kind):
    repeats, count = 24, 100
    masses = softmax_of(kind, 5000 if kind == "peaked" else 300)
    found = draws(place, masses, count, repeats, (torch.arange(repeats) + 0.5) / repeats)
    kept = (found != 0).sum(1)
    assert 0.9 * count <= kept.min() <= kept.max() <= count
    assert not found[:, 0].any()
    threshold = found[found != 0].median()
    # A class is hit its due number of times, rounded one way or the other.
    assert (found.mean(0) - masses)[1:].abs().max() <= 1.01 * threshold / repeats
    whole = masses[1:] > 1.1 * threshold
    assert whole.any() == (kind == "peaked")
    assert_identical(found[:, 1:][:, whole], masses[1:][whole].double().expand(repeats, -1))


def test_no_class_is_too_rare_to_be_drawn(place):
    masses = torch.tensor([0.5, 1e-20, *[0.01] * 50])
    found = draws(place, masses, 4, 1, torch.zeros(1))
    assert found[0, 1].item() == pytest.approx(1e-20 * 2**24)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize(
    ("head", "options"),
    [
        ({}, {}),
        (EVERYTHING, {"reduction": "none", "temperature": 0.7, "z_loss": 0.01}),
        ({"softcap": 100.0, "skip_masked": False}, {"shift": True, "temperature": 0.5}),
        ({"frozen": ("weight",)}, {"reduction": "none"}),
        ({"frozen": ("hidden",)}, {}),
    ],
    ids=["plain", "options", "softcap", "frozen head", "frozen hidden"],
)
def test_exact_when_every_likely_class_fits(place, dtype, head, options):
    problem = few_classes(place, dtype, **head)
    with forcing("stream"):
        check(tl.cross_entropy, reference.cross_entropy, problem, problem.ignoring(), **options)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_uniform_term_of_smoothing_is_exact(place, dtype, weighted):
    problem = few_classes(place, dtype, **EVERYTHING)
    weight = problem.uniform(0.1, 2, shape=(290,)) if weighted else None
    options = {"label_smoothing": 0.3, "weight": weight, "temperature": 0.8}
    check(tl.cross_entropy, reference.cross_entropy, problem, problem.ignoring(), **options)


@pytest.mark.parametrize("slope", [1024.0, 2.0**-21])
def test_fp16_is_sampled_from_masses_in_bf16(place, slope):
    """For its range. So it is as exact as bf16, whatever the loss scale."""
    problem = few_classes(place, torch.float16)
    problem = problem.replace(**{name: x.float() for name, x in problem.tensors.items()})
    wide = problem.replace(**{name: x.double() for name, x in problem.tensors.items()})
    found = run(tl.cross_entropy, problem, problem.target, upstream=slope, autocast=torch.float16)
    exact = run(reference.cross_entropy, wide, problem.target, upstream=slope, materialize=True)
    for name, result in exact.items():
        assert distance(found[name], result) <= torch.finfo(BF16).eps / 2 * result.norm()


def test_enough_samples_for_every_class_are_the_exact_path(place):
    ours, exact = (make(place, dtype=BF16, grad_samples=count) for count in (301, None))
    assert_identical(*(run(tl.cross_entropy, each, each.target) for each in (ours, exact)))


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_the_value_and_the_targets_entry_are_exact(place, dtype):
    logits = make(place, "dense", tokens=(4,)).tensors["logits"].detach()
    target = torch.tensor([0, 7, 300, 7], device=place.device)
    ours, exact = (
        run(tl.logprobs, given(place, logits, target, "linear", dtype, grad_samples=count), target)
        for count in (3, None)
    )
    assert_identical(ours["value"], exact["value"])
    assert (ours["d_weight"] != 0).sum(0).max() == 4
    entries = (found["d_weight"][target, torch.arange(4)] for found in (ours, exact))
    torch.testing.assert_close(*entries)


LOSSES = {
    "cross_entropy": lambda z, y: tl.cross_entropy(z, y, z_loss=0.01),
    "logprobs": tl.logprobs,
    "token_loss": lambda z, y: tl.token_loss(z, y, lambda stats: stats.logprob.square())[0],
    "ppo": lambda z, y: tl.policy_loss(z, y, y % 3 - 1.0).loss,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", ["flat", "peaked"])
def test_every_loss_is_unbiased(name, kind):
    options = {"kind": kind, "softcap": 20.0, **EVERYTHING}
    problem = make(HERE, grad_samples=8, **options)
    exact = run(LOSSES[name], make(HERE, **options), problem.ignoring())
    torch.manual_seed(0)
    found = [run(LOSSES[name], problem, problem.ignoring()) for _ in range(64)]
    for leaf in (leaf for leaf in exact if leaf != "value"):
        errors = torch.stack([each[leaf] - exact[leaf] for each in found])
        assert 0.5 < errors.mean(0).norm() * 64 / errors.norm() < 1.6


def seeded(function, *args, seed=0, **kwargs):
    torch.manual_seed(seed)
    return run(function, *args, **kwargs)


def test_the_seed_decides_the_bits(place):
    problem = make(place, dtype=BF16, grad_samples=8)
    first, again, other = (seeded(tl.logprobs, problem, problem.target, seed=x) for x in (0, 0, 1))
    assert_identical(first, again)
    assert not first["d_weight"].equal(other["d_weight"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same(reentrant):
    problem = make(HERE)

    def loss(hidden, weight):
        value = tl.cross_entropy(tl.linear(hidden, weight, grad_samples=8), problem.target)
        return value * torch.rand((), device=value.device)

    def gradients(wrap):
        torch.manual_seed(0)
        leaves = [x.detach().requires_grad_() for x in problem.tensors.values()]
        (value := wrap(loss, *leaves)).backward()
        return [value, *(leaf.grad for leaf in leaves)]

    plain = gradients(lambda function, *args: function(*args))
    assert_identical(gradients(lambda *args: checkpoint(*args, use_reentrant=reentrant)), plain)


def test_compiled(place):
    problem = make(place, dtype=BF16, skip_masked=False)

    def loss(hidden, weight, target):
        logits = tl.linear(hidden, weight, grad_samples=8, **problem.options)
        return tl.cross_entropy(logits, target)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    arguments = *problem.tensors.values(), problem.ignoring()
    assert_identical(seeded(compiled, *arguments), seeded(loss, *arguments))


@pytest.mark.parametrize("skip_masked", [False, True])
def test_garbage_under_the_mask_and_nothing_live(place, skip_masked):
    problem = make(place, dtype=BF16, grad_samples=8, skip_masked=skip_masked)
    mask, hidden = problem.mask(), problem.tensors["hidden"].detach()
    spoiled = problem.replace(hidden=hidden.where(mask[..., None], math.nan))
    results = (seeded(tl.cross_entropy, x, problem.target, mask=mask) for x in (spoiled, problem))
    assert_identical(*results)
    nothing = run(tl.cross_entropy, spoiled, problem.target, mask=torch.zeros_like(mask))
    assert not any(result.any() for result in nothing.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z, y: tl.kl_divergence(z, z), "a teacher"),
        (lambda z, y: tl.token_stats(z, y, ids=y[..., None]), "ids"),
        (lambda z, y: tl.token_stats(z), "without a target"),
        (lambda z, y: tl.policy_loss(z, y, y * 1.0, entropy_coef=0.1), "entropy"),
        (lambda z, y: tl.cross_entropy(z, y, label_smoothing=0.1), "softcap"),
    ],
)
def test_what_it_cannot_estimate_is_refused(call, message):
    problem = make(HERE, grad_samples=8, softcap=20.0)
    with pytest.raises(ValueError, match=f"grad_samples=8 cannot serve .*{message}"):
        call(problem.lazy(), problem.target)
    with torch.no_grad():
        call(problem.lazy(), problem.target)


@pytest.mark.parametrize("count", [0, -1, 2.5, True])
def test_a_bad_count(count):
    with pytest.raises((TypeError, ValueError), match="grad_samples must be"):
        make(HERE, grad_samples=count).lazy()


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50_257, 128_256])
@pytest.mark.parametrize("kind", ["flat", "peaked"])
@pytest.mark.parametrize("tokens", [1201, 2101], ids=["gathers only", "with a dense part"])
def test_unbiased_at_real_sizes(classes, kind, tokens):
    shape = {"dtype": BF16, "kind": kind, "tokens": (tokens,), "width": 320, "classes": classes}
    problem = make(HERE, grad_samples=128, **shape)
    exact = run(tl.cross_entropy, make(HERE, **shape), problem.ignoring(), upstream=1.0)
    totals, squares = dict.fromkeys(("d_hidden", "d_weight"), 0), {}
    for seed in range(16):
        found = seeded(tl.cross_entropy, problem, problem.ignoring(), upstream=1.0, seed=seed)
        for leaf in totals:
            totals[leaf] += found[leaf].double() / 16
            squares[leaf] = squares.get(leaf, 0) + distance(found[leaf], exact[leaf]) ** 2 / 16
    for leaf, mean in totals.items():
        rounding = torch.finfo(BF16).eps / 2 * exact[leaf].float().norm()
        assert distance(mean, exact[leaf]) < 1.2 * (squares[leaf] / 16) ** 0.5 + rounding


@pytest.mark.gpu
def test_a_graph_reads_nothing_and_draws_anew():
    problem = make(HERE, dtype=BF16, grad_samples=8, skip_masked=False)

    def step():
        loss = tl.cross_entropy(problem.lazy(), problem.target, label_smoothing=0.1)
        return torch.autograd.grad(loss, problem.tensors["weight"])[0]

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.manual_seed(0)
        expected = [step(), step()]
    with torch.cuda.graph(graph, stream=side):
        found = step()
    torch.manual_seed(0)
    for gradient in expected:
        graph.replay()
        assert_identical(found, gradient)
    assert not expected[0].equal(expected[1])
