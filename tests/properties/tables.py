"""Loops whose step touches a few rows of a table: it reads an input, or writes a carried buffer.

A `Recipe` says how the step touches the table, what encloses that, and what kind of loop runs it.
The sizes are S, the steps, and V, the rows of the table.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

from tests.properties.program import (
    Block,
    Call,
    Choice,
    Input,
    Let,
    Loop,
    Output,
    Program,
    Sequence,
    State,
    Type,
)
from tests.properties.writer import random_data

READS = {
    "row": "{table}[{i}]",
    "rows": "{table}[T.stack([{i}, {i} // 2], 0)].sum(0)",
    "window": "{table}[{i}:{i} + 3].sum(0)",
    "column of the transpose": "{table}.T[:, {i}]",
}
WRITES = {
    "set": ["T.set_subtensor({table}[{i}], T.tanh({h} + {x}))"],
    "add": ["T.inc_subtensor({table}[{i}], T.tanh({h} + {x}))"],
    "set a window": ["T.set_subtensor({table}[{i}:{i} + 3], T.tanh({h} + {x}))"],
    "read and write": ["T.set_subtensor({table}[{i}], T.tanh({table}[{i} // 2] * {x}))"],
    "write and read": [
        "T.inc_subtensor({table}[{i}], {x})",
        "T.set_subtensor({table}[{i} + 1], T.tanh({table}[{i}] * {x}))",
    ],
}
ENCLOSURES = ["branch", "invariant branch", "where", "inner loop", "jit"]
LOOPS = ["recur", "scan", "backwards", "until", "checkpoint"]
_WIDTH, _INNER_STEPS = (8,), (3,)


class Recipe(NamedTuple):
    access: str
    enclosures: tuple[str, ...] = ()
    """The outermost first."""
    order: int = 1
    loop: str = "recur"
    dtype: str = "float64"

    def __str__(self):
        access = " in ".join([self.access, *self.enclosures[::-1]])
        return f"{access}, {self.loop}, {self.dtype}, order {self.order}"


def write_program(recipe: Recipe, **sizes) -> Program:
    return _Writer(recipe).program(sizes)


class _Writer:
    """Its methods take the names in scope by role, and return statements and the new name of each state."""

    def __init__(self, recipe):
        self._recipe = recipe
        self._numbers = itertools.count()
        self._table, self._row = Type(recipe.dtype, (("V",), _WIDTH)), Type(recipe.dtype, (_WIDTH,))
        self._states = {"h": self._row} | ({"table": self._table} if recipe.access in WRITES else {})

    def _name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def _names(self, prefix):
        return {role: self._name(prefix) for role in self._states}

    def program(self, sizes):
        floats = {"table": self._table, "h": self._row, "xs": self._row.of(("S",), _WIDTH)}
        data = {x: (type, f"{random_data(type, 0.5)}.astype('{type.dtype}')") for x, type in floats.items()}
        data["ids"] = Type("int64", (("S",),)), "rng.integers(V - 3, size=S)"
        data["shifts"] = Type("int64", (_INNER_STEPS,)), "np.arange(3)"
        data["wanted"] = Type("bool", ()), "np.array(True)"
        inputs = [
            Input(x, type, (None,) * len(type.shape), text, "argument") for x, (type, text) in data.items()
        ]
        body, last = self._outer_loop()
        order = self._recipe.order
        return Program(
            inputs=tuple(inputs),
            body=tuple(body),
            outputs=() if order else tuple(last.values()),
            cost=tuple(f"T.sin({x}.astype('float64')).sum()" for x in last.values()),
            order=order,
            calls=(sizes,),
            precision=self._recipe.dtype,
        )

    def _outer_loop(self):
        kind, names = self._recipe.loop, {"table": "table", "h": "h"}
        options = {"backwards": kind == "backwards", "checkpoint": 4 if kind == "checkpoint" else None}
        loop = self._loop(("S",), {"i": "ids", "x": "xs"}, self._recipe.enclosures, names, **options)
        last = {role: output.name for role, output in zip(self._states, loop.outputs, strict=True)}
        if kind not in ("scan", "until"):
            return [loop], last
        loop = replace(loop, folds=False)
        if kind == "until":
            never = Let(self._name("v"), None, f"{loop.sequences[0].taps[0]} < 0")
            loop = replace(loop, body=(*loop.body, never), until=never.name)
        rows = {role: Let(self._name("v"), self._states[role], f"{x}[-1]") for role, x in last.items()}
        return [loop, *rows.values()], {role: let.name for role, let in rows.items()}

    def _loop(self, steps, sources, enclosures, names, before=(), **options):
        """`sources` are sequences, by the role of their rows. The step first sets the roles in `before`."""
        rows, past = {role: self._name("s") for role in sources}, self._names("h")
        lets = {role: Let(self._name("v"), None, text.format(**names, **rows)) for role, text in before}
        body, new = self._enclosed(enclosures, names | rows | past | {x: let.name for x, let in lets.items()})
        outputs = [
            Output(self._name("y"), new[role], type, State(names[role], {-1: past[role]}))
            for role, type in self._states.items()
        ]
        sequences = tuple(Sequence(sources[role], {0: row}) for role, row in rows.items())
        body = (*lets.values(), *body)
        return Loop(self._name("step"), steps, sequences, body, tuple(outputs), folds=True, **options)

    def _enclosed(self, enclosures, names):
        if not enclosures:
            return self._access(names)
        kind, *rest = enclosures
        if kind == "inner loop":
            shifted = [("i", "({i} + {shift}) // 2")]
            loop = self._loop(_INNER_STEPS, {"shift": "shifts"}, rest, names, shifted)
            return [loop], {
                role: output.name for role, output in zip(self._states, loop.outputs, strict=True)
            }
        if kind == "jit":
            return self._called(rest, names)
        (body, taken), new = self._enclosed(rest, names), self._names("v")
        test = "wanted" if kind == "invariant branch" else f"{names['x']}[{len(rest)}] > -0.3"
        if kind == "where":
            texts = {role: f"T.where({test}, {taken[role]}, {names[role]})" for role in new}
            return [*body, *(Let(new[role], self._states[role], texts[role]) for role in new)], new
        arms = Block(tuple(body), tuple(taken.values())), Block((), tuple(names[role] for role in new))
        return [Choice(tuple(new.values()), test, *arms)], new

    def _called(self, enclosures, names):
        """The function is given the table, and returns the one state that the access changes."""
        changed, parameter, result = list(self._states)[-1], self._name("p"), self._name("v")
        body, new = self._enclosed(enclosures, names | {"table": parameter})
        call = Call(
            result, self._name("inner"), {parameter: names["table"]}, Block(tuple(body), (new[changed],))
        )
        return [call], {role: names[role] for role in self._states} | {changed: result}

    def _access(self, names):
        access, body = self._recipe.access, []
        texts = [("table", text) for text in WRITES.get(access, ())]
        texts.append(("h", f"T.tanh(0.5 * {{h}} + {{x}} * {READS.get(access, '0.5')})"))
        for role, text in texts:
            body.append(Let(self._name("v"), self._states[role], text.format(**names)))
            names = names | {role: body[-1].name}
        return body, {role: names[role] for role in self._states}
