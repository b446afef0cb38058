"""Factorisations of small matrices, with leading batch axes, differentiable to any order.

Each is a loop over the ``n`` rows, made of ordinary array operations, so it works inside a step
and on every device. A gradient keeps ``n**3`` numbers for each matrix. Nothing raises at run
time: a matrix that is singular, or for `cholesky` not positive definite, gives infinities or NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scanengine.graph.node import DType, Scope, Value
from scanengine.graph.sizes import Size
from scanengine.ops.annotations import stop_gradient
from scanengine.ops.elementwise import cast, common_shape, elementwise, multiply, where, working_dtype
from scanengine.ops.gather import gather
from scanengine.ops.leaves import from_size, iota, parameter, step_parameter
from scanengine.ops.movement import assume, broadcast, full, reshape, swap_last
from scanengine.ops.reduce import reduce
from scanengine.ops.scan import Carry, Scan, Stack
from scanengine.ops.slices import Span, along, concatenate, take_slice
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, common_dtype, converted, finish, operand
from scanengine.tensor._variable import TensorVariable

_MAX_UNROLLED = 4


def _for_each_row(n: Size, advance: Callable[..., Sequence[Value]], *states: Value) -> Sequence[Value]:
    """`states` after ``advance(k, *states)`` has replaced them for each k below `n`."""
    if isinstance(n, int) and n <= _MAX_UNROLLED:
        for k in range(n):
            states = tuple(advance(k, *states))
        return states
    step = step_parameter(scope := Scope())
    currents = [parameter(scope, *state.type) for state in states]
    nexts = advance(step.as_size(), *currents)
    carries = (
        Carry(x, start, assume(new, x.shape)) for x, start, new in zip(currents, states, nexts, strict=True)
    )
    residuals = (Stack(x, is_residual=True) for x in currents)
    return Scan(step, n, tuple(carries), stacks=tuple(residuals), name="linalg").run().finals


def _row(x: Value, k: Size) -> Value:
    return take_slice(x, along(x.shape, x.ndim - 2, Span(k, 1)))


def _columns(x: Value, first: Size, count: Size = 1) -> Value:
    return take_slice(x, along(x.shape, x.ndim - 1, Span(first, count)))


def _row_numbers(n: Size) -> Value:
    return reshape(iota(n), (n, 1))


def _subtract(a: Value, b: Value) -> Value:
    return elementwise("subtract", a, b)


def _pivot_number(column: Value, k: Size) -> Value:
    """The first row from `k` on whose element is largest, or is NaN."""
    n, axis = column.shape[-2], column.ndim - 2
    rows = _row_numbers(n)
    size = where(elementwise("less", rows, from_size(k)), -1, elementwise("absolute", stop_gradient(column)))
    is_best = elementwise("equal", size, reduce("max", size, [axis]))
    is_best = elementwise("or", is_best, elementwise("not_equal", size, size))
    return reduce("min", where(is_best, rows, from_size(n)), [axis])


def _eliminate(k: Size, x: Value, sign: Value) -> tuple[Value, Value]:
    """Swap the best pivot into row `k`, and clear column `k` below it. `sign` turns at each swap."""
    rows, here = _row_numbers(x.shape[-2]), from_size(k)
    chosen = _pivot_number(_columns(x, k), k)
    is_chosen = elementwise("equal", rows, chosen)
    pivot_row = reduce("sum", where(is_chosen, x, 0), [x.ndim - 2])
    x = where(elementwise("equal", rows, here), pivot_row, where(is_chosen, _row(x, k), x))
    pivot = _columns(pivot_row, k)
    factors = elementwise("divide", _columns(x, k), where(elementwise("equal", pivot, 0), 1, pivot))
    x = where(elementwise("less", here, rows), _subtract(x, multiply(factors, pivot_row)), x)
    return x, where(elementwise("equal", chosen, here), sign, elementwise("negative", sign))


def _triangular(x: Value) -> Sequence[Value]:
    """Gaussian elimination with partial pivoting: the upper triangle, and the permutation's sign."""
    return _for_each_row(x.shape[-2], _eliminate, x, full((*x.shape[:-2], 1, 1), 1, x.dtype))


def _solution(a: Value, b: Value) -> Value:
    n = a.shape[-1]
    upper, _ = _triangular(concatenate([a, b], a.ndim - 1))

    def substitute(done: Size, x: Value) -> list[Value]:
        k, rows = n - 1 - done, _row_numbers(n)
        column = _columns(upper, k)
        solved = elementwise("divide", _row(x, k), _row(column, k))
        above = where(elementwise("less", rows, from_size(k)), _subtract(x, multiply(column, solved)), x)
        return [where(elementwise("equal", rows, from_size(k)), solved, above)]

    return _for_each_row(n, substitute, _columns(upper, n, b.shape[-1]))[0]


def _begin(name: str, *given: TensorLike) -> tuple[Checks, DType, list[Value]]:
    """The dtype of the result, and the operands in the dtype to work in. The first must be square."""
    operands = [operand(x) for x in given]
    checks = Checks(name, *(x._value for x in operands))
    dtype = common_dtype(operands)
    dtype = dtype if dtype.kind == "f" else np.dtype("float64")
    a, *others = (converted(x, working_dtype(dtype)) for x in operands)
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
    x = _solution(*(broadcast(x, batch + x.shape[-2:]) for x in both))
    return finish(checks, cast(reshape(x, (*batch, n)) if is_vector else x, dtype))


def inv(a: TensorLike) -> TensorVariable:
    """The inverse of each ``[n, n]`` matrix."""
    checks, dtype, [matrix] = _begin("inv", a)
    rows = _row_numbers(matrix.shape[-1])
    identity = cast(elementwise("equal", rows, swap_last(rows)), matrix.dtype)
    return finish(checks, cast(_solution(matrix, broadcast(identity, matrix.shape)), dtype))


class SlogdetResult(NamedTuple):
    sign: TensorVariable
    logabsdet: TensorVariable


SlogdetResult.__module__ = "scanengine.tensor.linalg"


def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its size: 0 and ``-inf`` if it is singular."""
    checks, dtype, [matrix] = _begin("slogdet", a)
    upper, sign = _triangular(matrix)
    batch, last = matrix.shape[:-2], matrix.ndim - 2
    pivots = gather(upper, last, [iota(matrix.shape[-1])] * 2)
    signs = reshape(reduce("prod", elementwise("sign", pivots), [last]), batch)
    size = reshape(reduce("sum", elementwise("log", elementwise("absolute", pivots)), [last]), batch)
    return SlogdetResult(
        *(finish(checks, cast(x, dtype)) for x in (multiply(reshape(sign, batch), signs), size))
    )


def _next_column(k: Size, x: Value) -> list[Value]:
    """Finish column `k` of the factor, and take its share out of the columns after it."""
    rows, here = _row_numbers(x.shape[-2]), from_size(k)
    column = _columns(x, k)
    root = elementwise("sqrt", _row(column, k))
    is_above = elementwise("less", rows, here)
    column = where(is_above, 0, elementwise("divide", where(is_above, 0, column), root))
    rest = where(swap_last(is_above), x, _subtract(x, multiply(column, swap_last(column))))
    return [where(elementwise("equal", swap_last(rows), here), column, rest)]


def cholesky(a: TensorLike, *, upper: bool = False) -> TensorVariable:
    """The lower triangular `l` with ``l @ l.mT == a``, or with `upper` its transpose.

    Only that same triangle of `a` is read, so the gradient is zero in the other.
    """
    checks, dtype, [matrix] = _begin("cholesky", a)
    [lower] = _for_each_row(matrix.shape[-1], _next_column, swap_last(matrix) if upper else matrix)
    return finish(checks, cast(swap_last(lower) if upper else lower, dtype))
