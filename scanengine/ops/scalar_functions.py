"""The scalar functions, one row each: NumPy's meaning, C for both devices, and the derivative.

In the C, ``{0}``, ``{1}`` and ``{2}`` are the operands, ``{f}`` is the ``f`` of ``sinf`` and
``{t}`` is a type's suffix for the helpers of ``lowering/scalar.h``. A derivative is given the
cotangent, the result and the operands, and returns a term for each operand.

A row may have a formula over other rows in place of C, which ``passes/formulas.py`` expands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanengine.graph.dtypes import FLOAT64, SIGNED
from scanengine.graph.node import Array
from scanengine.ops import special
from scanengine.ops.terms import Term

Partials = Sequence[Term | None]


@dataclass(frozen=True)
class ScalarFunction:
    evaluate: Callable[..., Any]
    c: str
    derivative: Callable[..., Partials] | None = None
    """None where the function is flat wherever it is smooth."""
    c_integer: str | None = None
    """For integers, where that differs from `c`."""
    c_bool: str | None = None
    """For booleans, where that differs from the integers'."""
    is_predicate: bool = False
    formula: Callable[[Term], Term] | None = None
    """In place of `c`, for a function of one float. It and the derivative work in float64."""

    @property
    def arity(self) -> int:
        return 1 if self.formula else sum(f"{{{at}}}" in self.c for at in range(3))

    def c_for(self, kind: str) -> str:
        return (kind == "b" and self.c_bool) or (kind != "f" and self.c_integer) or self.c


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _power(x: Array, y: Array) -> Any:
    if x.dtype not in SIGNED:
        return np.power(x, y)
    # NumPy refuses negative integer powers. A kernel cannot, so they round toward zero.
    return np.where(y < 0, np.where(np.abs(x) == 1, np.power(x, y & 1), 0), np.power(x, np.maximum(y, 0)))


def _power_partials(g: Term, z: Term, x: Term, y: Term) -> Partials:
    # The two selections keep 0 * inf out of x**0 and 0**y.
    x_is_zero = x.to("equal", 0)
    lowered = x_is_zero.to("and", y.to("equal", 0)).select(1, y - 1)
    return g * y * x.to("power", lowered), g * z * x_is_zero.select(1, x).to("log")


def _extremum_partials(g: Term, z: Term, x: Term, y: Term) -> Partials:
    share = x.to("equal", y).select(g * 0.5, g)
    return x.to("equal", z).select(share, 0), y.to("equal", z).select(share, 0)


def _arctan2_partials(g: Term, z: Term, y: Term, x: Term) -> Partials:
    scale = g / (x * x + y * y)
    return scale * x, -scale * y


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Any]:
    return np.vectorize(function, otypes=[np.float64])


def _smooth(evaluate: Callable[..., Any], c_name: str, slope: Callable[[Term, Term], Term]) -> ScalarFunction:
    """A function of one float, whose `slope` is given the result and the operand."""
    return ScalarFunction(evaluate, c_name + "({0})", lambda g, z, x: [g * slope(z, x)])


def _inverse(evaluate: Callable[..., Any], c_name: str, run: Callable[[Term, Term], Term]) -> ScalarFunction:
    """Like `_smooth`, for a slope of ``1 / run``."""
    return ScalarFunction(evaluate, c_name + "({0})", lambda g, z, x: [g / run(z, x)])


def _by_formula(formula: Callable[[Term], Term], slope: Callable[[Term], Term]) -> ScalarFunction:
    """`slope` is not given the result, which has been rounded."""

    def evaluate(x: Array) -> Any:
        with np.errstate(all="ignore"):
            return formula(
                Term(np.asarray(x, FLOAT64), lambda name, *xs: FUNCTIONS[name].evaluate(*xs))
            ).value

    return ScalarFunction(evaluate, "", lambda g, z, x: [g * slope(x)], formula=formula)


def _erfinv_slope(x: Term) -> Term:
    z = x.to("erfinv")
    return (z * z).to("exp") / _TWO_OVER_ROOT_PI


def _predicate(evaluate: Callable[..., Any], c: str) -> ScalarFunction:
    return ScalarFunction(evaluate, c, is_predicate=True)


def _rounding(evaluate: Callable[..., Any], c_name: str) -> ScalarFunction:
    return ScalarFunction(evaluate, c_name + "{f}({0})", c_integer="{0}")


_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

FUNCTIONS: dict[str, ScalarFunction] = {
    "cast": ScalarFunction(np.asarray, "{0}", lambda g, z, x: [g]),
    "where": ScalarFunction(
        np.where, "{0} ? {1} : {2}", lambda g, z, c, x, y: [None, c.select(g, 0), c.select(0, g)]
    ),
    # Arithmetic.
    "add": ScalarFunction(np.add, "{0} + {1}", lambda g, z, x, y: [g, g], c_bool="{0} | {1}"),
    "subtract": ScalarFunction(np.subtract, "{0} - {1}", lambda g, z, x, y: [g, -g]),
    "multiply": ScalarFunction(np.multiply, "{0} * {1}", lambda g, z, x, y: [g * y, g * x]),
    "divide": ScalarFunction(np.divide, "{0} / {1}", lambda g, z, x, y: [(q := g / y), -q * z]),
    "negative": ScalarFunction(np.negative, "-{0}", lambda g, z, x: [-g]),
    "floor_divide": ScalarFunction(np.floor_divide, "se_floor_divide_{t}({0}, {1})"),
    "remainder": ScalarFunction(
        np.remainder, "se_remainder_{t}({0}, {1})", lambda g, z, x, y: [g, -g * x.to("floor_divide", y)]
    ),
    "power": ScalarFunction(_power, "pow{f}({0}, {1})", _power_partials, c_integer="se_power_{t}({0}, {1})"),
    "absolute": ScalarFunction(
        np.absolute, "fabs{f}({0})", lambda g, z, x: [g * x.to("sign")], c_integer="{0} < 0 ? -{0} : {0}"
    ),
    "sign": ScalarFunction(np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"),
    "maximum": ScalarFunction(np.maximum, "({0} > {1}) | ({0} != {0}) ? {0} : {1}", _extremum_partials),
    "minimum": ScalarFunction(np.minimum, "({0} < {1}) | ({0} != {0}) ? {0} : {1}", _extremum_partials),
    "floor": _rounding(np.floor, "floor"),
    "ceil": _rounding(np.ceil, "ceil"),
    "trunc": _rounding(np.trunc, "trunc"),
    "rint": ScalarFunction(np.rint, "rint{f}({0})"),
    # Smooth functions of floats.
    "exp": _smooth(np.exp, "se_exp_{t}", lambda z, x: z),
    "exp2": _smooth(np.exp2, "exp2{f}", lambda z, x: z * math.log(2)),
    "expm1": _smooth(np.expm1, "expm1{f}", lambda z, x: x.to("exp")),
    "log": _inverse(np.log, "se_log_{t}", lambda z, x: x),
    "log2": _inverse(np.log2, "log2{f}", lambda z, x: x * math.log(2)),
    "log10": _inverse(np.log10, "log10{f}", lambda z, x: x * math.log(10)),
    "log1p": _inverse(np.log1p, "se_log1p_{t}", lambda z, x: x + 1),
    "sqrt": _inverse(np.sqrt, "sqrt{f}", lambda z, x: z * 2),
    "cbrt": _inverse(np.cbrt, "cbrt{f}", lambda z, x: z * z * 3),
    "sin": _smooth(np.sin, "sin{f}", lambda z, x: x.to("cos")),
    "cos": _smooth(np.cos, "cos{f}", lambda z, x: -x.to("sin")),
    "tan": _smooth(np.tan, "tan{f}", lambda z, x: z * z + 1),
    "sinh": _smooth(np.sinh, "sinh{f}", lambda z, x: x.to("cosh")),
    "cosh": _smooth(np.cosh, "cosh{f}", lambda z, x: x.to("sinh")),
    "tanh": _smooth(np.tanh, "se_tanh_{t}", lambda z, x: 1 - z * z),
    "arcsin": _inverse(np.arcsin, "asin{f}", lambda z, x: (1 - x * x).to("sqrt")),
    "arccos": _inverse(np.arccos, "acos{f}", lambda z, x: -(1 - x * x).to("sqrt")),
    "arctan": _inverse(np.arctan, "atan{f}", lambda z, x: x * x + 1),
    "arcsinh": _inverse(np.arcsinh, "asinh{f}", lambda z, x: x.to("hypot", 1)),
    "arccosh": _inverse(np.arccosh, "acosh{f}", lambda z, x: (x * x - 1).to("sqrt")),
    "arctanh": _inverse(np.arctanh, "atanh{f}", lambda z, x: 1 - x * x),
    "arctan2": ScalarFunction(np.arctan2, "atan2{f}({0}, {1})", _arctan2_partials),
    "hypot": ScalarFunction(np.hypot, "hypot{f}({0}, {1})", lambda g, z, x, y: [g * x / z, g * y / z]),
    "erf": _smooth(_from_math(math.erf), "erf{f}", lambda z, x: (-x * x).to("exp") * _TWO_OVER_ROOT_PI),
    "erfc": _smooth(_from_math(math.erfc), "erfc{f}", lambda z, x: (-x * x).to("exp") * -_TWO_OVER_ROOT_PI),
    "sigmoid": _smooth(_sigmoid, "se_sigmoid_{t}", lambda z, x: z * (1 - z)),
    "softplus": _smooth(lambda x: np.logaddexp(x, 0), "se_softplus_{t}", lambda z, x: x.to("sigmoid")),
    "gammaln": _by_formula(special.gammaln, lambda x: x.to("digamma")),
    "digamma": _by_formula(special.digamma, lambda x: special.polygamma(1, x)),
    "erfinv": _by_formula(special.erfinv, _erfinv_slope),
    "erfcx": _by_formula(special.erfcx, special.erfcx_slope),
    "log_ndtr": _by_formula(special.log_ndtr, special.log_ndtr_slope),
    "logit": _by_formula(special.logit, lambda x: 1 / (x * (1 - x))),
    "log1mexp": _by_formula(special.log1mexp, lambda x: -x.to("exp") / abs(x.to("expm1"))),
    # Comparisons and bits.
    "equal": _predicate(np.equal, "{0} == {1}"),
    "not_equal": _predicate(np.not_equal, "{0} != {1}"),
    "less": _predicate(np.less, "{0} < {1}"),
    "less_equal": _predicate(np.less_equal, "{0} <= {1}"),
    "and": ScalarFunction(np.bitwise_and, "{0} & {1}"),
    "or": ScalarFunction(np.bitwise_or, "{0} | {1}"),
    "xor": ScalarFunction(np.bitwise_xor, "{0} ^ {1}"),
    "invert": ScalarFunction(np.invert, "~{0}", c_bool="!{0}"),
    "left_shift": ScalarFunction(np.left_shift, "se_left_shift_{t}({0}, {1})"),
    "right_shift": ScalarFunction(np.right_shift, "se_right_shift_{t}({0}, {1})"),
}
