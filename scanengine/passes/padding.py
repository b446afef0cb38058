"""Padding along one axis as a concatenation, so that the middle is computed in its place."""

from __future__ import annotations

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import Size, minimum
from scanengine.ops.movement import full, uniform_value
from scanengine.ops.slices import SetSlice, Span, concatenate, window_of
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_ops


def pad_by_concatenation(roots: Roots, target: PassTarget) -> Roots:
    """It comes late, because `simplify` and `sum_after_loops` know a gradient's padding as a `SetSlice`."""
    return rewrite_ops(roots, lambda op: isinstance(op, SetSlice), _pad)


def _pad(node: Node) -> Value | None:
    assert isinstance(node.op, SetSlice)
    (base, part), window = node.inputs, window_of(node)
    number = uniform_value(base)
    axes = [axis for axis, span in enumerate(window) if span != Span(0, base.shape[axis])]
    if number is None or (node.op.adds and number != 0) or len(axes) != 1 or window[axes[0]].step != 1:
        return None
    [axis] = axes
    spare = base.shape[axis] - part.shape[axis]
    before = minimum(window[axis].start, spare)  # an empty window may start anywhere

    def margin(length: Size) -> list[Value]:
        shape = (*base.shape[:axis], length, *base.shape[axis + 1 :])
        return [] if length == 0 else [full(shape, number, base.dtype)]

    return concatenate([*margin(before), part, *margin(spare - before)], axis)
