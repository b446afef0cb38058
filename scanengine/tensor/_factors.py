"""Solves, determinants and factors of matrices, with leading batch axes, differentiable to any order.

Nothing raises at run time: a matrix that is singular, or for `cholesky` not positive definite,
gives infinities or NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scanengine.graph.dtypes import DTYPES, FLOAT64, FLOATS, INDEX, DType, compute_dtype
from scanengine.graph.node import Value
from scanengine.ops import linalg
from scanengine.ops.annotations import stop_gradient
from scanengine.ops.elementwise import add, cast, common_shape, elementwise, where
from scanengine.ops.gather import scatter
from scanengine.ops.leaves import iota
from scanengine.ops.movement import assume, broadcast, reshape, stretch, swap_last
from scanengine.ops.reduce import reduce
from scanengine.ops.slices import Span, along, take_slice
from scanengine.ops.terms import Term
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, common_dtype, converted, finish, operand
from scanengine.tensor._variable import TensorVariable


def square_operands(name: str, *given: TensorLike) -> tuple[Checks, DType, list[Value]]:
    """The dtype of the result, and the operands in the dtype to work in. The first must be square."""
    operands = [operand(x) for x in given]
    checks = Checks(name, *(x._value for x in operands))
    dtype = common_dtype(operands)
    dtype = dtype if dtype in FLOATS else FLOAT64
    a, *others = (converted(x, compute_dtype(dtype)) for x in operands)
    if a.ndim < 2:
        checks.refuse(Code.RANK)
    square = Checks(f"{name}, which needs a square matrix", operands[0]._value)
    square.equal(a.shape[-1], a.shape[-2], Code.SPECIFIED, [a.ndim - 1])
    [n] = common_shape([a.shape[-2:-1], a.shape[-1:]])
    return checks, dtype, [assume(square.attach(a), (*a.shape[:-2], n, n)), *others]


def _solving(
    name: str, a: TensorLike, b: TensorLike, solver: Callable[[Value, Callable[[Value], Value], Value], Value]
) -> TensorVariable:
    """`solver` gets the matrix, a function that repeats a matrix for the whole batch, and the right side."""
    checks, dtype, (matrix, right) = square_operands(name, a, b)
    if not right.ndim:
        checks.refuse(Code.RANK)
    n, axis, is_vector = matrix.shape[-1], max(right.ndim - 2, 0), right.ndim == 1
    checks.equal(n, right.shape[axis], Code.INNER_SIZES, (matrix.ndim - 1, axis))
    columns = 1 if is_vector else right.shape[-1]
    both = checks.broadcast([matrix, reshape(right, (*right.shape[:-2], n, columns))], skip_last=2)
    batch = common_shape([x.shape[:-2] for x in both])

    def for_each(x: Value) -> Value:
        return broadcast(stretch(x, both[0].shape[:-2] + x.shape[-2:]), batch + x.shape[-2:])

    x = solver(matrix, for_each, broadcast(both[1], (*batch, n, columns)))
    return finish(checks, cast(reshape(x, (*batch, n)) if is_vector else x, dtype))


def solve(a: TensorLike, b: TensorLike) -> TensorVariable:
    """The `x` with ``a @ x == b``, for ``[..., n, n]`` and either ``[..., n, k]`` or just ``[n]``.

    >>> T.linalg.solve([[0, 2], [4, 0]], [6, 4]).eval().tolist()
    [1.0, 3.0]
    """

    def solver(matrix: Value, for_each: Callable[[Value], Value], right: Value) -> Value:
        # A matrix that is broadcast is factorised once.
        return linalg.solve(for_each(matrix), right, for_each(linalg.lu(matrix)))

    return _solving("solve", a, b, solver)


def solve_triangular(
    a: TensorLike,
    b: TensorLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> TensorVariable:
    """`solve`, reading only the upper or the `lower` triangle of `a`. With `trans`, ``a.mT @ x == b``.

    With `unit_diagonal`, the diagonal is taken to be 1. SciPy's last two options have no effect.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")

    def solver(matrix: Value, for_each: Callable[[Value], Value], right: Value) -> Value:
        if unit_diagonal:
            matrix = where(linalg.compare_places("equal", matrix), 1, matrix)
        triangle = for_each(matrix if lower else swap_last(matrix))
        return linalg.solve_triangular(triangle, right, transposed=(trans in (0, "N")) != bool(lower))

    return _solving("solve_triangular", a, b, solver)


def cho_solve(
    c_and_lower: tuple[TensorLike, bool], b: TensorLike, overwrite_b: bool = False, check_finite: bool = True
) -> TensorVariable:
    """`solve`, given the matrix's Cholesky factor and whether that is the lower one.

    >>> T.linalg.cho_solve((T.linalg.cholesky([[4, 0], [0, 1]]), True), [8, 3]).eval().tolist()
    [2.0, 3.0]
    """
    is_pair = isinstance(c_and_lower, tuple | list) and len(c_and_lower) == 2
    if not (is_pair and isinstance(c_and_lower[1], int | np.bool_)):
        raise TypeError("cho_solve takes a factor and whether it is lower, as in cho_solve((c, True), b)")
    factor, lower = c_and_lower

    def solver(matrix: Value, for_each: Callable[[Value], Value], right: Value) -> Value:
        triangle = for_each(matrix if lower else swap_last(matrix))
        return linalg.solve_triangular(triangle, linalg.solve_triangular(triangle, right), transposed=True)

    return _solving("cho_solve", factor, b, solver)


def inv(a: TensorLike) -> TensorVariable:
    """The inverse of each ``[n, n]`` matrix."""
    checks, dtype, [matrix] = square_operands("inv", a)
    inverse = linalg.solve(matrix, linalg.identity_like(matrix), linalg.lu(matrix))
    return finish(checks, cast(inverse, dtype))


class SlogdetResult(NamedTuple):
    sign: TensorVariable
    logabsdet: TensorVariable


SlogdetResult.__module__ = "scanengine.tensor.linalg"


def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its size: 0 and ``-inf`` if it is singular."""
    checks, dtype, [matrix] = square_operands("slogdet", a)
    factors = linalg.lu(matrix)
    sign = _product_of_pivots(factors, elementwise("sign", linalg.diagonal(factors)))
    results = sign, linalg.log_abs_det(matrix, factors)
    return SlogdetResult(*(finish(checks, cast(x, dtype)) for x in results))


def det(a: TensorLike) -> TensorVariable:
    """The determinant of each ``[n, n]`` matrix. Its gradient is the cofactors, even if it is singular."""
    checks, dtype, [matrix] = square_operands("det", a)
    factors = stop_gradient(linalg.lu(matrix))
    # The derivatives are those of a neighbour, whose pivots are not 0.
    pivots = Term(linalg.diagonal(factors), elementwise)
    largest = Term(reduce("max", abs(pivots).value, [matrix.ndim - 2]), elementwise)
    nudge = (largest > 0).select(largest, 1) * 2.0 ** -DTYPES[matrix.dtype].digits
    nudged = pivots.to("equal", 0).select(nudge, pivots).value
    regular = scatter(factors, matrix.ndim - 2, [iota(matrix.shape[-1])] * 2, nudged)
    logarithm = linalg.log_abs_det(matrix, regular)
    growth = Term(elementwise("subtract", logarithm, stop_gradient(logarithm)), elementwise).to("expm1")
    scale = Term(_product_of_pivots(factors, nudged), elementwise)
    change = (abs(scale) < math.inf).select(scale * growth, 0)
    return finish(checks, cast(add(_product_of_pivots(factors, pivots.value), change.value), dtype))


def _product_of_pivots(factors: Value, pivots: Value) -> Value:
    """The sign of each is turned if it was swapped into place."""
    n, last = factors.shape[-2], factors.ndim - 1
    chosen = reshape(take_slice(factors, along(factors.shape, last, Span(n, 1))), factors.shape[:-1])
    turned = where(
        elementwise("equal", cast(chosen, INDEX), iota(n)), pivots, elementwise("negative", pivots)
    )
    return reshape(reduce("prod", turned, [last - 1]), factors.shape[:-2])


def cholesky(a: TensorLike, *, upper: bool = False) -> TensorVariable:
    """The lower triangular `l` with ``l @ l.mT == a``, or with `upper` its transpose.

    Only that same triangle of `a` is read, so the gradient is zero in the other.
    """
    checks, dtype, [matrix] = square_operands("cholesky", a)
    lower = linalg.cholesky(swap_last(matrix) if upper else matrix)
    return finish(checks, cast(swap_last(lower) if upper else lower, dtype))
