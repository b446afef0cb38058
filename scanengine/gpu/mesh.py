"""A launch's blocks and threads, arranged as a mesh whose dimensions take the axes of kernels.

Along a dimension, a thread has some *slots*, and slot ``s`` holds the position
``(block * slots + s) * threads + thread``. So a block's positions are adjacent, and so are those
that its threads reach at one time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scanengine.graph.sizes import Size, bounds, floor_divide, less, product, total
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder

WARP = 32
_MOST_BLOCKS = 2**31 - 1


def power_of_two(size: Size, most: int) -> int:
    """The least that reaches `size`, up to `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most) if isinstance(size, int) else most


def floor_power(number: int) -> int:
    """The largest power of two that `number` reaches, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


class Dimension(NamedTuple):
    blocks: Size
    threads: int
    """A power of two."""


class Mesh:
    """The last dimension is the one along which the numbers of blocks and of threads change fastest."""

    def __init__(self, dimensions: Sequence[Dimension]) -> None:
        self.dimensions = dimensions
        self.blocks = product(each.blocks for each in dimensions)
        self.threads = math.prod(each.threads for each in dimensions)
        self.given = (_below(self.blocks), _below(self.threads))
        """The number of the block, and that of the thread within it."""
        self._definitions = Builder()
        self.block_at = unravel(self._definitions, self.given[0].size, [x.blocks for x in dimensions])
        self.thread_at = unravel(self._definitions, self.given[1].size, [x.threads for x in dimensions])

    def function(self, body: ir.Block, epilogue: ir.Block = ()) -> ir.Function:
        return ir.Function(ir.Convention.KERNEL, self.given, (*self._definitions.finish(), *body), epilogue)

    def first_position(self, dimension: int, slots: Size) -> Size:
        return (
            self.block_at[dimension] * slots * self.dimensions[dimension].threads + self.thread_at[dimension]
        )

    def is_first(self, threads: Iterable[int], blocks: Iterable[int] = ()) -> Size:
        """Whether this is thread 0 along the dimensions `threads`, in block 0 along `blocks`."""
        return less(total([*(self.thread_at[x] for x in threads), *(self.block_at[x] for x in blocks)]), 1)

    def others(self, dimensions: Iterable[int]) -> list[int]:
        return sorted(set(range(len(self.dimensions))).difference(dimensions))

    def block_number(self, dimensions: Iterable[int]) -> tuple[Size, Size]:
        """This block's number in a grid of only `dimensions`, and the blocks of that grid."""
        return ravel((self.block_at[x], self.dimensions[x].blocks) for x in dimensions)

    def thread_number(self, dimensions: Iterable[int]) -> tuple[Size, Size]:
        return ravel((self.thread_at[x], self.dimensions[x].threads) for x in dimensions)

    def lane_bits(self, dimension: int) -> list[int]:
        """The bits of a lane's number that tell apart the threads of a warp along `dimension`."""
        low = math.prod(each.threads for each in self.dimensions[dimension + 1 :])
        bits = (low << at for at in range(self.dimensions[dimension].threads.bit_length() - 1))
        return [bit for bit in bits if bit < WARP]


def _below(count: Size) -> ir.Var:
    return ir.Var(most=min(bounds(count)[1], _MOST_BLOCKS) - 1)


def ravel(digits: Iterable[tuple[Size, Size]]) -> tuple[Size, Size]:
    """From positions, each with the length of its axis, to their row-major position and the whole length."""
    flat: Size = 0
    count: Size = 1
    for position, length in digits:
        flat, count = flat * length + position, count * length
    return flat, count


def unravel(out: Builder, flat: Size, shape: Sequence[Size]) -> list[Size]:
    positions: list[Size] = []
    for axis, length in reversed(list(enumerate(shape))):
        rest = floor_divide(flat, length) if product(shape[:axis]) != 1 else 0
        most = min(bounds(length)[1] - 1, bounds(flat)[1])
        positions.append(0 if length == 1 else out.index(flat - rest * length, most))
        flat = rest
    return positions[::-1]
