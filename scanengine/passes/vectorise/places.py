"""Which members reach a node, and how long the longest of their arrays is there."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import Shape, Size, at_most, maximum, product, terms_of
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import Elementwise, elementwise, where
from scanengine.ops.gather import Gather
from scanengine.ops.leaves import constant
from scanengine.ops.movement import Broadcast, Reshape, Transpose, repeated_axes, reshape, spread
from scanengine.ops.predicates import ALWAYS, NEVER, Branch, Path, Predicate
from scanengine.ops.reduce import Reduce, reduce
from scanengine.ops.regions import Regions
from scanengine.passes.vectorise.members import Members, any_of

_MOST_SPECULATED = 256
"""A branch of more nodes is worth skipping when no member takes it."""


def both(mask: Value | None, other: Value) -> Value:
    return other if mask is None else elementwise("and", mask, other)


def _is_harmless(node: Node) -> bool:
    """Whether `node` is cheap, and safe whatever the checks of its branch would say."""
    result = node.outputs[0]
    match node.op:
        case Elementwise():
            return all(n in (1, m) for x in node.inputs for n, m in zip(x.shape, result.shape, strict=True))
        case Reshape():
            return product(node.inputs[0].shape) == product(result.shape)
        case Broadcast():
            axes = zip(node.inputs[0].shape, result.shape, repeated_axes(result), strict=True)
            return all((flag, before) in [(1, 1), (0, after)] for before, after, flag in axes)
        case Gather():
            return len({index.shape for index in node.inputs[1:]}) == 1
    return not (node.inputs or node.op.body()) or isinstance(node.op, Cond | Reduce | Transpose)


class Place:
    """A block of the graph, or the part of one where `predicate` holds. It lies within `outer`."""

    def __init__(
        self,
        members: Members,
        regions: Regions,
        outer: Place | None = None,
        active: Value | None = None,
        predicate: Predicate = ALWAYS,
    ) -> None:
        self.members = members
        self.bounds: dict[Size, Size] = {}
        """For a size that differs between members, one that is no less for any that is here."""
        self._regions = regions
        self._outer = outer
        self._active = active
        self._predicate = predicate
        self._parts: dict[Predicate, Place] = {ALWAYS: self}

    def of(self, node: Node) -> Place:
        if (predicate := self._regions[node]) not in self._parts:
            self._parts[predicate] = Place(self.members, self._regions, self, self._active, predicate)
        return self._parts[predicate]

    @property
    def mask(self) -> Value | None:
        """The members that are here, or None for all of them."""
        if not self.members.varying.isdisjoint(self._predicate.operands):
            masks = [self.along(path, self._active) or constant([True]) for path in self._predicate.paths]
            return spread(functools.reduce(functools.partial(elementwise, "or"), masks), self.members.count)
        return self._active

    def along(self, path: Path, mask: Value | None) -> Value | None:
        """Those of `mask` that take all of `path`. A condition is read only if one has come so far."""
        for at, branch in enumerate(path):
            further = self.taking(branch, mask)
            if at and mask and not all(self.can_speculate(x, ALWAYS) for x in branch.operands):
                further = cond(any_of(mask), further, mask)
            mask = further
        return mask

    def taking(self, branch: Branch, mask: Value | None) -> Value:
        truth = self.members.truth(branch.condition)
        return spread(both(mask, truth if branch.taken else elementwise("invert", truth)), self.members.count)

    def can_speculate(self, value: Value, given: Predicate | None = None) -> bool:
        """Whether all that `value` needs, beyond what is needed here anyway, may run unasked."""
        given, regions = given or self._predicate, self._regions
        seen: set[Node] = set()
        pending = [value]
        while pending and len(seen) < _MOST_SPECULATED:
            x = pending.pop()
            if x.node in seen or given.implies(regions.outside.get(x, NEVER) | regions[x.node]):
                continue
            if not _is_harmless(x.node):
                return False
            seen.add(x.node)
            pending += x.node.operands
        return not pending

    def padded(self, shape: Iterable[Size]) -> Shape:
        """A shape that holds that of each member."""
        return tuple(map(self._bound, shape))

    def _bound(self, size: Size) -> Size:
        members = self.members
        if not members.differ_in([size]):
            return members.sizes([size])[0]
        place: Place | None = self
        while place:
            if size in place.bounds:
                return place.bounds[size]
            place = place._outer
        match terms_of(size):
            case [(atoms, factor)] if (len(atoms), factor) != (1, 1) and factor > 0:
                if all(at_most(0, atom.size) for atom in atoms):  # so that a reshape stays one
                    return factor * product(self._bound(atom.size) for atom in atoms)
        numbers = members.numbers(size)
        longest = reduce("max", where(mask, numbers, 0) if (mask := self.mask) else numbers, [0])
        return self.bounds.setdefault(size, maximum(reshape(longest, ()).as_size(), 0))
