"""Time loops on a GPU: an LSTM or a GRU beside cuDNN, and other cells beside jax.lax.scan.

    python benchmarks/gpu.py                      the cells that people train, at their sizes
    python benchmarks/gpu.py lstm:256,1024:16:float16 --schedules auto,rows,cooperative,launches
    python benchmarks/gpu.py --toy                small cases, which only show that everything runs and agrees

A CELL is a name, or name:hidden:batch[:dtype], where each part may be a list. Each case has a process and a
time limit of its own. Several compile at once, but one is timed only while the others leave the GPU alone.
Arguments and results stay on the GPU, and float32 products are true float32. The error is against the peer
in float32 or wider, and the ratio is the peer's time over ours. Nothing is timed on a simulated driver.
"""

from __future__ import annotations

import argparse
import ctypes
import fcntl
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.gpu_cells import NAMES, TABLE, Cell, cells_named
from benchmarks.gpu_contenders import SCHEDULES, Contender, for_cell, for_network
from scanengine.gpu.device import open_device

NETWORKS = {"conv1d": Cell("conv1d", 100, 32), "conv3d": Cell("conv3d", 16, 32, "float16")}
SIDES = {"conv1d": (1000, 40), "conv3d": (16, 4)}
"""Of a network's input: in full, and as a toy."""
TOLERANCES = {"float64": 1e-8, "float32": 2e-3, "float16": 1e-2}
"""Of the norm of each result."""
MOST_ROUNDING = 0.2
IS_SIMULATED = os.environ.get("CUDASIM") == "1"


class Case(NamedTuple):
    cell: Cell
    trains: bool
    steps: int

    def __str__(self) -> str:
        length = "" if self.cell.name in NETWORKS else f" T={self.steps}"
        return f"{self.cell}{length} {'training' if self.trains else 'forward'}"

    def arguments(self) -> list[str]:
        """Those that run it alone."""
        work = "training" if self.trains else "forward"
        return [":".join(map(str, self.cell)), f"--only={work}", f"--steps={self.steps}"]


class Row(NamedTuple):
    contender: str
    error: float
    seconds: float | None


class Outcome(NamedTuple):
    case: Case
    rows: Sequence[Row]
    """The peer's, then ours."""
    failure: str = ""

    @property
    def agrees(self) -> bool:
        return not self.failure and all(map(self.is_close, self.rows[1:]))

    def is_close(self, row: Row) -> bool:
        """Where rounding to float16 moves the peer too, as it does by breaking ties, we may move as far."""
        of_peer = 2 * self.rows[0].error
        return row.error <= TOLERANCES[self.case.cell.dtype] or row.error <= of_peer < MOST_ROUNDING

    def ratio(self, row: Row) -> float | None:
        return self.rows[0].seconds and row.seconds and self.rows[0].seconds / row.seconds

    def __str__(self) -> str:
        lines = [str(self.case), *map(self._line, self.rows), *self.failure.splitlines()]
        return "\n  ".join(lines)

    def _line(self, row: Row) -> str:
        parts = [f"{row.contender:<44} error {row.error:7.1e}"]
        parts.append(f"{row.seconds * 1e3:9.3f} ms" if row.seconds else "not timed")
        if row.seconds and self.case.cell.name not in NETWORKS:
            parts.append(f"{row.seconds / self.case.steps * 1e6:8.2f} us a step")
        if row is not self.rows[0] and (ratio := self.ratio(row)):
            parts.append(f"ratio {ratio:.2f}")
        return "  ".join(parts if row is self.rows[0] or self.is_close(row) else [*parts, "DIFFERS"])


def best_seconds(run: Callable[[], object]) -> float:
    times, until = [], time.perf_counter() + 0.2
    while len(times) < 3 or time.perf_counter() < until:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)


def error_of(contender: Contender, expected: Sequence[np.ndarray]) -> float:
    pairs = zip(contender.results(), expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))


def mark_for_profiler(contender: Contender) -> None:
    """One call, between the marks that ``ncu --profile-from-start off`` looks for."""
    with open_device(0).current():
        ctypes.CDLL("libcuda.so.1").cuProfilerStart()
        contender.run()
        ctypes.CDLL("libcuda.so.1").cuProfilerStop()


def measure(case: Case, options: argparse.Namespace) -> list[Row]:
    """In the case's own process. It shares the lock while it prepares, and holds it alone while it times."""
    (cell, trains, steps), has_peers = case, not options.no_peers
    with options.lock.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        if cell.name in NETWORKS:
            field = for_network(cell, steps, has_peers=has_peers)
        else:
            field = for_cell(cell, steps, options.schedules, trains=trains, has_peers=has_peers)
        contenders, expected = [field.peer, *field.ours], field.reference.results()
        errors = [error_of(each, expected) for each in contenders]
        fcntl.flock(lock, fcntl.LOCK_EX)
        for each in field.ours if options.mark else ():
            mark_for_profiler(each)
        is_timed = not (options.toy or options.mark or IS_SIMULATED)
        return [
            Row(each.name, error, best_seconds(each.run) if is_timed and each.is_on_gpu else None)
            for each, error in zip(contenders, errors, strict=True)
        ]


def run_apart(case: Case, lock: str, seconds: float) -> Outcome:
    command = [sys.executable, __file__, *sys.argv[1:], "--case", json.dumps(case), "--lock", lock]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.NamedTemporaryFile("r") as rows:
        try:
            done = subprocess.run(
                [*command, "--rows", rows.name], env=environment, timeout=seconds, stderr=subprocess.PIPE
            )
        except subprocess.TimeoutExpired:
            return Outcome(case, [], "OUT OF TIME")
        if done.returncode:
            last_words = done.stderr.decode(errors="replace").splitlines()[-12:]
            return Outcome(case, [], "\n".join([f"FAILED with status {done.returncode}", *last_words]))
        return Outcome(case, [Row(*each) for each in json.load(rows)])


def run_all(planned: Sequence[Case], options: argparse.Namespace) -> list[Outcome]:
    end = time.monotonic() + options.seconds
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(options.jobs) as pool:

        def run(case: Case) -> Outcome:
            seconds = min(options.limit, end - time.monotonic())
            outcome = run_apart(case, lock.name, seconds) if seconds > 0 else Outcome(case, [], "NOT STARTED")
            print(f"{outcome}\n", end="", flush=True)
            return outcome

        return list(pool.map(run, planned))


def cases(options: argparse.Namespace) -> list[Case]:
    """Every cell comes up before any comes up again, so a run that is cut short has some of each."""
    cells = [cell for each in options.cells for cell in each]
    if options.toy:
        cells = [x._replace(hidden=min(x.hidden, 16), batch=min(x.batch, 2)) for x in cells]
    works = [options.only == "training"] if options.only else [True, False]
    loops = [x for x in cells if x.name not in NETWORKS]
    found = [Case(x, trains, options.steps or (4 if options.toy else 512)) for trains in works for x in loops]
    found += [Case(x, True, SIDES[x.name][options.toy]) for x in cells if x.name in NETWORKS]
    return list(dict.fromkeys(found))


def parse() -> argparse.Namespace:
    def schedules(text: str) -> list[str]:
        if unknown := set(text.split(",")) - {"auto", *SCHEDULES}:
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not auto, {', '.join(SCHEDULES)}")
        return text.split(",")

    def positive(text: str) -> int:
        if not text.isdecimal() or not int(text):
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known, cores = TABLE | NETWORKS, len(os.sched_getaffinity(0))
    parser.add_argument(
        "cells",
        nargs="*",
        type=lambda text: cells_named(text, known, (*NAMES, *NETWORKS)),
        default=[known.values()],
        metavar="CELL",
    )
    parser.add_argument("--only", choices=["forward", "training"])
    parser.add_argument("--steps", type=positive, help="by default, 512")
    parser.add_argument("--schedules", type=schedules, default=["auto"])
    parser.add_argument("--no-peers", action="store_true", help="compare with scanengine on the CPU instead")
    parser.add_argument("--toy", action="store_true", help="use small sizes, and time nothing")
    parser.add_argument("--mark", action="store_true", help="mark one call for a profiler, and time nothing")
    parser.add_argument("--jobs", type=positive, default=min(max(cores // 4, 1), 4), help="cases at once")
    parser.add_argument("--limit", type=float, default=120, help="seconds for one case")
    parser.add_argument("--seconds", type=float, default=math.inf, help="seconds for all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the outcomes here")
    for name, kind in [("--case", json.loads), ("--lock", Path), ("--rows", Path)]:
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> int:
    options = parse()
    if options.case:
        cell, *rest = options.case
        options.rows.write_text(json.dumps(measure(Case(Cell(*cell), *rest), options)))
        return 0
    try:
        print(f"{open_device(0).name}, {open_device(0).compiler.version}", flush=True)
    except RuntimeError as error:
        sys.exit(f"no GPU can be used: {error}")
    outcomes = run_all(cases(options), options)
    if options.json:
        options.json.write_text(json.dumps(list(map(as_record, outcomes)), indent=1))
    print(f"{sum(each.agrees for each in outcomes)} of {len(outcomes)} cases agreed")
    return int(not all(each.agrees for each in outcomes))


def as_record(outcome: Outcome) -> dict[str, object]:
    return {
        "case": str(outcome.case),
        "arguments": outcome.case.arguments(),
        "agrees": outcome.agrees,
        "ratio": max(filter(None, map(outcome.ratio, outcome.rows[1:])), default=None),
        "rows": [row._asdict() for row in outcome.rows],
    }


if __name__ == "__main__":
    sys.exit(main())
