"""The memory of the loop IR's interpreter, which checks every access."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from scanengine.graph.dtypes import FLOATS
from scanengine.graph.node import Array, DType


class OutOfBounds(AssertionError):
    """A fault of the engine, never of the user's program."""


class Pointer(NamedTuple):
    """A place in a flat array. Indices count from it, and must land in the array."""

    array: Array
    offset: int = 0

    def moved(self, by: int) -> Pointer:
        return Pointer(self.array, self.offset + by)

    def read(self, index: int | Array) -> Any:
        return self.array[self._checked(index, "read")]

    def write(self, index: int | Array, value: Any) -> None:
        self.array[self._checked(index, "write")] = value

    def _checked(self, index: int | Array, access: str) -> int | Array:
        index = index + self.offset
        ends = [index] if isinstance(index, int) else [index.min(), index.max()] if index.size else []
        for end in ends:
            if not 0 <= end < self.array.size:
                raise OutOfBounds(f"a {access} of element {end} of an array of {self.array.size}")
        return index


def uninitialised(dtype: DType, count: int) -> Pointer:
    """New memory, in which floats are NaN, so that a result shows if it was read before it was written."""
    return Pointer(np.full(count, np.nan if dtype in FLOATS else 99, dtype))
