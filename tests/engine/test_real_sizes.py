"""Real vocabularies on a GPU. Tokens are few enough for float64 logits to fit in a few GB."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import reference
import tokenloss
from reference import DTYPES, check, make
from schedules import always_skipping

pytestmark = pytest.mark.gpu
huge = pytest.mark.xdist_group("huge")

GPU = SimpleNamespace(device="cuda", backend="triton")
LLAMA = {"tokens": (2, 259), "width": 320, "classes": 128_256}
GPT2 = {"tokens": (3, 401), "width": 768, "classes": 50_257}
MILLION = {"tokens": (67,), "width": 64, "classes": 1_000_003}
LONG = {"tokens": (16_384,), "width": 256, "classes": 4_099}
INT32_ENTRIES = 2**31


@pytest.fixture(autouse=True)
def hand_back_memory():
    """Other test processes share the card."""
    yield
    torch.cuda.empty_cache()


def check_loss(problem, **options):
    arguments = tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring()
    return check(*arguments, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [LLAMA, GPT2, MILLION], ids=["llama", "gpt2", "million"])
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_cross_entropy(source, shape, dtype):
    check_loss(make(GPU, source, dtype, **shape), upstream=1024.0)


@huge
@pytest.mark.parametrize("budget", [None, "96MiB"], ids=["kept", "streamed"])
@pytest.mark.parametrize("share", [0.1, 0.6, 1.0])
def test_a_micro_batch_that_skips_its_masked_tokens(budget, share):
    problem = make(GPU, dtype=torch.bfloat16, memory_budget=budget, **GPT2 | {"tokens": (7, 401)})
    with always_skipping():
        check_loss(problem, mask=problem.uniform() < share)


@pytest.mark.parametrize("budget", [None, "96MiB"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tokens_without_a_gradient(budget, reduction):
    problem = make(GPU, dtype=torch.bfloat16, bias=True, memory_budget=budget, **GPT2)
    with always_skipping():
        check_loss(problem, token_weight=(problem.uniform() < 0.3).float(), reduction=reduction)


@pytest.mark.parametrize("kind", ["flat", "negative"])
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_logprobs(source, kind):
    problem = make(GPU, source, torch.bfloat16, kind, **GPT2)
    check(tokenloss.logprobs, reference.logprobs, problem, problem.target, mask=problem.mask())


@pytest.mark.parametrize(
    "head",
    [
        {"softcap": 30.0, "scale": 2.0},
        {"bias": True, "rank": 16},
        {"vocab_size": 50_000},
        {"frozen": ("weight",)},
        {"skip_masked": False},
        {"memory_budget": "48MiB"},
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_options_of_a_head(head, reduction):
    problem = make(GPU, dtype=torch.bfloat16, **GPT2, **head)
    check_loss(problem, mask=problem.mask(), reduction=reduction)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.1},
        {"z_loss": 1e-4, "shift": True, "return_stats": ("entropy", "argmax")},
    ],
    ids=["smoothing", "reporting"],
)
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_options_of_the_loss(source, options):
    problem = make(GPU, source, torch.bfloat16, **GPT2)
    check_loss(problem, token_weight=problem.uniform(-1, 2), **options)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_token_stats(source):
    problem = make(GPU, source, torch.bfloat16, **GPT2)
    ids = problem.uniform(0, GPT2["classes"], shape=(*GPT2["tokens"], 64)).long()
    arguments = tokenloss.token_stats, reference.token_stats, problem, problem.target
    check(*arguments, stats=("entropy", "mean_logit", "argmax"), ids=ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    found = check_loss(make(GPU, bias=True, **GPT2), autocast=dtype, upstream=1024.0)
    assert found["d_weight"].dtype == torch.float32


@pytest.mark.parametrize("budget", [None, "64MiB", "32MiB"])
def test_many_tokens_in_many_chunks(budget):
    check_loss(make(GPU, dtype=torch.bfloat16, kind="flat", memory_budget=budget, **LONG))


@huge
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_fp16_loss_scaling(source):
    problem = make(GPU, source, torch.float16, "flat", tokens=(4096,), width=256, classes=32_000)
    check_loss(problem, upstream=65_536.0)


@pytest.mark.parametrize("budget", [None, "48MiB"])
def test_a_few_wild_rows_among_many(budget):
    problem = make(GPU, dtype=torch.bfloat16, memory_budget=budget, **GPT2)
    wild = torch.zeros_like(problem.target, dtype=torch.bool)
    wild.view(-1)[[0, 126, 128, 700, -1]] = True
    hidden = problem.tensors["hidden"].detach()
    problem = problem.replace(hidden=hidden.where(~wild[..., None], 16 * hidden))
    check(tokenloss.cross_entropy, reference.cross_entropy, problem, problem.target)

    def check_rows(rows):
        return check(
            lambda logits: tokenloss.logprobs(logits, problem.target)[rows],
            lambda logits: reference.logprobs(logits, problem.target)[rows],
            problem,
        )

    assert check_rows(wild)["value"].max() < -60
    check_rows(~wild)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_a_bad_target_gives_nan(source, dtype):
    problem = make(GPU, source, dtype, **GPT2)
    target = problem.target.clone()
    target[:, -1] = torch.tensor([-1, GPT2["classes"], 2**40])
    assert reference.run(tokenloss.cross_entropy, problem, target)["value"].isnan()
    found = reference.run(tokenloss.logprobs, problem, target)
    assert found["value"].isnan().equal(target != problem.target)


# Past 2^31 entries. Zeros fill the first 2^31 or so, which leaves the reference only the rest.


def after_zeros(count, rows):
    return F.pad(rows, (0, 0, count, 0))


@huge
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_more_logits_than_int32_counts(source, reduction):
    classes = 131_072
    count = INT32_ENTRIES // classes - 2
    problem = make(GPU, source, torch.bfloat16, tokens=(5,), width=64, classes=classes)

    def ours(rows, *weight):
        if weight:  # a budget in which all the logits may be kept
            logits = tokenloss.linear(after_zeros(count, rows), *weight, memory_budget="12GiB")
        else:
            logits = after_zeros(count, rows)
        target = F.pad(problem.target, (count, 0))
        loss = tokenloss.cross_entropy(logits, target, reduction=reduction)
        return loss[count:] if reduction == "none" else loss

    def formula(rows, *weight):
        logits = F.linear(rows, *weight) if weight else rows
        loss = reference.cross_entropy(logits, problem.target, reduction=reduction)
        return loss if reduction == "none" else loss + count * math.log(classes)

    check(ours, formula, *problem.tensors.values())


@huge
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=["fast", "general"])
def test_a_head_larger_than_int32_counts(options):
    width = 8192
    count = INT32_ENTRIES // width - 100
    problem = make(GPU, dtype=torch.bfloat16, tokens=(67,), width=width, classes=1001)
    target = problem.target + count
    target[0] = count + 1000

    def ours(hidden, last_rows):
        logits = tokenloss.linear(hidden, after_zeros(count, last_rows))
        return tokenloss.cross_entropy(logits, target, **options)

    def formula(hidden, last_rows):
        logits = F.pad(F.linear(hidden, last_rows), (count, 0))
        return reference.cross_entropy(logits, target, **options)

    check(ours, formula, *problem.tensors.values())
