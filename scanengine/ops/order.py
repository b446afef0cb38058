"""Ops that find positions by the order of the elements on the last axis. NaN is above every number.

They give integers, so derivatives pass through the lookups that use them. No device lowers them:
``passes/sorting.py`` expands them once sizes are known.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scanengine.graph.dtypes import INDEX, compute_dtype
from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.saving import Field, SavedAs
from scanengine.graph.sizes import Shape, Size, product
from scanengine.graph.validity import Problems, distinct_axes, in_compute_dtype, same_type, takes
from scanengine.ops.elementwise import cast
from scanengine.ops.gather import gather
from scanengine.ops.leaves import iota
from scanengine.ops.movement import broadcast, reshape, shared_by_members, spread


class OfLines(Op):
    """An op on the last axis of its inputs, which share the others."""

    def vjp(self, cotangent: Value, result: Value) -> list[None]:
        return [None] * len(result.inputs)

    def jvp(self, result: Value, *tangents: Value | None) -> None:
        return None

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return apply(self, [spread(x, count) for x in inputs], sizes)

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        return dict.fromkeys(range(len(result.inputs)), axis) if axis < result.ndim - 1 else None


@dataclass(frozen=True)
class ArgSort(OfLines):
    """The positions of the elements, from the least up. Equal ones keep their order."""

    saved_as = SavedAs("argsort")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(INDEX, inputs[0].shape)

    def problems(self, node: Node) -> Problems:
        return _line_problems(node, 1)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.argsort(inputs[0], kind="stable").astype(INDEX)


@dataclass(frozen=True)
class TopK(OfLines):
    """The positions of the greatest elements, from the greatest down. Equal ones keep their order.

    The size says how many, and is at most the length of the axis.
    """

    saved_as = SavedAs("top k")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(INDEX, (*inputs[0].shape[:-1], *sizes))

    def problems(self, node: Node) -> Problems:
        return _line_problems(node, 1, sizes=1)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        from_the_end = np.argsort(inputs[0][..., ::-1], kind="stable")[..., ::-1][..., : sizes[0]]
        return np.asarray(inputs[0].shape[-1] - 1 - from_the_end, INDEX)


@dataclass(frozen=True)
class SearchSorted(OfLines):
    """For each element of the second input, how many of the first, which is sorted, lie below it."""

    counts_equal: bool
    """Whether those that equal it count too."""

    saved_as = SavedAs("searchsorted", {"counts equal": Field("counts_equal")})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(INDEX, inputs[1].shape)

    def problems(self, node: Node) -> Problems:
        return _line_problems(node, 2)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        lines, wanted = inputs
        found = np.empty(wanted.shape, INDEX)
        for at in np.ndindex(wanted.shape[:-1]):
            found[at] = np.searchsorted(lines[at], wanted[at], "right" if self.counts_equal else "left")
        return found

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        lines, wanted = inputs
        if lines.ndim == 2 and (line := shared_by_members(lines)):
            return reshape(apply(self, [line, reshape(wanted, [product(wanted.shape)])]), wanted.shape)
        return super().batch(count, sizes, *inputs)


def _line_problems(node: Node, inputs: int, sizes: int = 0) -> Problems:
    yield from takes(node, inputs, sizes)
    first = node.inputs[0]
    for x in node.inputs:
        yield from distinct_axes([x.ndim - 1], x)
        yield from same_type("an operand", x.type, TensorType(first.dtype, (*first.shape[:-1], x.shape[-1])))
    yield from in_compute_dtype(first)


def _comparable(x: Value) -> Value:
    return cast(x, compute_dtype(x.dtype))


def argsort(x: Value) -> Value:
    return apply(ArgSort(), [_comparable(x)])


def top_k(x: Value, k: Size) -> Value:
    return apply(TopK(), [_comparable(x)], [k])


def searchsorted(lines: Value, wanted: Value, *, counts_equal: bool) -> Value:
    return apply(SearchSorted(counts_equal), [_comparable(lines), _comparable(wanted)])


def take_from_lines(x: Value, positions: Value) -> Value:
    """``x[i, j, positions[i, j, k]]``, and any further axes of `x`."""
    shape = positions.shape
    lines = (reshape(iota(n), (n, *[1] * (len(shape) - axis - 1))) for axis, n in enumerate(shape[:-1]))
    return gather(x, 0, [*(broadcast(each, shape) for each in lines), positions])
