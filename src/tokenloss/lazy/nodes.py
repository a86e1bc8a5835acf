"""Expressions for lazy logits. A node stands for a matrix with one row for each token.

The leaves are rows of a root. A `Step` is any operation that keeps the rows apart. Nodes never
change, and they hold no autograd history.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from tokenloss.backends.protocol import LogitsSource, traceable
from tokenloss.lazy.pins import Pins
from tokenloss.lazy.positions import Positions, listed, run

if TYPE_CHECKING:
    from tokenloss.lazy.root import Root

Kind = Literal["logits", "logprobs", "probs"]


class Port:
    """The address to which a leaf's gradient is sent. Each root has one.

    A custom `autograd.Function` that passes lazy logits on gives them new ports, so that their
    gradient goes through it. Beyond that Function, it is sent on to the `parent`.

    `read_nodes` are weak references to the autograd nodes of the readers that have no other root.
    """

    def __init__(self, parent: "Port | None" = None) -> None:
        self.parent = parent
        self.read_nodes: list[Any] = [] if parent is None else parent.read_nodes


@traceable
class Transform(NamedTuple):
    """`softcap * tanh(scale * z / softcap)`, or `scale * z`, for the first `classes` classes."""

    scale: float
    softcap: float | None
    classes: int

    def times(self, factor: float) -> "Transform":
        softcap = None if self.softcap is None else self.softcap * factor
        return Transform(self.scale * factor, softcap, self.classes)

    def applied(self, source: LogitsSource) -> LogitsSource:
        classes = self.classes if source.shard is None else source.classes
        return source._replace(scale=self.scale, softcap=self.softcap, classes=classes)


class Node:
    """
    Attributes:
        positions: which rows of the node as it was first made these are.
        classes: the length of a row.
        pins: entries that the caller has been given, by their first positions.
        has_port: whether any leaf may get a gradient.
    """

    positions: Positions
    classes: int
    pins: Pins
    has_port: bool

    def but(self, **changes: Any) -> Any:
        return type(self)(**(self.fields() | changes))

    def fields(self) -> dict[str, Any]:
        raise NotImplementedError


class Formula(Node):
    """`factor` times a root's logits, or their log-softmax or softmax. Our kernels know these.

    Its gradient goes to `port`, or nowhere if that is None. Logits have a factor of 1, since theirs
    is part of the transform.
    """

    def __init__(
        self,
        root: "Root",
        positions: Positions,
        port: Port | None,
        transform: Transform,
        kind: Kind = "logits",
        factor: float = 1.0,
    ) -> None:
        self.root, self.positions, self.port = root, positions, port
        self.transform, self.kind, self.factor = transform, kind, factor
        self.classes, self.has_port = transform.classes, port is not None

    @property
    def pins(self) -> Pins:  # type: ignore[override]
        scale, softcap, classes = self.transform
        key = scale, softcap, self.kind, self.factor, None if self.kind == "logits" else classes
        return self.root.pins.setdefault(key, Pins())

    @property
    def is_piece(self) -> bool:
        """Whether this is a small part of the root, as in a loop over rows or chunks."""
        return not torch.compiler.is_compiling() and 2 * self.positions.count <= self.root.tokens

    def fields(self) -> dict[str, Any]:
        own = {"transform": self.transform, "kind": self.kind, "factor": self.factor}
        return {"root": self.root, "positions": self.positions, "port": self.port} | own


class Operand(Node):
    """The rows of a real tensor. With a `shape`, a step gets the whole tensor and not its rows."""

    def __init__(
        self,
        root: "Root",
        positions: Positions,
        port: Port | None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.root, self.positions, self.port, self.shape = root, positions, port, shape
        self.classes, self.has_port = root.source.classes, port is not None

    def fields(self) -> dict[str, Any]:
        own = {"shape": self.shape}
        return {"root": self.root, "positions": self.positions, "port": self.port} | own


Leaf = Formula | Operand


class Number(NamedTuple):
    """A step's argument that may change, such as a temperature, without a new compilation."""

    value: float


class Step(Node):
    """`function(*args, **kwargs)`, with a matrix of rows in place of each node.

    A kernel is a tokenloss function. It gets each formula as logits that already exist.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        positions: Positions,
        classes: int,
        pins: Pins | None = None,
    ) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.positions, self.classes = positions, classes
        self.pins = Pins() if pins is None else pins
        self.has_port = any([x.has_port for x in self.inputs])

    @property
    def is_kernel(self) -> bool:
        return self.name == "kernel"

    @property
    def inputs(self) -> list[Node]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Node)]

    def fields(self) -> dict[str, Any]:
        call = {"name": self.name, "function": self.function, "args": self.args}
        own = {"positions": self.positions, "classes": self.classes, "pins": self.pins}
        return call | {"kwargs": self.kwargs} | own


class Joined(Node):
    """Some rows of `torch.cat(parts)`."""

    def __init__(
        self, parts: tuple[Node, ...], positions: Positions, pins: Pins | None = None
    ) -> None:
        self.parts, self.positions, self.classes = parts, positions, parts[0].classes
        self.pins = Pins() if pins is None else pins
        self.has_port = any([x.has_port for x in parts])

    def fields(self) -> dict[str, Any]:
        return {"parts": self.parts, "positions": self.positions, "pins": self.pins}


def step(function: Callable[..., Any], *args: Any, classes: int, name: str = "") -> Step:
    """A step that the library adds. `function` is defined at module level, to be compiled once."""
    count = next(x for x in args if isinstance(x, Node)).positions.count
    return Step(name, function, args, {}, run(count), classes)


def ordered(node: Node, into_parts: bool = False) -> list[Node]:
    """Each node of an expression once, after its inputs. A long chain needs no recursion."""
    done: dict[Node, None] = {}
    waiting = [node]
    while waiting:
        last = waiting[-1]
        inputs: Sequence[Node] = last.inputs if isinstance(last, Step) else ()
        if into_parts and isinstance(last, Joined):
            inputs = last.parts
        missing = [x for x in reversed(inputs) if x not in done]
        if missing:
            waiting.extend(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def leaves(node: Node) -> list[Leaf]:
    return [x for x in ordered(node, into_parts=True) if isinstance(x, (Formula, Operand))]


def rebuilt(node: Node, change: Callable[[Any], Node], into_parts: bool = False) -> Any:
    """The expression with `change` applied to each node, from the leaves up."""
    if isinstance(node, (Formula, Operand)):
        return change(node)
    new: dict[Node, Node] = {}
    for old in ordered(node, into_parts):
        current = old
        if isinstance(old, Step):
            args = tuple([new[x] if isinstance(x, Node) else x for x in old.args])
            kwargs = {key: new[x] if isinstance(x, Node) else x for key, x in old.kwargs.items()}
            current = old.but(args=args, kwargs=kwargs)
        elif into_parts and isinstance(old, Joined):
            current = old.but(parts=tuple([new[x] for x in old.parts]))
        new[old] = change(current)
    return new[node]


def take(node: Node, rows: Positions, device: torch.device) -> Any:
    """Some of a node's rows. Only positions change, since every step keeps the rows apart."""
    if rows.covers(node.positions.count):
        return node
    moved: dict[Positions | None, Positions] = {}

    def move(each: Node) -> Node:
        key = None if each.positions.is_run and each.positions.start == 0 else each.positions
        if key not in moved:
            moved[key] = each.positions.then(rows, device)
        return each.but(positions=moved[key])

    return rebuilt(node, move)


def with_ports(node: Node, change: Callable[[Port], Port | None]) -> Any:
    def readdress(each: Node) -> Node:
        if isinstance(each, (Formula, Operand)) and each.port is not None:
            return each.but(port=change(each.port))
        return each

    return rebuilt(node, readdress, into_parts=True) if node.has_port else node


def detached(node: Node) -> Any:
    return with_ports(node, lambda _: None)


def joined(nodes: Sequence[Node], device: torch.device) -> Node:
    """`torch.cat(nodes)`. Nodes that differ only in their tokens become one."""
    if len(nodes) == 1:
        return nodes[0]
    orders = [ordered(x) for x in nodes]
    shapes = (_without_tokens(order) for order in orders)
    first = None if torch.compiler.is_compiling() else next(shapes)
    if first is None or any(shape != first for shape in shapes):
        return Joined(tuple(nodes), run(sum([x.positions.count for x in nodes])))
    columns = iter(zip(*orders, strict=True))

    def merge(each: Node) -> Node:
        twins = next(columns)
        if isinstance(each, Step):
            return each.but(positions=run(sum(x.positions.count for x in twins)), pins=None)
        if each.positions.is_repeated and each.root.tokens == 1:  # type: ignore[attr-defined]
            count = sum(x.positions.count for x in twins)
            return each.but(positions=Positions((count,), (0,), is_distinct=False))
        return each.but(positions=listed(torch.cat([x.positions.tensor(device) for x in twins])))

    return rebuilt(nodes[0], merge)


def _without_tokens(order: list[Node]) -> list | None:
    places = {node: place for place, node in enumerate(order)}

    def describe(value: Any) -> Any:
        return [places[value]] if isinstance(value, Node) else value

    shape: list = []
    for node in order:
        if isinstance(node, Step):
            named = {name: describe(x) for name, x in node.kwargs.items()}
            shape.append((node.function, [describe(x) for x in node.args], named))
        elif isinstance(node, Joined):
            return None
        else:
            shape.append(node.fields() | {"positions": None})
    return shape


def pieces(node: Node, device: torch.device) -> list[tuple[Node, Positions]]:
    """Expressions with no `Joined`, and the rows of `node` that each stands for. It waits."""
    done, waiting = [], [(node, run(node.positions.count))]
    while waiting:
        node, rows = waiting.pop()
        whole = next((x for x in ordered(node) if isinstance(x, Joined)), None)
        if whole is None:
            done.append((node, rows))
            continue
        for part, among in _split(whole, device):
            waiting.append((_inlined(node, whole, part, among, device), rows.then(among, device)))
    return done


def _split(whole: Joined, device: torch.device) -> list[tuple[Node, Positions]]:
    """The rows of each part that `whole` uses, and where it has them."""
    places = whole.positions.tensor(device)
    counts = torch.tensor([x.positions.count for x in whole.parts], device=device)
    ends = counts.cumsum(0)
    owners, order = torch.bucketize(places, ends, right=True).sort(stable=True)
    local = places[order] - (ends - counts)[owners]
    used, sizes = (x.tolist() for x in owners.unique_consecutive(return_counts=True))
    if len(used) <= 1:
        part = whole.parts[used[0] if used else 0]
        return [(take(part, listed(local, whole.positions.is_distinct), device), run(len(local)))]
    found = zip(used, local.split(sizes), order.split(sizes), strict=True)
    return [(take(whole.parts[at], listed(x), device), listed(y, True)) for at, x, y in found]


def _inlined(node: Node, whole: Joined, part: Node, among: Positions, device: torch.device) -> Node:
    """The rows `among` of `node`, where `part` holds those rows of `whole`."""

    def inline(each: Node) -> Node:
        if each is not marked:
            return each
        if not whole.pins:
            return part
        return Step("", torch.clone, (part,), {}, each.positions, each.classes, whole.pins)

    place = ordered(node).index(whole)
    node = take(node, among, device)
    marked = ordered(node)[place]
    return rebuilt(node, inline)
