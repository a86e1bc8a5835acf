"""Each supported operation gives the values and gradients of real logits, without making them."""

import math

import pytest
import torch
import torch.nn.functional as F

import reference
import tokenloss
from lazy import idioms
from lazy.idioms import IDIOMS, staying_lazy
from reference import HERE, check, given, make, run


def check_idiom(idiom, problem, **options):
    with staying_lazy():
        return check(
            lambda z, y: _flat(idiom(z, y)),
            lambda z, y: _flat(idiom(z, y)),
            problem,
            problem.target,
            **options,
        )


def _flat(results):
    return tuple(results) if isinstance(results, (list, tuple)) else results


def check_closely(idiom, problem):
    """In float64, where any mistake is far larger than rounding."""
    problem = problem.replace(**{x: y.double() for x, y in problem.tensors.items()})
    with staying_lazy():
        found = run(lambda z, y: _flat(idiom(z, y)), problem, problem.target)
    expected = run(lambda z, y: _flat(idiom(z, y)), problem, problem.target, materialize=True)
    has_float32 = any(x.dtype == torch.float32 for x in expected.values())
    bound = 1e-4 if has_float32 else 1e-9
    torch.testing.assert_close(found, expected, rtol=bound, atol=bound)


@pytest.mark.parametrize("name", IDIOMS)
def test_each_idiom(name):
    check_closely(IDIOMS[name], make(HERE, bias=True, rank=3, scale=1.5, vocab_size=290))


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.parametrize("source", ["linear", "dense"])
def test_each_idiom_behind_a_softcap(name, source):
    check_closely(IDIOMS[name], make(HERE, source, softcap=9.0))


@pytest.mark.parametrize("name", ["policy step", "several logprobs", "logits alone", "row by row"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accuracy_on_both_backends(place, dtype, name):
    check_idiom(IDIOMS[name], make(place, dtype=dtype, bias=True, softcap=30.0))


@pytest.mark.parametrize("kind", reference.KINDS)
@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_accuracy_on_each_kind_of_logits(kind, dtype):
    check_idiom(idioms.policy_step, make(HERE, dtype=dtype, kind=kind))


def test_every_schedule(schedule):
    check_idiom(idioms.policy_step, make(HERE, classes=700))


def test_autocast():
    check_idiom(idioms.policy_step, make(HERE, bias=True), autocast=torch.bfloat16)


@pytest.mark.parametrize("frozen", [("hidden",), ("weight",), ("hidden", "weight")], ids=str)
@pytest.mark.parametrize("name", ["policy step", "logits alone"])
def test_frozen_operands(name, frozen):
    check_idiom(IDIOMS[name], make(HERE, frozen=frozen))


def test_a_tiny_loss_keeps_its_digits(place):
    found = run(idioms.logprobs, given(place, [[20.0, 0.0]], [0], "linear"), torch.tensor([0]))
    assert found["value"].item() == pytest.approx(-math.exp(-20), rel=1e-4)


@pytest.mark.parametrize("read", [idioms.logprobs, lambda z, y: z.gather(-1, y[..., None])])
def test_tokens_that_are_never_read_leave_no_trace(place, read):
    problem = make(place)
    keep, hidden = idioms.some(problem.target), problem.tensors["hidden"]
    dirty = problem.replace(hidden=hidden.where(keep[..., None], torch.nan))
    dirty = dirty.replace(weight=problem.tensors["weight"].clone())  # Both are then a first call.
    results = [run(lambda z, y: read(z[keep], y[keep]), x, x.target) for x in (dirty, problem)]
    reference.assert_identical(*results)


def test_nansum_leaves_out_only_the_class_that_is_nan():
    problem = make(HERE)
    weight = problem.tensors["weight"].detach().clone()
    weight[5] = torch.nan
    problem = problem.replace(weight=weight)
    with staying_lazy():
        found = problem.lazy().nansum(-1)
    torch.testing.assert_close(found, problem.lazy().materialize().nansum(-1))
    assert found.all()


def test_forbidden_classes():
    problem = make(HERE)
    forbidden = torch.zeros(301, device=HERE.device).index_fill(
        0, torch.tensor([5]).to(HERE.device), -math.inf
    )
    check_idiom(lambda z, y: idioms.logprobs(z + forbidden, y.clamp(min=6)), problem)


def test_a_temperature_and_a_bias_get_their_gradients():
    problem = make(HERE, bias=True)
    temperature = problem.uniform(0.5, 2)[..., None].requires_grad_()
    bias = problem.uniform(shape=(301,)).requires_grad_()

    def loss(z, temperature, bias):
        return idioms.logprobs((z + bias) / temperature, problem.target)

    with staying_lazy():
        check(loss, loss, problem, temperature, bias)


def test_attributes():
    problem = make(HERE, dtype=torch.bfloat16)
    lazy, real = problem.lazy(), problem.lazy().materialize()

    def attributes(z):
        sizes = z.shape, z.size(), z.size(1), z.dim(), z.ndim, len(z), z.numel(), z.element_size()
        made = z.new_ones(2), torch.zeros_like(z[0, 0]), problem.target.to(z)
        flags = z.requires_grad, z.detach().requires_grad, z.is_cuda, z.is_floating_point()
        dtypes = z.dtype, z.float().dtype, (z / 2).dtype, (z * idioms.per_token(z)).dtype
        return sizes, [(x.dtype, x.shape) for x in made], flags, dtypes, z.device

    with staying_lazy():
        assert attributes(lazy) == attributes(real)
        assert "shape=(3, 11, 301)" in f"{lazy!r}"
    assert isinstance(lazy, tokenloss.Logits)
    assert (lazy[:, 1:].stride(), lazy[:, 1:].is_contiguous()) == (real[:, 1:].stride(), False)
    assert isinstance(lazy, torch.Tensor)


def test_every_tokenloss_function_takes_them():
    def losses(z, y):
        z, teacher = z / 2, idioms.teacher_of(z)
        return (
            tokenloss.cross_entropy(tokenloss.dense(z, softcap=4.0, vocab_size=300), y % 300),
            tokenloss.kl_divergence(z, teacher),
            tokenloss.token_stats(z[:, 1:], y[:, 1:], stats=["entropy"]).entropy,
            tokenloss.policy_loss(z, y, idioms.ramp(z, len(y))).loss,
            tokenloss.top_k(z, 2).ids,
            tokenloss.compat.chunked_cross_entropy(z, y),
        )

    check_closely(losses, make(HERE))


@pytest.mark.parametrize("bad", [-1, -100, 301])
def test_an_index_outside_the_vocabulary(bad):
    problem = make(HERE)
    index = problem.target.index_fill(1, torch.tensor([0], device=HERE.device), bad)
    if HERE.device == "cpu":
        with pytest.raises(ValueError, match=f"holds {bad}, but the classes run from 0 to 300"):
            idioms.logprobs(problem.lazy(), index)
    else:
        assert idioms.logprobs(problem.lazy(), index)[:, 0].isnan().all()


@pytest.mark.parametrize("is_first", [True, False])
def test_cross_entropy_refuses_bad_arguments_whoever_read_before(is_first):
    problem = make(HERE)
    z, target = problem.lazy()[0], problem.target[0]
    if not is_first:
        z.logsumexp(-1)
    with pytest.raises(ValueError, match="label_smoothing"):
        F.cross_entropy(z, target, label_smoothing=2)
    with pytest.raises(TypeError, match="integer class ids"):
        F.cross_entropy(z, target > 5)


def test_a_logit_of_inf():
    bias = torch.zeros(301, device=HERE.device).index_fill(
        0, torch.tensor(7).to(HERE.device), math.inf
    )
    assert (make(HERE).lazy() + bias).logsumexp(-1).isposinf().all()


@pytest.mark.parametrize("reader", ["plain code", "a tokenloss function"])
def test_an_fp16_head_takes_a_factor_that_fp16_cannot_hold(reader):
    problem = make(HERE, dtype=torch.float16)
    z = problem.lazy().float() / torch.tensor(1e-5)
    with staying_lazy():
        stats = tokenloss.token_stats(z, stats=["argmax"]) if reader != "plain code" else None
        best, total = (stats.argmax, stats.logsumexp) if stats else (z.argmax(-1), z.logsumexp(-1))
    exact = problem.replace(**{x: y.double() for x, y in problem.tensors.items()}).full() / 1e-5
    torch.testing.assert_close(total.double(), exact.logsumexp(-1), rtol=1e-3, atol=0)
    torch.testing.assert_close(
        exact.gather(-1, best[..., None])[..., 0], exact.amax(-1), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 100.0), (torch.float16, -1e9)], ids=str
)
def test_a_wide_bias_keeps_its_digits(dtype, size):
    problem = make(HERE, dtype=dtype)
    bias = problem.uniform(shape=(301,)) + size * (torch.arange(301, device=HERE.device) % 2)
    z, expected = problem.lazy().float() + bias, problem.full() + bias
    torch.testing.assert_close(z.materialize(), expected)
    assert idioms.entropy(z.materialize()).isfinite().all()
    torch.testing.assert_close(z.amin(-1), expected.amin(-1), rtol=1e-2, atol=0.1)


def test_nothing_to_learn_from():
    problem = make(HERE)
    nothing = torch.full_like(problem.target, -100)
    found = run(lambda z: F.cross_entropy(z[0], nothing[0]), problem)
    assert not any(x.any() for x in found.values())
    assert found.keys() == {"value", "d_hidden", "d_weight"}


def test_an_index_may_be_changed_before_backward():
    def reuse(z, y):
        index = y[..., None].clone()
        result = z.log_softmax(-1).gather(-1, index)
        if isinstance(z, tokenloss.Logits):
            index.zero_()
        return result

    check_closely(reuse, make(HERE))


def test_padding_as_accelerate_does_it():
    def padded(z):
        result = z.new_zeros((3, torch.tensor(14), 301)) + -100
        result[:, :11, :] = z
        return result

    problem = make(HERE)
    lazy, real = problem.lazy().detach(), problem.full().detach()
    with staying_lazy():
        assert torch.equal(padded(lazy).argmax(-1), padded(real).argmax(-1))
    with pytest.warns(UserWarning, match="tokenloss"):
        torch.testing.assert_close(padded(lazy).tril(), padded(real).tril())


def test_the_tensor_constructor_gives_an_alias():
    def read(z):
        alias = torch.Tensor(z)
        return alias[:, 1:].sin().sum(-1), z.logsumexp(-1)

    with staying_lazy():
        check(read, read, make(HERE))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_they_cannot_be_a_parameter(requires_grad):
    with pytest.raises(TypeError, match=r"nn\.Parameter needs real memory.*materialize"):
        torch.nn.Parameter(make(HERE).lazy(), requires_grad)


def test_the_meta_device_needs_no_values():
    z = make(HERE).lazy()
    with staying_lazy():
        found = z.to("meta"), z.detach().to("meta", torch.half)
    shown = [(x.device.type, x.shape, x.dtype, x.requires_grad) for x in found]
    assert shown == [
        ("meta", (3, 11, 301), torch.float32, True),
        ("meta", (3, 11, 301), torch.half, False),
    ]
