"""Deciding how early each obligation of a program can be checked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.sizes import Atom, Substitution
from scanengine.graph.walk import block, reachable, reversed_edges
from scanengine.ops.annotations import Require
from scanengine.ops.control import Cond, Path, conditions
from scanengine.ops.dataflow import needs
from scanengine.ops.scan import Scan
from scanengine.shapecheck.faults import ACCESSES, Code
from scanengine.shapecheck.sites import Site, clock_of


class Phases:
    """The obligations of a program as written, sorted by what it takes to decide them."""

    def __init__(self, roots: Sequence[Value], *, strict_dims: bool) -> None:
        sources = needs(roots)
        self._readers = reversed_edges(sources)
        self.from_floats = self.downstream(value for value in sources if value.is_float)
        """The values that cannot be known before floating-point work is done."""
        placed = {site.node: site for site in _sites(roots, block(roots, None), (), ())}
        sites = [
            site
            for site in placed.values()
            if site.broken != 0 and (strict_dims or not site.obligation.only_if_strict)
        ]
        sites.sort(key=lambda site: site.serial)
        self.on_shapes = [site for site in sites if not site.deciders]
        self.on_floats = [site for site in sites if self.from_floats.intersection(site.deciders)]
        self.on_integers = [
            site for site in sites if site.deciders and self.from_floats.isdisjoint(site.deciders)
        ]

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that cannot be computed without one of them."""
        return reachable(values, self._readers)

    def first_broken(self, dims: dict[Atom, int]) -> Site | None:
        """The first obligation that `dims` alone prove broken."""
        known = Substitution(dims)
        verdicts = ((site, known(site.broken)) for site in self.on_shapes)
        return next((site for site, broken in verdicts if isinstance(broken, int) and broken), None)


def _sites(
    roots: Sequence[Value], nodes: Sequence[Node], loops: tuple[Scan, ...], outer: tuple[Path, ...]
) -> Iterator[Site]:
    """The sites of one block and its loops. Where a node has two, the later is the right one."""
    paths = conditions(nodes, roots)
    for node in nodes:
        here = (*outer, paths[node])
        is_adopted = bool(loops) and not loops[-1].owns(node.outputs[0])
        if isinstance(node.op, Require):
            if not is_adopted or (paths[node] and node.op.obligation.code in ACCESSES):
                yield _place(node, loops, here)
        elif isinstance(node.op, Scan) and not is_adopted:
            loop = node.op
            adopted = _read_only_by_steps(node, roots, nodes) if _has_branches(loop) else []
            yield from _sites(loop.step_results(), [*adopted, *loop.nodes], (*loops, loop), here)


def _has_branches(loop: Scan) -> bool:
    ops = [node.op for node in loop.nodes]
    return any(isinstance(op, Cond) or (isinstance(op, Scan) and _has_branches(op)) for op in ops)


def _read_only_by_steps(loop_node: Node, roots: Sequence[Value], nodes: Sequence[Node]) -> list[Node]:
    """The nodes outside a loop that nothing needs but its steps.

    They have left the loop for being invariant, yet may have been written in a branch of the step.
    """
    loop = loop_node.op
    assert isinstance(loop, Scan)
    edges = {node: [x.node for x in node.operands] for node in nodes}
    read = reachable((x.node for x in loop.invariants), edges)
    started_from = (
        *(c.initial for c in loop.carries),
        *(f.source for f in loop.feeds),
        *scalars_in([loop.length]),
    )
    needed = reachable((root.node for root in roots), edges | {loop_node: [x.node for x in started_from]})
    return [node for node in nodes if node in read and node not in needed]


def _place(node: Node, loops: tuple[Scan, ...], paths: tuple[Path, ...]) -> Site:
    """Move a check out of each loop whose steps would all give it one verdict.

    `paths` has one entry for the top level and one for each loop. An access takes its branches
    along. Sizes that must agree leave theirs behind, because the work that they protect may too.
    """
    assert isinstance(node.op, Require)
    code = node.op.obligation.code
    scalars = scalars_in(node.sizes[:1])
    for loop in reversed(loops):
        path = paths[-1] if code in ACCESSES else ()
        if any(map(loop.owns, (*scalars, *(branch.condition for branch in path)))):
            break
        paths = (*paths[:-2], paths[-2] + path)
    paths = ((),) if code is Code.NAMES_DIFFER else paths
    return Site(node, loops, paths, node.serial, tuple(map(clock_of, loops[: len(paths) - 1])))
