"""The verifier of the loop IR. It runs after each pass while the graph's verifier is on."""

from __future__ import annotations

from collections.abc import Iterator

from scanengine.graph.dtypes import BOOL, INDEX, STORAGE_ONLY
from scanengine.loopir.ir import (
    INTRINSICS,
    Alloc,
    Apply,
    Block,
    Call,
    Convention,
    Exit,
    Expr,
    For,
    Function,
    Group,
    If,
    Let,
    Parallel,
    Set,
    Spawn,
    Statement,
    Store,
    Var,
    lanes_of,
)
from scanengine.loopir.walk import assigned_in, declared_by, expressions_of, free_in, statements_in, uses_of
from scanengine.ops.scalar_functions import FUNCTIONS

_ON_VECTORS = ("add", "multiply", "sum_of_lanes")


class InvalidLoops(AssertionError):
    """A fault of the engine, never of the user's program."""


def verify(function: Function, stage: str) -> None:
    for problem in _problems(function):
        raise InvalidLoops(f"internal error: the loop IR is invalid {stage}: {problem}")


def _problems(function: Function) -> Iterator[str]:
    statements = list(statements_in([*function.body, *function.epilogue]))
    declared = [x for statement in statements for x in declared_by(statement)]
    if len(set(declared)) < len(declared):
        yield "something is declared twice"
    free = free_in(function)
    if function.convention in (Convention.ENTRY, Convention.KERNEL) and any(isinstance(x, Var) for x in free):
        yield "a variable is never declared"
    if any(isinstance(x, Var) and x.dtype != INDEX for x in free):
        yield "a parameter is neither an integer nor an address"
    yield from _scopes((*function.body, *function.epilogue), {*free, *function.given})
    for statement in statements:
        yield from _statement(statement)
        for expr in expressions_of(statement):
            yield from _expression(expr)


def _scopes(block: Block, outer: set[object]) -> Iterator[str]:
    known = set(outer)
    for statement in block:
        if not known.issuperset(uses_of(statement)):
            yield f"a {type(statement).__name__} uses what is not in scope"
        if isinstance(statement, For | Parallel | If | Group):
            yield from _scopes(statement.body, known.union(declared_by(statement)))
        else:
            known.update(declared_by(statement))


def _statement(statement: Statement) -> Iterator[str]:
    match statement:
        case Let(var, value) | Set(var, value) if value.dtype != (
            var.dtype if isinstance(var, Var) else INDEX
        ):
            yield f"a variable is given a {value.dtype}"
        case Let(Var() as var, value) | Set(Var() as var, value) if lanes_of(value) != var.lanes:
            yield f"a variable of {var.lanes} lanes is given {lanes_of(value)}"
        case Store(buffer, _, value) if value.dtype != buffer.dtype:
            yield f"a {value.dtype} is stored among {buffer.dtype}"
        case Alloc(buffer) if not isinstance(buffer.count, int):
            yield "an array on the stack has no known size"
        case For(is_vector=True) | Parallel():
            inside = list(statements_in(statement.body))
            own = {x for each in inside for x in declared_by(each)}
            own |= {total for _, total in statement.reductions} if isinstance(statement, For) else set()
            if not own.issuperset(assigned_in(statement.body)) or any(isinstance(x, Exit) for x in inside):
                yield "iterations that should be independent share a variable, or may exit"
        case Call(Function() as callee, arguments) if len(arguments) != len(free_in(callee)):
            yield "a call has the wrong number of arguments"
        case Call(Function() as callee) | Spawn(callee):
            yield from _problems(callee)


def _expression(expr: Expr) -> Iterator[str]:
    match expr:
        case Apply(function) if function not in FUNCTIONS and function not in INTRINSICS:
            yield f"there is no function {function}"
        case Apply(function, _, operands) if vectors := {lanes_of(x) for x in operands} - {1}:
            if function not in _ON_VECTORS or len(vectors) > 1 or len({x.dtype for x in operands}) > 1:
                yield f"{function} cannot take these vectors"
        case Apply("where", dtype, (condition, a, b)):
            if (condition.dtype, a.dtype, b.dtype) != (BOOL, dtype, dtype):
                yield "the operands of where have the wrong dtypes"
        case Apply(function, _, operands) if function not in ("cast", "shuffle_xor"):
            if len({x.dtype for x in operands}) > 1 or operands[0].dtype in STORAGE_ONLY:
                yield f"the operands of {function} differ in dtype, or are only for storage"
