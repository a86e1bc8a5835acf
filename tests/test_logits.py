import copy
import pickle

import pytest
import torch
from torch import nn

import reference
import tokenloss
from reference import HERE, assert_identical, check, make, run

SOURCES = ["linear", "dense"]
EVERYTHING = {"bias": True, "rank": 8, "scale": 1.5, "softcap": 12.0}
HEAD_OPTIONS = [
    {"bias": True},
    {"scale": 0.25},
    {"scale": -1.5},
    {"softcap": 5.0},
    {"classes": 320, "vocab_size": 301},
    {"rank": 8},
    {"rank": 3},
    {"width": 30},
    {"skip_masked": False},
    {"memory_budget": "1MiB"},
]


def check_loss(problem, **options):
    arguments = tokenloss.cross_entropy, reference.cross_entropy, problem, problem.ignoring()
    return check(*arguments, **options)


@pytest.mark.parametrize("options", HEAD_OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_option_of_linear(place, dtype, options):
    check_loss(make(place, dtype=dtype, **options))


@pytest.mark.parametrize("options", HEAD_OPTIONS[1:5], ids=str)
def test_each_option_of_dense(place, options):
    check_loss(make(place, "dense", **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_padding_gets_no_mass_and_no_gradient(place, source, dtype):
    clean = make(place, source, dtype, classes=320, vocab_size=301, **EVERYTHING)
    axes = {"logits": -1, "weight": 0, "bias": 0, "up": 0}
    padding = torch.arange(301, 320, device=place.device)
    padded = {
        name: tensor.index_fill(axes[name], padding, torch.nan)
        for name, tensor in clean.tensors.items()
        if name in axes
    }
    found = run(tokenloss.cross_entropy, clean.replace(**padded), clean.target)
    assert_identical(found, run(tokenloss.cross_entropy, clean, clean.target))
    for name in padded:
        assert not found[f"d_{name}"].index_select(axes[name], padding).any(), name


def test_a_plain_tensor_is_dense_logits():
    problem = make(HERE, "dense")
    arguments = problem.tensors["logits"], problem.ignoring()
    check(tokenloss.cross_entropy, reference.cross_entropy, *arguments)


@pytest.mark.parametrize("padding", [{}, {"classes": 320, "vocab_size": 301}], ids=str)
@pytest.mark.parametrize("source", SOURCES)
def test_materialize(source, padding):
    problem = make(HERE, source, **EVERYTHING, **padding)
    assert isinstance(problem.lazy(), tokenloss.Logits)
    assert (
        problem.lazy().shape == problem.lazy().materialize().shape == (*problem.target.shape, 301)
    )
    check(lambda logits: logits.materialize(), lambda logits: logits, problem)


@pytest.mark.parametrize(
    "index",
    [
        1,
        (slice(None), slice(None, -1)),
        (slice(None), -1),
        (slice(None, None, 2), slice(1, None, 3)),
        (2, 3),
        None,
        torch.tensor([2, 0, 2]),
        torch.arange(33).view(3, 11) % 3 == 0,
        (torch.tensor([0, 2]), torch.tensor([6, 1])),
    ],
    ids=["row", "shift", "last", "steps", "token", "new axis", "repeats", "booleans", "pairs"],
)
@pytest.mark.parametrize("source", SOURCES)
def test_indexing_the_token_axes(source, index):
    problem = make(HERE, source, **EVERYTHING)
    target = problem.target[index]
    assert problem.lazy()[index].shape == (*target.shape, 301)
    check(
        lambda logits: tokenloss.logprobs(logits[index], target),
        lambda logits: reference.logprobs(logits[index], target),
        problem,
    )


@pytest.mark.parametrize("source", SOURCES)
def test_indexing_never_reaches_the_hidden_axis(source):
    problem = make(HERE, source)
    assert problem.lazy()[:, :, :5].shape == (3, 11, 5)
    torch.testing.assert_close(problem.lazy()[0, 0, 40], problem.full()[0, 0, 40])
    with pytest.raises(IndexError, match="too many"):
        problem.lazy()[0, 0, 0, 0]


@pytest.mark.parametrize("made_under_autocast", [False, True])
def test_logits_remember_autocast(made_under_autocast):
    problem = make(HERE)

    def autocast(enabled):
        return torch.autocast(problem.target.device.type, torch.bfloat16, enabled=enabled)

    def results(used_under_autocast):
        with autocast(made_under_autocast):
            logits = problem.lazy()
        with autocast(used_under_autocast):
            losses = tokenloss.logprobs(logits[1:], problem.target[1:])
            gradients = torch.autograd.grad(losses.sum(), list(problem.tensors.values()))
            return logits.materialize(), losses, gradients

    assert_identical(results(True), results(False))
    assert results(True)[0].dtype == (torch.bfloat16 if made_under_autocast else torch.float32)


@pytest.mark.parametrize("source", SOURCES)
def test_logits_made_under_no_grad_give_no_gradient(source):
    problem = make(HERE, source)
    with torch.no_grad():
        logits = problem.lazy()
    assert not tokenloss.cross_entropy(logits, problem.target).requires_grad
    assert not tokenloss.logprobs(logits[1:], problem.target[1:]).requires_grad
    assert not logits.materialize().requires_grad


@pytest.mark.parametrize("source", SOURCES)
def test_a_loss_under_no_grad_gives_no_gradient(source):
    problem = make(HERE, source)
    logits = problem.lazy()
    with torch.no_grad():
        assert not tokenloss.cross_entropy(logits, problem.target).requires_grad


@pytest.mark.parametrize("source", SOURCES)
def test_inference_mode(place, source):
    with torch.inference_mode():
        check_loss(make(place, source, frozen=("hidden", "weight", "logits")))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_overwrite_reuses_the_logits_storage(place, dtype, reduction):
    problem = make(place, "dense", dtype, classes=320, vocab_size=301)
    storages = set()

    def ours(leaf, target):
        logits = leaf.clone()
        storages.add(logits.data_ptr())
        logits.register_hook(lambda gradient: storages.add(gradient.data_ptr()))
        lazy = tokenloss.dense(logits, overwrite=True, **problem.options)
        return tokenloss.cross_entropy(lazy, target, reduction=reduction)

    def formula(leaf, target):
        return reference.cross_entropy(leaf[..., :301], target, reduction=reduction)

    check(ours, formula, problem.tensors["logits"], problem.ignoring())
    assert len(storages) == 1


def test_overwrite_refuses_a_second_backward(place):
    problem = make(place, "dense")
    logits = tokenloss.dense(problem.tensors["logits"] * 1, overwrite=True, **problem.options)
    loss = tokenloss.cross_entropy(logits, problem.target)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError):
        loss.backward()


def test_overwrite_tells_autograd(place):
    problem = make(place, "dense")
    logits = problem.tensors["logits"].tanh()  # whose backward reads its own result
    lazy = tokenloss.dense(logits, overwrite=True, **problem.options)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        tokenloss.cross_entropy(lazy, problem.target).backward()


def test_overwrite_of_rows_that_share_memory_is_refused(place):
    problem = make(place, "dense")

    def ours(row, target):
        logits = tokenloss.dense(
            (row * 1).expand(*target.shape, -1), overwrite=True, **problem.options
        )
        return tokenloss.cross_entropy(logits, target)

    with pytest.raises(ValueError, match="overwrite=True needs memory for each entry"):
        ours(problem.tensors["logits"][0, 0], problem.target)


def head_for(problem):
    head = tokenloss.Head(32, 301, bias=True, **problem.options)
    head.weight, head.bias = (nn.Parameter(problem.tensors[name]) for name in ("weight", "bias"))
    return head


def test_a_head_is_a_linear_layer():
    head = tokenloss.Head(32, 301)
    assert isinstance(head, nn.Linear)
    assert head.bias is None
    nn.Linear(32, 301, bias=False).load_state_dict(head.state_dict())


def test_a_head_gives_real_logits():
    problem = make(HERE, bias=True, scale=1.5, softcap=12.0)
    torch.testing.assert_close(head_for(problem)(problem.tensors["hidden"]), problem.full())


def test_a_head_runs_the_loss_inside_its_hooks():
    problem = make(HERE, bias=True, scale=1.5, softcap=12.0)
    head, events = head_for(problem), []
    head.register_forward_pre_hook(lambda *_: events.append("before"))
    head.register_forward_hook(lambda *_: events.append("after"))

    def loss_of(logits):
        events.append(isinstance(logits, tokenloss.Logits))
        return tokenloss.cross_entropy(logits, problem.target)

    loss = head(problem.tensors["hidden"], loss_of)
    loss.backward()
    assert events == ["before", True, "after"]
    found = {"value": loss, "d_hidden": problem.tensors["hidden"].grad}
    found |= {"d_weight": head.weight.grad, "d_bias": head.bias.grad}
    assert_identical(found, run(tokenloss.cross_entropy, problem, problem.target, upstream=1.0))


@pytest.mark.parametrize("bias", [False, True])
def test_from_linear_shares_the_parameters(bias):
    module, hidden = nn.Linear(32, 301, bias=bias), torch.ones(2, 32)
    head = tokenloss.Head.from_linear(module, scale=2.0)
    assert head.weight is module.weight
    assert head.bias is module.bias
    assert (head.in_features, head.out_features) == (32, 301)
    torch.testing.assert_close(head(hidden), 2 * module(hidden))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda head: pickle.loads(pickle.dumps(head))],
    ids=["copy", "pickle"],
)
def test_a_copied_head_keeps_its_options(duplicate):
    head, hidden = tokenloss.Head(32, 301, scale=4.0, softcap=1.0), torch.ones(2, 32)
    assert_identical(duplicate(head)(hidden), head(hidden))


class Readout(torch.nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden / 4)


def test_from_linear_refuses_a_layer_that_does_more():
    hooked = torch.nn.Linear(4, 9)
    hooked.register_forward_hook(lambda module, inputs, output: output / 4)
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 9))
    for layer, cause in (Readout(4, 9), "a forward"), (hooked, "hooks"), (normed, "a weight"):
        with pytest.raises(TypeError, match=f"module has {cause}"):
            tokenloss.Head.from_linear(layer)
