"""Anti-dependences: an update can work in place only after the other reads of its base.

A view or a fused lookup reads as late as whatever uses it. Where that would be after the update,
the part that it reads is copied first, and not the whole base.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from scanengine.graph.node import Node, Value
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.leaves import Constant
from scanengine.ops.movement import Reshape, Transpose
from scanengine.ops.regions import Regions
from scanengine.ops.scan import Scan
from scanengine.ops.slices import SetSlice, Slice
from scanengine.ops.updates import updated_in_place
from scanengine.passes.time_batching import VIEWS


class Overwrites:
    """Sets of updates are the bits of an int."""

    def __init__(
        self, regions: Regions, users: Mapping[Value, Sequence[Node]], fusible: Collection[Node]
    ) -> None:
        self._regions, self._users = regions, users
        self._bits = {node: 1 << at for at, node in enumerate(filter(_bases, regions.order))}
        self.after: defaultdict[Node, int] = defaultdict(int)
        """The updates that each node depends on."""
        self.before: defaultdict[Node, int] = defaultdict(int)
        """The updates that should wait for each node."""
        self.waits_for: dict[Node, list[Node]] = {}
        """The reads that each update should wait for."""
        self.copied: set[Node] = set()
        """The slices and lookups that must store what they read."""
        if not self._bits:
            return
        for node in regions.order:
            for x in node.operands:
                self.after[node] |= self.after[x.node] | self._bits.get(x.node, 0)
        read_after = self._read_after(fusible)
        for update, bit in self._bits.items():
            self.waits_for[update] = self._reads_of_base(update, read_after)
            for node in self.waits_for[update]:
                self.before[node] |= bit
        for node in reversed(regions.order):
            for x in node.operands:
                self.before[x.node] |= self.before[node]

    def _read_after(self, fusible: Collection[Node]) -> dict[Node, int]:
        """For each view or fusible node, the updates that may have begun when it is at last read."""
        found: dict[Node, int] = {}
        roots = set(self._regions.roots)
        for node in reversed(self._regions.order):
            is_view = isinstance(node.op, VIEWS)
            if is_view or node in fusible:
                found[node] = -1 if is_view and node.outputs[0] in roots else 0
                for user in self._users[node.outputs[0]]:
                    is_read_in_place = is_view and node.outputs[0] not in _bases(user)
                    found[node] |= self.after[user] | (self._bits.get(user, 0) if is_read_in_place else 0)
                    if user in fusible or (is_view and isinstance(user.op, VIEWS)):
                        found[node] |= found[user]
        return found

    def _reads_of_base(self, update: Node, read_after: Mapping[Node, int]) -> list[Node]:
        bit, reads = self._bits[update], []
        pending = [_stored(base) for base in _bases(update)]
        while pending:
            value = pending.pop()
            for node in self._users[value]:
                if node is update or self.after[node] & bit:
                    continue
                if self._regions.when_read(value, node).excludes(self._regions[update]):
                    continue
                if isinstance(node.op, Slice | Gather) and read_after.get(node, 0) & bit:
                    self.copied.add(node)
                if isinstance(node.op, VIEWS) and node not in self.copied:
                    pending.append(node.outputs[0])
                else:
                    reads.append(node)
        return reads


def _stored(x: Value) -> Value:
    while isinstance(x.op, Reshape | Transpose):
        x = x.inputs[0]
    return x


def _bases(node: Node) -> list[Value]:
    """The arrays that `node` would rather overwrite than copy."""
    bases: Sequence[Value] = ()
    if isinstance(node.op, SetSlice | Scatter):
        bases = node.inputs[:1]
    elif isinstance(node.op, Scan):
        bases = [carry.initial for carry in updated_in_place(node.op)]
    return [x for x in bases if not isinstance(_stored(x).op, (Constant, *VIEWS))]
