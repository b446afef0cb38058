"""Making an array longer from its own elements: tiling, repeating, rolling and padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import Value
from scanengine.graph.sizes import Shape, Size, differ, less
from scanengine.ops.elementwise import cast, elementwise
from scanengine.ops.gather import gather
from scanengine.ops.leaves import constant, from_size, iota
from scanengine.ops.movement import broadcast, reshape, with_rank
from scanengine.ops.reduce import reduce
from scanengine.ops.slices import Span, concatenate, set_slice
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import (
    TensorLike,
    as_tensor,
    begin,
    finish,
    holds_variables,
    is_sequence,
    stored,
    to_axis,
    to_shape,
    to_sizes,
)
from scanengine.tensor._hints import hints_keywords
from scanengine.tensor._positions import repeated_positions
from scanengine.tensor._shapes import flatten
from scanengine.tensor._shapes import reshape as reshape_variable
from scanengine.tensor._variable import TensorVariable


def _copies(x: Value, outer: Shape, inner: Shape) -> Value:
    """Along each axis, `outer` copies of the whole, in which each element stands `inner` times."""
    thin: list[Size] = []
    wide: list[Size] = []
    for before, size, after in zip(outer, x.shape, inner, strict=True):
        thin += [*[1] * (before != 1), size, *[1] * (after != 1)]
        wide += [*[before] * (before != 1), size, *[after] * (after != 1)]
    shape = map(algebra.product, zip(outer, x.shape, inner, strict=True))
    return reshape(broadcast(reshape(x, thin), wide), shape)


def tile(x: TensorLike, reps: Any) -> TensorVariable:
    """`x` laid end to end, as many times along each of the last axes as `reps` says."""
    checks, value = begin("tile", x)
    counts = to_shape(checks, reps)
    value = with_rank(value, max(value.ndim, len(counts)))
    return finish(checks, _copies(value, (1,) * (value.ndim - len(counts)) + counts, (1,) * value.ndim))


@hints_keywords
def repeat(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> TensorVariable:
    """Each element along `axis` several times: one count for all, or a vector with one for each.

    >>> T.repeat([1, 2, 3], [2, 0, 1]).eval().tolist()
    [1, 1, 3]
    """
    x, counts = as_tensor(x), as_tensor(repeats)
    value = (flatten(x) if axis is None or not x.ndim else x)._value
    checks = Checks("repeat", value, counts._value)
    axis = to_axis(checks, axis or 0, value.ndim)
    if counts._value.is_float and counts._value.shape != (0,):
        raise TypeError(f"repeat needs integer counts, not {counts.dtype}")
    if counts._value.shape in ((), (1,)):
        [count] = to_shape(checks, counts.reshape(()).astype(INDEX))
        inner = tuple(count if each == axis else 1 for each in range(value.ndim))
        return finish(checks, _copies(value, (1,) * value.ndim, inner))
    each_count = checks.fit(cast(counts._value, INDEX), (value.shape[axis],))
    if holds_variables(repeats):
        least = reshape(reduce("min", each_count, [0]), ()).as_size()
        checks.forbid(less(least, 0), Code.BAD_SIZE, (least,))
        most = elementwise("floor_divide", constant(2**62, INDEX), from_size(value.shape[axis]))
        each_count = elementwise("minimum", each_count, most)  # or their sum could wrap around to a small one
        positions = repeated_positions(elementwise("maximum", each_count, 0))
    else:
        numbers = np.asarray(repeats, INDEX)
        checks.forbid(int((numbers < 0).any()), Code.BAD_SIZE, (int(numbers.min(initial=0)),))
        positions = constant(np.repeat(np.arange(len(numbers)), numbers), INDEX)
    return finish(checks, gather(value, axis, [positions]))


def _wrapped(positions: Value, size: Size) -> Value:
    return elementwise("remainder", positions, from_size(size))


def _nearest(positions: Value, size: Size) -> Value:
    return elementwise("minimum", elementwise("maximum", positions, 0), from_size(size - 1))


def _mirrored(positions: Value, period: Size, far_side: Size) -> Value:
    folded = _wrapped(positions, period)
    return elementwise("minimum", folded, elementwise("subtract", from_size(far_side), folded))


_SOURCES: dict[str, Callable[[Value, Size], Value]] = {
    "edge": _nearest,
    "wrap": _wrapped,
    "reflect": lambda positions, size: _mirrored(positions, 2 * size - 2, 2 * size - 2),
    "symmetric": lambda positions, size: _mirrored(positions, 2 * size, 2 * size - 1),
}
"""For each mode of padding, the position inside an axis that stands for one outside it."""


def _continued(x: Value, axis: int, mode: str, first: Size, length: Size) -> Value:
    positions = elementwise("add", iota(length), from_size(first))
    return gather(x, axis, [_SOURCES[mode](positions, x.shape[axis])])


@hints_keywords
def roll(x: TensorLike, shift: Any, axis: Any = None) -> TensorVariable:
    """Move elements `shift` places along `axis`. Those that pass the end come in at the start."""
    x = as_tensor(x)
    if axis is None:
        return reshape_variable(roll(flatten(x), shift, 0), x.shape)
    checks, value = begin("roll", x)
    shifts = np.array(to_sizes(checks, shift), object)
    for places, each in np.broadcast(shifts, axis):
        at = to_axis(checks, each, value.ndim)
        value = _continued(value, at, "wrap", -places, value.shape[at])
    return finish(checks, value)


def _for_each_end(given: Any, ndim: int, what: str) -> list[list[Any]]:
    """One item, one pair, or a pair for each axis, as a pair for each axis."""

    def items(x: Any, count: int) -> list[Any]:
        found = list(x) if is_sequence(x) else [x]
        if len(found) not in (1, count):
            raise ValueError(f"{what} must be a number, a pair, or a pair for each of {ndim} axes: {given!r}")
        return found * count if len(found) == 1 else found

    is_nested = is_sequence(given) and any(map(is_sequence, given))
    return [items(pair, 2) for pair in (items(given, ndim) if is_nested else [given] * ndim)]


def _padded_with(checks: Checks, x: Value, widths: list[Shape], given: Any) -> Value:
    def filler(number: TensorLike, shape: Shape) -> Value:
        return checks.fit(stored("pad", number, x), shape)

    if not (is_sequence(given)):
        shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
        window = tuple(Span(before, size) for size, (before, _) in zip(x.shape, widths, strict=True))
        return x if shape == x.shape else set_slice(filler(given, shape), window, x)
    for axis, numbers in enumerate(_for_each_end(given, x.ndim, "constant_values")):
        before, after = (
            filler(number, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
            for number, width in zip(numbers, widths[axis], strict=True)
        )
        x = concatenate([before, x, after], axis)
    return x


def pad(
    x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: Any = None
) -> TensorVariable:
    """Extend each axis at its ends, by one width, one ``(before, after)`` pair, or a pair for each axis.

    `mode` is ``"constant"``, ``"edge"``, ``"reflect"``, ``"symmetric"`` or ``"wrap"``.

    >>> T.pad([1, 2, 3], (2, 1), "reflect").eval().tolist()
    [3, 2, 1, 2, 3, 2]
    """
    checks, value = begin("pad", x)
    widths = [to_shape(checks, pair) for pair in _for_each_end(pad_width, value.ndim, "pad_width")]
    if mode == "constant":
        return finish(
            checks, _padded_with(checks, value, widths, 0 if constant_values is None else constant_values)
        )
    if mode not in _SOURCES:
        raise ValueError(f"pad has no mode {mode!r}; the choices are {['constant', *_SOURCES]}")
    if constant_values is not None:
        raise ValueError(f"constant_values has no meaning in mode {mode!r}")
    for axis, (before, after) in enumerate(widths):
        if before + after != 0:
            size = value.shape[axis]
            checks.forbid((1 - differ(size, 0)) * differ(before + after, 0), Code.BAD_SIZE, (size,), [axis])
            value = _continued(value, axis, mode, -before, before + size + after)
    return finish(checks, value)
