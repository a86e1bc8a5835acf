"""`sample`: its distribution, its logprobs and its generator. Every draw is seeded."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
import tokenloss
from losses.draws import (
    affordable,
    assert_distributed,
    check_logprobs,
    draw,
    repeated,
    seeded,
)
from meters import Meter
from properties import repeatable
from reference import DTYPES, KINDS, assert_identical, make
from schedules import forcing

CPU = SimpleNamespace(device="cpu", backend="torch")
GPU = SimpleNamespace(device="cuda", backend="triton")


# The distribution


def test_the_chi_square_test_sees_a_missing_tail():
    probs = torch.tensor([0.998] + [0.002 / 100] * 100)
    with pytest.raises(AssertionError, match="chi-square"):
        assert_distributed(torch.zeros(20_000, dtype=torch.long), probs)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_distribution(place, source):
    row = [-100 - 0.25 * (7 * index % 37) for index in range(37)]
    row[5] = row[36] = -math.inf
    problem = repeated(place, row, affordable(place, 100_000, 30), source)
    assert_distributed(draw(place, problem), torch.tensor(row).double().softmax(0))


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_scale_softcap_padding_and_temperature_shape_the_distribution(place, source):
    row, count = [3.0, -9.0, 2.0, 1.5, -1.0, 50.0], affordable(place, 40_000, 40)
    problem = repeated(place, row, count, source)
    problem.options |= {"scale": 2.0, "softcap": 3.0, "vocab_size": 5}
    temperature = torch.tensor([0.8, 4.0]).repeat(count // 2)
    drawn = draw(place, problem, temperature=temperature)
    logits = 3 * torch.tanh(2 * torch.tensor(row[:5]) / 3)
    assert_distributed(drawn[0::2], (logits / 0.8).softmax(0))
    assert_distributed(drawn[1::2], (logits / 4).softmax(0))


def test_a_bf16_tail_is_drawn_as_often_as_it_should_be(place):
    problem = repeated(place, [0] + [-8] * 4095, affordable(place, 2000, 20), dtype=torch.bfloat16)
    assert_distributed((draw(place, problem) > 0).long(), torch.tensor([0.4213, 0.5787]))


def test_tokens_are_independent_across_chunks():
    problem = repeated(CPU, [0.0] * 4, 4096, "linear")
    with forcing("stream"):  # four chunks
        first, second, *_ = draw(CPU, problem).view(4, -1)
    assert_distributed(4 * first + second, torch.full((16,), 1 / 16))
    assert_distributed(4 * first[::2] + first[1::2], torch.full((16,), 1 / 16))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("classes", "allowed"), [(2, 1), (20_001, 12_345)])
def test_a_forbidden_class_is_never_drawn(place, dtype, classes, allowed):
    row = [-math.inf] * classes
    row[allowed] = -60_000.0
    problem = repeated(place, row, affordable(place, 200_000 // classes, 1), dtype=dtype)
    drawn, logprobs = tokenloss.sample(problem.lazy(), generator=seeded(place))
    assert (drawn == allowed).all()
    assert not logprobs.any()


def test_large_logits_do_not_swallow_the_noise(place):
    problem = repeated(place, [-1e9] * 3, affordable(place, 3000, 20))
    assert_distributed(draw(place, problem), torch.full((3,), 1 / 3))


def test_a_broken_row_shows_in_its_own_logprob(place):
    rows = [[0, math.nan, 1], [-math.inf] * 3, [-math.inf, -math.inf, 0]]
    logits = reference.given(place, rows, [0, 0, 0]).lazy()
    for with_gradients in False, True:
        with torch.set_grad_enabled(with_gradients):
            drawn, logprobs = tokenloss.sample(logits, generator=seeded(place))
        assert logprobs.isnan().tolist() == [True, True, False]
        assert ((drawn >= 0) & (drawn < 3)).all()


# Generators


def test_a_seeded_generator_repeats_and_moves_on(place):
    logits = make(place, kind="flat", tokens=(3,), classes=67).lazy()
    generator, state = seeded(place), torch.get_rng_state()
    first, second = (tokenloss.sample(logits, generator=generator) for _ in range(2))
    assert_identical(tokenloss.sample(logits, generator=seeded(place)), first)
    assert not first[0].equal(second[0])
    assert torch.get_rng_state().equal(state)


def test_the_global_seed_serves_without_a_generator(place):
    problem, draws = make(place, "dense", kind="flat", tokens=(3,), classes=67), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        draws.append(tokenloss.sample(problem.lazy())[0].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_compiled_draws_are_not_merged():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(logits):
        return tokenloss.sample(logits), tokenloss.sample(logits)

    torch.manual_seed(0)
    logits = torch.randn(20, 50, requires_grad=True)
    (first, logprobs), (second, _) = twice(logits)
    assert not first.equal(second)
    expected = reference.logprobs(logits, first)
    torch.testing.assert_close(logprobs, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), logits) for x in (logprobs, expected))
    )


# Logprobs and costs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("with_gradients", [True, False])
def test_logprobs(place, source, dtype, with_gradients):
    problem = make(place, source, dtype, tokens=(2, 2), classes=67)
    with torch.set_grad_enabled(with_gradients):
        check_logprobs(place, problem, temperature=problem.uniform(0.05, 2))


def test_the_tokens_may_be_changed_before_backward():
    logits = torch.zeros(5, 7, requires_grad=True)
    drawn, logprobs = tokenloss.sample(logits, generator=seeded(CPU))
    expected = torch.eye(7)[drawn] - 1 / 7
    drawn.zero_()
    torch.testing.assert_close(torch.autograd.grad(logprobs.sum(), logits)[0], expected)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_no_tokens(place, source):
    found = reference.run(tokenloss.sample, make(place, source, tokens=(2, 0)))
    assert found["0"].shape == found["1"].shape == (2, 0)


def test_one_matmul_and_never_all_the_logits():
    problem = make(CPU, tokens=(512,), classes=1024, width=16, memory_budget="1MiB")
    with Meter() as meter:
        drawn = draw(CPU, problem)
    assert meter.products == 512 * 1024 * 16
    assert meter.peak - drawn.nbytes <= 2**20


@repeatable(25)
@given(st.data())
def test_any_combination(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    source, classes = pick("linear", "dense"), data.draw(st.integers(3, 600))
    problem = make(
        CPU,
        source,
        pick(*DTYPES, torch.float64),
        pick(*KINDS),
        tokens=pick((), (1,), (33,), (4, 5), (2, 3, 4)),
        classes=classes,
        **(pick({}, {"bias": True, "rank": 2}) if source == "linear" else {}),
        **pick({}, {"scale": 0.3}, {"softcap": 50.0}, {"vocab_size": classes - 1}),
    )
    name, first = next(iter(problem.tensors.items()))
    transposed = first.transpose(0, -1).contiguous().transpose(0, -1)
    problem = problem.replace(**{name: pick(first, transposed)})
    with forcing(pick("keep", "recompute")), torch.set_grad_enabled(pick(True, False)):
        check_logprobs(CPU, problem, temperature=pick(1.0, 0.7, problem.uniform(0.5, 2)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature"),
        ({"temperature": torch.tensor([1.0, -1.0])}, ValueError, "temperature"),
        ({"temperature": torch.ones(5)}, ValueError, "temperature"),
        ({"generator": 0}, TypeError, "generator"),
        ({"logits": torch.zeros(2, 5).long()}, TypeError, "logits"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "logits"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        tokenloss.sample(**{"logits": torch.zeros(2, 5)} | options)


# Real sizes


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_the_distribution_over_a_real_vocabulary(source):
    ranks = torch.randperm(50_257, generator=seeded(CPU)) + 1
    row = (-1.2 * ranks.log()).bfloat16()  # Zipf's law: a long tail
    problem = repeated(GPU, row.tolist(), 16_384, source, torch.bfloat16)
    drawn = torch.cat([draw(GPU, problem, seed) for seed in range(16)])
    assert_distributed(drawn, row.double().softmax(0))


@pytest.mark.gpu
def test_a_tail_of_very_rare_classes():
    """Each has a probability of 2e-9, below what 24 bits of uniform noise can reach."""
    problem = repeated(GPU, [0] + [-20] * 50_256, 16_384, dtype=torch.bfloat16)
    drawn = torch.cat([draw(GPU, problem, seed) for seed in range(64)])
    tail = 50_256 * math.exp(-20) / (1 + 50_256 * math.exp(-20))
    assert_distributed((drawn > 0).long(), torch.tensor([1 - tail, tail]))


@pytest.mark.gpu
@pytest.mark.parametrize("with_gradients", [True, False])
def test_real_size(with_gradients):
    problem = make(GPU, dtype=torch.bfloat16, tokens=(3, 201), width=768, classes=50_257)
    with torch.set_grad_enabled(with_gradients):
        check_logprobs(GPU, problem)


@pytest.mark.gpu
def test_a_generator_on_another_device_is_refused():
    with pytest.raises(ValueError, match=r"generator is on cpu.*cuda"):
        tokenloss.sample(torch.zeros(2, 5, device="cuda"), generator=seeded(CPU))
