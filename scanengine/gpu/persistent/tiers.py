"""Promoting a step's buffers to registers and shared memory.

A buffer may have a copy in each tier. Whatever writes it writes them all, and each reader takes the nearest
one that is sure to hold its elements. Global memory is written only for readers that are left there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from scanengine.gpu.persistent.layout import Layout
from scanengine.gpu.persistent.ownership import Placement, Sharded, Unsharded, compacted
from scanengine.gpu.persistent.sharding import Sharding
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel
from scanengine.gpu.printer import padded_bytes
from scanengine.graph.sizes import Size
from scanengine.lowering.kernel import Access
from scanengine.lowering.views import Buffer, Source

_MOST_IN_REGISTERS = 64
"""Elements of one buffer."""


class Tier(Enum):
    REGISTERS = auto()
    SHARED = auto()
    GLOBAL = auto()


class Touch(NamedTuple):
    kernel: StepKernel
    access: Access


class Copy(NamedTuple):
    buffer: Buffer
    dimensions: Sequence[int]
    """Along these it has only the positions of one thread, or in shared memory of one block."""


class Tiers:
    def __init__(self, sharding: Sharding, layout: Layout, room: int, needed: Collection[StepKernel]) -> None:
        """`room` is the bytes of shared memory. The write-backs in `needed` stay even if there is no need."""
        self._sharding, self._layout, self._room, self._needed = sharding, layout, room, needed
        self.copies: dict[Source, dict[Tier, Copy]] = defaultdict(dict)
        self.read_from: dict[Touch, Tier] = {}
        self.dropped: set[StepKernel] = set()
        steps = sharding.steps
        self.only_on_chip: set[Source] = set()
        self.crossing: set[Source] = set()
        """The buffers that one block reads after another wrote them."""
        self._writers, self._readers = (defaultdict[Source, list[Touch]](list) for _ in range(2))
        for kernel in sharding.kernels:
            for access in kernel.loads():
                self._readers[access.source].append(Touch(kernel, access))
            for store in kernel.stores:
                self._writers[store.access.source].append(Touch(kernel, store.access))
        self._is_kept = {buffer: home.is_kept for buffer, home in steps.homes.items()}
        others = sorted({*steps.homes, *steps.scratch} - {*steps.successors}, key=self._urgency)
        for buffer in (*steps.successors, *others):
            self._promote(buffer)

    def _urgency(self, buffer: Buffer) -> tuple[int, int]:
        return self._sharding.extents.expected(buffer.count), buffer.address.serial

    def _promote(self, buffer: Buffer) -> None:
        writers = self._writers[buffer]
        readers = [each for each in self._readers[buffer] if each.kernel not in self.dropped]
        placements = zip(*(self._sharding.placement(*each) for each in writers), strict=True)
        written = dict(enumerate(x[0] if len(set(x)) == 1 else Unsharded.IRREGULAR for x in placements))
        copies = {
            tier: copy
            for tier in (Tier.REGISTERS, Tier.SHARED)
            if (copy := self._copy(buffer, tier, written))
        }

        def nearest(reader: Touch) -> Tier:
            found = (tier for tier, copy in copies.items() if self._can_read(reader, tier, copy, written))
            return next(found, Tier.GLOBAL)

        write_backs = [each for each in readers if each.kernel.purpose is Purpose.WRITE_BACK]
        if any(nearest(each) is Tier.GLOBAL for each in write_backs):
            copies.clear()
        tiers = {each: nearest(each) for each in readers}
        is_global = self._is_kept.get(buffer, False) or Tier.GLOBAL in tiers.values()
        if is_global:
            is_cached = any(tiers[x] is not Tier.GLOBAL for x in readers if x not in write_backs)
            self.dropped.update(x.kernel for x in write_backs if not (is_cached and x.kernel in self._needed))
            if successor := self._sharding.steps.successors.get(buffer):
                self._is_kept[successor] = True
        else:
            self.only_on_chip.add(buffer)
        tiers = {each: tier for each, tier in tiers.items() if each.kernel not in self.dropped}
        self.read_from |= tiers
        self.copies[buffer] = {tier: copy for tier, copy in copies.items() if tier in tiers.values()}
        if shared := self.copies[buffer].get(Tier.SHARED):
            self._room -= padded_bytes(shared.buffer)
        if not self.copies[buffer]:
            self.dropped.update(each.kernel for each in writers if each.kernel.purpose is Purpose.FILL)
        if any(not self._is_local(x, self._layout.across_blocks, written, Tier.SHARED) for x in tiers):
            self.crossing.add(buffer)

    def _copy(self, buffer: Buffer, tier: Tier, written: Mapping[int, Placement]) -> Copy | None:
        """The copy that all the writers could write, if there is room for it."""
        writers = self._writers[buffer]
        apart = self._layout.divided if tier is Tier.REGISTERS else self._layout.across_blocks
        is_atomic = any(each.kernel.purpose is Purpose.ATOMIC_ADD for each in writers)
        if not writers or is_atomic or any(written.get(at) is Unsharded.IRREGULAR for at in apart):
            return None
        dimensions = [at for at in apart if isinstance(written.get(at), Sharded)]
        count, *others = {(found := self.compact(x, tier, dimensions)) and found[1] for x in writers}
        if others or not isinstance(count, int) or count <= 0:
            return None
        copy = Copy(Buffer(buffer.dtype, (count,), buffer.name, buffer.origin), dimensions)
        if tier is Tier.SHARED:
            return copy if padded_bytes(copy.buffer) <= self._room else None
        return (
            copy if count <= _MOST_IN_REGISTERS and all(self._is_static(x, copy) for x in writers) else None
        )

    def compact(self, touch: Touch, tier: Tier, dimensions: Sequence[int]) -> tuple[Access, Size] | None:
        """The access to a copy, in which positions along `dimensions` are counted in the thread or block."""
        kernel, access = touch
        assert isinstance(access.source, Buffer)
        shape, count = list(kernel.shape), access.source.count
        own = self._layout.slots if tier is Tier.REGISTERS else self._layout.chunk
        for dimension in dimensions:
            axis = kernel.mapped[dimension]
            kept = own(dimension, shape[axis])
            if (found := compacted(access, tuple(shape), count, axis, kept)) is None:
                return None
            (access, count), shape[axis] = found, kept
        return access, count

    def _is_static(self, touch: Touch, copy: Copy) -> bool:
        """Whether the compiler will know each index, as it must for registers."""
        found = self.compact(touch, Tier.REGISTERS, copy.dimensions)
        if not found or found[0].lookups or touch.kernel.purpose is Purpose.RESIDENT_PRODUCT:
            return False
        moving = {axis for axis, stride in enumerate(found[0].strides) if stride != 0}
        return all(isinstance(n, int) for n in found[0].sizes()) and moving <= self._layout.unrolled(
            touch.kernel
        )

    def _is_local(
        self, reader: Touch, apart: Sequence[int], written: Mapping[int, Placement], tier: Tier
    ) -> bool:
        read = dict(enumerate(self._sharding.placement(*reader)))
        # Every block can hold all of a uniform buffer, and index it as it likes.
        free = (Unsharded.UNIFORM,) if tier is Tier.SHARED else ()
        return all(
            written.get(at) in free or Unsharded.IRREGULAR is not written.get(at) == read.get(at)
            for at in apart
        )

    def _can_read(self, reader: Touch, tier: Tier, copy: Copy, written: Mapping[int, Placement]) -> bool:
        if tier is Tier.REGISTERS:
            return self._is_local(reader, self._layout.divided, written, tier) and self._is_static(
                reader, copy
            )
        is_local = self._is_local(reader, self._layout.across_blocks, written, tier)
        return is_local and self.compact(reader, tier, copy.dimensions) is not None
