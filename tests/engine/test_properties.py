"""Shapes, options, strides, dtypes and schedules, in combinations that nobody thought of."""

import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import reference
import tokenloss
from properties import repeatable
from reference import DTYPES, KINDS, check, interpreted, make
from schedules import SCHEDULES, forcing

FEW_TOKENS = [(5,), (1,), (1, 4), (3, 2), (2, 2, 2)]
TOKENS = [*FEW_TOKENS, (17,), (65,), (4, 9), (2, 3, 8)]
STATS = st.lists(st.sampled_from(["entropy", "mean_logit", "argmax"]), unique=True).map(tuple)


def for_many_examples(place, test):
    """On the Triton backend each example is interpreted, or compiles kernels of its own."""
    examples = 120 if place.backend == "torch" else 12 if interpreted(place) else 6
    repeatable(examples)(given(problems(place), st.sampled_from(SCHEDULES), st.data())(test))()


def some_of(**strategies):
    return st.fixed_dictionaries({}, optional=strategies)


@st.composite
def problems(draw, place):
    source = draw(st.sampled_from(["linear", "linear", "dense"]))
    dtypes = [*DTYPES, torch.float64] if place.backend == "torch" else DTYPES
    classes = draw(st.integers(2, 600))
    options = draw(
        some_of(
            scale=st.sampled_from([0.3, 2.0]),
            softcap=st.sampled_from([8.0, 50.0]),
            vocab_size=st.integers(2, classes),
        )
    )
    if source == "linear":
        options |= draw(
            some_of(
                width=st.sampled_from([3, 8, 24, 33, 64]),
                bias=st.just(True),
                rank=st.sampled_from([1, 8]),
                skip_masked=st.just(False),
                frozen=st.sets(st.sampled_from(["hidden", "weight", "bias", "down", "up"])),
            )
        )
    problem = make(
        place,
        source,
        draw(st.sampled_from(dtypes)),
        draw(st.sampled_from(list(KINDS))),
        tokens=draw(st.sampled_from(FEW_TOKENS if interpreted(place) else TOKENS)),
        classes=classes,
        seed=draw(st.integers(0, 1000)),
        **options,
    )
    # Far beyond the softcap, fp32 kernels are less exact than eager. test_hazards has that case.
    if "softcap" in options and place.backend == "triton":
        is_fp32 = next(iter(problem.tensors.values())).dtype == torch.float32
        assume(not (is_fp32 and problem.full().abs().min() > 0.9 * options["softcap"]))
    tensors = problem.tensors.items()
    return problem.replace(**{name: draw(layouts(tensor.detach())) for name, tensor in tensors})


@st.composite
def layouts(draw, tensor):
    """The same values, as they are or with the axes stored in any order and gaps in one."""
    if draw(st.integers(0, 2)) < 2:
        return tensor
    order = draw(st.permutations(range(tensor.ndim)))
    stored = tensor.permute(order).contiguous()
    axis = draw(st.integers(0, tensor.ndim - 1))
    if draw(st.booleans()):
        stored = torch.stack([torch.zeros_like(stored), stored], axis + 1).select(axis + 1, 1)
    return stored.movedim(tuple(range(tensor.ndim)), tuple(order))


def targets(problem):
    return st.sampled_from([problem.target, problem.ignoring()]).flatmap(layouts)


def masks(problem):
    mask = problem.mask()
    return st.sampled_from([mask, mask.float(), mask[..., None].int()]).flatmap(layouts)


def test_cross_entropy(place):
    def agrees(problem, schedule, data):
        classes = problem.lazy().shape[-1]
        options = data.draw(
            some_of(
                mask=masks(problem),
                token_weight=layouts(problem.uniform(-1, 2)),
                weight=layouts(problem.uniform(0.1, 2, shape=(classes,))),
                label_smoothing=st.sampled_from([0.1, 0.9]),
                z_loss=st.sampled_from([1e-4, 0.1]),
                temperature=st.sampled_from([0.2, 1.7]),
                shift=st.just(True),
                return_stats=STATS,
                upstream=st.just(1.0),
            )
        )
        # Smoothing far from 0 is less exact than eager's, and has its own test in test_hazards.
        assume("label_smoothing" not in options or problem.full().mean() > -30)
        reductions = [{}, {"normalizer": 50}, {"reduction": "sum"}, {"reduction": "none"}]
        options |= data.draw(st.sampled_from(reductions))
        target = data.draw(targets(problem))
        with forcing(schedule):
            check(tokenloss.cross_entropy, reference.cross_entropy, problem, target, **options)

    for_many_examples(place, agrees)


def test_token_stats(place):
    def agrees(problem, schedule, data):
        classes = problem.lazy().shape[-1]
        ids = problem.uniform(0, classes + 1, shape=(*problem.target.shape, 3)).long() - 1
        options = data.draw(
            some_of(
                target=targets(problem),
                mask=masks(problem),
                stats=STATS,
                ids=layouts(ids),
                temperature=st.just(0.2) | layouts(problem.uniform(0.5, 2)),
            )
        )
        is_fp16_head = "hidden" in problem.tensors and problem.tensors["hidden"].dtype == torch.half
        if is_fp16_head and place.backend == "triton":
            options["less_exact"] = ["id_logprobs"]
        with forcing(schedule):
            check(tokenloss.token_stats, reference.token_stats, problem, **options)

    for_many_examples(place, agrees)
