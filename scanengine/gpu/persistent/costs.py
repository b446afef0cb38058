"""Estimating the cycles of a step on each candidate mesh.

The figures are published latencies and rates. They have not been fitted to a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scanengine.gpu.device import Limits
from scanengine.gpu.mesh import WARP
from scanengine.gpu.persistent.candidates import Candidates, Numbers
from scanengine.gpu.persistent.demands import BlockProduct, Demands
from scanengine.gpu.persistent.layout import Partition
from scanengine.gpu.persistent.products import FRAGMENT_BYTES
from scanengine.gpu.persistent.sharding import Sharding
from scanengine.lowering.views import Source

# Latencies, in cycles.
GRID_BARRIER = 1800
BLOCK_BARRIER = 60
"""With the trip through shared memory that it is for."""
_MAILBOX = 1200
_ARRIVAL = 2
"""Of each block that takes part in a meeting."""
_SHUFFLE = 25
_INSTRUCTION = 1.5
"""For a warp that has its scheduler to itself."""

# Rates of one multiprocessor, for a cycle.
_SCHEDULERS = 4
_CACHE_BYTES, _SHARED_BYTES, _SECTOR_BYTES = 64, 128, 32
_FLOAT32_MULTIPLICATIONS, _FLOAT16_MULTIPLICATIONS = 90, 1024

MEMORY_BYTES = 1000
"""Of the whole device, for a cycle."""
_STEP_INSTRUCTIONS, _INSTRUCTION_CACHE = 10, 6000
MOST_REGISTERS = 255
_OTHER_REGISTERS, _PRODUCT_REGISTERS, _PREFETCH_REGISTERS = 32, 48, 80
RESERVED_SHARED_BYTES = 1024
"""What the system takes for each block."""


class Estimate(NamedTuple):
    partitions: Sequence[Partition]
    cycles: float
    """But for barriers."""
    at_least: float
    """With the barriers that are sure to be needed."""
    has_coupled_blocks: bool


def estimates(
    sharding: Sharding, partial: Sequence[set[Source]], limits: Limits, share: float
) -> list[Estimate]:
    """The best mesh for each set of dimensions that could be divided among threads and among blocks.

    It counts on that `share` of a thread's registers.
    """
    meshes = Candidates(sharding)
    barriers, crosses = _least_barriers(meshes)
    cycles, couples = _cycles(Demands(sharding, meshes), meshes, partial, crosses, limits, share)
    order = np.argsort(totals := cycles + barriers, kind="stable")
    kinds = np.concatenate([meshes.blocks[1:] > 1, meshes.threads[1:] > 1, couples[None]])[:, order]
    _, firsts = np.unique(2 ** np.arange(len(kinds)) @ kinds, return_index=True)
    return [
        Estimate(meshes.partitions(at), float(cycles[at]), float(totals[at]), bool(couples[at]))
        for at in order[np.sort(firsts)]
        if np.isfinite(cycles[at])
    ]


def _least_barriers(meshes: Candidates) -> tuple[Numbers, Numbers]:
    """Their cycles, and whether one is across the grid."""
    exchanged = np.array([len(buffers) for buffers in meshes.exchanged])[:, None]
    crosses = ((meshes.blocks > 1) * exchanged).any(axis=0)
    within = ((meshes.threads > 1) * exchanged).max(axis=0)
    return crosses * GRID_BARRIER + np.ceil(within / 4) * BLOCK_BARRIER, crosses


def _cycles(
    demands: Demands,
    meshes: Candidates,
    partial: Sequence[set[Source]],
    crosses: Numbers,
    limits: Limits,
    share: float,
) -> tuple[Numbers, Numbers]:
    """Infinite where the mesh does not fit. And whether its blocks wait for each other."""
    arithmetic, memory = demands.arithmetic(limits.float64_slowdown), demands.memory()
    reductions, products = demands.reductions(partial), list(demands.products())
    multiplying, shared, held = sum(
        (np.array(_product(each, meshes, limits)) for each in products), np.array([meshes.zeros()] * 3)
    )
    held += _OTHER_REGISTERS + _PRODUCT_REGISTERS * bool(products)
    couples, blocks = crosses | (reductions.mailboxes > 0), meshes.blocks.prod(axis=0, dtype="float64")
    warps, wanted = -(-meshes.per_block // WARP), -(-blocks // limits.multiprocessors)

    needed = held + demands.live_words() / share + np.minimum(2 * memory.words, _PREFETCH_REGISTERS)
    allowed = limits.registers_per_multiprocessor / (warps * WARP * np.where(couples, wanted, 1))
    allowed = np.minimum(allowed, MOST_REGISTERS)
    resident = _resident_blocks(warps, np.minimum(needed, allowed), shared, limits)
    can_couple = (resident >= wanted) & (allowed >= held) & bool(limits.launches_cooperatively)
    fits = (shared <= limits.shared_bytes) & (can_couple | ~couples)

    issued = _STEP_INSTRUCTIONS + arithmetic.run + 2 * memory.accesses + reductions.instructions
    issued *= 1 + meshes.has_masks() / 4
    issued *= 1 + 4 * np.maximum(1 - allowed / needed, 0)  # spills
    issued *= np.clip(arithmetic.code / _INSTRUCTION_CACHE, 1, 3)
    traffic = np.maximum(memory.lines, memory.sectors * _SECTOR_BYTES / _CACHE_BYTES)
    active = np.clip(resident, 1, wanted)
    throughput = active * (warps * _overlapped(issued / _SCHEDULERS, traffic) + multiplying)
    waits = _SHUFFLE * reductions.shuffles + BLOCK_BARRIER * reductions.block_barriers
    cycles = np.ceil(wanted / active) * _overlapped(throughput, _INSTRUCTION * issued + multiplying + waits)
    cycles += reductions.mailboxes * _MAILBOX + (reductions.mailboxes + crosses) * blocks * _ARRIVAL
    cycles += 3 * 4 * reductions.partial_words / MEMORY_BYTES  # cleared, written and read
    cycles += np.abs(np.log2(meshes.per_block / 128)) / 8  # which settles ties
    return np.where(fits, cycles, np.inf), couples


def _overlapped(a: Numbers, b: Numbers) -> Numbers:
    """The time of two things that mostly hide each other."""
    return np.maximum(a, b) + np.minimum(a, b) / 8


def _resident_blocks(warps: Numbers, registers: Numbers, shared: Numbers, limits: Limits) -> Numbers:
    by_registers = limits.registers_per_multiprocessor // (warps * WARP * registers)
    by_shared = limits.shared_bytes_per_multiprocessor // (shared + RESERVED_SHARED_BYTES)
    by_threads = limits.threads_per_multiprocessor // (warps * WARP)
    fitting: Numbers = np.minimum.reduce([by_registers, by_shared, by_threads])
    return fitting.clip(max=limits.blocks_per_multiprocessor)


def _product(product: BlockProduct, meshes: Candidates, limits: Limits) -> tuple[Numbers, Numbers, Numbers]:
    """A block's cycles, its bytes of shared memory, and a thread's registers."""
    tiling, size, is_held = product.tiling, product.itemsize, product.is_in_registers
    weights, passes = tiling.fragments * meshes.per_block * FRAGMENT_BYTES, -(-product.rows // tiling.height)
    multiplications = passes * tiling.height * weights / size
    if size == 2:
        arithmetic = multiplications / _FLOAT16_MULTIPLICATIONS
    else:
        rate = _FLOAT32_MULTIPLICATIONS / (limits.float64_slowdown if size == 8 else 1)
        too_few_warps = np.maximum(256 / meshes.per_block, 1) ** 0.5
        arithmetic = multiplications / rate * too_few_warps + passes * _SHUFFLE * np.log2(tiling.lanes)
    operands = product.rows * product.depth * size / _CACHE_BYTES * (meshes.blocks.prod(axis=0) > 1)
    fetching = ~is_held * passes * weights / _SHARED_BYTES
    cycles = np.maximum(arithmetic, fetching) + np.minimum(arithmetic, fetching) / 4 + operands
    cycles += BLOCK_BARRIER + 2 * tiling.parts * product.results
    sums = tiling.parts * product.rows * tiling.pitch * max(size, 4)
    # A block keeps the weights of only one product of a batch.
    shared = np.where(product.batch > 1, np.inf, sums + ~is_held * weights)
    return product.trips * cycles, shared, is_held * tiling.fragments * FRAGMENT_BYTES // 4
