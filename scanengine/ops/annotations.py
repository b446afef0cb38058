"""Ops that pass their first inputs on unchanged, and tell the checker or `grad` something.

They record the program as it was written, and the first pass removes them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.saving import RECORD, Field, SavedAs
from scanengine.graph.sizes import Shape, Size
from scanengine.graph.validity import Problems


@dataclass(frozen=True)
class Annotation(Op):
    """Further inputs are not read. They count as part of the program, so their checks are made."""

    is_note: ClassVar[bool] = True
    """Whether only the checker needs it, and `grad` does not."""

    saved_as = SavedAs("annotation")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType | list[TensorType]:
        return inputs[0].type

    def problems(self, node: Node) -> Problems:
        yield from ()

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array | list[Array]:
        return inputs[0]

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        return [cotangent, *[None] * (len(result.inputs) - 1)]

    def jvp(self, result: Value, *tangents: Value | None) -> Value | None:
        return tangents[0]

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value | Sequence[Value]:
        return inputs[0]  # batching comes after checks and derivatives

    def source_axes(self, result: Value, axis: int) -> dict[int, int]:
        return {result.index: axis}

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return node.inputs[:1]

    def as_size(self, sizes: Shape, *inputs: Value) -> Size | None:
        return inputs[0].as_size()


@dataclass(frozen=True)
class Require(Annotation):
    """An obligation. The further inputs are the operands as the user wrote them.

    The first size is not 0 exactly when the obligation is broken. The others are the numbers
    that its report quotes.
    """

    obligation: Any

    saved_as = SavedAs("require", {"obligation": Field("obligation", RECORD)})

    def problems(self, node: Node) -> Problems:
        if not node.sizes:
            yield "it has no condition"

    @property
    def label(self) -> str:
        return "require"


@dataclass(frozen=True)
class Clamped(Annotation):
    """Marks the result of slicing the second input, with the bounds that were asked for.

    `written` tells, for each axis, which of start, stop and step were given. The sizes are those.
    """

    written: tuple[tuple[bool, bool, bool], ...]

    saved_as = SavedAs("clamped", {"written": Field("written")})


@dataclass(frozen=True)
class StopGradient(Annotation):
    is_note = False

    saved_as = SavedAs("stop gradient")

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return ()


def alias(x: Value) -> Value:
    """`x` as a value of its own, which `grad` and substitution can tell from `x`."""
    return apply(Annotation(), [x])


def mention(x: Value, others: Iterable[Value]) -> Value:
    """`x`, written in terms of `others` though it does not read them."""
    others = tuple(dict.fromkeys(others))
    return apply(Annotation(), [x, *others]) if others else x


def stop_gradient(x: Value) -> Value:
    return apply(StopGradient(), [x])


def passed_on(x: Value) -> Value:
    """The input that `x`, a result of an annotation, equals."""
    return x.inputs[x.index]


def inputs_read(node: Node) -> Sequence[Value]:
    return node.inputs[: len(node.outputs)] if isinstance(node.op, Annotation) else node.inputs


def unannotated(x: Value) -> Value:
    while isinstance(x.op, Annotation):
        x = passed_on(x)
    return x
