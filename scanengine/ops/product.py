"""The matrix product."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from scanengine.graph.dtypes import compute_dtype
from scanengine.graph.node import Array, Op, TensorType, Value, apply
from scanengine.graph.sizes import Shape
from scanengine.ops.elementwise import cast
from scanengine.ops.movement import assume, swap_last


@dataclass(frozen=True)
class MatMul(Op):
    """Product of ``[..., m, k]`` and ``[..., k, n]``, whose batch axes are the same."""

    is_hoisted: bool = field(default=False, compare=False)
    """For ``explain``: whether it stands for a product at every step of a loop."""

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        a, b = inputs
        return TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.asarray(inputs[0] @ inputs[1])

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        a, b = result.inputs
        return [
            assume(matmul(cotangent, swap_last(b)), a.shape),
            assume(matmul(swap_last(a), cotangent), b.shape),
        ]


def matmul(a: Value, b: Value, *, is_hoisted: bool = False) -> Value:
    working = compute_dtype(a.dtype)
    return cast(apply(MatMul(is_hoisted), [cast(a, working), cast(b, working)]), a.dtype)
