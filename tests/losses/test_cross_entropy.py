import pytest
import torch
import torch.nn.functional as F

import reference
import tokenloss
from reference import DTYPES, HERE, KINDS, assert_identical, check, make, run

SOURCES = ["linear", "dense"]
REDUCTIONS = ["mean", "sum", "none"]
# fp32 takes the row kernels, and bf16 the fast path where there is one.
PATHS = [("linear", torch.float32), ("linear", torch.bfloat16), ("dense", torch.float32)]
OPTIONS = {
    "mask": lambda problem: {"mask": problem.mask()},
    "token_weight": lambda problem: {"token_weight": problem.uniform(-1, 2)},
    "weight": lambda problem: {"weight": problem.uniform(0.1, 2, shape=(301,))},
    "normalizer": lambda problem: {"normalizer": 40},
    "label_smoothing": lambda problem: {"label_smoothing": 0.1},
    "z_loss": lambda problem: {"z_loss": 0.05},
    "temperature": lambda problem: {"temperature": 0.7},
    "temperatures": lambda problem: {"temperature": problem.uniform(0.5, 2, seed=4)},
    "shift": lambda problem: {"shift": True},
    "return_stats": lambda problem: {"return_stats": ("entropy", "mean_logit", "argmax")},
}


def check_loss(problem, target=None, **options):
    target = problem.ignoring() if target is None else target
    return check(tokenloss.cross_entropy, reference.cross_entropy, problem, target, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_plain_loss(place, source, dtype, kind):
    problem = make(place, source, dtype, kind)
    check_loss(problem, problem.target, upstream=1.0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_under_every_schedule(place, schedule, dtype, reduction):
    check_loss(make(place, dtype=dtype), reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_several_chunks_and_slabs(place, schedule, dtype):
    problem = make(place, dtype=dtype, tokens=(19,), bias=True, rank=8)
    check_loss(problem, problem.target, token_weight=problem.uniform(-1, 2))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(("source", "dtype"), PATHS, ids=str)
def test_each_option(place, source, dtype, option):
    problem = make(place, source, dtype)
    check_loss(problem, **OPTIONS[option](problem))


def all_options(problem, without=()):
    options = {}
    for name in OPTIONS:
        options |= {} if name in without else OPTIONS[name](problem)
    return options | {"temperature": 0.7}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "without", [("normalizer",), ("label_smoothing",)], ids=["smoothed", "unsmoothed"]
)
def test_all_options_on_a_head(place, schedule, dtype, without):
    head = {"bias": True, "rank": 8, "scale": 1.5, "softcap": 12.0}
    problem = make(place, dtype=dtype, classes=320, vocab_size=301, **head)
    check_loss(problem, **all_options(problem, without))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_all_options_on_existing_logits(place, reduction):
    options = {"scale": 1.5, "softcap": 12.0, "vocab_size": 301}
    problem = make(place, "dense", torch.bfloat16, classes=320, **options)
    check_loss(problem, reduction=reduction, **all_options(problem, without=("normalizer",)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2, 1.0])
def test_agrees_with_pytorch(reduction, label_smoothing):
    problem = make(HERE, tokens=(33,))
    options = {"ignore_index": 5, "reduction": reduction, "label_smoothing": label_smoothing}
    weight = problem.uniform(0.1, 2, shape=(301,))
    target = problem.ignoring(5)
    check(tokenloss.cross_entropy, F.cross_entropy, problem, target, weight=weight, **options)


@pytest.mark.parametrize("source", SOURCES)
def test_float64(place, source):
    problem = make(place, source, torch.float64)
    if place.backend == "triton":
        with pytest.raises(RuntimeError, match=r"triton.*float64"):
            tokenloss.cross_entropy(problem.lazy(), problem.target)
    else:
        check_loss(problem, label_smoothing=0.1, z_loss=0.05, temperature=0.7)


@pytest.mark.parametrize("tokens", [(), (1,), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_any_token_axes(place, source, tokens):
    problem = make(place, source, tokens=tokens)
    check_loss(problem, problem.target, reduction="none")


@pytest.mark.parametrize(("source", "dtype"), PATHS, ids=str)
def test_one_class_costs_nothing(place, source, dtype):
    problem = make(place, source, dtype, classes=1)
    found = run(tokenloss.cross_entropy, problem, problem.target)
    assert not any(result.any() for result in found.values())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_targets_of_any_integer_dtype(dtype):
    problem = make(HERE)
    # As a byte, the default ignore_index would be 156.
    target = torch.full_like(problem.target, 156 if dtype == torch.uint8 else 127)
    check_loss(problem, target.to(dtype))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32], ids=str)
def test_a_mask_selects_and_never_weights(dtype):
    problem = make(HERE)
    mask = problem.mask()
    other = mask.to(dtype) * (1 if dtype.is_floating_point else 3)
    assert_identical(
        run(tokenloss.cross_entropy, problem, problem.target, mask=other),
        run(tokenloss.cross_entropy, problem, problem.target, mask=mask),
    )


def test_normalizer_may_be_a_tensor():
    check_loss(make(HERE), normalizer=torch.tensor(40, device=HERE.device))


@pytest.mark.parametrize("source", SOURCES)
def test_shift_moves_masks_and_weights_with_the_target(source):
    problem = make(HERE, source)
    options = {"mask": problem.mask(), "token_weight": problem.uniform(-1, 2), "reduction": "none"}
    found = check_loss(problem, shift=True, return_stats=("argmax",), **options)
    assert found["0"].shape == found["1.argmax"].shape == problem.target[:, 1:].shape
    assert not found["d_hidden" if source == "linear" else "d_logits"][:, -1].any()


def test_shift_of_a_single_position_scores_nothing(place):
    problem = make(place, tokens=(3, 1))
    found = check_loss(problem, problem.target, shift=True)
    assert found["value"] == 0


@pytest.mark.parametrize("name", ["token_weight", "normalizer"])
def test_other_inputs_get_their_gradient(schedule, name):
    problem = make(HERE)
    tensor = problem.uniform(1, 2, shape=() if name == "normalizer" else None).requires_grad_()
    assert check_loss(problem, **{name: tensor})[f"d_{name}"].any()


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_class_weights_that_want_a_gradient_are_refused(label_smoothing):
    problem = make(HERE)
    weight = problem.uniform(0.1, 2, shape=(301,)).requires_grad_()
    options = {"weight": weight, "label_smoothing": label_smoothing}
    with pytest.raises(ValueError, match=r"weight\.detach"):
        tokenloss.cross_entropy(problem.lazy(), problem.target, **options)


def test_the_module_is_the_function():
    problem = make(HERE)
    options = {"ignore_index": 5, "reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.05}
    weight = problem.uniform(0.1, 2, shape=(301,))
    module = tokenloss.CrossEntropyLoss(weight=weight, **options)
    assert_identical(
        run(module, problem, problem.ignoring(5)),
        run(tokenloss.cross_entropy, problem, problem.ignoring(5), weight=weight, **options),
    )


def test_the_modules_class_weights_are_a_buffer():
    module = tokenloss.CrossEntropyLoss(weight=torch.ones(5)).double()
    assert module.state_dict()["weight"].dtype == torch.float64


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1}], ids=str)
def test_pytorchs_spelling(options):
    problem = make(HERE, bias=True, tokens=(33,))
    hidden, weight, bias = problem.tensors.values()

    def formula(hidden, linear_weight, target, linear_bias, **options):
        return F.cross_entropy(F.linear(hidden, linear_weight, linear_bias), target, **options)

    arguments = hidden, weight, problem.ignoring()
    check(tokenloss.linear_cross_entropy, formula, *arguments, linear_bias=bias, **options)


@pytest.mark.gpu
def test_per_token_inputs_may_be_on_another_device():
    problem = make(HERE)
    inputs = {
        "target": problem.ignoring(),
        "mask": problem.mask(),
        "token_weight": problem.uniform(-1, 2),
        "temperature": problem.uniform(0.5, 2),
    }
    on_cpu = {name: tensor.cpu() for name, tensor in inputs.items()}
    assert_identical(
        run(tokenloss.cross_entropy, problem, **on_cpu),
        run(tokenloss.cross_entropy, problem, **inputs),
    )
