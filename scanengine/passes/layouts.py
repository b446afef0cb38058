"""Moving transposes to where they cost nothing: into a product's operands, or against each other."""

from __future__ import annotations

from scanengine.graph.node import Node, Value, apply
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.movement import Transpose, reshape, swap_last, transpose
from scanengine.ops.product import MatMul
from scanengine.passes.rewrite import PassTarget, Roots, rewrite


def move_transposes(roots: Roots, target: PassTarget) -> Roots:
    return rewrite(roots, _move)


def _move(node: Node) -> Value | None:
    match node.op, node.inputs:
        case Transpose(outer), [Value(Transpose(inner), [x])]:
            return transpose(x, (inner[axis] for axis in outer))
        case Transpose((1, 0)), [Value(MatMul(sums_steps=True) as op, [a, b])]:
            # The gradient of weights that a step uses transposed. Nothing else reads the product.
            return apply(op, [swap_last(b), swap_last(a)])
        case Elementwise() as op, inputs:
            return _before_transposing(op, inputs)
    return None


def _before_transposing(op: Elementwise, inputs: tuple[Value, ...]) -> Value | None:
    """Where every array is transposed alike, work in their own layout."""
    transposes = [x.op for x in inputs if isinstance(x.op, Transpose)]
    others = [x for x in inputs if not isinstance(x.op, Transpose)]
    if len(set(transposes)) != 1 or any(x.shape.count(1) < x.ndim - 1 for x in others):
        return None
    axes = transposes[0].axes
    back = [axes.index(axis) for axis in range(len(axes))]
    inner = [x.inputs[0] if x not in others else reshape(x, (x.shape[axis] for axis in back)) for x in inputs]
    return transpose(apply(op, inner), axes)
