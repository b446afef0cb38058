"""Linear algebra on any number of rows, as loops over them.

A step stacks the row or column that it finishes, and updates all of its carry without a mask.
That spoils only the finished part, which no later step uses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import Value
from scanengine.graph.sizes import Size
from scanengine.ops.elementwise import cast, elementwise, multiply, where
from scanengine.ops.gather import gather
from scanengine.ops.iteration import Advanced, iterate
from scanengine.ops.leaves import from_size
from scanengine.ops.linalg import diagonal, row_numbers
from scanengine.ops.movement import move_axes, reshape, swap_last
from scanengine.ops.reduce import reduce
from scanengine.ops.slices import Span, along, concatenate, take_slice


class Looped:
    """The counterpart of `Unrolled`."""

    def lu(self, matrix: Value) -> Value:
        rows = row_numbers(matrix.shape[-1])

        def eliminate(k: Size, x: Value) -> Sequence[Value]:
            column = _columns(x, k)
            chosen = _largest(column, k)
            is_chosen, row = elementwise("equal", rows, chosen), _row_at(x, chosen)
            pivot = _columns(row, k)
            divisor = where(elementwise("equal", pivot, 0), 1, pivot)
            multipliers = elementwise("divide", where(is_chosen, _row(column, k), column), divisor)
            rest = _minus_product(where(is_chosen, _row(x, k), x), multipliers, row)
            return rest, row, swap_last(multipliers), cast(chosen, x.dtype)

        _, upper, multipliers, pivots = _for_each_row(eliminate, matrix)
        triangles = where(elementwise("less", swap_last(rows), rows), swap_last(multipliers), upper)
        return concatenate([triangles, pivots], matrix.ndim - 1)

    def cholesky(self, matrix: Value) -> Value:
        rows = row_numbers(matrix.shape[-1])

        def eliminate(k: Size, x: Value) -> Sequence[Value]:
            corner = _row(_columns(x, k), k)
            root = elementwise("sqrt", where(elementwise("less", 0, corner), corner, math.nan))
            above = where(elementwise("equal", rows, from_size(k)), root, 0)
            column = where(_is_below(x, k), elementwise("divide", _columns(x, k), root), above)
            return _minus_product(x, column, swap_last(column)), swap_last(column)

        return swap_last(_for_each_row(eliminate, matrix)[1])

    def log_abs_det(self, factors: Value) -> Value:
        logarithms = elementwise("log", elementwise("absolute", diagonal(factors)))
        return reshape(reduce("sum", logarithms, [factors.ndim - 2]), factors.shape[:-2])

    def solve(self, factors: Value, b: Value, transposed: bool) -> Value:
        n = factors.shape[-2]
        triangles, pivots = _columns(factors, 0, n), _columns(factors, n)
        if transposed:
            return _replay_transposed(triangles, pivots, _substitute(swap_last(triangles), b))
        return _substitute(triangles, _replay(triangles, pivots, b), is_upper=True)

    def solve_triangular(self, lower: Value, b: Value, transposed: bool) -> Value:
        return _substitute(swap_last(lower) if transposed else lower, b, is_upper=transposed)


def _for_each_row(
    advance: Callable[[Size, Value], Sequence[Value]], start: Value, *, reverse: bool = False
) -> list[Value]:
    """``advance(k, x)`` gives the next `x`, and row `k` of any other matrices. Returns all of them."""

    def step(k: Size, x: Value) -> Advanced:
        following, *rows = advance(k, x)
        return Advanced([following], rows)

    [final], stacked, _ = iterate("linalg", step, start.shape[-2], [start], reverse=reverse)
    matrices = (reshape(x, (*x.shape[:-2], x.shape[-1])) for x in stacked)
    return [final, *(move_axes(x, [0], x.ndim - 2) for x in matrices)]


def _substitute(triangle: Value, b: Value, *, is_upper: bool = False) -> Value:
    def advance(k: Size, x: Value) -> Sequence[Value]:
        column = _columns(triangle, k)
        row = elementwise("divide", _row(x, k), _row(column, k))
        return _minus_product(x, column, row), row

    return _for_each_row(advance, b, reverse=is_upper)[1]


def _replay(multipliers: Value, pivots: Value, b: Value) -> Value:
    """Solve by the lower factor of an `LU`: repeat its swaps and eliminations on `b`."""

    def advance(k: Size, x: Value) -> Sequence[Value]:
        chosen = cast(_row(pivots, k), INDEX)
        row = _row_at(x, chosen)
        swapped = where(elementwise("equal", row_numbers(x.shape[-2]), chosen), _row(x, k), x)
        return _minus_product(swapped, _columns(multipliers, k), row), row

    return _for_each_row(advance, b)[1]


def _replay_transposed(multipliers: Value, pivots: Value, b: Value) -> Value:
    """The transpose of `_replay`. Its swaps move finished rows, so these stay in the carry."""

    def advance(k: Size, x: Value) -> Sequence[Value]:
        rows, chosen = row_numbers(x.shape[-2]), cast(_row(pivots, k), INDEX)
        terms = where(_is_below(x, k), multiply(_columns(multipliers, k), x), 0)
        row = elementwise("subtract", _row(x, k), reduce("sum", terms, [x.ndim - 2]))
        others = where(elementwise("equal", rows, from_size(k)), _row_at(x, chosen), x)
        return [where(elementwise("equal", rows, chosen), row, others)]

    return _for_each_row(advance, b, reverse=True)[0]


def _largest(column: Value, k: Size) -> Value:
    """The first row from `k` on whose element is largest, or is NaN."""
    n, axis = column.shape[-2], column.ndim - 2
    rows = row_numbers(n)
    size = where(elementwise("less", rows, from_size(k)), -1, elementwise("absolute", column))
    is_best = elementwise("equal", size, reduce("max", size, [axis]))
    is_best = elementwise("or", is_best, elementwise("not_equal", size, size))
    return reduce("min", where(is_best, rows, from_size(n)), [axis])


def _row(x: Value, k: Size) -> Value:
    return take_slice(x, along(x.shape, x.ndim - 2, Span(k, 1)))


def _columns(x: Value, first: Size, count: Size = 1) -> Value:
    return take_slice(x, along(x.shape, x.ndim - 1, Span(first, count)))


def _row_at(x: Value, chosen: Value) -> Value:
    """The row of each matrix that `chosen`, ``[..., 1, 1]``, gives. A batch's items stay independent."""
    if x.ndim == 2:
        return gather(x, 0, [reshape(chosen, (1,))])
    return reduce("sum", where(elementwise("equal", row_numbers(x.shape[-2]), chosen), x, 0), [x.ndim - 2])


def _is_below(x: Value, k: Size) -> Value:
    return elementwise("less", from_size(k), row_numbers(x.shape[-2]))


def _minus_product(x: Value, column: Value, row: Value) -> Value:
    return elementwise("subtract", x, multiply(column, row))
