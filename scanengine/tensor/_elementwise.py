"""Elementwise functions, with NumPy's broadcasting and result dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scanengine.graph.dtypes import BOOL, FLOATS, INDEX, INTEGERS, SIGNED, STORAGE_ONLY, DType, integer_range
from scanengine.ops import elementwise as primitives
from scanengine.ops.elementwise import elementwise
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import (
    TensorLike,
    as_tensor,
    common_dtype,
    converted,
    finish,
    holds_variables,
    literal_in,
    number_in,
    operand,
    promotion_types,
    to_dtype,
)
from scanengine.tensor._narrowing import fitting, warn
from scanengine.tensor._variable import TensorVariable

Unary = Callable[[TensorLike], TensorVariable]
Binary = Callable[[TensorLike, TensorLike], TensorVariable]


def _apply(name: str, function: str, operands: list[TensorVariable], dtypes: list[DType]) -> TensorVariable:
    checks = Checks(name, *(x._value for x in operands))
    values = [converted(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    result = elementwise(function, *checks.broadcast(values))
    is_weak = all(x._weak for x in operands[function == "where" :]) and not result.ndim
    return finish(checks, result, weak=is_weak)


def _kept_finite(x: TensorVariable, dtype: DType) -> TensorVariable:
    """``h / n`` is 0 if the integer `n` becomes an infinity. NumPy warns of that, which a kernel cannot."""
    if not x._weak or x._value.is_float:
        return x
    if (number := number_in(x)) is None:
        return TensorVariable(fitting(x._value, dtype), weak=True)
    if abs(number) > integer_range(dtype)[1]:
        warn(f"overflow: {number} is an infinity in {dtype}; cast the other operand to float32")
    return x


def _like_ufunc(ufunc: np.ufunc, function: str | None = None) -> Callable[..., TensorVariable]:
    """The scalar `function` with the dtypes of `ufunc`, which is by default its namesake."""
    function = function or ufunc.__name__

    def call(*arguments: TensorLike) -> TensorVariable:
        if len(arguments) != ufunc.nin:
            raise TypeError(f"{function} takes {ufunc.nin} operand(s), but was given {len(arguments)}")
        operands = [operand(x) for x in arguments]
        try:
            *dtypes, _ = ufunc.resolve_dtypes((*promotion_types(operands), None))
        except TypeError:
            raise TypeError(
                f"{function} is not defined for {' and '.join(x.dtype for x in operands)}"
            ) from None
        if dtypes[0] in STORAGE_ONLY and function not in ("minimum", "maximum"):
            operands = [_kept_finite(x, dtypes[0]) for x in operands]
        return _apply(function, function, operands, dtypes)

    call.__name__ = call.__qualname__ = function
    call.__doc__ = f"Elementwise ``{function}``."
    return call


add: Binary = _like_ufunc(np.add)
subtract: Binary = _like_ufunc(np.subtract)
multiply: Binary = _like_ufunc(np.multiply)
divide: Binary = _like_ufunc(np.divide)
floor_divide: Binary = _like_ufunc(np.floor_divide)
remainder: Binary = _like_ufunc(np.remainder)
maximum: Binary = _like_ufunc(np.maximum)
minimum: Binary = _like_ufunc(np.minimum)
arctan2: Binary = _like_ufunc(np.arctan2)
hypot: Binary = _like_ufunc(np.hypot)
bitwise_and: Binary = _like_ufunc(np.bitwise_and, "and")
bitwise_or: Binary = _like_ufunc(np.bitwise_or, "or")
bitwise_xor: Binary = _like_ufunc(np.bitwise_xor, "xor")
left_shift: Binary = _like_ufunc(np.left_shift)
right_shift: Binary = _like_ufunc(np.right_shift)
_power: Binary = _like_ufunc(np.power)

negative: Unary = _like_ufunc(np.negative)
absolute: Unary = _like_ufunc(np.absolute)
sign: Unary = _like_ufunc(np.sign)
invert: Unary = _like_ufunc(np.invert)
floor: Unary = _like_ufunc(np.floor)
ceil: Unary = _like_ufunc(np.ceil)
trunc: Unary = _like_ufunc(np.trunc)
rint: Unary = _like_ufunc(np.rint)
exp: Unary = _like_ufunc(np.exp)
exp2: Unary = _like_ufunc(np.exp2)
expm1: Unary = _like_ufunc(np.expm1)
log: Unary = _like_ufunc(np.log)
log2: Unary = _like_ufunc(np.log2)
log10: Unary = _like_ufunc(np.log10)
log1p: Unary = _like_ufunc(np.log1p)
sqrt: Unary = _like_ufunc(np.sqrt)
cbrt: Unary = _like_ufunc(np.cbrt)
sin: Unary = _like_ufunc(np.sin)
cos: Unary = _like_ufunc(np.cos)
tan: Unary = _like_ufunc(np.tan)
sinh: Unary = _like_ufunc(np.sinh)
cosh: Unary = _like_ufunc(np.cosh)
tanh: Unary = _like_ufunc(np.tanh)
arcsin: Unary = _like_ufunc(np.arcsin)
arccos: Unary = _like_ufunc(np.arccos)
arctan: Unary = _like_ufunc(np.arctan)
arcsinh: Unary = _like_ufunc(np.arcsinh)
arccosh: Unary = _like_ufunc(np.arccosh)
arctanh: Unary = _like_ufunc(np.arctanh)
erf: Unary = _like_ufunc(np.exp, "erf")
erfc: Unary = _like_ufunc(np.exp, "erfc")
sigmoid: Unary = _like_ufunc(np.exp, "sigmoid")
softplus: Unary = _like_ufunc(np.exp, "softplus")


def compared_as(a: TensorVariable, b: TensorVariable) -> DType:
    """A dtype in which `a` and `b` compare exactly, unless one is uint64 and the other negative."""
    dtypes = [a._value.dtype, b._value.dtype]
    if FLOATS.intersection(dtypes):
        return common_dtype([a, b])
    if np.dtype("uint64") in dtypes:
        return np.dtype("uint64")
    dtype = common_dtype([a, b])
    fits = (not x._weak or (literal_in(x) is not None and 0 <= int(x) < 128) for x in (a, b))
    return dtype if all(fits) else INDEX


def _comparison(name: str, function: str, *, swapped: bool = False) -> Binary:
    def compare(x: TensorLike, y: TensorLike) -> TensorVariable:
        written = [operand(x), operand(y)]
        a, b = written[::-1] if swapped else written
        dtype = compared_as(a, b)
        checks = Checks(name, *(each._value for each in written))
        if dtype != "uint64" or SIGNED.isdisjoint([a._value.dtype, b._value.dtype]):
            return finish(
                checks, elementwise(function, *checks.broadcast([converted(a, dtype), converted(b, dtype)]))
            )
        # A negative number is below every unsigned one, and must not wrap around.
        signed = int(b._value.dtype in SIGNED)
        values = checks.broadcast([a._value, b._value])
        as_unsigned = elementwise(function, *(primitives.cast(v, dtype) for v in values))
        if_negative = function == "not_equal" or (function != "equal" and signed == 0)
        return finish(
            checks, elementwise("where", elementwise("less", values[signed], 0), if_negative, as_unsigned)
        )

    compare.__name__ = compare.__qualname__ = name
    compare.__doc__ = f"Elementwise ``{name}``."
    return compare


equal = _comparison("equal", "equal")
not_equal = _comparison("not_equal", "not_equal")
less = _comparison("less", "less")
less_equal = _comparison("less_equal", "less_equal")
greater = _comparison("greater", "less", swapped=True)
greater_equal = _comparison("greater_equal", "less_equal", swapped=True)


def cast(x: TensorLike, dtype: Any) -> TensorVariable:
    """`x` as `dtype`. As with NumPy's ``astype``, an integer that does not fit wraps around."""
    x, dtype = operand(x), to_dtype(dtype)
    return TensorVariable(primitives.cast(x._value, dtype) if number_in(x) is None else converted(x, dtype))


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> TensorVariable:
    """`x` where `condition` is not zero, else `y`. Both are computed, but no gradient reaches the other."""
    operands = [operand(each) for each in (condition, x, y)]
    dtype = common_dtype(operands[1:])
    return _apply("where", "where", operands, [BOOL, dtype, dtype])


def power(x: TensorLike, y: TensorLike) -> TensorVariable:
    """Elementwise ``x ** y``."""
    if type(y) is float and y == 0.5:  # NumPy takes the root too, which differs from `pow` at -0.0 and -inf
        base = operand(x)
        return _apply("power", "sqrt", [base], [common_dtype([base, operand(y)])])
    result = _power(x, y)
    if not result._value.is_float and not holds_variables(y) and np.any(np.less(y, 0)):
        raise ValueError("integers to negative integer powers are not allowed; cast to a float first")
    return result


def positive(x: TensorLike) -> TensorVariable:
    return as_tensor(x).copy()


def square(x: TensorLike) -> TensorVariable:
    x = operand(x)
    x = cast(x, "int8") if x.dtype == "bool" else x
    return multiply(x, x)


def reciprocal(x: TensorLike) -> TensorVariable:
    """``1 / x``, as a float."""
    return divide(1, x)


def round(x: TensorLike, decimals: int = 0) -> TensorVariable:
    """Round half to even."""
    x = operand(x)
    if not x._value.is_float and decimals >= 0:
        return positive(x)
    scale = 10.0 ** abs(decimals)
    rounded = rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale if decimals else rint(x)
    return cast(rounded, x.dtype)


def clip(
    x: TensorLike,
    a_min: TensorLike = None,
    a_max: TensorLike = None,
    *,
    min: TensorLike = None,
    max: TensorLike = None,
) -> TensorVariable:
    """Limit `x` to an interval. On its ends the gradient goes to `x`."""
    result = positive(x)
    for bound, is_beyond in ((a_min, less), (min, less), (a_max, greater), (max, greater)):
        if bound is not None:
            bound = _within_reach(operand(bound), result, is_lower=is_beyond is less)
            takes_bound = is_beyond(result, bound)
            if (number := literal_in(bound)) is None or math.isnan(number):
                takes_bound = takes_bound | isnan(bound)
            result = where(takes_bound, bound, result)
    return result


def _within_reach(bound: TensorVariable, x: TensorVariable, *, is_lower: bool) -> TensorVariable:
    """A weak integer `bound` that no element of `x` can pass need not fit their dtype."""
    dtype = x._value.dtype
    if not bound._weak or bound._value.dtype not in SIGNED or dtype not in INTEGERS or dtype == INDEX:
        return bound
    low, high = integer_range(dtype)
    limit = low if is_lower else min(high, integer_range(INDEX)[1])
    if (number := literal_in(bound)) is not None:
        return operand(max(number, limit) if is_lower else min(number, limit))
    return maximum(bound, limit) if is_lower else minimum(bound, limit)


def relu(x: TensorLike, alpha: TensorLike = 0) -> TensorVariable:
    """``x`` where it is positive, and ``alpha * x`` elsewhere."""
    is_plain = not isinstance(alpha, TensorVariable | np.ndarray) and alpha == 0
    return where(less_equal(x, 0), 0 if is_plain else multiply(alpha, x), x)


def logaddexp(x: TensorLike, y: TensorLike) -> TensorVariable:
    """``log(exp(x) + exp(y))``, without overflow."""
    x, y = operand(x), operand(y)
    *dtypes, _ = np.logaddexp.resolve_dtypes((*promotion_types([x, y]), None))
    x, y = (each if each._weak else cast(each, dtype) for each, dtype in zip((x, y), dtypes, strict=True))
    # Selecting, where abs and maximum would do for the value, keeps every derivative right at a tie.
    x_leads = greater(x, y)
    larger, smaller = where(x_leads, x, y), where(x_leads, y, x)
    return larger + softplus(where(isinf(larger) & equal(x, y), 0, smaller - larger))


def isnan(x: TensorLike) -> TensorVariable:
    x = operand(x)
    return not_equal(x, x)


def isinf(x: TensorLike) -> TensorVariable:
    return equal(absolute(x), math.inf)


def isfinite(x: TensorLike) -> TensorVariable:
    return less(absolute(x), math.inf)


def logical_not(x: TensorLike) -> TensorVariable:
    return invert(cast(x, BOOL))


def logical_and(x: TensorLike, y: TensorLike) -> TensorVariable:
    return bitwise_and(cast(x, BOOL), cast(y, BOOL))


def logical_or(x: TensorLike, y: TensorLike) -> TensorVariable:
    return bitwise_or(cast(x, BOOL), cast(y, BOOL))


def logical_xor(x: TensorLike, y: TensorLike) -> TensorVariable:
    return bitwise_xor(cast(x, BOOL), cast(y, BOOL))
