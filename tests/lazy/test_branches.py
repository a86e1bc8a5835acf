"""Hooks, Functions and second derivatives are right or refused where branches of logits meet."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tokenloss
from reference import HERE

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")


def results(code, linear):
    """`code` gives a loss, and any tensors whose `.grad` should be compared too."""
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": HERE.device, "requires_grad": True}
    leaves = [torch.randn(shape, **options) for shape in ((12, 8), (400, 8), (400,))]
    loss, *retained = code(linear(leaves[0] / 2, leaves[1]), leaves[2])
    (loss + sum(x.sum() for x in leaves)).backward()
    return loss, [x.grad for x in (*leaves, *retained)]


def compare(code):
    torch.testing.assert_close(results(code, tokenloss.linear), results(code, F.linear))


def assert_refused(code, fix="materialize"):
    results(code, F.linear)
    with pytest.raises(RuntimeError, match=fix):
        results(code, tokenloss.linear)


def triple(z):
    z.register_hook(lambda gradient: 3 * gradient)


MEETINGS = {
    "first": lambda z, branch: branch + z,
    "second": lambda z, branch: z + branch,
    "joined": lambda z, branch: torch.cat([z, branch]),
    "written": lambda z, branch: z.clone().add_(branch),
}
OBSERVERS = {
    "hook": lambda x, loss: triple(x),
    "retain_grad": lambda x, loss: x.retain_grad(),
    "autograd.grad": lambda x, loss: torch.autograd.grad(loss, x, retain_graph=True),
}


@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.parametrize("observer", OBSERVERS)
def test_the_gradient_of_one_branch_is_refused(observer, meeting):
    def code(z, _):
        branch = z * 2
        loss = MEETINGS[meeting](z, branch).sin().sum()
        OBSERVERS[observer](branch, loss)
        return loss, branch

    assert_refused(code)


@pytest.mark.parametrize("meeting", MEETINGS)
def test_the_gradient_before_the_branches_is_right(meeting):
    def code(z, _):
        trunk = z[1:]
        branch = trunk * 2
        triple(trunk)
        branch.register_hook(lambda _: None)  # It reads nothing, as FSDP's does.
        z.retain_grad()
        return MEETINGS[meeting](trunk, branch).sin().sum(), z

    compare(code)


def test_a_hooked_view_that_is_added_to_itself_is_refused():
    def code(z, _):
        view = z[1:]
        view.register_hook(lambda gradient: None if gradient is None else 3 * gradient)
        view.add_(view)
        return [z.logsumexp(-1).sum()]

    assert_refused(code)


@pytest.mark.parametrize("is_real", [False, True])
def test_a_view_whose_base_was_detached_in_place_is_refused(is_real):
    def code(z, _):
        view = z[1:]
        if is_real:
            z.cumsum(0)
        z.detach_().div_(2)
        return [view.logsumexp(-1).sum()]

    assert_refused(code, r"Use detach\(\)")


def test_detached_logits_share_a_new_gradient_after_a_transpose_in_place():
    def code(z, bias):
        frozen = z.detach()
        view = frozen[1:]
        frozen.t_()
        view.add_(bias)
        return [frozen.logsumexp(0).sum()]

    compare(code)


def test_a_write_through_data_leaves_the_history_of_real_views_alone():
    def code(z, _):
        data = z.data
        z.cumsum(0)
        view = z[1:]
        data.mul_(2)
        z.detach_()
        return [view.logsumexp(-1).sum()]

    compare(code)


def test_detaching_in_place_changes_nothing_without_a_gradient():
    def code(z, bias):
        frozen = z.detach().clone()
        view = frozen[1:]
        frozen.detach_()
        view.add_(bias)
        return [frozen.logsumexp(-1).sum()]

    compare(code)


def test_a_second_view_of_the_same_classes_is_not_skipped():
    def code(z, _):
        first, second = z[:, 100:], z[:, 100:]
        loss = first.logsumexp(-1).sum() + second.logsumexp(-1).sum()
        triple(second)
        return [loss]

    assert_refused(code)


def test_retain_grad_counts_once_and_sees_later_hooks():
    def code(z, _):
        z.retain_grad()
        z.retain_grad()
        triple(z)
        loss = z.sin().sum()
        loss.backward(retain_graph=True)
        z.grad = None
        return loss, z

    compare(code)


def test_retain_grad_before_a_write_is_refused():
    def code(z, _):
        z.retain_grad()
        return z.div_(2).sin().sum(), z

    assert_refused(code)


def test_a_hook_that_would_miss_a_reader_before_a_detached_write_is_refused():
    def code(z, _):
        loss = z.clone().sin().sum()
        z.detach().mul_(2)
        triple(z)
        return [loss]

    assert_refused(code)


@pytest.mark.parametrize("writes", [False, True])
def test_a_second_derivative_through_several_readers(writes):
    def code(z, bias):
        z = z.tanh() * bias
        if writes:
            z[:, 0] = 0
        (first,) = torch.autograd.grad(z.sin().sum() + z.cos().sum(), bias, create_graph=True)
        return [first.square().sum()]

    compare(code)


@pytest.mark.parametrize("classes", [slice(8, None), slice(3), slice(None, None, 2), 3], ids=str)
def test_a_reentrant_checkpoint_takes_some_classes(classes):
    compare(lambda z, _: [checkpoint(torch.sin, z[:, classes], use_reentrant=True).sum()])


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("written", [0, 1], ids=["input", "result"])
def test_a_write_that_a_functions_twin_would_miss_is_refused(written):
    def code(z, _):
        pair = z, Identity.apply(z)
        pair[1].sum()
        pair[written].data.mul_(2)
        return [pair[1 - written].logsumexp(-1).sum()]

    assert_refused(code, "clone")


def test_a_function_that_would_miss_a_gradient_added_to_detached_logits_is_refused():
    def code(z, bias):
        frozen = z.detach()
        frozen.add_(bias)
        return [Identity.apply(frozen).logsumexp(-1).sum()]

    assert_refused(code, "clone")


# Each gives a new tensor, a term of the loss, or nothing.
STEPS = {
    "view": lambda z, other: z[:],
    "scale": lambda z, other: z / 2,
    "sum": lambda z, other: z + other,
    "join": lambda z, other: torch.cat([z[:5], other[5:]]),
    "function": lambda z, other: Identity.apply(z),
    "KL": lambda z, other: F.kl_div(z.log_softmax(-1), other.softmax(-1), reduction="sum"),
    "read": lambda z, other: z.logsumexp(-1).sum(),
    "hook": lambda z, other: triple(z),
}


def test_random_branches_are_right_or_refused():
    compared = 0
    for seed in range(150):
        draw = random.Random(seed)
        steps = [
            (draw.choice(list(STEPS)), draw.randrange(60), draw.randrange(60)) for _ in range(5)
        ]

        def code(z, _, steps=steps):
            tensors, total = [z], 0
            for name, *places in steps:
                result = STEPS[name](*[tensors[at % len(tensors)] for at in places])
                if result is not None and result.dim():
                    tensors.append(result)
                elif result is not None:
                    total = total + result
            return [total + tensors[-1].sin().sum()]

        try:
            found = results(code, tokenloss.linear)
        except RuntimeError as error:
            if "materialize()" in str(error):
                continue
            raise
        compared += 1
        torch.testing.assert_close(found, results(code, F.linear), msg=str(steps))
    assert compared > 100
