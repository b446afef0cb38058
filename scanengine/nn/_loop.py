"""Running any cell along time, in either direction, over sequences of different lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import integers
from scanengine.nn._steps import State

Step = Callable[[T.TensorVariable, State], State]
"""From one step's input and a state to the next state, whose first part is the step's output."""


def as_parts(layer: object, state: Any, parts: int) -> State:
    """A state as the user gives it to a built-in layer, as a tuple."""
    if isinstance(state, tuple | list) != (parts > 1) or (parts > 1 and len(state) != parts):
        form = "a pair (h, c)" if parts > 1 else "one array"
        raise TypeError(f"the state of {type(layer).__name__} is {form}")
    return tuple(map(T.as_tensor, state if parts > 1 else [state]))


def real_steps(x: T.TensorVariable, lengths: Any) -> T.TensorVariable | None:
    """For ``x: [T, B, ...]``, whether each step is real and not padding, as ``[T, B]``. None if all are."""
    if lengths is None:
        return None
    steps, batch = x.shape[:2]
    lengths = T.specify_shape(
        integers("lengths", lengths), [batch], name="lengths", hint="give one length for each sequence"
    )
    hint = "a length counts the real steps of a sequence, so it is at most the size of the time axis"
    checked = T.specify_indices(lengths.astype("int64"), T.arange(steps + 1), name="length", hint=hint)
    return T.arange(steps)[:, None] < checked


def run_steps(
    cell: Step, x: T.TensorVariable, state: State, is_real: T.TensorVariable | None, *, reverse: bool
) -> tuple[T.TensorVariable, State]:
    """The outputs, in line with `x`, and the last state. Padding gives zeros, and leaves the state alone."""

    def step(old: State, row: tuple[T.TensorVariable, Any]) -> tuple[State, T.TensorVariable]:
        x_t, real = row
        if real is None:
            new = cell(x_t, old)
            return new, new[0]
        # Padding may hold NaN, which would reach the weights' gradients even from a step that is dropped.
        new = cell(_by_row(real, x_t, 0), old)
        return tuple(_by_row(real, a, b) for a, b in zip(new, old, strict=True)), _by_row(real, new[0], 0)

    last, outputs = se.recur(step, state, (x, is_real), reverse=reverse)
    return outputs, last


def _by_row(condition: T.TensorVariable, a: T.TensorVariable, b: Any) -> T.TensorVariable:
    return T.where(T.expand_dims(condition, list(range(1, a.ndim))), a, b)
