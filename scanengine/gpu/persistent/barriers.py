"""Where the threads of a step must wait for each other.

Two uses of a buffer, one of them a write, need nothing between them if they cannot reach the same
address, or reach each only from the same thread. From the same block they need a block's barrier, and
otherwise one across the grid. Each barrier goes as late as it can, to serve the most.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from scanengine.gpu.persistent.ownership import Sharded
from scanengine.graph.sizes import Atom
from scanengine.lowering.program import If, Loop, Statement, flattened
from scanengine.lowering.views import Source

FIRST = Sharded(0, 1)
"""Every element belongs to the first position."""


class Barrier(IntEnum):
    NONE = 0
    BLOCK = 1
    GRID = 2


class Row(NamedTuple):
    """The one that the loop of `counter` wrote `lag` steps ago."""

    counter: Atom
    lag: int
    period: int | None


class Use(NamedTuple):
    buffer: Source
    writes: bool
    row: Row | None
    span: range | None
    """The addresses that it stays within, counted from the start of `row`."""
    blocks: tuple[tuple[int, Sharded | None], ...]
    """For each dimension along which blocks share the memory: which has which elements, if that is known."""
    threads: tuple[Sharded | None, ...]


_Pending: TypeAlias = dict[Source, dict[Use, Barrier]]
"""Earlier uses, each with the strongest barrier since."""


def _between(a: Use, b: Use) -> Barrier:
    if not (a.writes or b.writes) or _are_apart(a, b):
        return Barrier.NONE
    if a.blocks != b.blocks or any(owner is None for _, owner in a.blocks):
        return Barrier.GRID
    return Barrier.BLOCK if a.threads != b.threads or None in a.threads else Barrier.NONE


def _are_apart(a: Use, b: Use) -> bool:
    if a.row and b.row and a.row.counter is b.row.counter:
        distance = a.row.lag - b.row.lag
        if distance % a.row.period if a.row.period else distance:
            return True
    elif a.row or b.row:
        return False
    return (
        a.span is not None
        and b.span is not None
        and (a.span.stop <= b.span.start or b.span.stop <= a.span.start)
    )


def group_dimensions(uses: Iterable[Use]) -> list[int]:
    """Those along which one block may use what another writes. A barrier need not span any other."""
    uses, owners = list(uses), defaultdict(set)
    written = {use.buffer for use in uses if use.writes}
    for use in uses:
        for dimension, owner in use.blocks if use.buffer in written else ():
            owners[use.buffer, dimension].add(owner)
    return sorted({dimension for (_, dimension), found in owners.items() if len(found) > 1 or None in found})


def place_barriers(
    statements: Sequence[Statement], uses: Mapping[Statement, Sequence[Use]]
) -> dict[Statement, Barrier]:
    """The barrier that must come before each statement that needs one."""
    placer = _Placer(uses)
    placer.walk(statements, {})
    return placer.barriers


class _Placer:
    def __init__(self, uses: Mapping[Statement, Sequence[Use]]) -> None:
        written = {use.buffer for each in uses.values() for use in each if use.writes}
        self._uses = {statement: [x for x in each if x.buffer in written] for statement, each in uses.items()}
        self.barriers: dict[Statement, Barrier] = {}

    def walk(self, statements: Sequence[Statement], pending: _Pending) -> _Pending:
        """Add the barriers that `statements` need after `pending`. Returns what is pending after them."""
        pending = _merged(pending)
        for statement in statements:
            own = self._uses.get(statement, [])
            # What a loop needs of earlier statements is waited for once, and not at every step.
            inside = flattened(statement.body) if isinstance(statement, Loop) else ()
            pending = self._wait(
                statement, [*own, *(x for each in inside for x in self._uses.get(each, ()))], pending
            )
            for use in own:
                pending.setdefault(use.buffer, {})[use] = Barrier.NONE
            if isinstance(statement, If):  # its barriers cannot be counted on
                pending = _merged(pending, self.walk(statement.body, pending))
            elif isinstance(statement, Loop):
                pending = _merged(pending, self._steps(statement))
        return pending

    def _wait(self, statement: Statement, uses: Sequence[Use], pending: _Pending) -> _Pending:
        needs = (
            need
            for use in uses
            for earlier, passed in pending.get(use.buffer, {}).items()
            if (need := _between(earlier, use)) > passed
        )
        barrier = max([self.barriers.get(statement, Barrier.NONE), *needs])
        if barrier is Barrier.NONE:
            return pending
        self.barriers[statement] = barrier
        if barrier is Barrier.GRID:
            return {}
        return {
            buffer: dict.fromkeys((x for x in each if x.blocks), barrier) for buffer, each in pending.items()
        }

    def _steps(self, loop: Loop) -> _Pending:
        """Three steps show all: no row comes around later than after two."""
        left: _Pending = {}
        for _ in range(3):
            left = self.walk(loop.body, _changed(left, loop, lambda row: row._replace(lag=row.lag + 1)))
        return _changed(left, loop, lambda row: None)


def _changed(pending: _Pending, loop: Loop, change: Callable[[Row], Row | None]) -> _Pending:
    found: _Pending = {}
    for buffer, uses in pending.items():
        for use, passed in uses.items():
            if use.row and use.row.counter is loop.counter:
                use = use._replace(row=(row := change(use.row)), span=use.span if row else None)
            found.setdefault(buffer, {})[use] = min(passed, found.get(buffer, {}).get(use, passed))
    return found


def _merged(*alternatives: _Pending) -> _Pending:
    found: _Pending = {}
    for pending in alternatives:
        for buffer, uses in pending.items():
            own = found.setdefault(buffer, {})
            own |= {use: min(passed, own.get(use, passed)) for use, passed in uses.items()}
    return found
