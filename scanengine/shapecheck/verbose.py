"""The sections that ``exception_verbosity=high`` adds to a report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scanengine._graph_printer import Line, Listing, with_origins
from scanengine.graph.dtypes import DType
from scanengine.graph.node import Array, Node, Value
from scanengine.graph.origin import Origin
from scanengine.graph.printing import counted, spell_bytes, spell_tuple, table
from scanengine.graph.sizes import Substitution
from scanengine.graph.walk import users_in
from scanengine.ops.leaves import Input
from scanengine.ops.scan import Scan
from scanengine.shapecheck.case import Case
from scanengine.shapecheck.render import Section
from scanengine.shapecheck.sites import returned_by
from scanengine.shapecheck.source import Expression

Stored = tuple[str, DType, tuple[int | None, ...], int | None, Origin]
"""An array's name, dtype, shape, bytes and origin. What depends on computed values is None."""

_MAX_VALUES = 6
_MAX_ROWS = 40
_LINES_AROUND = 30


@dataclass(frozen=True)
class Evidence:
    """What a call can add to a report. While a graph is being built there is none."""

    operands: Sequence[Array] = ()
    """The operands at the step that failed, if they could be computed again."""
    storage: Mapping[str, Sequence[Stored]] = field(default_factory=dict)
    """Arrays by kind: arguments, shared variables, buffers."""


def sections(case: Case, roots: Sequence[Value], evidence: Evidence) -> list[Section]:
    origin, nodes = case.failure.origin, case.provenance.nodes
    made = [node for node in nodes if node.origin == origin]
    storage = evidence.storage or {
        "shared variables": [stored(x, x.op.storage.array) for x in _shared(nodes)]
    }
    return [
        creation(case.origin),
        Section("operands", list(_operands(case, evidence.operands))),
        Section("the result is used by", _users(made, nodes, roots)),
        graph_around(origin, roots, case.known) if roots else _graph_so_far(case),
        storage_map(storage),
    ]


def _shared(nodes: Iterable[Node]) -> Iterator[Any]:
    return (node.outputs[0] for node in nodes if isinstance(node.op, Input) and node.op.storage)


def stored(value: Value, array: Any) -> Stored:
    """The record of an input, whose `array` may be on any device."""
    shape = tuple(array.shape)
    return (
        value.name or "unnamed",
        value.dtype,
        shape,
        math.prod(shape) * value.dtype.itemsize,
        value.node.origin,
    )


def creation(origin: Origin) -> Section:
    lines = []
    for frame in origin.all_frames():
        lines.append(f'File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines += [f"  {frame.line}"] * bool(frame.line)
    return Section("created at (most recent call last)", lines)


def _operands(case: Case, arrays: Sequence[Array]) -> Iterator[str]:
    for at, operand in enumerate(case.operands[:_MAX_ROWS]):
        op = operand.value.op
        held = op.storage.on_host() if isinstance(op, Input) and op.storage else None
        array = arrays[at] if arrays else held
        if array is None:
            yield f"{operand.title}: {operand.value.dtype}, shape {case.shape(operand.shape)}, not computed"
        else:
            values = [str(x) for x in array.flat[:_MAX_VALUES]] + ["..."] * (array.size > _MAX_VALUES)
            yield (
                f"{operand.title}: {array.dtype}, shape {array.shape}, strides {array.strides}, "
                f"values [{', '.join(values)}]"
            )


def _users(made: Sequence[Node], nodes: Sequence[Node], roots: Sequence[Value]) -> list[str]:
    """The lines that read what `made` gives, and the loops and the function that return it."""
    results = {x for node in made for x in node.outputs}
    users = users_in(nodes)
    found = []
    for value in sorted(results, key=lambda x: x.node.serial):
        found += [_quoted(node.origin) for node in users[value] if node.outputs[0] not in results]
    for node in nodes:
        if isinstance(node.op, Scan) and not results.isdisjoint(returned_by(node.op)):
            found.append(f"{_quoted(node.origin)}, as a result of its step")
    found += ["the function, as a result or an update"] * (not results.isdisjoint(roots))
    return list(dict.fromkeys(found))[:_MAX_ROWS] or ["nothing yet"]


def _quoted(origin: Origin) -> str:
    expression = Expression(origin)
    what = (
        expression.quote(expression.whole)
        or origin.layer
        or f"`{origin.frame.text.strip()}`".replace("``", "")
    )
    return f"{'the gradient of ' * origin.backward}{what or 'the line'} at {origin.where()}"


def graph_around(origin: Origin, roots: Sequence[Value], known: Substitution) -> Section:
    """The innermost step that holds the work of `origin`, or else the whole program."""
    listing = Listing(roots, known)
    lines, title = list(listing.block(roots)), "the graph"
    marked = {node for _, node in lines if node and node.origin == origin}
    loops = [node.op for _, node in lines if node and isinstance(node.op, Scan)]
    if holders := [loop for loop in loops if not marked.isdisjoint(loop.nodes)]:
        lines, title = list(listing.step(holders[-1])), f"the step of {holders[-1].label}"
    return Section(title, _near_marks(lines, marked))


def _graph_so_far(case: Case) -> Section:
    """For a fault that raised before its node was made."""
    operands = case.failure.operands
    listing = Listing(operands)
    lines = list(listing.block(operands))
    failing = f"--> {case.operation}({', '.join(map(listing.name, operands))})"
    return Section("the graph so far", [*with_origins(lines[-_LINES_AROUND:], ()), failing])


def _near_marks(lines: Sequence[Line], marked: set[Node]) -> list[str]:
    at = next((at for at, line in enumerate(lines) if line.node in marked), 0)
    first, last = max(at - _LINES_AROUND, 0), at + _LINES_AROUND
    return ["..."] * (first > 0) + with_origins(lines[first:last], marked) + ["..."] * (last < len(lines))


def storage_map(storage: Mapping[str, Sequence[Stored]]) -> Section:
    """Each kind of array, the largest first, with totals."""
    lines = []
    for kind, records in storage.items():
        ordered = sorted(records, key=lambda record: -(record[3] or 0))
        rows = [
            (
                name,
                str(dtype),
                spell_tuple(shape),
                "? bytes" if size is None else f"{size:,} bytes",
                origin.where(),
            )
            for name, dtype, shape, size, origin in ordered[:_MAX_ROWS]
        ]
        lines += [f"{kind}: {_total(records)}", *(f"  {row}" for row in table(rows, "<<<><"))] if rows else []
        lines += [f"  and {len(records) - _MAX_ROWS} smaller"] * (len(records) > _MAX_ROWS)
    everything = [record for records in storage.values() for record in records]
    return Section("storage map", [*lines, f"total: {_total(everything)}"])


def _total(records: Sequence[Stored]) -> str:
    sizes = [record[3] for record in records]
    at_least = "at least " * (None in sizes)
    return f"{at_least}{spell_bytes(sum(filter(None, sizes)))} in {counted(len(records), 'array')}"
