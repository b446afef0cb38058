"""Moving code into functions of its own: what threads run, and what would make a function too long."""

from __future__ import annotations

import math
from dataclasses import replace

from scanengine.graph.sizes import Atom, Size, Substitution
from scanengine.loopir.ir import (
    REGISTERS,
    Address,
    Argument,
    Block,
    Call,
    Convention,
    Function,
    Group,
    Load,
    Parallel,
    Parameter,
    Spawn,
    Statement,
    Store,
)
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import (
    Copier,
    cost_of,
    declared_by,
    expressions_of,
    free_in,
    rewrite,
    statements_in,
)
from scanengine.lowering.views import Buffer

_BUDGET = 6000
"""A C compiler's time grows faster than a function's length, and short ones can be built side by side."""
_WORTH_A_CALL = 24


def outline(function: Function, target: Target) -> Function:
    """The costliest groups go first, until the rest is within the budget. Equal ones come out equal."""
    costs = sorted(cost_of(each.body) for each in statements_in(function.body) if isinstance(each, Group))
    inline, least_outlined = sum(costs), math.inf
    while len(costs) > 1 and inline > _BUDGET and costs[-1] >= _WORTH_A_CALL:
        least_outlined = costs.pop()
        inline -= least_outlined

    def into_call(statement: Statement) -> Block | None:
        if not isinstance(statement, Group):
            return None
        if cost_of(statement.body) < least_outlined:
            return statement.body
        callee, offsets = rebased(Function(Convention.SUBROUTINE, (), statement.body))
        callee = replace(callee, body=rewrite(callee.body, _into_task))
        return (Call(callee, tuple(_argument(x, offsets) for x in free_in(callee))),)

    return replace(function, body=rewrite(rewrite(function.body, into_call), _into_task))


def _into_task(statement: Statement) -> Block | None:
    if not isinstance(statement, Parallel):
        return None
    task = Function(Convention.TASK, (statement.part, statement.parts), statement.body)
    return (Spawn(task, statement.work, statement.grain),)


def _argument(parameter: Parameter, offsets: dict[Buffer, Size]) -> Argument:
    if isinstance(parameter, Buffer):
        return Address(parameter, offsets.get(parameter, 0))
    return parameter.size if isinstance(parameter, Atom) else parameter


def rebased(function: Function) -> tuple[Function, dict[Buffer, Size]]:
    """`function`, to be handed each buffer from where it first touches it, and those offsets.

    Work on different parts of an array is then one function.
    """
    statements = list(statements_in(function.body))
    declared = {x for statement in statements for x in declared_by(statement)}
    at_start = Substitution({x: 0 for x in declared if isinstance(x, Atom)})
    offsets: dict[Buffer, Size] = {}
    for statement in statements:
        for access in (statement, *expressions_of(statement)):
            if (
                isinstance(access, Load | Store)
                and access.buffer not in declared
                and access.buffer not in offsets
            ):
                offsets[access.buffer] = 0 if access.buffer is REGISTERS else at_start(access.index)
    return replace(function, body=Copier({}, offsets=offsets).block(function.body)), offsets
