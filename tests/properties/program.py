"""A generated program, as plain data.

Expressions are source text in the subset of NumPy that ``scanengine.tensor`` shares, over the
names of earlier values. `script.py` turns a program into scans, and `plain.py` runs it in NumPy.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Dim = tuple[str | int, ...]
"""A sum of named sizes and numbers, such as ``("S", 2)``."""
Shape = tuple[Dim, ...]
Sizes = dict[str, int]

ONE: Dim = (1,)


def plus(*dims: Dim) -> Dim:
    terms = [term for dim in dims for term in dim]
    names = sorted(term for term in terms if isinstance(term, str))
    number = sum(term for term in terms if isinstance(term, int))
    return (*names, number) if number or not names else tuple(names)


def length(dim: Dim, sizes: Sizes) -> int:
    return sum(sizes[term] if isinstance(term, str) else term for term in dim)


class Type(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def of(self, *shape: Dim) -> Type:
        return Type(self.dtype, shape)


@dataclass(frozen=True)
class Input:
    name: str
    type: Type
    declared: tuple[int | str | None, ...]
    data: str
    """An expression for its contents, over ``rng``, the named sizes and the earlier inputs."""
    kind: Literal["argument", "shared", "stream"]
    """A random stream is drawn from once, and its data is its seed."""


@dataclass(frozen=True)
class Let:
    name: str
    type: Type | None
    """None where the shape depends on values."""
    expression: str
    feature: str | None = None
    """What the statement is there to exercise, if its text does not show it."""
    is_lazy: bool = False
    """Whether only expressions in branches read it, so that it must not run unless one of them does."""


@dataclass(frozen=True)
class Block:
    """Statements whose names nothing outside may use."""

    body: tuple[Statement, ...]
    results: tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    """An ``ifelse``: only the block that is chosen runs."""

    names: tuple[str, ...]
    condition: str
    if_true: Block
    if_false: Block


@dataclass(frozen=True)
class Call:
    """A call of a ``jit`` function, which is defined on the spot."""

    name: str
    function: str
    arguments: dict[str, str]
    """The value given for each parameter."""
    block: Block


@dataclass(frozen=True)
class Sequence:
    source: str
    taps: dict[int, str]
    """The name that the step has for each tap."""


@dataclass(frozen=True)
class State:
    initial: str
    taps: dict[int, str]


@dataclass(frozen=True)
class Output:
    name: str
    """Of the stacked result, outside the loop."""
    value: str
    type: Type
    state: State | None


@dataclass(frozen=True)
class Loop:
    name: str
    steps: Dim
    """How many it takes, unless it stops early."""
    sequences: tuple[Sequence, ...]
    body: tuple[Statement, ...]
    outputs: tuple[Output, ...]
    updates: dict[str, str] = field(default_factory=dict)
    """The next value of each shared input that the step updates."""
    until: str | None = None
    n_steps: str | None = None
    backwards: bool = False
    truncate: int | None = None
    checkpoint: int | None = None
    folds: bool = False
    """Whether the outputs are the last states, and not stacked. Such a loop is a ``recur``."""


Statement = Let | Choice | Call | Loop


def defined(statement: Statement) -> tuple[str, ...]:
    """The names that later statements may use."""
    match statement:
        case Choice(names):
            return names
        case Loop(outputs=outputs):
            return tuple(output.name for output in outputs)
    return (statement.name,)


def walk(body, around=()) -> Iterator[tuple[Statement, tuple[Statement, ...]]]:
    """Every statement at any depth, with those that enclose it."""
    for statement in body:
        yield statement, around
        match statement:
            case Choice(_, _, if_true, if_false):
                yield from walk(if_true.body + if_false.body, (*around, statement))
            case Call(block=Block(inner)) | Loop(body=inner):
                yield from walk(inner, (*around, statement))


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    body: tuple[Statement, ...]
    outputs: tuple[str, ...]
    cost: tuple[str, ...]
    """Expressions for float scalars, whose sum is differentiated."""
    order: int
    """How many times the function differentiates."""
    calls: tuple[Sizes, ...]
    precision: str
    """The narrowest float dtype in the program."""
    updates: dict[str, str] = field(default_factory=dict)
    """The new value of each shared input that is updated outside the loops."""
    is_jitted: bool = False
    """Whether `jit` traces it, and so declares no size."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Of each call's data."""

    def __repr__(self) -> str:
        return f"<program of {len(self.inputs)} inputs and {len(self.loops())} loops>"

    def loops(self) -> list[Loop]:
        """Those inside others too."""
        return [statement for statement, _ in walk(self.body) if isinstance(statement, Loop)]

    @property
    def updated(self) -> list[str]:
        return [*(name for loop in self.loops() for name in loop.updates), *self.updates]

    @property
    def floats(self) -> list[str]:
        """The inputs that gradients are taken with respect to."""
        return [each.name for each in self.inputs if each.type.is_float]
