"""What planning knows of sizes that are not numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping

from scanengine.graph.sizes import (
    Atom,
    Formula,
    Size,
    Substitution,
    at_most,
    bounds,
    leaves,
    maximum,
    product,
    terms_of,
)
from scanengine.lowering.program import Loop, assigned_in, flattened

_GUESSED_SIZE = 128
_TIGHT_BOUND = 1024
"""A larger one is that of an integer's dtype, and says nothing of the size."""


class Extents:
    def __init__(self, loop: Loop, caps: Mapping[Atom, int]) -> None:
        """The plan need hold only while each of the dims in `caps` is at most its number."""
        loops = [each for each in flattened([loop]) if isinstance(each, Loop)]
        self._loops = {each.counter: each for each in loops}
        self._varying = {*self._loops, *assigned_in(loop.body)}
        self._caps = set(caps)
        self._capped = Substitution({dim: Atom((0, cap)).size for dim, cap in caps.items()})
        self._guessed = Substitution(caps, lambda atom: _GUESSED_SIZE)

    def is_fixed(self, *sizes: Size) -> bool:
        """Whether `sizes` are the same at every step."""
        return self._varying.isdisjoint(leaves(sizes))

    def most(self, size: Size) -> int | None:
        """A number that `size` never exceeds."""
        if isinstance(size, int):
            return size
        bound = self.fixed_bound(size) or size
        highest = bounds(self._capped(bound))[1]
        is_tight = highest <= _TIGHT_BOUND or self._caps >= {*leaves([bound])}
        return int(highest) if is_tight and math.isfinite(highest) else None

    def expected(self, size: Size) -> int:
        most = self.most(size)
        return max(self._guessed.number(self.fixed_bound(size) or size) if most is None else most, 1)

    def fixed_bound(self, size: Size) -> Size | None:
        """A size that is the same at every step, and that `size` never exceeds."""
        if self.is_fixed(size):
            return size
        if (highest := bounds(size)[1]) <= _TIGHT_BOUND:
            return int(highest)
        found: Size = 0
        for monomial, factor in terms_of(size):
            term = factor * product(atom.size for atom in monomial)
            if self.is_fixed(term):
                found += term
            elif not all(at_most(0, atom.size) for atom in monomial):
                return None
            elif factor > 0:
                highs = [high for high in map(self._bound_of, monomial) if high is not None]
                if len(highs) < len(monomial):
                    return None
                found += factor * product(highs)
        return found

    def _bound_of(self, atom: Atom) -> Size | None:
        if self.is_fixed(atom.size) or atom.bounds[1] <= _TIGHT_BOUND:
            return self.fixed_bound(atom.size)
        if loop := self._loops.get(atom):
            return self.fixed_bound(loop.first + loop.count)
        if not isinstance(atom, Formula) or atom.kind not in ("min", "max", "floor_divide"):
            return None
        first, second = map(self.fixed_bound, atom.arguments)
        if atom.kind == "max":
            return None if first is None or second is None else maximum(first, second)
        return second if first is None and atom.kind == "min" else first
