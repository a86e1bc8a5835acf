import operator

import pytest
import torch
import torch.nn.functional as F

import tokenloss
from lazy import idioms
from reference import HERE


@pytest.mark.parametrize("part", ["loss", "both", "both in one graph"])
def test_compiled_code_reads_lazy_logits(part):
    torch.compiler.reset()
    torch.manual_seed(0)
    head = tokenloss.Head(8, 50, lazy=True, strict=True, softcap=3.0, device=HERE.device)
    hidden = torch.randn(2, 5, 8, device=HERE.device, requires_grad=True)
    target = torch.randint(50, (2, 5), device=HERE.device)

    def loss(logits):
        return idioms.policy_step(logits, target)[0].mean() + idioms.ce(logits, target)

    def both(hidden):
        return loss(head(hidden))

    def results(value):
        return value, torch.autograd.grad(value, [hidden, head.weight])

    expected = results(loss(head(hidden).materialize()))
    if part == "loss":
        loss = torch.compile(loss, backend="aot_eager")
    else:
        both = torch.compile(both, backend="aot_eager", fullgraph=part != "both")
    torch.testing.assert_close(results(both(hidden)), expected)


def assert_as_on_real_logits(function, fullgraph=True, made_inside=True):
    """There are as many tokens as classes, so that swapped operands would fit."""
    torch.compiler.reset()
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": HERE.device, "requires_grad": True}
    hidden, weight, other = (torch.randn(20, x, **options) for x in (8, 8, 20))

    def results(value):
        inputs = hidden, weight, other
        return value, torch.autograd.grad(value.sin().sum(), inputs, materialize_grads=True)

    def lazy():
        return tokenloss.linear(hidden, weight)

    how = {"backend": "aot_eager", "fullgraph": fullgraph}
    if made_inside:
        found = torch.compile(lambda: function(lazy(), other), **how)()
    else:
        found = torch.compile(function, **how)(lazy(), other)
    torch.testing.assert_close(results(found), results(function(F.linear(hidden, weight), other)))


@pytest.mark.filterwarnings("ignore:tokenloss")
@pytest.mark.parametrize("name", ["matmul", "sub", "truediv", "pow", "mod", "lt", "ge"])
def test_operators_keep_the_order_of_their_operands(name):
    def function(z, other):
        z, other, combine = z.sigmoid(), other.abs(), getattr(operator, name)
        pairs = (z, other), (other, z), (z, z.T)
        return torch.stack([(combine(*x) * other).sum(-1) for x in pairs]).tanh()

    assert_as_on_real_logits(function)


@pytest.mark.filterwarnings("ignore:tokenloss")
@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv"])
def test_operators_in_place_change_the_logits(name):
    def function(z, other):
        row, before = z[0], other.sum(-1)
        getattr(operator, name)(z, other)
        return z.logsumexp(-1) + row.sum() + other.sum(-1) - before

    assert_as_on_real_logits(function)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Logsumexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits.softmax(-1))
        return logits.logsumexp(-1)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient[:, None] * ctx.saved_tensors[0]


@pytest.mark.filterwarnings("ignore:tokenloss")
@pytest.mark.parametrize("made_inside", [True, False])
@pytest.mark.parametrize("custom", [Reversal, Logsumexp])
def test_a_custom_function_gives_its_gradient(custom, made_inside):
    def function(z, other):
        return custom.apply(z).sum(-1) + z.logsumexp(-1)

    assert_as_on_real_logits(function, fullgraph=made_inside, made_inside=made_inside)
