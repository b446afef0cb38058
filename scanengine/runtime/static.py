"""Keys for Python values that a trace was made for."""

from __future__ import annotations

import dataclasses
import decimal
from collections.abc import Hashable, Mapping, Set
from typing import Any

import numpy as np


class Unique:
    """A base for objects that share no trace with another, whatever their `==` says."""


@dataclasses.dataclass(frozen=True)
class _Identity:
    address: int
    kept_alive: object = dataclasses.field(compare=False)


def static_key(value: Any, name: str = "") -> Hashable:
    """Tells apart, at any depth, what only Python counts as equal: 1, 1.0 and True; 0.0 and -0.0.

    Raises
    ------
    TypeError
        If `value`, the argument `name`, is not hashable. Lists count as hashable.
    """
    if isinstance(value, Unique):
        return _Identity(id(value), value)
    if isinstance(value, tuple | list):
        return type(value), *(static_key(item, name) for item in value)
    if isinstance(value, float | complex | np.inexact):
        return _spelling(value, ())  # without the value, since NaN is not equal to itself
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"the static argument `{name}` must be hashable, and a {type(value).__name__} is not"
        ) from None
    key: tuple[Any, Any] = (_spelling(value, ()), value)
    return key


def _spelling(x: Any, above: tuple[int, ...]) -> Hashable:
    """The type of `x` and of all its parts, with the digits of its numbers. `above` stops cycles."""
    kind: Any = type(x)
    if kind in (int, bool, str, bytes):
        return kind, x
    if isinstance(x, float | complex | np.generic | decimal.Decimal | range):
        return kind, x.tobytes() if isinstance(x, np.generic) else repr(x)
    if isinstance(x, Unique):
        return id(x)
    if id(x) in above:
        return None
    parts = (_spelling(part, (*above, id(x))) for part in _parts(x))
    return kind, frozenset(parts) if isinstance(x, Set) else tuple(parts)


def _parts(x: Any) -> list[Any]:
    """What equality may look at. An object that is equal only to itself has no such parts."""
    kind: Any = type(x)
    if kind.__eq__ is object.__eq__:
        return []
    if isinstance(x, Mapping):
        return list(x.items())
    if isinstance(x, tuple | list | Set):
        return list(x)
    if isinstance(x, slice):
        return [x.start, x.stop, x.step]
    if dataclasses.is_dataclass(x):
        return [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    return [object.__getstate__(x)]  # its attributes and slots
