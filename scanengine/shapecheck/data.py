"""Reading a user's data as a NumPy array, without losing what `np.asarray` would drop in silence."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from scanengine.graph.dtypes import Category, category_of
from scanengine.graph.node import Array
from scanengine.graph.printing import listed

_NUMBERS = frozenset([bool, int, float, *np.sctypeDict.values()])
_MAX_COLUMNS = 4


class DataError(TypeError):
    """Data that NumPy would turn into an array, but not into the numbers that were meant."""


def read_array(given: Any, title: str, dtype: Any = None) -> Array:
    """``np.asarray(given, dtype)``. `title` is what a `DataError` calls it."""
    refuse_masked(given, title)
    try:
        array: Array = np.asanyarray(given, dtype)
    except (TypeError, ValueError):
        _refuse_columns(given, title)
        raise
    if array is not given:
        refuse_masked(array, title)  # the variables of a netCDF file, for one, convert to masked arrays
    if not category_of(array.dtype):
        _refuse_columns(given, title)
    return np.asarray(array)


def refuse_masked(given: Any, title: str) -> None:
    if _has_masked(given):
        raise DataError(
            f"{title} has masked elements, whose hidden values would be read as data; "
            "pass `x.filled(value)`, and `np.ma.getmaskarray(x)` beside it if the mask matters"
        )


def _has_masked(given: Any) -> bool:
    if isinstance(given, list | tuple | deque):
        return not _NUMBERS.issuperset(map(type, given)) and any(map(_has_masked, given))
    is_subclass = type(given) is not np.ndarray and isinstance(given, np.ndarray)
    return bool(is_subclass and category_of(given.dtype) and np.any(getattr(given, "mask", False)))


def _refuse_columns(table: Any, title: str) -> None:
    """If `table` is like a DataFrame or a Series, name the columns that keep it from being numbers."""
    if hasattr(table, "to_frame") and getattr(table, "ndim", None) == 1:
        table = table.to_frame()
    if not (hasattr(table, "columns") and hasattr(table, "dtypes")):
        return
    columns = list(zip(table.columns, table.dtypes, strict=True))
    odd = [(name, dtype) for name, dtype in columns if not _category(dtype)]
    odd = odd or [
        (name, dtype) for name, dtype in columns if _category(dtype) is Category.BOOL
    ]  # beside numbers
    if odd:
        named = [f"column {name!r} is {dtype}" for name, dtype in odd[:_MAX_COLUMNS]]
        more = [f"{len(odd) - _MAX_COLUMNS} more are no plain numbers"] * (len(odd) > _MAX_COLUMNS)
        raise DataError(
            f"{title} is not an array of numbers, because {listed(named + more)}; "
            f"drop such a column, or convert it, as with `.astype({{{odd[0][0]!r}: 'float32'}})` "
            "once it has no missing values, or by counting a date in days"
        )


def _category(dtype: Any) -> Category | None:
    return category_of(dtype) if isinstance(dtype, np.dtype) else None
