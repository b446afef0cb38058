"""Local algebra, constant folding and the merging of equal nodes, in one visit per node.

A node's operands are simplified before it is, so each rule looks only a fixed depth down.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from scanengine.graph.node import Node, Value
from scanengine.ops.control import Cond
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.leaves import Constant, FromSize, constant, from_size
from scanengine.ops.movement import broadcast, uniform_value
from scanengine.passes.arithmetic import simplify_arithmetic
from scanengine.passes.movement import simplify_movement
from scanengine.passes.rewrite import PassTarget, Roots, rewrite

_MAX_FOLDED = 1024


def simplify(roots: Roots, target: PassTarget) -> Roots:
    known: dict[Hashable, Value] = {}

    def merged(value: Value, depth: int) -> Value:
        """The first value that was made like `value`, entering what a rule has just built."""
        node = value.node
        if len(node.outputs) > 1:
            return value
        key = (node.op, node.inputs, node.sizes)
        if key not in known and depth:
            inputs = tuple(merged(x, depth - 1) for x in node.inputs)
            if inputs != node.inputs:
                return merged(Node(node.op, inputs, node.sizes).outputs[0], 0)
        return known.setdefault(key, value)

    def rule(node: Node) -> Value | Sequence[Value] | None:
        if len(node.outputs) > 1:
            return known.setdefault((node.op, node.inputs, node.sizes), node.outputs[0]).node.outputs
        # It is known first, so a rule that merely builds it again finds it, and its readers need no copies.
        first = merged(value := node.outputs[0], 3)
        simplify_op = simplify_arithmetic if isinstance(node.op, Elementwise) else simplify_movement
        simpler = _fold(value) or simplify_op(value)
        return merged(simpler, 3) if simpler else first

    return rewrite(roots, rule)


def _fold(value: Value) -> Value | None:
    node = value.node
    if isinstance(node.op, FromSize):
        return from_size(node.sizes[0]) if isinstance(node.sizes[0], int) else None
    if isinstance(node.op, Cond):
        condition = uniform_value(node.inputs[0])
        return None if condition is None else node.inputs[1 if condition else 2]
    if not isinstance(node.op, Elementwise):
        return None
    with np.errstate(all="ignore"):
        numbers = [number for x in node.inputs if (number := uniform_value(x)) is not None]
        if len(numbers) == len(node.inputs):
            return broadcast(constant(node.op.evaluate((), *numbers)), value.shape)
        arrays = [x.op.array for x in node.inputs if isinstance(x.op, Constant)]
        if len(arrays) == len(node.inputs) and math.prod(max(a.size, 1) for a in arrays) <= _MAX_FOLDED:
            return constant(node.op.evaluate((), *arrays))
    return None
