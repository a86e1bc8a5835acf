"""The steps that `python -m tokenloss --model` measures, with stock logits and with lazy ones."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenloss import hf
from tokenloss.hf.verification import relative_error

Loss = Callable[[Any, Tensor], Tensor]
Result = tuple[Tensor, list[Tensor | None]]
"""The loss, and each parameter's gradient."""

_LONGEST = 2048


def _own_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def _policy_loss(model: Any, tokens: Tensor) -> Tensor:
    logprobs = (model(tokens, use_cache=False).logits[:, :-1].float() / 0.7).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return -logprobs.gather(-1, tokens[:, 1:, None]).mean() - 0.01 * entropy.mean()


LOSSES: dict[str, Loss] = {
    "The model's own loss, from labels": _own_loss,
    "Logprobs and an entropy bonus, in plain PyTorch": _policy_loss,
}


def copy_sharing_parameters(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class ModelSteps:
    """Two copies of a pretrained model, and a batch of about `count` random tokens.

    The copies share their parameters, and only `enabled` has lazy logits. Dropout is off.
    """

    def __init__(self, name: str, count: int, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModelForCausalLM

        self.stock = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
        self.enabled = copy_sharing_parameters(self.stock)
        config = self.stock.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or _LONGEST
        sequences = -(-count // min(positions, _LONGEST))
        shape, generator = (sequences, count // sequences), torch.Generator().manual_seed(0)
        self.tokens = torch.randint(config.vocab_size, shape, generator=generator).to(device)
        self.logits_bytes = 20 * count * config.vocab_size  # PyTorch holds five fp32 copies.
        self._expected: Result | None = None

    def reset(self) -> None:
        """Start on another loss, with no calls counted and no result to compare with."""
        hf.enable(self.enabled)
        self._expected = None

    def run(self, model: Any, loss: Loss) -> Result:
        try:
            value = loss(model, self.tokens)
            value.backward()
            return value.detach(), [parameter.grad for parameter in model.parameters()]
        finally:
            model.zero_grad(set_to_none=True)

    def errors(self, is_stock: bool, result: Result) -> list[str]:
        """The errors of the loss and of the gradients. Give the stock model's result first."""
        value, gradients = result[0].cpu(), [x if x is None else x.cpu() for x in result[1]]
        if is_stock:
            self._expected = value, gradients
        if is_stock or self._expected is None:
            return ["-", "-"]
        stock_value, stock_gradients = self._expected
        errors = relative_error([value], [stock_value]), relative_error(gradients, stock_gradients)
        return [f"{error:.1e}" for error in errors]
