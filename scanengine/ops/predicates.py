"""When work runs: predicates over the conditions of branches, in disjunctive normal form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import Value, scalars_in
from scanengine.graph.sizes import Size, bounds, differ, less, maximum, select
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import Elementwise, cast
from scanengine.ops.leaves import FromSize, constant, from_size
from scanengine.ops.movement import is_filled_with

MAX_PATHS = 8
"""A predicate with more paths is weakened to the branches that all of them share."""


class Branch(NamedTuple):
    condition: Value | Size
    """A boolean scalar, or a size that is 0 or 1."""
    taken: bool

    @property
    def operands(self) -> tuple[Value, ...]:
        """What must be computed to tell whether it is taken."""
        return (self.condition,) if isinstance(self.condition, Value) else scalars_in([self.condition])

    def size(self, truth: Callable[[Value], Size]) -> Size:
        holds = truth(self.condition) if isinstance(self.condition, Value) else self.condition
        return holds if self.taken else 1 - holds

    @property
    def other(self) -> Branch:
        return Branch(self.condition, not self.taken)


Path = tuple[Branch, ...]
"""Branches that must all be taken. Each condition may be read only if those before it hold."""


def has_steps(length: Size) -> Branch:
    return Branch(less(0, length), True)


def is_flag(value: Value) -> bool:
    """Whether `value` is a boolean scalar that follows from other conditions, or from a size."""
    is_size = value.op == Elementwise("cast", BOOL) and isinstance(value.inputs[0].op, FromSize)
    return value.type == (BOOL, ()) and (is_size or isinstance(value.op, Cond))


def extended(path: Path, branches: Iterable[Branch]) -> Path | None:
    """`path` and then `branches`, with flags spelled out. None if they cannot all be taken."""
    found = dict.fromkeys(path)
    pending = list(branches)[::-1]
    while pending:
        condition, taken = branch = pending.pop()
        match condition:
            case int() if bool(condition) != taken:
                return None
            case int():
                pass
            case Value(Cond(), [first, a, b]) if is_filled_with(a, 0) and is_filled_with(b, 1):
                pending.append(Branch(first, not taken))
            case Value(Cond(), [first, second, b]) if taken and is_filled_with(b, 0):
                pending += [Branch(second, True), Branch(first, True)]
            case Value(Elementwise("cast"), [Value(FromSize()) as size]):
                pending.append(Branch(truth_of(size.as_size()), taken))
            case _ if branch.other in found:
                return None
            case _:
                found[branch] = None
    return tuple(found)


def truth_of(size: Size) -> Size:
    low, high = bounds(size)
    return size if low >= 0 and high <= 1 else differ(size, 0)


class Predicate:
    """Holds if every branch of one of its paths is taken."""

    __slots__ = ("_key", "paths")

    def __init__(self, paths: Iterable[Path | None]) -> None:
        found = simplest(path for path in paths if path is not None)
        self.paths = found if len(found) <= MAX_PATHS else (common(found),)
        self._key = frozenset(map(frozenset, self.paths))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Predicate) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __or__(self, other: Predicate) -> Predicate:
        return self if self == other else Predicate([*self.paths, *other.paths])

    def __and__(self, other: Predicate) -> Predicate:
        if other == ALWAYS:
            return self
        return Predicate(extended(path, more) for path in self.paths for more in other.paths)

    def taking(self, branch: Branch) -> Predicate:
        return Predicate(extended(path, [branch]) for path in self.paths)

    def keeping(self, is_kept: Callable[[Branch], bool]) -> Predicate:
        """A weaker predicate, which tests only some of the branches."""
        return Predicate(tuple(filter(is_kept, path)) for path in self.paths)

    def excludes(self, other: Predicate) -> bool:
        """Whether the two are sure never to hold together."""
        return all(
            _refutes(path, more) or _refutes(more, path) for path in self.paths for more in other.paths
        )

    def implies(self, other: Predicate) -> bool:
        return all(any(path >= weaker for weaker in other._key) for path in self._key)

    def size(self, truth: Callable[[Value], Size] = Value.as_size) -> Size:
        """1 if it holds and otherwise 0, given the same for each condition."""
        holds: Size = 0
        for path in self.paths:
            flag: Size = 1
            for branch in path:
                flag = select(flag, branch.size(truth), 0)
            holds = maximum(holds, flag)
        return holds

    @property
    def common(self) -> Path:
        """The branches that are taken whenever it holds."""
        return common(self.paths)

    @property
    def operands(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(x for path in self.paths for branch in path for x in branch.operands))


def _refutes(path: Path, other: Path) -> bool:
    """Whether `path` takes the other side of a branch of `other`, which may be one on a flag."""
    taken = set(path)
    opposites = (extended((), [branch.other]) for branch in other)
    return any(opposite is not None and taken.issuperset(opposite) for opposite in opposites)


def common(paths: Sequence[Path]) -> Path:
    shared = frozenset(paths[0]).intersection(*paths[1:]) if paths else frozenset()
    return tuple(branch for path in paths[:1] for branch in path if branch in shared)


def simplest(paths: Iterable[Path]) -> tuple[Path, ...]:
    """Drop each path that another covers, and join the two sides of a branch."""
    pending = list(dict.fromkeys(paths))[::-1]
    if len(pending) < 2:
        return tuple(pending)
    kept: dict[frozenset[Branch], Path] = {}
    completed_by: dict[frozenset[Branch], Path] = {}
    while pending:
        members = frozenset(path := pending.pop())
        if any(members >= other for other in kept):
            continue
        kept = {other: each for other, each in kept.items() if not other >= members} | {members: path}
        pending += [completed_by[members]] if members in completed_by else []
        if path and (sibling := extended(path[:-1], [path[-1].other])) is not None:
            completed_by[frozenset(sibling)] = path[:-1]
            pending += [path[:-1]] if any(other.issubset(sibling) for other in kept) else []
    return tuple(kept.values())


ALWAYS = Predicate([()])
NEVER = Predicate([])


class Flags:
    """Predicates as boolean scalars of the graph. Paths that begin alike share their nodes."""

    def __init__(self, read: Callable[[Value | Size], Value | Size] = lambda condition: condition) -> None:
        self._read = read
        self._true, self._false = constant(True), constant(False)
        self._longer: dict[tuple[Value, Branch], Value] = {}
        self._conditions: dict[Value | Size, Value] = {}

    def condition(self, branch: Branch) -> Value:
        if branch.condition not in self._conditions:
            read = self._read(branch.condition)
            self._conditions[branch.condition] = (
                read if isinstance(read, Value) else cast(from_size(read), BOOL)
            )
        return self._conditions[branch.condition]

    def of_path(self, path: Path) -> Value:
        flag = self._true
        for branch in path:
            if (flag, branch) not in self._longer:
                condition = self.condition(branch)
                last = condition if branch.taken else cond(condition, self._false, self._true)
                self._longer[flag, branch] = last if flag is self._true else cond(flag, last, self._false)
            flag = self._longer[flag, branch]
        return flag

    def of_any(self, paths: Iterable[Path]) -> Value:
        flag = self._false
        for path in paths:
            flag = self.of_path(path) if flag is self._false else cond(flag, self._true, self.of_path(path))
        return flag

    def select(self, path: Path, inside: Value, outside: Value) -> Value:
        """`inside` where all of `path` is taken, and `outside` elsewhere."""
        if len(path) == 1:
            return cond(self.condition(path[0]), *((inside, outside) if path[0].taken else (outside, inside)))
        return cond(self.of_path(path), inside, outside) if path else inside
