"""SciPy's special functions. They work in float64, and round once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from scanengine.graph.dtypes import as_float
from scanengine.graph.node import Value
from scanengine.ops import special
from scanengine.ops.elementwise import elementwise, in_float64
from scanengine.ops.terms import Term
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, common_dtype, converted, finish, operand
from scanengine.tensor._variable import TensorVariable


def _begin(name: str, *given: TensorLike) -> tuple[Checks, list[Value], bool]:
    """The operands in the dtype of the result, which for integers is at least float32, and if it is weak."""
    operands = [operand(x) for x in given]
    checks = Checks(name, *(x._value for x in operands))
    dtype = as_float(common_dtype(operands))
    values = checks.broadcast([converted(x, dtype) for x in operands])
    return checks, values, all(x._weak and not x.ndim for x in operands)


def _row(function: str, x: TensorLike) -> TensorVariable:
    checks, [value], is_weak = _begin(function, x)
    return finish(checks, elementwise(function, value), weak=is_weak)


def _formula(name: str, formula: Callable[..., Term], *given: TensorLike) -> TensorVariable:
    checks, values, is_weak = _begin(name, *given)
    return finish(checks, in_float64(formula, values, values[0].dtype), weak=is_weak)


def gammaln(x: TensorLike) -> TensorVariable:
    """``log(abs(gamma(x)))``."""
    return _row("gammaln", x)


def digamma(x: TensorLike) -> TensorVariable:
    """The derivative of `gammaln`."""
    return _row("digamma", x)


def polygamma(n: int, x: TensorLike) -> TensorVariable:
    """The `n`-th derivative of `digamma`, for a Python integer `n` from 0 to 100."""
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"the order of polygamma comes first, and is a Python integer, not {n!r}") from None
    if not 0 <= n <= special.MAX_POLYGAMMA_ORDER:
        raise ValueError(f"the order of polygamma must be from 0 to {special.MAX_POLYGAMMA_ORDER}, not {n}")
    return _formula("polygamma", functools.partial(special.polygamma, n), x) if n else digamma(x)


def betaln(a: TensorLike, b: TensorLike) -> TensorVariable:
    """``gammaln(a) + gammaln(b) - gammaln(a + b)``, which keeps its digits where one is large."""
    return _formula("betaln", special.betaln, a, b)


def erfinv(x: TensorLike) -> TensorVariable:
    """The inverse of `erf`."""
    return _row("erfinv", x)


def erfcx(x: TensorLike) -> TensorVariable:
    """``exp(x * x) * erfc(x)``, without underflow."""
    return _row("erfcx", x)


def ndtr(x: TensorLike) -> TensorVariable:
    """The standard normal distribution function."""
    return _formula("ndtr", lambda x: (x * -special.ROOT_HALF).to("erfc") * 0.5, x)


def log_ndtr(x: TensorLike) -> TensorVariable:
    """``log(ndtr(x))``, which keeps its digits in both tails."""
    return _row("log_ndtr", x)


def logit(p: TensorLike) -> TensorVariable:
    """``log(p / (1 - p))``, the inverse of `sigmoid`."""
    return _row("logit", p)


def log1mexp(x: TensorLike) -> TensorVariable:
    """``log(1 - exp(x))``, for `x` of 0 or less."""
    return _row("log1mexp", x)


def _times_logarithm(name: str, x: TensorLike, y: TensorLike, logarithm: str, pole: float) -> TensorVariable:
    checks, values, is_weak = _begin(name, x, y)
    factor, argument = (Term(each, elementwise) for each in values)
    # A finite logarithm stays, because it is the slope in the factor.
    is_not_finite = argument.to("less_equal", pole).to("or", argument.to("equal", math.inf))
    argument = (factor.to("equal", 0) & is_not_finite).select(pole + 1, argument)
    return finish(checks, (factor * argument.to(logarithm)).value, weak=is_weak)


def xlogy(x: TensorLike, y: TensorLike) -> TensorVariable:
    """``x * log(y)``, which is 0 where `x` is 0, unless `y` is NaN."""
    return _times_logarithm("xlogy", x, y, "log", 0)


def xlog1py(x: TensorLike, y: TensorLike) -> TensorVariable:
    """``x * log1p(y)``, which is 0 where `x` is 0, unless `y` is NaN."""
    return _times_logarithm("xlog1py", x, y, "log1p", -1)
