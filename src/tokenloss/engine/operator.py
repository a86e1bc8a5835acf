"""The one adapter. From a verb it makes a step in autograd's graph, or a custom operator.

Eager calls stay off `torch.library`, which costs the host several times as much as a Function. An
operator is opaque to the compiler, so it runs the same code, and one graph serves any token count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tokenloss.engine.accumulation import grad_to_add_into, leaf_node, needs_eager_mode
from tokenloss.engine.memory import allocate
from tokenloss.engine.packing import pack, put_back, set_aside, unpack
from tokenloss.engine.plain import refuse_batched, refuse_second_order
from tokenloss.engine.spec import Gradients, Held, LossSpec, NeedsGrad, Shapes
from tokenloss.torch_compat import (
    call_eagerly,
    has_saved_tensor_hooks,
    is_in_forward_mode,
    never_compiled_alone,
    uncompiled,
)

GRADIENTS = "d_inputs", "d_weight", "d_bias", "d_u", "d_b"
"""The names under which a verb holds gradients that its forward has made already."""


class Outcome(NamedTuple):
    """What a verb's forward gives. Autograd saves `held` and the tensors in `operands`."""

    results: Held
    held: Held
    operands: tuple = ()
    backward: Callable[..., Gradients] | None = None  # of operands, held, upstream and `into`


class Verb(Protocol):
    """Something to compute, as a named tuple that starts with `spec` and `needs_grad`.

    One that has gradients also names its `differentiable` results, and has a method
    `backward(held, upstream)` for the operator. If it may hold `GRADIENTS`, it has `scale` too.
    """

    @property
    def spec(self) -> LossSpec: ...
    @property
    def needs_grad(self) -> NeedsGrad: ...
    @property
    def results(self) -> tuple[str, ...]: ...

    def forward(self, in_operator: bool) -> Outcome:
        """In an operator, the tensors must be those that `shapes` describes."""

    def shapes(self) -> tuple[Shapes, Shapes]:
        """Of the results, and of what is held. Sizes may be symbolic, and must set no guard."""


def adapter() -> Callable[[Verb], Held]:
    """The function that runs a verb here, and returns its results."""
    # Where Dynamo has given up on a caller, it must not try the engine's loops instead.
    return _compiled if torch.compiler.is_compiling() else uncompiled(eager)


def eager(verb: Any) -> Held:
    spec, needs_grad = verb[:2]
    node = leaf_node(spec.student, spec.options, needs_grad)
    if spec.options.accumulate and node is None:  # A weight without a `.grad` may stream.
        verb = _with_options(verb, accumulate=False)
    if spec.options.overwrite and has_saved_tensor_hooks():
        # Autograd does not check what hooks save, so another reader would get the gradient.
        verb = _with_options(verb, overwrite=False)
    leaves = spec.student[:5]
    if is_in_forward_mode() and any(
        x is not None and unpack_dual(x)[1] is not None for x in leaves
    ):
        raise RuntimeError("Forward-mode derivatives are not supported. Use backward().")
    with torch.no_grad():
        outcome = verb.forward(False)
    if any(needs_grad):
        names = verb.differentiable
        outcome.results.update(
            zip(names, _Step.apply((outcome, names, node), *leaves), strict=True)
        )
    return outcome.results


def _with_options(verb: Any, **changes: Any) -> Any:
    return type(verb)(verb.spec._replace(options=verb.spec.options._replace(**changes)), *verb[1:])


class _Step(torch.autograd.Function):
    """Attaches finished results to the logits' inputs."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Outcome, tuple[str, ...], Any], *_: Any) -> tuple:
        (results, held, operands, backward), names, node = state
        tensors: list[Tensor | None] = [*held.values()]
        ctx.state = tuple(held), set_aside(operands, tensors), backward, names, node
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(map(results.get, names))

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        (held_names, layout, backward, names, node), tensors = ctx.state, iter(ctx.saved_tensors)
        held = dict(zip(held_names, tensors, strict=False))
        upstream = {x: y for x, y in zip(names, gradients, strict=True) if y is not None}
        if not upstream:
            return (None,) * 6
        refuse_batched()
        return None, *backward(put_back(layout, tensors), held, upstream, grad_to_add_into(node))


def _compiled(verb: Any) -> Held:
    spec, needs_grad = verb.spec, verb.needs_grad
    if needs_eager_mode(spec.options, needs_grad):
        return call_eagerly(eager, verb)
    leaves = [x for x, is_needed in zip(spec.student.leaves, needs_grad, strict=True) if is_needed]
    operator = _draw if "drawn" in verb.results else _forward
    outputs = operator(leaves, *pack(_with_options(verb, overwrite=False, accumulate=False)))
    return {name: outputs[index] for index, name in enumerate(verb.results)}


def _run(
    leaves: list[Tensor], layout: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> list[Tensor]:
    """`leaves` are the inputs that get gradients. The packed verb holds them too, detached."""
    verb = unpack(layout, tensors, ints, floats)
    return _in_order(verb, *verb.forward(True)[:2])


def _fake(leaves: list[Tensor], *packed: Any) -> list[Tensor]:
    verb = unpack(*packed)
    return _in_order(verb, *(allocate(verb.spec.student.inputs, x) for x in verb.shapes()))


def _in_order(verb: Verb, results: Held, held: Held) -> list[Tensor]:
    return [results[name] for name in verb.results] + [held[name] for name in sorted(held)]


_RANDOM = torch.Tag.nondeterministic_seeded
_forward = torch.library.custom_op("tokenloss::forward", _run, mutates_args=())
_draw = torch.library.custom_op("tokenloss::draw", _run, mutates_args=(), tags=(_RANDOM,))
_forward.register_fake(_fake)
_draw.register_fake(_fake)


@torch.library.custom_op("tokenloss::backward", mutates_args=())
def _backward(
    names: str,
    given: list[Tensor],
    layout: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> list[Tensor]:
    """`names` lists what is held, and after a bar the results whose gradients are `given` too."""
    rest = iter(given)
    held, upstream = (dict(zip(x.split(), rest, strict=False)) for x in names.split("|"))
    with torch.no_grad():
        gradients = unpack(layout, tensors, ints, floats).backward(held, upstream)
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _(names: str, given: list[Tensor], *packed: Any) -> list[Tensor]:
    spec, needs_grad = unpack(*packed)[:2]
    pairs = zip(spec.student.leaves, needs_grad, strict=True)
    return [leaf.new_empty(leaf.shape) for leaf, is_needed in pairs if is_needed]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    _, layout, tensors, ints, floats = inputs
    verb = unpack(layout, tensors, ints, floats)
    carriers = [output[verb.results.index(name)] for name in verb.differentiable]
    ctx.mark_non_differentiable(*(x for x in output if not any(x is y for y in carriers)))
    ctx.set_materialize_grads(False)
    ctx.state = layout, ints, floats, sorted(verb.shapes()[1])
    ctx.save_for_backward(*output[len(verb.results) :], *tensors)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple:
    refuse_second_order()
    (layout, ints, floats, names), saved = ctx.state, (x.detach() for x in ctx.saved_tensors)
    held, tensors = dict(zip(names, saved, strict=False)), list(saved)
    verb = unpack(layout, tensors, ints, floats)
    pairs = zip(verb.results, gradients, strict=False)
    upstream = {x: y for x, y in pairs if y is not None and x in verb.differentiable}
    if held.keys() & GRADIENTS:
        found = verb.scale(held, upstream)
    else:
        given = f"{' '.join(held)}|{' '.join(upstream)}", [*held.values(), *upstream.values()]
        found = _backward(*given, layout, tensors, ints, floats)
    return found, None, [None] * len(tensors), None if ints else [], None if floats else []


_forward.register_autograd(_differentiate, setup_context=_save)
