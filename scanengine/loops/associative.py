"""`associative_scan`: chunks are scanned side by side, then their totals, which are then applied to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from scanengine.graph.node import Value
from scanengine.graph.sizes import Size, floor_divide, less, maximum, minimum, product, select, shorten, total
from scanengine.loops.builder import LoopSpec, build_loop
from scanengine.loops.protocol import Returned, Tapped, Updates, parameter_names, read_output
from scanengine.loops.recurrence import loop_name
from scanengine.loops.states import as_state
from scanengine.ops.gather import take_row
from scanengine.ops.leaves import lanes
from scanengine.ops.movement import assume, broadcast, move_axes, reshape
from scanengine.ops.slices import concatenate, flip, take_rows
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import to_axis, to_value
from scanengine.tensor._variable import TensorVariable

_SHORTEST_CHUNK = 32
_MOST_CHUNKS = 2048
_FEWEST_CHUNKS = 8
"""Chunks double the work, so fewer would gain nothing."""


class _Combiner:
    """The user's function, on lists of values whose first axis is the one that is scanned."""

    def __init__(self, fn: Callable[[Any, Any], Any], elems: Any, axes: Sequence[int]) -> None:
        self._fn, self._elems, self._axes = fn, elems, axes
        self._structure = pytrees.flatten(elems)[1]

    def tree(self, values: Sequence[Value]) -> Any:
        pairs = zip(values, self._axes, strict=True)
        return pytrees.unflatten(
            self._structure, (TensorVariable(move_axes(x, [0], axis)) for x, axis in pairs)
        )

    def __call__(self, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        returned = self._fn(left := self.tree(earlier), self.tree(later))
        if (leaves := pytrees.leaves_like(self._structure, returned)) is None:
            wanted, got = pytrees.outline(self._elems), pytrees.outline(returned)
            raise TypeError(f"the elements are {wanted}, but fn returned {got}")
        given = zip(pytrees.paths(self._structure, "elems"), leaves, pytrees.flatten(left)[0], strict=True)
        found = (as_state(f"`{path}`", read_output(new), old._value, Code.STATE) for path, new, old in given)
        return [move_axes(x, [axis], 0) for x, axis in zip(found, self._axes, strict=True)]

    def in_order(self, sequences: Sequence[Value]) -> list[Value]:
        """The running combination along the first axis of ``[steps, chunks, ...]``."""
        length = sequences[0].shape[0]
        one, rest = minimum(length, 1), shorten(length, 1)

        def step(rows: list[TensorVariable], states: list[TensorVariable]) -> Returned:
            combined = self([x._value for x in states], [x._value for x in rows])
            return Returned(list(map(TensorVariable, combined)), Updates(), None)

        rows = [Tapped(TensorVariable(take_rows(x, one, rest)), (0,)) for x in sequences]
        starts = [Tapped(TensorVariable(take_row(x, 0)), (-1,)) for x in sequences]
        stacked = build_loop(step, LoopSpec(rows, starts, name=loop_name(self._fn))).stacked
        pairs = zip(sequences, stacked, strict=True)
        return [assume(concatenate([take_rows(x, 0, one), y._value], 0), x.shape) for x, y in pairs]


def _merged(x: Value) -> Value:
    """``[steps, chunks, ...]`` as one sequence."""
    return reshape(move_axes(x, [1], 0), (product(x.shape[:2]), *x.shape[2:]))


def _in_chunks(combine: _Combiner, sequences: Sequence[Value], chunks: Size) -> list[Value]:
    length = sequences[0].shape[0]
    steps = floor_divide(length, chunks)
    covered, others = chunks * steps, maximum(chunks - 1, 0)
    split = (reshape(take_rows(x, 0, covered), (chunks, steps, *x.shape[1:])) for x in sequences)
    local = combine.in_order([move_axes(x, [1], 0) for x in split])

    # The few elements that no chunk covers go on from the last total.
    left_over = maximum(length - covered, 0)
    ends = (
        concatenate([take_row(y, -1), take_rows(x, covered, left_over)], 0)
        for x, y in zip(sequences, local, strict=True)
    )
    totals = [_merged(x) for x in combine.in_order([reshape(x, (x.shape[0], 1, *x.shape[1:])) for x in ends])]

    before = (reshape(take_rows(x, 0, others), (others, 1, *x.shape[1:])) for x in totals)
    repeated = [
        reshape(broadcast(x, (others, steps, *x.shape[2:])), (others * steps, *x.shape[2:])) for x in before
    ]
    flat = list(map(_merged, local))
    later = combine(repeated, [take_rows(x, steps, others * steps) for x in flat])
    parts = zip(flat, later, totals, strict=True)
    return [concatenate([take_rows(x, 0, steps), y, take_rows(z, chunks, left_over)], 0) for x, y, z in parts]


def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """``elems[0]``, ``fn(elems[0], elems[1])`` and so on along `axis`, for an associative `fn`.

    `elems` is a pytree of arrays. `fn` gets two such pytrees, which keep the axis, and combines them position
    by position. With `reverse` it starts from the last element. The work is linear in the length, and the
    axis is divided among the device's lanes where the other axes leave some idle.

    >>> se.associative_scan(T.maximum, T.as_tensor([1, 3, 2, 5])).eval().tolist()
    [1, 3, 3, 5]
    """
    parameter_names(fn, 2, "associative_scan passes two pytrees of elements")
    if not (values := [to_value(x) for x in pytrees.flatten(elems)[0]]):
        raise ValueError("associative_scan needs an array to scan")
    with pytrees.suggesting_arrays(elems):
        axes = [to_axis(Checks("associative_scan", x), axis, x.ndim) for x in values]
    length, sequences = values[0].shape[axes[0]], []
    for x, own in zip(values, axes, strict=True):
        checks = Checks("associative_scan", values[0], x)
        checks.equal(length, x.shape[own], Code.SEQUENCE_LENGTHS, (axes[0], own))
        first = move_axes(x, [own], 0)
        first = checks.attach(assume(first, (length, *first.shape[1:])))
        sequences.append(flip(first, [0]) if reverse else first)

    idle = floor_divide(lanes().as_size(), maximum(total(product(x.shape[1:]) for x in sequences), 1))
    wanted = minimum(minimum(idle, floor_divide(length, _SHORTEST_CHUNK)), _MOST_CHUNKS)
    chunks = maximum(select(less(wanted, _FEWEST_CHUNKS), 1, wanted), 1)
    combine = _Combiner(fn, elems, axes)
    found = (
        assume(y, x.shape) for x, y in zip(sequences, _in_chunks(combine, sequences, chunks), strict=True)
    )
    return combine.tree([flip(x, [0]) if reverse else x for x in found])
