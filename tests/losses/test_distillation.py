"""Hard and soft losses in one pass, against the two formulas on materialised logits."""

import math
from functools import partial

import pytest
import torch

import reference
import tokenloss as tl
from losses.distilling import NAMES, formula, ours, whole
from losses.teachers import CPU, FEW, teach
from losses.teachers import formula as divergence_formula
from meters import Meter, extra_bytes, least_budget
from reference import assert_identical, check, given, interpreted, make, run
from schedules import forcing

BF16, FP16 = torch.bfloat16, torch.float16


def student_for(place, *arguments, **options):
    return make(place, *arguments, **(FEW if interpreted(place) else {}) | options)


def verify(student, form, **options):
    teacher = teach("forward", student, form)
    return check(ours, formula, student, student.ignoring(), *teacher, **options)


@pytest.mark.parametrize("form", ["plain head", "cached"])
@pytest.mark.parametrize("divergence", NAMES)
def test_each_divergence(place, divergence, form):
    verify(student_for(place, dtype=BF16), form, divergence=divergence, temperature=2.0)


@pytest.mark.parametrize("form", ["head", "tensor", "cached"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_each_schedule_with_the_heads_options(place, schedule, reduction, form):
    options = {"bias": True, "rank": 8, "scale": 0.7, "softcap": 12.0}
    student = student_for(place, dtype=BF16 if interpreted(place) else torch.float32, **options)
    verify(student, form, temperature=student.uniform(0.5, 3), reduction=reduction)


@pytest.mark.parametrize("form", ["tensor", "cached"])
@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("dtype", [torch.float32, FP16], ids=str)
def test_other_dtypes_and_very_negative_logits(place, dtype, source, form):
    verify(student_for(place, source, dtype, "negative"), form, temperature=1.5, upstream=64.0)


@pytest.mark.parametrize("form", ["plain head", "cached"])
def test_a_shift_with_weights_and_statistics(place, form):
    student = student_for(place, dtype=BF16, tokens=(2, 3))
    options = {"mask": student.uniform(seed=7) < 0.8, "token_weight": student.uniform(-1, 2)}
    stats = ("divergence", "entropy", "argmax")
    verify(student, form, shift=True, normalizer=7, return_stats=stats, temperature=2.0, **options)


@pytest.mark.parametrize("frozen", [("weight",), ("hidden",)])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_partial_gradients(frozen, reduction):
    verify(make(CPU, frozen=frozen), "head", reduction=reduction)


def test_a_streamed_fp16_gradient_survives_a_low_temperature(place):
    with forcing("stream"):
        student = student_for(place, dtype=FP16, kind="flat")
        verify(student, "plain head", temperature=0.01, upstream=0.01)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_a_confident_token_keeps_its_hard_loss(place, source):
    student = given(place, [[20.0, 0.0]], [0], source, BF16)
    teacher = student.full().detach()
    loss = partial(tl.distillation_loss, hard_weight=1, soft_weight=0, temperature=4.0)
    found = run(loss, student, teacher, student.target, upstream=1.0)
    assert found["value"].item() == pytest.approx(math.exp(-20), rel=1e-3)
    gradient = found["d_logits"][0] if source == "dense" else found["d_weight"][:, 0]
    assert gradient.tolist() == pytest.approx([-math.exp(-20), math.exp(-20)], rel=1e-2, abs=0)


@pytest.mark.parametrize("skip_masked", [True, False])
@pytest.mark.parametrize("form", ["tensor", "cached"])
def test_garbage_under_the_mask_and_nothing_live(place, form, skip_masked):
    student = student_for(place, dtype=BF16, skip_masked=skip_masked)
    target, teacher = student.ignoring(), teach("forward", student, form)
    expected = run(ours, student, target, *teacher)
    masked = (target == -100)[..., None]
    spoiled = student.replace(hidden=student.tensors["hidden"].masked_fill(masked, math.nan))
    teacher = *teacher[:-1], teacher[-1].masked_fill(masked, math.nan)
    assert_identical(run(ours, spoiled, target, *teacher), expected)
    nothing = run(ours, spoiled, torch.full_like(target, -100), *teacher)
    assert not any(result.any() for result in nothing.values())


@pytest.mark.parametrize(("form", "expected"), [("plain head", 4), ("cached", 3)])
def test_one_pass(form, expected):
    student = make(CPU, width=64)
    teacher = teach("forward", student, form)
    with Meter() as meter:
        run(ours, student, student.target, *teacher, temperature=2.0)
    assert meter.products == expected * student.target.numel() * student.tensors["weight"].numel()


@pytest.mark.parametrize("form", ["tensor", "cached"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_budget_holds(form, reduction):
    student = make(CPU, dtype=BF16, tokens=(2, 3), classes=601, softcap=12.0)
    teacher = teach("forward", student, form)

    def loss(logits, target):
        return ours(logits, target, *teacher, temperature=2.0, reduction=reduction)

    student.options["memory_budget"] = budget = least_budget(loss, student)
    assert extra_bytes(loss, student) <= budget


@pytest.mark.parametrize("form", ["tensor", "cached"])
def test_compiled(form):
    student = make(CPU)
    teacher = teach("forward", student, form)

    def loss(hidden, weight, target):
        return ours(tl.linear(hidden, weight), target, *teacher, temperature=2.0)

    def plain(hidden, weight, target):
        return formula(hidden @ weight.T, target, *teacher, temperature=2.0)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    check(compiled, plain, *student.tensors.values(), student.ignoring())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"divergence": "forward"}, ValueError, "divergence must be one of 'kl'"),
        ({"beta": 2}, ValueError, "beta"),
        ({"hard_weight": -1}, ValueError, "hard_weight"),
        ({"soft_weight": "1"}, TypeError, "soft_weight"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"return_stats": ["loss"]}, ValueError, "return_stats"),
    ],
    ids=str,
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        tl.distillation_loss(torch.zeros(2, 5), torch.zeros(2, 5), torch.tensor([0, 1]), **options)


def test_sampled_gradients_are_refused():
    student = make(CPU, grad_samples=8)
    with pytest.raises(ValueError, match="grad_samples=8 cannot serve a teacher"):
        tl.distillation_loss(student.lazy(), student.full().detach(), student.target)


# An objective of the user's own

OBJECTIVES = {
    "both": lambda stats, gain: (
        gain * stats["logprob"].exp() + stats["divergence"] * (1 + stats["entropy"])
    ),
    "hard": lambda stats, gain: gain * stats["logprob"],
    "soft": lambda stats, gain: gain * stats["divergence"],
}


@pytest.mark.parametrize("form", ["head", "cached"])
@pytest.mark.parametrize(
    ("name", "reduction", "soft_temperature"),
    [("both", "mean", 2.0), ("both", "none", None), ("hard", "mean", 2.0), ("soft", "sum", 1.0)],
)
def test_an_objective_reads_the_divergence(place, form, name, reduction, soft_temperature):
    student = student_for(place, dtype=BF16, softcap=12.0)
    objective = OBJECTIVES[name]

    def fused(logits, target, gain, *teacher):
        return tl.token_loss(
            logits,
            target,
            lambda stats, gain: objective(vars(stats), gain),
            gain,
            stats=["entropy"],
            temperature=0.7,
            reduction=reduction,
            teacher=whole(teacher),
            divergence="reverse_kl",
            divergence_temperature=soft_temperature,
        )

    def plain(logits, target, gain, *teacher):
        live = target != -100
        stats = reference.token_stats(logits, target, stats=["entropy"], temperature=0.7)
        stats["divergence"] = divergence_formula(
            "reverse",
            logits,
            *teacher,
            temperature=soft_temperature or 0.7,
            mask=live,
            reduction="none",
        )
        loss = reference.reduce(objective(stats, gain), live, reduction)
        return loss, {name: x.detach() for name, x in stats.items()}

    gain = student.uniform(-1, 1).requires_grad_(name == "both")
    check(fused, plain, student, student.ignoring(), gain, *teach("reverse", student, form))


def test_an_objective_needs_no_target(place):
    student = student_for(place, dtype=BF16)

    def fused(logits, teacher):
        return tl.token_loss(logits, None, lambda x: x.divergence * x.logsumexp, teacher=teacher)[0]

    def plain(logits, teacher):
        return (
            divergence_formula("forward", logits, teacher, reduction="none") * logits.logsumexp(-1)
        ).mean()

    check(fused, plain, student, *teach("forward", student))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"divergence_temperature": 2.0}, "divergence_temperature needs a teacher"),
        (
            {"teacher": torch.zeros(2, 5), "divergence_temperature": 0},
            "divergence_temperature must",
        ),
        ({"teacher": torch.zeros(2, 5), "support": torch.zeros(2, 1).long()}, "support.*teacher"),
    ],
)
def test_an_objectives_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        tl.token_loss(torch.zeros(2, 5), None, lambda stats: stats.logsumexp, **options)
