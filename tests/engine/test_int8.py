"""`precision="int8"`: estimated logits, of which the likeliest are made exact."""

import math

import pytest
import torch
import torch.nn.functional as F

import reference
import tokenloss
from lazy import idioms
from reference import HERE, assert_identical, check, interpreted, make, run
from schedules import forcing
from tokenloss._measure import realistic_head


def int8(place, dtype=torch.bfloat16, **options):
    return make(place, dtype=dtype, precision="int8", **options)


def few_likely(place, **options):
    """One class of each tile has nearly all its mass, so refining leaves almost no error."""
    problem = int8(place, kind="flat", **options)
    hidden, weight = (problem.tensors[name].detach() for name in ("hidden", "weight"))
    hidden[..., 0], weight[:, 0] = 4.0, -4.0
    weight[5::128, 0] = 0.0
    weight[5::128] *= 4
    problem.target.view(-1)[1::2] = 133
    return problem


def errors(function, formula, problem, *args, **options):
    """The relative error of each result and gradient."""
    found = run(function, problem, *args, **options)
    wide = problem.replace(**{name: x.double() for name, x in problem.tensors.items()})
    exact = run(formula, wide, *args, materialize=True, **options)
    floats = (name for name in exact if exact[name].is_floating_point())
    return {x: reference.distance(found[x], exact[x]) / exact[x].norm().item() for x in floats}


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": True, "rank": 3, "scale": 1.5, "softcap": 30.0, "vocab_size": 290, "width": 72}],
    ids=["plain", "every option"],
)
@pytest.mark.parametrize("stats", [(), ("entropy", "argmax")], ids=["exponentials", "offsets"])
def test_the_likeliest_classes_are_exact(place, options, stats):
    problem = few_likely(place, skip_masked=False, **options)
    arguments = tokenloss.token_stats, reference.token_stats, problem, problem.ignoring()
    found = errors(*arguments, stats=stats, temperature=0.8)
    # Without refining, the logprobs would be off by several thousandths.
    assert all(error < (4e-3 if name[:2] == "d_" else 1e-5) for name, error in found.items()), found


@pytest.mark.parametrize("width", [64, 2112], ids=["narrow", "wide"])
def test_the_best_of_many_tiles_are_refined(place, width):
    tokens = (3,) if interpreted(place) else (300,)
    problem = few_likely(place, tokens=tokens, width=width, classes=128 * 19 + 9)
    weight = problem.tensors["weight"].detach()
    for tile in 0, 7, 8, 18:  # which leaves 16 likely classes
        weight[128 * tile + 5] = weight[128 * tile + 6]
    found = errors(tokenloss.logprobs, reference.logprobs, problem, problem.target.fill_(133))
    assert all(error < (4e-3 if name[:2] == "d_" else 1e-5) for name, error in found.items()), found


def test_statistics_with_no_target(place):
    found = errors(tokenloss.token_stats, reference.token_stats, few_likely(place), stats="entropy")
    assert all(error < (4e-3 if name[:2] == "d_" else 1e-5) for name, error in found.items()), found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_schedule(place, schedule, dtype):
    problem = few_likely(place, dtype=dtype, tokens=(1, 3) if interpreted(place) else (3, 11))
    check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring())


def test_lazy_logits(place):
    problem = few_likely(place)
    with idioms.staying_lazy():
        check(idioms.policy_step, idioms.policy_step, problem, problem.target)


def test_the_error_on_realistic_logits(place):
    if place.backend == "torch":  # On a GPU its bf16 gradient errs by 4e-3 even without int8.
        place = place._replace(device="cpu")
    tokens, classes = (4, 1000) if interpreted(place) else (200, 20_000)
    torch.manual_seed(0)
    hidden, weight, target = realistic_head(
        tokens, 128, classes, torch.bfloat16, torch.device(place.device)
    )
    tensors = {"hidden": hidden.requires_grad_(), "weight": weight.requires_grad_()}
    problem = reference.Problem(tensors, {"backend": place.backend, "precision": "int8"}, target)
    found = errors(tokenloss.cross_entropy, reference.cross_entropy, problem, target)
    assert max(found["d_hidden"], found["d_weight"]) < 4e-3
    with torch.no_grad():
        exact = reference.logprobs(hidden.double() @ weight.double().T, target)
        error = (tokenloss.logprobs(problem.lazy(), target) - exact).abs().mean()
    assert 2e-5 < error < 2e-3  # Any less, and the matmul was not in int8.


@pytest.mark.parametrize("seed", range(6))
def test_awkward_operands_beat_bf16_logits(seed):
    """Offsets, outlier columns and constant columns, at any width and size."""
    generator = torch.Generator().manual_seed(seed)
    width, classes = (int(torch.randint(40, x, (), generator=generator)) for x in (200, 3000))
    problem = int8(HERE, tokens=(40,), width=width, classes=classes, kind="negative", seed=seed)
    hidden, weight = (problem.tensors[name].detach() for name in ("hidden", "weight"))
    hidden[:, 1], weight[:, 1] = hidden[:, 1] * 128, weight[:, 1] / 128
    hidden[:, 2], weight[:, 2] = hidden[:, 2] / 128, weight[:, 2] * 128
    hidden[:, 3], weight[:, 4] = 0, 0
    with torch.no_grad():
        exact = reference.logprobs(hidden.double() @ weight.double().T, problem.target)
        ours, eager = (
            reference.distance(function(logits, problem.target), exact)
            for function, logits in (
                (tokenloss.logprobs, problem.lazy()),
                (reference.logprobs, problem.full()),
            )
        )
    assert ours < eager / 10


@pytest.mark.parametrize(
    "shape", [{"tokens": (1,)}, {"tokens": (0,)}, {"classes": 1}, {"width": 1}], ids=str
)
def test_the_smallest_shapes(place, shape):
    problem = int8(place, **shape)
    check(tokenloss.logprobs, reference.logprobs, problem, problem.target)


@pytest.mark.parametrize("skip_masked", [True, False])
def test_masked_rows_leave_no_trace(place, skip_masked):
    problem = int8(place, skip_masked=skip_masked)
    target, hidden = problem.ignoring(), problem.tensors["hidden"]
    expected = run(tokenloss.cross_entropy, problem, target)
    for garbage in math.nan, 1e4:
        spoilt = problem.replace(hidden=hidden.masked_fill(target[..., None] == -100, garbage))
        assert_identical(run(tokenloss.cross_entropy, spoilt, target), expected)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_shows_where_it_is_used(place, bad):
    problem = int8(place, tokens=(3,), frozen=("hidden", "weight"))
    hidden, weight = problem.tensors["hidden"], problem.tensors["weight"]
    hidden[1, 7] = bad
    assert tokenloss.logprobs(problem.lazy(), problem.target).isfinite().tolist() == [1, 0, 1]
    hidden[1, 7], weight[300, 7] = 1, bad
    assert not tokenloss.cross_entropy(problem.lazy(), problem.target % 300).isfinite()


def test_forbidden_classes(place):
    problem = few_likely(place, bias=True)
    bias = problem.tensors["bias"].detach()
    bias[128:256], bias[256:], bias[133] = -math.inf, -1e9, 0
    target = problem.target.where(problem.target < 128, 133)
    check(tokenloss.logprobs, reference.logprobs, problem, target)


def test_a_target_far_below_the_likeliest_class(place):
    problem = few_likely(place)
    check(tokenloss.logprobs, reference.logprobs, problem, problem.target, temperature=0.1)


def test_sampled_gradients(place):
    problem = few_likely(place, grad_samples=512)
    check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.target)


def test_a_divergence_stays_exact():
    teacher = make(HERE, dtype=torch.bfloat16, seed=1)
    found, expected = (
        run(tokenloss.kl_divergence, x, teacher)
        for x in (int8(HERE), make(HERE, dtype=torch.bfloat16))
    )
    assert_identical(found, expected)


def test_compiled():
    problem = int8(HERE)
    options = problem.options

    def loss(hidden, weight):
        return tokenloss.cross_entropy(tokenloss.linear(hidden, weight, **options), problem.target)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with forcing("stream"):  # A small eager call would keep its logits, which rounds differently.
        found, expected = (run(x, *problem.tensors.values()) for x in (compiled, loss))
    torch.testing.assert_close(found, expected)


def test_a_head_under_autocast():
    torch.manual_seed(0)
    head = tokenloss.Head(64, 3000, lazy=True, precision="int8", device=HERE.device)
    hidden, target = torch.randn(9, 64, device=HERE.device), torch.arange(9, device=HERE.device)
    with torch.autocast(HERE.device, torch.bfloat16):
        F.cross_entropy(head(hidden), target).backward()
    weight = head.weight.detach().double().requires_grad_()
    F.cross_entropy(hidden.double() @ weight.T, target).backward()
    assert reference.distance(head.weight.grad, weight.grad) < 4e-3 * weight.grad.norm()


def test_an_unknown_precision():
    with pytest.raises(ValueError, match=r"precision.*fp8"):
        make(HERE, precision="fp8").lazy()
