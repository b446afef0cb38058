"""Cutting one loop into a loop over segments, each a shorter loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from scanengine.graph.node import Scope, Value
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Size, ceil_divide, maximum, minimum
from scanengine.ops.annotations import Annotation
from scanengine.ops.leaves import from_size, parameter, step_parameter
from scanengine.ops.movement import assume
from scanengine.ops.scan import Carry, Scan, Stack, sequence_of
from scanengine.ops.slices import take_rows


def body_rebuilder(loop: Scan, values: dict[Value, Value]) -> Rebuilder:
    """Copies values of `loop`'s body without their checks, replacing `values` and keeping the outside."""
    return Rebuilder(
        lambda node: node.inputs[0] if isinstance(node.op, Annotation) and node.op.is_note else None,
        values=values,
        enter=loop.encloses,
    )


def segment_of(
    loop: Scan,
    starts: Mapping[Carry, Value],
    sources: Mapping[Value, Value],
    stacks: Sequence[Stack],
    first: Size,
    length: Size,
) -> Scan:
    """The steps of `loop` from `first` on, for the carries in `starts`, with rows of `sources` for values."""
    step = step_parameter(scope := Scope())
    sequences = {x: sequence_of(scope, source) for x, source in sources.items()}
    values = {x: assume(sequence.row, x.shape) for x, sequence in sequences.items()}
    values |= {carry.current: parameter(scope, *carry.current.type) for carry in starts}
    copy = body_rebuilder(loop, {**values, loop.step: from_size(first + step.as_size())})
    copy.run([*(carry.next for carry in starts), *(stack.value for stack in stacks)])
    return replace(
        loop,
        step=step,
        length=length,
        carries=tuple(Carry(values[c.current], start, copy.value(c.next)) for c, start in starts.items()),
        sequences=tuple(sequences.values()),
        stacks=tuple(Stack(copy.value(stack.value)) for stack in stacks),
        checkpoint=None,
    )


def segment_bounds(loop: Scan, segment: Value, steps: Size) -> tuple[Size, Size]:
    """The first step of the segment with the number `segment`, and its length."""
    first = segment.as_size() * steps
    return first, maximum(minimum(loop.length - first, steps), 0)


def in_segments(loop: Scan, steps: Size) -> Scan:
    """A loop with the same final carries as `loop`, which stacks nothing and has no `stop`.

    Each of its steps runs `steps` steps of the original, as an inner loop.
    """
    assert loop.stop is None and not loop.stacks
    segment = step_parameter(scope := Scope())
    first, length = segment_bounds(loop, segment, steps)
    starts = {carry: parameter(scope, *carry.current.type) for carry in loop.carries}
    sources = {row: take_rows(source, first, length) for row, source in loop.sequences}
    finals = segment_of(loop, starts, sources, (), first, length).run().finals
    carries = (Carry(starts[old], old.initial, new) for old, new in zip(starts, finals, strict=True))
    count = ceil_divide(loop.length, steps)
    return replace(
        loop,
        step=segment,
        length=count,
        carries=tuple(carries),
        sequences=(),
        checkpoint=None,
        may_stack=False,
    )
