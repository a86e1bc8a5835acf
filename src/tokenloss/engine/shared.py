"""One pass over a head that serves every reader of its logits.

Ordinary code asks for statistics one at a time, and often for a few tokens at a time. The first
request measures all the tokens, and later ones index into the result. In backward, the gradients of
all the requests are merged, so the weight gets one gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloss import engine
from tokenloss.backends.protocol import LogitsSource, Stats, TokenInputs, filled, precise
from tokenloss.engine import passes
from tokenloss.engine.gather import gather_gradients, gathered_logits
from tokenloss.engine.saved import Gradients, Saved, shaped_like
from tokenloss.engine.spec import LossSpec, NeedsGrad, Options

_DIFFERENTIABLE = ("logsumexp", "entropy", "mean_logit")


class Read(NamedTuple):
    """Numbers that were read from the logits, and their gradient once backward has found it."""

    name: str  # a statistic, or "logit" or "logprob" for the classes `ids`
    tokens: Tensor  # [..., 1], flat positions
    ids: Tensor | None = None  # [..., K]
    grad: Tensor | None = None  # [..., K], where K is 1 for a statistic


class SharedPass:
    """The statistics of one head, with one scale and softcap. Call it without gradients."""

    def __init__(self, head: LogitsSource, options: Options, temperature: Tensor | None) -> None:
        self.spec = LossSpec(
            head, options, TokenInputs(temperature=temperature), _DIFFERENTIABLE, ("argmax",)
        )
        self.stats: Stats | None = None
        self._saved: Saved | None = None

    @property
    def keeps_logits(self) -> bool:
        return self._saved is not None and bool(self._saved.kept)

    def measure(self, needs_grad: NeedsGrad, keep: bool) -> None:
        """Run the forward pass. With `keep`, it may keep logits to spare backward a matmul."""
        self.stats, self._saved = engine.measure(self.spec, needs_grad, keep)

    def release(self) -> None:
        """Free the kept logits. A later backward computes them again."""
        if self.keeps_logits:
            self._saved = None

    def read(self, read: Read) -> Tensor:
        """A new tensor. Everything but a "logit" needs `measure` first."""
        if read.ids is None:
            return getattr(self.stats, read.name)[read.tokens]
        spec = self.spec
        backend, budget = passes.backend_for(spec), spec.options.memory_budget
        logits = gathered_logits(spec.student, read.tokens, read.ids, budget, backend)
        if spec.token_inputs.temperature is not None:
            logits = logits / spec.token_inputs.temperature[read.tokens]
        if read.name == "logit":
            return logits
        stats = self.stats or Stats()
        # The matmul rounds differently. Its own largest logit keeps a tiny loss exact.
        gaps = (logits - filled(stats.row_offset)[read.tokens]).clamp_(max=0)
        gaps.masked_fill_(read.ids == filled(stats.argmax)[read.tokens], 0)
        return gaps - filled(stats.log_total)[read.tokens]

    def backward(
        self, needs_grad: NeedsGrad, reads: Sequence[Read], into: Tensor | None
    ) -> Gradients:
        """Given `into`, the weight's gradient is added to it, and is None in the result."""
        spec, head = self.spec, self.spec.student
        ids, grads = self._merge([read for read in reads if read.ids is not None])
        if any(read.name != "logit" for read in reads):
            return shaped_like(head, self._through_softmax(needs_grad, reads, ids, grads, into))
        if spec.token_inputs.temperature is not None:
            grads = grads / spec.token_inputs.temperature[:, None]
        backend, budget = passes.backend_for(spec), spec.options.memory_budget
        with passes.on_device(ids):
            return shaped_like(
                head, gather_gradients(head, needs_grad, ids, grads, backend, budget, into)
            )

    def _through_softmax(
        self,
        needs_grad: NeedsGrad,
        reads: Sequence[Read],
        ids: Tensor,
        grads: Tensor,
        into: Tensor | None,
    ) -> Gradients:
        """One backward of the engine. Each token's first gathered class serves as its target."""
        if self._saved is None:
            self.measure(needs_grad, keep=True)
        saved, spec = self._saved, self.spec
        assert saved is not None

        stat_grads = {"logprob": grads[:, 0]}
        for read in reads:
            if read.name != "logprob":  # A logit is its logprob plus the logsumexp.
                name = "logsumexp" if read.name == "logit" else read.name
                total = stat_grads.setdefault(name, grads.new_zeros(spec.tokens))
                total.index_put_(
                    (read.tokens.flatten(),), filled(read.grad).sum(-1).flatten(), True
                )
        live = torch.column_stack([grads, *stat_grads.values()]).ne(0).any(1)

        likeliest = filled(saved.stats.argmax).clamp(0, spec.student.classes - 1)
        everyone = torch.arange(spec.tokens, device=ids.device)[:, None]
        logprobs = self.read(Read("logprob", everyone, ids.where(ids >= 0, likeliest[:, None])))
        token_inputs = spec.token_inputs._replace(
            live=live, target=ids[:, 0].where(ids[:, 0] >= 0, likeliest)
        )
        stats = saved.stats._replace(logprob=logprobs[:, 0].contiguous())
        if ids.shape[1] > 1:
            token_inputs = token_inputs._replace(ids=ids[:, 1:].contiguous())
            stats = stats._replace(id_logprobs=logprobs[:, 1:].contiguous())
            stat_grads["id_logprobs"] = grads[:, 1:]
        spec = spec._replace(token_inputs=token_inputs)
        return engine.differentiate(spec, needs_grad, saved, Stats(**stat_grads), into, stats)

    def _merge(self, gathers: Sequence[Read]) -> tuple[Tensor, Tensor]:
        """Each token's distinct ids, padded with -1, and the summed gradient of each."""
        head, count = self.spec.student, self.spec.tokens
        empty = head.inputs.new_empty(0, dtype=precise(head.dtype))
        keys = [(read.tokens * head.classes + filled(read.ids)).flatten() for read in gathers]
        distinct, inverse = torch.cat([empty.long(), *keys]).unique(return_inverse=True)
        amounts = torch.cat([empty, *(filled(read.grad).flatten() for read in gathers)])
        sums = empty.new_zeros(len(distinct)).index_put_((inverse,), amounts, True)

        token = distinct // head.classes
        slot = torch.arange(len(token), device=token.device) - torch.searchsorted(token, token)
        shape = count, int(slot.max()) + 1 if len(slot) else 1
        ids, grads = token.new_full(shape, -1), empty.new_zeros(shape)
        ids[token, slot], grads[token, slot] = distinct % head.classes, sums
        return ids, grads
