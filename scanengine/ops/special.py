"""Special functions, as formulas in float64 over simpler scalar functions.

A formula has no branch and no loop, so it vectorises, and no device needs code of its own for it.
Both sides of a selection are computed. In a formula that is differentiated, each side is therefore given
an argument at which it is finite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from scanengine.ops.terms import Term, polynomial

MAX_POLYGAMMA_ORDER = 100
"""Some way beyond it, the coefficients of the reflection overflow."""
ROOT_HALF, ROOT_PI = math.sqrt(0.5), math.sqrt(math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B2, B4 and so on."""
_ASYMPTOTIC = 8
"""From here on, the series in those numbers are exact to rounding."""
_ERFC_UNDERFLOWS = 25


class _Rational(NamedTuple):
    """An interpolant at Chebyshev points. No coefficient is negative, so it has no pole where it is used."""

    numerator: Sequence[float]
    denominator: Sequence[float]

    def at(self, x: Term) -> Term:
        return polynomial(x, self.numerator) / polynomial(x, self.denominator)


# fmt: off
_GAMMALN = _Rational(  # gammaln(1 + t) / (t * (t - 1)) for t in [0, 7]
    (0.5772156649015328, 1.6849490774528861, 1.9085532533153113, 1.0657674533070305, 0.30936904081789585,
     0.04551945532352758, 0.003094384964662275, 7.965681217161039e-05, 4.761124172650996e-07),
    (1.0, 3.343984862754382, 4.458014582472118, 3.0395542733236454, 1.1342466762704189, 0.23118118637168486,
     0.0244301654665868, 0.0011960322452500677, 2.1635143843370966e-05, 8.18023717203365e-08),
)
_DIGAMMA_ROOT = (0.46163214496836236, -1.5522348162858677e-17)  # less 1, as a sum of two floats
_DIGAMMA = _Rational(  # digamma(1 + t) / (t - root) for t in [0, 7]
    (1.2503801375034054, 2.0124736595153814, 1.1837450001279166, 0.32393017877342145, 0.04304143298505072,
     0.002618933679769535, 6.085608667283155e-05, 3.3209118061464734e-07),
    (1.0, 2.293036280824122, 1.9123141362849387, 0.7577503906339917, 0.15342071634984686,
     0.01567446124289171, 0.0007392492797763248, 1.3012760458251673e-05, 4.868101831811221e-08),
)
_ERFINV_CENTRE = _Rational(  # erfinv(x) / x for w = -log(1 - x * x) in [0, 4]
    (0.8862269254527577, 0.34277531300868763, 0.08955847122060526, 0.01611767658814171,
     0.0020882893784933917, 0.00019560888066791156, 1.2265322046667798e-05, 4.006722883834005e-07),
    (1.0, 0.1249811343944542, 0.05530389174250261, 0.004714446760964661, 0.0008752122992762458,
     4.133323206105214e-05, 3.1728465032735863e-06, 1.88888065452402e-08),
)
_ERFINV_TAIL = _Rational(  # the same for sqrt(w) - 2 in [0, 4.1]
    (1.858779112427061, 2.832405754927212, 2.729904824307311, 2.1576419941112497, 1.2706553143656183,
     0.6765154523913586, 0.29140087003148096, 0.11418126225731962, 0.034892557676598185,
     0.01028823986320007, 0.0023470079219783456),
    (1.0, 1.0323911005782227, 0.9006351024970143, 0.6936465582345508, 0.32018493463841474,
     0.1848704075230143, 0.06326852048623142, 0.025325305834176415, 0.005755317461879444,
     0.0023414541432136638, 1.1080765149039143e-07),
)
# fmt: on


# The gamma function's family. Below 0 each is reflected, and below 1 it takes a step of its recurrence.


def _angle(x: Term) -> Term:
    """``pi * x``, less the nearest multiple of pi."""
    return (x - x.to("rint")) * math.pi


def _cotangent(x: Term) -> Term:
    """Of ``pi * x``. The cosine is taken as a sine, so that it is exactly 0 halfway between the poles."""
    return (math.pi / 2 - abs(_angle(x))).to("sin") / _angle(x).to("sin")


def stirling_error(x: Term) -> Term:
    """``gammaln(x)`` less Stirling's formula, for `x` of 8 or more."""
    inverse = 1 / x
    coefficients = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    return polynomial(inverse * inverse, coefficients) * inverse


def gammaln(x: Term) -> Term:
    y = (x < 0).select(1 - x, x)
    logarithm, t = y.to("log"), (y < 1).select(y, y - 1)
    near = t * (t - 1) * _GAMMALN.at(t) - (y < 1).select(logarithm, 0)
    far = (y - 0.5) * (logarithm - 1) + (stirling_error(y) + (math.log(2 * math.pi) - 1) / 2)
    right = (y < _ASYMPTOTIC).select(near, far)
    sine = abs(_angle(x).to("sin"))
    at_pole = (x > -math.inf).select(math.inf, x)
    left = (sine > 0).select(math.log(math.pi) - sine.to("log") - right, at_pole)
    return (x < 0).select(left, right)


def digamma(x: Term) -> Term:
    y = (x < 0).select(1 - x, x)
    inverse, t = 1 / y, (y < 1).select(y, y - 1)
    near = (t - _DIGAMMA_ROOT[0] - _DIGAMMA_ROOT[1]) * _DIGAMMA.at(t) - (y < 1).select(inverse, 0)
    series = polynomial(inverse * inverse, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    right = (y < _ASYMPTOTIC).select(near, y.to("log") - (series * inverse + 0.5) * inverse)
    left = (abs(_angle(x)) > 0).select(right - _cotangent(x) * math.pi, math.nan)
    return (x < 0).select(left, right)


def polygamma(n: int, x: Term) -> Term:
    """For `n` of 1 or more: Hurwitz's zeta function, by a few terms and the Euler-Maclaurin formula."""
    y = (x < 0).select(1 - x, x)
    inverse = 1 / (y + _ASYMPTOTIC)
    coefficients = [b * math.comb(2 * k + n - 1, n) / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    series = (polynomial(inverse * inverse, coefficients) * inverse + 0.5) * inverse + 1 / n
    zeta = series * inverse.to("power", n)
    for step in reversed(range(_ASYMPTOTIC)):
        zeta = zeta + (1 / (y + step)).to("power", n + 1)
    size = zeta * float(math.factorial(n))
    cotangent = _cotangent((x < 0).select(x, 0.5))
    poles = polynomial(cotangent, _slope_of_cotangent(n)) * math.pi ** (n + 1)
    sign = 1 if n % 2 else -1
    return (x < 0).select(poles * sign - size, size * sign)


def _slope_of_cotangent(n: int) -> list[float]:
    """The `n`-th derivative of ``cot(-x)``, as a polynomial in ``cot(-x)``, whose own is ``1 + cot**2``."""
    coefficients = [0.0, 1.0]
    for _ in range(n):
        slope = [power * each for power, each in enumerate(coefficients)][1:]
        coefficients = [a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    return coefficients


def betaln(a: Term, b: Term) -> Term:
    """Where one is large, ``gammaln(large) - gammaln(a + b)`` would cancel, so it is taken in one piece."""
    small, large = (a < b).select(a, b), (a < b).select(b, a)
    is_far = (large > _ASYMPTOTIC) & (small + large > _ASYMPTOTIC)
    x, step = is_far.select(large, _ASYMPTOTIC), is_far.select(small, 0)
    far = (stirling_error(x) - stirling_error(x + step)) + (step - (x - 0.5) * (step / x).to("log1p"))
    far = (x < math.inf).select(far, 0) - step * (x + step).to("log")
    near = small.to("equal", 0).select(0, large.to("gammaln") - (a + b).to("gammaln"))
    return small.to("gammaln") + is_far.select(far, near)


# The error function's family.


def erfinv(x: Term) -> Term:
    w = -((1 - x) * (x + 1)).to("log")
    ratio = (w < 4).select(_ERFINV_CENTRE.at(w), _ERFINV_TAIL.at(w.to("sqrt") - 2))
    return x * w.to("equal", math.inf).select(math.inf, ratio)


def _fraction(x: Term) -> Term:
    """Laplace's continued fraction: the `k` in ``erfcx(x) == 1 / (sqrt(pi) * (x + k))``, for a large `x`."""
    x = (x > _ERFC_UNDERFLOWS).select(x, _ERFC_UNDERFLOWS)
    k = 3 / x
    for numerator in (2.5, 2, 1.5, 1, 0.5):
        k = numerator / (x + k)
    return k


def erfcx(x: Term) -> Term:
    far = (1 / ROOT_PI) / (x + _fraction(x))
    return (x > _ERFC_UNDERFLOWS).select(far, (x * x).to("exp") * x.to("erfc"))


def erfcx_slope(x: Term) -> Term:
    z = x.to("erfcx")
    return (x > _ERFC_UNDERFLOWS).select(-z * _fraction(x), z * x - 1 / ROOT_PI) * 2


def log_ndtr(x: Term) -> Term:
    t = abs(x) * ROOT_HALF
    tail = t.to("erfc") * 0.5
    is_far = t > _ERFC_UNDERFLOWS
    left = is_far.select((0.5 / ROOT_PI) / (t + _fraction(t)), tail).to("log") - is_far.select(t * t, 0)
    return (x < 0).select(left, (-tail).to("log1p"))


def log_ndtr_slope(x: Term) -> Term:
    """The density over the distribution function, both of which underflow in the left tail."""
    left, right = (x < 0).select(x, 0) * ROOT_HALF, (x < 0).select(0, x) * ROOT_HALF
    ratio = (x < 0).select(1 / (-left).to("erfcx"), (-right * right).to("exp") / (-right).to("erfc"))
    return ratio * math.sqrt(2 / math.pi)


# Logarithms.


def logit(p: Term) -> Term:
    is_central = abs(p - 0.5) < 0.25
    logarithm = (p / (1 - p)).to("log")
    return is_central.select(((p * 2 - 1) / (1 - p)).to("log1p"), logarithm)


def log1mexp(x: Term) -> Term:
    return (x > -math.log(2)).select((-x.to("expm1")).to("log"), (-x.to("exp")).to("log1p"))
