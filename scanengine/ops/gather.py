"""Reading and writing at positions that integer arrays give.

The index arrays all have one shape, and address consecutive axes from `axis` on. A negative
index counts from the end. One that is out of range is the shape checker's to refuse; here it
is clamped, and an empty array reads as zeros, so that work moved out of a loop that runs no
step can never touch foreign memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scanengine.graph.dtypes import INDEX, compute_dtype
from scanengine.graph.node import Array, Node, TensorType, Value, apply
from scanengine.graph.saving import Field, SavedAs
from scanengine.graph.sizes import Shape, Size, maximum, product
from scanengine.graph.validity import Problems, distinct_axes, same_type
from scanengine.ops.elementwise import cast, elementwise, where
from scanengine.ops.leaves import from_size, iota, undefined
from scanengine.ops.movement import (
    LinearOp,
    assume,
    broadcast,
    move_axes,
    reshape,
    shared_by_members,
    spread,
    uniform_value,
    zeros_like,
)


def _key(axis: int, shape: tuple[int, ...], indices: Sequence[Array]) -> tuple[Any, ...]:
    positions = (
        np.clip(np.where(i < 0, i + n, i), 0, n - 1) for i, n in zip(indices, shape[axis:], strict=False)
    )
    return (*[slice(None)] * axis, *positions, ...)


def _index_problems(base: Value, axis: int, indices: Sequence[Value]) -> Problems:
    if not indices:
        yield "it has no index"
    yield from distinct_axes(range(axis, axis + len(indices)), base)
    for index in indices:
        yield from same_type("an index", index.type, TensorType(INDEX, indices[0].shape))


@dataclass(frozen=True)
class Gather(LinearOp):
    """``x[:, ..., i, j]`` for the inputs ``x, i, j``."""

    axis: int

    saved_as = SavedAs("gather", {"axis": Field("axis")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        x, *indices = inputs
        return TensorType(
            x.dtype, x.shape[: self.axis] + indices[0].shape + x.shape[self.axis + len(indices) :]
        )

    def problems(self, node: Node) -> Problems:
        return _index_problems(node.inputs[0], self.axis, node.inputs[1:])

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        x, *indices = inputs
        if x.size == 0:
            shape = x.shape[: self.axis] + indices[0].shape + x.shape[self.axis + len(indices) :]
            return np.zeros(shape, x.dtype)
        return np.asarray(x[_key(self.axis, x.shape, indices)])

    def add_vjp(self, total: Value, cotangent: Value, result: Value) -> Value:
        """`total` plus the cotangent of the array, which touches only the part that was read."""
        return scatter(total, self.axis, result.inputs[1:], cotangent, adds=True, is_gradient=True)

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        x, *indices = result.inputs
        return [self.add_vjp(zeros_like(x), cotangent, result), *[None] * len(indices)]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        x, *indices = inputs
        if alike := _shared_indices(indices):
            return gather(x, self.axis + 1, alike)
        indices = [spread(index, count) for index in indices]
        if table := shared_by_members(x):
            return move_axes(gather(table, self.axis, indices), [self.axis], 0)
        found = gather(_indexed_first(x, self.axis, len(indices)), 0, [_members_of(indices[0]), *indices])
        return _indexed_back(found, self.axis, indices[0].ndim - 1)

    def source_axes(self, result: Value, axis: int) -> dict[int, int]:
        count, rank = len(result.inputs) - 1, result.inputs[1].ndim
        if self.axis <= axis < self.axis + rank:
            return dict.fromkeys(range(1, 1 + count), axis - self.axis)
        return {0: axis if axis < self.axis else axis - rank + count}


def _shared_indices(indices: Sequence[Value]) -> list[Value] | None:
    shared = [x for index in indices if (x := shared_by_members(index))]
    return shared if len(shared) == len(indices) else None


def _members_of(index: Value) -> Value:
    """For each element of a batched `index`, the number of its member."""
    return broadcast(reshape(iota(index.shape[0]), (index.shape[0], *[1] * (index.ndim - 1))), index.shape)


def _indexed_first(x: Value, axis: int, count: int) -> Value:
    """A batched array with the `count` axes that a member has from `axis` on next to that of the members."""
    return move_axes(x, range(axis + 1, axis + 1 + count), 1)


def _indexed_back(x: Value, axis: int, count: int) -> Value:
    return move_axes(x, range(1, 1 + count), axis + 1)


@dataclass(frozen=True)
class Scatter(LinearOp):
    """``x[:, ..., i, j] = part`` for the inputs ``x, part, i, j``.

    Where an index repeats, every part is added, or else the last one is kept.
    """

    axis: int
    adds: bool
    is_gradient: bool = field(default=False, compare=False)
    """Whether it adds up the cotangents of a lookup, which a pass may do in a wider dtype."""

    saved_as = SavedAs(
        "scatter", {"axis": Field("axis"), "adds": Field("adds"), "gradient": Field("is_gradient")}
    )

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def problems(self, node: Node) -> Problems:
        base, part, *indices = node.inputs
        yield from _index_problems(base, self.axis, indices)
        yield from same_type("the part", part.type, Gather(self.axis).infer((), base, *indices))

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

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        base, part = (spread(x, count) for x in inputs[:2])
        write = functools.partial(scatter, adds=self.adds, is_gradient=self.is_gradient)
        if alike := _shared_indices(inputs[2:]):
            return write(base, self.axis + 1, alike, part)
        indices = [spread(index, count) for index in inputs[2:]]
        base = _indexed_first(base, self.axis, len(indices))
        part = _indexed_first(part, self.axis, indices[0].ndim - 1)
        return _indexed_back(
            write(base, 0, [_members_of(indices[0]), *indices], part), self.axis, len(indices)
        )

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        count, rank = len(result.inputs) - 2, result.inputs[2].ndim
        if self.axis <= axis < self.axis + count:
            return None
        return {0: axis, 1: axis if axis < self.axis else axis - count + rank}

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
    numbers = undefined(base.shape[axis : axis + len(indices)], INDEX)
    return gather(scatter(numbers, 0, indices, _numbered(indices[0].shape)), 0, indices)


def _added_in_parts(base: Value, axis: int, indices: Sequence[Value], part: Value) -> Value:
    """Add in the compute dtype, converting only the elements that change."""
    working, shape, last = compute_dtype(base.dtype), indices[0].shape, [_last_alike(base, axis, indices)]
    flat = (*part.shape[:axis], product(shape), *part.shape[axis + len(shape) :])
    before = reshape(cast(gather(base, axis, indices), working), flat)
    after = gather(scatter(before, axis, last, cast(part, working), adds=True), axis, last)
    return scatter(base, axis, indices, cast(after, base.dtype))


def scatter(
    base: Value,
    axis: int,
    indices: Sequence[Value],
    part: Value,
    *,
    adds: bool = False,
    is_gradient: bool = False,
) -> Value:
    working = compute_dtype(base.dtype) if adds and indices[0].ndim else base.dtype
    if working != base.dtype and uniform_value(base) is None:
        return _added_in_parts(base, axis, indices, part)
    op = Scatter(axis, adds, is_gradient)
    return cast(apply(op, [cast(base, working), cast(part, working), *indices]), base.dtype)
