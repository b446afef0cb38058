"""Reshaping, reordering and joining."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from scanengine.graph import sizes as algebra
from scanengine.graph.node import Value
from scanengine.graph.sizes import Shape, differ, less
from scanengine.ops import movement, slices
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import (
    TensorLike,
    as_tensor,
    begin,
    common_dtype,
    converted,
    finish,
    is_sequence,
    operand,
    to_axes,
    to_axis,
    to_shape,
    to_size,
    to_sizes,
)
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._variable import SymbolicShape, TensorVariable


def shape(x: TensorLike) -> SymbolicShape:
    return as_tensor(x).shape


def specify_shape(x: TensorLike, shape: Any, *, name: str | None = None, hint: str = "") -> TensorVariable:
    """`x`, checked to have `shape`. A dim given as None is left as it is.

    An error calls `x` by `name`, such as ``"the state of MyCell"``, and ends with `hint`.
    """
    checks, value = begin(str(name or "specify_shape"), x)
    checks.hint = str(hint)
    entries = shape if is_sequence(shape) else [shape]
    if len(entries) != value.ndim:
        checks.refuse(Code.RANK, (len(entries),))
    sizes = []
    for axis, (found, entry) in enumerate(zip(value.shape, entries, strict=True)):
        demanded = found if entry is None else to_size(checks, entry)
        checks.equal(found, demanded, Code.SPECIFIED, [axis])
        sizes.append(found if isinstance(found, int) else demanded)
    return finish(checks, movement.assume(value, tuple(sizes)))


def reshape(x: TensorLike, shape: Any, ndim: int | None = None) -> TensorVariable:
    """`x` in another shape, one of whose sizes may be -1. `ndim` is the length of a symbolic `shape`."""
    checks, value = begin("reshape", x)
    asked = to_sizes(checks, shape, ndim)
    count = algebra.product(value.shape)
    is_free = [less(size, 0) for size in asked]
    if algebra.total(is_free) == 0:
        checks.forbid(differ(algebra.product(asked), count), Code.RESHAPE, asked)
        return finish(checks, movement.reshape(value, asked))
    given = algebra.product(algebra.select(free, 1, size) for free, size in zip(is_free, asked, strict=True))
    rest = algebra.divide_exactly(count, given)
    sizes = [algebra.select(free, rest, size) for free, size in zip(is_free, asked, strict=True)]
    is_ambiguous = less(1, algebra.total(is_free)) + algebra.total(is_free) * (1 - differ(given, 0))
    checks.forbid(is_ambiguous + differ(algebra.product(sizes), count), Code.RESHAPE, asked)
    return finish(checks, movement.reshape(value, sizes))


@hints_keywords
def flatten(x: TensorLike, ndim: int = 1) -> TensorVariable:
    """Keep the first ``ndim - 1`` axes, and merge the rest."""
    checks, value = begin("flatten", x)
    if not 1 <= ndim <= max(value.ndim, 1):
        checks.refuse(Code.RANK)
    return finish(
        checks, movement.reshape(value, (*value.shape[: ndim - 1], algebra.product(value.shape[ndim - 1 :])))
    )


def ravel(x: TensorLike) -> TensorVariable:
    return flatten(x)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> TensorVariable:
    checks, value = begin("transpose", x)
    order = to_axes(checks, range(value.ndim)[::-1] if axes is None else axes, value.ndim)
    if len(order) != value.ndim:
        checks.refuse(Code.RANK)
    return finish(checks, movement.transpose(value, order))


@hints_keywords
def swapaxes(x: TensorLike, axis1: int, axis2: int) -> TensorVariable:
    checks, value = begin("swapaxes", x)
    first, second = (to_axis(checks, axis, value.ndim) for axis in (axis1, axis2))
    swap = {first: second, second: first}
    return finish(checks, movement.transpose(value, (swap.get(axis, axis) for axis in range(value.ndim))))


def moveaxis(x: TensorLike, source: Any, destination: Any) -> TensorVariable:
    checks, value = begin("moveaxis", x)
    sources, destinations = (to_axes(checks, axes, value.ndim) for axes in (source, destination))
    moved = dict(zip(destinations, sources, strict=True))
    rest = (axis for axis in range(value.ndim) if axis not in sources)
    return finish(
        checks,
        movement.transpose(value, [moved[at] if at in moved else next(rest) for at in range(value.ndim)]),
    )


def _with_ones(shape: Shape, axes: Sequence[int]) -> Shape:
    sizes = iter(shape)
    return tuple(1 if axis in axes else next(sizes) for axis in range(len(shape) + len(axes)))


@hints_keywords
def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> TensorVariable:
    checks, value = begin("expand_dims", x)
    axes = to_axes(checks, axis, value.ndim + (len(axis) if isinstance(axis, Sequence) else 1))
    return finish(checks, movement.reshape(value, _with_ones(value.shape, axes)))


@hints_keywords
def squeeze(x: TensorLike, axis: Any = None) -> TensorVariable:
    """Drop axes of length 1. Without `axis`, those that are declared so."""
    checks, value = begin("squeeze", x)
    ones = [each for each, size in enumerate(value.shape) if size == 1]
    axes = to_axes(checks, ones if axis is None else axis, value.ndim)
    for each in axes:
        checks.equal(value.shape[each], 1, Code.SPECIFIED, [each])
    return finish(
        checks, movement.reshape(value, (n for each, n in enumerate(value.shape) if each not in axes))
    )


def broadcast_to(x: TensorLike, shape: Any) -> TensorVariable:
    checks, value = begin("broadcast_to", x)
    return finish(checks, checks.fit(value, to_shape(checks, shape)))


@hints_keywords
def flip(x: TensorLike, axis: Any = None) -> TensorVariable:
    checks, value = begin("flip", x)
    return finish(checks, slices.flip(value, to_axes(checks, axis, value.ndim)))


def parts_to_join(name: str, arrays: Sequence[TensorLike]) -> tuple[Checks, list[Value]]:
    if isinstance(arrays, TensorVariable) and not (arrays.ndim and isinstance(arrays._value.shape[0], int)):
        raise TypeError(f"{name} takes a list of arrays, as in {name}([a, b])")
    variables = [operand(x) for x in arrays]
    if not variables:
        raise ValueError(f"{name} needs at least one array")
    checks = Checks(name, *(x._value for x in variables))
    dtype = common_dtype(variables)
    return checks, [converted(x, dtype) for x in variables]


def _agreeing(checks: Checks, parts: list[Value], free_axis: int | None) -> list[Value]:
    first = parts[0]
    if any(x.ndim != first.ndim for x in parts):
        checks.refuse(Code.JOIN)
    for index, x in enumerate(parts):
        for axis in range(x.ndim):
            if axis != free_axis:
                at_fault = [axis if each in (0, index) else None for each in range(len(parts))]
                checks.equal(first.shape[axis], x.shape[axis], Code.JOIN, at_fault)
    return parts


@hints_keywords
def concatenate(arrays: Sequence[TensorLike], axis: int | None = 0) -> TensorVariable:
    if axis is None:
        return concatenate([flatten(x) for x in arrays])
    checks, parts = parts_to_join("concatenate", arrays)
    axis = to_axis(checks, axis, parts[0].ndim)
    return finish(checks, slices.concatenate(_agreeing(checks, parts, axis), axis))


@hints_keywords
def stack(arrays: Sequence[TensorLike], axis: int = 0) -> TensorVariable:
    checks, parts = parts_to_join("stack", arrays)
    axis = to_axis(checks, operator.index(axis), parts[0].ndim + 1)
    widened = [movement.reshape(x, _with_ones(x.shape, [axis])) for x in _agreeing(checks, parts, None)]
    return finish(checks, slices.concatenate(widened, axis))


def _of_rank(name: str, arrays: Sequence[TensorLike], least: int) -> list[TensorVariable]:
    return [TensorVariable(movement.with_rank(x, max(x.ndim, least))) for x in parts_to_join(name, arrays)[1]]


def vstack(arrays: Sequence[TensorLike]) -> TensorVariable:
    """`concatenate` along the first axis, where a vector is a row."""
    return concatenate(_of_rank("vstack", arrays, 2))


def hstack(arrays: Sequence[TensorLike]) -> TensorVariable:
    """`concatenate` along the second axis, or the only one."""
    parts = _of_rank("hstack", arrays, 1)
    return concatenate(parts, int(parts[0].ndim > 1))
