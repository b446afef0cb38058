"""Arrays made from sizes and numbers."""

from __future__ import annotations

import math
from typing import Any

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import FLOAT64, FLOATS, INDEX
from scanengine.graph.sizes import Size
from scanengine.ops import leaves
from scanengine.ops.annotations import unannotated
from scanengine.ops.elementwise import add, cast, multiply
from scanengine.ops.movement import move_axes, reshape, uniform_value
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import _elementwise
from scanengine.tensor._convert import (
    TensorLike,
    as_tensor,
    common_dtype,
    converted,
    filler,
    finish,
    operand,
    stored,
    to_axis,
    to_dtype,
    to_shape,
    to_size,
    to_value,
)
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._narrowing import mark_defaulted
from scanengine.tensor._variable import TensorVariable


@hints_keywords
def full(shape: Any, fill_value: TensorLike, dtype: Any = None) -> TensorVariable:
    """An array of `shape`, filled by broadcasting `fill_value`, whose dtype is the default."""
    value = to_value(fill_value) if dtype is None else filler(fill_value, to_dtype(dtype))
    checks = Checks("full", *([value] if value.ndim else []))
    return finish(checks, checks.fit(value, to_shape(checks, shape)))


def defaulted(x: TensorVariable, dtype: Any) -> TensorVariable:
    """`x`, a new array for which the user wrote `dtype`."""
    if dtype is None:
        mark_defaulted(x._value)
    return x


@hints_keywords
def zeros(shape: Any, dtype: Any = None) -> TensorVariable:
    return defaulted(full(shape, 0, to_dtype(dtype)), dtype)


@hints_keywords
def ones(shape: Any, dtype: Any = None) -> TensorVariable:
    return defaulted(full(shape, 1, to_dtype(dtype)), dtype)


@hints_keywords
def full_like(x: TensorLike, fill_value: TensorLike, dtype: Any = None) -> TensorVariable:
    x = as_tensor(x)
    fill = stored("full_like", fill_value, x._value) if dtype is None else filler(fill_value, to_dtype(dtype))
    checks = Checks("full_like", fill, x._value)
    checks.mention(x._value)
    return finish(checks, checks.fit(fill, x._value.shape))


@hints_keywords
def zeros_like(x: TensorLike, dtype: Any = None) -> TensorVariable:
    return full_like(x, 0, dtype)


@hints_keywords
def ones_like(x: TensorLike, dtype: Any = None) -> TensorVariable:
    return full_like(x, 1, dtype)


def steps_between(start: Size, stop: Size, step: Size) -> Size:
    """``len(range(start, stop, step))``."""
    down = algebra.less(step, 0)
    distance, stride = algebra.select(down, start - stop, stop - start), algebra.select(down, -step, step)
    if isinstance(stride, int) and stride < 2**31:
        return algebra.maximum(algebra.ceil_divide(distance, stride), 0)
    # The same, without a sum that could overflow.
    count = algebra.floor_divide(algebra.maximum(distance, 0) - 1, stride) + algebra.differ(stride, 0)
    return algebra.maximum(count, 0)


def _float_count(checks: Checks, *bounds: TensorVariable) -> TensorVariable | int:
    known = [uniform_value(unannotated(x._value)) for x in bounds]
    if any(number is None for number in known):
        start, stop, step = bounds
        checks.forbid(checks.size_from(_elementwise.equal(step, 0)._value), Code.BAD_SIZE, (0,))
        return _elementwise.cast(_elementwise.ceil((stop - start) / step), "int64")
    first, last, stride = (float(number) for number in known if number is not None)
    checks.forbid(int(stride == 0), Code.BAD_SIZE, (0,))
    return math.ceil((last - first) / stride)


@hints_keywords
def arange(
    start: TensorLike, stop: TensorLike = None, step: TensorLike = 1, dtype: Any = None
) -> TensorVariable:
    """Evenly spaced numbers in ``[start, stop)``: int64 from integers, and ``floatX`` from Python floats.

    >>> T.arange(1, 8, 3).eval().tolist()
    [1, 4, 7]
    """
    bounds = [as_tensor(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
    checks = Checks("arange")
    if any(x._value.is_float for x in bounds):
        default = (
            to_dtype(None) if all(x._weak or not x._value.is_float for x in bounds) else common_dtype(bounds)
        )
        first, last, stride = (_elementwise.cast(x, "float64") for x in bounds)
        length = algebra.maximum(to_size(checks, _float_count(checks, first, last, stride)), 0)
    else:
        default = INDEX
        sizes = [to_size(checks, x, "a bound of arange") for x in bounds]
        checks.forbid(1 - algebra.differ(sizes[2], 0), Code.BAD_SIZE, (sizes[2],))
        length = steps_between(*sizes)
        first, _, stride = (_elementwise.cast(x, "int64") for x in bounds)
    result = add(first._value, multiply(cast(leaves.iota(length), first._value.dtype), stride._value))
    if dtype is not None and bounds[0]._weak:
        checks.mention(converted(bounds[0], to_dtype(dtype)))  # NumPy lets only later elements wrap around
    numbers = finish(checks, cast(result, default if dtype is None else to_dtype(dtype)))
    return numbers if any(x._value.is_float and not x._weak for x in bounds) else defaulted(numbers, dtype)


@hints_keywords
def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    axis: int = 0,
) -> TensorVariable:
    """`num` evenly spaced numbers: in the dtype of ends that are typed floats, and otherwise ``floatX``.

    >>> T.linspace(0, 1, 5).eval().tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    ends = [operand(start), operand(stop)]
    checks = Checks("linspace", *(x._value for x in ends))
    [count] = to_shape(checks, [num])
    first, last = (TensorVariable(x) for x in checks.broadcast([converted(x, FLOAT64) for x in ends]))
    positions = TensorVariable(reshape(leaves.iota(count), (count, *[1] * first.ndim)))
    gaps = TensorVariable(leaves.from_size(algebra.maximum(count - bool(endpoint), 1)))
    numbers = _elementwise.where(positions == gaps, last, positions * ((last - first) / gaps) + first)
    typed = [x for x in ends if x._value.is_float and not x._weak]
    result = common_dtype(typed) if typed and dtype is None else to_dtype(dtype)
    spaced = cast((numbers if result in FLOATS else _elementwise.floor(numbers))._value, result)
    moved = finish(checks, move_axes(spaced, [0], to_axis(checks, axis, spaced.ndim)))
    return moved if typed else defaulted(moved, dtype)
