"""How gradients travel from the readers of lazy logits to the heads' operands.

Each reader sends a `Pending` tensor back through the graph. A root's node turns what arrives into
the gradients of its operands.

A link is a tensor without memory that stands for some logits in the graph.
"""

import functools
import random
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloss import torch_compat
from tokenloss.backends.protocol import LogitsSource, filled
from tokenloss.engine.accumulation import grad_to_add_into, leaf_node, stand_in_for
from tokenloss.engine.fingerprint import Watch
from tokenloss.engine.plain import refuse_batched, refuse_second_order
from tokenloss.engine.spec import Gradients
from tokenloss.lazy import shared, strips
from tokenloss.lazy.lifetime import when_freed
from tokenloss.lazy.nodes import Leaf, Node, Operand, Port, leaves, step
from tokenloss.lazy.pending import OwnPass, Parts, Pending, Spec, Work, added, parts_of
from tokenloss.lazy.positions import run
from tokenloss.lazy.readable import Readable
from tokenloss.lazy.root import Root, private_root
from tokenloss.lazy.shared import Read
from tokenloss.lazy.strips import Job
from tokenloss.lazy.whole import differentiate_whole

Links = dict[Port, Tensor]
"""For each port, the link that leads to it."""

_random = random.Random(0)


def as_job(work: Work) -> Job:
    if isinstance(work, Job):
        return work
    grad, args = filled(work.grad), [work.formula, work.name]
    if work.ids is not None:
        args.append(Operand(private_root(work.ids), run(len(grad)), None))
    node = step(work.kernel, *args, classes=1, name="kernel")
    return Job(node, grad.dtype, None, (grad,), is_raw=work.name in shared.RAW)


# Forward: each function gives its result a place in the graph.


def root_link(root: Root, result: Tensor) -> Tensor:
    with torch_compat.recording():
        return _RootNode.apply(root, [result], *root.source.leaves)


def links_to_roots(node: Node) -> Links:
    """For logits that have no history of their own, such as those that compiled code made."""
    links = {}
    for leaf in leaves(node):
        if leaf.port is not None:
            root = leaf.root
            assert not root.is_cut_off
            if (link := None if root.link is None else root.link()) is None:
                shape = torch.Size((root.tokens, root.source.vocab))
                link = root_link(root, Pending.make(Spec(shape, root.source.dtype, root.device)))
                root.link = weakref.ref(link)
            links[leaf.port] = link
    return links


def follow(links: Links, result: Tensor, replaces: bool = False) -> Tensor:
    """Gives `result` a history that goes through `links`. With `replaces`, it had one before."""
    routes, tensors = _routes(links)
    return _Gate.apply([result], routes, result if replaces else None, *tensors)


def merged(branches: list[Links]) -> Links:
    """The way back from a result whose operands may reach one port by different ways."""
    ways: dict[Port, dict[int, Tensor]] = {}
    for links in branches:
        for port, link in links.items():
            ways.setdefault(port, {})[id(link)] = link
    return {port: fork(port, *distinct.values()) for port, distinct in ways.items()}


def fork(port: Port, first: Tensor, *others: Tensor) -> Tensor:
    """One link for several branches. The gradient goes through `first`; see `_Fork`."""
    if not others:
        return first
    note_readers(first, *others)
    with torch_compat.recording():
        return _Fork.apply(port, first, *others)


def operands(leaf: Leaf, link: Tensor) -> LogitsSource:
    """The operands of the leaf's root, as tensors whose gradients go through `link`."""
    root = leaf.root
    note_readers(link)
    inputs, weight, bias, u, b = _OperandsNode.apply(link, leaf)
    # A custom Function between here and the root may drop or repeat the gradient.
    if root.options.accumulate and leaf.port is root.port:
        stand_in_for(root.source.weight, weight)
    return root.values._replace(inputs=inputs, weight=weight, bias=bias, u=u, b=b)


def attach(links: Links, work: Work, results: list[Tensor]) -> tuple[Tensor, ...]:
    """Gives a reader's results a history that goes through `links`."""
    routes, tensors = _routes(links)
    note_readers(*tensors)
    return _ReadNode.apply(results, work, routes, *tensors)


def rejoin(link: Tensor, result: Tensor) -> Tensor:
    """Gives `result` a history that passes its whole gradient to `link`."""
    with torch_compat.recording():
        return _RejoinNode.apply(link, [result])


def note_readers(*links: Any) -> None:
    for link in links:
        if type(link) is not Pending:
            link._memory.has_lazy_readers = True


def relayed(links: Links, spec: Spec) -> Links:
    """Links to the same ports, which do not keep the tensors in `links` alive."""
    return dict.fromkeys(links, follow(links, Pending.make(spec)))


def _root_links(links: Sequence[Tensor]) -> list[Tensor]:
    """A node keeps these. While a root's own link lives, all its readers share one backward."""
    return [x for x in links if type(x) is Pending and hasattr(x.grad_fn, "root")]


def _routes(links: Links) -> tuple[tuple[dict[Port, int], list[Spec]], list[Tensor]]:
    """Each port's place among the distinct links, and those links."""
    tensors = {id(link): link for link in links.values()}
    places = {key: at for at, key in enumerate(tensors)}
    specs = [Spec.of(link) for link in tensors.values()]
    return ({port: places[id(link)] for port, link in links.items()}, specs), list(tensors.values())


def _sent(parts: Parts, routes: tuple[dict[Port, int], list[Spec]]) -> list[Tensor]:
    """A gradient for each link, with the parts that are addressed to its ports."""
    places, specs = routes
    if len(specs) == 1:
        return [Pending.make(specs[0], parts)]

    def place(port: Any) -> int:
        while port not in places:
            port = port.parent
        return places[port]

    shares = [Parts([], {}, None, {}) for _ in specs]
    for port, work in parts.items():
        shares[place(port)].work.append((port, work))
    for port, own in parts.own.items():
        shares[place(port)].own[port] = own
    for port, imbalance in parts.imbalance.items():
        shares[place(port)].imbalance[port] = imbalance
    return [Pending.make(*pair) for pair in zip(specs, shares, strict=True)]


def _arrived(ctx: Any, gradient: Tensor) -> Parts:
    """A real gradient becomes a job. `LogitsTensor` sets `ctx.job_for` if one may come."""
    if isinstance(gradient, Readable):  # It was made for other logits, so its parts do not fit.
        gradient = gradient.computed()
    parts = parts_of(gradient)
    if parts.real is None:
        return parts
    if getattr(ctx, "job_for", None) is None:
        raise RuntimeError(
            "An autograd.Function gave a gradient to lazy logits that it cannot be applied to. "
            "Pass the Function logits.materialize()."
        )
    job = ctx.job_for(parts.real)
    if not torch_compat.backward_retains_graph():
        ctx.job_for = None  # A loss that is kept must not keep the hidden states.
    return parts._replace(real=None).plus(addressed(job))


def addressed(job: Job) -> Parts:
    ports = dict.fromkeys(leaf.port for leaf in leaves(job.node) if leaf.port is not None)
    return Parts([(port, job) for port in ports])


class _RootNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, root: Root, result: list[Tensor], *_: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.root = weakref.ref(root)  # Any work that arrives keeps it alive.
        root.nodes.append(when_freed(ctx, root.drop_unused_history))
        ctx.leaf_node = leaf_node(root.source, root.options, root.needs_grad)
        return result[0]  # It comes in a list, so that autograd does not take it for an input.

    @staticmethod
    @torch_compat.never_compiled_alone
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        if gradient is None:
            return (None,) * 7
        parts = _arrived(ctx, gradient)
        root, work = ctx.root(), list(parts.items())
        found, terms = [], len(work)
        for own in parts.own.values():
            found.append(own.gradients)
            terms += len(own.jobs)
        if work:
            # In the next step the loss will share, and one target may then not be enough.
            root.usage.needs_logits |= bool(parts.own) and any(
                isinstance(x, Read) and x.name != "logsumexp" for _, x in work
            )
            found.append(_resolve(root, work, grad_to_add_into(ctx.leaf_node)))
        if root is not None:
            root.usage.terms += terms
            root.release()
            root.is_retained = torch_compat.backward_retains_graph()
            root.set_spent(not root.is_retained)
            if not root.is_retained and root.source.weight is not None:
                for reference in root.port.read_nodes:
                    if (node := reference()) is not None and node.work is not None:
                        # A metric that is kept with its graph must not keep the hidden states.
                        torch_compat.after_backward(functools.partial(setattr, node, "work", None))
        Watch.backward_passes += 1
        return None, None, *(functools.reduce(added, found) if found else (None,) * 5)


class _Gate(torch.autograd.Function):
    """Lazy logits that were made from others."""

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], routes: Any, dirty: Any, *links: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.routes, ctx.root_links = routes, _root_links(links)
        if dirty is not None:
            ctx.mark_dirty(dirty)
        return result[0]

    @staticmethod
    @torch_compat.never_compiled_alone
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        if gradient is None:
            return (None,) * (3 + len(ctx.routes[1]))
        return None, None, None, *_sent(_arrived(ctx, gradient), ctx.routes)


class _Fork(torch.autograd.Function):
    """Several branches of one head's logits, which have met in one expression.

    Their gradients are never computed apart, so the first branch carries them all. That is right
    only where the branches have joined again. Each gets a random `imbalance`, and these add up to
    0. So a hook sees a true gradient only if its imbalance is 0.
    """

    @staticmethod
    def forward(ctx: Any, port: Port, *links: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.port, ctx.specs = port, [Spec.of(link) for link in links]
        ctx.root_links = _root_links(links)
        return Pending.make(ctx.specs[0])

    @staticmethod
    @torch_compat.never_compiled_alone
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        if gradient is None:
            return (None,) * (1 + len(ctx.specs))
        others = [_random.getrandbits(64) for _ in ctx.specs[1:]]
        shares = [Parts(imbalance={ctx.port: x}) for x in (-sum(others), *others)]
        shares[0] = shares[0].plus(parts_of(gradient))
        return None, *[Pending.make(*pair) for pair in zip(ctx.specs, shares, strict=True)]


class _OperandsNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, formula: Leaf) -> tuple:
        root, port = formula.root, formula.port
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.port, ctx.formula, ctx.describe = Spec.of(link), port, formula, None
        aliases = tuple([x if x is None else x.detach() for x in root.source.leaves])
        pairs = zip(aliases, root.needs_grad, strict=True)
        ctx.mark_non_differentiable(*[x for x, needed in pairs if x is not None and not needed])
        return aliases

    @staticmethod
    @torch_compat.never_compiled_alone
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        own = OwnPass(gradients, (ctx.describe and ctx.describe(),))
        if not torch_compat.backward_retains_graph():
            ctx.formula = ctx.describe = None  # A kept loss must not keep the hidden states.
        return Pending.make(ctx.spec, Parts(own={ctx.port: own})), None


class _ReadNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], work: Work, routes: Any, *links: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.work, ctx.routes, ctx.root_links = work, routes, _root_links(links)
        port, *others = routes[0]
        if not others:  # A reader of two roots must outlast the backward of the first.
            port.read_nodes.append(weakref.ref(ctx))
        outputs = tuple([x.detach() for x in results])  # A view could not be changed in place.
        ctx.mark_non_differentiable(*[x for x in outputs if not x.is_floating_point()])
        return outputs

    @staticmethod
    @torch_compat.never_compiled_alone
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        work, ports = ctx.work, ctx.routes[0]
        if all(x is None for x in gradients):
            return (None,) * (3 + len(ctx.routes[1]))
        if work is None:
            raise RuntimeError(
                "Trying to backward through lazy logits a second time. Pass retain_graph=True to "
                "the first backward."
            )
        if not torch_compat.backward_retains_graph():
            ctx.work = None  # A loss that is kept must not keep the hidden states.
        if isinstance(work, Read):
            refuse_second_order()
            parts = Parts([(port, work._replace(grad=gradients[0])) for port in ports])
        elif torch.is_grad_enabled():
            found = differentiate_whole(work._replace(grads=gradients))
            parts = Parts(own={port: OwnPass(x, (None,)) for port, x in found.items()})
        else:
            parts = Parts([(port, work._replace(grads=gradients)) for port in ports])
        return None, None, None, *_sent(parts, ctx.routes)


class _RejoinNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]

    @staticmethod
    @torch_compat.never_compiled_alone
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        return gradient, None


def _resolve(root: Root, work: list[tuple[Port, Work]], into: Tensor | None) -> Gradients:
    """The operands' gradients, from one backward for all the readers."""
    refuse_second_order()
    refuse_batched()
    reads = [each for _, each in work if isinstance(each, Read)]
    found = shared.backward(root, reads, into) if len(reads) == len(work) else None
    if found is None:
        found = strips.backward(root, [(port, as_job(each)) for port, each in work], into)
    inputs, weight, *others = root.needs_grad
    triples = zip(
        found, root.values.leaves, (inputs, weight and into is None, *others), strict=True
    )
    return tuple(torch.zeros_like(y) if x is None and is_due else x for x, y, is_due in triples)  # type: ignore[arg-type]
