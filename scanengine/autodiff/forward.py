"""Pushing tangents forward through one block of the graph.

The program's own values stay as they are, and the tangents read them. The tangent of a loop is a loop in
the same direction that carries both the states and their tangents, so it stores no history.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from scanengine.autodiff.reverse import active_values, pull_back
from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import Node, Value
from scanengine.graph.origin import inherit
from scanengine.graph.sizes import less, shorten
from scanengine.graph.walk import block
from scanengine.ops.annotations import alias
from scanengine.ops.control import Cond, cond
from scanengine.ops.custom import CustomDerivative
from scanengine.ops.elementwise import accumulate, cast
from scanengine.ops.leaves import Parameter, from_size, parameter
from scanengine.ops.movement import assume, zeros_like
from scanengine.ops.scan import Carry, Scan, Stack, sequence_of
from scanengine.ops.segments import body_rebuilder

Tangents = dict[Value, Value]
"""A value that is missing has a tangent of zero."""


def push_forward(
    seeds: Mapping[Value, Value], results: Sequence[Value], constants: Collection[Value] = ()
) -> list[Value | None]:
    """The tangent of each result, given those of some values. Nothing flows into `constants`."""
    nodes = block(results, None)
    tangents = dict(seeds)
    _sweep(nodes, tangents, active_values(nodes, results, list(seeds), constants), constants)
    return [tangents.get(x) for x in results]


def _sweep(
    nodes: Sequence[Node], tangents: Tangents, active: set[Value], constants: Collection[Value]
) -> None:
    for node in nodes:
        wanted = [x for x in node.outputs if x in active and x not in constants]
        if not wanted or isinstance(node.op, Parameter):
            continue
        moved = {x for x in node.op.differentiable_inputs(node) if x in tangents and x in active}
        if not moved:
            continue
        with inherit(node.origin):
            if isinstance(node.op, Scan):
                found = _through_loop(node, node.op, tangents, active, constants)
            else:
                found = _through(node, wanted, [tangents[x] if x in moved else None for x in node.inputs])
            for x in wanted:
                if tangent := found.get(x):
                    tangent = assume(tangent, x.shape)
                    tangents[x] = accumulate(tangents[x], tangent) if x in tangents else tangent


def _through(
    node: Node, wanted: Sequence[Value], given: Sequence[Value | None]
) -> Mapping[Value, Value | None]:
    if isinstance(node.op, Cond):
        a, b = (tangent or zeros_like(x) for x, tangent in zip(node.inputs[1:], given[1:], strict=True))
        return {node.outputs[0]: cond(node.inputs[0], a, b)}
    if isinstance(node.op, CustomDerivative):
        return _by_transposing(node, node.op, wanted, given)
    return {x: node.op.jvp(x, *given) for x in wanted}


def _by_transposing(
    node: Node, op: CustomDerivative, wanted: Sequence[Value], given: Sequence[Value | None]
) -> Mapping[Value, Value | None]:
    """A rule is linear in its cotangent near zero, with the transposed Jacobian. Pull back through that."""
    if not op.has_tangent:
        raise TypeError(
            f"forward mode cannot go through the custom_vjp function called at {node.origin.where()}; "
            "use grad, or jacobian with mode='reverse'"
        )
    seeds = {x: alias(zeros_like(x)) for x in wanted}
    pairs = [
        (g, tangent) for g, tangent in zip(op.joint_vjp(node, seeds), given, strict=True) if g and tangent
    ]
    return dict(zip(seeds, pull_back(pairs, list(seeds.values())), strict=True))


def _through_loop(
    node: Node, loop: Scan, outside: Tangents, active: set[Value], constants: Collection[Value]
) -> Mapping[Value, Value | None]:
    results = loop.results(node)
    currents = {c: parameter(loop.scope, *c.current.type) for c in loop.carries if c.current in active}
    sequences = {
        row: sequence_of(loop.scope, outside[x])
        for row, x in loop.sequences
        if row in active and x in outside
    }
    tangents = {x: outside[x] for x in loop.invariants if x in outside}
    tangents |= {carry.current: current for carry, current in currents.items()}
    tangents |= {row: assume(sequence.row, row.shape) for row, sequence in sequences.items()}
    _sweep(loop.nodes, tangents, active, constants)

    # A truncated gradient treats the earlier steps as constants, and so must its transpose.
    first = 0 if loop.truncate is None else shorten(loop.steps_run(node), loop.truncate)
    taken = loop.length - 1 - loop.step.as_size() if loop.reverse else loop.step.as_size()
    is_cut = cast(from_size(less(taken, first)), BOOL)

    def tangent_of(x: Value) -> Value:
        tangent = tangents.get(x) or zeros_like(x)
        return tangent if first == 0 else cond(is_cut, zeros_like(x), tangent)

    carries = [
        Carry(now, assume(outside.get(c.initial) or zeros_like(now), now.shape), tangent_of(c.next))
        for c, now in currents.items()
    ]
    stacked = {x: stack.value for x, stack in zip(results.stacked, loop.stacks, strict=True) if x in active}
    both = replace(
        loop,
        carries=(*carries, *loop.carries),
        sequences=(*loop.sequences, *sequences.values()),
        stacks=tuple(Stack(tangent_of(value)) for value in stacked.values()),
        owes_residuals=True,
    )
    finals, rows, _ = both.rebuilt(body_rebuilder(both, {})).run()
    moved = [x for x, carry in zip(results.finals, loop.carries, strict=True) if carry in currents]
    return dict(zip([*moved, *stacked], [*finals[: len(carries)], *rows], strict=True))
