"""The activations of neural networks that are made of other functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from scanengine.graph.dtypes import as_float, compute_dtype
from scanengine.tensor._convert import TensorLike, operand, to_dtype
from scanengine.tensor._creation import arange, defaulted, zeros
from scanengine.tensor._elementwise import equal, erfc, sigmoid, softplus, sqrt
from scanengine.tensor._parts import as_indices, specify_indices
from scanengine.tensor._variable import TensorVariable


def _rounded_once(formula: Callable[[TensorVariable], TensorVariable], x: TensorLike) -> TensorVariable:
    """`formula` in the dtype that arithmetic runs in. Integers become floats, of at least 32 bits."""
    x = operand(x)
    dtype = as_float(x._value.dtype)
    return formula(x) if x._weak else formula(x.astype(compute_dtype(dtype))).astype(dtype)


def silu(x: TensorLike) -> TensorVariable:
    """``x * sigmoid(x)``."""
    return _rounded_once(lambda x: x * sigmoid(x), x)


def gelu(x: TensorLike, approximate: str = "none") -> TensorVariable:
    """``x * ndtr(x)``, or with ``approximate="tanh"`` PyTorch's approximation of that."""
    if approximate == "none":
        return _rounded_once(lambda x: 0.5 * x * erfc(x * -math.sqrt(0.5)), x)
    if approximate != "tanh":
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return _rounded_once(lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)), x)


def log_sigmoid(x: TensorLike) -> TensorVariable:
    """``log(sigmoid(x))``, without underflow."""
    return _rounded_once(lambda x: -softplus(-x), x)


def rsqrt(x: TensorLike) -> TensorVariable:
    """``1 / sqrt(x)``."""
    return _rounded_once(lambda x: 1 / sqrt(x), x)


def one_hot(indices: TensorLike, num_classes: Any, dtype: Any = None) -> TensorVariable:
    """``[..., num_classes]``, with a 1 at each index and zeros elsewhere. The dtype is by default ``floatX``.

    Raises
    ------
    ShapeError
        If an index is negative, or is not below `num_classes`.

    Examples
    --------
    >>> T.one_hot([2, 0], 3, "int8").eval().tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    classes = zeros([num_classes], "bool")
    indices = specify_indices(as_indices("one_hot", indices), classes, name="class")
    return defaulted(equal(indices[..., None], arange(classes.shape[0])).astype(to_dtype(dtype)), dtype)
