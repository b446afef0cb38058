"""PyMC's models with and without ``scanengine.pymc.accelerate``, and on PyMC's JAX route.

`gradient` times the log-density with its gradient, once all have been seen to agree.
`sample` times all of ``pm.sample`` on two chains, compilation included, each in a process of its own.
`chains` times the sampling of two chains on two cores over that of one.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # `runpy` does not

from scanengine.pymc import accelerate

ROUTES = ("pymc", "scanengine", "jax")
MAX_ERRORS = 4
"""By how many Monte Carlo errors posterior means may differ."""


def make(name: str, route: str) -> Any:
    from pymc_models import MODELS

    with warnings.catch_warnings(action="ignore"):  # of missing values
        model = MODELS[name]()
    return accelerate(model) if route == "scanengine" else model


def gradient_function(model: Any, route: str, point: dict[str, Any]) -> Callable[[np.ndarray], Any]:
    if route != "jax":
        return model.logp_dlogp_function(ravel_inputs=True, initial_point=point)
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    logp, shapes = get_jaxified_logp(model), [point[x.name].shape for x in model.value_vars]
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1]

    def of_vector(x: Any) -> Any:
        return logp(
            [part.reshape(shape) for part, shape in zip(jax.numpy.split(x, ends), shapes, strict=True)]
        )

    compiled = jax.jit(jax.value_and_grad(of_vector))
    return lambda x: jax.block_until_ready(compiled(x))


def race_gradient(name: str, options: argparse.Namespace) -> float:
    models = {route: make(name, route) for route in options.who}
    point = models["pymc"].initial_point(0)
    start = np.concatenate([np.ravel(point[x.name]) for x in models["pymc"].value_vars])
    functions = {route: gradient_function(model, route, point) for route, model in models.items()}
    for x in start + np.random.default_rng(0).normal(0, 0.1, (3, len(start))):
        for function in functions.values():
            np.testing.assert_allclose(np.hstack(function(x)), np.hstack(functions["pymc"](x)), 1e-5, 1e-6)
    best = dict.fromkeys(functions, np.inf)
    for _ in range(8):  # in turns, so that a slow minute is everyone's
        for route, function in functions.items():
            best[route] = min(best[route], *timeit.repeat(lambda f=function: f(start), number=1, repeat=25))
    return report(name, {route: seconds * 1e6 for route, seconds in best.items()}, "us")


def sample(name: str, route: str, sampler: str, draws: int, chains: int = 2) -> tuple[float, float, Any]:
    """The seconds in all, those of the sampler alone, and each posterior mean with its Monte Carlo error."""
    import arviz as az
    import pymc as pm

    model = make(name, "pymc")
    options = {"backend": "jax", "compile_kwargs": {"gradient_backend": "jax"}} if route == "jax" else {}
    began = time.perf_counter()
    with accelerate(model) if route == "scanengine" else model:
        trace = pm.sample(
            draws,
            tune=draws,
            chains=chains,
            cores=chains,
            nuts_sampler=sampler,
            random_seed=0,
            quiet=True,
            **options,
        )
    seconds = time.perf_counter() - began
    summary = az.summary(trace, var_names=[x.name for x in model.free_RVs], round_to="none")
    return seconds, trace.posterior.attrs["sampling_time"], summary[["mean", "mcse_mean"]].sort_index()


def in_new_process(*arguments: Any) -> tuple[float, float, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(sample, *arguments).result()


def race_sample(name: str, options: argparse.Namespace) -> float:
    """First with empty caches, then with those that the first run left."""
    routes = [route for route in options.who if route != "jax" or options.sampler == "nutpie"]
    runs = {}
    for route in routes:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(
                PYTENSOR_FLAGS=f"base_compiledir={cache}", SCANENGINE_FLAGS=f"cache_dir={cache}"
            )
            runs[route] = [in_new_process(name, route, options.sampler, options.draws) for _ in range(2)]
    ours, theirs = runs["scanengine"][0][2], runs["pymc"][0][2]
    errors = (abs(ours["mean"] - theirs["mean"]) / np.hypot(ours["mcse_mean"], theirs["mcse_mean"])).max()
    print(f"{name}: posterior means differ by at most {errors:.1f} Monte Carlo errors", flush=True)
    report(f"{name}, cold", {route: both[0][0] for route, both in runs.items()}, "s")
    ratio = report(f"{name}, warm", {route: both[1][0] for route, both in runs.items()}, "s")
    return ratio if errors < MAX_ERRORS else 0


def race_chains(name: str, options: argparse.Namespace) -> float:
    """Returns the draws a second of two chains over those of one, which is at best 2."""
    one, two = (
        min(in_new_process(name, "scanengine", options.sampler, options.draws, chains)[1] for _ in range(3))
        for chains in (1, 2)
    )
    print(
        f"{name}: two chains take x{two / one:.2f} of the time of one ({two:.2f} s, {one:.2f} s)", flush=True
    )
    return 2 * one / two


def report(title: str, times: dict[str, float], unit: str) -> float:
    ratio = times["pymc"] / times["scanengine"]
    print(
        f"{title}: x{ratio:.1f}", *(f"{who} {t:.1f} {unit}" for who, t in times.items()), sep="  ", flush=True
    )
    return ratio


def main() -> None:
    races = {"gradient": race_gradient, "sample": race_sample, "chains": race_chains}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("race", choices=races)
    parser.add_argument("names", nargs="*", help="models of pymc_models.py; by default all")
    parser.add_argument("--no-jax", dest="who", action="store_const", const=ROUTES[:2], default=ROUTES)
    parser.add_argument("--sampler", choices=["nutpie", "pymc"], default="nutpie")
    parser.add_argument("--draws", type=int, default=1000, help="for each chain, after as many to tune")
    parser.add_argument("--need", type=float, default=0, help="exit with 1 if any gain is smaller")
    options = parser.parse_args()
    from pymc_models import MODELS

    if unknown := set(options.names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(MODELS)}")
    gains = [races[options.race](name, options) for name in options.names or MODELS]
    sys.exit(min(gains) < options.need)


if __name__ == "__main__":
    main()
