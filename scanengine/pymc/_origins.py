"""The user's lines behind PyTensor's nodes, kept through its rewrites."""

from __future__ import annotations

import linecache
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.features import Feature
from pytensor.graph.traversal import toposort

from scanengine._frontend import Frame, Origin, inherit, is_library

Trace = tuple[tuple[str, int, str], ...]
"""The file, line and function of each call, outermost first."""

_HERE = os.path.dirname(__file__) + os.sep


def trace_of(x: Variable, *, or_library: bool = False) -> Trace:
    """Where `x` was made. PyTensor records only the last few calls, which may all be a library's."""
    for frames in getattr(x.tag, "trace", ()):
        # A call that leads through this package asked for the log-density, and did not write it.
        start = max((at + 1 for at, frame in enumerate(frames) if frame[0].startswith(_HERE)), default=0)
        if or_library or not all(is_library(frame[0]) for frame in frames[start:]):
            return tuple(tuple(frame[:3]) for frame in frames[start:])
    return ()


def origin_of(node: Apply) -> Trace:
    """Empty inside a Scan, whose step PyTensor keeps without its traces."""
    return getattr(node.tag, "scanengine_origin", ())


def attributed_to(trace: Trace) -> AbstractContextManager[None]:
    """What is made in the block is blamed on `trace`, unless that is empty."""
    calls = [Frame(file, name, line, text=linecache.getline(file, line)) for file, line, name in trace]
    return inherit(Origin(tuple(calls))) if calls else nullcontext()


def mark_origins(terms: Sequence[Variable], defaults: Sequence[Trace]) -> None:
    """Give each node its origin, or if PyMC made it, that of the first term that needs it."""
    for term, default in zip(terms, defaults, strict=True):
        for node in toposort([term]):
            node.tag.scanengine_origin = origin_of(node) or trace_of(node.outputs[0]) or default


class KeepOrigins(Feature):
    """Gives the nodes that a rewrite adds the origin of the node that they replace."""

    def on_change_input(
        self, fgraph: FunctionGraph, node: Apply, at: int, old: Variable, new: Variable, reason: object = None
    ) -> None:
        origin = origin_of(old.owner or node)
        pending = [new]
        while origin and pending:
            if (made := pending.pop().owner) is not None and not origin_of(made):
                made.tag.scanengine_origin = origin
                pending += made.inputs
