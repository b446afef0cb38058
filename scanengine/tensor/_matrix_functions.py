"""The matrix exponential, and the Lyapunov equation. Both have leading batch axes."""

from __future__ import annotations

import functools
import math

from scanengine.graph.dtypes import BOOL, DTYPES, INDEX
from scanengine.graph.node import Value
from scanengine.graph.sizes import Size, less, maximum
from scanengine.ops import linalg
from scanengine.ops.annotations import stop_gradient
from scanengine.ops.control import cond
from scanengine.ops.elementwise import add, cast, common_shape, elementwise, multiply, where
from scanengine.ops.iteration import Advanced, iterate
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import assume, broadcast, reshape, swap_last
from scanengine.ops.product import matmul
from scanengine.ops.reduce import reduce
from scanengine.ops.terms import Term
from scanengine.shapecheck.faults import Code
from scanengine.tensor._convert import TensorLike, finish
from scanengine.tensor._factors import square_operands
from scanengine.tensor._variable import TensorVariable

_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
"""The numerator of the approximant of degree 13. The denominator is the same at ``-x``."""
_PADE_REACH = 4.0
"""The norm within which it is exact to rounding."""
_MOST_DIRECT_ROWS = 6
_MOST_DOUBLINGS = 40


def _norm(a: Value) -> Value:
    """The largest sum of a column's sizes, ``[..., 1, 1]``. No gradient passes through it."""
    columns = reduce("sum", elementwise("absolute", stop_gradient(a)), [a.ndim - 2])
    return reduce("max", columns, [a.ndim - 1])


def _over_all(kind: str, x: Value) -> Value:
    return reshape(reduce(kind, x, range(x.ndim)), ())


def _solved(a: Value, b: Value) -> Value:
    return linalg.solve(a, b, linalg.lu(a))


def _pade(a: Value) -> Value:
    square = matmul(a, a)
    fourth = matmul(square, square)
    powers = [linalg.identity_like(a), square, fourth, matmul(fourth, square)]

    def weighted(matrices: list[Value], weights: list[float]) -> Value:
        pairs = zip(matrices, weights, strict=True)
        return functools.reduce(add, (elementwise("multiply", x, weight) for x, weight in pairs))

    def in_square(weights: list[float]) -> Value:
        return add(weighted(powers, weights[:4]), matmul(powers[3], weighted(powers[1:], weights[4:])))

    even, odd = in_square(_PADE[::2]), matmul(a, in_square(_PADE[1::2]))
    return _solved(elementwise("subtract", even, odd), add(even, odd))


def expm(A: TensorLike) -> TensorVariable:
    """The exponential of each ``[n, n]`` matrix, by scaling, a Padé approximant, and squaring.

    >>> T.linalg.expm([[0, 1], [0, 0]]).eval().round(9).tolist()
    [[1.0, 1.0], [0.0, 1.0]]
    """
    checks, dtype, [a] = square_operands("expm", A)
    excess = (Term(_norm(a), elementwise) / _PADE_REACH).to("log2").to("ceil")
    halvings = ((excess > 0) & (excess < math.inf)).select(excess, 0)
    small = _pade(multiply(a, (-halvings).to("exp2").value))
    squarings = cast(halvings.value, INDEX)

    def square(step: Size, x: Value) -> Advanced:
        # A matrix that is finished is not squared, or it might overflow and spoil the gradient.
        goes_on = elementwise("less", from_size(step), squarings)
        factor = where(goes_on, x, 0)
        return Advanced([where(goes_on, matmul(factor, factor), x)])

    steps = maximum(_over_all("max", squarings).as_size(), 0)
    [result] = iterate("expm", square, steps, [small], is_differentiable=True).finals
    return finish(checks, cast(result, dtype))


def _lyapunov_directly(a: Value, q: Value) -> Value:
    """As one linear system in all the elements."""
    *batch, n, _ = a.shape
    pairs = multiply(reshape(a, (*batch, n, 1, n, 1)), reshape(a, (*batch, 1, n, 1, n)))
    kronecker = reshape(pairs, (*batch, n * n, n * n))
    system = elementwise("subtract", linalg.identity_like(kronecker), kronecker)
    return reshape(_solved(system, reshape(q, (*batch, n * n, 1))), a.shape)


def _lyapunov_by_doubling(a: Value, q: Value) -> tuple[Value, Value]:
    """The sum of ``a**k @ q @ a.mT**k``, whose terms double at each step, and whether it has converged."""
    negligible = 2.0 ** -DTYPES[a.dtype].digits

    def has_faded(power: Value) -> Value:
        return elementwise("less", _over_all("max", _norm(power)), negligible)

    def double(step: Size, x: Value, power: Value) -> Advanced:
        later = matmul(matmul(power, x), swap_last(power))
        return Advanced([add(x, later), matmul(power, power)], stop=has_faded(power))

    x, power = iterate(
        "solve_discrete_lyapunov", double, _MOST_DOUBLINGS, [q, a], is_differentiable=True
    ).finals
    return x, has_faded(power)


def solve_discrete_lyapunov(a: TensorLike, q: TensorLike, method: str | None = None) -> TensorVariable:
    """The `x` with ``x == a @ x @ a.mT + q``: the stationary covariance of a linear recurrence.

    With ``method="direct"``, for up to 6 rows, or if `a` is not stable, the work grows with ``n**6``.
    Otherwise it sums the series, at a cost that grows with ``n**3``.
    """
    if method not in (None, "direct", "bilinear"):
        raise ValueError(f"method must be None, 'direct' or 'bilinear', not {method!r}")
    checks, dtype, (matrix, noise) = square_operands("solve_discrete_lyapunov", a, q)
    if noise.ndim < 2:
        checks.refuse(Code.RANK)
    n = matrix.shape[-1]
    for axis in (-2, -1):
        checks.equal(n, noise.shape[axis], Code.INNER_SIZES, (matrix.ndim + axis, noise.ndim + axis))
    both = checks.broadcast([matrix, assume(noise, (*noise.shape[:-2], n, n))], skip_last=2)
    matrix, noise = (broadcast(x, common_shape([x.shape for x in both])) for x in both)
    result = _lyapunov_directly(matrix, noise)
    if method != "direct" and (is_large := less(_MOST_DIRECT_ROWS, n)) != 0:
        summed, has_converged = _lyapunov_by_doubling(matrix, noise)
        result = cond(cast(from_size(is_large), BOOL), cond(has_converged, summed, result), result)
    return finish(checks, cast(result, dtype))
