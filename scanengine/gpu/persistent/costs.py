"""Estimating the cycles of a step on every mesh that could take it, all at once, as arrays.

The figures are published latencies and rates. They have not been fitted to a GPU.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scanengine.gpu.device import Limits
from scanengine.gpu.mesh import WARP, power_of_two
from scanengine.gpu.persistent.layout import Division
from scanengine.gpu.persistent.pieces import Piece, Purpose, with_trips
from scanengine.gpu.persistent.products import FRAGMENT_BYTES, MOST_FRAGMENTS_IN_REGISTERS, tiling
from scanengine.gpu.persistent.sharding import Sharding
from scanengine.graph.dtypes import FLOAT64
from scanengine.lowering.kernel import Access, Apply, AxisKind, ReduceStore, cost_of_function
from scanengine.lowering.views import Buffer, Source

GRID_BARRIER = 1800
BLOCK_BARRIER = 60
"""With the trip through shared memory that it is for."""
_MAILBOX = 1200
_SHUFFLE = 25
_STEP_INSTRUCTIONS = 10
_MEMORY_BYTES_PER_CYCLE = 1000
_CACHE_BYTES_PER_CYCLE = 64
_MULTIPLICATIONS_PER_CYCLE = {2: 1024, 4: 90, 8: 90}
"""Of one multiprocessor, by the size of an operand."""
_INSTRUCTION_CACHE = 6000

_MOST_THREADS, _PRODUCT_THREADS = 512, (128, 256)
_SLOTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
_MOST_REGISTERS, _OTHER_REGISTERS = 255, 32

Numbers: TypeAlias = NDArray[Any]
"""One for each mesh."""


class Estimate(NamedTuple):
    divisions: Sequence[Division]
    cycles: float
    """But for barriers."""
    least_barriers: float
    """The cycles that those are sure to add."""
    has_coupled_blocks: bool


class _Points(NamedTuple):
    """How many of a kernel's points a thread has."""

    mapped: tuple[tuple[int, int], ...]
    """Dimensions, each with the length of its axis."""
    serial: int


def estimates(sharding: Sharding, partial: Sequence[set[Source]], limits: Limits) -> list[Estimate]:
    """The best mesh for each set of dimensions that could be divided among threads and among blocks."""
    return _Model(sharding, partial, limits).estimates()


class _Model:
    def __init__(self, sharding: Sharding, partial: Sequence[set[Source]], limits: Limits) -> None:
        self._sharding, self._partial, self._limits = sharding, partial, limits
        self._expected, self._root = sharding.extents.expected, sharding.steps.root
        counted = with_trips(sharding.steps.loop.body, self._expected)
        self._trips = {x: self._expected(trips) for x, trips in counted if isinstance(x, Piece)}
        self._products = [x for x in self._trips if x.purpose is Purpose.RESIDENT_PRODUCT]
        self._kernels = [x for x in self._trips if x.purpose is not Purpose.RESIDENT_PRODUCT]
        self._exchanged = sharding.exchanged()
        self._dimensions = range(len(sharding.lengths))
        self._is_free = [self._is_independent(at) for at in self._dimensions]
        self.blocks, self.threads, self.slots = self._meshes()
        self._per_block = self.threads.prod(axis=0)
        below = self._per_block // self.threads.cumprod(axis=0)
        self._lanes = np.clip(WARP // below, 1, self.threads)
        self._counts: dict[_Points, Numbers] = {}

    # The meshes.

    def _is_independent(self, dimension: int) -> bool:
        """Whether any number of blocks would do, each with positions that meet no others."""
        length, axes = (
            self._sharding.lengths[dimension],
            [(x, x.mapped[dimension]) for x in self._sharding.pieces if dimension in x.mapped],
        )
        is_plain = all(x.shape[axis] == length and x.kinds[axis] is AxisKind.PARALLEL for x, axis in axes)
        return is_plain and not self._exchanged[dimension] and self._sharding.extents.is_fixed(length)

    def _divisions(self, dimension: int) -> set[tuple[int, int, int]]:
        length = self._sharding.lengths[dimension]
        expected, is_free = self._expected(length), self._is_free[dimension]
        # Slots along the outer axes of a batch would gain nothing that those along the inner ones do not.
        slots = (1,) if is_free and dimension < len(self._dimensions) - 2 and not self._products else _SLOTS
        is_open = self._sharding.extents.most(length) is None
        found = set()
        for threads in (1 << bits for bits in range(power_of_two(expected, _MOST_THREADS).bit_length())):
            counts = [-(-expected // (threads * each)) for each in slots] if is_free or not is_open else []
            for blocks in counts if is_free else [1, *counts]:
                found.add((blocks, threads, -(-expected // (threads * blocks))))
        return found

    def _meshes(self) -> Numbers:
        """Blocks, threads and slots, each ``[dimensions, meshes]``."""
        meshes = np.ones((3, 1, 1), "int64")
        for dimension in self._dimensions[1:]:
            own = np.array(sorted(self._divisions(dimension))).T[:, None]
            pairs = np.repeat(meshes, own.shape[-1], axis=-1), np.tile(own, meshes.shape[-1])
            meshes = np.concatenate(pairs, axis=1)
            _, threads, slots = meshes.prod(axis=1, dtype="float64")
            meshes = meshes[
                ...,
                (threads <= _MOST_THREADS)
                & (slots <= max(_SLOTS[-1], 4 * slots[threads <= _MOST_THREADS].min())),
            ]
        threads, filled = meshes[1].prod(axis=0), []
        for least in _PRODUCT_THREADS if self._products else (np.where(threads > 1, WARP, 1),):
            filled.append(meshes.copy())
            filled[-1][1, 0] = np.maximum(least // threads, 1)
        return np.concatenate(filled, axis=-1)

    def _points_of(self, piece: Piece, axes: Iterable[int]) -> _Points:
        lengths = {axis: self._expected(piece.shape[axis]) for axis in axes}
        mapped = tuple(
            sorted((at, lengths.pop(axis)) for at, axis in piece.mapped.items() if axis in lengths)
        )
        return _Points(mapped, math.prod(lengths.values()))

    def _count(self, points: _Points) -> Numbers:
        if points not in self._counts:
            slots = (-(-length // (self.blocks[at] * self.threads[at])) for at, length in points.mapped)
            self._counts[points] = math.prod(slots, start=np.full(len(self._per_block), float(points.serial)))
        return self._counts[points]

    def _total(self, weights: Mapping[_Points, float]) -> Numbers:
        return sum(
            (weight * self._count(points) for points, weight in weights.items()), 0.0 * self._per_block
        )

    # What a thread does in a step.

    def _instructions(self) -> tuple[Numbers, Numbers]:
        """Those that it runs, and those in its code."""
        run, code = Counter[_Points](), Counter[_Points]()
        for piece in self._kernels:
            costs = Counter[frozenset[int]]()
            for each, axes in zip(piece.instructions, piece.dependences(), strict=True):
                if isinstance(each, Apply):
                    costs[axes] += cost_of_function(each.function) * (
                        self._limits.float64_slowdown if each.dtype == FLOAT64 else 1
                    )
            costs[frozenset(range(len(piece.shape)))] += sum(isinstance(x, ReduceStore) for x in piece.stores)
            for axes, cost in costs.items():
                run[points := self._points_of(piece, axes)] += cost * self._trips[piece]
                code[points] += cost
        return self._total(run) + _STEP_INSTRUCTIONS, self._total(code)

    def _in_memory(self) -> Iterator[tuple[Piece, Access]]:
        """The accesses that change from step to step, and are sure to go to global memory."""
        steps, is_fixed = self._sharding.steps, self._sharding.extents.is_fixed
        for piece in self._kernels:
            yield from ((piece, x) for x in piece.loads() if not is_fixed(x.offset) or x.lookups)
            for access in (store.access for store in piece.stores if piece.purpose is Purpose.WORK):
                home = isinstance(access.source, Buffer) and steps.homes.get(access.source)
                yield from [(piece, access)] * bool(
                    home.is_kept if home else access.source not in steps.scratch
                )

    def _memory(self) -> tuple[Numbers, Numbers, Numbers]:
        """Loads and stores, the cache lines that a warp's take, and the registers that loads fill."""
        groups, words, seen = Counter[tuple[_Points, int | None]](), Counter[_Points](), set()
        for piece, access in self._in_memory():
            points = self._points_of(piece, [axis for axis, n in enumerate(access.strides) if n != 0])
            if (key := (access.source, access.offset, points)) not in seen:
                seen.add(key)
                adjacent = next((at for at, axis in piece.mapped.items() if access.strides[axis] == 1), None)
                groups[points, adjacent] += self._trips[piece]
                words[points] += 1
        accesses = lines = 0.0 * self._per_block
        for (points, adjacent), trips in groups.items():
            scattered = math.prod(self._lanes[at] for at, _ in points.mapped if at != adjacent)
            accesses, lines = (
                accesses + trips * self._count(points),
                lines + trips * self._count(points) * scattered,
            )
        return accesses, lines, self._total(words)

    def _reductions(self) -> tuple[Numbers, Numbers, Numbers]:
        """Their instructions, the cycles that they wait, and whether they wait for other blocks."""
        instructions = waits = 0.0 * self._per_block
        couples = self._per_block < 0
        groups = Counter[tuple[_Points, tuple[int, ...], tuple[tuple[bool, ...], ...]]]()
        for piece in self._kernels:
            reduced = tuple(at for at, axis in piece.mapped.items() if piece.kinds[axis] is AxisKind.REDUCED)
            roots = [self._root(x.access.source) for x in piece.stores if isinstance(x, ReduceStore)]
            deferred = tuple(tuple(root in self._partial[at] for root in roots) for at in reduced)
            if reduced and roots:
                groups[self._points_of(piece, piece.axes(AxisKind.PARALLEL)), reduced, deferred] += (
                    self._trips[piece]
                )
        for (points, reduced, deferred), trips in groups.items():
            results = trips * self._count(points)
            lanes = self._lanes[list(reduced)].prod(axis=0)
            warps = self.threads[list(reduced)].prod(axis=0) // lanes
            instructions = instructions + results * len(deferred[0]) * (
                3 * np.log2(lanes) + (warps > 1) * (2 * warps + 2)
            )
            waits = waits + trips * (_SHUFFLE * np.log2(lanes) + BLOCK_BARRIER * (warps > 1))
            for at, are_deferred in zip(reduced, deferred, strict=True):
                meets = (self.blocks[at] > 1) * (not all(are_deferred))
                instructions = (
                    instructions
                    + meets * results * are_deferred.count(False) * 5 * self.blocks[at] / self._lanes[at]
                )
                copies = (self.blocks[at] > 1) * self.blocks[at] * sum(are_deferred)
                # Each copy of a partial sum is cleared, written and read.
                nbytes = 3 * 4 * copies * points.serial * math.prod(length for _, length in points.mapped)
                waits, couples = (
                    waits + trips * (meets * _MAILBOX + nbytes / _MEMORY_BYTES_PER_CYCLE),
                    couples | meets,
                )
        return instructions, waits, couples

    def _live_words(self) -> Numbers:
        """The registers that hold states and scratch, where most of them are live."""
        steps, spans = self._sharding.steps, dict[Source, tuple[_Points, int, int]]()
        for at, piece in enumerate(self._trips):
            for access in (store.access for store in piece.stores if piece.purpose is Purpose.WORK):
                points = self._points_of(piece, [axis for axis, n in enumerate(access.strides) if n != 0])
                if access.source in steps.scratch or access.source in steps.homes:
                    spans.setdefault(access.source, (points, at, at))
            spans |= {x.source: (*spans[x.source][:2], at) for x in piece.loads() if x.source in spans}
        states = {*steps.successors.values(), *(x for x, home in steps.homes.items() if home.period == 1)}
        live = defaultdict[_Points, Numbers](lambda: np.zeros(len(self._trips)))
        for buffer, (points, first, last) in spans.items():
            live[points][slice(None) if buffer in states else slice(first, last)] += -(
                -buffer.dtype.itemsize // 4
            )
        return self._total({points: words.max() for points, words in live.items()})

    def _resident_products(self) -> tuple[Numbers, Numbers, Numbers]:
        """A block's cycles, its bytes of shared memory, and a thread's registers."""
        cycles = shared = fragments = 0.0 * self._per_block
        for piece in self._products:
            chunks = [np.full_like(self._per_block, self._expected(n)) for n in piece.shape]
            for at, axis in piece.mapped.items():
                chunks[axis] = -(-chunks[axis] // (self.blocks[at] * self.threads[at])) * self.threads[at]
            *batch, rows, groups, units, depth = chunks
            size, (cases, case) = (
                piece.loads()[1].source.dtype.itemsize,
                np.unique([self._per_block, rows, groups, units, depth], axis=1, return_inverse=True),
            )
            lanes, parts, tiles, chunk_count, height, _, pitch = np.array(
                [tiling(*[*x, size]) for x in cases.T.tolist()]
            ).T[:, case.ravel()]
            own = tiles * chunk_count
            is_held = fragments + own <= MOST_FRAGMENTS_IN_REGISTERS
            weights = own * self._per_block * FRAGMENT_BYTES
            passes = -(-rows // height)
            rate = _MULTIPLICATIONS_PER_CYCLE[size] * (
                2 / self._limits.float64_slowdown / 2 if size == 8 else 1
            )
            arithmetic = (
                passes
                * height
                * weights
                / size
                / rate
                * np.maximum(256 / self._per_block * (size > 2), 1) ** 0.5
            )
            traffic = rows * depth * size / _CACHE_BYTES_PER_CYCLE * (self.blocks.prod(axis=0) > 1)
            spent = (
                np.maximum(arithmetic, ~is_held * passes * weights / 128)
                + traffic
                + 2 * parts * self._count(self._points_of(piece, range(len(chunks) - 1)))
            )
            spent = spent + passes * _SHUFFLE * np.log2(lanes) * (size > 2) + BLOCK_BARRIER
            cycles = cycles + self._trips[piece] * np.where(math.prod(batch) > 1, np.inf, spent)
            shared, fragments = (
                shared + parts * rows * pitch * max(size, 4) + ~is_held * weights,
                fragments + is_held * own,
            )
        return cycles, shared, fragments * 4 + 48 * bool(self._products)

    # All together.

    def estimates(self) -> list[Estimate]:
        limits = self._limits
        (instructions, code), (accesses, lines, loaded) = self._instructions(), self._memory()
        (combining, waits, couples), (multiplying, shared, held) = (
            self._reductions(),
            self._resident_products(),
        )
        barriers, crosses = self._least_barriers()
        couples = couples | crosses
        warps, wanted = (
            -(-self._per_block // WARP),
            -(-self.blocks.prod(axis=0, dtype="float64") // limits.multiprocessors),
        )
        needed = _OTHER_REGISTERS + self._live_words() + np.minimum(2 * loaded, 80) + held
        allowed = np.minimum(
            limits.registers_per_multiprocessor / (warps * WARP * np.where(couples, wanted, 1)),
            _MOST_REGISTERS,
        )
        fitting = np.minimum.reduce([
            limits.registers_per_multiprocessor // (warps * WARP * np.minimum(needed, allowed)),
            limits.threads_per_multiprocessor // (warps * WARP),
            limits.shared_bytes_per_multiprocessor // (shared + 1024),
            np.full_like(needed, limits.blocks_per_multiprocessor),
        ])  # fmt: skip
        is_feasible = (shared <= limits.shared_bytes) & np.where(
            couples,
            (fitting >= wanted) & (allowed >= held + _OTHER_REGISTERS) & bool(limits.launches_cooperatively),
            True,
        )
        active = np.clip(fitting, 1, wanted)
        issued = (instructions + 2 * accesses + combining) * (1 + 4 * np.maximum(needed / allowed - 1, 0))
        issued *= np.maximum(code / _INSTRUCTION_CACHE, 1)
        busy = active * (warps * np.maximum(issued / 4, lines) + multiplying)
        cycles = np.ceil(wanted / active) * (
            np.maximum(busy, 1.5 * issued + multiplying) + waits / np.sqrt(active)
        )
        cycles = np.where(is_feasible, cycles + np.abs(np.log2(self._per_block / 128)) / 8, np.inf)

        order = np.argsort(cycles + barriers, kind="stable")
        kinds = np.concatenate([self.blocks[1:] > 1, self.threads[1:] > 1, couples[None]])[:, order]
        _, firsts = np.unique(2 ** np.arange(len(kinds)) @ kinds, return_index=True)
        return [
            Estimate(self._divisions_of(at), float(cycles[at]), float(barriers[at]), bool(couples[at]))
            for at in order[np.sort(firsts)]
            if np.isfinite(cycles[at])
        ]

    def _least_barriers(self) -> tuple[Numbers, Numbers]:
        """Their cycles, and whether one is across the grid."""
        crosses, buffers = self._per_block < 0, 0 * self._per_block
        for at, exchanged in enumerate(self._exchanged):
            crosses = crosses | (self.blocks[at] > 1) * bool(exchanged)
            buffers = np.maximum(buffers, (self.threads[at] > 1) * len(exchanged))
        return crosses * GRID_BARRIER + np.ceil(buffers / 4) * BLOCK_BARRIER, crosses

    def _divisions_of(self, mesh: int) -> list[Division]:
        is_elastic = [
            free and not isinstance(n, int)
            for free, n in zip(self._is_free, self._sharding.lengths, strict=True)
        ]
        return [
            Division(
                int(self.blocks[at, mesh]),
                int(self.threads[at, mesh]),
                int(self.slots[at, mesh]),
                is_elastic[at],
            )
            for at in self._dimensions
        ]
