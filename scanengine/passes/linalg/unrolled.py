"""Linear algebra on a few rows, as straight-line elementwise code.

A matrix is taken apart into entries, ``[..., 1, 1]``, and a right-hand side into rows, ``[..., 1, k]``.
All the work of a factorisation then has one grid, and so has that of a solve, so each fuses into
one kernel, or a few if it is long. Rows are swapped by selects, which vectorise over a batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from scanengine.graph.node import Value
from scanengine.ops.elementwise import add, elementwise, multiply, where
from scanengine.ops.movement import full, reshape, zeros_like
from scanengine.ops.slices import Span, along, concatenate, take_slice

Entries = list[list[Value]]


class Unrolled:
    """Remembers the entries of the factors that it makes, so that a solve need not wait for their array."""

    def __init__(self) -> None:
        self._known: dict[Value, Entries] = {}

    def lu(self, matrix: Value) -> Value:
        a = self._entries(matrix)
        n = len(a)
        for k in range(n):
            chosen = _largest([row[k] for row in a], k)
            for j in range(k, n):
                for row, entry in zip(a, _swapped([row[j] for row in a], k, chosen), strict=True):
                    row[j] = entry
            divisor = where(elementwise("equal", a[k][k], 0), 1, a[k][k])
            for i in range(k + 1, n):
                a[i][k] = elementwise("divide", a[i][k], divisor)
                for j in range(k + 1, n):
                    a[i][j] = _minus_product(a[i][j], a[i][k], a[k][j])
            a[k].append(chosen)
        return self._packed(a)

    def cholesky(self, matrix: Value) -> Value:
        a = self._entries(matrix)
        n, zero = len(a), zeros_like(a[0][0])
        for k in range(n):
            a[k][k] = elementwise("sqrt", where(elementwise("less", 0, a[k][k]), a[k][k], math.nan))
            for i in range(k + 1, n):
                a[i][k], a[k][i] = elementwise("divide", a[i][k], a[k][k]), zero
                for j in range(k + 1, i + 1):
                    a[i][j] = _minus_product(a[i][j], a[i][k], a[j][k])
        return self._packed(a)

    def log_abs_det(self, factors: Value) -> Value:
        sizes = (elementwise("absolute", row[k]) for k, row in enumerate(self._entries(factors)))
        return reshape(functools.reduce(add, (elementwise("log", x) for x in sizes)), factors.shape[:-2])

    def solve(self, factors: Value, b: Value, transposed: bool) -> Value:
        lower = self._entries(factors)
        pivots = [row.pop() for row in lower]
        flipped = [list(column) for column in zip(*lower, strict=True)]
        x = _parts(b, b.ndim - 2, len(lower))
        if transposed:
            return concatenate(_backward(lower, _forward(flipped, x), pivots), b.ndim - 2)
        return concatenate(_backward(flipped, _forward(lower, x, pivots)), b.ndim - 2)

    def solve_triangular(self, lower: Value, b: Value, transposed: bool) -> Value:
        entries, substitute = self._entries(lower), _backward if transposed else _forward
        return concatenate(substitute(entries, _parts(b, b.ndim - 2, len(entries))), b.ndim - 2)

    def _entries(self, x: Value) -> Entries:
        if x in self._known:
            return [list(row) for row in self._known[x]]
        rows, columns = x.shape[-2:]
        assert isinstance(rows, int) and isinstance(columns, int)
        return [_parts(row, x.ndim - 1, columns) for row in _parts(x, x.ndim - 2, rows)]

    def _packed(self, a: Entries) -> Value:
        """One flat concatenation, since lowering computes only the parts of an outermost one in place."""
        flat = concatenate([entry for row in a for entry in row], a[0][0].ndim - 1)
        packed = reshape(flat, (*flat.shape[:-2], len(a), len(a[0])))
        self._known[packed] = a
        return packed


def _parts(x: Value, axis: int, count: int) -> list[Value]:
    return [take_slice(x, along(x.shape, axis, Span(at, 1))) for at in range(count)]


def _minus_product(x: Value, a: Value, b: Value) -> Value:
    return elementwise("subtract", x, multiply(a, b))


def _largest(column: Sequence[Value], k: int) -> Value:
    """The number of the first largest entry from `k` on. A NaN need not win, since it spreads anyway."""
    chosen, best = full(column[k].shape, k, column[k].dtype), elementwise("absolute", column[k])
    for i in range(k + 1, len(column)):
        size = elementwise("absolute", column[i])
        wins = elementwise("less", best, size)
        chosen, best = where(wins, i, chosen), where(wins, size, best)
    return chosen


def _swapped(x: Sequence[Value], k: int, chosen: Value) -> list[Value]:
    """`x` with item `k` and item `chosen`, which is not before it, exchanged."""
    swapped = list(x)
    for i in range(k + 1, len(x)):
        is_chosen = elementwise("equal", chosen, i)
        swapped[k], swapped[i] = where(is_chosen, x[i], swapped[k]), where(is_chosen, x[k], x[i])
    return swapped


def _forward(lower: Entries, b: Sequence[Value], pivots: Sequence[Value] = ()) -> list[Value]:
    """Forward substitution. With `pivots`, the triangle is the multipliers of an `LU`."""
    x = list(b)
    for k in range(len(x)):
        if pivots:
            x = _swapped(x, k, pivots[k])
        else:
            x[k] = elementwise("divide", x[k], lower[k][k])
        for i in range(k + 1, len(x)):
            x[i] = _minus_product(x[i], lower[i][k], x[k])
    return x


def _backward(lower: Entries, b: Sequence[Value], pivots: Sequence[Value] = ()) -> list[Value]:
    """The transpose of `_forward`."""
    x = list(b)
    for k in reversed(range(len(x))):
        for i in reversed(range(k + 1, len(x))):
            x[k] = _minus_product(x[k], lower[i][k], x[i])
        if pivots:
            x = _swapped(x, k, pivots[k])
        else:
            x[k] = elementwise("divide", x[k], lower[k][k])
    return x
