"""Kinds of fault that fused losses are prone to, each with a small input that shows it."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import reference
import tokenloss
from reference import HERE, assert_identical, check, given, interpreted, make, run
from schedules import forcing

# fp32 takes the row kernels, and bf16 the fast path where there is one.
PATHS = [("linear", torch.float32), ("linear", torch.bfloat16), ("dense", torch.float32)]
every_path = pytest.mark.parametrize(("source", "dtype"), PATHS, ids=str)
both_paths_of_a_head = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
STATS = ("entropy", "mean_logit", "argmax")


def check_loss(problem, target=None, **options):
    target = problem.target if target is None else target
    return check(tokenloss.cross_entropy, reference.cross_entropy, problem, target, **options)


# Known answers


def test_known_answers(place):
    logits = torch.rand(1, 4, 10, generator=torch.Generator().manual_seed(42))
    problem = given(place, logits, [[1, 2, 3, 4]])
    weights = torch.tensor([[1.0, -1, 1, -1]], device=place.device)

    def weighted(logits, **options):
        return tokenloss.cross_entropy(logits, problem.target, token_weight=weights, **options)

    def through_logprobs(logits):
        return -tokenloss.logprobs(logits, problem.target) * weights

    for losses in weighted(problem.lazy(), reduction="none"), through_logprobs(problem.lazy()):
        assert losses[0].tolist() == pytest.approx([2.0554, -2.1020, 1.8296, -2.6033], abs=5e-5)
    for mean in weighted, lambda logits: through_logprobs(logits).mean():
        found = run(mean, problem, upstream=1.0)
        assert found["value"].item() == pytest.approx(-0.2051, abs=5e-5)
        at_targets = found["d_logits"][0].diagonal(1).tolist()
        assert at_targets == pytest.approx([-0.2180, 0.2194, -0.2099, 0.2315], abs=5e-5)


# Values


@every_path
def test_scale_reaches_every_term(place, source, dtype):
    found = check_loss(given(place, [[1, 0]], [0], source, dtype, scale=2.0), upstream=1.0)
    assert found["value"].item() == pytest.approx(0.12693, abs=5e-6)
    if source == "dense":
        assert found["d_logits"][0].tolist() == pytest.approx([-0.23841, 0.23841], abs=5e-6)


@pytest.mark.parametrize(("logit", "softcap"), [(-20, None), (-100, 30.0)])
@every_path
def test_tile_padding_is_not_a_class(place, source, dtype, logit, softcap):
    rows = [[logit + step] * 5 for step in range(4)]  # one alone may round luckily in eager
    problem = given(place, rows, [3] * 4, source, dtype, softcap=softcap)
    found = check_loss(problem)
    assert found["value"].item() == pytest.approx(math.log(5), abs=5e-6)


@every_path
def test_all_classes_forbidden_but_the_target(place, source, dtype):
    classes = 600 if interpreted(place) and source == "linear" else 100_000
    logits = torch.full((1, classes), -math.inf)
    logits[0, classes // 2] = 3.0
    problem = given(place, logits, [classes // 2], source, dtype)
    found = run(tokenloss.cross_entropy, problem, problem.target)
    assert not any(result.any() for result in found.values())


@both_paths_of_a_head
def test_whole_slabs_of_forbidden_classes(place, schedule, dtype):
    logits = make(place, "dense", tokens=(5,), classes=600).tensors["logits"].detach()
    logits[:, :290] = logits[:, 310:] = -math.inf
    check_loss(given(place, logits, [290, 295, 300, 305, 309], "linear", dtype))


@every_path
def test_entropy_with_a_forbidden_class(place, source, dtype):
    problem = given(place, [[0, 0, -math.inf]], [0], source, dtype)
    arguments = tokenloss.token_stats, reference.token_stats, problem, problem.target
    found = check(*arguments, stats=("entropy",))
    _, reported = tokenloss.cross_entropy(problem.lazy(), problem.target, return_stats=("entropy",))
    for entropy in found["entropy"], reported.entropy:
        assert entropy.item() == pytest.approx(math.log(2), abs=5e-7)


@pytest.mark.parametrize("temperature", [1.0, 0.05])
@every_path
def test_logits_of_a_wide_range(place, source, dtype, temperature):
    """GPT-2's run from -155 to 65. The losses here go from 0 to 220 nats, before temperature."""
    logits = torch.linspace(-155, 65, 221).repeat(8, 1)
    problem = given(place, logits, [220, 219, 200, 181, 175, 130, 20, 0], source, dtype)
    for reduction in "mean", "none":
        check_loss(problem, temperature=temperature, reduction=reduction)


@pytest.mark.parametrize("weighted", [False, True])
def test_label_smoothing_far_from_zero(place, weighted):
    """The logsumexp and the mean logit are both near -100, and the loss is their difference.

    So in fp32 the value is as exact as the logits are, and no more: a limit that the docs state.
    """
    problem = make(place, "dense", kind="negative")
    weight = problem.uniform(0.1, 2, shape=(301,)) if weighted else None
    options = {"label_smoothing": 0.9, "weight": weight}

    def gradient_of(loss):
        return lambda *args: (value := loss(*args, **options)) - value.detach()

    losses = tokenloss.cross_entropy, reference.cross_entropy
    check(*map(gradient_of, losses), problem, problem.target)
    found = tokenloss.cross_entropy(problem.lazy(), problem.target, reduction="none", **options)
    logits = problem.full().double()
    exact = reference.cross_entropy(logits, problem.target, reduction="none", **options)
    assert (found - exact).abs().max() <= 2 * torch.finfo(torch.float32).eps * logits.abs().max()


@both_paths_of_a_head
def test_wild_rows_among_tame_ones(place, schedule, dtype):
    problem = make(place, dtype=dtype)
    hidden = problem.tensors["hidden"].detach().clone()
    hidden[0, 0] *= 16
    hidden[1, 1] *= 64
    problem = problem.replace(hidden=hidden)
    found = check_loss(problem, return_stats=("entropy", "argmax"))
    assert found["1.logprob"].min() < -200
    # Alone, so that the wild rows' errors cannot hide those of their neighbours.
    tame = found["1.logprob"] > -40
    check(
        lambda logits: tokenloss.logprobs(logits, problem.target)[tame],
        lambda logits: reference.logprobs(logits, problem.target)[tame],
        problem,
    )


@every_path
def test_small_values_survive(place, source, dtype):
    problem = given(place, [[20, 0]], [0], source, dtype)
    found = run(tokenloss.cross_entropy, problem, problem.target, upstream=1.0)
    gradient = found["d_logits"][0] if source == "dense" else found["d_weight"][:, 0]
    # Eager PyTorch gives 0 here, so the bound is the rounding of an exponent of 20.
    small, rounding = math.exp(-20), 20 * torch.finfo(torch.float32).eps
    assert found["value"].item() == pytest.approx(small, rel=rounding, abs=0)
    rounding += torch.finfo(dtype).eps
    assert gradient.tolist() == pytest.approx([-small, small], rel=rounding, abs=0)


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (None, {}),
        (None, {"normalizer": 0}),
        (None, {"normalizer": torch.tensor(0)}),
        (None, {"weight": torch.ones(301), "label_smoothing": 0.1}),
        ((0,), {}),
        ((2, 0), {"reduction": "none"}),
    ],
    ids=["ignored", "normalizer", "tensor normalizer", "class weights", "empty", "empty none"],
)
@pytest.mark.parametrize(
    "kind",
    [{"source": "dense"}, {"bias": True}, {"dtype": torch.bfloat16, "skip_masked": False}],
    ids=["dense", "skipped", "not skipped"],
)
def test_nothing_to_learn_from(place, kind, tokens, options):
    problem = make(place, tokens=tokens, **kind)
    options = {
        name: option.to(place.device) if torch.is_tensor(option) else option
        for name, option in options.items()
    }
    found = run(tokenloss.cross_entropy, problem, torch.full_like(problem.target, -100), **options)
    assert found.keys() == {"value", *(f"d_{name}" for name in problem.tensors)}
    assert not any(result.any() for result in found.values())


def assert_garbage_leaves_no_trace(clean, garbage):
    mask = clean.mask()
    per_token = clean.tensors.keys() & {"logits", "hidden", "down"}
    dirty = clean.replace(
        **{name: clean.tensors[name].masked_fill(~mask[..., None], garbage) for name in per_token}
    )
    for function, options in [
        (tokenloss.cross_entropy, {"token_weight": clean.uniform(-1, 2), "z_loss": 0.05}),
        (tokenloss.token_stats, {"stats": STATS, "temperature": clean.uniform(0.5, 2)}),
    ]:
        spoiled = {
            name: option.masked_fill(~mask, garbage) if torch.is_tensor(option) else option
            for name, option in options.items()
        }
        found = run(function, dirty, clean.target.masked_fill(~mask, 10**9), mask=mask, **spoiled)
        assert_identical(found, run(function, clean, clean.target, mask=mask, **options))
        assert not any(result.isnan().any() for result in found.values())
        assert not any(found[f"d_{name}"][~mask].any() for name in per_token)


@both_paths_of_a_head
def test_garbage_in_hidden_states_that_are_skipped(schedule, dtype):
    assert_garbage_leaves_no_trace(make(HERE, dtype=dtype, rank=8), math.nan)


@both_paths_of_a_head
def test_garbage_in_hidden_states_that_are_not_skipped(place, schedule, dtype):
    assert_garbage_leaves_no_trace(make(place, dtype=dtype, rank=8, skip_masked=False), math.nan)


@pytest.mark.parametrize("garbage", [math.nan, -math.inf, math.inf])
def test_garbage_in_masked_logits(place, garbage):
    assert_garbage_leaves_no_trace(make(place, "dense"), garbage)


@every_path
def test_a_nan_in_a_live_row_shows(place, source, dtype):
    problem = make(place, source, dtype)
    name, tensor = next(iter(problem.tensors.items()))
    tensor = tensor.detach().clone()
    tensor[1, 2, 3] = math.nan
    found = tokenloss.logprobs(problem.replace(**{name: tensor}).lazy(), problem.target)
    assert found.isnan().nonzero().tolist() == [[1, 2]]


@both_paths_of_a_head
def test_token_weights_of_zero(place, schedule, dtype):
    problem = make(place, dtype=dtype)
    found = check_loss(problem, token_weight=problem.mask().float())
    assert not found["d_hidden"][~problem.mask()].any()


@pytest.mark.parametrize("name", ["stream", "recompute"])
def test_many_chunks_are_not_summed_in_low_precision(name):
    problem = make(HERE, dtype=torch.bfloat16, kind="flat", tokens=(16_384,), classes=48, bias=True)
    with forcing(name):
        check_loss(problem, upstream=1.0)


@pytest.mark.parametrize("source", ["linear", "dense"])
def test_fp16_loss_scaling_keeps_small_gradients(place, schedule, source):
    """A divisor as in a large batch: before the loss scale, most of the gradient underflows."""
    problem = make(place, source, torch.float16, "flat")
    check_loss(problem, normalizer=2**22, upstream=65_536.0)


@every_path
def test_micro_batches_add_up_to_one_batch(source, dtype):
    problem = make(HERE, source, dtype, tokens=(2, 7))
    target = problem.target.clone()
    target[0, 1:] = -100

    def accumulated(logits, target):
        return sum(
            tokenloss.cross_entropy(logits[row], target[row], normalizer=8) for row in (0, 1)
        )

    check(accumulated, reference.cross_entropy, problem, target)


# Autograd and layout


@pytest.mark.parametrize(
    ("reduction", "finish"),
    [
        ("none", lambda losses: losses * torch.arange(losses.numel()).to(losses).view_as(losses)),
        ("none", lambda losses: losses.sum()),
        ("none", lambda losses: losses.T.contiguous()),
        ("mean", lambda loss: 3 * loss),
        ("mean", lambda loss: 0 * loss),
        ("mean", lambda loss: loss.div_(4)),
    ],
    ids=["first is 0", "stride 0", "transposed", "tripled", "zero", "in place"],
)
@every_path
def test_the_upstream_gradient_is_not_assumed(place, source, dtype, reduction, finish):
    problem = make(place, source, dtype)
    check(
        lambda logits: finish(tokenloss.cross_entropy(logits, problem.target, reduction=reduction)),
        lambda logits: finish(reference.cross_entropy(logits, problem.target, reduction=reduction)),
        problem,
    )


@every_path
def test_logits_may_feed_several_losses(source, dtype):
    problem = make(HERE, source, dtype)

    def both(losses):
        return lambda logits, target, mask: (
            losses.cross_entropy(logits, target, mask=mask),
            losses.logprobs(logits, target),
        )

    check(both(tokenloss), both(reference), problem, problem.target, problem.mask())


@pytest.mark.parametrize("loss", ["cross_entropy", "logprobs"])
@pytest.mark.parametrize(
    "kind",
    [{"source": "dense"}, {}, {"dtype": torch.bfloat16}, {"frozen": ("weight",)}],
    ids=["dense", "fp32", "bf16", "frozen"],
)
def test_backward_twice(schedule, kind, loss):
    problem = make(HERE, **kind)
    leaves = [tensor for tensor in problem.tensors.values() if tensor.requires_grad]

    def after_two_backward_passes(logits, target):
        result = getattr(tokenloss, loss)(logits, target)
        first = torch.autograd.grad(3 * result.sum(), leaves, retain_graph=True)
        copies = [gradient.clone() for gradient in first]
        second = torch.autograd.grad(3 * result.sum(), leaves, retain_graph=True)
        assert_identical(first, copies)
        for gradient, again in zip(first, second, strict=True):
            # A streamed gradient is scaled after it is summed, and a recomputed one before.
            rounding = reference.rounding_floor(gradient.dtype, gradient.double())
            assert reference.distance(again, gradient) <= 2 * rounding
            gradient.zero_(), again.zero_()  # as an optimiser would
        return result

    check(after_two_backward_passes, getattr(reference, loss), problem, problem.ignoring())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(schedule, use_reentrant):
    problem = make(HERE)
    hidden, weight = problem.tensors.values()

    def loss(hidden, weight):
        logits = tokenloss.linear(hidden, weight, backend=HERE.backend)
        return tokenloss.cross_entropy(logits, problem.ignoring())

    expected = torch.autograd.grad(loss(hidden, weight), [hidden, weight])
    checkpoint(loss, hidden, weight, use_reentrant=use_reentrant).backward()
    assert_identical((hidden.grad, weight.grad), expected)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(axis, step=1):
    """The same values in a larger tensor, whose other entries are garbage."""

    def layout(tensor):
        shape = list(tensor.shape)
        shape[axis] = shape[axis] * step + 1
        larger = tensor.new_full(shape, math.nan if tensor.is_floating_point() else 10**9)
        return larger.movedim(axis, 0)[1::step].movedim(0, axis).copy_(tensor)

    return layout


LAYOUTS = {
    "transposed": transposed,
    "shifted": sliced(1),
    "stepped": sliced(-1, step=2),
    "unaligned": sliced(-1),
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("logits", torch.float32), ("hidden", torch.bfloat16), ("weight", torch.bfloat16)],
    ids=str,
)
def test_strides(place, name, dtype, layout):
    if (name, layout) == ("weight", "expanded"):
        layout = "flat buffer"  # a view into sharded parameters: contiguous, at any address
    problem = make(place, "dense" if name == "logits" else "linear", dtype)
    tensor = problem.tensors[name].detach()
    if layout == "flat buffer":
        tensor = sliced(0)(tensor.flatten()).view_as(tensor)
    else:
        tensor = LAYOUTS[layout](tensor)
    check_loss(problem.replace(**{name: tensor}))


@pytest.mark.parametrize("layout", LAYOUTS)
@every_path
def test_strides_of_per_token_inputs(source, dtype, layout):
    problem = make(HERE, source, dtype)
    options = {
        "target": problem.target,
        "token_weight": problem.uniform(-1, 2),
        "temperature": problem.uniform(0.5, 2),
    }
    check_loss(problem, **{name: LAYOUTS[layout](tensor) for name, tensor in options.items()})


@every_path
def test_strided_vectors(place, source, dtype):
    """A 1-D view survives flattening with its stride."""
    problem, stepped = make(place, source, dtype, tokens=(5,), bias=True), LAYOUTS["stepped"]
    if source == "linear":
        problem = problem.replace(bias=stepped(problem.tensors["bias"].detach()))
    options = {
        "target": problem.target,
        "token_weight": problem.uniform(-1, 2),
        "temperature": problem.uniform(0.5, 2),
        "weight": problem.uniform(0.1, 2, shape=(301,)),
    }
    options = {name: stepped(tensor) for name, tensor in options.items()}
    check_loss(problem, **options)
    check_loss(problem, label_smoothing=0.1, **options)


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias", "down", "up"])
def test_partial_gradients(schedule, trained):
    frozen = {"hidden", "weight", "bias", "down", "up"} - {trained}
    found = check_loss(make(HERE, dtype=torch.bfloat16, bias=True, rank=8, frozen=frozen))
    assert found.keys() == {"value", f"d_{trained}"}


@every_path
def test_no_grad_with_inputs_that_require_grad(place, source, dtype):
    with torch.no_grad():
        assert check_loss(make(place, source, dtype)).keys() == {"value"}


@pytest.mark.parametrize("head", [{}, {"bias": True, "rank": 8}], ids=["plain", "bias and adapter"])
@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(schedule, hidden_dtype, head):
    problem = make(HERE, **head)
    problem = problem.replace(hidden=problem.tensors["hidden"].to(hidden_dtype))
    assert check_loss(problem, autocast=torch.bfloat16)["d_weight"].dtype == torch.float32


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 1)])
def test_masks_do_not_broadcast(shape):
    problem = make(HERE, tokens=(4, 4))
    mask = problem.mask().view(shape)
    check(tokenloss.logprobs, reference.logprobs, problem, problem.target, mask=mask)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_path
def test_tensors_on_another_device_than_the_current_one(place, source, dtype):
    check_loss(make(place._replace(device="cuda:1"), source, dtype))


@every_path
def test_compiled_with_ignored_targets(source, dtype):
    problem = make(HERE, source, dtype)
    torch.compiler.reset()

    @torch.compile(backend="aot_eager")
    def compiled(target, **tensors):
        logits = reference.Problem(tensors, problem.options, target).lazy()
        return tokenloss.cross_entropy(logits, target)

    def formula(target, **tensors):
        logits = reference.Problem(tensors, problem.options, target).full()
        return reference.cross_entropy(logits, target)

    check(compiled, formula, problem.ignoring(), **problem.tensors)


def test_fp32_gradients_far_beyond_the_softcap(place):
    """The slope there is about 1e-3, so each rounding of the capped logit costs it 5e-5."""
    problem = make(place, kind="negative", width=3, scale=2.0, softcap=50.0)
    wide = problem.replace(**{name: x.double() for name, x in problem.tensors.items()})
    found = run(tokenloss.logprobs, problem, problem.target, temperature=0.2)["d_weight"]
    exact = run(reference.logprobs, wide, problem.target, temperature=0.2, materialize=True)
    assert reference.distance(found, exact["d_weight"]) < 2e-4 * exact["d_weight"].norm()
