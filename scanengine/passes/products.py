"""Putting each matrix product in the form that runs best."""

from __future__ import annotations

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import at_most, minimum
from scanengine.graph.walk import by_serial
from scanengine.ops.elementwise import multiply
from scanengine.ops.movement import Transpose, broadcast, reshape, swap_last
from scanengine.ops.product import MatMul, matmul
from scanengine.ops.reduce import reduce
from scanengine.passes.rewrite import PassTarget, Roots, has_loops, rewrite

_TINY = 512
"""A product of at most so many multiplications is not worth a call."""
_NARROW = 4


def _is_fixed(operand: Value, node: Node) -> bool:
    """Whether `node` is in a loop, and `operand` is the same at each of its steps."""
    return bool(node.scopes) and max(node.scopes, key=by_serial) not in operand.node.scopes


def orient_products(roots: Roots, target: PassTarget) -> Roots:
    """Put the weights on the right, where later passes look for them: ``w @ h`` is ``(h.T @ w.T).T``."""

    def orient(node: Node) -> Value | None:
        if isinstance(node.op, MatMul) and _is_fixed(node.inputs[0], node):
            return swap_last(matmul(*(swap_last(x) for x in node.inputs[::-1])))
        return None

    return rewrite(roots, orient) if has_loops(roots) else roots


def _is_transposed(x: Value) -> bool:
    return x.op == Transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _sum_of_terms(a: Value, b: Value) -> Value:
    """The terms lie in the order that `b` has in memory, so that they fuse with other work on it."""
    *batch, m, k = a.shape
    if _is_transposed(b) and m == 1:
        a, b, axis = reshape(a, (*batch, m, 1, k)), b.inputs[0], len(batch) + 2
    else:
        a, axis = reshape(a, (*batch, m, k, 1)), len(batch) + 1
    terms = multiply(a, reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))
    return reduce("sum", broadcast(terms, (*batch, m, *b.shape[-2:])), [axis])


def expand_products(roots: Roots, target: PassTarget) -> Roots:
    """Write as a multiplication and a sum, which fuse, each product that tiles would not speed up."""

    def expand(node: Node) -> Value | None:
        if not isinstance(node.op, MatMul):
            return None
        a, b = node.inputs
        *batch, m, k = a.shape
        n = b.shape[-1]
        is_packed = (
            target.product_rows is not None and not batch and _is_fixed(b, node) and not at_most(n, _NARROW)
        )
        is_in_registers = (
            target.product_rows is not None and node.scopes and not batch and at_most(3, minimum(m, n))
        )
        tiny = _TINY // 8 if is_in_registers else _TINY
        if a.is_float and k != 1 and not at_most(m * n * k, tiny) and (is_packed or 1 not in (m, n)):
            return None
        if n == 1 and m != 1 and a.ndim == b.ndim:  # the matrix is what is worth reading in its order
            a, b = swap_last(b), a.inputs[0] if _is_transposed(a) else swap_last(a)
        return reshape(_sum_of_terms(a, b), (*batch, m, n))

    return rewrite(roots, expand)
