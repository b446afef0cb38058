"""Array contraction: each row that a loop moves through gets a buffer, with the same addresses at every step.

A state becomes two, the one that a step finds and the one that it leaves, with copies between them and at
the ends of the loop. Whatever is then not put on chip goes back to its row, its *home*, and those copies go.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel, kernels_in, rebuilt, with_kernels
from scanengine.gpu.tasks import with_atomic_adds
from scanengine.graph.sizes import Atom, Size, Substitution, at_most, leaves, product
from scanengine.lowering import make_kernel
from scanengine.lowering.kernel import Access, AxisKind, Kernel, Load, adds_to_memory
from scanengine.lowering.program import Carried, If, Loop, MatmulCall, Read, Reserve, Statement, flattened
from scanengine.lowering.views import Buffer, Source, Variable, View

_FEW_INDICES = 8
"""One thread adds at so many in turn. More are shared among threads, which add atomically."""


class Home(NamedTuple):
    row: View
    counter: Atom
    lag: int
    """How many steps earlier the row was written."""
    period: int | None
    is_kept: bool
    """Whether every step must write it."""


@dataclass
class Contracted:
    """Some steps of a loop, with the copies before and after them."""

    statements: Sequence[Statement] = ()
    homes: dict[Buffer, Home] = field(default_factory=dict)
    successors: dict[Buffer, Buffer] = field(default_factory=dict)
    """For each state that a step finds, the one that it leaves."""
    scratch: dict[Buffer, Atom] = field(default_factory=dict)
    """With the counter of the innermost loop whose steps each start afresh with it."""
    reserved: list[Buffer] = field(default_factory=list)
    """Memory that the kernel needs beside the program's."""

    @property
    def loop(self) -> Loop:
        [loop] = [each for each in self.statements if isinstance(each, Loop)]
        return loop

    def root(self, source: Source) -> Source:
        return (
            self.homes[source].row.source if isinstance(source, Buffer) and source in self.homes else source
        )


def contract_rows(loop: Loop, extents: Extents) -> Contracted:
    """The size of each buffer that a step reserves must have a fixed bound."""
    steps = Contracted()
    rooms: dict[Source, Buffer] = {}
    for each in flattened(loop.body):
        if isinstance(each, Reserve):
            shape = tuple(extents.fixed_bound(size) or 0 for size in each.buffer.shape)
            rooms[each.buffer] = replace(each.buffer, shape=shape, address=Variable())
    [loop] = [
        x for x in rebuilt([loop], lambda each: _as_kernels(each, rooms, extents)) if isinstance(x, Loop)
    ]
    steps.reserved = list(rooms.values())
    steps.scratch = dict.fromkeys(steps.reserved, loop.counter)
    steps.statements = _Splitter(steps, extents, kernels_in(loop.body)).around(loop, is_outermost=True)
    for home in steps.homes.values():
        steps.scratch.pop(home.row.buffer, None)
    return steps


def _as_kernels(statement: Statement, rooms: Mapping[Source, Buffer], extents: Extents) -> list[Statement]:
    def moved(view: View) -> View:
        return replace(view, source=rooms.get(view.source, view.source))

    match statement:
        case Reserve():
            return []
        case Loop():
            carried = [x._replace(before=moved(x.before), after=moved(x.after)) for x in statement.carried]
            return [replace(statement, carried=carried, stacked=[*map(moved, statement.stacked)])]
        case Read(variable, view):
            kernel = StepKernel(
                (), (), (Load(Access(view.source, view.offset, ())),), (), (), variable=variable
            )
        case MatmulCall():
            kernel = StepKernel.of(make_kernel.of_product(statement), Purpose.PRODUCT)
        case Kernel():
            atomic = with_atomic_adds(statement)
            is_many = extents.expected(statement.extent(AxisKind.SERIAL)) > _FEW_INDICES
            kernel = (
                StepKernel.of(atomic, Purpose.ATOMIC_ADD) if atomic and is_many else StepKernel.of(statement)
            )
        case _:
            return [statement]
    return [kernel.with_accesses(lambda x: replace(x, source=rooms[x.source]) if x.source in rooms else x)]


class _Splitter:
    def __init__(self, steps: Contracted, extents: Extents, kernels: Sequence[StepKernel]) -> None:
        self._steps, self._extents = steps, extents
        self._largest = max((extents.expected(product(each.shape)) for each in kernels), default=1)

    def around(self, loop: Loop, *, is_outermost: bool) -> list[Statement]:
        """`loop` on buffers for its rows, between the copies that it then needs."""
        self._steps.scratch |= dict.fromkeys(loop.scratch, loop.counter)
        accesses: dict[Source, set[Access]] = {}
        read: set[Access] = set()
        for kernel in kernels_in(loop.body):
            read.update(kernel.loads(), (store.access for store in kernel.stores if adds_to_memory(store)))
            for access in kernel.accesses():
                accesses.setdefault(access.source, set()).add(access)
        moves: dict[Access, Access] = {}
        for row in loop.stacked:
            if row.source in accesses and self._extents.is_fixed(*row.shape):
                own = self._buffer_for(Home(row, loop.counter, 0, None, is_kept=True))
                moves |= {
                    x: replace(x, source=own, offset=x.offset - row.offset) for x in accesses[row.source]
                }
        entry, ending, leaving = list[Statement](), list[Statement](), list[Statement]()
        for state in loop.carried:
            uses = accesses.get(state.before.source, set())
            # In an inner loop, a state that stays in one place is just scratch of the outer one.
            if state.period == 1 and not (is_outermost and self._is_worth_holding(state, uses & read)):
                continue
            if sides := self._sides(state, uses, loop):
                moves |= self._split(state, sides, loop, entry, ending, leaving)
        body = with_kernels(loop.body, lambda kernel: kernel.with_accesses(lambda x: moves.get(x, x)))
        return [*entry, replace(loop, body=[*self._inside(body), *ending]), *leaving]

    def _inside(self, statements: Sequence[Statement]) -> list[Statement]:
        found: list[Statement] = []
        for each in statements:
            if isinstance(each, Loop):
                found += self.around(each, is_outermost=False)
            else:
                found.append(If(each.condition, self._inside(each.body)) if isinstance(each, If) else each)
        return found

    def _is_worth_holding(self, state: Carried, reads: set[Access]) -> bool:
        count = product(state.before.shape)
        return (
            bool(reads)
            and count == state.before.buffer.count
            and self._extents.expected(count) <= self._largest
        )

    def _sides(self, state: Carried, uses: set[Access], loop: Loop) -> dict[Access, View] | None:
        """The row that each access is to. None unless the offsets show it."""
        count, sides = product(state.before.shape), {}
        for access in uses:
            rows = [
                row
                for row in dict.fromkeys([state.before, state.after])
                if state.period == 1 or loop.counter not in leaves([access.offset - row.offset])
            ]
            if len(rows) > 1:
                distances = {row: access.offset - row.offset for row in rows}
                rows = [
                    x for x, n in distances.items() if n == 0 or (at_most(0, n) and at_most(n + 1, count))
                ]
            if len(rows) != 1:
                return None
            sides[access] = rows[0]
        return sides if self._extents.is_fixed(*state.before.shape) else None

    def _buffer_for(self, home: Home) -> Buffer:
        like = home.row.buffer
        self._steps.homes[buffer := Buffer(like.dtype, home.row.shape, like.name, like.origin)] = home
        return buffer

    def _split(
        self,
        state: Carried,
        sides: Mapping[Access, View],
        loop: Loop,
        entry: list[Statement],
        ending: list[Statement],
        leaving: list[Statement],
    ) -> dict[Access, Access]:
        def copy(source: View, target: View, purpose: Purpose) -> StepKernel:
            return StepKernel.of(make_kernel.copy(source, target, loop.origin), purpose)

        def at(done: Size) -> View:
            return replace(
                state.before, offset=Substitution({loop.counter: loop.position(done)})(state.before.offset)
            )

        is_kept = state.is_kept == 1 or loop.stop != 0  # where a loop stops is not known in advance
        now = following = self._buffer_for(Home(state.before, loop.counter, 1, state.period, is_kept))
        if state.period != 1:
            following = self._buffer_for(Home(state.after, loop.counter, 0, state.period, is_kept))
            self._steps.successors[now] = following
            if not is_kept and state.is_kept != 0:
                ending.append(If(state.is_kept, [copy(following.whole(), state.after, Purpose.WRITE_BACK)]))
            ending.append(copy(following.whole(), now.whole(), Purpose.FILL))
        entry.append(copy(at(0), now.whole(), Purpose.FILL))
        leaving.append(copy(now.whole(), at(loop.count), Purpose.WRITE_BACK))
        return {
            x: replace(x, source=now if row == state.before else following, offset=x.offset - row.offset)
            for x, row in sides.items()
        }
