"""Reductions, and the softmaxes that are built on them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import BOOL, FLOATS, INDEX, INTEGERS, SIGNED, DType, compute_dtype
from scanengine.graph.node import Value
from scanengine.ops.annotations import stop_gradient
from scanengine.ops.elementwise import add, cast, elementwise, multiply, where
from scanengine.ops.leaves import from_size, iota
from scanengine.ops.movement import reshape
from scanengine.ops.reduce import reduce
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, finish, operand, to_axes, to_dtype
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._variable import TensorVariable


class _Reduction:
    """An operand and its axes. Intermediate results keep those axes, with length 1."""

    def __init__(self, name: str, x: TensorLike, axis: Any) -> None:
        self.x = operand(x)._value
        self.checks = Checks(name, self.x)
        self.axes = to_axes(self.checks, axis, self.x.ndim)

    def over(self, kind: str, x: Value) -> Value:
        return reduce(kind, x, self.axes)

    def average(self, x: Value, fewer: int = 0) -> Value:
        count = algebra.shorten(algebra.product(self.x.shape[axis] for axis in self.axes), fewer)
        return elementwise("divide", self.over("sum", x), cast(from_size(count), x.dtype))

    def best(self, kind: str) -> Value:
        for axis in self.axes:
            self.checks.forbid(1 - algebra.differ(self.x.shape[axis], 0), Code.EMPTY_REDUCTION, (), [axis])
        return self.over(kind, self.x)

    def as_float(self, dtype: Any = None) -> tuple[Value, DType]:
        """The operand in the dtype to work in, and the dtype of the result."""
        result = to_dtype(dtype or (self.x.dtype if self.x.is_float else "float64"))
        return cast(self.x, compute_dtype(result)), result

    def finish(self, result: Value, keepdims: bool) -> TensorVariable:
        kept = [size for axis, size in enumerate(result.shape) if keepdims or axis not in self.axes]
        return finish(self.checks, reshape(result, kept))


def accumulated(x: Value, dtype: Any) -> Value:
    default = x.dtype if x.is_float else np.dtype("uint64") if x.dtype in INTEGERS - SIGNED else INDEX
    return cast(x, default if dtype is None else to_dtype(dtype))


@hints_keywords
def sum(x: TensorLike, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> TensorVariable:
    reduction = _Reduction("sum", x, axis)
    return reduction.finish(reduction.over("sum", accumulated(reduction.x, dtype)), keepdims)


@hints_keywords
def prod(x: TensorLike, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> TensorVariable:
    reduction = _Reduction("prod", x, axis)
    return reduction.finish(reduction.over("prod", accumulated(reduction.x, dtype)), keepdims)


@hints_keywords
def mean(x: TensorLike, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> TensorVariable:
    reduction = _Reduction("mean", x, axis)
    value, result = reduction.as_float(dtype if dtype is not None and to_dtype(dtype) in FLOATS else None)
    return reduction.finish(
        cast(reduction.average(value), result if dtype is None else to_dtype(dtype)), keepdims
    )


def _spread(name: str, x: TensorLike, axis: Any, dtype: Any, ddof: int, keepdims: bool) -> TensorVariable:
    reduction = _Reduction(name, x, axis)
    value, result = reduction.as_float(dtype)
    centred = elementwise("subtract", value, reduction.average(value))
    variance = reduction.average(
        multiply(centred, centred), int(ddof) if isinstance(ddof, np.integer) else ddof
    )
    return reduction.finish(
        cast(elementwise("sqrt", variance) if name == "std" else variance, result), keepdims
    )


@hints_keywords
def var(
    x: TensorLike, axis: Any = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False
) -> TensorVariable:
    return _spread("var", x, axis, dtype, ddof, keepdims)


@hints_keywords
def std(
    x: TensorLike, axis: Any = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False
) -> TensorVariable:
    return _spread("std", x, axis, dtype, ddof, keepdims)


@hints_keywords
def max(x: TensorLike, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    """The largest element. Those that tie share the gradient equally."""
    reduction = _Reduction("max", x, axis)
    return reduction.finish(reduction.best("max"), keepdims)


@hints_keywords
def min(x: TensorLike, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    """The smallest element. Those that tie share the gradient equally."""
    reduction = _Reduction("min", x, axis)
    return reduction.finish(reduction.best("min"), keepdims)


def _position_of(kind: str, x: TensorLike, axis: Any, keepdims: bool) -> TensorVariable:
    reduction = _Reduction("arg" + kind, x, axis)
    value = reduction.x
    is_best = elementwise("equal", value, reduction.best(kind))
    if value.is_float:
        is_best = elementwise("or", is_best, elementwise("not_equal", value, value))
    shape = [size if each in reduction.axes else 1 for each, size in enumerate(value.shape)]
    count = algebra.product(shape)
    return reduction.finish(
        reduction.over("min", where(is_best, reshape(iota(count), shape), from_size(count))), keepdims
    )


@hints_keywords
def argmax(x: TensorLike, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    """The position of the first largest element, or of the first NaN."""
    return _position_of("max", x, axis, keepdims)


@hints_keywords
def argmin(x: TensorLike, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    """The position of the first smallest element, or of the first NaN."""
    return _position_of("min", x, axis, keepdims)


@hints_keywords
def all(x: TensorLike, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    reduction = _Reduction("all", x, axis)
    return reduction.finish(reduction.over("min", cast(reduction.x, BOOL)), keepdims)


@hints_keywords
def any(x: TensorLike, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    reduction = _Reduction("any", x, axis)
    return reduction.finish(reduction.over("max", cast(reduction.x, BOOL)), keepdims)


def _shift(reduction: _Reduction, x: Value) -> Value:
    """What to subtract so that `exp` cannot overflow. It cancels, so no gradient goes through it."""
    largest = stop_gradient(reduction.over("max", x))
    return where(elementwise("less", elementwise("absolute", largest), math.inf), largest, 0)


@hints_keywords
def logsumexp(x: TensorLike, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    """``log(sum(exp(x)))`` without overflow. Where every term is ``-inf``, the gradient is 0."""
    reduction = _Reduction("logsumexp", x, axis)
    value, result = reduction.as_float()
    shift = _shift(reduction, value)
    total = reduction.over("sum", elementwise("exp", elementwise("subtract", value, shift)))
    is_empty = elementwise("equal", total, 0)
    logarithm = add(elementwise("log", where(is_empty, 1, total)), shift)
    return reduction.finish(cast(where(is_empty, -math.inf, logarithm), result), keepdims)


def _normalised(name: str, x: TensorLike, axis: Any) -> TensorVariable:
    reduction = _Reduction(name, x, axis)
    value, result = reduction.as_float()
    shifted = elementwise("subtract", value, stop_gradient(reduction.over("max", value)))
    weights = elementwise("exp", shifted)
    total = reduction.over("sum", weights)
    if name == "softmax":
        return reduction.finish(cast(elementwise("divide", weights, total), result), True)
    return reduction.finish(cast(elementwise("subtract", shifted, elementwise("log", total)), result), True)


@hints_keywords
def softmax(x: TensorLike, axis: Any = -1) -> TensorVariable:
    """``exp(x) / sum(exp(x))`` along `axis`, without overflow."""
    return _normalised("softmax", x, axis)


@hints_keywords
def log_softmax(x: TensorLike, axis: Any = -1) -> TensorVariable:
    """``x - logsumexp(x)`` along `axis`."""
    return _normalised("log_softmax", x, axis)
