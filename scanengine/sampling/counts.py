"""Exact binomial, multinomial and Poisson draws, at a cost that does not grow with the number of trials.

Every argument has the shape of the result already, and probabilities are float64.
"""

from __future__ import annotations

import math

from scanengine import tensor as T
from scanengine.loops.scan import scan
from scanengine.sampling.bits import Key
from scanengine.sampling.continuous import exponential
from scanengine.sampling.rounds import by_rejection, fractions_like, in_rounds, this_step
from scanengine.tensor import TensorVariable

_FEW_SUCCESSES = 10
"""Below this mean, successes are counted one by one. The rejection methods hold from it on."""


def _by_waiting(key: Key, n: TensorVariable, p: TensorVariable) -> TensorVariable:
    """Add up the geometric waits between successes, until they pass `n` trials."""

    def advance(
        key: Key, count: TensorVariable, trials: TensorVariable
    ) -> tuple[list[TensorVariable], TensorVariable]:
        trials = trials + T.floor(T.log1p(-fractions_like(key, p)) / T.log1p(-p)) + 1
        is_inside = (trials <= n) & (p > 0)
        return [count + is_inside, trials], ~is_inside

    return in_rounds("binomial", advance, key, [T.zeros_like(p), T.zeros_like(p)])


def _stirling_error(k: TensorVariable) -> TensorVariable:
    """``log(k!)``, less Stirling's formula for it in ``k + 1``."""
    inverse = 1 / (k + 1)
    error = inverse * (1 / 12 - inverse * inverse * (1 / 360 - inverse * inverse / 1260))
    for small in range(5):
        stirling = math.log(2 * math.pi) / 2 + (small + 0.5) * math.log(small + 1) - (small + 1)
        error = T.where(k == small, math.lgamma(small + 1) - stirling, error)
    return error


def _under_the_hat(
    key: Key, a: TensorVariable, b: TensorVariable, mean: TensorVariable, offset: float
) -> tuple[TensorVariable, TensorVariable]:
    """A count, and a height that is uniform below Hörmann's hat function there."""
    u, v = fractions_like(key.child(0), mean) - 0.5, fractions_like(key.child(1), mean)
    margin = 0.5 - abs(u)
    return T.floor((2 * a / margin + b) * u + mean + offset), v / (a / (margin * margin) + b)


def _by_transformed_rejection(key: Key, n: TensorVariable, p: TensorVariable) -> TensorVariable:
    """Transformed rejection: algorithm BTRS of Hörmann (1993), in that paper's letters."""
    deviation, odds, mode = T.sqrt(n * p * (1 - p)), p / (1 - p), T.floor((n + 1) * p)
    b = 1.15 + 2.53 * deviation
    a = -0.0873 + 0.0248 * b + 0.01 * p
    alpha = (2.83 + 5.1 / b) * deviation

    def log_ratio_to_mode(k: TensorVariable) -> TensorVariable:
        return (
            (mode + 0.5) * T.log((mode + 1) / (odds * (n - mode + 1)))
            + (n + 1) * T.log1p((k - mode) / (n - k + 1))
            + (k + 0.5) * T.log(odds * (n - k + 1) / (k + 1))
            + (_stirling_error(mode) + _stirling_error(n - mode))
            - (_stirling_error(k) + _stirling_error(n - k))
        )

    def propose(key: Key) -> tuple[TensorVariable, TensorVariable]:
        k, height = _under_the_hat(key, a, b, n * p, 0.5)
        return k, (T.log(height * alpha) <= log_ratio_to_mode(k)) & (k >= 0) & (k <= n)

    return by_rejection("binomial", propose, key, n * p >= _FEW_SUCCESSES)


def binomial(key: Key, n: TensorVariable, p: TensorVariable) -> TensorVariable:
    """Successes in `n` trials, as float64."""
    rarer = T.minimum(p, 1 - p)
    is_few = ~(n * rarer >= _FEW_SUCCESSES)
    few = _by_waiting(key.child(0), T.where(is_few, n, 0), rarer)
    count = T.where(is_few, few, _by_transformed_rejection(key.child(1), n, rarer))
    return T.where(p > 0.5, n - count, count)


def multinomial(key: Key, n: TensorVariable, weights: TensorVariable) -> TensorVariable:
    """Give each category on the last axis of `weights` a binomial share of the trials that are left."""
    weights = T.moveaxis(weights, -1, 0)
    shares = T.where(weights > 0, weights / T.cumsum(weights[::-1], 0)[::-1], 0)

    def step(share: TensorVariable, left: TensorVariable) -> list[TensorVariable]:
        count = binomial(this_step(key), left, share)
        return [left - count, count]

    (_, counts), _ = scan(step, [shares], [n, None], name="multinomial")
    return T.moveaxis(counts, 0, -1)


def _arrivals(key: Key, mean: TensorVariable) -> TensorVariable:
    """Add up exponential waits, until they pass `mean`."""

    def advance(
        key: Key, count: TensorVariable, time: TensorVariable
    ) -> tuple[list[TensorVariable], TensorVariable]:
        time = time + exponential(key, mean._value.shape)
        return [count + (time < mean), time], ~(time < mean)

    return in_rounds("poisson", advance, key, [T.zeros_like(mean), T.zeros_like(mean)])


def poisson(key: Key, mean: TensorVariable) -> TensorVariable:
    """As float64. A large `mean` takes algorithm PTRS of Hörmann (1993), in that paper's letters."""
    b = 0.931 + 2.53 * T.sqrt(mean)
    a = -0.059 + 0.02483 * b
    inverse_alpha = 1.1239 + 1.1328 / (b - 3.4)

    def propose(key: Key) -> tuple[TensorVariable, TensorVariable]:
        k, height = _under_the_hat(key, a, b, mean, 0.43)
        gap = mean - (k + 1)
        log_mass = k * T.log1p(gap / (k + 1)) - gap - T.log(2 * math.pi * (k + 1)) / 2 - _stirling_error(k)
        return k, (T.log(height * inverse_alpha) <= log_mass) & (k >= 0)

    is_many = (mean >= _FEW_SUCCESSES) & (mean < math.inf)
    few = _arrivals(key.child(0), T.where(mean < _FEW_SUCCESSES, mean, 0))
    return T.where(is_many, by_rejection("poisson", propose, key.child(1), is_many), few)
