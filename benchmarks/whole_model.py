"""A whole transformers model's forward and backward. The floor is the stock model."""

import copy
import functools

import torch
import torch.nn.functional as F

import tokenloss.hf
from benchmarks import peers
from benchmarks.problems import OURS, Problem
from tokenloss._model_steps import copy_sharing_parameters


def stock_model(shape, seed=0):
    """Qwen3 0.6B's proportions, with random weights."""
    import transformers

    torch.manual_seed(seed)
    config = transformers.Qwen3Config(
        vocab_size=shape.classes,
        hidden_size=shape.width,
        intermediate_size=3 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=shape.width // 8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(shape.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=shape.dtype).train()


def models(shape, sequences):
    """The stock model, an enabled one with the same parameters, and a batch."""
    stock = stock_model(shape)
    size = sequences, shape.tokens // sequences
    tokens = torch.randint(shape.classes, size, device=shape.device)
    enabled = tokenloss.hf.enable(copy_sharing_parameters(stock), strict=True)
    return stock, enabled, tokens


def qwen3(shape, sequences):
    stock, fused, tokens = models(shape, sequences)
    direction = shape.noise((shape.tokens, shape.width), seed=2).to(shape.dtype) / shape.tokens

    def hidden(model):
        return model.base_model(tokens).last_hidden_state.flatten(0, 1)

    def own_loss(model):
        return model(tokens, labels=tokens).loss

    def no_head(model):
        return (hidden(model) * direction).sum()

    def liger(model):
        target = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
        return peers.liger_head(hidden(model), model.lm_head.weight, target)

    contenders = {
        OURS: functools.partial(_step, fused, own_loss),
        "no-head": functools.partial(_step, stock, no_head),
        "liger": functools.partial(_step, stock, liger),
    }
    floor = functools.partial(_step, stock, own_loss)
    return Problem(contenders, lambda: floor, lambda: _reference(stock, own_loss))


def from_logits(shape, sequences, step):
    """One of `STEPS`, which is the same plain PyTorch code for stock logits and for lazy ones."""
    stock, lazy, tokens = models(shape, sequences)
    loss = functools.partial(STEPS[step], tokens=tokens)
    ours, floor = (functools.partial(_step, model, loss) for model in (lazy, stock))
    return Problem({OURS: ours}, lambda: floor, lambda: _reference(stock, loss))


def _policy(model, tokens):
    logits = (model(tokens).logits[:, :-1] / 0.7).float()
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])
    entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
    return -logprobs.mean() - 0.01 * entropy.mean()


def _smoothing(model, tokens):
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(epsilon=0.1)(model(tokens), tokens, shift_labels=True)


@torch.no_grad()
def _evaluation(model, tokens):
    output = model(tokens, labels=tokens)
    return output.loss + (output.logits.argmax(-1)[:, :-1] == tokens[:, 1:]).float().mean()


STEPS = {"policy": _policy, "smoothing": _smoothing, "evaluation": _evaluation}


def _reference(stock, loss_function):
    model = copy.deepcopy(stock).float()
    model.gradient_checkpointing_enable()
    return _step(model, loss_function)


def _step(model, loss_function):
    try:
        loss = loss_function(model)
        if not loss.requires_grad:
            return {"value": loss}
        loss.backward()
        return {"value": loss.detach(), "dW": model.lm_head.weight.grad}
    finally:
        model.zero_grad(set_to_none=True)
