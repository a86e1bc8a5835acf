"""Runs cases in other processes, so that they compile in parallel and a crash loses only one."""

import collections
import getpass
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import run

WARM_SECONDS = 150
CASE_SECONDS = 150


def _serve(connection):
    sys.stdout.reconfigure(line_buffering=True)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        connection.send(function(*arguments))


class Worker:
    """A process that starts at its first call, and again after it was lost."""

    def __init__(self):
        self.process = self.connection = None

    def call(self, function, *arguments, seconds=CASE_SECONDS):
        """What `function` returns, or None if the process dies or takes too long."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs,))
            self.process.start()
            theirs.close()
        try:
            self.connection.send((function, arguments))
            if self.connection.poll(seconds):
                return self.connection.recv()
            print(f"  {arguments[0]} was stopped after {seconds:.0f} s", flush=True)
        except (EOFError, OSError):
            print(f"  {arguments[0]} ended its process", flush=True)
        self.stop()
        return None

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def share_caches():
    """Call this before any worker starts."""
    temporary = Path(tempfile.gettempdir())
    folders = {
        "TORCHINDUCTOR_CACHE_DIR": temporary / f"torchinductor_{getpass.getuser()}",
        "TRITON_CACHE_DIR": Path.home() / ".triton" / "cache",  # or Inductor moves it midway
    }
    for name, folder in folders.items():
        os.environ.setdefault(name, str(folder))
    os.environ["QUACK_HOME"] = str(temporary / f"tokenloss_quack_{getpass.getuser()}")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The workers take the cores already.


def warm(cases, options, measurer):
    """Fills the compile caches. `measurer` compiles what no cache on disk would keep."""
    began = time.time()
    shared, own = (collections.deque((*job, 1) for job in x) for x in run.to_warm(cases, options))

    def work(worker, jobs):
        while (left := began + WARM_SECONDS - time.time()) > 0:
            try:
                name, contenders, attempt = jobs.popleft()
            except IndexError:
                break
            fitted = worker.call(run.warm, name, contenders, options, seconds=left)
            if fitted is False and attempt < 3:  # The other workers had taken the card's memory.
                jobs.append((name, contenders, attempt + 1))
        if worker is not measurer:
            worker.stop()

    teams = [(measurer, own), *((Worker(), shared) for _ in range(options.jobs))]
    with ThreadPoolExecutor(len(teams)) as threads:
        list(threads.map(lambda team: work(*team), teams))
    _forget_tuning(since=began)
    print(f"Compiling took {time.time() - began:.0f} s", flush=True)


def _forget_tuning(since):
    """An autotuner's choice on a crowded card may be a slow one. The compiled kernels stay."""
    shutil.rmtree(os.environ["QUACK_HOME"], ignore_errors=True)
    for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        if choice.stat().st_mtime >= since:
            choice.unlink(missing_ok=True)
