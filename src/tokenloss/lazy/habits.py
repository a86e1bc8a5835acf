"""What the last step did with a head's logits. A training loop repeats, so the next will too.

This only chooses among ways to compute the same numbers. So only rounding depends on it.
"""

from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

STATISTICS = frozenset(("logsumexp", "entropy", "mean_logit", "argmax"))

_latest = WeakIdKeyDictionary()


class Usage:
    """What has become of one call of a head.

    Attributes:
        rows: how many rows of logits were needed. A row that was needed again counts again.
        statistics: those that were read.
        terms: how many readers sent a gradient.
        needs_logits: whether backward needed more than one class's logprob and the logsumexp.
        runs_program: whether backward ran code that no kernel knows.
        reads_wide, reads_rounded: whether anything read unrounded logits, and 16-bit ones.
        roots: weak references to this call's root, last, and to older ones that may keep logits.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens, self.rows, self.terms, self.needs_logits = tokens, 0, 0, False
        self.runs_program = self.reads_wide = self.reads_rounded = False
        self.statistics: set[str] = set()
        self.roots: list[Any] = []

    @property
    def rereads(self) -> bool:
        """Whether keeping all the logits would pay.

        The engine keeps what its own backward needs. A program's backward computes them again.
        """
        return self.rows > (1.5 if self.runs_program else 2) * self.tokens


def succeed(head: Any, kind: tuple, usage: Usage) -> Usage | None:
    """Makes `usage` the head's latest for this kind of call, and returns the one before."""
    usages = _latest.setdefault(head, {})
    previous, usages[kind] = usages.get(kind), usage
    return previous
