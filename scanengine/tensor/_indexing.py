"""NumPy's indexing, for reading and for `set_subtensor`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import INDEX, INTEGERS, category_of
from scanengine.graph.node import Value
from scanengine.graph.sizes import Size, at_most, less, maximum, minimum, select
from scanengine.ops.annotations import unannotated
from scanengine.ops.elementwise import cast, common_shape, elementwise
from scanengine.ops.gather import is_last_position
from scanengine.ops.leaves import constant
from scanengine.ops.movement import broadcast, reshape
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Span, whole
from scanengine.shapecheck.data import read_array
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import (
    TensorLike,
    as_tensor,
    common_dtype,
    finish,
    holds_variables,
    number_in,
    operand,
    stored,
    to_size,
)
from scanengine.tensor._creation import steps_between
from scanengine.tensor._positions import true_positions
from scanengine.tensor._routes import Bounds, Route, Selection
from scanengine.tensor._variable import TensorVariable

_FAR = 2**62


def _position(bound: Size, size: Size, lowest: Size, highest: Size) -> Size:
    """A bound of a slice, counted from the start and clamped."""
    if at_most(0, bound):
        return minimum(bound, highest)
    if isinstance(bound, int) and lowest == 0:
        return algebra.shorten(size, -bound)
    return minimum(maximum(bound + less(bound, 0) * size, lowest), highest)


def _span(bounds: Bounds, size: Size) -> Span:
    """Python's ``slice.indices``, in the language of sizes."""
    start, stop, step = bounds[0], bounds[1], 1 if bounds[2] is None else bounds[2]
    down = less(step, 0)
    lowest, highest = -down, size - down
    last = select(down, lowest, highest) if stop is None else _position(stop, size, lowest, highest)
    if step == 1 and (start is None or (isinstance(start, int) and start >= 0)):
        return Span(start or 0, algebra.shorten(last, start or 0))  # the common case, kept canonical
    first = select(down, highest, lowest) if start is None else _position(start, size, lowest, highest)
    length = steps_between(first, last, step)
    if step == 1 and start is not None and stop is not None and isinstance(width := stop - start, int):
        length = minimum(length, width) if width >= 0 else length  # says that a window has a largest size
    return Span(first, length, step)


class _Index(NamedTuple):
    """The int64 positions for one axis."""

    positions: Value
    mask: Value | None = None
    """The mask that they come from, if any. They are then in range if the mask fits."""
    axis_of_mask: int = 0


def _from_mask(mask: TensorVariable, given: Any) -> list[_Index]:
    if holds_variables(given):
        positions = true_positions(mask._value)
    else:
        positions = [constant(each, INDEX) for each in np.nonzero(np.asarray(given))]
    return [_Index(each, mask._value, axis) for axis, each in enumerate(positions)]


def _indices(entry: Any) -> list[_Index]:
    """An entry that is no slice, as an index for each axis that it addresses."""
    if not isinstance(entry, TensorVariable) and not (isinstance(entry, list | tuple) and len(entry)):
        entry = read_array(entry, "an index", INDEX if isinstance(entry, list | tuple) else None)
    variable = as_tensor(entry) if not isinstance(entry, np.ndarray) or category_of(entry.dtype) else None
    if variable is not None and variable.ndim and variable.dtype == "bool":
        return _from_mask(variable, entry)
    if variable is None or variable._value.dtype not in INTEGERS:
        raise TypeError(
            f"an index is an integer, a slice, None, ... or an array of integers or booleans, not {entry!r}"
        )
    value = variable._value
    return [_Index(cast(elementwise("minimum", value, _FAR) if value.dtype == "uint64" else value, INDEX))]


def _entries(checks: Checks, key: Any, ndim: int) -> list[Any]:
    """The key with one slice or index for each axis. None and ``...`` stay, and take no axis."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        entries += [entry] if entry is None or entry is ... or isinstance(entry, slice) else _indices(entry)
    if sum(entry is ... for entry in entries) > 1:
        raise IndexError("an index can have only one ...")
    missing = ndim - sum(isinstance(entry, slice | _Index) for entry in entries)
    if missing < 0:
        checks.refuse(Code.TOO_MANY_INDICES)
    at = next((at + 1 for at, entry in enumerate(entries) if entry is ...), len(entries))
    return [*entries[:at], *[slice(None)] * missing, *entries[at:]]


def _bounds(checks: Checks, entry: slice) -> Bounds:
    def bound(x: Any) -> Size | None:
        size = None if x is None else to_size(checks, x, "a bound of a slice")
        return max(-_FAR, min(size, _FAR)) if isinstance(size, int) else size

    step = bound(entry.step)
    if step is not None:
        checks.forbid(1 - algebra.differ(step, 0), Code.BAD_SIZE, (step,))
    return bound(entry.start), bound(entry.stop), step


def _route(checks: Checks, x: Value, key: Any) -> Route:
    entries = _entries(checks, key, x.ndim)
    per_axis: list[Any] = [entry for entry in entries if isinstance(entry, slice | _Index)]
    indexed = [axis for axis, entry in enumerate(per_axis) if isinstance(entry, _Index)]
    indices = _checked_indices(checks, x, {axis: per_axis[axis] for axis in indexed})
    index_shape = indices[0].shape if indices else ()
    sliced = [axis for axis in range(x.ndim) if axis not in indexed]
    is_run = bool(indexed) and indexed[-1] - indexed[0] + 1 == len(indexed)
    axis = indexed[0] if is_run else 0

    bounds = [_bounds(checks, per_axis[each]) for each in sliced]
    spans = [_span(each, x.shape[at]) for each, at in zip(bounds, sliced, strict=True)]
    lengths = iter(span.length for span in spans)
    sizes = [
        1 if entry is None else next(lengths)
        for entry in entries
        if entry is None or isinstance(entry, slice)
    ]

    # The indices' axes take their place if the indices stand together, and otherwise come first.
    places = [at for at, entry in enumerate(entries) if isinstance(entry, _Index)]
    together = bool(places) and places[-1] - places[0] + 1 == len(places)
    before = sum(entry is not ... for entry in entries[: places[0]]) if together else 0
    index_axes = range(axis, axis + len(index_shape))
    others = [each for each in range(len(spans) + len(index_shape)) if each not in index_axes]
    lead = axis if together else 0
    return Route(
        Selection(
            order=(*sliced[:axis], *indexed, *sliced[axis:]),
            axis=axis,
            indices=tuple(indices),
            window=(*spans[:axis], *whole(index_shape), *spans[axis:]),
        ),
        bounds=(*bounds[:axis], *[(None, None, None)] * len(index_shape), *bounds[axis:]),
        final_order=(*others[:lead], *index_axes, *others[lead:]),
        shape=(*sizes[:before], *index_shape, *sizes[before:]),
        in_last_step=_is_history(x) and _is_last(per_axis[0] if 0 in indexed else bounds[0], x.shape[0]),
    )


def _is_history(x: Value) -> bool:
    x = unannotated(x)
    return isinstance(x.op, Scan) and x in x.op.results(x.node).stacked


def _is_last(entry: _Index | Bounds, size: Size) -> bool:
    return is_last_position(entry.positions, size) if isinstance(entry, _Index) else entry == (-1, None, None)


def _checked_indices(checks: Checks, x: Value, indices: dict[int, _Index]) -> list[Value]:
    """`indices`, by axis, broadcast together and demanded to be in range."""
    if not indices:
        return []
    written = [index.positions for index in indices.values()]
    together = Checks("indices", *written)
    aligned = together.broadcast(written)
    shape = common_shape([index.shape for index in aligned])
    result = [together.attach(broadcast(index, shape)) for index in aligned]
    for (axis, (positions, mask, axis_of_mask)), index in zip(indices.items(), result, strict=True):
        if mask is None:
            checks.in_range(index if positions.ndim else positions, x.shape[axis], axis)
        else:
            fit = Checks("indexing by a mask", mask, x)
            fit.equal(mask.shape[axis_of_mask], x.shape[axis], Code.SPECIFIED, (axis_of_mask, axis))
            checks.mention(fit.attach(mask))
    return result


class Subtensor(TensorVariable):
    """``x[key]``, which remembers where it lies so that `set_subtensor` can write there."""

    def __init__(self, whole: TensorVariable, key: Any) -> None:
        checks = Checks("indexing", whole._value)
        self._whole = whole
        self._route = _route(checks, whole._value, key)
        super().__init__(checks.attach(self._route.read(whole._value)))


def _write(name: str, target: TensorVariable, new: TensorLike, *, adds: bool) -> TensorVariable:
    if not isinstance(target, Subtensor):
        raise TypeError(f"{name} takes the result of indexing, as in {name}(x[2:], y)")
    base, part = target._whole._value, operand(new)
    fits_any = number_in(part) in (0, 1)
    if not (fits_any or base.is_float or np.can_cast(common_dtype([target, part]), base.dtype, "same_kind")):
        raise TypeError(
            f"{name} cannot put {part.dtype} values into an array of {base.dtype}; cast them first"
        )
    checks = Checks(name, target._value, part._value)
    checks.mention(target._value)
    # NumPy refuses to store one of its own integers that does not fit, but lets a sum wrap around.
    value = stored(name, int(new) if isinstance(new, np.integer) and not adds else new, base)
    while value.ndim > target.ndim:  # NumPy allows extra leading axes of length 1
        checks.equal(value.shape[0], 1, Code.FIT, (None, part.ndim - value.ndim))
        value = reshape(value, value.shape[1:])
    return finish(checks, target._route.write(base, checks.fit(value, target._value.shape), adds=adds))


def set_subtensor(target: TensorVariable, new: TensorLike) -> TensorVariable:
    """For ``target = x[key]``: a copy of `x` with that part replaced. Of repeated indices the last wins.

    >>> T.set_subtensor(T.arange(4)[1::2], 9).eval().tolist()
    [0, 9, 2, 9]
    """
    return _write("set_subtensor", target, new, adds=False)


def inc_subtensor(target: TensorVariable, increment: TensorLike) -> TensorVariable:
    """For ``target = x[key]``: a copy of `x` with `increment` added there, once for each repeated index."""
    return _write("inc_subtensor", target, increment, adds=True)


class At:
    """``x.at``, for JAX's way of writing: ``x.at[key].set(y)``."""

    def __init__(self, whole: TensorVariable) -> None:
        self._whole = whole

    def __getitem__(self, key: Any) -> _Part:
        return _Part(Subtensor(self._whole, key))

    def __iter__(self) -> NoReturn:
        raise TypeError("`x.at` is for indexing, as in x.at[key].set(y)")


@dataclass(frozen=True, eq=False)
class _Part:
    target: Subtensor

    def get(self) -> TensorVariable:
        return self.target

    def set(self, values: TensorLike) -> TensorVariable:
        """See `set_subtensor`."""
        return _write(".at[].set", self.target, values, adds=False)

    def add(self, values: TensorLike) -> TensorVariable:
        """See `inc_subtensor`."""
        return _write(".at[].add", self.target, values, adds=True)
