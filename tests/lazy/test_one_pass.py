"""What lazy logits cost: matmuls are counted, and so is the largest tensor."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import tokenloss
from lazy import idioms
from lazy.idioms import IDIOMS
from reference import HERE, make, run
from tokenloss import _measure


def total(results):
    results = results if isinstance(results, (list, tuple)) else [results]
    return sum(x.sum() for x in results if x.requires_grad)


def matmuls(idiom, steps=1, **options):
    """The last step's work in forward and in backward. The unit is a matmul over all the logits."""
    problem = make(HERE, tokens=(4, 16), backend="torch", **options)
    for _ in range(steps):
        with warnings.catch_warnings(), FlopCounterMode(display=False) as forward:
            warnings.filterwarnings("ignore" if idiom is falling_back else "error", "tokenloss")
            loss = total(idiom(problem.lazy(), problem.target))
        with FlopCounterMode(display=False) as backward:
            loss.backward()
    return tuple(x.get_total_flops() / (2 * 64 * 32 * 301) for x in (forward, backward))


def falling_back(z, y):
    return [z.cumsum(1).mean(), idioms.ce(z, y), idioms.entropy(z / 2), z.sin().mean()]


def z_loss(z, y):
    return idioms.ce(z, y) + 1e-4 * z.logsumexp(-1).square().mean()


def logged(z, y):
    loss = idioms.ce(z, y)
    with torch.no_grad():
        return loss, z.argmax(-1), idioms.entropy(z), z.logsumexp(-1), z.mean(-1)


def distilled(z, y):
    log_p, q = (z / 2).log_softmax(-1), (idioms.teacher_of(z) / 2).softmax(-1)
    return idioms.ce(z, y) + F.kl_div(log_p, q, reduction="batchmean")


SEVERAL_TERMS = {
    "z-loss": z_loss,
    "shifted losses": lambda z, y: [idioms.ce(z[:, :-at], y[:, at:]) for at in (1, 2, 3)],
    "temperatures": lambda z, y: [idioms.logprobs(z / x, y) for x in (0.5, 1, 2)],
    "topk": lambda z, y: [idioms.ce(z, y), z.topk(4).values],
    "a KL": distilled,
    "programs": lambda z, y: [idioms.ce(z, y), z.sin().mean(), z.sort().values.square().sum(-1)],
    "a result fed back": lambda z, y: (z - z.sin().mean(-1, keepdim=True)).square().mean(),
}


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("policy step", 15 / 16),
        ("row by row", 1),
        ("chunk by chunk", 1),
        ("label smoother", 15 / 16),
        ("cross-entropy after a read", 1),
        ("logprobs", 1),
    ],
)
def test_all_readers_share_one_forward_and_one_backward(name, share, steps):
    assert matmuls(IDIOMS[name], steps) == (share, 2 * share)


@pytest.mark.parametrize("name", SEVERAL_TERMS)
@pytest.mark.parametrize("steps", [2, 3])
def test_several_terms_share_one_backward_from_the_second_step_on(name, steps):
    assert sum(matmuls(SEVERAL_TERMS[name], steps=steps)) <= 3 + (name == "topk")


@pytest.mark.parametrize("steps", [1, 2])
def test_statistics_after_a_loss_are_free(steps):
    assert matmuls(logged, steps=steps) == (3, 0)


@pytest.mark.parametrize(
    ("tokens", "share"),
    [
        (lambda x: x[:, 12:], 1 / 4),
        (lambda x: x[:, 9], 1 / 16),
        (lambda x: x[torch.arange(64, device=x.device).view(4, 16) % 8 == 0], 1 / 8),
    ],
)
@pytest.mark.parametrize(("read", "work"), [(idioms.logprobs, 3), (lambda z, y: z.sin().sum(), 4)])
def test_only_the_tokens_that_are_asked_for_are_computed(tokens, share, read, work):
    assert sum(matmuls(lambda z, y: read(tokens(z), tokens(y)))) == work * share


def test_the_last_token_is_computed_alone():
    assert sum(matmuls(lambda z, y: z[:, -1].sin().sum())) <= 4 / 16


def test_a_loop_over_a_slice_reads_no_further_ahead_than_the_slice():
    assert matmuls(lambda z, y: [row.logsumexp(-1) for row in z[:, 12:]]) == (1 / 4, 1 / 2)


def test_a_program_skips_the_tokens_that_get_no_gradient():
    assert matmuls(lambda z, y: z.sin().sum(-1)[:, :4]) == (1, 3 / 4)


def test_readers_after_a_fall_back_use_its_result():
    assert matmuls(falling_back) == (1, 2)


def test_a_first_reader_without_gradients_shares_too():
    def idiom(z, y):
        with torch.no_grad():
            idioms.entropy(z)
        return idioms.logprobs(z, y)

    assert matmuls(idiom) == (1, 2)


@pytest.mark.parametrize("steps", [1, 2])
def test_cross_entropy_takes_the_path_of_the_librarys_own(steps):
    assert matmuls(idioms.ce, steps=steps) == matmuls(tokenloss.cross_entropy) == (3, 0)


def test_a_log_softmax_by_hand_is_one_pass():
    def idiom(z, y):
        return (z - z.logsumexp(-1, keepdim=True)).gather(-1, y[..., None])

    assert matmuls(idiom) == (1, 2)


def test_gathered_logits_need_no_matmul():
    assert matmuls(IDIOMS["logits alone"]) == (0, 0)


def test_a_frozen_head_needs_no_weight_gradient():
    assert matmuls(idioms.policy_step, frozen=("weight",)) == (15 / 16, 15 / 16)


def pieces(count, loss):
    def idiom(z, y):
        z, y = z.flatten(0, 1), y.flatten()
        return sum(
            loss(z, y, slice(at, at + len(y) // count)) for at in range(0, len(y), len(y) // count)
        )

    return idiom


def by_mask(z, y, rows):
    mask = torch.zeros_like(y, dtype=torch.bool)
    mask[rows] = True
    return F.cross_entropy(z[mask], y[mask])


def kl_of(z, y, rows):
    return F.kl_div(z[rows].log_softmax(-1), (z[rows].detach() / 2).softmax(-1), reduction="sum")


PIECES = {
    "rows": lambda z, y, rows: z[rows].logsumexp(-1).sum(),
    "masks": by_mask,
    "temperatures": lambda z, y, rows: F.cross_entropy(z[rows] / (y[rows, None] % 3 + 1), y[rows]),
    "classes": lambda z, y, rows: F.cross_entropy(
        z[rows][:, torch.arange(0, 2048, 2)], y[rows] // 2
    ),
    "KL": kl_of,
}


def peak(idiom, problem):
    def step():
        total(idiom(problem.lazy(), problem.target)).backward()

    step()
    return _measure.peak_bytes(step, problem.target.device)


@pytest.mark.parametrize("name", PIECES)
def test_ten_times_the_pieces_take_no_more_memory(name):
    problem = make(HERE, tokens=(2, 160), width=128, classes=2048, backend="torch")
    few, many = (peak(pieces(count, PIECES[name]), problem) for count in (4, 40))
    assert many < 1.2 * few + 2**20


def test_many_classes_of_one_token_are_not_padded():
    problem = make(HERE, tokens=(2048,), width=8, classes=4096)
    ids = torch.arange(4000, device=HERE.device)
    assert peak(lambda z, y: [z[7].gather(0, ids), z.gather(1, y[:, None])], problem) < 2**23


def test_results_that_are_dropped_are_forgotten():
    problem = make(HERE, tokens=(256,))

    def idiom(z, y):
        for _ in range(300):
            z.gather(1, y[:, None].expand(-1, 8))
        return z.gather(1, y[:, None])

    assert peak(idiom, problem) < 2**21


@pytest.mark.parametrize("name", ["policy step", "two temperatures", "a tokenloss function too"])
def test_a_memory_budget_covers_every_reader(name):
    problem = make(HERE, tokens=(8, 128), width=16, classes=4096, memory_budget="6MiB")

    def step():
        total(IDIOMS[name](problem.lazy(), problem.target)).backward()

    step()
    gradients = sum(x.nbytes for x in problem.tensors.values())
    assert _measure.peak_bytes(step, problem.target.device) < 6 * 2**20 + 2 * gradients


@pytest.mark.parametrize("name", ["policy step", "in place", "reverse kl_div", "per-class vector"])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_waits_for_the_garbage_collector(name, backward):
    problem = make(HERE)
    hidden = problem.tensors["hidden"] * 1
    memory = weakref.ref(hidden.untyped_storage())
    gc.disable()
    try:
        logits = tokenloss.linear(hidden, problem.tensors["weight"])
        loss = total(IDIOMS[name](logits, problem.target))
        del hidden, logits
        if backward:
            loss.backward()
        else:
            del loss
        assert memory() is None
    finally:
        gc.enable()


def test_backward_frees_the_kept_logits_and_may_run_again():
    problem = make(HERE)
    logits = problem.lazy()
    loss = total(idioms.policy_step(logits, problem.target))
    (shared,) = logits._root.shared.values()
    assert shared._passes
    leaves = list(problem.tensors.values())
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert not shared._passes
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("use", [lambda z: z.argmax(-1), lambda z: (z > 0).sum(-1), torch.amax])
def test_a_token_may_be_divided_by_0(use):
    problem = make(HERE)
    temperature = problem.uniform(0.5, 2)[..., None] * (problem.target[..., None] % 2)
    with torch.no_grad():
        assert torch.equal(use(problem.lazy() / temperature), use(problem.full() / temperature))


def test_a_program_keeps_its_logits_from_the_second_step_on():
    def program(z, y):
        return z[:, 1:].sin().sum(-1)

    assert matmuls(program) == (15 / 16, 45 / 16)
    assert matmuls(program, steps=3) == (1, 2)
    problem = make(HERE, dtype=torch.float64, tokens=(4, 16))
    expected = run(program, problem, problem.target, materialize=True)
    for _ in range(2):
        torch.testing.assert_close(run(program, problem, problem.target), expected)
