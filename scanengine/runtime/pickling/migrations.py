"""Bringing a record of an older format up to date, one version at a time.

A step sees saved data, in which the records that it refers to have been loaded already. It spells out
the tags of both versions, and takes none from `schema`, which moves on.
"""

from __future__ import annotations

from typing import Any

from scanengine.runtime.pickling.structs import Fields

Record = tuple[str, Fields]


def migrate(version: int, kind: str, data: tuple[Any, ...]) -> Record:
    """The kind and the fields of a record. What comes before the fields in `data` only had to load first."""
    return _from_version_1(kind, data) if version == 1 else (kind, data[-1])


# Version 1 gave a record's contents by position, and an object's by the names of its attributes.

_POSITIONS_1 = {
    "default update": ("shared", "update"),
    "dim": ("name",),
    "formula": ("kind", "arguments"),
    "number": ("number", "name"),
    "scalar": ("value",),
    "scope": (),
}
_RENAMED_1 = {
    "by_method": "by method",
    "end_column": "end column",
    "end_line": "end line",
    "feeds": "sequences",
    "may_stack": "may stack",
    "only_if_strict": "only if strict",
}


def _from_version_1(kind: str, data: tuple[Any, ...]) -> Record:
    if kind == "node":
        return kind, _node_1(*data)
    if kind == "variable":
        return kind, {"value": data[1], "weak": data[2]}
    if kind in _POSITIONS_1:
        return kind, dict(zip(_POSITIONS_1[kind], data, strict=True))
    return kind, _renamed_1(data[-1])


def _renamed_1(attributes: Fields) -> Fields:
    return {_RENAMED_1.get(name, name): saved for name, saved in attributes.items()}


def _node_1(op: str, attributes: Fields, inputs: Any, sizes: Any, names: Any, origin: Any) -> Fields:
    fields = _renamed_1(attributes)
    bounds = fields.pop("bounds", None)
    fields.pop("is_hoisted", None)  # only a pass sets it
    if op == "scan":
        for part, tags in (
            ("carries", ("current", "initial", "next")),
            ("sequences", ("row", "source")),
            ("stacks", ("value", "residual")),
        ):
            fields[part] = [dict(zip(tags, each, strict=True)) for each in fields[part]]
    return {
        "op": (op, fields),
        "inputs": inputs,
        "sizes": sizes,
        "names": names,
        "bounds": bounds,
        "origin": origin,
    }
