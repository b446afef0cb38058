"""Declaring the arguments of a function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scanengine.graph.sizes import Shape, Size, dim
from scanengine.ops.leaves import new_input
from scanengine.tensor._convert import to_dtype
from scanengine.tensor._variable import TensorVariable

DeclaredShape = Sequence[int | str | None]


def declared(shape: DeclaredShape) -> Shape:
    """Sizes for a shape whose dims are each an int, a name or None."""
    if not isinstance(shape, tuple | list):
        raise TypeError(f"a shape is a tuple of ints, names and Nones, not {shape!r}")

    def size(entry: Any) -> Size:
        if entry is None or isinstance(entry, str):
            return dim(entry).size
        if isinstance(entry, bool) or not hasattr(entry, "__index__"):
            raise TypeError(f"a dim is an int, a name or None, not {entry!r}")
        if (number := operator.index(entry)) < 0:
            raise ValueError(f"a dim cannot be {number}; write None for one that is not known")
        return number

    return tuple(map(size, shape))


def tensor(name: str | None = None, *, shape: DeclaredShape, dtype: Any = None) -> TensorVariable:
    """An input. Each dim is an int, a name (dims of one name must be equal) or None.

    >>> T.tensor("x", shape=("T", None, 64))
    <x: float32, shape ('T', None, 64)>
    """
    if isinstance(name, np.ndarray | list):
        raise TypeError("T.tensor declares an input, and takes its name; for values use T.as_tensor")
    return TensorVariable(new_input(to_dtype(dtype), declared(shape), None if name is None else str(name)))


def _of_rank(title: str, ndim: int) -> Callable[..., TensorVariable]:
    def declare(
        name: str | None = None, dtype: Any = None, *, shape: DeclaredShape | None = None
    ) -> TensorVariable:
        result = tensor(name, shape=(None,) * ndim if shape is None else shape, dtype=dtype)
        if result.ndim != ndim:
            raise ValueError(f"the shape of a {title} has {ndim} dim(s), so it cannot be {shape}")
        return result

    declare.__name__ = declare.__qualname__ = title
    declare.__doc__ = f"An input with {ndim} axes, of any lengths unless `shape` declares them."
    return declare


scalar = _of_rank("scalar", 0)
vector = _of_rank("vector", 1)
matrix = _of_rank("matrix", 2)
tensor3 = _of_rank("tensor3", 3)
tensor4 = _of_rank("tensor4", 4)
tensor5 = _of_rank("tensor5", 5)
