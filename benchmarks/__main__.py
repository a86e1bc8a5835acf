"""Times the floor, the peers and tokenloss, interleaved in one process."""

import argparse
import json
import re
import sys
import time
import traceback
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

import torch

from benchmarks import cold, measure
from benchmarks.cases import CASES
from benchmarks.problems import OURS


def pattern(text):
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def parse_arguments(argv):
    names = [case.name for case in CASES] + [cold.NAME]
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog="cases: " + " ".join(names)
    )
    add = parser.add_argument
    add("--only", type=pattern, metavar="REGEX", help="cases to run (default: this device's)")
    add("--peers", type=pattern, default="", metavar="REGEX", help="peers to run, or 'none'")
    add("--rounds", type=int, default=3, help="timed turns for each contender (default: 3)")
    add("--out", type=Path, metavar="FILE", help="JSON file to merge the results into")
    add("--check", action="store_true", help="measure errors in cases with no error target too")
    add("--profile", action="store_true", help="list the top kernels of tokenloss and the floor")
    add("--warm", action="store_true", help="only fill the compile caches")
    add("--tiny", action="store_true", help="tiny shapes on the CPU, to test this program")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")

    on_cpu = [case.name for case in CASES if case.shape.device == "cpu"]
    if not (arguments.tiny or torch.cuda.is_available()):
        names = on_cpu
    elif not (arguments.tiny or arguments.only):
        names = [name for name in names if name not in on_cpu]
    arguments.names = [name for name in names if not arguments.only or arguments.only.search(name)]
    if not arguments.names:
        parser.error(f"--only matches none of the cases that can run here: {' '.join(names)}")
    return arguments


def run_case(case, shape, arguments):
    """Measures and prints one case, and returns its record."""
    device = torch.device(shape.device)
    torch.compiler.reset()  # cases share formulas, and would add up to Dynamo's recompile limit
    problem = case.problem(shape)
    if case.is_brief and device.type == "cuda":
        problem.contenders[measure.GRAPHED] = measure.graphed(problem.contenders[OURS])
    contenders = {
        name: call
        for name, call in problem.contenders.items()
        if name == OURS or (arguments.peers.search(name) and name not in case.without)
    }
    if arguments.warm:
        contenders.pop("eager", None)  # it compiles nothing, and would crowd out other processes
        if case.name.startswith(("everyday/", "trainer/nanogpt")):  # whose floor is compiled too
            contenders[measure.FLOOR] = problem.make_floor()
        for name, call in contenders.items():
            print(f"  {name:14}{measure.attempt(name, call).get('status', 'warm')}")
        return None

    exact = problem.make_reference() if case.error or case.is_estimate or arguments.check else {}
    floor = problem.make_floor()
    results = measure.measure(contenders, floor, exact, device, arguments.rounds)
    if "status" not in results[OURS]:
        results[OURS] |= measure.verdict(case, results)
    for name, result in results.items():
        print(f"  {name:14}{describe(result)}{describe_target(case, result)}")
    if arguments.profile and "status" not in results[OURS]:
        for name, call in ((OURS, contenders[OURS]), (measure.FLOOR, floor)):
            print(f"  kernels of {name}")
            for milliseconds, launches, kernel in measure.top_kernels(call, device):
                print(f"  {milliseconds:9.3f} ms {launches:4}x {kernel[:80]}")
    return {
        **measure.machine(device),
        "shape": asdict(shape) | {"dtype": str(shape.dtype).removeprefix("torch.")},
        "target": {"ratio": case.ratio, "gib": case.gib, "error": case.error},
        "contenders": results,
    }


def run_cold(arguments):
    result = cold.measure(arguments.tiny)
    print(f"  {result}  | target {cold.TARGET_SECONDS} s, and nothing for a new token count")
    return {
        **measure.machine(torch.device("cpu" if arguments.tiny else "cuda")),
        "target": {"seconds": cold.TARGET_SECONDS},
        "contenders": {OURS: result},
    }


def describe(result):
    if "status" in result:
        return result["status"]
    text = f"{result['ms']:8.2f} ms {result['ratio']:6.3f}x"
    if "gib" in result:
        text += f" {result['gib']:6.2f} GiB"
    return text + "".join(f" {name} {error:.1e}" for name, error in result.get("error", {}).items())


def describe_target(case, result):
    if "missed" not in result:
        return ""
    ratio = case.ratio if isinstance(case.ratio, str | None) else f"{case.ratio:.2f}x"
    parts = [ratio, case.gib and f"{case.gib} GiB"]
    parts += [f"{name} {most}" for name, most in case.error.items()]
    outcome = [f"MISSED {what}" for what in result["missed"]]
    outcome += [f"{what} not judged" for what in result["unjudged"]]
    return f"  | target {', '.join(filter(None, parts))}: {', '.join(outcome) or 'met'}"


def save(path, name, record, run):
    """Contenders from earlier runs stay, if they ran the same shape on the same set-up."""
    cases = json.loads(path.read_text())["cases"] if path.exists() else {}
    record["contenders"] = {who: result | run for who, result in record["contenders"].items()}
    earlier = cases.get(name, {})
    if all(earlier.get(key) == record.get(key) for key in ("card", "shape")):
        versions = earlier["versions"]
        if all(versions.get(key, now) == now for key, now in record["versions"].items()):
            record["versions"] = versions | record["versions"]
            record["contenders"] = earlier["contenders"] | record["contenders"]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")  # a run that is stopped leaves a whole file
    document = {"method": measure.METHOD, "cases": cases | {name: record}}
    draft.write_text(json.dumps(document, indent=1) + "\n")
    draft.replace(path)


def main(argv=None):
    """Returns 1 if tokenloss could not run a case. A missed target is only reported."""
    arguments = parse_arguments(argv)
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    run = {"run": started, "rounds": arguments.rounds}
    torch.set_num_threads(1)
    cases = {case.name: case for case in CASES}
    failed = False
    for name in arguments.names:
        print(name, flush=True)
        began, record = time.perf_counter(), None
        try:
            if name == cold.NAME:
                record = None if arguments.warm else run_cold(arguments)
            else:
                shape = cases[name].shape.tiny() if arguments.tiny else cases[name].shape
                record = run_case(cases[name], shape, arguments)
        except Exception:  # The other cases still run.
            traceback.print_exc()
            failed = True
        measure.release_memory()
        print(f"  took {time.perf_counter() - began:.1f} s", flush=True)
        if record:
            failed |= "status" in record["contenders"][OURS]
            if arguments.out:
                save(arguments.out, name, record, run)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
