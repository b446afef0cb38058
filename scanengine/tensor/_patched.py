"""An array with a change that has been decided on, and is made when the array is next needed.

Note [Updates in place]
    A call never writes to the array of a shared variable. It commits by giving each storage a new
    object, all in one step, so a call that fails or is interrupted has changed nothing.

    For an update of a small part, that object is a `Patched`: the old array, and what to write over
    it. The next reader does the writing, in place unless someone still holds the old array. A patch
    may be applied twice, so after Ctrl-C in the middle of one the next reader simply starts again.

    A program that itself reads the new value must write it while it runs. It is given a spare
    array, equal to the variable's. If the call succeeds the two change places, and the old one,
    patched, is the next spare. If it fails, the spare is dropped.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scanengine._locks import new_lock
from scanengine.perform import Allocation


class Patch(NamedTuple):
    write: Callable[[Any], None]
    """Changes an array in place. The outcome is the same if an earlier attempt got part of the way."""
    copy: Callable[[Any], Any]
    """Copies an array, on the device where it is."""


class Patched:
    def __init__(self, array: Any, patch: Patch | None, spare: Patched | None = None) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.spare = spare
        """The same value in memory of its own, which the next update may take."""
        self._holder = [array]
        self._patch = patch
        self._writing = new_lock()

    def settled(self) -> Any:
        """The array, with the patch written."""
        with self._writing:
            if (patch := self._patch) is not None:
                if not is_private(self._holder, 0):
                    self._holder[0] = patch.copy(self._holder[0])
                patch.write(self._holder[0])
                self._patch = None
            return self._holder[0]

    def has_settled_as(self, array: Any) -> bool:
        return self._patch is None and self._holder[0] is array


def settled(array: Any) -> Any:
    return array.settled() if isinstance(array, Patched) else array


def _references(holder: list[Any], at: int) -> int:
    return sys.getrefcount(holder[at])


_ALONE = _references([object()], 0)


def is_private(holder: list[Any], at: int, others: int = 0) -> bool:
    """Whether only `holder`, and so many `others`, can reach the memory of ``holder[at]``."""
    if _references(holder, at) > _ALONE + others:  # a view counts, since it refers to its base
        return False
    array = holder[at]
    if not isinstance(array, np.ndarray):
        return True  # a variable's array on a GPU is never the user's
    base: object = array.base
    return array.flags.writeable and (array.flags.owndata or isinstance(base, Allocation))
