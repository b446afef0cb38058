"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from scanengine.graph.dtypes import FLOAT64, compute_dtype
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, operand, to_axes
from scanengine.tensor._elementwise import sqrt, where
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._variable import TensorVariable


@hints_keywords
def norm(x: TensorLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> TensorVariable:
    """NumPy's norms of vectors, and those of matrices that need no singular values.

    The gradient of a Euclidean norm of zeros is zero.

    >>> float(T.linalg.norm([3, 4]).eval())
    5.0
    """
    x = operand(x)
    checks = Checks("norm", x._value)
    axes = to_axes(checks, axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        checks.refuse(Code.RANK)
    dtype = x._value.dtype if x._value.is_float else FLOAT64
    sizes = abs(x.astype(compute_dtype(dtype)))
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        squares = (sizes * sizes).sum(axes, keepdims=True)
        result = where(squares == 0, 0, sqrt(where(squares == 0, 1, squares)))
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _of_vectors(sizes, ord, axes[0])
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed, across = axes if abs(ord) == 1 else axes[::-1]
        result = _of_vectors(sizes.sum(summed, keepdims=True), ord * math.inf, across)
    else:
        raise ValueError(f"there is no norm of order {ord!r} for a {'matrix' if axes[1:] else 'vector'} here")
    return (result if keepdims else result.squeeze(axes)).astype(dtype)


def _of_vectors(sizes: TensorVariable, order: float, axis: int) -> TensorVariable:
    if math.isinf(order):
        return (sizes.max if order > 0 else sizes.min)(axis, keepdims=True)
    if order == 0:
        return (sizes != 0).sum(axis, keepdims=True)
    return (sizes ** float(order)).sum(axis, keepdims=True) ** (1 / float(order))
