"""Choosing a branch, and stopping at a fault. For what a branch holds, see ``ops/regions.py``.

Note [Guards]
    A `Guard` takes a token and gives the next one, and a loop with guards carries the token.
    That keeps guards alive and in the order written, with no effects for passes to know of.
    Schedulers run nothing before a guard but its ancestors, so it precedes the access it protects.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import Node, Op, TensorType, Value, apply
from scanengine.graph.saving import SavedAs
from scanengine.graph.sizes import Shape, select
from scanengine.graph.validity import Problems, same_dtype, same_type, takes
from scanengine.ops.movement import full


@dataclass(frozen=True)
class Cond(Op):
    """The second input where the first, a boolean scalar, is true, and otherwise the third."""

    saved_as = SavedAs("cond")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(inputs[1].dtype, sizes)

    def problems(self, node: Node) -> Problems:
        yield from takes(node, 3, len(node.sizes))
        condition, *branches = node.inputs
        yield from same_type("the condition", condition.type, TensorType(BOOL, ()))
        for branch in branches:  # which may differ in their sizes
            yield from same_dtype("a branch", branch.dtype, node.outputs[0].dtype)
            if branch.ndim != len(node.sizes):
                yield f"a branch has rank {branch.ndim}, not {len(node.sizes)}"


def cond(condition: Value, a: Value, b: Value) -> Value:
    shape = [select(condition.as_size(), m, n) for m, n in zip(a.shape, b.shape, strict=True)]
    return apply(Cond(), [condition, a, b], shape)


@dataclass(frozen=True, eq=False)
class Guard(Op):
    """Ends the call with a `Fault` if the first size is not 0. The other sizes go into the fault.

    Only compilation makes one, so none is ever saved.
    """

    check: Any

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def problems(self, node: Node) -> Problems:
        if not node.sizes:
            yield "it has no condition"


class Fault(Exception):
    """A guard has fired. The runtime turns this into the error that the user sees."""

    def __init__(self, check: Any, facts: Sequence[int]) -> None:
        super().__init__(check, facts)
        self.check = check
        self.facts = facts


def first_token() -> Value:
    """An array of no elements, so that passing it on costs nothing."""
    return full((0,), False, BOOL)
