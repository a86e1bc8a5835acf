"""Sweeps tokens, classes and budgets: time against the floor, and memory against the plan."""

import argparse
import bisect
import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

import tokenloss
from benchmarks.inputs import WIDE, copy_floor, matmul_floor
from benchmarks.measure import machine, release_memory
from tokenloss._measure import median_ms, peak_bytes
from tokenloss.engine import chunking, needs_input_grad
from tokenloss.engine.passes import Pass
from tokenloss.engine.plan import plan_for
from tokenloss.engine.spec import Reduction, WeightedSum
from tokenloss.tokens import Tokens

TOKENS = [256, 511, 1_024, 2_049, 4_096, 8_192, 12_289, 16_384, 32_767, 65_536, 131_072]
CLASSES = [32_000, 32_001, 50_257, 65_536, 100_277, 128_256, 151_665, 200_019, 256_000, 262_144]
BUDGETS = [mib * chunking.MIB for mib in (128, 256, 384, 512, 768, 1_024, 1_536, 2_048, 3_072)]
HEAD_LOSSES = "cross_entropy", "logprobs"
FLOOR_TOKENS = 16_384  # past these the floor is scaled, as its logits would not fit


def plan_of(loss, hidden, weight, budget=None):
    logits = tokenloss.linear(hidden, weight, memory_budget=budget)
    spec = Tokens(logits, hidden.new_zeros(len(hidden), dtype=torch.int64)).spec(("logprob",))
    mean = Reduction(WeightedSum(("logprob",)), (-1.0,), None) if loss == "cross_entropy" else None
    return Pass(spec, plan_for(spec, needs_input_grad(spec), mean, "eager")).chunking


def with_edges(loss, shape, counts):
    """`counts`, and the token counts on both sides of each change in the planner's mind."""
    hidden, weight, _ = replace(shape, tokens=1).head()

    def mind(tokens):
        chosen = plan_of(loss, hidden.expand(tokens, -1).requires_grad_(), weight.requires_grad_())
        chunks = chosen.count_chunks(tokens)
        return chosen.schedule, chosen.kept >= tokens, chunks > 1, chunks > 4

    found = set(counts)
    for low, high in itertools.pairwise(counts):
        while (before := mind(low)) != mind(high):
            low = bisect.bisect(range(high), False, low, key=lambda x, y=before: mind(x) != y)
            found |= {low - 1, low}
    return sorted(found)


def measure_point(loss, shape, rounds, budget=None):
    device = torch.device(shape.device)
    hidden, weight, target = (replace(shape, width=256) if loss == "dense" else shape).head()
    if loss == "dense":
        leaves = [F.linear(hidden, weight).requires_grad_()]
        floor, share, point = copy_floor(leaves[0]), 1, {}
    else:
        leaves = [hidden.requires_grad_(), weight.requires_grad_()]
        floor = matmul_floor(hidden[:FLOOR_TOKENS], weight)
        share, chosen = min(FLOOR_TOKENS / shape.tokens, 1), plan_of(loss, *leaves, budget)
        point = {
            "schedule": chosen.schedule,
            "kept": min(chosen.kept, shape.tokens),
            "planned": chosen.held,
        }

    def call():
        if loss == "dense":
            return torch.autograd.grad(tokenloss.cross_entropy(leaves[0], target), leaves)
        value = getattr(tokenloss, loss)(tokenloss.linear(*leaves, memory_budget=budget), target)
        return torch.autograd.grad(value.mean(), leaves)

    call()
    held = peak_bytes(call, device) - sum(leaf.nbytes for leaf in leaves)
    times = median_ms({"floor": floor, "ours": call}, device, rounds)
    ratio = times["ours"] * share / times["floor"]
    return point | {"held": held, "ms": round(times["ours"], 3), "ratio": round(ratio, 3)}


def points(tiny):
    """The axis, the loss, the shape and the budget of each."""
    base = WIDE.tiny() if tiny else WIDE
    tokens, classes, budgets = ([16], [99], [2**20]) if tiny else (TOKENS, CLASSES, BUDGETS)
    for loss in HEAD_LOSSES:
        for count in with_edges(loss, base, tokens):
            yield "tokens", loss, replace(base, tokens=count), None
    for loss, count in itertools.product((*HEAD_LOSSES, "dense"), classes):
        rows = base.tokens * (4 if loss == "dense" else 1)  # or the host would be timed
        yield "classes", loss, replace(base, tokens=rows, classes=count), None
    for loss, budget in itertools.product(HEAD_LOSSES, budgets):
        yield "budget", loss, base, budget


def main(argv=None):
    """Returns 1 if a call held more than its plan."""
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--out", type=Path, metavar="FILE", help="JSON file for the results")
    parser.add_argument("--rounds", type=int, default=3, help="timed turns (default: 3)")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes on the CPU, as a test")
    arguments = parser.parse_args(argv)
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("the sweep needs a GPU; --tiny runs without one")

    results = []
    for axis, loss, shape, budget in points(arguments.tiny):
        point = {"axis": axis, "loss": loss, "tokens": shape.tokens, "classes": shape.classes}
        results.append(
            point | {"budget": budget} | measure_point(loss, shape, arguments.rounds, budget)
        )
        print(*results[-1].values(), flush=True)
        release_memory()
    if arguments.out:
        document = {**machine(torch.device(shape.device)), "points": results}
        arguments.out.write_text(json.dumps(document, indent=1) + "\n")
    return int(any(x["held"] > x.get("planned", x["held"]) for x in results))


if __name__ == "__main__":
    sys.exit(main())
