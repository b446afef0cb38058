"""Merging many carries or sequences of an outer loop into one array.

Outer loops are rolled first, so they get one for each step of an inner loop that is still unrolled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from scanengine.torch._ir import (
    SELECT,
    STACK,
    AtenBuilder,
    AtenCall,
    AtenCarry,
    AtenLoop,
    AtenValue,
    Statement,
)

_LEAST_BUNDLE = 4


def row_path(value: AtenValue, makers: Mapping[AtenValue, Statement]) -> tuple[AtenValue, tuple[int, ...]]:
    """The inner loop's output of which `value` is a row, with its indices there; or else `value` itself."""
    source, path = value, tuple[int, ...]()
    while isinstance(maker := makers.get(source), AtenCall) and maker.op is SELECT:
        source, dim, index = maker.arguments()
        if dim or type(index) is not int:
            return value, ()
        path = (index, *path)
    return (source, path) if isinstance(maker, AtenLoop) else (value, ())


def bundle_carries(
    loop: AtenLoop, makers: Mapping[AtenValue, Statement], before: AtenBuilder, after: AtenBuilder
) -> None:
    """Merge the carries whose next values are rows of one output, as in a dynamic program's table."""
    groups: defaultdict[AtenValue, list[tuple[tuple[int, ...], AtenCarry]]] = defaultdict(list)
    for carry in loop.carries:
        source, path = row_path(carry.next, makers)
        groups[source].append((path, carry))
    head, tail = AtenBuilder(loop.site), AtenBuilder(loop.site)
    loop.carries = []
    for group in groups.values():
        carries = [carry for _, carry in sorted(group, key=lambda pair: pair[0])]
        if len(carries) < _LEAST_BUNDLE:
            loop.carries += carries
            continue
        initial = before.stack([carry.initial for carry in carries])
        bundle = AtenCarry(
            initial.like(), initial, tail.stack([carry.next for carry in carries]), initial.like()
        )
        loop.carries.append(bundle)
        for at, carry in enumerate(carries):
            head.emit(SELECT, (bundle.current, 0, at), carry.current)
            after.emit(SELECT, (bundle.final, 0, at), carry.final)
    loop.body = [*head.statements, *loop.body, *tail.statements]


def bundle_sequences(
    body: Sequence[Statement], columns: dict[AtenValue, tuple[AtenValue, ...]], before: AtenBuilder
) -> list[Statement]:
    """A stack of the step's rows becomes a row itself. `columns` has each row's value at every step."""
    kept = []
    for statement in body:
        rows = statement.operands
        is_stack = isinstance(statement, AtenCall) and statement.op is STACK and not statement.is_detached
        if is_stack and len(rows) >= _LEAST_BUNDLE and all(x in columns for x in rows):
            assert isinstance(statement, AtenCall)
            steps, dim = zip(*(columns[x] for x in rows), strict=True), statement.arguments()[1]
            dim %= len(statement.results[0].shape)
            columns[statement.results[0]] = tuple(before.stack(values, dim) for values in steps)
        else:
            kept.append(statement)
    return kept
