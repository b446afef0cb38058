"""Measure what the estimates that choose a schedule assume: the costs of a launch and of a barrier.

    python benchmarks/gpu_costs.py

Each cost is the slope between a short run and a long one, so what a call costs once is not in it. Cycles are
at the card's highest clock rate, as the estimates' are. On a simulated driver it all runs, but is not timed.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import scanengine as se
import scanengine.tensor as T
from benchmarks.gpu import IS_SIMULATED, best_seconds
from scanengine.gpu import schedules
from scanengine.gpu.backend import CudaBackend
from scanengine.gpu.device import Device, open_device


class Cost(NamedTuple):
    name: str
    repeat: Callable[[int], int]
    """Takes so many rounds, waits for them, and returns how often that paid the cost."""
    rounds: tuple[int, int]
    assumed: int | None = None
    """In cycles."""

    def seconds(self) -> float:
        short, long = self.rounds
        count = self.repeat(long) - self.repeat(short)
        return (best_seconds(lambda: self.repeat(long)) - best_seconds(lambda: self.repeat(short))) / count


def of_the_executor() -> Iterator[Cost]:
    """A loop of launches is replayed as a graph only from 64 steps on."""
    h, steps = T.tensor(shape=(32,)), T.scalar(dtype="int64")
    loop = se.function([h, steps], se.recur(lambda h, _: (-h, None), h, length=steps)[0], device="cuda")
    single, start = se.function([h], -h, device="cuda"), CudaBackend("cuda").resident(np.ones(32, "float32"))

    def launches(count: int) -> int:
        with schedules.only("launches"):
            loop(start, count)
        return loop.stats.launches

    yield Cost("a call of one kernel", lambda count: len([single(start) for _ in range(count)]), (1, 2))
    yield Cost("a launch", launches, (8, 56), schedules._LAUNCH_CYCLES)
    yield Cost("a launch in a graph", launches, (64, 2048), schedules._LAUNCH_CYCLES)


def show(cost: Cost, device: Device) -> None:
    if IS_SIMULATED:
        cost.repeat(min(cost.rounds[0], 64))
        measured = f"{'not timed':>20}"
    else:
        seconds = cost.seconds()
        measured = f"{seconds * 1e6:10.3f}{seconds * device.limits.kilohertz * 1e3:10.0f}"
    print(f"{cost.name:<40}{measured}{cost.assumed or '':>10}".rstrip(), flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    try:
        device = open_device(0)
    except RuntimeError as error:
        sys.exit(f"no GPU can be used: {error}")
    print(f"{device.name:<40}{'us':>10}{'cycles':>10}{'assumed':>10}")
    costs = [*of_the_executor()]
    for cost in costs:
        show(cost, device)
    print(f"{len(costs)} costs {'ran' if IS_SIMULATED else 'measured'}")


if __name__ == "__main__":
    main()
