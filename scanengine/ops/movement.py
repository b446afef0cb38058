"""Ops that lay the same elements out another way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanengine.graph.dtypes import DType
from scanengine.graph.node import Array, Op, TensorType, Value, apply
from scanengine.graph.sizes import Shape, Size, select, stretched
from scanengine.ops.leaves import Constant, constant


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in row-major order, in the shape that the sizes give."""

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, sizes)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return inputs[0].reshape(sizes)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [reshape(cotangent, result.inputs[0].shape)]


@dataclass(frozen=True)
class Assume(Reshape):
    """The same array, under another spelling of its shape."""

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [assume(cotangent, result.inputs[0].shape)]


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, tuple(inputs[0].shape[axis] for axis in self.axes))

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [transpose(cotangent, map(self.axes.index, range(result.ndim)))]


@dataclass(frozen=True)
class Broadcast(Op):
    """Repeats axes of length 1.

    The sizes are the new shape, then a flag for each axis that is 1 where it is repeated.
    A flag is symbolic where a dim may be 1 only at run time.
    """

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, sizes[: inputs[0].ndim])

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], sizes[: inputs[0].ndim])

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        from scanengine.ops.reduce import reduce  # each is the other's adjoint

        # Split each axis into its repeats and its original length, and sum the repeats.
        [x] = result.inputs
        split: list[Size] = []
        repeats = []
        for before, after, flag in zip(x.shape, result.shape, repeated_axes(result), strict=True):
            if flag != 0:
                repeats.append(len(split))
                split.append(select(flag, after, 1))
            if flag != 1:
                split.append(after if flag == 0 else before)
        return [reshape(reduce("sum", reshape(cotangent, split), repeats), x.shape)]


def repeated_axes(result: Value) -> Shape:
    """The flags of a `Broadcast`."""
    return result.node.sizes[result.ndim :]


def reshape(x: Value, shape: Iterable[Size]) -> Value:
    shape = tuple(shape)
    return x if shape == x.shape else apply(Reshape(), [x], shape)


def assume(x: Value, shape: Shape) -> Value:
    return x if shape == x.shape else apply(Assume(), [x], shape)


def transpose(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    return x if axes == tuple(range(x.ndim)) else apply(Transpose(axes), [x])


def swap_last(x: Value) -> Value:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def move_axes(x: Value, source: Sequence[int], start: int) -> Value:
    """Gather the axes `source`, in that order, at position `start` of the result."""
    rest = [axis for axis in range(x.ndim) if axis not in source]
    return transpose(x, [*rest[:start], *source, *rest[start:]])


def with_rank(x: Value, ndim: int) -> Value:
    """`x` with leading axes of length 1, up to `ndim` in all."""
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def broadcast(x: Value, shape: Iterable[Size], flags: Iterable[Size] | None = None) -> Value:
    """`x` repeated to `shape`. Unless `flags` say otherwise, only axes of a literal 1 repeat."""
    shape = tuple(shape)
    x = with_rank(x, len(shape))
    if flags is None:
        flags = (int(before == 1 and after != 1) for before, after in zip(x.shape, shape, strict=True))
    flags = tuple(flags)
    return apply(Broadcast(), [x], shape + flags) if any(flags) else assume(x, shape)


def stretch(x: Value, shape: Shape) -> Value:
    """`x` repeated to `shape` by NumPy's rule, under which any axis may turn out to be 1."""
    x = with_rank(x, len(shape))
    pairs = zip(x.shape, shape, strict=True)
    return broadcast(x, shape, (int(b != 1) if a == 1 else stretched(a, b) for a, b in pairs))


def full(shape: Shape, number: Any, dtype: DType) -> Value:
    return broadcast(constant(number, dtype), shape)


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


def uniform_value(x: Value) -> Array | None:
    """The one constant that fills `x`, if a look of fixed depth finds it."""
    for _ in range(4):
        if isinstance(x.op, Constant):
            return x.op.array.reshape(()) if x.op.array.size == 1 else None
        if not isinstance(x.op, Reshape | Broadcast | Transpose):
            break
        x = x.inputs[0]
    return None


def is_filled_with(x: Value, number: float) -> bool:
    found = uniform_value(x)
    return found is not None and bool(found == number)
