"""Forces a schedule, with chunks so small that tiny shapes span several."""

import contextlib
from unittest import mock

from tokenloss.engine import plan

SCHEDULES = "keep", "keep some", "stream", "recompute"

# Compiled code settles what to keep from this function alone.
TOKENS_TO_KEEP = {
    "keep some": lambda tokens, *_: (tokens + 1) // 2,
    "recompute": lambda *_: 0,
}


@contextlib.contextmanager
def forcing(name):
    make_plan, schedule = plan.make_plan.__wrapped__, name.removesuffix(" some")

    def forced(costs):
        names = [name for name, _ in costs.candidates]
        has_head = costs.measure_row > 0
        if (
            has_head
            and names not in (["forward"], ["sample"], ["stream"])
            and (schedule != "stream" or schedule in names)
        ):
            costs = costs._replace(candidates=((schedule, 100),))
        chosen = make_plan(costs)
        if not has_head:
            return chosen
        rows = max(16, -(-costs.tokens // 64) * 16)
        slab = max(256, -(-costs.classes // 768) * 256)
        return chosen._replace(
            rows=min(rows, chosen.rows),
            backward_rows=min(rows, chosen.backward_rows),
            slab=chosen.slab if chosen.schedule == "stream" else min(slab, chosen.slab),
        )

    to_keep = TOKENS_TO_KEEP.get(name, plan.tokens_to_keep)
    with mock.patch.multiple(plan, make_plan=forced, tokens_to_keep=to_keep):
        yield
