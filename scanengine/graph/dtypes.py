"""The dtypes, one row each. Ask here, and not `dtype.kind`, which calls bfloat16 a void."""

from __future__ import annotations

import functools
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL, INDEX = np.dtype("bool"), np.dtype("int64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
_TWO_BYTES = np.dtype("uint16")


class Category(Enum):
    """The values are the letters that NumPy has for its own dtypes."""

    BOOL = "b"
    SIGNED = "i"
    UNSIGNED = "u"
    FLOAT = "f"


class DTypeInfo(NamedTuple):
    category: Category
    storage: DType
    """What generated code declares an element in memory to be."""
    compute: DType
    """What arithmetic runs in, and what sums and products accumulate in."""
    digits: int
    """It holds every whole number of so many bits."""
    least: float
    most: float
    """The finite range."""
    finest: float = 1
    """The least positive number."""


def _integer(dtype: DType) -> DTypeInfo:
    limits = np.iinfo(dtype)
    return DTypeInfo(Category(dtype.kind), dtype, dtype, limits.max.bit_length(), limits.min, limits.max)


def _float(limits: np.finfo[Any], storage: DType, compute: DType) -> DTypeInfo:
    ends = map(float, (limits.min, limits.max, limits.smallest_subnormal))
    return DTypeInfo(Category.FLOAT, storage, compute, limits.nmant + 1, *ends)


DTYPES: dict[DType, DTypeInfo] = {}
FLOATS, SIGNED, INTEGERS = set[DType](), set[DType](), set[DType]()
STORAGE_ONLY = set[DType]()
"""These can be loaded, stored and cast. Arithmetic widens them first, and rounds its result."""


def _enter(dtype: DType, row: DTypeInfo) -> DType:
    for members, belongs in [
        (FLOATS, row.category is Category.FLOAT),
        (SIGNED, row.category is Category.SIGNED),
        (INTEGERS, row.category in (Category.SIGNED, Category.UNSIGNED)),
        (STORAGE_ONLY, row.compute != dtype),
    ]:
        members.update([dtype] * belongs)
    DTYPES[dtype] = row
    return dtype


_enter(BOOL, DTypeInfo(Category.BOOL, np.dtype("uint8"), BOOL, 1, 0, 1))
for _dtype in (np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)):
    _enter(_dtype, _integer(_dtype))
_enter(FLOAT16, _float(np.finfo(FLOAT16), _TWO_BYTES, FLOAT32))
_enter(FLOAT32, _float(np.finfo(FLOAT32), FLOAT32, FLOAT32))
_enter(FLOAT64, _float(np.finfo(FLOAT64), FLOAT64, FLOAT64))


@functools.cache
def bfloat16() -> DType:
    """It enters the table when it is first met, because ``ml_dtypes`` is slower to import than all of us."""
    import ml_dtypes

    dtype = np.dtype(ml_dtypes.bfloat16)
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return _enter(dtype, _float(limits, _TWO_BYTES, FLOAT32))


def named(name: str) -> DType:
    return bfloat16() if name == "bfloat16" else np.dtype(name)


def compute_dtype(dtype: DType) -> DType:
    return DTYPES[dtype].compute


def as_float(dtype: DType) -> DType:
    """`dtype` if it is a float, and otherwise the narrowest of float32 and float64 that NumPy finds safe."""
    return dtype if dtype in FLOATS else np.promote_types(dtype, FLOAT32)


def category_of(dtype: DType) -> Category | None:
    """For a user's data, which may have any byte order or width. None if it holds no real numbers."""
    if dtype in DTYPES:
        return DTYPES[dtype].category
    if dtype.name == "bfloat16":
        return DTYPES[bfloat16()].category
    return Category(dtype.kind) if dtype.kind in "biuf" else None


def integer_range(dtype: DType) -> tuple[int, int]:
    """The integers that `dtype` takes without wrapping around, or rounding to an infinity."""
    row = DTYPES[dtype]
    if row.category is not Category.FLOAT:
        return int(row.least), int(row.most)
    limit = int(row.most) + (1 << (int(row.most).bit_length() - row.digits - 1)) - 1
    return -limit, limit
