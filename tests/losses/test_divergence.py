"""Soft targets and divergences, against formulas on materialised logits."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given as for_all
from hypothesis import strategies as st

import reference
import tokenloss
from losses.teachers import (
    CPU,
    FEW,
    formula,
    teach,
)
from meters import Meter, extra_bytes, least_budget, matmuls
from properties import repeatable
from reference import assert_identical, check, given, make, run
from schedules import SCHEDULES, forcing
from tokenloss import TopK
from tokenloss.compat import LogSoftmaxLoss

GPU = SimpleNamespace(device="cuda", backend="triton")
INF, MIB = math.inf, 2**20
TWO = {"tokens": (2,), "classes": 37}


# Formulas


LOSSES = {
    "soft": tokenloss.soft_cross_entropy,
    "forward": tokenloss.kl_divergence,
    "reverse": partial(tokenloss.kl_divergence, reverse=True),
    "js": partial(tokenloss.js_divergence, beta=0.3),
    "tv": tokenloss.total_variation,
}
DIVERGENCES = [name for name in LOSSES if name != "soft"]
every_loss = pytest.mark.parametrize("name", LOSSES)
every_divergence = pytest.mark.parametrize("name", DIVERGENCES)
every_source = pytest.mark.parametrize("source", ["linear", "dense"])


def ours(name, student, *teacher, **options):
    """A cached teacher comes as its two tensors, which `check` can convert and watch."""
    return LOSSES[name](student, TopK(*teacher) if len(teacher) == 2 else teacher[0], **options)


def verify(name, student, teacher, **options):
    return check(partial(ours, name), partial(formula, name), student, *teacher, **options)


def compute(name, student, teacher, **options):
    return run(partial(ours, name), student, *teacher, **options)


def with_teacher(name, teacher):
    """A loss that takes a target like any other, and has no use for it."""

    def loss(student, target, **options):
        lazy = [part.lazy() if isinstance(part, reference.Problem) else part for part in teacher]
        return ours(name, student, *lazy, **options)

    return loss


def pairs(*forms):
    """Each loss with each of these teachers. Soft targets are always a tensor."""
    cases = [(name, form) for name in DIVERGENCES for form in forms]
    return pytest.mark.parametrize(("name", "form"), [("soft", "tensor"), *cases])


# One case for each path through the code, for what does not depend on the divergence.
PATHS = [("soft", "tensor"), ("forward", "plain head"), ("js", "tensor"), ("reverse", "cached")]
every_path = pytest.mark.parametrize(("name", "form"), PATHS)


def spoil(argument, mask, fill):
    """The argument with `fill` in each masked row."""
    if isinstance(argument, reference.Problem):
        key = "logits" if "logits" in argument.tensors else "hidden"
        return argument.replace(**{key: spoil(argument.tensors[key], mask, fill)})
    return argument.detach().where(mask[..., None], fill if argument.is_floating_point() else 9999)


# Values and gradients


@pairs("tensor", "cached")
@every_source
def test_each_loss(place, source, name, form):
    # With few tokens, one rounding of one row's sum can decide the comparison with eager.
    tokens = (2,) if reference.interpreted(place) else (32,)
    student = make(place, source, tokens=tokens, classes=37)
    verify(name, student, teach(name, student, form), reduction="none")


@every_path
def test_each_schedule(place, schedule, name, form):
    student = make(place, tokens=(2,), classes=259)  # two slabs
    verify(name, student, teach(name, student, form))


def test_two_heads_in_two_chunks(place):
    student = make(place, tokens=(17,), classes=37)
    with forcing("stream"):
        verify("forward", student, teach("forward", student, "plain head"))


@pairs("tensor", "dense", "head", "padded adapter", "cached")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_option_together(schedule, reduction, name, form):
    student = make(CPU, bias=True, rank=8, scale=0.7, softcap=12.0, vocab_size=290)
    options = {
        "mask": student.mask(),
        "token_weight": student.uniform(-1, 2).requires_grad_(),
        "temperature": student.uniform(0.5, 2, seed=4),
    }
    verify(name, student, teach(name, student, form), reduction=reduction, **options)


@pytest.mark.parametrize(
    ("name", "form"),
    [("soft", "tensor"), ("forward", "head"), ("reverse", "dense"), ("tv", "padded adapter")],
)
@every_source
def test_options_reach_the_kernels(place, source, name, form):
    student = make(place, source, bias=True, rank=8, scale=0.7, softcap=12.0, vocab_size=30, **FEW)
    mask = torch.tensor([[True, False], [True, True]], device=place.device)
    options = {"token_weight": student.uniform(-1, 2), "temperature": student.uniform(0.5, 2)}
    found = verify(name, student, teach(name, student, form), mask=mask, **options)
    padding = found["d_weight"][30:] if source == "linear" else found["d_logits"][..., 30:]
    assert not padding.any()


@pairs("tensor", "plain head", "cached")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@every_source
def test_dtypes(source, dtype, name, form):
    student = make(CPU, source, dtype)
    verify(name, student, teach(name, student, form))


@every_path
@every_source
def test_bfloat16_on_each_backend(place, source, name, form):
    student = make(place, source, torch.bfloat16, **TWO)
    verify(name, student, teach(name, student, form))


@pytest.mark.parametrize("form", ["tensor", "plain head", "cached"])
@pytest.mark.parametrize("theirs", [*reference.DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_source
def test_the_teacher_has_its_own_dtype(source, dtype, theirs, form):
    student = make(CPU, source, dtype)
    verify("forward", student, teach("forward", student, form, dtype=theirs))


@every_path
@pytest.mark.parametrize("bias", [False, True])
def test_autocast(schedule, bias, name, form):
    student = make(CPU, bias=bias)
    verify(name, student, teach(name, student, form), autocast=torch.bfloat16)


@pairs("tensor", "plain head", "cached")
@pytest.mark.parametrize("kind", ["flat", "negative"])
@every_source
def test_flat_and_very_negative_logits(source, kind, name, form):
    student = make(CPU, source, kind=kind)
    verify(name, student, teach(name, student, form, kind), reduction="none")


@every_loss
def test_a_row_of_several_tiles(place, name):
    student = make(place, "dense", kind="negative", tokens=(1,), classes=9001)
    verify(name, student, teach(name, student, kind="negative"))


@repeatable(40)
@for_all(
    name=st.sampled_from(DIVERGENCES),
    form=st.sampled_from(["tensor", "dense", "head", "padded adapter", "cached"]),
    source=st.sampled_from(["linear", "dense"]),
    schedule=st.sampled_from(SCHEDULES),
    tokens=st.lists(st.integers(1, 6), max_size=3).map(tuple),
    classes=st.integers(20, 700),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    masked=st.booleans(),
)
def test_any_shape(name, form, source, schedule, tokens, classes, masked, **options):
    """In float64, since the fp32 error of a lone token is luck, for eager PyTorch too."""
    student = make(CPU, source, torch.float64, tokens=tokens, classes=classes)
    teacher, mask = teach(name, student, form), student.mask() if masked else None
    expected = run(
        partial(formula, name), student, *teacher, materialize=True, mask=mask, **options
    )
    with forcing(schedule):
        found = compute(name, student, teacher, mask=mask, **options)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-11)


@every_source
def test_the_endpoints_of_beta_are_the_two_kls(place, source):
    student = given(place, [[0.0, 0.0]], [0], source)
    teacher = torch.tensor([[0.9, 0.1]], device=place.device).log()
    for beta, name, expected in (0, "forward", 0.3681), (1, "reverse", 0.5108):
        found = run(tokenloss.js_divergence, student, teacher, beta=beta)
        assert found["value"].item() == pytest.approx(expected, abs=5e-5)
        assert_identical(found, compute(name, student, (teacher,)))


def test_distributions_with_nothing_in_common(place):
    student = given(place, [[0.0, -INF]], [0])
    teacher = torch.tensor([[-INF, 0.0]], device=place.device)
    assert run(tokenloss.js_divergence, student, teacher)["value"].item() == pytest.approx(
        math.log(2)
    )
    assert verify("tv", student, (teacher,))["value"] == 1
    for name in "forward", "reverse":
        assert compute(name, student, (teacher,))["value"] == INF


@every_divergence
def test_a_perfect_student_has_nothing_to_learn(place, name):
    student = make(place, "dense", **TWO)
    found = compute(name, student, (student.tensors["logits"],), upstream=1.0)
    assert found["value"].abs() < 1e-7
    assert found["d_logits"].abs().max() < 1e-7


# Numerics


@pairs("tensor")
@every_source
def test_forbidden_classes(place, source, name, form):
    """On both sides, and on whichever side alone leaves the divergence finite."""
    logits = make(place, "dense", **TWO).tensors["logits"].detach()
    teacher = logits.flip(1)
    logits[:, :9] = teacher[:, :9] = -INF
    if name not in ("soft", "forward"):
        logits[:, 20:25] = -INF
    if name != "reverse":
        teacher[:, 30:] = -INF
    teacher = teacher.softmax(-1) if name == "soft" else teacher
    found = verify(name, given(place, logits, [9, 9], source), (teacher,), reduction="none")
    assert all(result.isfinite().all() for result in found.values())


@every_loss
def test_all_classes_forbidden_but_one(place, name):
    logits = torch.full((1, 9001), -INF, device=place.device)
    logits[0, 4500] = -3.0
    teacher = logits.softmax(-1) if name == "soft" else logits + 7
    found = compute(name, given(place, logits, [0]), (teacher,))
    assert found["value"].abs() < 1e-7
    assert (found["d_logits"].abs() < 1e-7).all()


@pairs("tensor", "cached")
def test_a_low_temperature(place, name, form):
    student = make(place, "dense", **TWO)
    verify(name, student, teach(name, student, form), temperature=0.05, reduction="none")


@pairs("tensor")
def test_a_loss_of_hundreds_of_nats(place, name, form):
    logits = torch.tensor([[-155.0, 65.0, 0.0], [65.0, 64.0, -155.0]], device=place.device)
    teacher = logits.flip(0).softmax(-1) if name == "soft" else logits.flip(0)
    verify(name, given(place, logits, [0, 0]), (teacher,), reduction="none")


@pytest.mark.parametrize("name", ["soft", "forward", "tv"])
def test_a_confident_student_keeps_its_small_loss_and_gradient(place, name):
    teacher = torch.tensor([[1.0, 0.0]], device=place.device)
    teacher = teacher if name == "soft" else teacher.log()
    found = compute(name, given(place, [[20.0, 0.0]], [0]), (teacher,), upstream=1.0)
    tail = math.exp(-20)
    assert found["value"].item() == pytest.approx(tail, rel=1e-4, abs=0)
    assert found["d_logits"][0, 1].item() == pytest.approx(tail, rel=1e-4, abs=0)
    if name != "tv":  # whose slope of 1/2 at the certain class cancels in fp32, as in eager PyTorch
        assert found["d_logits"][0, 0].item() == pytest.approx(-tail, rel=1e-4, abs=0)


@pytest.mark.parametrize("name", ["forward", "reverse", "js"])
def test_confident_rows_keep_their_digits_among_others(place, name):
    """The kernel takes another path from a lead of 6.93 on."""
    leads = torch.tensor([20.0, 7.0, 6.9, 1.0], device=place.device)
    logits, teacher = (torch.stack([x, 0 * x], 1) for x in (leads, leads + 1))
    found = compute(name, given(place, logits, [0] * 4), (teacher,), reduction="none", upstream=1.0)
    leaf = logits.double().requires_grad_()
    value = formula(name, leaf, teacher.double(), reduction="none")
    value.sum().backward()
    for field, exact in (("value", value.detach()), ("d_logits", leaf.grad)):
        torch.testing.assert_close(found[field][:2].double(), exact[:2], rtol=1e-4, atol=0)
        torch.testing.assert_close(found[field].double(), exact, rtol=0, atol=2**-21)


def nearly(student):
    """A teacher at a KL of about 1e-4 from the student."""
    key = "logits" if "logits" in student.tensors else "weight"
    values = student.tensors[key].detach()
    reach = 0.03 if key == "logits" else 0.03 / values.shape[-1] ** 0.5
    noise = student.uniform(-reach, reach, shape=values.shape)
    return (student.replace(**student.tensors | {key: (values + noise).to(values.dtype)}),)


@every_divergence
@every_source
def test_near_agreement(place, source, name):
    student = make(place, source, tokens=(4,))
    assert 2e-5 < formula("forward", student.full(), nearly(student)[0].full()) < 5e-4
    verify(name, student, nearly(student), reduction="none")


@every_divergence
@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_near_agreement_in_each_schedule(schedule, dtype, name):
    student = make(CPU, dtype=dtype)
    verify(name, student, nearly(student), upstream=1024.0)


@every_path
def test_small_gradients_survive_an_fp16_loss_scale(schedule, name, form):
    student = make(CPU, dtype=torch.float16, kind="flat", tokens=(64,), classes=2003)
    teacher = teach(name, student, form, "flat")
    verify(name, student, teacher, normalizer=4096, upstream=65_536 - 32.0)


def test_many_chunks_add_no_error_to_the_weight_gradient():
    student = make(CPU, dtype=torch.bfloat16, tokens=(2048,), classes=101)
    loss = with_teacher("forward", teach("forward", student))
    student.options["memory_budget"] = least_budget(loss, student) + 20_000
    verify("forward", student, teach("forward", student))


# Soft targets


@pytest.mark.parametrize("dtype", [*reference.DTYPES, torch.float64], ids=str)
def test_probs_are_any_numbers_in_any_dtype(place, dtype):
    backend = "auto" if dtype == torch.float64 else place.backend  # the kernels refuse float64
    student = make(place, "dense", backend=backend, **FEW)
    probs = student.uniform(-1, 2, shape=(2, 2, 37)).to(dtype)
    verify("soft", student, (probs,), reduction="none")


@every_source
def test_probs_that_do_not_sum_to_one(place, source):
    probs = torch.tensor([[0.25, 0.25]], device=place.device)
    found = compute("soft", given(place, [[0.0, 0.0]], [0], source), (probs,))
    assert found.pop("value").item() == pytest.approx(math.log(2) / 2)
    assert all(gradient.abs().max() < 1e-7 for gradient in found.values())


def test_probs_may_cover_the_padding_which_is_not_read(place):
    student = make(place, "dense", vocab_size=30, **TWO)
    (probs,) = teach("soft", student)
    padded = torch.nn.functional.pad(probs, (0, 7), value=math.nan)
    found = compute("soft", student, (padded,))
    torch.testing.assert_close(found, compute("soft", student, (probs,)))


def specforge(logits, probs, mask):
    return -(mask * probs * reference.widen(logits).log_softmax(-1)).sum(2).mean()


def check_specforge(device, tokens, classes):
    generator = torch.Generator().manual_seed(0)
    logits, probs = torch.randn(2, 1, tokens, classes, generator=generator).to(device)
    mask = (torch.rand(1, tokens, 1, generator=generator) < 0.7).to(device)
    before = logits.clone()
    found = run(LogSoftmaxLoss.apply, logits.requires_grad_(), probs, mask, upstream=1.0)
    expected = run(specforge, logits, probs, mask, upstream=1.0)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(logits, before)


@pytest.mark.parametrize(("tokens", "classes"), [(1024, 16_000), (8, 151_936)])
def test_specforges_own_check(tokens, classes):
    check_specforge("cpu", tokens, classes)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_specforges_mean_is_over_all_positions(dtype):
    student = make(CPU, "dense", torch.bfloat16)
    mask = student.mask()[..., None].to(dtype)
    check(LogSoftmaxLoss.apply, specforge, student.tensors["logits"], *teach("soft", student), mask)


# Cached teachers


@every_divergence
def test_padding_in_a_cached_teacher_is_not_read(place, name):
    student = make(place, "dense", **FEW)
    ids, listed = teach(name, student, "cached")
    ids[0, 0, 3:] = ids[0, 1, 1] = ids[1, 0] = -1
    found = verify(name, student, (ids, listed), reduction="none")
    padded = ids, listed.masked_fill(ids == -1, math.nan)
    assert_identical(compute(name, student, padded, reduction="none"), found)


@every_divergence
@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_a_cache_of_every_class_is_the_whole_teacher(name, dtype):
    """Both rest buckets are empty, whichever way the stored logprobs were rounded."""
    student = make(CPU, "dense", classes=7)
    (teacher,) = teach(name, student, kind="flat")
    cached = tokenloss.top_k(teacher, 7).to(dtype)
    found = run(LOSSES[name], student, cached, reduction="none")
    expected = compute(name, student, (teacher,), reduction="none")
    if name == "tv":  # rounding may flip the sign of a small gap
        assert found.pop("d_logits").isfinite().all()
        del expected["d_logits"]
    roundings = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=roundings, atol=roundings)


@every_divergence
@every_source
def test_a_teacher_with_an_empty_rest_gives_no_nan(place, source, name):
    student = make(place, source, **TWO)
    ids = torch.tensor([[3, -1], [4, 5]], device=place.device)
    listed = torch.tensor([[0.0, 0.0], [0.0, -INF if name != "reverse" else -30]]).to(ids.device)
    found = (compute if name == "reverse" else verify)(name, student, (ids, listed))
    assert all(result.isfinite().all() for result in found.values())


@pytest.mark.parametrize("name", ["reverse", "js", "tv"])
def test_a_student_with_an_empty_rest(place, name):
    student = given(place, [[1.0, -INF, 0.0, -INF]], [0])
    ids = torch.tensor([[2, 0, 1]], device=place.device)
    verify(name, student, (ids, torch.tensor([[0.4, 0.3, 0.1]], device=place.device).log()))


@every_divergence
def test_a_tiny_rest_of_the_student_keeps_its_digits(place, name):
    student = given(place, [[40.0, 39.0, 0.0, 1.0]], [0])
    ids = torch.tensor([[0, 1]], device=place.device)
    verify(name, student, (ids, torch.tensor([[0.4, 0.3]], device=place.device).log()))


def test_a_repeated_id_counts_once():
    student = make(CPU)
    teacher = teach("forward", student, "cached")
    repeated = [torch.cat([part, part[..., :2]], -1) for part in teacher]
    found = compute("forward", student, repeated)
    torch.testing.assert_close(found, compute("forward", student, teacher))


@every_divergence
def test_more_classes_in_the_cache_come_closer_from_below(name):
    student = make(CPU, dtype=torch.float64)
    (teacher,) = teach(name, student)
    teachers = [*(tokenloss.top_k(teacher, k) for k in (1, 4, 64)), teacher]
    losses = [LOSSES[name](student.lazy(), each, reduction="none") for each in teachers]
    assert (torch.stack(losses).diff(dim=0) > -1e-9).all()


# Masks and reductions


@every_path
@pytest.mark.parametrize("student", ["dense", "skipping", "not skipping"])
def test_garbage_under_the_mask_leaves_no_trace(place, student, name, form):
    options = {"source": "dense"} if student == "dense" else {"skip_masked": student == "skipping"}
    student = make(place, **options, **FEW)
    teacher = teach(name, student, form)
    mask = torch.tensor([[False, True], [True, False]], device=place.device)
    expected = compute(name, student, teacher, mask=mask)
    fill = torch.tensor([math.nan, -INF], device=place.device)[:, None]  # one masked row each
    spoilt = [spoil(part, mask, fill) for part in teacher]
    assert_identical(compute(name, spoil(student, mask, fill), spoilt, mask=mask), expected)


@every_path
@pytest.mark.parametrize("skip_masked", [True, False])
def test_garbage_in_each_schedule(schedule, skip_masked, name, form):
    student = make(CPU, skip_masked=skip_masked)
    teacher, mask = teach(name, student, form), student.mask()
    per_token = {"token_weight": student.uniform(), "temperature": student.uniform(0.5, 2)}
    expected = verify(name, student, teacher, mask=mask, **per_token)
    spoilt = [spoil(part, mask, math.nan) for part in (student, *teacher)]
    per_token = {key: values.where(mask, math.nan) for key, values in per_token.items()}
    assert_identical(compute(name, spoilt[0], spoilt[1:], mask=mask, **per_token), expected)


@pairs("tensor", "cached")
@pytest.mark.parametrize("side", ["student", "teacher"])
def test_a_nan_in_a_live_row_shows_in_that_row_alone(place, side, name, form):
    student = make(place, "dense", **TWO)
    teacher = teach(name, student, form)
    (student.tensors["logits"] if side == "student" else teacher[-1]).detach()[0, 2] = math.nan
    found = compute(name, student, teacher, reduction="none")
    assert found["value"].isnan().tolist() == [True, False]
    assert found["d_logits"].isnan().any(1).tolist() == [True, False]


@every_path
@pytest.mark.parametrize("normalizer", [None, 0])
@pytest.mark.parametrize("tokens", [(2, 2), (2, 0)], ids=["all masked", "no tokens"])
@every_source
def test_nothing_to_learn_from(place, source, tokens, normalizer, name, form):
    student = make(place, source, tokens=tokens, classes=37)
    mask = torch.zeros(tokens, device=place.device)
    found = compute(name, student, teach(name, student, form), mask=mask, normalizer=normalizer)
    assert len(found) == 1 + len(student.tensors)
    assert not any(result.any() for result in found.values())


@every_path
def test_micro_batches_add_up_to_one_batch(name, form):
    student = make(CPU, tokens=(8,))
    teacher = teach(name, student, form)

    def in_parts(*arguments):
        parts = [[whole[part] for whole in arguments] for part in (slice(1), slice(1, 8))]
        return sum(ours(name, *part, normalizer=torch.tensor(8)) for part in parts)

    check(in_parts, partial(formula, name), student, *teacher)


# Autograd and layout


@every_path
@pytest.mark.parametrize("frozen", [("weight",), ("hidden",), ("hidden", "weight")], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_partial_gradients(schedule, reduction, frozen, name, form):
    student = make(CPU, frozen=frozen)
    verify(name, student, teach(name, student, form), reduction=reduction)


@every_path
@every_source
def test_a_second_backward_gives_the_same_gradient(schedule, source, name, form):
    student = make(CPU, source)
    loss = 3 * with_teacher(name, teach(name, student, form))(student.lazy(), None)
    leaves = list(student.tensors.values())
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    torch.testing.assert_close(list(torch.autograd.grad(loss, leaves)), kept)
    assert_identical(list(first), kept)


@every_divergence
@pytest.mark.parametrize("form", ["tensor", "cached"])
def test_second_derivatives_are_refused(name, form):
    student = make(CPU, "dense", torch.float64, **FEW)
    logits, teacher = student.tensors["logits"], teach(name, student, form)
    loss = ours(name, logits, *teacher)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, logits, create_graph=True)


@pytest.mark.parametrize("form", ["tensor", "head", "cached"])
def test_a_teacher_gets_no_gradient(form):
    student = make(CPU, frozen=("hidden", "weight"))
    teacher = teach("forward", student, form)
    if form != "head":
        teacher[-1].requires_grad_()
    assert not compute("forward", student, teacher)["value"].requires_grad


def test_a_head_can_teach_itself(schedule):
    def against_itself(loss, hidden, weight, project):
        return loss("reverse", project(hidden[:, 1:], weight), project(hidden[:, :-1], weight))

    fused = partial(against_itself, ours, project=tokenloss.linear)
    plain = partial(against_itself, formula, project=torch.nn.functional.linear)
    check(fused, plain, *make(CPU).tensors.values())


@pytest.mark.parametrize("name", ["soft", "forward"])
@pytest.mark.parametrize("layout", ["sliced", "transposed", "expanded"])
def test_strides(place, layout, name):
    def strided(values):
        if layout == "sliced":
            return torch.cat([values, values], 1)[:, :2]
        return values.mT.contiguous().mT if layout == "transposed" else values[:1].expand_as(values)

    student = make(place, "dense", **FEW)
    teacher = strided(*teach(name, student))
    verify(name, student.replace(logits=strided(student.tensors["logits"])), (teacher,))


@pytest.mark.parametrize(("name", "form"), [("soft", "tensor"), ("js", "plain head")])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_overwrite_puts_the_gradient_in_the_logits(place, reduction, name, form):
    student = make(place, "dense", **TWO)
    teacher = teach(name, student, form)
    expected = compute(name, student, teacher, reduction=reduction, upstream=3.0)["d_logits"]
    teacher = teacher[0].lazy() if form == "plain head" else teacher[0]
    logits = student.tensors["logits"].clone()
    reusable = tokenloss.dense(logits, overwrite=True, backend=place.backend)
    loss = 3 * LOSSES[name](reusable, teacher, reduction=reduction).sum()
    arrived = []
    logits.grad_fn.register_prehook(arrived.extend)
    loss.backward(retain_graph=True)
    torch.testing.assert_close(student.tensors["logits"].grad, expected)
    assert arrived[0].data_ptr() == logits.data_ptr()
    with pytest.raises(RuntimeError):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "form", "reduction"),
    [
        ("soft", "tensor", "mean"),
        ("js", "tensor", "none"),
        ("forward", "plain head", "none"),
        ("reverse", "cached", "mean"),
    ],
)
def test_compiled_with_a_mask(reduction, name, form):
    def loss(hidden, weight, *teacher, mask):
        teacher = (tokenloss.linear(*teacher),) if form == "plain head" else teacher
        student = tokenloss.linear(hidden, weight)
        return ours(name, student, *teacher, mask=mask, reduction=reduction)

    student = make(CPU)
    teacher = teach(name, student, form)
    teacher = [part.detach() for part in teacher[0].tensors.values()] if "head" in form else teacher
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    arguments, mask = (*student.tensors.values(), *teacher), student.mask()
    found = run(compiled, *arguments, mask=mask)
    torch.testing.assert_close(found, run(loss, *arguments, mask=mask))


# Costs


@pairs("tensor", "plain head", "cached")
def test_no_matmul_is_wasted(name, form):
    theirs = form == "plain head"  # of the same width
    for frozen, expected in ((), 3), (("weight",), 2), (("hidden",), 2):
        student = make(CPU, tokens=(100,), width=64, frozen=frozen)
        loss = with_teacher(name, teach(name, student, form))
        assert matmuls(loss, student) == expected + theirs
    with torch.no_grad():
        assert matmuls(loss, student) == 1 + theirs


def test_matmuls_of_each_schedule_with_and_without_a_mask(schedule):
    student = make(CPU, width=64)
    loss, mask = with_teacher("js", teach("js", student, "plain head")), student.mask()
    expected = 6 if schedule == "recompute" else 4
    assert matmuls(loss, student) == expected
    assert matmuls(loss, student, mask=mask) == pytest.approx(
        expected * mask.double().mean().item()
    )


@pytest.mark.parametrize(("name", "form"), [*PATHS, ("reverse", "padded adapter")])
@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.float32, "none"), (torch.bfloat16, "mean")], ids=str
)
def test_the_budget_holds(dtype, reduction, name, form):
    student = make(CPU, dtype=dtype, tokens=(2, 40), width=16, classes=4099)  # 1.3 MiB of logits
    loss = with_teacher(name, teach(name, student, form, k=32))
    options = {"reduction": reduction, "mask": student.uniform() < 0.9}
    least = least_budget(loss, student, **options)
    assert least < MIB
    for budget in least + MIB // 2, 6 * MIB:
        student.options["memory_budget"] = budget
        assert extra_bytes(loss, student, **options) <= budget


def test_the_budget_covers_a_long_cache():
    student = make(CPU, tokens=(256,), width=16, classes=1031)
    loss = with_teacher("js", teach("js", student, "cached", k=128))
    budget = student.options["memory_budget"] = least_budget(loss, student) + MIB // 4
    assert extra_bytes(loss, student) <= budget


def test_a_sliced_teacher_is_not_copied():
    student = make(CPU, tokens=(2, 50), width=16, classes=4099, memory_budget=MIB)
    sliced = torch.zeros(2, 51, 4099)[:, :-1]
    assert extra_bytes(with_teacher("forward", (sliced,)), student) <= MIB


def test_the_students_options_govern_a_lazy_teacher():
    student = make(CPU, "dense", tokens=(400,), classes=4099)
    (teacher,) = teach("forward", student, "plain head")
    expected = compute("forward", student, (teacher,))
    teacher.options |= {"memory_budget": 1, "skip_masked": False, "backend": "triton"}
    assert_identical(compute("forward", student, (teacher,)), expected)


def test_soft_targets_on_logits_allocate_little_but_the_gradient():
    student = make(CPU, "dense", torch.bfloat16, tokens=(1024,), classes=16_000)
    logits, (probs,) = student.tensors["logits"], teach("soft", student)
    with Meter() as meter:
        tokenloss.soft_cross_entropy(logits, probs).backward()
    assert meter.peak < 2 * logits.nbytes


# Refusals

LOGITS = torch.zeros(2, 3, 5)
IDS, LISTED = torch.tensor([0, 1]).expand(2, 3, 2), torch.full((2, 3, 2), -2.0)


@pytest.mark.parametrize("name", ["soft", "forward"])
@pytest.mark.parametrize(
    ("teacher", "options", "error", "message"),
    [
        (torch.zeros(2, 3, 6), {}, ValueError, "6 classes.* 5.*vocab_size"),
        (torch.zeros(2, 3, 1), {}, ValueError, "vocab_size"),
        (torch.zeros(2, 4, 5), {}, ValueError, r"\(2, 4\).*\(2, 3\)"),
        (torch.zeros(2, 5, 3), {}, ValueError, "last axis"),
        (torch.zeros(5), {}, ValueError, "token axes"),
        (LOGITS.long(), {}, TypeError, "(teacher|probs) .*int64"),
        (None, {}, TypeError, "(teacher|probs) .*None"),
        (LOGITS, {"temperature": 0}, ValueError, "temperature"),
        (LOGITS, {"temperature": torch.ones(2, 3).requires_grad_()}, ValueError, "temperature"),
        (LOGITS, {"mask": torch.ones(3, 2)}, ValueError, "mask"),
        (LOGITS, {"token_weight": torch.ones(3)}, ValueError, "token_weight"),
        (LOGITS, {"reduction": "batchmean"}, ValueError, "reduction.*batchmean"),
        (LOGITS, {"reduction": "sum", "normalizer": 2}, ValueError, "normalizer"),
    ],
)
def test_bad_arguments(name, teacher, options, error, message):
    with pytest.raises(error, match=message):
        LOSSES[name](LOGITS, teacher, **options)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (TopK(IDS + 4, LISTED), "teacher.ids holds 5"),
        (TopK(IDS - 2, LISTED), "teacher.ids holds -2"),
        (TopK(IDS[:1], LISTED[:1]), "teacher.ids .*shape"),
        (TopK(IDS, LISTED.exp()), "teacher.logprobs .*log_softmax"),
        (tokenloss.linear(torch.zeros(2, 3, 4), torch.zeros(6, 4)), "vocab_size"),
    ],
)
def test_bad_teachers(teacher, message):
    with pytest.raises(ValueError, match=message):
        tokenloss.kl_divergence(LOGITS, teacher)


@pytest.mark.parametrize("beta", [-0.1, 1.1, math.nan])
def test_beta_is_between_zero_and_one(beta):
    with pytest.raises(ValueError, match="beta"):
        tokenloss.js_divergence(LOGITS, LOGITS, beta=beta)


def test_probs_that_want_a_gradient_are_refused():
    with pytest.raises(ValueError, match=r"probs\.detach"):
        tokenloss.soft_cross_entropy(LOGITS, LOGITS.clone().requires_grad_())


def test_a_teacher_that_changed_is_refused():
    weight = torch.zeros(5, 4)
    teacher = tokenloss.linear(torch.zeros(2, 3, 4), weight)
    weight += 1
    with pytest.raises(RuntimeError, match="in place"):
        tokenloss.kl_divergence(LOGITS, teacher)


@pytest.mark.parametrize("form", ["tensor", "plain head"])
def test_a_teacher_that_changes_before_backward_is_refused(schedule, form):
    student = make(CPU)
    (teacher,) = teach("forward", student, form)
    losses = with_teacher("forward", (teacher,))(student.lazy(), None, reduction="none")
    (teacher if form == "tensor" else teacher.tensors["weight"]).detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        losses.sum().backward()


# Real sizes. Float64 logits take under 0.4 GB, and a formula holds about a dozen.

QWEN = {"tokens": (2, 131), "width": 320, "classes": 151_936}
GPT2 = {"tokens": (3, 267), "width": 768, "classes": 50_257}


@pytest.fixture
def card():
    """Other test processes share it."""
    yield GPU
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pairs("plain head", "cached")
def test_a_real_head(card, name, form):
    student = make(card, dtype=torch.bfloat16, **QWEN)
    verify(name, student, teach(name, student, form, k=20), mask=student.mask())


@pytest.mark.gpu
@every_loss
def test_real_logits(card, name):
    student = make(card, "dense", torch.bfloat16, **GPT2)
    verify(name, student, teach(name, student), reduction="none")


@pytest.mark.gpu
def test_real_schedules_near_agreement(card, schedule):
    student = make(card, dtype=torch.bfloat16, **GPT2)
    verify("forward", student, nearly(student))


@pytest.mark.gpu
def test_a_real_fp16_loss_scale(card):
    student = make(card, dtype=torch.float16, kind="flat", tokens=(1024,), classes=32_000)
    teacher = teach("forward", student, "plain head", "flat")
    verify("forward", student, teacher, normalizer=4096, upstream=65_536.0)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "classes"), [(1024, 16_000), (256, 151_936)])
def test_specforges_own_check_on_a_gpu(card, tokens, classes):
    check_specforge(card.device, tokens, classes)


@pytest.mark.gpu
@every_path
def test_a_real_budget_holds(card, name, form):
    student = make(card, dtype=torch.bfloat16, **QWEN)
    loss = with_teacher(name, teach(name, student, form, k=20))
    options = {"mask": student.mask()}
    least = least_budget(loss, student, **options)
    for budget in least + 32 * MIB, least + 256 * MIB:
        student.options["memory_budget"] = budget
        assert extra_bytes(loss, student, **options) <= budget


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["tensor", "cached"])
def test_a_teacher_may_stay_on_the_cpu(card, form):
    student = make(card, **FEW)
    teacher = teach("forward", student, form)
    found = compute("forward", student, [part.cpu() for part in teacher])
    torch.testing.assert_close(found, compute("forward", student, teacher))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["id", "mass"])
def test_a_bad_cache_gives_nan_on_a_gpu(card, fault):
    student = make(card, "dense", **FEW)
    ids, listed = teach("forward", student, "cached")
    if fault == "id":
        ids[0, 1, 2] = 10**6
    else:
        listed[0, 1] = 0
    found = compute("forward", student, (ids, listed), reduction="none")
    assert found["value"].isnan().tolist() == [[False, True], [False, False]]


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_a_teacher_of_more_than_two_billion_entries(card):
    student = make(card, dtype=torch.bfloat16, tokens=(1,), classes=131_072)
    (last,) = teach("forward", student)
    teacher = last.new_zeros(16_385, 131_072)  # 4.3 GB
    teacher[-1:] = last
    mask = torch.arange(16_385, device=card.device) == 16_384

    def among_many(hidden, weight):
        logits = tokenloss.linear(hidden.repeat(16_385, 1), weight, memory_budget="1GiB")
        return tokenloss.kl_divergence(logits, teacher, mask=mask)

    def alone(hidden, weight):
        return formula("forward", hidden @ weight.T, last.to(hidden.dtype))

    check(among_many, alone, *student.tensors.values())
