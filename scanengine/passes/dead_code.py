"""Dead code elimination (DCE) of the carries, sequences and stacked results that nothing needs.

Other dead code needs no pass, because a graph is only what its roots reach.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.node import Node, Value
from scanengine.graph.walk import reachable
from scanengine.ops.dataflow import needs
from scanengine.ops.scan import Scan
from scanengine.passes.rewrite import PassTarget, Rewriter, Roots, has_loops


def eliminate_dead_code(roots: Roots, target: PassTarget) -> Roots:
    """Keep of each loop what `roots` depend on, in one walk of the whole graph."""
    return _Pruning(reachable(roots, needs(roots))).run(roots) if has_loops(roots) else roots


class _Pruning(Rewriter):
    def __init__(self, live: set[Value]) -> None:
        super().__init__(enter=live.__contains__)
        self._live = live

    def visit(self, node: Node) -> Sequence[Value | None]:
        loop, live = node.op, self._live
        if not isinstance(loop, Scan):
            return super().visit(node)
        keeps_carry = [carry.current in live for carry in loop.carries]
        keeps_stack = [stacked in live for stacked in loop.results(node).stacked]
        smaller = replace(
            loop,
            carries=tuple(carry for carry in loop.carries if carry.current in live),
            sequences=tuple(sequence for sequence in loop.sequences if sequence.row in live),
            stacks=tuple(stack for stack, keeps in zip(loop.stacks, keeps_stack, strict=True) if keeps),
        )
        results = iter(smaller.rebuilt(self).run().flat())
        return [next(results) if keeps else None for keeps in (*keeps_carry, *keeps_stack, True)]
