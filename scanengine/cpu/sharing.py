"""How much of a kernel or a product one thread takes at a time."""

from __future__ import annotations

from typing import NamedTuple

from scanengine.graph.sizes import Size, at_most, floor_divide, minimum
from scanengine.lowering.kernel import AxisKind, Kernel
from scanengine.lowering.program import Loop, Pack, Product, flattened, work_of

_GRAIN = 100_000
_PRODUCT_GRAIN = 30_000
ROUND = 40_000_000
_PRODUCT_ROUND = 32 * ROUND
_LONGEST_BAND = 10 * ROUND
ROWS_OF_A_TILE = 4
_PRODUCT_BAND_ROWS = 2 * ROWS_OF_A_TILE
"""Each band reads all the weights, so a thinner one would be slow."""


class Share(NamedTuple):
    """The last arguments of the executor's ``share_out``, in scalar operations."""

    work: Size
    """0 if it cannot be divided."""
    grain: int
    """The least that pays for handing it to another thread."""
    most: int
    """A longer part would keep Ctrl-C waiting."""


def can_divide(kernel: Kernel) -> bool:
    return kernel.extent(AxisKind.PARALLEL) != 1 or kernel.extent(AxisKind.REDUCED) != 1


def share_of(statement: Kernel | Product | Pack) -> Share:
    match statement:
        case Product():
            return Share(statement.work, _PRODUCT_GRAIN, _PRODUCT_ROUND)
        case Pack():
            return Share(2 * statement.packed.count, _GRAIN, ROUND)
    return Share(statement.work if can_divide(statement) else 0, _GRAIN, ROUND)


def may_be_cut(statement: Kernel | Product | Pack, threads: int) -> bool:
    """Whether `statement` may be large enough to share among threads, or to need more than one round."""
    work, grain, most = share_of(statement)
    return not at_most(work, 2 * grain - 1 if threads > 1 else most)


def shared_work(loop: Loop, threads: int) -> list[Kernel | Product]:
    return [x for x in flattened(loop.body) if isinstance(x, Kernel | Product) and may_be_cut(x, threads)]


def _band_limits(loop: Loop) -> tuple[int, int]:
    """The work of a band, and the fewest rows that it may have."""
    has_products = any(isinstance(each, Product) for each in flattened(loop.body))
    return (_LONGEST_BAND, _PRODUCT_BAND_ROWS) if has_products else (ROUND, 1)


def bands_of(loop: Loop) -> Size:
    """Into how many bands of rows one step is cut. Nothing interrupts the step of a band."""
    work, rows = _band_limits(loop)
    return minimum(floor_divide(work_of(loop.body), work), floor_divide(loop.rows or 1, rows))


def has_long_rows(loop: Loop) -> bool:
    """Whether even the thinnest band is known to take too long."""
    return at_most(_LONGEST_BAND * (loop.rows or 1) + 1, work_of(loop.body) * _band_limits(loop)[1])
