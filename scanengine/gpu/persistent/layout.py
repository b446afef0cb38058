"""A sharded step on a mesh of definite size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scanengine.gpu.mesh import Dimension, Mesh
from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.step_kernels import StepKernel
from scanengine.graph.sizes import Shape, Size, ceil_divide, maximum

_MOST_UNROLLED_POINTS = 256
_MOST_UNROLLED_INSTRUCTIONS = 4096


class Partition(NamedTuple):
    """Of one dimension."""

    blocks: int
    threads: int
    slots: int
    is_elastic: bool = False
    """Whether a call launches as many blocks as its length needs. `blocks` is then what is expected."""


class Layout:
    def __init__(self, lengths: Sequence[Size], partitions: Sequence[Partition], extents: Extents) -> None:
        self._partitions, self._extents = partitions, extents
        self.mesh = Mesh(
            [
                Dimension(
                    maximum(ceil_divide(n, x.threads * x.slots), 1) if x.is_elastic else x.blocks, x.threads
                )
                for n, x in zip(lengths, partitions, strict=True)
            ]
        )
        self.across_blocks = [at for at, each in enumerate(self.mesh.dimensions) if each.blocks != 1]
        self.across_threads = [at for at, each in enumerate(self.mesh.dimensions) if each.threads != 1]
        self.divided = sorted({*self.across_blocks, *self.across_threads})

    def mapped(self, kernel: StepKernel) -> dict[int, int]:
        """Without the dimensions that have just one thread."""
        return {at: axis for at, axis in kernel.mapped.items() if at in self.divided}

    def slots(self, dimension: int, length: Size) -> Size:
        partition = self._partitions[dimension]
        if partition.is_elastic:
            return partition.slots
        most = self._extents.most(length)
        return ceil_divide(length if most is None else most, partition.blocks * partition.threads)

    def chunk(self, dimension: int, length: Size) -> Size:
        """The positions that a block has."""
        return self.slots(dimension, length) * self._partitions[dimension].threads

    def shape(self, kernel: StepKernel) -> Shape:
        """Of one thread's work."""
        slots = {axis: self.slots(at, kernel.shape[axis]) for at, axis in self.mapped(kernel).items()}
        return tuple(slots.get(axis, length) for axis, length in enumerate(kernel.shape))

    def unrolled(self, kernel: StepKernel) -> frozenset[int]:
        """As many axes as a budget allows, those of the mesh first."""
        known = {axis: n for axis, n in enumerate(self.shape(kernel)) if isinstance(n, int)}
        room = min(_MOST_UNROLLED_POINTS, _MOST_UNROLLED_INSTRUCTIONS // len(kernel.instructions))
        found, points = set(), 1
        for axis in sorted(known, key=lambda axis: (axis not in kernel.mapped.values(), known[axis])):
            if known[axis] <= 1 or points * known[axis] <= room:
                found.add(axis)
                points *= max(known[axis], 1)
        return frozenset(found)
