"""What `enable` leaves on a model: its settings, and the count of its calls."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_counting = threading.RLock()  # Reentrant, because a `Receipt` may be dropped at any time.
_STORED = "lazy", "strict", "eval_logits", "options", "labels_position", "warned"


@dataclass(frozen=True)
class Status:
    """What a model's calls have done since `enable`.

    Attributes:
        fused: the calls that did not compute the full logits.
        unfused: the calls that did.
        reasons: why they did, each reason once.
        bytes_avoided: the size of the largest logits that were not computed.
        matmuls: what the last step cost, in matmuls of all its tokens with the whole head. Plain
            PyTorch trains in 3. Of several heads, it is the costliest one's. None if the last call
            was compiled, bypassed the head or ran the head's own forward.
    """

    fused: int
    unfused: int
    reasons: tuple[str, ...]
    bytes_avoided: int
    matmuls: float | None = field(default=None, compare=False)

    def __str__(self) -> str:
        text = f"{self.fused} of {self.fused + self.unfused} calls fused"
        if self.fused:
            text += f", avoiding up to {self.bytes_avoided / 2**20:,.2f} MiB of logits"
        if self.matmuls is not None:
            text += f"; the last step took {self.matmuls:.1f} matmuls of the head's size"
        return f"{text}; unfused: {'; '.join(self.reasons)}" if self.reasons else text


class Tally:
    """Counts the fused calls by the size of their logits, and the others by their reason."""

    def __init__(self) -> None:
        self.sizes: Counter[int] = Counter()
        self.reasons: Counter[str] = Counter()

    def add(self, size: int, reason: str | None, was_fused: bool = False) -> None:
        """With `was_fused`, the call has been counted as a fused one before."""
        with _counting:
            if reason is None:
                self.sizes[size] += 1
            else:
                self.reasons[reason] += 1
            if was_fused:
                self.sizes[size] -= 1

    def counts(self) -> tuple[dict[int, int], dict[str, int]]:
        with _counting:
            return dict(self.sizes), dict(self.reasons)


class Receipt:
    """Adds a call to a tally when it is dropped.

    Compiled code cannot add to a count itself, because it would be compiled again for every value.
    It can store a new receipt, which drops the previous one.
    """

    tally: Tally | None = None  # The compiler makes an empty instance while it traces.

    def __init__(self, tally: Tally, size: int, reason: str | None, earlier: Any = None) -> None:
        """If a fused call turns out unfused, `earlier` is a list that holds its first receipt."""
        self.tally, self.size, self.reason, self.earlier = tally, size, reason, earlier

    def __del__(self) -> None:
        if self.tally is not None:
            self.tally.add(self.size, self.reason, was_fused=self.earlier is not None)


@dataclass
class Settings:
    lazy: bool
    strict: bool
    eval_logits: bool
    options: dict[str, Any]
    labels_position: int
    other_heads: tuple[str, ...] = ()  # see `find_other_heads`
    quiet: bool = False
    warned: list[str] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    receipt: Receipt | None = None
    is_metered: bool = False  # whether `tokenloss.meter` saw the last call

    def status(self, matmuls: float | None = None) -> Status:
        sizes, reasons = self._counts()
        largest = max((size for size, calls in sizes.items() if calls), default=0)
        return Status(sum(sizes.values()), sum(reasons.values()), tuple(reasons), largest, matmuls)

    def as_dict(self) -> dict[str, Any]:
        """What a pickle holds, in built-in types."""
        sizes, reasons = self._counts()
        return {name: getattr(self, name) for name in _STORED} | {
            "other_heads": self.other_heads,
            "sizes": sizes,
            "reasons": reasons,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Settings":
        settings = cls(**{name: stored[name] for name in _STORED})
        settings.other_heads = stored.get("other_heads", ())
        settings.tally.sizes.update(stored["sizes"])
        settings.tally.reasons.update(stored["reasons"])
        return settings

    def _counts(self) -> tuple[dict[int, int], dict[str, int]]:
        self.receipt = None
        return self.tally.counts()
