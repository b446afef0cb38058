"""Checking arrays against the dtypes and shapes that were declared for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scanengine.graph.dtypes import FLOATS, SIGNED, Category, category_of
from scanengine.graph.node import Array, Value
from scanengine.graph.origin import Origin, inherit
from scanengine.graph.sizes import Atom, Shape, as_atom
from scanengine.ops.leaves import new_input
from scanengine.shapecheck.data import DataError, read_array
from scanengine.shapecheck.faults import Code, Failure, Obligation
from scanengine.shapecheck.report import error_for

_TAKERS = {int: SIGNED | FLOATS, float: FLOATS}


class Declaration(NamedTuple):
    value: Value
    """An input, each of whose sizes is an int or a dim."""
    title: str
    """What messages call it, such as ``argument `x```."""


def to_array(given: Any, declaration: Declaration, *, allow_downcast: bool) -> Array:
    """`given` as an aligned row-major array of the declared dtype, copied only if it must be."""
    dtype = declaration.value.dtype
    if (
        type(given) in (int, float)
        and dtype.itemsize >= 4
        and abs(given) < 2**31
        and dtype in _TAKERS[type(given)]
    ):
        return np.array(given, dtype)  # the usual learning rate or count, which needs none of the care below
    is_python = type(given) in (bool, int, float, list, tuple, range)
    try:
        takes_dlpack = not isinstance(given, np.ndarray) and hasattr(given, "__dlpack__")
        array = np.from_dlpack(given) if takes_dlpack else read_array(given, declaration.title)
    except DataError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise TypeError(f"{declaration.title} is not an array: {error}") from None
    if not category_of(array.dtype):
        kind = f"an array of {array.dtype}" if isinstance(given, np.ndarray) else repr(given)[:60]
        raise TypeError(f"{declaration.title} must hold {dtype} numbers, but is {kind}")
    with np.errstate(all="ignore"):
        result = np.require(array, dtype, ["C", "A", "E"])
    if (
        allow_downcast
        or np.can_cast(array.dtype, dtype)
        or (is_python and (dtype in FLOATS or not array.size))
    ):
        return result
    if is_python and category_of(array.dtype) is not Category.FLOAT:
        if np.array_equal(result, array):
            return result
        raise TypeError(f"{declaration.title} has integers that do not fit {dtype}")
    raise TypeError(
        f"{declaration.title} is declared {dtype}, and {array.dtype} does not cast to that safely; "
        f"convert it with .astype('{dtype}'), or pass allow_input_downcast=True to the function"
    )


def bind_dims(
    declarations: Sequence[Declaration], shapes: Sequence[tuple[int, ...]], origin: Origin | None = None
) -> dict[Atom, int]:
    """The value of every dim. A fault is blamed on `origin`, or else on the declaration."""
    dims = match_dims(declarations, shapes)
    if isinstance(dims, Failure):
        raise error_for(dims, blamed=origin)
    return dims


def match_dims(
    declarations: Sequence[Declaration], shapes: Sequence[tuple[int, ...]]
) -> dict[Atom, int] | Failure:
    """The value of every dim, or the failure of the first declaration that its shape does not fit."""
    dims: dict[Atom, int] = {}
    binders: dict[Atom, tuple[Value, tuple[int, ...], int]] = {}
    for (value, title), shape in sorted(
        zip(declarations, shapes, strict=True), key=lambda p: p[0].value.node.serial
    ):
        if len(shape) != value.ndim:
            return _failure(title, value, (_as_given(value, shape), value))
        for axis, (size, given) in enumerate(zip(value.shape, shape, strict=True)):
            atom = as_atom(size)
            if atom is None and size != given:
                return _failure(title, value, (_as_given(value, shape), value), (axis, axis), (given, size))
            if atom is not None and dims.setdefault(atom, given) != given:
                first, its_shape, its_axis = binders[atom]
                operands = (_as_given(first, its_shape), _as_given(value, shape))
                return _failure(title, value, operands, (its_axis, axis), (given, size))
            if atom is not None:
                binders.setdefault(atom, (value, shape, axis))
    return dims


def _failure(
    title: str, declared: Value, operands: tuple[Value, ...], axes: tuple[int, ...] = (), details: Shape = ()
) -> Failure:
    return Failure(
        Obligation(Code.ARGUMENT, title, axes), operands, details, declared.node.origin, "preflight"
    )


def _as_given(value: Value, shape: tuple[int, ...]) -> Value:
    with inherit(value.node.origin):
        return new_input(value.dtype, shape, value.name)
