"""Random programs give the same values and gradients on lazy logits as on real ones."""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F

import tokenloss
from lazy.idioms import staying_lazy
from reference import HERE, Problem, make

SEEDS = int(os.environ.get("TOKENLOSS_SEEDS", "40"))

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")


class Dice(random.Random):
    """With `is_lazy`, the tensors that it gave out are overwritten after each step."""

    is_tame = False

    def __init__(self, seed):
        super().__init__(seed)
        self.given = []

    def axis(self, z):
        """Mostly the last axis, where the classes usually are."""
        return self.choice([-1, -1, z.dim() - 1, -1 if self.is_tame else self.randrange(z.dim())])

    def token_axis(self, z):
        return self.randrange(z.dim() - 1)

    def numbers(self, *shape, low=0.5, high=2.0):
        generator = torch.Generator().manual_seed(self.randrange(2**30))
        unit = torch.rand(shape, generator=generator, dtype=torch.float64)
        return self.give((low + (high - low) * unit).to(HERE.device))

    def ids(self, stop, *shape):
        return self.give(self.numbers(*shape, low=0, high=stop).long())

    def mask(self, *shape):
        return self.give(self.numbers(*shape) > 0.9)

    def per_token(self, z):
        return self.numbers(*z.shape[:-1], 1, low=self.choice([0.5, 0.5, -1]))

    def learned(self, *shape):
        """A real operand that needs a gradient."""
        return self.numbers(*shape).clone() * self.factor

    def give(self, tensor):
        self.given.append(tensor)
        return tensor


def without_gradients(z):
    with torch.no_grad():
        return z * 1.5


def contiguous_without_gradients(z):
    with torch.no_grad():
        return z.contiguous() if z.is_contiguous() else z


def assigned(z, index, value):
    z[index] = value
    return z


def added(z, index, value):
    z[index] += value
    return z


def gather(z, r):
    axis, shape = r.axis(z), list(z.shape)
    shape[axis] = r.randint(1, 3)
    return z.gather(axis, r.ids(z.shape[axis], *shape))


def class_loss(loss, z, r, **options):
    z = z.movedim(-1, 1) if r.is_tame and z.dim() > 2 else z
    axis = min(z.dim() - 1, 1)
    target = r.ids(z.shape[axis], *z.shape[:axis], *z.shape[axis + 1 :])
    return loss(z, target, reduction=r.choice(["mean", "sum", "none"]), **options)


def entropy(z, r):
    axis = r.axis(z)
    return (z.softmax(axis) * r.choice([z, z.log_softmax(axis)])).sum(axis)


def rank(z, r):
    """Repeated classes would tie, and rounding would then decide."""
    z = z + r.numbers(z.shape[-1])
    return (z > z.gather(-1, r.ids(z.shape[-1], *z.shape[:-1], 1))).sum(-1).double()


def our_logprobs(z, r):
    target = r.ids(z.shape[-1], *z.shape[:-1])
    return tokenloss.logprobs(z + r.numbers(z.shape[-1]), target)


# Each step takes an earlier value `z`, another one `other`, and the dice. The first ones stay lazy.
TAME_STEPS = [
    lambda z, other, r: z[r.randrange(len(z))] if z.dim() > 1 else z,
    lambda z, other, r: z[r.randrange(len(z)) :],
    lambda z, other, r: z[..., ::2, :],
    lambda z, other, r: z[None],
    lambda z, other, r: z[r.ids(len(z), 3), :],
    lambda z, other, r: z[r.mask(*z.shape[:-1])] if z.dim() > 1 else z,
    lambda z, other, r: z[..., : r.randint(4, 24)],
    lambda z, other, r: z[..., 1:],
    lambda z, other, r: z[..., r.mask(z.shape[-1])],
    lambda z, other, r: z.reshape(-1, z.shape[-1]),
    lambda z, other, r: z.contiguous(),
    lambda z, other, r: z.clone(),
    lambda z, other, r: z.detach().clone(),
    lambda z, other, r: z / r.per_token(z),
    lambda z, other, r: z * r.learned(*z.shape[:-1], 1),
    lambda z, other, r: z + r.numbers(z.shape[-1]),
    lambda z, other, r: z + r.learned(z.shape[-1]),
    lambda z, other, r: z * r.learned(*z.shape),
    lambda z, other, r: z / r.learned(),
    lambda z, other, r: z.div_(1.7),
    lambda z, other, r: z.mul_(r.per_token(z)),
    lambda z, other, r: z.add_(r.numbers(z.shape[-1])),
    lambda z, other, r: z * r.choice([0.5, 2, -1.5]),
    lambda z, other, r: 1 - z,
    lambda z, other, r: z.tanh(),
    lambda z, other, r: z.sin(),
    lambda z, other, r: F.softplus(z),
    lambda z, other, r: z.log_softmax(-1),
    lambda z, other, r: z.softmax(-1),
    lambda z, other, r: z.log_softmax(-1).exp(),
    lambda z, other, r: z - z.logsumexp(-1, keepdim=True),
    lambda z, other, r: z - z.mean(-1, keepdim=True),
    lambda z, other, r: z.cumsum(-1) / 4,
    lambda z, other, r: (z + r.numbers(z.shape[-1])).sort(descending=r.random() < 0.5).values,
    lambda z, other, r: z.flip(r.randrange(z.dim())),
    lambda z, other, r: z.roll(1, r.randrange(z.dim())),
    lambda z, other, r: F.pad(z, (0, r.randint(0, 2), 1, 0), value=0.3),
    lambda z, other, r: z.masked_fill(r.mask(*z.shape), -1.0),
    lambda z, other, r: torch.where(z > 0.123, z, other),
    lambda z, other, r: z.scatter(-1, r.ids(z.shape[-1], *z.shape[:-1], 1), -2.0),
    lambda z, other, r: torch.cat([z, other], r.randrange(z.dim())),
    lambda z, other, r: torch.stack([z, other], r.randrange(z.dim())),
    lambda z, other, r: torch.stack([z, other * 2]).logsumexp(0),
    lambda z, other, r: z.mean(r.token_axis(z)),
    lambda z, other, r: z[None].expand(2, *z.shape).clone(),
    lambda z, other, r: z.repeat(2, *[1] * (z.dim() - 1)) if z.dim() > 1 else z,
    lambda z, other, r: z * other,
    lambda z, other, r: z + other,
    lambda z, other, r: z - other,
    lambda z, other, r: z.softmax(-1) * other.log_softmax(-1),
    lambda z, other, r: z.softmax(-1) * (z.log_softmax(-1) - other.detach().log_softmax(-1)),
    lambda z, other, r: F.kl_div(z.log_softmax(-1), other.detach().softmax(-1), reduction="none"),
    lambda z, other, r: assigned(z, (..., slice(None, 2)), r.random()),
    lambda z, other, r: assigned(z, (..., r.ids(z.shape[-1], 2)), -3.0),
    lambda z, other, r: assigned(z, r.mask(*z.shape[:-1]), 0.7) if z.dim() > 1 else z,
    lambda z, other, r: assigned(z, r.mask(*z.shape), 0.2),
    lambda z, other, r: assigned(z, r.randrange(len(z)), other[0] * 1),
    lambda z, other, r: added(z, (..., 0), r.learned()),
    lambda z, other, r: added(z, slice(1, None), 0.5),
    lambda z, other, r: torch.zeros_like(z).scatter_(-1, r.ids(2, *z.shape[:-1], 1), 1.0) * z,
]
STEPS = [
    *TAME_STEPS,
    lambda z, other, r: z.squeeze(),
    lambda z, other, r: z.detach(),
    lambda z, other, r: z.flatten(0, r.axis(z)),
    lambda z, other, r: z.unsqueeze(r.axis(z)),
    lambda z, other, r: z.transpose(r.axis(z), r.axis(z)),
    lambda z, other, r: z.transpose(0, r.axis(z)),
    lambda z, other, r: z.clone().transpose_(0, r.axis(z)),
    lambda z, other, r: z.movedim(-1, r.randrange(z.dim())),
    lambda z, other, r: z.unflatten(-1, (2, -1)),
    lambda z, other, r: z.reshape(-1, 6),
    lambda z, other, r: z[..., r.randrange(z.shape[-1])],
    lambda z, other, r: r.choice(z.chunk(2, r.randrange(z.dim()))),
    lambda z, other, r: without_gradients(z),
    lambda z, other, r: contiguous_without_gradients(z),
    lambda z, other, r: z.log_softmax(r.axis(z)),
    lambda z, other, r: z.softmax(r.axis(z)),
    lambda z, other, r: z.cumsum(r.axis(z)),
    lambda z, other, r: z.tanh_(),
    lambda z, other, r: z.tril_(),
    lambda z, other, r: z.fill_(0.4),
    lambda z, other, r: z.copy_(other * 1),
    lambda z, other, r: assigned(z, (r.ids(len(z), 1), r.ids(z.shape[1], 1)), r.learned()),
]
TAME_READS = [
    gather,
    rank,
    entropy,
    lambda z, r: gather(z.log_softmax(-1), r),
    lambda z, r: ((z + r.numbers(z.shape[-1])).tanh() / r.per_token(z)).softmax(-1).max(-1).values,
    lambda z, r: (z + r.numbers(z.shape[-1])).topk(2, largest=r.random() < 0.5).values,
    lambda z, r: z.logsumexp(r.axis(z), r.random() < 0.5),
    lambda z, r: z.sum(r.axis(z)),
    lambda z, r: z.mean(),
    lambda z, r: z.square().sum(tuple(range(z.dim() - 1)) or -1),
    lambda z, r: (z + r.numbers(z.shape[-1])).std(-1),
    lambda z, r: z @ r.learned(z.shape[-1], 2),
    lambda z, r: F.mse_loss(z, r.learned(*z.shape)),
    lambda z, r: class_loss(F.cross_entropy, z, r),
    lambda z, r: class_loss(F.cross_entropy, z, r, label_smoothing=0.1),
    lambda z, r: class_loss(F.nll_loss, z.log_softmax(-1), r),
]
READS = [
    *TAME_READS,
    our_logprobs,
    lambda z, r: z.cos().tril(),
    lambda z, r: z.var(),
    lambda z, r: (z + r.numbers(*z.shape)).max(r.randrange(z.dim())).values,
]


def program(heads, factor, seed, skipped):
    """The results of one program, or the number of the first step that real logits refuse."""
    dice, values, results = Dice(seed), list(heads), []
    is_lazy = type(heads[0]) is not torch.Tensor
    for at in range(12):
        z = values[-dice.choice([1, 1, dice.randint(1, len(values))])]
        other = dice.choice([x for x in values if x.shape == z.shape])
        own = Dice(dice.random())
        own.is_tame, own.factor = seed % 2, factor
        step, read = (dice.choice(x) for x in [(STEPS, READS), (TAME_STEPS, TAME_READS)][seed % 2])
        if at in skipped:
            continue
        try:
            if at % 3 == 2:
                result = read(z, own)
                is_real = type(result) is torch.Tensor
                results.append(result.clone() if is_real else result._real(None).clone())
            else:
                result = step(z, other, own)
                if not (result.dim() and result.numel()):
                    raise IndexError("nothing is left")
                values.append(result)
        except (IndexError, RuntimeError, ValueError):
            if is_lazy:
                raise
            return at
        if is_lazy and all(
            isinstance(x, tokenloss.Logits) and x._memory.real is None for x in values
        ):
            yield [] if at % 3 == 2 else own.given
    return results


def outcome(problems, make_logits, seed, skipped, meddle=None):
    """`meddle` is called after each step, with the tensors that the step was given."""
    factor = torch.ones((), dtype=torch.float64, device=HERE.device, requires_grad=True)
    steps = program([make_logits(x) for x in problems], factor, seed, skipped)
    try:
        while True:
            given = next(steps)
            meddle and meddle(given)
    except StopIteration as end:
        results = end.value
    if isinstance(results, int):
        return results
    dice = Dice(seed)
    total = sum((x * dice.numbers(*x.shape, low=-1)).sum() for x in results)
    leaves = [factor, *(x for problem in problems for x in problem.tensors.values())]
    gradients = torch.autograd.grad(total + 0 * factor, leaves, materialize_grads=True)
    return results, gradients


def expected_outcome(problems, seed):
    """With the steps to skip. None if autograd refuses the program, as it may a change in place."""
    skipped = set()
    try:
        while isinstance(
            found := outcome(problems, lambda x: x.full().clone(), seed, skipped), int
        ):
            skipped.add(found)
    except RuntimeError:
        return None, skipped
    is_usable = all(x.isfinite().all() and x.abs().max() < 1e6 for x in found[1])
    return found if is_usable else None, skipped


def heads(**options):
    shape = {"tokens": (3, 4), "classes": 24, "dtype": torch.float64}
    return [make(HERE, width=8, seed=1, **shape), make(HERE, width=8, **shape, **options)]


def compare(problems, run_lazily):
    compared = 0
    for seed in range(SEEDS):
        expected, skipped = expected_outcome(problems, seed)
        if expected is not None:
            compared += 1
            try:
                torch.testing.assert_close(
                    run_lazily(seed, skipped), expected, rtol=1e-7, atol=1e-7
                )
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
    assert compared > SEEDS / 2


@pytest.mark.parametrize(
    ("options", "is_compiled"),
    [
        ({}, False),
        ({"bias": True}, True),
        ({"bias": True, "rank": 2}, False),
        ({"softcap": 4.0, "frozen": ("weight",)}, False),
        ({"memory_budget": 60_000}, False),
    ],
    ids=str,
)
def test_random_programs(options, is_compiled):
    """The same heads serve every program, so each finds the habits of a different one."""
    problems = heads(**options)
    for problem in problems:
        problem.tensors = {x: y.requires_grad_() for x, y in problem.tensors.items()}
    lazy = Problem.lazy
    if is_compiled:
        torch.compiler.reset()
        lazy = torch.compile(lazy, backend="aot_eager", fullgraph=True)

    def run(seed, skipped):
        return outcome(problems, lazy, seed, skipped)

    compare(problems, run)


def test_code_that_keeps_tokens_apart_is_fused():
    problems = heads()
    for seed in range(1, 2 * SEEDS, 2):
        expected, skipped = expected_outcome(problems, seed)
        if expected is not None:
            try:
                with staying_lazy():
                    outcome(problems, lambda x: x.lazy(), seed, skipped)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error


def test_random_changes_between_making_logits_and_using_them():
    """To the operands, to the arguments of earlier steps, and to the grad mode and autocast."""
    originals = heads(bias=True)

    def run(seed, skipped):
        dice, problems = (
            Dice(seed),
            [x.replace(**{k: v.clone() for k, v in x.tensors.items()}) for x in originals],
        )
        tensors = [x for problem in problems for x in problem.tensors.values()]
        optimizer = torch.optim.Adam(tensors, lr=0.5, fused=True)
        made = []

        def logits_of(problem):
            made.append(problem.lazy())
            return made[-1]

        def change_an_operand(problem):
            name = dice.choice(list(problem.tensors))
            tensor = problem.tensors[name]
            if name == "weight":
                tensor.data = torch.randn_like(tensor)
            else:
                dice.choice([tensor.data, tensor.detach()]).normal_()

        def step_the_optimiser():
            for tensor in tensors:
                tensor.grad = torch.ones_like(tensor)
            optimizer.step()

        def read_in_another_mode():
            modes = torch.no_grad, torch.inference_mode, lambda: torch.autocast(HERE.device)
            with dice.choice(modes)(), contextlib.suppress(RuntimeError):
                dice.choice(TAME_READS)(dice.choice(made), dice)

        def meddle(given):
            for tensor in given:
                tensor.data.zero_()
            dice.factor = 1.0
            dice.choice(
                [
                    lambda: change_an_operand(dice.choice(problems)),
                    step_the_optimiser,
                    read_in_another_mode,
                ]
            )()

        # A fused step leaves no trace, so autograd's own check lets backward run.
        return outcome(problems, logits_of, seed, skipped, meddle)

    compare(originals, run)
