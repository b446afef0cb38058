"""What a program exercises, by name: to count what a run has covered, and to steer the generator."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from tests.properties.program import Call, Choice, Let, Loop, Program, defined, length, walk

GOALS = [
    *("large kernel", "large product", "large product in a step"),
    *("sizes that change", "strides that change", "own view", "NaN or infinity"),
    *("write in a step", "write in a branch", "write in an inner loop", "write under where"),
    *("write of a buffer's own slice", "write with checkpoints", "update of rows"),
    *("lookup in a step", "lookup in a branch", "lookup with checkpoints"),
    *("branch in a step", "branch on an invariant", "nested branch", "loop in a branch"),
    *("NaN in an untaken branch", "NaN in a loop of no steps"),
    *("random stream in a step", "random stream in a branch", "random stream with checkpoints"),
    *("grad in a step", "grad in a branch", "grad in jit", "jit inside jit"),
]
"""Features that programs are written to have, in turn, because chance alone gives too few of some."""

_LARGE_KERNEL = 50_000
_LARGE_PRODUCT = 4_000
"""Elements of a result, from which on the work is worth sharing among threads and cutting into tiles."""
_PLACED = ("lookup", "write", "grad", "random stream")
"""These are counted by what encloses them too."""


def features_of(program: Program) -> set[str]:
    found = set(_of_the_whole(program))
    for statement, around in walk(program.body):
        match statement:
            case Let():
                found.update(_of_a_let(program, statement, around))
            case Choice():
                found.update(_of_a_choice(statement, around))
            case Call():
                is_nested = program.is_jitted or any(isinstance(x, Call) for x in around)
                found.add("jit inside jit" if is_nested else "jit inside a graph")
            case Loop():
                found.update(_of_a_loop(program, statement, around))
    return found


def _where(conditions: dict) -> Iterator[str]:
    return (name for name, holds in conditions.items() if holds)


def _loops(around):
    return [x for x in around if isinstance(x, Loop)]


def _of_the_whole(p):
    yield ["no gradient", "first derivatives", "second derivatives"][p.order]
    yield p.precision
    texts = [x.data for x in p.inputs] + [x.expression for x, _ in walk(p.body) if isinstance(x, Let)]
    yield from _where(
        {
            "sizes that change": any(sizes != p.calls[0] for sizes in p.calls),
            "strides that change": len(p.calls) > 1 and any("strided" in text for text in texts),
            "NaN or infinity": any("spoiled" in text for text in texts),
            "update of rows": p.updates,
            "update in a loop": any(loop.updates for loop in p.loops()),
        }
    )


def _of_a_let(program, let, around):
    if let.feature:
        yield let.feature
    if let.feature in _PLACED:
        places = {
            "in a step": _loops(around),
            "in an inner loop": len(_loops(around)) > 1,
            "in a branch": any(isinstance(x, Choice) for x in around),
            "in jit": any(isinstance(x, Call) for x in around),
            "with checkpoints": any(loop.checkpoint for loop in _loops(around)),
            "in float16": let.type.dtype == "float16",
        }
        yield from (f"{let.feature} {place}" for place in _where(places))
    if let.type:
        size = max(math.prod(length(dim, sizes) for dim in let.type.shape) for sizes in program.calls)
        is_product = " @ " in let.expression
        yield from _where(
            {
                "large kernel": size >= _LARGE_KERNEL,
                "large product": is_product and size >= _LARGE_PRODUCT,
                "large product in a step": is_product and size >= _LARGE_PRODUCT and _loops(around),
                "product in a step": is_product and _loops(around),
            }
        )


def _of_a_choice(choice, around):
    yield "branch"
    if any(isinstance(x, Choice) for x in around):
        yield "nested branch"
    for loop in _loops(around)[-1:]:
        local = {name for x, _ in walk(loop.body) for name in defined(x)} | set(loop.updates)
        names = re.findall(r"\b[a-z]\d+\b", choice.condition)
        varies = any(name in local or name[0] in "hsp" for name in names)
        yield "branch in a step" if varies else "branch on an invariant"


def _of_a_loop(program, loop, around):
    return _where(
        {
            "inner loop": _loops(around),
            "loop in a branch": any(isinstance(x, Choice) for x in around),
            "loop of no steps": any(length(loop.steps, sizes) == 0 for sizes in program.calls),
            "until": loop.until,
            "truncated gradient": loop.truncate,
            "checkpoints": loop.checkpoint,
            "backwards": loop.backwards,
            "recur": loop.folds,
            "taps": any(list(x.taps) not in ([0], [-1]) for x in (*loop.sequences, *_states(loop))),
        }
    )


def _states(loop):
    return [output.state for output in loop.outputs if output.state]
