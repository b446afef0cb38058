"""Expanding the scalar functions that are formulas. It comes late, so that other passes see one node."""

from __future__ import annotations

from collections.abc import Callable

from scanengine.graph.node import Node, Value
from scanengine.graph.walk import ancestors
from scanengine.ops.elementwise import Elementwise, in_float64
from scanengine.ops.scalar_functions import FUNCTIONS
from scanengine.ops.terms import Term
from scanengine.passes.rewrite import Roots, Target, rewrite


def expand_formulas(roots: Roots, target: Target) -> Roots:
    def expand(node: Node) -> Value | None:
        formula = _formula_of(node)
        return formula and in_float64(formula, node.inputs, node.outputs[0].dtype)

    return rewrite(roots, expand) if any(map(_formula_of, ancestors(roots, bodies=True))) else roots


def _formula_of(node: Node) -> Callable[..., Term] | None:
    return FUNCTIONS[node.op.function].formula if isinstance(node.op, Elementwise) else None
