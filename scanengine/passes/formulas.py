"""Expanding the scalar functions that are formulas. It comes late, so that other passes see one node."""

from __future__ import annotations

from collections.abc import Callable

from scanengine.graph.node import Node, Op, Value
from scanengine.ops.elementwise import Elementwise, in_float64
from scanengine.ops.scalar_functions import FUNCTIONS
from scanengine.ops.terms import Term
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_ops


def expand_formulas(roots: Roots, target: PassTarget) -> Roots:
    def expand(node: Node) -> Value | None:
        formula = _formula_of(node.op)
        return formula and in_float64(formula, node.inputs, node.outputs[0].dtype)

    return rewrite_ops(roots, lambda op: _formula_of(op) is not None, expand)


def _formula_of(op: Op) -> Callable[..., Term] | None:
    return FUNCTIONS[op.function].formula if isinstance(op, Elementwise) else None
