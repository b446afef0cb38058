"""Keeping only the last rows of a loop's history, where nothing reads the others.

A read such as ``hs.swapaxes(0, 1)[:, -3:]`` is moved down through the views to the history. The last
row is then a carry, and several are a ring.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.dtypes import INDEX, SIGNED
from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.sizes import Size, floor_divide, less, maximum, minimum
from scanengine.graph.walk import ancestors, reachable
from scanengine.ops.elementwise import Elementwise, add, elementwise, multiply
from scanengine.ops.gather import Gather, gather
from scanengine.ops.leaves import Constant, from_size, iota, parameter
from scanengine.ops.movement import Broadcast, Reshape, assume, broadcast, move_axes, reshape, zeros_like
from scanengine.ops.scan import Carry, Scan
from scanengine.ops.slices import Slice, Span, along, set_slice, take_slice, window_of
from scanengine.passes.narrowing import Part, narrowed, parts_beneath, resized, source_axes
from scanengine.passes.rewrite import PassTarget, Rewriter, Roots
from scanengine.passes.tails import tail_length

_MAX_PARTS = 64
"""Bounds the work for one read."""
_SHORT_RING = 16
"""A longer ring is cut to the length of its loop."""


class _Read(NamedTuple):
    """A gather or a slice that needs only the tails of some histories."""

    part: Part
    """Of its first input."""
    passed: set[Part]
    """The parts between it and what it is made from."""
    tails: list[tuple[Value, Size]]
    others: list[Value]
    """All else that it needs."""


def read_last_rows(roots: Roots, target: PassTarget) -> Roots:
    """Three visits per node: to find the reads, to see what else needs a history, and to rebuild."""
    nodes = ancestors(roots, bodies=True)
    if not (reads := _find_reads(nodes)):
        return roots
    edges: dict[Value, Sequence[Value]] = {
        x: reads[node].others if node in reads else (*node.operands, *node.op.body())
        for node in nodes
        for x in node.outputs
    }
    needed = reachable(roots, edges)
    lengths: defaultdict[Value, Size] = defaultdict(int)
    for node, read in reads.items():
        for history, length in read.tails if node.outputs[0] in needed else ():
            lengths[history] = maximum(lengths[history], length)
    kept = {x: length for x, length in lengths.items() if _is_worth_keeping(x, length, needed)}
    reads = {
        node: read
        for node, read in reads.items()
        if node.outputs[0] in needed and any(history in kept for history, _ in read.tails)
    }
    return _LastRows(reads, kept).run(roots) if reads else roots


def _is_history(x: Value) -> bool:
    return (
        isinstance(x.op, Scan) and not (x.op.reverse or x.op.is_batch) and x in x.op.results(x.node).stacked
    )


def _find_reads(nodes: Sequence[Node]) -> dict[Node, _Read]:
    in_time = {(x, 0) for node in nodes if isinstance(node.op, Scan) for x in node.outputs if _is_history(x)}
    timed = {x for x, _ in in_time}
    reads = {}
    for node in nodes:
        if timed.isdisjoint(node.inputs):
            continue
        for axis, span in _selections(node):
            if (node.inputs[0], axis) in in_time and (read := _traced(node, axis, span, in_time)).tails:
                reads[node] = read
        x = node.outputs[0]
        for axis in range(x.ndim):
            if any((x.inputs[at], theirs) in in_time for at, theirs in source_axes(x, axis).items()):
                in_time.add((x, axis))
                timed.add(x)
    return reads


def _selections(node: Node) -> Iterator[tuple[int, Span]]:
    """The axes of its first input of which `node` reads a part, each with a span that holds that part."""
    shape = node.inputs[0].shape
    if isinstance(node.op, Slice):
        yield from ((at, span) for at, span in enumerate(window_of(node)) if span != Span(0, shape[at]))
    elif isinstance(node.op, Gather):
        for axis, index in enumerate(node.inputs[1:], node.op.axis):
            while index.ndim and (isinstance(index.op, Broadcast | Reshape) or _is_widening(index)):
                [index] = index.inputs
            if not index.ndim:
                at = index.as_size()
                yield axis, Span(at + less(at, 0) * shape[axis], 1)
            elif isinstance(index.op, Constant) and index.op.array.size and index.op.array.max() < 0:
                count = -int(index.op.array.min())
                yield axis, Span(shape[axis] - count, count)


def _is_widening(x: Value) -> bool:
    return x.op == Elementwise("cast", INDEX) and x.inputs[0].dtype in SIGNED


def _traced(node: Node, axis: int, span: Span, in_time: set[tuple[Value, int]]) -> _Read:
    start = (node.inputs[0], axis, span)
    read, pending = _Read(start, set(), [], [*node.operands[1:], *scalars_in(span)]), [start]
    while pending:
        x, axis, span = part = pending.pop()
        if part in read.passed:
            continue
        if _is_history(x) and not axis and (length := tail_length(x, span)) is not None:
            read.tails.append((x, length))
            read.others.append(x.node.outputs[-1])  # the loop itself
        elif (x, axis) in in_time and len(read.passed) < _MAX_PARTS and (beneath := parts_beneath(*part)):
            read.passed.add(part)
            read.others.extend(y for at, y in enumerate(x.node.operands) if at not in beneath)
            pending += beneath.values()
        else:
            read.others.append(x)
    return read


def _is_worth_keeping(history: Value, length: Size, needed: set[Value]) -> bool:
    loop = history.op
    assert isinstance(loop, Scan)
    stacked = dict(zip(loop.results(history.node).stacked, (x for x, _ in loop.stacks), strict=True))
    currents = {carry.current for carry in loop.carries if carry.next is stacked[history]}
    if length == 1 and currents:
        return True  # it is there anyway
    # The states before the steps and those after them are stored as one array.
    return not any(x in needed and (x is history or value in currents) for x, value in stacked.items())


class _LastRows(Rewriter):
    def __init__(self, reads: Mapping[Node, _Read], lengths: Mapping[Value, Size]) -> None:
        super().__init__()
        self._reads = reads
        self._lengths = lengths
        self._tails: dict[Value, Value] = {}
        """The last row of each history, or its ring."""

    def visit(self, node: Node) -> Sequence[Value | None]:
        if node in self._reads:
            return [assume(self._read(node, self._reads[node]), self.sizes(node.outputs[0].shape))]
        if not isinstance(node.op, Scan):
            return super().visit(node)
        loop = node.op.rebuilt(self)
        carries, places = list(loop.carries), {}
        for history, (value, _) in zip(node.op.results(node).stacked, loop.stacks, strict=True):
            if (length := self._lengths.get(history)) is None:
                continue
            if length != 1:
                carries.append(_ring(loop, value, *self.sizes([length])))
            elif not any(carry.next is value for carry in carries):
                carries.append(Carry(parameter(loop.scope, *value.type), zeros_like(value), value))
            places[history] = (
                [carry.next for carry in carries].index(value) if length == 1 else len(carries) - 1
            )
        finals, stacked, steps = replace(loop, carries=tuple(carries)).run()
        self._tails |= {history: finals[at] for history, at in places.items()}
        return (*finals[: len(loop.carries)], *stacked, steps)

    def _read(self, node: Node, read: _Read) -> Value:
        @functools.cache
        def make(part: Part) -> Value:
            return narrowed(part, self, make) if part in read.passed else self._taken(part, read)

        _, axis, _ = read.part
        x = make(read.part)
        if isinstance(node.op, Slice):
            spans = [Span(*self.sizes(span)) for span in window_of(node)]
            return take_slice(x, (*spans[:axis], Span(0, x.shape[axis]), *spans[axis + 1 :]))
        assert isinstance(node.op, Gather)
        if len(node.inputs) == 2 and not node.inputs[1].ndim:
            return reshape(x.inputs[0] if isinstance(x.op, Reshape) else x, self.sizes(node.outputs[0].shape))
        # The index needs no change: it counts from the end, or is clamped to the one row.
        return gather(x, node.op.axis, self.values(node.inputs[1:]))

    def _taken(self, part: Part, read: _Read) -> Value:
        """Gathered, and so safe even where the read is out of range, and never reached."""
        x, axis, span = part
        start, length, step = self.sizes(span)
        positions = add(multiply(iota(length), from_size(step)), from_size(start))
        if x not in self._tails or x in read.others:
            return gather(self.value(x), axis, [positions])
        tail = self._tails[x]
        if self._lengths[x] == 1:
            return broadcast(tail, (length, *tail.shape))
        time = _time_axis(tail.ndim - 1)
        slots = elementwise("remainder", positions, from_size(tail.shape[time]))
        return move_axes(gather(tail, time, [slots]), [time], 0)


def _time_axis(row_rank: int) -> int:
    """A batch stays the first axis, so that threads can still divide it."""
    return min(row_rank, 1)


def _ring(loop: Scan, row: Value, length: Size) -> Carry:
    """Step `t` writes `row` to the slot ``t % length``."""
    if not isinstance(length, int) or length > _SHORT_RING:
        length = maximum(minimum(length, loop.length), 1)
    time, step = _time_axis(row.ndim), loop.step.as_size()
    slot = reshape(row, (*row.shape[:time], 1, *row.shape[time:]))
    ring = parameter(loop.scope, row.dtype, resized(slot.shape, time, length))
    window = along(ring.shape, time, Span(step - length * floor_divide(step, length), 1))
    return Carry(ring, zeros_like(ring), set_slice(ring, window, slot))
