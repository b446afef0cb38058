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
    AtenBuilder,
    AtenCall,
    AtenCarry,
    AtenLoop,
    AtenValue,
    Rows,
    Statement,
    free_values,
    live_statements,
)
from scanengine.torch._lowering.support import first_refusal, hoist_unsupported
from scanengine.torch._rolling.bundles import bundle_carries, bundle_sequences, row_path
from scanengine.torch._rolling.decompose import decomposed
from scanengine.torch._rolling.growing import flatten_growing, preallocate_growing
from scanengine.torch._rolling.joins import merge_subarrays
from scanengine.torch._rolling.runs import Repeat, Run, RunFinder

_LEAST_INNER_CALLS = 64
"""A shorter loop inside another stays unrolled, where it fuses with the rest of the step."""
_LEAST_MAP_CALLS = 16
_MAX_UNROLLED_TRIPS = 16
"""An outer loop this short, such as one over layers, stays unrolled if it cannot be compiled."""
_MAX_CHAIN = 4
"""A value from further back is carried in a window, and not in a chain of carries."""


def roll(
    calls: Sequence[AtenCall], needed: Collection[AtenValue], *, is_step: bool = False
) -> list[Statement]:
    """Raises a `CompileError` if a recurrence holds what the engine cannot run."""
    calls = preallocate_growing(_without_dead_calls(flatten_growing(calls, needed), needed))
    return merge_subarrays(_Roller(calls, needed, (), is_step).statements())


def _without_dead_calls(calls: Sequence[AtenCall], needed: Collection[AtenValue]) -> list[AtenCall]:
    """Dead-code elimination that keeps a call with a live one's token, so the last iteration matches."""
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
        self, calls: Sequence[AtenCall], needed: Collection[AtenValue], outer: tuple[int, ...], is_step: bool
    ) -> None:
        self.calls, self.outer, self._is_step = calls, outer, is_step
        self.finder = RunFinder(calls)
        self.last_use = {x: at for at, call in enumerate(calls) for x in call.operands}
        self.last_use |= dict.fromkeys(needed, len(calls))

    def statements(self) -> list[Statement]:
        rolled: dict[int, list[Statement]] = {}
        is_free = np.ones(len(self.calls), bool)
        for start, end, period in self.finder.repeats():
            edges = start + np.flatnonzero(np.diff(is_free[start:end], prepend=False, append=False))
            for free in edges.reshape(-1, 2).tolist():
                for run in self.finder.runs_in(Repeat(free[0], free[1], period)):
                    if self._is_worth_rolling(run) and (statements := _Iterations(self, run).rolled()):
                        rolled[run.start], is_free[run.start : run.end] = statements, False
        result: list[Statement] = []
        for at, call in enumerate(self.calls):
            if at in rolled:
                result += rolled[at]
            elif is_free[at]:
                result.append(call)
        return result

    def _is_worth_rolling(self, run: Run) -> bool:
        if all(map(_is_split_result, self.calls[run.start : run.start + run.period])):
            return False
        return not self._is_step or run.period * run.trips > _LEAST_INNER_CALLS


class _Iterations:
    """One run, on its way to being a loop."""

    def __init__(self, roller: _Roller, run: Run) -> None:
        self._roller, self._run = roller, run
        self._columns = [roller.calls[run.start + at : run.end : run.period] for at in range(run.period)]
        """Each call of the step, at every iteration."""
        site = roller.calls[run.start].site
        self._before, self._step, self._tail, self._after = (AtenBuilder(site) for _ in range(4))
        self._results = [
            tuple(map(_generalised, zip(*(call.results for call in column), strict=True)))
            for column in self._columns
        ]
        self._loop = AtenLoop(run.trips, [], [], [], [], site)
        self._sequences: dict[tuple[AtenValue, ...], AtenValue] = {}
        self._carried: dict[tuple[AtenValue, ...], AtenValue] = {}

    def rolled(self) -> list[Statement] | None:
        """The loop with its prologue and epilogue, or None if the calls should stay unrolled."""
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
            has_loops = any(isinstance(each, AtenLoop) for each in loop.body)
            if is_recurrence and not (has_loops and run.trips <= _MAX_UNROLLED_TRIPS):
                raise reason
            return None
        self._stack(stacked)
        self._add_sequences()
        return [*self._before.statements, loop, *self._after.statements]

    def _call(self, column: Sequence[AtenCall], results: tuple[AtenValue, ...]) -> AtenCall:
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

    def _operand(self, column: tuple[AtenValue, ...]) -> AtenValue:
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

    def _lagging(self, value: AtenValue, initial: tuple[AtenValue, ...]) -> AtenValue:
        """`value` as it was ``len(initial)`` steps ago. The first steps read `initial`."""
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
            self._loop.carries.append(AtenCarry(current, start, shifted, start.like()))
            self._carried[key] = oldest = initial[0].like()
            self._step.statements.insert(0, AtenCall.of(SELECT, (current, 0, 0), [oldest], self._step.site))
        return self._carried[key]

    def _carry(self, initial: AtenValue, following: AtenValue, final: AtenValue | None = None) -> AtenCarry:
        current = AtenValue(initial.shape, initial.dtype, initial.device)
        self._loop.carries.append(carry := AtenCarry(current, initial, following, final or current.like()))
        return carry

    def _escaping(self) -> dict[AtenValue, dict[int, AtenValue]]:
        """For each value of the step, its instances that are read after the loop, by iteration."""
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

    def _ends_with(self, row: AtenValue, values: dict[int, AtenValue]) -> bool:
        """If only the last step's `row` escapes, let it be the final value of a carry."""
        if list(values) != [self._run.trips - 1]:
            return False
        [last], carries = values.values(), self._loop.carries
        if (at := next((at for at, carry in enumerate(carries) if carry.next is row), None)) is None:
            self._carry(self._before.full(row, 0), row, last)
        else:
            carries[at] = carries[at]._replace(final=last)
        return True

    def _stack(self, stacked: dict[AtenValue, dict[int, AtenValue]]) -> None:
        loop, after = self._loop, self._after
        makers = {x: statement for statement in loop.body for x in statement.results}
        wholes: dict[AtenValue, AtenValue] = {}
        rows: dict[tuple[AtenValue, int], AtenValue] = {}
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

    def _add_sequences(self) -> None:
        loop = self._loop
        columns = {row: column for column, row in self._sequences.items()}
        body = bundle_sequences(loop.body, columns, self._before)
        loop.body = live_statements(merge_subarrays(body), loop.step_results)
        read = free_values(loop.body, loop.step_results)
        loop.sequences = [Rows(row, self._before.stack(columns[row])) for row in read if row in columns]


def _is_split_result(call: AtenCall) -> bool:
    """Whether it may be a result of `unbind` or `split`, which `merge_subarrays` puts together again."""
    return call.op in (SELECT, NARROW) and len(call.operands) == 1


def _generalised(column: Sequence[AtenValue]) -> AtenValue:
    sizes = zip(*(x.shape for x in column), strict=True)
    shape = tuple(each[0] if len(set(each)) == 1 else None for each in sizes)
    return AtenValue(shape, column[0].dtype, column[0].device, is_sparse=column[0].is_sparse)


def _is_same_number(a: Any, b: Any) -> bool:
    if isinstance(b, np.ndarray):
        return False
    return a is b or (a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b)
