"""Reading, replacing and joining strided parts of arrays. The parts always lie inside."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scanengine.graph.node import Array, Node, TensorType, Value, apply
from scanengine.graph.saving import Field, SavedAs
from scanengine.graph.sizes import Shape, Size, total
from scanengine.graph.validity import Problems, SizesDisagree, distinct_axes, same_type, takes
from scanengine.ops.elementwise import common_shape
from scanengine.ops.movement import LinearOp, assume, spread, zeros_like


class Span(NamedTuple):
    """The positions ``start, start + step, ...`` along one axis, `length` of them."""

    start: Size
    length: Size
    step: Size = 1


Window = tuple[Span, ...]


def window_of(node: Node) -> Window:
    """The window of a `Slice` or a `SetSlice`."""
    return _window(node.sizes)


def _window(sizes: Shape) -> Window:
    return tuple(Span(*sizes[first : first + 3]) for first in range(0, len(sizes), 3))


def _flat(window: Iterable[Span]) -> Shape:
    return tuple(size for span in window for size in span)


def _python_slices(sizes: tuple[int, ...]) -> tuple[Any, ...]:
    slices = []
    for start, length, step in zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True):
        stop = start + length * step
        slices.append(slice(start, stop if stop >= 0 else None, step) if length else slice(0))
    return (*slices, ...)


def whole(shape: Shape) -> Window:
    return tuple(Span(0, size) for size in shape)


def along(shape: Shape, axis: int, span: Span) -> Window:
    """The window that is `span` along `axis`, and everything along the others."""
    return (*whole(shape[:axis]), span, *whole(shape[axis + 1 :]))


@dataclass(frozen=True)
class Slice(LinearOp):
    saved_as = SavedAs("slice")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[0].dtype, sizes[1::3])

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 1, 3 * node.inputs[0].ndim)
        yield from _window_problems(node)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.asarray(inputs[0][_python_slices(sizes)])

    def add_vjp(self, total: Value, cotangent: Value, result: Value) -> Value:
        """`total` plus the cotangent of the array, which touches only the part that was read."""
        return set_slice(total, window_of(result.node), cotangent, adds=True)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [self.add_vjp(zeros_like(result.inputs[0]), cotangent, result)]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return take_slice(inputs[0], (Span(0, inputs[0].shape[0]), *_window(sizes)))

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return {0: axis} if _is_whole_along(result, axis) else None


def _window_problems(node: Node) -> Problems:
    for (start, length, step), size in zip(window_of(node), node.inputs[0].shape, strict=True):
        ends = (start, start + (length - 1) * step) if isinstance(length, int) and length > 0 else ()
        if any(isinstance(room, int) and room < 0 for at in ends for room in (at, size - 1 - at)):
            yield SizesDisagree(f"{length} positions from {start} by {step} leave an axis of {size}")


def _is_whole_along(result: Value, axis: int) -> bool:
    return window_of(result.node)[axis] == Span(0, result.inputs[0].shape[axis])


@dataclass(frozen=True)
class SetSlice(LinearOp):
    """The first input, with the second written over a window of it, or added to that window."""

    adds: bool

    saved_as = SavedAs("set slice", {"adds": Field("adds")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 2, 3 * node.inputs[0].ndim)
        base, part = node.inputs
        yield from same_type("the part", part.type, Slice().infer(node.sizes, base))
        yield from _window_problems(node)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        result, key = inputs[0].copy(), _python_slices(sizes)
        result[key] = result[key] + inputs[1] if self.adds else inputs[1]
        return result

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        window, part = window_of(result.node), result.inputs[1]
        rest = cotangent if self.adds else set_slice(cotangent, window, zeros_like(part))
        return [rest, assume(take_slice(cotangent, window), part.shape)]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return apply(self, [spread(x, count) for x in inputs], (*Span(0, count), *sizes))

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return {0: axis, 1: axis} if _is_whole_along(result, axis) else None

    @property
    def label(self) -> str:
        return "add to slice" if self.adds else "set slice"


@dataclass(frozen=True)
class Concat(LinearOp):
    axis: int

    saved_as = SavedAs("concat", {"axis": Field("axis")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        before = common_shape([x.shape[: self.axis] for x in inputs])
        after = common_shape([x.shape[self.axis + 1 :] for x in inputs])
        return TensorType(inputs[0].dtype, (*before, total(x.shape[self.axis] for x in inputs), *after))

    def problems(self, node: Node) -> Problems:
        [result] = node.outputs
        for x in node.inputs:
            yield from distinct_axes([self.axis], x)
            shape = (*result.shape[: self.axis], x.shape[self.axis], *result.shape[self.axis + 1 :])
            yield from same_type("a part", x.type, TensorType(result.dtype, shape))

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        parts = zip(self.windows(result), result.inputs, strict=True)
        return [assume(take_slice(cotangent, window), x.shape) for window, x in parts]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return concatenate([spread(x, count) for x in inputs], self.axis + 1)

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return None if axis == self.axis else dict.fromkeys(range(len(result.inputs)), axis)

    def windows(self, result: Value) -> list[Window]:
        """Where each input lies in `result`."""
        windows = []
        start: Size = 0
        for x in result.inputs:
            windows.append(along(result.shape, self.axis, Span(start, x.shape[self.axis])))
            start = start + x.shape[self.axis]
        return windows


def take_slice(x: Value, window: Window) -> Value:
    return x if window == whole(x.shape) else apply(Slice(), [x], _flat(window))


def take_rows(x: Value, start: Size, length: Size) -> Value:
    return take_slice(x, along(x.shape, 0, Span(start, length)))


def flip(x: Value, axes: Sequence[int]) -> Value:
    spans = (Span(n - 1, n, -1) if axis in axes else Span(0, n) for axis, n in enumerate(x.shape))
    return take_slice(x, tuple(spans))


def set_slice(base: Value, window: Window, part: Value, *, adds: bool = False) -> Value:
    return apply(SetSlice(adds), [base, part], _flat(window))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else apply(Concat(axis), parts)
