"""Whether two evaluations of a program agree, as far as rounding lets them.

A result passes if it is within a fixed tolerance. But a program may amplify rounding, or come within it
of a jump such as a comparison. So a larger difference is allowed where the oracle's own result moves that
far once its operations round differently, which is Monte Carlo arithmetic. That allowance is measured for
each result of each call, and never from the result that is being judged.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-11}
"""As a share of the largest element of a result, plus 1. Integers have none."""
ROUNDING = 2
"""The standard deviation of an operation's error in a trial, in units of the machine epsilon."""
TRIALS = 24
_MARGIN = 4
"""How much further than the furthest trial a result may lie."""

CLOSE, AMPLIFIED = "within the tolerance", "within amplified rounding"
UNSTABLE = "decided by rounding"
"""The result moves so far in the trials that its comparison shows little."""
PARTIAL = "agreeing only where both are finite"
VERDICTS = (CLOSE, AMPLIFIED, UNSTABLE, PARTIAL)


def assert_agree(found, expected, trials, precision, *, may_differ_in_nan=()) -> Counter:
    """Two lists of arrays agree in dtypes, in shapes, in NaN and infinity, and within rounding in the rest.

    `trials` lazily gives the `expected` of other roundings. The results at `may_differ_in_nan` are
    compared in those elements that are finite in both. Counts the results by how close they are.
    """
    types = [[(x.dtype.name, x.ndim) for x in results] for results in (found, expected)]
    assert types[0] == types[1], f"the dtypes and ranks are {types[0]}, and not {types[1]}"

    def distances(results):
        pairs = enumerate(zip(results, expected, strict=True))
        return np.array([_distance(a, b, at in may_differ_in_nan) for at, (a, b) in pairs])

    errors, scales = distances(found), np.array([_scale(x) for x in expected])
    tolerances = TOLERANCES[precision] * scales * [x.dtype.kind == "f" for x in expected]
    allowed, trials = tolerances, iter(trials)
    while (errors > allowed).any() and (trial := next(trials, None)) is not None:
        allowed = np.maximum(allowed, tolerances + _MARGIN * distances(trial))
    for at in np.flatnonzero(errors > allowed):
        raise AssertionError(
            f"result {at} is off by {errors[at]:.3g}, where rounding explains {allowed[at]:.3g}:\n"
            f"found\n{_shown(found[at])}\nexpected\n{_shown(expected[at])}"
        )
    wholes = np.array([_distance(a, b, False) for a, b in zip(found, expected, strict=True)])
    tests = [wholes > errors, errors <= tolerances, allowed < 0.1 * scales]
    return Counter(np.select(tests, [PARTIAL, CLOSE, AMPLIFIED], UNSTABLE).tolist())


def _scale(x):
    return 1 + float(np.abs(x[np.isfinite(x)].astype("float64")).max(initial=0))


def _distance(a, b, only_where_finite):
    """The largest difference between elements. It is infinite between shapes, and from NaN to a number."""
    if a.shape != b.shape:
        return np.inf
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if only_where_finite:
        differs &= np.isfinite(a) & np.isfinite(b)
    wide = "float64" if a.dtype.kind == "f" else object
    gaps = np.abs(a[differs].astype(wide) - b[differs].astype(wide)).astype("float64")
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _shown(x):
    return f"{np.array2string(np.asarray(x), threshold=40, edgeitems=2)} of shape {x.shape}"
