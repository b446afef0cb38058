"""The most that a size can be at any step of a loop, so that a value of that size can be stacked."""

from __future__ import annotations

import functools

from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import Value, varies
from scanengine.graph.sizes import (
    Atom,
    Formula,
    Size,
    Substitution,
    as_atom,
    atoms,
    formulas_in,
    maximum,
    minimum,
    terms_of,
)
from scanengine.ops.annotations import Annotation
from scanengine.ops.elementwise import SIZE_ARITHMETIC, Elementwise
from scanengine.ops.leaves import Iota
from scanengine.ops.movement import Assume, Reshape
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Slice, window_of

_MAX_FORMULAS = 10
"""Each formula doubles the cases to try."""
_MAX_DEPTH = 12


def largest(size: Size, loop: Scan) -> Size | None:
    """A size that is the same at every step and never less than `size`, if one can be found."""
    ranges = {
        as_atom(sequence.row.as_size()): sequence.source
        for sequence in loop.sequences
        if sequence.row.type == (INDEX, ())
    }
    rows = {atom: _element(source, loop.step.as_size(), _MAX_DEPTH) for atom, source in ranges.items()}
    size = Substitution({atom: row for atom, row in rows.items() if atom and row is not None})(size)
    if (atom := as_atom(size)) and atom.bounds[1] < 2**31:
        return int(atom.bounds[1])
    is_simple = sum(varies([each.size], loop.scope) for each in formulas_in([size])) <= _MAX_FORMULAS
    found = _upper_bound(size, loop) if is_simple else None
    return None if found is None else maximum(found, 0)


def _element(x: Value, position: Size, depth: int) -> Size | None:
    """``x[position]``, if `x` is a range."""
    match x.op:
        case _ if not depth or x.dtype != INDEX or x.ndim != 1:
            return None
        case Iota():
            return position
        case Reshape() if not x.inputs[0].ndim:
            return x.inputs[0].as_size()
        case Annotation() | Assume():
            return _element(x.inputs[x.index], position, depth - 1)
        case Slice():
            [span] = window_of(x.node)
            return _element(x.inputs[0], span.start + position * span.step, depth - 1)
        case Elementwise("add" | "subtract" | "multiply" as function):
            a, b = (_element(each, position, depth - 1) for each in x.inputs)
            return None if a is None or b is None else SIZE_ARITHMETIC[function](a, b)
    return None


def _upper_bound(size: Size, loop: Scan) -> Size | None:
    varying = [atom for atom in atoms(size) if varies([atom.size], loop.scope)]
    factors = {atom: k for monomial, k in terms_of(size) for atom in monomial if len(monomial) == 1}
    if not varying or len(set(varying)) < len(varying) or not factors.keys() >= set(varying):
        return None if varying else size

    def is_below_every_case(atom: Atom) -> bool:
        return isinstance(atom, Formula) and atom.kind == ("min" if factors[atom] > 0 else "max")

    # Cases that must all be bounded are split first: in ``min(t + k, n) - min(t, n)`` each then cancels.
    atom = min(varying, key=lambda atom: (not isinstance(atom, Formula), is_below_every_case(atom)))
    cases: tuple[Size, ...]
    if isinstance(atom, Formula) and atom.kind in ("min", "max", "select"):
        cases = atom.arguments[-2:]
    elif atom.size == loop.step.as_size() and (loop.stop is None or factors[atom] < 0):
        cases = (loop.length - 1 if factors[atom] > 0 else 0,)
    else:
        return None
    bounds = [_upper_bound(size + factors[atom] * (case - atom.size), loop) for case in cases]
    found = [bound for bound in bounds if bound is not None]
    if is_below_every_case(atom):
        return functools.reduce(minimum, found) if found else None
    return functools.reduce(maximum, found) if len(found) == len(bounds) else None
