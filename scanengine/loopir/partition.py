"""What is worth splitting among threads, and into parts of what size."""

from __future__ import annotations

from typing import NamedTuple

from scanengine.graph.sizes import Size, at_most, product
from scanengine.loopir.ir import Grain
from scanengine.lowering.kernel import AxisKind, Kernel
from scanengine.lowering.program import MatmulCall, Pack


class Target(NamedTuple):
    """What the loop passes may know of the device."""

    vector_bytes: int
    threads: int
    max_parts: int
    """The most that a `Parallel` is ever split into."""


KERNEL_GRAIN = Grain(100_000, 40_000_000)
MATMUL_GRAIN = Grain(30_000, 32 * KERNEL_GRAIN.most)
MATMUL_TILE_ROWS = 4


def work_and_grain(statement: Kernel | MatmulCall | Pack) -> tuple[Size, Grain]:
    match statement:
        case MatmulCall():
            return statement.work, MATMUL_GRAIN
        case Pack():
            return 2 * statement.packed.count, KERNEL_GRAIN
    can_split = statement.extent(AxisKind.PARALLEL) != 1 or statement.extent(AxisKind.REDUCED) != 1
    # A kernel worth splitting outgrows the first-level cache, so each array that it sweeps costs more.
    axes = [axis for axis, size in enumerate(statement.shape) if size != 1]
    swept = sum(all(access.strides[axis] != 0 for axis in axes) for access in statement.accesses())
    return statement.work + swept * product(statement.shape) if can_split else 0, KERNEL_GRAIN


def is_split(statement: Kernel | MatmulCall | Pack, target: Target) -> bool:
    """Whether `statement` may be large enough for several threads, or too long for one part."""
    work, grain = work_and_grain(statement)
    return not at_most(work, 2 * grain.least - 1 if target.threads > 1 else grain.most)
