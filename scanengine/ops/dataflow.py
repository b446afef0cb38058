"""What each value is made from, through the parameters and results of loops.

With loops opened up like this, a fact that flows around a carry is plain reachability.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.walk import ancestors
from scanengine.ops.annotations import Annotation, passed_on
from scanengine.ops.leaves import Parameter
from scanengine.ops.scan import Scan

Sources = dict[Value, Sequence[Value]]


def needs(roots: Iterable[Value]) -> Sources:
    """For each value under `roots`, the values without which it cannot be computed."""
    sources: Sources = {}
    for node in ancestors(roots, bodies=True):
        if isinstance(node.op, Scan):
            loop = node.op
            pace = (*scalars_in([loop.length]), *([] if loop.stop is None else [loop.stop]))
            sources[loop.step] = sources[loop.results(node).steps] = pace
            for value, origins in _loop_edges(loop, node):
                sources[value] = (*origins, *pace, *scalars_in(value.shape))
        elif not isinstance(node.op, Parameter):
            for x in node.outputs:
                sources[x] = [passed_on(x)] if isinstance(node.op, Annotation) else node.operands
    return sources


def influences(nodes: Iterable[Node]) -> Sources:
    """For each result of `nodes` and each value in their loops, what a gradient could reach from it."""
    sources: Sources = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node.op, Scan):
            sources.update(_loop_edges(node.op, node))
            pending += node.op.nodes
        elif not isinstance(node.op, Parameter):
            sources.update(dict.fromkeys(node.outputs, node.op.differentiable_inputs(node)))
    return sources


def _loop_edges(loop: Scan, node: Node) -> list[tuple[Value, Sequence[Value]]]:
    results = loop.results(node)
    edges: list[tuple[Value, Sequence[Value]]] = [
        (sequence.row, [sequence.source]) for sequence in loop.sequences
    ]
    for carry, final in zip(loop.carries, results.finals, strict=True):
        edges += [(carry.current, [carry.initial, carry.next]), (final, [carry.current])]
    edges += [(stacked, [stack.value]) for stack, stacked in zip(loop.stacks, results.stacked, strict=True)]
    return edges
