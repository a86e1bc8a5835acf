"""The kernels of the sparse paths, in the cases that small losses do not reach."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import reference
import tokenloss
from engine.sparse_problems import EVERYTHING, few_classes
from losses import supports
from reference import HERE, assert_identical, check, make, run
from tokenloss.backends import support
from tokenloss.backends.protocol import LogitsSource, TokenInputs

backend = pytest.importorskip("tokenloss.backends.triton")

BF16 = torch.bfloat16
TRITON = SimpleNamespace(device=HERE.device, backend="triton")


@pytest.fixture
def dense_part(monkeypatch):
    """Even the smallest call multiplies its popular classes densely."""
    monkeypatch.setattr(backend.popular, "LEAST_TOKENS", 0)


def random_ids(low, high, *shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high, shape, generator=generator).to(HERE.device)


@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize(
    "count", [1, 7, 16, 1025, *(pytest.param(x, marks=pytest.mark.gpu) for x in (64, 500, 1024))]
)
def test_the_support_table_equals_its_twin(count, has_target):
    vocab = 2 * count
    ids, target = random_ids(-1, vocab, 9, count), random_ids(0, vocab, 9)
    ids[0], ids[1, 0], ids[2, -1], ids[3:5, 0] = -1, -2, vocab, 2**32
    target[4:7] = torch.tensor([-100, -1, 2**32])
    token_inputs = TokenInputs(target != -100, target if has_target else None)
    found, expected = (
        x.support_table(ids, token_inputs, vocab) for x in (backend.support, support)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def products_of(ids, grads, classes):
    inputs = torch.empty(len(ids), 8, dtype=BF16, device=HERE.device)
    head = LogitsSource(inputs, None, None, None, None, 1.0, None, classes, BF16)
    return backend.gather.listed_products(ids, grads, head)


def skewed(tokens, count, classes):
    """Distinct ids with padding, of which some are in most rows. The amounts are exact in bf16."""
    generator = torch.Generator().manual_seed(0)
    chances = (1 + torch.randperm(classes, generator=generator)) ** -1.5
    ids = chances.expand(tokens, -1).multinomial(count, generator=generator).to(HERE.device)
    return ids.where(random_ids(0, 9, tokens, count) > 0, -1), ids.remainder(7).float() - 3


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("tokens", "count", "classes"),
    [(5, 131, 530), pytest.param(3001, 65, 50_257, marks=pytest.mark.gpu)],
)
def test_the_products_of_integers_are_exact(monkeypatch, tokens, count, classes, is_dense):
    monkeypatch.setattr(backend.popular, "LEAST_TOKENS", 0 if is_dense else math.inf)
    ids, grads = skewed(tokens, count, classes)
    matrix = grads.new_zeros(tokens, classes + 1).scatter_add_(1, ids + 1, grads)[:, 1:].double()
    products = products_of(ids, grads, classes)
    assert (products.dense is not None) == is_dense
    for product, left in (products.by_token, matrix), (products.by_class, matrix.T):
        table, out = random_ids(-4, 5, left.shape[1], 9).to(BF16), grads.new_empty(len(left), 9)
        product(table, out, None)
        assert_identical(out.double(), left @ table.double())


@pytest.mark.parametrize(
    ("tokens", "count", "classes"),
    [(2, 5, 1100), (60, 5, 1100), pytest.param(3001, 65, 151_936, marks=pytest.mark.gpu)],
)
def test_the_popular_classes_have_the_most_entries(dense_part, tokens, count, classes):
    ids, grads = skewed(tokens, count, classes)
    places = products_of(ids, torch.ones_like(grads), classes).dense.places
    counts = (ids[:, :-1] + 1).flatten().bincount(minlength=classes + 1)[1:]
    chosen = places >= 0
    size = min(8 * (count - 1), int(counts.count_nonzero()))
    assert sorted(places[chosen].tolist()) == list(range(size))
    assert counts[~chosen].max() < 1.25 * counts[chosen].min()  # one level


@pytest.mark.parametrize("autocast", [None, BF16])
def test_a_support_with_a_dense_part(dense_part, autocast):
    dtype = torch.float32 if autocast else BF16
    problem = make(TRITON, dtype=dtype, tokens=(2, 4), **supports.EVERYTHING)
    arguments = tokenloss.logprobs, supports.logprobs, problem, problem.ignoring()
    check(*arguments, support=supports.sampled(problem), autocast=autocast)


def test_samples_with_a_dense_part(dense_part):
    problem = few_classes(TRITON, BF16, tokens=(2, 4), **EVERYTHING)
    arguments = tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring()
    check(*arguments, label_smoothing=0.1, temperature=0.7)


def test_the_dense_part_reads_no_masked_token_and_no_other_class(dense_part):
    """Fewer classes are listed than it has room for."""
    problem = make(TRITON, dtype=BF16, tokens=(3,))
    ids, target = random_ids(5, 9, 3, 4), torch.tensor([6, -100, 9], device=HERE.device)
    hidden, weight = (problem.tensors[x].detach().clone() for x in ("hidden", "weight"))
    hidden[1] = math.nan
    spoilt = problem.replace(
        hidden=hidden, weight=F.pad(weight[5:10], (0, 0, 5, 291), value=math.nan)
    )
    assert_identical(*(run(tokenloss.logprobs, x, target, support=ids) for x in (spoilt, problem)))
