"""Symbolic sizes: canonical polynomials over atoms.

A size that is known is a plain ``int``. Any other is a `Polynomial`, and two sizes that are
equal as polynomials compare equal. Truth values are sizes too, 0 or 1, so one language
describes shapes, strides, loop bounds and the conditions that the shape checker tests.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

Size: TypeAlias = "int | Polynomial"
Shape: TypeAlias = "tuple[Size, ...]"
Bounds: TypeAlias = tuple[float, float]

_Constructor = TypeVar("_Constructor", bound=Callable[..., "Size"])

_serials = itertools.count()


class Atom:
    """An integer that polynomial arithmetic cannot take apart. Atoms compare by identity."""

    __slots__ = ("__weakref__", "bounds", "leaves", "serial", "size")

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.serial = next(_serials)
        self.leaves: tuple[Atom, ...] = (self,)
        self.size = Polynomial((((self,), 1),))
        """Always the same object, so that shapes compare by identity where they can."""


class Dim(Atom):
    """The length of an input's axis. All dims of one name are one atom: see `dim`."""

    __slots__ = ("name",)

    def __init__(self, name: str | None) -> None:
        super().__init__((0, math.inf))
        self.name = name

    def __repr__(self) -> str:
        return self.name or "?"


class Formula(Atom):
    """One of `FORMULAS`, applied to sizes. Equal formulas are one atom."""

    __slots__ = ("arguments", "kind")

    def __init__(self, kind: str, arguments: Shape, bounds: Bounds) -> None:
        super().__init__(bounds)
        self.kind = kind
        self.arguments = arguments
        self.leaves = leaves(arguments)

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.arguments))})"


Monomial: TypeAlias = tuple[Atom, ...]


class Polynomial:
    """A sum of integer multiples of products of atoms, with at least one atom."""

    __slots__ = ("_hash", "span", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.span: Bounds | None = None
        """Its `bounds`, once they have been asked for."""

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int):
            return _collect((*self.terms, *terms_of(other)))
        if not other:
            return self
        terms, (monomial, constant) = self.terms, self.terms[-1]  # a constant term is the last
        if not monomial:
            terms, other = terms[:-1], other + constant
        return Polynomial((*terms, ((), other)) if other else terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other == 1:
                return self
            return Polynomial(tuple((monomial, n * other) for monomial, n in self.terms)) if other else 0
        return _collect(
            (tuple(sorted(left + right, key=_by_serial)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        return spell(self, repr)


_by_serial = operator.attrgetter("serial")
_named_dims: weakref.WeakValueDictionary[str, Dim] = weakref.WeakValueDictionary()
_formulas: weakref.WeakValueDictionary[tuple[Any, ...], Formula] = weakref.WeakValueDictionary()


def dim(name: str | None) -> Dim:
    """The dim called `name`, or a new dim that equals no other."""
    return Dim(None) if name is None else _named_dims.setdefault(name, Dim(name))


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return (((), size),) if isinstance(size, int) else size.terms


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return totals.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [atom.serial for atom in term[0]]))
    return Polynomial(tuple(kept))


def spell(size: Size, name: Callable[[Atom], str]) -> str:
    """Write `size` as arithmetic that reads the same in Python and in C."""
    parts = []
    for monomial, coefficient in terms_of(size):
        factors = [name(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
    text = " ".join(parts)
    return text[2:] if text[0] == "+" else "-" + text[2:]


# Looking inside.


def atoms(size: Size) -> Iterator[Atom]:
    """The atoms that `size` multiplies and adds, without entering formulas."""
    return (atom for monomial, _ in terms_of(size) for atom in monomial)


def leaves(sizes: Iterable[Size]) -> tuple[Atom, ...]:
    """Every atom that `sizes` depend on and that is no formula, once each."""
    found: list[Atom] = []
    for size in sizes:
        if not isinstance(size, int):
            for monomial, _ in size.terms:
                for atom in monomial:
                    found += atom.leaves
    return tuple(dict.fromkeys(found) if len(found) > 1 else found)


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` is, if it is just one."""
    if isinstance(size, int) or len(size.terms) > 1:
        return None
    [(monomial, factor)] = size.terms
    return monomial[0] if factor == len(monomial) == 1 else None


def bounds(size: Size) -> Bounds:
    """The least and the most that `size` can be."""
    if isinstance(size, int):
        return size, size
    if size.span is None:
        size.span = _bounds_of_terms(size)
    return size.span


def _bounds_of_terms(size: Polynomial) -> Bounds:
    low: float = 0
    high: float = 0
    for monomial, coefficient in size.terms:
        span: Bounds = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in atom.bounds]
            span = (min(corners), max(corners))
        low, high = low + span[0], high + span[1]
    return low, high


def at_most(a: Size, b: Size) -> bool:
    """Whether ``a <= b`` is certain."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if _is_gap_natural(a, b):
        return True
    # One level of min and max is enough for a clamped bound, and keeps the cost fixed.
    smaller, larger = _arguments_of("min", a), _arguments_of("max", b)
    return bool(smaller or larger) and any(_is_gap_natural(x, y) for x in (a, *smaller) for y in (b, *larger))


def _is_gap_natural(a: Size, b: Size) -> bool:
    if isinstance(a, int) or isinstance(b, int):  # so no terms cancel
        return bounds(a)[1] <= bounds(b)[0]
    return bounds(b - a)[0] >= 0


def _arguments_of(kind: str, size: Size) -> Shape:
    atom = as_atom(size)
    return atom.arguments if isinstance(atom, Formula) and atom.kind == kind else ()


# Formulas. Each constructor decides what it can, so known arguments always give an int.


def _formula(kind: str, arguments: Iterable[Size], span: Bounds) -> Size:
    arguments = tuple(arguments)
    key = (kind, *arguments)
    atom = _formulas.get(key) or _formulas.setdefault(key, Formula(kind, arguments, span))
    return atom.size


def _remembering(construct: _Constructor) -> _Constructor:
    """While a formula lives, asking for it again skips the attempts to decide it."""
    made: weakref.WeakValueDictionary[Shape, Formula] = weakref.WeakValueDictionary()

    @functools.wraps(construct)
    def remembered(*arguments: Size) -> Size:
        if known := made.get(arguments):
            return known.size
        result = construct(*arguments)
        if isinstance(atom := as_atom(result), Formula) and set(atom.arguments) == set(arguments):
            made[arguments] = atom
        return result

    return cast(_Constructor, remembered)


def _in_order(sizes: Iterable[Size]) -> list[Size]:
    def key(size: Size) -> list[Any]:
        return [([atom.serial for atom in monomial], factor) for monomial, factor in terms_of(size)]

    return sorted(sizes, key=key)


@_remembering
def minimum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    lows, highs = zip(bounds(a), bounds(b), strict=True)
    return _formula("min", _in_order((a, b)), (min(lows), min(highs)))


@_remembering
def maximum(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return b
    if at_most(b, a):
        return a
    lows, highs = zip(bounds(a), bounds(b), strict=True)
    return _formula("max", _in_order((a, b)), (max(lows), max(highs)))


def shorten(size: Size, by: int) -> Size:
    """``max(size - by, 0)``, in a form that does not deepen when it is applied again."""
    match _arguments_of("max", size):
        case (0, inner) if by >= 0:
            return maximum(inner - by, 0)
    return maximum(size - by, 0)


def floor_divide(a: Size, b: Size) -> Size:
    """``a // b``, and 0 where ``b`` is 0."""
    if a == 0 or b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if isinstance(b, int) and all(factor % b == 0 for monomial, factor in terms_of(a) if monomial):
        return _collect((monomial, factor // b) for monomial, factor in terms_of(a))
    natural = at_most(0, a) and at_most(0, b)
    return _formula("floor_divide", (a, b), (0, bounds(a)[1]) if natural else (-math.inf, math.inf))


def divide_exactly(a: Size, b: Size) -> Size:
    """``a / b`` where `b` is known to divide `a` and not to be 0, so that common factors cancel."""
    (divisor, scale), *more = terms_of(b)
    quotient = []
    for monomial, factor in terms_of(a):
        rest = list(monomial)
        for atom in divisor:
            if atom in rest:
                rest.remove(atom)
        if more or not scale or factor % scale or len(rest) + len(divisor) != len(monomial):
            return floor_divide(a, b)
        quotient.append((tuple(rest), factor // scale))
    return _collect(quotient)


def ceil_divide(a: Size, b: Size) -> Size:
    return floor_divide(a + b - 1, b)


@_remembering
def less(a: Size, b: Size) -> Size:
    if at_most(b, a):
        return 0
    return 1 if at_most(a + 1, b) else _formula("less", (a, b), (0, 1))


@_remembering
def differ(a: Size, b: Size) -> Size:
    if a == b:
        return 0
    if at_most(a + 1, b) or at_most(b + 1, a):
        return 1
    return _formula("differ", _in_order((a, b)), (0, 1))


def select(condition: Size, a: Size, b: Size) -> Size:
    """`a` where `condition` is not 0, else `b`."""
    if isinstance(condition, int) or a == b:
        return a if condition else b
    lows, highs = zip(bounds(a), bounds(b), strict=True)
    return _formula("select", (condition, a, b), (min(lows), max(highs)))


@_remembering
def stretched(a: Size, b: Size) -> Size:
    """1 where an axis of `a` must be repeated to reach `b`: `a` is 1 and `b` is not."""
    if a == b or b == 1 or differ(a, 1) == 1:
        return 0
    return 1 if a == 1 and differ(b, 1) == 1 else _formula("stretched", (a, b), (0, 1))


def _members(*sizes: Size) -> set[Size]:
    return {member for size in sizes for member in _arguments_of("broadcast", size) or (size,)} - {1}


def covers(a: Size, b: Size) -> bool:
    """Whether `a` is itself a broadcast of all that `b` is, so that the two are sure to fit."""
    return _members(b) <= _members(a)


def broadcast(*sizes: Size) -> Size:
    """The size that axes of `sizes` broadcast to, if they do: the first that is not 1."""
    ordered = _in_order(_members(*sizes))
    if len(ordered) < 2 or isinstance(ordered[0], int):
        return ordered[0] if ordered else 1
    return _formula("broadcast", ordered, (0, max(bounds(member)[1] for member in ordered)))


FORMULAS: dict[str, Callable[..., Size]] = {
    "min": minimum,
    "max": maximum,
    "floor_divide": floor_divide,
    "less": less,
    "differ": differ,
    "select": select,
    "stretched": stretched,
    "broadcast": broadcast,
}


def definition(formula: Formula) -> Size | None:
    """`formula` in terms of the six that a back end must know. None if it is one of them."""
    match formula.kind, formula.arguments:
        case "stretched", (a, b):
            return less(differ(a, 1), differ(b, 1))
        case "broadcast", (*others, result):
            for size in reversed(others):
                result = select(differ(size, 1), size, result)
            return result
    return None


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms_of(size))


class Substitution:
    """Replaces atoms in sizes, and simplifies what it touches. Each formula is visited once."""

    def __init__(self, known: Mapping[Atom, Size], leaf: Callable[[Atom], Size] | None = None) -> None:
        self._known = dict(known)
        self._leaf = leaf
        self._sizes: dict[Size, Size] = {}

    def __call__(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if (result := self._sizes.get(size)) is None:
            terms = (factor * product(map(self._atom, monomial)) for monomial, factor in size.terms)
            result = self._sizes[size] = total(terms)
        return result

    def shape(self, shape: Iterable[Size]) -> Shape:
        return tuple(map(self, shape))

    def number(self, size: Size) -> int:
        """The value of `size`, all of whose leaves must be known."""
        result = self(size)
        assert isinstance(result, int), f"the size {result} is not known"
        return result

    def _atom(self, atom: Atom) -> Size:
        # Sizes nest as deep as a chain of slices is long, so this cannot recurse.
        pending = [atom]
        while pending:
            top = pending[-1]
            if top in self._known:
                pending.pop()
            elif not isinstance(top, Formula):
                self._known[top] = self._leaf(top) if self._leaf else top.size
            elif missing := [a for size in top.arguments for a in atoms(size) if a not in self._known]:
                pending += missing
            else:
                self._known[top] = FORMULAS[top.kind](*self.shape(top.arguments))
        return self._known[atom]


def formulas_in(sizes: Iterable[Size], skip: Callable[[Atom], bool] = lambda atom: False) -> list[Formula]:
    """Every formula that `sizes` contain, each after those that it contains itself."""
    found: set[Formula] = set()
    pending = [atom for size in set(sizes) for atom in atoms(size)]
    while pending:
        atom = pending.pop()
        if isinstance(atom, Formula) and atom not in found and not skip(atom):
            found.add(atom)
            pending += [inner for size in atom.arguments for inner in atoms(size)]
    return sorted(found, key=_by_serial)
