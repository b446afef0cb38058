"""Calling on arrays what was written for symbolic values."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.tensor import _pytrees as pytrees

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
        leaves, structure = pytrees.flatten(arguments, _is_leaf)
        if any(isinstance(leaf, T.TensorVariable) for leaf in leaves):
            args, kwargs = pytrees.map_leaves(_as_constant, arguments, _is_leaf)
            return fn(*args, **kwargs)
        if (key := (context, device, structure)) not in self._jitted:
            filled = functools.partial(_call_filled, fn, structure)
            self._jitted[key] = se.jit(filled, device=device, static="template")
        template = tuple(_HOLE if _is_array(x) else x for x in leaves)
        return self._jitted[key](template, *(_as_array(x) for x in leaves if _is_array(x)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Eager, ()


def declared(arguments: Any) -> Any:
    """`arguments`, with a symbolic input of the same shape and dtype for each array."""

    def like(x: Any) -> Any:
        if not _is_array(x) or isinstance(x, T.TensorVariable):
            return x
        array = _as_array(x) if hasattr(x, "shape") or isinstance(x, list) else np.asarray(x)
        return T.tensor(shape=tuple(array.shape), dtype=str(array.dtype).removeprefix("torch."))

    return pytrees.map_leaves(like, arguments, _is_leaf)


def _as_constant(x: Any) -> Any:
    return T.as_tensor(x) if isinstance(x, np.ndarray) else x


def _call_filled(fn: Callable[..., Any], structure: Any, template: Any, *arrays: T.TensorVariable) -> Any:
    """`template` has the leaves of `structure` that are no arrays."""
    pending = iter(arrays)
    args, kwargs = pytrees.unflatten(structure, (next(pending) if x is _HOLE else x for x in template))
    for name, given in inspect.signature(fn).bind(*args, **kwargs).arguments.items():
        leaves, inner = pytrees.flatten(given, _is_leaf)
        for leaf, path in zip(leaves, pytrees.paths(inner, name), strict=True):
            if isinstance(leaf, T.TensorVariable):
                leaf.name = path  # for shape errors
    return fn(*args, **kwargs)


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


def _is_leaf(x: Any) -> bool:
    """A dataclass that holds no array is a Python value here, such as a layer's options."""
    return _is_numbers(x) or (
        dataclasses.is_dataclass(x) and not pytrees.holds(x, lambda y: _is_array(y) and not _is_numbers(y))
    )
