"""Batching a node whose sizes differ between members, such as work on the history of a loop that stops.

Each member's array lies in the first corner of one that is padded. The padding holds anything, so an op
that combines elements along such an axis masks it, and one that addresses it does so for each member.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scanengine.graph.node import Node, Value, apply
from scanengine.graph.sizes import Shape, Size, product
from scanengine.ops.elementwise import add, elementwise, multiply, where
from scanengine.ops.gather import Gather, Scatter, gather
from scanengine.ops.leaves import FromSize, constant, iota
from scanengine.ops.movement import (
    Assume,
    Broadcast,
    Reshape,
    broadcast,
    full,
    repeated_axes,
    reshape,
    with_rank,
)
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import CumSum, Reduce, identity_of
from scanengine.ops.slices import Concat, SetSlice, Slice, Span, along, take_slice, window_of
from scanengine.passes.vectorise.members import Unbatchable, per_member
from scanengine.passes.vectorise.places import Place


def _positions(size: Size, axis: int, ndim: int) -> Value:
    return reshape(iota(size), [size if each == axis else 1 for each in range(ndim)])


def _taken(x: Value, axis: int, positions: Value, count: Size) -> Value:
    return Gather(axis).batch(count, (), x, positions)


class Ragged:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._members = place.members
        self._count = place.members.count

    def is_ragged(self, node: Node) -> bool:
        shapes = (size for x in (*node.inputs, *node.outputs) for size in x.shape)
        return self._members.differ_in([*node.sizes, *shapes])

    def rows(self, x: Value, like: Shape | None = None) -> Value:
        """`x`, padded as its own shape is here, or as `like`, which it is trusted to equal."""
        rows, like = self._members.rows(x), x.shape if like is None else like
        is_ragged = [
            own != 1 and self._members.differ_in([own, n]) for own, n in zip(x.shape, like, strict=True)
        ]
        for axis, size in enumerate(like, 1):
            if is_ragged[axis - 1] and rows.shape[axis] != (bound := self._place.padded([size])[0]):
                rows = gather(rows, axis, [iota(bound)])
        return rows

    def masked(self, rows: Value, shape: Shape, axes: Iterable[int], filler: Value | float = 0) -> Value:
        """`rows`, with `filler` in the padding along `axes` of the members' `shape`."""
        for axis in axes:
            if self._members.differ_in([shape[axis]]):
                ends = per_member(self._members.numbers(shape[axis]), rows.ndim)
                is_own = elementwise("less", _positions(rows.shape[axis + 1], axis + 1, rows.ndim), ends)
                rows = where(is_own, rows, filler)
        return rows

    def factors(self, a: Value, b: Value) -> tuple[Value, Value]:
        """The operands of a product, which adds nothing for their padding."""
        like = (*a.shape[:-2], a.shape[-1], b.shape[-1])
        return self.masked(self.rows(a), a.shape, [a.ndim - 1]), self.masked(
            self.rows(b, like), like, [b.ndim - 2]
        )

    def indices(self, x: Value, axis: int, indices: Sequence[Value]) -> list[Value]:
        """A negative index counts from the member's own end."""
        found = []
        for size, index in zip(x.shape[axis:], indices, strict=False):
            rows = self.rows(index, indices[0].shape)
            if self._members.differ_in([size]):
                ends = per_member(self._members.numbers(size), rows.ndim)
                rows = where(elementwise("less", rows, 0), add(rows, ends), rows)
            found.append(rows)
        return found

    def scattered(self, node: Node) -> list[Value]:
        """The part and the indices of a scatter."""
        assert isinstance(node.op, Scatter)
        axis, (base, part, *indices) = node.op.axis, node.inputs
        shape = Gather(axis).infer((), base, *indices).shape
        if not node.op.adds and self._members.differ_in(indices[0].shape):
            raise Unbatchable("the members write different numbers of elements")
        rows = self.masked(self.rows(part, shape), shape, range(axis, axis + indices[0].ndim))
        return [rows, *self.indices(base, axis, indices)]

    def batch(self, node: Node) -> Value | Sequence[Value]:
        result, count = node.outputs[0], self._count
        match node.op, node.inputs:
            case FromSize(), _:
                return self._members.numbers(node.sizes[0])
            case op, []:
                return with_rank(apply(op, (), self._place.padded(node.sizes)), result.ndim + 1)
            case Assume(), [x]:
                return self.rows(x, result.shape)
            case Reshape(), [x]:
                return self._reshaped(x, result.shape)
            case Broadcast(), [x]:
                return self._repeated(x, result)
            case Slice(), [x]:
                return self._sliced(x, window_of(node))
            case SetSlice(adds), [base, part]:
                return self.written(self.rows(base), base.shape, window_of(node), part, adds)
            case Concat() as op, parts if self._members.differ_in([result.shape[op.axis]]):
                joined = full((1, *self._place.padded(result.shape)), 0, result.dtype)
                for part, window in zip(parts, op.windows(result), strict=True):
                    joined = self.written(joined, result.shape, window, part, adds=False)
                return joined
            case Reduce(kind, axes) as op, [x]:
                return op.batch(
                    count, (), self.masked(self.rows(x), x.shape, axes, constant(identity_of(kind, x.dtype)))
                )
            case MatMul() as op, [a, b]:
                return op.batch(count, (), *self.factors(a, b))
            case Gather(axis) as op, [x, *indices]:
                return op.batch(count, (), self.rows(x), *self.indices(x, axis, indices))
            case Scatter() as op, [base, *_]:
                return op.batch(count, (), self.rows(base), *self.scattered(node))
        return self._along_batch_axes(node)

    def _along_batch_axes(self, node: Node) -> Value | Sequence[Value]:
        """For an op that does not mix the positions along any ragged axis, or only mixes in earlier ones."""
        result, shapes = node.outputs[0], [list(x.shape) for x in node.inputs]
        ragged = {
            (at, axis)
            for at, x in enumerate(node.inputs)
            for axis, size in enumerate(x.shape)
            if self._members.differ_in([size])
        }
        for axis, size in enumerate(result.shape):
            for at, theirs in (node.op.source_axes(result, axis) or {}).items():
                shapes[at][theirs] = size
                ragged.discard((at, theirs))
        if self._members.differ_in(node.sizes) or (ragged and not isinstance(node.op, CumSum)):
            raise Unbatchable(f"the sizes of a {node.op.label} differ between members")
        inputs = (self.rows(x, tuple(shape)) for x, shape in zip(node.inputs, shapes, strict=True))
        return node.op.batch(self._count, self._members.sizes(node.sizes), *inputs)

    def _reshaped(self, x: Value, shape: Shape) -> Value:
        rows, padded = self.rows(x), self._place.padded(shape)
        before, after = ([size for size in each if size != 1] for each in (x.shape, shape))
        is_ragged_inside = self._members.differ_in([*before[1:], *after[1:]])
        if (is_ragged_inside and before != after) or product(rows.shape[1:]) != product(padded):
            raise Unbatchable("a reshape would mix a member's elements with its padding")
        return reshape(rows, (rows.shape[0], *padded))

    def _repeated(self, x: Value, result: Value) -> Value:
        flags, padded = list(repeated_axes(result)), self._place.padded(result.shape)
        rows = self.rows(
            x,
            tuple(
                after if flag == 0 else before
                for before, after, flag in zip(x.shape, result.shape, flags, strict=True)
            ),
        )
        for axis, flag in enumerate(flags):
            if not isinstance(flag, int):
                strides = elementwise("subtract", 1, per_member(self._members.numbers(flag), 2))
                rows, flags[axis] = (
                    _taken(rows, axis, multiply(strides, _positions(padded[axis], 1, 2)), self._count),
                    0,
                )
        return broadcast(rows, (rows.shape[0], *padded), (0, *flags))

    def _spanned(self, span: Span) -> Value:
        """``[members, positions]``."""
        start, step = (per_member(self._members.numbers(size), 2) for size in (span.start, span.step))
        return add(start, multiply(step, _positions(self._place.padded([span.length])[0], 1, 2)))

    def _sliced(self, x: Value, window: Sequence[Span]) -> Value:
        rows = self.rows(x)
        for axis, span in enumerate(window):
            if not self._members.differ_in([*span, x.shape[axis]]):
                rows = take_slice(rows, along(rows.shape, axis + 1, Span(*self._members.sizes(span))))
            elif span != Span(0, x.shape[axis]):
                rows = _taken(rows, axis, self._spanned(span), self._count)
        return rows

    def written(self, base: Value, shape: Shape, window: Sequence[Span], part: Value, adds: bool) -> Value:
        rows = self.rows(part, tuple(span.length for span in window))
        partial = [axis for axis, span in enumerate(window) if span != Span(0, shape[axis])]
        if len(partial) == 1 and not self._members.differ_in([window[axis := partial[0]].length]):
            return Scatter(axis, adds).batch(self._count, (), base, rows, self._spanned(window[axis]))
        is_inside = constant(True)
        for axis in partial:
            start, length, step = (per_member(self._members.numbers(size), 2) for size in window[axis])
            offsets = elementwise("subtract", _positions(base.shape[axis + 1], 1, 2), start)
            at = elementwise("floor_divide", offsets, step)
            is_within = elementwise("and", elementwise("less_equal", 0, at), elementwise("less", at, length))
            is_hit = elementwise("and", is_within, elementwise("equal", multiply(at, step), offsets))
            lined_up = reshape(
                is_hit, (is_hit.shape[0], *[1] * axis, is_hit.shape[1], *[1] * (part.ndim - axis - 1))
            )
            rows, is_inside = _taken(rows, axis, at, self._count), elementwise("and", is_inside, lined_up)
        return where(is_inside, add(base, rows) if adds else rows, base)
