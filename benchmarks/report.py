"""Writes docs/benchmarks.md and its plots from the results in `benchmarks/results`."""

import itertools
import statistics
from pathlib import Path

from benchmarks.measure import FLOOR, GRAPHED
from benchmarks.problems import COMPILED, DEFAULT, OURS
from benchmarks.results import CASES, KINDS, POINTS, REAL_HEADS, SAMPLES, points_of, rivals, runs_of

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
NOT_PEERS = FLOOR, OURS, GRAPHED, COMPILED, DEFAULT, "no-head"
USUAL_CARD = CASES["ce/wide"]["card"]


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def named(*prefixes):
    return {name: case for name, case in CASES.items() if name.startswith(prefixes)}


def figures(results, who):
    """Time and memory. A peer that is faster than tokenloss is in bold."""
    if (result := results.get(who)) is None:
        return ""
    if "status" in result:
        return "fails"
    text = f"{result['ratio']:.{3 if who in (OURS, COMPILED) else 2}f}"
    if who not in NOT_PEERS and result["ratio"] < results[OURS]["ratio"]:
        text = f"**{text}**"
    return text if who == GRAPHED else f"{text}, {result['gib']:.2f}"  # its pool exists already


def speed_table(*prefixes):
    cases = named(*prefixes)
    everyone = dict.fromkeys(who for case in cases.values() for who in case["contenders"])
    others = sorted((x for x in everyone if x not in (FLOOR, OURS)), key=lambda x: "ours" not in x)
    rows = []
    for name, case in cases.items():
        results, (ratio, gib, _) = case["contenders"], case["target"].values()
        target = [f"{ratio:.2f}" if isinstance(ratio, float) else ratio or "", gib and f"{gib}"]
        ours = figures(results, OURS)
        ours += " **missed**" * bool({"time", "memory"} & set(results[OURS]["missed"]))
        row = [name, f"{results[FLOOR]['ms']:.1f}", ", ".join(x or "-" for x in target), ours]
        rows.append(row + [figures(results, who) for who in others])
    header = ["case", "floor, ms", "target", OURS, *others]
    cards = [case["card"] for case in cases.values()]
    if any(card.startswith("NVIDIA") and card != USUAL_CARD for card in cards):
        header.append("card")
        for row, card in zip(rows, cards, strict=True):
            row.append(card.split()[1])  # "H100" from "NVIDIA H100 80GB HBM3"
    return markdown(header, rows)


def error_table(names, quantities):
    cases = [CASES[name]["contenders"] for name in names]
    rows = []
    for who in rivals(cases):
        errors = [case.get(who, {}).get("error", {}) for case in cases]
        rows.append(
            [who, *(", ".join(f"{x[y]:.1e}" for y in quantities if y in x) for x in errors)]
        )
    return markdown(["", *names], rows)


def sweep_table():
    def span(axis, loss):
        ratios = [x["ratio"] for x in points_of(axis, loss) if x["tokens"] >= 1024]
        return f"{min(ratios):.2f} to {max(ratios):.2f}" if ratios else ""

    losses = "cross_entropy", "logprobs", "dense"
    rows = [[axis, *(span(axis, x) for x in losses)] for axis in ("tokens", "classes", "budget")]
    return markdown(["along", "`cross_entropy`", "`logprobs`", "existing logits"], rows)


def largest_share(limit):
    return f"{max(x['held'] / x[limit] for x in POINTS if x.get(limit)):.0%}"


def final_losses(kind, samples, precision="exact"):
    """The mean and the range over the seeds, for all tokens and for the rare ones."""
    ends = [curve[-1][1:] for curve in runs_of(kind, samples, precision)]
    columns = zip(*ends, strict=True)
    return [f"{statistics.mean(x):.4f} ({min(x):.4f} to {max(x):.4f})" for x in columns]


def training_table():
    runs = itertools.product(KINDS, SAMPLES)
    rows = [[KINDS[kind], SAMPLES[samples], *final_losses(kind, samples)] for kind, samples in runs]
    return markdown(["run", "gradient", "all tokens", "rare tokens"], rows)


def int8_training_table():
    rows = [
        [precision, SAMPLES[samples], *final_losses("scratch", samples, precision)]
        for samples, precision in itertools.product((None, 512), ("exact", "int8"))
    ]
    return markdown(["precision", "gradient", "all tokens", "rare tokens"], rows)


def real_heads_table():
    models = REAL_HEADS["errors"]
    ways = next(iter(models.values()))
    rows = [[way, *(f"{errors[way]:.1e}" for errors in models.values())] for way in ways]
    return markdown(["", *models], rows)


def page():
    versions = {
        x: y for case in named("ce/", "distill/").values() for x, y in case["versions"].items()
    }
    return (
        (HERE / "page.md")
        .read_text("utf-8")
        .format(
            card=USUAL_CARD,
            versions=", ".join(f"{name} {version}" for name, version in versions.items()),
            cross_entropy=speed_table("ce/"),
            gradient_errors=error_table(
                ["ce/wide", "ce/narrow", "ce/big-vocabulary", "ce/long"], ("dH", "dW")
            ),
            everyday=speed_table("everyday/"),
            accumulation=speed_table("accumulate/"),
            tilings=speed_table("tiling/"),
            sweep=sweep_table(),
            points=len(POINTS),
            of_plan=largest_share("planned"),
            of_budget=largest_share("budget"),
            logprobs=speed_table("logprobs/", "policy/"),
            logprob_errors=error_table(
                ["logprobs/no-grad-wide", "logprobs/no-grad-narrow"], ["value"]
            ),
            support=speed_table("support/"),
            sampling=speed_table("sample/"),
            divergences=speed_table("distill/"),
            dense=speed_table("dense/"),
            model=speed_table("model/"),
            lazy=speed_table("lazy/"),
            estimates=speed_table("estimate/"),
            estimate_errors=error_table(list(named("estimate/")), ("dH", "dW")),
            training=training_table(),
            int8=speed_table("int8/"),
            int8_logprob_errors=error_table(list(named("int8/logprobs")), ["value"]),
            int8_gradient_errors=error_table(list(named("int8/ce", "int8/sampled")), ("dH", "dW")),
            int8_training=int8_training_table(),
            real_heads=real_heads_table(),
            real_heads_card=REAL_HEADS["card"],
            cpu=speed_table("cpu"),
            cold=CASES["cold"]["contenders"][OURS]["seconds"],
        )
    )


if __name__ == "__main__":
    from benchmarks.plots import every_plot

    (DOCS / "benchmarks.md").write_text(page(), "utf-8")
    for name, plot in every_plot().items():
        plot.savefig(DOCS / "images" / f"{name}.png", dpi=90)
