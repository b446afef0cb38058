"""Deciding how early each obligation of a program can be checked."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.sizes import Atom, Substitution
from scanengine.graph.walk import reachable, reversed_edges
from scanengine.ops.annotations import Require
from scanengine.ops.dataflow import needs
from scanengine.ops.predicates import ALWAYS, Predicate
from scanengine.ops.regions import eager_reads
from scanengine.shapecheck.faults import ACCESSES, Code
from scanengine.shapecheck.nesting import Nesting, Nestings
from scanengine.shapecheck.sites import CheckSite, clock_of


class Phases:
    """The obligations of a program as written, sorted by what it takes to decide them."""

    def __init__(self, roots: Sequence[Value], *, strict_dims: bool) -> None:
        sources = needs(roots)
        self._readers = reversed_edges(sources)
        self.from_floats = self.downstream(value for value in sources if value.is_float)
        """The values that cannot be known before floating-point work is done."""
        sites = [
            site
            for site in _sites(roots)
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

    def first_broken(self, dims: dict[Atom, int]) -> CheckSite | None:
        """The first obligation that `dims` alone prove broken."""
        known = Substitution(dims)
        verdicts = ((site, known(site.broken * site.predicates[0].size())) for site in self.on_shapes)
        return next((site for site, broken in verdicts if isinstance(broken, int) and broken), None)


def _sites(roots: Sequence[Value]) -> list[CheckSite]:
    nestings = Nestings(roots, eager_reads)
    return [
        _earliest(node, nesting)
        for node, home in nestings.computed.items()
        if isinstance(node.op, Require)
        for nesting in (nestings.reached(node) if node.op.obligation.code in ACCESSES else [home])
    ]


def _earliest(node: Node, nesting: Nesting) -> CheckSite:
    """Move a check out of each loop whose steps would all give it one verdict.

    An access takes its branches along. Sizes that must agree leave theirs behind, because the
    work that they protect may too.
    """
    assert isinstance(node.op, Require)
    (loops, predicates), code = nesting, node.op.obligation.code
    if code not in ACCESSES:  # checked before launch, unless one branch holds every use
        predicates = tuple(each if each == ALWAYS else Predicate([each.common]) for each in predicates)
    scalars = scalars_in(node.sizes[:1])
    for loop in reversed(loops):
        inner = predicates[-1] if code in ACCESSES else ALWAYS
        if any(map(loop.owns, (*scalars, *inner.operands))):
            break
        predicates = (*predicates[:-2], predicates[-2] & inner)
    predicates = (ALWAYS,) if code is Code.NAMES_DIFFER else predicates
    return CheckSite(node, loops, predicates, node.serial, tuple(map(clock_of, loops[: len(predicates) - 1])))
