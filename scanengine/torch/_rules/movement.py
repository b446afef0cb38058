"""Views, joins, indexing and the making of tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

import scanengine as se
import scanengine.tensor as T
from scanengine._frontend import GradientRule
from scanengine.torch._rules.rule import AtenRules, Promotion, Variable, scaled

RULES = AtenRules(Promotion.NONE)
_MASKS = (torch.bool, torch.uint8)


def _at(x: Any, dim: int, key: Any) -> Any:
    return x[(slice(None),) * (dim % x.ndim) + (key,)]


def window(x: Any, dim: int, start: Any, length: Any, step: int = 1) -> Any:
    """A slice that is known to be in range, so its size is `length` and not a clamped expression."""
    part = _at(x, dim, slice(start, start + (length - 1) * step + 1, step))
    return T.specify_shape(part, [length if axis == dim else None for axis in range(x.ndim)])


RULES.add_all(
    {
        "detach": se.disconnected_grad,
        "_to_copy": lambda x: x,
        "select": _at,
        "narrow": lambda x, dim, start, length: window(x, dim, start, length),
        "slice": lambda x, dim, start, end, step: _at(x, dim, slice(start, end, step)),
        "permute": lambda x, dims: T.transpose(x, dims),
        "reshape": lambda x, shape: T.reshape(x, shape),
        "expand": lambda x, shape, implicit: T.broadcast_to(x, shape),
        "flip": lambda x, dims: T.flip(x, tuple(dims)) if x.ndim else x,
        "repeat": lambda x, repeats: T.tile(x, repeats),
        "roll": lambda x, shifts, dims: (
            T.roll(x, tuple(shifts), tuple(dims)) if dims else T.roll(x, shifts[0])
        ),
        "diagonal diagonal_copy": lambda x, offset, first, second: T.diagonal(x, offset, first, second),
        "tril": lambda x, diagonal: T.tril(x, diagonal),
        "triu": lambda x, diagonal: T.triu(x, diagonal),
        "stack": lambda xs, dim, dtype: T.stack([T.cast(x, dtype) for x in xs], dim),
        "select_scatter": lambda x, row, dim, index: T.set_subtensor(_at(x, dim, index), row),
        "slice_scatter": lambda x, y, dim, *bounds: T.set_subtensor(_at(x, dim, slice(*bounds)), y),
        "index_select": lambda x, dim, index: _at(x, dim, _checked(index.reshape((-1,)), x, dim)),
        "take": lambda x, index: x.reshape((-1,))[index],
        "index_add": lambda x, dim, index, y, alpha: T.inc_subtensor(_at(x, dim, index), scaled(y, alpha)),
        "index_copy": lambda x, dim, index, y: _put(x, (slice(None),) * (dim % x.ndim) + (index,), y),
        "index_fill": lambda x, dim, index, y, dtype: T.set_subtensor(
            _at(x, dim, index), T.asarray(y, dtype)
        ),
        "gather": lambda x, dim, index, sparse_grad: x[_grid(x, dim, index)],
        "scatter_add": lambda x, dim, index, y: T.inc_subtensor(x[_grid(x, dim, index)], _cut(y, index)),
        "full": lambda shape, number, dtype: T.broadcast_to(T.asarray(number, dtype), shape),
        "eye": lambda rows, columns=None, *, dtype: T.eye(rows, columns, dtype=dtype),
    }
)


def _put(x: Any, key: Any, y: Any) -> Any:
    """Of repeated indices the last wins, but PyTorch gives each of them the gradient."""
    written = T.set_subtensor(x[key], se.disconnected_grad(y))
    if not y.dtype.startswith(("float", "bfloat")):
        return written
    rule = GradientRule([T.zeros_like(y)])
    return T.inc_subtensor(written[key], *rule.attach([y], rule.cotangents))


def _checked(index: Any, x: Any, dim: int) -> Any:
    """For the operators that reject a negative index."""
    return T.specify_indices(index, x, dim)


def _grid(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """An index for each axis: `index` for `dim`, and for the others an element's own position."""
    own = (T.arange(n).reshape((n, *(1,) * (x.ndim - 1 - axis))) for axis, n in enumerate(index.shape))
    return tuple(_checked(index, x, dim) if axis == dim % x.ndim else at for axis, at in enumerate(own))


def _cut(y: Any, index: Any) -> Any:
    return y[tuple(slice(n) for n in index.shape)]


@RULES.add("scatter.src scatter.value")
def _scatter(x: Any, dim: int, index: Any, y: Any, *, dtype: Any) -> Any:
    part = _cut(y, index) if isinstance(y, Variable) and y.ndim else T.asarray(y, dtype)
    return _put(x, _grid(x, dim, index), part)


@RULES.add("cat")
def _cat(xs: list[Any], dim: int, *, dtype: Any) -> Any:
    rank = max(x.ndim for x in xs)
    return T.concatenate([T.cast(x, dtype) for x in xs if x.ndim == rank], dim)


@RULES.add("diagonal_scatter")
def _diagonal_scatter(x: Any, y: Any, offset: int, first: int, second: int) -> Any:
    moved, steps = T.moveaxis(x, (first, second), (-2, -1)), T.arange(y.shape[-1])
    written = T.set_subtensor(moved[..., steps + max(-offset, 0), steps + max(offset, 0)], y)
    return T.moveaxis(written, (-2, -1), (first, second))


@RULES.add("unfold")
def _unfold(x: Any, dim: int, size: Any, step: int) -> Any:
    dim %= x.ndim
    positions = T.arange((x.shape[dim] - size) // step + 1)[:, None] * step + T.arange(size)
    return T.moveaxis(_at(x, dim, positions), dim + 1, -1)


@RULES.add("constant_pad_nd")
def _pad(x: Any, pad: list[int], value: Any, *, dtype: Any) -> Any:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    x = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)]
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    return T.pad(x, widths, constant_values=T.asarray(value, dtype))


def _has_no_mask(x: Any, indices: list[Any], *_: Any) -> bool:
    return not any(index is not None and index.dtype in _MASKS for index in indices)


def _key(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


RULES.add("index _unsafe_index", only_if=_has_no_mask)(lambda x, indices: x[_key(indices)])


def _is_masked_fill(x: Any, indices: list[Any], values: Any, *_: Any) -> bool:
    return sum(index is not None for index in indices) == 1 and all(n == 1 for n in values.shape)


@RULES.add("index_put _index_put_impl", only_if=lambda *args: _has_no_mask(*args) or _is_masked_fill(*args))
def _index_put(x: Any, indices: list[Any], values: Any, accumulate: bool, _: bool = False) -> Any:
    at, mask = next((at, index) for at, index in enumerate(indices) if index is not None)
    if mask.dtype not in ("bool", "uint8"):
        key = _key(indices)
        return T.inc_subtensor(x[key], values) if accumulate else _put(x, key, values)
    mask, value = mask.reshape((*mask.shape, *(1,) * (x.ndim - at - mask.ndim))), values.reshape(())
    return T.where(mask, x + value if accumulate else value, x)


@RULES.add(
    "embedding", only_if=lambda table, index, padding, by_frequency, sparse: not (by_frequency or sparse)
)
def _embedding(table: Any, index: Any, padding: int, *_: bool) -> Any:
    rows = table[_checked(index, table, 0)]
    return (
        rows if padding < 0 else T.where(T.equal(index, padding)[..., None], se.disconnected_grad(rows), rows)
    )


def _counts_in_integers(*bounds: Any) -> bool:
    return all(np.asarray(x).dtype.kind == "i" for x in bounds)


RULES.add("arange", only_if=_counts_in_integers)(lambda *bounds: T.arange(*bounds))
