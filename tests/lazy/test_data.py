"""`.data` and `requires_grad_` change one tensor, and leave its older views alone."""

import pytest
import torch
import torch.nn.functional as F

import tokenloss
from reference import HERE

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")


def results(code, linear):
    """`code` gives logits, whose values and gradients are compared."""
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": HERE.device, "requires_grad": True}
    leaves = [torch.randn(shape, **options) for shape in ((3, 4, 8), (400, 8))]
    found = [x.logsumexp(-1) for x in code(linear(leaves[0] / 2, leaves[1]))]
    sum(x.square().sum() for x in (*found, *leaves)).backward()
    return found, [x.grad for x in leaves]


def restored(z):
    old = z.data
    z.data = z.data / 2
    z.data = old
    return [z]


def older_views(z):
    views = z[:, :-1], z[:], z.detach()
    z.data = z.data / 2
    return z, z[1], *views


def assigned_to_a_view(z):
    view = z[:]
    view.data = z.data / 2
    return z, view


def assigned_to_pieces(z):
    pieces = z[0], z[:, -1], z[..., :5]
    for piece in pieces:
        piece.data = piece.data / 2
    return z, *pieces


def set_and_resized(z):
    z = z.detach()
    whole, first, second = z[:], z[0], z[1]
    whole.set_(torch.ones(z.shape, dtype=z.dtype, device=z.device))
    first.set_(torch.ones(2, 400, dtype=z.dtype, device=z.device))
    second.resize_(2, 400)
    second.mul_(3)
    return z, z[2], whole, first, second


def new_shape_and_dtype(z):
    z = z.detach()
    z.data = z.data[:, :3].float()
    assert (z.shape, z.dtype) == ((3, 3, 400), torch.float32)
    return [z / z.size(1)]


def infinite_and_then_finite(z):
    z.data[..., :3] = -torch.inf
    z.data.clamp_(min=-1)
    return [z]


def made_a_leaf(z):
    leaf = z.detach()
    older = leaf[:, :-1]
    leaf.requires_grad_()
    (leaf.logsumexp(-1).sum() + older.logsumexp(-1).sum()).backward()
    return [leaf.grad * 100]


def descended_by_hand(z):
    leaf = z.detach().clone()
    leaf.requires_grad_()
    for _ in range(3):
        leaf.logsumexp(-1).sum().backward()
        leaf.data, leaf.grad = leaf.data - 10 * leaf.grad, None
    return [leaf]


def optimised(z):
    leaf = z.detach()[:1].clone()
    leaf.requires_grad_()
    optimizer = torch.optim.Adam([leaf], 0.1)
    for _ in range(5):
        leaf.logsumexp(-1).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [leaf]


@pytest.mark.parametrize(
    "code",
    [
        restored,
        older_views,
        assigned_to_a_view,
        assigned_to_pieces,
        set_and_resized,
        new_shape_and_dtype,
        infinite_and_then_finite,
        made_a_leaf,
        descended_by_hand,
        optimised,
    ],
)
def test_like_real_logits(code):
    torch.testing.assert_close(results(code, tokenloss.linear), results(code, F.linear))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "sigmoid"])
def test_a_write_that_would_change_pytorchs_backward_is_refused(name):
    def code(z):
        result = z.sigmoid() if name == "sigmoid" else getattr(z, name)(-1)
        result.data.clamp_(min=1e-3)

    with pytest.raises(RuntimeError, match=r"clamp_ writes through \.data.*materialize"):
        results(code, tokenloss.linear)


def test_a_view_of_all_the_real_logits_refuses_a_hook():
    def code(z):
        view = z[:]
        z.cumsum(1)
        view.register_hook(lambda gradient: 2 * gradient)

    with pytest.raises(RuntimeError, match="materialize"):
        results(code, tokenloss.linear)
