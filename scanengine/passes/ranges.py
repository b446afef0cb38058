"""Computing a sequence that is made from ranges a row at a time, in the step.

``arange(1, cap)`` is arithmetic on an iota. As an array it costs `cap` elements, however few steps
the loop that reads it runs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.node import Value
from scanengine.graph.rebuild import Rebuilder
from scanengine.ops.elementwise import add, multiply
from scanengine.ops.leaves import Iota, from_size, iota
from scanengine.ops.movement import Broadcast, reshape
from scanengine.ops.scan import Scan, sequence_of
from scanengine.ops.slices import Span
from scanengine.passes.narrowing import Part, narrowed, parts_beneath
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_loops

_MAX_PARTS = 64
_FIRST_ROW = Span(0, 1)
"""Its `step` leads to the later ones."""


def compute_ranges(roots: Roots, target: PassTarget) -> Roots:
    """A bounded look beneath each sequence, and one more visit to the bodies that read a range."""
    return rewrite_loops(roots, _compute_in_step)


def _compute_in_step(loop: Scan) -> Sequence[Value] | None:
    if not (
        ranges := [sequence for sequence in loop.sequences if _is_better_computed(sequence.source, loop)]
    ):
        return None
    # Not `loop.step`: arithmetic on that is taken never to wrap around, and on a row it may.
    count = sequence_of(loop.scope, iota(loop.length))

    @functools.cache
    def row(part: Part) -> Value:
        x, axis, span = part
        if isinstance(x.op, Iota):
            return reshape(add(multiply(count.row, from_size(span.step)), from_size(span.start)), [1])
        return x if x.shape[axis] == 1 else narrowed(part, Rebuilder(), row)

    rows = {
        sequence.row: reshape(row((sequence.source, 0, _FIRST_ROW)), sequence.row.shape)
        for sequence in ranges
    }
    sequences = (*(sequence for sequence in loop.sequences if sequence not in ranges), count)
    return replace(loop, sequences=sequences).substituted(rows).run().flat()


def _is_better_computed(source: Value, loop: Scan) -> bool:
    """Whether `source` is made from ranges, and storing it could take more memory than the loop's results."""
    parts: set[Part] = set()
    pending = [(source, 0, _FIRST_ROW)]
    while pending:
        x, axis, _ = part = pending.pop()
        if part not in parts and x.shape[axis] != 1:
            beneath = parts_beneath(*part)
            if len(parts) == _MAX_PARTS or not (beneath or isinstance(x.op, Iota | Broadcast)):
                return False
            parts.add(part)
            pending += beneath.values()
    if not parts or isinstance(source.op, Iota):
        return False
    reads_a_part = loop.stop is not None or any(x.shape[axis] != loop.length for x, axis, _ in parts)
    return reads_a_part or (not loop.stacks and source.ndim == 1)
