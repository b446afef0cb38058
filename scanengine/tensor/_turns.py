"""Taking turns at shared variables, so that calls from several threads act as if made one by one.

Whoever would write a variable joins one queue, and waits for each earlier turn that writes what
it touches or reads what it writes. That is a lock for each variable, which readers share. Nobody
waits for a later turn, so there is no deadlock, and a turn costs the same for any number of variables.

A call that writes nothing needs no turn: it sees all of another call's updates, or none.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.05


class Claim(NamedTuple):
    writes: frozenset[object]
    reads: frozenset[object] = frozenset()

    def conflicts_with(self, other: Claim) -> bool:
        return not (
            self.writes.isdisjoint(other.writes)
            and self.writes.isdisjoint(other.reads)
            and self.reads.isdisjoint(other.writes)
        )


_queue: dict[threading.RLock, tuple[Claim, int]] = {}
"""Oldest first: the lock that each turn holds until it is over, with its claim and its thread."""


def in_turn(claim: Claim, work: Callable[..., _Result], *args: Any) -> _Result:
    """``work(*args)``, once every earlier turn that conflicts with `claim` is over."""
    lock, thread = threading.RLock(), threading.get_ident()
    with lock:  # which Ctrl-C cannot leave held, as it could a context manager written in Python
        try:
            _queue[lock] = claim, thread
            if len(_queue) > 1:
                _wait(lock, claim, thread)
            return work(*args)
        finally:
            _queue.pop(lock, None)


def _wait(own: threading.RLock, claim: Claim, thread: int) -> None:
    for lock, (other, owner) in _queue.copy().items():
        # A signal handler may run inside a turn of its own thread, for which the later ones are waiting.
        if lock is own or (owner == thread and lock._is_owned()):  # type: ignore[attr-defined]
            return
        # A library may have told the system to resume waits after a signal, which would hide Ctrl-C.
        while claim.conflicts_with(other) and lock in _queue:
            if lock.acquire(timeout=_POLL_SECONDS):
                lock.release()
                break


os.register_at_fork(after_in_child=_queue.clear)
