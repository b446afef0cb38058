"""Moving a selection along one axis down through views and pointwise work, to the arrays beneath."""

from __future__ import annotations

from collections.abc import Callable

from scanengine.graph.node import Value, apply
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Shape, Size, select
from scanengine.ops.control import Cond, Guard
from scanengine.ops.gather import Scatter
from scanengine.ops.movement import Broadcast, Reshape, assume, broadcast, repeated_axes
from scanengine.ops.product import MatMul
from scanengine.ops.scan import Scan
from scanengine.ops.slices import SetSlice, Slice, Span, take_slice, window_of

Part = tuple[Value, int, Span]
"""A value, one of its axes, and some positions along that."""


def source_axes(x: Value, axis: int) -> dict[int, int]:
    """For the inputs that run along `axis` of `x`, by position, which of their axes does.

    Empty unless each position of `x` along it is made from one position of theirs.
    """
    match x.op:
        case Slice():
            return {0: axis}
        case Broadcast():
            return {} if repeated_axes(x)[axis] == 1 else {0: axis}
        case Scan() | Cond() | Guard() | MatMul() | SetSlice() | Scatter():  # these are done whole
            return {}
    return (x.op.source_axes(x, axis) or {}) if x.inputs and len(x.node.outputs) == 1 else {}


def parts_beneath(x: Value, axis: int, span: Span) -> dict[int, Part]:
    """The parts of the inputs of `x`, by position, that this part of it is made from."""
    if isinstance(x.op, Slice):
        own = window_of(x.node)[axis]
        span = Span(own.start + span.start * own.step, span.length, span.step * own.step)
    elif isinstance(x.op, Broadcast):
        repeats = repeated_axes(x)[axis]
        span = Span(select(repeats, 0, span.start), span.length, select(repeats, 0, span.step))
    return {at: (x.inputs[at], theirs, span) for at, theirs in source_axes(x, axis).items()}


def narrowed(part: Part, rebuilder: Rebuilder, make: Callable[[Part], Value]) -> Value:
    """`part` alone, from what `make` gives for the parts beneath it, and the other inputs as rebuilt."""
    x, axis, span = part
    [length] = rebuilder.sizes([span.length])
    shape, beneath = resized(rebuilder.sizes(x.shape), axis, length), parts_beneath(*part)
    inputs = [make(beneath[at]) if at in beneath else rebuilder.value(y) for at, y in enumerate(x.inputs)]
    if isinstance(x.op, Slice):
        spans = [Span(*rebuilder.sizes(each)) for each in window_of(x.node)]
        result = take_slice(inputs[0], (*spans[:axis], Span(0, length), *spans[axis + 1 :]))
    elif isinstance(x.op, Broadcast):
        repeats = int(not beneath and length != 1)
        result = broadcast(inputs[0], shape, resized(rebuilder.sizes(repeated_axes(x)), axis, repeats))
    else:
        result = apply(x.op, inputs, shape if isinstance(x.op, Reshape) else ())
    return assume(result, shape)


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
