"""Calling on arrays what was written for symbolic values."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T

_HOLE = object()
"""Where an array stood among the arguments."""


class Eager:
    """`jit`, but a list of numbers is one array, and booleans, strings and None stay Python values."""

    def __init__(self) -> None:
        self._jitted: dict[Hashable, Callable[..., Any]] = {}

    def call(
        self, fn: Callable[..., Any], arguments: Any, *, device: str | None = None, context: Hashable = None
    ) -> Any:
        """``fn(*args, **kwargs)`` for `arguments`, that pair. `context` tells one `fn` from another."""
        if any(isinstance(leaf, T.TensorVariable) for leaf in leaves(arguments)):
            args, kwargs = _map(lambda x: T.as_tensor(x) if isinstance(x, np.ndarray) else x, arguments)
            return fn(*args, **kwargs)
        if (key := (context, device)) not in self._jitted:
            self._jitted[key] = se.jit(functools.partial(_call_filled, fn), device=device, static="template")
        arrays = (_as_array(x) for x in leaves(arguments) if _is_array(x))
        return self._jitted[key](_template(arguments), *arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Eager, ()


def declared(arguments: Any) -> Any:
    """`arguments`, with a symbolic input of the same shape and dtype for each array."""

    def like(x: Any) -> T.TensorVariable:
        array = _as_array(x) if hasattr(x, "shape") or isinstance(x, list) else np.asarray(x)
        return T.tensor(shape=tuple(array.shape), dtype=str(array.dtype).removeprefix("torch."))

    return _map(lambda x: like(x) if _is_array(x) and not isinstance(x, T.TensorVariable) else x, arguments)


def _call_filled(fn: Callable[..., Any], template: Any, *arrays: T.TensorVariable) -> Any:
    args, kwargs = _filled(template, iter(arrays))
    for name, given in inspect.signature(fn).bind(*args, **kwargs).arguments.items():
        _name_leaves(given, name)
    return fn(*args, **kwargs)


def _name_leaves(nest: Any, name: str) -> None:
    """For shape errors."""
    if isinstance(nest, T.TensorVariable):
        nest.name = name
    elif _is_nest(nest):
        for key, item in _items(nest):
            _name_leaves(item, f"{name}[{key!r}]")


def _items(nest: Any) -> Iterable[tuple[Any, Any]]:
    return nest.items() if isinstance(nest, dict) else enumerate(nest)


def _is_numbers(x: Any) -> bool:
    if isinstance(x, list):
        return bool(x) and all(isinstance(item, bool) or _is_numbers(item) for item in x)
    return isinstance(x, int | float | np.generic) and not isinstance(x, bool)


def _is_array(x: Any) -> bool:
    return _is_numbers(x) or any(
        hasattr(x, protocol) for protocol in ("__array__", "__dlpack__", "__cuda_array_interface__")
    )


def _as_array(x: Any) -> Any:
    if not isinstance(x, list):
        return x
    array = np.asarray(x)
    return array.astype(se.config.floatX) if array.dtype.kind == "f" else array


def _is_nest(x: Any) -> bool:
    return isinstance(x, tuple | list | dict) and not _is_numbers(x)


def leaves(nest: Any) -> Iterator[Any]:
    if not _is_nest(nest):
        yield nest
        return
    for item in nest.values() if isinstance(nest, dict) else nest:
        yield from leaves(item)


def _map(change: Callable[[Any], Any], nest: Any) -> Any:
    if not _is_nest(nest):
        return change(nest)
    if isinstance(nest, dict):
        return {key: _map(change, item) for key, item in nest.items()}
    return getattr(nest, "_make", type(nest))(_map(change, item) for item in nest)


def _template(nest: Any) -> Hashable:
    """All of `nest` but its arrays, in tuples."""
    if not _is_nest(nest):
        return _HOLE if _is_array(nest) else (None, nest)
    return type(nest), *((key, _template(item)) for key, item in _items(nest))


def _filled(template: Any, arrays: Iterator[T.TensorVariable]) -> Any:
    if template is _HOLE:
        return next(arrays)
    kind, *items = template
    if kind is None:
        return items[0]
    filled = {key: _filled(item, arrays) for key, item in items}
    return filled if issubclass(kind, dict) else getattr(kind, "_make", kind)(filled.values())
