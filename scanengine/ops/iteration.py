"""Writing a loop of primitives, for the functions and passes that are made of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from scanengine.graph.node import Scope, Value
from scanengine.graph.sizes import Size
from scanengine.ops.leaves import parameter, step_parameter
from scanengine.ops.movement import assume
from scanengine.ops.scan import Carry, Results, Scan, Stack, sequence_of


class Advanced(NamedTuple):
    """What one step makes."""

    carries: Sequence[Value]
    stacked: Sequence[Value] = ()
    stop: Value | None = None


def iterate(
    name: str,
    advance: Callable[..., Advanced],
    length: Size,
    starts: Sequence[Value],
    sequences: Sequence[Value] = (),
    *,
    reverse: bool = False,
    is_differentiable: bool = False,
) -> Results:
    """Run ``advance(step, *carries, *rows)``. The loop of a pass comes too late to be differentiated."""
    step = step_parameter(scope := Scope())
    currents = [parameter(scope, *x.type) for x in starts]
    read = tuple(sequence_of(scope, x) for x in sequences)
    following, stacked, stop = advance(step.as_size(), *currents, *(sequence.row for sequence in read))
    carries = tuple(
        Carry(current, start, assume(new, start.shape))
        for current, start, new in zip(currents, starts, following, strict=True)
    )
    stacks = tuple(map(Stack, stacked))
    return Scan(
        step, length, carries, read, stacks, stop, reverse, name, owes_residuals=is_differentiable
    ).run()
