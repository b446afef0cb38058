"""Comparing and summing floats that may be NaN or infinite."""

from __future__ import annotations

from typing import Any

from scanengine.graph.dtypes import DTYPES, compute_dtype
from scanengine.tensor._convert import TensorLike, operand, to_dtype
from scanengine.tensor._elementwise import (
    absolute,
    cast,
    equal,
    isfinite,
    isinf,
    isnan,
    positive,
    subtract,
    where,
)
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._reductions import mean
from scanengine.tensor._variable import TensorVariable


def isclose(
    a: TensorLike, b: TensorLike, rtol: TensorLike = 1e-05, atol: TensorLike = 1e-08, equal_nan: bool = False
) -> TensorVariable:
    """Whether ``abs(a - b) <= atol + rtol * abs(b)``. An infinity is close only to itself."""
    a, b = operand(a), operand(b)
    b = b if b._value.is_float else b * 1.0
    is_close = (absolute(subtract(a, b)) <= atol + rtol * absolute(b)) & isfinite(b) | equal(a, b)
    result: TensorVariable = is_close | isnan(a) & isnan(b) if equal_nan else is_close
    return result


def nan_to_num(
    x: TensorLike,
    copy: bool = True,
    nan: TensorLike = 0.0,
    posinf: TensorLike = None,
    neginf: TensorLike = None,
) -> TensorVariable:
    """`x` with numbers in place of NaN and the infinities, for which the default is the dtype's extremes."""
    if not copy:
        raise ValueError("a variable cannot be changed, so nan_to_num always gives a copy")
    x = operand(x)
    if not x._value.is_float:
        return positive(x)
    limits = DTYPES[x._value.dtype]
    high, low = limits.most if posinf is None else posinf, limits.least if neginf is None else neginf
    finite = where(isinf(x) & (x > 0), high, where(isinf(x), low, x))
    return where(isnan(x), nan, finite).astype(x.dtype)


@hints_keywords
def nansum(x: TensorLike, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> TensorVariable:
    """`sum`, without the NaNs, whose gradient is 0."""
    x = operand(x)
    return (where(isnan(x), 0, x) if x._value.is_float else x).sum(axis, dtype, keepdims)


@hints_keywords
def nanmean(x: TensorLike, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> TensorVariable:
    """`mean`, without the NaNs, whose gradient is 0. It is NaN where there is nothing else."""
    x = operand(x)
    if not x._value.is_float:
        return mean(x, axis, dtype, keepdims)
    result = to_dtype(dtype or x.dtype)
    total = nansum(x, axis, compute_dtype(result), keepdims)
    return cast(total / (~isnan(x)).sum(axis, keepdims=keepdims).astype(total.dtype), result)
