"""Compare generated programs with NumPy, in values and gradients. `tools/fuzz` runs this.

The programs are those of the seeds SEED, SEED + 1 and so on, so a failure's seed with --count 1 repeats it.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from tests.properties import agreement, claims, script
from tests.properties.features import GOALS, features_of
from tests.properties.program import Program
from tests.properties.shrinking import failure_of, shrink
from tests.properties.strategies import write_program

LIMITS = {
    "reference": {"effort": 80},
    "cpu": {"effort": 45},
    "cuda": {"effort": 36, "work": 50_000},
}
"""They keep a program to a second or so, and to a few on the simulated GPU."""
_HANG_SECONDS = 300


class Case(NamedTuple):
    seed: int
    program: Program
    device: str
    settings: dict


class Failure(NamedTuple):
    message: str
    program: Program


def case_of(seed: int, device: str, having=(), without=()) -> Case:
    """Unless features are asked for, or left out, even seeds take the goals in turn."""
    source = random.Random(seed)
    settings = {
        "threads": source.choice([2, 2, 1, 3]),
        "optimizer": source.choice([*["fast_run"] * 10, "fast_compile", "None"]),
    }
    if not (having or without or seed % 2):
        having = [GOALS[seed // 2 % len(GOALS)]]
    limits = LIMITS[device] | ({"work": 200_000} if "large kernel" in having else {})
    return Case(seed, write_program(source, having=having, without=without, **limits), device, settings)


def check(case: Case, cache_dir: str, shrink_seconds: float = 0) -> Counter | Failure:
    """The counts of `claims.equals_numpy`, or else why it fails. A call that hangs ends the process."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(_HANG_SECONDS + shrink_seconds, exit=True)
    claim = functools.partial(claims.equals_numpy, device=case.device, cache_dir=cache_dir, **case.settings)
    try:
        return claim(case.program)
    except Exception as error:
        deadline, program = time.monotonic() + shrink_seconds, case.program
        if shrink_seconds:
            program, error = _shrunk_on_the_reference(claim, program, error, deadline)
        program, error = shrink(claim, program, error, deadline)
        frames = 0 if isinstance(error, AssertionError) and "is off by" in str(error) else -4
        return Failure("".join(traceback.format_exception(error, limit=frames, chain=False)), program)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _shrunk_on_the_reference(claim, program, error, deadline):
    """It compiles nothing, so a failure that it shares shrinks many times faster there."""
    interpreted = functools.partial(claim, device="reference")
    if type(failure_of(interpreted, program)) is type(error):
        small, _ = shrink(interpreted, program, error, deadline)
        if type(failure := failure_of(claim, small)) is type(error):
            return small, failure
    return program, error


class Worker:
    """A process that is replaced when it dies."""

    def __init__(self):
        self._pool = None

    def call(self, function, *args):
        """None if the process dies in the call."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.close()
            return None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


class Tally:
    """Prints each failure as it comes, and the counts at the end."""

    def __init__(self):
        self._lock = threading.Lock()
        self._programs, self._calls = 0, 0
        self._features, self._failed_features, self._results = Counter(), Counter(), Counter()
        self.failed: list[int] = []

    def add(self, case: Case, outcome: Counter | Failure):
        with self._lock:
            self._programs += 1
            self._features.update(features := features_of(case.program))
            if isinstance(outcome, Failure):
                self.failed.append(case.seed)
                self._failed_features.update(features)
                source = script.runnable(outcome.program, case.device, **case.settings)
                print(f"===== seed {case.seed} fails", outcome.message, source, sep="\n", flush=True)
            else:
                self._calls += len(case.program.calls)
                self._results += outcome
            if self._programs % 100 == 0:
                print(f"{self._programs} programs, {len(self.failed)} failures", file=sys.stderr, flush=True)

    def summary(self) -> str:
        lines = [f"{'feature':<34}{'programs':>9}{'failed':>8}"]
        lines += [
            f"{name:<34}{n:>9}{self._failed_features[name]:>8}" for name, n in sorted(self._features.items())
        ]
        lines += ["", f"programs: {self._programs}"]
        lines += [f"compared: {self._results.total()} results of {self._calls} calls"]
        lines += [f"  {verdict}: {self._results[verdict]}" for verdict in agreement.VERDICTS]
        seeds = f" (seeds {', '.join(map(str, sorted(self.failed)))})" if self.failed else ""
        return "\n".join([*lines, f"failures: {len(self.failed)}{seeds}"])


def run(options, check=check) -> Tally:
    tally, seeds = Tally(), iter(range(options.seed, options.seed + options.count))

    def work(cache_dir):
        with contextlib.closing(Worker()) as worker:
            for seed in seeds:
                case = case_of(seed, options.device, options.having, options.without)
                outcome = worker.call(check, case, cache_dir)
                if outcome is None:
                    outcome = Failure("the process crashed or hung; its stack is on stderr\n", case.program)
                elif isinstance(outcome, Failure) and "CUDA error" in outcome.message:
                    worker.close()  # a kernel's fault fails every later call, so nothing can be shrunk
                elif isinstance(outcome, Failure) and options.shrink:
                    shrunk = worker.call(check, case, cache_dir, options.shrink)
                    outcome = shrunk if isinstance(shrunk, Failure) else outcome
                tally.add(case, outcome)

    with tempfile.TemporaryDirectory() as cache_dir, ThreadPoolExecutor(options.jobs) as threads:
        try:
            list(threads.map(work, [cache_dir] * options.jobs))
        finally:
            deque(seeds, maxlen=0)  # after Ctrl-C, leave the other threads nothing to take
    return tally


def parse(arguments=None):
    parser = argparse.ArgumentParser(prog="tools/fuzz", description=__doc__)
    add = parser.add_argument
    add("--device", choices=LIMITS, default="cpu")
    add("--count", type=int, default=200, help="how many programs (default: 200)")
    add("--seed", type=int, default=random.randrange(10**9), help="the first seed (default: a new one)")
    add("--jobs", type=int, default=os.cpu_count(), help="how many processes (default: one for each core)")
    add("--shrink", type=float, default=10, metavar="SECONDS", help="for each failure (default: 10)")
    features = {"nargs": "+", "default": (), "metavar": "FEATURE"}
    add("--having", **features, help="features that every program has, as the table names them")
    add("--without", **features, help="features that no program has")
    options = parser.parse_args(arguments)
    if min(options.count, options.jobs) < 1:
        parser.error("--count and --jobs must be at least 1")
    try:
        case_of(options.seed, options.device, options.having, options.without)
    except ValueError as error:
        parser.error(str(error))
    return options


def main(arguments=None) -> int:
    options = parse(arguments)
    print(f"{options.count} programs on {options.device}, from seed {options.seed}", flush=True)
    tally = run(options)
    print(tally.summary())
    return bool(tally.failed)


if __name__ == "__main__":
    sys.exit(main())
