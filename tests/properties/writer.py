"""The state of a program that is being generated: its sizes, its inputs and its open scopes."""

from __future__ import annotations

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.properties.program import Block, Dim, Input, Let, Shape, Sizes, Statement, Type, defined, length


@dataclass
class Scope:
    """The top of the program, or the step of a loop."""

    steps: Dim | None = None
    folds: bool = False
    """Whether the loop is a ``recur``, which has no taps and gives only its last states."""
    body: list[Statement] = field(default_factory=list)
    values: dict[str, Type] = field(default_factory=dict)
    sequences: list = field(default_factory=list)
    states: list = field(default_factory=list)
    shown: list[str] = field(default_factory=list)
    """Values that the loop is to stack, beside its states."""
    blocks: int = 0
    """How many branches and calls are open."""


class Writer:
    def __init__(self, random, rules, calls: list[Sizes], floats: list[str], integers: list[str], work: int):
        """`work` bounds the elements of any one value, added up over all the steps that compute it."""
        self._random = random
        self._numbers = itertools.count()
        self._work = work
        self.rules = rules
        self.calls = calls
        self.floats = floats
        self.integers = integers
        self.inputs: list[Input] = []
        self.scopes = [Scope()]
        self.fuel = 0
        """How many more operations may be written."""
        self.depth = 0
        self.spoils = False
        """Whether inputs may hold NaN and infinity."""
        self.truncates = False
        """Whether loops may truncate their gradients."""

    def number(self, low, high):
        return self._random.randint(low, high)

    def pick(self, choices):
        return self._random.choice(choices)

    def chance(self, percent):
        return self._random.randrange(100) < percent

    def permutation(self, count):
        return self._random.sample(range(count), count)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    @property
    def scope(self):
        return self.scopes[-1]

    @contextmanager
    def within(self, scopes):
        before, self.scopes = self.scopes, scopes
        yield
        self.scopes = before

    def outside(self):
        return self.within(self.scopes[:-1])

    def block(self, write, parameters=()) -> Block:
        """What `write` writes, and the names that it returns. It alone sees these and the `parameters`."""
        scope = self.scope
        outer, scope.body = scope.body, []
        scope.values |= parameters
        scope.blocks += 1
        results = write()
        scope.blocks -= 1
        inner, scope.body = scope.body, outer
        private = {*parameters, *(name for statement in inner for name in defined(statement))}
        scope.values = {name: type for name, type in scope.values.items() if name not in private}
        return Block(tuple(inner), (results,) if isinstance(results, str) else tuple(results))

    def add(self, statement: Statement, *types: Type) -> str:
        """The first name that `statement` defines. `types` are those of them all."""
        self.scope.body.append(statement)
        self.scope.values |= zip(defined(statement), types, strict=True)
        return defined(statement)[0]

    def least(self, dim: Dim):
        return min(length(dim, sizes) for sizes in self.calls)

    def most(self, *shape: Dim):
        return math.prod(max(length(dim, sizes) for sizes in self.calls) for dim in shape)

    def fits(self, *shape: Dim):
        steps = [scope.steps for scope in self.scopes[1:]]
        return math.prod(max(self.most(dim), 1) for dim in (*shape, *steps)) <= self._work

    def dim(self, beside: Shape, *, at_least=0) -> Dim:
        """A dim that an array of the shape `beside` has room for. Those in use are the likeliest."""
        in_use = [dim for type in self.scope.values.values() for dim in type.shape[-1:]]
        choices = [("H",), ("H",), ("D",), ("D",), ("B",), (1,), (2,), (3,), *in_use[:4]]
        return self.pick(
            [d for d in choices if self.least(d) >= at_least and self.fits(*beside, d)] or [(1,)]
        )

    def maybe_one(self, dim: Dim) -> Dim:
        """A dim that is `dim` in some calls, and 1 in others."""
        name = self.name("M")
        for sizes in self.calls:
            sizes[name] = length(dim, sizes) if self.chance(50) else 1
        return (name,)

    def maybe_empty(self) -> Dim:
        """A short dim that is 0 in some calls."""
        name = self.name("Z")
        for sizes in self.calls:
            sizes[name] = self.pick([0, 0, 1, 3])
        return (name,)

    def size(self, dim: Dim) -> str:
        """An expression for the length of `dim`."""
        if isinstance(dim[0], int):
            return str(dim[0])
        if self.chance(10):
            return self.input(Type("int64", ()), f"np.array({spelled(dim)})")
        known = [f"{x.name}.shape[{x.type.shape.index(dim)}]" for x in self.inputs if dim in x.type.shape]
        return self.pick(known) if known else f"{self.input(Type(self.floats[0], (dim,)))}.shape[0]"

    def sizes(self, shape: Shape) -> str:
        return f"[{', '.join(map(self.size, shape))}]"

    def let(self, type: Type | None, expression: str, feature: str | None = None) -> str:
        name = self.name("v")
        self.scope.body.append(Let(name, type, expression, feature))
        if type is not None:
            self.scope.values[name] = type
        return name

    def input(self, type: Type, data=None, *, scale=1.0, updated=False) -> str:
        """A new input, which holds `data` or random numbers. One that is `updated` is for its loop alone."""
        name = self.name("x")
        if data is None:
            data = f"{random_data(type, scale)}.astype('{type.dtype}')"
            if self.spoils and type.is_float and self.chance(30 if type.shape else 10):
                data = f"spoiled({data})"
            if not updated:
                self.scopes[0].values[name] = type
        if type.shape and self.chance(20):
            data = f"strided({data})"
        declared = tuple(self.pick(self._declarations(dim)) for dim in type.shape)
        kind = "shared" if updated or self.chance(20) else "argument"
        self.inputs.append(Input(name, type, declared, data, kind))
        return name

    def stream(self) -> str:
        self.inputs.append(
            Input(self.name("r"), Type("int64", ()), (), "rng.integers(99, size=())", "stream")
        )
        return self.inputs[-1].name

    def _declarations(self, dim: Dim):
        fixed = [self.least(dim)] if self.least(dim) == self.most(dim) else []
        return [*fixed, *([dim[0]] * 2 if len(dim) == 1 else []), None]


def spelled(dim: Dim) -> str:
    return " + ".join(map(str, dim))


def spelled_shape(shape: Shape) -> str:
    return f"[{', '.join(map(spelled, shape))}]"


def random_data(type: Type, scale: float) -> str:
    shape = spelled_shape(type.shape)
    if type.is_float:
        return f"rng.normal(0, {scale:.2g}, {shape})"
    low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[type.dtype[0]]
    return f"rng.integers({low}, {high}, {shape})"
