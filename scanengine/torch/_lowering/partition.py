"""Dividing a rolled program between the engine and PyTorch.

Each loop has a region of its own, so that equal layers share their code. The region takes in the calls before
and after the loop as far as the cut that the fewest bytes cross.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from scanengine.torch._errors import refusal
from scanengine.torch._ir import (
    FUNCTION,
    AtenCall,
    AtenLoop,
    AtenValue,
    Statement,
    free_values,
    live_statements,
)
from scanengine.torch._lowering.region import CompiledRegion, device_of
from scanengine.torch._lowering.support import why_unsupported
from scanengine.torch._rules import rule_for

_REACH = 64
_MAX_OPERANDS = 16


def partition(
    statements: Sequence[Statement], needed: Collection[AtenValue]
) -> list[AtenCall | CompiledRegion]:
    statements = live_statements(list(map(_applied_by_pytorch, statements)), needed)
    last_use = {x: at for at, statement in enumerate(statements) for x in statement.operands}
    last_use |= dict.fromkeys(needed, len(statements))

    def outputs(start: int, end: int) -> list[AtenValue]:
        return [x for each in statements[start:end] for x in each.results if last_use.get(x, -1) >= end]

    def crossing(start: int, end: int) -> int:
        return _bytes([*free_values(statements[start:end]), *outputs(start, end)])

    parts: list[AtenCall | CompiledRegion] = []
    done = 0
    for at, loop in enumerate(statements):
        if isinstance(loop, AtenLoop):
            first = at - _count_fitting(reversed(statements[done:at]), loop)
            last = at + 1 + _count_fitting(statements[at + 1 : at + 1 + _REACH], loop)
            start = min(range(first, at + 1), key=lambda start: crossing(start, last))
            end = min(range(last, at, -1), key=lambda end: crossing(start, end))
            parts += [
                *_calls(statements[done:start]),
                CompiledRegion(statements[start:end], outputs(start, end)),
            ]
            done = end
    return [*parts, *_calls(statements[done:])]


def _applied_by_pytorch(statement: Statement) -> Statement:
    """Outside a loop, a `torch.autograd.Function` needs its inputs, and none of what was recorded of it."""
    if isinstance(statement, AtenCall) and statement.op is FUNCTION:
        return replace(statement, operands=tuple(statement.arguments()[0]))
    return statement


def _calls(statements: Sequence[Statement]) -> Iterator[AtenCall]:
    for call in statements:
        assert isinstance(call, AtenCall)
        if call.application and not call.application.is_closed:
            raise refusal(
                f"`{call.application.function.__name__}`, which reads a tensor that is not its argument",
                call.site.origin,
                "pass each tensor to `apply` as an argument of its own",
            )
        yield call


def _count_fitting(neighbours: Iterable[Statement], loop: AtenLoop) -> int:
    device = device_of([loop])

    def fits(call: Statement) -> bool:
        if isinstance(call, AtenLoop) or why_unsupported(call) or not (rule := rule_for(call)):
            return False
        is_local = all(x.device == device for x in (*call.operands, *call.results))
        return is_local and len(call.operands) <= _MAX_OPERANDS and not (rule.is_slower or call.op.is_random)

    return sum(1 for _ in itertools.takewhile(fits, itertools.islice(neighbours, _REACH)))


def _bytes(values: Iterable[AtenValue]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in values)
