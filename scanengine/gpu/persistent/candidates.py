"""Every mesh that could take a sharded step. They are costed all at once, as arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanengine.gpu.mesh import WARP, power_of_two
from scanengine.gpu.persistent.layout import Partition
from scanengine.gpu.persistent.sharding import Sharding
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel
from scanengine.lowering.kernel import Access, AxisKind

_MOST_THREADS, _PRODUCT_THREADS = 512, (128, 256)
_SLOTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)

Numbers: TypeAlias = NDArray[Any]
"""One for each mesh."""


class PointSet(NamedTuple):
    """Some of a kernel's points, in the terms that decide how many of them a thread has."""

    mapped: tuple[tuple[int, int], ...]
    """Dimensions, each with the length of its axis."""
    serial: int

    @property
    def whole(self) -> int:
        return self.serial * math.prod(length for _, length in self.mapped)


class Candidates:
    """`blocks`, `threads`, `slots` and `lanes` are each ``[dimensions, meshes]``."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding, self._expected = sharding, sharding.extents.expected
        self._has_products = any(each.purpose is Purpose.RESIDENT_PRODUCT for each in sharding.kernels)
        self.exchanged = sharding.exchanged()
        self._is_free = [self._is_independent(at) for at in range(len(sharding.lengths))]
        self.blocks, self.threads, self.slots = self._with_helpers(self._meshes())
        self.per_block = self.threads.prod(axis=0)
        self.lanes = np.clip(WARP // (self.per_block // self.threads.cumprod(axis=0)), 1, self.threads)
        self._counts: dict[PointSet, Numbers] = {}

    def zeros(self) -> Numbers:
        return np.zeros(len(self.per_block))

    def has_masks(self) -> Numbers:
        """Whether some threads lack some of their several slots."""
        lengths = np.array([self._expected(n) for n in self._sharding.lengths])[:, None]
        found: Numbers = ((self.blocks * self.threads * self.slots != lengths) & (self.slots > 1)).any(axis=0)
        return found

    def partitions(self, mesh: int) -> list[Partition]:
        numbers = np.stack([self.blocks, self.threads, self.slots])[..., mesh].T.tolist()
        return [
            Partition(blocks, threads, slots, is_elastic=is_free and not isinstance(length, int))
            for (blocks, threads, slots), is_free, length in zip(
                numbers, self._is_free, self._sharding.lengths, strict=True
            )
        ]

    def points(self, kernel: StepKernel, axes: Iterable[int]) -> PointSet:
        lengths = {axis: self._expected(kernel.shape[axis]) for axis in axes}
        mapped = sorted((at, lengths.pop(axis)) for at, axis in kernel.mapped.items() if axis in lengths)
        return PointSet(tuple(mapped), math.prod(lengths.values()))

    def elements(self, kernel: StepKernel, access: Access) -> PointSet:
        return self.points(kernel, [axis for axis, stride in enumerate(access.strides) if stride != 0])

    def count(self, points: PointSet) -> Numbers:
        """How many of `points` a thread has."""
        if points not in self._counts:
            slots = (-(-length // (self.blocks[at] * self.threads[at])) for at, length in points.mapped)
            self._counts[points] = math.prod(slots, start=self.zeros() + points.serial)
        return self._counts[points]

    def total(self, weights: Mapping[PointSet, float]) -> Numbers:
        return sum((weight * self.count(points) for points, weight in weights.items()), self.zeros())

    def _is_independent(self, dimension: int) -> bool:
        """Whether any number of blocks would do, each with positions that meet no others."""
        length = self._sharding.lengths[dimension]
        axes = [(x, x.mapped[dimension]) for x in self._sharding.kernels if dimension in x.mapped]
        is_plain = all(x.shape[axis] == length and x.kinds[axis] is AxisKind.PARALLEL for x, axis in axes)
        return is_plain and not self.exchanged[dimension] and self._sharding.extents.is_fixed(length)

    def _ways_to_divide(self, dimension: int) -> set[tuple[int, int, int]]:
        length = self._sharding.lengths[dimension]
        expected, is_free = self._expected(length), self._is_free[dimension]
        # Slots along the outer axes of a batch would gain nothing that those along the inner ones do not.
        is_outer = is_free and dimension < len(self._is_free) - 2 and not self._has_products
        is_open = self._sharding.extents.most(length) is None
        slots = (1,) if is_outer else _SLOTS if is_free or not is_open else ()
        found = set()
        for threads in (1 << bits for bits in range(power_of_two(expected, _MOST_THREADS).bit_length())):
            for blocks in [-(-expected // (threads * each)) for each in slots] + [1] * (not is_free):
                found.add((blocks, threads, -(-expected // (threads * blocks))))
        return found

    def _meshes(self) -> Numbers:
        meshes = np.ones((3, 1, 1), "int64")
        for dimension in range(1, len(self._is_free)):
            own = np.array(sorted(self._ways_to_divide(dimension))).T[:, None]
            pairs = np.repeat(meshes, own.shape[-1], axis=-1), np.tile(own, meshes.shape[-1])
            meshes = np.concatenate(pairs, axis=1)
            _, threads, slots = meshes.prod(axis=1, dtype="float64")
            fits = threads <= _MOST_THREADS
            meshes = meshes[..., fits & (slots <= max(_SLOTS[-1], 4 * slots[fits].min()))]
        return meshes

    def _with_helpers(self, meshes: Numbers) -> Numbers:
        """With threads along the first dimension, to fill a warp or to share in products."""
        threads, filled = meshes[1].prod(axis=0), []
        for least in _PRODUCT_THREADS if self._has_products else (np.where(threads > 1, WARP, 1),):
            filled.append(meshes.copy())
            filled[-1][1, 0] = np.maximum(least // threads, 1)
        return np.concatenate(filled, axis=-1)
