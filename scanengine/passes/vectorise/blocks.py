"""Batching the nodes of a block: most by their own rules, and branches, guards and loops with masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.dtypes import BOOL, INDEX
from scanengine.graph.node import Node, Scope, Value, apply
from scanengine.graph.origin import inherit
from scanengine.graph.sizes import Size, at_most, less, product
from scanengine.ops.annotations import Annotation
from scanengine.ops.control import Cond, Guard, cond, first_token
from scanengine.ops.elementwise import add, cast, elementwise, where
from scanengine.ops.gather import gather
from scanengine.ops.leaves import Parameter, from_size, iota, parameter, step_parameter
from scanengine.ops.movement import assume, broadcast, full, move_axes, reshape, spread, zeros_like
from scanengine.ops.predicates import Branch
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import reduce
from scanengine.ops.regions import regions_of
from scanengine.ops.scan import Carry, Scan, ScanSequence, Stack, sequence_of
from scanengine.ops.updates import with_masked_writes
from scanengine.passes.vectorise.members import Members, Unbatchable, any_of, is_token, pace_of, per_member
from scanengine.passes.vectorise.places import Place, both
from scanengine.passes.vectorise.ragged import Ragged
from scanengine.passes.vectorise.totals import Summand, Sums, Totals

_TINY_PRODUCT = 512
"""So few multiplications for each member stay its own, and fuse with the work around them."""


class Vectoriser:
    def __init__(self, members: Members, totals: Totals) -> None:
        self.members = members
        self.sums = Sums(members)
        self.totals = totals

    def run(self, loop: Scan, outer: Place | None = None, active: Value | None = None) -> Place:
        """Batch the body of `loop`, whose parameters are bound, for the members that are `active`."""
        members, regions = self.members, regions_of(loop.step_results(), loop.scope)
        block = Place(members, regions, outer, active)
        for node in regions.order:
            if isinstance(node.op, Parameter):
                continue
            with inherit(node.origin):
                if members.varying.isdisjoint(node.operands) and node not in self.totals.in_loops:
                    results: Sequence[Value] = node.op.rebuild(node, members).outputs
                elif isinstance(node.op, Scan):
                    results = _Loop(self, node, node.op, block.of(node)).results(block)
                else:
                    results = self._batched(node, block.of(node))
            for old, new in zip(node.outputs, results, strict=True):
                members.bind(old, new)
        return block

    def _batched(self, node: Node, place: Place) -> Sequence[Value]:
        members, ragged = self.members, Ragged(place)
        found: Value | Sequence[Value]
        if isinstance(node.op, Guard):
            return [self._guard(node, place)]
        if isinstance(node.op, Cond):
            found = self._choice(node, place)
        elif is_token(node.outputs[0]) and len(node.outputs) == 1:
            found = first_token()
        elif ragged.is_ragged(node):
            found = ragged.batch(node)
        else:
            inputs = [members.rows(x) for x in node.inputs]
            if isinstance(node.op, MatMul) and _is_tiny(*inputs):
                inputs = [spread(x, members.count) for x in inputs]
            found = node.op.batch(members.count, members.sizes(node.sizes), *inputs)
        results = [found] if isinstance(found, Value) else found
        return [
            _in_full(new, old, place)
            if old in members.varying
            else new
            if new.ndim == old.ndim
            else first_token()
            for old, new in zip(node.outputs, results, strict=True)
        ]

    def _guard(self, node: Node, place: Place) -> Value:
        """It fires for the first member that is here and breaks it, with the facts of that member."""
        members, count = self.members, self.members.count
        is_broken = spread(both(place.mask, members.truth(node.sizes[0])), count)
        first = reshape(reduce("min", where(is_broken, iota(count), from_size(count)), [0]), ())
        facts = (
            gather(members.numbers(size), 0, [first]).as_size()
            if members.differ_in([size])
            else members.sizes([size])[0]
            for size in node.sizes[1:]
        )
        return apply(node.op, members.values(node.inputs), [less(first.as_size(), count), *facts])

    def _choice(self, node: Node, place: Place) -> Value:
        members, (condition, a, b), [result] = self.members, node.inputs, node.outputs
        if is_token(result):
            first, second = members.values([a, b])
        else:
            first, second = (_as_side(x, result, place) for x in (a, b))
        if condition not in members.varying:
            return cond(members.value(condition), first, second)
        if is_token(result):
            chosen = apply(Guard(None), [first, second], [0])
        else:
            chosen = where(per_member(members.rows(condition), first.ndim), first, second)
        for side, taken, other in ((b, False, first), (a, True, second)):
            if not place.can_speculate(side):
                chosen = cond(
                    any_of(place.taking(Branch(condition, taken), place.mask)),
                    assume(chosen, other.shape),
                    other,
                )
        return chosen


def _as_side(x: Value, result: Value, place: Place) -> Value:
    """One side of a branch. The two may differ in shape, and are padded alike where the members do too."""
    members, rows = place.members, place.members.rows(x)
    for axis, size in enumerate(result.shape, 1):
        if members.differ_in([size]) and rows.shape[axis] != (bound := place.padded([size])[0]):
            rows = gather(rows, axis, [iota(bound)])
    return spread(rows, members.count)


def _writing_in_place(loop: Scan) -> Scan:
    """`loop`, choosing between two versions of a buffer only among the elements written."""
    masked = with_masked_writes(loop)
    return (
        loop
        if masked is loop
        else masked.substituted({}, lambda node: node.inputs[0] if isinstance(node.op, Annotation) else None)
    )


def _is_tiny(a: Value, b: Value) -> bool:
    return 1 not in (a.shape[-2], b.shape[-1]) and at_most(product(a.shape[1:]) * b.shape[-1], _TINY_PRODUCT)


def _in_full(rows: Value, old: Value, place: Place) -> Value:
    """`rows` with one for each member, in the shape that `old` has here."""
    shape = (place.members.count, *place.padded(old.shape))
    return broadcast(rows, shape)


class _Loop:
    """A member's own loop, as one for all members. It runs until the last of them has finished."""

    def __init__(self, vectoriser: Vectoriser, node: Node, loop: Scan, place: Place) -> None:
        self._vectoriser, self._members = vectoriser, vectoriser.members
        self._node, self._loop, self._place = node, loop, place
        self._scope = Scope()
        self._step = step_parameter(self._scope)
        self._is_uneven = not self._members.varying.isdisjoint(pace_of(loop))

    def results(self, block: Place) -> Sequence[Value]:
        loop, members, place = self._loop, self._members, self._place
        members.bind(loop.step, self._step)
        [length] = place.padded([loop.length])
        for stack in loop.stacks:
            place.padded(stack.value.shape)  # which must be known before the loop
        initials = [self._entering(carry.initial, carry.current, place) for carry in loop.carries]
        currents = [parameter(self._scope, *x.type) for x in initials]
        sequences = [self._feed(sequence) for sequence in loop.sequences]
        for old, new in zip(
            loop.parameters()[1:], [*currents, *(sequence.row for sequence in sequences)], strict=True
        ):
            members.bind(old, new)

        running = parameter(self._scope, BOOL, (members.count,)) if self._is_uneven and loop.stop else None
        taking = self._within(running, self._step.as_size())
        mask = place.mask
        body = self._vectoriser.run(
            loop, place, taking if running else mask if taking is None else both(mask, taking)
        )
        carries = [self._carry(*each, taking) for each in zip(loop.carries, currents, initials, strict=True)]
        terms = self._vectoriser.totals.in_loops.get(self._node, [])
        carries += [self._total(term, body, taking) for term in terms]
        stop = loop.stop and members.value(loop.stop)
        if running and taking:
            stop, *more = self._stopping(running, taking)
            carries += more
        stacks = tuple(Stack(self._entering(stack.value, stack.value, place)) for stack in loop.stacks)
        whole = replace(
            loop,
            step=self._step,
            length=length,
            carries=tuple(carries),
            sequences=tuple(sequences),
            stacks=stacks,
            stop=stop,
        )
        finals, stacked, steps = _writing_in_place(whole).run()

        self._vectoriser.sums.of_loops.update(zip(terms, finals[len(loop.carries) :], strict=False))
        old_finals, old_stacked, old_steps = loop.results(self._node)
        if running:
            block.bounds[old_steps.as_size()], steps = steps.as_size(), finals[-1]
        elif self._is_uneven:
            steps = spread(members.numbers(loop.length), members.count)
        histories = map(self._history, old_stacked, loop.stacks, stacked)
        return [*finals[: len(old_finals)], *histories, steps]

    def _entering(self, x: Value, like: Value, place: Place) -> Value:
        """`x`, to stand for `like`."""
        if like not in self._members.varying:
            return self._members.value(x)
        return _in_full(Ragged(place).rows(x, like.shape), like, place)

    def _feed(self, sequence: ScanSequence) -> ScanSequence:
        if sequence.row not in self._members.varying:
            return sequence_of(self._scope, self._members.value(sequence.source))
        shape = (self._loop.length, *sequence.row.shape)
        rows = assume(
            Ragged(self._place).rows(sequence.source, shape),
            (self._members.count, *self._place.padded(shape)),
        )
        return sequence_of(self._scope, move_axes(rows, [1], 0))

    def _within(self, mask: Value | None, step: Size) -> Value | None:
        """Those of `mask` whose loop has the step `step`."""
        if not self._members.differ_in([self._loop.length]):
            return mask
        return both(mask, elementwise("less", from_size(step), self._members.numbers(self._loop.length)))

    def _carry(self, old: Carry, current: Value, initial: Value, taking: Value | None) -> Carry:
        following = assume(self._entering(old.next, old.current, self._place), current.shape)
        if taking and old.current in self._members.varying:
            following = where(per_member(taking, current.ndim), following, current)
        return Carry(current, initial, following)

    def _total(self, term: Summand, body: Place, taking: Value | None) -> Carry:
        members = self._members
        path = tuple(branch for branch in term.path if not members.varying.isdisjoint(branch.operands))
        if members.differ_in(term.value.shape) or not all(
            members.has(x) for branch in path for x in branch.operands
        ):
            raise Unbatchable("which members add to a total is known only after the loop that adds")
        mask = self._place.along(path, body.mask)
        total = parameter(self._scope, term.value.dtype, members.sizes(term.value.shape))
        return Carry(total, zeros_like(total), self._vectoriser.sums.added(total, term.inner, body, mask))

    def _stopping(self, running: Value, taking: Value) -> tuple[Value, Carry, Carry]:
        """Whether all have stopped, and the carries for who has not and for the steps that each has taken."""
        assert self._loop.stop is not None
        goes_on = elementwise("and", taking, elementwise("invert", self._members.rows(self._loop.stop)))
        goes_on = self._within(goes_on, self._step.as_size() + 1) or goes_on
        steps = parameter(self._scope, INDEX, running.shape)
        return (
            elementwise("invert", any_of(goes_on)),
            Carry(running, self._place.mask or full(running.shape, True, BOOL), goes_on),
            Carry(steps, zeros_like(steps), add(steps, cast(taking, INDEX))),
        )

    def _history(self, old: Value, stack: Stack, rows: Value) -> Value:
        if stack.value in self._members.varying:
            return move_axes(rows, [1], 0)
        return broadcast(rows, (self._members.count, *rows.shape)) if old in self._members.varying else rows
