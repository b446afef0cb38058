"""Buffers: the carries that a step changes only in part, so that they can stay where they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from scanengine.graph.node import Node, Value, apply, varies
from scanengine.graph.origin import inherit
from scanengine.graph.walk import reachable
from scanengine.ops.annotations import Annotation, mention
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import Elementwise, where
from scanengine.ops.gather import Scatter, gather, scatter
from scanengine.ops.movement import Assume, Reshape, Transpose, assume, broadcast
from scanengine.ops.scan import Carry, Scan
from scanengine.ops.slices import SetSlice, Slice, set_slice, take_slice, window_of

_MAX_BRANCHES = 4
"""A `where` is moved into so many levels of branches at most."""


def earlier_versions(value: Value) -> Sequence[Value]:
    """The arrays that `value` may be, but for a few elements."""
    match value.op:
        case SetSlice() | Scatter() | Annotation() | Reshape() | Transpose():
            return [value.inputs[value.index]]
        case Cond():
            return value.inputs[1:]
        case Scan(carries=carries) as loop if value.index < len(carries):
            return [carry.initial] if _is_in_place(loop, carry := carries[value.index]) else []
    return ()


def _history(loop: Scan, value: Value) -> set[Value]:
    """`value`, and all its earlier versions within one step."""
    found, pending = {value}, [value]
    while pending:
        if loop.owns(later := pending.pop()):
            earlier = set(earlier_versions(later)) - found
            found |= earlier
            pending += earlier
    return found


def _is_in_place(loop: Scan, carry: Carry) -> bool:
    return carry.current in _history(loop, carry.next)


def updated_in_place(loop: Scan) -> list[Carry]:
    """The carries that at least some steps leave as they are, or change in part."""
    return [carry for carry in loop.carries if _is_in_place(loop, carry)]


class Buffers:
    """Which values of a step are one of its buffers, in any version and any layout."""

    def __init__(self, loop: Scan) -> None:
        later: dict[Value, list[Value]] = {}
        for x in (x for node in loop.nodes for x in node.outputs):
            is_view = isinstance(x.op, Slice) and varies(x.shape, loop.scope)
            for earlier in x.inputs if is_view else earlier_versions(x):
                later.setdefault(earlier, []).append(x)
        self._values = reachable((carry.current for carry in updated_in_place(loop)), later)

    def holds(self, value: Value) -> bool:
        return value in self._values


def with_masked_writes(loop: Scan) -> Scan:
    """`loop`, with each ``where(mask, written, buffer)`` choosing only among the elements written."""
    return loop.substituted({}, _as_masked_write) if any(map(_as_masked_write, loop.nodes)) else loop


def _as_masked_write(node: Node) -> Value | None:
    if not (isinstance(node.op, Elementwise) and node.op.function == "where"):
        return None
    (mask, a, b), [result] = node.inputs, node.outputs
    if not a.shape == b.shape == result.shape or _unspelled(a) is _unspelled(b):
        return None
    with inherit(node.origin):
        chosen = _chosen(broadcast(mask, result.shape), a, b, _MAX_BRANCHES)
        return chosen and assume(chosen, result.shape)


def _chosen(mask: Value, a: Value, b: Value, depth: int) -> Value | None:
    """``where(mask, a, b)`` as writes, if the two are versions of one array."""
    first, second = list(_versions(a)), list(_versions(b))
    if first[-1] is not second[-1]:
        later = max(first[-1], second[-1], key=lambda x: x.node.serial)
        if not (depth and isinstance(later.op, Cond) and later in (first[0], second[0])):
            return None
        condition, *sides = later.inputs
        pairs = [(side, b) if later is first[0] else (a, side) for side in sides if side.shape == later.shape]
        found = [x for pair in pairs if (x := _chosen(mask, *pair, depth - 1))]
        return mention(cond(condition, *found), [a, b]) if len(found) == 2 else None
    of_a, of_b = ([x.node for x in p[::-1] if x not in q] for p, q in [(first, second), (second, first)])
    if not (of_a and of_b):
        return _undone(a if of_a else b, of_a or of_b, mask, a, b)
    # Two versions cannot both be in place, so the writes of one are made again.
    chosen = _undone(a, of_a, mask, a, of_a[0].inputs[0])
    for write in of_b:
        assert isinstance(write.op, SetSlice | Scatter)
        part = where(_read(mask, write), -0.0 if write.op.adds else _read(chosen, write), write.inputs[1])
        chosen = apply(write.op, [chosen, part, *write.inputs[2:]], write.sizes)
    return mention(chosen, [b])


def _undone(written: Value, writes: Sequence[Node], mask: Value, a: Value, b: Value) -> Value:
    """`written`, with ``where(mask, a, b)`` in the places of `writes`, which may overlap."""
    for write in writes:
        written = _written(written, write, where(*(_read(x, write) for x in (mask, a, b))))
    return written


def _unspelled(x: Value) -> Value:
    while isinstance(x.op, Annotation | Assume):
        x = x.inputs[x.index]
    return x


def _versions(x: Value) -> Iterator[Value]:
    yield (x := _unspelled(x))
    while isinstance(x.op, SetSlice | Scatter):
        yield (x := _unspelled(x.inputs[0]))


def _read(x: Value, write: Node) -> Value:
    if isinstance(write.op, Scatter):
        return gather(x, write.op.axis, write.inputs[2:])
    return take_slice(x, window_of(write))


def _written(x: Value, write: Node, part: Value) -> Value:
    if isinstance(write.op, Scatter):
        return scatter(x, write.op.axis, write.inputs[2:], part)
    return set_slice(x, window_of(write), part)
