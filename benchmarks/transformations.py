"""What `vmap`, `top_k` and forward mode cost, as ratios of times that are taken in turns.

python benchmarks/transformations.py [vmap top_k jacobian]
"""

from __future__ import annotations

import sys
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from workloads.workload import Module, Run

import scanengine as se
import scanengine.tensor as T

OURS, THEIRS = Module(T, scan=se.recur), Module(jnp, scan=jax.lax.scan)


def with_scanengine(fn: Callable[..., Any], *args: np.ndarray) -> Run:
    return partial(se.jit(fn), *args)


def with_jax(fn: Callable[..., Any], *args: np.ndarray) -> Run:
    compiled, arrays = jax.jit(fn), [jnp.asarray(x) for x in args]
    return lambda: jax.block_until_ready(compiled(*arrays))


def compare(title: str, ours: Run, others: dict[str, Run], rounds: int = 20) -> None:
    """Prints our best time over that of each of the `others`, whose results must agree with ours."""
    for other in others.values():
        for got, wanted in zip(*(jax.tree.leaves(run()) for run in (ours, other)), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-8)
    # Each has a few calls in a row: the first finds the caches and the threads as another left them.
    runs = [ours, *others.values()]
    times = [[timeit.repeat(run, number=1, repeat=3) for run in runs] for _ in range(rounds)]
    own, *theirs = np.min(times, axis=(0, 2))
    ratios = ", ".join(
        f"x{own / time:.2f} the time of {name}" for name, time in zip(others, theirs, strict=True)
    )
    print(f"{title}: {own * 1e3:.3f} ms, {ratios}", flush=True)


def kalman(xp: Any, ys: Any, a: Any, z: Any) -> Any:
    """Twice the negative log-likelihood of ``[steps, ..., seen]``, for any batch axes or none."""
    seen, states = z.shape[-2:]

    def step(belief: Any, y: Any) -> Any:
        mean, cov = belief
        error, spread = y[..., None] - z @ mean, z @ cov @ z.mT + xp.eye(seen, dtype=y.dtype)
        gain = xp.linalg.solve(spread, z @ cov).mT
        cost = xp.linalg.slogdet(spread)[1] + (error * xp.linalg.solve(spread, error)).sum((-2, -1))
        cov = a @ (cov - gain @ z @ cov) @ a.mT + 0.1 * xp.eye(states, dtype=y.dtype)
        return (a @ (mean + gain @ error), cov), cost

    start = xp.zeros_like(a[..., :1]), xp.zeros_like(a) + xp.eye(states, dtype=a.dtype)
    return xp.scan(step, start, ys)[1].sum(0)


def vmap(filters: int = 1000, steps: int = 200) -> None:
    rng = np.random.default_rng(0)
    for states, seen in [(2, 1), (4, 2)]:
        a = 0.9 * np.linalg.qr(rng.normal(size=(filters, states, states)))[0]
        args = rng.normal(size=(steps, filters, seen)), a, rng.normal(size=(filters, seen, states))
        compare(
            f"{filters:,} Kalman filters of {states} states by vmap",
            with_scanengine(se.vmap(partial(kalman, OURS), (1, 0, 0)), *args),
            {
                "batch axes by hand": with_scanengine(partial(kalman, OURS), *args),
                "jax.vmap": with_jax(jax.vmap(partial(kalman, THEIRS), (1, 0, 0)), *args),
            },
            rounds=5,
        )


def top_k(k: int = 50) -> None:
    x = np.random.default_rng(0).normal(size=(8, 32_000)).astype("float32")
    theirs = with_jax(lambda x: jax.lax.top_k(x, k), x)
    compare(f"top {k} of 8 x 32,000", with_scanengine(lambda x: T.top_k(x, k), x), {"lax.top_k": theirs})


def jacobian(steps: int = 5000) -> None:
    def variances(p: Any, returns: Any) -> Any:
        return se.recur(lambda v, r: (p[0] + p[1] * r**2 + p[2] * v,) * 2, returns.var(), returns)[1]

    def pushforwards(p: Any, returns: Any) -> Any:
        y = variances(p, returns)
        return T.stack([se.pushforward(y, p, direction) for direction in np.eye(3)], axis=1)

    args = np.array([0.05, 0.1, 0.85]), np.random.default_rng(0).normal(size=steps)
    compare(
        f"the Jacobian of {steps:,} GARCH variances by 3 parameters",
        with_scanengine(lambda p, returns: se.jacobian(variances(p, returns), p), *args),
        {"three pushforwards": with_scanengine(pushforwards, *args)},
        rounds=400,
    )


PARTS = {"vmap": vmap, "top_k": top_k, "jacobian": jacobian}

if __name__ == "__main__":
    se.config.device = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
