"""The matrix product."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from scanengine.graph.dtypes import compute_dtype
from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.saving import SavedAs
from scanengine.graph.sizes import Shape, Size, product
from scanengine.graph.validity import Problems, in_compute_dtype, same_type, takes
from scanengine.ops.elementwise import add, cast
from scanengine.ops.movement import assume, reshape, shared_by_members, spread, swap_last, with_rank


@dataclass(frozen=True)
class MatMul(Op):
    """Product of ``[..., m, k]`` and ``[..., k, n]``, whose batch axes are the same.

    The operands have the dtype that it accumulates in: see `matmul`.
    """

    is_hoisted: bool = field(default=False, compare=False)
    """For ``explain``: whether it stands for a product at every step of a loop."""
    sums_steps: bool = field(default=False, compare=False)
    """Whether it is the sum of such products, which only the total that it goes into reads."""

    saved_as = SavedAs("matmul", unsaved=("is_hoisted", "sums_steps"))

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        a, b = inputs
        return TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 2)
        a, b = node.inputs
        if min(a.ndim, b.ndim) < 2:
            yield "an operand is no matrix"
        wanted = TensorType(a.dtype, (*a.shape[:-2], a.shape[-1], b.shape[-1]))
        yield from same_type("the second operand", b.type, wanted)
        yield from in_compute_dtype(a)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.asarray(inputs[0] @ inputs[1])

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        a, b = result.inputs
        return [
            assume(matmul(cotangent, swap_last(b)), a.shape),
            assume(matmul(swap_last(a), cotangent), b.shape),
        ]

    def jvp(self, result: Value, *tangents: Value | None) -> Value:
        (a, b), (da, db) = result.inputs, tangents
        return functools.reduce(add, [matmul(x, y) for x, y in [(da, b), (a, db)] if x and y])

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        a, b = inputs
        if b.ndim == 3 and (weights := shared_by_members(b)):
            rows = reshape(a, (product(a.shape[:2]), a.shape[2]))
            return reshape(apply(self, [rows, weights]), (*a.shape[:2], b.shape[2]))
        if a.ndim == 3 and (weights := shared_by_members(a)):
            return swap_last(self.batch(count, sizes, swap_last(b), with_rank(swap_last(weights), 3)))
        return apply(self, [spread(a, count), spread(b, count)])

    def source_axes(self, result: Value, axis: int) -> dict[int, int]:
        return {0: axis, 1: axis} if axis < result.ndim - 2 else {int(axis == result.ndim - 1): axis}


def matmul(a: Value, b: Value) -> Value:
    """Accumulates in the dtype that the table of dtypes gives, and rounds once."""
    accumulator = compute_dtype(a.dtype)
    return cast(apply(MatMul(), [cast(a, accumulator), cast(b, accumulator)]), a.dtype)
