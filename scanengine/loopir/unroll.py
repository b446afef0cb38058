"""Unrolling short loops, so that their indices are constants and their arrays can be registers."""

from __future__ import annotations

from dataclasses import replace

from scanengine.loopir.ir import Block, For, Function, Statement
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import Copier, cost_of, rewrite, statements_in

_LONGEST_VECTOR = 3
"""A vector loop of more iterations fills enough lanes to stay one."""
_LONGEST = 8
_BUDGET = 256


def unroll(function: Function, target: Target) -> Function:
    """Inner loops go first, and a loop that still holds one stays."""
    return replace(function, body=rewrite(function.body, _unrolled))


def _unrolled(loop: Statement) -> Block | None:
    if not (isinstance(loop, For) and isinstance(trips := loop.stop - loop.start, int) and loop.until == 0):
        return None
    if trips > 1:
        is_short = trips <= (_LONGEST_VECTOR if loop.is_vector else _LONGEST)
        is_innermost = not any(isinstance(each, For) for each in statements_in(loop.body))
        if not (is_short and is_innermost and trips * cost_of(loop.body) <= _BUDGET):
            return None
    return tuple(x for at in range(trips) for x in Copier({loop.counter: loop.start + at}).block(loop.body))
