"""Moving to after a loop each product that is only stacked, such as the gradient of its input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.node import Value
from scanengine.ops.scan import Scan
from scanengine.passes.hoist import gains_from_batching
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_loops
from scanengine.passes.stacking import can_stack, run_stacking
from scanengine.passes.time_batching import VIEWS, TimeBatcher


def defer_products(roots: Roots, target: PassTarget) -> Roots:
    return rewrite_loops(roots, lambda loop: _defer(loop, target))


def _defer(loop: Scan, target: PassTarget) -> Sequence[Value] | None:
    batcher = TimeBatcher(loop)

    def can_move(value: Value) -> bool:
        return loop.owns(value) and loop.reads[value] == 1 and batcher.can_batch(value.node)

    factors: dict[Value, Value] = {}
    for stacked, _ in loop.stacks:
        value = stacked
        while can_move(value) and isinstance(value.op, VIEWS):
            value = value.inputs[0]
        if can_move(value) and gains_from_batching(value.node, target) and can_stack(loop, value.inputs):
            factors[stacked] = value.inputs[0]
    if not factors:
        return None
    smaller = replace(loop, stacks=tuple(stack for stack in loop.stacks if stack.value not in factors))
    finals, kept, steps = run_stacking(smaller, factors.values(), batcher)
    rest = iter(kept)
    return (*finals, *(batcher.of(x) if x in factors else next(rest) for x, _ in loop.stacks), steps)
