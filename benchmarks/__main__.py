"""Times the floor, the peers and tokenloss, interleaved in one process."""

import argparse
import json
import os
import re
import sys
from datetime import datetime, timezone
from pathlib import Path

import torch

from benchmarks import cold, measure, run, workers
from benchmarks.cases import BY_NAME, CASES
from benchmarks.problems import OURS


def pattern(text):
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def parse_arguments(argv):
    names = [*BY_NAME, cold.NAME]
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog="cases: " + " ".join(names)
    )
    add = parser.add_argument
    add("--all", action="store_true", help="every case and every peer, not just the default set")
    add("--only", type=pattern, metavar="REGEX", help="cases to run, out of all of them")
    add("--peers", type=pattern, metavar="REGEX", help="or 'none' (default: each case's fastest)")
    add("--rounds", type=int, help="timed turns (default: 3, or 15 where Python's time counts)")
    add("--out", type=Path, metavar="FILE", help="JSON file to merge the results into")
    add("--resume", action="store_true", help="leave out the cases that --out has already")
    add("--check", action="store_true", help="measure errors in cases with no error target too")
    add("--profile", action="store_true", help="list the top kernels of tokenloss and the floor")
    add("--jobs", type=int, help="processes that compile first; with 0, this one does everything")
    add("--warm", action="store_true", help="only fill the compile caches")
    add("--tiny", action="store_true", help="tiny shapes on the CPU, to test this program")
    options = parser.parse_args(argv)
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    if options.resume and not options.out:
        parser.error("--resume needs --out")
    on_card = torch.cuda.is_available() and not options.tiny
    if options.jobs is None:
        options.jobs = max(1, min(12, os.cpu_count() - 2)) if on_card or options.warm else 0
    if options.all and options.peers is None:
        options.peers = pattern("")

    on_cpu = [case.name for case in CASES if case.shape.device == "cpu"]
    if not (options.tiny or on_card):
        names = on_cpu
    elif on_card and not options.only:
        names = [name for name in names if name not in on_cpu]
    if options.only:
        options.names = [name for name in names if options.only.search(name)]
    else:
        options.names = [x for x in names if options.all or x == cold.NAME or BY_NAME[x].is_default]
    if not options.names:
        parser.error(f"--only matches none of the cases that can run here: {' '.join(names)}")
    return options


def load(path):
    return json.loads(path.read_text())["cases"] if path.exists() else {}


def save(path, name, record):
    """A case's figures all come from one run, so a new record replaces the old one."""
    record["date"] = datetime.now(timezone.utc).isoformat(timespec="seconds")
    document = {"method": measure.METHOD, "cases": load(path) | {name: record}}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")  # a run that is stopped leaves a whole file
    draft.write_text(json.dumps(document, indent=1) + "\n")
    draft.replace(path)


def has_run(record):
    return record is not None and "status" not in record["contenders"][OURS]


def main(argv=None):
    """Returns 1 if tokenloss could not run a case. A missed target is only reported."""
    options = parse_arguments(argv)
    earlier = load(options.out) if options.resume else {}
    records = {name: earlier.get(name) for name in options.names}
    names = [name for name, record in records.items() if not has_run(record)]
    measurer = workers.Worker()
    try:
        if options.jobs:
            workers.share_caches()
            workers.warm([BY_NAME[x] for x in names if x != cold.NAME], options, measurer)
        if options.warm:
            return 0
        for name in names:
            if options.jobs:
                records[name] = measurer.call(run.case_or_none, name, options)
            else:
                records[name] = run.case_or_none(name, options)
            if records[name] and options.out:
                save(options.out, name, records[name])
    finally:
        measurer.stop()
    print("", *(run.summary(name, record) for name, record in records.items()), sep="\n")
    return int(not all(map(has_run, records.values())))


if __name__ == "__main__":
    sys.exit(main())
