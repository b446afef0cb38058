"""Running combinations along an axis. All but `cumsum` are loops, whose gradients divide by nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from scanengine.graph.dtypes import FLOAT64, compute_dtype
from scanengine.graph.node import Value
from scanengine.graph.sizes import Size, product
from scanengine.ops.elementwise import cast, elementwise, multiply, where
from scanengine.ops.iteration import Advanced, iterate
from scanengine.ops.movement import full, move_axes, reshape
from scanengine.ops.reduce import cumsum_along, identity_of
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, finish, operand, to_axis
from scanengine.tensor._elementwise import logaddexp
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._reductions import accumulated
from scanengine.tensor._variable import TensorVariable


def _begin(name: str, x: TensorLike, axis: int | None) -> tuple[Checks, Value, int]:
    value = operand(x)._value
    checks = Checks(name, value)
    if axis is None or not value.ndim:
        value = reshape(value, [product(value.shape)])
    return checks, value, to_axis(checks, axis or 0, value.ndim)


def _running(name: str, combine: Callable[[Value, Value], Value], start: Any, x: Value, axis: int) -> Value:
    def advance(step: Size, so_far: Value, row: Value) -> Advanced:
        return Advanced([combined := combine(so_far, row)], [combined])

    rows = move_axes(cast(x, compute_dtype(x.dtype)), [axis], 0)
    first = full(rows.shape[1:], start, rows.dtype)
    [stacked] = iterate(name, advance, rows.shape[0], [first], [rows], is_differentiable=True).stacked
    return cast(move_axes(stacked, [0], axis), x.dtype)


@hints_keywords
def cumsum(x: TensorLike, axis: int | None = None, dtype: Any = None) -> TensorVariable:
    checks, value, axis = _begin("cumsum", x, axis)
    return finish(checks, cumsum_along(accumulated(value, dtype), axis))


@hints_keywords
def cumprod(x: TensorLike, axis: int | None = None, dtype: Any = None) -> TensorVariable:
    """The product so far along `axis`, or by default along the flattened `x`."""
    checks, value, axis = _begin("cumprod", x, axis)
    return finish(checks, _running("cumprod", multiply, 1, accumulated(value, dtype), axis))


@hints_keywords
def cummax(x: TensorLike, axis: int | None = None) -> TensorVariable:
    """The greatest element so far, or NaN after one. Of a tie, the latest gets the gradient."""

    def greater(so_far: Value, row: Value) -> Value:
        is_new = elementwise("or", elementwise("less_equal", so_far, row), elementwise("not_equal", row, row))
        return where(is_new, row, so_far)

    checks, value, axis = _begin("cummax", x, axis)
    return finish(checks, _running("cummax", greater, identity_of("max", value.dtype), value, axis))


@hints_keywords
def logcumsumexp(x: TensorLike, axis: int | None = None) -> TensorVariable:
    """``log(cumsum(exp(x)))``, without overflow."""

    def combine(so_far: Value, row: Value) -> Value:
        return logaddexp(TensorVariable(so_far), TensorVariable(row))._value

    checks, value, axis = _begin("logcumsumexp", x, axis)
    result = _running("logcumsumexp", combine, -math.inf, cast(value, FLOAT64), axis)
    return finish(checks, cast(result, value.dtype) if value.is_float else result)
