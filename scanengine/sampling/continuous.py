"""Standard normal, exponential and gamma draws, in float64."""

from __future__ import annotations

import math

from scanengine import tensor as T
from scanengine.graph.dtypes import DTYPES, FLOAT64, as_float, compute_dtype
from scanengine.graph.sizes import Shape
from scanengine.sampling.bits import Key
from scanengine.sampling.rounds import by_rejection
from scanengine.tensor import TensorVariable

_NORMAL_GRID = 2.0**-30
"""Rounding to this hides the last places of log and cos, in which devices differ."""


def normal(key: Key, shape: Shape) -> TensorVariable:
    """By the transform of Box and Muller."""
    u, v = (TensorVariable(key.child(each).fractions(shape, FLOAT64)) for each in range(2))
    standard = T.sqrt(-2 * T.log(1 - u)) * T.cos(2 * math.pi * v)
    rounded: TensorVariable = T.rint(standard / _NORMAL_GRID) * _NORMAL_GRID
    return rounded


def exponential(key: Key, shape: Shape) -> TensorVariable:
    """Positive and finite, since the fraction is the middle of a cell of its grid."""
    cells = TensorVariable(key.integers(shape, 52))
    return T.negative(T.log((cells + 0.5) * 2.0**-52))


def log_gamma(key: Key, a: TensorVariable) -> TensorVariable:
    """The logarithm of a draw of shape `a`, which stays finite where the draw would underflow.

    It is the method of Marsaglia and Tsang (2000), in that paper's letters. A negative `a` gives NaN.
    """
    shape, is_valid = a._value.shape, (a >= 0) & (a < math.inf)
    d = T.where(a < 1, a + 1, a) - 1 / 3

    def propose(key: Key) -> tuple[TensorVariable, TensorVariable]:
        x = normal(key.child(0), shape)
        y = x / T.sqrt(9 * d)  # v is the cube of 1 + y
        log_v = 3 * T.log1p(T.where(y > -1, y, 0))
        log_ratio = x * x / 2 + d * (log_v - y * (3 + y * (3 + y)))
        return log_v, (y > -1) & (-exponential(key.child(1), shape) < log_ratio)

    drawn = T.log(d) + by_rejection("gamma", propose, key.child(0), is_valid)
    shrunk = drawn - exponential(key.child(1), shape) / abs(a)
    return T.where(is_valid, T.where(a < 1, shrunk, drawn), T.where(a > 0, a, math.nan))


def semidefinite_root(cov: TensorVariable) -> TensorVariable:
    """A Cholesky factor. The diagonal is raised by its rounding error, so that `cov` may be singular."""
    rounding = 2.0 ** (2 - DTYPES[compute_dtype(as_float(cov._value.dtype))].digits)
    cov = cov.astype(FLOAT64)
    variances = T.diagonal(cov, 0, -2, -1)[..., None]
    is_fixed = variances == 0
    nudge = T.where(is_fixed, 1, variances * (rounding * cov.shape[-1]))
    return T.where(is_fixed, 0, T.linalg.cholesky(cov + nudge * T.eye(cov.shape[-1], dtype=FLOAT64)))
