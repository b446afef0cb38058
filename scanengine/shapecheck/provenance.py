"""Following an axis back through the program as written, to where its size was settled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scanengine._locks import cached_property
from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import Atom, Size, product
from scanengine.graph.walk import ancestors
from scanengine.ops.annotations import Annotation, Clamped
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Gather
from scanengine.ops.leaves import Input, Parameter
from scanengine.ops.linalg import Solve
from scanengine.ops.movement import Assume, Broadcast, Reshape, Transpose, repeated_axes
from scanengine.ops.product import MatMul
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Concat

_MAX_VISITS = 400
_MAX_CAUSES = 6


class Cause(NamedTuple):
    """An axis whose size is not simply that of an axis before it."""

    value: Value
    axis: int
    is_direct: bool = True
    """False if it only went into the size, through a slice or a concatenation."""
    is_scanned: bool = False
    """Whether a loop took the array apart into rows on the way."""

    @property
    def size(self) -> Size:
        return self.value.shape[self.axis]

    @property
    def is_slice(self) -> bool:
        return isinstance(op := self.value.op, Clamped) and any(op.written[self.axis])

    @property
    def is_join(self) -> bool:
        return isinstance(op := self.value.op, Concat) and op.axis == self.axis

    def bounds(self) -> list[tuple[Size | None, ...]]:
        """For a slice: the start, stop and step that were asked for along each axis."""
        assert isinstance(self.value.op, Clamped)
        asked = iter(self.value.node.sizes)
        return [tuple(next(asked) if given else None for given in axis) for axis in self.value.op.written]


class Provenance:
    """The walk reads no numbers, so a guard can record in advance all that a report will ask for."""

    def __init__(self, roots: Sequence[Value]) -> None:
        self._roots = roots

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self._roots, bodies=True)

    @cached_property
    def _loops(self) -> list[Scan]:
        return [node.op for node in self.nodes if isinstance(node.op, Scan)]

    @cached_property
    def _sequences(self) -> dict[Value, Value]:
        return {sequence.row: sequence.source for loop in self._loops for sequence in loop.sequences}

    @cached_property
    def _initials(self) -> dict[Value, Value]:
        return {carry.current: carry.initial for loop in self._loops for carry in loop.carries}

    def binder(self, dim: Atom) -> Cause | None:
        """The first input that has `dim` in its shape."""
        inputs = (node.outputs[0] for node in self.nodes if isinstance(node.op, Input))
        return next((Cause(x, x.shape.index(dim.size)) for x in inputs if dim.size in x.shape), None)

    def causes(self, value: Value, axis: int) -> list[Cause]:
        """Where the size of an axis may have come from, first operands first.

        Sizes that broadcast are all listed, because only their values tell which one prevailed.
        """
        found: list[Cause] = []
        seen: set[Cause] = set()
        pending = [Cause(value, axis)]
        while pending and len(seen) < _MAX_VISITS and len(found) < _MAX_CAUSES:
            at = pending.pop()
            if at in seen:
                continue
            seen.add(at)
            earlier = [at._replace(value=x, axis=its) for x, its in self._earlier(at.value, at.axis)]
            if at.is_slice or at.is_join or not earlier:
                found.append(at)
                earlier = [each._replace(is_direct=False) for each in earlier]
            elif at.value in self._sequences:
                earlier = [each._replace(is_scanned=True) for each in earlier]
            pending += reversed(earlier)
        return found

    def _earlier(self, value: Value, axis: int) -> Iterable[tuple[Value, int]]:
        inputs = value.inputs
        match value.op:
            case Clamped():
                return [(inputs[1], axis)]
            case Annotation() | Assume():
                return [(inputs[value.index], axis)]
            case Parameter():
                row, state = self._sequences.get(value), self._initials.get(value)
                return [(row, axis + 1)] if row else [(state, axis)] if state else []
            case Scan() as loop:
                if value.index < len(loop.carries):
                    return [(loop.carries[value.index].initial, axis)]
                return [(loop.stacks[value.index - len(loop.carries)].value, axis - 1)] if axis else []
            case Elementwise():
                return [(x, axis) for x in inputs if x.shape[axis] != 1 or value.shape[axis] == 1]
            case Broadcast():
                return [] if repeated_axes(value)[axis] == 1 else [(inputs[0], axis)]
            case Transpose(axes):
                return [(inputs[0], axes[axis])]
            case Reshape():
                return [(inputs[0], its) for its in _same_axes(value, axis)[:1]]
            case MatMul():
                return [(inputs[axis == value.ndim - 1], axis)]
            case Solve() if axis == value.ndim - 1:
                return [(inputs[1], axis)]
            case Concat():
                return [(x, axis) for x in inputs]
            case Gather(first):
                past = axis - first - inputs[1].ndim
                if axis >= first and past < 0:
                    return [(inputs[1], axis - first)]
                return [(inputs[0], axis if axis < first else first + len(inputs) - 1 + past)]
        return [(x, axis) for x in inputs if x.ndim == value.ndim and x.shape[axis] == value.shape[axis]][:1]


def _same_axes(reshaped: Value, axis: int) -> list[int]:
    """The axes before a reshape that it left alone, as `axis`."""
    old, new = reshaped.inputs[0].shape, reshaped.shape
    return [
        its
        for its, size in enumerate(old)
        if size == new[axis]
        and (product(old[:its]) == product(new[:axis]) or product(old[its:]) == product(new[axis:]))
    ]


def sizes_quoted(cause: Cause) -> list[Size]:
    """Every size that the account of `cause` may mention."""
    value = cause.value
    if cause.is_slice:
        return [*value.node.sizes, *value.shape, *value.inputs[1].shape]
    return [x.shape[cause.axis] for x in value.inputs] if cause.is_join else [cause.size]
