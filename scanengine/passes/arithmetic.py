"""The rules of `simplify` for elementwise nodes. None of them loses a NaN or an infinity."""

from __future__ import annotations

import math

from scanengine.graph.dtypes import STORAGE_ONLY
from scanengine.graph.node import Value, apply
from scanengine.ops.elementwise import Elementwise, elementwise, multiply, where
from scanengine.ops.gather import Scatter
from scanengine.ops.movement import (
    Broadcast,
    assume,
    broadcast,
    is_filled_with,
    repeated_axes,
    uniform_value,
)
from scanengine.ops.slices import SetSlice
from scanengine.passes.movement import as_concatenation

_MAX_UPDATES = 16


def simplify_arithmetic(value: Value) -> Value | None:
    assert isinstance(value.op, Elementwise)
    inputs = [_unrepeated(x) for x in value.inputs]
    result = _by_identity(value, value.op, inputs)
    if result is None and tuple(inputs) != value.inputs:
        result = apply(value.op, inputs)
    return None if result is None else broadcast(result, value.shape)


def _unrepeated(x: Value) -> Value:
    """`x` before it was broadcast, if an elementwise op would do that itself."""
    if isinstance(x.op, Broadcast) and all(isinstance(flag, int) for flag in repeated_axes(x)):
        return assume(
            x.inputs[0], tuple(1 if flag else n for flag, n in zip(repeated_axes(x), x.shape, strict=True))
        )
    return x


def _by_identity(value: Value, op: Elementwise, inputs: list[Value]) -> Value | None:
    function = op.function
    # Adding 0 turns -0.0 into 0.0. That is kept where the user wrote it.
    may_drop_zero = op.is_relaxed or not value.is_float
    for a, b in zip(inputs, inputs[::-1], strict=True) if len(inputs) == 2 else ():
        if function == "multiply" and is_filled_with(a, 1):
            return b
        if function == "add" and may_drop_zero and is_filled_with(a, 0):
            return b
        if function == "and" and is_filled_with(a, 0):
            return a
        if function == "add" and a.shape == b.shape and (updated := _updates_applied_to(a, b)):
            return updated
    match function, inputs:
        case "divide", [x, y] if (divisor := uniform_value(y)) is not None and _has_exact_inverse(
            float(divisor)
        ):
            return x if divisor == 1 else elementwise("multiply", x, 1 / float(divisor))
        case "where", [condition, x, y] if (truth := uniform_value(condition)) is not None:
            return x if truth else y
        case "power", [x, y] if (exponent := uniform_value(y)) is not None and x.dtype not in STORAGE_ONLY:
            return _power(x, float(exponent))
    return None


def _has_exact_inverse(number: float) -> bool:
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent) < 14  # within the range of every float dtype


def _power(x: Value, exponent: float) -> Value | None:
    match exponent:
        case 1:
            return x
        case 2:
            return multiply(x, x)
        case 3:
            return multiply(multiply(x, x), x)
        case 4:
            return multiply(square := multiply(x, x), square)
        case 0.5:  # as in NumPy, where an exponent that is the same throughout is a root and not `pow`
            return elementwise("sqrt", x)
        case -0.5:
            # Unlike a root, `pow` sees no sign in -0.0 and -inf.
            root = elementwise("sqrt", where(elementwise("equal", x, -math.inf), math.inf, x))
            return elementwise("divide", 1, elementwise("absolute", root))
        case -1 if x.is_float:
            return elementwise("divide", 1, x)
        case -2 if x.is_float:  # inverted first, since the square might overflow where the result does not
            return multiply(inverse := elementwise("divide", 1, x), inverse)
    return None


def _updates_applied_to(total: Value, term: Value) -> Value | None:
    """``total + term``, if `term` is zeros with parts added: the parts can be added to `total`, in place."""
    updates: list[Value] = []
    while isinstance(term.op, SetSlice | Scatter) and term.op.adds and len(updates) < _MAX_UPDATES:
        updates.append(term)
        term = term.inputs[0]
    if not updates or not is_filled_with(term, 0):
        return None
    for update in reversed(updates):
        part, sizes = update.inputs[1], update.node.sizes
        if isinstance(update.op, SetSlice) and (total.op, total.node.sizes) == (update.op, sizes):
            total, part = total.inputs[0], elementwise("add", total.inputs[1], part)
        total = apply(update.op, [total, part, *update.inputs[2:]], sizes)
    return as_concatenation(total) or total
