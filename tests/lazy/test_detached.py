"""Logits without a gradient hold no activations, and those with one never lose their history."""

import random
import weakref

import pytest
import torch
import torch.nn.functional as F

import tokenloss
from reference import HERE

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")
LINEARS = F.linear, tokenloss.linear


def leaves():
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": HERE.device, "requires_grad": True}
    return [torch.randn(shape, **options) for shape in ((2, 160, 8), (700, 8), (700,))]


def detached_after(use):
    def run(z, bias):
        use(z, bias)
        return z.detach()

    return run


KEPT = {
    "detach": lambda z, bias: z.detach(),
    "data": lambda z, bias: z.data,
    "last token": lambda z, bias: z[:, -1].detach(),
    "softmax": lambda z, bias: z.softmax(-1).detach(),
    "copy": lambda z, bias: z.detach().float().cpu().clone(),
    "comparison": lambda z, bias: z > 0,
    "no_grad": torch.no_grad()(lambda z, bias: z * 2),
    "bias": lambda z, bias: (z + bias).detach(),
    "operand": lambda z, bias: (z.sin() * bias).detach(),
    "large operand": lambda z, bias: (z.sin() * bias.expand(z.shape).clone()).detach(),
    "classes": lambda z, bias: z[..., 300:].softmax(-1).detach(),
    "written": detached_after(lambda z, bias: z[0].mul_(bias)),
    "hooked": detached_after(lambda z, bias: z[0].register_hook(print)),
    "read": detached_after(lambda z, bias: z[..., 300:].logsumexp(-1)),
    "in place": lambda z, bias: z.sin().detach_(),
    "real": detached_after(lambda z, bias: z.cumsum(1)),
}


@pytest.mark.parametrize("name", KEPT)
def test_the_activations_are_freed(name):
    hidden, weight, bias = leaves()
    activation = torch.tensor(0.5, dtype=torch.float64, device=HERE.device)
    kept = [KEPT[name](x(hidden * activation, weight), bias * activation) for x in LINEARS]
    memory = weakref.ref(activation.untyped_storage())
    del activation
    assert memory() is None
    for each in kept:
        assert not each.requires_grad
        each[0] *= each[1]
    torch.testing.assert_close(*[x.sum(-1) for x in kept])


@pytest.mark.parametrize("survivor", ["view", "result", "loss"])
def test_the_history_lasts_while_anything_needs_it(survivor):
    def gradients(linear):
        hidden, weight, _ = leaves()
        z = linear(hidden * 2, weight)
        detached = z.detach()
        z = {"view": z[:, 1:], "result": z.tanh(), "loss": z.sin().sum()}[survivor]
        detached.amax(-1)
        (first,) = torch.autograd.grad(z.square().sum(), hidden, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), weight)

    torch.testing.assert_close(*map(gradients, LINEARS))


def test_some_classes_get_a_gradient_after_an_earlier_result_has_gone():
    def gradients(linear):
        hidden, weight, _ = leaves()
        z = linear(hidden * 2, weight)
        z[..., 300:].logsumexp(-1)
        return torch.autograd.grad(z[..., 300:].logsumexp(-1).sum(), (hidden, weight))

    torch.testing.assert_close(*map(gradients, LINEARS))


@pytest.mark.parametrize(
    "change", [lambda z: z.view(-1, 700), lambda z: z / 2], ids=["view", "new"]
)
def test_compiled_code_may_replace_the_only_reference(change):
    torch.compiler.reset()

    def replace(output):
        output["logits"] = change(output["logits"])

    def gradients(linear, replace):
        hidden, weight, _ = leaves()
        output = {"logits": linear(hidden * 2, weight)}
        detached = output["logits"].detach()
        replace(output)
        loss = output["logits"].logsumexp(-1).sum()
        return detached.amax(-1), torch.autograd.grad(loss, (hidden, weight))

    compiled = torch.compile(replace, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        found = gradients(tokenloss.linear, compiled)
        torch.testing.assert_close(found, gradients(F.linear, replace))


def test_compiled_code_may_return_only_detached_logits():
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(hidden, weight):
        z = tokenloss.linear(hidden, weight)
        return z.logsumexp(-1).sum(), z.detach()

    hidden, weight, _ = leaves()
    for _ in range(2):  # The compiler holds on to its first arguments.
        activation = torch.ones_like(hidden)
        memory, kept = (
            weakref.ref(activation.untyped_storage()),
            step(hidden * activation, weight)[1],
        )
        del activation
    assert memory() is None
    torch.testing.assert_close(kept.amax(-1), F.linear(hidden, weight).amax(-1))


def test_the_history_may_be_freed_during_a_compilation():
    torch.compiler.reset()
    hidden, weight, _ = leaves()
    held = [tokenloss.linear(hidden * 1, weight)]
    old = held[0].detach()

    def backend(graph, _):
        held.clear()  # as the garbage collector may
        return graph

    found = torch.compile(lambda z: (z * 2).logsumexp(-1), backend=backend, fullgraph=True)(old)
    torch.testing.assert_close(found, (F.linear(hidden, weight) * 2).logsumexp(-1))
    tokenloss.linear(hidden, weight)
    assert old._root.is_cut_off


def test_a_loop_over_some_classes_has_one_backward():
    hidden, weight, _ = leaves()
    z = tokenloss.linear(hidden, weight)
    loss = sum(z[:, at : at + 10, 300:].logsumexp(-1).sum() for at in range(0, 160, 10))
    assert loss.requires_grad
    assert [len(child.nodes) for _, child in z._root.children] == [1]


def test_two_writes_through_one_detached_tensor_keep_the_gradient():
    def gradients(linear):
        hidden, weight, _ = leaves()
        z = linear(hidden, weight)
        z.detach().div_(2).clamp_(max=1)
        return torch.autograd.grad(z.logsumexp(-1).sum(), (hidden, weight))

    torch.testing.assert_close(*map(gradients, LINEARS))


# Each gives a tensor to keep, a term of the loss, or nothing.
STEPS = {
    "view": lambda z, bias: z[1:],
    "detach": lambda z, bias: z.detach(),
    "sine": lambda z, bias: z.sin() * bias[: z.shape[-1]],
    "bias": lambda z, bias: z + bias[: z.shape[-1]],
    "classes": lambda z, bias: z[..., 20:],
    "write": lambda z, bias: z.div_(2),
    "write with a gradient": lambda z, bias: z.add_(bias[: z.shape[-1]]),
    "read": lambda z, bias: z.clone().logsumexp(-1).sum(),
    "loss": lambda z, bias: F.cross_entropy(z.clone(), z.argmax(-1)),
    "real": lambda z, bias: z.cumsum(0).mean(),
}


def run_dropping(seed, linear):
    draw, (hidden, weight, bias) = random.Random(seed), leaves()
    tensors, total = [linear(hidden[0, :12] * 2, weight)], bias.sum()
    for _ in range(9):
        step, at = STEPS[draw.choice(["detach", *STEPS])], draw.randrange(len(tensors))
        tensors.append(step(tensors[at], bias))
        total = total if tensors[-1].dim() else total + tensors.pop()
        if len(tensors) > 1 and draw.random() < 0.5:
            del tensors[draw.randrange(len(tensors))]
    total = total + sum(x.logsumexp(-1).sum() for x in tensors)
    return total, torch.autograd.grad(total, (hidden, weight, bias), materialize_grads=True)


def test_random_programs_that_drop_tensors():
    compared = 0
    for seed in range(60):
        try:
            expected = run_dropping(seed, F.linear)
        except RuntimeError:  # A write has spoilt what autograd saved.
            continue
        compared += 1
        torch.testing.assert_close(run_dropping(seed, tokenloss.linear), expected, msg=str(seed))
    assert compared > 40
