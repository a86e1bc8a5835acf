"""The plots of docs/benchmarks.md."""

import matplotlib.pyplot as plt

from benchmarks.cases import BY_NAME
from benchmarks.measure import peers_by_time
from benchmarks.problems import OURS
from benchmarks.results import HEADLINES, KINDS, RESULTS, SAMPLES, runs_of


def every_plot():
    return {"cross-entropy": plot_time_against_memory(), "sampled-training": plot_training()}


def plot_time_against_memory():
    figure, panels = plt.subplots(1, len(HEADLINES), figsize=(12, 4), layout="constrained")
    results = [RESULTS.get(name, {}) for name in HEADLINES]
    everyone = dict.fromkeys([OURS, *(who for case in results for who in peers_by_time(case))])
    handles = {}
    for panel, name, case in zip(panels, HEADLINES, results, strict=True):
        for index, (who, marker) in enumerate(zip(everyone, "*os^vDPX<>", strict=False)):
            if "gib" in case.get(who, {}):
                style = {"marker": marker, "color": f"C{index}", "s": 260 if who == OURS else 55}
                handles[who] = panel.scatter(case[who]["gib"], case[who]["ratio"], **style)
        panel.axhline(1, color="grey", linestyle=":")
        panel.set_xscale("symlog", base=2, linthresh=0.5, linscale=0.5)  # some peers hold little
        ticks = [0, *(2**power for power in range(7))]
        panel.set_xticks(ticks, map(str, ticks))
        panel.set(title=BY_NAME[name].about, xlabel="peak memory, GiB", xlim=(-0.15, 70))
    panels[0].set_ylabel("time, as a multiple of the matmuls alone")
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
