"""What is worth splitting among threads, and into parts of what size."""

from __future__ import annotations

from typing import NamedTuple

from scanengine.graph.sizes import Size, at_most, floor_divide, minimum, total
from scanengine.loopir.ir import Grain
from scanengine.lowering.kernel import AxisKind, Kernel
from scanengine.lowering.program import Loop, Pack, Product, flattened, work_of


class Target(NamedTuple):
    """What the loop passes may know of the device."""

    vector_bytes: int
    threads: int
    max_parts: int
    """The most that a `Parallel` is ever split into."""


KERNEL_GRAIN = Grain(100_000, 40_000_000)
MATMUL_GRAIN = Grain(30_000, 32 * KERNEL_GRAIN.most)
MATMUL_TILE_ROWS = 4
CACHE_LINE = 64
_LONGEST_TILE = 10 * KERNEL_GRAIN.most
_ROWS_FOR_WEIGHTS = [(1 << 16, 0), (1 << 20, MATMUL_TILE_ROWS), (1 << 62, 32)]
"""The batch items that a thread needs to make up for reading all the weights, as they outgrow its caches."""


def work_and_grain(statement: Kernel | Product | Pack) -> tuple[Size, Grain]:
    match statement:
        case Product():
            return statement.work, MATMUL_GRAIN
        case Pack():
            return 2 * statement.packed.count, KERNEL_GRAIN
    can_split = statement.extent(AxisKind.PARALLEL) != 1 or statement.extent(AxisKind.REDUCED) != 1
    return statement.work if can_split else 0, KERNEL_GRAIN


def is_split(statement: Kernel | Product | Pack, target: Target) -> bool:
    """Whether `statement` may be large enough for several threads, or too long for one part."""
    work, grain = work_and_grain(statement)
    return not at_most(work, 2 * grain.least - 1 if target.threads > 1 else grain.most)


def batch_unit(loop: Loop) -> int:
    """Batch tiles are multiples of this, so that threads do not write to one cache line."""
    kernels = (each for each in flattened(loop.body) if isinstance(each, Kernel))
    stores = (
        store.access
        for kernel in kernels
        for store in kernel.stores
        if store.access.source not in loop.scratch
    )
    row_bytes = (each.strides[0] * each.source.dtype.itemsize for each in stores)
    return CACHE_LINE // min([CACHE_LINE, *(abs(n) for n in row_bytes if isinstance(n, int) and n)])


def tiles_the_batch(loop: Loop, target: Target) -> bool:
    """Whether each thread takes its own batch items through all the steps.

    Not if each would read all of large weights for just an item or two, or one item is too much work.
    """
    if loop.rows is None or target.threads == 1:
        return False
    if at_most(_LONGEST_TILE * loop.rows + 1, work_of(loop.body) * _tile_limits(loop)[1]):
        return False
    is_light = at_most(work_of(loop.body), 4 * CACHE_LINE * loop.rows)
    if is_light and at_most(loop.rows, batch_unit(loop)):
        return False
    weights = total(each.b.buffer.count for each in loop.body if isinstance(each, Product))
    enough = next(rows for most, rows in _ROWS_FOR_WEIGHTS if not at_most(most + 1, weights))
    return not at_most(loop.rows + 1, enough * target.threads)


def _tile_limits(loop: Loop) -> tuple[int, int]:
    """The work of a batch tile, and the fewest items that it may have. Each tile reads all the weights."""
    has_products = any(isinstance(each, Product) for each in flattened(loop.body))
    return (_LONGEST_TILE, 2 * MATMUL_TILE_ROWS) if has_products else (KERNEL_GRAIN.most, 1)


def least_tiles(loop: Loop) -> Size:
    """Into how many batch tiles one step must be cut, since nothing interrupts the step of a tile."""
    work, rows = _tile_limits(loop)
    return minimum(floor_divide(work_of(loop.body), work), floor_divide(loop.rows or 1, rows))
