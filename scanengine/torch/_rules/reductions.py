"""Sums, extrema, norms and orders along an axis."""

from __future__ import annotations

import math
from typing import Any

import scanengine.tensor as T
from scanengine.torch._rules.rule import AtenRules, Promotion, is_literal

RULES = AtenRules(Promotion.RESULT)


def _axes(x: Any, dim: Any) -> tuple[int, ...]:
    """To PyTorch an empty list is every axis, and a scalar has an axis 0."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(each % x.ndim for each in dims or range(x.ndim)) if x.ndim else ()


def _along(function: Any) -> Any:
    return lambda x, dim=None, keepdim=False: function(x, axis=_axes(x, dim), keepdims=keepdim)


def _running(function: Any) -> Any:
    return lambda x, dim, _=False: function(x, axis=dim) if x.ndim else function(x[None], axis=0)[0]


RULES.add_all(
    {
        "sum": _along(T.sum),
        "mean": _along(T.mean),
        "prod": _along(T.prod),
        "amax max.default": _along(T.max),
        "amin min.default": _along(T.min),
        "logsumexp": _along(T.logsumexp),
        "cumsum": _running(T.cumsum),
        "cumprod": _running(T.cumprod),
        "logcumsumexp": _running(T.logcumsumexp),
        "_softmax": _running(T.softmax),
        "_log_softmax": _running(T.log_softmax),
    }
)
RULES.add_all(
    {
        "any": _along(T.any),
        "all": _along(T.all),
        "argmax": lambda x, dim, keepdim: T.argmax(x, dim if x.ndim else None, keepdim),
        "argmin": lambda x, dim, keepdim: T.argmin(x, dim if x.ndim else None, keepdim),
        "max.dim": lambda x, dim, keepdim: _chosen(x, T.argmax(x, dim, True), dim, keepdim),
        "min.dim": lambda x, dim, keepdim: _chosen(x, T.argmin(x, dim, True), dim, keepdim),
    },
    promotion=Promotion.NONE,
)


def _chosen(x: Any, positions: Any, dim: int, keepdim: bool = True) -> tuple[Any, Any]:
    """The gradient goes to the chosen elements alone, where others tie with them."""
    both = T.take_along_axis(x, positions, dim), positions
    return both if keepdim else (T.squeeze(both[0], dim), T.squeeze(both[1], dim))


@RULES.add("sort", promotion=Promotion.NONE)
def _sort(x: Any, *args: Any, stable: Any = None, **kwargs: Any) -> tuple[Any, Any]:
    dim, descending = args or (kwargs["dim"], kwargs["descending"])
    if not descending:
        return _chosen(x, T.argsort(x, dim), dim)
    return _chosen(x, T.flip(x.shape[dim] - 1 - T.argsort(T.flip(x, dim), dim), dim), dim)


@RULES.add("topk", promotion=Promotion.NONE)
def _top_k(x: Any, k: int, dim: int, largest: bool, _: bool) -> tuple[Any, Any]:
    if largest:
        return _chosen(x, T.top_k(x, k, dim)[1], dim)
    return _chosen(x, T.take(T.argsort(x, dim), T.arange(k), dim), dim)


@RULES.add("_safe_softmax")
def _safe_softmax(x: Any, dim: int, _: Any) -> Any:
    is_masked = T.all(T.equal(x, -math.inf), dim, True)
    return T.where(is_masked, 0, T.softmax(T.where(is_masked, 0, x), dim))


@RULES.add("var.correction")
def _variance(x: Any, dim: Any, *, correction: Any, keepdim: bool) -> Any:
    axes = _axes(x, dim)
    centred, count = x - x.mean(axes, keepdims=True), math.prod(x.shape[axis] for axis in axes)
    return (centred * centred).sum(axes, keepdims=keepdim) / (
        count - (1 if correction is None else correction)
    )


@RULES.add("std.correction")
def _deviation(x: Any, dim: Any, *, correction: Any, keepdim: bool) -> Any:
    return _root(_variance(x, dim, correction=correction, keepdim=keepdim), 2)


def _root(total: Any, order: Any) -> Any:
    """With no gradient at zero."""
    is_zero = T.equal(total, 0)
    safe = T.where(is_zero, 1, total)
    return T.where(is_zero, 0, T.sqrt(safe) if is_literal(order, 2) else safe ** (1 / order))


def _is_usual_order(x: Any, order: Any, *_: Any) -> bool:
    return isinstance(order, int | float) and order >= 1


@RULES.add("linalg_vector_norm", only_if=_is_usual_order)
def _norm(x: Any, order: Any, dim: Any, keepdim: bool) -> Any:
    options: dict[str, Any] = {"axis": _axes(x, dim), "keepdims": keepdim}
    if is_literal(order, math.inf) or is_literal(order, 1):
        return (T.sum if order == 1 else T.max)(abs(x), **options)
    return _root(T.sum(x * x if is_literal(order, 2) else abs(x) ** order, **options), order)


@RULES.add("_cdist_forward", only_if=lambda x, y, order, mode: _is_usual_order(x, order), is_slower=True)
def _distances(x: Any, y: Any, order: Any, _: Any) -> Any:
    return _norm(x[..., None, :] - y[..., None, :, :], order, -1, False)


def _is_plain_search(table: Any, *_: Any, sorter: Any, **options: Any) -> bool:
    return len(table.shape) == 1 and sorter is None


@RULES.add("searchsorted", promotion=Promotion.COMMON, only_if=_is_plain_search)
def _search_sorted(
    table: Any, x: Any, *, out_int32: bool, right: bool, side: str | None, sorter: None
) -> Any:
    return T.searchsorted(table, x, side or ("right" if right else "left"))
