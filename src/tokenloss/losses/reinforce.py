"""The score-function estimator, with a moving-average baseline."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenloss.backends.protocol import precise
from tokenloss.checks import (
    check_bool,
    check_floating,
    check_integer,
    check_number,
    check_tensor,
    is_in_backward,
)
from tokenloss.logits import Logits
from tokenloss.losses.sampling import sample
from tokenloss.losses.statistics import logprobs as logprobs_of
from tokenloss.torch_compat import is_inside_autograd_function


class Reinforce(nn.Module):
    """REINFORCE for any loss that depends on sampled actions. Names follow crowsonkb's gist.

    Register the actions, compute a loss, and pass it to `backward`. The loss is multiplied by
    `exp(s - s.detach())`, `s` being the actions' logprob. That is 1, and makes derivatives of every
    order right in expectation (DiCE: Foerster et al., 2018).

    Args:
        use_baseline: subtract a moving average of the loss.
        beta: its decay, in [0, 1).
        unbiased: use the average from before the current loss, 0 at first. With False it includes
            that loss, as in the gist. That shrinks early gradients, and the first is 0.

    The state dict holds `beta_cumprod` and `loss_mean_biased`, which stay fp32. They stand still in
    eval mode, and for a loss that is not finite.

    >>> estimator, logits = Reinforce(), torch.zeros(4, 10, requires_grad=True)
    >>> actions = estimator.sample_categorical(logits)
    >>> estimator.backward((actions - 3.0).square()).shape  # a loss for each of the four samples
    torch.Size([])
    """

    beta_cumprod: Tensor
    loss_mean_biased: Tensor

    def __init__(
        self, use_baseline: bool = True, beta: float = 0.99, *, unbiased: bool = True
    ) -> None:
        super().__init__()
        if not 0 <= check_number("beta", beta) < 1:
            raise ValueError(f"beta must be at least 0 and below 1, but is {beta}.")
        check_bool("use_baseline", use_baseline)
        check_bool("unbiased", unbiased)
        self.use_baseline, self.beta, self.unbiased = use_baseline, beta, unbiased
        self.register_buffer("beta_cumprod", torch.ones((), dtype=torch.float32))
        self.register_buffer("loss_mean_biased", torch.zeros((), dtype=torch.float32))
        # For each registered action, each sample's logprob. None if autograd could not record it.
        self._pending: list[Tensor | None] = []

    def register_action(self, logprobs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Note the live logprobs, samples on their first axis. Returns `exp(s - s.detach())`."""
        check_floating("logprobs", logprobs)
        logprobs = logprobs.to(precise(logprobs.dtype))
        if mask is not None:
            check_tensor("mask", mask)
            if logprobs.shape not in (mask.shape, (*mask.shape, 1)) and mask.shape != (
                *logprobs.shape,
                1,
            ):
                raise ValueError(
                    f"mask has shape {tuple(mask.shape)}, but logprobs has "
                    f"{tuple(logprobs.shape)}. Give one entry for each action."
                )
            logprobs = logprobs.where(mask.to(logprobs.device).reshape(logprobs.shape) != 0, 0)
        by_sample = logprobs.flatten(1).sum(1) if logprobs.dim() > 1 else logprobs
        if not is_in_backward():  # Activation checkpointing runs this again, for the same action.
            if torch.is_grad_enabled():
                self._pending.append(by_sample)
            elif is_inside_autograd_function():  # The code around it may want gradients.
                self._pending.append(None)
        return _magic_one(by_sample.sum())

    def sample_categorical(
        self, logits: Logits | Tensor, actions: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Draw actions from `logits` unless they are given, register them, and return them."""
        if actions is None:
            with torch.no_grad():
                actions, _ = sample(logits)
        check_integer("actions", actions)
        self.register_action(logprobs_of(logits, actions.clone(), mask=mask))
        return actions

    def prepare_loss(self, loss: Tensor) -> Tensor:
        """A scalar whose gradient is the estimate. Forgets the registered actions.

        A loss of shape `[B]` credits each sample with its own actions, and the result is the mean.
        """
        check_tensor("loss", loss)
        loss = loss.to(precise(loss.dtype))
        if is_in_backward():
            raise RuntimeError(
                "prepare_loss was called during backward, and would count its loss twice. Call it "
                "outside activation checkpointing, which runs its code twice."
            )
        pending = [logprobs for logprobs in self._pending if logprobs is not None]
        if len(pending) < len(self._pending) and torch.is_grad_enabled():
            self._pending = []
            raise RuntimeError(
                "An action was registered inside a reentrant checkpoint or another "
                "autograd.Function, where its logprob has no graph. Pass use_reentrant=False to "
                "checkpoint, or register the action outside it."
            )
        shapes = [tuple(logprobs.shape) for logprobs in pending]
        if loss.dim() > 1 or (loss.dim() and any(shape != loss.shape for shape in shapes)):
            raise ValueError(
                f"loss has shape {tuple(loss.shape)}, but must be a scalar, or [B] for actions "
                f"whose first axis is B. The registered actions have samples of shapes {shapes}."
            )
        before = self._baseline()
        if self.training:
            self._update(loss.detach().mean())
        if self.use_baseline:
            loss = loss - (before if self.unbiased else self._baseline()).to(loss.device)
        self._pending = []
        for logprobs in pending:
            loss = loss * _magic_one(logprobs if loss.dim() else logprobs.sum()).to(loss.device)
        return loss.mean()

    def backward(
        self, loss: Tensor, retain_graph: bool | None = None, create_graph: bool = False
    ) -> Tensor:
        """Prepare the loss, run backward on it, and return it."""
        check_bool("create_graph", create_graph)
        if retain_graph is not None:
            check_bool("retain_graph", retain_graph)
        loss = self.prepare_loss(loss)
        loss.backward(retain_graph=retain_graph, create_graph=create_graph)
        return loss

    def extra_repr(self) -> str:
        return f"use_baseline={self.use_baseline}, beta={self.beta}, unbiased={self.unbiased}"

    def _baseline(self) -> Tensor:
        weight = 1 - self.beta_cumprod
        return torch.where(weight > 0, self.loss_mean_biased / weight, 0)

    def _update(self, loss: Tensor) -> None:
        loss = loss.to(self.loss_mean_biased)
        decay = torch.full_like(loss, self.beta).where(loss.isfinite(), 1)
        self.beta_cumprod.mul_(decay)
        self.loss_mean_biased.mul_(decay).add_((1 - decay) * loss.nan_to_num(0, 0, 0))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Reinforce":
        """Move with the model, but stay in fp32: in bf16 the average would stop moving."""

        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == torch.float32 else buffer.to(moved.device, torch.float32)

        return super()._apply(move, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.float()  # `assign=True` brings the stored dtype


def _magic_one(logprob: Tensor) -> Tensor:
    return (logprob - logprob.detach()).exp()
