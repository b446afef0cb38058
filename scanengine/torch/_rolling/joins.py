"""Stacks and concatenations of many values, as a few slices of the arrays that those values came from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scanengine.torch._ir import (
    CAT,
    FLIP,
    NARROW,
    SELECT,
    SLICE,
    STACK,
    AtenBuilder,
    AtenCall,
    AtenValue,
    Statement,
    resized,
)

_LEAST_RUN = 3


class Subarray(NamedTuple):
    """A value as a part of `source`: a row if it has no `width`."""

    source: AtenValue
    dim: int
    width: int | None
    start: int


def subarray_of(call: AtenCall) -> Subarray | None:
    if call.op not in (SELECT, NARROW) or call.is_detached:
        return None
    source, dim, start, *width = call.arguments()
    is_fixed = all(type(number) is int for number in (start, *width)) and None not in source.shape
    return Subarray(source, dim, width[0] if width else None, start) if is_fixed else None


def pieces_of(call: AtenCall) -> tuple[list[AtenValue], int]:
    """PyTorch lets an empty vector into any concatenation."""
    values, dim = call.arguments()[:2]
    rank = len(call.results[0].shape)
    return [x for x in values if x.shape != (0,) or rank == 1] or values, dim % rank


def merge_subarrays(statements: Sequence[Statement]) -> list[Statement]:
    """Rewrite each stack or concatenation of evenly spaced parts of one array."""
    joiner = _Joiner()
    for statement in statements:
        joiner.add(statement)
    return joiner.statements


class _Joiner(AtenBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._subarrays: dict[AtenValue, Subarray] = {}

    def add(self, statement: Statement) -> None:
        if isinstance(statement, AtenCall) and (subarray := subarray_of(statement)):
            self._subarrays[statement.results[0]] = subarray
        if not (isinstance(statement, AtenCall) and statement.op in (STACK, CAT) and self._gains(statement)):
            self.statements.append(statement)
            return
        self.site, self.is_nested = statement.site, statement.is_nested
        (values, dim), [result] = pieces_of(statement), statement.results
        joined = self.move(self._stacked(values), 0, dim) if statement.op is STACK else self._cat(values, dim)
        self.define(result, self.detach(joined) if statement.is_detached else joined)

    def _gains(self, call: AtenCall) -> bool:
        is_uniform = all(x.dtype == call.results[0].dtype and None not in x.shape for x in call.operands)
        return is_uniform and self._has_run(call.operands)

    def _has_run(self, values: Sequence[AtenValue]) -> bool:
        return any(stride for _, stride in self._runs(values))

    def _runs(self, values: Sequence[AtenValue]) -> Iterator[tuple[Sequence[AtenValue], int]]:
        """Groups of evenly spaced subarrays, each with its stride. That of a lone value is 0."""
        at = 0
        while at < len(values):
            stride, end = self._distance(values[at : at + 2]), at + 1
            while stride and self._distance(values[end - 1 : end + 1]) == stride:
                end += 1
            if end - at < _LEAST_RUN:
                stride, end = 0, at + 1
            yield values[at:end], stride
            at = end

    def _distance(self, pair: Sequence[AtenValue]) -> int:
        a, b = [*map(self._subarrays.get, pair), None][:2]
        if a is None or b is None or a[:3] != b[:3] or a.width not in (None, abs(b.start - a.start)):
            return 0
        return b.start - a.start

    def _stacked(self, values: Sequence[AtenValue]) -> AtenValue:
        blocks = []
        for is_run, group in itertools.groupby(self._runs(values), lambda run: bool(run[1])):
            runs = list(group)
            blocks += [self._block(*run) for run in runs] if is_run else [self.stack([x for [x], _ in runs])]
        return self._cat(blocks, 0)

    def _block(self, values: Sequence[AtenValue], stride: int) -> AtenValue:
        source, dim, width, start = self._subarrays[values[0 if stride > 0 else -1]]
        count, step = len(values), abs(stride)
        if width is not None:
            block = self.narrow(source, dim, start, count * width)
            block = self.reshape(block, (*source.shape[:dim], count, width, *source.shape[dim + 1 :]))
        elif step == 1:
            block = self.narrow(source, dim, start, count)
        else:
            bounds = start, start + (count - 1) * step + 1, step
            block = self.value(SLICE, (source, dim, *bounds), source.like(resized(source.shape, dim, count)))
        block = self.move(block, dim, 0)
        return block if stride > 0 else self.value(FLIP, (block, [0]), block.like())

    def _cat(self, values: Sequence[AtenValue], dim: int) -> AtenValue:
        pieces: list[AtenValue] = []
        for shape, group in itertools.groupby(values, lambda x: x.shape):
            if self._has_run(alike := list(group)):
                stacked = self.move(self._stacked(alike), 0, dim)
                alike = [self.reshape(stacked, resized(shape, dim, len(alike) * shape[dim]))]
            pieces += alike
        return self.cat(pieces, dim)
