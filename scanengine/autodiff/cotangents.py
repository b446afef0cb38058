"""A cotangent as a sum of terms, each of which may be sparse, or exist only in some branches.

Note [Live terms]
    A term from a branch that is not taken is not a zero, but absent: a zero would turn into NaN
    at the first infinite slope. So a cotangent knows the paths on which it is *live*, and a rule
    that reads the forward pass runs only there.

Note [Sparse terms]
    The cotangent of ``table[i]`` is kept as an update, and applied to whatever total the table
    has: its dense terms, or the running total of an enclosing loop. It then costs its rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from scanengine.graph.node import Value
from scanengine.ops.elementwise import accumulate, cast
from scanengine.ops.movement import assume, zeros_like
from scanengine.ops.predicates import Branch, Flags, Path, common, simplest

Update = Callable[[Value], Value]
"""Adds a sparse term to a total, in the total's dtype."""


class CotangentTerm(NamedTuple):
    part: Value | Update
    path: Path = ()
    """Where it may be computed. Elsewhere it counts as zero."""


class Cotangent:
    def __init__(self, of: Value, flags: Flags, start: Value | None = None) -> None:
        self._of = of
        self._flags = flags
        self.start = start
        """A running total that the terms are added to. It may be of a wider dtype."""
        self.terms: list[CotangentTerm] = []
        self.live: list[Path] = []
        """See Note [Live terms]."""

    def add(self, part: Value | Update, path: Path = (), live: Iterable[Path] | None = None) -> None:
        self.terms.append(
            CotangentTerm(assume(part, self._of.shape) if isinstance(part, Value) else part, path)
        )
        self.live += [path] if live is None else live

    def restart(self, total: Value, path: Path, live: Iterable[Path]) -> None:
        """On `path`, a loop has carried on from `total()` and reached `total`."""
        before = cast(self.total(), total.dtype)
        self.start, self.terms = self._flags.select(path, assume(total, before.shape), before), []
        self.live += live

    @property
    def is_empty(self) -> bool:
        return self.start is None and not self.terms

    @property
    def is_sparse(self) -> bool:
        return self.start is None and not any(isinstance(term.part, Value) for term in self.terms)

    @property
    def is_always_dense(self) -> bool:
        return any(isinstance(part, Value) and not path for part, path in self.terms)

    @property
    def path(self) -> Path:
        """The branches outside which it is zero."""
        return () if self.start is not None else common([term.path for term in self.terms])

    def value(self, within: Path = ()) -> Value:
        """The sum, to be read only on the path `within`."""
        return cast(self.total(within), self._of.dtype, is_relaxed=True)

    def total(self, within: Path = ()) -> Value:
        """The same, in the dtype of `start`."""
        known = set(within)
        groups: defaultdict[Path, list[Value | Update]] = defaultdict(list)
        for part, path in self.terms:
            if known.isdisjoint(branch.other for branch in path):
                groups[tuple(branch for branch in path if branch not in known)].append(part)
        self._join_siblings(groups)
        total = self._sum(self.start, always) if (always := groups.pop((), None)) else self.start
        for path, parts in groups.items():
            total = self._flags.select(path, self._sum(total, parts), total or zeros_like(self._of))
        return total or zeros_like(self._of)

    def _join_siblings(self, groups: defaultdict[Path, list[Value | Update]]) -> None:
        """Dense terms on the two sides of a branch are one dense term outside it."""

        def is_dense(path: Path) -> bool:
            return any(isinstance(part, Value) for part in groups.get(path, ()))

        for path in sorted(groups, key=len, reverse=True):
            while path and is_dense(path) and is_dense(sibling := (*path[:-1], path[-1].other)):
                sides = (self._sum(None, groups.pop(side)) for side in (path, sibling))
                groups[path[:-1]].append(self._flags.select(path[-1:], *sides))
                path = path[:-1]

    def _sum(self, total: Value | None, parts: Sequence[Value | Update]) -> Value:
        for part in parts:
            if isinstance(part, Value):
                total = part if total is None else accumulate(total, part)
        total = total or zeros_like(self._of)
        for part in parts:
            if not isinstance(part, Value):
                total = part(total)
        return total


def where_live(cotangents: Iterable[Cotangent], flags: Flags) -> Path:
    """The path on which any of `cotangents` is live."""
    paths = simplest(path for cotangent in cotangents for path in cotangent.live)
    shared = common(paths)
    if len(paths) == 1:
        return shared
    rests = (tuple(branch for branch in path if branch not in shared) for path in paths)
    return (*shared, Branch(flags.of_any(rests), True))
