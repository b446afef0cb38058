"""Products whose weights stay in registers or shared memory. The code is in ``resident.cuh``."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scanengine.gpu.mesh import WARP, floor_power, power_of_two
from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.layout import Layout
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel
from scanengine.graph.sizes import Size, less, minimum, product, terms_of, total
from scanengine.loopir import ir
from scanengine.lowering.kernel import Access, Load
from scanengine.lowering.views import Buffer, Role

FRAGMENT_BYTES = 16
MOST_FRAGMENTS_IN_REGISTERS = 26
_WORDS = FRAGMENT_BYTES // 4
_BANKS = 32


class ProductTiling(NamedTuple):
    """Of a block's part of a product. The fields are those of the template."""

    lanes: int
    parts: int
    tiles: int
    chunks: int
    height: int
    span: int
    pitch: int

    @property
    def fragments(self) -> int:
        return self.tiles * self.chunks


def tiling(threads: int, rows: int, groups: int, units: int, depth: int, itemsize: int) -> ProductTiling:
    """Subgroups of lanes divide the columns until each has one pass of them, and then the depth."""
    columns, vectors = groups * units, -(-depth * itemsize // FRAGMENT_BYTES)
    if itemsize == 2:
        lanes, height, most_span = WARP, 8 if rows <= 8 else 16, 4
        tiles, chunks = -(-columns // 8), -(-vectors // 4)
    else:
        most_span = 32 // itemsize
        lanes = floor_power(min(WARP, vectors, threads * most_span // columns))
        height, tiles, chunks = power_of_two(rows, 4), columns, -(-vectors // lanes)
    subgroups = threads // lanes
    parts = min(subgroups // power_of_two(-(-tiles // most_span), subgroups), floor_power(chunks))
    own = -(-tiles // (subgroups // parts))
    span = max(power_of_two(own, most_span), 2 if itemsize == 2 else 1)
    # The threads of a warp, which read `units` adjacent sums of each of some rows, meet in no bank.
    pitch = columns + (units - columns) % _BANKS * (units < _BANKS and rows > 1)
    return ProductTiling(lanes, parts, -(-own // span) * span, -(-chunks // parts), height, span, pitch)


class ResidentProduct:
    """A block's threads compute sums over parts of the depth together. `finish` adds those up."""

    def __init__(self, kernel: StepKernel, layout: Layout, extents: Extents, fragments_free: int) -> None:
        """Along each batch axis, a block must have just one position."""
        mesh, self._weights = layout.mesh, kernel.loads()[1]
        chunks = [extents.most(n) or 0 for n in kernel.shape]
        self._firsts: list[Size] = [0] * len(chunks)
        for dimension, axis in layout.mapped(kernel).items():
            chunks[axis] = extents.expected(layout.chunk(dimension, kernel.shape[axis]))
            self._firsts[axis] = mesh.block_at[dimension] * chunks[axis]
        *batch, rows, groups, units, depth = chunks
        left = [
            minimum(n - first, chunk)
            for n, first, chunk in zip(kernel.shape, self._firsts, chunks, strict=True)
        ]
        exists = product(less(0, n) for n in left[: len(batch)])
        self._rows, self._units = left[-4] * exists, left[-2] * exists
        tiles = self._tiling = tiling(
            mesh.threads, rows, groups, units, depth, self._weights.source.dtype.itemsize
        )
        self.is_in_registers = tiles.fragments <= fragments_free
        self.fragments_taken = tiles.fragments * self.is_in_registers
        stride = 1 if self.is_in_registers else mesh.threads
        self._constants = (*tiles[:4], stride, groups, units, depth)
        origin, [result] = kernel.origins[0], kernel.stores
        self.fragments = Buffer(np.dtype("uint32"), (tiles.fragments, stride, _WORDS), "weights", origin)
        self._own = ir.Address(self.fragments, 0 if self.is_in_registers else _WORDS * mesh.given[1].size)
        self.sums = Buffer(result.access.source.dtype, (tiles.parts, rows, tiles.pitch), "sums", origin)
        self._height, self._depth = rows, depth

        place = Access(self.sums, 0, (*[0] * len(batch), tiles.pitch, units, 1, rows * tiles.pitch))
        self.start = replace(kernel, stores=(replace(result, access=place),))
        self.finish = replace(
            kernel,
            shape=(*kernel.shape[:-1], tiles.parts),
            instructions=(Load(place),),
            stores=(replace(result, instruction=0),),
            purpose=Purpose.WORK,
        )

    def loading(self) -> ir.Call:
        weights = self._weights
        assert isinstance(weights.source, Buffer)
        skipped = total(first * stride for first, stride in zip(self._firsts, weights.strides, strict=True))
        arguments = (
            self._own,
            ir.Address(weights.source, weights.offset + skipped),
            *weights.strides[-3:],
            self._units,
        )
        return ir.Call(ir.Routine("load_weights", constants=self._constants), arguments)

    def multiplying(self, left: Access) -> ir.Call:
        """The offset of `left` is that of this block's first row."""
        buffer, tiles, row_stride, stride = left.source, self._tiling, left.strides[-4], left.strides[-1]
        assert isinstance(buffer, Buffer)
        length = FRAGMENT_BYTES // buffer.dtype.itemsize
        factors = (factor for size in (left.offset, row_stride, self._depth) for _, factor in terms_of(size))
        # A caller's array may start anywhere.
        is_aligned = buffer.role is not Role.INPUT and stride == 1 and all(n % length == 0 for n in factors)
        constants = (*self._constants, self._height, tiles.pitch, tiles.height, tiles.span, int(is_aligned))
        arguments = (
            self._own,
            ir.Address(buffer, left.offset),
            row_stride,
            stride,
            self._rows,
            ir.Address(self.sums, 0),
        )
        return ir.Call(ir.Routine("multiply", constants=constants), arguments)
