"""Writes docs/benchmarks.md and its plots from the results in `benchmarks/results`."""

import itertools
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
CASES = json.loads((HERE / "results" / "speed.json").read_text())["cases"]
RUNS = [json.loads(line) for line in (HERE / "results" / "training.jsonl").read_text().splitlines()]
OURS, GRAPHED, COMPILED = "tokenloss", "ours-graphed", "ours-compiled"
PLOTS = {
    "cross-entropy": ["ce/wide", "ce/narrow", "ce/big-vocabulary"],
    "logprobs": ["logprobs/grad-wide", "policy/wide", "policy/narrow"],
    "divergences": ["distill/kl-wide", "distill/kl-narrow", "distill/jsd-wide"],
}
SAMPLES = {None: "exact", 512: "K=512", 128: "K=128"}
KINDS = {"scratch": "from scratch", "fine-tune": "fine-tuning SmolLM2-135M"}


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def named(*prefixes):
    return {name: case for name, case in CASES.items() if name.startswith(prefixes)}


def figures(result, who):
    if result is None:
        return ""
    if "status" in result:
        return "fails"
    has_memory = "gib" in result and who != GRAPHED  # a graph's pool is allocated beforehand
    digits = 3 if who in (OURS, COMPILED) else 2
    return f"{result['ratio']:.{digits}f}" + (f", {result['gib']:.2f}" if has_memory else "")


def speed_table(*prefixes, only=None):
    cases = {
        name: case for name, case in named(*prefixes).items() if only in (None, has_peers(case))
    }
    everyone = dict.fromkeys(who for case in cases.values() for who in case["contenders"])
    others = sorted(
        (x for x in everyone if x not in ("floor", OURS)), key=lambda x: "ours" not in x
    )
    rows = []
    for name, case in cases.items():
        results, (ratio, gib, _) = case["contenders"], case["target"].values()
        target = [f"{ratio:.2f}" if isinstance(ratio, float) else ratio or "", gib and f"{gib}"]
        ours = figures(results[OURS], OURS)
        ours += " **missed**" * bool({"time", "memory"} & set(results[OURS]["missed"]))
        row = [name, f"{results['floor']['ms']:.1f}", ", ".join(x or "-" for x in target), ours]
        rows.append(row + [figures(results.get(who), who) for who in others])
    return markdown(["case", "floor, ms", "target", OURS, *others], rows)


def has_peers(case):
    return len(case["contenders"]) > 2


def error_table(names, quantities):
    cases = [CASES[name]["contenders"] for name in names]
    rows = []
    for who in dict.fromkeys(x for case in cases for x in case if x not in ("floor", COMPILED)):
        errors = [case.get(who, {}).get("error", {}) for case in cases]
        rows.append(
            [who, *(", ".join(f"{x[y]:.1e}" for y in quantities if y in x) for x in errors)]
        )
    return markdown(["", *names], rows)


def runs_of(kind, samples):
    return [run["curve"] for run in RUNS if (run["kind"], run["samples"]) == (kind, samples)]


def training_table():
    rows = []
    for kind, samples in itertools.product(KINDS, SAMPLES):
        _, *columns = zip(*(curve[-1] for curve in runs_of(kind, samples)), strict=True)
        cells = (f"{statistics.mean(x):.4f} ({min(x):.4f} to {max(x):.4f})" for x in columns)
        rows.append([KINDS[kind], SAMPLES[samples], *cells])
    return markdown(["run", "gradient", "all tokens", "rare tokens"], rows)


def page():
    versions = {
        x: y for case in named("ce/", "distill/").values() for x, y in case["versions"].items()
    }
    return (
        (HERE / "page.md")
        .read_text("utf-8")
        .format(
            card=CASES["ce/wide"]["card"],
            versions=", ".join(f"{name} {version}" for name, version in versions.items()),
            cross_entropy=speed_table("ce/", only=True),
            options=speed_table("ce/", only=False),
            gradient_errors=error_table(PLOTS["cross-entropy"], ("dH", "dW")),
            logprobs=speed_table("logprobs/", "policy/"),
            logprob_errors=error_table(
                ["logprobs/no-grad-wide", "logprobs/no-grad-narrow"], ["value"]
            ),
            sampling=speed_table("sample/"),
            divergences=speed_table("distill/"),
            dense=speed_table("dense/"),
            model=speed_table("model/"),
            estimates=speed_table("estimate/"),
            estimate_errors=error_table(list(named("estimate/")), ("dH", "dW")),
            training=training_table(),
            cpu=speed_table("cpu"),
            cold=CASES["cold"]["contenders"][OURS]["seconds"],
        )
    )


def plot_time_against_memory(names):
    figure, panels = plt.subplots(1, len(names), figsize=(12, 4), layout="constrained")
    results = [CASES[name]["contenders"] for name in names]
    everyone = dict.fromkeys(x for case in results for x in case if x not in ("floor", COMPILED))
    handles = {}
    for panel, name, case in zip(panels, names, results, strict=True):
        for index, (who, marker) in enumerate(zip(everyone, "*os^vDPX<>", strict=False)):
            if "gib" in case.get(who, {}):
                style = {"marker": marker, "color": f"C{index}", "s": 260 if who == OURS else 55}
                handles[who] = panel.scatter(case[who]["gib"], case[who]["ratio"], **style)
            elif "ratio" in case.get(who, {}):
                panel.axhline(case[who]["ratio"], color=f"C{index}", linestyle="--", linewidth=1)
        panel.axhline(1, color="grey", linestyle=":")
        panel.set(title=name, xlabel="peak memory, GiB", xscale="log", xlim=(0.25, 40))
        panel.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5", "1", "2", "4", "8", "16", "32"])
        panel.minorticks_off()
    panels[0].set_ylabel("time over the bare matmuls'")
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    return figure


def plot_training():
    figure, panels = plt.subplots(2, 2, figsize=(10, 6.5), layout="constrained")
    for kind, pair in zip(KINDS, panels, strict=True):
        for column, (panel, tokens) in enumerate(zip(pair, ("all", "rare"), strict=True), 1):
            for index, (samples, label) in enumerate(SAMPLES.items()):
                for seed, curve in enumerate(runs_of(kind, samples)):
                    seen, losses = ([point[axis] for point in curve] for axis in (0, column))
                    panel.plot(
                        seen, losses, f"C{index}.-", label="" if seed else label, linewidth=1
                    )
            panel.set(title=f"{KINDS[kind]}: {tokens} tokens", xlabel="tokens seen")
        pair[0].set_ylabel("held-out loss")
    panels[0, 0].legend()
    return figure


if __name__ == "__main__":
    (DOCS / "benchmarks.md").write_text(page(), "utf-8")
    plots = {name: plot_time_against_memory(cases) for name, cases in PLOTS.items()}
    for name, plot in (plots | {"sampled-training": plot_training()}).items():
        plot.savefig(DOCS / "images" / f"{name}.png", dpi=90)
