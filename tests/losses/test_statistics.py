import math

import pytest
import torch

import reference
import tokenloss
from reference import DTYPES, HERE, KINDS, check, given, make, run

SOURCES = ["linear", "dense"]
STATS = ("entropy", "mean_logit", "argmax")


def some_ids(problem):
    """Five ids per token: one is the target, one is repeated, and a few are padding."""
    ids = problem.uniform(0, 301, shape=(*problem.target.shape, 5)).long()
    ids[..., 0], ids[..., 1] = problem.target, ids[..., 2]
    return ids.masked_fill(problem.uniform(shape=ids.shape, seed=5) < 0.2, -1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_logprobs(place, source, dtype, kind):
    problem = make(place, source, dtype, kind)
    check(tokenloss.logprobs, reference.logprobs, problem, problem.ignoring())


@pytest.mark.parametrize("frozen", [(), ("weight", "bias", "up")], ids=["trained", "frozen"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_logprobs_with_every_option(place, schedule, dtype, frozen):
    head = {"bias": True, "rank": 8, "scale": 1.5, "softcap": 12.0, "frozen": frozen}
    problem = make(place, dtype=dtype, classes=320, vocab_size=301, **head)
    options = {"mask": problem.mask(), "ignore_index": 5, "temperature": problem.uniform(0.5, 2)}
    check(tokenloss.logprobs, reference.logprobs, problem, problem.ignoring(5), **options)


@pytest.mark.parametrize("field", ["logsumexp", "logprob", "entropy", "mean_logit", "id_logprobs"])
@pytest.mark.parametrize(
    ("source", "frozen"), [("linear", ()), ("linear", ("weight",)), ("dense", ())], ids=str
)
def test_each_field_is_differentiable_alone(place, source, frozen, field):
    problem = make(place, source, frozen=frozen)
    options = {"stats": STATS, "ids": some_ids(problem), "temperature": 0.7}
    check(
        lambda logits: getattr(tokenloss.token_stats(logits, problem.ignoring(), **options), field),
        lambda logits: reference.token_stats(logits, problem.ignoring(), **options)[field],
        problem,
    )


def check_every_field(problem):
    options = {"mask": problem.mask(), "temperature": problem.uniform(0.5, 2)}
    arguments = tokenloss.token_stats, reference.token_stats, problem, problem.ignoring()
    check(*arguments, stats=STATS, ids=some_ids(problem), **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_every_field_at_once(place, source, dtype, kind):
    check_every_field(make(place, source, dtype, kind))


def test_every_field_under_every_schedule(place, schedule):
    head = {"bias": True, "rank": 8, "scale": 1.5, "softcap": 12.0}
    check_every_field(make(place, classes=320, vocab_size=301, **head))


@pytest.mark.parametrize("stats", [(), ("argmax",), ("entropy",)], ids=str)
@pytest.mark.parametrize("with_target", [False, True])
def test_only_the_fields_asked_for(place, stats, with_target):
    problem = make(place, dtype=torch.bfloat16)
    target = problem.target if with_target else None
    found = check(tokenloss.token_stats, reference.token_stats, problem, target, stats=stats)
    fields = {"logsumexp", *stats, *(["logprob"] if with_target else [])}
    assert found.keys() == fields | {"d_hidden", "d_weight"}


@pytest.mark.parametrize("source", SOURCES)
def test_masked_tokens_and_padded_ids(place, source):
    problem = make(place, source)
    mask, ids = problem.mask(), some_ids(problem)
    found = run(tokenloss.token_stats, problem, problem.target, stats=STATS, ids=ids, mask=mask)
    assert (found["argmax"][~mask] == -1).all()
    assert not found["id_logprobs"][ids == -1].any()
    for name in found.keys() - {"argmax", "d_weight"}:
        assert not found[name][~mask].any(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_argmax_takes_the_first_of_a_tie(place, schedule, source, dtype):
    logits = torch.full((3, 600), -3.0)
    logits[0, [7, 8, 599]] = logits[1, [300, 599]] = -1.0
    problem = given(place, logits, [599, 599, 599], source, dtype)
    stats = tokenloss.token_stats(problem.lazy(), problem.target, stats=("argmax",))
    assert stats.argmax.tolist() == [7, 300, 0]


@pytest.mark.parametrize("source", SOURCES)
def test_without_a_target_a_small_rest_keeps_its_digits_and_ties_count(place, source):
    logits = torch.full((6, 300), -30.0)
    logits[:, 200] = 0
    logits[1:, 201] = torch.tensor([0, -(2.0**-30), -0.6875, -0.703125, -9])  # around half its mass
    logits[3, 202:205] = -1
    problem = given(place, logits, [0] * 6, source, torch.bfloat16)
    found = tokenloss.token_stats(problem.lazy()).logsumexp.detach().cpu()
    logits[:, 200] = -torch.inf
    exact = logits.double().exp().sum(1).log1p()
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("top", [24.0, 50.0, 1024.0])
def test_a_confident_heads_entropy_keeps_its_digits(place, top):
    logits = torch.full((1, 130), top - 24)
    logits[0, 0] = top
    problem = given(place, logits, [0], "linear", torch.bfloat16)
    found = tokenloss.token_stats(problem.lazy(), stats=("entropy",)).entropy
    assert found.item() == pytest.approx(129 * math.exp(-24) * (1 + 24), rel=1e-4, abs=0)


@pytest.mark.parametrize("ban", [-1e12, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("with_target", [False, True])
def test_whole_tiles_banned_by_a_finite_bias(place, ban, with_target):
    problem = make(place, dtype=torch.bfloat16, tokens=(2,), bias=True)
    with torch.no_grad():
        problem.tensors["bias"][100:] = ban
    target = problem.target % 100 if with_target else None
    check(tokenloss.token_stats, reference.token_stats, problem, target, stats=("entropy",))


@pytest.mark.parametrize("classes", [9001, 9216])
def test_ids_all_along_a_long_row(place, classes):
    problem = make(place, "dense", tokens=(1,), classes=classes)
    ids = torch.arange(classes - 1, 0, -67, device=place.device)[None]
    check(tokenloss.token_stats, reference.token_stats, problem, problem.target, ids=ids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_logprob_and_logsumexp_that_cancel(place, schedule, dtype):
    """Their sum is the target's logit, so the softmax drops out of the gradient."""
    problem = make(place, dtype=dtype)

    def ours(logits, target):
        stats = tokenloss.token_stats(logits, target)
        return stats.logprob + stats.logsumexp

    def formula(logits, target):
        stats = reference.token_stats(logits, target)
        return stats["logprob"] + stats["logsumexp"]

    check(ours, formula, problem, problem.target)


def gradient_of(function):
    """The gradient of a weighted sum of `function`, as a differentiable result."""

    def gradient(leaf, *args):
        result = function(leaf, *args)
        weights = torch.linspace(-1, 2, result.numel()).to(result).view_as(result)
        return torch.autograd.grad((weights * result**2).sum(), leaf, create_graph=True)[0]

    return gradient


def test_second_derivatives_of_plain_logprobs():
    problem = make(HERE, "dense")
    arguments = problem.tensors["logits"], problem.ignoring()
    check(gradient_of(tokenloss.logprobs), gradient_of(reference.logprobs), *arguments)


@pytest.mark.parametrize("loss", ["logprobs", "cross_entropy"])
@pytest.mark.parametrize("source", SOURCES)
def test_second_derivatives_are_refused_but_for_existing_logprobs(schedule, source, loss):
    problem = make(HERE, source, softcap=12.0)
    name, leaf = next(iter(problem.tensors.items()))

    def around(leaf):
        others = {key: tensor.detach().to(leaf) for key, tensor in problem.tensors.items()}
        return reference.Problem(others | {name: leaf}, problem.options, problem.target)

    ours = gradient_of(lambda leaf: getattr(tokenloss, loss)(around(leaf).lazy(), problem.target))
    formula = gradient_of(
        lambda leaf: getattr(reference, loss)(around(leaf).full(), problem.target)
    )
    if (source, loss) == ("dense", "logprobs"):
        check(ours, formula, leaf)
    else:
        with pytest.raises(RuntimeError, match="create_graph"):
            run(ours, leaf)


@pytest.mark.parametrize("with_ids", [False, True], ids=["", "ids"])
@pytest.mark.parametrize("with_target", [False, True], ids=["", "target"])
@pytest.mark.parametrize(
    ("source", "dtype", "options"),
    [
        ("dense", torch.float32, {}),
        ("linear", torch.float32, {}),
        ("linear", torch.bfloat16, {}),
        ("linear", torch.float16, {}),
        ("linear", torch.bfloat16, {"precision": "int8"}),
    ],
    ids=str,
)
def test_a_logit_of_inf(place, source, dtype, options, with_target, with_ids):
    """The infinite class is the target, shares its tile, is one of the ids, or is none of these."""
    problem = make(place, source, dtype, tokens=(4,), bias=True, **options)
    name = "logits" if source == "dense" else "bias"
    target = problem.target.new_tensor([5, 6, 200, 300]) if with_target else None
    ids = problem.target.new_tensor([[1], [2], [5], [299]]) if with_ids else None
    cases = [
        {5: math.inf},
        {5: math.inf, 7: math.inf, 290: -math.inf},
        {5: math.inf, 290: math.nan},
    ]
    for entries in cases:
        values = problem.tensors[name].detach().clone()
        for column, value in entries.items():
            values[..., column] = value
        changed = problem.replace(**{name: values})
        found = tokenloss.token_stats(changed.lazy(), target, ids=ids)
        exact = changed.full().double()
        reference.assert_identical(found.logsumexp.double(), exact.logsumexp(-1))
        assert all(x is None or x.isnan().all() for x in (found.logprob, found.id_logprobs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_that_overflows_spares_the_other_rows(place, dtype):
    problem = make(place, dtype=dtype, tokens=(3,))
    hidden, weight = (x.detach().clone() for x in problem.tensors.values())
    hidden[:, 0], weight[:, 0] = 0, 0
    hidden[1, 0] = weight[200, 0] = 1e30
    logits = problem.replace(hidden=hidden, weight=weight).lazy()
    expected = (hidden.double() @ weight.double().T).logsumexp(-1).float()
    for found in logits.logsumexp(-1), tokenloss.token_stats(logits, problem.target).logsumexp:
        assert found[1] == math.inf
        torch.testing.assert_close(found[::2], expected[::2].to(found.dtype))


def test_the_largest_finite_logit_has_a_finite_logsumexp(place):
    largest = torch.finfo(torch.float32).max
    logits = reference.given(place, [[0.0, largest, -largest]], [0]).lazy()
    assert tokenloss.token_stats(logits).logsumexp.item() == largest
