"""An enabled model says what it did, and warns when it saves nothing."""

import pytest
import torch

from hf.models import DEVICE, VOCAB, batch, build, our_warnings, step
from lazy import idioms
from meters import Meter
from tokenloss import cross_entropy, hf


def test_it_counts_calls_and_gives_the_reasons():
    model = hf.enable(build(), lazy=False)
    assert str(hf.status(model)) == "0 of 0 calls fused"
    step(model, batch(length=20))
    step(model, batch())
    with our_warnings() as warnings, torch.no_grad():
        model(batch(length=30)["input_ids"])
        model.eval()(**batch())
        model(**batch())
    assert not warnings
    status = hf.status(model)
    assert status == hf.Status(2, 3, ("no labels", "eval mode"), 40 * VOCAB * 4)
    assert str(status) == (
        "2 of 5 calls fused, avoiding up to 0.02 MiB of logits; unfused: no labels; eval mode"
    )
    hf.verify(model, batch())
    assert hf.status(model) == status
    assert hf.status(hf.enable(model, lazy=False)) == hf.Status(0, 0, (), 0)


def test_lazy_logits_that_are_computed_later_count_as_unfused():
    model = hf.enable(build())
    small, large = (model(**batch(length=length)).logits for length in (12, 20))
    small[:, -1].materialize()
    assert hf.status(model) == hf.Status(2, 0, (), 40 * VOCAB * 4)
    with our_warnings() as warnings:
        large.tril()
        large.sin()
    assert len(warnings) == 1
    assert hf.status(model) == hf.Status(
        1, 1, ("the code uses tril on the logits",), 24 * VOCAB * 4
    )


STEPS = {
    "a loss": idioms.ce,
    "a slice": lambda z, y: idioms.ce(z[:, 6:], y[:, 6:]),
    "a second pass": lambda z, y: cross_entropy(z, y) + cross_entropy(z / 2, y),
    "real logits": lambda z, y: z.materialize().square().mean(),
}


@pytest.mark.parametrize("name", STEPS)
def test_it_says_how_many_matmuls_the_last_step_took(name):
    model = hf.enable(build(num_hidden_layers=1), backend="torch")
    step(model, batch(length=20))
    hidden = torch.randn(2, 12, 64, device=DEVICE, requires_grad=True)
    with Meter() as meter:
        STEPS[name](model.lm_head(hidden), batch()["input_ids"]).backward()
    expected = meter.products / (24 * model.lm_head.weight.numel())
    assert hf.status(model).matmuls == pytest.approx(expected)
    assert f"the last step took {expected:.1f} matmuls" in str(hf.status(model))


def test_it_gives_no_count_of_matmuls_that_it_did_not_see():
    model, inputs = hf.enable(build(num_hidden_layers=1)), batch()
    inputs["labels"] = inputs["input_ids"]
    step(model, inputs)
    assert 2.7 < hf.status(model).matmuls <= 3  # The last token of each row has no label.
    model.generate(inputs["input_ids"], max_new_tokens=1)
    assert hf.status(model).matmuls is None
    step(model, inputs)
    assert hf.status(hf.enable(model)).matmuls is None


def test_a_model_that_is_not_enabled_has_no_status():
    with pytest.raises(ValueError, match=r"not enabled.*hf\.enable"):
        hf.status(build())


@pytest.mark.parametrize(
    ("training", "labels", "advice"), [(False, True, ".train()"), (True, False, "label smoothing")]
)
def test_training_that_is_not_fused_gets_one_warning(training, labels, advice):
    model, inputs = hf.enable(build().train(training), lazy=False, strict=True), batch()
    if not labels:
        del inputs["labels"]
    with our_warnings() as warnings:
        model(**inputs)
        model(**inputs)
    (warning,) = warnings
    assert advice in warning
    assert "lazy=True" in warning
