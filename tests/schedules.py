"""Forces a schedule, with chunks so small that tiny shapes span several."""

import contextlib
from unittest import mock

from tokenloss.engine import chunking, plan
from tokenloss.engine.plan import Plan

SCHEDULES = "keep", "keep some", "stream", "recompute"

# Compiled code settles what to keep from this function alone.
TOKENS_TO_KEEP = {
    "keep some": lambda tokens, *_: (tokens + 1) // 2,
    "recompute": lambda *_: 0,
}


def general_path():
    """Switches short calls off. It uses a lambda, because Dynamo cannot trace a mock."""
    return mock.patch.object(plan, "short_backend", lambda *_: None)  # noqa: PT008


@contextlib.contextmanager
def forcing(name):
    usual, schedule = Plan.chunking, name.removesuffix(" some")

    def forced(plan, spec, tokens):
        if not plan.has_head:
            return usual(plan, spec, tokens)
        costs = plan.costs(spec, spec.tokens)._replace(tokens=tokens)
        names = [name for name, _ in costs.candidates]
        if names not in (["forward"], ["sample"], ["stream"]) and (
            schedule != "stream" or schedule in names
        ):
            costs = costs._replace(candidates=((schedule, 100),))
        chosen = chunking.choose_chunking.__wrapped__(costs)
        rows = max(16, -(-tokens // 64) * 16)
        classes = max(256, -(-costs.classes // 768) * 256)
        if chosen.schedule != "stream":
            chosen = chosen._replace(vocab_chunk=min(classes, chosen.vocab_chunk))
        return chosen._replace(
            rows=min(rows, chosen.rows), backward_rows=min(rows, chosen.backward_rows)
        )

    to_keep = TOKENS_TO_KEEP.get(name, chunking.tokens_to_keep)
    with (
        general_path(),
        mock.patch.object(Plan, "chunking", forced),
        mock.patch.object(chunking, "tokens_to_keep", to_keep),
    ):
        yield
