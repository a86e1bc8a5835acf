"""What a model may do between its head and its loss."""

import contextlib
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import tokenloss
from hf.models import DEVICE, VOCAB, assert_same, batch, our_warnings, step
from tokenloss import hf


class Toy(transformers.PreTrainedModel):
    def __init__(self, loss):
        super().__init__(transformers.PreTrainedConfig())
        torch.manual_seed(0)
        self.embed_tokens = torch.nn.Embedding(VOCAB, 16)
        self.lm_head = torch.nn.Linear(16, VOCAB)
        self.loss = loss
        self.to(DEVICE)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm_head(self.embed_tokens(input_ids))
        return CausalLMOutput(loss=self.loss(logits, labels), logits=logits)


def ce(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def ramp(size):
    return torch.linspace(0.5, 2, size, device=DEVICE)


def changed_through_a_view(z, y):
    before = z * 2
    z[:, :, :5].mul_(3)
    return ce(z, y) + ce(before, y)


def changed_through_an_alias(z, y):
    alias = z
    alias /= 3
    return ce(z, y)


def measured_without_gradients(z, y):
    shifted = z[:, :-1] * 2
    with torch.no_grad():
        size = ce(shifted, y[:, 1:])
    return ce(shifted, y[:, 1:]) / size


FUSED = {
    "scales around tanh": lambda z, y: ce(3 * (z.mul(2) / 5).tanh().div(0.7), y),
    "bare tanh": lambda z, y: ce(torch.tanh(z), y),
    "shift": lambda z, y: ce(z[..., :-1, :].contiguous(), y[:, 1:]),
    "one row, every other token": lambda z, y: ce(z[1, ::2], y[1, ::2]),
    "slice after reshape": lambda z, y: ce(z.flatten(0, -2)[5:], y.flatten()[5:]),
    "fewer classes": lambda z, y: ce(z[:, 1:, :-2], y[:, 1:]),
    "ellipsis last": lambda z, y: ce(z[:1, ...], y[:1]),
    "inferred classes": lambda z, y: ce(z.view(24, -1), y),
    "casts": lambda z, y: ce(z.to(torch.float64).to(y.device).float(), y),
    "sum": lambda z, y: ce(z, y, reduction="sum"),
    "per token": lambda z, y: ce(z[:, 2:], y[:, :-2], reduction="none") @ ramp(20),
    "smoothing and weights": lambda z, y: ce(z, y, weight=ramp(VOCAB), label_smoothing=0.1),
    "another ignore_index": lambda z, y: ce(z[:, 1:], y[:, 1:].clamp(min=0), ignore_index=0),
    "two losses": lambda z, y: ce(z, y) + ce(z[:, :-1] / 2, y[:, 1:]),
    "on the right": lambda z, y: ce(ramp(VOCAB) + z, y),
    "later classes": lambda z, y: ce(z[..., 1:], y),
    "boolean index": lambda z, y: ce(z[y > 0], y[y > 0]),
    "soft targets": lambda z, y: F.cross_entropy(z[0], ramp(VOCAB).expand(12, -1)),
    "alias changed in place": changed_through_an_alias,
    "no_grad": measured_without_gradients,
    "our own loss": lambda z, y: tokenloss.cross_entropy(z, y, z_loss=0.1),
    "two tanhs": lambda z, y: ce(z.tanh().tanh(), y),
    "negative scale": lambda z, y: ce(z.tanh() * -2, y),
    "rounded division": lambda z, y: ce(z + torch.div(z, 0.5, rounding_mode="floor"), y),
    "a tensor factor": lambda z, y: ce(z * ramp(VOCAB), y),
    "in a list": lambda z, y: ce(torch.cat([z, z], -1), y),
    "view changed in place": changed_through_a_view,
}

UNFUSED = {
    "mixed-up classes": lambda z, y: ce(z.view(2, -1), y[:, -1]),
    "classes in the middle": lambda z, y: F.cross_entropy(z, y.new_ones(2, VOCAB)),
    "no loss from the logits": lambda z, y: torch.ones((), requires_grad=True),
}


@pytest.mark.parametrize("name", FUSED)
def test_recorded_operations(name):
    ours = step(hf.enable(Toy(FUSED[name]), lazy=False, strict=True), batch())
    assert ours[0].logits is None
    assert_same(ours, step(Toy(FUSED[name]), batch()))


@pytest.mark.parametrize("name", UNFUSED)
def test_other_operations_run_on_real_logits(name):
    stock, stock_gradients = step(Toy(UNFUSED[name]), batch())
    with our_warnings() as warnings:
        ours, gradients = step(hf.enable(Toy(UNFUSED[name]), lazy=False), batch())
    assert len(warnings) == 1
    torch.testing.assert_close((dict(ours), gradients), (dict(stock), stock_gradients))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loss_is_fused(reentrant):
    def checkpointed(z, y):
        return checkpoint(ce, z, y, use_reentrant=reentrant)

    ours = step(hf.enable(Toy(checkpointed), lazy=False, strict=True), batch())
    assert ours[0].logits is None
    assert_same(ours, step(Toy(checkpointed), batch()))


def offloading():
    return torch.autograd.graph.save_on_cpu()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("inside", [contextlib.nullcontext, offloading])
@pytest.mark.parametrize("outside", [contextlib.nullcontext, offloading])
def test_a_checkpointed_head_is_fused_only_if_lazy_and_else_says_so(outside, inside, lazy):
    class Checkpointed(Toy):
        def part(self, input_ids, labels):
            with inside():
                logits = self.lm_head(self.embed_tokens(input_ids))
            return CausalLMOutput(loss=ce(logits, labels))

        def forward(self, input_ids, attention_mask, labels):
            return checkpoint(self.part, input_ids, labels, use_reentrant=False)

    model = hf.enable(Checkpointed(ce), lazy=lazy)
    with our_warnings() as warnings, outside():
        ours = step(model, batch())
    assert ["checkpointing" in text for text in warnings] == [True] * (not lazy)
    assert (hf.status(model).fused, hf.status(model).unfused) == (lazy, not lazy)
    assert_same(ours, step(Toy(ce), batch()))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_head_whose_saved_tensors_are_offloaded_is_fused(lazy):
    class Offloaded(Toy):
        def forward(self, input_ids, attention_mask, labels):
            hidden = self.embed_tokens(input_ids)
            with offloading():
                logits = self.lm_head(hidden)
            return CausalLMOutput(loss=ce(logits, labels), logits=logits)

    model = hf.enable(Offloaded(ce), lazy=lazy, strict=True)
    assert_same(step(model, batch()), step(Toy(ce), batch()))
    assert hf.status(model).fused == 1


def test_a_checkpoint_around_the_whole_model_is_fused():
    model = hf.enable(Toy(ce), lazy=False, strict=True)
    ours = step(model, batch(), functools.partial(checkpoint, model, use_reentrant=False))
    assert ours[0].logits is None
    assert_same(ours, step(Toy(ce), batch()))


def test_a_plain_dataclass_of_outputs_holds_no_placeholder():
    output = dataclasses.make_dataclass("Output", ["loss", "logits"])
    model = Toy(ce)
    model.forward = lambda **inputs: output(*Toy.forward(model, **inputs).values())
    assert hf.enable(model, lazy=False)(**batch()).logits is None


def test_logits_that_were_kept_past_forward_still_work():
    kept = []
    for enable in (lambda model: model), hf.enable:
        enable(Toy(lambda z, y: kept.append(z) or ce(z, y)))(**batch())
    torch.testing.assert_close(kept[1].logsumexp(-1), kept[0].logsumexp(-1))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_that_raises_leaves_the_model_as_it_was(error):
    def fail(logits, labels):
        raise error

    def attributes():
        return [dict(vars(module)) for module in (model, model.lm_head)]

    model = hf.enable(Toy(fail), lazy=False)
    model.lm_head.register_forward_hook(lambda *_: None)
    before = attributes()
    with pytest.raises(error):
        model(**batch())
    assert attributes() == before
    assert len(model.lm_head._forward_hooks) == 1

    weight = model.lm_head.weight = torch.nn.Parameter(torch.ones_like(model.lm_head.weight))
    model.loss = ce
    assert step(model, batch())[1]["lm_head.weight"] is weight.grad
