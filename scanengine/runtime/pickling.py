"""The pickled form of graphs. What a release writes, every later release must read.

Each node, size and origin is one record: a call of `load` on a version, a kind and plain data,
which names no class of the engine. Records refer to one another, and pickle's own memo keeps
what they share. A graph lists its records oldest first, so nothing recurses however deep it is.

The path of `load`, the kinds, the names in `OPS` and the fields of the ops are the format. To
change one, raise `VERSION`, and have `load` bring older records up to date.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from scanengine._locks import new_lock
from scanengine.graph import sizes as algebra
from scanengine.graph.node import Node, Op, Scalar, Scope, TensorType, Value
from scanengine.graph.origin import Frame, Origin, inherit
from scanengine.graph.sizes import Dim, Formula, Shape, Size
from scanengine.graph.walk import ancestors
from scanengine.ops import annotations as notes
from scanengine.ops import control, elementwise, exchange, gather, leaves, movement, product, reduce, slices
from scanengine.ops.scan import Carry, Feed, Scan, Stack
from scanengine.runtime.written import Written
from scanengine.shapecheck.faults import Code, Obligation
from scanengine.tensor._convert import constant, number_in
from scanengine.tensor._shared import SharedVariable, Storage, storage_of
from scanengine.tensor._variable import TensorVariable

VERSION = 1

OPS: dict[str, type[Op]] = {
    "all sum": exchange.AllSum,
    "annotation": notes.Annotation,
    "assume": movement.Assume,
    "broadcast": movement.Broadcast,
    "clamped": notes.Clamped,
    "clip gradient": notes.ClipGradient,
    "concat": slices.Concat,
    "cond": control.Cond,
    "constant": leaves.Constant,
    "elementwise": elementwise.Elementwise,
    "from size": leaves.FromSize,
    "gather": gather.Gather,
    "given gradient": notes.GivenGradient,
    "input": leaves.Input,
    "iota": leaves.Iota,
    "matmul": product.MatMul,
    "parameter": leaves.Parameter,
    "reduce": reduce.Reduce,
    "refuse gradient": notes.RefuseGradient,
    "require": notes.Require,
    "reshape": movement.Reshape,
    "running sum": reduce.RunningSum,
    "scan": Scan,
    "scatter": gather.Scatter,
    "set slice": slices.SetSlice,
    "slice": slices.Slice,
    "stop gradient": notes.StopGradient,
    "transpose": movement.Transpose,
}
"""Every op that a program as written can hold."""
_NAMES = {kind: name for name, kind in OPS.items()}

Fields = dict[str, Any]
Reduced = tuple[Any, ...]


# Writing.


class _Record:
    """Stands for one object in a pickle. The pickler's memo keeps it alive, and so unique."""

    def __init__(self, subject: Any) -> None:
        self._subject = subject

    def __reduce__(self) -> Reduced:
        return _call(*_describe(self._subject))


_records: weakref.WeakValueDictionary[Any, _Record] = weakref.WeakValueDictionary()
_records_lock = new_lock()


def _record(subject: Any) -> _Record:
    with _records_lock:
        return _records.setdefault(subject, _Record(subject))


def _call(kind: str, *data: Any) -> Reduced:
    return load, (VERSION, kind, *data)


@dataclasses.dataclass(frozen=True)
class _DefaultUpdate:
    """Apart from its shared variable's node, since it is computed from that."""

    shared: Value
    update: Value


def _describe(subject: Any) -> tuple[Any, ...]:
    match subject:
        case Node(op=op):
            inputs = () if isinstance(op, Scan) else _values(subject.inputs)
            names = [value.name for value in subject.outputs]
            data = (_op_fields(subject), inputs, _sizes(subject.sizes), names, _record(subject.origin))
            return "node", _NAMES[type(op)], *data
        case Scope():
            return ("scope",)
        case Dim(name=name):
            return "dim", name
        case Scalar(value=value):
            return "scalar", _value(value)
        case Formula(kind=kind, arguments=arguments):
            return "formula", kind, _sizes(arguments)
        case Origin(calls=calls):
            return "origin", _fields(subject) | {"calls": [_record(call.resolve()) for call in calls]}
        case Frame():
            return "frame", subject._asdict()
        case Obligation(code=code):
            return "obligation", _fields(subject) | {"code": code.value}
        case _DefaultUpdate(shared, update):
            return "default update", _value(shared), _value(update)
    raise TypeError(f"cannot pickle {subject!r}")


def _fields(subject: Any) -> Fields:
    return {field.name: getattr(subject, field.name) for field in dataclasses.fields(subject)}


def _op_fields(node: Node) -> Fields:
    match op := node.op:
        case leaves.Input(type=(dtype, shape), storage=storage):
            return {"dtype": dtype.name, "shape": _sizes(shape), "array": storage and storage.on_host()}
        case leaves.Parameter(scope, dtype):
            [value] = node.outputs
            bounds = algebra.bounds(value.as_size()) if dtype.kind == "i" and not value.ndim else None
            return {"scope": _record(scope), "dtype": dtype.name, "bounds": bounds}
        case leaves.Constant(array):
            return {"array": array}
        case elementwise.Elementwise(function, dtype):
            return {"function": function, "dtype": dtype.name}
        case notes.Require(obligation):
            return {"obligation": _record(obligation)}
        case Scan():
            return _fields(op) | {
                "step": _value(op.step),
                "length": _size(op.length),
                "carries": [_values(carry) for carry in op.carries],
                "feeds": [_values(feed) for feed in op.feeds],
                "stacks": [(_value(stack.value), stack.is_residual) for stack in op.stacks],
                "stop": op.stop and _value(op.stop),
            }
    return _fields(op)


def _value(value: Value) -> tuple[_Record, int]:
    return _record(value.node), value.index


def _values(values: Iterable[Value]) -> list[Any]:
    return [_value(value) for value in values]


def _size(size: Size) -> Any:
    return size if isinstance(size, int) else [(k, *map(_record, atoms)) for atoms, k in size.terms]


def _sizes(sizes: Iterable[Size]) -> list[Any]:
    return [_size(size) for size in sizes]


def _in_order(roots: Sequence[Value]) -> list[_Record]:
    """The records behind `roots`, each after all that it refers to and that can nest without limit."""
    storages = ((x, storage_of(x)) for node in ancestors(roots) for x in node.outputs)
    defaults = [_DefaultUpdate(x, s.default_update) for x, s in storages if s and s.default_update]
    order: dict[Any, None] = {}
    for node in ancestors([*roots, *(each.update for each in defaults)], bodies=True):
        order |= dict.fromkeys([*algebra.formulas_in(node.sizes, order.__contains__), node])
    return [_record(subject) for subject in (*order, *defaults)]


def reduce_written(written: Written) -> Reduced:
    parts = {name: _values(values) for name, values in _fields(written).items()}
    return _call("written", _in_order(written.inputs + written.updated + written.roots), parts)


def reduce_variable(variable: TensorVariable) -> Reduced:
    if (number := number_in(variable)) is not None:
        return _call("number", number, variable.name)
    value = variable._value
    attributes = {name: item for name, item in vars(variable).items() if not name.startswith("_")}
    return *_call("variable", _in_order([value]), _value(value), variable._weak), attributes or None


# Reading.


def load(version: int, kind: str, *data: Any) -> Any:
    """Make what one record describes."""
    if version > VERSION:
        raise ValueError(
            f"this pickle has format {version}, and this scanengine reads formats up to {VERSION}; upgrade it"
        )
    return _LOADERS[kind](*data)


def _read_value(saved: tuple[Node, int]) -> Value:
    node, index = saved
    return node.outputs[index]


def _read_values(saved: Iterable[Any]) -> tuple[Value, ...]:
    return tuple(map(_read_value, saved))


def _read_size(saved: Any) -> Size:
    return saved if isinstance(saved, int) else algebra.total(map(algebra.product, saved))


def _read_sizes(saved: Iterable[Any]) -> Shape:
    return tuple(map(_read_size, saved))


def _read_op(name: str, fields: Fields) -> Op:
    match name:
        case "input":
            storage = None if fields["array"] is None else Storage(np.array(fields["array"], order="C"))
            return leaves.Input(TensorType(np.dtype(fields["dtype"]), _read_sizes(fields["shape"])), storage)
        case "parameter":
            return leaves.Parameter(fields["scope"], np.dtype(fields["dtype"]))
        case "constant":
            return leaves.constant(fields["array"], np.dtype(fields["array"].dtype.name)).op
        case "elementwise":
            return elementwise.Elementwise(fields["function"], np.dtype(fields["dtype"]))
        case "scan":
            fields = fields | {
                "step": _read_value(fields["step"]),
                "length": _read_size(fields["length"]),
                "carries": tuple(Carry(*_read_values(carry)) for carry in fields["carries"]),
                "feeds": tuple(Feed(*_read_values(feed)) for feed in fields["feeds"]),
                "stacks": tuple(Stack(_read_value(value), flag) for value, flag in fields["stacks"]),
                "stop": fields["stop"] and _read_value(fields["stop"]),
            }
    return OPS[name](**fields)


def _load_node(name: str, fields: Fields, inputs: Any, sizes: Any, names: list[str], origin: Origin) -> Node:
    with inherit(origin):
        op = _read_op(name, fields)
        node = (
            op.run().steps.node
            if isinstance(op, Scan)
            else Node(op, _read_values(inputs), _read_sizes(sizes))
        )
    for value, label in zip(node.outputs, names, strict=True):
        value.name = label
    if bounds := fields.get("bounds"):
        node.outputs[0].declare_range(*bounds)
    return node


def _load_default_update(shared: Any, update: Any) -> None:
    storage = storage_of(_read_value(shared))
    assert storage is not None
    storage.default_update = _read_value(update)


def _load_variable(_: Any, saved: Any, weak: bool) -> TensorVariable:
    value = _read_value(saved)
    return (SharedVariable if storage_of(value) else TensorVariable)(value, weak=weak)


_LOADERS: dict[str, Callable[..., Any]] = {
    "node": _load_node,
    "scope": Scope,
    "dim": lambda name: algebra.dim(name).size,
    "scalar": lambda saved: _read_value(saved).as_size(),
    "formula": lambda kind, arguments: algebra.FORMULAS[kind](*_read_sizes(arguments)),
    "origin": lambda fields: Origin(**fields | {"calls": tuple(fields["calls"])}),
    "frame": lambda fields: Frame(**fields),
    "obligation": lambda fields: Obligation(**fields | {"code": Code(fields["code"])}),
    "default update": _load_default_update,
    "number": constant,
    "variable": _load_variable,
    "written": lambda _, parts: Written(**{name: _read_values(saved) for name, saved in parts.items()}),
}
