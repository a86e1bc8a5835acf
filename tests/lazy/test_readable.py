"""The gradient that a hook or a custom Function gets acts as a real tensor."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import tokenloss
from reference import HERE
from tokenloss.lazy.pending import OwnPass

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")

TARGET = torch.arange(12, device=HERE.device).view(3, 4) * 7
LOSSES = {
    "own pass": lambda z: F.cross_entropy(z.flatten(0, 1), TARGET.flatten(), reduction="none"),
    "shared pass": lambda z: z.logsumexp(-1).flatten(),
    "program": lambda z: z.sin().mean(-1).flatten(),
}


def operands():
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": HERE.device, "requires_grad": True}
    return [torch.randn(shape, **options) for shape in ((3, 4, 8), (400, 8))]


def compare(code):
    """`code` runs backward, and may return more to compare."""

    def results(linear):
        leaves = operands()
        return code(linear(leaves[0] / 2, leaves[1])), [x.grad for x in leaves]

    torch.testing.assert_close(results(tokenloss.linear), results(F.linear))


def by_hook(z, use):
    z.register_hook(use)
    return z


def by_function(z, use):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            result = use(gradient)
            return gradient if result is None else result

    return Identity.apply(z)


def by_module(z, use):
    def hook(_, gradients):
        result = use(gradients[0])
        return None if result is None else (result,)

    module = torch.nn.Identity()
    module.register_full_backward_pre_hook(hook)
    return module(z)


WAYS = [by_hook, by_function, by_module]
WRITES = {
    "tokens": lambda g: g[:, :2].zero_(),
    "classes": lambda g: g[..., :100].mul_(3),
    "a list": lambda g: g.__setitem__((..., [0, 7]), 0),
    "a view": lambda g: g.view(-1, 400).clamp_(-1e-3, 1e-3),
    "all": lambda g: g.mul_(2),
    "data": lambda g: g.data[0].neg_(),
    "new data": lambda g: setattr(g, "data", g.data.clamp(-1e-3, 1e-3)),
}


@pytest.mark.parametrize("clones", [False, True])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("way", WAYS)
def test_a_write_reaches_the_operands(way, write, clones):
    def use(gradient):
        own = gradient.clone() if clones else gradient
        WRITES[write](own)
        return own if clones else None

    for loss in LOSSES.values():
        compare(lambda z, loss=loss: loss(way(z, use)).square().sum().backward())


@pytest.mark.parametrize("first", WAYS)
@pytest.mark.parametrize("second", WAYS)
def test_a_gradient_that_was_changed_can_be_changed_again(first, second):
    def code(z):
        z = second(
            first(z, lambda g: g + g.abs().mean(0) + torch.ones_like(g)), lambda g: g.mul_(2)
        )
        LOSSES["own pass"](z).sum().backward()

    compare(code)


def by_grad(result, leaf, gradient):
    return torch.autograd.grad(result, leaf, gradient)[0]


def by_backward(result, leaf, gradient):
    result.backward(gradient)
    return leaf.grad


@pytest.mark.parametrize("inner", [by_grad, by_backward])
@pytest.mark.parametrize("forward", [lambda x: x, torch.clone, torch.round])
@pytest.mark.parametrize("destination", [0, 1])
def test_a_function_can_use_the_gradient_of_another(inner, forward, destination):
    class Surrogate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second):
            ctx.save_for_backward(first, second.detach())
            return forward(first)

        @staticmethod
        @torch.enable_grad()
        def backward(ctx, gradient):
            leaf = ctx.saved_tensors[0].detach().requires_grad_()
            found = inner(leaf.tanh(), leaf, gradient)
            return (None, found) if destination else (found, None)

    for loss in LOSSES.values():
        compare(lambda z, loss=loss: loss(Surrogate.apply(z, z * 3)).square().sum().backward())


@pytest.mark.parametrize("way", WAYS)
def test_isnan_finds_a_nan(way):
    def code(z):
        seen, weights = [], torch.ones(12, dtype=z.dtype, device=z.device)
        weights[5] = torch.nan

        def use(gradient):
            seen.append(gradient.isnan())
            return gradient.masked_fill(gradient.isnan(), 0)

        LOSSES["own pass"](way(z, use)).backward(weights)
        assert seen[0].sum() == 400
        return seen

    compare(code)


def test_isnan_raises_where_the_gradient_cannot_be_computed():
    probabilities = tokenloss.linear(*operands()).softmax(-1)
    probabilities.register_hook(lambda gradient: print(bool(gradient.isnan().any())))
    with pytest.raises(RuntimeError, match="materialize"):
        probabilities.square().sum().backward()


@pytest.mark.parametrize("store", [lambda g: g, lambda g: g.detach().cpu().clone()])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("way", WAYS)
def test_each_backward_stores_its_own_gradient(way, loss, store):
    def code(z):
        seen = []
        for each in LOSSES[loss](way(z, lambda g: seen.append(store(g))))[:3]:
            each.backward(retain_graph=True)
        return [x * 1 for x in seen], seen[0] + seen[1]

    compare(code)


def test_a_backward_ignores_the_results_that_an_earlier_one_used():
    def code(z):
        seen = []
        z.register_hook(lambda g: seen.append(g.clone()))
        if isinstance(z, tokenloss.Logits):
            stats = tokenloss.token_stats(z, TARGET, stats=["entropy"])
            logprobs, entropy = stats.logprob, stats.entropy
        else:
            policy = torch.distributions.Categorical(logits=z)
            logprobs, entropy = policy.log_prob(TARGET), policy.entropy()
        logprobs.sum().backward(retain_graph=True)
        entropy.sum().backward()
        return seen

    compare(code)


def test_a_hook_on_the_loss_changes_the_gradient_of_the_logits():
    def code(z):
        z.retain_grad()
        is_lazy = isinstance(z, tokenloss.Logits)
        loss = tokenloss.cross_entropy(z, TARGET) if is_lazy else LOSSES["own pass"](z).mean()
        loss.register_hook(lambda g: 3 * g)
        loss.backward()
        return z.grad

    compare(code)


@pytest.mark.parametrize("way", WAYS)
def test_a_stored_gradient_holds_nothing_else_and_outlasts_the_weight(way):
    (hidden, weight), seen, expected = operands(), [], []
    LOSSES["own pass"](way(F.linear(hidden, weight), expected.append)).sum().backward()
    gc.collect()
    before = sum(type(x) is OwnPass for x in gc.get_objects())
    logits = tokenloss.linear(hidden, weight)
    root = weakref.ref(logits._root)
    LOSSES["own pass"](way(logits, seen.append)).sum().backward()
    del logits
    gc.collect()
    assert root() is None
    assert sum(type(x) is OwnPass for x in gc.get_objects()) == before
    weight.data.zero_()
    (gradient,) = seen
    for found in gradient * 1, copy.deepcopy(gradient), pickle.loads(pickle.dumps(gradient)):
        torch.testing.assert_close(found, expected[0])
    torch.testing.assert_close(gradient.tolist(), expected[0].tolist())
    torch.testing.assert_close(gradient.detach().cpu().numpy(), expected[0].cpu().numpy())
    assert repr(gradient).startswith("tensor(")


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_that_is_only_passed_on_is_not_computed(way):
    head = tokenloss.Head(8, 400, lazy=True, strict=True, dtype=torch.float64, device=HERE.device)
    hidden = operands()[0]
    LOSSES["own pass"](way(head(hidden), lambda g: g)).sum().backward()
    (expected,) = torch.autograd.grad(LOSSES["own pass"](hidden @ head.weight.T).sum(), hidden)
    torch.testing.assert_close(hidden.grad, expected)


def test_the_gradient_of_logits_at_their_softcap_is_refused():
    hidden, weight = operands()
    logits = tokenloss.linear(hidden, weight, softcap=0.5)
    with pytest.raises(RuntimeError, match=r"softcap of 0\.5.*materialize"):
        torch.autograd.grad(logits.logsumexp(-1).sum(), logits)


class Crossed(torch.autograd.Function):
    """Gives each input the gradient of the other, as a straight-through estimator does."""

    @staticmethod
    def forward(ctx, first, second):
        return first, second.clone()

    @staticmethod
    def backward(ctx, first, second):
        return second, first


class Straight(Crossed):
    @staticmethod
    def backward(ctx, first, second):
        return first, second


def both(function, z, other):
    first, second = function.apply(z, other)
    (LOSSES["own pass"](first) + 3 * LOSSES["shared pass"](second)).sum().backward()


@pytest.mark.parametrize("other", [lambda z: z / 2, lambda z: z[:1].expand_as(z).contiguous()[:]])
def test_a_function_with_two_results_computes_no_gradient(other, recwarn):
    compare(lambda z: both(Straight, z, other(z)))
    assert not [x for x in recwarn if "tokenloss" in str(x.message)]


def test_a_function_may_send_a_gradient_to_another_input():
    compare(lambda z: both(Crossed, z, z / 2))


@pytest.mark.parametrize("other", [lambda z: z.clamp(-1, 1), lambda z: z.round().detach()])
def test_a_function_cannot_send_on_a_gradient_that_is_never_computed(other):
    logits = tokenloss.linear(*operands())
    with pytest.raises(RuntimeError, match="materialize"):
        both(Crossed, logits, other(logits))


def test_a_function_may_return_other_tokens_than_it_gives_the_gradient_to():
    class Shifted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.transpose(0, 1)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    compare(lambda z: Shifted.apply(z[:, :3]).logsumexp(-1)[0].sum().backward())


def test_a_function_can_read_the_gradient_from_a_backward_of_its_own():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.logsumexp(-1)

        @staticmethod
        def backward(ctx, gradient):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                x.logsumexp(-1).backward(gradient)
            x.grad[0] *= 2
            return x.grad

    compare(lambda z: Doubled.apply(z).sum().backward())


def test_a_stored_gradient_that_was_never_computed_cannot_be_given_to_other_logits():
    logits, seen = tokenloss.linear(*operands()), []
    probabilities = logits.softmax(-1)
    probabilities.register_hook(seen.append)
    probabilities.square().sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="materialize"):
        logits.backward(seen[0])


@pytest.mark.parametrize("unfused", [False, True])
@pytest.mark.parametrize("part", [lambda z: z, lambda z: z / 2, lambda z: z[..., :2]])
def test_backward_gives_its_inputs_their_whole_gradient(part, unfused):
    def code(z):
        z = part(z)
        loss = z.logsumexp(-1).sum() + (z.cumsum(1).mean() if unfused else 0)
        loss.backward(inputs=[z])
        return z.grad, z.retains_grad

    compare(code)


def test_a_retained_gradient_can_be_given_to_other_logits():
    def code(z):
        half = z / 2
        LOSSES["own pass"](half).sum().backward(inputs=[half], retain_graph=True)
        z.backward(half.grad)

    compare(code)
