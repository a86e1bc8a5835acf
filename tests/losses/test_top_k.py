"""`top_k`, and the `TopK` that it returns. `test_divergence.py` has the losses against one."""

import copy
import math
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import reference
import tokenloss
from losses.likeliest import parts, verify
from meters import Meter
from reference import assert_identical, check, given, make
from schedules import forcing
from tokenloss import TopK, top_k

GPU = SimpleNamespace(device="cuda", backend="triton")
MIB = 2**20
CPU = SimpleNamespace(device="cpu", backend="torch")
SAVED = Path(__file__).parents[1] / "data" / "top_k.pt"  # users have such files: never rewrite it


@pytest.mark.parametrize("kind", reference.KINDS)
@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_the_likeliest_classes(place, source, dtype, kind):
    verify(make(place, source, dtype, kind), 5)


@pytest.mark.parametrize("k", [1, 290])
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_options_of_the_logits(place, source, k):
    problem = make(place, source, bias=True, rank=8, scale=0.7, softcap=12.0, vocab_size=290)
    with forcing("recompute"):  # for its small chunks
        verify(problem, k, temperature=problem.uniform(0.05, 2))


def test_float64_and_autocast():
    verify(make(CPU, dtype=torch.float64), 5)
    verify(make(CPU, bias=True), 5, autocast=torch.bfloat16)


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_any_token_axes(place, source, tokens):
    assert top_k(make(place, source, tokens=tokens).lazy(), 3).shape == (*tokens, 3)


def test_strides(place):
    problem = make(place, "dense")
    verify(problem.replace(logits=problem.tensors["logits"].mT.contiguous().mT[:, :-1]), 5)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_fewer_possible_classes_than_k(place, source):
    logits = given(place, [[-math.inf, 0.0, -math.inf, 1.0]], [1], source).lazy()
    cached = top_k(logits, 3)
    assert cached.ids[0, :2].tolist() == [3, 1]
    assert cached.logprobs[0, 2] == -math.inf
    for reverse in False, True:
        assert tokenloss.kl_divergence(logits, cached, reverse=reverse).abs() < 1e-6


def test_a_confident_class_keeps_its_logprob(place):
    cached = top_k(given(place, [[20.0, 0.0]], [0]).lazy(), 1)
    assert cached.logprobs.item() == pytest.approx(-math.exp(-20), rel=1e-4, abs=0)


def test_logits_that_may_be_overwritten_are_not(place):
    verify(make(place, "dense", overwrite=True), 5, temperature=0.5)


@pytest.fixture
def cached():
    return top_k(make(CPU).lazy(), 4)


@pytest.mark.parametrize("k", [8, 2000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_matmul_within_the_budget(dtype, k):
    problem = make(CPU, dtype=dtype, tokens=(200,), classes=4099, memory_budget=1)  # 3 MiB
    with pytest.raises(ValueError, match="memory_budget") as refusal:
        top_k(problem.lazy(), k)
    least = int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])
    assert least < MIB
    for budget in least + MIB // 8, 2 * MIB:
        problem.options["memory_budget"] = budget
        with Meter() as meter:
            cached = top_k(problem.lazy(), k)
        assert meter.products == 200 * problem.tensors["weight"].numel()
        assert meter.peak - sum(part.nbytes for part in parts(cached)) <= budget


def test_compiled():
    def function(hidden, weight):
        return parts(top_k(tokenloss.linear(hidden, weight), 4, temperature=0.7))

    inputs = make(CPU).tensors.values()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    found = compiled(*inputs)
    assert_identical(found, function(*inputs))
    assert not found[1].requires_grad


@pytest.mark.parametrize(
    "index",
    [
        1,
        (1, 2),
        slice(1, None),
        (slice(None), slice(None, -1)),
        (..., slice(2), slice(None)),
        None,
        [2, 0],
        torch.tensor([[0, 2], [1, 1]]),
        torch.arange(33).view(3, 11) % 2 == 0,
    ],
    ids=lambda index: type(index).__name__,
)
def test_indexing_over_tokens(cached, index):
    assert_identical(parts(cached[index]), (cached.ids[index], cached.logprobs[index]))


@pytest.mark.parametrize("index", [(..., 0), (0, 0, 0), (slice(None), slice(None), slice(2))])
def test_the_last_axis_cannot_be_indexed(cached, index):
    with pytest.raises(IndexError, match="token axes"):
        cached[index]


def test_moving_and_casting(cached):
    assert [part.device.type for part in parts(cached.to("meta"))] == ["meta", "meta"]
    for half in cached.to(torch.float16), cached.to("cpu", dtype=torch.float16):
        assert_identical(parts(half), (cached.ids, cached.logprobs.half()))


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16, torch.int32], ids=str)
def test_ids_may_be_stored_narrow(cached, dtype):
    student, narrow = make(CPU, seed=1).lazy(), TopK(cached.ids.to(dtype), cached.logprobs)
    assert tokenloss.kl_divergence(student, narrow) == tokenloss.kl_divergence(student, cached)


def test_saving_and_copying(cached, tmp_path):
    torch.save({"batches": [cached]}, tmp_path / "cache.pt")
    loaded = [torch.load(tmp_path / "cache.pt", mmap=mmap)["batches"][0] for mmap in (False, True)]
    for twin in *loaded, copy.deepcopy(cached), pickle.loads(pickle.dumps(cached)):
        assert type(twin) is TopK
        assert_identical(parts(twin), parts(cached))


def test_a_file_from_the_first_release_still_loads():
    cached = torch.load(SAVED)
    assert cached.ids.tolist() == [[2, 0], [1, -1]]
    torch.testing.assert_close(cached.logprobs.exp(), torch.tensor([[0.5, 0.25], [0.75, 1.0]]))
    losses = tokenloss.total_variation(torch.zeros(2, 4), cached, reduction="none")
    assert losses.tolist() == pytest.approx([0.25, 0.5])
    assert cached.temperature is None
    hot = tokenloss.total_variation(torch.zeros(2, 4), cached, reduction="none", temperature=2.0)
    assert hot.tolist() == pytest.approx([0.25, 0.5])


# The temperature


def own_objective(student, teacher, **options):
    return tokenloss.token_loss(student, None, lambda x: x.divergence, teacher=teacher, **options)[
        0
    ]


def soft_half(student, teacher, **options):
    target = torch.zeros(student.shape[:-1], dtype=torch.long, device=teacher.ids.device)
    weights = {"hard_weight": 0, "soft_weight": 1}
    return tokenloss.distillation_loss(student, teacher, target, **weights, **options)


def kl(first, second):
    return (first * (first / second).log()).sum(-1).mean()


# Each loss that takes a `TopK`, and its formula on the student's and the teacher's probabilities.
LOSSES = {
    "kl": (tokenloss.kl_divergence, lambda s, t: kl(t, s)),
    "js": (tokenloss.js_divergence, lambda s, t: (kl(s, (s + t) / 2) + kl(t, (s + t) / 2)) / 2),
    "total_variation": (tokenloss.total_variation, lambda s, t: (s - t).abs().sum(-1).mean() / 2),
    "distillation": (soft_half, lambda s, t: kl(t, s)),
    "token_loss": (own_objective, lambda s, t: kl(t, s)),
    "divergence_temperature": (
        lambda s, t, temperature: own_objective(s, t, divergence_temperature=temperature),
        lambda s, t: kl(t, s),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("by_token", ["neither", "teacher", "loss"])
def test_a_list_of_every_class_follows_the_temperature_of_the_loss(name, by_token):
    student, teacher = (make(CPU, kind="flat", classes=8, seed=seed) for seed in (0, 1))
    made_at = student.uniform(0.5, 2) if by_token == "teacher" else 1.0
    wanted = student.uniform(0.5, 2) if by_token == "loss" else 2.0
    loss, of_probs = LOSSES[name]

    def ours(logits, teacher):
        return loss(logits, top_k(teacher, 8, temperature=made_at), temperature=wanted)

    def formula(*sides):
        return of_probs(*(reference.tempered(x, wanted).softmax(-1) for x in sides))

    check(ours, formula, student, teacher.full().detach())


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("made_at", [0.7, torch.full((3, 11), 0.7)], ids=["number", "tensor"])
def test_a_shorter_list_refuses_another_temperature(name, made_at):
    logits, loss = make(CPU).lazy(), LOSSES[name][0]
    cached = top_k(logits, 8, temperature=made_at)
    for same in 0.7, torch.tensor(0.7):
        assert loss(logits, cached, temperature=same).abs() < 1e-6
    for other in 1.0, 2.0, torch.tensor(2.0):
        with pytest.raises(ValueError, match=rf"temperature is {float(other):g}, .* of 0\.7 "):
            loss(logits, cached, temperature=other)


def test_another_temperature_gives_nan_where_it_cannot_be_read():
    problem = make(reference.HERE)
    logits, temperature = problem.full().detach(), problem.uniform(0.5, 2)
    cached = top_k(logits, 8, temperature=temperature)
    temperature[1, 2] = 3
    loss = torch.compile(tokenloss.kl_divergence, backend="aot_eager", fullgraph=True)
    losses = loss(logits, cached, temperature=temperature, reduction="none")
    assert losses.isnan().equal(temperature == 3)
    masked = tokenloss.kl_divergence(logits, cached, temperature=temperature, mask=temperature < 3)
    assert masked.isfinite()


@pytest.mark.parametrize("by_token", [False, True])
def test_the_temperature_goes_wherever_the_list_does(tmp_path, by_token):
    problem = make(CPU)
    temperature = problem.uniform(0.5, 2) if by_token else 0.7
    cached = top_k(problem.lazy(), 4, temperature=temperature)
    torch.save(cached, tmp_path / "cache.pt")
    twins = (
        torch.load(tmp_path / "cache.pt"),
        copy.deepcopy(cached),
        cached.to("cpu", torch.bfloat16),
        torch.utils.data.default_collate([cached[row] for row in range(3)]),
    )
    for twin in twins:
        assert_identical(twin.temperature, temperature)
    picks = problem.mask()
    for index, same in (picks, picks), ((..., slice(2), slice(None)), (..., slice(2))):
        assert_identical(cached[index].temperature, temperature[same] if by_token else 0.7)
    if by_token:
        assert cached.to("meta").temperature.is_meta


def test_a_batch_may_mix_temperatures_and_lists_that_have_none():
    logits, temperature = make(CPU).full().detach(), torch.tensor([[0.5], [2.0], [3.0]])
    rows = [top_k(x, 4, temperature=y.item()) for x, y in zip(logits, temperature, strict=True)]
    batch = torch.utils.data.default_collate([*rows[:2], TopK(*parts(rows[2]))])
    assert tokenloss.kl_divergence(logits, batch, temperature=temperature.expand(3, 11)) < 1e-6
    with pytest.raises(ValueError, match=r"temperature is 0\.5, .* of 2 "):
        tokenloss.kl_divergence(logits, batch, temperature=0.5)


@pytest.mark.parametrize("temperature", [0, "2", torch.ones(3)], ids=str)
def test_a_bad_temperature(cached, temperature):
    with pytest.raises((TypeError, ValueError), match=r"^temperature"):
        TopK(*parts(cached), temperature)


@pytest.mark.parametrize(
    ("k", "error"), [(0, ValueError), (6, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_k(k, error):
    with pytest.raises(error, match=r"^k\b"):
        top_k(tokenloss.dense(torch.zeros(2, 8), vocab_size=5), k)


@pytest.mark.parametrize(
    ("ids", "logprobs", "error", "message"),
    [
        (torch.zeros(2, 3), torch.zeros(2, 3).long(), TypeError, "ids .*float32"),
        (torch.zeros(2, 3).long(), torch.zeros(2, 3).long(), TypeError, "logprobs .*int64"),
        (torch.zeros(2, 3).long(), torch.zeros(2, 4), ValueError, r"\(2, 3\) and \(2, 4\)"),
        (torch.tensor(0), torch.tensor(0.0), ValueError, r"\[\.\.\., K\]"),
        ([0], torch.zeros(1), TypeError, "ids must be a tensor"),
    ],
)
def test_bad_parts(ids, logprobs, error, message):
    with pytest.raises(error, match=message):
        TopK(ids, logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_a_real_vocabulary(source):
    verify(make(GPU, source, torch.bfloat16, tokens=(2, 131), width=320, classes=151_936), 64)
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_real_budget_holds():
    shape = {"tokens": (1024,), "width": 320, "classes": 151_936}  # 594 MiB of logits
    logits = make(GPU, dtype=torch.bfloat16, memory_budget="128MiB", **shape).lazy()
    top_k(logits, 64)  # cuBLAS allocates its workspaces once
    torch.cuda.reset_peak_memory_stats()
    cached = top_k(logits, 64)
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"] <= 128 * MIB
    assert_identical(parts(cached.to("cpu").to("cuda")), parts(cached))
    torch.cuda.empty_cache()


def test_a_data_loader_stacks_cached_teachers():
    cached = top_k(make(CPU).lazy(), 5)
    samples = [{"teacher": cached[index], "index": index} for index in range(3)]
    batches = list(torch.utils.data.DataLoader(samples, batch_size=2))
    for batch in batches:
        found, expected = batch["teacher"], cached[batch["index"]]
        assert isinstance(found, TopK)
        assert_identical((found.ids, found.logprobs), (expected.ids, expected.logprobs))
    assert [batch["teacher"].shape for batch in batches] == [(2, 11, 5), (1, 11, 5)]
