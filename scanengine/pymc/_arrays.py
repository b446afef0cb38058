"""Rules for shapes, indexing and reductions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pytensor.tensor.subtensor import unflatten_index_variables

import scanengine.tensor as T
from scanengine.pymc._translate import Site, Value, as_size, is_known, shape_of


def sizes(shape: Value) -> list[Any]:
    return [int(n) for n in shape] if is_known(shape) else list(shape)


def make_vector(site: Site, *items: Value) -> Value:
    if site.dtype == "int64" or not items:
        return tuple(map(as_size, items))
    return T.stack([x.astype(site.dtype) for x in items])


def specify_shape(site: Site, x: Value, *shape: Value) -> Value:
    return T.specify_shape(x, [as_size(size) for size in shape])


def join_dims(site: Site, x: Value) -> Value:
    start, end, shape = site.op.start_axis, site.op.start_axis + site.op.n_axes, shape_of(x)
    return T.reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def split_dims(site: Site, x: Value, parts: Value) -> Value:
    axis, shape = site.op.axis, shape_of(x)
    return T.reshape(x, (*shape[:axis], *sizes(parts), *shape[axis + 1 :]))


def split(site: Site, x: Value, lengths: Value) -> list[Value]:
    axis = site.op.axis
    bounds = [0, *itertools.accumulate(sizes(lengths))]
    whole = T.specify_shape(x, [bounds[-1] if at == axis else None for at in range(x.ndim)], name="split")
    return [whole[(slice(None),) * axis + (slice(*pair),)] for pair in itertools.pairwise(bounds)]


def _key(site: Site, indices: Sequence[Value]) -> tuple[Any, ...]:
    plain = [x if x.ndim else as_size(x) for x in indices]
    return tuple(unflatten_index_variables(plain, site.op.idx_list))


def subtensor(site: Site, x: Value, *indices: Value) -> Value:
    key = _key(site, [T.as_tensor(each) if isinstance(each, tuple) else each for each in indices])
    if isinstance(x, tuple) and len(key) == 1 and all(is_known(each) and not each.ndim for each in indices):
        return x[key[0]]
    return T.as_tensor(x)[key]


def inc_subtensor(site: Site, x: Value, part: Value, *indices: Value) -> Value:
    key, x, part = _key(site, indices), T.as_tensor(x), part.astype(site.dtype)
    is_set = site.op.set_instead_of_inc
    if len(key) == 1 and getattr(key[0], "dtype", None) == "bool" and part.ndim <= x.ndim - key[0].ndim:
        # A select keeps every size fixed, where the positions of a mask would not.
        mask = T.specify_shape(key[0], shape_of(x)[: key[0].ndim], name="a mask")
        mask = T.expand_dims(mask, list(range(mask.ndim, x.ndim)))
        return T.where(mask, T.broadcast_to(part if is_set else x + part, x.shape), x)
    if getattr(site.op, "ignore_duplicates", False) and not is_set:
        return T.set_subtensor(x[key], x[key] + part)
    return (T.set_subtensor if is_set else T.inc_subtensor)(x[key], part)


def nonzero(site: Site, x: Value) -> list[Value]:
    mask = T.not_equal(x, 0)
    ranges = [T.arange(size)[(...,) + (None,) * (x.ndim - 1 - axis)] for axis, size in enumerate(shape_of(x))]
    return [T.broadcast_to(each, x.shape)[mask] for each in ranges]


def fill_diagonal(site: Site, x: Value, value: Value) -> Value:
    at = T.arange(T.minimum(x.shape[0], x.shape[1]))
    return T.set_subtensor(T.as_tensor(x)[(at,) * x.ndim], value.astype(site.dtype))


def reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    def translate(site: Site, x: Value) -> Value:
        return function(x.astype(site.op.acc_dtype or site.dtype), site.op.axis)

    return translate


def extremum(function: Callable[..., Value]) -> Callable[..., Value]:
    def translate(site: Site, x: Value) -> Value:
        axes = _axes(site, x)
        margins = [
            (0, int(axis in axes and (not isinstance(size, int) or size == 0)))
            for axis, size in enumerate(shape_of(x))
        ]
        if site.op.initial and any(map(any, margins)):
            x = T.pad(x, margins, constant_values=site.op.initial_value(site.dtype))
        return function(x, axes)

    return translate


def argmax(site: Site, x: Value) -> Value:
    """Over several axes, a position in them as if they were one."""
    axes = _axes(site, x)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return T.argmax(T.flatten(T.transpose(x, [*kept, *axes]), len(kept) + 1), -1)


def _axes(site: Site, x: Value) -> tuple[int, ...]:
    return tuple(range(x.ndim) if site.op.axis is None else site.op.axis)


def convolve(site: Site, x: Value, y: Value, is_full: Value) -> Value:
    """A product with the windows of the longer operand."""
    (n,), (k,) = shape_of(x), shape_of(y)
    if isinstance(n, int) and isinstance(k, int) and n < k:
        x, y, n, k = y, x, k, n
    margin = (1 - as_size(is_full.astype("int64"))) * (T.minimum(x.shape[0], y.shape[0]) - 1)
    starts = T.arange(margin, n + k - 1 - margin)
    return T.pad(x, k - 1)[starts[:, None] + T.arange(k)] @ T.flip(y)
