"""The tables of the pickle format. The keys are tags, which never change; the rest names today's code.

Each op gives its own row, as `saved_as`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import SIGNED, DType
from scanengine.graph.node import Array, Node, Op, Scalar, Scope, TensorType, Value
from scanengine.graph.origin import Frame, Origin, inherit
from scanengine.graph.saving import (
    DTYPE,
    RECORD,
    SIZES,
    VALUE,
    VALUES,
    Converted,
    Field,
    Fields,
    Refer,
    SavedAs,
    Struct,
    too_new,
    tuple_of,
)
from scanengine.graph.sizes import Bounds, Dim, Formula, Shape
from scanengine.ops import leaves
from scanengine.ops.catalogue import all_ops
from scanengine.ops.scan import Scan
from scanengine.runtime.traced import TracedProgram
from scanengine.shapecheck.faults import Code, Obligation
from scanengine.tensor._convert import constant
from scanengine.tensor._shared import SharedVariable, Storage, storage_of
from scanengine.tensor._variable import TensorVariable

# Ops.


def _input(dtype: DType, shape: Shape, array: Array | None) -> Op:
    storage = None if array is None else Storage(np.array(array, order="C"))
    return leaves.Input(TensorType(dtype, shape), storage)


_INPUT = SavedAs(
    "input",
    {
        "dtype": Field("dtype", DTYPE, get=lambda op: op.type.dtype),
        "shape": Field("shape", SIZES, get=lambda op: op.type.shape),
        "array": Field("array", get=lambda op: op.storage and op.storage.on_host()),
    },
    _input,
    unsaved=("type", "storage"),
)
_SAVED_AS = {kind: vars(kind)["saved_as"] for kind in all_ops() if "saved_as" in vars(kind)}
"""An op that only inherits a tag would come back as its base, so it has none."""
_SAVED_AS[leaves.Input] = _INPUT
OPS: dict[str, Struct] = {saved.tag: saved.struct(kind) for kind, saved in _SAVED_AS.items()}
"""Every op that a program as written can hold."""


def _write_op(op: Op, refer: Refer) -> tuple[str, Fields]:
    tag = _SAVED_AS[type(op)].tag
    return tag, OPS[tag].write(op, refer)


def _read_op(saved: tuple[str, Fields]) -> Any:
    tag, fields = saved
    if tag not in OPS:
        raise too_new(f"the op {tag!r}")
    return OPS[tag].read(fields)


# Records.


@dataclass(frozen=True)
class DefaultUpdate:
    """Apart from its shared variable's node, since it is computed from that."""

    shared: Value
    update: Value


class Number(NamedTuple):
    number: bool | int | float
    name: str | None


class SavedVariable(NamedTuple):
    value: Value
    weak: bool


def _declared_range(node: Node) -> Bounds | None:
    value = node.outputs[0]
    has_range = isinstance(node.op, leaves.Parameter) and value.dtype in SIGNED and not value.ndim
    return algebra.bounds(value.as_size()) if has_range else None


def _node(
    op: Op, inputs: tuple[Value, ...], sizes: Shape, names: list[str], bounds: Bounds | None, origin: Origin
) -> Node:
    with inherit(origin):
        node = op.run().steps.node if isinstance(op, Scan) else Node(op, inputs, sizes)
    for value, name in zip(node.outputs, names, strict=True):
        value.name = name
    if bounds:
        node.outputs[0].declare_range(*bounds)
    return node


def _default_update(shared: Value, update: Value) -> None:
    storage = storage_of(shared)
    assert storage is not None
    storage.default_update = update


def _variable(value: Value, weak: bool) -> TensorVariable:
    return (SharedVariable if storage_of(value) else TensorVariable)(value, weak=weak)


RECORDS: dict[str, Struct] = {
    "default update": Struct(
        DefaultUpdate, {"shared": Field("shared", VALUE), "update": Field("update", VALUE)}, _default_update
    ),
    "dim": Struct(Dim, {"name": Field("name")}, lambda name: algebra.dim(name).size),
    "formula": Struct(
        Formula,
        {"kind": Field("kind"), "arguments": Field("arguments", SIZES)},
        lambda kind, arguments: algebra.FORMULAS[kind](*arguments),
    ),
    "frame": Struct(
        Frame,
        {
            "filename": Field("filename"),
            "function": Field("function"),
            "line": Field("line"),
            "end line": Field("end_line"),
            "column": Field("column"),
            "end column": Field("end_column"),
            "text": Field("text"),
            "owner": Field("owner"),
        },
    ),
    "node": Struct(
        Node,
        {
            "op": Field("op", Converted(_write_op, _read_op)),
            # A loop finds its own inputs.
            "inputs": Field("inputs", VALUES, get=lambda x: () if isinstance(x.op, Scan) else x.inputs),
            "sizes": Field("sizes", SIZES),
            "names": Field("names", get=lambda node: [value.name for value in node.outputs]),
            "bounds": Field("bounds", get=_declared_range),
            "origin": Field("origin", RECORD),
        },
        _node,
    ),
    "number": Struct(
        Number,
        {"number": Field("number"), "name": Field("name")},
        lambda number, name: constant(number, name),
    ),
    "obligation": Struct(
        Obligation,
        {
            "code": Field("code", Converted(lambda code, refer: code.value, Code)),
            "operation": Field("operation"),
            "axes": Field("axes"),
            "loops": Field("loops"),
            "only if strict": Field("only_if_strict"),
            "hint": Field("hint", default=""),
        },
    ),
    "origin": Struct(
        Origin,
        {
            "calls": Field("calls", tuple_of(RECORD), get=lambda x: [call.resolve() for call in x.calls]),
            "by method": Field("by_method"),
            "backward": Field("backward"),
            "entry": Field("entry", default=""),
        },
    ),
    "scalar": Struct(Scalar, {"value": Field("value", VALUE)}, lambda value: value.as_size()),
    "scope": Struct(Scope, {}),
    "variable": Struct(SavedVariable, {"value": Field("value", VALUE), "weak": Field("weak")}, _variable),
    "written": Struct(
        TracedProgram,
        {
            "arguments": Field("arguments", VALUES),
            "shared": Field("shared", VALUES),
            "outputs": Field("outputs", VALUES),
            "updated": Field("updated", VALUES),
            "updates": Field("updates", VALUES),
            "exchanges": Field("allreduces", VALUES, default=()),
        },
    ),
}
KINDS = {struct.kind: kind for kind, struct in RECORDS.items()}
