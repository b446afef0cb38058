"""Solves, determinants and factors of matrices, with leading batch axes, differentiable to any order.

Nothing raises at run time: a matrix that is singular, or for `cholesky` not positive definite,
gives infinities or NaN.
"""

from __future__ import annotations

from typing import NamedTuple

from scanengine.graph.dtypes import FLOAT64, FLOATS, INDEX, DType, compute_dtype
from scanengine.graph.node import Value
from scanengine.ops import linalg
from scanengine.ops.elementwise import cast, common_shape, elementwise, where
from scanengine.ops.leaves import iota
from scanengine.ops.movement import assume, broadcast, reshape, stretch, swap_last
from scanengine.ops.reduce import reduce
from scanengine.ops.slices import Span, along, take_slice
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, common_dtype, converted, finish, operand
from scanengine.tensor._variable import TensorVariable


def _begin(name: str, *given: TensorLike) -> tuple[Checks, DType, list[Value]]:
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


def solve(a: TensorLike, b: TensorLike) -> TensorVariable:
    """The `x` with ``a @ x == b``, for ``[..., n, n]`` and either ``[..., n, k]`` or just ``[n]``.

    >>> T.linalg.solve([[0, 2], [4, 0]], [6, 4]).eval().tolist()
    [1.0, 3.0]
    """
    checks, dtype, (matrix, right) = _begin("solve", a, b)
    if not right.ndim:
        checks.refuse(Code.RANK)
    n, axis, is_vector = matrix.shape[-1], max(right.ndim - 2, 0), right.ndim == 1
    checks.equal(n, right.shape[axis], Code.INNER_SIZES, (matrix.ndim - 1, axis))
    columns = 1 if is_vector else right.shape[-1]
    both = checks.broadcast([matrix, reshape(right, (*right.shape[:-2], n, columns))], skip_last=2)
    batch = common_shape([x.shape[:-2] for x in both])
    a_each, b_each = (broadcast(x, batch + x.shape[-2:]) for x in both)
    # A matrix that is broadcast is factorised once.
    factors = broadcast(stretch(linalg.lu(matrix), (*both[0].shape[:-1], n + 1)), (*batch, n, n + 1))
    x = linalg.solve(a_each, b_each, factors)
    return finish(checks, cast(reshape(x, (*batch, n)) if is_vector else x, dtype))


def inv(a: TensorLike) -> TensorVariable:
    """The inverse of each ``[n, n]`` matrix."""
    checks, dtype, [matrix] = _begin("inv", a)
    inverse = linalg.solve(matrix, linalg.identity_like(matrix), linalg.lu(matrix))
    return finish(checks, cast(inverse, dtype))


class SlogdetResult(NamedTuple):
    sign: TensorVariable
    logabsdet: TensorVariable


SlogdetResult.__module__ = "scanengine.tensor.linalg"


def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its size: 0 and ``-inf`` if it is singular."""
    checks, dtype, [matrix] = _begin("slogdet", a)
    factors = linalg.lu(matrix)
    results = _sign_of_determinant(factors), linalg.log_abs_det(matrix, factors)
    return SlogdetResult(*(finish(checks, cast(x, dtype)) for x in results))


def _sign_of_determinant(factors: Value) -> Value:
    """The product of the signs of the pivots, each turned if it was swapped into place."""
    n, last = factors.shape[-2], factors.ndim - 1
    chosen = reshape(take_slice(factors, along(factors.shape, last, Span(n, 1))), factors.shape[:-1])
    signs = elementwise("sign", linalg.diagonal(factors))
    signs = where(elementwise("equal", cast(chosen, INDEX), iota(n)), signs, elementwise("negative", signs))
    return reshape(reduce("prod", signs, [last - 1]), factors.shape[:-2])


def cholesky(a: TensorLike, *, upper: bool = False) -> TensorVariable:
    """The lower triangular `l` with ``l @ l.mT == a``, or with `upper` its transpose.

    Only that same triangle of `a` is read, so the gradient is zero in the other.
    """
    checks, dtype, [matrix] = _begin("cholesky", a)
    lower = linalg.cholesky(swap_last(matrix) if upper else matrix)
    return finish(checks, cast(swap_last(lower) if upper else lower, dtype))
