"""Measures one case, and sets the result against its target."""

import functools
import gc
import importlib.metadata
import platform
import traceback

import torch

import tokenloss
from benchmarks import peers
from benchmarks.problems import COMPILED, DEFAULT, OURS
from tokenloss._measure import GIB, ROUND_MS, device_name, errors, median_ms, peak_bytes

FLOOR, GRAPHED = "floor", "ours-graphed"
NOT_PEERS = FLOOR, OURS, GRAPHED, COMPILED, DEFAULT, "no-head"
METHOD = (
    f"After warm-up, contenders take turns in a shuffled order; a turn is about {ROUND_MS} ms of "
    "back-to-back calls; on a GPU it follows one untimed call, and lies between CUDA events. "
    "ms is the median over the rounds, and ratio "
    "divides it by the floor's in the same run. gib is the allocator's peak above the inputs, "
    "returned gradients included. Errors are against the plain formula in twice the precision: "
    "mean absolute for the value, relative in norm for gradients."
)


@functools.cache
def machine(device):
    versions = {
        "tokenloss": tokenloss.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    for distribution in ("triton", "transformers", *peers.DISTRIBUTIONS):
        for found in importlib.metadata.distributions(name=distribution):
            versions.setdefault(distribution, found.version)
    return {"card": device_name(device), "versions": versions}


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def attempt(name, call):
    """The dictionary that `call` returns, or one that says why it returned none."""
    try:
        return call()
    except ModuleNotFoundError as error:
        status = f"not installed: {error.name}"
    except torch.OutOfMemoryError:
        status = "out of memory"
    except Exception as error:  # whatever one contender raises, the others still run
        if name in (OURS, FLOOR):
            traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        status = f"raises {type(error).__name__}: {first_line[:160]}"
    release_memory()
    return {"status": status}


def graphed(call):
    """`call` replayed from a CUDA graph, which leaves out the host's time."""

    @functools.cache
    def capture():
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()
        with torch.cuda.graph(graph, stream=stream):
            return graph, call()

    def replay():
        graph, results = capture()
        graph.replay()
        return results

    return replay


def measure(contenders, floor, exact, device, rounds):
    """Time, peak memory and, given the `exact` results, errors: one entry for each contender."""

    def first_calls(call):
        found = errors(call(), exact)
        gc.collect()  # or the first call's garbage, freed meanwhile, would lower the peak
        return {"gib": round(peak_bytes(call, device) / GIB, 3), "error": found}

    results = {
        name: attempt(name, lambda call=call: first_calls(call))
        for name, call in contenders.items()
    }
    floor()
    gc.collect()
    results[FLOOR] = {"gib": round(peak_bytes(floor, device) / GIB, 3)}
    times = None
    while times is None:
        working = {name: call for name, call in contenders.items() if "status" not in results[name]}
        try:
            times = median_ms({FLOOR: floor, **working}, device, rounds)
        except torch.OutOfMemoryError:  # what only just fitted may not, among the others
            results[max(working, key=lambda name: results[name]["gib"])] = {
                "status": "out of memory"
            }
    for name, milliseconds in times.items():
        timing = {"ms": round(milliseconds, 3), "ratio": round(milliseconds / times[FLOOR], 3)}
        results[name] = timing | results.get(name, {})
    return {FLOOR: results.pop(FLOOR), **results}


def verdict(case, results):
    """Which of its targets tokenloss missed, and which this run could not judge."""
    ours = results[OURS]
    limit = results.get(case.ratio, {}).get("ratio") if isinstance(case.ratio, str) else case.ratio
    gib = results[case.gib]["gib"] if isinstance(case.gib, str) else case.gib
    checks = {"time": (ours["ratio"], limit), "memory": (ours["gib"], gib)}
    unjudged = ["time"] if case.ratio and limit is None else []
    for name, most in case.error.items():
        most = results.get(most, {}).get("error", {}).get(name) if isinstance(most, str) else most
        checks[f"{name} error"] = ours["error"][name], most
        unjudged += [f"{name} error"] * (most is None)
    return {
        # Written so that a NaN misses.
        "missed": [
            what for what, (got, most) in checks.items() if not (most is None or got <= most)
        ],
        "unjudged": unjudged,
    }


def peers_by_time(results):
    """The names of those that ran, the fastest first."""
    names = [name for name, result in results.items() if name not in NOT_PEERS and "ms" in result]
    return sorted(names, key=lambda name: results[name]["ratio"])


def top_kernels(call, device, count=14):
    """The kernels that take the longest in one call, as (milliseconds, launches, name)."""
    on_gpu = device.type == "cuda"
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activity.CUDA if on_gpu else activity.CPU]) as profile:
        call()
        if on_gpu:
            torch.cuda.synchronize(device)
    kernels = [
        (
            (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000,
            event.count,
            event.key,
        )
        for event in profile.key_averages()
    ]
    kernels = sorted((kernel for kernel in kernels if kernel[0] > 0), reverse=True)
    total = sum(kernel[0] for kernel in kernels), sum(kernel[1] for kernel in kernels), "in all"
    return [*kernels[:count], total]
