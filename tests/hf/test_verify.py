import random

import pytest
import torch

import tokenloss
from hf.models import DEVICE, batch, build, errors, example, our_warnings, step
from tokenloss import hf


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_it_compares_under_the_same_dropout_and_keeps_the_model_as_it_was(enabled, training):
    model = build("gpt2").train(training)
    report = hf.verify(hf.enable(model, lazy=False) if enabled else model, batch())
    assert (report.fused, report.reason) == (True, None)
    assert report.loss_error < 1e-6
    assert 0 < report.grad_error < 1e-5
    assert (model(**batch()).logits is None) == (enabled and training)


def test_it_leaves_gradients_buffers_and_random_state():
    model = build("gpt2")
    model.register_buffer("changed", torch.zeros(()))
    model.register_buffer("replaced", torch.zeros(()))

    def count(module, args):
        module.changed += 1
        module.replaced = module.replaced + random.random()

    model.register_forward_pre_hook(count)
    step(model, batch())
    model.transformer.wpe.weight.grad = None

    def state():
        generator = torch.cuda if DEVICE == "cuda" else torch
        tensors = [*(x.grad for x in model.parameters()), *model.buffers()]
        values = [x if x is None else x.tolist() for x in (*tensors, generator.get_rng_state())]
        return values, [id(x) for x in tensors], random.getstate()

    before = state()
    hf.verify(model, batch())
    assert state() == before


def test_it_reports_an_unfused_model_without_raising_or_warning():
    model, inputs = example("chameleon+image")
    model.lm_head.register_forward_hook(lambda *x: x[2].tril())
    with our_warnings() as warnings:
        report = hf.verify(hf.enable(model, strict=True), inputs)
    assert not warnings
    assert not report.fused
    assert "tril" in report.reason
    assert report.grad_error < 1e-6


def test_it_measures_a_wrong_loss(monkeypatch):
    monkeypatch.setattr(tokenloss.operations.losses, "_finished", lambda _, loss: 1.25 * loss)
    report = hf.verify(build(), batch())
    assert (report.loss_error, report.grad_error) == pytest.approx((0.25, 0.25), rel=1e-4)


def test_sampled_gradients_reach_the_model_but_not_the_check():
    model = hf.enable(build(), strict=True, grad_samples=4)
    loss_error, grad_error = errors(step(model, batch()), step(build(), batch()))
    assert loss_error < 1e-5 < 1e-2 < grad_error < 1
    assert hf.verify(model, batch()).grad_error < 1e-5


def test_it_needs_labels():
    with pytest.raises(ValueError, match="labels"):
        hf.verify(build(), {"input_ids": batch()["input_ids"]})


def test_it_finds_the_model_with_a_head_in_a_wrapper_that_returns_a_bare_loss():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = build().model, build()

        def forward(self, **inputs):
            return self.decoder(**inputs).loss

    report = hf.verify(Wrapper(), batch())
    assert report.fused
    assert report.grad_error < 1e-5


def test_a_hook_that_changes_the_heads_adapter_is_honoured():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(build(), config)
    model.get_output_embeddings().lora_B["default"].register_forward_hook(lambda *x: x[2] * 3)
    report = hf.verify(model, batch())
    assert report.fused, report.reason
    assert report.grad_error < 1e-5


def test_a_hook_that_scales_the_head_is_fused():
    model = hf.enable(build())
    model.lm_head.register_forward_hook(lambda *x: x[2] * 3)
    report = hf.verify(model, batch())
    assert report.fused, report.reason
    assert 0 < report.grad_error < 1e-5


@pytest.mark.parametrize(("lazy", "reason"), [(True, None), (False, "no labels")])
def test_it_checks_the_mode_that_the_model_is_in(lazy, reason):
    class LossOutside(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = build()

        def forward(self, labels, **inputs):
            return torch.nn.functional.cross_entropy(self.inner(**inputs).logits[0], labels[0])

    report = hf.verify(hf.enable(LossOutside(), lazy=lazy), batch())
    assert (report.fused, report.reason) == (lazy, reason)
    assert report.grad_error < 1e-5


def test_a_batch_that_is_no_dict():
    with pytest.raises(TypeError, match="batch must be a dict"):
        hf.verify(build(), batch()["input_ids"])


def test_no_gradient_reaches_what_made_the_inputs():
    model, inputs = build().train(), batch()
    prompt = torch.nn.Parameter(torch.ones((), device=DEVICE))
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids")) * prompt
    assert hf.verify(model, inputs | {"inputs_embeds": embeddings}).grad_error < 1e-5
    assert prompt.grad is None


def test_a_cache_in_the_batch_stays_as_it_was():
    model, ids = build().train(), batch()["input_ids"]
    with torch.no_grad():
        cache = model(ids, use_cache=True).past_key_values
    report = hf.verify(model, {"input_ids": ids, "labels": ids, "past_key_values": cache})
    assert report.grad_error < 1e-5
    assert cache.get_seq_length() == ids.shape[1]


def test_it_leaves_out_int8():
    assert hf.verify(hf.enable(build(), precision="int8"), batch()).grad_error < 1e-5
