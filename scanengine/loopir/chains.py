"""Shortening the critical path of scalar loops, which wait on latency and not on throughput."""

from __future__ import annotations

from dataclasses import replace

from scanengine.loopir.ir import Apply, Block, Expr, For, Function, Let, Load, Statement, Store
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import expressions_of, rewrite, statements_in


def shorten_chains(function: Function, target: Target) -> Function:
    return (
        function if function.scratch is None else replace(function, body=rewrite(function.body, _shortened))
    )


def _shortened(loop: Statement) -> Block | None:
    """The chain is what depends on anything that the loop has stored."""
    if (
        not isinstance(loop, For)
        or any(isinstance(x, For) for x in statements_in(loop.body))
        or loop.is_vector
    ):
        return None
    stored = {each.buffer for each in statements_in(loop.body) if isinstance(each, Store)}
    chain: set[Expr] = set()
    selected: set[Expr] = set()
    products: set[Expr] = set()

    def shortened(statement: Statement) -> Block | None:
        if not isinstance(statement, Let):
            return None
        var, value = statement.var, statement.value
        if any(x in chain or (isinstance(x, Load) and x.buffer in stored) for x in expressions_of(statement)):
            chain.add(var)
        match value:
            case Apply("minimum" | "maximum" as function, dtype, operands) if (
                var in chain and dtype.kind == "f"
            ):
                selected.add(var)
                late_first = tuple(sorted(operands, key=lambda x: x not in chain))
                return (Let(var, Apply(f"{function}_of_chain", dtype, late_first)),)
            case Apply("multiply", dtype) if var not in chain and dtype.kind == "f":
                products.add(var)
            case Apply("add", dtype, operands) if not selected.isdisjoint(operands):
                # Fused with the addition, a product that could be ready early would lengthen the chain.
                apart = (Apply("unfused", dtype, (x,)) if x in products else x for x in operands)
                return (Let(var, Apply("add", dtype, tuple(apart))),)
        return None

    return (replace(loop, body=rewrite(loop.body, shortened)),)
