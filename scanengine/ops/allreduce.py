"""Summing over the ranks of a data-parallel run.

Note [Order of allreduces]
    Ranks compile for their own shapes, so their passes and schedules may differ, and yet each
    must meet the others at the same sums in the same order. So `in_turn` makes each sum wait for
    the one written before it, and the last is a root of the program, which no pass can drop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scanengine import _world
from scanengine.graph.node import Array, Node, TensorType, Value, apply, scalars_in
from scanengine.graph.origin import inherit
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.saving import SavedAs
from scanengine.graph.sizes import Shape, Size, product
from scanengine.graph.validity import Problems
from scanengine.graph.walk import ancestors, reachable
from scanengine.ops.annotations import Require
from scanengine.ops.dataflow import needs
from scanengine.ops.movement import LinearOp, reshape
from scanengine.ops.predicates import ALWAYS
from scanengine.ops.regions import eager_reads, regions_of


@dataclass(frozen=True)
class Allreduce(LinearOp):
    """The sum over the ranks of a float vector. A second input is only waited for."""

    saved_as = SavedAs("all sum")

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return inputs[0].type

    def problems(self, node: Node) -> Problems:
        if node.inputs[0].ndim != 1 or not node.inputs[0].is_float:
            yield f"{node.inputs[0]!r} is no vector of floats"

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        _world.allreduce(total := inputs[0].copy())
        return total

    def vjp(self, cotangent: Value, result: Value) -> list[Value]:
        return [all_sum(cotangent)]  # every rank's cost reads the sum

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return reshape(all_sum(reshape(inputs[0], [product(inputs[0].shape)])), inputs[0].shape)

    def source_axes(self, result: Value, axis: int) -> None:
        return None  # the ranks exchange it whole

    @property
    def label(self) -> str:
        return "sum over ranks"


def all_sum(x: Value) -> Value:
    return apply(Allreduce(), [x])


def allreduces_in(roots: Sequence[Value]) -> list[Node]:
    """Those that `roots` or their checks need, and not those that they only mention."""
    nodes = ancestors(roots, bodies=True)
    if not (allreduces := [node for node in nodes if isinstance(node.op, Allreduce)]):
        return []
    checked = scalars_in(size for node in nodes if isinstance(node.op, Require) for size in node.sizes)
    needed = reachable([*roots, *checked], needs(roots))
    return [node for node in allreduces if node.outputs[0] in needed]


def in_turn(roots: Sequence[Value]) -> tuple[Sequence[Value], tuple[Value, ...]]:
    """`roots` with their sums in a chain, and the last of those, if any: see Note [Order of allreduces]."""
    if not (allreduces := allreduces_in(roots)):
        return roots, ()
    regions = regions_of(roots, None, eager_reads)
    for node in allreduces:
        if node.scopes or regions[node] != ALWAYS:
            place = "the step of a loop; sum after the loop" if node.scopes else "one branch of an ifelse"
            raise ValueError(
                f"the sum over ranks at {node.origin.where()} must run once in every call, but it lies in "
                + (place if node.scopes else f"{place}; choose with T.where")
            )
    rebuilder, chain = Rebuilder(), list[Value]()
    for node in allreduces:
        [x] = rebuilder.run(node.inputs[:1])
        with inherit(node.origin):
            chain.append(apply(node.op, [x, *chain[-1:]]))
        rebuilder.bind(node.outputs[0], chain[-1])
    return rebuilder.run(roots), (chain[-1],)
