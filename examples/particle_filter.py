"""A bootstrap particle filter with systematic resampling, on the flow of the Nile.

The model is the local level of ``kalman.py``, whose exact log-likelihood is -632.5456. `vmap` runs
several filters at once, each with draws of its own and its own choice of when to resample.
"""

from pathlib import Path

import numpy as np

import scanengine as se
import scanengine.tensor as T

OBSERVATION_VARIANCE, LEVEL_VARIANCE = 15099.0, 1469.1
PARTICLES, FILTERS = 2000, 8
stream = se.RandomStream(0)


def resampled(particles: T.TensorVariable, weights: T.TensorVariable) -> T.TensorVariable:
    """One draw shifts a comb of evenly spaced points over the running sum of the weights."""
    comb = (T.arange(PARTICLES) + stream.uniform(dtype="float64")) / PARTICLES
    return particles[T.searchsorted(T.cumsum(weights)[:-1], comb, side="right")]


def one_filter(flow: T.TensorVariable) -> tuple:
    """The log-likelihood of all but the first observation, and the filtered level at each."""

    def step(cloud: tuple, observed: T.TensorVariable) -> tuple:
        particles, log_weights = cloud
        particles = stream.normal(particles, LEVEL_VARIANCE**0.5)
        misfit = (observed - particles) ** 2 / OBSERVATION_VARIANCE + np.log(2 * T.pi * OBSERVATION_VARIANCE)
        log_weights = log_weights - misfit / 2
        evidence, weights = T.logsumexp(log_weights), T.softmax(log_weights)
        is_degenerate = 1 / (weights**2).sum() < PARTICLES / 2
        cloud = (
            se.ifelse(is_degenerate, resampled(particles, weights), particles),
            T.where(is_degenerate, even, log_weights - evidence),
        )
        return cloud, (evidence, weights @ particles)

    even = T.full(PARTICLES, -np.log(PARTICLES))
    start = stream.normal(flow[0], OBSERVATION_VARIANCE**0.5, PARTICLES)
    _, (evidences, levels) = se.recur(step, (start, even), flow[1:])
    return evidences.sum(), levels


filters = se.jit(se.vmap(one_filter, in_axes=None, axis_size=FILTERS))


def read_flow() -> np.ndarray:
    return np.loadtxt(Path(__file__).with_name("nile.csv"), delimiter=",", skiprows=1)[:, 1]


def main() -> None:
    fits, levels = filters(read_flow())
    print(f"log-likelihood {fits.mean():.2f} +- {fits.std(ddof=1) / FILTERS**0.5:.2f}")
    print(f"level in 1970 {levels[:, -1].mean():.0f}")


if __name__ == "__main__":
    main()
