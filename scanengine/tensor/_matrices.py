"""Diagonals, triangles and blocks."""

from __future__ import annotations

from typing import Any

from scanengine.graph.node import Value
from scanengine.graph.sizes import Size, maximum, minimum, total
from scanengine.ops.elementwise import add, cast, common_shape, elementwise, multiply, where
from scanengine.ops.gather import gather, scatter
from scanengine.ops.leaves import from_size, iota
from scanengine.ops.movement import broadcast, full, move_axes, reshape, with_rank
from scanengine.ops.slices import concatenate
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, begin, finish, to_axes, to_dtype, to_shape, to_size
from scanengine.tensor._creation import defaulted, zeros
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._shapes import parts_to_join
from scanengine.tensor._variable import TensorVariable


def _offsets(rows: Size, columns: Size) -> Value:
    """For each element of a matrix, the number of its diagonal."""
    return elementwise("subtract", reshape(iota(columns), (1, columns)), reshape(iota(rows), (rows, 1)))


def _along_diagonal(length: Size, k: Size) -> list[Value]:
    """The rows and the columns of diagonal `k`."""
    return [add(iota(length), from_size(maximum(first, 0))) for first in (-k, k)]


@hints_keywords
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> TensorVariable:
    """An ``[N, M]`` matrix with ones on diagonal `k`."""
    checks = Checks("eye")
    shape = to_shape(checks, (N, N if M is None else M))
    is_on = elementwise("equal", _offsets(*shape), from_size(to_size(checks, k, "k")))
    return defaulted(finish(checks, cast(is_on, to_dtype(dtype))), dtype)


@hints_keywords
def diagonal(x: TensorLike, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> TensorVariable:
    """The elements ``x[i, i + offset]`` of two axes, as a new last axis."""
    checks, value = begin("diagonal", x)
    value = move_axes(value, to_axes(checks, (axis1, axis2), value.ndim), value.ndim - 2)
    k = to_size(checks, offset, "the offset")
    rows, columns = value.shape[-2:]
    length = maximum(minimum(rows - maximum(-k, 0), columns - maximum(k, 0)), 0)
    return finish(checks, gather(value, value.ndim - 2, _along_diagonal(length, k)))


def diag(v: TensorLike, k: Any = 0) -> TensorVariable:
    """Of a matrix, diagonal `k`. Of a vector, the matrix that has it there and is otherwise zero."""
    checks, value = begin("diag", v)
    if value.ndim == 2:
        return diagonal(v, k)
    if value.ndim != 1:
        checks.refuse(Code.RANK)
    [length], offset = value.shape, to_size(checks, k, "k")
    side = length + maximum(offset, -offset)
    return finish(
        checks, scatter(full((side, side), 0, value.dtype), 0, _along_diagonal(length, offset), value)
    )


def trace(x: TensorLike, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> TensorVariable:
    """The sum of a `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1)


def _triangle(name: str, x: TensorLike, k: Any) -> TensorVariable:
    checks, value = begin(name, x)
    if not value.ndim:
        checks.refuse(Code.RANK)
    if value.ndim == 1:
        value = broadcast(value, value.shape * 2)
    sides = _offsets(*value.shape[-2:]), from_size(to_size(checks, k, "k"))
    return finish(checks, where(elementwise("less_equal", *sides[:: 1 if name == "tril" else -1]), value, 0))


def tril(x: TensorLike, k: Any = 0) -> TensorVariable:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return _triangle("tril", x, k)


def triu(x: TensorLike, k: Any = 0) -> TensorVariable:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return _triangle("triu", x, k)


def block_diag(*arrs: TensorLike) -> TensorVariable:
    """The matrices along a diagonal, and zeros elsewhere. A vector is a row, and batch axes broadcast."""
    if not arrs:
        return zeros((1, 0))
    checks, given = parts_to_join("block_diag", arrs)
    blocks = checks.broadcast([with_rank(x, max(x.ndim, 2)) for x in given], skip_last=2)
    batch, rows = common_shape([x.shape[:-2] for x in blocks]), []
    for at, block in enumerate(blocks):
        height = (*batch, block.shape[-2])
        left, right = (total(x.shape[-1] for x in side) for side in (blocks[:at], blocks[at + 1 :]))
        before, after = ([full((*height, n), 0, block.dtype)] * (n != 0) for n in (left, right))
        rows.append(concatenate([*before, broadcast(block, (*height, block.shape[-1])), *after], len(height)))
    return finish(checks, concatenate(rows, len(batch)))


def kron(a: TensorLike, b: TensorLike) -> TensorVariable:
    """The Kronecker product: blocks of `b`, each times an element of `a`."""
    checks, given = parts_to_join("kron", [a, b])
    outer, inner = (with_rank(x, max(each.ndim for each in given)) for x in given)
    blocks = multiply(
        reshape(outer, (size for n in outer.shape for size in (n, 1))),
        reshape(inner, (size for n in inner.shape for size in (1, n))),
    )
    return finish(checks, reshape(blocks, (m * n for m, n in zip(outer.shape, inner.shape, strict=True))))
