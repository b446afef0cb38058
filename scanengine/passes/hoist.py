"""Moving out of a loop the work that no carry reaches: ``x[t] @ w`` becomes one product.

Invariant work needs no pass, because bodies are open. Cheap elementwise work stays inside,
where its data is in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import at_most, product
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import assume
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import Reduce
from scanengine.ops.scan import Scan, sequence_of
from scanengine.ops.segments import in_segments
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_loops
from scanengine.passes.time_batching import TimeBatcher

_SEGMENT_ROWS = 1024
_LEAST_SEGMENT = 32
_SMALL_TEMPORARY = 64


def gains_from_batching(node: Node, target: PassTarget) -> bool:
    """Whether `node` is a product with so few rows that the device does it better for all steps at once."""
    if not isinstance(node.op, MatMul):
        return False
    a, b = node.inputs
    has_enough_rows = target.product_rows is not None and at_most(target.product_rows, a.shape[-2])
    return not has_enough_rows and not at_most(product(b.shape), _SMALL_TEMPORARY)


def _hoistable(loop: Scan, batcher: TimeBatcher, target: PassTarget) -> list[Value]:
    if loop.stop is not None or not loop.may_stack:
        return []
    possible = [node for node in loop.nodes if node.outputs[0] in batcher.possible]
    products = [node.outputs[0] for node in possible if gains_from_batching(node, target)]
    return products + (_reductions_of(products, possible) if target.hoists_reductions else [])


def _reductions_of(products: Sequence[Value], nodes: Sequence[Node]) -> list[Value]:
    """Such as the mean and the variance of a layer norm. Nothing on the way is larger than its product."""
    sizes = {x: product(x.shape) for x in products}
    for node in nodes:
        [value, *_] = node.outputs
        if fitting := [
            sizes[x] for x in node.inputs if x in sizes and at_most(product(value.shape), sizes[x])
        ]:
            sizes.setdefault(value, fitting[0])
    return [x for x in sizes if isinstance(x.op, Reduce)]


def segment_loops(roots: Roots, target: PassTarget) -> Roots:
    """A forward loop that stacks nothing hoists a segment at a time, so its memory does not grow with it."""

    def segment(loop: Scan) -> Sequence[Value] | None:
        products = [] if loop.stacks or loop.reverse else _hoistable(loop, TimeBatcher(loop), target)
        if not products:
            return None
        rows = max(n if isinstance(n := x.shape[0], int) else _SEGMENT_ROWS for x in products)
        steps = max(_SEGMENT_ROWS // max(rows, 1), _LEAST_SEGMENT)
        if at_most(loop.length, steps):
            return None
        return (*in_segments(loop, steps).run().finals, from_size(loop.length))

    return rewrite_loops(roots, segment)


def hoist(roots: Roots, target: PassTarget) -> Roots:
    def move_out(loop: Scan) -> Sequence[Value] | None:
        batcher = TimeBatcher(loop)
        if _is_plain_map(loop, batcher):
            return (*(batcher.of(value) for value, _ in loop.stacks), from_size(loop.length))
        sequences = {x: sequence_of(loop.scope, batcher.of(x)) for x in _hoistable(loop, batcher, target)}
        if not sequences:
            return None
        rows = {value: assume(sequence.row, value.shape) for value, sequence in sequences.items()}
        return replace(loop, sequences=(*loop.sequences, *sequences.values())).substituted(rows).run().flat()

    return rewrite_loops(roots, move_out)


def _is_plain_map(loop: Scan, batcher: TimeBatcher) -> bool:
    """Whether the loop need not exist, and none of its temporaries dwarfs what it reads and stacks."""
    if loop.carries or loop.stop is not None or not (loop.may_stack or loop.length == 1):
        return False
    stored = [_SMALL_TEMPORARY, *(4 * product(x.shape) for x in (*loop.parameters(), *loop.step_results()))]
    values = [node.outputs[0] for node in loop.nodes]
    limits = list(dict.fromkeys(stored))[:8]
    return all(x in batcher.possible and any(at_most(product(x.shape), n) for n in limits) for x in values)
