"""Filters and models of time series, written as their textbooks state them."""

from typing import Any

import numpy as np

from .workload import Wide, Workload, portable


def kalman_grad(rng: np.random.Generator, wide: Wide, states: int = 12, seen: int = 5) -> Workload:
    """The likelihood of a linear Gaussian state-space model."""
    steps, states, seen = 2000, wide(states), wide(seen)

    def model(xp: Any, y: Any, a: Any, z: Any, log_q: Any, log_r: Any) -> Any:
        q, r = xp.diag(xp.exp(log_q)), xp.diag(xp.exp(log_r))

        def step(state: Any, y: Any) -> Any:
            mean, cov = state
            f = z @ cov @ z.T + r
            error = y - z @ mean
            gain = xp.linalg.solve(f, z @ cov).T
            cost = xp.linalg.slogdet(f)[1] + error @ xp.linalg.solve(f, error[:, None])[:, 0]
            cov = a @ (cov - gain @ z @ cov) @ a.T + q
            return (a @ (mean + gain @ error), (cov + cov.T) / 2), cost

        return xp.scan(step, (xp.zeros(states, "float64"), xp.eye(states, dtype="float64")), y)[1].sum()

    a = 0.9 * np.linalg.qr(rng.normal(size=(states, states)))[0]
    args = [
        rng.normal(size=(steps, seen)),
        a,
        rng.normal(size=(seen, states)),
        np.zeros(states),
        np.zeros(seen),
    ]
    return portable(model, args, wrt=(1, 2, 3, 4))


def kalman_small_grad(rng: np.random.Generator, wide: Wide) -> Workload:
    """The same with two states, the size of a local linear trend."""
    return kalman_grad(rng, wide, states=2, seen=1)


def ets_grad(rng: np.random.Generator, wide: Wide) -> Workload:
    """Holt-Winters with a monthly season, for many series at once."""
    steps, series, period = 240, wide(1000), 12

    def model(xp: Any, y: Any, rates: Any) -> Any:
        alpha, beta, gamma = (xp.sigmoid(rates[k]) for k in range(3))

        def step(state: Any, y: Any) -> Any:
            level, trend, season = state
            error = y - level - trend - season[:, 0]
            season = xp.concatenate([season[:, 1:], (season[:, 0] + gamma * error)[:, None]], axis=1)
            return (level + trend + alpha * error, trend + alpha * beta * error, season), error

        start = (y[0], xp.zeros(series, "float64"), xp.zeros((series, period), "float64"))
        return (xp.scan(step, start, y)[1] ** 2).sum()

    return portable(model, [rng.normal(size=(steps, series)), rng.normal(-2, 0.2, (3, series))], wrt=(1,))


def seir_grad(rng: np.random.Generator, wide: Wide) -> Workload:
    """An epidemic model, integrated by RK4 and fitted to counts."""
    steps = wide(10_000)

    def model(xp: Any, seen: Any, rates: Any) -> Any:
        def slope(y: Any) -> Any:
            infected = rates[0] * y[0] * y[2]
            return xp.stack(
                [-infected, infected - rates[1] * y[1], rates[1] * y[1] - rates[2] * y[2], rates[2] * y[2]]
            )

        def step(y: Any, seen: Any, h: float = 200 / steps) -> Any:
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + h / 2 * k2)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))
            return y, (y[2] - seen) ** 2

        return xp.scan(step, xp.asarray(np.array([0.99, 0.01, 0, 0])), seen)[1].sum()

    return portable(model, [rng.random(steps) / 10, np.array([0.4, 0.2, 0.1])], wrt=(1,))


def biquads(rng: np.random.Generator, wide: Wide) -> Workload:
    """A cascade of second-order filters over a stereo signal, beside SciPy's hand-written loop."""
    from scipy import signal

    sections, x = 4, rng.normal(size=(wide(200_000), 2))
    sos = signal.butter(2 * sections, 0.2, output="sos")

    def model(xp: Any, x: Any, sos: Any) -> Any:
        def step(delays: Any, x: Any) -> Any:
            after = []
            for k, (one, two) in enumerate(delays):
                y = sos[k, 0] * x + one
                after.append((sos[k, 1] * x - sos[k, 4] * y + two, sos[k, 2] * x - sos[k, 5] * y))
                x = y
            return after, x

        return xp.scan(step, [(xp.zeros(2, "float64"),) * 2] * sections, x)[1]

    return portable(model, [x, sos], specialists={"scipy": lambda: lambda: [signal.sosfilt(sos, x, axis=0)]})
