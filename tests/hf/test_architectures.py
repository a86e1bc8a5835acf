"""Model types chosen for their differences. `sweep.py` runs them all."""

import pytest

from hf.models import assert_same, batch, build, example, our_warnings, policy_step, step
from tokenloss import hf

FUSED = {
    "llama": "the usual forward",
    "gemma2": "divide, tanh, multiply",
    "recurrent_gemma": "F.tanh",
    "xlstm": "a cast, then a scalar times tanh",
    "cohere": "logit_scale",
    "granite": "logits_scaling divides the logits",
    "hyperclovax": "logits_scaling multiplies them",
    "minicpm3": "logits_scaling divides the hidden states",
    "falcon_h1": "a multiplier that is kept on the backbone",
    "inkling_text": "the vocabulary's padding is sliced off",
    "mixtral": "an auxiliary loss",
    "mamba": "reads the head's weight, for its dtype",
    "phi": "a bias",
    "gpt2": "tied weights and dropout",
    "opt": "contiguous",
    "bart": "nn.CrossEntropyLoss, with no shift",
    "bert": "the head lies deep in another module",
    "modernbert-decoder": "lm_head is not the head",
    "xlm": "the head's parent computes the loss",
    "git": "the image's tokens are sliced off",
    "gemma3+image": "an image, and a nested config",
    "llava+image": "an image",
    "prophetnet": "log_softmax and nll_loss, of transposed logits",
    "t5+seq2seq": "an encoder, and scaled hidden states",
    "bart+seq2seq": "a buffer is added to the logits",
    "pegasus+seq2seq": "the same",
    "bert+masked": "no shift",
    "esm+masked": "a parameter is added to the logits",
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_step_equals_the_stock_one(name):
    model, inputs = example(name)
    stock = step(model, inputs)
    ours = step(hf.enable(model, lazy=False, strict=True), inputs)
    assert ours[0].logits is None
    assert_same(ours, stock)


@pytest.mark.parametrize("name", FUSED)
def test_lazy_logits_equal_the_stock_ones(name):
    model, inputs = example(name)
    stock = step(model, inputs, policy_step(model))
    assert_same(step(hf.enable(model, strict=True), inputs, policy_step(model)), stock)
    assert hf.status(model).fused == 1


def test_a_z_loss_of_the_models_own_is_fused():
    model = build("bamba", z_loss_coefficient=0.1)
    stock = step(model, batch())
    assert_same(step(hf.enable(model, lazy=False, strict=True), batch()), stock)


def test_a_model_that_writes_into_its_logits_is_fused():
    model, inputs = example("chameleon+image")
    stock = step(model, inputs)
    assert_same(step(hf.enable(model, strict=True), inputs), stock)


def test_a_model_that_needs_its_logits_gets_them_and_warns_once():
    model, inputs = example("chameleon+image")
    model.lm_head.register_forward_hook(lambda *x: x[2].tril())
    stock = step(model, inputs)
    hf.enable(model, lazy=False)
    with our_warnings() as warnings:
        step(model, inputs)
        ours = step(model, inputs)
    assert len(warnings) == 1
    assert "tril" in warnings[0]
    assert_same(ours, stock)
    assert ours[0].logits.allclose(stock[0].logits)
    with pytest.raises(RuntimeError, match="tril"):
        hf.enable(model, lazy=False, strict=True)(**inputs)
