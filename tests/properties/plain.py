"""A program as Python loops over NumPy arrays. Nothing here comes from scanengine."""

from __future__ import annotations

import functools
import re
import types

import numpy as np

from tests.properties import plain_tensor as T
from tests.properties.plain_random import Stream
from tests.properties.program import Call, Choice, Let, Loop, Program, Sizes, length
from tests.properties.tape import ARITHMETIC, Arithmetic, Taped, alias, grad

_GLOBALS = {"np": np, "T": T, "se": types.SimpleNamespace(grad=lambda cost, x, **_: grad(cost, [x])[0])}


@functools.lru_cache(maxsize=1024)
def _compiled(expression):
    return compile(re.sub(r"_subtensor\((\w+)\[", r"_subtensor(\1.at[", expression), "<plain>", "eval")


class Run:
    """One evaluation of a program. Its `results` are those of a call of the program's script."""

    def __init__(self, program: Program, sizes: Sizes, values: dict, arithmetic: Arithmetic | None = None):
        self._sizes = sizes
        self._seeds = {x.name: values[x.name] for x in program.inputs if x.kind == "stream"}
        self._steps = []
        self._updated = {}
        arithmetic = arithmetic or Arithmetic()
        token = ARITHMETIC.set(arithmetic)
        try:
            with np.errstate(all="ignore"):
                results = self._results(program, {name: Taped(array) for name, array in values.items()})
        finally:
            ARITHMETIC.reset(token)
        self.results = [x.array for x in results]
        self.work = arithmetic.work
        self.is_finite = arithmetic.is_finite
        """Whether nothing was computed from NaN or infinity. The inputs may hold some that are not read."""

    def _results(self, program, known):
        self._run(program.body, known)
        self._updated |= {name: known[new] for name, new in program.updates.items()}
        results = [self._updated[name] for name in program.updated] + [known[x] for x in program.outputs]
        cost = sum(self._evaluate(term, known) for term in program.cost)
        for _ in range(program.order):
            gradients = grad(cost, [known[name] for name in program.floats])
            results += [cost, *gradients]
            cost = sum((T.sqrt(1 + g * g).astype(cost.dtype).sum() for g in gradients), cost)
        return results

    def _evaluate(self, expression, known):
        code = _compiled(expression)
        streams = {x: Stream(self._seeds[x], self._steps) for x in code.co_names if x in self._seeds}
        named = {x: known[x]() if callable(known[x]) else known[x] for x in code.co_names if x in known}
        value = eval(code, _GLOBALS, named | streams)
        return value if isinstance(value, Taped) else Taped(value)

    def _run(self, body, known):
        for statement in body:
            match statement:
                case Let(name, _, expression, is_lazy=True):
                    known[name] = functools.partial(self._evaluate, expression, dict(known))
                case Let(name, type, expression):
                    known[name] = x = self._evaluate(expression, known)
                    assert type is None or (x.dtype, x.shape) == (type.dtype, self._shape(type)), name
                case Choice(names, condition, if_true, if_false):
                    taken = if_true if self._evaluate(condition, known) else if_false
                    known.update(zip(names, self._run_block(taken, known), strict=True))
                case Call(name, _, arguments, block):
                    parameters = {parameter: alias(known[given]) for parameter, given in arguments.items()}
                    [known[name]] = self._run_block(block, known | parameters)
                case Loop():
                    self._run_loop(statement, known)

    def _run_block(self, block, outside):
        self._run(block.body, known := dict(outside))
        return [known[name] for name in block.results]

    def _shape(self, type):
        return tuple(length(dim, self._sizes) for dim in type.shape)

    def _run_loop(self, loop, outside):
        known = dict(outside)
        times = [_times(each.taps, known[each.source].shape[0], loop.backwards) for each in loop.sequences]
        count = min(map(len, times)) if loop.n_steps is None else int(self._evaluate(loop.n_steps, known))
        pasts = [_first_rows(output.state, known) for output in loop.outputs]
        made = []
        for step in range(count):
            for sequence, its_times in zip(loop.sequences, times, strict=True):
                for tap, name in sequence.taps.items():
                    known[name] = known[sequence.source][its_times[step] + tap]
            for output, past in zip(loop.outputs, pasts, strict=True):
                for tap, name in output.state.taps.items() if output.state else ():
                    known[name] = alias(past[tap])
            self._steps.append(step)
            self._run(loop.body, known)
            self._steps.pop()
            stops = loop.until is not None and bool(known[loop.until])
            made.append([alias(known[x]) for x in (*(y.value for y in loop.outputs), *loop.updates.values())])
            known.update(zip(loop.updates, made[-1][len(pasts) :], strict=True))
            for past, row in zip(pasts, made[-1], strict=False):
                past.append(row)
            if stops:
                break
        for row in (row for rows in made[: -(loop.truncate or len(made))] for row in rows):
            row.parents = []  # a truncated gradient takes it for a constant
        self._updated |= {name: known[name] for name in loop.updates}
        for at, (output, past) in enumerate(zip(loop.outputs, pasts, strict=True)):
            empty = T.zeros((0, *self._shape(output.type)), output.type.dtype)
            stacked = past[-1] if loop.folds else T.stack([rows[at] for rows in made], 0) if made else empty
            outside[output.name] = stacked


def _times(taps, rows, backwards):
    """The positions of a sequence at which every tap lies inside it, in the order visited."""
    times = [t for t in range(rows) if all(0 <= t + tap < rows for tap in taps)]
    return times[::-1] if backwards else times


def _first_rows(state, known):
    if state is None:
        return []
    initial = known[state.initial]
    return [initial] if list(state.taps) == [-1] else [initial[row] for row in range(initial.shape[0])]
