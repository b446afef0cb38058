"""Which of the arithmetics in ``sizes.h`` a size needs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from scanengine.graph.sizes import Atom, Size, leaves, terms_of
from scanengine.lowering.views import Variable

INT64_MAX = 2**63 - 1


def may_overflow(size: Size) -> bool:
    """Whether `size` comes of int64 data. One with a kernel's counter is a position, and so is in range."""
    atoms = leaves([size])
    has_data = any(atom.bounds[0] < -(2**31) for atom in atoms)
    return has_data and not any(isinstance(atom, Variable) for atom in atoms)


def may_cancel(size: Size) -> bool:
    """Whether several terms may overflow, so that to saturate each would lose a sum that fits."""
    return sum(abs(factor) > 2**32 or any(map(_is_wide, atoms)) for atoms, factor in terms_of(size)) > 1


def _is_wide(atom: Atom) -> bool:
    return any(2**32 < leaf.bounds[1] < math.inf for leaf in atom.leaves)


def int64_terms(size: Size) -> Iterator[list[Atom | int]]:
    """The factors of each term. A coefficient too large for int64 is spread over several terms."""
    for atoms, factor in terms_of(size):
        scale: list[int] = []
        while abs(factor) > INT64_MAX:
            factor, digit = divmod(factor, 2**62)
            yield [*atoms, *scale, digit]
            scale.append(2**62)
        yield [*atoms, *scale] if atoms and factor == 1 else [*atoms, *scale, factor]
