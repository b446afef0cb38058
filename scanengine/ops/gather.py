"""Reading and writing at positions that integer arrays give.

The index arrays all have one shape, and address consecutive axes from `axis` on. A negative
index counts from the end. One that is out of range is the shape checker's to refuse; here it
is clamped, and an empty array reads as zeros, so that work moved out of a loop that runs no
step can never touch foreign memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanengine.graph.dtypes import INDEX, compute_dtype
from scanengine.graph.node import Array, Op, TensorType, Value, apply
from scanengine.graph.sizes import Shape, Size, maximum, product
from scanengine.ops.elementwise import cast, elementwise, where
from scanengine.ops.leaves import from_size, iota, undefined
from scanengine.ops.movement import assume, reshape, uniform_value, zeros_like


def _key(axis: int, shape: tuple[int, ...], indices: Sequence[Array]) -> tuple[Any, ...]:
    positions = (
        np.clip(np.where(i < 0, i + n, i), 0, n - 1) for i, n in zip(indices, shape[axis:], strict=False)
    )
    return (*[slice(None)] * axis, *positions, ...)


@dataclass(frozen=True)
class Gather(Op):
    """``x[:, ..., i, j]`` for the inputs ``x, i, j``."""

    axis: int

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        x, *indices = inputs
        return TensorType(
            x.dtype, x.shape[: self.axis] + indices[0].shape + x.shape[self.axis + len(indices) :]
        )

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        x, *indices = inputs
        if x.size == 0:
            shape = x.shape[: self.axis] + indices[0].shape + x.shape[self.axis + len(indices) :]
            return np.zeros(shape, x.dtype)
        return np.asarray(x[_key(self.axis, x.shape, indices)])

    def add_vjp(self, total: Value, cotangent: Value, result: Value) -> Value:
        """`total` plus the cotangent of the array, which touches only the part that was read."""
        return scatter(total, self.axis, result.inputs[1:], cotangent, adds=True)


@dataclass(frozen=True)
class Scatter(Op):
    """``x[:, ..., i, j] = part`` for the inputs ``x, part, i, j``.

    Where an index repeats, every part is added, or else the last one is kept.
    """

    axis: int
    adds: bool

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        x, part, *indices = inputs
        result = x.copy()
        if result.size and self.adds:
            np.add.at(result, _key(self.axis, x.shape, indices)[:-1], part)
        elif result.size:
            result[_key(self.axis, x.shape, indices)] = part
        return result

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        _, part, *indices = result.inputs
        to_part = assume(gather(cotangent, self.axis, indices), part.shape)
        if not self.adds:
            if indices[0].ndim:
                to_part = where(self._survivors(result), to_part, 0)
            cotangent = scatter(cotangent, self.axis, indices, zeros_like(part))
        return [cotangent, to_part, *[None] * len(indices)]

    def _survivors(self, result: Value) -> Value:
        """Which parts no later one overwrote."""
        base, part, *indices = result.inputs
        kept = elementwise("equal", _last_alike(base, self.axis, indices), _numbered(indices[0].shape))
        return reshape(kept, kept.shape + (1,) * (part.ndim - self.axis - kept.ndim))

    @property
    def label(self) -> str:
        return "scatter add" if self.adds else "scatter"


def gather(x: Value, axis: int, indices: Sequence[Value]) -> Value:
    return apply(Gather(axis), [x, *indices])


def take_row(x: Value, position: Size) -> Value:
    return gather(x, 0, [from_size(position)])


def is_last_position(index: Value, size: Size) -> bool:
    """Whether `index` is sure to mean the last of `size` elements, if there are any."""
    if index.ndim:
        return False
    position = index.as_size()
    return position in (-1, size - 1) or maximum(position + 1, 0) == size


def _numbered(shape: Shape) -> Value:
    return reshape(iota(product(shape)), shape)


def _last_alike(base: Value, axis: int, indices: Sequence[Value]) -> Value:
    """For each index, the number of the last that equals it: write each one's number, and read it back."""
    board = undefined(base.shape[axis : axis + len(indices)], INDEX)
    return gather(scatter(board, 0, indices, _numbered(indices[0].shape)), 0, indices)


def _added_in_parts(base: Value, axis: int, indices: Sequence[Value], part: Value) -> Value:
    """Add in the compute dtype, converting only the elements that change."""
    working, shape, last = compute_dtype(base.dtype), indices[0].shape, [_last_alike(base, axis, indices)]
    flat = (*part.shape[:axis], product(shape), *part.shape[axis + len(shape) :])
    before = reshape(cast(gather(base, axis, indices), working), flat)
    after = gather(scatter(before, axis, last, cast(part, working), adds=True), axis, last)
    return scatter(base, axis, indices, cast(after, base.dtype))


def scatter(base: Value, axis: int, indices: Sequence[Value], part: Value, *, adds: bool = False) -> Value:
    working = compute_dtype(base.dtype) if adds and indices[0].ndim else base.dtype
    if working != base.dtype and uniform_value(base) is None:
        return _added_in_parts(base, axis, indices, part)
    return cast(apply(Scatter(axis, adds), [cast(base, working), cast(part, working), *indices]), base.dtype)
