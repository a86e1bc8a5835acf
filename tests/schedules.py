"""Forces a schedule, with chunks so small that tiny shapes span several."""

import contextlib
from unittest import mock

from tokenloss.engine import plan


@contextlib.contextmanager
def forcing(schedule):
    make_plan = plan.make_plan

    def forced(costs):
        names = [name for name, _ in costs.candidates]
        has_head = costs.measure_row > 0
        if (
            has_head
            and names[0] not in ("forward", "sample")
            and (schedule != "stream" or schedule in names)
        ):
            costs = costs._replace(candidates=((schedule, 0),))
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

    # Compiled code settles whether to keep from the habits alone.
    names = ("CPU", "GPU") if schedule == "recompute" else ()
    habits = {name: getattr(plan, name)._replace(kept_bytes=0) for name in names}
    with mock.patch.multiple(plan, make_plan=forced, **habits):
        yield
