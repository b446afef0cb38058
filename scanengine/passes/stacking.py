"""Having a loop store more of its values, for work that is moved to after it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from scanengine.graph.node import Value, varies
from scanengine.ops.movement import Broadcast
from scanengine.ops.scan import Results, Scan, Stack
from scanengine.ops.slices import Slice
from scanengine.passes.time_batching import VIEWS, TimeBatcher


def can_stack(loop: Scan, values: Iterable[Value]) -> bool:
    return loop.may_stack and loop.stop is None and not any(varies(x.shape, loop.scope) for x in values)


def run_stacking(loop: Scan, wanted: Iterable[Value], batcher: TimeBatcher) -> Results:
    """Run `loop`, storing as little as lets `batcher` give every one of `wanted`."""
    stored: dict[Value, None] = {}
    states = {carry.next for carry in loop.carries}  # a history holds these already
    for value in wanted:
        while value not in states and _is_free_view(value, loop, batcher):
            value = value.inputs[0]
        if loop.owns(value) and not _is_at_hand(value, batcher):
            stored[value] = None
    finals, stacked, steps = replace(loop, stacks=(*loop.stacks, *map(Stack, stored))).run()
    for value, rows in zip(stored, stacked[len(loop.stacks) :], strict=True):
        batcher.provide(value, rows)
    return Results(finals, stacked[: len(loop.stacks)], steps)


def _is_free_view(value: Value, loop: Scan, batcher: TimeBatcher) -> bool:
    """Whether storing what `value` is a view of takes no more memory."""
    if not (loop.owns(value) and isinstance(value.op, VIEWS) and batcher.can_batch(value.node)):
        return False
    return not isinstance(value.op, Slice | Broadcast) and not varies(value.inputs[0].shape, loop.scope)


def _is_at_hand(value: Value, batcher: TimeBatcher) -> bool:
    """Whether `value` is a row of a sequence, or a view of one."""
    if value not in batcher.possible:
        return False
    while isinstance(value.op, VIEWS):
        value = value.inputs[0]
    return not value.inputs
