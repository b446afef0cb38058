"""Taking parts of an array along one axis."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from scanengine.graph.dtypes import INTEGERS
from scanengine.graph.sizes import Size, floor_divide
from scanengine.ops.slices import Span, along, take_slice
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, as_tensor, is_sequence, operand, to_axis
from scanengine.tensor._creation import arange
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._shapes import expand_dims, flatten
from scanengine.tensor._variable import TensorVariable


def _at(x: TensorVariable, axis: int, entry: Any) -> TensorVariable:
    return x[(*[slice(None)] * axis, entry)]


@hints_keywords
def split(x: TensorLike, indices_or_sections: Any, axis: int = 0) -> list[TensorVariable]:
    """Cut `x` into a number of equal parts, or before each of a list of positions.

    >>> [part.eval().tolist() for part in T.split(T.arange(6), [1, 4])]
    [[0], [1, 2, 3], [4, 5]]
    """
    x = as_tensor(x)
    value = x._value
    checks = Checks("split", value)
    axis = to_axis(checks, axis, x.ndim)
    if is_sequence(indices_or_sections):
        cuts = itertools.pairwise([None, *indices_or_sections, None])
        return [_at(x, axis, slice(start, stop)) for start, stop in cuts]
    count = operator.index(indices_or_sections)
    if count < 1:
        raise ValueError(f"split needs at least one section, not {count}")
    checks.operation = f"split into {count} equal parts"
    length: Size = floor_divide(value.shape[axis], count)
    checks.equal(value.shape[axis], length * count, Code.SPECIFIED, [axis])
    value = checks.attach(value)
    windows = (along(value.shape, axis, Span(at * length, length)) for at in range(count))
    return [TensorVariable(take_slice(value, window)) for window in windows]


@hints_keywords
def diff(x: TensorLike, n: int = 1, axis: int = -1) -> TensorVariable:
    """Each element along `axis` less the one before it, taken `n` times over.

    >>> T.diff([1, 4, 9, 16], 2).eval().tolist()
    [2, 2]
    """
    result = operand(x)
    axis = to_axis(Checks("diff", result._value), axis, result.ndim)
    if operator.index(n) < 0:
        raise ValueError(f"the order of diff cannot be negative, but is {n}")
    for _ in range(n):
        later, earlier = _at(result, axis, slice(1, None)), _at(result, axis, slice(None, -1))
        result = later ^ earlier if result.dtype == "bool" else later - earlier
    return result


def as_indices(name: str, indices: TensorLike) -> TensorVariable:
    is_empty_list = isinstance(indices, list | tuple) and not indices
    result = as_tensor(np.zeros(0, "int64") if is_empty_list else indices)
    if result._value.dtype not in INTEGERS:
        raise TypeError(f"{name} needs integer indices, not {result.dtype}")
    return result


def specify_indices(
    indices: TensorLike, x: TensorLike, axis: int = 0, *, name: str | None = None, hint: str = ""
) -> TensorVariable:
    """`indices`, checked to be positions on `axis` of `x`. Unlike in indexing, none may be negative.

    An error calls one of them by `name`, such as ``"label"``, and ends with `hint`.
    """
    checked, whole = as_indices("specify_indices", indices), as_tensor(x)._value
    axis = to_axis(Checks("specify_indices", whole), axis, whole.ndim)
    checks = Checks(str(name or "indexing"), whole)
    checks.hint = str(hint)
    checks.in_range(checked.astype("int64")._value, whole.shape[axis], axis, from_end=False)
    return TensorVariable(checks.attach(checked._value))


@hints_keywords
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> TensorVariable:
    """``x[:, ..., indices]`` at `axis`, or without one the elements of the flattened `x`."""
    x = flatten(x) if axis is None else as_tensor(x)
    return _at(x, to_axis(Checks("take", x._value), axis or 0, x.ndim), as_indices("take", indices))


@hints_keywords
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> TensorVariable:
    """From each line of `x` along `axis`, the elements that the matching line of `indices` names.

    >>> T.take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).eval().tolist()
    [[2], [3]]
    """
    whole = flatten(x) if axis is None else as_tensor(x)
    indices = as_indices("take_along_axis", indices)
    checks = Checks("take_along_axis", whole._value, indices._value)
    axis = to_axis(checks, axis or 0, whole.ndim)
    if indices.ndim != whole.ndim:
        checks.refuse(Code.RANK)
    return whole[tuple(indices if each == axis else _positions(whole, each) for each in range(whole.ndim))]


def _positions(x: TensorVariable, axis: int) -> TensorVariable:
    return expand_dims(arange(x.shape[axis]), [each for each in range(x.ndim) if each != axis])
