"""Compiles or measures one case, and prints what happened."""

import gc
import time
import traceback
from dataclasses import asdict, replace

import torch

from benchmarks import cold, measure
from benchmarks.cases import BY_NAME
from benchmarks.measure import FLOOR, GRAPHED
from benchmarks.problems import OURS

_UNCACHED = ("liger-sm90", "liger-scaled")  # They keep their kernels only in memory.
_EVERY_PEER = None


def _is_wanted(case, name, options):
    if name == OURS:
        return True
    if options.peers is None:
        return name in case.peers
    return bool(options.peers.search(name)) and name not in case.without


def to_warm(cases, options):
    """Pairs of a case's name and some contenders: those for any process, and the measurer's."""
    shared, own = [], []
    # A compiled model takes longest, so it starts first.
    for case in sorted(cases, key=lambda case: -case.has_compiled_floor * case.shape.tokens):
        shared.append((case.name, [OURS]))
        if case.has_compiled_floor:
            shared.append((case.name, [FLOOR]))
        peers = [x for x in case.peers if x != "eager" and _is_wanted(case, x, options)]
        if case.shape.layers:  # whose peers are quick to compile, and large
            continue
        if options.all:
            shared.append((case.name, _EVERY_PEER))
        elif cached := [x for x in peers if x not in (*_UNCACHED, GRAPHED)]:
            shared.append((case.name, cached))
        if uncached := [x for x in peers if x in _UNCACHED]:
            own.append((case.name, uncached))
    # Importing transformers and TRL takes seconds too.
    return shared, own + [(case.name, [OURS]) for case in cases if case.shape.layers][:1]


def warm(name, contenders, options):
    """Calls these contenders, and says whether they fitted in memory."""
    torch.set_num_threads(1)
    case, began = BY_NAME[name], time.perf_counter()
    shape = case.shape.tiny() if options.tiny else case.shape
    shape = replace(shape, layers=min(shape.layers, 1))  # Only the head compiles anything.

    def call_each():
        problem = case.problem(shape)
        calls = problem.contenders
        names = contenders
        if names is _EVERY_PEER:
            names = [x for x in calls if x != "eager" and _is_wanted(case, x, options)]
        if shape.classes % 8:  # Inductor would time whether to pad its matmuls, and keep that.
            names = [x for x in names if x != "compile"]
        statuses = []
        for who in names:
            call = problem.make_floor() if who == FLOOR else calls[who]
            # A head may change its schedule after its first step.
            statuses.append(measure.attempt(who, lambda call=call: call() and call()).get("status"))
        return {"status": "; ".join(filter(None, statuses))}

    status = measure.attempt(name, call_each)["status"]
    _clean_up()
    seconds = time.perf_counter() - began
    print(f"compiled {name} {' '.join(contenders or [])} in {seconds:.0f} s {status}", flush=True)
    return "out of memory" not in status


def case_or_none(name, options):
    """The record of a case, or None if it raised."""
    print(name, flush=True)
    torch.set_num_threads(1)
    began, record = time.perf_counter(), None
    try:
        record = _cold(options) if name == cold.NAME else _case(BY_NAME[name], options)
    except Exception:  # The other cases still run.
        traceback.print_exc()
    _clean_up()
    print(f"  took {time.perf_counter() - began:.1f} s", flush=True)
    return record


def _clean_up():
    """Raises after a fault on the card, which only a new process gets over."""
    torch.compiler.reset()  # cases share formulas, and would add up to Dynamo's recompile limit
    gc.unfreeze()
    measure.release_memory()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        gc.freeze()  # Each collection would otherwise walk every imported module.


def _case(case, options):
    shape = case.shape.tiny() if options.tiny else case.shape
    device = torch.device(shape.device)
    problem = case.problem(shape)
    if case.is_brief and device.type == "cuda":
        problem.contenders[GRAPHED] = measure.graphed(problem.contenders[OURS])
    contenders = {x: call for x, call in problem.contenders.items() if _is_wanted(case, x, options)}
    rounds = options.rounds or case.rounds
    exact = problem.make_reference() if case.error or case.is_estimate or options.check else {}
    floor = problem.make_floor()
    results = measure.measure(contenders, floor, exact, device, rounds)
    if "status" not in results[OURS]:
        results[OURS] |= measure.verdict(case, results)
    for name, result in results.items():
        print(f"  {name:14}{_describe(result)}{_describe_target(case, result)}")
    if options.profile and "status" not in results[OURS]:
        for name, call in ((OURS, contenders[OURS]), (FLOOR, floor)):
            print(f"  kernels of {name}")
            for milliseconds, launches, kernel in measure.top_kernels(call, device):
                print(f"  {milliseconds:9.3f} ms {launches:4}x {kernel[:80]}")
    return {
        **measure.machine(device),
        "shape": asdict(shape) | {"dtype": str(shape.dtype).removeprefix("torch.")},
        "rounds": rounds,
        "contenders": results,
    }


def _cold(options):
    result = cold.measure(options.tiny)
    print(f"  {result}  | target {cold.TARGET_SECONDS} s, and nothing for a new token count")
    device = torch.device("cpu" if options.tiny else "cuda")
    return {**measure.machine(device), "contenders": {OURS: result}}


def _describe(result):
    if "status" in result:
        return result["status"]
    text = f"{result['ms']:8.2f} ms {result['ratio']:6.3f}x {result['gib']:6.2f} GiB"
    return text + "".join(f" {name} {error:.1e}" for name, error in result.get("error", {}).items())


def _describe_target(case, result):
    if "missed" not in result:
        return ""
    ratio = case.ratio if isinstance(case.ratio, str | None) else f"{case.ratio:.2f}x"
    parts = [ratio, case.gib and f"{case.gib} GiB"]
    parts += [f"{name} {most}" for name, most in case.error.items()]
    outcome = [f"MISSED {what}" for what in result["missed"]]
    outcome += [f"{what} not judged" for what in result["unjudged"]]
    target = ", ".join(filter(None, parts))
    return f"  | target {target}: {', '.join(outcome) or 'met'}" if target else ""


def summary(name, record):
    """One line: tokenloss, its target, and any peer that was faster."""
    ours = record["contenders"][OURS] if record else {"status": "failed"}
    if "ratio" not in ours:
        return f"{name:34}{ours.get('status') or str(ours['seconds']) + ' s'}"
    results = record["contenders"]
    faster = [x for x in measure.peers_by_time(results) if results[x]["ratio"] < ours["ratio"]]
    behind = "".join(f"  | behind {x} {results[x]['ratio']:.2f}x" for x in faster[:1])
    target = _describe_target(BY_NAME[name], ours)
    return f"{name:34}{ours['ratio']:6.3f}x {ours['gib']:5.2f} GiB{target}{behind}"
