"""`accumulate=True`: what ends up in `.grad`, which hooks run, and what it costs."""

import contextlib
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given as for_all
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss as tl
from losses import distilling as distillation
from losses import supports as support
from meters import Meter, least_budget
from properties import repeatable
from ranks import launch
from reference import HERE, assert_identical, check, make, run
from schedules import forcing
from tokenloss.engine import accumulation
from tokenloss.engine.passes import Pass

CPU = SimpleNamespace(device="cpu", backend="torch")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FEW = {"tokens": (2, 2), "classes": 21, "width": 16}  # Triton's interpreter is slow.
EVERYTHING = {"bias": True, "rank": 4, "scale": 0.5, "softcap": 9.0, "vocab_size": 19}


@contextlib.contextmanager
def arrivals(weight):
    """Lists what autograd hands to the weight's own node: None if it was added in place."""
    seen, node = [], get_gradient_edge(weight).node
    with node.register_hook(lambda _, given: seen.extend(given)):
        yield seen


def verify(
    ours, formula, problem, *arguments, scale=0.7, times=1, autocast=None, in_place=True, **options
):
    """`check` for each `.grad` after `times` backward passes. The weight has one beforehand.

    `check` itself would call `torch.autograd.grad`, so it is given no input that needs a gradient.
    """
    names, like = list(problem.tensors), problem.tensors["weight"]
    earlier = problem.uniform(-0.1, 0.1, shape=like.shape).mul(scale).to(like.dtype)

    def step(is_ours, earlier, *inputs):
        leaves = {x: y.detach().requires_grad_() for x, y in zip(names, inputs, strict=False)}
        own = reference.Problem(leaves, problem.options | {"accumulate": True}, problem.target)
        weight, rest = leaves["weight"], inputs[len(names) :]
        weight.grad = grad = earlier.clone()
        loss, logits = (ours, own.lazy()) if is_ours else (formula, own.full())
        value = loss(logits, *rest, **options)
        upstream = scale * problem.uniform(-1, 2, shape=value.shape).to(value)
        with arrivals(weight) as seen, torch.autocast(weight.device.type, enabled=False):
            for left in reversed(range(times)):
                value.backward(upstream, retain_graph=left > 0)
        assert weight.grad is grad
        assert [x is None for x in seen] == [is_ours and in_place] * times
        return {"value": value.detach()} | {name: leaf.grad for name, leaf in leaves.items()}

    inputs = earlier, *(x.detach() for x in problem.tensors.values()), *arguments
    return check(lambda *x: step(True, *x), lambda *x: step(False, *x), *inputs, autocast=autocast)


def verify_cross_entropy(problem, **options):
    return verify(tl.cross_entropy, reference.cross_entropy, problem, problem.ignoring(), **options)


def exact_weight_gradient(problem):
    wide = problem.replace(**{name: x.double() for name, x in problem.tensors.items()})
    found = run(reference.cross_entropy, wide, problem.target, upstream=1.0, materialize=True)
    return found["d_weight"]


# Values and gradients


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(BF16, None), (FP16, None), (FP32, None), (FP32, BF16)], ids=str
)
def test_each_dtype_with_two_backward_passes(place, dtype, autocast):
    verify_cross_entropy(make(place, dtype=dtype, **FEW), autocast=autocast, times=2)


@pytest.mark.parametrize("name", ["keep", "keep some", "recompute"])
def test_each_schedule_with_the_heads_options(place, name):
    problem = make(place, dtype=BF16, **FEW, **EVERYTHING)
    with forcing(name):
        verify_cross_entropy(problem, reduction="none", scale=-3.0)


@repeatable(40)
@for_all(
    seed=st.integers(0, 999),
    dtypes=st.sampled_from([(BF16, None), (FP16, None), (FP32, None), (FP32, BF16), (FP32, FP16)]),
    kind=st.sampled_from(list(reference.KINDS)),
    tokens=st.integers(1, 70),
    schedule=st.sampled_from([None, "keep", "keep some", "recompute"]),
    head=st.fixed_dictionaries({}, optional={x: st.just(y) for x, y in EVERYTHING.items()}),
    skip_masked=st.booleans(),
    options=st.fixed_dictionaries(
        {"scale": st.sampled_from([1.0, -0.01, 3.0]), "times": st.integers(1, 2)},
        optional={"reduction": st.just("none"), "z_loss": st.just(0.01)},
    ),
)
def test_any_options(seed, dtypes, kind, tokens, schedule, head, skip_masked, options):
    shape = {"tokens": (tokens,), "seed": seed, "skip_masked": skip_masked}
    problem = make(CPU, "linear", dtypes[0], kind, **shape, **head)
    with forcing(schedule) if schedule else contextlib.nullcontext():
        verify_cross_entropy(problem, autocast=dtypes[1], **options)


def test_many_chunks_do_not_round_a_large_gradient_many_times():
    """Each token's share is below a rounding of what is there already."""
    problem = make(CPU, dtype=BF16, tokens=(512,), classes=21, accumulate=True)
    weight = problem.tensors["weight"]
    exact = 2 + exact_weight_gradient(problem)
    weight.grad = torch.full_like(weight, 2)
    with forcing("keep"):
        tl.cross_entropy(problem.lazy(), problem.target).backward()
    assert reference.distance(weight.grad, exact) <= 1.01 * reference.distance(
        exact.to(BF16), exact
    )


@pytest.mark.parametrize(("dtype", "autocast"), [(FP16, None), (FP32, FP16)], ids=str)
def test_a_loss_scale_saves_small_fp16_gradients(place, dtype, autocast):
    def small(loss):
        return lambda *arguments: 2.0**16 * loss(*arguments, normalizer=2.0**24)

    problem = make(place, dtype=dtype, **FEW)
    losses = small(tl.cross_entropy), small(reference.cross_entropy)
    found = verify(*losses, problem, problem.target, scale=0.1, autocast=autocast)
    assert found["hidden"].all()


@pytest.mark.parametrize(("live", "skip_masked"), [(0, True), (3, True), (3, False)])
def test_masked_garbage_and_padded_classes_leave_the_gradient_alone(place, live, skip_masked):
    problem = make(place, dtype=BF16, **FEW, vocab_size=19, skip_masked=skip_masked)
    problem.options["accumulate"], weight, found = True, problem.tensors["weight"], []
    mask = torch.arange(4, device=place.device).view(2, 2) >= 4 - live
    spoiled = problem.replace(hidden=problem.tensors["hidden"].where(mask[..., None], torch.nan))
    for each in problem, spoiled:
        weight.grad = torch.full_like(weight, 0.25)
        tl.cross_entropy(each.lazy(), each.target, mask=mask).backward()
        found.append(weight.grad)
    assert_identical(*found)
    assert (found[0][19 if live else 0 :] == 0.25).all()
    assert (found[0] != 0.25).any() == bool(live)


def test_a_support(place):
    problem = make(place, dtype=BF16, **FEW, vocab_size=19)
    ids = support.sampled(problem)
    verify(tl.logprobs, support.logprobs, problem, problem.ignoring(), support=ids)


def test_distillation(place):
    def ours(logits, target, *teacher):
        teacher = tl.linear(*teacher, backend=place.backend)
        return distillation.ours(logits, target, teacher, temperature=2.0)

    def formula(logits, target, *teacher):
        teacher = reference.widen(F.linear(*teacher))
        return distillation.formula(logits, target, teacher, temperature=2.0)

    student = make(place, dtype=BF16, **FEW)
    teacher = make(place, dtype=BF16, **FEW, seed=1, frozen=("hidden", "weight"))
    verify(ours, formula, student, student.ignoring(), *teacher.tensors.values())


def test_sampled_gradients_add_what_they_would_return(place):
    problem = make(place, tokens=(2,), classes=9, width=16, vocab_size=8, grad_samples=4)
    weight = problem.tensors["weight"]
    torch.manual_seed(0)
    returned = run(tl.cross_entropy, problem, problem.target, label_smoothing=0.1, upstream=1.0)
    weight.grad, problem.options["accumulate"] = torch.ones_like(weight), True
    torch.manual_seed(0)
    with arrivals(weight) as seen:
        tl.cross_entropy(problem.lazy(), problem.target, label_smoothing=0.1).backward()
    assert seen == [None]
    torch.testing.assert_close(weight.grad, 1 + returned["d_weight"])


# Lazy logits

READERS = {
    "log_softmax": lambda z, y: (z[:, :-1] / 0.7).log_softmax(-1).gather(-1, y[:, 1:, None]),
    "gather": lambda z, y: z.gather(-1, y[..., None]),
    "two transforms": lambda z, y: z.logsumexp(-1) + (2 * z).logsumexp(-1),
    "a loss and a reader": lambda z, y: F.cross_entropy(z.transpose(1, 2), y) + z.logsumexp(-1),
    "another bias": lambda z, y: (z + torch.linspace(0, 3, 21, device=y.device)).logsumexp(-1),
}


@pytest.mark.parametrize("name", READERS)
def test_plain_pytorch_on_lazy_logits(name):
    def ours(logits, target):
        return READERS[name](logits.float(), target)

    problem = make(HERE, dtype=BF16, **FEW)
    verify(ours, READERS[name], problem, problem.target, times=2)


def test_real_logits_add_their_gradient_as_usual():
    def ours(logits, target):
        return tl.cross_entropy(logits, target) + logits.materialize().square().mean()

    def formula(logits, target):
        return reference.cross_entropy(logits, target) + logits.square().mean()

    problem = make(HERE, **FEW)
    verify(ours, formula, problem, problem.target, in_place=False)


def test_a_custom_function_may_drop_the_gradient_of_lazy_logits():
    class Blocked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            return logits

        @staticmethod
        def backward(ctx, gradient):
            return None

    problem = make(HERE, **FEW, accumulate=True)
    weight = problem.tensors["weight"]
    weight.grad = torch.ones_like(weight)
    tl.cross_entropy(Blocked.apply(problem.lazy()), problem.target).backward()
    assert (weight.grad == 1).all()


def test_a_hook_on_lazy_logits_may_watch_but_not_replace_their_gradient():
    problem, seen = make(HERE, **FEW, accumulate=True), []

    def step(hook):
        logits = problem.lazy()
        logits.register_hook(hook)
        tl.cross_entropy(logits, problem.target).backward()

    step(lambda gradient: seen.append(gradient.shape) or gradient)
    assert seen == [(2, 2, 21)]
    with pytest.raises(RuntimeError, match=r"accumulate=True.*hook.*materialize"):
        step(lambda gradient: torch.zeros(gradient.shape, device=gradient.device))


# Autograd

LOSSES = {
    "scalar": tl.cross_entropy,
    "per token": lambda z, y: tl.logprobs(z, y).sum(),
    "support": lambda z, y: tl.cross_entropy(z, y, support=(y[..., None] + 1) % 21),
    "reader": lambda z, y: z.logsumexp(-1).sum(),
}


def with_and_without(loss=tl.cross_entropy):
    """Yields a loss, the hidden states and the weight, without `accumulate` and then with it."""
    for accumulate in False, True:
        problem = make(HERE, **FEW, accumulate=accumulate)
        hidden, weight = problem.tensors.values()
        weight.grad = torch.ones_like(weight)
        yield loss(problem.lazy(), problem.target), hidden, weight


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_backward_that_wants_the_weight_changes_its_grad(name):
    found = []
    for loss, hidden, weight in with_and_without(LOSSES[name]):
        returned = torch.autograd.grad(loss, [hidden, weight], retain_graph=True)
        torch.autograd.grad(loss, hidden, retain_graph=True)
        loss.backward(inputs=[hidden], retain_graph=True)
        assert (weight.grad == 1).all()
        weight.grad = None
        torch.autograd.grad(loss, weight, retain_graph=True)
        assert weight.grad is None
        loss.backward(inputs=[weight])
        found.append((*returned, hidden.grad, weight.grad))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", ["tensor", "node"])
def test_a_hook_that_changes_the_gradient_gets_it(kind):
    found = []
    for loss, _, weight in with_and_without():
        if kind == "tensor":
            weight.register_hook(lambda gradient: 3 * gradient)
        else:
            get_gradient_edge(weight).node.register_prehook(lambda given: (3 * given[0],))
        loss.backward()
        found.append(weight.grad)
    torch.testing.assert_close(*found)


def test_an_optimiser_in_a_hook_sees_the_whole_gradient_once():
    def two_losses(logits, target):
        return tl.cross_entropy(logits, target) + tl.logprobs(logits, target.flip(0)).sum()

    found = []
    for loss, _, weight in with_and_without(two_losses):
        weight.register_post_accumulate_grad_hook(lambda leaf: found.append(leaf.grad.clone()))
        loss.backward()
    assert len(found) == 2
    torch.testing.assert_close(*found)


def test_a_weight_frozen_after_forward_gets_nothing():
    _, (loss, _, weight) = with_and_without()
    weight.requires_grad_(False)
    loss.backward()
    assert (weight.grad == 1).all()


def test_a_graph_that_saved_the_old_grad_notices_the_change(place):
    problem = make(place, **FEW, accumulate=True)
    weight, target = problem.tensors["weight"], problem.target
    weight.grad = torch.ones_like(weight)
    stale = (weight * weight.grad).sum()
    tl.cross_entropy(problem.lazy(), target, support=target[..., None]).backward()
    with pytest.raises(RuntimeError, match="inplace operation"):
        stale.backward()


WEIGHTS = {
    "computed": lambda weight: (weight, 2 * weight),
    "transposed leaf": lambda weight: (weight.detach().T.contiguous().T.requires_grad_(),) * 2,
    "view of a leaf": lambda weight: (weight, weight[:20]),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_other_weights_get_the_ordinary_gradient(name):
    found = []
    for accumulate in False, True:
        problem = make(HERE, **FEW)
        leaf, weight = WEIGHTS[name](problem.tensors["weight"])
        logits = tl.linear(problem.tensors["hidden"], weight, accumulate=accumulate)
        loss = tl.cross_entropy(logits, problem.target % 20)
        for _ in range(2):
            loss.backward(retain_graph=True)
        found.append(leaf.grad)
    torch.testing.assert_close(*found)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs grad_dtype")
def test_a_bf16_weight_may_have_an_fp32_grad():
    problem = make(CPU, dtype=BF16, accumulate=True)
    weight = problem.tensors["weight"]
    exact = exact_weight_gradient(problem)
    weight.grad_dtype = FP32
    tl.cross_entropy(problem.lazy(), problem.target).backward()
    assert reference.distance(weight.grad, exact) < reference.distance(exact.to(BF16), exact) / 10


@pytest.mark.parametrize("value", [1, "yes", None])
def test_accumulate_must_be_a_bool(value):
    with pytest.raises(TypeError, match=f"accumulate must be True or False, but is {value!r}"):
        tl.Head(4, 7, accumulate=value)


# Whole models

CLASSES, WIDTH = 131, 16


class Model(nn.Module):
    """Predicts the next two tokens with one head. `how` is "fn", "lazy" or "plain"."""

    def __init__(self, how, tied=True, wrap=lambda function, *x: function(*x), **options):
        super().__init__()
        torch.manual_seed(0)
        self.how, self.wrap = how, wrap
        self.embedding, self.body = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight
        if how != "plain":
            self.head = tl.Head.from_linear(
                self.head, lazy=how == "lazy", accumulate=True, **options
            )

    def forward(self, tokens):
        hidden, total = self.embedding(tokens), 0
        for ahead in 1, 2:
            hidden = self.body(hidden).tanh()
            total = total + self.wrap(self.loss, hidden[:, :-ahead], tokens[:, ahead:]) / ahead
        return total

    def loss(self, hidden, target):
        if self.how == "fn":
            return self.head(hidden, lambda logits: tl.cross_entropy(logits, target))
        return F.cross_entropy(reference.widen(self.head(hidden)).transpose(1, 2), target)


def batches(rank=0):
    return torch.randint(CLASSES, (3, 2, 9), generator=torch.Generator().manual_seed(rank))


def train(model, micro_batches, unsynced=contextlib.nullcontext):
    """The gradients of one step."""
    for index, tokens in enumerate(micro_batches, 1):
        with unsynced(model) if index < len(micro_batches) else contextlib.nullcontext():
            model(tokens).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in gradients]


def train_in_place(model, micro_batches, *arguments):
    """`train`, in which the backward of each loss must be given a `.grad` to add into."""
    with mock.patch.object(Pass, "backward", autospec=True, side_effect=Pass.backward) as spy:
        gradients = train(model, micro_batches, *arguments)
    assert [x.args[-1] is not None for x in spy.call_args_list] == [True] * 2 * len(micro_batches)
    return gradients


def assert_as_good(ours, plain, exact):
    for found, eager, wanted in zip(ours, plain, exact, strict=True):
        bound = reference.ALLOWANCE * reference.distance(eager, wanted)
        bound += reference.rounding_floor(found.dtype, wanted)
        assert reference.distance(found, wanted) <= bound


WRAPS = {
    "as it is": lambda function, *x: function(*x),
    "checkpoint": lambda *x: checkpoint(*x, use_reentrant=False),
    "reentrant checkpoint": lambda *x: checkpoint(*x, use_reentrant=True),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("how", ["fn", "lazy"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_tied_weights_and_two_losses(dtype, how, wrap):
    ours = train_in_place(Model(how, wrap=WRAPS[wrap]).to(dtype), batches())
    plain = train(Model("plain").to(dtype), batches())
    assert_as_good(ours, plain, train(Model("plain").to(dtype).double(), batches()))


def test_a_pickled_head_keeps_the_option():
    head = pickle.loads(pickle.dumps(tl.Head(4, 7, lazy=True, accumulate=True)))
    with arrivals(head.weight) as seen:
        tl.cross_entropy(head(torch.ones(2, 4)), torch.tensor([1, 5])).backward()
    assert seen == [None]


@pytest.mark.parametrize("lazy", [False, True])
def test_an_enabled_model(lazy):
    pytest.importorskip("transformers")
    from hf.models import assert_same, batch, build, step

    model = tl.hf.enable(build(tie_word_embeddings=False), lazy=lazy, accumulate=True)
    with arrivals(model.lm_head.weight) as seen:
        ours = step(model, batch())
    assert seen == [None]
    assert_same(ours, step(build(tie_word_embeddings=False), batch()))


@pytest.mark.parametrize("name", ["scalar", "support"])
def test_compiled_code_breaks_its_graph(name):
    found = []
    for is_compiled in False, True:
        hidden, weight = (problem := make(HERE, **FEW)).tensors.values()

        def loss(hidden, weight, target, accumulate=is_compiled):
            return LOSSES[name](tl.linear(hidden.tanh(), weight, accumulate=accumulate), target)

        torch.compiler.reset()
        weight.grad = torch.ones_like(weight)
        function = torch.compile(loss, backend="eager") if is_compiled else loss
        with arrivals(weight) as seen:
            function(hidden, weight, problem.target).backward()
        assert [x is None for x in seen] == [is_compiled]
        found.append((hidden.grad, weight.grad))
    torch.testing.assert_close(*found)


def test_a_compiled_full_graph_is_refused_unless_the_weight_is_frozen():
    def loss(hidden, weight, target):
        return tl.cross_entropy(tl.linear(hidden, weight, accumulate=True), target)

    hidden, weight = (problem := make(HERE, **FEW)).tensors.values()
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"accumulate=True cannot be used with .*fullgraph=True"):
        compiled(hidden, weight, problem.target)
    arguments = hidden, weight.detach(), problem.target
    torch.testing.assert_close(compiled(*arguments), loss(*arguments))


# Several ranks


def test_two_ranks():
    launch(two_ranks, 2)


def two_ranks():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from distributed.syncing import fsdp_unsynced

    ddp, mine = nn.parallel.DistributedDataParallel, batches(dist.get_rank())
    mesh = init_device_mesh("cpu", (2,))

    def sharded(how, tied, dtype):
        model, policy = Model(how, tied), MixedPrecisionPolicy(dtype, FP32)
        if not tied:
            fully_shard(model.head, mesh=mesh, mp_policy=policy)
        return fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)

    def exact(tied):
        return [x / 2 for x in train(Model("plain", tied).double(), [*batches(0), *batches(1)])]

    views = {"gradient_as_bucket_view": True, "find_unused_parameters": True}
    for how, tied, options in ("fn", False, {}), ("lazy", True, views):
        model = ddp(Model(how, tied), **options)
        references = train(ddp(Model("plain", tied)), mine, ddp.no_sync), exact(tied)
        for _ in range(2):  # DDP rebuilds its buckets after the first step.
            model.zero_grad(set_to_none=False)
            assert_as_good(train_in_place(model, mine, ddp.no_sync), *references)

    for how, tied, dtype, unsynced in [
        ("fn", False, None, fsdp_unsynced),
        ("fn", True, BF16, contextlib.nullcontext),
        ("lazy", False, BF16, fsdp_unsynced),
        ("lazy", True, None, fsdp_unsynced),
    ]:
        ours = train_in_place(sharded(how, tied, dtype), mine, unsynced)
        assert_as_good(ours, train(sharded("plain", tied, dtype), mine, unsynced), exact(tied))

    split = Model("fn", tied=False, group=mesh.get_group())
    parallelize_module(split, mesh, {"head": ColwiseParallel()})
    references = (train(Model("plain", False).to(x), batches()) for x in (FP32, torch.float64))
    assert_as_good(found := train_in_place(split, batches()), *references)
    weight = split.head.weight
    returned = sum(torch.autograd.grad(split(x), weight)[0].full_tensor() for x in batches())
    torch.testing.assert_close(returned, found[-2])
    assert_identical(weight.grad.full_tensor(), found[-2])


# Costs


def cost(problem, loss=tl.cross_entropy, autocast=None):
    """The matmuls of one step, and its peak in bytes for each entry of the weight."""
    weight = problem.tensors["weight"]
    with Meter() as meter:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            value = loss(problem.lazy(), problem.target)
        value.backward()
    return meter.products / (problem.target.numel() * weight.numel()), meter.peak / weight.numel()


def large_head(dtype=BF16, **options):
    """Its weight is much larger than all else, the CPU's upcast squares included."""
    problem = make(CPU, dtype=dtype, tokens=(4,), width=256, classes=16_384, **options)
    problem.tensors["weight"].grad = torch.zeros_like(problem.tensors["weight"])
    return problem


@pytest.mark.parametrize(
    ("name", "dtype", "matmuls"),
    [("scalar", BF16, 3), ("scalar", FP16, 3), ("per token", FP32, 3), ("reader", BF16, 3)],
    ids=str,
)
def test_no_second_gradient_is_allocated(name, dtype, matmuls):
    problem = large_head(dtype)
    assert cost(problem, LOSSES[name])[1] >= dtype.itemsize
    problem.options["accumulate"] = True
    found, peak = cost(problem, LOSSES[name])
    assert found == matmuls
    assert peak < dtype.itemsize / 2


def test_under_autocast_the_only_large_tensor_is_one_cast(monkeypatch):
    problem, casts = large_head(FP32, accumulate=True), []
    empty = torch.Tensor.new_empty

    def noted(like, *shape, **options):
        casts.append(result := empty(like, *shape, **options))
        return result

    monkeypatch.setattr(torch.Tensor, "new_empty", noted)
    matmuls, peak = cost(problem, autocast=BF16)
    assert [x.dtype for x in casts if x.shape == problem.tensors["weight"].shape] == [BF16]
    assert matmuls == 3
    assert peak < 3


def test_several_losses_share_one_gradient_from_the_first_step():
    def three_losses(logits, target):
        return sum(tl.cross_entropy(logits, target.roll(ahead)) for ahead in range(3))

    problem = large_head(accumulate=True)
    problem.tensors["weight"].grad = None
    matmuls, peak = cost(problem, three_losses)
    assert matmuls == 9
    assert 2 <= peak < 3


@pytest.mark.parametrize("autocast", [None, BF16], ids=str)
def test_the_least_budget_holds_without_room_for_a_gradient(autocast):
    problem = make(CPU, dtype=FP32 if autocast else BF16, tokens=(6,), classes=601, accumulate=True)
    hidden, weight = problem.tensors.values()
    budget = problem.options["memory_budget"] = least_budget(
        tl.cross_entropy, problem, autocast=autocast
    )
    weight.grad = torch.zeros_like(weight)
    assert cost(problem, autocast=autocast)[1] * weight.numel() <= budget + hidden.nbytes
    verify_cross_entropy(problem, autocast=autocast)


# Streams

# One loss for each backward that adds into `.grad`, with its options for the head.
WRITERS = {
    "short": (tl.cross_entropy, {}),
    "short sampled": (tl.cross_entropy, {"grad_samples": 8}),
    "scalar": (lambda z, y: tl.cross_entropy(z, y, z_loss=0.1), {}),
    "by token": (lambda z, y: -tl.logprobs(z, y).mean(), {}),
    "support": (lambda z, y: tl.cross_entropy(z, y, support=(y[:, None] + 1) % 128), {}),
    "plain PyTorch": (F.cross_entropy, {}),
}


class Writer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.loss, options = WRITERS[name]
        self.options = options | {"accumulate": True, "skip_masked": False}
        problem = make(HERE, dtype=BF16, tokens=(64,), classes=128)
        self.hidden, self.target = problem.tensors["hidden"].detach(), problem.target
        self.weight = nn.Parameter(problem.tensors["weight"].detach())

    def forward(self, factor):
        torch.manual_seed(0)
        logits = tl.linear(self.hidden, self.weight, **self.options)
        return factor * self.loss(logits, self.target)


@pytest.mark.parametrize("name", WRITERS)
def test_each_stream_waits_for_the_one_that_added_before_it(name, monkeypatch):
    """With made-up streams: one for each of two losses, and one for the weight's node."""
    model, (first, second, last), waits = Writer(name), [mock.Mock() for _ in range(3)], []
    streams = mock.Mock(side_effect=[first, second, second, last])
    monkeypatch.setattr(accumulation, "_current_stream", streams)
    model.weight.register_post_accumulate_grad_hook(lambda _: waits.extend(last.mock_calls))
    with arrivals(model.weight) as seen:
        (model(1) + model(2)).backward()
    assert seen == [None]
    assert second.mock_calls == [mock.call.wait_stream(first)]
    assert waits == [mock.call.wait_stream(second)]


def stall():
    """Keeps the current stream busy for about 50 ms, so that any other gets ahead of it."""
    torch.cuda._sleep(10**8)


@pytest.fixture
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRITERS)
def test_ddp_built_on_a_side_stream(one_rank, name, monkeypatch):
    model, twin, side, addmm = Writer(name), Writer(name), torch.cuda.Stream(), torch.addmm
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        wrapped = nn.parallel.DistributedDataParallel(model)
    torch.cuda.synchronize()

    def late_addmm(
        *args, **kwargs
    ):  # A backward that reads from the device outlasts a first stall.
        stall()
        return addmm(*args, **kwargs)

    for factor in 1, 2, 4:
        model.zero_grad(), twin.zero_grad()
        twin(factor).backward()
        loss = wrapped(factor)
        with monkeypatch.context() as patch, arrivals(model.weight) as seen:
            patch.setattr(torch, "addmm", late_addmm)
            stall()
            loss.backward()
        assert seen == [None]
        assert twin.weight.grad.any()
        assert_identical(model.weight.grad, twin.weight.grad)


@pytest.mark.gpu
def test_losses_on_two_streams():
    model, twin, side = Writer("scalar"), Writer("scalar"), torch.cuda.Stream()
    for factor in 1, 2:  # The first round also fills each stream's cache of memory.
        model.zero_grad(), twin.zero_grad()
        (twin(factor) + twin(3)).backward()
        early = model(factor)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            late = model(3)
        late.register_hook(lambda _: stall())  # Its backward comes first, and makes `.grad`.
        torch.cuda.synchronize()
        (early + late).backward()
        assert_identical(model.weight.grad, twin.weight.grad)
