"""Lowering each distinct kernel once. The kernels of equal blocks differ only in where their arrays lie."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.node import DType
from scanengine.graph.origin import Origin
from scanengine.loopir.ir import Address, Function
from scanengine.loopir.lower import work_function
from scanengine.loopir.outline import rebased
from scanengine.loopir.partition import Target
from scanengine.loopir.pipeline import optimise
from scanengine.lowering.kernel import Access, Kernel
from scanengine.lowering.program import MatmulCall, Pack
from scanengine.lowering.views import Buffer


class Bound(NamedTuple):
    function: Function
    addresses: dict[Buffer, Address]
    """What to pass for its buffers. One that is left out stands for itself."""


class KernelCache:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._first: dict[Hashable, tuple[Bound, list[Address]]] = {}

    def function_for(self, work: Kernel | MatmulCall | Pack) -> Bound:
        if not isinstance(work, Kernel):
            return self._lowered(work)
        key, starts = _pattern(work)
        if (known := self._first.get(key)) is None:
            known = self._first[key] = self._lowered(work), starts
        (function, passed), first_starts = known
        addresses = {}
        for (old, old_start), (new, new_start) in zip(first_starts, starts, strict=True):
            addresses[old] = Address(
                new, (passed[old].offset if old in passed else 0) + new_start - old_start
            )
        return Bound(function, addresses)

    def _lowered(self, work: Kernel | MatmulCall | Pack) -> Bound:
        function, offsets = rebased(work_function(work, self._target))
        return Bound(optimise(function, self._target), {x: Address(x, by) for x, by in offsets.items()})


def _pattern(kernel: Kernel) -> tuple[Hashable, list[Address]]:
    """All that `kernel` does, with its buffers numbered, and where its first access to each begins."""
    starts: dict[Buffer, tuple[int, Address]] = {}

    def relative(access: Access) -> Access:
        if not isinstance(buffer := access.source, Buffer):
            return access
        number, start = starts.setdefault(buffer, (len(starts), Address(buffer, access.offset)))
        return replace(access, source=_stand_in(number, buffer.dtype), offset=access.offset - start.offset)

    # Every field is in the key, so that a new one cannot be forgotten.
    fields = vars(replace(kernel.with_accesses(relative), origins=()))
    return tuple(fields.values()), [start for _, start in starts.values()]


@functools.cache
def _stand_in(number: int, dtype: DType) -> Buffer:
    return Buffer(dtype, (), "stand-in", Origin(()))
