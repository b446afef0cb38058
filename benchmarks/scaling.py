"""How the CPU backend's costs scale: compile time, call overhead, length and threads.

python benchmarks/scaling.py [first compile call length threads]
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import race
from workloads import CELLS, FIELD, make

import scanengine as se
import scanengine.tensor as T


def best(run: Callable[[], Any], seconds: float = 0.5) -> float:
    run()
    times, until = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < until:
        times.append(timeit.timeit(run, number=1))
    return min(times)


def ratio(first: Callable[[], Any], second: Callable[[], Any]) -> float:
    """Of total times, since the best would hide stalls, and in turns, since a machine's speed drifts."""
    calls = max(int(0.1 / best(first, 0)), 1)
    second()
    totals = np.sum(
        [[timeit.timeit(run, number=calls) for run in (first, second)] for _ in range(12)], axis=0
    )
    return float(totals[0] / totals[1])


def workload(name: str, longer: int = 1) -> Callable[[], Any]:
    steps, *widths = CELLS[name][2]
    return make(name, sizes=[steps * longer, *widths])["scanengine"]()


def first() -> None:
    """Seconds to the first result in a new process, imports included."""

    def seconds(who: str, name: str, cache: str) -> float:
        flags = {"SCANENGINE_FLAGS": f"device=cpu,cache_dir={cache}", "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, race.__file__, "--one", who, name]
        return float(
            json.loads(subprocess.check_output(command, env=os.environ | flags).splitlines()[-1])["first"]
        )

    for name in [*CELLS, *FIELD]:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm, jax = (seconds(who, name, cache) for who in ("scanengine", "scanengine", "jax"))
        print(f"first result, {name}: cold {cold:.2f} s, warm {warm:.2f} s; JAX {jax:.2f} s")


def compile_time() -> None:
    """A step of many operations, with its gradient, from an empty cache."""
    for operations in (250, 500, 1000):
        with tempfile.TemporaryDirectory() as cache, se.config.change(cache_dir=cache):
            began = time.perf_counter()
            x, w, b = (
                T.tensor(shape=("T", 8, 32)),
                se.shared(np.eye(32, dtype="f")),
                se.shared(np.ones(32, "f")),
            )

            def step(x_t: Any, h: Any, w: Any, b: Any, layers: int = operations // 4) -> Any:
                for layer in range(layers):
                    h = T.tanh(h * (0.5 + layer / 1000) + x_t) - b if layer % 10 else T.sigmoid(h @ w + b) * h
                return h

            cost = se.scan(step, [x], [T.zeros((8, 32))], [w, b])[0].sum()
            se.function([x], [cost, *se.grad(cost, [w, b])])(np.ones((10, 8, 32), "f"))
            print(f"compile, {operations} operations and their gradient: {time.perf_counter() - began:.1f} s")


def call() -> None:
    """One step of a small cell, called as a stream would call it."""
    import jax

    def cell(xp: Any) -> Callable[..., Any]:
        return lambda x, h, w, u: xp.tanh(x @ w + h @ u)

    arrays = [np.full(shape, 0.01, "f") for shape in ((1, 16), (1, 32), (16, 32), (32, 32))]
    inputs = [T.matrix() for _ in arrays]
    ours, traced, theirs = se.function(inputs, cell(T)(*inputs)), se.jit(cell(T)), jax.jit(cell(jax.numpy))
    runs = {
        "function": lambda: ours(*arrays),
        "jit": lambda: traced(*arrays),
        "JAX": lambda: np.asarray(theirs(*arrays)),
    }
    times = {name: min(timeit.repeat(run, number=2000, repeat=20)) / 2000 for name, run in runs.items()}
    print("one call: " + ", ".join(f"{name} {seconds * 1e6:.1f} µs" for name, seconds in times.items()))


def length() -> None:
    for name in CELLS:
        print(f"ten times the steps, {name}: x{best(workload(name, 10)) / best(workload(name)):.1f} the time")


@contextmanager
def busy_neighbour() -> Iterator[None]:
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        neighbour.kill()
        neighbour.wait()


def threads() -> None:
    for name in CELLS:
        runs = []
        for count in (1, 2):
            with se.config.change(threads=count):
                runs.append(workload(name))
        idle = ratio(*runs)
        with busy_neighbour():
            busy = ratio(*runs)
        print(f"one thread's time over two's, {name}: x{idle:.2f} idle, x{busy:.2f} beside a busy process")


PARTS = {"first": first, "compile": compile_time, "call": call, "length": length, "threads": threads}

if __name__ == "__main__":
    se.config.device = "cpu"
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
