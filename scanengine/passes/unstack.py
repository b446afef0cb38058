"""Work on a stack of a few arrays, done on each array instead, so that the stack need not be stored.

``logsumexp(stack([a, b, c]), axis=0)`` is then elementwise work, which fuses into one kernel.
"""

from __future__ import annotations

import functools

from scanengine.graph.dtypes import FLOATS, STORAGE_ONLY
from scanengine.graph.node import Node, Value, apply
from scanengine.graph.sizes import at_most, product
from scanengine.ops.elementwise import Elementwise, elementwise
from scanengine.ops.movement import Assume, Broadcast, assume, broadcast, repeated_axes
from scanengine.ops.reduce import COMBINERS, Reduce
from scanengine.ops.slices import Concat, Slice, Span, along, window_of
from scanengine.passes.rewrite import PassTarget, Roots, rewrite

_MOST_PARTS = 4
_SMALL = 16
"""A stack of so few elements is a vector or two, and is better kept whole."""
_MAX_DEPTH = 8


def unstack(roots: Roots, target: PassTarget) -> Roots:
    @functools.cache
    def part(x: Value, axis: int, at: int, depth: int) -> Value | None:
        """Row `at` of `x` along `axis`, which it keeps."""
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        match x.op:
            case _ if x.shape[axis] == 1:
                return x
            case Concat(along_axis) if along_axis == axis and len(x.inputs) == x.shape[axis]:
                is_stack = all(each.shape[axis] == 1 for each in x.inputs)
                return assume(x.inputs[at], shape) if is_stack else None
            case Broadcast() if repeated_axes(x)[axis] == 1:
                flags = (0 if each == axis else flag for each, flag in enumerate(repeated_axes(x)))
                return broadcast(x.inputs[0], shape, flags)
            case Elementwise() | Assume() if depth:
                parts = [row for each in x.inputs if (row := part(each, axis, at, depth - 1))]
                if len(parts) == len(x.inputs):
                    return assume(parts[0] if isinstance(x.op, Assume) else apply(x.op, parts), shape)
        return None

    def rule(node: Node) -> Value | None:
        if not isinstance(node.op, Reduce | Slice) or at_most(product(node.inputs[0].shape), _SMALL):
            return None
        [x], [result] = node.inputs, node.outputs
        axes = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]]
        count = x.shape[axes[0]] if len(axes) == 1 and x.dtype in FLOATS - STORAGE_ONLY else None
        if not (isinstance(count, int) and 1 < count <= _MOST_PARTS):
            return None
        [axis] = axes
        if isinstance(node.op, Slice):
            at = window_of(node)[axis].start
            is_row = window_of(node) == along(x.shape, axis, Span(at, 1)) and at in range(count)
            return part(x, axis, at, _MAX_DEPTH) if is_row and isinstance(at, int) else None
        parts = [row for at in range(count) if (row := part(x, axis, at, _MAX_DEPTH))]
        combine = functools.partial(elementwise, COMBINERS[node.op.kind])
        return functools.reduce(combine, parts) if len(parts) == count else None

    return rewrite(roots, rule)
