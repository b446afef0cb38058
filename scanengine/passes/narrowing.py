"""Moving a selection along one axis down through views and pointwise work, to the arrays beneath."""

from __future__ import annotations

from collections.abc import Callable

from scanengine.graph.node import Value, apply
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Shape, Size, product, select
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Gather
from scanengine.ops.movement import Assume, Broadcast, Reshape, Transpose, assume, broadcast, repeated_axes
from scanengine.ops.reduce import Reduce, RunningSum
from scanengine.ops.slices import Concat, Slice, Span, take_slice, window_of

Part = tuple[Value, int, Span]
"""A value, one of its axes, and some positions along that."""


def source_axes(x: Value, axis: int) -> dict[int, int]:
    """For the inputs that run along `axis` of `x`, by position, which of their axes does.

    Empty unless each position of `x` along it is made from one position of theirs.
    """
    match x.op:
        case Elementwise():
            return {at: axis for at, each in enumerate(x.inputs) if each.shape[axis] != 1}
        case Assume() | Slice():
            return {0: axis}
        case Reshape():
            before, key = x.inputs[0].shape, (product(x.shape[:axis]), x.shape[axis])
            same = [at for at, size in enumerate(before) if (product(before[:at]), size) == key]
            return {0: same[0]} if same else {}
        case Transpose(axes):
            return {0: axes[axis]}
        case Broadcast() if repeated_axes(x)[axis] != 1:
            return {0: axis}
        case Reduce(_, axes) if axis not in axes:
            return {0: axis}
        case RunningSum(other) | Concat(other) if other != axis:
            return dict.fromkeys(range(len(x.inputs)), axis)
        case Gather(first) if first <= axis < first + x.inputs[1].ndim:
            return dict.fromkeys(range(1, len(x.inputs)), axis - first)
        case Gather(first):
            return {0: axis if axis < first else axis - x.inputs[1].ndim + len(x.inputs) - 1}
    return {}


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
