"""Updates whose writes lie in branches and loops. The program keeps track of a box that holds them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import Node, Value
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Size, maximum, minimum
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import add, elementwise, where
from scanengine.ops.gather import Scatter
from scanengine.ops.leaves import from_size, new_input, parameter
from scanengine.ops.movement import Assume, Reshape, Transpose, reshape
from scanengine.ops.reduce import reduce
from scanengine.ops.scan import Carry, Scan
from scanengine.ops.slices import SetSlice, Span, set_slice, take_slice, window_of
from scanengine.runtime.in_place.versions import earlier_versions
from scanengine.runtime.in_place.writes import UpdateRecipe

_FAR = 2**62


class _Extent(NamedTuple):
    """The lowest and the highest position written along one axis."""

    first: Value
    last: Value

    def joined(self, other: _Extent) -> _Extent:
        return _Extent(
            elementwise("minimum", self.first, other.first), elementwise("maximum", self.last, other.last)
        )


Box = tuple[_Extent | None, ...]
"""None stands for a whole axis."""


class Tracking(Rebuilder):
    """Copies a graph, and works out beside each of `versions` where it may differ from the variable.

    Inside a loop, that is from the state at the start of the step.
    """

    def __init__(self, versions: set[Value]) -> None:
        super().__init__()
        self._versions = versions
        self._boxes: dict[Value, Box] = {}

    def box(self, old: Value) -> Box:
        return self._boxes.get(old) or (_Extent(from_size(_FAR), from_size(-1)),) * old.ndim

    def visit(self, node: Node) -> Sequence[Value | None]:
        if self._versions.isdisjoint(node.outputs):
            return super().visit(node)
        if isinstance(node.op, Scan):
            return self._visit_loop(node, node.op)
        [old], new = node.outputs, node.op.rebuild(node, self)
        boxes = [self.box(node.inputs[at]) for at in earlier_versions(old)]
        match node.op:
            case Transpose(axes):
                self._boxes[old] = tuple(boxes[0][axis] for axis in axes)
            case Reshape() if not isinstance(node.op, Assume) and old.shape != node.inputs[0].shape:
                self._boxes[old] = (None,) * old.ndim
            case Cond():  # the positions of a branch that is not taken must not be computed
                self._boxes[old] = tuple(
                    a and b and _Extent(*(cond(new.inputs[0], *pair) for pair in zip(a, b, strict=True)))
                    for a, b in zip(*boxes, strict=True)
                )
            case SetSlice() | Scatter():
                self._boxes[old] = _joined(boxes[0], _written_by(new))
            case _:
                self._boxes[old] = _joined(*boxes) if len(boxes) == 2 else boxes[0]
        return new.outputs

    def _visit_loop(self, node: Node, old: Scan) -> Sequence[Value]:
        loop, places = old.rebuilt(self), {}
        carries = list(loop.carries)
        tracked = {
            x: carry for x, carry in zip(node.outputs, old.carries, strict=False) if x in self._versions
        }
        for final, carry in tracked.items():
            extents = zip(self.box(carry.initial), self.box(carry.next), strict=True)
            for axis, (before, of_step) in enumerate(extents):
                if before and of_step:
                    so_far = _Extent(parameter(loop.scope, INDEX, ()), parameter(loop.scope, INDEX, ()))
                    places[final, axis] = len(carries)
                    carries += map(Carry, so_far, before, so_far.joined(of_step))
        finals, stacked, steps = replace(loop, carries=tuple(carries)).run()
        found = {key: _Extent(*finals[at : at + 2]) for key, at in places.items()}
        self._boxes |= {x: tuple(found.get((x, axis)) for axis in range(x.ndim)) for x in tracked}
        return (*finals[: len(loop.carries)], *stacked, steps)


def _joined(a: Box, b: Box) -> Box:
    return tuple(x and y and x.joined(y) for x, y in zip(a, b, strict=True))


def _written_by(node: Node) -> Box:
    shape = node.outputs[0].shape
    if isinstance(node.op, Scatter):
        indices = dict(enumerate(node.inputs[2:], node.op.axis))
        return tuple(_of_index(indices[at], n) if at in indices else None for at, n in enumerate(shape))
    return tuple(
        None if span.length == n else _of_span(span) for span, n in zip(window_of(node), shape, strict=True)
    )


def _of_span(span: Span) -> _Extent:
    ends = span.start, span.start + (span.length - 1) * span.step
    return _Extent(from_size(minimum(*ends)), from_size(maximum(*ends)))


def _of_index(index: Value, size: Size) -> _Extent:
    positions = where(elementwise("less", index, 0), add(index, from_size(size)), index)
    return _Extent(*(reshape(reduce(kind, positions, range(index.ndim)), ()) for kind in ("min", "max")))


def recipe_for_box(box: Box, variable: Value) -> UpdateRecipe:
    """Copy the box from the new array, which is an input but no operand."""
    old, new = new_input(*variable.type), new_input(*variable.type)
    operands: list[Value] = []
    inputs: list[Value] = []
    window = []
    for extent, size in zip(box, variable.shape, strict=True):
        span = Span(0, size)
        if extent:
            operands += extent
            inputs += (ends := [new_input(INDEX, ()) for _ in extent])
            first, last = (
                minimum(maximum(x.as_size(), low), size) for x, low in zip(ends, (0, -1), strict=True)
            )
            span = Span(first, maximum(minimum(last + 1, size) - first, 0))
        window.append(span)
    return UpdateRecipe(
        operands, [*inputs, new, old], set_slice(old, tuple(window), take_slice(new, tuple(window)))
    )
