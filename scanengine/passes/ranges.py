"""Computing a range, and elementwise work on one, a row at a time.

``arange(1, cap)`` is arithmetic on an iota. As an array it costs `cap` elements, however few steps
the loop that reads it runs.
"""

from __future__ import annotations

import functools

from scanengine.graph.node import Value, apply
from scanengine.graph.sizes import Size, select
from scanengine.graph.walk import ancestors
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.leaves import Iota, from_size
from scanengine.ops.movement import Assume, Broadcast, Reshape, assume, broadcast, repeated_axes, reshape
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Slice, take_slice, window_of

_MAX_NODES = 64


def row_of_range(source: Value, loop: Scan) -> Value | None:
    """``source[step]``, if `source` is made from a range of which `loop` may read only a part."""
    nodes = ancestors([source], lambda x: x.shape[:1] not in ((), (1,)))
    if not 0 < len(nodes) <= _MAX_NODES or not all(_is_rowwise(node.outputs[0]) for node in nodes):
        return None
    if loop.stop is None and all(node.outputs[0].shape[0] == loop.length for node in nodes):
        return None

    @functools.cache
    def row(x: Value, position: Size) -> Value:
        shape = x.shape[1:]
        if x.shape[0] == 1:
            return reshape(x, shape)
        match x.op:
            case Iota():
                return from_size(position)
            case Slice():
                span, *others = window_of(x.node)
                return take_slice(row(x.inputs[0], span.start + position * span.step), tuple(others))
            case Broadcast():
                is_repeated, *others_repeated = repeated_axes(x)
                return broadcast(row(x.inputs[0], select(is_repeated, 0, position)), shape, others_repeated)
            case Assume():
                return assume(row(x.inputs[0], position), shape)
            case Reshape():
                return reshape(row(x.inputs[0], position), shape)
        return apply(x.op, [row(each, position) for each in x.inputs])

    return row(source, loop.step.as_size())


def _is_rowwise(x: Value) -> bool:
    """Whether each row of `x` is made from one row of each input."""
    if isinstance(x.op, Reshape):
        before, after = ([*y.shape[:1], *(n for n in y.shape[1:] if n != 1)] for y in (x.inputs[0], x))
        return before == after
    return isinstance(x.op, Iota | Elementwise | Slice | Broadcast | Assume)
