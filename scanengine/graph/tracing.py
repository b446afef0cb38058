"""Which loops' steps are being traced at this moment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from scanengine.graph.node import Value
from scanengine.graph.sizes import Size

MEMBERS = "<vmap>"
"""The name of a loop over the members of a `vmap`."""


class TracedLoop(NamedTuple):
    name: str | None
    step: Value
    length: Size


_loops: ContextVar[tuple[TracedLoop, ...]] = ContextVar("loops", default=())


def traced_loops() -> tuple[TracedLoop, ...]:
    """Outermost first."""
    return _loops.get()


@contextmanager
def tracing(loop: TracedLoop) -> Iterator[None]:
    token = _loops.set((*_loops.get(), loop))
    try:
        yield
    finally:
        _loops.reset(token)
