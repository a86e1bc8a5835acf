"""Recognises sums over the classes that our kernels give, however they are written.

Entropies, KLs and soft cross-entropies are all sums of terms such as `p * log_q`.
"""

from typing import Any, NamedTuple

from torch import Tensor

from tokenloss.lazy import reading
from tokenloss.lazy.nodes import Formula, Node, Number, Operand, Step
from tokenloss.lazy.values import Value
from tokenloss.operations.statistics import can_diverge, divergence, statistic

_DEEPEST = 4  # steps between the sum and its formulas

_ByToken = tuple[tuple[Operand, bool], ...]
"""Numbers for each token that multiply a term or, where the flag is set, divide it."""


class _Term(NamedTuple):
    """`factor * weights * rows`, where the weights are probabilities, or absent."""

    factor: float
    weights: Formula | None
    rows: Formula
    by_token: _ByToken = ()


class _Need(NamedTuple):
    """`factor` times a statistic of `first`, or times `KL(first || second)`."""

    factor: float
    name: str
    first: Formula
    second: Formula
    by_token: _ByToken


def known_sums(value: Value) -> Tensor | None:
    """`[count, 1]`: each token's sum over the classes, if our kernels can give it."""
    needs: list[_Need] = []
    for term in _terms(value.rows, _DEEPEST) or ():
        found = _needs_of(term, value)
        if found is None:
            return None
        for need in found:
            _add(needs, need)
    # In `p * (log_p - log_q)`, the two entropies have cancelled.
    sums = [_compute(x, value) for x in [x for x in needs if x.factor != 0] or needs[:1]]
    return sum(sums[1:], sums[0]) if sums else None


def _needs_of(term: _Term, value: Value) -> list[_Need] | None:
    factor, weights, rows, by_token = term
    parts: list[tuple[float, str, Formula, Formula]]
    if rows.kind == "probs":
        return None
    if weights is None:
        parts = [(rows.classes, "mean_logit", rows, rows)]
        parts += [(-rows.classes, "logsumexp", rows, rows)] if rows.kind == "logprobs" else []
    elif _are_one(weights, rows):
        parts = [(-1, "entropy", rows, rows)]
        parts += [(1, "logsumexp", rows, rows)] if rows.kind == "logits" else []
    elif rows.kind == "logprobs" and can_diverge(_showing(value, weights), _showing(value, rows)):
        parts = [(-1, "kl", weights, rows), (-1, "entropy", weights, weights)]
    else:
        return None
    return [_Need(factor * times, name, a, b, by_token) for times, name, a, b in parts]


def _add(needs: list[_Need], new: _Need) -> None:
    for at, old in enumerate(needs):
        is_alike = old.name == new.name and old.by_token == new.by_token
        if is_alike and _are_one(old.first, new.first) and _are_one(old.second, new.second):
            needs[at] = _Need(
                old.factor + new.factor, old.name, old.first, old.second, old.by_token
            )
            return
    needs.append(new)


def _compute(need: _Need, value: Value) -> Tensor:
    first, second = _showing(value, need.first), _showing(value, need.second)
    found = divergence(first, second) if need.name == "kl" else statistic(first, need.name)
    found = found.to(value.home.device)
    for node, divides in need.by_token:
        numbers = reading.operand_rows(_showing(value, node)).to(found.device)
        found = found / numbers if divides else found * numbers
    return found * need.factor


def _terms(node: Any, depth: int) -> list[_Term] | None:
    if isinstance(node, Formula):
        return [_Term(node.factor, None, node)]
    if not isinstance(node, Step) or not depth or node.kwargs:
        return None
    name, args = node.name, node.args
    if name == "kl_div":
        return _kl_terms(*args)
    if name == "neg":
        name, args = "mul", (args[0], Number(-1.0))
    if name not in ("add", "sub", "mul", "div") or len(args) != 2:
        return None
    is_swapped = name == "mul" and isinstance(args[0], (Number, Operand))
    first, other = (args[1], args[0]) if is_swapped else args
    left = _terms(first, depth - 1)
    if left is not None and name in ("mul", "div") and isinstance(other, (Number, Operand)):
        return _scaled(left, other, divides=name == "div")
    right = _terms(other, depth - 1)
    if left is None or right is None or name == "div":
        return None
    if name == "mul":
        return _products(left, right)
    return left + (right if name == "add" else _scaled(right, Number(-1.0), divides=False) or [])


def _kl_terms(log_q: Any, p: Any, log_target: bool) -> list[_Term] | None:
    """`F.kl_div` gives `p * (log_p - log_q)`."""
    for side, kind in (log_q, "logprobs"), (p, "logprobs" if log_target else "probs"):
        if not isinstance(side, Formula) or (side.kind, side.factor) != (kind, 1):
            return None
    p = p.but(kind="probs")
    return [_Term(1.0, p, p.but(kind="logprobs")), _Term(-1.0, p, log_q)]


def _scaled(terms: list[_Term], by: Number | Operand, divides: bool) -> list[_Term] | None:
    if isinstance(by, Operand):
        more = ((by, divides),)
        return [_Term(*x[:3], x.by_token + more) for x in terms] if by.classes == 1 else None
    if not by.value:
        return None
    return [_Term(x.factor / by.value if divides else x.factor * by.value, *x[1:]) for x in terms]


def _products(left: list[_Term], right: list[_Term]) -> list[_Term] | None:
    products = []
    for a, b in [(a, b) if a.rows.kind == "probs" else (b, a) for a in left for b in right]:
        if a.weights is not None or b.weights is not None or a.rows.kind != "probs":
            return None
        products.append(_Term(a.factor * b.factor, a.rows, b.rows, a.by_token + b.by_token))
    return products


def _showing(value: Value, node: Node) -> Value:
    return value._replace(node=node)


def _are_one(first: Formula, second: Formula) -> bool:
    """Whether two formulas have the same logits, and send their gradients the same way."""
    is_alike = first.root is second.root and first.port is second.port
    is_alike = is_alike and first.transform == second.transform
    return is_alike and first.positions.equals(second.positions)
