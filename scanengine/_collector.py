"""Putting off Python's full garbage collections while a graph is built or compiled.

Each one walks every node so far and frees few of them: a third of a large graph's compile time.
Young objects are still collected.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_DELAY = 1 << 24
"""Added to the threshold of the oldest generation."""


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Where uses overlap, in one thread or in several, the first to begin decides when it ends."""
    young, middle, old = gc.get_threshold()
    if old >= _DELAY:
        yield
        return
    try:
        gc.set_threshold(young, middle, old + _DELAY)
        yield
    finally:
        _resume()


def _resume() -> None:
    young, middle, old = gc.get_threshold()
    if _DELAY <= old < 2 * _DELAY:
        gc.set_threshold(young, middle, old - _DELAY)


os.register_at_fork(after_in_child=_resume)  # the thread that would have done it may not be in the child
