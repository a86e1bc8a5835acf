"""The stock runs use flash-attention's own kernel, in Triton's interpreter."""

import sys

import pytest
import torch
from flash_attn.ops.triton import cross_entropy as flash
from openrlhf.models import Actor, GPTLMLoss, PolicyLoss, SFTLoss

import tokenloss
from frameworks import tiny
from frameworks.comparison import assert_fused, backward, measure
from frameworks.cpu import stand_in_for_cuda
from frameworks.manual import block
from tokenloss.integrations import flash_attn


@pytest.fixture(autouse=True)
def restore_afterwards():
    stand_in_for_cuda()
    yield
    if "apply" in vars(flash.CrossEntropyLoss):
        del flash.CrossEntropyLoss.apply


def sft(actor, ids, mask):
    logprobs = actor(ids, attention_mask=torch.ones_like(ids), return_logprobs=True)
    return backward(SFTLoss()(logprobs, mask), logprobs)


def ppo(actor, ids, mask):
    logprobs, output = actor(
        ids, mask, torch.ones_like(ids), return_output=True, return_entropy=True
    )
    advantages = torch.linspace(-1, 2, mask.numel()).view_as(mask)
    old = logprobs.detach() + 0.3 * advantages.mul(50).sin()
    loss = PolicyLoss()(logprobs, old, advantages, action_mask=mask)[0]
    return backward(loss - 0.1 * output.entropy.mean(), logprobs, output.entropy)


@pytest.mark.parametrize("has_flash", [True, False])
@pytest.mark.parametrize("loss", [sft, ppo])
def test_its_actor_and_losses(loss, has_flash, monkeypatch):
    ids, labels = tiny.batch()

    def run(lines=""):
        actor = Actor(tiny.model(), temperature=0.7)
        actor.packing_samples = False
        exec(lines, {"self": actor})
        with monkeypatch.context() as patch:
            if not has_flash:
                patch.setitem(sys.modules, flash.__name__, None)
            return measure(actor, lambda: loss(actor, ids, labels[:, 1:] != -100))

    # Compiled for a CPU, OpenRLHF's entropy of real logits is off by 6e-4. Eager, it is right.
    with torch.compiler.set_stance("force_eager"):
        stock = run()
    assert_fused(run(block("OpenRLHF", "python")), stock)


def test_its_language_model_loss():
    model, (ids, labels) = tiny.model(), tiny.batch()

    def step():
        return backward(GPTLMLoss()(model(ids).logits, labels))

    stock = measure(model, step)
    tokenloss.hf.enable(model)
    assert_fused(measure(model, step), stock)


@pytest.mark.parametrize(
    "options",
    [
        {"inplace_backward": True},
        {"label_smoothing": 0.1, "logit_scale": 0.6, "lse_square_scale": 0.01, "ignore_index": 1},
    ],
    ids=["plain", "every option"],
)
def test_flash_attentions_cross_entropy(options):
    model, (ids, labels) = tiny.model(), tiny.batch()
    labels = labels.where(labels != -100, options.get("ignore_index", -100)).flatten()

    def step():
        logits = model(ids).logits.flatten(0, 1)
        logsumexp = logits.detach().logsumexp(-1)
        losses, z_losses = flash.cross_entropy_loss(logits, labels, logsumexp, **options)
        assert not z_losses.requires_grad
        return backward(losses @ torch.linspace(0, 1, len(losses)), losses, z_losses)

    for _ in range(2):
        exec(block("flash-attention", "python"), {})
    stock = measure(model, step)  # Real logits still reach the kernel.
    tokenloss.hf.enable(model)
    assert_fused(measure(model, step), stock)


def test_flash_attention_is_not_fused_until_it_is_enabled():
    head, labels = tokenloss.Head(4, 10, lazy=True, strict=True), torch.arange(3)
    logits = head(torch.randn(3, 4))
    # A compiled kernel asks the tensor for its address. The interpreter asks the storage.
    with pytest.raises(RuntimeError, match=r"needs real memory|access the data pointer"):
        flash.cross_entropy_loss(logits, labels)
    flash_attn.enable()
    with pytest.raises(ValueError, match="process_group is ranks, but must be None"):
        flash.cross_entropy_loss(logits, labels, process_group="ranks")


def test_another_version_of_flash_attention(monkeypatch):
    monkeypatch.setattr(flash.CrossEntropyLoss, "forward", lambda ctx, logits, labels: None)
    with pytest.raises(RuntimeError, match=r"tested with: 2\.8\.3"):
        flash_attn.enable()
