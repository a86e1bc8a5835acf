"""An output head that gives lazy logits, or runs a loss inside its own forward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenloss.checks import check_bool, describe, is_distributed
from tokenloss.engine.plain import materialize
from tokenloss.lazy.observer import Observer
from tokenloss.logits import Logits, describe_head, linear
from tokenloss.outputs import lazy_output
from tokenloss.torch_compat import has_hooks


class _Finished(NamedTuple):
    """Takes a result through the output hook of ColwiseParallel, which expects a DTensor."""

    result: Any
    placements: tuple = ()

    def redistribute(self, *_: Any, **__: Any) -> "_Finished":
        return self

    def to_local(self) -> Any:
        return self.result


class _Options(dict):
    def __deepcopy__(self, memo: dict) -> "_Options":
        """Copies of a head share its process group, which cannot be copied."""
        return _Options(self)

    def __reduce__(self) -> tuple:
        """A pickle holds a plain dict, and so does not name this class."""
        return dict, (dict(self),)


class Head(nn.Linear):
    """An `nn.Linear` that takes the options of `linear`.

    `head(hidden)` gives real logits or, with `lazy=True`, lazy ones. With `strict=True`, an
    operation that needs the real ones raises instead of warning.

    `head(hidden, fn)` gives `fn(linear(hidden, weight, ...))`, computed inside the module's hooks,
    while FSDP or offloading has the weight in place.

    >>> import torch
    >>> from tokenloss import cross_entropy
    >>> head, labels = Head(16, 100, softcap=30.0), torch.randint(100, (8,))
    >>> head(torch.randn(8, 16), lambda logits: cross_entropy(logits, labels)).shape
    torch.Size([])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        lazy: bool = False,
        strict: bool = False,
        **linear_options: Any,
    ) -> None:
        check_bool("bias", bias)
        check_bool("lazy", lazy)
        check_bool("strict", strict)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.lazy, self.strict = lazy, strict
        self._warned: list[str] = []
        self.linear_options = _Options(linear_options)
        # Refuse bad options now, not at the first step.
        stand_in = torch.empty(1, 1, device="cpu")
        if linear_options.get("group") is not None:
            linear_options |= dict.fromkeys(("group", "shard_sizes", "vocab_size"))
        describe_head(stand_in, stand_in.expand(max(out_features, 1), 1), **linear_options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Settings that a stored head lacks take their defaults."""
        super().__setstate__({"lazy": False, "strict": False, "_warned": []} | state)
        self.linear_options = _Options(self.linear_options)

    @classmethod
    def from_linear(cls, module: nn.Linear, **linear_options: Any) -> "Head":
        """A head that shares the parameters of `module`."""
        if not isinstance(module, nn.Linear):
            raise TypeError(f"module must be an nn.Linear, but is {describe(module)}.")
        if (extra := _beyond_a_matmul(module)) is not None:
            raise TypeError(
                f"module has {extra}, which a Head would leave out. Make the Head from a plain "
                "nn.Linear, and add the rest to the Head or to the code that calls it."
            )
        if isinstance(module, Head):
            own = {"lazy": module.lazy, "strict": module.strict}
            linear_options = own | module.linear_options | linear_options
        head = cls(module.in_features, module.out_features, device="meta", **linear_options)
        head.weight, head.bias = module.weight, module.bias
        return head.train(module.training)

    def __call__(self, input: Tensor, fn: Callable[[Logits], Any] | None = None) -> Any:
        # By keyword, because the hook of ColwiseParallel drops all positional arguments but one.
        result = super().__call__(input) if fn is None else super().__call__(input, fn=fn)
        return result.to_local() if isinstance(result, _Finished) else result

    def forward(self, input: Tensor, fn: Callable[[Logits], Any] | None = None) -> Any:
        if self.lazy and fn is None:
            observer = Observer(self.strict, self._warned)
            arguments = self, input, self.weight, self.linear_options, observer
            result: Any = lazy_output(*arguments, leaves_model=True, ends_graph=True)
            return _Finished(result) if is_distributed(input) else result
        if fn is not None:
            result = fn(linear(input, self.weight, self.bias, **self.linear_options))
            return _Finished(result) if is_distributed(input) else result
        source, _ = describe_head(input, self.weight, self.bias, **self.linear_options)
        result = materialize(source)
        if not is_distributed(input):
            return result
        if source.vocab != self.out_features:
            return _Finished(result)
        from torch.distributed.tensor import DTensor, Shard

        shape = torch.Size((*result.shape[:-1], source.vocab))
        strides = torch.empty(shape, device="meta").stride()
        mesh = input.device_mesh  # type: ignore[attr-defined]
        return DTensor.from_local(result, mesh, [Shard(-1)], shape=shape, stride=strides)

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.linear_options.items())
        return ", ".join((super().extra_repr(), *options, *["lazy=True"] * self.lazy))


def _beyond_a_matmul(module: nn.Linear) -> str | None:
    # The forward that `hf.enable` adds only passes the call on.
    own = getattr(module.__dict__.get("forward"), "previous", module.__dict__.get("forward"))
    if own is not None or type(module).forward not in (nn.Linear.forward, Head.forward):
        return "a forward of its own"
    if not isinstance(module.weight, nn.Parameter):
        return "a weight that is computed from other parameters"
    return "hooks" if has_hooks(module) else None
