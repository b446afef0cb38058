"""Giving vector loops the forms of functions that vectorise. In scalar code the plain ones are faster."""

from __future__ import annotations

from dataclasses import replace

from scanengine.loopir.ir import Apply, Block, For, Function, Let, Statement
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import rewrite


def use_vector_forms(function: Function, target: Target) -> Function:
    """It follows `unroll`, which turns the shortest vector loops into scalar code."""

    def in_vector_loops(loop: Statement) -> Block | None:
        if isinstance(loop, For) and loop.is_vector:
            return (replace(loop, body=rewrite(loop.body, _vector_form)),)
        return None

    return replace(function, body=rewrite(function.body, in_vector_loops))


def _vector_form(statement: Statement) -> Block | None:
    match statement:
        case Let(var, Apply("power", dtype, operands)) if dtype.kind == "f":
            return (Let(var, Apply("vector_power", dtype, operands)),)
        case Let(var, Apply("cast", dtype, (x,))) if x.dtype == "int64" and dtype == "float64":
            return (Let(var, Apply("vector_float64", dtype, (x,))),)
    return None
