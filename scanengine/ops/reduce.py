"""Ops that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanengine.graph.dtypes import DTYPES, FLOAT64, FLOATS, DType, compute_dtype
from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.saving import Field, SavedAs
from scanengine.graph.sizes import Shape, Size
from scanengine.graph.validity import Problems, distinct_axes, in_compute_dtype, takes
from scanengine.ops.elementwise import add, cast, elementwise, multiply, where
from scanengine.ops.leaves import constant
from scanengine.ops.movement import LinearOp, broadcast
from scanengine.ops.slices import flip

COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""The scalar function of each kind of reduction."""
_SAFE_POWER = 1000
"""Two to this power, and its inverse, are normal numbers in float64."""


def identity_of(kind: str, dtype: DType) -> Array:
    """The result of reducing nothing."""
    number: Any
    if kind in ("sum", "prod"):
        number = kind == "prod"
    elif dtype in FLOATS:
        number = np.inf if kind == "min" else -np.inf
    else:
        number = DTYPES[dtype].most if kind == "min" else DTYPES[dtype].least
    return np.array(number, dtype)


@dataclass(frozen=True)
class Reduce(Op):
    """Combines along `axes`, which stay in the result with length 1."""

    kind: str
    axes: tuple[int, ...]

    saved_as = SavedAs("reduce", {"kind": Field("kind"), "axes": Field("axes")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        [x] = inputs
        return TensorType(x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)))

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 1)
        if self.kind not in COMBINERS:
            yield f"there is no reduction {self.kind!r}"
        yield from distinct_axes(self.axes, node.inputs[0])
        yield from in_compute_dtype(node.inputs[0])

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        [x] = inputs
        # Along a leading axis NumPy adds one by one, which is too rough for an oracle.
        exact = np.float64 if self.kind == "sum" and x.dtype in FLOATS else x.dtype
        combine = getattr(np, COMBINERS[self.kind])
        result = combine.reduce(x, self.axes, exact, keepdims=True, initial=identity_of(self.kind, x.dtype))
        return np.asarray(result, x.dtype)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        [x] = result.inputs
        if self.kind == "sum":
            return [broadcast(cotangent, x.shape)]
        if self.kind == "prod":
            return [multiply(cotangent, self._product_of_others(x))]
        is_best, ties = self._winners(result)
        return [where(is_best, elementwise("divide", cotangent, ties), 0)]

    def jvp(self, result: Value, *tangents: Value | None) -> Value:
        [x], [tangent] = result.inputs, tangents
        assert tangent is not None
        if self.kind == "sum":
            return apply(self, [tangent])
        if self.kind == "prod":
            return reduce("sum", multiply(tangent, self._product_of_others(x)), self.axes)
        is_best, ties = self._winners(result)
        return elementwise("divide", reduce("sum", where(is_best, tangent, 0), self.axes), ties)

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return reduce(self.kind, inputs[0], (axis + 1 for axis in self.axes))

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return None if axis in self.axes else {0: axis}

    def _winners(self, result: Value) -> tuple[Value, Value]:
        """Which elements equal an extremum, and how many do, or 1 if none."""
        is_best = elementwise("equal", result.inputs[0], result)
        return is_best, elementwise("maximum", reduce("sum", cast(is_best, result.dtype), self.axes), 1)

    def _product_of_others(self, x: Value) -> Value:
        """For each element, the product of all the others, even where that of all is out of range.

        It is the whole product divided by the element, with the powers of two kept apart.
        """
        wide = cast(x, FLOAT64)
        size = elementwise("absolute", wide)
        is_ordinary = elementwise("and", elementwise("less", 0, size), elementwise("less", size, math.inf))
        ordinary = where(is_ordinary, wide, where(elementwise("less", wide, 0), constant(-1, FLOAT64), 1))
        exponents = elementwise("rint", _log2_of_size(ordinary))
        mantissas = _scaled(ordinary, elementwise("negative", exponents))
        mantissa, exponent = self._split_product(mantissas)
        others = multiply(elementwise("divide", mantissa, mantissas), self._special_factor(wide))
        return cast(_scaled(others, add(exponent, self._sum_of_others(exponents))), x.dtype)

    def _split_product(self, mantissas: Value) -> tuple[Value, Value]:
        """The product of numbers near 1 or -1, as one such number and a power of two."""
        logarithms = _log2_of_size(mantissas)
        exponent = elementwise("rint", reduce("sum", logarithms, self.axes))
        # Multiplying is exact where it can be, but thousands of factors could still leave the range.
        is_safe = elementwise(
            "less", reduce("sum", elementwise("absolute", logarithms), self.axes), _SAFE_POWER
        )
        multiplied = reduce("prod", where(is_safe, mantissas, elementwise("sign", mantissas)), self.axes)
        rest = elementwise("subtract", reduce("sum", where(is_safe, 0, logarithms), self.axes), exponent)
        return multiply(multiplied, elementwise("exp2", rest)), exponent

    def _special_factor(self, x: Value) -> Value:
        """What the zeros, infinities and NaNs among the other elements multiply their product by."""

        def others_that(holds: Value) -> Value:
            return self._sum_of_others(cast(holds, x.dtype))

        is_zero = elementwise("equal", x, 0)
        zeros = others_that(is_zero)
        # One other zero makes the product 0, yet it still has a slope in that zero.
        lone_zero = where(elementwise("equal", zeros, 1), self._sum_of_others(where(is_zero, x, 0)), 0)
        factor = where(elementwise("equal", zeros, 0), 1, lone_zero)
        infinities = others_that(elementwise("equal", elementwise("absolute", x), math.inf))
        factor = multiply(factor, where(elementwise("equal", infinities, 0), constant(1, x.dtype), math.inf))
        return where(elementwise("equal", others_that(elementwise("not_equal", x, x)), 0), factor, math.nan)

    def _sum_of_others(self, x: Value) -> Value:
        return elementwise("subtract", reduce("sum", x, self.axes), x)

    @property
    def label(self) -> str:
        return f"{self.kind} over {list(self.axes)}"


def _log2_of_size(x: Value) -> Value:
    return elementwise("log2", elementwise("absolute", x))


def _scaled(x: Value, exponent: Value) -> Value:
    """``x * 2**exponent`` for a whole `exponent`, by two factors that are each finite and not zero."""
    exponent = elementwise("minimum", elementwise("maximum", exponent, -2 * _SAFE_POWER), 2 * _SAFE_POWER)
    half = elementwise("floor", elementwise("multiply", exponent, 0.5))
    rest = elementwise("subtract", exponent, half)
    return multiply(multiply(x, elementwise("exp2", half)), elementwise("exp2", rest))


@dataclass(frozen=True)
class CumSum(LinearOp):
    axis: int

    saved_as = SavedAs("running sum", {"axis": Field("axis")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 1)
        yield from distinct_axes([self.axis], node.inputs[0])
        yield from in_compute_dtype(node.inputs[0])

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.cumsum(inputs[0], self.axis, inputs[0].dtype)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [flip(cumsum_along(flip(cotangent, [self.axis]), self.axis), [self.axis])]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return cumsum_along(inputs[0], self.axis + 1)

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return None if axis == self.axis else {0: axis}


def reduce(kind: str, x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    return cast(apply(Reduce(kind, axes), [cast(x, compute_dtype(x.dtype))]), x.dtype) if axes else x


def cumsum_along(x: Value, axis: int) -> Value:
    return cast(apply(CumSum(axis), [cast(x, compute_dtype(x.dtype))]), x.dtype)
