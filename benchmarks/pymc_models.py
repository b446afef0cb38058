"""PyMC models whose log-density holds a Scan, for pymc_race.py."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc_extras.distributions import DiscreteMarkovChain
from pymc_extras.marginal import marginalize
from pymc_extras.statespace import structural as st
from scipy.signal import lfilter

POPULATION = 1e5


def garch_data(n: int = 2000, seed: int = 0) -> np.ndarray:
    rng, variance, y = np.random.default_rng(seed), 1.0, np.empty(n)
    for t in range(n):
        y[t] = np.sqrt(variance) * rng.normal()
        variance = 0.1 + 0.1 * y[t] ** 2 + 0.8 * variance
    return y


def garch11(n: int = 2000, seed: int = 0) -> pm.Model:
    """PyMC's own GARCH(1, 1): one scalar state."""
    with pm.Model() as model:
        omega = pm.HalfNormal("omega", 1)
        alpha = pm.Uniform("alpha", 0, 0.3)
        beta = pm.Uniform("beta", 0, 0.95)
        pm.GARCH11(
            "y", omega=omega, alpha_1=alpha, beta_1=beta, initial_vol=1.0, observed=garch_data(n, seed)
        )
    return model


def hmm_data(n: int = 1000, seed: int = 0) -> np.ndarray:
    rng, state, y = np.random.default_rng(seed), 0, np.empty(n, "int64")
    for t in range(n):
        state = rng.choice(3, p=0.85 * np.eye(3)[state] + 0.05)
        y[t] = rng.poisson([2, 8, 20][state])
    return y


def hmm_forward(n: int = 1000, seed: int = 0) -> pm.Model:
    """A hidden Markov model, with the forward algorithm written by hand."""
    with pm.Model() as model:
        move = pm.Dirichlet("move", 1 + 5 * np.eye(3))
        rate = pm.LogNormal("rate", np.log([2, 8, 20]), 0.5)
        evidence = pm.logp(pm.Poisson.dist(rate), hmm_data(n, seed)[:, None])
        paths = pytensor.scan(
            lambda seen, paths, log_move: pt.logsumexp(paths[:, None] + log_move, axis=0) + seen,
            sequences=[evidence[1:]],
            outputs_info=[evidence[0] - np.log(3)],
            non_sequences=[pt.log(move)],
            return_updates=False,
        )
        pm.Potential("y", pt.logsumexp(paths[-1]))
    return model


def sir_day(s: Any, i: Any, beta: Any, gamma: Any) -> tuple[Any, Any]:
    """One RK4 step of a day. It works on numbers and on any library's variables."""

    def slope(s: Any, i: Any) -> tuple[Any, Any]:
        return -beta * s * i, beta * s * i - gamma * i

    a = slope(s, i)
    b = slope(s + a[0] / 2, i + a[1] / 2)
    c = slope(s + b[0] / 2, i + b[1] / 2)
    d = slope(s + c[0], i + c[1])
    return s + (a[0] + 2 * b[0] + 2 * c[0] + d[0]) / 6, i + (a[1] + 2 * b[1] + 2 * c[1] + d[1]) / 6


def sir_data(n: int = 150, seed: int = 0) -> np.ndarray:
    s, i, mean = 0.999, 0.001, np.empty(n)
    for t in range(n):
        s, i = sir_day(s, i, 0.3, 0.1)
        mean[t] = POPULATION * i
    return np.random.default_rng(seed).negative_binomial(20, 20 / (20 + mean))


def sir(n: int = 150, seed: int = 0) -> pm.Model:
    """An SIR epidemic by RK4, whose prevalence is counted with negative-binomial noise."""
    with pm.Model() as model:
        beta = pm.LogNormal("beta", np.log(0.3), 0.3)
        gamma = pm.LogNormal("gamma", np.log(0.1), 0.3)
        k = pm.LogNormal("k", np.log(20), 0.5)
        start = [pt.constant(x, dtype="float64") for x in (0.999, 0.001)]
        _, i = pytensor.scan(
            sir_day, outputs_info=start, non_sequences=[beta, gamma], n_steps=n, return_updates=False
        )
        pm.NegativeBinomial("y", mu=POPULATION * i, alpha=k, observed=sir_data(n, seed))
    return model


def statespace_data(n: int = 300, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    y = rng.normal(0, 0.05, n).cumsum().cumsum() + rng.normal(0, 0.3, n).cumsum() + rng.normal(0, 0.5, n)
    y[rng.random(n) < 0.05] = np.nan
    return y


def statespace(n: int = 300, seed: int = 0) -> pm.Model:
    """A local linear trend with missing values, through the Kalman filter of pymc-extras."""
    trend = st.LevelTrend(order=2, innovations_order=2, name="trend")
    system = (trend + st.MeasurementError(name="obs")).build(verbose=False)
    y = pd.DataFrame({"data": statespace_data(n, seed)}, index=pd.date_range("2000", periods=n, freq="D"))
    with pm.Model(coords=system.coords) as model:
        pm.Deterministic("P0", pt.eye(2))
        pm.Normal("initial_trend", 0, 1, shape=2)
        pm.HalfNormal("sigma_trend", 1, shape=2)
        pm.HalfNormal("sigma_obs", 1)
        system.build_statespace_graph(y)
    return model


def marginalised_chain(n: int = 500, seed: int = 0, states: int = 3) -> pm.Model:
    """A hidden Markov model whose states pymc-extras sums out."""
    with pm.Model() as model:
        move = pm.Dirichlet("move", 1 + 5 * np.eye(states))
        rate = pm.LogNormal("rate", np.log(np.linspace(2, 20, states)), 0.5)
        start = pm.Categorical.dist(np.ones(states) / states)
        state = DiscreteMarkovChain("state", P=move, init_dist=start, shape=n)
        pm.Poisson("y", rate[state], observed=hmm_data(n, seed))
    return marginalize(model, ["state"])


def chain_of_30(n: int = 500, seed: int = 0) -> pm.Model:
    return marginalised_chain(n, seed, states=30)


def custom_arma(n: int = 1000, seed: int = 0) -> pm.Model:
    """ARMA(1, 1) as a `CustomDist`, whose density PyMC derives from a scan that draws."""

    def arma(rho: Any, theta: Any, sigma: Any, size: Any) -> Any:
        def step(y: Any, error: Any, rng: Any, rho: Any, theta: Any, sigma: Any) -> tuple[Any, ...]:
            mean = rho * y + theta * error
            rng, y = pm.Normal.dist(mean, sigma, rng=rng, return_next_rng=True)
            return y, y - mean, rng

        start = [pt.zeros(()), pt.zeros(()), pt.random.shared_rng(seed=seed)]
        return pytensor.scan(step, None, start, [rho, theta, sigma], n_steps=n, return_updates=False)[0]

    y = lfilter([1, 0.3], [1, -0.6], np.random.default_rng(seed).normal(size=n))
    with pm.Model() as model:
        rho, theta = pm.Uniform("rho", -1, 1), pm.Uniform("theta", -1, 1)
        pm.CustomDist("y", rho, theta, pm.HalfNormal("sigma"), dist=arma, observed=y)
    return model


def hierarchical(n: int = 200, seed: int = 0) -> pm.Model:
    """Exponential smoothing of 12 series, whose gains are pooled, with `pm.Data` and dims."""
    rng = np.random.default_rng(seed)
    with pm.Model(coords={"time": range(n), "series": range(12)}) as model:
        walks = rng.normal(size=(n, 12)).cumsum(0) + rng.normal(size=(n, 12))
        y = pm.Data("data", walks, dims=("time", "series"))
        gain = pm.math.sigmoid(pm.Normal("mean") + pm.HalfNormal("spread") * pm.Normal("z", dims="series"))
        _, forecast = pytensor.scan(
            lambda y, level, gain: (level + gain * (y - level), level),
            sequences=[y],
            outputs_info=[pm.Normal("start", dims="series"), None],
            non_sequences=[gain],
            return_updates=False,
        )
        pm.Normal("y", forecast, pm.HalfNormal("sigma", 2), observed=y, dims=("time", "series"))
    return model


MODELS = {
    make.__name__: make
    for make in (
        garch11,
        hmm_forward,
        sir,
        statespace,
        marginalised_chain,
        custom_arma,
        hierarchical,
        chain_of_30,
    )
}
