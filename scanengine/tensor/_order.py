"""Sorting and searching. As in NumPy, NaN is above every number."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from scanengine.graph.dtypes import FLOAT64, FLOATS, compute_dtype
from scanengine.graph.node import Value
from scanengine.graph.sizes import differ, less, product
from scanengine.ops import order
from scanengine.ops.elementwise import cast
from scanengine.ops.gather import gather
from scanengine.ops.movement import move_axes, reshape
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, common_dtype, converted, finish, operand, to_axis, to_size
from scanengine.tensor._elementwise import clip, compared_as, equal, isfinite, isnan, where
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._variable import TensorVariable

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


class _Lines:
    """An operand with one of its axes moved last, or flattened if `axis` is None."""

    def __init__(self, name: str, x: TensorLike, axis: int | None) -> None:
        value = operand(x)._value
        self.checks = Checks(name, value)
        if axis is None:
            value = reshape(value, [product(value.shape)])
        self.axis = to_axis(self.checks, axis or 0, value.ndim)
        self.x = move_axes(value, [self.axis], value.ndim - 1)

    def finish(self, result: Value) -> TensorVariable:
        return finish(self.checks, move_axes(result, [result.ndim - 1], self.axis))


def _check_kind(kind: str | None) -> None:
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, not {kind!r}")


@hints_keywords
def sort(
    x: TensorLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> TensorVariable:
    """`x` in ascending order along `axis`, with NaN last. Every `kind` is stable."""
    _check_kind(kind)
    lines = _Lines("sort", x, axis)
    return lines.finish(order.take_from_lines(lines.x, order.argsort(lines.x)))


@hints_keywords
def argsort(
    x: TensorLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> TensorVariable:
    """The positions that would `sort` `x`. Equal elements keep their order."""
    _check_kind(kind)
    lines = _Lines("argsort", x, axis)
    return lines.finish(order.argsort(lines.x))


class TopKResult(NamedTuple):
    values: TensorVariable
    indices: TensorVariable


TopKResult.__module__ = "scanengine.tensor"  # the path that pickles keep


@hints_keywords
def top_k(x: TensorLike, k: Any, axis: int = -1) -> TopKResult:
    """The `k` greatest elements along `axis`, greatest first, and their positions.

    The first of a tie wins, and a NaN beats every number.

    Raises
    ------
    ShapeError
        If `k` is negative, or beyond the length of the axis.

    Examples
    --------
    >>> [each.eval().tolist() for each in T.top_k([3, 9, 1, 9], 3)]
    [[9, 9, 3], [1, 3, 0]]
    """
    lines = _Lines("top_k", x, axis)
    count, n = to_size(lines.checks, k, "k"), lines.x.shape[-1]
    lines.checks.forbid(less(count, 0) + less(n, count), Code.TOO_FEW, (count, n), [lines.axis])
    positions = order.top_k(lines.x, count)
    return TopKResult(lines.finish(order.take_from_lines(lines.x, positions)), lines.finish(positions))


def _vector(name: str, x: TensorVariable) -> TensorVariable:
    if x.ndim != 1:
        Checks(name, x._value).refuse(Code.RANK, (1,))
    return x


def searchsorted(a: TensorLike, v: TensorLike, side: str = "left") -> TensorVariable:
    """Where each element of `v` would go in the sorted vector `a`: before its equals, or on their right.

    >>> T.searchsorted([1, 3, 3, 7], [0, 3, 9], side="right").eval().tolist()
    [0, 3, 4]
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    line, wanted = _vector("searchsorted", operand(a)), operand(v)
    dtype, shape = compared_as(line, wanted), wanted._value.shape
    if dtype == "uint64":  # which a negative number would wrap around in
        dtype = common_dtype([line, wanted])
    flat = reshape(converted(wanted, dtype), [product(shape)])
    found = order.searchsorted(converted(line, dtype), flat, counts_equal=side == "right")
    return TensorVariable(reshape(found, shape))


def interp(
    x: TensorLike, xp: TensorLike, fp: TensorLike, left: TensorLike = None, right: TensorLike = None
) -> TensorVariable:
    """The broken line through the points ``(xp, fp)`` at `x`, for an ascending `xp`.

    Beyond its ends it is `left` and `right`, or by default level. Floats keep their dtype.

    >>> T.interp([0.5, 9], [0, 1, 2], [0, 10, 30]).eval().tolist()
    [5.0, 30.0]
    """
    operands = [operand(x), _vector("interp", operand(xp)), _vector("interp", operand(fp))]
    dtype = found if (found := common_dtype(operands)) in FLOATS else FLOAT64
    points, knots, heights = (TensorVariable(converted(each, compute_dtype(dtype))) for each in operands)
    checks, [n] = Checks("interp", knots._value, heights._value), knots._value.shape
    checks.equal(n, heights._value.shape[0], Code.BROADCAST, (0, 0))
    has_knots = Checks("interp", knots._value)
    has_knots.forbid(1 - differ(n, 0), Code.EMPTY_REDUCTION, (), [0])

    def at(positions: TensorLike) -> list[TensorVariable]:
        """A gather clamps its positions."""
        return [
            TensorVariable(gather(each._value, 0, [operand(positions)._value])) for each in (knots, heights)
        ]

    above = clip(searchsorted(knots, points, "right"), 1, knots.shape[0] - 1)
    (x0, y0), (x1, y1), (first, before), (last, after) = at(above - 1), at(above), at(0), at(-1)
    # Only what lies between two knots is divided, so that nothing else puts a NaN in a gradient.
    is_between = (x0 <= points) & (points <= x1) & (x0 < x1)
    fraction = where(is_between, points - x0, 0) / where(is_between, x1 - x0, 1)
    line = y0 + fraction * (y1 - y0)
    line = where(isnan(line), where(equal(points, x0), y0, y0 + y1), line)  # next to an infinite height
    inside = where(equal(points, x1) & ~(is_between & isfinite(y1 - y0)), y1, line)
    result = where(points < first, before if left is None else left, inside)
    result = where(points > last, after if right is None else right, where(isnan(points), math.nan, result))
    return finish(checks, has_knots.attach(cast(result._value, dtype)))
