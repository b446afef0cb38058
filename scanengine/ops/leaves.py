"""Ops that read no array."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scanengine.graph.dtypes import INDEX, DType, named
from scanengine.graph.node import Array, Node, Op, Scope, TensorType, Value, apply
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.saving import DTYPE, RECORD, Field, SavedAs
from scanengine.graph.sizes import Shape, Size
from scanengine.graph.validity import Problems, takes


@dataclass(frozen=True, eq=False)
class Input(Op):
    """An argument of the function, or a shared variable, which has a `storage`.

    How it is saved is in ``runtime/pickling/schema.py``, since loading it makes a storage.
    """

    type: TensorType
    storage: Any = None

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return self.type

    def problems(self, node: Node) -> Problems:
        return takes(node, 0)


@dataclass(frozen=True, eq=False)
class Parameter(Op):
    """What one step of a loop is given: its position, a carry or a row of a sequence."""

    scope: Scope
    dtype: DType

    saved_as = SavedAs("parameter", {"scope": Field("scope", RECORD), "dtype": Field("dtype", DTYPE)})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(self.dtype, sizes)

    def problems(self, node: Node) -> Problems:
        return takes(node, 0, len(node.sizes))

    def scopes(self, inherited: frozenset[Scope]) -> frozenset[Scope]:
        return inherited | {self.scope}

    def rebuild(self, node: Node, rebuilder: Rebuilder) -> Node:
        return node  # only its loop may replace it


@dataclass(frozen=True)
class Constant(Op):
    """A read-only array. Small ones compare by content, large ones by identity."""

    array: Array = field(compare=False)
    key: tuple[Any, ...]

    saved_as = SavedAs(
        "constant",
        {"array": Field("array")},
        lambda array: constant(array, named(array.dtype.name)).op,
        unsaved=("key",),
    )

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def problems(self, node: Node) -> Problems:
        return takes(node, 0)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return self.array

    def as_size(self, sizes: Shape, *inputs: Value) -> Size:
        return int(self.array)

    @property
    def label(self) -> str:
        return "constant" if self.array.ndim else f"constant {self.array}"


@dataclass(frozen=True)
class FromSize(Op):
    """A size, as an int64 scalar."""

    saved_as = SavedAs("from size")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(INDEX, ())

    def problems(self, node: Node) -> Problems:
        return takes(node, 0, 1)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.array(sizes[0], INDEX)

    def as_size(self, sizes: Shape, *inputs: Value) -> Size:
        return sizes[0]


@dataclass(frozen=True)
class Iota(Op):
    """``0, 1, ..., n - 1``."""

    saved_as = SavedAs("iota")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(INDEX, sizes)

    def problems(self, node: Node) -> Problems:
        return takes(node, 0, 1)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.arange(sizes[0], dtype=INDEX).reshape(sizes)  # near 2**63 NumPy gives an empty array


@dataclass(frozen=True)
class Undefined(Op):
    """An array that is read only where it has been written since. So no device need fill it."""

    dtype: DType

    saved_as = SavedAs("undefined", {"dtype": Field("dtype", DTYPE)})

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(self.dtype, sizes)

    def problems(self, node: Node) -> Problems:
        return takes(node, 0, len(node.sizes))

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return np.zeros(sizes, self.dtype)


@dataclass(frozen=True)
class Lanes(Op):
    """How many independent elements it takes to keep the device busy. The first pass puts the number in."""

    saved_as = SavedAs("lanes")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(INDEX, ())

    def problems(self, node: Node) -> Problems:
        return takes(node, 0)


def lanes() -> Value:
    value = apply(Lanes())
    value.declare_range(1, math.inf)
    return value


def new_input(dtype: DType, shape: Shape, name: str | None = None, storage: Any = None) -> Value:
    value = apply(Input(TensorType(dtype, shape), storage))
    value.name = name
    return value


def parameter(scope: Scope, dtype: DType, shape: Shape, name: str | None = None) -> Value:
    value = apply(Parameter(scope, dtype), sizes=shape)
    value.name = name
    return value


def step_parameter(scope: Scope) -> Value:
    step = parameter(scope, INDEX, ())
    step.declare_range(0, math.inf)
    return step


def constant(data: Any, dtype: DType | None = None) -> Value:
    """A copy of `data`, so that later changes to it do not reach the graph."""
    with np.errstate(over="ignore"):
        array = np.array(data, dtype, order="C")
    array.flags.writeable = False
    content = array.tobytes() if array.size <= 64 else object()
    return apply(Constant(array, (array.dtype, array.shape, content)))


def from_size(size: Size) -> Value:
    return constant(size, INDEX) if isinstance(size, int) else apply(FromSize(), sizes=[size])


def undefined(shape: Shape, dtype: DType) -> Value:
    return apply(Undefined(dtype), sizes=shape)


def iota(length: Size) -> Value:
    return apply(Iota(), sizes=[length])
