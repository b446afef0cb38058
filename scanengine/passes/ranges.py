"""Computing a range, and elementwise work on one, an element at a time.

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
from scanengine.ops.movement import Assume, Broadcast, repeated_axes, reshape
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Slice, window_of

_MAX_NODES = 64


def row_of_range(source: Value, loop: Scan) -> Value | None:
    """``source[step]``, if `source` is made from a range of which `loop` may read only a part."""
    if source.ndim != 1:
        return None
    ops = [node.op for node in ancestors([source], lambda x: x.shape not in ((), (1,)))]
    is_range = 0 < len(ops) <= _MAX_NODES and all(
        isinstance(op, Iota | Elementwise | Slice | Broadcast | Assume) for op in ops
    )
    if not is_range or (loop.stop is None and not any(isinstance(op, Slice) for op in ops)):
        return None

    @functools.cache
    def element(x: Value, position: Size) -> Value:
        if x.shape == (1,):
            return reshape(x, ())
        match x.op:
            case Iota():
                return from_size(position)
            case Slice():
                [span] = window_of(x.node)
                return element(x.inputs[0], span.start + position * span.step)
            case Broadcast():
                return element(x.inputs[0], select(repeated_axes(x)[0], 0, position))
            case Assume():
                return element(x.inputs[0], position)
        return apply(x.op, [element(each, position) for each in x.inputs])

    return element(source, loop.step.as_size())
