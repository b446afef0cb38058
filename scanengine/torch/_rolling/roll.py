"""Rolling a recording: each run of equal iterations becomes a loop, which computes exactly what they did."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scanengine.torch._ir import (
    NARROW,
    SELECT,
    Builder,
    Call,
    Carry,
    Loop,
    Rows,
    Statement,
    Value,
    free_values,
    live_statements,
)
from scanengine.torch._lowering.support import first_refusal, hoist_unsupported
from scanengine.torch._rolling.bundles import bundle_carries, bundle_sequences, row_path
from scanengine.torch._rolling.decompose import decomposed
from scanengine.torch._rolling.growing import flatten_growing, preallocate_growing
from scanengine.torch._rolling.joins import join_bands
from scanengine.torch._rolling.runs import Run, RunFinder, Stretch

_LEAST_INNER_CALLS = 64
"""A shorter loop inside another stays unrolled, where it fuses with the rest of the step."""
_LEAST_MAP_CALLS = 16
_MAX_UNROLLED_TRIPS = 16
"""So short a loop round others, as over layers, is left to PyTorch if it cannot be compiled."""
_MAX_CHAIN = 4
"""A value from further back is carried in a window, and not in a chain of carries."""


def roll(calls: Sequence[Call], needed: Collection[Value], *, is_step: bool = False) -> list[Statement]:
    """Raises a `CompileError` if a recurrence holds what the engine cannot run."""
    calls = preallocate_growing(_without_dead_lines(flatten_growing(calls, needed), needed))
    return join_bands(_Roller(calls, needed, (), is_step).statements())


def _without_dead_lines(calls: Sequence[Call], needed: Collection[Value]) -> list[Call]:
    """A dead call stays if a live one is like it, or the last iteration would seldom be like the others."""
    tokens = {call.token for call in live_statements(calls, needed)}
    live, kept = set(needed), []
    for call in reversed(calls):
        if not live.isdisjoint(call.results) or call.token in tokens:
            live.update(call.operands)
            kept.append(call)
    return kept[::-1]


class _Roller:
    """For the calls of the whole recording, or of one step of the loops with the lengths `outer`."""

    def __init__(
        self, calls: Sequence[Call], needed: Collection[Value], outer: tuple[int, ...], is_step: bool
    ) -> None:
        self.calls, self.outer, self._is_step = calls, outer, is_step
        self.finder = RunFinder(calls)
        self.last_use = {x: at for at, call in enumerate(calls) for x in call.operands}
        self.last_use |= dict.fromkeys(needed, len(calls))

    def statements(self) -> list[Statement]:
        rolled: dict[int, tuple[Run, list[Statement]]] = {}
        is_free = np.ones(len(self.calls), bool)
        for start, end, period in self.finder.stretches():
            edges = start + np.flatnonzero(np.diff(is_free[start:end], prepend=False, append=False))
            for free in edges.reshape(-1, 2).tolist():
                for run in self.finder.runs_in(Stretch(free[0], free[1], period)):
                    if self._is_worth_rolling(run) and (statements := _Iterations(self, run).rolled()):
                        rolled[run.start], is_free[run.start : run.end] = (run, statements), False
        result: list[Statement] = []
        for at, call in enumerate(self.calls):
            result += rolled[at][1] if at in rolled else [call] * bool(is_free[at])
        return result

    def _is_worth_rolling(self, run: Run) -> bool:
        if all(map(_is_cut, self.calls[run.start : run.start + run.period])):
            return False
        return not self._is_step or run.period * run.trips > _LEAST_INNER_CALLS


class _Iterations:
    """One run, on its way to being a loop."""

    def __init__(self, roller: _Roller, run: Run) -> None:
        self._roller, self._run = roller, run
        self._columns = [roller.calls[run.start + at : run.end : run.period] for at in range(run.period)]
        """Each call of the step, at every iteration."""
        site = roller.calls[run.start].site
        self._before, self._step, self._tail, self._after = (Builder(site) for _ in range(4))
        self._results = [
            tuple(map(_generalised, zip(*(call.results for call in column), strict=True)))
            for column in self._columns
        ]
        self._loop = Loop(run.trips, [], [], [], [], site)
        self._sequences: dict[tuple[Value, ...], Value] = {}
        self._carried: dict[tuple[Value, ...], Value] = {}

    def rolled(self) -> list[Statement] | None:
        """The loop and what joins it to the calls round it, or None if those had better stay as they are."""
        loop, run = self._loop, self._run
        for column, results in zip(self._columns, self._results, strict=True):
            self._step.statements.append(self._call(column, results))
        is_recurrence, escaping = bool(loop.carries), self._escaping()
        if any(None in row.shape for row in escaping):
            return None
        if not is_recurrence and run.period * run.trips < _LEAST_MAP_CALLS:
            return None
        stacked = {row: values for row, values in escaping.items() if not self._ends_with(row, values)}
        needed = [*loop.step_results, *stacked]
        calls = decomposed(live_statements([*self._step.statements, *self._tail.statements], needed))
        hoisted, calls = hoist_unsupported(calls, [*loop.parameters, *self._sequences.values()])
        self._before.statements += hoisted
        loop.body = _Roller(calls, needed, (*self._roller.outer, run.trips), is_step=True).statements()
        if reason := first_refusal(loop.body):
            has_loops = any(isinstance(each, Loop) for each in loop.body)
            if is_recurrence and not (has_loops and run.trips <= _MAX_UNROLLED_TRIPS):
                raise reason
            return None
        self._stack(stacked)
        self._feed()
        return [*self._before.statements, loop, *self._after.statements]

    def _call(self, column: Sequence[Call], results: tuple[Value, ...]) -> Call:
        operands = zip(*(call.operands for call in column), strict=True)
        numbers = zip(*(call.numbers for call in column), strict=True)
        return replace(
            column[0],
            operands=tuple(map(self._operand, operands)),
            numbers=tuple(map(self._number, numbers)),
            results=results,
        )

    def _number(self, column: Sequence[Any]) -> Any:
        first = column[0]
        if not isinstance(first, np.ndarray) and all(_is_same_number(first, x) for x in column):
            return first
        return np.stack([np.broadcast_to(x, self._roller.outer) for x in column], axis=-1)

    def _operand(self, column: tuple[Value, ...]) -> Value:
        start, period, _ = self._run
        places = self._roller.finder.places
        lag = next((trip for trip, x in enumerate(column) if places.get(x, (-1,))[0] >= start), None)
        if lag is not None:
            made, out = places[column[lag]]
            value = self._results[(made - start) % period][out]
            return self._lagging(value, column[:lag]) if lag else value
        if all(x is column[0] for x in column):
            return column[0]
        return self._sequences.setdefault(column, replace(column[0], is_known=False))

    def _lagging(self, value: Value, initial: tuple[Value, ...]) -> Value:
        """`value` as it was so many steps ago as there are `initial` values."""
        key, lag = (value, *initial), len(initial)
        if key in self._carried:
            return self._carried[key]
        if lag <= _MAX_CHAIN:
            newer = self._lagging(value, initial[1:]) if lag > 1 else value
            self._carried[key] = self._carry(initial[0], newer).current
        else:
            start = self._before.stack(initial)
            current, tail = start.like(), self._tail
            shifted = tail.cat([tail.narrow(current, 0, 1, lag - 1), tail.stack([value])], 0)
            self._loop.carries.append(Carry(current, start, shifted, start.like()))
            self._carried[key] = oldest = initial[0].like()
            self._step.statements.insert(0, Call.of(SELECT, (current, 0, 0), [oldest], self._step.site))
        return self._carried[key]

    def _carry(self, initial: Value, following: Value, final: Value | None = None) -> Carry:
        current = Value(initial.shape, initial.dtype, initial.device)
        self._loop.carries.append(carry := Carry(current, initial, following, final or current.like()))
        return carry

    def _escaping(self) -> dict[Value, dict[int, Value]]:
        """For each value of the step, the iterations whose own is read after the loop."""
        last_use, end = self._roller.last_use, self._run.end
        found = {
            row: {
                trip: call.results[out]
                for trip, call in enumerate(column)
                if last_use.get(call.results[out], -1) >= end
            }
            for column, results in zip(self._columns, self._results, strict=True)
            for out, row in enumerate(results)
        }
        return {row: values for row, values in found.items() if values}

    def _ends_with(self, row: Value, values: dict[int, Value]) -> bool:
        """If only the last step's `row` escapes, let it be the final value of a carry."""
        if list(values) != [self._run.trips - 1]:
            return False
        [last], carries = values.values(), self._loop.carries
        if (at := next((at for at, carry in enumerate(carries) if carry.next is row), None)) is None:
            self._carry(self._before.full(row, 0), row, last)
        else:
            carries[at] = carries[at]._replace(final=last)
        return True

    def _stack(self, stacked: dict[Value, dict[int, Value]]) -> None:
        loop, after = self._loop, self._after
        makers = {x: statement for statement in loop.body for x in statement.results}
        wholes: dict[Value, Value] = {}
        rows: dict[tuple[Value, int], Value] = {}
        for row, values in stacked.items():
            source, path = row_path(row, makers)
            if source not in wholes:
                wholes[source] = source.like((loop.trips, *source.shape))
                loop.outputs.append(Rows(source, wholes[source]))
            for trip, value in values.items():
                *above, last = trip, *path
                whole = wholes[source]
                for index in above:
                    whole = rows.get((whole, index)) or rows.setdefault(
                        (whole, index), after.select(whole, 0, index)
                    )
                after.emit(SELECT, (whole, 0, last), value)
        bundle_carries(loop, makers, self._before, after)

    def _feed(self) -> None:
        loop = self._loop
        columns = {row: column for column, row in self._sequences.items()}
        body = bundle_sequences(loop.body, columns, self._before)
        loop.body = live_statements(join_bands(body), loop.step_results)
        read = free_values(loop.body, loop.step_results)
        loop.sequences = [Rows(row, self._before.stack(columns[row])) for row in read if row in columns]


def _is_cut(call: Call) -> bool:
    """Whether it may be one of the results of `unbind` or `split`, which `join_bands` puts together again."""
    return call.op in (SELECT, NARROW) and len(call.operands) == 1


def _generalised(column: Sequence[Value]) -> Value:
    sizes = zip(*(x.shape for x in column), strict=True)
    shape = tuple(each[0] if len(set(each)) == 1 else None for each in sizes)
    return Value(shape, column[0].dtype, column[0].device)


def _is_same_number(a: Any, b: Any) -> bool:
    if isinstance(b, np.ndarray):
        return False
    return a is b or (a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b)
