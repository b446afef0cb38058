"""Sums over the members, such as the gradient of weights that they share.

The backward loop over members carries a total, to which each adds terms. A term is summed over members
where it arises, even inside a member's own loop, so no member has a copy of the total, and the term of a
product is one product.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import Node, Value, apply, scalars_in
from scanengine.graph.origin import inherit
from scanengine.graph.sizes import product
from scanengine.graph.walk import reachable, reversed_edges
from scanengine.ops.control import Cond, cond
from scanengine.ops.dataflow import needs
from scanengine.ops.elementwise import Elementwise, accumulate, where
from scanengine.ops.gather import Scatter, scatter
from scanengine.ops.movement import (
    Reshape,
    Transpose,
    assume,
    full,
    is_filled_with,
    move_axes,
    reshape,
    spread,
    swap_last,
)
from scanengine.ops.predicates import Branch, Path
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import reduce
from scanengine.ops.scan import Carry, Scan
from scanengine.ops.slices import SetSlice, window_of
from scanengine.passes.vectorise.members import Members, Unbatchable, any_of, per_member
from scanengine.passes.vectorise.places import Place
from scanengine.passes.vectorise.ragged import Ragged

_MOST_TERMS = 512


@dataclass(frozen=True, eq=False)
class Summand:
    value: Value
    path: Path = ()
    """The branches in which it is added."""
    wrappers: tuple[Node, ...] = ()
    """Linear nodes between it and the total, outermost first."""
    is_update: bool = False
    """Whether the term is only what `value`, a write or the total of a loop, adds to its start."""
    inner: Sequence[Summand] = ()
    """For a loop's total, what each of its steps adds."""

    def operands(self) -> Iterator[Value]:
        yield from (x for branch in self.path for x in branch.operands)
        yield from scalars_in(size for node in self.wrappers for size in node.sizes)
        if isinstance(self.value.op, Scan) and self.is_update:
            yield self.value.node.outputs[-1]
            yield from (x for term in self.inner for x in term.operands())
        else:
            yield from self.value.node.operands[1:] if self.is_update else [self.value]


def flag_of(carry: Carry) -> Value | None:
    """The flag, if `carry` says whether that has held at any step."""
    match carry.next:
        case Value(Cond(), [flag, a, b]) if (
            b is carry.current and b.type == (BOOL, ()) and is_filled_with(a, 1)
        ):
            return flag
    return carry.next if carry.next.type == (BOOL, ()) and is_filled_with(carry.next, 1) else None


class Totals:
    """Takes totals apart into their terms."""

    def __init__(self, batch: Scan, members: Members) -> None:
        self._batch = batch
        self._members = members
        self._readers = reversed_edges(needs(batch.step_results())) if batch.carries else {}
        self.in_loops: defaultdict[Node, list[Summand]] = defaultdict(list)
        """The terms that each inner loop is to add up."""

    def reached_by(self, carries: Iterable[Carry]) -> set[Value]:
        return reachable((carry.current for carry in carries), self._readers)

    def terms_of(self, carry: Carry) -> list[Summand] | None:
        """What a step adds to `carry`, if the carry is used for nothing else on the way to its next value."""
        partial_sums = self.reached_by([carry])
        terms: list[Summand] = []
        pending: list[tuple[Summand, Value | None]] = [(Summand(carry.next), carry.current)]
        while pending and len(terms) < _MOST_TERMS:
            term, start = pending.pop()
            if term.value is start or (start is None and is_filled_with(term.value, 0)):
                continue
            found, parts = self._opened(term, start, partial_sums)
            if not parts and start is not None:
                return None
            terms += found if parts else [term]
            pending += parts
        is_pure = not pending and partial_sums.isdisjoint(x for term in terms for x in term.operands())
        return terms if is_pure else None

    def _opened(
        self, term: Summand, start: Value | None, partial_sums: set[Value]
    ) -> tuple[list[Summand], list[tuple[Summand, Value | None]]]:
        """`term` less `start`, as some final terms, and others that are each less a start of their own."""
        value = term.value
        match value.op, value.inputs:
            case _ if not self._batch.encloses(value):
                pass
            case Elementwise("add"), [a, b] if a.shape.count(1) == b.shape.count(1) == value.shape.count(1):
                total, other = (b, a) if b in partial_sums else (a, b)
                return [], [(replace(term, value=total), start), (replace(term, value=other), None)]
            case Reshape() | Transpose() | Elementwise("cast"), [x] if x.is_float:
                return [], [(replace(term, value=x, wrappers=(*term.wrappers, value.node)), start)]
            case SetSlice(True), [base, part] if not self._members.differ_in(value.node.sizes):
                added = replace(term, value=part, wrappers=(*term.wrappers, value.node))
                return [], [(replace(term, value=base), start), (added, None)]
            case Scatter(adds=True) | SetSlice(adds=True), [base, *_]:
                return [replace(term, is_update=True)], [(replace(term, value=base), start)]
            case Cond(), [condition, a, b]:
                sides = [replace(term, value=x, path=(*term.path, Branch(condition, x is a))) for x in (a, b)]
                earlier, later = sorted(sides, key=lambda side: side.value.node.serial)
                if a is b or earlier.value in _bases(later.value):
                    return [], [(replace(term, value=earlier.value), start), (later, earlier.value)]
                return [], [(side, start) for side in sides]
            case Scan(carries=carries), _ if value.index < len(carries):
                if (inner := self.terms_of(carry := carries[value.index])) is not None:
                    self.in_loops[value.node].append(added := replace(term, is_update=True, inner=inner))
                    return [added], [(replace(term, value=carry.initial), start)]
        return [], []


def _bases(value: Value) -> set[Value]:
    """Some values that `value` is made from by adding to them."""
    found: set[Value] = set()
    pending = [value]
    while pending and len(found) < _MOST_TERMS:
        match x := pending.pop():
            case Value(Elementwise("add"), inputs):
                earlier = [each for each in inputs if each.shape == x.shape]
            case Value(Scatter(adds=True) | SetSlice(adds=True), inputs):
                earlier = [inputs[0]]
            case Value(Scan(carries=carries)) if x.index < len(carries):
                earlier = [carries[x.index].initial]
            case _:
                earlier = list(
                    x.inputs[1:] if isinstance(x.op, Cond) else x.inputs[: isinstance(x.op, Reshape)]
                )
        pending += set(earlier) - found
        found.update(earlier)
    return found


class Sums:
    """Adds terms up over the members."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self.of_loops: dict[Summand, Value] = {}

    def added(self, total: Value, terms: Iterable[Summand], place: Place, mask: Value | None = None) -> Value:
        """`total` plus `terms`, for the members of `mask`."""
        for term in terms:
            with inherit(term.value.node.origin):
                total = self._along(total, term, term.path, place, mask)
        return total

    def _along(self, total: Value, term: Summand, path: Path, place: Place, mask: Value | None) -> Value:
        if not path:
            return self._with_term(total, term, place, mask)
        if self._members.varying.isdisjoint(path[0].operands):
            added = self._along(total, term, path[1:], place, mask)
            flag = reshape(self._members.truth(path[0].condition), ())
            return cond(flag, *((added, total) if path[0].taken else (total, added)))
        added = self._along(total, term, path[1:], place, mask := place.taking(path[0], mask))
        is_free = all(place.can_speculate(x) for x in term.operands()) and not term.is_update
        return added if is_free else cond(any_of(mask), added, total)

    def _with_term(self, total: Value, term: Summand, place: Place, mask: Value | None) -> Value:
        members = self._members
        if any(members.differ_in(x.shape) for x in (term.value, *(n.outputs[0] for n in term.wrappers))):
            raise Unbatchable("a total over members has a shape that differs between them")
        if term.is_update and isinstance(term.value.op, Scatter) and not term.wrappers:
            return self._scattered(total, term.value.node, place, mask)
        summed = self._summed(term, place, mask)
        for node in reversed(term.wrappers):
            zeros = [full(members.sizes(x.shape), 0, x.dtype) for x in node.inputs[:-1]]
            summed = assume(summed, members.sizes(node.inputs[-1].shape))
            summed = apply(node.op, [*zeros, summed], members.sizes(node.sizes))
        return accumulate(total, assume(summed, total.shape))

    def _summed(self, term: Summand, place: Place, mask: Value | None) -> Value:
        value, members = term.value, self._members
        shape = members.sizes(value.shape)
        if term.is_update and isinstance(value.op, Scan):
            return self.of_loops[term]
        if term.is_update and isinstance(value.op, Scatter):
            return self._scattered(full(shape, 0, value.dtype), value.node, place, mask)
        rows = members.rows(value)
        if term.is_update:
            zeros, window = full((1, *shape), 0, value.dtype), window_of(value.node)
            rows = Ragged(place.of(value.node)).written(
                zeros, value.shape, window, value.inputs[1], adds=True
            )
        if isinstance(value.op, MatMul) and value.ndim == 2 and members.varying.issuperset(value.inputs):
            a, b = Ragged(place.of(value.node)).factors(*value.inputs)
            a, b = (self._masked(x, mask) for x in (swap_last(a), b))
            a, b = (reshape(x, (product(x.shape[:2]), x.shape[2])) for x in (a, b))
            return apply(value.op, [swap_last(a), b])
        return reshape(reduce("sum", self._masked(rows, mask), [0]), shape)

    def _scattered(self, total: Value, node: Node, place: Place, mask: Value | None) -> Value:
        assert isinstance(node.op, Scatter)
        part, *indices = Ragged(place.of(node)).scattered(node)
        part = move_axes(self._masked(part, mask), [0], node.op.axis)
        indices = [spread(index, self._members.count) for index in indices]
        return scatter(total, node.op.axis, indices, part, adds=True, is_gradient=node.op.is_gradient)

    def _masked(self, rows: Value, mask: Value | None) -> Value:
        return spread(
            rows if mask is None else where(per_member(mask, rows.ndim), rows, 0), self._members.count
        )
