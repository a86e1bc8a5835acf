"""What users pickled still loads and runs. Never rewrite the files in data/.

modules.pt is of format version 1. The files that end in _2 are of version 2.
"""

import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tokenloss
from tokenloss import hf

IDS, LABELS = torch.tensor([0, 3, 6, 2]), torch.tensor([1, -100, 5, 2])


DATA = Path(__file__).parents[1] / "data"


def load(name):
    pytest.importorskip("transformers")
    return torch.load(DATA / name, weights_only=False)


def again(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(params=[lambda x: x, again, copy.deepcopy], ids=["as stored", "again", "copied"])
def load_by(request):
    return lambda name: request.param(load(name))


@pytest.mark.parametrize(("name", "lazy"), [("modules.pt", False), ("modules_2.pt", True)])
def test_a_head(load_by, name, lazy):
    stored = load_by(name)
    head, hidden = stored["head"], torch.linspace(-1, 1, 8).view(2, 4)
    expected = 3 * torch.tanh(2 * F.linear(hidden, head.weight, head.bias) / 3)
    logits = head(hidden)
    assert isinstance(logits, tokenloss.Logits) == head.strict == lazy
    torch.testing.assert_close(logits.materialize() if lazy else logits, expected)


@pytest.mark.parametrize("name", ["modules.pt", "modules_2.pt"])
def test_a_loss(name):
    stored = load(name)
    logits = torch.linspace(-2, 2, 28).view(4, 7)
    weight, live = torch.linspace(1, 2, 7), LABELS >= 0
    expected = F.cross_entropy(logits, LABELS, weight, label_smoothing=0.1)
    expected += 0.01 * logits[live].logsumexp(1).square().sum() / weight[LABELS[live]].sum()
    torch.testing.assert_close(stored["loss"](logits, LABELS), expected)


@pytest.mark.parametrize("first", [lambda model: None, hf.status, pickle.dumps])
def test_an_enabled_model_of_version_1(load_by, first):
    model = load_by("modules.pt")["model"]
    expected = F.cross_entropy(model.lm_head(model.embed_tokens(IDS)), LABELS)
    first(model)
    for _ in range(2):
        loss, logits = model(IDS, LABELS)
        assert logits is None
        torch.testing.assert_close(loss, expected)
    assert hf.status(model).fused == 2
    assert (model._tokenloss.strict, model._tokenloss.options) == (True, {"memory_budget": "8MiB"})
    assert b"tokenloss" not in pickle.dumps(hf.disable(model))


def test_a_top_k_and_a_reinforce_state_dict():
    stored = torch.load(DATA / "tensors_2.pt")
    logprobs, ids = torch.linspace(-2, 2, 28).view(4, 7).sin().log_softmax(-1).topk(3)
    assert torch.equal(stored["top_k"].ids.long(), ids)
    torch.testing.assert_close(stored["top_k"].logprobs, logprobs)
    reinforce = tokenloss.Reinforce(beta=0.5).eval()
    reinforce.load_state_dict(stored["reinforce"])
    assert reinforce.prepare_loss(torch.tensor(5.0)) == 5 - 1.5 / (1 - 0.25)


# lazy, strict, eval_logits, the options, and the calls so far
NO_CALLS = hf.Status(0, 0, (), 0)
SORTED = hf.Status(2, 2, ("generate()", "the code uses sort on the logits"), 112)
MODELS = {
    "lazy": (True, False, True, {}, NO_CALLS),
    "lazy, with options": (
        True,
        True,
        True,
        {"memory_budget": "8MiB", "skip_masked": False},
        NO_CALLS,
    ),
    "lazy, after calls": (True, False, True, {}, SORTED),
    "around another forward": (True, False, True, {}, NO_CALLS),
    "not lazy": (False, False, True, {}, NO_CALLS),
    "not lazy, without eval_logits": (False, True, False, {"accumulate": True}, NO_CALLS),
    "not lazy, after calls": (False, False, True, {}, hf.Status(2, 1, ("no labels",), 112)),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_enabled_model_of_version_2(load_by, name):
    model = load_by("modules_2.pt")["models"][name]
    lazy, strict, eval_logits, options, status = MODELS[name]
    assert (model._tokenloss.strict, model._tokenloss.options) == (strict, options)
    assert hf.status(model) == status

    exact = F.linear(model.embed_tokens(IDS), model.lm_head.weight, model.lm_head.bias)
    expected = F.cross_entropy(exact, LABELS) * (2 if "another" in name else 1)
    loss, logits = model(IDS, LABELS)
    assert isinstance(logits, tokenloss.Logits) if lazy else logits is None
    assert hf.status(model).fused == status.fused + 1
    torch.testing.assert_close(loss, expected)
    loss.backward()
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    torch.testing.assert_close(tuple(x.grad for x in model.parameters()), gradients)

    with torch.no_grad():
        assert (model.eval()(IDS, LABELS)[1] is None) == (not eval_logits)
        if "another" not in name:
            assert torch.equal(model.generate(IDS), exact.argmax(-1))
    assert "get_output_embeddings" in vars(model)  # through which it sees TRL
    assert names_in(model) == {"tokenloss.hf _restore"}
    assert not names_in(hf.disable(model))


def names_in(value):
    """The names of this library that a pickle of `value` holds. `torch.save` uses protocol 2."""
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    names = {name for operation, name, _ in operations if operation.name == "GLOBAL"}
    return {name for name in names if name.startswith("tokenloss")}


def test_a_new_pickle_names_only_what_will_not_move():
    pytest.importorskip("transformers")
    from stored import Talker

    model = hf.enable(Talker(), memory_budget="8MiB")
    model.lm_head = tokenloss.Head.from_linear(model.lm_head, lazy=True, softcap=3.0)
    model(IDS, LABELS)
    model.generate(IDS)
    assert names_in([model, tokenloss.CrossEntropyLoss(), load("tensors_2.pt")]) == {
        "tokenloss CrossEntropyLoss",
        "tokenloss Head",
        "tokenloss TopK",
        "tokenloss.hf _restore",
    }
