"""Simplifying what a loop is fed and what it stacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.node import Value, apply
from scanengine.graph.sizes import at_most, product
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.movement import Broadcast, assume, broadcast, repeated_axes, reshape
from scanengine.ops.scan import Scan, ScanSequence, sequence_of
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_loops
from scanengine.passes.stacking import run_stacking
from scanengine.passes.time_batching import TimeBatcher

_CHEAP = ("add", "subtract", "multiply", "negative", "cast")
_MAX_SUNK_DEPTH = 3
_SHORT_ROW = 15
"""Work on rows that are shorter than a vector is better done along time, outside the loop."""


def simplify_loops(roots: Roots, target: PassTarget) -> Roots:
    """One more visit to each body. What it leaves unread is for `eliminate_dead_code` to remove."""
    return rewrite_loops(roots, _simplify)


def _simplify(loop: Scan) -> Sequence[Value]:
    sequences: dict[Value, ScanSequence] = {}
    values = {carry.current: carry.initial for carry in loop.carries if carry.next is carry.current}
    for sequence in loop.sequences:
        sinks = (
            not at_most(product(sequence.row.shape), _SHORT_ROW)
            and len(_arrays_under(sequence.source, 0)) <= 2
        )
        row = _row_of(sequence.source, loop, sequences, 0 if sinks else _MAX_SUNK_DEPTH)
        values[sequence.row] = assume(row, sequence.row.shape)
    loop = replace(loop, sequences=tuple(sequences.values())).substituted(values) if values else loop

    if loop.stop is None:
        # Store no sequence or invariant again, and no value in another layout than it is computed in.
        batcher, wanted = TimeBatcher(loop), [value for value, _ in loop.stacks]
        finals, _, steps = run_stacking(replace(loop, stacks=()), wanted, batcher)
        stacked = tuple(map(batcher.of, wanted))
    else:
        finals, stacked, steps = loop.run()
    finals = tuple(
        assume(carry.initial, final.shape) if carry.current in values else final
        for carry, final in zip(loop.carries, finals, strict=True)
    )
    return (*finals, *stacked, steps)


def _is_cheap(x: Value, depth: int) -> bool:
    return isinstance(x.op, Elementwise) and x.op.function in _CHEAP and depth < _MAX_SUNK_DEPTH


def _arrays_under(source: Value, depth: int) -> set[Value]:
    if source.shape[0] == 1:
        return set()
    return (
        {y for x in source.inputs for y in _arrays_under(x, depth + 1)}
        if _is_cheap(source, depth)
        else {source}
    )


def _row_of(source: Value, loop: Scan, sequences: dict[Value, ScanSequence], depth: int) -> Value:
    """``source[step]``. Cheap arithmetic is done by the step, which saves a trip through memory."""
    if source.shape[0] == 1 and loop.length != 1:
        return reshape(source, source.shape[1:])
    if isinstance(source.op, Broadcast) and repeated_axes(source)[0] == 1:
        [x] = source.inputs
        return broadcast(reshape(x, x.shape[1:]), source.shape[1:], repeated_axes(source)[1:])
    if _is_cheap(source, depth):
        return apply(source.op, [_row_of(x, loop, sequences, depth + 1) for x in source.inputs])
    if source not in sequences:
        sequences[source] = sequence_of(loop.scope, source)
    return sequences[source].row
