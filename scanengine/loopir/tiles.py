"""Tiling a loop's batch, with time inside the tile: a thread takes a tile through a whole range of steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.sizes import Shape, Size, at_most, ceil_divide, floor_divide, minimum, product, total
from scanengine.loopir.builder import Builder
from scanengine.loopir.partition import KERNEL_GRAIN, MATMUL_TILE_ROWS, Target
from scanengine.lowering.kernel import Access, Kernel
from scanengine.lowering.program import Loop, MatmulCall, flattened, work_of

_CACHE_LINE = 64
_TILE_BYTES = 1 << 15
"""What a step writes in one tile should stay in the first-level cache."""
_LIGHT_ITEM = 256
_LONGEST_TILE = 10 * KERNEL_GRAIN.most
_ITEMS_FOR_WEIGHTS = [(1 << 16, 0), (1 << 20, MATMUL_TILE_ROWS), (1 << 62, 32)]
"""The batch items that a thread needs to make up for reading all the weights, as they outgrow its caches."""


class Tile(NamedTuple):
    """A range along each of the leading axes."""

    starts: Shape
    counts: Shape

    def of_kernel(self, kernel: Kernel) -> Kernel:
        axes = kernel.leading_axes(len(self.starts))
        counts = dict(zip(axes, self.counts, strict=True))

        def moved(access: Access) -> Access:
            skipped = (start * access.strides[axis] for axis, start in zip(axes, self.starts, strict=True))
            return replace(access, offset=access.offset + total(skipped))

        shape = tuple(counts.get(axis, size) for axis, size in enumerate(kernel.shape))
        return replace(kernel.with_accesses(moved), shape=shape)

    def of_product(self, product: MatmulCall) -> MatmulCall:
        [start], [count] = self
        return replace(product, a=product.a.rows(start, count), result=product.result.rows(start, count))


class Tiling(NamedTuple):
    axes: Shape
    unit: int
    """Threads take multiples of so many items, so that they do not write to one cache line."""
    most: int | None
    """The items of a tile, unless a thread takes all of its own at once. With several axes it is 1."""
    least_parts: Size
    """Into how many parts one step must be cut, since nothing interrupts the step of a part."""

    @property
    def units(self) -> Size:
        return ceil_divide(product(self.axes), self.unit)

    @contextmanager
    def each_tile(self, out: Builder, part: Size, parts: Size) -> Iterator[Tile]:
        ends = (floor_divide(self.units * each, parts) * self.unit for each in (part, part + 1))
        low, high = (out.index(minimum(end, product(self.axes))) for end in ends)
        if self.most is None:
            yield Tile((low,), (out.index(high - low),))
        elif self.most > 1:
            with out.loop(0, ceil_divide(high - low, self.most)) as tile:
                first = low + tile * self.most
                yield Tile((first,), (out.index(minimum(high - first, self.most)),))
        else:
            with out.loop(low, high) as item:
                quotients = [floor_divide(item, product(self.axes[at + 1 :])) for at in range(len(self.axes))]
                outer = [0, *quotients[:-1]]
                starts = (q - n * above for q, n, above in zip(quotients, self.axes, outer, strict=True))
                yield Tile(tuple(map(out.index, starts)), (1,) * len(self.axes))


def tiling_of(loop: Loop, target: Target) -> Tiling | None:
    if not loop.batch:
        return None
    work, rows = work_of(loop.body), loop.batch[0]
    if products := [each for each in flattened(loop.body) if isinstance(each, MatmulCall)]:
        # Each part reads all the weights, so it needs enough items to make up for that.
        weights = total(each.b.buffer.count for each in products)
        enough = next(items for most, items in _ITEMS_FOR_WEIGHTS if not at_most(most + 1, weights))
        thinnest = 2 * MATMUL_TILE_ROWS
        if (
            target.threads == 1
            or at_most(rows + 1, enough * target.threads)
            or _is_too_long(work * thinnest, rows)
        ):
            return None
        return Tiling(
            (rows,), 1, None, minimum(floor_divide(work, _LONGEST_TILE), floor_divide(rows, thinnest))
        )

    written = _bytes_written(loop)
    depth = 1
    while depth < len(loop.batch) and at_most(_TILE_BYTES * product(loop.batch[:depth]), written):
        depth += 1
    # An item that is one vector or less is better done beside its neighbours.
    while depth > 1 and not at_most(_TILE_BYTES // 16 * product(loop.batch[:depth]), written):
        depth -= 1
    items = product(axes := loop.batch[:depth])
    unit = _items_in_a_line(loop) if depth == 1 else 1
    most = 1 if depth > 1 else _items_in_a_tile(written, items, unit)
    is_light = at_most(items, unit) and at_most(work, _LIGHT_ITEM * items)
    if (most is None and (target.threads == 1 or is_light)) or _is_too_long(work, items):
        return None
    return Tiling(
        axes, 1 if at_most(items, unit) else unit, most, minimum(floor_divide(work, KERNEL_GRAIN.most), items)
    )


def _is_too_long(work: Size, items: Size) -> bool:
    return at_most(_LONGEST_TILE * items + 1, work)


def _stores(loop: Loop) -> list[tuple[Kernel, Access]]:
    kernels = (each for each in flattened(loop.body) if isinstance(each, Kernel))
    return [(kernel, store.access) for kernel in kernels for store in kernel.stores]


def _bytes_written(loop: Loop) -> Size:
    return total(
        product(n for n, stride in zip(kernel.shape, access.strides, strict=True) if stride != 0)
        * access.source.dtype.itemsize
        for kernel, access in _stores(loop)
    )


def _items_in_a_line(loop: Loop) -> int:
    strides = (
        next(stride for n, stride in zip(kernel.shape, access.strides, strict=True) if n != 1)
        * access.source.dtype.itemsize
        for kernel, access in _stores(loop)
    )
    return _CACHE_LINE // min(
        [_CACHE_LINE, max([1, *(abs(n) if isinstance(n, int) else _CACHE_LINE for n in strides)])]
    )


def _items_in_a_tile(written: Size, items: Size, unit: int) -> int | None:
    """A step also reads about as much as it writes: the states that the last one left."""
    if not (isinstance(written, int) and isinstance(items, int)) or written <= _TILE_BYTES:
        return None
    fitting = _TILE_BYTES * items // (2 * written)
    return fitting // 16 * 16 if fitting >= 16 else 1 if fitting < 4 else max(fitting, unit)
