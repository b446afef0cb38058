"""Reading ``h[-1]`` from a carry, so that a loop read only at its end stores no history."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.node import Node, Value
from scanengine.graph.walk import ancestors
from scanengine.ops.gather import Gather, is_last_position
from scanengine.ops.leaves import parameter
from scanengine.ops.movement import assume, zeros_like
from scanengine.ops.scan import Carry, Scan
from scanengine.passes.rewrite import Rewriter, Roots, Target


def read_last_rows(roots: Roots, target: Target) -> Roots:
    """Two visits per node: one to find the reads, and one to give them carries."""
    nodes = ancestors(roots, bodies=True)
    reads = {node for node in nodes if _reads_last_row(node)}
    read_whole = {
        *roots,
        *(x for node in nodes if node not in reads for x in (*node.operands, *node.op.body())),
    }
    return _LastRows(reads, {node.inputs[0] for node in reads} - read_whole).run(roots) if reads else roots


def _reads_last_row(node: Node) -> bool:
    match node.op, node.inputs:
        case Gather(0), [Value(Scan(reverse=False) as loop) as stacked, index]:
            return stacked in loop.results(stacked.node).stacked and is_last_position(index, stacked.shape[0])
    return False


class _LastRows(Rewriter):
    def __init__(self, reads: set[Node], read_only_at_end: set[Value]) -> None:
        super().__init__()
        self._reads = reads
        self._read_only_at_end = read_only_at_end
        self._last_rows: dict[Value, Value] = {}

    def visit(self, node: Node) -> Sequence[Value | None]:
        if node in self._reads and node.inputs[0] in self._last_rows:
            return [assume(self._last_rows[node.inputs[0]], self.sizes(node.outputs[0].shape))]
        if not isinstance(node.op, Scan):
            return super().visit(node)
        loop = node.op.rebuilt(self)
        stacked = dict(
            zip(node.op.results(node).stacked, (stack.value for stack in loop.stacks), strict=True)
        )
        carried = {carry.next for carry in loop.carries}
        extra = dict.fromkeys(
            x for old, x in stacked.items() if old in self._read_only_at_end and x not in carried
        )
        carries = (*loop.carries, *(Carry(parameter(loop.scope, *x.type), zeros_like(x), x) for x in extra))
        results = replace(loop, carries=carries).run()
        finals = {carry.next: final for carry, final in zip(carries, results.finals, strict=True)}
        self._last_rows |= {old: finals[x] for old, x in stacked.items() if x in finals}
        return (*results.finals[: len(loop.carries)], *results.stacked, results.steps)
