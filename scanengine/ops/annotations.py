"""Ops that pass their first input on unchanged, and tell the checker or `grad` something.

They record the program as it was written, and the first pass removes them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.sizes import Shape, Size
from scanengine.ops.elementwise import cast, elementwise, multiply


@dataclass(frozen=True)
class Annotation(Op):
    """Further inputs are not read. They count as part of the program, so their checks are made."""

    is_note: ClassVar[bool] = True
    """Whether only the checker needs it, and `grad` does not."""

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        return inputs[0]

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        return [cotangent, *[None] * (len(result.inputs) - 1)]

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return node.inputs[:1]

    def as_size(self, sizes: Shape, *inputs: Value) -> Size:
        return inputs[0].as_size()


@dataclass(frozen=True)
class Require(Annotation):
    """An obligation. The further inputs are the operands as the user wrote them.

    The first size is not 0 exactly when the obligation is broken. The others are the numbers
    that its report quotes.
    """

    obligation: Any

    @property
    def label(self) -> str:
        return "require"


@dataclass(frozen=True)
class Clamped(Annotation):
    """Marks the result of slicing the second input, with the bounds that were asked for.

    `written` tells, for each axis, which of start, stop and step were given. The sizes are those.
    """

    written: tuple[tuple[bool, bool, bool], ...]


@dataclass(frozen=True)
class StopGradient(Annotation):
    is_note = False

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return ()


@dataclass(frozen=True)
class ClipGradient(Annotation):
    low: float
    high: float
    is_note = False

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        return [elementwise("minimum", elementwise("maximum", cotangent, self.low), self.high)]


@dataclass(frozen=True)
class GivenGradient(Annotation):
    """Marks a scalar. The further inputs are some values, and then its gradient for each of them."""

    is_note = False

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return node.inputs[1 : 1 + len(node.inputs) // 2]

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        slopes = result.inputs[1 + len(result.inputs) // 2 :]
        return [None, *(multiply(cast(cotangent, x.dtype), x) for x in slopes), *[None] * len(slopes)]


@dataclass(frozen=True)
class RefuseGradient(Annotation):
    reason: str
    is_note = False

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        raise ValueError(self.reason)


def alias(x: Value) -> Value:
    """`x` as a value of its own, which `grad` and substitution can tell from `x`."""
    return apply(Annotation(), [x])


def mention(x: Value, others: Iterable[Value]) -> Value:
    """`x`, written in terms of `others` though it does not read them."""
    others = tuple(dict.fromkeys(others))
    return apply(Annotation(), [x, *others]) if others else x


def stop_gradient(x: Value) -> Value:
    return apply(StopGradient(), [x])


def unannotated(x: Value) -> Value:
    while isinstance(x.op, Annotation):
        x = x.inputs[0]
    return x
