"""Cutting a program that fails down to a short script that fails in the same way."""

from __future__ import annotations

import re
import time
from dataclasses import replace

from tests.properties import script
from tests.properties.plain import Run
from tests.properties.program import Block, Call, Choice, Input, Let, Loop, Program, walk
from tests.properties.writer import random_data

_SECONDS = 60


def verify(claim, program: Program):
    """Check `claim`. A failure carries the shortest script that a minute of shrinking can find."""
    try:
        claim(program)
    except Exception as error:
        small, failure = shrink(claim, program, error, time.monotonic() + _SECONDS)
        failure.add_note(f"in this program:\n\n{script.source(small)}")
        raise failure from failure.__cause__


def shrink(claim, program: Program, error: Exception, deadline: float) -> tuple[Program, Exception]:
    at, untried = 0, True
    while time.monotonic() < deadline:
        candidates = list(_simpler(program))
        if at >= len(candidates):
            if not untried:
                break
            at, untried = 0, False
        elif type(failure := failure_of(claim, candidate := _pruned(candidates[at]))) is type(error):
            program, error, untried = candidate, failure, True
        else:
            at += 1
    return program, error


def failure_of(claim, program):
    """What `claim` raises, if anything, for a program that is valid."""
    try:
        for sizes, values in zip(program.calls, script.data(program), strict=True):
            Run(program, sizes, values)
    except (AssertionError, IndexError, NameError, KeyError, ValueError):
        return None  # the change made the program invalid
    try:
        claim(program)
    except Exception as error:
        return error
    return None


def _simpler(p: Program):
    """Fewer calls and smaller sizes come first, as they make every later attempt quicker."""
    for at in range(len(p.calls)) if len(p.calls) > 1 else ():
        yield replace(p, calls=_without(p.calls, at), seeds=_without(p.seeds, at))
    undeclared = tuple(replace(x, declared=(None,) * len(x.declared)) for x in p.inputs)
    for name in p.calls[0]:
        if any(sizes[name] > 2 for sizes in p.calls):
            calls = tuple(sizes | {name: min(sizes[name], 2)} for sizes in p.calls)
            yield replace(p, inputs=undeclared, calls=calls)
    if p.order:
        yield replace(p, order=p.order - 1, outputs=p.outputs or tuple(sorted(_names(*p.cost))))
    for field, keeps in (("cost", int(p.order > 0)), ("outputs", int(not p.order))):
        items = getattr(p, field)
        yield from (
            replace(p, **{field: _without(items, at)}) for at in range(len(items)) if len(items) > keeps
        )
    if p.updates:
        yield replace(p, updates={})
    if p.is_jitted:
        yield replace(p, is_jitted=False)
    typed = [x for x, _ in walk(p.body) if isinstance(x, Let)]
    for body, inputs in _simpler_bodies(p.body, {x.name: x.type for x in (*p.inputs, *typed)}):
        yield replace(p, body=body, inputs=(*p.inputs, *inputs))
    for at, x in enumerate(p.inputs):
        kind = "argument" if x.kind == "shared" and x.name not in p.updated else x.kind
        plain = replace(x, kind=kind, data=re.sub(r"^(strided|spoiled)\((.*)\)$", r"\2", x.data))
        if plain != x:
            yield replace(p, inputs=(*p.inputs[:at], plain, *p.inputs[at + 1 :]))


def _simpler_bodies(body, types):
    """Bodies with one statement made simpler, each with the new inputs that it needs."""
    for at in reversed(range(len(body))):
        for new, inputs in _simpler_statements(body[at], types):
            yield (*body[:at], *new, *body[at + 1 :]), inputs


def _simpler_statements(statement, types):
    match statement:
        case Let(name, type, expression) if type is not None:
            data = f"{random_data(type, 1)}.astype('{type.dtype}')"
            yield [], [Input(name, type, (None,) * len(type.shape), data, "argument")]
            for operand in sorted(_names(expression) - {expression}):
                if types.get(operand, type) == type:
                    yield [Let(name, type, operand)], []
        case Choice(names, _, if_true, if_false):
            for block in (if_false, if_true):
                yield [*block.body, *map(Let, names, [None] * len(names), block.results)], []
            for side in ("if_true", "if_false"):
                yield from _with_simpler_block(statement, side, types)
        case Call():
            yield from _with_simpler_block(statement, "block", types)
        case Loop():
            for option in ("truncate", "checkpoint", "until", "backwards"):
                if getattr(statement, option):
                    yield [replace(statement, **{option: None})], []
            for body, inputs in _simpler_bodies(statement.body, types):
                yield [replace(statement, body=body)], inputs


def _with_simpler_block(statement, field, types):
    block = getattr(statement, field)
    for body, inputs in _simpler_bodies(block.body, types):
        yield [replace(statement, **{field: replace(block, body=body)})], inputs


def _without(items, at):
    return (*items[:at], *items[at + 1 :])


def _names(*expressions):
    return {name for text in expressions if text for name in re.findall(r"\b[xvshyrp]\d+\b", text)}


def _pruned(p: Program) -> Program:
    cost = p.cost if p.order else ()
    body = _live(p.body, needed := _names(*p.outputs, *cost, *p.updates, *p.updates.values()))
    return replace(p, body=body, cost=cost, inputs=tuple(x for x in p.inputs if x.name in needed))


def _live(body, needed):
    """The statements that `needed` depends on. It gains the names that they read."""
    kept = []
    for statement in reversed(body):
        match statement:
            case Let(name, _, expression) if name in needed:
                needed |= _names(expression)
                kept.append(statement)
            case Choice(names, condition, if_true, if_false) if needed.intersection(names):
                needed |= _names(condition)
                kept.append(
                    Choice(names, condition, _live_block(if_true, needed), _live_block(if_false, needed))
                )
            case Call(name, _, arguments, block) if name in needed:
                needed |= _names(*arguments.values())
                kept.append(replace(statement, block=_live_block(block, needed)))
            case Loop() if statement.updates or any(output.name in needed for output in statement.outputs):
                kept.append(_live_loop(statement, needed))
    return tuple(reversed(kept))


def _live_block(block, needed):
    needed |= _names(*block.results)
    return Block(_live(block.body, needed), block.results)


def _live_loop(loop, needed):
    needed |= _names(loop.until, loop.n_steps, *loop.updates, *loop.updates.values())
    count = None
    while count != len(needed):
        count = len(needed)
        outputs = [x for x in loop.outputs if needed & {x.name, *(x.state.taps.values() if x.state else ())}]
        needed |= _names(*(x.value for x in outputs), *(x.state.initial for x in outputs if x.state))
        body = _live(loop.body, needed)
    sequences = [each for each in loop.sequences if needed & set(each.taps.values())]
    sequences = sequences or ([] if loop.n_steps else loop.sequences[:1])
    needed |= {each.source for each in sequences}
    return replace(loop, body=body, outputs=tuple(outputs), sequences=tuple(sequences))
