"""Values that no derivative looks behind, for the time being."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from scanengine.graph.node import Value

_held: ContextVar[frozenset[Value]] = ContextVar("held", default=frozenset())


def held_values() -> frozenset[Value]:
    return _held.get()


@contextmanager
def holding(values: Iterable[Value]) -> Iterator[None]:
    """A derivative taken in the block treats `values` as inputs. One taken later flows through them."""
    token = _held.set(_held.get().union(values))
    try:
        yield
    finally:
        _held.reset(token)
