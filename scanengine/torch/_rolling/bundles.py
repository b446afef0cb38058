"""Outer loops are rolled first, when each step of an inner loop still has values of its own.

Once the inner loop is rolled too, these put one array in place of all those values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from scanengine.torch._ir import SELECT, STACK, Builder, Call, Carry, Loop, Statement, Value

_LEAST_BUNDLE = 4


def row_path(value: Value, makers: Mapping[Value, Statement]) -> tuple[Value, tuple[int, ...]]:
    """The inner loop's output of which `value` is a row, with its indices there; or else `value` itself."""
    source, path = value, tuple[int, ...]()
    while isinstance(maker := makers.get(source), Call) and maker.op is SELECT:
        source, dim, index = maker.arguments()
        if dim or type(index) is not int:
            return value, ()
        path = (index, *path)
    return (source, path) if isinstance(maker, Loop) else (value, ())


def bundle_carries(loop: Loop, makers: Mapping[Value, Statement], before: Builder, after: Builder) -> None:
    """Those whose next values are rows of one output, as a row of a dynamic program's table is."""
    groups: defaultdict[Value, list[tuple[tuple[int, ...], Carry]]] = defaultdict(list)
    for carry in loop.carries:
        source, path = row_path(carry.next, makers)
        groups[source].append((path, carry))
    head, tail = Builder(loop.site), Builder(loop.site)
    loop.carries = []
    for group in groups.values():
        carries = [carry for _, carry in sorted(group, key=lambda pair: pair[0])]
        if len(carries) < _LEAST_BUNDLE:
            loop.carries += carries
            continue
        initial = before.stack([carry.initial for carry in carries])
        bundle = Carry(initial.like(), initial, tail.stack([carry.next for carry in carries]), initial.like())
        loop.carries.append(bundle)
        for at, carry in enumerate(carries):
            head.emit(SELECT, (bundle.current, 0, at), carry.current)
            after.emit(SELECT, (bundle.final, 0, at), carry.final)
    loop.body = [*head.statements, *loop.body, *tail.statements]


def bundle_sequences(
    body: Sequence[Statement], columns: dict[Value, tuple[Value, ...]], before: Builder
) -> list[Statement]:
    """A stack of the step's rows becomes a row itself. `columns` has each row's value at every step."""
    kept = []
    for statement in body:
        rows = statement.operands
        is_stack = isinstance(statement, Call) and statement.op is STACK and not statement.is_detached
        if is_stack and len(rows) >= _LEAST_BUNDLE and all(x in columns for x in rows):
            assert isinstance(statement, Call)
            steps, dim = zip(*(columns[x] for x in rows), strict=True), statement.arguments()[1]
            dim %= len(statement.results[0].shape)
            columns[statement.results[0]] = tuple(before.stack(values, dim) for values in steps)
        else:
            kept.append(statement)
    return kept
