"""Putting a value into a dtype that may not hold it.

A size or a Python integer takes the dtype of what it meets, and NumPy checks there that it fits.
An array that nobody gave a dtype is ``floatX``, where NumPy's would be float64, so writing into
it rounds where NumPy does not.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from types import FrameType

import numpy as np

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import DTYPES, INTEGERS, SIGNED, DType, integer_range
from scanengine.graph.node import Array, Value
from scanengine.graph.sizes import Bounds, less
from scanengine.ops.annotations import unannotated
from scanengine.ops.elementwise import Elementwise, cast
from scanengine.ops.leaves import Constant
from scanengine.ops.movement import uniform_value
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.lineage import lineage
from scanengine.shapecheck.obligations import Checks

_MAX_CHOICES = 4

_defaulted: weakref.WeakSet[Value] = weakref.WeakSet()


def checked_cast(x: Value, dtype: DType) -> Value:
    """The scalar `x` as `dtype`. From one integer dtype to another, it is demanded not to wrap around."""
    return cast(fitting(x, dtype) if dtype in INTEGERS else x, dtype)


def fitting(x: Value, dtype: DType) -> Value:
    """The scalar `x`, demanded to lie in the `integer_range` of `dtype` if it is a signed integer."""
    if x.ndim or x.dtype not in SIGNED or np.can_cast(x.dtype, dtype):
        return x
    (low, high), (least, most), number = integer_range(dtype), _bounds(x), x.as_size()
    is_below = less(number, low) if least < low else 0
    is_above = less(high, number) if min(most, DTYPES[x.dtype].most) > high else 0
    checks = Checks(dtype.name, x)
    checks.forbid(is_below + is_above, Code.OVERFLOW, (number, low, high))
    return checks.attach(x)


def _bounds(x: Value, depth: int = _MAX_CHOICES) -> Bounds:
    """Sees through ``where(loss > best, 1, 0)``, whose check would otherwise have to wait for floats."""
    match unannotated(x):
        case Value(Elementwise("where"), [_, a, b]) if depth:
            lows, highs = zip(_bounds(a, depth - 1), _bounds(b, depth - 1), strict=True)
            return min(lows), max(highs)
    return algebra.bounds(x.as_size())


def mark_defaulted(x: Value) -> None:
    """Note that `x` is ``floatX`` only because it was given no dtype."""
    _defaulted.add(x)


def _is_defaulted(x: Value) -> bool:
    """Whether `x` is made from such an array, and so would be float64 in NumPy."""
    return any(y in _defaulted for node in lineage([x], lambda y: y.dtype == x.dtype) for y in node.outputs)


def warn_if_rounded(operation: str, part: Value, target: Value) -> None:
    """For an operation that puts `part` into the dtype of `target`."""
    if not (part.is_float and target.is_float) or np.can_cast(part.dtype, target.dtype):
        return
    source = unannotated(part)
    known = source.op.array if isinstance(source.op, Constant) else uniform_value(source)
    if (known is None or is_rounded(known, target.dtype)) and _is_defaulted(target):
        warn(
            f"{operation} rounds {part.dtype} values to {target.dtype}, which the array has only by default; "
            f"make the array with dtype='{part.dtype}', or cast the values to {target.dtype}"
        )


def is_rounded(array: Array, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return not np.array_equal(array.astype(dtype), array, equal_nan=True)


def warn(message: str) -> None:
    """Warn at the line that called into the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("scanengine."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
