"""Writes docs/benchmarks.md, its plots and the README's figures from `benchmarks/results`."""

import re
from pathlib import Path

from benchmarks import tables
from benchmarks.cases import CASES
from benchmarks.problems import OURS
from benchmarks.results import HEADLINES, ON_CPU, ON_GPU, RESULTS

HERE = Path(__file__).parent
PAGE, README = HERE.parent / "docs" / "benchmarks.md", HERE.parent / "README.md"


def _distinct(values):
    return " and ".join(dict.fromkeys(values))


def _versions(cases, names=None):
    listed = [case["versions"] for case in cases.values()]
    names = names or dict.fromkeys(name for versions in listed for name in versions)
    return ", ".join(f"{name} {_distinct(x[name] for x in listed if name in x)}" for name in names)


def _card():
    return _distinct(case["card"] for case in ON_GPU.values())


def page():
    gradients, cold = ("dH", "dW"), RESULTS.get("cold", {}).get(OURS)
    figures = {
        "card": _card(),
        "versions": _versions(ON_GPU),
        "behind": tables.behind(),
        "models": tables.whole_steps("model/", "lazy/"),
        "trainers": tables.whole_steps("trainer/"),
        "cross_entropy": tables.speed("ce/", "tiling/"),
        "other_libraries": tables.others_of("ce/wide"),
        "gradient_errors": tables.errors((*HEADLINES, "ce/long", "ce/budget"), gradients),
        "cold": f"With an empty Triton cache, the first call took {cold['seconds']} s."
        if cold
        else "",
        "skipping": tables.speed("skip/"),
        "everyday": tables.speed("everyday/"),
        "accumulation": tables.speed("accumulate/"),
        "plain": tables.speed("plain/"),
        "logprobs": tables.speed("logprobs/", "policy/", "support/", "sample/"),
        "logprob_errors": tables.errors(["logprobs/no-grad"], ["value"]),
        "divergences": tables.speed("distill/"),
        "dense": tables.speed("dense/"),
        "estimates": tables.speed("estimate/"),
        "estimate_errors": tables.errors(["estimate/"], gradients),
        "training": tables.training(),
        "int8": tables.speed("int8/"),
        "int8_logprob_errors": tables.errors(["int8/logprobs"], ["value"]),
        "int8_gradient_errors": tables.errors(["int8/ce", "int8/sampled"], gradients),
        "int8_training": tables.int8_training(),
        "real_heads": tables.real_heads(),
        "cpu": tables.speed("cpu"),
        "cpu_versions": _versions(ON_CPU, ["tokenloss", "torch"]),
    }
    return (HERE / "page.md").read_text("utf-8").format(**figures)


def readme():
    """The README, with the figures between its two marks renewed."""
    figures = f"{tables.gains()}\n\nMeasured on an {_card()} with {_versions(ON_GPU, [OURS])}."
    between = r"(?<=writes these figures\. -->\n).*(?=<!-- End of the figures)"
    text, count = re.subn(between, f"\n{figures}\n\n", README.read_text("utf-8"), flags=re.S)
    if count != 1:
        raise ValueError("README.md has lost the comments around its figures.")
    return text


if __name__ == "__main__":
    from benchmarks.plots import every_plot

    PAGE.write_text(page(), "utf-8")
    README.write_text(readme(), "utf-8")
    for name, plot in every_plot().items():
        plot.savefig(PAGE.parent / "images" / f"{name}.png", dpi=90)
    if missing := [case.name for case in CASES if case.is_default and case.name not in RESULTS]:
        print("Left out, for want of results:", *missing)
