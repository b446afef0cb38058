"""Expanding the ops of linear algebra into those that devices lower.

It runs after sizes are specialised, so that small matrices are known to be small, and after CSE,
which merges equal factorisations and would not merge the loops that they become.
"""

from __future__ import annotations

from scanengine.graph.node import Node, Value
from scanengine.graph.walk import ancestors
from scanengine.ops.linalg import LU, Cholesky, LogAbsDet, OfMatrices, Solve, SolveTriangular
from scanengine.ops.movement import zeros_like
from scanengine.ops.scan import Scan
from scanengine.passes.linalg.looped import Looped
from scanengine.passes.linalg.unrolled import Unrolled
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_ops

MAX_UNROLLED = 6
"""The most rows to unroll. The code of a factorisation grows with their cube."""
MAX_UNROLLED_IN_STEP = 8
"""The most for a single matrix in a recurrence. Vectorising so much code over a batch takes too long."""


def expand_linalg(roots: Roots, target: PassTarget) -> Roots:
    looped, unrolled = Looped(), Unrolled()
    loops = (node.op for node in ancestors(roots, bodies=True) if isinstance(node.op, Scan))
    recurrences = {loop.scope for loop in loops if loop.carries}  # `hoist` makes a batch of any other

    def expand(node: Node) -> Value | None:
        n = node.inputs[0].shape[-1]
        if n == 0:
            return zeros_like(node.outputs[0])
        is_in_step = node.inputs[0].ndim == 2 and not recurrences.isdisjoint(node.scopes)
        limit = MAX_UNROLLED_IN_STEP if is_in_step else MAX_UNROLLED
        form = unrolled if isinstance(n, int) and n <= limit else looped
        match node.op, node.inputs:
            case LU(), [a]:
                return form.lu(a)
            case Cholesky(), [a]:
                return form.cholesky(a)
            case LogAbsDet(), [_, factors]:
                return form.log_abs_det(factors)
            case Solve(transposed), [_, b, factors]:
                return form.solve(factors, b, transposed)
            case SolveTriangular(transposed), [lower, b]:
                return form.solve_triangular(lower, b, transposed)
        raise AssertionError(f"{node.op.label} has {len(node.inputs)} inputs")

    return rewrite_ops(roots, lambda op: isinstance(op, OfMatrices), expand)
