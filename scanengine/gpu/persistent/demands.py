"""What a step asks of a thread, on each candidate mesh: instructions, memory, reductions and registers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scanengine.gpu.persistent.candidates import Candidates, Numbers, PointSet
from scanengine.gpu.persistent.products import MOST_FRAGMENTS_IN_REGISTERS, ProductTiling, tiling
from scanengine.gpu.persistent.sharding import Sharding
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel, with_trips
from scanengine.graph.dtypes import FLOAT64
from scanengine.lowering.kernel import Access, Apply, AxisKind, ReduceStore, cost_of_function
from scanengine.lowering.views import Buffer, Source

_SECTOR_WORDS = 8


class Arithmetic(NamedTuple):
    run: Numbers
    code: Numbers
    """Instructions, with an inner loop's counted once."""


class MemoryTraffic(NamedTuple):
    """Global memory."""

    accesses: Numbers
    lines: Numbers
    sectors: Numbers
    """The cache lines that a warp's accesses touch, and their parts of 32 bytes."""
    words: Numbers
    """The registers that hold one step's loads."""


class Reductions(NamedTuple):
    instructions: Numbers
    shuffles: Numbers
    block_barriers: Numbers
    mailboxes: Numbers
    """Those that a thread waits for, one after another."""
    partial_words: Numbers
    """Of all the copies of partial sums."""


class BlockProduct(NamedTuple):
    """A block's part of a resident product. The fields of `tiling` are arrays too."""

    trips: int
    itemsize: int
    batch: Numbers
    rows: Numbers
    depth: int
    tiling: ProductTiling
    results: Numbers
    """Those that one thread adds up from parts."""
    is_in_registers: Numbers


class Demands:
    def __init__(self, sharding: Sharding, meshes: Candidates) -> None:
        self._sharding, self._meshes, self._expected = sharding, meshes, sharding.extents.expected
        counted = with_trips(sharding.steps.loop.body, self._expected)
        self._trips = {x: self._expected(trips) for x, trips in counted if isinstance(x, StepKernel)}
        self._kernels = [x for x in self._trips if x.purpose is not Purpose.RESIDENT_PRODUCT]

    def arithmetic(self, float64_slowdown: int) -> Arithmetic:
        run, code = Counter[PointSet](), Counter[PointSet]()
        for kernel in self._kernels:
            costs = Counter[frozenset[int]]()
            for each, axes in zip(kernel.instructions, kernel.dependences(), strict=True):
                if isinstance(each, Apply):
                    slowdown = float64_slowdown if each.dtype == FLOAT64 else 1
                    costs[axes] += cost_of_function(each.function) * slowdown
            costs[frozenset(range(len(kernel.shape)))] += sum(
                isinstance(x, ReduceStore) for x in kernel.stores
            )
            for axes, cost in costs.items():
                run[points := self._meshes.points(kernel, axes)] += cost * self._trips[kernel]
                code[points] += cost
        return Arithmetic(self._meshes.total(run), self._meshes.total(code))

    def memory(self) -> MemoryTraffic:
        meshes, seen = self._meshes, set()
        groups, words = Counter[tuple[PointSet, int | None]](), Counter[PointSet]()
        for kernel, access in self._in_memory():
            points = meshes.elements(kernel, access)
            if (key := (access.source, access.offset, points)) not in seen:
                seen.add(key)
                adjacent = next((at for at, axis in kernel.mapped.items() if access.strides[axis] == 1), None)
                groups[points, adjacent] += self._trips[kernel]
                words[points] += 1
        accesses, lines, sectors = (meshes.zeros() for _ in range(3))
        for (points, adjacent), trips in groups.items():
            count = trips * meshes.count(points)
            runs = math.prod(meshes.lanes[at] for at, _ in points.mapped if at != adjacent)
            accesses += count
            lines += count * runs
            sectors += count * runs * (1 if adjacent is None else -(-meshes.lanes[adjacent] // _SECTOR_WORDS))
        return MemoryTraffic(accesses, lines, sectors, meshes.total(words))

    def _in_memory(self) -> Iterator[tuple[StepKernel, Access]]:
        """The accesses that change from step to step, and are sure to go to global memory."""
        steps, is_fixed = self._sharding.steps, self._sharding.extents.is_fixed
        for kernel in self._kernels:
            yield from ((kernel, x) for x in kernel.loads() if not is_fixed(x.offset) or x.lookups)
            for access in (store.access for store in kernel.stores if kernel.purpose is Purpose.WORK):
                home = isinstance(access.source, Buffer) and steps.homes.get(access.source)
                if home.is_kept if home else access.source not in steps.scratch:
                    yield kernel, access

    def reductions(self, partial: Sequence[set[Source]]) -> Reductions:
        """`partial` has the buffers of partial sums for each dimension."""
        groups = Counter[tuple[PointSet, int, tuple[tuple[int, int], ...]]]()
        for kernel in self._kernels:
            totals = [
                self._sharding.steps.root(x.access.source)
                for x in kernel.stores
                if isinstance(x, ReduceStore)
            ]
            reduced = (at for at, axis in kernel.mapped.items() if kernel.kinds[axis] is AxisKind.REDUCED)
            if totals and (deferred := tuple((at, sum(x in partial[at] for x in totals)) for at in reduced)):
                results = self._meshes.points(kernel, kernel.axes(AxisKind.PARALLEL))
                groups[results, len(totals), deferred] += self._trips[kernel]
        found = (trips * np.array(self._reduction(*group)) for group, trips in groups.items())
        return Reductions(*sum(found, np.array([self._meshes.zeros()] * len(Reductions._fields))))

    def _reduction(self, results: PointSet, totals: int, deferred: Sequence[tuple[int, int]]) -> Reductions:
        """`deferred` has each reduced dimension, with how many of the `totals` are partial sums along it."""
        meshes, reduced = self._meshes, [at for at, _ in deferred]
        count, lanes = meshes.count(results), meshes.lanes[reduced].prod(axis=0)
        warps, shuffles = meshes.threads[reduced].prod(axis=0) // lanes, np.log2(lanes)
        instructions = count * totals * (2 * shuffles + (warps > 1) * (2 * warps + 2))
        mailboxes, words = meshes.zeros(), meshes.zeros()
        for at, later in deferred:
            blocks = meshes.blocks[at] * (meshes.blocks[at] > 1)
            instructions += count * (totals - later) * (4 * blocks / meshes.lanes[at] + 20 * (blocks > 0))
            mailboxes += (blocks > 0) * (later < totals) * count * (totals - later)
            words += blocks * later * results.whole
        return Reductions(instructions, shuffles, warps > 1, mailboxes, words)

    def live_words(self) -> Numbers:
        """The registers that hold states and scratch, where most of them are live."""
        steps, spans = self._sharding.steps, dict[Source, tuple[PointSet, int, int]]()
        for at, kernel in enumerate(self._trips):
            for access in (store.access for store in kernel.stores if kernel.purpose is Purpose.WORK):
                if access.source in steps.scratch or access.source in steps.homes:
                    spans.setdefault(access.source, (self._meshes.elements(kernel, access), at, at))
            spans |= {x.source: (*spans[x.source][:2], at) for x in kernel.loads() if x.source in spans}
        states = {*steps.successors.values(), *(x for x, home in steps.homes.items() if home.period == 1)}
        live = defaultdict[PointSet, Numbers](lambda: np.zeros(len(self._trips)))
        for buffer, (points, first, last) in spans.items():
            span = slice(None) if buffer in states else slice(first, last)
            live[points][span] += -(-buffer.dtype.itemsize // 4)
        return self._meshes.total({points: words.max() for points, words in live.items()})

    def products(self) -> Iterator[BlockProduct]:
        meshes, taken = self._meshes, self._meshes.zeros()
        for kernel in (each for each in self._trips if each.purpose is Purpose.RESIDENT_PRODUCT):
            chunks = [np.full_like(meshes.per_block, self._expected(n)) for n in kernel.shape]
            for at, axis in kernel.mapped.items():
                chunks[axis] = (
                    -(-chunks[axis] // (meshes.blocks[at] * meshes.threads[at])) * meshes.threads[at]
                )
            *batch, rows, groups, units, _ = chunks
            depth, itemsize = self._expected(kernel.shape[-1]), kernel.loads()[1].source.dtype.itemsize
            cases, case = np.unique([meshes.per_block, rows, groups, units], axis=1, return_inverse=True)
            tilings = np.array([tiling(*[*each, depth, itemsize]) for each in cases.T.tolist()])
            own = ProductTiling(*tilings.T[:, case.ravel()])
            is_held = taken + own.fragments <= MOST_FRAGMENTS_IN_REGISTERS
            taken = taken + is_held * own.fragments
            results = meshes.count(meshes.points(kernel, range(len(chunks) - 1)))
            count = math.prod(batch, start=meshes.zeros() + 1)
            yield BlockProduct(self._trips[kernel], itemsize, count, rows, depth, own, results, is_held)
