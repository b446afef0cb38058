"""Factorisations and solves of square matrices, with leading batch axes that all operands share.

Nothing raises: a matrix that is singular, or for `Cholesky` not positive definite, gives infinities
or NaN. No device lowers these ops. ``passes/linalg`` expands them once sizes are known.

Note [Factors are a cache]
    `Solve` and `LogAbsDet` are functions of a matrix, and their cotangents go to it in closed
    form. They read only its `LU` factors, which they hand on to the solves in their gradients.
    So derivatives of every order share one factorisation, and none passes through it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.saving import Field, SavedAs
from scanengine.graph.sizes import Shape, Size
from scanengine.graph.validity import Problems, in_compute_dtype, same_shape, same_type, takes
from scanengine.ops.elementwise import add, cast, elementwise, multiply, where
from scanengine.ops.gather import gather
from scanengine.ops.leaves import iota
from scanengine.ops.movement import assume, broadcast, reshape, spread, swap_last
from scanengine.ops.product import matmul
from scanengine.ops.reduce import reduce


class OfMatrices(Op):
    """An op on the last two axes of its inputs."""

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return apply(self, [spread(x, count) for x in inputs])

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return dict.fromkeys(range(len(result.inputs)), axis) if axis < result.inputs[0].ndim - 2 else None


@dataclass(frozen=True)
class LU(OfMatrices):
    """Gaussian elimination of ``[..., n, n]`` with partial pivoting, packed in ``[..., n, n + 1]``.

    Step k swaps row k with the row whose number is at ``[k, n]``, and leaves its multipliers below
    ``[k, k]``. As in LINPACK, later swaps do not move them. The upper triangle is U.
    It has no gradient: see Note [Factors are a cache].
    """

    saved_as = SavedAs("lu")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        [a] = inputs
        return TensorType(a.dtype, (*a.shape[:-1], a.shape[-1] + 1))

    def problems(self, node: Node) -> Problems:
        return _matrix_problems(node)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        a = inputs[0].copy()
        pivots = np.empty((*a.shape[:-1], 1), a.dtype)
        for k in range(a.shape[-1]):
            pivots[..., k, 0] = k + np.abs(a[..., k:, k]).argmax(-1)
            _swap_rows(a[..., k:], k, pivots)
            pivot = a[..., k, k, None]
            a[..., k + 1 :, k] /= np.where(pivot == 0, 1, pivot)  # so that the determinant is 0, not NaN
            a[..., k + 1 :, k + 1 :] -= a[..., k + 1 :, k, None] * a[..., k, None, k + 1 :]
        return np.concatenate([a, pivots], -1)

    def vjp(self, cotangent: Value, result: Value) -> list[None]:
        return [None]

    def jvp(self, result: Value, *tangents: Value | None) -> None:
        return None


@dataclass(frozen=True)
class Solve(OfMatrices):
    """The `x` with ``a @ x == b``, or ``a.mT @ x == b``, for the inputs ``a, b, lu(a)``."""

    transposed: bool

    saved_as = SavedAs("solve", {"transposed": Field("transposed")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[1].type

    def problems(self, node: Node) -> Problems:
        return _matrix_problems(node, has_right=True, has_factors=True)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        _, b, factors = inputs
        lower, pivots = factors[..., :-1], factors[..., -1:]
        if self.transposed:
            return _backward(lower, _forward(lower.swapaxes(-1, -2), b), pivots)
        return _backward(lower.swapaxes(-1, -2), _forward(lower, b, pivots))

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return node.inputs[:2]

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        a, b, factors = result.inputs
        to_b = solve(a, assume(cotangent, b.shape), factors, transposed=not self.transposed)
        return [assume(_to_matrix(to_b, result, self.transposed), a.shape), to_b, None]

    def jvp(self, result: Value, *tangents: Value | None) -> Value:
        (a, _, factors), (da, db, _) = result.inputs, tangents
        return apply(self, [a, _residual(da, db, result, self.transposed), factors])


@dataclass(frozen=True)
class LogAbsDet(OfMatrices):
    """``log(abs(det(a)))`` for the inputs ``a, lu(a)``."""

    saved_as = SavedAs("log abs det")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, inputs[0].shape[:-2])

    def problems(self, node: Node) -> Problems:
        return _matrix_problems(node, has_factors=True)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.asarray(np.log(np.abs(inputs[1].diagonal(0, -2, -1))).sum(-1))

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return node.inputs[:1]

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        a, factors = result.inputs
        slope = swap_last(solve(a, identity_like(a), factors))
        return [assume(multiply(reshape(cotangent, (*result.shape, 1, 1)), slope), a.shape), None]

    def jvp(self, result: Value, *tangents: Value | None) -> Value:
        (a, factors), (da, _) = result.inputs, tangents
        assert da is not None
        terms = multiply(swap_last(solve(a, identity_like(a), factors)), da)
        return reshape(reduce("sum", terms, [a.ndim - 2, a.ndim - 1]), result.shape)


@dataclass(frozen=True)
class Cholesky(OfMatrices):
    """The lower triangular `l` with ``l @ l.mT == a``. Only the lower triangle of `a` is read."""

    saved_as = SavedAs("cholesky")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def problems(self, node: Node) -> Problems:
        return _matrix_problems(node)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        a = inputs[0].copy()
        for k in range(a.shape[-1]):
            a[..., k, k] = np.sqrt(np.where(a[..., k, k] > 0, a[..., k, k], np.nan))
            a[..., k + 1 :, k] /= a[..., k, k, None]
            a[..., k + 1 :, k + 1 :] -= a[..., k + 1 :, k, None] * a[..., None, k + 1 :, k]
        return np.tril(a)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        # With h for `_lower_half`, it is h(s + s.mT), where s = inv(l.mT) @ h(l.mT @ cotangent) @ inv(l).
        inner = _lower_half(matmul(swap_last(result), _lower(cotangent)))
        left = solve_triangular(result, inner, transposed=True)
        both = solve_triangular(result, swap_last(left), transposed=True)
        return [assume(_lower_half(add(both, swap_last(both))), result.shape)]

    def jvp(self, result: Value, *tangents: Value | None) -> Value:
        # It is l @ h(inv(l) @ s @ inv(l.mT)), where s is the symmetric matrix that the tangent stands for.
        assert tangents[0] is not None
        half = _lower_half(tangents[0])
        left = solve_triangular(result, add(half, swap_last(half)))
        return matmul(result, _lower_half(solve_triangular(result, swap_last(left))))


@dataclass(frozen=True)
class SolveTriangular(OfMatrices):
    """The `x` with ``l @ x == b``, or ``l.mT @ x == b``. Only the lower triangle of `l` is read."""

    transposed: bool

    saved_as = SavedAs("solve triangular", {"transposed": Field("transposed")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[1].type

    def problems(self, node: Node) -> Problems:
        return _matrix_problems(node, has_right=True)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return (_backward if self.transposed else _forward)(*inputs)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        lower, b = result.inputs
        to_b = solve_triangular(lower, assume(cotangent, b.shape), transposed=not self.transposed)
        return [assume(_lower(_to_matrix(to_b, result, self.transposed)), lower.shape), to_b]

    def jvp(self, result: Value, *tangents: Value | None) -> Value:
        change, db = tangents
        return apply(
            self, [result.inputs[0], _residual(change and _lower(change), db, result, self.transposed)]
        )


def _matrix_problems(node: Node, *, has_right: bool = False, has_factors: bool = False) -> Problems:
    """For the inputs: a square matrix, then perhaps a right-hand side, then perhaps the matrix's `LU`."""
    yield from takes(node, 1 + has_right + has_factors)
    a = node.inputs[0]
    if not a.is_float or min(x.ndim for x in node.inputs) < 2:
        yield "an operand is no matrix of floats"
    yield from same_shape("the matrix", a.shape, (*a.shape[:-1], a.shape[-2]))
    if has_right:
        b = node.inputs[1]
        yield from same_type("the right-hand side", b.type, TensorType(a.dtype, (*a.shape[:-1], b.shape[-1])))
    if has_factors:
        yield from same_type("the factorisation", node.inputs[-1].type, LU().infer((), a))
    yield from in_compute_dtype(a)


def lu(a: Value) -> Value:
    return apply(LU(), [a])


def solve(a: Value, b: Value, factors: Value, *, transposed: bool = False) -> Value:
    return apply(Solve(transposed), [a, b, factors])


def log_abs_det(a: Value, factors: Value) -> Value:
    return apply(LogAbsDet(), [a, factors])


def cholesky(a: Value) -> Value:
    return apply(Cholesky(), [a])


def solve_triangular(lower: Value, b: Value, *, transposed: bool = False) -> Value:
    return apply(SolveTriangular(transposed), [lower, b])


def row_numbers(n: Size) -> Value:
    """``[n, 1]``."""
    return reshape(iota(n), (n, 1))


def diagonal(x: Value) -> Value:
    """``[..., n]``, of a matrix with `n` rows and at least as many columns."""
    return gather(x, x.ndim - 2, [iota(x.shape[-2])] * 2)


def identity_like(a: Value) -> Value:
    return broadcast(cast(compare_places("equal", a), a.dtype), a.shape)


def compare_places(comparison: str, a: Value) -> Value:
    """The number of each element's row, compared with that of its column."""
    rows = row_numbers(a.shape[-1])
    return elementwise(comparison, rows, swap_last(rows))


def _lower(a: Value) -> Value:
    return where(compare_places("less", a), 0, a)


def _lower_half(a: Value) -> Value:
    """The lower triangle, with its diagonal halved."""
    return where(compare_places("equal", a), elementwise("multiply", a, 0.5), _lower(a))


def _residual(da: Value | None, db: Value | None, x: Value, transposed: bool) -> Value:
    """``db - da @ x``: the right-hand side whose solution is the tangent of `x`."""
    if da is None:
        assert db is not None
        return db
    moved = matmul(swap_last(da) if transposed else da, x)
    return elementwise("subtract", db, moved) if db else elementwise("negative", moved)


def _to_matrix(to_b: Value, x: Value, transposed: bool) -> Value:
    """The cotangent of the matrix of a solve, from that of its right-hand side."""
    left, right = (x, to_b) if transposed else (to_b, x)
    return elementwise("negative", matmul(left, swap_last(right)))


# Substitution in NumPy. With `pivots`, the triangle is the multipliers of an `LU`, and its diagonal is 1.


def _swap_rows(x: Array, k: int, pivots: Array) -> None:
    other = pivots[..., k, None, :].astype(np.intp)
    row = np.take_along_axis(x, other, -2)
    np.put_along_axis(x, other, x[..., k, None, :].copy(), -2)
    x[..., k, None, :] = row


def _forward(lower: Array, b: Array, pivots: Array | None = None) -> Array:
    x = b.copy()
    for k in range(x.shape[-2]):
        if pivots is None:
            x[..., k, :] /= lower[..., k, k, None]
        else:
            _swap_rows(x, k, pivots)
        x[..., k + 1 :, :] -= lower[..., k + 1 :, k, None] * x[..., k, None, :]
    return x


def _backward(lower: Array, b: Array, pivots: Array | None = None) -> Array:
    """The transpose of `_forward`."""
    x = b.copy()
    for k in reversed(range(x.shape[-2])):
        x[..., k, :] -= (lower[..., k + 1 :, k, None] * x[..., k + 1 :, :]).sum(-2)
        if pivots is None:
            x[..., k, :] /= lower[..., k, k, None]
        else:
            _swap_rows(x, k, pivots)
    return x
