"""After a write in place, hooks and custom Functions get the gradients that real logits give."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tokenloss
from reference import HERE

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")


def results(code, linear):
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": HERE.device, "requires_grad": True}
    hidden, weight = torch.randn(12, 8, **options), torch.randn(50, 8, **options)
    loss = code(linear(hidden, weight), weight[:, 0]).sin().sum()
    return loss, torch.autograd.grad(loss, [hidden, weight], materialize_grads=True)


def compare(code):
    torch.testing.assert_close(results(code, tokenloss.linear), results(code, F.linear))


def triple(z):
    z.register_hook(lambda gradient: 3 * gradient)


class Doubling(torch.autograd.Function):
    """Its backward is wrong on purpose, so that a gradient that skips it shows."""

    @staticmethod
    def forward(ctx, z, through_view):
        ctx.mark_dirty(z)
        if not through_view:
            return z.mul_(2)
        z[:].mul_(2)
        return z

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize("through_view", [False, True])
def test_a_hook_after_a_write_sees_older_views(is_real, through_view):
    def code(z, _):
        older, writer = z[1:], z[:] if through_view else z
        if is_real:
            z.cumsum(0)
        writer.div_(2)
        loss = older.logsumexp(-1).sum() + writer.logsumexp(-1).sum()
        triple(z)
        return loss

    compare(code)


def test_autograd_grad_after_a_write_includes_older_views():
    def code(z, _):
        older = z[1:]
        loss = z.div_(2).logsumexp(-1).sum() + older.logsumexp(-1).sum()
        return loss + torch.autograd.grad(loss, z, retain_graph=True)[0]

    compare(code)


def test_a_hook_outlives_the_name_of_its_tensor():
    def view_of(z):
        view = z[1:]
        triple(z.div_(2))
        return view

    compare(lambda z, _: view_of(z.clone()).logsumexp(-1))


@pytest.mark.parametrize("through_view", [False, True])
@pytest.mark.parametrize("part", [slice(None), slice(3, 9)])
def test_every_view_follows_a_function_that_works_in_place(part, through_view):
    def code(z, _):
        older = z[1:]
        Doubling.apply(z if part == slice(None) else z[part], through_view)
        return older.logsumexp(-1).sum() + z.logsumexp(-1).sum()

    compare(code)


def test_hooks_before_and_after_a_function_that_works_in_place():
    def code(z, _):
        triple(z)
        before = z.clone().logsumexp(-1)
        after = Squares.apply(Doubling.apply(z, False))
        triple(z)
        return before + after + z.logsumexp(-1)

    compare(code)


def test_frozen_logits_get_a_history_from_a_function_that_works_in_place():
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, bias):
            ctx.mark_dirty(z)
            return z.add_(bias)

        @staticmethod
        def backward(ctx, gradient):
            return None, -gradient.sum(0)

    def code(z, bias):
        frozen = z.detach().clone()
        older = frozen[1:]
        Shift.apply(frozen, bias)
        return older.logsumexp(-1)

    compare(code)


def test_a_view_that_missed_the_first_gradient_is_refused():
    z = tokenloss.linear(torch.randn(12, 8), torch.randn(50, 8))
    older, factor = z[1:], torch.ones((), requires_grad=True)
    z.add_(torch.randn(50, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"changed in place.*clone\(\)"):
        checkpoint(lambda z, x: x * z.logsumexp(-1), older, factor, use_reentrant=True)


def test_views_and_writes_leave_no_cycle():
    gc.disable()
    try:
        z = tokenloss.linear(torch.randn(12, 8), torch.randn(50, 8, requires_grad=True))
        view, root = z[1:], weakref.ref(z._root)
        view.div_(2)
        z.transpose_(0, 1).mul_(2)
        del z, view
        assert root() is None
    finally:
        gc.enable()


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z * 2)
        return z.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 100


def real_and_unread(z):
    z.cumsum(0)


# What a step gives is a new view, a tensor to read at the end, a term of the loss, or nothing.
STEPS = {
    "view": lambda z, _: z[1:],
    "divide": lambda z, _: z.div_(2),
    "add": lambda z, bias: z.add_(bias),
    "write detached": lambda z, _: z.detach().mul_(2).sum(),
    "read": lambda z, _: z.clone().logsumexp(-1).sum(),
    "copy": lambda z, _: z / 2,
    "new head": lambda z, bias: z + bias,
    "hook": lambda z, _: triple(z),
    "real": lambda z, _: real_and_unread(z),
    "function": lambda z, _: Squares.apply(z),
    "function in place": lambda z, _: Doubling.apply(z, False),
}


def random_program(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(["view", "hook", *STEPS]), draw.randrange(60)) for _ in range(6)]

    def code(z, bias):
        tensors, total = [z], 0
        for name, at in steps:
            given = tensors[at % len(tensors)]
            if name == "hook":
                assert given.grad_fn  # PyTorch crashes if an outdated view is given a hook.
            result = STEPS[name](given, bias)
            if result is not None and not result.dim():
                total = total + result
            elif name in ("view", "copy", "new head"):
                tensors.append(result)
        return total + sum(x.logsumexp(-1).sum() for x in tensors)

    return code, steps


def test_random_histories_are_right_or_refused():
    compared = 0
    for seed in range(300):
        code, steps = random_program(seed)
        try:
            found = results(code, tokenloss.linear)
        except RuntimeError as error:
            if "materialize()" in str(error) or "clone()" in str(error):
                continue
            raise
        compared += 1
        torch.testing.assert_close(found, results(code, F.linear), msg=str(steps))
    assert compared > 150
