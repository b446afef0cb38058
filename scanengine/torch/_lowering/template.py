"""A region without its numbers, so that recordings which differ only in those share their compiled code.

Note [Lengths]
    A recording has concrete sizes, and nothing says which of them follow from the length of its loop. So
    that is guessed from their values: those near the length, and their multiples. Code that was compiled
    for a guess serves another recording only if the guess gives every one of that recording's sizes. A bad
    guess thus costs a compilation, and never a wrong result.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from scanengine.torch._ir import AtenCall, AtenLoop, AtenValue, Statement, walk

_NEAR = 8
_WRITES = ("select_scatter", "slice_scatter")


class SizeRef(NamedTuple):
    """An integer of `Template.sizes`."""

    position: int


class RealRef(NamedTuple):
    """A float of `Template.reals`, which the compiled code reads at run time."""

    position: int


class Affine(NamedTuple):
    """An integer that moves by a stride at each step of each enclosing loop."""

    first: SizeRef
    strides: tuple[int, ...]


class StepTable(NamedTuple):
    """A number that is looked up by step, in one of `Template.tables`."""

    position: int
    depth: int
    """The nesting depth of the loop which walks along its first axis."""


class SizeFormula(NamedTuple):
    """A size in terms of the length."""

    factor: int
    constant: int

    def at(self, length: Any) -> Any:
        return self.factor * length + self.constant if self.factor else self.constant


class Template:
    """In its `statements`, each number has become one of the classes above, or is a literal."""

    def __init__(
        self, statements: Sequence[Statement], inputs: Sequence[AtenValue], outputs: Sequence[AtenValue]
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.sizes: list[int] = []
        self.reals: list[float] = []
        self.tables: list[Any] = []
        self._may_follow: list[int] = []
        """For each size, how far from the length it may be and still be taken to follow it."""
        self._names: dict[AtenValue, int] = {}
        self._key: list[Any] = []
        self._main = max(
            (each for each in walk(statements) if isinstance(each, AtenLoop)), key=lambda x: x.trips
        )
        self.length: int = self._main.trips
        self.draws = any(isinstance(each, AtenCall) and each.op.is_random for each in walk(statements))
        self.shapes = [tuple(self._size(n, _NEAR) for n in x.shape) for x in inputs]
        self._key += [(self._name(x), x.dtype, len(x.shape)) for x in inputs]
        self.statements = [self._statement(each, _NEAR, 0) for each in statements]
        self.table_shapes = [tuple(self._size(n, _NEAR) for n in table.shape) for table in self.tables]
        self.key: Hashable = (*self._key, *map(self._name, outputs), *(table.dtype for table in self.tables))

    def fits(self, guess: Sequence[SizeFormula]) -> bool:
        return all(each.at(self.length) == size for each, size in zip(guess, self.sizes, strict=True))

    def guess(self) -> list[SizeFormula]:
        """See Note [Lengths]. The sizes of a step and of the weights are never taken to follow the length."""
        length, fixed = self.length, {0, 1, *self._fixed_sizes()}
        pairs = list(zip(self.sizes, self._may_follow, strict=True))
        near = {n for n, reach in pairs if n not in fixed and abs(n - length) <= min(reach, length // 2)}
        axes = sorted(near, key=lambda n: abs(n - length))

        def linear(n: int, reach: int) -> SizeFormula:
            if n in near and abs(n - length) <= reach:
                return SizeFormula(1, n - length)
            axis = next((m for m in axes if n % m == 0), None) if reach == _NEAR and n not in fixed else None
            return (
                SizeFormula(n // axis, n // axis * (axis - length)) if axis and n > 0 else SizeFormula(0, n)
            )

        return [linear(n, reach) for n, reach in pairs]

    def _fixed_sizes(self) -> Iterator[int]:
        yield from (n for x in self.inputs if x.is_parameter for n in x.shape)
        varying = set(self._main.parameters)
        for call in walk(self._main.body):
            has_step = isinstance(call, AtenLoop) or any(isinstance(x, np.ndarray) for x in call.numbers)
            if has_step or not varying.isdisjoint(call.operands):
                varying.update(call.results)
                if isinstance(call, AtenLoop) or call.op.name not in _WRITES:
                    yield from (n for x in call.results for n in x.shape if n is not None)

    def _name(self, value: AtenValue) -> int:
        return self._names.setdefault(value, len(self._names))

    def _size(self, number: int, reach: int) -> SizeRef:
        self.sizes.append(number)
        self._may_follow.append(reach)
        return SizeRef(len(self.sizes) - 1)

    def _statement(self, statement: Statement, reach: int, depth: int) -> Statement:
        if isinstance(statement, AtenCall):
            numbers = tuple(
                self._varying(x, depth - x.ndim) if isinstance(x, np.ndarray) else self._number(x, reach)
                for x in statement.numbers
            )
            names = map(self._name, (*statement.operands, *statement.results))
            self._key.append((statement.token, repr(numbers), *names))
            kinds = tuple(type(np.asarray(x).flat[0].item())() for x in statement.numbers)
            return replace(statement, numbers=numbers, kinds=kinds)
        is_main = statement is self._main
        trips = self._size(statement.trips, 0 if is_main else -1)
        parts = statement.carries, statement.sequences, statement.outputs
        self._key.append(
            (statement.checkpoint, *(tuple(tuple(map(self._name, x)) for x in each) for each in parts))
        )
        body = [self._statement(each, 1 if is_main else reach, depth + 1) for each in statement.body]
        self._key.append(len(body))
        return replace(statement, trips=trips, body=body)

    def _number(self, number: Any, reach: int) -> Any:
        if type(number) is int:
            return self._size(number, reach)
        if isinstance(number, bool) or not math.isfinite(number) or (2 * number).is_integer():
            return number
        self.reals.append(number)
        return RealRef(len(self.reals) - 1)

    def _varying(self, table: Any, depth: int) -> Affine | StepTable:
        if table.dtype.kind == "i":
            first = int(table.flat[0])
            strides = tuple(int(table.take(1, axis).flat[0]) - first for axis in range(table.ndim))
            if np.array_equal(table, first + np.tensordot(strides, np.indices(table.shape), 1)):
                return Affine(self._size(first, _NEAR if min(strides) < 0 else -1), (0,) * depth + strides)
        self.tables.append(table)
        return StepTable(len(self.tables) - 1, depth)
