"""Checks on what users pass to layers."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T


def count(name: str, value: Any, *, at_least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := int(value)) < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {number}")
    return number


def fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def parameter_dtype(dtype: Any) -> str:
    name: str = np.dtype(se.config.floatX if dtype is None else dtype).name
    if name not in ("bfloat16", "float16", "float32", "float64"):
        raise TypeError(f"parameters are bfloat16, float16, float32 or float64, not {name}")
    return name


def integers(name: str, value: Any) -> T.TensorVariable:
    variable = T.as_tensor(value)
    if "int" not in variable.dtype:
        raise TypeError(f"{name} must be integers, not {variable.dtype}")
    return variable


def non_negative(name: str, value: float) -> float:
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more, not {value!r}")
    return float(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} cannot be {value!r}; the choices are {', '.join(map(repr, choices))}")
    return str(value)


def per_axis(name: str, value: Any, axes: int, *, at_least: int = 1) -> tuple[int, ...]:
    """One integer for each of `axes`, from that many or from one."""
    items = list(value) if isinstance(value, tuple | list) else [value]
    if len(items) not in (1, axes):
        raise ValueError(f"{name} must be one integer or {axes} of them, not {value!r}")
    return tuple(count(name, item, at_least=at_least) for item in items) * (axes // len(items))


def is_float(x: Any) -> bool:
    """For a variable or an array. NumPy's own tests do not count bfloat16."""
    return "float" in x.dtype.name


def is_half(x: T.TensorVariable) -> bool:
    """Whether `x` holds floats that are too narrow to accumulate in."""
    return is_float(x) and np.dtype(x.dtype).itemsize < 4


def widened(x: T.TensorVariable) -> T.TensorVariable:
    """`x` in at least float32, for work of several steps that should be rounded only once."""
    return x.astype("float32") if is_half(x) else x


@contextmanager
def noted(
    advice: str, errors: tuple[type[Exception], ...] = (se.ShapeError, TypeError, AttributeError)
) -> Iterator[None]:
    """Add `advice` to an error that says the arguments of what runs inside do not fit."""
    try:
        yield
    except errors as error:
        error.add_note(advice)
        raise
