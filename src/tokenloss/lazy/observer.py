"""Tells the user when lazy logits have to be computed after all."""

import inspect
import warnings
from pathlib import Path

import torch

_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))
_IN_WORDS = {
    "__reduce_ex__": "pickling",
    "__deepcopy__": "deepcopy",
    "__array__": "numpy",
    "__contains__": "`in`",
    "assignment_": "an assignment to an index",
    "indexing": "an index that is not of whole tokens or whole classes",
    "add": "addition",
    "sub": "subtraction",
    "mul": "multiplication",
    "div": "division",
}


class Observer:
    """Hears what becomes of the logits of one call of a head.

    Attributes:
        was_read: something was computed from them without the full logits.
        reason: why the full logits were computed, if they were.
        gathers: whether the real logits of a split vocabulary have every rank's classes, as those
            of a model with a `tp_plan` do. Otherwise only `materialize` gives any: this rank's.
    """

    def __init__(self, strict: bool = False, warned: list[str] | None = None) -> None:
        self.strict, self.warned = strict, [] if warned is None else warned
        self.was_read = self.gathers = False
        self.reason: str | None = None

    def fall_back(self, operation: str) -> None:
        self.give_up(
            f"the code uses {_IN_WORDS.get(operation, operation)} on the logits",
            "Lazy logits cannot fuse that. Write it in another way, or call .materialize() on the "
            "few tokens that need it.",
        )

    def give_up(self, reason: str, remedy: str) -> None:
        """The full logits are about to be computed. Warns once for each reason, or raises."""
        if self.strict:
            raise RuntimeError(
                f"tokenloss would have to compute the full logits, because {reason}. {remedy} "
                "Or pass strict=False to compute them."
            )
        if self.reason is None:
            self.warn_once(f"tokenloss computes the full logits, because {reason}. {remedy}")
            self.note(reason)

    def note(self, reason: str) -> None:
        """The full logits are about to be computed, for a reason that needs no warning."""
        self.reason = self.reason or reason

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.append(message)
            _warn(message)


@torch.compiler.assume_constant_result  # Warns while tracing, and breaks no graph.
def _warn(message: str) -> None:
    """The warning points at the first caller outside this library and PyTorch."""
    files = [frame.filename for frame in inspect.stack(0)]
    depth = next((at for at, file in enumerate(files) if not file.startswith(_LIBRARIES)), 0)
    warnings.warn(message, stacklevel=depth + 1)
