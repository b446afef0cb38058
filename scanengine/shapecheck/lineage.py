"""What a value is made from, asked while the loops around it are still being traced."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

from scanengine.graph.node import Node, Value
from scanengine.graph.walk import ancestors, by_serial

# Weak on both sides: a source may lead back to its own loop, through the update of a random stream.
_sources: weakref.WeakKeyDictionary[Value, weakref.ref[Value]] = weakref.WeakKeyDictionary()


def mark_source(parameter: Value, source: Value) -> None:
    """Note that a step's `parameter` comes from `source`. No node says so until the loop is closed."""
    _sources[parameter] = weakref.ref(source)


def lineage(roots: Iterable[Value], enter: Callable[[Value], bool] = lambda _: True) -> list[Node]:
    """The ancestors of `roots` as far as `enter` allows, through the states and sequences of open loops."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        nodes = ancestors(pending, lambda value: value.node not in found and enter(value), bodies=True)
        found.update(nodes)
        sources = (_sources[y]() for node in nodes for y in node.outputs if y in _sources)
        pending = [source for source in sources if source is not None]
    return sorted(found, key=by_serial)
