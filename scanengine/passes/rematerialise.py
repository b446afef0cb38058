"""Rematerialisation: a large, cheap state is saved every few steps, and computed again for its gradient.

The backward loop becomes a loop over segments. Each computes its states again from a checkpoint,
into a buffer that stays in the cache, and then goes back through them. The checkpoints are a strided
slice of the forward loop's history, of which lowering stores only the rows that the slice keeps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.node import Node, Scope, Value
from scanengine.graph.sizes import Size, ceil_divide, product
from scanengine.graph.walk import ancestors
from scanengine.ops.control import Guard
from scanengine.ops.leaves import from_size, parameter, step_parameter, undefined
from scanengine.ops.product import MatMul
from scanengine.ops.scan import Carry, Scan, ScanSequence, Stack, sequence_of
from scanengine.ops.segments import segment_bounds, segment_of
from scanengine.ops.slices import Span, along, set_slice, take_rows, take_slice
from scanengine.passes.rewrite import PassTarget, Rewriter, Roots

_LEAST_BYTES = 1 << 15
_LEAST_SAVING = 2
"""The states must be so many times all else that a step reads and stores."""
_SEGMENT_BYTES = 1 << 21
_SHORTEST, _LONGEST = 16, 32


def rematerialise(roots: Roots, target: PassTarget) -> Roots:
    if not target.rematerialises:
        return roots
    nodes = ancestors(roots, bodies=True)
    reads = Counter([*roots, *(x for node in nodes for x in (*node.operands, *node.op.body()))])
    chosen = {
        node: histories
        for node in nodes
        if isinstance(node.op, Scan) and node.op.reverse and (histories := _histories(node.op, reads))
    }
    return _Rematerialising(chosen).run(roots) if chosen else roots


def _bytes(values: Sequence[Value]) -> int | None:
    counts = [product(x.shape) * x.dtype.itemsize for x in values]
    known = [count for count in counts if isinstance(count, int)]
    return sum(known) if len(known) == len(counts) else None


def _carry_of(history: Value) -> Carry | None:
    """The carry whose states before each step `history` holds."""
    if not isinstance(loop := history.op, Scan) or loop.reverse or loop.stop is not None:
        return None
    stacks = dict(zip(loop.results(history.node).stacked, loop.stacks, strict=True))
    return next((c for c in loop.carries if history in stacks and c.current is stacks[history].value), None)


def _histories(backward: Scan, reads: Counter[Value]) -> list[int]:
    """The sequences of `backward` that are better computed again, by position."""
    found = {
        at: carry for at, sequence in enumerate(backward.sequences) if (carry := _carry_of(sequence.source))
    }
    found = {at: c for at, c in found.items() if reads[backward.sequences[at].source] == 1}
    found = {at: c for at, c in found.items() if (_bytes([c.current]) or 0) >= _LEAST_BYTES}
    if len(sources := {backward.sequences[at].source.node for at in found}) != 1:
        return []
    forward = sources.pop().op
    assert isinstance(forward, Scan)
    states = [carry.current for carry in found.values()]
    kept = [stack.value for stack in forward.stacks if stack.value not in states]
    rest = _bytes(
        [
            *kept,
            *(sequence.row for sequence in forward.sequences),
            *(stack.value for stack in backward.stacks),
        ]
    )
    if rest is None or (_bytes(states) or 0) < _LEAST_SAVING * rest or forward.length != backward.length:
        return []
    again = ancestors((c.next for c in found.values()), lambda x: forward.owns(x) and x not in kept)
    others = {carry.current for carry in forward.carries} - set(states)
    is_cheap = not any(isinstance(n.op, MatMul | Scan | Guard) or n.outputs[0] in others for n in again)
    return list(found) if is_cheap else []


class _Rematerialising(Rewriter):
    def __init__(self, chosen: dict[Node, list[int]]) -> None:
        super().__init__()
        self._chosen = chosen

    def visit(self, node: Node) -> Sequence[Value | None]:
        if node not in self._chosen:
            return super().visit(node)
        assert isinstance(node.op, Scan)
        backward = node.op.rebuilt(self)
        return _in_segments(backward, [backward.sequences[at] for at in self._chosen[node]])


def _in_segments(backward: Scan, histories: list[ScanSequence]) -> Sequence[Value]:
    steps = min(
        max(_SEGMENT_BYTES // (_bytes([sequence.row for sequence in histories]) or 1), _SHORTEST), _LONGEST
    )
    segment = step_parameter(scope := Scope())
    count, (first, length) = ceil_divide(backward.length, steps), segment_bounds(backward, segment, steps)
    checkpoints = [
        sequence_of(scope, take_slice(x, along(x.shape, 0, Span(0, count, steps)))) for _, x in histories
    ]
    again = _recomputed([x for _, x in histories], [sequence.row for sequence in checkpoints], first, length)
    sources = {row: take_rows(x, first, length) for row, x in backward.sequences}
    sources |= {sequence.row: states for sequence, states in zip(histories, again, strict=True)}
    currents = [parameter(scope, *carry.current.type) for carry in backward.carries]
    starts = dict(zip(backward.carries, currents, strict=True))
    finals, stacked, _ = segment_of(backward, starts, sources, backward.stacks, first, length).run()

    carries = [
        Carry(now, old.initial, new) for now, old, new in zip(currents, backward.carries, finals, strict=True)
    ]
    for rows in stacked:
        whole = parameter(scope, rows.dtype, (backward.length, *rows.shape[1:]))
        filled = set_slice(whole, along(whole.shape, 0, Span(first, length)), rows)
        carries.append(Carry(whole, undefined(whole.shape, whole.dtype), filled))
    outer = replace(
        backward, step=segment, length=count, carries=tuple(carries), sequences=tuple(checkpoints), stacks=()
    )
    return (*outer.run().finals, from_size(backward.length))


def _recomputed(
    histories: list[Value], checkpoints: list[Value], first: Size, length: Size
) -> Sequence[Value]:
    """The rows of `histories` from `first` on. The steps read whatever else the forward loop has stored."""
    node = histories[0].node
    forward = node.op
    assert isinstance(forward, Scan)
    starts = {
        carry: x for history, x in zip(histories, checkpoints, strict=True) if (carry := _carry_of(history))
    }
    stored = {
        stack.value: rows for stack, rows in zip(forward.stacks, forward.results(node).stacked, strict=True)
    }
    stored = {x: rows for x, rows in stored.items() if rows not in histories and forward.owns(x)}
    sources = {x: take_rows(rows, first, length) for x, rows in (stored | dict(forward.sequences)).items()}
    return (
        segment_of(forward, starts, sources, [Stack(c.current) for c in starts], first, length).run().stacked
    )
