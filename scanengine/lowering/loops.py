"""Lowering a loop: where its carries and stacked results live, and the statements around its body."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import (
    Atom,
    Size,
    as_atom,
    at_most,
    floor_divide,
    leaves,
    less,
    maximum,
    minimum,
    product,
    select,
)
from scanengine.lowering.block import SMALL_STATE, BlockLowering
from scanengine.lowering.independence import batch_axes
from scanengine.lowering.program import Assign, Carried, If, Loop, Reserve, Statement, assigned_in, flattened
from scanengine.lowering.views import Buffer, Source, Variable, View, of_size
from scanengine.ops.leaves import Undefined
from scanengine.ops.scan import Carry, Scan
from scanengine.ops.slices import Slice, whole, window_of
from scanengine.ops.updates import updated_in_place

RunBlock = Callable[[BlockLowering, Mapping[Value, View]], None]

_FIRST_CAPACITY = 16
_FEW_STEPS = 64
_MAX_DOUBLINGS = 64


@dataclass(frozen=True)
class _Home:
    """Where a carry lives.

    A small carry, or one that is updated in place, has a single row. Any other alternates
    between two, or if its history is wanted has a row for every step, so it is never copied.
    """

    rows: View
    period: int | None
    every: int | None = None
    """If only every so many states are wanted: they have rows of their own, after the two that alternate."""

    def at(self, boundary: Size) -> View:
        """The state between the positions ``boundary - 1`` and `boundary`."""
        wraps = 0 if self.period is None else self.period * floor_divide(boundary, self.period)
        if self.every is None:
            return self.rows.row(boundary - wraps)
        kept = floor_divide(boundary, self.every)
        return self.rows.row(select(boundary - kept * self.every, boundary - wraps, 2 + kept))

    def carried(self, before: Size, after: Size) -> Carried:
        is_sample = less(after - floor_divide(after, self.every) * self.every, 1) if self.every else 0
        return Carried(self.at(before), self.at(after), self.period, is_sample if self.period else 1)


def lower_loop(outside: BlockLowering, node: Node, run_block: RunBlock) -> dict[Value, View]:
    return _LoopLowering(outside, node).run(run_block)


class _LoopLowering:
    def __init__(self, outside: BlockLowering, node: Node) -> None:
        assert isinstance(node.op, Scan)
        self.outside = outside
        self.node = node
        self.loop = loop = node.op
        self.step = loop.step.as_size()
        self.steps = loop.steps_run(node)
        # A long loop that may stop early starts with little room for its stacks, and doubles it.
        self.may_grow = loop.stop is not None and not at_most(loop.length, _FEW_STEPS)
        self.capacity = Variable().size if self.may_grow else loop.length
        self.start = loop.length if loop.reverse else 0
        self.in_place = updated_in_place(loop)
        self.growing: list[Buffer] = []
        self.own: set[Source] = set()
        self.before, self.after = (self.step + 1, self.step) if loop.reverse else (self.step, self.step + 1)

    def run(self, run_block: RunBlock) -> dict[Value, View]:
        loop, outside = self.loop, self.outside
        if self.may_grow:
            outside.emit(Assign(_atom(self.capacity), 0))
        homes = {carry: self._home(carry) for carry in loop.carries}
        stacks, filled = self._stacks(homes)
        moving = [(carry.next, home.at(self.after)) for carry, home in homes.items() if home.period != 1]
        deliveries = [*moving, *((value, rows.row(self.step)) for value, rows in filled.items())]

        body = BlockLowering(outside.context, loop.step_results(), dict(deliveries[::-1]), outside, loop)
        given = {loop.step: of_size(self.step)}
        given |= {sequence.row: outside.view(sequence.source).row(self.step) for sequence in loop.sequences}
        given |= {carry.current: home.at(self.before) for carry, home in homes.items()}
        for home in homes.values():
            if home.period == 1:
                body.allow_updates(home.rows.buffer)
        run_block(body, given)
        for value, target in deliveries:
            body.copy(body.view(value), target, value.node.origin)
        stopped = 0 if loop.stop is None else body.read(loop.stop)
        body.overwrite([(carry.next, home.at(0)) for carry, home in homes.items() if home.period == 1])
        carried = [home.carried(self.before, self.after) for home in homes.values()]
        stacked_rows = [rows.row(self.step) for rows in filled.values() if rows.source in self.own]
        self._emit(replace(self._steps(body.statements), stop=stopped, carried=carried, stacked=stacked_rows))

        results = loop.results(self.node)
        finals = [home.at(0 if loop.reverse else self.steps) for home in homes.values()]
        stacked = [stacks[stack.value].rows(0, self.steps) for stack in loop.stacks]
        return dict(zip(results.flat(), (*finals, *stacked, of_size(self.steps)), strict=True))

    def _rows(self, like: Value, count: Size) -> View:
        view = self.outside.allocate(like, shape=(count, *like.shape))
        self.own.add(view.source)
        if self.may_grow and not isinstance(count, int):
            self.growing.append(view.buffer)
        return view

    def _home(self, carry: Carry) -> _Home:
        stacked = {stack.value for stack in self.loop.stacks}
        count = product(carry.current.shape)
        is_small = isinstance(count, int) and count <= SMALL_STATE
        if is_small or carry in self.in_place:
            taken = self.outside.reuse_in_place(carry.initial, self.node)
            if taken is not None:
                return _Home(replace(taken, shape=(1, *taken.shape), strides=(0, *taken.strides)), 1)
            home = _Home(self._rows(carry.current, 1), 1)
        elif every := self._sampling(carry):
            home = _Home(self._rows(carry.current, floor_divide(self.loop.length, every) + 3), 2, every)
        elif carry.current in stacked or carry.next in stacked:
            home = _Home(self._rows(carry.current, self.capacity + 1), None)
        else:
            home = _Home(self._rows(carry.current, 2), 2)
        if not isinstance(carry.initial.op, Undefined):
            self.outside.copy(self.outside.view(carry.initial), home.at(self.start), self.node.origin)
        return home

    def _sampling(self, carry: Carry) -> int | None:
        """The stride of a slice from the first row on, if nothing else reads the history of `carry`."""
        loop = self.loop
        results = zip(loop.stacks, loop.results(self.node).stacked, strict=True)
        match [(stack.value, rows) for stack, rows in results if stack.value in (carry.current, carry.next)]:
            case [(carry.current, rows)] if rows not in self.outside.roots and not (
                loop.reverse or loop.stop
            ):
                match self.outside.users[rows]:
                    case [user] if isinstance(user.op, Slice) and window_of(user)[1:] == whole(
                        rows.shape[1:]
                    ):
                        start, _, every = window_of(user)[0]
                        return every if start == 0 and isinstance(every, int) and every > 1 else None
        return None

    def _stacks(self, homes: Mapping[Carry, _Home]) -> tuple[dict[Value, View], dict[Value, View]]:
        """The rows of every stacked value, and those of them that the steps must copy their value to."""
        stacked = dict.fromkeys(stack.value for stack in self.loop.stacks)
        histories: dict[Value, View] = {}
        filled: dict[Value, View] = {}
        for carry, home in homes.items():
            if home.every:
                histories[carry.current] = replace(home.rows.rows(2, self.capacity), sampled=home.every)
                continue
            is_copied = home.period is not None
            if is_copied and not (carry.current in stacked and carry.next in stacked.keys() - filled):
                continue
            # The states before the steps and those after them are one array, shifted by a row.
            rows = self._rows(carry.current, self.capacity + 1) if is_copied else home.rows
            histories[carry.current] = rows.rows(self.before - self.step, self.capacity)
            histories[carry.next] = rows.rows(self.after - self.step, self.capacity)
            if is_copied:
                self.outside.copy(home.at(0), rows.row(self.start), self.node.origin)
                filled[carry.next] = histories[carry.next]
        for stack, result in zip(self.loop.stacks, self.loop.results(self.node).stacked, strict=True):
            if stack.value not in histories and stack.value not in filled:
                filled[stack.value] = self._destination(result) or self._rows(stack.value, self.capacity)
        return histories | filled, filled

    def _destination(self, stacked: Value) -> View | None:
        """Where the rows of `stacked` would be copied to, after the loop."""
        if self.loop.stop:
            return None
        if part := self.outside.part_of_update(stacked):
            self.own.add(part.source)
        return part or self.outside.part_of_concatenation(stacked)

    def _steps(self, statements: Sequence[Statement]) -> Loop:
        """A loop around `statements`, whose scratch is reserved once, before it."""
        loop, origin, step = self.loop, self.node.origin, _atom(self.step)
        counters = (each.counter for each in flattened(statements) if isinstance(each, Loop))
        scratch: list[Buffer] = []
        body = _without_fixed_reserves(statements, {step, *counters, *assigned_in(statements)}, scratch)
        for buffer in scratch:
            self.outside.emit(Reserve(buffer))
        title = ("backward " if origin.backward else "") + loop.label
        batch = batch_axes(loop, body) if loop.stop is None else ()
        return Loop(step, loop.length, body, origin, title, loop.reverse, 0, scratch, batch, loop.is_gradient)

    def _emit(self, steps: Loop) -> None:
        if self.loop.stop is not None:
            done = _atom(self.steps)
            self.outside.emit(Assign(done, 0))
            self.outside.emit(Assign(_atom(steps.stop), 0))
            steps = replace(steps, body=[*steps.body, Assign(done, self.step + 1)])
        self.outside.emit(self._in_doubling_room(steps) if self.growing else steps)

    def _in_doubling_room(self, steps: Loop) -> Loop:
        first, length = Variable(), self.loop.length
        stretch: list[Statement] = [
            Assign(first, self.steps),
            Assign(_atom(self.capacity), minimum(length, maximum(2 * self.steps, _FIRST_CAPACITY))),
            *(Reserve(buffer, keeps=True) for buffer in self.growing),
            replace(steps, first=first.size, count=self.capacity - first.size),
        ]
        title, is_over = "doubling the room for " + steps.title, steps.stop + 1 - less(self.steps, length)
        return Loop(Variable(), _MAX_DOUBLINGS, stretch, steps.origin, title, stop=is_over)


def _atom(size: Size) -> Atom:
    atom = as_atom(size)
    assert atom is not None
    return atom


def _without_fixed_reserves(
    statements: Sequence[Statement], assigned: set[Atom], moved: list[Buffer]
) -> list[Statement]:
    """Take out each `Reserve` whose size is the same at every step, and add its buffer to `moved`."""
    kept: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Reserve) and assigned.isdisjoint(leaves(statement.buffer.shape)):
            moved.append(statement.buffer)
        elif isinstance(statement, If):
            kept.append(If(statement.condition, _without_fixed_reserves(statement.body, assigned, moved)))
        else:
            kept.append(statement)
    return kept
