"""Locks that a child of `fork` does not inherit from threads that it does not have."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    _locks.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # nobody has it, or this thread does and will release it
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` does


os.register_at_fork(after_in_child=_free_locks)


class cached_property(Generic[_Value]):
    """Python 3.11's holds one lock for all instances while it computes."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
