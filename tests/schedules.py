"""Forces a schedule, with chunks so small that tiny shapes span several."""

import contextlib
from unittest import mock

from tokenloss.engine import chunking
from tokenloss.engine.memory import count_costs
from tokenloss.engine.plan import Plan

SCHEDULES = "keep", "keep some", "stream", "recompute"

# Compiled code settles what to keep from this function alone.
TOKENS_TO_KEEP = {
    "keep some": lambda tokens, *_: (tokens + 1) // 2,
    "recompute": lambda *_: 0,
}


def always_skipping():
    """Tokens are skipped however short the matmuls are."""
    usual = Plan.may_wait
    return mock.patch.object(Plan, "may_wait", lambda plan, rows, *x: usual(plan, rows << 60, *x))


@contextlib.contextmanager
def forcing(name):
    usual, schedule = Plan.chunking, name.removesuffix(" some")

    def forced(plan, spec, tokens, rows):
        if not plan.has_head:
            return usual(plan, spec, tokens, rows)
        costs = count_costs(spec, plan, tokens)._replace(tokens=rows, keeps_first=0, brief_rows=0)
        names = costs.schedules
        if len(names) > 1 and (schedule != "stream" or schedule in names):
            costs = costs._replace(schedules=(schedule, "recompute"))
        if plan.mode == "operator" and schedule == "keep" and "keep" not in names:
            costs = costs._replace(schedules=names)  # which its outputs have no room for
        chosen = chunking.choose_chunking(costs)
        size = max(16, -(-rows // 64) * 16)
        if chosen.schedule != "stream":
            chosen = chosen._replace(
                slab=min(max(256, -(-costs.classes // 768) * 256), chosen.slab)
            )
        return chosen._replace(
            rows=min(size, chosen.rows), backward_rows=min(size, chosen.backward_rows)
        )

    to_keep = TOKENS_TO_KEEP.get(name, chunking.tokens_to_keep)
    with (
        always_skipping(),
        mock.patch.object(Plan, "chunking", forced),
        mock.patch.object(chunking, "tokens_to_keep", to_keep),
    ):
        yield
