"""Ops that lay the same elements out another way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanengine.graph.dtypes import DType
from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.saving import Field, SavedAs
from scanengine.graph.sizes import Shape, Size, product, select, stretched
from scanengine.graph.validity import Problems, SizesDisagree, disagree, same_shape, takes
from scanengine.ops.leaves import Constant, constant


class LinearOp(Op):
    """An op that is linear in its float inputs together, and so is its own derivative."""

    def jvp(self, result: Value, *tangents: Value | None) -> Value:
        pairs = zip(result.inputs, tangents, strict=True)
        return apply(self, [t or (zeros_like(x) if x.is_float else x) for x, t in pairs], result.node.sizes)


@dataclass(frozen=True)
class Reshape(LinearOp):
    """The same elements in row-major order, in the shape that the sizes give."""

    saved_as = SavedAs("reshape")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, sizes)

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 1, len(node.sizes))
        [x] = node.inputs
        if disagree(product(x.shape), product(node.sizes)):
            yield SizesDisagree(f"{x!r} does not fill the shape {list(node.sizes)}")

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return inputs[0].reshape(sizes)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [reshape(cotangent, result.inputs[0].shape)]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return apply(self, inputs, (inputs[0].shape[0], *sizes))

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        before, key = result.inputs[0].shape, (product(result.shape[:axis]), result.shape[axis])
        return next(({0: at} for at, size in enumerate(before) if (product(before[:at]), size) == key), None)


@dataclass(frozen=True)
class Assume(Reshape):
    """The same array, under another spelling of its shape."""

    saved_as = SavedAs("assume")

    def problems(self, node: Node) -> Problems:
        yield from same_shape("the operand", node.inputs[0].shape, node.sizes)
        yield from super().problems(node)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [assume(cotangent, result.inputs[0].shape)]

    def source_axes(self, result: Value, axis: int) -> dict[int, int]:
        return {0: axis}


@dataclass(frozen=True)
class Transpose(LinearOp):
    axes: tuple[int, ...]

    saved_as = SavedAs("transpose", {"axes": Field("axes")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, tuple(inputs[0].shape[axis] for axis in self.axes))

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 1)
        if sorted(self.axes) != list(range(node.inputs[0].ndim)):
            yield f"{list(self.axes)} is no permutation of the axes of {node.inputs[0]!r}"

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [transpose(cotangent, map(self.axes.index, range(result.ndim)))]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return transpose(inputs[0], (0, *(axis + 1 for axis in self.axes)))

    def source_axes(self, result: Value, axis: int) -> dict[int, int]:
        return {0: self.axes[axis]}


@dataclass(frozen=True)
class Broadcast(LinearOp):
    """Repeats axes of length 1.

    The sizes are the new shape, then a flag for each axis that is 1 where it is repeated.
    A flag is symbolic where a dim may be 1 only at run time.
    """

    saved_as = SavedAs("broadcast")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, sizes[: inputs[0].ndim])

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 1, 2 * node.inputs[0].ndim)
        [x], [result] = node.inputs, node.outputs
        axes = zip(x.shape, result.shape, repeated_axes(result), strict=True)
        wanted = (1 if flag == 1 else after if flag == 0 else before for before, after, flag in axes)
        yield from same_shape("the operand", x.shape, tuple(wanted))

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

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        [x], ndim = inputs, len(sizes) // 2
        return broadcast(x, (x.shape[0], *sizes[:ndim]), (0, *sizes[ndim:]))

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return {0: axis} if repeated_axes(result)[axis] == 0 else None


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
    missing = ndim - len(x.shape)
    return reshape(x, (1,) * missing + x.shape) if missing > 0 else x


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


def spread(x: Value, count: Size) -> Value:
    """An input of a batching rule, with a row for each member."""
    return broadcast(x, (count, *x.shape[1:]))


def shared_by_members(x: Value) -> Value | None:
    """An input of a batching rule without its first axis, if the members share it."""
    if x.shape[0] != 1:
        return None
    is_wrapped = type(x.op) is Reshape and x.inputs[0].shape == x.shape[1:]
    return x.inputs[0] if is_wrapped else reshape(x, x.shape[1:])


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
