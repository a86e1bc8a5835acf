"""What all the views of one call of a head share."""

import torch
from torch import Tensor

from tokenloss.backends.protocol import LogitsSource
from tokenloss.engine.accumulation import stand_in_for
from tokenloss.engine.shared import Read, SharedPass
from tokenloss.engine.spec import NeedsGrad, Options
from tokenloss.lazy.observer import Observer
from tokenloss.lazy.staleness import Watch
from tokenloss.lazy.view import Transform
from tokenloss.torch_compat import recording


class Root:
    """The operands of a head, and the passes that have been made over them.

    Attributes:
        source: the operands, with their autograd history.
        temperature: `[tokens]`, which divides the logits after their softcap.
        tracked: whether gradients were being recorded for any operand.
        expects_readers: whether a model returns these logits, so that several readers are likely.
        has_loss: whether a loss has made a pass of its own.
    """

    def __init__(
        self,
        source: LogitsSource,
        options: Options,
        observer: Observer,
        temperature: Tensor | None = None,
    ) -> None:
        self.source, self.options, self.observer = source, options, observer
        self.temperature = temperature
        tracks = torch.is_grad_enabled()
        self.needs_grad: NeedsGrad = tuple(
            [tracks and x is not None and x.requires_grad for x in source.leaves]
        )
        self.tracked = any(self.needs_grad)
        self.expects_readers = self.has_loss = False
        self.watch = Watch(source)
        self.passes: dict[Transform, SharedPass] = {}
        self._original: tuple[LogitsSource, Watch] | None = None

    @property
    def shares_passes(self) -> bool:
        """If not, each reader makes a pass of its own."""
        source = self.source
        plain = source.weight is not None and source.shard is None and not self.options.grad_samples
        return plain and not torch.compiler.is_compiling()

    def child(self, source: LogitsSource, temperature: Tensor | None = None) -> "Root":
        """The root of logits that an operation made from other operands."""
        child = Root(source, self.options, self.observer, temperature)
        child.expects_readers = self.expects_readers
        child.watch.inherit(self.watch)
        return child

    def copy_weights(self, may_drop: bool) -> None:
        """Work from copies, because FSDP may free the weights when the head returns.

        With `may_drop`, the first loss goes back to the originals if they are still there.
        """
        source = self.source
        if may_drop:
            self._original = source, self.watch
        weight, bias = (x if x is None else x.clone() for x in (source.weight, source.bias))
        if self.options.accumulate:
            stand_in_for(source.weight, weight)
        self.source = source._replace(weight=weight, bias=bias)
        self.watch = Watch(self.source)

    def watch_closely(self) -> None:
        """These logits may be kept past an optimiser's step."""
        if not self.watch.is_close:
            self.watch = Watch(self.source)
            self.watch.sample_weights(self.source)

    def start_loss(self) -> None:
        """A loss is about to make a pass of its own."""
        self.has_loss = self.observer.was_read = True
        if self._original and not torch.compiler.is_compiling() and not self._original[1].changed():
            self.source, self.watch = self._original
        self._original = None
        self._make_room()

    def read(self, transform: Transform, read: Read, wants_gradient: bool) -> Tensor:
        """Numbers from the shared pass, without autograd."""
        self.observer.was_read = True
        shared = self.shared_pass(transform)
        measures = shared.stats is None and read.name != "logit"
        if measures or read.ids is not None:
            self.watch.check("logits")
        if measures:
            self._make_room()
            # A loss will probably give the only gradient, unless this reader wants one too.
            with recording(), torch.no_grad():
                shared.measure(self.needs_grad, keep=wants_gradient or not self.has_loss)
        with torch.no_grad():
            return shared.read(read)

    def shared_pass(self, transform: Transform) -> SharedPass:
        if transform not in self.passes:
            head = transform.applied(self.source.detach())
            self.passes[transform] = SharedPass(head, self.options, self.temperature)
        return self.passes[transform]

    def release(self) -> None:
        """Free the logits that the shared passes keep."""
        for shared in self.passes.values():
            shared.release()

    def _make_room(self) -> None:
        """A `memory_budget` covers all the passes together."""
        if self.options.memory_budget is not None:
            self.release()
