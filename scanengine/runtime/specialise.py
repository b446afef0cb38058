"""Choosing what one compiled variant of a function may assume about its arguments' shapes.

It assumes how each broadcast resolves, that sizes which the program equates are equal, and the
values of the dims that have not been seen to change. It never equates sizes that merely
coincide. Every assumption is kept as a size that must be 0, and tested on each new set of shapes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from scanengine.graph.node import Value
from scanengine.graph.sizes import Atom, Dim, Formula, Size, Substitution, as_atom, formulas_in, leaves
from scanengine.graph.walk import ancestors
from scanengine.ops.annotations import Require
from scanengine.ops.scan import Scan


class Assumptions(NamedTuple):
    atoms: dict[Atom, Size]
    """What to put in place of dims and of formulas."""
    zeros: tuple[Size, ...]

    def hold(self, dims: Mapping[Atom, int]) -> bool:
        known = Substitution(dims)
        return all(known(size) == 0 for size in self.zeros)


class Specialiser:
    """Finds the assumptions for one program, and learns from each request which dims vary."""

    def __init__(self, roots: Sequence[Value]) -> None:
        nodes = [
            node
            for node in ancestors(roots, bodies=True)
            if not (isinstance(node.op, Require) and node.op.obligation.only_if_strict)
        ]
        formulas = formulas_in(size for node in nodes for size in node.sizes)
        self._formulas = [each for each in formulas if all(isinstance(leaf, Dim) for leaf in each.leaves)]
        loops = (node.op for node in nodes if isinstance(node.op, Scan))
        self._lengths = [loop.length for loop in loops if not loop.is_batch]  # which becomes an axis
        self._first: Mapping[Atom, int] | None = None
        self._general: set[Atom] = set()
        self._widenings = 0

    def assumptions_for(self, dims: Mapping[Atom, int]) -> Assumptions:
        resolved, equal = self._broadcasts(Substitution(dims))
        resolve = Substitution(resolved)
        merged = _unify([(resolve(a), resolve(b)) for a, b in equal])
        merge = Substitution(merged)
        in_lengths = set(leaves(merge.shape(resolve.shape(self._lengths))))
        free = [atom for atom in dims if atom not in merged and atom not in in_lengths]
        general = self._widen(dims, free)
        fixed = {atom: dims[atom] for atom in free if atom not in general}
        fix = Substitution(fixed)
        atoms = {**{atom: fix(merge(size)) for atom, size in (resolved | merged).items()}, **fixed}
        zeros = [a - b for a, b in equal] + [atom.size - size for atom, size in (resolved | fixed).items()]
        return Assumptions(atoms, tuple(zeros))

    def _widen(self, dims: Mapping[Atom, int], free: Collection[Atom]) -> set[Atom]:
        """The first change frees the dims that changed, and the second frees them all."""
        first = self._first = self._first or dims
        if changed := {atom for atom in free if dims[atom] != first[atom]} - self._general:
            self._widenings += 1
            self._general |= changed if self._widenings == 1 else set(dims)
        return self._general

    def _broadcasts(self, known: Substitution) -> tuple[dict[Atom, Size], list[tuple[Size, Size]]]:
        """What each formula about broadcasting comes to, and the pairs of sizes that are then equal."""
        resolved: dict[Atom, Size] = {}
        equal: list[tuple[Size, Size]] = []
        for formula in self._formulas:
            match formula:
                case Formula(kind="broadcast", arguments=members):
                    winner = next(member for member in members if known(member) == known(formula.size))
                    resolved[formula] = Substitution(resolved)(winner)
                case Formula(kind="stretched", arguments=(a, b)):
                    resolved[formula] = known(formula.size)
                    pair = (a, 1) if resolved[formula] else (a, b)
                    equal += [pair] if known(pair[0]) == known(pair[1]) else []
                case Formula(kind="differ", arguments=(a, b)) if a not in (0, 1) and known(a) == known(b):
                    equal.append((a, b))
        return resolved, equal


def _unify(pairs: Sequence[tuple[Size, Size]]) -> dict[Atom, Size]:
    """Express dims by other sizes, wherever one side of a pair is just a dim."""
    merged: dict[Atom, Size] = {}
    for pair in pairs:
        a, b = Substitution(merged).shape(pair)
        for side, other in ((b, a), (a, b)):
            atom = as_atom(side)
            if isinstance(atom, Dim) and atom not in leaves([other]):
                renamed = Substitution({atom: other})
                merged = {**{old: renamed(size) for old, size in merged.items()}, atom: other}
                break
    return merged
