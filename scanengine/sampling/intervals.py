"""Keeping a rounded draw inside a half-open interval."""

from __future__ import annotations

from scanengine import tensor as T
from scanengine.autodiff.gradients import disconnected_grad
from scanengine.graph.dtypes import DTYPES
from scanengine.tensor import TensorVariable


def between(fractions: TensorVariable, low: TensorVariable, high: TensorVariable) -> TensorVariable:
    """``low + (high - low) * fractions`` for float64 ends, in the dtype of `fractions`.

    A value that rounds out of ``[low, high)`` moves to the nearest one inside, if there is any. Its
    gradient stays that of the formula.
    """
    dtype = fractions.dtype
    drawn = (2 * (low / 2 + (high / 2 - low / 2) * fractions)).astype(dtype)  # high - low may overflow
    low, high, fixed = map(disconnected_grad, (low, high, drawn))
    least = low.astype(dtype)
    least = T.where(least < low, _neighbour(least, 1), least)
    most = _neighbour(high.astype(dtype), -1)
    inside: TensorVariable = drawn + T.where(least <= most, T.clip(fixed, least, most) - fixed, 0)
    return inside


def _neighbour(x: TensorVariable, direction: int) -> TensorVariable:
    """The next float above or below `x`. The step is from 0.625 to 1.25 gaps, so it rounds to one."""
    row, wide = DTYPES[x._value.dtype], x.astype("float64")
    step = T.maximum(abs(wide) * (1.25 * 2.0**-row.digits), row.finest)
    neighbour: TensorVariable = (wide + direction * step).astype(x.dtype)
    return neighbour
