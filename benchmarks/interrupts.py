"""The longest that Ctrl-C would have to wait, in loops of several kinds.

A timer asks for a signal every few milliseconds, and the figure is the longest gap between two of its
handler's runs, which is where a KeyboardInterrupt would be raised.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T

Case = tuple[Callable[..., Any], Callable[[int], list[Any]]]
"""A function for `jit`, and its arguments at a scale: 0 is quick, and 1 takes many seconds."""


def filled(*shape: int) -> Any:
    return np.full(shape, 1e-3, "float32")


def repeated(step: Callable[[Any], Any], start: Any, steps: Any) -> Any:
    return se.recur(lambda h, _: (step(h), None), start, length=steps)[0]


def rnn_gradient(x: Any, w: Any, u: Any) -> Any:
    _, hs = se.recur(lambda h, x_t: (T.tanh(x_t @ w + h @ u),) * 2, T.zeros_like(x[0, :, :1] * u[0]), x)
    return se.grad(hs.sum(), [w, u])


def late_branch(x: Any, steps: Any) -> Any:
    def step(state: Any, _: None) -> Any:
        count, total = state
        return (count + 1, se.ifelse(count < 10**8, total, T.sin(x + total).sum())), None

    return se.recur(step, (0, x[0]), length=steps)[0]


CASES: dict[str, Case] = {
    "a scalar state": (lambda h, n: repeated(T.cos, h, n), lambda k: [np.float32(0), 10**15 * k]),
    "slow scalar functions": (
        lambda h, n: repeated(lambda h: T.tan(h % 1.5) ** h, h, n),
        lambda k: [filled(1000), 10**12 * k],
    ),
    "nested loops": (
        lambda h, n: repeated(lambda h: repeated(T.cos, h, 3), h, n),
        lambda k: [np.float32(0), 10**15 * k],
    ),
    "a branch that turns costly": (late_branch, lambda k: [filled(10**6), 10**12 * k]),
    "growing slices": (
        lambda x, n: se.reduce(lambda t, total: total + T.sin(x[:t] + total).sum(), T.arange(n), x[0])[0],
        lambda k: [filled(10**7), 10**7 * k],
    ),
    "huge steps, by rows": (
        lambda h, u, n: repeated(lambda h: T.tanh(h @ u), h, n),
        lambda k: [filled(8192, 4096), filled(4096, 4096), 100 * k],
    ),
    "huge steps, whose rows meet": (
        lambda h, u, n: repeated(lambda h: T.tanh(h @ u) - h.mean(), h, n),
        lambda k: [filled(8192, 4096), filled(4096, 4096), 100 * k],
    ),
    "huge steps of pairs": (
        lambda x, n: repeated(lambda x: x + T.sin(x[:, None] - x).mean(), x, n),
        lambda k: [filled(10**5), 100 * k],
    ),
    "products moved out of a loop": (
        rnn_gradient,
        lambda k: [filled(1 + 40_000 * k, 1, 4096), filled(4096, 1024), filled(1024, 1024)],
    ),
}


def longest_wait(call: Callable[[], object], seconds: float) -> float:
    times = [time.perf_counter()]

    def handle(*_: object) -> None:
        times.append(time.perf_counter())
        if times[-1] - times[0] > seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    with contextlib.suppress(KeyboardInterrupt):
        call()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return float(np.diff([*times, time.perf_counter()]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=8, help="how long each case runs (default: 8)")
    options = parser.parse_args()
    for name, (function, arguments) in CASES.items():
        compiled = se.jit(function, device=options.device)
        compiled(*arguments(0))
        given = arguments(1)
        wait = longest_wait(lambda: compiled(*given), options.seconds)  # noqa: B023
        print(f"{name:30} {wait:5.2f} s", flush=True)


if __name__ == "__main__":
    main()
