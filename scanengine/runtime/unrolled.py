"""Noticing a long recurrence that a Python loop has unrolled into the graph."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from scanengine.graph.node import Node, Value
from scanengine.graph.walk import ancestors
from scanengine.tensor._narrowing import warn

_MOST_STEPS = 250


def warn_if_unrolled(roots: Sequence[Value]) -> None:
    """The sign is that a chain of dependences leaves one call in the source and returns to it, many times.

    So a loop over independent work does not count, nor does one call that makes many nodes.
    """
    chain = _longest_chain(roots)
    if len(chain) <= _MOST_STEPS:
        return
    visits = Counter(origin for origin, _ in itertools.groupby(node.origin for node in chain))
    [(origin, count)] = visits.most_common(1)
    if count > _MOST_STEPS:
        warn(
            f"a Python loop has unrolled the work at {origin.where()} more than {_MOST_STEPS} times, and the "
            "time to compile it grows with every step; se.scan and se.recur compile the step once"
        )


def _longest_chain(roots: Sequence[Value]) -> list[Node]:
    """From its end to its start."""
    depth: dict[Node | None, int] = {None: 0}
    before: dict[Node, Node | None] = {}
    for node in ancestors(roots, bodies=True):
        sources = [x.node for x in (*node.operands, *node.op.body())]
        before[node] = deepest = max(sources, key=depth.__getitem__, default=None)
        depth[node] = depth[deepest] + 1
    chain, last = [], max(depth, key=depth.__getitem__)
    while last is not None:
        chain.append(last)
        last = before[last]
    return chain
