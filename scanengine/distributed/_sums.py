"""Sums and averages over the ranks, of variables and of arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from scanengine import tensor as T
from scanengine.distributed._ranks import world
from scanengine.graph.dtypes import FLOATS, DType, compute_dtype
from scanengine.graph.node import Array, Value
from scanengine.graph.sizes import product
from scanengine.ops import allreduce
from scanengine.ops.elementwise import cast
from scanengine.ops.movement import reshape
from scanengine.ops.slices import Concat, concatenate, take_slice
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import holds_variables, to_dtype, to_value

_DOUBLE = np.dtype("float64")


def all_sum(x: Any) -> Any:
    """The sum of `x` over the ranks, on every rank. `x` is a variable, an array or a list of them.

    Arrays are summed at once. Variables are summed by each call of a function that needs them, a
    list of one dtype in one message, and can be differentiated. Booleans and integers give int64.

    >>> se.distributed.all_sum(np.array([True, False]))  # alone
    array([1, 0])
    """
    items, structure = _items(x)
    if holds_variables(items):
        sums: Sequence[Any] = [T.TensorVariable(each) for each in _summed_values(list(map(to_value, items)))]
    else:
        with world().together():
            sums = [_summed_array(np.asarray(item)) for item in items]
    return pytrees.unflatten(structure, sums)


def average(x: Any, weight: Any = 1) -> Any:
    """``all_sum(weight * x) / all_sum(weight)``, for an `x` as in `all_sum`.

    `weight` is a scalar, such as the count of this rank's samples, or a list with one for each item
    of `x`. With a weight of 0 a rank adds nothing, not even a NaN; if every rank's is 0, so is the result.

    >>> se.distributed.average([np.float32([1, 2]), np.nan], weight=[3, 0])
    [array([1., 2.], dtype=float32), array(0.)]
    """
    items, structure = _items(x)
    weights = list(weight) if isinstance(weight, list | tuple) else [weight] * len(items)
    if len(weights) != len(items):
        raise ValueError(f"average has {len(items)} value(s), but {len(weights)} weight(s)")
    library: Any = T if holds_variables([*items, *weights]) else np
    to_array = T.as_tensor if library is T else np.asarray
    items, weights = [to_array(each) for each in items], [to_array(each) for each in weights]
    if wrong := [each for each in weights if each.ndim]:
        raise ValueError(f"a weight must be a scalar, not {wrong[0]!r}")
    dtypes = [dtype if (dtype := to_dtype(each.dtype)) in FLOATS else _DOUBLE for each in items]
    weights = [each.astype(compute_dtype(dtype)) for each, dtype in zip(weights, dtypes, strict=True)]
    terms = [
        w * library.where(w != 0, each.astype(w.dtype), 0) for each, w in zip(items, weights, strict=True)
    ]
    sums = all_sum([*terms, *weights])
    means = (term / library.where(w != 0, w, 1) for term, w in zip(sums, sums[len(items) :], strict=False))
    return pytrees.unflatten(
        structure, [to_array(mean).astype(dtype) for mean, dtype in zip(means, dtypes, strict=True)]
    )


def _items(x: Any) -> tuple[list[Any], pytrees.Structure | None]:
    """Only an outer list or tuple is taken apart. One inside it is an array."""
    return pytrees.flatten(x, lambda each: each is not x or not isinstance(x, list | tuple))


def _result_dtype(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else np.dtype("int64")


def _summed_array(array: Array) -> Array:
    dtype = _result_dtype(to_dtype(array.dtype))
    total = array.astype(compute_dtype(dtype), order="C")
    world().allreduce(total.reshape(-1))
    return total.astype(dtype, copy=False)


def _summed_values(values: Sequence[Value]) -> list[Value]:
    """Integers travel as float64, so that the preflight, which runs on one rank alone, never needs them."""
    by_dtype: dict[DType, list[Value]] = defaultdict(list)
    for x in dict.fromkeys(values):
        by_dtype[compute_dtype(x.dtype) if x.is_float else _DOUBLE].append(x)
    sums = {}
    for dtype, group in by_dtype.items():
        packed = concatenate([reshape(cast(x, dtype), [product(x.shape)]) for x in group], 0)
        total = allreduce.all_sum(packed)
        parts = [take_slice(total, w) for w in Concat(0).windows(packed)] if group[1:] else [total]
        for x, part in zip(group, parts, strict=True):
            sums[x] = cast(reshape(part, x.shape), _result_dtype(x.dtype))
    return [sums[x] for x in values]
