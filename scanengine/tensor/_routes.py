"""From a key that has been checked to primitives, at a cost that follows the part and not the array.

As written, ``x[t : t + 3, j]`` is a gather and then a slice, which copies a whole column to keep three
elements of it. Slicing first would do for reading. But its gradient, or a write, would then fill three
whole rows at every step. So in a loop the slices and the indices are applied in one go.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from scanengine.graph.node import Value, apply, scalars_in
from scanengine.graph.sizes import Shape, Size, less, maximum, minimum, shorten
from scanengine.graph.tracing import traced_loops
from scanengine.ops.annotations import Clamped
from scanengine.ops.elementwise import add, multiply
from scanengine.ops.gather import gather, scatter, take_row
from scanengine.ops.leaves import from_size, iota
from scanengine.ops.movement import broadcast, reshape, transpose, zeros_like
from scanengine.ops.slices import Span, Window, set_slice, take_slice, whole

Bounds = tuple["Size | None", "Size | None", "Size | None"]
"""The start, stop and step of a slice, as written."""
_MAX_WASTE = 4
"""An axis up to this many times as long as its slice is gathered whole, in one contiguous run."""


@dataclass(frozen=True)
class Selection:
    """Reorder the axes, gather at `indices` from `axis` on, and slice what was gathered."""

    order: tuple[int, ...]
    axis: int
    indices: tuple[Value, ...]
    window: Window

    def gathered(self, x: Value) -> Value:
        return gather(transpose(x, self.order), self.axis, self.indices) if self.indices else x

    def read(self, x: Value) -> Value:
        return take_slice(self.gathered(x), self.window)

    def write(self, x: Value, part: Value, *, adds: bool) -> Value:
        if not self.indices:
            return set_slice(x, self.window, part, adds=adds)
        if self.window != whole((gathered := self.gathered(x)).shape):
            part = set_slice(zeros_like(gathered) if adds else gathered, self.window, part)
        written = scatter(transpose(x, self.order), self.axis, self.indices, part, adds=adds)
        return transpose(written, _inverse(self.order))

    @property
    def index_shape(self) -> Shape:
        return self.indices[0].shape if self.indices else ()

    @property
    def indexed(self) -> dict[int, Value]:
        """The index for each axis of the array that has one."""
        return dict(zip(self.order[self.axis :], self.indices, strict=False))

    @property
    def sliced(self) -> dict[int, Span]:
        """The span of each other axis."""
        spans = (*self.window[: self.axis], *self.window[self.axis + len(self.index_shape) :])
        return dict(zip((axis for axis in self.order if axis not in self.indexed), spans, strict=True))


def _inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _read_sliced_first(selection: Selection, x: Value) -> Value:
    spans = selection.sliced
    return selection.gathered(take_slice(x, tuple(spans.get(at, Span(0, n)) for at, n in enumerate(x.shape))))


def _read_last_row(selection: Selection, x: Value) -> Value:
    """Take the row first: a loop that is read only as ``hs[-1]`` stores no history."""
    row = reshape(take_row(x, -1), (1, *x.shape[1:]))
    if 0 not in selection.indexed:  # an index needs no change, since it is clamped to the one row
        window, at = list(selection.window), 0 if selection.axis else len(selection.index_shape)
        window[at] = Span(0, window[at].length)
        selection = replace(selection, window=tuple(window))
    return selection.read(row)


def _block(selection: Selection, x: Value) -> Window:
    """For scalar indices: the window of `x` that holds the part. They are clamped, as a gather's are."""
    spans = selection.sliced
    for axis, index in selection.indexed.items():
        at, size = index.as_size(), x.shape[axis]
        spans[axis] = Span(minimum(maximum(at + less(at, 0) * size, 0), shorten(size, 1)), minimum(size, 1))
    return tuple(spans[axis] for axis in range(x.ndim))


def _read_block(selection: Selection, x: Value) -> Value:
    # The gather only drops axes of 1, unless the array is empty and the read is never reached.
    origin = replace(selection, indices=(from_size(0),) * len(selection.indices))
    return origin.gathered(take_slice(x, _block(selection, x)))


def _write_block(selection: Selection, x: Value, part: Value, *, adds: bool) -> Value:
    window, indexed = _block(selection, x), selection.indexed
    part = reshape(part, (1 if axis in indexed else span.length for axis, span in enumerate(window)))
    return set_slice(x, window, take_slice(part, whole(tuple(span.length for span in window))), adds=adds)


def _pointwise(selection: Selection, narrow: list[int]) -> Selection:
    """The same selection, with indices for its `narrow` axes too, and for any that lie in between."""
    spans, rank = selection.sliced, len(selection.index_shape)
    first, last = min(selection.axis, *narrow), max(*selection.indexed, *narrow)
    before = range(first, selection.axis)
    after = [axis for axis in spans if selection.axis <= axis <= last]
    grid = (*(spans[at].length for at in before), *selection.index_shape, *(spans[at].length for at in after))

    def spread(index: Value, place: int) -> Value:
        return broadcast(reshape(index, index.shape + (1,) * (len(grid) - place - index.ndim)), grid)

    indices = {axis: spread(index, len(before)) for axis, index in selection.indexed.items()}
    for place, axis in [*enumerate(before), *enumerate(after, len(before) + rank)]:
        start, length, step = spans[axis]
        indices[axis] = spread(add(multiply(iota(length), from_size(step)), from_size(start)), place)
    return Selection(
        order=tuple(range(len(selection.order))),
        axis=first,
        indices=tuple(indices[axis] for axis in range(first, last + 1)),
        window=(*selection.window[:first], *whole(grid), *selection.window[first + len(grid) :]),
    )


def _keeps_most(bounds: Bounds, span: Span, size: Size) -> bool:
    if isinstance(span.length, int) and isinstance(size, int):
        return size <= _MAX_WASTE * span.length
    start, stop, step = bounds
    if not all(isinstance(bound, int | None) for bound in bounds):
        return False
    is_short_step = step is None or less(_MAX_WASTE, maximum(step, -step)) == 0
    near, far = (start, stop) if step is None or less(step, 0) == 0 else (stop, start)
    return is_short_step and (near is None or less(near, 0) == 0) and (far is None or less(far, 0) == 1)


@dataclass(frozen=True)
class Route:
    """How a key leads from an array to a part of it: select, reorder, reshape."""

    selection: Selection
    bounds: tuple[Bounds, ...]
    """For each axis of what is gathered."""
    final_order: tuple[int, ...]
    shape: Shape
    in_last_step: bool
    """Whether the array is the history of a loop, and the part lies in its last row."""

    def read(self, x: Value) -> Value:
        takes_row_first = list(self.selection.indexed) == [0] and self._starts_at_a_fixed_row()
        reroutes = self.in_last_step and not takes_row_first
        part = _read_last_row(self.selection, x) if reroutes else self._selected(x)
        if asked := [bound for bounds in self.bounds for bound in bounds if bound is not None]:
            written = tuple((a is not None, b is not None, c is not None) for a, b, c in self.bounds)
            part = apply(Clamped(written), [part, self.selection.gathered(x)], asked)
        return reshape(transpose(part, self.final_order), self.shape)

    def write(self, x: Value, part: Value, *, adds: bool) -> Value:
        selection = self.selection
        lengths = [selection.window[axis].length for axis in self.final_order]
        part = transpose(reshape(part, lengths), _inverse(self.final_order))
        if narrow := self._narrow_axes(x):
            if not selection.index_shape:
                return _write_block(selection, x, part, adds=adds)
            if traced_loops():  # elsewhere the whole array is copied anyway
                selection = _pointwise(selection, narrow)
        return selection.write(x, part, adds=adds)

    def _selected(self, x: Value) -> Value:
        selection, narrow = self.selection, self._narrow_axes(x)
        if not narrow or self._starts_at_a_fixed_row():
            return selection.read(x)
        moved_by = scalars_in(size for span in selection.sliced.values() for size in span)
        if not any(value.node.scopes for value in (x, *moved_by)):
            return _read_sliced_first(selection, x)
        return _pointwise(selection, narrow).read(x) if selection.index_shape else _read_block(selection, x)

    def _starts_at_a_fixed_row(self) -> bool:
        """As ``hs[-1, :3]`` does, whose loop stores no history if the row is taken first."""
        indexed = self.selection.indexed
        is_leading = list(indexed) == list(range(len(indexed)))
        return is_leading and all(not i.ndim and isinstance(i.as_size(), int) for i in indexed.values())

    def _narrow_axes(self, x: Value) -> list[int]:
        """The axes of `x` whose slices would leave most of a gather unused."""
        selection = self.selection
        written = (
            *self.bounds[: selection.axis],
            *self.bounds[selection.axis + len(selection.index_shape) :],
        )
        return [
            axis
            for (axis, span), bounds in zip(selection.sliced.items(), written, strict=True)
            if selection.indices and not _keeps_most(bounds, span, x.shape[axis])
        ]
