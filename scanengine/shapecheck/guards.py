"""Turning the program as written into one that runs: annotations go, and chosen checks become guards.

The preflight is this same rewrite, kept only for its token. See Note [Guards] in ``ops/control.py``.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from scanengine.graph.node import Node, Scalar, Value, apply, scalars_in
from scanengine.graph.origin import inherit
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Atom, Size, leaves
from scanengine.ops.annotations import Annotation, inputs_read
from scanengine.ops.control import Guard, cond, first_token
from scanengine.ops.leaves import parameter
from scanengine.ops.movement import Assume, Broadcast, Reshape
from scanengine.ops.predicates import ALWAYS, Flags, Predicate
from scanengine.ops.reduce import Reduce
from scanengine.ops.regions import eager_reads, regions_of
from scanengine.ops.scan import Carry, Scan
from scanengine.shapecheck.faults import Failure, axes_in_question
from scanengine.shapecheck.provenance import Provenance, sizes_quoted
from scanengine.shapecheck.sites import CheckSite

_MAY_BE_IDLE = (Assume, Broadcast, Reduce, Reshape)


@dataclass(frozen=True, eq=False)
class GuardedSite:
    """What a guard stands for, and how to read the facts that it records."""

    site: CheckSite
    phase: str
    recorded: tuple[Atom, ...]

    def failure(self, facts: Sequence[int], dims: Mapping[Atom, int]) -> Failure:
        return self.site.failure(self.phase, {**dims, **dict(zip(self.recorded, facts, strict=True))})


def _recorded_atoms(
    site: CheckSite, provenance: Provenance, unknowable: Collection[Value]
) -> tuple[Atom, ...]:
    """The scalars that a report may quote, and that can be had where the guard stands."""
    sizes = list(site.quoted)
    for position, operand in enumerate(site.node.inputs[1:]):
        for axis in axes_in_question(site.obligation, position, operand):
            sizes += [size for cause in provenance.causes(operand, axis) for size in sizes_quoted(cause)]
    scopes = {loop.scope for loop in site.loops}
    return tuple(
        leaf
        for leaf in leaves(sizes)
        if isinstance(leaf, Scalar) and leaf.value not in unknowable and leaf.value.node.scopes <= scopes
    )


Link = tuple[int, Predicate, Callable[[Value], Value]]
"""One link in a chain of tokens: its node's serial, its predicate, and what makes the next token."""


class _Guarding(Rebuilder):
    def __init__(
        self,
        roots: Sequence[Value],
        sites: Sequence[CheckSite],
        phase: str,
        unknowable: Collection[Value],
        values: Mapping[Value, Value],
        atoms: Mapping[Atom, Size],
    ) -> None:
        super().__init__(values=values, atoms=atoms)
        self._provenance = Provenance(roots)
        self._phase = phase
        self._unknowable = unknowable
        self._sites: defaultdict[Scan | None, list[CheckSite]] = defaultdict(list)
        for site in sites:
            self._sites[site.loops[-1] if site.loops else None].append(site)
        self._loop_tokens: dict[Node, Value] = {}

    def visit(self, node: Node) -> Sequence[Value | None]:
        if isinstance(node.op, Annotation):
            return self.values(inputs_read(node))
        if type(node.op) in _MAY_BE_IDLE and (same := self._unchanged_source(node)):
            return [same]
        if not isinstance(node.op, Scan):
            return super().visit(node)
        loop = node.op.rebuilt(self)
        start = first_token()
        token = parameter(loop.scope, start.dtype, start.shape)
        last = self.chain(token, node.op, node.op.step_results())
        if last is token:
            return loop.run().flat()
        self._loop_tokens[node], *results = (
            replace(loop, carries=(Carry(token, start, last), *loop.carries)).run().flat()
        )
        return results

    def _unchanged_source(self, node: Node) -> Value | None:
        """Most broadcasts and their gradients are for a size that might have been 1, and now is not."""
        x, shape = self.value(node.inputs[0]), self.sizes(node.outputs[0].shape)
        if x.shape != shape and isinstance(node.op, Reshape) and type(x.op) is Reshape:
            x = x.inputs[0]
        return x if x.shape == shape else None

    def chain(self, token: Value, loop: Scan | None, roots: Sequence[Value]) -> Value:
        """Pass `token` through the guards of one block, and through its loops that have guards."""
        links = [self._guard(site) for site in self._sites[loop] if self._computed([site.broken]) != (0,)]
        if self._loop_tokens:
            regions = regions_of(roots, loop.scope if loop else None, eager_reads)
            links += [self._join(node, regions[node]) for node in regions.order if node in self._loop_tokens]
        # A branch's checks wait for its condition, which may have been written after them.
        links.sort(key=lambda link: (max([link[0], *(x.node.serial for x in link[1].operands)]), link[0]))
        flags = Flags(lambda x: self.value(x) if isinstance(x, Value) else self._computed([x])[0])
        for _, predicate, extend in links:
            if predicate == ALWAYS:
                token = extend(token)
            else:
                token = _after(token, cond(flags.of_any(predicate.paths), extend(token), token))
        return token

    def _guard(self, site: CheckSite) -> Link:
        recorded = _recorded_atoms(site, self._provenance, self._unknowable)
        sizes = self._computed([site.broken, *(atom.size for atom in recorded)])

        def extend(token: Value) -> Value:
            with inherit(site.node.origin):
                return apply(Guard(GuardedSite(site, self._phase, recorded)), [token], sizes)

        return site.serial, site.predicates[-1], extend

    def _computed(self, sizes: Sequence[Size]) -> Sequence[Size]:
        """`sizes`, rebuilt. A check for NaN reads values that the program itself does not."""
        self.run(scalars_in(sizes))
        return self.sizes(sizes)

    def _join(self, node: Node, predicate: Predicate) -> Link:
        return node.serial, predicate, lambda token: _after(token, self._loop_tokens[node])


def _after(first: Value, second: Value) -> Value:
    return apply(Guard(None), [first, second], [0])


def with_guards(
    roots: Sequence[Value],
    sites: Sequence[CheckSite],
    phase: str,
    *,
    unknowable: Collection[Value] = (),
    values: Mapping[Value, Value],
    atoms: Mapping[Atom, Size],
) -> tuple[Value | None, tuple[Value, ...]]:
    """`roots` without annotations, and a token that is computed only if all of `sites` hold.

    `values` and `atoms` are substituted on the way. The token is None if that settles every site.
    """
    guarding = _Guarding(roots, sites, phase, unknowable, values, atoms)
    results = guarding.run(roots)
    start = first_token()
    token = guarding.chain(start, None, roots)
    return (None if token is start else token), results
