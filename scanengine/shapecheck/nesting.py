"""Where the program as written reaches each node: in which loops, and under which branches.

Invariant work has left its loop, yet may have been written in a branch of the step. If so it is
reached there, and outside the loop only as far as something else needs it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scanengine.graph.node import Node, Value
from scanengine.graph.walk import ancestors, block
from scanengine.ops.control import Cond
from scanengine.ops.predicates import ALWAYS, NEVER, Predicate
from scanengine.ops.regions import LoopReads, Reads, Regions, is_straight, reads_to_start
from scanengine.ops.scan import Scan


class Nesting(NamedTuple):
    loops: tuple[Scan, ...]
    """Outermost first."""
    predicates: tuple[Predicate, ...]
    """One for the top level, and one for the step of each loop."""


class Nestings:
    def __init__(self, roots: Sequence[Value], loop_reads: LoopReads) -> None:
        self._loop_reads = loop_reads
        self.computed: dict[Node, Nesting] = {}
        """The block that each node is computed in."""
        self._reached: defaultdict[Node, list[Nesting]] = defaultdict(list)
        if is_straight(nodes := block(roots, None)):
            self.computed = dict.fromkeys(nodes, Nesting((), (ALWAYS,)))
        else:
            self._visit(roots, nodes, Nesting((), ()))

    def reached(self, node: Node) -> list[Nesting]:
        nestings, home = self._reached[node], self.computed[node]
        is_conditional = [
            any(p != ALWAYS for p in nesting.predicates[len(home.loops) :]) for nesting in nestings
        ]
        return nestings if nestings and all(is_conditional) else [home]

    def _visit(self, roots: Sequence[Value], nodes: Sequence[Node], outer: Nesting) -> None:
        inside = set(nodes)
        branching = {node.op for node in nodes if isinstance(node.op, Scan) and _has_branches(node.op)}

        def without_steps(loop: Scan) -> Reads:
            return reads_to_start(loop) if loop in branching else self._loop_reads(loop)

        whole = Regions(roots, inside.__contains__, self._loop_reads)
        direct = Regions(roots, inside.__contains__, without_steps) if branching else whole
        under = functools.cache(lambda predicate: Nesting(outer.loops, (*outer.predicates, predicate)))
        for node in nodes:
            here = under(whole[node])
            is_own = not outer.loops or outer.loops[-1].owns(node.outputs[0])
            if (when := direct[node]) != NEVER:
                self._reached[node].append(under(when))
            if is_own:
                self.computed[node] = here
            if is_own and isinstance(loop := node.op, Scan):
                read = loop.invariants if loop in branching else ()
                adopted = ancestors(read, lambda x: x.node in inside and direct[x.node] != ALWAYS)
                self._visit(
                    loop.step_results(), [*adopted, *loop.nodes], here._replace(loops=(*outer.loops, loop))
                )


def _has_branches(loop: Scan) -> bool:
    ops = [node.op for node in loop.nodes]
    return any(isinstance(op, Cond) or (isinstance(op, Scan) and _has_branches(op)) for op in ops)
