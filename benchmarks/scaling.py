"""How the CPU backend's costs scale: compile time, call overhead, length and threads.

python benchmarks/scaling.py [first compile unrolled blocks call length threads]
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import race
from workloads import CELLS, FIELD, make
from workloads.cells import recurrence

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


@contextmanager
def compiling(title: str) -> Iterator[None]:
    """From an empty cache. The CPU time includes the C compiler's, which runs on every core."""
    with tempfile.TemporaryDirectory() as cache, se.config.change(cache_dir=cache):
        before = os.times()
        yield
        user, system, *compiler, elapsed = np.subtract(os.times(), before)
    cpu = user + system + sum(compiler)
    print(f"compile, {title}: {elapsed:.1f} s; {cpu:.1f} s of CPU, {sum(compiler):.1f} in the C compiler")


def compile_time() -> None:
    """A step of many operations, with its gradient, from an empty cache."""
    for operations in (250, 500, 1000):
        with compiling(f"{operations} operations and their gradient"):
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


def unrolled(steps: int = 999) -> None:
    """Cells that a Python loop has unrolled, with their gradients."""

    def rnn(x: Any, h: Any, w: Any, u: Any, b: Any) -> list[Any]:
        return [T.tanh(x @ w + h @ u + b)]

    def train(step: Callable[..., list[Any]], state: list[Any], xs: Any, *weights: Any) -> list[Any]:
        cost = 0
        for t in range(steps):
            state = step(xs[t], *state, *weights)
            cost += (state[0] ** 2).sum()
        return [cost, *se.grad(cost, list(weights))]

    for name, gates, states in [("rnn", 1, 1), ("gru", 3, 1), ("lstm", 4, 2)]:
        step = rnn if name == "rnn" else recurrence(name, T, 32)
        shapes = [(steps, 8, 16), (16, gates * 32), (32, gates * 32), (gates * 32,)]
        arrays = [np.full(shape, 0.01, "f") for shape in shapes]
        with compiling(f"{name} unrolled {steps} times"), warnings.catch_warnings(action="ignore"):
            se.jit(partial(train, step))([np.zeros((8, 32), "f")] * states, *arrays)


def blocks(count: int = 12, width: int = 64, order: int = 16, rank: int = 4, taps: int = 4) -> None:
    """A stack of equal Mamba blocks, each with weights of its own, and the gradient."""

    def silu(x: Any) -> Any:
        return x * T.sigmoid(x)

    def block(x: Any, p: dict[str, Any]) -> Any:
        both = (x / T.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * p["gain"]) @ p["in"]
        u, gate = both[..., :inner], both[..., inner:]
        padded = T.concatenate([T.zeros((taps - 1, batch, inner)), u])
        u = silu(sum(padded[k : k + x.shape[0]] * p["filter"][k] for k in range(taps)))
        chosen, a = u @ p["select"], -T.exp(p["log_a"])
        delta = T.softplus(chosen[..., :rank] @ p["delta"])

        def step(h: Any, inputs: Any) -> Any:
            u, delta, b, c = inputs
            h = T.exp(delta[:, :, None] * a) * h + (delta * u)[:, :, None] * b[:, None, :]
            return h, (h * c[:, None, :]).sum(-1)

        inputs = (u, delta, chosen[..., rank : rank + order], chosen[..., rank + order :])
        y = se.recur(step, T.zeros((batch, inner, order)), inputs)[1]
        return x + ((y + u * p["skip"]) * silu(gate)) @ p["out"]

    def train(x: Any, layers: list[dict[str, Any]]) -> list[Any]:
        cost = (reduce(block, layers, x) ** 2).mean()
        return [cost, *se.grad(cost, [each for layer in layers for each in layer.values()])]

    batch, inner = 4, 2 * width
    shapes = {"gain": width, "in": (width, 2 * inner), "filter": (taps, inner), "skip": inner}
    shapes |= {"select": (inner, rank + 2 * order), "delta": (rank, inner)}
    shapes |= {"log_a": (inner, order), "out": (inner, width)}
    layers = [{name: np.full(shape, 0.01, "f") for name, shape in shapes.items()} for _ in range(count)]
    with compiling(f"{count} Mamba blocks"):
        se.jit(train)(np.ones((64, batch, width), "f"), layers)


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


PARTS = {
    "first": first,
    "compile": compile_time,
    "unrolled": unrolled,
    "blocks": blocks,
    "call": call,
    "length": length,
    "threads": threads,
}

if __name__ == "__main__":
    se.config.device = "cpu"
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
