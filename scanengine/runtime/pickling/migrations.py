"""Bringing a record of an older format up to date, one version at a time.

A step sees saved data, in which the records that it refers to have been loaded already. It spells out
the tags of both versions, and takes none from `schema` or the ops, which move on.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from scanengine.graph.node import Value
from scanengine.graph.origin import inherit
from scanengine.graph.saving import VALUES, Fields
from scanengine.ops.custom import CustomDerivative, clip_gradient, refuse_gradient, with_gradients

Record = tuple[str, Fields]


def migrate(version: int, kind: str, data: tuple[Any, ...]) -> Record:
    """The kind and the fields of a record. What comes before the fields in `data` only had to load first."""
    kind, fields = _from_version_1(kind, data) if version == 1 else (kind, data[-1])
    return kind, _node_2(fields) if version <= 2 and kind == "node" else fields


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


# Version 2 had three ops for custom derivatives, and took from a node's origin what flags now say.


def _node_2(node: Fields) -> Fields:
    op, fields = node["op"]
    is_backward = node["origin"].backward
    match op:
        case "elementwise":
            fields = fields | {"relaxed": is_backward and fields["function"] in ("add", "cast")}
        case "scan":
            fields = fields | {"gradient": is_backward}
        case "scatter":
            fields = fields | {"gradient": is_backward and fields["adds"]}
        case "clip gradient" | "given gradient" | "refuse gradient":
            with inherit(node["origin"]):
                return node | _saved_custom(_custom_2(op, fields, VALUES.read(node["inputs"])))
    return node | {"op": (op, fields)}


def _custom_2(op: str, fields: Fields, inputs: tuple[Value, ...]) -> Value:
    x, *others = inputs
    if op == "clip gradient":
        return clip_gradient(x, fields["low"], fields["high"])
    if op == "refuse gradient":
        return refuse_gradient(x, [x], fields["reason"])
    return with_gradients(x, others[: len(others) // 2], others[len(others) // 2 :])


def _saved_custom(x: Value) -> Fields:
    """The op and the inputs of `x` as a file would have them, once the records behind them have loaded."""

    def saved(values: Iterable[Value | None]) -> list[Any]:
        return [each and (each.node, each.index) for each in values]

    op = x.op
    assert isinstance(op, CustomDerivative)
    fields: Fields = {
        "results": saved(op.results),
        "cotangents": saved(op.cotangents),
        "rule": saved(op.rule),
    }
    fields |= {"has tangent": True, "refusal": op.refusal}
    return {"op": ("custom derivative", fields), "inputs": saved(x.inputs)}
