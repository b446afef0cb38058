"""The pickled form of graphs. What a release writes, every later release must read.

Each node, size and origin is one record: a call of `load` on a version, a kind and a dict of plain
data, which names no class of the engine. Records refer to one another, and pickle's own memo keeps
what they share. A graph lists its records oldest first, so nothing recurses however deep it is.

The format is the path of `load`, the tags in `schema` and in each op's `saved_as`, and the names of
scalar functions, reductions, formulas and error codes.

- To rename an attribute, change it in its `Field`, and keep the tags. No class's name is saved.
- To add a field, give it the default that older files should get.
- For any other change, raise `VERSION` and add a step to `migrations`.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from scanengine._locks import new_lock
from scanengine.graph.node import Value
from scanengine.graph.saving import too_new
from scanengine.graph.sizes import formulas_in
from scanengine.graph.walk import ancestors
from scanengine.runtime.pickling.migrations import migrate
from scanengine.runtime.pickling.schema import KINDS, RECORDS, DefaultUpdate, Number, SavedVariable
from scanengine.runtime.traced import TracedProgram
from scanengine.tensor._convert import number_in
from scanengine.tensor._shared import storage_of
from scanengine.tensor._variable import TensorVariable

VERSION = 3

Reduced = tuple[Any, ...]


def load(version: int, kind: str, *data: Any) -> Any:
    """Make what one record describes."""
    if version > VERSION:
        raise too_new(f"format {version}")
    kind, fields = migrate(version, kind, data)
    if kind not in RECORDS:
        raise too_new(f"a record of the kind {kind!r}")
    return RECORDS[kind].read(fields)


def reduce_traced(traced: TracedProgram) -> Reduced:
    return _reduce(traced, after=traced.inputs + traced.updated + traced.roots)


def reduce_variable(variable: TensorVariable) -> Reduced:
    if (number := number_in(variable)) is not None:
        return _reduce(Number(number, variable.name))
    attributes = {name: item for name, item in vars(variable).items() if not name.startswith("_")}
    return *_reduce(
        SavedVariable(variable._value, variable._weak), after=[variable._value]
    ), attributes or None


def _reduce(subject: Any, after: Sequence[Value] = ()) -> Reduced:
    """The record of `subject`, which unpickles only when all that is behind `after` has."""
    kind = KINDS[type(subject)]
    fields = RECORDS[kind].write(subject, _record)
    return load, (VERSION, kind, *([_in_order(after)] if after else []), fields)


def _in_order(roots: Sequence[Value]) -> list[_Record]:
    """The records behind `roots`, each after all that it refers to and that can nest without limit."""
    storages = ((x, storage_of(x)) for node in ancestors(roots) for x in node.outputs)
    defaults = [DefaultUpdate(x, s.default_update) for x, s in storages if s and s.default_update]
    order: dict[Any, None] = {}
    for node in ancestors([*roots, *(each.update for each in defaults)], bodies=True):
        order |= dict.fromkeys([*formulas_in(node.sizes, order.__contains__), node])
    return [_record(subject) for subject in (*order, *defaults)]


@dataclasses.dataclass(frozen=True, eq=False)
class _Record:
    """Stands for one object in a pickle. The pickler's memo keeps it alive, and so unique."""

    subject: Any

    def __reduce__(self) -> Reduced:
        return _reduce(self.subject)


_records: weakref.WeakValueDictionary[Any, _Record] = weakref.WeakValueDictionary()
_records_lock = new_lock()


def _record(subject: Any) -> _Record:
    with _records_lock:
        return _records.setdefault(subject, _Record(subject))
