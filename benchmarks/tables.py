"""The tables of docs/benchmarks.md and of the README, made from the results."""

import itertools
import re
import statistics

from benchmarks.cases import CASES
from benchmarks.measure import FLOOR, GRAPHED, peers_by_time
from benchmarks.problems import DEFAULT, OURS
from benchmarks.results import KINDS, REAL_HEADS, RESULTS, SAMPLES, runs_of

WHOLE_STEPS = "model/", "lazy/", "trainer/"
NOISE = 1.04
# The README's rows: a setting, its case, and what tokenloss is set against.
SETTINGS = [
    ("Fine-tuning with labels", "model/qwen3-0.6b", FLOOR),
    ("The same with only 1,024 tokens", "model/1x1024", FLOOR),
    ("A policy gradient with an entropy bonus, in plain PyTorch", "lazy/policy", FLOOR),
    ("Evaluation with accuracy", "lazy/evaluation", FLOOR),
    ("TRL's GKD trainer", "trainer/gkd", FLOOR),
    ("TRL's SFT trainer", "trainer/sft", FLOOR),
    ("The same with gradient checkpointing", "trainer/sft-checkpointing", FLOOR),
    ("TRL's DPO trainer", "trainer/dpo", FLOOR),
    ("TRL's GRPO trainer", "trainer/grpo", FLOOR),
    ("GPT-2 under `torch.compile`, as in nanoGPT", "trainer/nanogpt", FLOOR),
    ("Llama 3 8B's last layer alone", "ce/wide", "eager"),
    ("The same against `torch.compile`", "ce/wide", "compile"),
    ("A toy layer alone, with 128 tokens", "everyday/tiny", "eager"),
]


def markdown(header, rows):
    """Columns that are empty are left out."""
    if not rows:
        return "These cases have not been measured yet."
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    first, *others = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(x)} |" for x in [first, ["---"] * len(first), *others])


def _measured(*prefixes):
    cases = [case for case in CASES if case.name.startswith(prefixes) and case.name in RESULTS]
    return [(case, RESULTS[case.name]) for case in cases]


def _figures(results, who):
    if (result := results.get(who)) is None:
        return ""
    if "status" in result:
        return "out of memory" if "memory" in result["status"].lower() else "fails"
    text = f"{result['ratio']:.2f}"
    return text if who == GRAPHED else f"{text}, {result['gib']:.2f}"  # its pool exists already


def _fastest_others(results, count):
    names = [x for x in peers_by_time(results) if x != "eager"][:count]
    return [f"`{x}` {_figures(results, x)}" for x in names] + [""] * (count - len(names))


def speed(*prefixes):
    variants, rows = (DEFAULT, GRAPHED), []
    for case, results in _measured(*prefixes):
        row = [case.name, case.about, f"{results[FLOOR]['ms']:.1f}", _figures(results, OURS)]
        row += [_figures(results, who) if who in case.peers else "" for who in variants]
        rows.append([*row, _figures(results, "eager"), *_fastest_others(results, 2)])
    header = ["case", "what", "floor, ms", OURS, *variants, "eager", "fastest other", "next"]
    return markdown(header, rows)


def whole_steps(*prefixes):
    rows = []
    for case, results in _measured(*prefixes):
        stock = f"{results[FLOOR]['ms']:.1f}, {results[FLOOR]['gib']:.2f}"
        others = [_figures(results, who) for who in (OURS, "no-head", "liger")]
        rows.append([case.name, case.about, stock, *others])
    return markdown(["case", "what", "without: ms, GiB", OURS, "no-head", "liger"], rows)


def others_of(name):
    """The peers of a case that `speed` has no column for."""
    results = RESULTS.get(name, {})
    names = [x for x in peers_by_time(results) if x != "eager"][2:]
    return markdown(["library", name], [[f"`{x}`", _figures(results, x)] for x in names])


def behind():
    """The cases in which another way to do the same work is faster, by more than the noise."""
    cases = {}
    for case, results in _measured(""):
        rivals = {f"`{x}`": results[x]["ratio"] for x in peers_by_time(results)}
        if case.name.startswith(WHOLE_STEPS):
            rivals["the same step without tokenloss"] = 1
        elif re.match(r"everyday/\d", case.name):  # The other floors there do other work.
            rivals["`compile`"] = 1
        best = min(rivals, key=rivals.get, default=None)
        if best and results[OURS]["ratio"] > NOISE * rivals[best]:
            cases.setdefault(best, []).append(case.name)
    rows = [[who, ", ".join(names)] for who, names in cases.items()]
    return markdown(["faster", "cases"], rows) if rows else "There is no such case."


def errors(prefixes, quantities):
    cases = _measured(*prefixes)
    everyone = dict.fromkeys(x for _, results in cases for x in (OURS, *peers_by_time(results)))

    def cell(results, who):
        found = results.get(who, {}).get("error", {})
        return ", ".join(f"{found[x]:.1e}" for x in quantities if x in found)

    rows = [[who, *(cell(results, who) for _, results in cases)] for who in everyone]
    return markdown(["", *(case.name for case, _ in cases)], [x for x in rows if any(x[1:])])


def _change(ratio):
    if ratio >= 1.5:
        return f"{ratio:.1f} times as long"
    percent = round(100 * (ratio - 1))
    return f"{abs(percent)}% {'more' if percent > 0 else 'less'}" if percent else "the same"


def gains():
    def size(result):
        gib = result["gib"]
        return f"{gib:.1f} GiB" if gib >= 0.1 else f"{1024 * gib:.0f} MiB"

    rows = []
    for setting, name, who in SETTINGS:
        if "ms" in (theirs := RESULTS.get(name, {}).get(who, {})):
            ours = RESULTS[name][OURS]
            rows.append([setting, size(theirs), size(ours), _change(ours["ms"] / theirs["ms"])])
    return markdown(["setting", "memory without", "with tokenloss", "time"], rows)


def _final_losses(kind, samples, precision="exact"):
    """The mean and the range over the seeds, for all tokens and for the rare ones."""
    ends = [curve[-1][1:] for curve in runs_of(kind, samples, precision)]
    columns = zip(*ends, strict=True)
    return [f"{statistics.mean(x):.4f} ({min(x):.4f} to {max(x):.4f})" for x in columns]


def training():
    runs = itertools.product(KINDS, SAMPLES)
    rows = [[KINDS[kind], SAMPLES[count], *_final_losses(kind, count)] for kind, count in runs]
    return markdown(["run", "gradient", "all tokens", "rare tokens"], rows)


def int8_training():
    rows = [[SAMPLES[count], *_final_losses("scratch", count, "int8")] for count in (None, 512)]
    return markdown(["gradient", "all tokens", "rare tokens"], rows)


def real_heads():
    models = REAL_HEADS["errors"]
    ways = next(iter(models.values()))
    rows = [[way, *(f"{errors[way]:.1e}" for errors in models.values())] for way in ways]
    return markdown(["", *models], rows)
