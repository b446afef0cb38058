"""Positions that are computed from counts. They are in range by construction, so they need no check."""

from __future__ import annotations

from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import Value
from scanengine.graph.sizes import maximum, product
from scanengine.ops.elementwise import cast, elementwise
from scanengine.ops.gather import scatter
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import full, reshape
from scanengine.ops.reduce import cumsum_along, reduce
from scanengine.ops.slices import take_rows


def repeated_positions(counts: Value) -> Value:
    """Each position of the vector `counts`, as many times as it says: ``[2, 0, 1] -> [0, 0, 2]``."""
    counts = cast(counts, INDEX)
    total = maximum(reshape(reduce("sum", counts, [0]), ()).as_size(), 0)
    ones = full(counts.shape, 1, INDEX)
    run_ends = scatter(full((total + 1,), 0, INDEX), 0, [cumsum_along(counts, 0)], ones, adds=True)
    return cumsum_along(take_rows(run_ends, 0, total), 0)


def true_positions(mask: Value) -> list[Value]:
    """For each axis, where `mask` is true, in row-major order."""
    rest = repeated_positions(reshape(mask, [product(mask.shape)]))
    positions = []
    for size in mask.shape[:0:-1]:
        positions.append(elementwise("remainder", rest, from_size(size)))
        rest = elementwise("floor_divide", rest, from_size(size))
    return [rest, *reversed(positions)]
