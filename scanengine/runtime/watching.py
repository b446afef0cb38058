"""Noticing that an object which a trace has read, such as a module, has changed since.

Note [Watched objects]
    While a function is traced, each attribute that it reads from a `Watched` object is logged. The trace
    is valid for as long as those attributes hold equal values, also inside lists, dicts and plain objects
    such as a configuration. Attributes that it never read may change freely.

    A trace does not depend on its own side effects, or it would never be valid twice: not on an attribute
    that it set before it read it, nor on one that it left with a value that it never read, as a counter.
"""

from __future__ import annotations

import argparse
import inspect
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from scanengine.runtime.static import Unique, static_key
from scanengine.sampling.stream import RandomStream
from scanengine.tensor._pytrees import Opaque
from scanengine.tensor._shared import SharedVariable

_END = object()
"""Follows the items of each container, so that a flat list shows where one has grown or shrunk."""
_MISSING = object()
_SCALARS = (int, float, complex, str, bytes, range, np.generic, np.dtype, types.MethodType)
"""What is compared by value. Everything else is compared by identity."""


class Watched(Unique, Opaque):
    """A base for objects whose attributes `jit` follows, as it does those of an ``nn.Module``.

    A function is traced again when an attribute that it read has changed. To read the object's ``vars``
    is to read which watched objects, shared variables and random streams it holds.
    """

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattribute__(self, name: str) -> Any:
            if (log := _log.get()) is None:
                return object.__getattribute__(self, name)
            log.read(self, name)
            had_its_own = name in _attributes(self)
            value = object.__getattribute__(self, name)
            if not had_its_own and name in _attributes(self):  # a cached property has just stored it
                log.read(self, name)
            return value

        def __setattr__(self, name: str, value: Any) -> None:
            if (log := _log.get()) is not None:
                log.write(self, name)
            super().__setattr__(name, value)


Watched.__module__ = "scanengine"


class _Contents(NamedTuple):
    """A value, flattened."""

    leaves: list[Any]
    views: list[Iterable[Any]]
    """Of the containers that the leaves were found in. They show later changes."""

    def equals(self, other: _Contents) -> bool:
        return len(self.leaves) == len(other.leaves) and all(map(_is_same, self.leaves, other.leaves))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, _SCALARS) and type(a) is type(b) and static_key(a) == static_key(b))


def _contents(value: Any) -> _Contents:
    leaves, views, pending, opened = [], [], [value], set()
    while pending:
        x = pending.pop()
        inside = [] if id(x) in opened else _views_of(x)
        leaves.append(type(x) if inside and isinstance(x, list | tuple | dict | set | frozenset) else x)
        if inside:
            pending += [_END, *itertools.chain(*inside)]
            if not isinstance(x, tuple | frozenset):  # which cannot change, nor close a cycle alone
                opened.add(id(x))
                views += inside
    return _Contents(leaves, views)


def _views_of(x: Any) -> list[Iterable[Any]]:
    if isinstance(x, dict):
        return [x, x.values()]
    if isinstance(x, list | tuple | set | frozenset | deque):
        return [x]
    return [vars(x).values()] if _is_record(x) else []


def _is_record(x: Any) -> bool:
    """Whether `x` is plain data of the user's, as a configuration is."""
    if isinstance(x, types.SimpleNamespace | argparse.Namespace):
        return True
    package = type(x).__module__.partition(".")[0]
    if isinstance(x, Watched) or package == "scanengine" or package in sys.stdlib_module_names:
        return False
    return hasattr(x, "__dict__") and not callable(x) and not hasattr(type(x), "__array__")


def _attributes(owner: Watched) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return attributes


def _peek(owner: Watched, name: str) -> _Contents:
    """What an attribute holds, without running any of the owner's code."""
    if name == "__dict__":
        return _contents(tuple(item for item in _attributes(owner).items() if _holds_state(item[1])))
    return _contents(inspect.getattr_static(owner, name, _MISSING))


def _holds_state(value: Any) -> bool:
    return any(issubclass(type(x), Watched | SharedVariable | RandomStream) for x in _contents(value).leaves)


class _AttributeRead(NamedTuple):
    owner: Watched
    name: str
    contents: _Contents


class Log:
    """The accesses of one trace, by the owner's id and the attribute's name."""

    def __init__(self) -> None:
        self._reads: dict[tuple[int, str], list[_AttributeRead]] = {}
        self._set_first: dict[tuple[int, str], Watched] = {}

    def read(self, owner: Watched, name: str) -> None:
        if name != "__class__" and (id(owner), name) not in self._set_first:
            reads = self._reads.setdefault((id(owner), name), [])
            with _logging_to(None):
                contents = _peek(owner, name)
            if not reads or not reads[-1].contents.equals(contents):
                reads.append(_AttributeRead(owner, name, contents))

    def write(self, owner: Watched, name: str) -> None:
        if (id(owner), name) not in self._reads:
            self._set_first[id(owner), name] = owner

    def snapshot(self) -> Snapshot | None:
        """What the finished trace depends on. None if that is nothing."""
        kept = []
        for reads in self._reads.values():
            now = _peek(reads[0].owner, reads[0].name)
            kept += [read for read in reads if read.contents.equals(now)][:1]
        return Snapshot(kept) if kept else None


_log: ContextVar[Log | None] = ContextVar("log", default=None)


@contextmanager
def _logging_to(log: Log | None) -> Iterator[None]:
    token = _log.set(log)
    try:
        yield
    finally:
        _log.reset(token)


@contextmanager
def watching() -> Iterator[Log]:
    with _logging_to(log := Log()):
        yield log


class Snapshot:
    """The attributes that a trace read, with the values that it saw."""

    def __init__(self, reads: list[_AttributeRead]) -> None:
        self._reads = reads
        self._views_and_items: tuple[list[Iterable[Any]], list[Any]] = ([[None]], [_MISSING])

    def is_untouched(self) -> bool:
        """Whether every object is the very one that `is_current` last found in its place. It is quick."""
        views, items = self._views_and_items
        return all(map(operator.is_, itertools.chain.from_iterable(views), items))

    def changes(self) -> list[str]:
        """The attributes that have other values by now, as ``Class.name``."""
        changed = (read for read in self._reads if not _peek(read.owner, read.name).equals(read.contents))
        return [type(x).__name__ + ("" if name == "__dict__" else f".{name}") for x, name, _ in changed]

    def is_current(self) -> bool:
        """Whether every attribute has a value equal to the one that the trace saw."""
        found: dict[int, Iterable[Any]] = {}
        for owner, name, contents in self._reads:
            if not (now := _peek(owner, name)).equals(contents):
                return False
            found |= {id(each): vars(each).values() for each in _classes_with_data(owner, name)}
            found |= {id(view): view for view in now.views} | {id(owner): _attributes(owner).values()}
        views = [each for view in found.values() for each in (view, (_END,))]
        self._views_and_items = views, list(itertools.chain.from_iterable(views))
        return True


def _classes_with_data(owner: Watched, name: str) -> list[type]:
    """The class that gives `owner` the plain attribute `name`, if one does."""
    classes = [] if name in _attributes(owner) else [cls for cls in type(owner).__mro__ if name in vars(cls)]
    return [cls for cls in classes[:1] if not hasattr(vars(cls)[name], "__get__")]
