"""Moving into a loop the work that expands its inputs, or shrinks its outputs, for all steps at once.

Eager code does that work outside the loop because there it takes few calls. Inside, the large arrays between
the two never exist: Mamba's ``exp(delta * A)`` and ``hs @ C`` become parts of the step.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from scanengine.torch._ir import (
    EXPAND,
    PERMUTE,
    RESHAPE,
    SELECT,
    AtenBuilder,
    AtenCall,
    AtenLoop,
    AtenValue,
    Rows,
    Shape,
    Statement,
    live_statements,
    resized,
)
from scanengine.torch._lowering.support import why_unsupported

_LEAST_GAIN = 4
"""The ratio of sizes from which a move pays."""
_MAX_DEPTH = 12


class _Time(NamedTuple):
    """Where the steps lie in an array. A reshape may have merged them with the axes before and after."""

    axis: int
    before: int
    steps: int

    def factors(self, shape: Shape) -> tuple[int, int, int]:
        return self.before, self.steps, shape[self.axis] // (self.before * self.steps)

    def row_shape(self, shape: Shape) -> Shape:
        return resized(shape, self.axis, shape[self.axis] // self.steps)


class _Link(NamedTuple):
    call: AtenCall
    operand: AtenValue
    in_operand: _Time
    in_result: _Time


def sink_into_loops(statements: Sequence[Statement], needed: Collection[AtenValue]) -> list[Statement]:
    result = live_statements(list(_last_rows_as_finals(statements)), needed)
    for loop in [each for each in result if isinstance(each, AtenLoop)]:
        result = live_statements(_Sinking(result, needed, loop).statements(), needed)
    return result


def _last_rows_as_finals(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Read the last row of a stacked state from the carry, so that this read does not keep the stack live."""
    finals: dict[tuple[AtenValue, int, int], AtenValue] = {}
    for each in statements:
        if isinstance(each, AtenLoop):
            pairs = itertools.product(each.outputs, each.carries)
            finals |= {(y.whole, 0, each.trips - 1): carry.final for y, carry in pairs if carry.next is y.row}
        elif each.op is SELECT and (final := finals.get(tuple(each.arguments()))):
            each = AtenCall.of(RESHAPE, (final, final.shape), each.results, each.site)
        yield each


def _size(x: AtenValue) -> int:
    return int(math.prod(x.shape))


def _is_pointwise(call: Statement | None) -> bool:
    if not isinstance(call, AtenCall) or len(call.results) != 1 or call.is_nested or why_unsupported(call):
        return False
    is_tagged = torch.Tag.pointwise in getattr(call.op.run, "tags", ())
    return call.op is EXPAND or (is_tagged and not call.op.is_random)


class _Sinking:
    def __init__(
        self, statements: Sequence[Statement], needed: Collection[AtenValue], loop: AtenLoop
    ) -> None:
        self._statements, self._loop = statements, loop
        self._makers = {x: each for each in statements for x in each.results}
        self._readers: defaultdict[AtenValue, list[Statement | None]] = defaultdict(list)
        for x in needed:
            self._readers[x].append(None)
        for each in statements:
            for x in dict.fromkeys(each.operands):
                self._readers[x].append(each)
        self._step, self._after = AtenBuilder(loop.site), AtenBuilder(loop.site)

    def statements(self) -> list[Statement]:
        loop = self._loop
        for call in loop.body:
            if not (isinstance(call, AtenCall) and self._sink_producers(call)):
                self._step.statements.append(call)
        later = self._dependents(loop.results)
        moved = {maker for rows in list(loop.outputs) if (maker := self._sink_consumers(rows, later))}
        loop.body = self._step.statements
        at = self._statements.index(loop)
        following = [each for each in self._statements[at + 1 :] if each not in moved]
        early = live_statements(following, loop.operands)
        late = [each for each in following if each not in early]
        result = [*self._statements[:at], *early, loop, *self._after.statements, *late]
        read = {
            x
            for each in (*self._after.statements, *live_statements(late, self._needed()))
            for x in each.operands
        }
        loop.outputs = [
            each for each in loop.outputs if each.whole in read or None in self._readers[each.whole]
        ]
        return result

    def _needed(self) -> list[AtenValue]:
        return [x for x, readers in self._readers.items() if None in readers]

    def _dependents(self, values: Sequence[AtenValue]) -> set[AtenValue]:
        """`values`, and all else that cannot be computed before the loop."""
        found, at = set(values), self._statements.index(self._loop)
        for each in self._statements[at + 1 :]:
            if isinstance(each, AtenLoop) or each.op.is_random or not found.isdisjoint(each.operands):
                found.update(each.results)
        return found

    def _copy(self, call: AtenCall, operands: Sequence[AtenValue], shape: Shape) -> AtenValue:
        """Emit `call` in the step, on one row of each operand."""
        self._step.site = call.site
        if call.op in (EXPAND, RESHAPE):
            return (self._step.expand if call.op is EXPAND else self._step.reshape)(operands[0], shape)
        self._step.statements.append(
            replace(call, operands=tuple(operands), results=(call.results[0].like(shape),))
        )
        return self._step.statements[-1].results[0]  # type: ignore[no-any-return]

    def _row(self, x: AtenValue, rank: int, time: _Time, index: Any) -> AtenValue:
        """The step's part of an operand that broadcasts to `rank` axes, with a 1 in place of the steps."""
        axis, step = time.axis - rank + len(x.shape), self._step
        if axis < 0 or x.shape[axis] == 1:
            return x
        time = time._replace(axis=axis)
        split = step.reshape(x, (*x.shape[:axis], *time.factors(x.shape), *x.shape[axis + 1 :]))
        return step.reshape(step.select(split, axis + 1, index), time.row_shape(x.shape))

    # Producers.

    def _sink_producers(self, call: AtenCall) -> bool:
        if call.op is not SELECT or len(call.operands) > 1:
            return False
        source, axis, index = call.arguments()
        is_sole = sum(source in each.operands for each in self._loop.body) == 1
        if not (is_sole and self._readers[source] == [self._loop] and isinstance(index, np.ndarray)):
            return False
        starts = (
            *(carry.initial for carry in self._loop.carries),
            *(each.whole for each in self._loop.sequences),
        )
        if source in starts or _LEAST_GAIN * self._largest_leaf(source, _MAX_DEPTH) > _size(source):
            return False
        row = self._produced(source, _Time(axis, 1, source.shape[axis]), index, _MAX_DEPTH)
        self._step.emit(RESHAPE, (row, call.results[0].shape), *call.results)
        return True

    def _is_made_for_one(self, x: AtenValue, depth: int) -> bool:
        return depth > 0 and len(self._readers[x]) == 1 and _is_pointwise(self._makers.get(x))

    def _largest_leaf(self, x: AtenValue, depth: int) -> int:
        if not self._is_made_for_one(x, depth):
            return _size(x)
        sizes = [
            self._largest_leaf(y, depth - 1) if y.shape == x.shape else _size(y)
            for y in self._makers[x].operands
        ]
        return max(sizes, default=0)

    def _produced(self, x: AtenValue, time: _Time, index: Any, depth: int) -> AtenValue:
        call = self._makers.get(x)
        if not (isinstance(call, AtenCall) and self._is_made_for_one(x, depth)):
            return self._row(x, len(x.shape), time, index)
        rows = [
            self._produced(y, time, index, depth - 1)
            if y.shape == x.shape
            else self._row(y, len(x.shape), time, index)
            for y in call.operands
        ]
        return self._copy(call, rows, time.row_shape(x.shape))

    # Consumers.

    def _shrinking_chain(self, whole: AtenValue, later: set[AtenValue]) -> list[_Link]:
        """The chain of sole readers from `whole` to a much smaller array, or an empty list."""
        chain: list[_Link] = []
        x, time = whole, _Time(0, 1, self._loop.trips)
        while _LEAST_GAIN * _size(x) > _size(whole):
            call = self._readers[x][0] if len(self._readers[x]) == 1 and len(chain) < _MAX_DEPTH else None
            if not isinstance(call, AtenCall) or not later.isdisjoint(set(call.operands) - {x}):
                return []
            if (following := _time_after(call, x, time)) is None:
                return []
            chain.append(_Link(call, x, time, following))
            x, time = call.results[0], following
        return chain

    def _sink_consumers(self, rows: Rows, later: set[AtenValue]) -> AtenCall | None:
        """Gives the last call that moved, whose result the loop now defines."""
        if not (chain := self._shrinking_chain(rows.whole, later)):
            return None
        row, index = self._step.reshape(rows.row, (1, *rows.row.shape)), np.arange(self._loop.trips)
        for call, own, before, time in chain:
            operands = [
                row if y is own else self._row(y, len(own.shape), before, index) for y in call.operands
            ]
            row = self._copy(call, operands, time.row_shape(call.results[0].shape))
        [result], after = call.results, self._after
        outer, steps, inner = time.factors(result.shape)
        row = self._step.reshape(
            row, (*result.shape[: time.axis], outer, inner, *result.shape[time.axis + 1 :])
        )
        self._loop.outputs.append(Rows(row, whole := row.like((steps, *row.shape))))
        after.emit(RESHAPE, (after.move(whole, 0, time.axis + 1), result.shape), result)
        return call


def _time_after(call: AtenCall, x: AtenValue, time: _Time) -> _Time | None:
    """Where the steps lie in the result, if `call` treats each apart from the others."""
    if len(call.results) != 1 or call.is_nested or why_unsupported(call) or not _size(x):
        return None
    [result], arguments = call.results, call.arguments()
    if call.op is PERMUTE:
        return time._replace(axis=arguments[1].index(time.axis))
    if call.op is RESHAPE:
        outside = math.prod(x.shape[: time.axis]) * time.before
        for axis, size in enumerate(result.shape):
            before, rest = divmod(outside, math.prod(result.shape[:axis]))
            if before and not rest and size % (before * time.steps) == 0:
                return _Time(axis, before, time.steps)
        return None
    if call.op.name == "bmm":
        return time if time.axis == 0 else None
    if call.op.name in ("sum", "mean") and call.op.overload != "default" and arguments[1]:
        dims = [dim % len(x.shape) for dim in arguments[1]]
        dropped = 0 if arguments[2] else sum(dim < time.axis for dim in dims)
        return None if time.axis in dims else time._replace(axis=time.axis - dropped)
    return time if _is_pointwise(call) and result.shape == x.shape else None
